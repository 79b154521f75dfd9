//! Hedged requests, from "The Tail at Scale" (Dean and Barroso): a call that outlasts most others gets
//! a second attempt, and the first good reply wins.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::error::{ConfigError, ensure, ensure_span};
use crate::health::Budget;

pub(super) const MAX_EXTRA_ATTEMPTS: u32 = 100;
/// Calls seen before a percentile is trusted.
const LEARNING_CALLS: u64 = 100;
/// How far a slow call moves the estimate, once it has settled.
const STEP: f64 = 0.02;

/// When to send a hedge, and how many; see [`Failover::hedge`](crate::Failover::hedge).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Hedge {
    trigger: Trigger,
    pub(super) budget: Budget,
    /// How many attempts there are in all, if the hedges are a series.
    pub(crate) series: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Trigger {
    Quantile(f64),
    Delay(Duration),
}

impl Hedge {
    /// Hedges a call that has outlasted 96% of recent ones, within a budget of 5%.
    pub fn new() -> Self {
        Self::at_quantile(0.96)
    }

    /// Hedges a call that has outlasted this share of recent ones, once 100 calls have been seen.
    pub fn at_quantile(quantile: f64) -> Self {
        Self {
            trigger: Trigger::Quantile(quantile),
            budget: Budget::ratio(0.05),
            series: None,
        }
    }

    /// Hedges a call that has lasted this long.
    pub fn after(delay: Duration) -> Self {
        Self {
            trigger: Trigger::Delay(delay),
            ..Self::new()
        }
    }

    /// The cap on hedges across all calls. The default is 0.05 for each call.
    #[must_use]
    pub fn budget(mut self, budget: Budget) -> Self {
        self.budget = budget;
        self
    }

    /// Hedges as gRPC does: up to this many attempts in all, one after each delay, which may be zero.
    /// A failure sends the next at once, a hedge shares a provider if it must, and the budget for
    /// retries pays. By default there is one hedge.
    #[must_use]
    pub fn attempts(mut self, attempts: u32) -> Self {
        self.series = Some(attempts);
        self
    }

    pub(crate) fn quantile(&self) -> Option<f64> {
        match self.trigger {
            Trigger::Quantile(quantile) => Some(quantile),
            Trigger::Delay(_) => None,
        }
    }

    pub(super) fn validate(&self) -> Result<(), ConfigError> {
        if let Some(attempts) = self.series {
            ensure!(
                (2..=MAX_EXTRA_ATTEMPTS).contains(&attempts),
                "a hedge's attempts must be from 2 to {MAX_EXTRA_ATTEMPTS}, not {attempts}"
            );
        }
        match self.trigger {
            Trigger::Quantile(quantile) => {
                ensure!(
                    quantile > 0.0 && quantile < 1.0,
                    "a hedge's quantile must be above 0 and below 1, not {quantile}"
                );
            }
            Trigger::Delay(Duration::ZERO) if self.series.is_some() => {}
            Trigger::Delay(delay) => ensure_span("a hedge's delay", delay)?,
        }
        self.budget.validate()
    }
}

impl Default for Hedge {
    fn default() -> Self {
        Self::new()
    }
}

/// A streaming estimate of one quantile of latency, in a single number. A slower call multiplies it
/// up and a faster one down, in a proportion that balances only at the quantile.
#[derive(Default)]
pub(crate) struct LatencyQuantile {
    /// Nanoseconds, as the bits of an `f64`.
    estimate: AtomicU64,
    seen: AtomicU64,
}

impl LatencyQuantile {
    /// How long after the first attempt `hedge` goes; `None` while that is being learned.
    pub(crate) fn delay(&self, hedge: Hedge) -> Option<Duration> {
        match hedge.trigger {
            Trigger::Delay(delay) => Some(delay),
            Trigger::Quantile(_) => (self.seen.load(Relaxed) >= LEARNING_CALLS).then(|| {
                Duration::from_nanos((f64::from_bits(self.estimate.load(Relaxed)) as u64).max(1))
            }),
        }
    }

    pub(crate) fn observe(&self, quantile: f64, latency: Duration) {
        let (latency, seen) = (latency.as_nanos() as f64, self.seen.load(Relaxed));
        let estimate = f64::from_bits(self.estimate.load(Relaxed));
        // Early steps are long, so that a first call that was unusually slow or quick is soon outweighed.
        let step = (4.0 / (1.0 - quantile) / (seen + 1) as f64).clamp(STEP, 2.0);
        if step > STEP || seen < LEARNING_CALLS {
            self.seen.store(seen + 1, Relaxed);
        }
        let moved = match latency > estimate {
            _ if seen == 0 => latency,
            true => estimate * (step * quantile).exp(),
            false => estimate * (-step * (1.0 - quantile)).exp(),
        };
        self.estimate.store(moved.max(1000.0).to_bits(), Relaxed);
    }
}
