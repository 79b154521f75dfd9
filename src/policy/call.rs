//! The settings that can differ from one call to another.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::hedge::{Hedge, MAX_EXTRA_ATTEMPTS};
use super::limits::OwnedQuota;
use super::method::{MethodPattern, MethodTable};
use super::retry::{Backoff, RetryOn};
use super::setters::call_setters;
use super::setting::{List, settings};
use crate::balance::LoadBalance;
use crate::error::{ConfigError, DeferredError, ensure, ensure_span};
use crate::health::Budget;
use crate::limit::RequestFn;
use crate::queue::Bounds;
use crate::route::Invocation;
use crate::tagged::Tagged;

pub(super) type CopyFn<Req> = Tagged<dyn Fn(&mut Req) -> Option<Req> + Send + Sync>;

/// The settings for some calls; see [`Builder::for_methods`](crate::Builder::for_methods).
/// What it does not set, the calls take from the defaults.
///
/// ```
/// use std::time::Duration;
/// use tower_cluster::{CallPolicy, limit::TokenBucket};
///
/// let lookup = CallPolicy::<()>::new().timeout(Duration::from_millis(50)).repeatable(true);
/// let report = CallPolicy::<()>::new().limit_all(TokenBucket::per_minute(5));
/// let stream = CallPolicy::<()>::new().timeout(None).no_limits();
/// ```
#[must_use]
pub struct CallPolicy<Req> {
    pub(crate) timeout: Option<Option<Duration>>,
    pub(crate) attempt_timeout: Option<Option<Duration>>,
    pub(crate) deadline: Option<Option<Duration>>,
    pub(crate) idle_timeout: Option<Option<Duration>>,
    /// How a request is copied for another attempt.
    pub(crate) failover: Option<CopyFn<Req>>,
    pub(crate) retries: Option<u32>,
    pub(crate) retry_on: Option<Arc<[RetryOn]>>,
    pub(crate) backoff: Option<Option<Backoff>>,
    pub(crate) resend_refused: Option<bool>,
    pub(crate) budget: Option<Option<Budget>>,
    pub(crate) hedge: Option<Option<Hedge>>,
    pub(crate) fork: Option<u32>,
    /// A call is repeatable if it passes any of these.
    pub(crate) repeatable: List<RequestFn<Req, bool>>,
    pub(crate) balance: Option<Tagged<dyn LoadBalance<Req>>>,
    pub(crate) limit_each: List<OwnedQuota>,
    pub(crate) limit_all: List<OwnedQuota>,
    /// Whether the calls are free from the limits of the defaults and of wider overrides.
    pub(crate) lifts_limits: Option<bool>,
    pub(crate) cost: Option<RequestFn<Req, u32>>,
    pub(crate) priority: Option<RequestFn<Req, u8>>,
    pub(crate) max_wait: Option<Duration>,
    pub(crate) wait_for_ready: Option<bool>,
    /// The first that a setter met. Setters return no errors, so it waits for the build.
    pub(super) error: Option<ConfigError>,
}

settings!(CallPolicy {
    timeout, attempt_timeout, deadline, idle_timeout, failover, retries, retry_on, backoff,
    resend_refused, budget, hedge, fork, repeatable, balance, limit_each, limit_all, lifts_limits,
    cost, priority, max_wait, wait_for_ready,
} and { error });

impl<Req> CallPolicy<Req> {
    /// Nothing set yet.
    pub fn new() -> Self {
        Self::default()
    }

    call_setters!();

    pub(crate) fn call_policy(&mut self) -> &mut Self {
        self.fail(DeferredError::take());
        self
    }

    pub(super) fn fail(&mut self, error: Option<ConfigError>) {
        self.error = self.error.take().or(error);
    }

    pub(crate) fn mark_all(&mut self, is_safe: bool) {
        self.repeatable.clear();
        if is_safe {
            let always: RequestFn<_, _> = Tagged::new(Arc::new(|_: &Req| true) as _);
            self.repeatable.items.push(always.made_from(is_safe));
        }
    }

    pub(crate) fn mark_methods(&mut self, patterns: impl IntoIterator<Item = impl AsRef<str>>)
    where
        Req: Invocation + 'static,
    {
        match MethodPattern::parse_all::<Req>(patterns) {
            Ok(patterns) => {
                let test: RequestFn<_, _> = Tagged::new(Arc::new(MethodTable::any_of(&patterns)));
                self.repeatable.items.push(test.made_from(patterns));
            }
            Err(error) => self.fail(Some(error)),
        }
    }

    pub(super) fn runs_in_parallel(&self) -> bool {
        matches!(self.hedge, Some(Some(_))) || self.fork > Some(1)
    }

    /// The checks that need no other layer, and run none of the user's code.
    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        self.error.clone().map_or(Ok(()), Err)?;
        let (timeout, attempt) = (self.timeout.flatten(), self.attempt_timeout.flatten());
        for (name, span) in [
            ("timeout", timeout),
            ("attempt_timeout", attempt),
            ("deadline", self.deadline.flatten()),
            ("idle_timeout", self.idle_timeout.flatten()),
        ] {
            span.map_or(Ok(()), |span| ensure_span(name, span))?;
        }
        if let Some((timeout, attempt)) = timeout.zip(attempt) {
            ensure!(
                attempt <= timeout,
                "attempt_timeout ({attempt:?}) is longer than the whole call's timeout ({timeout:?})"
            );
        }
        let (retries, fork) = (self.retries.unwrap_or(0), self.fork.unwrap_or(1));
        ensure!(
            retries <= MAX_EXTRA_ATTEMPTS,
            "retries must be at most {MAX_EXTRA_ATTEMPTS}, not {retries}"
        );
        ensure!(
            (1..=MAX_EXTRA_ATTEMPTS).contains(&fork),
            "a fork must be to 1 to {MAX_EXTRA_ATTEMPTS} providers, not {fork}"
        );
        ensure!(
            fork == 1 || self.hedge.flatten().is_none(),
            "a call can be forked or hedged, not both"
        );
        self.budget
            .iter()
            .flatten()
            .try_for_each(Budget::validate)?;
        self.backoff
            .iter()
            .flatten()
            .try_for_each(Backoff::validate)?;
        let mut conditions = self.retry_on.iter().flat_map(|own| own.iter());
        conditions.try_for_each(RetryOn::validate)?;
        self.hedge.iter().flatten().try_for_each(Hedge::validate)?;
        let bounds = self.max_wait.map(|max_wait| Bounds {
            max_wait,
            ..Bounds::default()
        });
        bounds.unwrap_or_default().validate().map(drop)
    }
}

impl<Req> fmt::Debug for CallPolicy<Req> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CallPolicy")
            .field("timeout", &self.timeout)
            .field("retries", &self.retries)
            .finish_non_exhaustive()
    }
}
