//! The default strategy: by weight, unless another provider would clearly answer sooner.

use super::least_active::validate_sample;
use super::{Candidates, LoadBalance, Pick};
use crate::error::{ConfigError, ensure};
use crate::provider::Provider;
use crate::time::Time;

/// A provider that fails every call looks this many times slower, however fast it fails.
const FAILURE_PENALTY: f32 = 100.0;

/// Draws a provider by weight, and keeps it unless one of a few more draws is clearly better by
/// calls in flight, recent latency and recent failures. What it has learned fades within seconds.
#[derive(Clone, Copy, Debug)]
pub struct LatencyAware {
    sample: Option<usize>,
    tolerance: f32,
}

impl LatencyAware {
    /// The default strategy.
    pub fn new() -> Self {
        Self {
            sample: Some(6),
            tolerance: 1.5,
        }
    }

    /// Dubbo's shortest response: of all providers, the least `(calls in flight + 1) × latency`.
    pub fn shortest_response() -> Self {
        Self {
            sample: None,
            tolerance: 1.0,
        }
    }

    /// How many providers to draw, from 2 to 1,024. The default is 6.
    #[must_use]
    pub fn sample(mut self, providers: usize) -> Self {
        self.sample = Some(providers);
        self
    }

    /// Latencies within this factor of each other count as equal, so that noise does not override
    /// weights. The default is 1.5.
    #[must_use]
    pub fn tolerance(mut self, factor: f32) -> Self {
        self.tolerance = factor;
        self
    }

    /// Whether `rival` should take the call from `best`.
    #[inline]
    fn prefers(&self, rival: Standing, best: Standing) -> bool {
        // A provider of twice the weight is meant to carry twice the calls.
        let unit = rival.weight.min(best.weight);
        let load = |of: Standing, other: Standing| (of.weight + of.in_flight * unit) * other.weight;
        let slower = |of: Standing, other: Standing| of.latency.max(other.latency * self.tolerance);
        let margin = if self.sample.is_some() { 1.25 } else { 1.0 };
        load(rival, best) * slower(rival, best) * rival.latency * margin
            < load(best, rival) * slower(best, rival) * best.latency
    }
}

impl Default for LatencyAware {
    fn default() -> Self {
        Self::new()
    }
}

impl<Req> LoadBalance<Req> for LatencyAware {
    #[inline]
    fn pick(&self, _: &Req, candidates: &Candidates<'_>) -> Option<Pick> {
        let (fleet, now) = (candidates.fleet(), candidates.now());
        let drawn = candidates.draw()?;
        // Only a call can clear an ejected provider's bad record.
        if fleet[drawn].vitals().circuit.is_open() {
            return Some(Pick::Prefer(drawn));
        }
        let mut best = (drawn, Standing::of(&fleet[drawn], now));
        let mut challenge = |index| {
            let rival = Standing::of(&fleet[index], now);
            if self.prefers(rival, best.1) && candidates.may_replace(drawn, index) {
                best = (index, rival);
            }
        };
        match self.sample {
            Some(sample) => (1..sample)
                .filter_map(|_| candidates.draw())
                .for_each(challenge),
            None => candidates.iter().for_each(&mut challenge),
        }
        Some(Pick::Prefer(best.0))
    }

    fn validate(&self) -> Result<(), ConfigError> {
        ensure!(
            (1.0..=100.0).contains(&self.tolerance),
            "a latency tolerance must be from 1 to 100, not {}",
            self.tolerance
        );
        self.sample.map_or(Ok(()), validate_sample)
    }

    fn uses_latency(&self) -> bool {
        true
    }
}

#[derive(Clone, Copy)]
struct Standing {
    weight: f32,
    in_flight: f32,
    latency: f32,
}

impl Standing {
    #[inline]
    fn of(provider: &Provider, now: Time) -> Self {
        let recent = provider.vitals().recent(now);
        let penalty = FAILURE_PENALTY * recent.failure_rate * recent.failure_rate;
        Self {
            weight: provider.weight() as f32,
            in_flight: provider.in_flight() as u32 as f32,
            latency: recent.nanos.max(1.0) + recent.nanos.max(recent.typical) * penalty,
        }
    }
}
