//! The task that moves a line along. It exists only while somebody waits, and owns the one timer.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, Waker};

use super::Line;
use super::gate::Gate;
use crate::time::Time;

pub(super) fn spawn<G: Gate<Call: Send, Pass: Send> + Send + Sync + 'static>(gate: &Arc<G>) {
    let driver = Driver {
        gate: Arc::clone(gate),
        finished: false,
    };
    // The model checks have no runtime, and drive the line themselves.
    if cfg!(test) {
        return driver.finish();
    }
    if let Some(runtime) = gate.runtime() {
        runtime.spawn(driver.run());
    }
}

struct Driver<G: Gate> {
    gate: Arc<G>,
    finished: bool,
}

impl<G: Gate> Driver<G> {
    async fn run(self) {
        let (gate, clock) = (&*self.gate, self.gate.clock());
        let mut timer = pin!(clock.sleep_until(Time::NEVER));
        poll_fn(|cx| {
            let Some(next) = gate.line().tend(gate, cx.waker()) else {
                return Poll::Ready(());
            };
            timer.as_mut().reset(clock.instant(next));
            if timer.as_mut().poll(cx).is_ready() {
                cx.waker().wake_by_ref();
            }
            Poll::Pending
        })
        .await;
        self.finish();
    }

    fn finish(mut self) {
        self.finished = true;
    }
}

impl<G: Gate> Drop for Driver<G> {
    /// Without a runtime nothing would end the waits, so they end now.
    fn drop(&mut self) {
        if self.finished {
            return;
        }
        self.gate
            .line()
            .update(&self.gate, |state, now, departures| {
                state.driver = None;
                while let Some(slot) = state.queues.everyone().last() {
                    let waiter = state.queues.withdraw(slot, now);
                    let verdict = Err(waiter.blocked);
                    departures.push((waiter, verdict));
                }
            });
    }
}

impl<G: Gate> Line<G> {
    /// One step of the driver. Returns when to come back, or `None` once the line is empty.
    pub(super) fn tend(&self, gate: &G, waker: &Waker) -> Option<Time> {
        self.alarm.set_driver(waker);
        self.update(gate, |state, _, _| {
            state.driver = (!state.queues.waiters.is_empty()).then(|| state.next_event());
            state.driver
        })
    }
}
