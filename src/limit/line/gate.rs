//! What a line needs from whatever its calls are waiting to get through.

use std::task::Waker;
use std::time::Duration;

use super::Line;
use crate::error::{Error, Refusal};
use crate::limit::demand::Demand;
use crate::limit::limiter::{Ask, Denial, Limiter, Wait};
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

impl Turn<'_> {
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
        self.queued.map_or(0, |queued| queued(resource, scope))
    }

    /// The question for a limiter that reads no keys and wakes nobody, which is quicker to put.
    #[inline(always)]
    pub(crate) fn bare_ask(&self, cost: u32, resource: u64) -> Ask<'static> {
        Ask::new(self.date, cost).behind(self.ahead(resource, 0))
    }

    #[inline]
    pub(crate) fn check<L: Limiter + ?Sized>(
        &self,
        limiter: &L,
        demand: &Demand<'_>,
        resource: u64,
    ) -> Result<(), Blocked> {
        self.ask(demand, resource, |ask| limiter.check(ask))
    }

    /// Puts `question` to a limiter whose waiters queue under `resource`.
    #[inline(always)]
    pub(crate) fn ask<T>(
        &self,
        demand: &Demand<'_>,
        resource: u64,
        question: impl FnOnce(&Ask<'_>) -> Result<T, Denial>,
    ) -> Result<T, Blocked> {
        let queued = self.queued;
        let ahead = move |scope| queued.map_or(0, |queued| queued(resource, scope));
        let mut ask = demand.ask(self.date);
        ask.waker = self.waker;
        ask.queued = queued.map(|_| &ahead as _);
        question(&ask).map_err(|denial| Blocked::denied(resource, denial))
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
