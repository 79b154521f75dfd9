//! What a line needs from whatever its calls are waiting to get through.

use std::task::Waker;
use std::time::Duration;

use super::Line;
use crate::error::{Error, Refusal};
use crate::limit::demand::Demand;
use crate::limit::limiter::{Ask, Denial, Grant, Limiter, Wait};
use crate::limit::token_bucket::AtomicBucket;
use crate::random::mix;
use crate::time::{Clock, Time};

/// A limiter or a cluster: something that admits a call now, or says what it must wait for.
pub(crate) trait Gate: Sized {
    type Call;
    type Pass;

    fn line(&self) -> &Line<Self>;

    fn clock(&self) -> &Clock;

    fn admit(&self, call: &mut Self::Call, turn: &Turn<'_>) -> Result<Self::Pass, Blocked>;

    /// Takes back a pass whose caller left before collecting it.
    fn revoke(&self, _: Self::Pass) {}

    /// Where the line's task runs.
    fn runtime(&self) -> Option<tokio::runtime::Handle> {
        tokio::runtime::Handle::try_current().ok()
    }
}

/// The circumstances of one try at a gate.
#[derive(Clone, Copy)]
pub(crate) struct Turn<'a> {
    pub(crate) now: Time,
    /// When the permit counts as taken: before `now` for a waiter whose timer fired late.
    pub(crate) date: Time,
    pub(crate) waker: Option<&'a Waker>,
    /// For a newcomer: the cost that waits for a resource and scope, and goes before it.
    pub(crate) queued: Option<&'a dyn Fn(u64, u64) -> u64>,
}

impl<'a> Turn<'a> {
    #[inline]
    pub(crate) fn at(now: Time) -> Self {
        Self {
            now,
            date: now,
            waker: None,
            queued: None,
        }
    }

    /// Whether the call has not been to the line.
    pub(crate) fn is_first_look(&self) -> bool {
        self.waker.is_none() && self.queued.is_none()
    }

    #[inline]
    pub(crate) fn ahead(&self, resource: u64, scope: u64) -> u64 {
        self.ahead_in(resource)(scope)
    }

    /// Takes `demand` from a limiter whose waiters queue under `resource`.
    #[inline(always)]
    pub(crate) fn take<L: Limiter + ?Sized, T>(
        &self,
        limiter: &L,
        demand: &Demand<'_>,
        resource: u64,
        keep: impl FnOnce(Grant) -> T,
    ) -> Result<T, Blocked> {
        let ahead = self.ahead_in(resource);
        match limiter.acquire(&self.ask(demand, &ahead)) {
            Ok(grant) => Ok(keep(grant)),
            Err(denial) => Err(Blocked::denied(resource, denial)),
        }
    }

    /// See [`AtomicBucket::acquire_alone`].
    #[inline(always)]
    pub(crate) fn take_alone(
        &self,
        bucket: &AtomicBucket,
        demand: &Demand<'_>,
        resource: u64,
    ) -> Result<(), Blocked> {
        let ahead = self.ahead_in(resource);
        bucket
            .acquire_alone(&self.ask(demand, &ahead))
            .map(drop)
            .map_err(|denial| Blocked::denied(resource, denial))
    }

    #[inline]
    pub(crate) fn check<L: Limiter + ?Sized>(
        &self,
        limiter: &L,
        demand: &Demand<'_>,
        resource: u64,
    ) -> Result<(), Blocked> {
        let ahead = self.ahead_in(resource);
        limiter
            .check(&self.ask(demand, &ahead))
            .map_err(|denial| Blocked::denied(resource, denial))
    }

    #[inline(always)]
    fn ahead_in(&self, resource: u64) -> impl Fn(u64) -> u64 + use<'a> {
        let queued = self.queued;
        move |scope| queued.map_or(0, |queued| queued(resource, scope))
    }

    #[inline(always)]
    fn ask<'b>(&self, demand: &'b Demand<'_>, ahead: &'b dyn Fn(u64) -> u64) -> Ask<'b>
    where
        'a: 'b,
    {
        let mut ask = demand.ask(self.date);
        ask.waker = self.waker;
        ask.queued = self.queued.map(|_| ahead);
        ask
    }
}

/// The calls that wait for the same thing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Lane(pub(super) u64);

impl Lane {
    pub(crate) fn new(resource: u64, scope: u64) -> Self {
        Self(mix(resource, scope))
    }
}

/// Why a call cannot pass now, and what would change that.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Blocked {
    pub(crate) resource: u64,
    pub(crate) scope: u64,
    /// When time alone would let it pass.
    pub(crate) until: Time,
    /// Whether a wake-up might let it pass sooner.
    pub(crate) may_wake: bool,
    pub(crate) cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    Limit,
    /// The answer is not in yet.
    Deciding,
    /// A limit that allows no wait this long.
    Refused,
    NoProvider,
    TooCostly,
    NoRoute,
    Closed,
    Panicked,
}

impl Blocked {
    pub(crate) const PANICKED: Self = Self::on(0, Cause::Panicked);

    /// Blocked until something wakes the line.
    pub(crate) const fn on(resource: u64, cause: Cause) -> Self {
        Self {
            resource,
            scope: 0,
            until: Time::NEVER,
            may_wake: true,
            cause,
        }
    }

    #[inline]
    pub(crate) fn denied(resource: u64, denial: Denial) -> Self {
        let limit = if denial.is_final {
            Cause::Refused
        } else {
            Cause::Limit
        };
        let (until, cause) = match denial.wait {
            Wait::Woken => (Time::NEVER, limit),
            Wait::Until(time) => (time, limit),
            Wait::Deciding(time) => (time, Cause::Deciding),
            Wait::Never => (Time::NEVER, Cause::TooCostly),
        };
        Self {
            resource,
            scope: denial.scope,
            until,
            may_wake: matches!(denial.wait, Wait::Woken | Wait::Deciding(_)),
            cause,
        }
    }

    pub(super) fn lane(&self) -> Lane {
        Lane::new(self.resource, self.scope)
    }

    /// Whether waiting from `now` until `deadline` could end in a pass.
    pub(crate) fn is_worth_waiting(&self, now: Time, deadline: Time) -> bool {
        match self.cause {
            Cause::Refused
            | Cause::TooCostly
            | Cause::NoRoute
            | Cause::Closed
            | Cause::Panicked => false,
            Cause::Deciding => true,
            Cause::Limit | Cause::NoProvider => {
                self.until <= deadline || (self.may_wake && now < deadline)
            }
        }
    }

    pub(crate) fn error<E>(&self, now: Time) -> Error<E> {
        match self.cause {
            Cause::Limit | Cause::Deciding | Cause::Refused | Cause::TooCostly => {
                self.refusal(now).into()
            }
            Cause::NoProvider => Error::NoProvider { cause: None },
            Cause::NoRoute => Error::NoRoute,
            Cause::Closed => Error::Closed,
            Cause::Panicked => Error::Panicked,
        }
    }

    #[inline]
    pub(crate) fn refusal(&self, now: Time) -> Refusal {
        match (self.cause, self.until) {
            (Cause::TooCostly, _) => Refusal::TooCostly,
            (Cause::Deciding, _) | (_, Time::NEVER) => Refusal::Busy,
            (_, until) => Refusal::Limited {
                retry_after: until.since(now).max(Duration::from_nanos(1)),
            },
        }
    }
}
