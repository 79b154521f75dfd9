//! When a call may be made more than once.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::hedge::{Hedge, Hedger};
use crate::error::{ConfigError, ensure};
use crate::health::{Budget, Purse};
use crate::provider::Provider;

const MAX_EXTRA_ATTEMPTS: u32 = 100;

pub(super) type Predicate<Req> = Arc<dyn Fn(&Req) -> bool + Send + Sync>;
type Copier<Req> = Arc<dyn Fn(&mut Req) -> Option<Req> + Send + Sync>;

/// Further attempts at a call, each on a provider not yet tried and each paying its own token.
///
/// An attempt that was [never sent](crate::Outcome::NeverSent) may be repeated. Any other is
/// repeated only if the call is [`repeatable`](Self::repeatable). Both draw on the [`budget`](Self::budget).
///
/// ```
/// use tower_cluster::Failover;
///
/// #[derive(Clone)]
/// enum Command { Get(String), Append(String) }
///
/// let failover = Failover::new().retries(2).repeatable(|command| matches!(command, Command::Get(_)));
/// ```
pub struct Failover<Req> {
    copy: Copier<Req>,
    repeatable: Option<Predicate<Req>>,
    retries: u32,
    budget: Option<Budget>,
    hedge: Option<Hedge>,
    forks: u32,
}

impl<Req> Failover<Req> {
    /// Makes further attempts from clones of the request. For HTTP and gRPC, use `Failover::http`.
    pub fn new() -> Self
    where
        Req: Clone,
    {
        Self::copying(|request: &mut Req| Some(request.clone()))
    }

    /// Makes further attempts from whatever `copy` returns; `None` means that there are no more.
    /// It is called once on the request to keep a spare, and then on the spare for each attempt.
    pub fn copying(copy: impl Fn(&mut Req) -> Option<Req> + Send + Sync + 'static) -> Self {
        Self {
            copy: Arc::new(copy),
            repeatable: None,
            retries: 2,
            budget: Some(Budget::FOR_RETRIES),
            hedge: None,
            forks: 1,
        }
    }

    /// Marks the calls that may run twice without harm. By default none is marked.
    #[must_use]
    pub fn repeatable(mut self, test: impl Fn(&Req) -> bool + Send + Sync + 'static) -> Self {
        self.repeatable = Some(Arc::new(test));
        self
    }

    /// How many attempts may follow failed ones, up to 100. The default is 2.
    #[must_use]
    pub fn retries(mut self, retries: u32) -> Self {
        self.retries = retries;
        self
    }

    /// The cap on retries across all calls, or `None` for no cap. The default is 0.2 for each
    /// call, with a reserve of 10.
    #[must_use]
    pub fn budget(mut self, budget: impl Into<Option<Budget>>) -> Self {
        self.budget = budget.into();
        self
    }

    /// Sends a second attempt of a repeatable call that is slow. The first good reply wins, and
    /// the loser is cancelled.
    #[must_use]
    pub fn hedge(mut self, hedge: Hedge) -> Self {
        self.hedge = Some(hedge);
        self
    }

    /// Sends each repeatable call to this many providers at once, or to as many as have room.
    /// The first good reply wins. No budget applies.
    #[must_use]
    pub fn fork(mut self, providers: u32) -> Self {
        self.forks = providers;
        self
    }

    #[cfg(feature = "config")]
    pub(crate) fn validate(self) -> Result<(), ConfigError> {
        self.start().map(drop)
    }

    pub(super) fn start(self) -> Result<Repeater<Req>, ConfigError> {
        let Self { retries, forks, .. } = self;
        ensure!(
            retries <= MAX_EXTRA_ATTEMPTS,
            "retries must be at most {MAX_EXTRA_ATTEMPTS}, not {retries}"
        );
        ensure!(
            (1..=MAX_EXTRA_ATTEMPTS).contains(&forks),
            "a fork must be to 1 to {MAX_EXTRA_ATTEMPTS} providers, not {forks}"
        );
        ensure!(
            forks == 1 || self.hedge.is_none(),
            "a call can be forked or hedged, not both"
        );
        ensure!(
            self.repeatable.is_some() || (forks == 1 && self.hedge.is_none()),
            "hedging and forking run a call twice, so some calls must be marked repeatable"
        );
        Ok(Repeater {
            purse: self.budget.map(Budget::open).transpose()?,
            hedger: self.hedge.map(Hedge::start).transpose()?,
            settings: self,
        })
    }
}

impl<Req> Clone for Failover<Req> {
    fn clone(&self) -> Self {
        Self {
            copy: Arc::clone(&self.copy),
            repeatable: self.repeatable.clone(),
            ..*self
        }
    }
}

impl<Req: Clone> Default for Failover<Req> {
    fn default() -> Self {
        Self::new()
    }
}

impl<Req> fmt::Debug for Failover<Req> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Failover")
            .field("retries", &self.retries)
            .field("budget", &self.budget)
            .finish_non_exhaustive()
    }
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

/// A running [`Failover`].
pub(super) struct Repeater<Req> {
    settings: Failover<Req>,
    purse: Option<Purse>,
    hedger: Option<Hedger>,
}

impl<Req> Repeater<Req> {
    pub(super) fn copy(&self, request: &mut Req) -> Option<Req> {
        (self.settings.copy)(request)
    }

    pub(super) fn is_repeatable(&self, request: &Req) -> bool {
        self.settings
            .repeatable
            .as_ref()
            .is_some_and(|test| test(request))
    }

    pub(super) fn retries(&self) -> u32 {
        self.settings.retries
    }

    /// How many hedges or forks go alongside a first attempt.
    pub(super) fn companions(&self) -> u32 {
        if self.hedger.is_some() {
            1
        } else {
            self.settings.forks - 1
        }
    }

    /// How long after the first attempt they go; `None` while a hedge's delay is being learned.
    pub(super) fn companion_delay(&self) -> Option<Duration> {
        self.hedger
            .as_ref()
            .map_or(Some(Duration::ZERO), Hedger::delay)
    }

    pub(super) fn observe(&self, latency: impl FnOnce() -> Duration) {
        if let Some(hedger) = &self.hedger {
            hedger.observe(latency());
        }
    }

    pub(super) fn earn(&self) {
        self.retry_purse()
            .into_iter()
            .chain(self.hedge_purse())
            .for_each(Purse::earn);
    }

    pub(super) fn retry_purse(&self) -> Option<&Purse> {
        self.purse.as_ref()
    }

    pub(super) fn hedge_purse(&self) -> Option<&Purse> {
        self.hedger.as_ref().map(|hedger| &hedger.purse)
    }
}
