//! One round of a line: serve whoever can pass, in order, then turn away whoever has waited too long.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::time::Duration;

use super::alarm::Alarm;
use super::gate::{Blocked, Cause, Gate, Lane, Turn};
use super::queues::{Queues, Verdict, Waiter};
use crate::sync::contain;
use crate::time::Time;

/// How far back a permit may be dated. Timers fire late, so waiters get the permits that fell due
/// in the meantime; this caps how many then leave together.
const MAX_LATENESS: Duration = Duration::from_millis(20);

/// Waiters that have left the line, to be told once its lock is released.
pub(super) type Departures<G> = Vec<(Waiter<G>, Verdict<G>)>;

/// The first waiter of a lane that is worth trying. The greatest goes first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Contender {
    priority: u8,
    number: Reverse<u64>,
    lane: Lane,
    date: Time,
}

pub(super) struct Round<'a, G: Gate> {
    pub(super) gate: &'a G,
    pub(super) alarm: &'a Alarm,
    pub(super) queues: &'a mut Queues<G>,
    pub(super) departures: &'a mut Departures<G>,
    pub(super) now: Time,
}

impl<G: Gate> Round<'_, G> {
    pub(super) fn run(&mut self) {
        for group in self.alarm.take_groups() {
            for lane in self.queues.lanes_in_group(group) {
                self.queues.hasten(lane, self.now);
            }
        }
        self.serve();
        while let Some((expiry, slot)) = self.queues.next_expiry()
            && expiry <= self.now
        {
            let waiter = self.queues.withdraw(slot, self.now);
            let blocked = waiter.blocked;
            self.departures.push((waiter, Err(blocked)));
        }
        self.serve();
    }

    fn serve(&mut self) {
        let mut contenders = BinaryHeap::new();
        let mut moved = BTreeSet::new();
        loop {
            while let Some((due, lane)) = self.queues.pop_due(self.now) {
                contenders.extend(self.contender(lane, due));
            }
            let Some(Contender { lane, date, .. }) = contenders.pop() else {
                return;
            };
            if let Some(next_date) = self.try_first(lane, date, &mut moved) {
                contenders.extend(self.contender(lane, next_date));
            }
        }
    }

    fn contender(&self, lane: Lane, date: Time) -> Option<Contender> {
        let first = &self.queues.waiters[self.queues.lane(lane)?.first()?];
        Some(Contender {
            priority: first.priority,
            number: Reverse(first.number),
            lane,
            date,
        })
    }

    /// Tries a lane's first waiter. Returns the date at which to try the lane again in this round.
    fn try_first(&mut self, lane: Lane, date: Time, moved: &mut BTreeSet<u64>) -> Option<Time> {
        let now = self.now;
        let (slot, is_alone) = self
            .queues
            .lane(lane)
            .and_then(|lane| Some((lane.first()?, lane.len() == 1)))?;
        let waiter = &mut self.queues.waiters[slot];
        let date = date.max(waiter.joined).max(now - MAX_LATENESS).min(now);
        if waiter.blocked.cause != Cause::Deciding
            && date
                > waiter
                    .deadline
                    .min(if is_alone { Time::NEVER } else { waiter.stale })
        {
            let waiter = self.queues.remove(slot);
            let verdict = Err(waiter.blocked);
            self.departures.push((waiter, verdict));
            return Some(date);
        }
        let turn = Turn {
            date,
            waker: Some(self.alarm.waker_of(lane)),
            ..Turn::at(now)
        };
        let verdict =
            contain(|| self.gate.admit(&mut waiter.call, &turn)).unwrap_or(Err(Blocked::PANICKED));
        let blocked = match verdict {
            Err(blocked) if blocked.is_worth_waiting(now, waiter.deadline) => blocked,
            verdict => {
                self.departures.push((self.queues.remove(slot), verdict));
                return Some(date);
            }
        };
        if date < blocked.until && blocked.until <= now {
            return Some(blocked.until);
        }
        let soon = now.plus_nanos(1);
        if blocked.lane() == lane {
            waiter.blocked = blocked;
            self.queues.hasten(lane, blocked.until.max(soon));
            None
        } else if moved.insert(waiter.number) {
            self.queues.transfer(slot, blocked, now);
            Some(date)
        } else {
            // One move a round, or a gate that keeps changing its answer would spin here.
            self.queues.hasten(lane, soon);
            None
        }
    }
}
