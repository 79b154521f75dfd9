//! The user's functions that are given to the builder once, and are no part of the policy.

use std::sync::Arc;
use std::time::Duration;

use tower::Service;

use crate::provider::{Provider, UploadClock};

type EditFn<Req> = Box<dyn Fn(&mut Req, &Attempt<'_>) + Send + Sync>;
pub(super) type TimeoutFn<Req> = Box<dyn Fn(&Req) -> Option<Duration> + Send + Sync>;

pub(super) type UploadFn<Future> = fn(&Future) -> Option<Arc<UploadClock>>;

pub(super) struct Hooks<S: Service<Req>, Req> {
    pub(super) edits: Vec<EditFn<Req>>,
    pub(super) timeouts: Vec<TimeoutFn<Req>>,
    pub(super) deadlines: Vec<TimeoutFn<Req>>,
    /// Finds the clock of an attempt whose request is still being uploaded.
    pub(super) upload: Option<UploadFn<S::Future>>,
}

/// An attempt that is about to be sent; see [`Builder::edit_attempt`](crate::Builder::edit_attempt).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Attempt<'a> {
    /// 1 for a call's first attempt.
    pub number: u32,
    /// How many earlier attempts a provider may have seen. Resends do not count.
    pub repeats: u32,
    /// Where it is going.
    pub provider: &'a Provider,
    /// How long ago the call was made.
    pub elapsed: Duration,
    /// How long it has until its response, if any timeout or deadline applies.
    pub time_left: Option<Duration>,
    /// What is left of the call's [`deadline`](crate::Builder::deadline).
    pub deadline: Option<Duration>,
    /// The call's whole [`timeout`](crate::Builder::timeout), or failing that each attempt's.
    pub timeout: Option<Duration>,
    /// The call's [`idle_timeout`](crate::Builder::idle_timeout).
    pub idle_timeout: Option<Duration>,
}
