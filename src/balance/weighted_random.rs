//! Weighted random choice, from the subset's alias table.

use super::{Candidates, LoadBalance, Pick};

/// Draws a provider by weight, in O(1): weights 5, 3 and 2 get 50%, 30% and 20% of the calls.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct WeightedRandom;

impl WeightedRandom {
    /// The strategy, which has no settings.
    pub fn new() -> Self {
        Self
    }
}

impl<Req> LoadBalance<Req> for WeightedRandom {
    #[inline]
    fn pick(&self, _: &Req, candidates: &Candidates<'_>) -> Option<Pick> {
        candidates.draw().map(Pick::Prefer)
    }
}
