//! The guard that counts a call as in flight, and reports how it ended.

use std::fmt;
use std::sync::Arc;

use super::meter::Reading;
use super::vitals::Vitals;
use crate::health::{Outcome, Passage};
use crate::limit::Grant;
use crate::time::Time;

/// A call that has not ended. Dropping it ends the call, with the outcome that the classifier gave
/// the response. A [`Completion`](crate::Completion) can keep it alive in a streaming body.
pub struct InFlight {
    vitals: Option<Arc<Vitals>>,
    grant: Grant,
    started: Time,
    passage: Passage,
    outcome: Option<Outcome>,
    /// Whether its duration has yet to be taken.
    timed: bool,
    slow: bool,
}

// The guard is filled and emptied where it lies: moving it about costs more than its atomics do.
impl InFlight {
    /// A guard with no call in it.
    #[inline]
    pub(crate) fn vacant() -> Self {
        Self {
            vitals: None,
            grant: Grant::default(),
            started: Time::ZERO,
            passage: Passage::Ordinary,
            outcome: None,
            timed: false,
            slow: false,
        }
    }

    /// Keeps `grant` until the call ends.
    #[inline(always)]
    pub(crate) fn hold(&mut self, grant: Grant) {
        self.grant.absorb(grant);
    }

    #[inline(always)]
    pub(crate) fn begin(&mut self, vitals: &Arc<Vitals>, passage: Passage, now: Time, timed: bool) {
        (self.started, self.passage, self.timed) = (now, passage, timed);
        self.vitals = Some(Arc::clone(vitals));
        vitals.note(Reading::Sent);
    }

    pub(crate) fn take(&mut self) -> Self {
        std::mem::replace(self, Self::vacant())
    }

    /// Ends the call with an outcome that was learned after the response, as from trailers.
    pub fn finish(mut self, outcome: Outcome) {
        if let Some(vitals) = &self.vitals
            && outcome.is_failure()
            && !self.outcome.is_some_and(Outcome::is_failure)
        {
            vitals.note_late_failure();
        }
        self.outcome = Some(outcome);
    }

    #[inline]
    pub(crate) fn started(&self) -> Time {
        self.started
    }

    /// Notes the response. Latency stops here, however long a body then streams.
    #[inline]
    pub(crate) fn answered(&mut self, outcome: Outcome) {
        self.outcome = Some(outcome);
        self.stop_clock();
        // A provider should not stay ejected for as long as its probe streams.
        if self.passage == Passage::Probe
            && outcome == Outcome::Success
            && let Some(vitals) = &self.vitals
        {
            vitals.judge(Passage::Probe, self.outcome, self.slow);
            self.passage = Passage::Ordinary;
        }
    }

    #[inline(always)]
    pub(crate) fn end(&mut self) {
        self.stop_clock();
        if let Some(vitals) = self.vitals.take() {
            vitals.judge(self.passage, self.outcome, self.slow);
            vitals.note(Reading::Ended);
        }
        // Last, so that the call has stopped counting by the time its slot wakes a waiter.
        if self.grant.holds() {
            self.grant = Grant::default();
        }
    }

    #[inline]
    fn stop_clock(&mut self) {
        if self.timed
            && let Some(vitals) = &self.vitals
        {
            self.timed = false;
            self.slow = vitals.time(self.started, self.outcome);
        }
    }
}

impl Drop for InFlight {
    #[inline]
    fn drop(&mut self) {
        if self.vitals.is_some() {
            self.end();
        }
    }
}

impl fmt::Debug for InFlight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let provider = self.vitals.as_ref().map(|vitals| &vitals.name);
        f.debug_tuple("InFlight").field(&provider).finish()
    }
}
