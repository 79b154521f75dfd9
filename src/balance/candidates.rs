//! The providers that one call may go to.

use std::fmt;

use crate::provider::{Provider, Subset, WARM};
use crate::random::{Random, below};
use crate::time::Time;

/// Draws before a scan: this many, and one more for each [`MEMBERS_PER_DRAW`] in the subset.
const DRAWS: usize = 4;
const MEMBERS_PER_DRAW: usize = 8;

/// The providers that routing allows, that are up, and that this call has not yet tried.
#[derive(Clone, Copy)]
pub struct Candidates<'a> {
    pub(crate) fleet: &'a [Provider],
    pub(crate) subset: &'a Subset,
    pub(crate) now: Time,
    pub(crate) random: &'a Random,
    /// A further test, for the rare call whose first pick did not work out.
    pub(crate) filter: Option<&'a dyn Fn(usize) -> bool>,
    /// Breakers that reopen by this time count as closed.
    pub(crate) ejected_until: Time,
    /// Whether nobody is ejected or warming up. Finding that out for one provider takes a cache miss.
    pub(crate) is_calm: bool,
}

impl<'a> Candidates<'a> {
    /// Every provider of the cluster, sorted by name. Indexes refer to this.
    #[inline]
    pub fn fleet(&self) -> &'a [Provider] {
        self.fleet
    }

    /// The providers that routing allows, whether or not they are candidates.
    #[inline]
    pub fn subset(&self) -> &'a Subset {
        self.subset
    }

    /// The time of the pick.
    #[inline]
    pub fn now(&self) -> Time {
        self.now
    }

    /// 64 random bits, which replay if the cluster has a seed.
    #[inline]
    pub fn random(&self) -> u64 {
        self.random.next()
    }

    /// Whether the provider at `index` is a candidate.
    #[inline]
    pub fn contains(&self, index: usize) -> bool {
        self.subset.contains(index) && self.admits(index)
    }

    /// The candidates, in ascending order.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = usize> + Clone {
        self.subset.iter().filter(|&index| self.admits(index))
    }

    /// One candidate at random, by weight and warmth. It takes O(1) while most providers are up.
    #[inline(always)]
    pub fn draw(&self) -> Option<usize> {
        let index = self.subset.draw(self.random())?;
        if self.admits(index) && self.warmth(index) == WARM {
            Some(index)
        } else {
            self.redraw(index)
        }
    }

    #[cold]
    fn redraw(&self, mut index: usize) -> Option<usize> {
        // Measuring against the warmest keeps a fleet that is cold all over from rejecting every draw.
        let warmest = self
            .subset
            .warmest(self.fleet)
            .map_or(WARM, |index| self.warmth(index))
            .into();
        for _ in 0..DRAWS + self.subset.len() / MEMBERS_PER_DRAW {
            if below(self.random(), warmest) < self.warmth(index).into() && self.admits(index) {
                return Some(index);
            }
            index = self.subset.draw(self.random())?;
        }
        self.draw_among(self.iter())
    }

    /// One of `indexes` at random, by weight and warmth, in a single pass.
    pub fn draw_among(&self, indexes: impl Iterator<Item = usize>) -> Option<usize> {
        let (mut total, mut chosen) = (0, None);
        for index in indexes {
            let weight = self.effective_weight(index);
            total += weight;
            if chosen.is_none() || below(self.random(), total) < weight {
                chosen = Some(index);
            }
        }
        chosen
    }

    /// Whether a load-based strategy may move a call from the provider that it drew to `rival`.
    /// A provider that is warming up looks idle, so it must not win calls from a warmer one.
    #[inline]
    pub fn may_replace(&self, drawn: usize, rival: usize) -> bool {
        let rival = self.warmth(rival);
        rival == WARM || {
            let drawn = self.warmth(drawn);
            drawn < WARM && rival >= drawn - drawn / 8
        }
    }

    /// The weight of the provider at `index` times its warmth, in 1024ths.
    #[inline]
    pub fn effective_weight(&self, index: usize) -> u64 {
        u64::from(self.fleet[index].weight()) * u64::from(self.warmth(index))
    }

    #[inline]
    fn warmth(&self, index: usize) -> u32 {
        if self.is_calm {
            WARM
        } else {
            self.fleet[index].vitals().warmth.at(self.now)
        }
    }

    #[inline]
    pub(crate) fn admits(&self, index: usize) -> bool {
        let provider = &self.fleet[index];
        let is_up = if self.is_calm {
            provider.presence.is_present()
        } else {
            provider.is_up(self.ejected_until)
        };
        is_up && self.filter.is_none_or(|passes| passes(index))
    }
}

impl fmt::Debug for Candidates<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list()
            .entries(self.iter().map(|index| self.fleet[index].name()))
            .finish()
    }
}
