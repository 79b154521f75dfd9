//! The task that serves the queues. It exists only while somebody waits, and has one timer for all.
//!
//! Each runtime that a waiter came from gets a driver, and any driver serves any waiter. So no call
//! depends on another caller's runtime, which may have stopped running.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, Waker};

use tokio::runtime;

use super::books::Step;
use super::wait_queue::{DriverSlot, State, WaitQueue};
use crate::sync::contain;
use crate::time::Time;

/// A driver yields to other tasks after this many tries.
const BATCH: usize = 64;

pub(super) struct Driver {
    queue: Arc<WaitQueue>,
    /// `None` once it has finished.
    runtime: Option<runtime::Id>,
}

impl Driver {
    /// A driver for `runtime`, unless it has one. The caller must run it.
    pub(super) fn needed(
        queue: &Arc<WaitQueue>,
        state: &mut State,
        runtime: runtime::Id,
    ) -> Option<Self> {
        if state.drivers.iter().any(|slot| slot.runtime == runtime) {
            return None;
        }
        let sleeping = None;
        state.drivers.push(DriverSlot { runtime, sleeping });
        Some(Self {
            queue: Arc::clone(queue),
            runtime: Some(runtime),
        })
    }

    pub(super) async fn run(mut self) {
        let clock = self.queue.clock.clone();
        let mut timer = pin!(clock.sleep_until(Time::NEVER));
        poll_fn(|cx| {
            let Some(next) = self.serve(cx.waker()) else {
                return Poll::Ready(());
            };
            timer.as_mut().reset(clock.instant(next));
            if next <= clock.now() || timer.as_mut().poll(cx).is_ready() {
                cx.waker().wake_by_ref();
            }
            Poll::Pending
        })
        .await;
    }

    /// Serves a batch. Returns when to come back if not woken first, or `None` once nobody waits.
    pub(super) fn serve(&mut self, waker: &Waker) -> Option<Time> {
        let runtime = self.runtime?;
        let begin = |state: &mut State| {
            state.slot(runtime)?.sleeping = None;
            (!std::mem::replace(&mut state.is_serving, true)).then_some(())
        };
        let is_my_turn = self.queue.update(begin).is_some();
        if is_my_turn {
            (0..BATCH).try_for_each(|_| self.step());
        }
        let waker = waker.clone();
        self.queue.update(|state| {
            state.is_serving &= !is_my_turn;
            let Some(next) = state.books.next_event() else {
                state.drivers.retain(|slot| slot.runtime != runtime);
                self.runtime = None;
                return None;
            };
            // The driver that is serving wakes this one when it has finished.
            let next = if state.is_serving { Time::NEVER } else { next };
            state.slot(runtime)?.sleeping = Some((waker, next));
            Some(next)
        })
    }

    /// Takes one waiter out of the books, unlocks, and only then tries it.
    fn step(&self) -> Option<()> {
        let queue = &self.queue;
        let finished = match queue.update(|state| state.books.next_step(queue.clock.now()))? {
            Step::Refuse(waiter, until) => Some((waiter, until)),
            Step::Try(mut waiter, this_try) => match contain(|| waiter.admit(queue, &this_try)) {
                Some(Err(blocked)) => {
                    queue.update(|state| state.books.blocked(waiter, &this_try, blocked))
                }
                admitted => {
                    queue.update(|state| state.books.admitted(&this_try));
                    // Dropping a waiter that panicked tells its caller so.
                    admitted.map(|_| (waiter, Time::ZERO))
                }
            },
        };
        if let Some((waiter, until)) = finished {
            contain(|| waiter.finish(until));
        }
        Some(())
    }
}

impl Drop for Driver {
    /// Its runtime has shut down. Without a driver nothing would end the waits, so they end now.
    fn drop(&mut self) {
        let Some(runtime) = self.runtime else {
            return;
        };
        let orphans = self.queue.update(|state| {
            state.drivers.retain(|slot| slot.runtime != runtime);
            state.drivers.is_empty().then(|| state.books.remove_all())
        });
        for (waiter, until) in orphans.unwrap_or_default() {
            waiter.finish(until);
        }
    }
}
