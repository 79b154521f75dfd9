//! The default strategy: the power of d choices, by calls in flight times EWMA latency.
//!
//! It is a relative of Finagle's and tower's peak EWMA, with three differences. Providers are drawn by
//! weight. A first draw that is idle and as quick as the fleet is kept, so an idle fleet costs one draw.
//! And up to 20 are drawn, since two are both slow too often when much of the fleet is.

use super::least_active::validate_sample;
use super::{Candidates, LoadBalance, Pick};
use crate::error::{ConfigError, ensure};
use crate::provider::{NEGLIGIBLE_NANOS, Provider};
use crate::time::Time;

/// How much better a provider of another weight must be. At 1, a light one would win every time
/// that a heavy one had a single call in flight.
const MARGIN: f32 = 1.3;
/// Once a first pick has fallen through, each draw may have to ask many limiters.
const FILTERED_SAMPLE: usize = 4;

/// Draws a provider by weight, and keeps it if it is idle and about as quick as the fleet. If not,
/// further draws replace it when they are clearly better by calls in flight and recent latency. It
/// also avoids a provider that gives far more client errors than the others. What it has learned
/// of a provider fades in a minute without calls, and in a
/// few minutes under a trickle of them.
#[derive(Clone, Copy, Debug)]
pub struct LatencyAware {
    sample: Option<usize>,
    tolerance: f32,
}

impl LatencyAware {
    /// The default strategy.
    pub fn new() -> Self {
        Self {
            sample: Some(20),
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

    /// How many providers to draw at most, from 2 to 1,024. The default is 20.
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

    /// Whether no other provider is likely to be clearly better.
    #[inline]
    fn is_good_enough(&self, load: Load) -> bool {
        load.in_flight == 0.0 && load.latency <= load.typical * self.tolerance
    }

    #[inline(never)]
    fn best_of(
        &self,
        rivals: impl Iterator<Item = usize>,
        (drawn, first): (usize, Load),
        candidates: &Candidates<'_>,
    ) -> usize {
        let mut best = (drawn, first);
        for index in rivals {
            let rival = &candidates.fleet()[index];
            if self.sample.is_some() && self.is_no_better(rival, best.1) {
                continue;
            }
            let rival = Load::of(rival, candidates.now());
            if self.prefers(rival, best.1) && candidates.may_replace(drawn, index) {
                best = (index, rival);
                if self.sample.is_some()
                    && rival.in_flight == 0.0
                    && rival.latency <= rival.typical * 1.1
                {
                    break;
                }
            }
        }
        best.0
    }

    /// Whether `rival` is neither less loaded than `best` nor clearly quicker. In a busy fleet that
    /// goes for most draws, which are then spared the arithmetic of a faded estimate.
    #[inline]
    fn is_no_better(&self, rival: &Provider, best: Load) -> bool {
        let (in_flight, weight) = (rival.in_flight() as u32 as f32, rival.weight() as f32);
        let latency = rival.state.average_nanos() + NEGLIGIBLE_NANOS;
        in_flight * best.weight >= best.in_flight * weight
            && best.latency <= latency.min(best.typical) * self.tolerance
    }

    /// Whether `rival` should take the call from `best`.
    #[inline]
    fn prefers(&self, rival: Load, best: Load) -> bool {
        // A provider of twice the weight is meant to carry twice the calls.
        let unit = rival.weight.min(best.weight);
        let load = |of: Load, other: Load| (of.weight + of.in_flight * unit) * other.weight;
        let slower = |of: Load, other: Load| of.latency.max(other.latency * self.tolerance);
        let margin = if self.sample.is_some() && rival.weight != best.weight {
            MARGIN
        } else {
            1.0
        };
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
        let unsuspected = candidates.unsuspected();
        let first_choice = (unsuspected.as_ref()).and_then(|own| Some((own, own.draw()?)));
        let may_be_on_trial = first_choice.is_some();
        let (candidates, drawn) = match first_choice {
            Some(found) => found,
            None => (candidates, candidates.draw()?),
        };
        let is_plainly_good = self.sample.is_some()
            && fleet[drawn].in_flight() == 0
            && fleet[drawn].state.is_as_good_as_fleet(self.tolerance);
        // Only a call can clear a provider's bad record.
        if is_plainly_good || may_be_on_trial && fleet[drawn].has_penalty(now) {
            return Some(Pick::Prefer(drawn));
        }
        let first = Load::of(&fleet[drawn], now);
        let best = match self.sample {
            Some(_) if self.is_good_enough(first) => drawn,
            Some(sample) => {
                let sample = if candidates.is_filtered() {
                    sample.min(FILTERED_SAMPLE)
                } else {
                    sample
                };
                // More draws than twice the subset would only repeat themselves.
                let draws = (1..sample.min(2 * candidates.subset().len() + 2))
                    .filter_map(|_| candidates.draw());
                self.best_of(draws, (drawn, first), candidates)
            }
            None => self.best_of(candidates.iter(), (drawn, first), candidates),
        };
        Some(Pick::Prefer(best))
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
struct Load {
    weight: f32,
    in_flight: f32,
    latency: f32,
    typical: f32,
}

impl Load {
    #[inline]
    fn of(provider: &Provider, now: Time) -> Self {
        let recent = provider.state.recent(now);
        let (latency, typical) = (
            recent.nanos + NEGLIGIBLE_NANOS,
            recent.typical + NEGLIGIBLE_NANOS,
        );
        Self {
            weight: provider.weight() as f32,
            in_flight: provider.in_flight() as u32 as f32,
            latency,
            typical,
        }
    }
}
