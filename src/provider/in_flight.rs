//! The guard that counts an attempt as in flight, and makes its one [`CallReport`].

use std::fmt;
use std::sync::Arc;

use super::state::State;
use crate::health::CallKind;
use crate::limit::Grant;
use crate::report::{CallReport, Outcome};
use crate::time::Time;

/// A call that has not ended. Dropping it ends the call, with the outcome that the classifier gave
/// the response. A [`Completion`](crate::Completion) can keep it alive in a streaming body.
pub struct InFlight {
    state: Arc<State>,
    grant: Grant,
    sent: Time,
    /// [`Time::NEVER`] until there is a response.
    answered: Time,
    cost: u32,
    kind: CallKind,
    outcome: Option<Outcome>,
    /// Whether anything reads the report's times. If not, the clock is not read again.
    is_timed: bool,
    has_ended: bool,
}

impl InFlight {
    /// The guard of an attempt that has been [counted](State::on_sent).
    #[inline]
    pub(crate) fn new(
        state: &Arc<State>,
        kind: CallKind,
        (grant, cost): (Grant, u32),
        now: Time,
        is_timed: bool,
    ) -> Self {
        Self {
            state: Arc::clone(state),
            is_timed: is_timed || grant.holds(),
            grant,
            sent: now,
            answered: Time::NEVER,
            cost,
            kind,
            outcome: None,
            has_ended: false,
        }
    }

    /// Ends the call with an outcome that was learned after the response, as from trailers.
    pub fn finish(mut self, outcome: Outcome) {
        self.outcome = Some(outcome);
    }

    #[inline]
    pub(crate) fn sent_at(&self) -> Time {
        self.sent
    }

    /// Notes the response. Latency stops here, however long a body then streams.
    #[inline]
    pub(crate) fn on_response(&mut self, outcome: Outcome) {
        (self.answered, self.outcome) = (self.now(), Some(outcome));
        // A provider should not stay ejected for as long as its probe streams.
        if self.kind == CallKind::Probe && outcome == Outcome::Success {
            self.state.judge(self.kind, &self.report(self.answered));
            self.kind = CallKind::Ordinary;
        }
    }

    /// Ends the call as of its response, whatever then becomes of this guard.
    #[inline]
    pub(crate) fn end_at_response(&mut self) {
        self.end(self.answered);
    }

    #[inline]
    fn end(&mut self, ended: Time) {
        if std::mem::replace(&mut self.has_ended, true) {
            return;
        }
        let report = self.report(ended);
        (self.state).on_report(self.kind, &report, self.is_timed.then_some(ended));
        // Last, so that the call has stopped counting by the time its slot wakes a waiter.
        if self.grant.holds() {
            std::mem::take(&mut self.grant).finish(&report);
        }
    }

    #[inline]
    fn now(&self) -> Time {
        match self.is_timed {
            true => self.state.fleet.clock.now(),
            false => self.sent,
        }
    }

    #[inline]
    fn report(&self, ended: Time) -> CallReport {
        CallReport {
            outcome: self.outcome,
            first_byte_nanos: self.answered.min(ended).nanos_since(self.sent),
            total_nanos: ended.nanos_since(self.sent),
            cost: self.cost,
        }
    }
}

impl Drop for InFlight {
    #[inline]
    fn drop(&mut self) {
        if !self.has_ended {
            self.end(self.now());
        }
    }
}

impl fmt::Debug for InFlight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("InFlight").field(&self.state.name).finish()
    }
}
