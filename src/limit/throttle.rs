//! A limit used by itself.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::demand::Demand;
use super::limiter::{Ask, Grant, LimitStatus, Limiter};
use super::line::{Blocked, Bounds, Entry, Gate, Line, Terms, Ticket, Turn};
use super::quota::Quota;
use crate::error::{ConfigError, Refusal, ensure};
use crate::time::{Clock, Time};

/// A running limit with a clock and a waiting line. Clones share all three.
///
/// ```
/// use tower_cluster::limit::{Throttle, TokenBucket};
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), tower::BoxError> {
/// let throttle = Throttle::new(TokenBucket::per_second(10).burst(1))?;
/// let _first = throttle.try_acquire(1)?;
/// assert!(throttle.try_acquire(1).is_err());
///
/// let start = tokio::time::Instant::now();
/// let _second = throttle.acquire(1).await?;
/// assert_eq!(start.elapsed().as_millis(), 100);
/// # Ok(()) }
/// ```
pub struct Throttle<Q: Quota>(Arc<Shared<Q::Limiter>>);

impl<Q: Quota> Throttle<Q> {
    /// Starts `quota` with the default line and clock.
    pub fn new(quota: Q) -> Result<Self, ConfigError> {
        Self::builder(quota).build()
    }

    /// Starts `quota` with another line or clock.
    pub fn builder(quota: Q) -> ThrottleBuilder<Q> {
        ThrottleBuilder {
            quota,
            bounds: Bounds::default(),
            clock: Clock::default(),
        }
    }

    /// Takes the permits if they are free and no waiter has first claim to them.
    #[inline(always)]
    pub fn try_acquire<'a>(&self, demand: impl Into<Demand<'a>>) -> Result<Grant, Refusal> {
        let demand = demand.into();
        self.0.decide(&demand, |turn| self.0.acquire(&demand, turn))
    }

    /// Answers as [`try_acquire`](Self::try_acquire) would, and spends nothing.
    pub fn check<'a>(&self, demand: impl Into<Demand<'a>>) -> Result<(), Refusal> {
        let demand = demand.into();
        (self.0).decide(&demand, |turn| turn.check(&self.0.limiter, &demand, 0))
    }

    /// Takes the permits, waiting in line if need be. The place in line is taken at once.
    ///
    /// A call whose turn cannot come within the longest wait is refused at once, as is one that
    /// would have to wait outside a tokio runtime. Dropping the future spends nothing.
    #[inline]
    pub fn acquire<'a>(&self, demand: impl Into<Demand<'a>>) -> Acquire<Q> {
        let mut grant = Grant::default();
        let delay = self.admit(&demand.into(), &mut grant);
        Acquire(delay.map_or(Admission::Decided(Some(Ok(grant))), |admission| *admission))
    }

    /// Changes the quota. What has been spent stays spent, so the change grants no free burst.
    pub fn set_quota(&self, quota: Q) -> Result<(), ConfigError> {
        quota.validate()?;
        ensure!(
            quota.keys() <= self.0.keys,
            "a running throttle cannot start to count by another key"
        );
        ensure!(
            quota.retune(&self.0.limiter, self.0.clock.now()),
            "a running throttle cannot change to another kind of limit: {quota:?}"
        );
        self.0.line.waker().wake();
        Ok(())
    }

    /// How much is left.
    pub fn status(&self) -> LimitStatus {
        self.0.limiter.status(self.0.clock.now())
    }

    /// How many calls are in line.
    pub fn waiting(&self) -> usize {
        self.0.line.waiting()
    }

    pub(super) fn keys(&self) -> usize {
        self.0.keys
    }

    /// Fills in `grant` if it is to be had at once. Anything else is rare enough to box.
    #[inline(always)]
    pub(super) fn admit(
        &self,
        demand: &Demand<'_>,
        grant: &mut Grant,
    ) -> Option<Box<Admission<Q>>> {
        let now = self.0.clock.now();
        if self.0.line.is_clear(now) {
            let take = |ask: &Ask<'_>| self.0.limiter.acquire(ask).map(|taken| grant.absorb(taken));
            match Turn::at(now).ask(demand, 0, take) {
                Ok(()) => return None,
                Err(blocked) if self.0.line.may_help(&blocked, now) => {}
                Err(blocked) => {
                    return Some(Box::new(Admission::Decided(Some(
                        Err(blocked.refusal(now)),
                    ))));
                }
            }
        }
        self.enter(demand).map(|taken| grant.absorb(taken)).err()
    }

    #[cold]
    fn enter(&self, demand: &Demand<'_>) -> Result<Grant, Box<Admission<Q>>> {
        let terms = Terms {
            cost: demand.cost,
            priority: demand.priority,
            deadline: Time::NEVER,
        };
        match Line::enter(&self.0, demand.to_static(), terms) {
            Entry::Decided(Ok(granted)) => Ok(granted.grant),
            Entry::Decided(refusal) => {
                Err(Box::new(Admission::Decided(Some(self.0.conclude(refusal)))))
            }
            Entry::Waiting(ticket) => Err(Box::new(Admission::Waiting(ticket))),
        }
    }
}

