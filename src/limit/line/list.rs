//! First-come lists, one for each priority, threaded through a slab so that any entry leaves in O(1).

use std::collections::BTreeMap;

/// An entry's neighbours in one list.
#[derive(Clone, Copy, Default)]
pub(super) struct Links {
    before: Option<usize>,
    after: Option<usize>,
}

/// An entry, as a list sees it.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub(super) slot: usize,
    pub(super) priority: u8,
    pub(super) cost: u32,
}

#[derive(Default)]
pub(super) struct Ranked {
    lists: BTreeMap<u8, List>,
    len: usize,
}

struct List {
    first: usize,
    last: usize,
    cost: u64,
}

impl Ranked {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// The oldest entry of the highest priority.
    pub(super) fn first(&self) -> Option<usize> {
        self.lists.values().next_back().map(|list| list.first)
    }

    /// The newest entry of the lowest priority.
    pub(super) fn last(&self) -> Option<usize> {
        self.lists.values().next().map(|list| list.last)
    }

    /// The oldest entry of each priority.
    pub(super) fn oldest(&self) -> impl Iterator<Item = usize> {
        self.lists.values().map(|list| list.first)
    }

    /// The total cost of the entries that go before a newcomer of `priority`.
    pub(super) fn cost_ahead(&self, priority: u8) -> u64 {
        self.lists
            .range(priority..)
            .map(|(_, list)| list.cost)
            .sum()
    }

    pub(super) fn push(&mut self, links: &mut Vec<Links>, entry: Entry) {
        let Entry {
            slot,
            priority,
            cost,
        } = entry;
        if links.len() <= slot {
            links.resize(slot + 1, Links::default());
        }
        let before = self.lists.get(&priority).map(|list| list.last);
        links[slot] = Links {
            before,
            after: None,
        };
        if let Some(before) = before {
            links[before].after = Some(slot);
        }
        let list = self.lists.entry(priority).or_insert(List {
            first: slot,
            last: slot,
            cost: 0,
        });
        list.last = slot;
        list.cost += u64::from(cost);
        self.len += 1;
    }

    pub(super) fn remove(&mut self, links: &mut [Links], entry: Entry) {
        let Links { before, after } = links[entry.slot];
        let Some(list) = self.lists.get_mut(&entry.priority) else {
            return;
        };
        self.len -= 1;
        list.cost -= u64::from(entry.cost);
        match (before, after) {
            (None, None) => drop(self.lists.remove(&entry.priority)),
            (None, Some(after)) => list.first = after,
            (Some(before), None) => list.last = before,
            (Some(_), Some(_)) => {}
        }
        if let Some(before) = before {
            links[before].after = after;
        }
        if let Some(after) = after {
            links[after].before = before;
        }
    }
}
