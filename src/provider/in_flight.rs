//! The guard that counts a call as in flight, and reports how it ended.

use std::fmt;
use std::sync::Arc;

use super::vitals::Vitals;
use crate::health::{Outcome, Passage};
use crate::limit::Grant;
use crate::time::Time;

/// A call that has not ended. Dropping it ends the call, with the outcome that the classifier gave
/// the response. A [`Completion`](crate::Completion) can keep it alive in a streaming body.
pub struct InFlight {
    // First, so that the call has stopped counting by the time its slot wakes a waiter.
    vitals: Option<Arc<Vitals>>,
    _grant: Grant,
    started: Time,
    passage: Passage,
    outcome: Option<Outcome>,
    /// Whether its duration has yet to be taken.
    timed: bool,
    slow: bool,
}

impl InFlight {
    #[inline]
    pub(crate) fn begin(
        vitals: &Arc<Vitals>,
        grant: Grant,
        passage: Passage,
        started: Time,
        timed: bool,
    ) -> Self {
        Self {
            vitals: Some(Arc::clone(vitals)),
            _grant: grant,
            started,
            passage,
            outcome: None,
            timed,
            slow: false,
        }
    }

    /// Stands in for a call whose end has been reported.
    #[inline]
    pub(crate) fn ended() -> Self {
        Self {
            vitals: None,
            _grant: Grant::default(),
            started: Time::ZERO,
            passage: Passage::Ordinary,
            outcome: None,
            timed: false,
            slow: false,
        }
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
        self.stop_clock();
        if let Some(vitals) = &self.vitals {
            vitals.judge(self.passage, self.outcome, self.slow);
        }
    }
}

impl fmt::Debug for InFlight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let provider = self.vitals.as_ref().map(|vitals| &vitals.name);
        f.debug_tuple("InFlight").field(&provider).finish()
    }
}
