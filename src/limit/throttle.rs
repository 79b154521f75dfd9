//! A limit used by itself: one limiter behind one wait queue.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::demand::Demand;
use super::grant::Grant;
use super::limiter::{LimitStatus, Limiter};
use super::quota::Quota;
use crate::error::{ConfigError, Refusal, ensure};
use crate::queue::{Admit, AdmitContext, Blocked, Bounds, Resource, Terms, Ticket, WaitQueue};
use crate::time::{Clock, Time};

/// A throttle's queue has one limit to wait for.
const LIMIT: Resource = Resource::of(0);

/// A running limit with a clock and a wait queue. Clones share all three.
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
pub struct Throttle<Q: Quota>(Arc<Inner<Q::Limiter>>);

struct Inner<L> {
    limiter: L,
    /// How many keys its quota reads, which is what a layer was checked against.
    keys: usize,
    bounds: Bounds,
    queue: Arc<WaitQueue>,
}

impl<Q: Quota> Throttle<Q> {
    /// Starts `quota` with the default queue and clock.
    pub fn new(quota: Q) -> Result<Self, ConfigError> {
        Self::builder(quota).build()
    }

    /// Starts `quota` with another queue or clock.
    pub fn builder(quota: Q) -> ThrottleBuilder<Q> {
        ThrottleBuilder {
            quota,
            bounds: Bounds::default(),
            clock: Clock::default(),
        }
    }

    /// Takes the permits if they are free and no waiter has first claim to them.
    #[inline]
    pub fn try_acquire<'a>(&self, demand: impl Into<Demand<'a>>) -> Result<Grant, Refusal> {
        let cx = self.0.newcomer();
        (self.0.acquire(&demand.into(), &cx)).map_err(|blocked| refusal(&blocked, cx.now))
    }

    /// Answers as [`try_acquire`](Self::try_acquire) would, and spends nothing.
    pub fn check<'a>(&self, demand: impl Into<Demand<'a>>) -> Result<(), Refusal> {
        let (demand, cx) = (demand.into(), self.0.newcomer());
        let ask = demand.ask(LIMIT, &cx);
        (self.0.limiter.check(&ask)).map_err(|denial| refusal(&ask.blocked(denial), cx.now))
    }

    /// Takes the permits, waiting in the queue if need be. The place in the queue is taken at once.
    ///
    /// A call whose turn cannot come within the longest wait is refused at once, as is one that
    /// would have to wait outside a tokio runtime. Dropping the future spends nothing.
    #[inline]
    pub fn acquire<'a>(&self, demand: impl Into<Demand<'a>>) -> Acquire<Q> {
        self.admit(&demand.into())
            .map_or_else(|later| later, |grant| Acquire::decided(Ok(grant)))
    }

    /// Changes the quota. What has been spent stays spent, so the change grants no free burst.
    pub fn set_quota(&self, quota: Q) -> Result<(), ConfigError> {
        quota.validate()?;
        ensure!(
            quota.keys() <= self.0.keys,
            "a running throttle cannot start to count by another key"
        );
        ensure!(
            quota.retune(&self.0.limiter, self.clock().now()),
            "a running throttle cannot change to another kind of limit, unless it is of an `AnyQuota`"
        );
        self.0.queue.wake_all();
        Ok(())
    }

    /// How much is left.
    pub fn status(&self) -> LimitStatus {
        self.0.limiter.status(self.clock().now())
    }

    /// How many calls are in the queue.
    pub fn waiting(&self) -> usize {
        self.0.queue.waiting()
    }

    pub(super) fn keys(&self) -> usize {
        self.0.keys
    }

    #[inline]
    pub(super) fn clock(&self) -> &Clock {
        &self.0.queue.clock
    }

    /// The permits if they are to be had at once, or else the future of the verdict.
    #[inline]
    pub(super) fn admit(&self, demand: &Demand<'_>) -> Result<Grant, Acquire<Q>> {
        let cx = self.0.newcomer();
        (self.0.acquire(demand, &cx)).map_err(|blocked| self.wait(demand, blocked, cx.now))
    }

    #[cold]
    fn wait(&self, demand: &Demand<'_>, blocked: Blocked<Refusal>, now: Time) -> Acquire<Q> {
        let Inner { queue, bounds, .. } = &*self.0;
        let may_wait = blocked.is_worth_waiting(now, now + bounds.max_wait);
        let Some(Ok(runtime)) = may_wait.then(tokio::runtime::Handle::try_current) else {
            return Acquire::decided(Err(refusal(&blocked, now)));
        };
        let terms = Terms {
            cost: demand.cost,
            priority: demand.priority,
            bounds: *bounds,
            deadline: Time::NEVER,
        };
        let call = QueuedDemand {
            throttle: Arc::clone(&self.0),
            demand: demand.to_static(),
        };
        let ticket = Ticket::join(queue, call, terms, blocked, &runtime);
        Acquire(Admission::Waiting(ticket))
    }
}

