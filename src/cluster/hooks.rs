//! The user's functions that are given to the builder once, and are no part of the policy.

use std::time::Duration;

use tower::Service;

use crate::health::Classifier;
use crate::provider::Provider;

type EditFn<Req> = Box<dyn Fn(&mut Req, &Attempt<'_>) + Send + Sync>;
type TimeoutFn<Req> = Box<dyn Fn(&Req) -> Option<Duration> + Send + Sync>;

pub(super) struct Hooks<S: Service<Req>, Req> {
    pub(super) classifier: Classifier<S::Response, S::Error>,
    pub(super) edits: Vec<EditFn<Req>>,
    pub(super) timeouts: Vec<TimeoutFn<Req>>,
}

/// An attempt that is about to be sent; see [`Builder::edit_attempt`](crate::Builder::edit_attempt).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Attempt<'a> {
    /// 1 for a call's first attempt.
    pub number: u32,
    /// Where it is going.
    pub provider: &'a Provider,
    /// How long ago the call was made.
    pub elapsed: Duration,
    /// How long it has, if any timeout applies.
    pub time_left: Option<Duration>,
}
