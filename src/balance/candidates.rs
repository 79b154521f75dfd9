//! The providers that one call may go to.

use std::any::Any;
use std::cell::Cell;
use std::fmt;

use crate::health::{KeyHash, Reach};
use crate::provider::{FleetContext, Provider, Subset, WARM};
use crate::random::{Random, below};
use crate::time::Time;

/// Draws before a scan: this many, and one more for each [`MEMBERS_PER_DRAW`] in the subset.
const DRAWS: usize = 4;
const MEMBERS_PER_DRAW: usize = 8;

/// The providers that routing allows, that are up, and that this call has not yet tried.
///
/// To unit-test a strategy, get some from a [`TestFleet`](super::TestFleet).
#[derive(Clone, Copy)]
pub struct Candidates<'a> {
    pub(crate) fleet: &'a [Provider],
    pub(crate) subset: &'a Subset,
    pub(crate) now: Time,
    pub(crate) random: &'a Random,
    /// Which of the cluster's strategies is picking.
    pub(crate) strategy: usize,
    /// A further test, and the candidates that it narrows.
    pub(crate) filter: Option<(&'a dyn Fn(usize) -> bool, &'a Self)>,
    /// The only indexes worth looking at, in ascending order, when those are known.
    pub(crate) shortlist: Option<&'a [u32]>,
    pub(crate) reach: Reach,
    /// Where the call keeps the hash of its key.
    pub(crate) key: Option<&'a Cell<Option<KeyHash>>>,
    /// If nobody has a penalty or is in slow start, each draw is spared a cache miss.
    has_penalties_or_cold: bool,
}

impl<'a> Candidates<'a> {
    #[inline]
    pub(crate) fn new(
        fleet: &'a [Provider],
        subset: &'a Subset,
        context: &FleetContext,
        random: &'a Random,
        now: Time,
    ) -> Self {
        Self {
            fleet,
            subset,
            now,
            random,
            strategy: 0,
            filter: None,
            shortlist: None,
            reach: Reach::Well,
            key: None,
            has_penalties_or_cold: context.has_penalties_or_cold(now),
        }
    }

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
        let is_listed = |list: &[u32]| list.binary_search(&(index as u32)).is_ok();
        self.subset.contains(index) && self.shortlist.is_none_or(is_listed) && self.admits(index)
    }

    /// The candidates, in ascending order.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = usize> + Clone {
        let members = self.shortlist.unwrap_or(self.subset.members()).iter();
        (members.map(|&index| index as usize)).filter(|&index| self.admits(index))
    }

    /// Those of the candidates that pass `test`, for a strategy that wraps another.
    #[inline]
    pub fn filter<'b>(&'b self, test: &'b impl Fn(usize) -> bool) -> Candidates<'b> {
        Candidates {
            filter: Some((test, self)),
            ..*self
        }
    }

    /// Without the providers that give far more client errors than the others, as a misconfigured one
    /// does. `None` if there can be none of those. The strategy must [use latency](super::LoadBalance::uses_latency).
    #[inline]
    pub fn unsuspected(&self) -> Option<Self> {
        (self.has_penalties_or_cold && self.reach == Reach::Well).then_some(Self {
            reach: Reach::Unsuspected,
            ..*self
        })
    }

    /// Says that the call's key, of which this is a hash, decides where it goes. A strategy that
    /// hashes calls this first. A key that fails again and again then counts once against its
    /// provider, and moves no other key.
    #[inline]
    pub fn set_key(&self, hash: u64) {
        self.key.inspect(|key| key.set(Some(KeyHash::new(hash))));
    }

    /// Whether some providers that are up are left out, as on a retry or after a busy first pick.
    /// Each draw may then have to ask many limiters.
    #[inline]
    pub fn is_filtered(&self) -> bool {
        self.filter.is_some() || self.shortlist.is_some()
    }

    /// Every provider of the subset that is up, whether or not this call could use it.
    pub fn unfiltered(&self) -> Self {
        Self {
            filter: None,
            shortlist: None,
            ..*self
        }
    }

    /// The strategy's own table of type `T` for this subset. It is made on first use, and dropped
    /// when the fleet or the policy changes.
    pub fn table<T: Any + Send + Sync>(&self, make: impl Fn() -> T) -> &'a T {
        self.subset.table(self.strategy, make)
    }

    /// One candidate at random, by weight and warmth. It takes O(1) while most providers are up.
    #[inline(always)]
    pub fn draw(&self) -> Option<usize> {
        let index = self.subset.draw(self.random())?;
        if self.shortlist.is_none() && self.admits(index) && self.warmth(index) == WARM {
            Some(index)
        } else {
            self.redraw(index)
        }
    }

    #[cold]
    fn redraw(&self, mut index: usize) -> Option<usize> {
        if self.shortlist.is_some() {
            return self.draw_among(self.iter());
        }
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
        match self.has_penalties_or_cold {
            true => self.fleet[index].state.slow_start.at(self.now),
            false => WARM,
        }
    }

    /// [`contains`](Self::contains), for an index that is known to be listed.
    #[inline]
    fn admits(&self, index: usize) -> bool {
        let state = &self.fleet[index].state;
        !state.availability.is_down()
            && (!self.has_penalties_or_cold || self.is_in_reach(index))
            && (self.filter.is_none() || self.passes_filters(index))
    }

    #[inline(never)]
    fn is_in_reach(&self, index: usize) -> bool {
        (self.fleet[index].state).admits(self.reach, self.key.and_then(Cell::get), self.now)
    }

    fn passes_filters(&self, index: usize) -> bool {
        (self.filter).is_none_or(|(test, wider)| wider.passes_filters(index) && test(index))
    }
}

impl fmt::Debug for Candidates<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list()
            .entries(self.iter().map(|index| self.fleet[index].name()))
            .finish()
    }
}
