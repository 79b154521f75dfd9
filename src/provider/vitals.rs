//! What the ends of calls teach about a provider.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use super::latency::{Ending, History, Recent};
use super::meter::{Meter, Percentiles, Reading};
use super::ward::Ward;
use super::warmth::Warmth;
use crate::health::{Circuit, Outcome, Passage};
use crate::time::Time;

/// Each call in flight holds one pointer to this and nothing else does but its `Presence`, so the
/// pointer count is the count of calls. The alignment gives that count its own cache lines.
#[derive(Debug)]
#[repr(C, align(128))]
pub(crate) struct Vitals {
    // What every call reads comes first, in one cache line.
    meter: Option<Box<Meter>>,
    pub(crate) ward: Arc<Ward>,
    pub(crate) warmth: Warmth,
    pub(crate) circuit: Circuit,
    history: History,
    failed: AtomicU64,
    pub(crate) name: Arc<str>,
    /// Whether it is in the fleet with some weight, and so counts towards the cap on ejections.
    pub(super) counted: AtomicBool,
}

impl Vitals {
    pub(super) fn new(name: Arc<str>, ward: Arc<Ward>) -> Self {
        Self {
            meter: ward.care.metering.meter(&name),
            circuit: Circuit::default(),
            warmth: Warmth::default(),
            ward,
            name,
            counted: AtomicBool::new(false),
            failed: AtomicU64::new(0),
            history: History::default(),
        }
    }

    #[inline]
    pub(super) fn failed(&self) -> u64 {
        self.failed.load(Relaxed)
    }

    #[inline]
    pub(crate) fn recent(&self, now: Time) -> Recent {
        self.history.recent(&self.ward.typical, now)
    }

    /// A quick test that [`recent`](Self::recent) would show nothing wrong. It may miss some.
    #[inline]
    pub(crate) fn is_sound(&self, tolerance: f32) -> bool {
        self.history.is_sound(&self.ward.typical, tolerance)
    }

    #[inline]
    pub(super) fn note(&self, reading: Reading) {
        if let Some(meter) = &self.meter {
            meter.note(reading);
        }
    }

    pub(crate) fn percentiles(&self, now: Time) -> Option<Percentiles> {
        self.meter.as_ref()?.percentiles(now.as_nanos())
    }

    /// Holds no grudge for the calls that a lost connection took with it.
    pub(super) fn reconnect(&self, now: Time) {
        self.history.forgive();
        self.circuit.invite_probe(now);
        self.ward.wake_line();
    }

    /// Treats the provider as new, after an outage.
    pub(super) fn recover(&self, now: Time) {
        self.start_warm_up(self.warmth.period(), Duration::ZERO, now);
        self.history.clear();
    }

    pub(crate) fn start_warm_up(&self, period: Duration, uptime: Duration, now: Time) {
        self.warmth.start(period, uptime, now);
        self.ward.note_warm_up(self.warmth.warm_at());
    }

    /// Notes how long a call has taken. Returns whether that is slow.
    #[inline]
    pub(super) fn time(&self, started: Time, outcome: Option<Outcome>) -> bool {
        let ending = match outcome {
            Some(Outcome::Success) => Ending::Succeeded,
            Some(Outcome::ProviderFault | Outcome::NeverSent) => Ending::Failed,
            Some(Outcome::CallerFault) | None => Ending::CutShort,
        };
        let Ward {
            clock,
            typical,
            care,
            ..
        } = &*self.ward;
        let now = clock.now();
        self.history
            .record(typical, now, now.nanos_since(started), ending);
        if outcome.is_some() {
            self.note(Reading::Answered {
                nanos: now.nanos_since(started),
                at: now.as_nanos(),
            });
        }
        care.breaker
            .as_ref()
            .is_some_and(|breaker| breaker.is_slow(now.since(started)))
    }

    /// Notes that a call which began well has failed.
    pub(super) fn note_late_failure(&self) {
        self.history
            .record(&self.ward.typical, self.ward.clock.now(), 0, Ending::Failed);
    }

    /// Takes the verdict on a call; `None` if it was cancelled.
    #[inline]
    pub(super) fn judge(&self, passage: Passage, outcome: Option<Outcome>, slow: bool) {
        let is_routine = passage == Passage::Ordinary && outcome == Some(Outcome::Success) && !slow;
        if !(is_routine && self.circuit.is_spotless()) {
            self.judge_news(passage, outcome, slow);
        }
    }

    fn judge_news(&self, passage: Passage, outcome: Option<Outcome>, slow: bool) {
        let failed = outcome.is_some_and(Outcome::is_failure);
        if failed {
            self.failed.fetch_add(1, Relaxed);
            self.note(Reading::Failed);
        }
        let Some(breaker) = &self.ward.care.breaker else {
            return;
        };
        let counts = failed || slow || outcome == Some(Outcome::Success);
        match passage {
            Passage::Ordinary if counts && self.circuit.record(breaker, failed, slow) => {
                self.ward.eject(self, breaker);
            }
            Passage::Ordinary => {}
            Passage::Probe if failed || slow => {
                self.circuit.probe_failed(breaker, self.ward.clock.now())
            }
            Passage::Probe if counts => self.ward.readmit(self),
            Passage::Probe => {
                self.circuit.probe_abandoned();
                self.ward.wake_line();
            }
        }
    }
}
