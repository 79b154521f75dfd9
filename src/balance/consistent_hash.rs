//! Consistent hashing: calls with the same key go to the same provider.
//!
//! The option `bounded_load` is Consistent Hashing with Bounded Loads (Mirrokni, Thorup and
//! Zadimoghaddam), with each provider's bound scaled by its weight.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::ring::{Probes, Ring, RingLayout};
use super::{Candidates, LoadBalance, Pick};
use crate::error::{ConfigError, ensure};
use crate::key::{Key, KeyFn};
use crate::provider::{Provider, Subset};
use crate::tagged::Tagged;

/// A routed set under one in this many of the fleet's weight gets a ring of its own, to save long walks.
const SPARSE: u64 = 16;
/// Those rings hold at most this many times the fleet between them.
const OWN_RINGS: usize = 4;
/// The total load of a set is counted again after one use for each of this many members.
const MEMBERS_PER_USE: usize = 64;

/// Sends each key to its owner on a [`Ring`], so that churn moves as few keys as possible.
///
/// A call waits for its busy owner. Only while the owner is down does the key move, to where it
/// would go if the owner left. Calls without a key are spread at random by weight.
///
/// ```
/// use tower_cluster::balance::ConsistentHash;
///
/// struct Get { user: String }
/// let by_user = ConsistentHash::new(|get: &Get| get.user.as_str().into());
/// ```
pub struct ConsistentHash<Req> {
    key: KeyFn<Req>,
    ring: Ring,
    spill: bool,
    load_factor: Option<f64>,
    fleet_weight: u64,
    /// How many members the rings of routed sets have asked for.
    in_own_rings: AtomicUsize,
}

impl<Req> ConsistentHash<Req> {
    /// Hashes each request by `key`.
    pub fn new(key: impl Fn(&Req) -> Key<'_> + Send + Sync + 'static) -> Self {
        Self {
            key: Tagged::new(Arc::new(key)),
            ring: Ring::empty(RingLayout::new()),
            spill: false,
            load_factor: None,
            fleet_weight: 0,
            in_own_rings: AtomicUsize::new(0),
        }
    }

    /// The ring's virtual nodes and probes. The default is 160 and 3.
    #[must_use]
    pub fn layout(mut self, layout: RingLayout) -> Self {
        self.ring = Ring::empty(layout);
        self
    }

    /// Sends a call whose owner is busy to the key's next choice, instead of waiting.
    #[must_use]
    pub fn spill(mut self) -> Self {
        self.spill = true;
        self
    }

    /// Bounded loads: also spills from an owner that has `factor` times its weighted share of the
    /// calls in flight. The factor is at least 1; 1.25 is usual.
    #[must_use]
    pub fn bounded_load(mut self, factor: f64) -> Self {
        self.load_factor = Some(factor);
        self.spill()
    }

    /// The owner of `key` among the routed providers that pass `test`.
    fn owner_among(
        &self,
        key: Probes,
        candidates: &Candidates<'_>,
        test: impl Fn(usize) -> bool,
    ) -> Option<usize> {
        // Without this look, a key with nowhere to go would walk the whole ring.
        let any = candidates.draw()?;
        // So would one that has a single provider to go to, as when a slot has just been freed.
        if candidates.is_filtered() && candidates.iter().nth(1).is_none() {
            return test(any).then_some(any);
        }
        let own = self
            .is_sparse(candidates.subset())
            .then(|| self.table(candidates));
        match own.and_then(|table| table.ring.as_ref()) {
            Some((ring, indexes)) => ring.find(key, |at| test(indexes[at])).map(|at| indexes[at]),
            None => self.ring.find(key, test),
        }
    }

    fn is_sparse(&self, subset: &Subset) -> bool {
        subset.weight() * SPARSE < self.fleet_weight
    }

