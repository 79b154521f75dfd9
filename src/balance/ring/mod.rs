//! The consistent-hash ring, with virtual nodes, weights and several probes for each key.
//!
//! Probing is from Multi-Probe Consistent Hashing (Appleton and O'Reilly): a key hashes to several
//! places, and the nearest point to any of them wins. Dividing distance by weight gives each member
//! its share, and lets a change of weight move keys only to or from that member.

mod band;
mod layout;
mod points;

use std::cmp::Ordering;
use std::sync::Arc;

use smallvec::SmallVec;

use self::band::{Band, bands};
pub(super) use self::layout::Probes;
pub use self::layout::RingLayout;
use self::points::split;
use crate::error::{ConfigError, ensure};
use crate::key::Key;

/// The most members of a ring, and providers of a cluster.
pub(crate) const MAX_MEMBERS: usize = 100_000;
/// Each round of a search reaches this many times further. The first covers about as many points.
const WIDENING: u32 = 4;

/// Maps keys to named, weighted members, so that a change of members moves as few keys as possible.
///
/// A join moves keys only to the newcomer, a leave only from the leaver, and a new weight only to
/// or from that member. Placement depends on nothing but the names, the weights and the
/// [`RingLayout`], and is the same in every release. Cloning is cheap next to building.
///
/// ```
/// use tower_cluster::balance::Ring;
///
/// let mut ring = Ring::new([("cache-a", 100), ("cache-b", 100)])?;
/// let before = ring.owner("user:42").map(str::to_owned);
///
/// ring.insert("cache-c", 100)?;
/// let after = ring.owner("user:42");
/// assert!(after == before.as_deref() || after == Some("cache-c"));
/// # Ok::<(), tower_cluster::ConfigError>(())
/// ```
#[derive(Clone)]
pub struct Ring {
    layout: RingLayout,
    /// Sorted. A member of weight 0 has no points.
    names: Arc<[Arc<str>]>,
    weights: Arc<[u32]>,
    bands: Vec<Band>,
    /// Whether all weights above zero are equal, so that the nearest point wins.
    even: bool,
    /// How far from its probes nearly every key finds its owner, if that were the heaviest.
    reach: u32,
}

impl Ring {
    /// A ring of named, weighted members, with the default layout.
    pub fn new<N: AsRef<str>>(
        members: impl IntoIterator<Item = (N, u32)>,
    ) -> Result<Self, ConfigError> {
        RingLayout::new().build(members)
    }