impl<L: Limiter> Inner<L> {
    #[inline]
    fn newcomer(&self) -> AdmitContext<'_> {
        AdmitContext::newcomer(&self.queue, self.queue.clock.now())
    }

    #[inline(always)]
    fn acquire(
        &self,
        demand: &Demand<'_>,
        cx: &AdmitContext<'_>,
    ) -> Result<Grant, Blocked<Refusal>> {
        // Made again for a denial, so that a call that passes can keep it in registers.
        let ask = || demand.ask(LIMIT, cx);
        (self.limiter.acquire(&ask())).map_err(|denial| ask().blocked(denial))
    }
}

fn refusal(blocked: &Blocked<Refusal>, now: Time) -> Refusal {
    let retry_after = blocked.retry_after(now);
    retry_after.map_or(blocked.error, |retry_after| Refusal::Limited {
        retry_after,
    })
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
    /// The longest wait in the queue. The default is 500 ms; zero refuses at once.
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
        Ok(Throttle(Arc::new(Inner {
            limiter: self.quota.limiter("", self.clock.now()),
            keys: self.quota.keys(),
            bounds: self.bounds.validate()?,
            queue: WaitQueue::new(self.clock),
        })))
    }
}

/// The future of [`Throttle::acquire`].
#[must_use = "the permits are taken, or the place in the queue is held, until this is dropped"]
pub struct Acquire<Q: Quota>(Admission<Q::Limiter>);

enum Admission<L: Limiter> {
    Decided(Option<Result<Grant, Refusal>>),
    Waiting(Ticket<Uncollected<L>, Refusal>),
}

impl<Q: Quota> Acquire<Q> {
    #[inline]
    fn decided(verdict: Result<Grant, Refusal>) -> Self {
        Self(Admission::Decided(Some(verdict)))
    }
}

impl<Q: Quota> Future for Acquire<Q> {
    type Output = Result<Grant, Refusal>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Poll::Ready(match &mut self.0 {
            Admission::Decided(verdict) => verdict.take().expect("polled after completion"),
            Admission::Waiting(ticket) => match ready!(Pin::new(&mut *ticket).poll(cx)) {
                Some(Ok(mut permit)) => Ok(permit.grant.take().unwrap_or_default()),
                Some(Err(blocked)) => Err(refusal(&blocked, ticket.now())),
                None => Err(Refusal::Busy),
            },
        })
    }
}

impl<Q: Quota> fmt::Debug for Acquire<Q> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Acquire").finish_non_exhaustive()
    }
}

struct QueuedDemand<L> {
    throttle: Arc<Inner<L>>,
    demand: Demand<'static>,
}

impl<L: Limiter> Admit for QueuedDemand<L> {
    type Permit = Uncollected<L>;
    type Error = Refusal;

    fn admit(&mut self, cx: &AdmitContext<'_>) -> Result<Uncollected<L>, Blocked<Refusal>> {
        Ok(Uncollected {
            grant: Some(self.throttle.acquire(&self.demand, cx)?),
            throttle: Arc::clone(&self.throttle),
            demand: std::mem::take(&mut self.demand),
            date: cx.date,
        })
    }
}

/// Permits that were granted in the queue. They go back if their caller leaves without them.
struct Uncollected<L: Limiter> {
    grant: Option<Grant>,
    throttle: Arc<Inner<L>>,
    demand: Demand<'static>,
    date: Time,
}

impl<L: Limiter> Drop for Uncollected<L> {
    fn drop(&mut self) {
        if let Some(grant) = self.grant.take() {
            let Inner { limiter, queue, .. } = &*self.throttle;
            limiter.undo(&self.demand.ask_at(self.date), queue.clock.now());
            drop(grant);
            queue.wake_all();
        }
    }
}
