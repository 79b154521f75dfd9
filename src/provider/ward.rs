//! What the providers of one cluster share: the health settings, and the cap on ejections.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, MutexGuard};
use std::task::Waker;

use super::Provider;
use super::latency::Typical;
use super::meter::{Metering, Reading};
use super::vitals::Vitals;
use crate::error::{ConfigError, ensure_ratio};
use crate::health::Breaker;
use crate::sync::Lock;
use crate::time::{Clock, Time};
use crate::trace::event;

/// How closely providers are watched.
#[derive(Debug)]
pub(crate) struct Care {
    pub(crate) metering: Metering,
    pub(crate) breaker: Option<Breaker>,
    pub(crate) max_ejected: f64,
}

impl Default for Care {
    fn default() -> Self {
        Self {
            breaker: Some(Breaker::new()),
            max_ejected: 0.5,
            metering: Metering::default(),
        }
    }
}

impl Care {
    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        ensure_ratio("max_ejected", self.max_ejected)?;
        self.breaker.as_ref().map_or(Ok(()), Breaker::validate)
    }

    /// Whether it takes the duration of every call.
    pub(crate) fn needs_latency(&self) -> bool {
        self.metering.is_on()
            || self
                .breaker
                .is_some_and(|breaker| breaker.watches_latency())
    }
}

#[derive(Debug)]
pub(crate) struct Ward {
    pub(crate) clock: Clock,
    pub(crate) care: Care,
    pub(super) typical: Typical,
    /// Has every waiting call tried again.
    line: Waker,
    ejections: Mutex<Ejections>,
    /// Whether their count is above zero, for those who take no lock.
    has_ejected: AtomicBool,
    /// When the last provider will be through its warm-up.
    warm_at: AtomicU64,
    changes: AtomicU64,
}

#[derive(Debug, Default)]
struct Ejections {
    count: usize,
    allowed: usize,
}

impl Ward {
    pub(crate) fn new(clock: Clock, care: Care, line: Waker) -> Self {
        Self {
            clock,
            care,
            typical: Typical::default(),
            line,
            ejections: Mutex::default(),
            has_ejected: AtomicBool::new(false),
            warm_at: AtomicU64::new(0),
            changes: AtomicU64::new(0),
        }
    }

    pub(crate) fn wake_line(&self) {
        self.note_change();
        self.line.wake_by_ref();
    }

    /// Notes that some provider may have gained room by other means than the passing of time.
    pub(crate) fn note_change(&self) {
        self.changes.fetch_add(1, SeqCst);
    }

    pub(crate) fn changes(&self) -> u64 {
        self.changes.load(SeqCst)
    }

    /// Counts the ejections in a new fleet, and lifts those that are over its cap.
    pub(crate) fn recount<'a>(
        &self,
        fleet: &[Provider],
        leaving: impl Iterator<Item = &'a Vitals>,
    ) {
        let mut ejections = self.ejections.locked();
        // Their late failures must not use up the cap.
        leaving.for_each(|vitals| vitals.counted.store(false, Relaxed));
        let serving = fleet
            .iter()
            .filter(|provider| provider.weight() > 0)
            .count();
        // The nudge keeps 0.29 × 100 from rounding down to 28.
        ejections.allowed = (serving as f64 * self.care.max_ejected + 1e-9) as usize;
        ejections.count = 0;
        for provider in fleet {
            let (vitals, serves) = (provider.vitals(), provider.weight() > 0);
            vitals.counted.store(serves, Relaxed);
            if serves && vitals.circuit.is_open() {
                if ejections.count < ejections.allowed {
                    ejections.count += 1;
                } else {
                    vitals.circuit.close(self.clock.now());
                }
            }
        }
        self.publish(ejections);
    }

    fn publish(&self, ejections: MutexGuard<'_, Ejections>) {
        self.has_ejected.store(ejections.count > 0, Relaxed);
    }

    #[inline]
    pub(crate) fn has_ejected(&self) -> bool {
        self.has_ejected.load(Relaxed)
    }

    /// Whether no provider is ejected or warming up, so that a pick need not ask each one.
    #[inline]
    pub(crate) fn is_calm(&self, now: Time) -> bool {
        !self.has_ejected() && self.warm_at.load(Relaxed) <= now.as_nanos()
    }

    pub(super) fn note_warm_up(&self, ends: Time) {
        self.warm_at.fetch_max(ends.as_nanos(), Relaxed);
    }

    #[cold]
    pub(super) fn eject(&self, vitals: &Vitals, breaker: &Breaker) {
        let mut ejections = self.ejections.locked();
        if ejections.count < ejections.allowed
            && vitals.counted.load(Relaxed)
            && let Some(cool_down) = vitals.circuit.trip(breaker, self.clock.now())
        {
            ejections.count += 1;
            self.publish(ejections);
            vitals.note(Reading::Ejected);
            event!(
                WARN,
                "ejected: too many bad calls",
                provider = vitals.name,
                cool_down = cool_down
            );
            self.wake_line();
        }
    }

    #[cold]
    pub(super) fn readmit(&self, vitals: &Vitals) {
        let (mut ejections, now) = (self.ejections.locked(), self.clock.now());
        if vitals.circuit.close(now) {
            ejections.count = ejections
                .count
                .saturating_sub(vitals.counted.load(Relaxed).into());
            self.publish(ejections);
            vitals.recover(now);
            event!(
                INFO,
                "readmitted: its probe succeeded",
                provider = vitals.name
            );
            self.wake_line();
        }
    }
}
