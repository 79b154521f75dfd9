//! Who waits for what, in which order, and until when.

use std::collections::{BTreeMap, BTreeSet};

use slab::Slab;
use tokio::sync::oneshot;

use super::alarm::lanes_of_group;
use super::gate::{Blocked, Gate, Lane};
use super::list::{Entry, Links, Ranked};
use crate::time::Time;

pub(super) type Verdict<G> = Result<<G as Gate>::Pass, Blocked>;

pub(super) struct Waiter<G: Gate> {
    pub(super) call: G::Call,
    pub(super) reply: oneshot::Sender<Verdict<G>>,
    /// Counts arrivals, and tells this waiter from others that used its slot.
    pub(super) number: u64,
    pub(super) cost: u32,
    pub(super) priority: u8,
    pub(super) joined: Time,
    /// The last moment at which a permit is of use.
    pub(super) deadline: Time,
    /// When half of its caller's time is gone. After that it yields to those behind it, or a full
    /// line would send every call too late to be answered.
    pub(super) stale: Time,
    /// When the line gives up on it. This rises with `number`, so no sorting is needed.
    pub(super) expires: Time,
    pub(super) blocked: Blocked,
}

#[derive(Default)]
struct Queue {
    waiters: Ranked,
    /// When its first waiter is next worth trying.
    due: Option<Time>,
}

pub(super) struct Queues<G: Gate> {
    pub(super) waiters: Slab<Waiter<G>>,
    everyone: Ranked,
    links_of_everyone: Vec<Links>,
    lanes: BTreeMap<Lane, Queue>,
    links_in_lane: Vec<Links>,
    timetable: BTreeSet<(Time, Lane)>,
    /// Waiters that need several permits, and must be left to save up for them.
    savers: usize,
}

impl<G: Gate> Queues<G> {
    pub(super) fn new() -> Self {
        Self {
            waiters: Slab::new(),
            everyone: Ranked::default(),
            links_of_everyone: Vec::new(),
            lanes: BTreeMap::new(),
            links_in_lane: Vec::new(),
            timetable: BTreeSet::new(),
            savers: 0,
        }
    }

    pub(super) fn has_savers(&self) -> bool {
        self.savers > 0
    }

    pub(super) fn everyone(&self) -> &Ranked {
        &self.everyone
    }

    pub(super) fn lane(&self, lane: Lane) -> Option<&Ranked> {
        self.lanes.get(&lane).map(|queue| &queue.waiters)
    }

    pub(super) fn lanes_in_group(&self, group: u32) -> Vec<Lane> {
        let lanes = self.lanes.range(lanes_of_group(group));
        lanes.map(|(lane, _)| *lane).collect()
    }

    pub(super) fn insert(&mut self, waiter: Waiter<G>, now: Time) -> usize {
        self.savers += usize::from(waiter.cost > 1);
        let slot = self.waiters.insert(waiter);
        let entry = self.entry(slot);
        self.everyone.push(&mut self.links_of_everyone, entry);
        self.enter_lane(slot, now);
        slot
    }

    pub(super) fn remove(&mut self, slot: usize) -> Waiter<G> {
        self.leave_lane(slot);
        let entry = self.entry(slot);
        self.everyone.remove(&mut self.links_of_everyone, entry);
        self.savers -= usize::from(entry.cost > 1);
        self.waiters.remove(slot)
    }

    /// Removes a waiter that was not served. The one behind it may need less, so gets a try.
    pub(super) fn withdraw(&mut self, slot: usize, now: Time) -> Waiter<G> {
        let lane = self.waiters[slot].blocked.lane();
        let was_first = self.lane(lane).and_then(Ranked::first) == Some(slot);
        let waiter = self.remove(slot);
        if was_first {
            self.hasten(lane, now);
        }
        waiter
    }

    /// Moves a waiter to the lane of the thing that it now waits for.
    pub(super) fn transfer(&mut self, slot: usize, blocked: Blocked, now: Time) {
        self.leave_lane(slot);
        self.waiters[slot].blocked = blocked;
        self.enter_lane(slot, now);
    }

    /// Makes sure that a lane is tried by `time`.
    pub(super) fn hasten(&mut self, lane: Lane, time: Time) {
        let Some(queue) = self.lanes.get_mut(&lane) else {
            return;
        };
        if time < queue.due.unwrap_or(Time::NEVER) {
            if let Some(later) = queue.due.replace(time) {
                self.timetable.remove(&(later, lane));
            }
            self.timetable.insert((time, lane));
        }
    }

    pub(super) fn next_due(&self) -> Time {
        self.timetable.first().map_or(Time::NEVER, |(due, _)| *due)
    }

    /// Takes a lane that is due by `now` off the timetable.
    pub(super) fn pop_due(&mut self, now: Time) -> Option<(Time, Lane)> {
        self.timetable.first().filter(|(due, _)| *due <= now)?;
        let (due, lane) = self.timetable.pop_first()?;
        self.lanes.get_mut(&lane)?.due = None;
        Some((due, lane))
    }

    /// The waiter that expires first, and when.
    pub(super) fn next_expiry(&self) -> Option<(Time, usize)> {
        let oldest = self.everyone.oldest();
        oldest.map(|slot| (self.waiters[slot].expires, slot)).min()
    }

    fn entry(&self, slot: usize) -> Entry {
        let Waiter { priority, cost, .. } = self.waiters[slot];
        Entry {
            slot,
            priority,
            cost,
        }
    }

    fn enter_lane(&mut self, slot: usize, now: Time) {
        let (lane, entry) = (self.waiters[slot].blocked.lane(), self.entry(slot));
        let waiters = &mut self.lanes.entry(lane).or_default().waiters;
        waiters.push(&mut self.links_in_lane, entry);
        // Its next try leaves the lane's waker with whatever blocks it.
        if waiters.first() == Some(slot) {
            self.hasten(lane, now);
        }
    }

    fn leave_lane(&mut self, slot: usize) {
        let (lane, entry) = (self.waiters[slot].blocked.lane(), self.entry(slot));
        let Some(queue) = self.lanes.get_mut(&lane) else {
            return;
        };
        queue.waiters.remove(&mut self.links_in_lane, entry);
        if queue.waiters.len() == 0 {
            if let Some(due) = queue.due {
                self.timetable.remove(&(due, lane));
            }
            self.lanes.remove(&lane);
        }
    }
}
