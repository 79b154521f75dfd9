//! The ring's points, laid out so that a lookup reads one place in memory and does not branch.
//!
//! A point is its position in the high 32 bits and its member's index in the low 32. Members are
//! sorted by name, so integer order breaks ties by name. Subtracting a probe turns the position into
//! a clockwise distance, and leaves the member as it is.
//!
//! The ring is cut into equal arcs, with a slot for each. The slots are in ascending order, every
//! point is in its own arc's slot or soon after it, and a spare slot repeats the next point.

use super::layout::Probes;
use crate::random::below;

/// A probe reads this many slots at once. On a large ring about 1 in 20 needs more.
const WINDOW: usize = 4;
/// A small ring gets up to this many slots, and 4 to 8 for each point, so that half a window does.
const ROOMY_SLOTS: usize = 1 << 16;
/// Fills the slots after the last point.
const END: u64 = u64::MAX;
/// Edits push points away from their slots, so after this share of them the ring is laid out anew.
const EDITS_BEFORE_LAYOUT: usize = 8;

/// Stands in a renumbering for a member whose points go.
pub(super) const GONE: u32 = u32::MAX;

#[derive(Debug, Default)]
pub(super) struct Points {
    slots: Vec<u64>,
    arcs: usize,
    is_roomy: bool,
    edits_left: usize,
}

#[inline]
pub(super) fn point(position: u32, member: u32) -> u64 {
    u64::from(position) << 32 | u64::from(member)
}

/// The position or distance, and the member.
#[inline]
pub(super) fn split(point: u64) -> (u32, usize) {
    ((point >> 32) as u32, point as u32 as usize)
}

impl Points {
    /// These points with their members renumbered, which drops `removed` of them, and with `added`.
    pub(super) fn edited(&self, renumber: &[u32], removed: usize, mut added: Vec<u64>) -> Self {
        let renumbered = |old: u64| {
            let (position, member) = split(old);
            renumber
                .get(member)
                .filter(|&&member| member != GONE)
                .map(|&member| point(position, member))
        };
        let Some(edits_left) = self.edits_left.checked_sub(removed + added.len()) else {
            added.sort_unstable();
            let mut sorted: Vec<_> = self
                .slots
                .iter()
                .copied()
                .filter_map(renumbered)
                .chain(added)
                .collect();
            sorted.sort();
            sorted.dedup();
            return Self::laid_out(&sorted);
        };
        let mut edited = Self {
            slots: self.slots.clone(),
            edits_left,
            ..*self
        };
        let mut next = END;
        for slot in edited.slots.iter_mut().rev() {
            next = renumbered(*slot).unwrap_or(next);
            *slot = next;
        }
        added.into_iter().for_each(|point| edited.insert(point));
        edited
    }

    fn laid_out(sorted: &[u64]) -> Self {
        let arcs = (sorted.len() * 7 / 4).max((sorted.len() * 8).min(ROOMY_SLOTS));
        let mut points = Self {
            slots: Vec::with_capacity(arcs + 64),
            arcs,
            is_roomy: arcs >= sorted.len() * 4,
            edits_left: sorted.len() / EDITS_BEFORE_LAYOUT,
        };
        for &point in sorted {
            let end = points.arc_of(point).max(points.slots.len()) + 1;
            points.slots.resize(end, point);
        }
        points
            .slots
            .resize(arcs.max(points.slots.len()) + WINDOW, END);
        points
    }

    fn insert(&mut self, point: u64) {
        let home = self.arc_of(point);
        let repeats = self.slots[..home].iter_mut().rev();
        repeats
            .take_while(|slot| **slot > point)
            .for_each(|slot| *slot = point);
        // Each greater point moves up a slot, as far as the first that is held twice.
        let mut carried = point;
        for slot in self.slots[home..]
            .iter_mut()
            .skip_while(|slot| **slot < point)
        {
            if *slot == carried {
                return;
            }
            carried = std::mem::replace(slot, carried);
        }
        self.slots.reserve_exact(1);
        self.slots.push(carried);
    }

    #[inline]
    fn arc_of(&self, point: u64) -> usize {
        below(point >> 32 << 32, self.arcs as u64) as usize
    }

    /// The least distance from any of `probes` to the next point clockwise, with its member.
    #[inline(always)]
    pub(super) fn nearest(&self, probes: Probes) -> u64 {
        match self.is_roomy {
            true => self.nearest_reading::<{ WINDOW / 2 }>(probes),
            false => self.nearest_reading::<WINDOW>(probes),
        }
    }

    #[inline(always)]
    fn nearest_reading<const SLOTS: usize>(&self, mut probes: Probes) -> u64 {
        let nearest = |position| {
            let probe = point(position, 0);
            let start = self.arc_of(probe);
            match self.slots.get(start..start + SLOTS) {
                // Adding 1 turns the end marker into 0. Points behind the probe wrap to the furthest.
                Some(window) if window[SLOTS - 1].wrapping_add(1) > probe => {
                    window.iter().fold(u64::MAX, |least, point| {
                        least.min(point.wrapping_sub(probe))
                    })
                }
                _ => self.nearest_by_walking(position),
            }
        };
        let mut next = || probes.next().map_or(u64::MAX, nearest);
        // The default three are spelt out, so that they run side by side.
        let least = next().min(next()).min(next());
        probes.map(nearest).fold(least, u64::min)
    }

    #[cold]
    fn nearest_by_walking(&self, position: u32) -> u64 {
        self.clockwise(position).next().unwrap_or(u64::MAX)
    }

    /// Every point, as its distance from `position` and its member, nearest first. Some come twice.
    #[inline]
    pub(super) fn clockwise(&self, position: u32) -> impl Iterator<Item = u64> {
        let probe = point(position, 0);
        let start = self.arc_of(probe);
        let ahead = self.slots[start..]
            .iter()
            .skip_while(move |&&point| point < probe);
        let behind = self.slots.iter().take_while(move |&&point| point < probe);
        let ahead = ahead.take_while(|&&point| point != END);
        ahead
            .chain(behind)
            .map(move |point| point.wrapping_sub(probe))
    }
}
