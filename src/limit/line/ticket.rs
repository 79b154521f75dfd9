//! A caller's place in a line. Dropping it leaves the line.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::sync::oneshot;

use super::gate::{Blocked, Gate};
use super::queues::Verdict;
use crate::sync::Lock;

pub(crate) struct Ticket<G: Gate> {
    gate: Arc<G>,
    /// The waiter's slot and number, until the verdict is collected.
    place: Option<(usize, u64)>,
    verdict: oneshot::Receiver<Verdict<G>>,
}

impl<G: Gate> Ticket<G> {
    pub(super) fn new(
        gate: &Arc<G>,
        slot: usize,
        number: u64,
        verdict: oneshot::Receiver<Verdict<G>>,
    ) -> Self {
        Self {
            gate: Arc::clone(gate),
            place: Some((slot, number)),
            verdict,
        }
    }

    pub(crate) fn gate(&self) -> &G {
        &self.gate
    }
}

impl<G: Gate> Future for Ticket<G> {
    type Output = Verdict<G>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Verdict<G>> {
        let verdict = ready!(Pin::new(&mut self.verdict).poll(cx));
        self.place = None;
        Poll::Ready(verdict.unwrap_or(Err(Blocked::PANICKED)))
    }
}

impl<G: Gate> Drop for Ticket<G> {
    fn drop(&mut self) {
        let Some((slot, number)) = self.place else {
            return;
        };
        // No round runs here: it could spend a permit on this very waiter.
        let line = self.gate.line();
        let mut state = line.state.locked();
        let is_waiting = (state.queues.waiters.get(slot)).is_some_and(|w| w.number == number);
        let waiter = is_waiting.then(|| state.queues.withdraw(slot, self.gate.clock().now()));
        let wake_driver = line.publish(&mut state);
        drop(state);
        drop(waiter);
        if wake_driver {
            line.alarm.wake_driver();
        }
        self.verdict.close();
        if let Ok(Ok(pass)) = self.verdict.try_recv() {
            self.gate.revoke(pass);
        }
    }
}
