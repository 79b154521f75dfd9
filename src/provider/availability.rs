//! Whether a provider is ready, busy or down, readable without locking its service.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64};

use crate::queue::{Signal, Wakeup};
use crate::sync::{Lock, Mutex};
use crate::time::Time;

/// Why a provider is down. Several reasons can hold at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DownReason {
    /// It has left, or its `poll_ready` failed.
    NoService,
    Switch,
    Handle,
    /// The active check of this number, which is below [`Self::MAX_CHECKS`].
    Check(usize),
}

impl DownReason {
    pub(crate) const MAX_CHECKS: usize = 12;

    fn bit(self) -> u16 {
        1 << match self {
            Self::NoService => 0,
            Self::Switch => 1,
            Self::Handle => 2,
            Self::Check(number) => 3 + number,
        }
    }
}

#[derive(Debug, Default)]
#[repr(C)]
pub(crate) struct Availability {
    /// A bit for each [`DownReason`].
    reasons: AtomicU16,
    /// Its last `poll_ready` was `Pending`.
    is_pending: AtomicBool,
    /// Its waker has fired since that poll began.
    is_woken: AtomicBool,
    became_ready: Signal,
    cause: Mutex<Option<Arc<str>>>,
    connected_by: AtomicU64,
}

impl Availability {
    #[inline]
    pub(crate) fn is_down(&self) -> bool {
        self.reasons.load(Relaxed) != 0
    }

    pub(crate) fn is_down_for(&self, reason: DownReason) -> bool {
        self.reasons.load(Relaxed) & reason.bit() != 0
    }

    /// Why it is down, if that has a cause.
    pub(crate) fn cause(&self) -> Option<Arc<str>> {
        self.cause.locked().clone().filter(|_| self.is_down())
    }

    /// If its transport is opening a connection, when that gives up.
    pub(crate) fn connected_by(&self) -> Time {
        Time::from_nanos(self.connected_by.load(SeqCst))
    }

    /// Returns whether that was a change.
    pub(super) fn set_connected_by(&self, time: Time) -> bool {
        self.connected_by.swap(time.as_nanos(), SeqCst) != time.as_nanos()
    }

    /// Returns whether it was up until now.
    pub(super) fn add(&self, reason: DownReason, cause: Option<&str>) -> bool {
        if let Some(cause) = cause {
            *self.cause.locked() = Some(cause.into());
        }
        self.reasons.fetch_or(reason.bit(), SeqCst) == 0
    }

    /// If that was the last reason, returns whether the outage had a cause.
    pub(super) fn remove(&self, reason: DownReason) -> Option<bool> {
        let was_last = self.reasons.fetch_and(!reason.bit(), SeqCst) == reason.bit();
        was_last.then(|| self.cause.locked().take().is_some())
    }

    /// Whether polling its service would be wasted. If so, `wakeup` fires when that changes.
    #[inline]
    pub(crate) fn is_busy(&self, wakeup: Option<Wakeup<'_>>) -> bool {
        let is_busy = || self.is_pending.load(SeqCst) && !self.is_woken.load(SeqCst);
        is_busy()
            && wakeup.is_none_or(|wakeup| {
                self.became_ready.register(wakeup);
                is_busy()
            })
    }

    /// `is_woken` is cleared before the poll, so a wake-up during the poll is not lost.
    #[inline]
    pub(super) fn before_poll(&self) {
        if self.is_woken.load(SeqCst) {
            self.is_woken.store(false, SeqCst);
        }
    }

    #[inline]
    pub(super) fn after_poll(&self, is_pending: bool) {
        if self.is_pending.load(Relaxed) != is_pending {
            self.is_pending.store(is_pending, SeqCst);
            if !is_pending {
                self.became_ready.notify();
            }
        }
    }

    pub(super) fn wake(&self) {
        self.is_woken.store(true, SeqCst);
        self.became_ready.notify();
    }
}
