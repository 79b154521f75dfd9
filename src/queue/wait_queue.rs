//! The lock around the books, and what can be read without taking it.

use std::sync::Arc;
use std::task::Waker;

use tokio::runtime;

use super::blocked::{Blocked, Resource};
use super::books::{Books, ClaimFilter, Try};
use crate::sync::atomic::AtomicUsize;
use crate::sync::atomic::Ordering::{Acquire, Release};
use crate::sync::{Lock, Mutex};
use crate::time::{Clock, Time};

/// All the queues of one throttle or cluster.
pub(crate) struct WaitQueue {
    waiting: AtomicUsize,
    claimed: Arc<ClaimFilter>,
    pub(crate) clock: Clock,
    state: Mutex<State>,
}

pub(super) struct State {
    pub(super) books: Books<Box<dyn Waiter>>,
    /// One for each runtime that a waiter came from.
    pub(super) drivers: Vec<DriverSlot>,
    /// Whether a driver is in the middle of a batch. One serves at a time, which keeps the order.
    pub(super) is_serving: bool,
}

impl State {
    pub(super) fn slot(&mut self, runtime: runtime::Id) -> Option<&mut DriverSlot> {
        (self.drivers.iter_mut()).find(|slot| slot.runtime == runtime)
    }
}

/// A waiting call, whatever its type. Neither method is called under the lock.
pub(super) trait Waiter: Send {
    /// Tries the call, and keeps the verdict.
    fn admit(&mut self, queue: &Arc<WaitQueue>, this_try: &Try) -> Result<(), Blocked<()>>;

    /// Gives its caller the last verdict. For a refusal, `until` is when it could have passed.
    fn finish(self: Box<Self>, until: Time);
}

pub(super) struct DriverSlot {
    pub(super) runtime: runtime::Id,
    /// The waker of a driver that sleeps, and when its timer will fire.
    pub(super) sleeping: Option<(Waker, Time)>,
}

impl WaitQueue {
    pub(crate) fn new(clock: Clock) -> Arc<Self> {
        let claimed = Arc::<ClaimFilter>::default();
        let state = State {
            books: Books::new(Arc::clone(&claimed)),
            drivers: Vec::new(),
            is_serving: false,
        };
        Arc::new(Self {
            waiting: AtomicUsize::new(0),
            claimed,
            clock,
            state: Mutex::new(state),
        })
    }

    /// How many calls wait.
    #[inline]
    pub(crate) fn waiting(&self) -> usize {
        self.waiting.load(Acquire)
    }

    /// Has every queue tried again, after a change that could let any call pass.
    pub(crate) fn wake_all(&self) {
        self.update(|state| state.books.wake_all());
    }

    /// Has every waiter tried again, after a change in what calls must wait for.
    pub(crate) fn retry_each(&self) {
        self.update(|state| state.books.retry_each());
    }

    pub(super) fn wake(&self, resource: Resource) {
        self.update(|state| state.books.wake(resource));
    }

    /// See [`Books::cost_ahead`]. A resource that nobody waits for seldom needs the lock.
    pub(super) fn cost_ahead(&self, resource: Resource, priority: u8) -> (u64, bool) {
        if !self.claimed.may_contain(resource) {
            return (0, false);
        }
        self.state.locked().books.cost_ahead(resource, priority)
    }

    /// Makes a change under the lock, then wakes the drivers that would otherwise sleep too long.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.locked();
        let result = change(&mut state);
        self.waiting.store(state.books.len(), Release);
        // With nobody left, the drivers are woken to finish.
        let next = state.books.next_event().unwrap_or(Time::ZERO);
        let is_serving = state.is_serving;
        let oversleeping: smallvec::SmallVec<[_; 1]> = (state.drivers.iter_mut())
            .filter_map(|driver| driver.sleeping.take_if(|(_, at)| next < *at && !is_serving))
            .collect();
        drop(state);
        oversleeping.into_iter().for_each(|(waker, _)| waker.wake());
        result
    }
}