impl<Q: Quota> Clone for Throttle<Q> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<Q: Quota> fmt::Debug for Throttle<Q> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Throttle").field(&self.status()).finish()
    }
}

/// The settings of a [`Throttle`].
#[derive(Debug)]
#[must_use]
pub struct ThrottleBuilder<Q> {
    quota: Q,
    bounds: Bounds,
    clock: Clock,
}

impl<Q: Quota> ThrottleBuilder<Q> {
    /// The longest wait in line. The default is 500 ms; zero refuses at once.
    pub fn max_wait(mut self, max_wait: Duration) -> Self {
        self.bounds.max_wait = max_wait;
        self
    }

    /// How many calls may wait for the same key, or for an unkeyed limit. The default is 10,000.
    /// Four times as many may wait in all.
    pub fn max_waiting(mut self, max_waiting: usize) -> Self {
        self.bounds.max_waiting = max_waiting;
        self
    }

    /// The clock. The default is tokio's.
    pub fn clock(mut self, clock: Clock) -> Self {
        self.clock = clock;
        self
    }

    /// Checks the settings and starts the limit.
    pub fn build(self) -> Result<Throttle<Q>, ConfigError> {
        self.quota.validate()?;
        Ok(Throttle(Arc::new(Shared {
            limiter: self.quota.limiter("", self.clock.now()),
            keys: self.quota.keys(),
            line: Line::new(self.bounds.validate()?),
            clock: self.clock,
        })))
    }
}

/// The future of [`Throttle::acquire`].
#[must_use = "the permits are taken, or the place in line is held, until this is dropped"]
pub struct Acquire<Q: Quota>(Admission<Q>);

impl<Q: Quota> Future for Acquire<Q> {
    type Output = Result<Grant, Refusal>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.poll(cx)
    }
}

impl<Q: Quota> fmt::Debug for Acquire<Q> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Acquire").finish_non_exhaustive()
    }
}

pub(super) enum Admission<Q: Quota> {
    Decided(Option<Result<Grant, Refusal>>),
    Waiting(Ticket<Shared<Q::Limiter>>),
}

impl<Q: Quota> Admission<Q> {
    #[inline]
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Grant, Refusal>> {
        Poll::Ready(match self {
            Self::Decided(verdict) => verdict.take().expect("polled after completion"),
            Self::Waiting(ticket) => {
                let verdict = ready!(Pin::new(&mut *ticket).poll(cx));
                ticket.gate().conclude(verdict)
            }
        })
    }
}

pub(super) struct Shared<L: Limiter> {
    limiter: L,
    /// How many keys its quota reads, which is what a layer was checked against.
    keys: usize,
    clock: Clock,
    line: Line<Self>,
}

/// A grant made in line, with what it takes to undo it.
pub(super) struct Granted {
    grant: Grant,
    demand: Demand<'static>,
    date: Time,
}

impl<L: Limiter> Shared<L> {
    #[inline(always)]
    fn acquire(&self, demand: &Demand<'_>, turn: &Turn<'_>) -> Result<Grant, Blocked> {
        turn.ask(demand, 0, |ask| self.limiter.acquire(ask))
    }

    /// Gets an answer without joining the line, and without jumping it.
    #[inline(always)]
    fn decide<T>(
        &self,
        demand: &Demand<'_>,
        question: impl Fn(&Turn<'_>) -> Result<T, Blocked>,
    ) -> Result<T, Refusal> {
        let answer = |turn: &Turn<'_>| question(turn).map_err(|blocked| blocked.refusal(turn.now));
        let now = self.clock.now();
        if self.line.waiting() == 0 {
            answer(&Turn::at(now))
        } else {
            self.line.consult(self, demand.priority, answer)
        }
    }

    fn conclude(&self, verdict: Result<Granted, Blocked>) -> Result<Grant, Refusal> {
        verdict
            .map(|granted| granted.grant)
            .map_err(|blocked| blocked.refusal(self.clock.now()))
    }
}

impl<L: Limiter> Gate for Shared<L> {
    type Call = Demand<'static>;
    type Pass = Granted;

    fn line(&self) -> &Line<Self> {
        &self.line
    }

    fn clock(&self) -> &Clock {
        &self.clock
    }

    fn admit(&self, demand: &mut Demand<'static>, turn: &Turn<'_>) -> Result<Granted, Blocked> {
        Ok(Granted {
            grant: self.acquire(demand, turn)?,
            demand: std::mem::take(demand),
            date: turn.date,
        })
    }

    fn revoke(
        &self,
        Granted {
            grant,
            demand,
            date,
        }: Granted,
    ) {
        self.limiter.undo(&demand.ask(date), self.clock.now());
        drop(grant);
        self.line.waker().wake();
    }
}
