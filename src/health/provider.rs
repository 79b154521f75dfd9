//! One provider's health: whether it is ejected, paused or avoided, and the evidence for that.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::avoidance::{Avoidance, KeyHash, Progress};
use super::breaker::{CallKind, CircuitBreaker};
use super::evidence::{Evidence, Symptom};
use super::pause::Pause;
use super::penalty::{Penalty, PenaltyKind};
use crate::sync::{Lock, Mutex};
use crate::time::Time;

/// While calls have to wait for room, an ejected provider is probed at least this often.
const PROBE_WHEN_NEEDED: Duration = Duration::from_secs(5);

/// Which providers a call will go to. Each level takes in those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reach {
    /// Not even those that only the default strategy avoids.
    Unsuspected,
    /// Of those, all but the ones whose bad calls have gone on.
    Unproven,
    Well,
    Avoided,
    Paused,
    /// With those that are avoided and have gone on failing, which are no better.
    Ejected,
}

#[derive(Debug, Default)]
#[repr(C)]
pub(crate) struct ProviderHealth {
    pub(crate) circuit: CircuitBreaker,
    /// Whether `record` has evidence. If not, a good call need not be added to it.
    pub(super) has_evidence: AtomicBool,
    /// Whether its last error was a timeout.
    is_timing_out: AtomicBool,
    pub(super) avoidance: Avoidance,
    pub(super) pause: Pause,
    pub(super) record: Mutex<Record>,
}

#[derive(Debug, Default)]
pub(super) struct Record {
    /// By symptom. It is dropped after many good calls in a row.
    pub(super) evidence: Option<Box<[Evidence; 3]>>,
    pub(super) good_in_a_row: u32,
    /// How many times it has been avoided since there was last no cause to.
    pub(super) holds: u32,
    /// Why it was last avoided or ejected.
    pub(super) reason: String,
    last_error: Option<String>,
}

impl ProviderHealth {
    #[inline]
    pub(crate) fn has_penalty(&self, now: Time) -> bool {
        self.circuit.is_open() || self.avoidance.symptom().is_some() || self.is_paused(now)
    }

    #[inline]
    pub(crate) fn is_paused(&self, now: Time) -> bool {
        now < self.pause.until()
    }

    /// Whether a call of this reach, perhaps with a hashed key, may go to it.
    pub(crate) fn admits(
        &self,
        reach: Reach,
        key: Option<KeyHash>,
        progress: Progress,
        now: Time,
    ) -> bool {
        let avoidance = &self.avoidance;
        let is_avoided = avoidance.symptom().is_some_and(|symptom| {
            let least_reach = match (avoidance.is_binding(), avoidance.is_lasting()) {
                (false, false) => Reach::Unproven,
                (false, true) => Reach::Well,
                (true, true) if symptom == Symptom::Failures => Reach::Ejected,
                (true, _) => Reach::Avoided,
            };
            reach < least_reach && avoidance.applies_to(key) && !avoidance.is_trial_due(progress)
        });
        !is_avoided
            && self.pause_admits(reach, now)
            && (reach == Reach::Ejected || self.circuit.admits_at() <= progress.trial_time)
    }

    /// How a call would get in, if it would. The caller holds the service's lock, and must follow
    /// this with [`on_sent`](Self::on_sent) or [`CircuitBreaker::free_probe`].
    #[cold]
    pub(crate) fn enter(&self, reach: Reach, progress: Progress, now: Time) -> Option<CallKind> {
        self.pause_admits(reach, now).then_some(())?;
        let kind = match (self.circuit.admits_at() <= progress.trial_time)
            .then(|| self.circuit.enter(now))
            .flatten()
        {
            None => (reach == Reach::Ejected).then_some(CallKind::Fallback)?,
            Some(CallKind::Ordinary)
                if self.avoidance.symptom().is_some() && self.avoidance.is_trial_due(progress) =>
            {
                CallKind::Trial
            }
            Some(CallKind::Ordinary) => CallKind::Fallback,
            Some(probe) => probe,
        };
        Some(kind)
    }

    #[cold]
    pub(crate) fn on_sent(&self, kind: CallKind, progress: Progress, now: Time) {
        if kind == CallKind::Trial {
            self.avoidance.on_trial_sent(progress, now);
        }
        self.pause.set_being_tried(self.is_paused(now));
    }

    /// Brings the probe of an ejected provider forward, because calls are waiting for room.
    pub(crate) fn on_needed(&self) {
        self.circuit.probe_within(PROBE_WHEN_NEEDED);
    }

    /// When time alone will let an ordinary call go to it.
    pub(crate) fn admits_at(&self) -> Time {
        let trial_at = self
            .avoidance
            .is_binding()
            .then(|| self.avoidance.trial_at());
        (self.circuit.admits_at().max(self.pause.until())).max(trial_at.unwrap_or_default())
    }

    /// Whether its pause may end early, when the call that is trying it does.
    pub(crate) fn is_pause_in_doubt(&self, now: Time) -> bool {
        self.is_paused(now) && !self.pause.holds(now)
    }

    /// Has a call try it at once, on news that it has come back. Only a good call clears its name.
    pub(super) fn on_back_up(&self, now: Time) {
        self.circuit.end_cool_down(now);
        self.avoidance.set_trial(0, now);
    }

    /// Whether it is ejected for leaving calls unanswered.
    pub(crate) fn seems_frozen(&self) -> bool {
        self.circuit.is_open() && self.is_timing_out.load(Relaxed)
    }

    pub(crate) fn set_last_error(&self, error: Option<String>, is_timeout: bool) {
        self.is_timing_out.store(is_timeout, Relaxed);
        self.record.locked().last_error = error;
    }

    pub(crate) fn penalty(&self, now: Time) -> Option<Penalty> {
        let (kind, until) = match self.avoidance.symptom() {
            _ if self.circuit.is_open() => (PenaltyKind::Ejected, self.circuit.admits_at()),
            _ if self.is_paused(now) => (PenaltyKind::Paused, self.pause.until()),
            Some(_) => (PenaltyKind::Avoided, self.avoidance.trial_at()),
            None => return None,
        };
        let record = self.record.locked();
        Some(Penalty {
            kind,
            reason: match kind {
                PenaltyKind::Paused => "it asked for a pause".to_owned(),
                _ => record.reason.clone(),
            },
            last_error: record.last_error.clone(),
            remaining: until.since(now),
        })
    }

    fn pause_admits(&self, reach: Reach, now: Time) -> bool {
        !self.is_paused(now) || (reach >= Reach::Paused && self.pause.may_try(now))
    }
}
