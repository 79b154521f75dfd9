//! Least-active, or least outstanding requests: the provider with the fewest calls in flight. With a
//! sample, it is the power of d choices.

use super::{Candidates, LoadBalance, Pick};
use crate::error::{ConfigError, ensure};
use crate::random::below;

/// A draw that finds an idle provider saves a scan; it is worth one for this many providers.
const MEMBERS_PER_DRAW: usize = 16;
const MAX_DRAWS: usize = 16;
pub(super) const MAX_SAMPLE: usize = 1024;

/// Picks the provider with the fewest calls in flight, and breaks ties at random by weight.
///
/// It is exact, so it scans the fleet when its draws find no idle provider.
#[derive(Clone, Copy, Debug, Default)]
pub struct LeastActive {
    sample: Option<usize>,
}

impl LeastActive {
    /// Compares every provider.
    pub fn new() -> Self {
        Self::default()
    }

    /// The power of two choices: the less active of two providers drawn by weight.
    pub fn power_of_two() -> Self {
        Self::new().sample(2)
    }

    /// Compares only `providers`, from 2 to 1,024, drawn by weight. A busy fleet of hundreds then
    /// costs no scan.
    #[must_use]
    pub fn sample(mut self, providers: usize) -> Self {
        self.sample = Some(providers);
        self
    }
}

impl<Req> LoadBalance<Req> for LeastActive {
    #[inline]
    fn pick(&self, _: &Req, candidates: &Candidates<'_>) -> Option<Pick> {
        let fleet = candidates.fleet();
        let drawn = candidates.draw()?;
        let (mut best, mut fewest) = (drawn, fleet[drawn].in_flight());
        let worth_drawing = (candidates.subset().len() / MEMBERS_PER_DRAW).min(MAX_DRAWS);
        for _ in 1..self.sample.unwrap_or(worth_drawing) {
            if fewest == 0 {
                break;
            }
            let rival = candidates.draw()?;
            let active = fleet[rival].in_flight();
            let wins = (active < fewest) & candidates.may_replace(drawn, rival);
            (best, fewest) = std::hint::select_unpredictable(wins, (rival, active), (best, fewest));
        }
        if fewest > 0 && self.sample.is_none() {
            best = scan(candidates, drawn, best, fewest);
        }
        Some(Pick::Prefer(best))
    }

    fn validate(&self) -> Result<(), ConfigError> {
        self.sample.map_or(Ok(()), validate_sample)
    }
}

pub(super) fn validate_sample(providers: usize) -> Result<(), ConfigError> {
    ensure!(
        (2..=MAX_SAMPLE).contains(&providers),
        "a sample must be of 2 to {MAX_SAMPLE} providers, not {providers}"
    );
    Ok(())
}

/// Looks for providers with fewer than `to_beat` calls. If there are none, `best` is already a
/// fair draw among the least active.
fn scan(candidates: &Candidates<'_>, drawn: usize, mut best: usize, to_beat: usize) -> usize {
    let (mut fewest, mut tied_weight) = (to_beat - 1, 0);
    for index in candidates.iter() {
        let active = candidates.fleet()[index].in_flight();
        if active > fewest || !candidates.may_replace(drawn, index) {
            continue;
        }
        let weight = candidates.effective_weight(index);
        tied_weight = if active < fewest {
            weight
        } else {
            tied_weight + weight
        };
        fewest = active;
        if tied_weight == weight || below(candidates.random(), tied_weight) < weight {
            best = index;
        }
    }
    best
}
