//! Whether a provider is ready, busy or down, readable without its lock.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::sync::{Arc, Mutex};
use std::task::Waker;

use super::meter::Reading;
use super::vitals::Vitals;
use super::ward::Ward;
use crate::limit::Signal;
use crate::sync::Lock;
use crate::trace::event;

/// A reason for being down. Several can hold at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Absence {
    /// It has left, or its `poll_ready` failed.
    NoService = 1,
    Switch = 2,
    Handle = 4,
    Check = 8,
    Pause = 16,
}

/// The fields that every call reads come first, and stay together.
#[derive(Debug)]
#[repr(C)]
pub(crate) struct Presence {
    pub(crate) vitals: Arc<Vitals>,
    absences: AtomicU8,
    /// Its last `poll_ready` was `Pending`.
    pending: AtomicBool,
    /// Its waker has fired since that poll began.
    woken: AtomicBool,
    ready: Signal,
    passed_over: AtomicU64,
    fault: Mutex<Option<Arc<str>>>,
}

impl Presence {
    pub(crate) fn new(name: Arc<str>, ward: Arc<Ward>) -> Self {
        Self {
            vitals: Arc::new(Vitals::new(name, ward)),
            absences: AtomicU8::new(0),
            pending: AtomicBool::new(false),
            woken: AtomicBool::new(false),
            ready: Signal::default(),
            passed_over: AtomicU64::new(0),
            fault: Mutex::new(None),
        }
    }

    #[inline]
    pub(crate) fn in_flight(&self) -> usize {
        Arc::strong_count(&self.vitals) - 1
    }

    #[inline]
    pub(crate) fn is_present(&self) -> bool {
        self.absences.load(Relaxed) == 0
    }

    pub(crate) fn is_absent_by(&self, absence: Absence) -> bool {
        self.absences.load(Relaxed) & absence as u8 != 0
    }

    /// Why it was last down, if that had a cause.
    pub(crate) fn fault(&self) -> Option<Arc<str>> {
        self.fault.locked().clone().filter(|_| !self.is_present())
    }

    pub(crate) fn set_down(&self, absence: Absence, fault: Option<Arc<str>>) {
        if fault.is_some() {
            self.fault.locked().clone_from(&fault);
        }
        if self.absences.fetch_or(absence as u8, SeqCst) == 0 {
            if let Some(cause) = &fault {
                event!(
                    WARN,
                    "provider down",
                    provider = self.vitals.name,
                    cause = cause
                );
            }
            self.vitals.ward.wake_line();
        }
    }

    pub(crate) fn set_up(&self, absence: Absence) {
        if self.absences.fetch_and(!(absence as u8), SeqCst) != absence as u8 {
            return;
        }
        let vitals = &self.vitals;
        let had_failed = self.fault.locked().take().is_some();
        if had_failed && absence != Absence::Pause {
            let now = vitals.ward.clock.now();
            vitals.recover(now);
            vitals.circuit.invite_probe(now);
            event!(INFO, "provider up", provider = vitals.name);
        }
        vitals.ward.wake_line();
    }

    /// Whether polling it would be wasted. If so, `waker` hears when that changes.
    #[inline]
    pub(crate) fn is_busy(&self, waker: Option<&Waker>) -> bool {
        let is_busy = || self.pending.load(SeqCst) && !self.woken.load(SeqCst);
        is_busy()
            && waker.is_none_or(|waker| {
                self.ready.register(waker);
                is_busy()
            })
    }

    #[inline]
    pub(super) fn before_poll(&self) {
        if self.woken.load(SeqCst) {
            self.woken.store(false, SeqCst);
        }
    }

    #[inline]
    pub(super) fn after_poll(&self, pending: bool) {
        if self.pending.load(Relaxed) != pending {
            self.pending.store(pending, SeqCst);
            if !pending {
                self.ready.notify();
            }
        }
    }

    pub(super) fn wake(&self) {
        self.woken.store(true, SeqCst);
        self.ready.notify();
    }

    pub(crate) fn pass_over(&self) {
        self.passed_over.fetch_add(1, Relaxed);
        self.vitals.note(Reading::PassedOver);
    }

    pub(crate) fn passed_over(&self) -> u64 {
        self.passed_over.load(Relaxed)
    }
}
