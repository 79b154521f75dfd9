//! The consistent-hash ring.

mod layout;
mod points;

use std::cmp::Ordering;
use std::sync::Arc;

pub use self::layout::RingLayout;
use self::points::{GONE, Points, point, split};
use crate::error::{ConfigError, ensure};
use crate::key::Key;

/// The most members of a ring, and providers of a cluster.
pub(crate) const MAX_MEMBERS: usize = 100_000;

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
    heaviest: u32,
    /// Whether all weights above zero are equal, so that the nearest point wins.
    even: bool,
    points: Arc<Points>,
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
        Some(self.names.get(self.index_of(key.into().bytes()?)?)?)
    }

    /// The member that would own `key` if only those that pass `test` were in the ring.
    /// Use it to skip dead members, or to find a key's replicas.
    pub fn owner_where<'a>(
        &self,
        key: impl Into<Key<'a>>,
        test: impl Fn(&str) -> bool,
    ) -> Option<&str> {
        let index = self.find(key.into().bytes()?, |index| test(&self.names[index]))?;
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
        let mut last = None;
        let points = self
            .points
            .clockwise(0)
            .filter(move |&point| last.replace(point) != Some(point));
        points
            .map(split)
            .map(|(position, index)| (position, &*self.names[index]))
    }

    pub(super) fn empty(layout: RingLayout) -> Self {
        Self {
            layout,
            names: Arc::default(),
            weights: Arc::default(),
            heaviest: 0,
            even: true,
            points: Arc::default(),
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
        let (mut renumber, mut added) = (vec![GONE; self.names.len()], Vec::new());
        let mut old = (self
            .members()
            .enumerate()
            .filter(|(_, (_, weight))| *weight > 0))
        .peekable();
        for (index, name) in (0..)
            .zip(&names)
            .filter(|&(index, _)| weights[index as usize] > 0)
        {
            while old.next_if(|(_, (leaver, _))| *leaver < &**name).is_some() {}
            match old.next_if(|(_, (stayer, _))| *stayer == &**name) {
                Some((was, _)) => renumber[was] = index,
                None => (self.layout).for_each_position(name, |at| added.push(point(at, index))),
            }
        }
        let in_place = |(was, now): (usize, &u32)| *now as usize == was || self.weights[was] == 0;
        let left = (renumber.iter().zip(&*self.weights))
            .filter(|&(&now, &weight)| now == GONE && weight > 0);
        let removed = left.count() * self.layout.virtual_nodes as usize;
        let points = match added.is_empty() && renumber.iter().enumerate().all(in_place) {
            true => Arc::clone(&self.points),
            false => Arc::new(self.points.edited(&renumber, removed, added)),
        };
        let heaviest = weights.iter().copied().max().unwrap_or(0);
        Self {
            layout: self.layout,
            even: weights
                .iter()
                .all(|&weight| weight == 0 || weight == heaviest),
            names: names.into(),
            weights: weights.into(),
            heaviest,
            points,
        }
    }

    #[inline]
    pub(super) fn index_of(&self, key: &[u8]) -> Option<usize> {
        if !self.even {
            return self.find(key, |_| true);
        }
        let mut probes = self.layout.probe_positions(key);
        let mut next = || {
            probes
                .next()
                .map_or(u64::MAX, |probe| self.points.nearest(probe))
        };
        // The default three are spelt out, so that they run side by side.
        let mut nearest = next().min(next()).min(next());
        for _ in 3..self.layout.probes {
            nearest = nearest.min(next());
        }
        (nearest != u64::MAX).then(|| split(nearest).1)
    }

    /// Of the members that pass `test`, the one with the least distance ÷ weight from any probe.
    pub(super) fn find(&self, key: &[u8], test: impl Fn(usize) -> bool) -> Option<usize> {
        let mut best = Score::WORST;
        for probe in self.layout.probe_positions(key) {
            for (distance, index) in self.points.clockwise(probe).map(split) {
                if best.compare(distance, self.heaviest) == Ordering::Less {
                    break;
                }
                let weight = self.weights[index];
                let order = best.compare(distance, weight).then(best.index.cmp(&index));
                if order == Ordering::Greater && test(index) {
                    best = Score {
                        distance,
                        weight,
                        index,
                    };
                }
            }
        }
        (best.weight > 0).then_some(best.index)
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
    index: usize,
}

impl Score {
    const WORST: Self = Self {
        distance: 1,
        weight: 0,
        index: usize::MAX,
    };

    /// Compares distance ÷ weight by cross-multiplying, so that every platform agrees.
    #[inline]
    fn compare(self, distance: u32, weight: u32) -> Ordering {
        let own = u64::from(self.distance) * u64::from(weight);
        own.cmp(&(u64::from(distance) * u64::from(self.weight)))
    }
}
