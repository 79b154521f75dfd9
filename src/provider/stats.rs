//! A provider's recent latency and failure rate, as exponentially weighted moving averages (EWMA).
//!
//! The latency spans about 64 calls. Both fade with age, by `(1 − age ÷ 60 s)²`, so a provider that is
//! no longer called comes to look like the fleet and is tried again. Updates are plain stores: two that
//! race lose one sample, which an average can spare.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use crate::report::{CallReport, Outcome};
use crate::time::Time;

/// The age at which a history has faded away.
const FADED_NANOS: f32 = 60e9;
/// How many calls an average spans. Fewer would chase the noise in single calls.
const MEMORY: f32 = 64.0;
/// A difference in latency that says more about the client's scheduler than about a provider.
pub(crate) const NEGLIGIBLE_NANOS: f32 = 10_000.0;
/// Failures are rarer and matter more, so their average moves faster.
const FAILURE_STEP: f32 = 0.25;

#[derive(Debug, Default)]
struct AtomicF32(AtomicU32);

impl AtomicF32 {
    #[inline]
    fn get(&self) -> f32 {
        f32::from_bits(self.0.load(Relaxed))
    }

    #[inline]
    fn set(&self, value: f32) {
        self.0.store(value.to_bits(), Relaxed);
    }
}

/// The latency of the fleet's calls, which stands in for what is not known of one provider.
#[derive(Debug, Default)]
pub(super) struct FleetLatency(AtomicF32);

impl FleetLatency {
    #[inline]
    pub(super) fn nanos(&self) -> f32 {
        self.0.get()
    }

    /// A streaming estimate of the 33rd percentile: it steps down twice as far as up.
    /// Every thread reads it, so it is written only when it is well out.
    #[inline]
    fn follow(&self, average: f32) {
        let typical = self.0.get();
        if typical == 0.0 {
            self.0.set(average);
        } else if average > typical * 1.05 + NEGLIGIBLE_NANOS {
            self.0.set(typical * 1.01 + NEGLIGIBLE_NANOS * 0.01);
        } else if average < typical * 0.95 - NEGLIGIBLE_NANOS {
            self.0.set(typical * 0.98);
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Recent {
    pub(crate) nanos: f32,
    pub(crate) failure_rate: f32,
    /// The fleet's latency.
    pub(crate) typical: f32,
}

#[derive(Debug, Default)]
pub(super) struct Stats {
    updated: AtomicU64,
    average: AtomicF32,
    /// How many calls the average rests on.
    samples: AtomicF32,
    failure_rate: AtomicF32,
}

impl Stats {
    #[inline]
    pub(super) fn recent(&self, typical: &FleetLatency, now: Time) -> Recent {
        let (kept, typical) = (self.kept(now), typical.nanos());
        let evidence = self.samples.get() * kept;
        let trust = evidence / (evidence + 0.5);
        // A little better than the rest, so that even an exact strategy tries it again.
        let unknown = typical * 0.75;
        Recent {
            nanos: unknown + (self.average.get() - unknown) * trust,
            failure_rate: self.failure_rate.get() * kept,
            typical,
        }
    }

    #[inline]
    pub(super) fn average_nanos(&self) -> f32 {
        self.average.get()
    }

    /// Whether it has no average above `factor` times the fleet's, however faded.
    #[inline]
    pub(super) fn is_within(&self, typical: &FleetLatency, factor: f32) -> bool {
        self.average.get() + NEGLIGIBLE_NANOS <= (typical.nanos() + NEGLIGIBLE_NANOS) * factor
    }

    /// Adds a call. One that did not succeed says only that a reply takes at least that long.
    /// Returns whether its latency counted.
    #[inline]
    pub(super) fn on_report(&self, typical: &FleetLatency, report: &CallReport, now: Time) -> bool {
        let (kept, nanos) = (self.kept(now), report.first_byte_nanos as f32);
        let succeeded = report.outcome == Some(Outcome::Success);
        let (mut samples, average) = (self.samples.get() * kept, self.average.get());
        let counts = succeeded || nanos > average.max(typical.nanos());
        if counts {
            samples = (samples + 1.0).min(MEMORY);
            let average = average + (nanos - average) / samples;
            self.average.set(average);
            if succeeded {
                typical.follow(average);
            }
        } else if !report.is_failure() {
            return false;
        }
        let failure_rate = self.failure_rate.get() * kept;
        self.failure_rate.set(match () {
            () if report.is_failure() => failure_rate + (1.0 - failure_rate) * FAILURE_STEP,
            // Rounding down to zero keeps the slow arithmetic of subnormal numbers away.
            () if failure_rate < 1e-3 => 0.0,
            () if succeeded => failure_rate * (1.0 - FAILURE_STEP),
            () => failure_rate,
        });
        self.samples.set(samples);
        self.updated.store(now.as_nanos(), Relaxed);
        counts
    }

    /// Forgets everything, when the provider has been away.
    pub(super) fn reset(&self) {
        self.samples.set(0.0);

        self.failure_rate.set(0.0);
    }

    /// The share of the history that has not faded.
    #[inline]
    fn kept(&self, now: Time) -> f32 {
        let age = now.nanos_since(Time::from_nanos(self.updated.load(Relaxed))) as i64 as f32;
        let left = (1.0 - age * (1.0 / FADED_NANOS)).max(0.0);
        left * left
    }
}
