//! Members of similar weight, with points of their own.
//!
//! A walk can stop only where the heaviest member could no longer win. Among all of the points,
//! one heavy member would have every key walk past hundreds of light ones.

use std::sync::Arc;

use super::RingLayout;
use super::points::{GONE, Points, point};

/// Weights within a band differ by less than this factor.
const SPREAD: u32 = 8;

#[derive(Clone, Default)]
pub(super) struct Band {
    /// By member, and 0 for those of other bands.
    weights: Arc<[u32]>,
    pub(super) heaviest: u32,
    pub(super) points: Arc<Points>,
}

/// The bands of a ring of `names`, the heaviest first. Points in `old` are not hashed again.
pub(super) fn bands(
    layout: RingLayout,
    (old_names, old): (&[Arc<str>], &[Band]),
    (names, weights): (&[Arc<str>], &[u32]),
) -> Vec<Band> {
    let heaviest_under = |cap| {
        weights
            .iter()
            .copied()
            .filter(|weight| (1..=cap).contains(weight))
            .max()
    };
    let tops = std::iter::successors(heaviest_under(u32::MAX), |top| heaviest_under(top / SPREAD));
    let olds = old
        .iter()
        .cloned()
        .chain(std::iter::repeat_with(Band::default));
    let band = |(heaviest, old): (u32, Band)| {
        let own = |&weight| {
            if weight > heaviest / SPREAD && weight <= heaviest {
                weight
            } else {
                0
            }
        };
        let weights: Arc<[u32]> = weights.iter().map(own).collect();
        let points = old.points_for(layout, old_names, members(names, &weights));
        Band {
            weights,
            heaviest,
            points,
        }
    };
    tops.zip(olds).map(band).collect()
}

/// The indexes and names of those that have weight.
fn members<'a>(names: &'a [Arc<str>], weights: &[u32]) -> impl Iterator<Item = (u32, &'a str)> {
    let weighted = (0..)
        .zip(names)
        .zip(weights)
        .filter(|(_, weight)| **weight > 0);
    weighted.map(|((index, name), _)| (index, &**name))
}

impl Band {
    /// Whether any of its members passes `test`.
    pub(super) fn has_any(&self, test: impl Fn(usize) -> bool) -> bool {
        (0..self.weights.len()).any(|index| self.weights[index] > 0 && test(index))
    }

    /// This band's points, edited into those of `new`, which is sorted by name.
    fn points_for<'a>(
        &self,
        layout: RingLayout,
        names: &[Arc<str>],
        new: impl Iterator<Item = (u32, &'a str)>,
    ) -> Arc<Points> {
        let (mut renumber, mut added) = (vec![GONE; names.len()], Vec::new());
        let mut old = members(names, &self.weights).peekable();
        for (index, name) in new {
            while old.next_if(|&(_, leaver)| leaver < name).is_some() {}
            match old.next_if(|&(_, stayer)| stayer == name) {
                Some((was, _)) => renumber[was as usize] = index,
                None => layout.for_each_position(name, |at| added.push(point(at, index))),
            }
        }
        let moves = || members(names, &self.weights).map(|(was, _)| (was, renumber[was as usize]));
        if added.is_empty() && moves().all(|(was, now)| was == now) {
            return Arc::clone(&self.points);
        }
        let removed =
            moves().filter(|&(_, now)| now == GONE).count() * layout.virtual_nodes as usize;
        Arc::new(self.points.edited(&renumber, removed, added))
    }
}