    fn table<'a>(&self, candidates: &Candidates<'a>) -> &'a Table {
        let (fleet, subset) = (candidates.fleet(), candidates.subset());
        candidates.table(|| {
            let has_ring = self.is_sparse(subset)
                && self.in_own_rings.fetch_add(subset.len(), Relaxed) < fleet.len() * OWN_RINGS;
            let ring = has_ring.then(|| {
                let members = subset.iter().map(|index| member(&fleet[index]));
                (
                    Ring::empty(self.ring.layout()).with_sorted(members),
                    subset.iter().collect(),
                )
            });
            Table {
                ring,
                load: AtomicUsize::new(0),
                uses: AtomicUsize::new(0),
            }
        })
    }

    fn bounded_owner(
        &self,
        key: Probes,
        candidates: &Candidates<'_>,
        factor: f64,
    ) -> Option<usize> {
        let (fleet, table) = (candidates.fleet(), self.table(candidates));
        let fair = factor * (table.load(fleet, candidates.subset()) + 1) as f64
            / candidates.subset().weight() as f64;
        let has_room = |index: usize| {
            let provider = &fleet[index];
            (provider.in_flight() as f64) < fair * f64::from(provider.weight())
        };
        let test = |index| candidates.contains(index) && has_room(index);
        (self.ring.index_of(key).filter(|&owner| test(owner))).or_else(|| {
            candidates
                .iter()
                .any(has_room)
                .then(|| self.owner_among(key, candidates, test))?
        })
    }
}

impl<Req: 'static> LoadBalance<Req> for ConsistentHash<Req> {
    #[inline]
    fn pick(&self, request: &Req, candidates: &Candidates<'_>) -> Option<Pick> {
        let key = (self.key)(request);
        let Some(key) = key.bytes() else {
            return candidates.draw().map(Pick::Prefer);
        };
        let key = self.ring.layout().probes_of(key);
        candidates.set_key(key.hash);
        let owner = (self.load_factor)
            .and_then(|factor| self.bounded_owner(key, candidates, factor))
            .or_else(|| {
                self.ring
                    .index_of(key)
                    .filter(|&owner| candidates.contains(owner))
            })
            .or_else(|| self.owner_among(key, candidates, |index| candidates.contains(index)))?;
        Some(if self.spill {
            Pick::Prefer(owner)
        } else {
            Pick::Only(owner)
        })
    }

    fn prepare(&self, fleet: &[Provider]) -> Option<Arc<dyn LoadBalance<Req>>> {
        Some(Arc::new(Self {
            key: self.key.clone(),
            ring: self.ring.with_sorted(fleet.iter().map(member)),
            fleet_weight: fleet
                .iter()
                .map(|provider| u64::from(provider.weight()))
                .sum(),
            in_own_rings: AtomicUsize::new(0),
            ..*self
        }))
    }

    fn validate(&self) -> Result<(), ConfigError> {
        if let Some(factor) = self.load_factor {
            ensure!(
                factor >= 1.0 && factor.is_finite(),
                "a bounded load's factor must be at least 1, not {factor}"
            );
        }
        self.ring.layout().validate()
    }
}

impl<Req> fmt::Debug for ConsistentHash<Req> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConsistentHash")
            .field("layout", &self.ring.layout())
            .field("spill", &self.spill)
            .finish_non_exhaustive()
    }
}

fn member(provider: &Provider) -> (Arc<str>, u32) {
    (Arc::clone(&provider.description().name), provider.weight())
}

/// What is kept for one routed set.
struct Table {
    /// A ring of the set alone, and where its members are in the fleet.
    ring: Option<(Ring, Vec<usize>)>,
    load: AtomicUsize,
    uses: AtomicUsize,
}

impl Table {
    fn load(&self, fleet: &[Provider], subset: &Subset) -> usize {
        let every = subset.len().div_ceil(MEMBERS_PER_USE).max(1);
        if self.uses.fetch_add(1, Relaxed).is_multiple_of(every) {
            self.load.store(
                subset.iter().map(|index| fleet[index].in_flight()).sum(),
                Relaxed,
            );
        }
        self.load.load(Relaxed)
    }
}
