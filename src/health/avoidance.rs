//! Keeping calls from a provider that is suspect, but for one trial call now and then.
//!
//! A trial is due after a number of good calls elsewhere or a time, whichever comes first. Both grow
//! with each trial that fails while the peers do well.

use std::num::NonZeroU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::time::Duration;

use super::evidence::Symptom;
use crate::random::mix;
use crate::time::Time;

/// The good calls and the seconds before a trial, by how many holds came before.
const HOLDS: [(u64, u64); 4] = [(6, 1), (24, 2), (96, 4), (u64::MAX, 8)];
/// The bit that marks an avoidance which every strategy must keep to.
const BINDING: u8 = 4;
/// The bit that marks one whose bad calls have gone on.
const LASTING: u8 = 8;

/// How far the fleet has got towards the next trials and probes.
#[derive(Clone, Copy)]
pub(crate) struct Progress {
    pub(super) good_calls: u64,
    /// The time, or zero while time alone may make none due.
    pub(super) trial_time: Time,
}

/// Part of the hash of a call's key.
#[derive(Clone, Copy, Debug)]
pub(crate) struct KeyHash(NonZeroU32);

impl KeyHash {
    #[inline]
    pub(crate) fn new(hash: u64) -> Self {
        Self(NonZeroU32::MIN | ((hash ^ hash >> 32) as u32) << 1)
    }
}

#[derive(Debug, Default)]
pub(super) struct Avoidance {
    /// Zero, or one more than the symptom, perhaps with [`BINDING`] and [`LASTING`].
    cause: AtomicU8,
    trial_at: AtomicU64,
    /// The fleet's count of good calls at which a trial is due.
    trial_after: AtomicU64,
    /// Whether that, and not the time, made its last trial due.
    was_trial_earned: AtomicBool,
    /// A Bloom filter of the hashed keys that it has failed.
    failed_keys: AtomicU64,
}

impl Avoidance {
    #[inline]
    pub(super) fn symptom(&self) -> Option<Symptom> {
        let number = (self.cause.load(Relaxed) & !(BINDING | LASTING)).checked_sub(1)?;
        Symptom::ALL.get(usize::from(number)).copied()
    }

    pub(super) fn is_binding(&self) -> bool {
        self.cause.load(Relaxed) & BINDING != 0
    }

    pub(super) fn is_lasting(&self) -> bool {
        self.cause.load(Relaxed) & LASTING != 0
    }

    pub(super) fn mark_lasting(&self) {
        self.cause.fetch_or(LASTING, Relaxed);
    }

    /// Returns whether it was not avoided until now.
    pub(super) fn begin(&self, symptom: Symptom, is_binding: bool) -> bool {
        let cause = (symptom as u8 + 1) | (BINDING * u8::from(is_binding));
        self.cause.swap(cause, Relaxed) == 0
    }

    /// Returns whether it was avoided.
    pub(super) fn end(&self) -> bool {
        self.cause.swap(0, Relaxed) != 0
    }

    /// Schedules the next trial. `good_calls` is the fleet's count.
    pub(super) fn hold(&self, earlier_holds: u32, good_calls: u64, now: Time) {
        let (calls, seconds) = HOLDS[(earlier_holds as usize).min(HOLDS.len() - 1)];
        self.set_trial(
            good_calls.saturating_add(calls),
            now + Duration::from_secs(seconds),
        );
    }

    /// Puts off the next trial while one is out, though not for good.
    pub(super) fn on_trial_sent(&self, progress: Progress, now: Time) {
        self.was_trial_earned
            .store(self.is_trial_earned(progress), Relaxed);
        self.hold(u32::MAX, 0, now);
    }

    pub(super) fn set_trial(&self, after: u64, at: Time) {
        self.trial_after.store(after, Relaxed);
        self.trial_at.store(at.as_nanos(), Relaxed);
    }

    /// When the next trial is due at the latest.
    pub(super) fn trial_at(&self) -> Time {
        Time::from_nanos(self.trial_at.load(Relaxed))
    }

    pub(super) fn is_trial_due(&self, progress: Progress) -> bool {
        self.is_trial_earned(progress) || progress.trial_time >= self.trial_at()
    }

    pub(super) fn was_trial_earned(&self) -> bool {
        self.was_trial_earned.load(Relaxed)
    }

    fn is_trial_earned(&self, progress: Progress) -> bool {
        progress.good_calls >= self.trial_after.load(Relaxed)
    }

    /// A hashed call leaves its owner only if its own key has failed there, so that one bad request
    /// moves nobody else's keys.
    pub(super) fn applies_to(&self, key: Option<KeyHash>) -> bool {
        key.is_none_or(|key| self.symptom() == Some(Symptom::Failures) && self.has_failed(key))
    }

    /// Returns whether the key had failed before.
    pub(super) fn add_failed_key(&self, key: KeyHash) -> bool {
        let had_failed = self.has_failed(key);
        self.failed_keys.fetch_or(bits_of(key), Relaxed);
        had_failed
    }

    pub(super) fn fail_all_keys(&self) {
        self.failed_keys.store(u64::MAX, Relaxed);
    }

    /// Empties the filter if more than this many of its 64 bits are set.
    pub(super) fn forget_keys_over(&self, bits: u32) {
        if self.failed_keys.load(Relaxed).count_ones() > bits {
            self.failed_keys.store(0, Relaxed);
        }
    }

    fn has_failed(&self, key: KeyHash) -> bool {
        bits_of(key) & !self.failed_keys.load(Relaxed) == 0
    }
}

fn bits_of(key: KeyHash) -> u64 {
    let hash = mix(key.0.get().into(), 0);
    1 << (hash & 63) | 1 << (hash >> 6 & 63) | 1 << (hash >> 12 & 63)
}