    /// The member that owns `key`; `None` if no member has weight, or there is no key.
    #[inline]
    pub fn owner<'a>(&self, key: impl Into<Key<'a>>) -> Option<&str> {
        Some(
            self.names
                .get(self.index_of(self.layout.probes_of(key.into().bytes()?))?)?,
        )
    }

    /// The member that would own `key` if only those that pass `test` were in the ring.
    /// Use it to skip dead members, or to find a key's replicas.
    pub fn owner_where<'a>(
        &self,
        key: impl Into<Key<'a>>,
        test: impl Fn(&str) -> bool,
    ) -> Option<&str> {
        let probes = self.layout.probes_of(key.into().bytes()?);
        let index = self.find(probes, |index| test(&self.names[index]))?;
        Some(&self.names[index])
    }

    /// Adds a member or changes its weight. A member of weight 0 owns nothing.
    pub fn insert(&mut self, name: &str, weight: u32) -> Result<(), ConfigError> {
        let mut members: Vec<_> = self.shared_members().collect();
        match members.binary_search_by(|(member, _)| (**member).cmp(name)) {
            Ok(index) => members[index].1 = weight,
            Err(index) => members.insert(index, (name.into(), weight)),
        }
        ensure!(
            members.len() <= MAX_MEMBERS,
            "a ring holds at most {MAX_MEMBERS} members"
        );
        *self = self.with_sorted(members.into_iter());
        Ok(())
    }

    /// Removes a member. Returns whether it was there.
    pub fn remove(&mut self, name: &str) -> bool {
        let before = self.names.len();
        *self = self.with_sorted(
            self.shared_members()
                .filter(|(member, _)| &**member != name),
        );
        self.names.len() < before
    }

    /// The names and weights, sorted by name.
    pub fn members(&self) -> impl ExactSizeIterator<Item = (&str, u32)> {
        self.names
            .iter()
            .map(|name| &**name)
            .zip(self.weights.iter().copied())
    }

    /// Every virtual node in clockwise order: its position in `0..2^32`, and its member.
    pub fn points(&self) -> impl Iterator<Item = (u32, &str)> {
        let mut points: Vec<_> = self
            .bands
            .iter()
            .flat_map(|band| band.points.clockwise(0))
            .collect();
        points.sort();
        points.dedup();
        points
            .into_iter()
            .map(split)
            .map(|(position, index)| (position, &*self.names[index]))
    }

    pub(super) fn empty(layout: RingLayout) -> Self {
        Self {
            layout,
            names: Arc::default(),
            weights: Arc::default(),
            bands: Vec::new(),
            even: true,
            reach: u32::MAX,
        }
    }

    pub(super) fn layout(&self) -> RingLayout {
        self.layout
    }

    fn shared_members(&self) -> impl Iterator<Item = (Arc<str>, u32)> {
        self.names.iter().cloned().zip(self.weights.iter().copied())
    }

    fn with_members<N: AsRef<str>>(
        &self,
        members: impl IntoIterator<Item = (N, u32)>,
    ) -> Result<Self, ConfigError> {
        let named = |(name, weight): (N, u32)| (Arc::<str>::from(name.as_ref()), weight);
        let mut members: Vec<_> = members
            .into_iter()
            .take(MAX_MEMBERS + 1)
            .map(named)
            .collect();
        ensure!(
            members.len() <= MAX_MEMBERS,
            "a ring holds at most {MAX_MEMBERS} members"
        );
        members.sort_unstable();
        for pair in members.windows(2) {
            ensure!(
                pair[0].0 != pair[1].0,
                "the name {:?} is listed twice",
                pair[0].0
            );
        }
        Ok(self.with_sorted(members.into_iter()))
    }

    /// The ring of `members`, which are sorted by name. Points that stay are not hashed again.
    pub(super) fn with_sorted(&self, members: impl Iterator<Item = (Arc<str>, u32)>) -> Self {
        let weighed = members.map(|(name, weight)| (name, self.layout.weight(weight)));
        let (names, weights): (Vec<_>, Vec<_>) = weighed.unzip();
        let bands = bands(self.layout, (&self.names, &self.bands), (&names, &weights));
        let heaviest = bands.first().map_or(0, |band| band.heaviest);
        let total: f64 = weights.iter().copied().map(f64::from).sum();
        let chances =
            total / f64::from(heaviest) * f64::from(self.layout.virtual_nodes * self.layout.probes);
        Self {
            layout: self.layout,
            even: weights
                .iter()
                .all(|&weight| weight == 0 || weight == heaviest),
            reach: ((f64::from(WIDENING) * f64::from(u32::MAX) / chances) as u32).max(1),
            names: names.into(),
            weights: weights.into(),
            bands,
        }
    }

    #[inline(always)]
    pub(super) fn index_of(&self, key: Probes) -> Option<usize> {
        match &self.bands[..] {
            [band] if self.even => Some(split(band.points.nearest(key)).1),
            _ => self.owner_by_weight(key),
        }
    }

    #[inline(never)]
    fn owner_by_weight(&self, key: Probes) -> Option<usize> {
        self.find(key, |_| true)
    }

    /// Of the members that pass `test`, the one with the least distance ÷ weight from any probe.
    pub(super) fn find(&self, probes: Probes, test: impl Fn(usize) -> bool) -> Option<usize> {
        let weight = self.bands.first()?.heaviest;
        // The search widens in steps, so that a band in which nobody passes is not walked to its end.
        let reaches = std::iter::successors(Some(self.reach), |reach| reach.checked_mul(WIDENING));
        let bounds = reaches
            .map(|distance| Score {
                distance,
                weight,
                index: None,
            })
            .chain([Score::WORST]);
        let mut hopeless = SmallVec::<[u32; 4]>::new();
        (0..).zip(bounds).find_map(|(round, bound)| {
            // From here a round would test more points than there are members.
            if round == self.names.len().ilog(WIDENING as usize).max(1) {
                let empty = self.bands.iter().filter(|band| !band.has_any(&test));
                hopeless.extend(empty.map(|band| band.heaviest));
            }
            let bands = self
                .bands
                .iter()
                .filter(|band| !hopeless.contains(&band.heaviest));
            self.best_within(bound, bands, probes, &test).index
        })
    }

    #[inline]
    fn best_within<'a>(
        &self,
        mut best: Score,
        bands: impl Iterator<Item = &'a Band>,
        probes: Probes,
        test: impl Fn(usize) -> bool,
    ) -> Score {
        for band in bands {
            for probe in probes {
                for (distance, index) in band.points.clockwise(probe).map(split) {
                    if best.compare(distance, band.heaviest).is_lt() {
                        break;
                    }
                    let weight = self.weights[index];
                    let order = best
                        .compare(distance, weight)
                        .then(best.index.unwrap_or(usize::MAX).cmp(&index));
                    if order.is_gt() && test(index) {
                        best = Score {
                            distance,
                            weight,
                            index: Some(index),
                        };
                    }
                }
            }
        }
        best
    }
}

impl std::fmt::Debug for Ring {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_map().entries(self.members()).finish()
    }
}

#[derive(Clone, Copy)]
struct Score {
    distance: u32,
    weight: u32,
    /// `None` for a bound that no member has yet beaten.
    index: Option<usize>,
}

impl Score {
    const WORST: Self = Self {
        distance: 1,
        weight: 0,
        index: None,
    };

    /// Compares distance ÷ weight by cross-multiplying, so that every platform agrees.
    #[inline]
    fn compare(self, distance: u32, weight: u32) -> Ordering {
        let own = u64::from(self.distance) * u64::from(weight);
        own.cmp(&(u64::from(distance) * u64::from(self.weight)))
    }
}
