//! A pause that a provider has asked for. It may have meant only one caller, so when no other
//! provider will do, one call at a time tries it, until three in a row have been refused.
//!
//! Each pause that a good call ends shows that the provider refuses only some callers. It then takes
//! three more refusals for the next to hold.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use crate::time::Time;

const REFUSALS_TO_HOLD: u32 = 3;
const MAX_DISPROVED: u32 = 10;

#[derive(Debug, Default)]
pub(super) struct Pause {
    until: AtomicU64,
    firm_until: AtomicU64,
    refusals: AtomicU32,
    /// How many pauses in a row a good call has ended.
    disproved: AtomicU32,
    is_being_tried: AtomicBool,
}

impl Pause {
    #[inline]
    pub(super) fn until(&self) -> Time {
        Time::from_nanos(self.until.load(Relaxed))
    }

    /// Returns whether it was not paused until now.
    pub(super) fn extend(&self, until: Time, now: Time) -> bool {
        let earlier = self.until.fetch_max(until.as_nanos(), Relaxed);
        let is_new = earlier <= now.as_nanos();
        if is_new {
            self.is_being_tried.store(false, Relaxed);
            self.forget_refusals();
            if earlier > self.firm_until.load(Relaxed) {
                self.disproved.store(0, Relaxed);
            }
        }
        is_new
    }

    pub(super) fn count_refusal(&self) {
        self.refusals.fetch_add(1, Relaxed);
    }

    pub(super) fn forget_refusals(&self) {
        self.refusals.store(0, Relaxed);
    }

    /// Lets no call try it before `until`.
    pub(super) fn hold(&self, until: Time) {
        self.firm_until.fetch_max(until.as_nanos(), Relaxed);
    }

    pub(super) fn holds(&self, now: Time) -> bool {
        self.refusals.load(Relaxed) >= REFUSALS_TO_HOLD * (1 + self.disproved.load(Relaxed))
            || now.as_nanos() < self.firm_until.load(Relaxed)
    }

    pub(super) fn may_try(&self, now: Time) -> bool {
        !self.holds(now) && !self.is_being_tried.load(Relaxed)
    }

    /// Returns whether that was a change.
    pub(super) fn set_being_tried(&self, is_tried: bool) -> bool {
        self.is_being_tried.swap(is_tried, Relaxed) != is_tried
    }

    /// Ends it after a good call.
    pub(super) fn end(&self) {
        self.until.store(self.firm_until.load(Relaxed), Relaxed);
        (self.disproved).store(
            (self.disproved.load(Relaxed) + 1).min(MAX_DISPROVED),
            Relaxed,
        );
    }
}
