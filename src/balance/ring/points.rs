//! The ring's sorted points, with a table that stands in for binary search.
//!
//! A point is its position in the high 32 bits and its member's index in the low 32. Members are
//! sorted by name, so integer order breaks ties by name. Subtracting a probe turns the position into
//! a clockwise distance, and leaves the member as it is.

/// A lookup reads this many points without branching. The table has a slot for each point, so
/// fewer than 1 lookup in 100 needs more.
const WINDOW: usize = 4;

/// Stands in a renumbering for a member whose points go.
pub(super) const GONE: u32 = u32::MAX;

#[derive(Debug, Default)]
pub(super) struct Points {
    sorted: Vec<u64>,
    /// For each equal arc of the ring, the index of the first point at or past its start.
    table: Vec<u32>,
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

#[inline]
fn arc_of(point: u64, arcs: usize) -> usize {
    (((point >> 32) * arcs as u64) >> 32) as usize
}

impl Points {
    /// These points with their members renumbered, merged with `added`.
    pub(super) fn edited(&self, renumber: &[u32], mut added: Vec<u64>) -> Self {
        added.sort_unstable();
        let mut sorted = Vec::with_capacity(self.sorted.len() + added.len());
        let mut added = added.into_iter();
        let mut next = added.next().unwrap_or(u64::MAX);
        for &old in &self.sorted {
            let (position, member) = split(old);
            if renumber[member] == GONE {
                continue;
            }
            let kept = point(position, renumber[member]);
            while next < kept {
                sorted.push(next);
                next = added.next().unwrap_or(u64::MAX);
            }
            sorted.push(kept);
        }
        sorted.extend(
            Some(next)
                .filter(|&next| next != u64::MAX)
                .into_iter()
                .chain(added),
        );
        let table = table_of(&sorted);
        Self { sorted, table }
    }

    /// The distance to the first point clockwise from `position`, with its member.
    #[inline]
    pub(super) fn nearest(&self, position: u32) -> u64 {
        let probe = point(position, 0);
        let start = self
            .table
            .get(arc_of(probe, self.table.len()))
            .map_or(0, |&start| start as usize);
        match self.sorted.get(start..start + WINDOW) {
            // Points that lie before the probe wrap round to a huge distance.
            Some(window) if window[WINDOW - 1] >= probe => {
                window.iter().fold(u64::MAX, |least, point| {
                    least.min(point.wrapping_sub(probe))
                })
            }
            _ => self.nearest_by_walking(position),
        }
    }

    #[cold]
    fn nearest_by_walking(&self, position: u32) -> u64 {
        self.clockwise(position).next().unwrap_or(u64::MAX)
    }

    /// Every point, as its distance from `position` and its member, nearest first.
    #[inline]
    pub(super) fn clockwise(&self, position: u32) -> impl Iterator<Item = u64> {
        let probe = point(position, 0);
        let start = self
            .table
            .get(arc_of(probe, self.table.len()))
            .map_or(0, |&start| start as usize);
        let skipped = self.sorted[start..]
            .iter()
            .take_while(|&&point| point < probe)
            .count();
        let (behind, ahead) = self.sorted.split_at(start + skipped);
        ahead
            .iter()
            .chain(behind)
            .map(move |point| point.wrapping_sub(probe))
    }
}

fn table_of(sorted: &[u64]) -> Vec<u32> {
    let arcs = sorted.len();
    let mut table = vec![0; arcs + 1];
    for (count, &point) in (1..).zip(sorted) {
        table[arc_of(point, arcs) + 1] = count;
    }
    table.pop();
    let mut before = 0;
    for start in &mut table {
        before = before.max(*start);
        *start = before;
    }
    table
}
