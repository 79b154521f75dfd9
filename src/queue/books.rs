//! Who waits for what, in which order, and when each queue is next worth trying.
//! This is plain data: it reads no clock, takes no lock, and never runs a waiter's code.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::blocked::{Blocked, Patience, QueueKey, Resource, Terms};
use crate::random::mix;
use crate::sync::atomic::AtomicU32;
use crate::sync::atomic::Ordering::{Acquire, Release};
use crate::time::Time;

/// All queues together hold this many times `max_waiting`, so that no single key can fill them.
const FULL_QUEUES: usize = 4;
/// How far back a permit may be dated. Timers fire late, so waiters get the permits that fell due
/// in the meantime; this caps how many then leave together.
const MAX_LATENESS: Duration = Duration::from_millis(20);
/// A waiter whose blockage keeps changing would spin, so it may move this often in a millisecond.
const MOVES_PER_TICK: u8 = 4;
const TICK: Duration = Duration::from_millis(1);
/// A newcomer sums the cost of at most this many of the queues that claim a resource.
const QUEUES_SUMMED: usize = 16;
/// A wait for a connection is put off in steps of this, so that it ends soon after that is open.
const CONNECTION_STEP: Duration = Duration::from_millis(50);
const FILTER_SLOTS: usize = if cfg!(loom) { 2 } else { 256 };

/// A waiter's place in the order, the least first: by priority, then by arrival.
pub(super) type Rank = (Reverse<u8>, u64);

pub(super) struct Books<W> {
    waiters: BTreeMap<Rank, Entry<W>>,
    expiries: BTreeSet<(Time, Rank)>,
    arrivals: u64,
    queues: BTreeMap<QueueKey, Queue>,
    /// Queues by when they are next worth trying.
    timetable: BTreeSet<(Time, QueueKey)>,
    /// Queues whose time has come, by the rank of their heads.
    due: BTreeSet<(Rank, QueueKey)>,
    /// Each resource, with the queues that wait for it.
    claims: BTreeSet<(Resource, QueueKey)>,
    claimed: Arc<ClaimFilter>,
    /// Wake-ups are applied between tries, so one that races with a try finds that try's claims.
    woken: Vec<Resource>,
    is_all_woken: bool,
    /// Waiters to try out of turn, the last first.
    to_retry: Vec<Rank>,
}

struct Entry<W> {
    /// `None` while a driver tries it. Its cost still counts, so no newcomer takes its permit.
    waiter: Option<W>,
    key: QueueKey,
    cost: u32,
    joined: Time,
    /// The last date at which a permit is of use.
    deadline: Time,
    /// When half of its caller's timeout is gone. After that it yields to those behind it, or a
    /// full queue would send every call too late to be answered.
    stale: Time,
    expires: Time,
    /// From its last try, for `retry_after`.
    until: Time,
    /// Whether `expires` has been put off for a remote store's answer.
    awaits_answer: bool,
    /// If `expires` has been put off for a connection, the furthest that it may be.
    connected_by: Option<Time>,
    /// Its moves between queues since this time.
    moves: (Time, u8),
}

#[derive(Default)]
struct Queue {
    waiters: BTreeSet<Rank>,
    cost_by_priority: BTreeMap<u8, u64>,
    claims: Vec<Resource>,
    /// Its place in the timetable, or with the rank, among the due.
    scheduled: Option<(Time, Option<Rank>)>,
    exhausted: Option<Exhausted>,
    /// From its head's last try.
    connected_by: Time,
}

/// What is known since a queue's head found all of its resources exhausted. It spares later heads
/// from asking them all again.
struct Exhausted {
    /// It holds for calls that cost as much or more, at this priority or lower.
    cost: u32,
    priority: u8,
    until: Time,
    /// The owners that have signalled since.
    freed: Vec<u64>,
}

/// A driver's next piece of work.
pub(super) enum Step<W> {
    Try(W, Try),
    /// With the time at which it could have passed.
    Refuse(W, Time),
}

/// One try of a waiter, which is normally its queue's head.
pub(super) struct Try {
    rank: Rank,
    pub(super) key: QueueKey,
    pub(super) now: Time,
    pub(super) date: Time,
    pub(super) freed: Option<Vec<u64>>,
    is_out_of_turn: bool,
}

impl<W> Books<W> {
    pub(super) fn new(claimed: Arc<ClaimFilter>) -> Self {
        Self {
            waiters: BTreeMap::new(),
            expiries: BTreeSet::new(),
            arrivals: 0,
            queues: BTreeMap::new(),
            timetable: BTreeSet::new(),
            due: BTreeSet::new(),
            claims: BTreeSet::new(),
            claimed,
            woken: Vec::new(),
            is_all_woken: false,
            to_retry: Vec::new(),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.waiters.len()
    }

    /// The cost that waits for `resource` at `priority` or higher, and whether some of it could be
    /// served by another resource instead.
    pub(super) fn cost_ahead(&self, resource: Resource, priority: u8) -> (u64, bool) {
        let mut ahead = (0, false);
        for key in self.claimants(resource).take(QUEUES_SUMMED) {
            let queue = &self.queues[&key];
            let costs = queue.cost_by_priority.range(priority..);
            let cost: u64 = costs.map(|(_, cost)| cost).sum();
            let has_alternatives = cost > 0 && key != resource && queue.claims.len() > 1;
            ahead = (ahead.0 + cost, ahead.1 || has_alternatives);
        }
        ahead
    }

    /// When a driver next has work; `None` if nobody waits.
    pub(super) fn next_event(&self) -> Option<Time> {
        let (expiry, _) = *self.expiries.first()?;
        let is_woken = self.is_all_woken || !self.woken.is_empty();
        if is_woken || !self.due.is_empty() || !self.to_retry.is_empty() {
            return Some(Time::ZERO);
        }
        Some((self.timetable.first()).map_or(expiry, |&(due, _)| due.min(expiry)))
    }

    pub(super) fn wake(&mut self, resource: Resource) {
        if !self.waiters.is_empty() {
            self.woken.push(resource);
        }
    }

    pub(super) fn wake_all(&mut self) {
        self.is_all_woken = !self.waiters.is_empty();
    }

    /// Has each waiter tried once, and not only the heads: it may no longer wait for what they do.
    pub(super) fn retry_each(&mut self) {
        self.to_retry = self.waiters.keys().rev().copied().collect();
    }

    /// Queues a newcomer. Returns its rank if it got in, and whoever is refused: itself, or a waiter
    /// of lower priority that made room for it.
    pub(super) fn join(
        &mut self,
        waiter: W,
        terms: Terms,
        blocked: Blocked<()>,
        now: Time,
    ) -> (Option<Rank>, Option<(W, Time)>) {
        self.arrivals += 1;
        let rank = (Reverse(terms.priority), self.arrivals);
        let expires = now + terms.bounds.max_wait;
        let deadline = terms.deadline.min(expires);
        let stale = now.plus_nanos(terms.deadline.nanos_since(now) / 2);
        let (queue, room) = (self.queues.get(&blocked.key), terms.bounds.max_waiting);
        let last = match queue {
            Some(queue) if queue.waiters.len() >= room => queue.waiters.last(),
            _ if self.len() >= room.saturating_mul(FULL_QUEUES) => self.waiters.keys().next_back(),
            _ => None,
        };
        let last_chance = queue.map_or(deadline, |_| deadline.min(stale));
        if !blocked.is_worth_waiting(now, last_chance) || last.is_some_and(|last| *last < rank) {
            return (None, Some((waiter, blocked.until)));
        }
        let displaced = last.copied().and_then(|last| self.remove(last, now));
        let entry = Entry {
            waiter: Some(waiter),
            key: blocked.key,
            cost: terms.cost,
            joined: now,
            deadline,
            stale,
            expires,
            until: blocked.until,
            awaits_answer: false,
            connected_by: None,
            moves: (now, 0),
        };
        self.waiters.insert(rank, entry);
        self.expiries.insert((expires, rank));
        self.allow_for_answer(rank, &blocked, now);
        self.enter_queue(rank, blocked, now);
        (Some(rank), displaced)
    }

    /// Removes a waiter, and has the one behind it tried as of `date`. Gives it back with the time
    /// at which it could have passed, unless it is being tried.
    pub(super) fn remove(&mut self, rank: Rank, date: Time) -> Option<(W, Time)> {
        self.leave_queue(rank, date);
        let entry = self.waiters.remove(&rank)?;
        self.expiries.remove(&(entry.expires, rank));
        if self.waiters.is_empty() {
            (self.woken, self.is_all_woken, self.to_retry) = Default::default();
        }
        Some((entry.waiter?, entry.until))
    }

    pub(super) fn remove_all(&mut self) -> Vec<(W, Time)> {
        let ranks: Vec<_> = self.waiters.keys().rev().copied().collect();
        let remove = |rank| self.remove(rank, Time::ZERO);
        ranks.into_iter().filter_map(remove).collect()
    }

    /// The first head that is due, or else a waiter whose time is up.
    pub(super) fn next_step(&mut self, now: Time) -> Option<Step<W>> {
        self.apply_wakeups(now);
        while let Some(&(time, key)) = self.timetable.first().filter(|(time, _)| *time <= now) {
            self.timetable.pop_first();
            let queue = self.queues.get_mut(&key)?;
            let head = *queue.waiters.first()?;
            queue.scheduled = Some((time, Some(head)));
            self.due.insert((head, key));
        }
        let Some((rank, key)) = self.due.pop_first() else {
            if let Some(step) = self.next_retry(now) {
                return Some(step);
            }
            let rank = self.next_expired(now)?;
            let (waiter, until) = self.remove(rank, now)?;
            return Some(Step::Refuse(waiter, until));
        };
        let (queue, entry) = (self.queues.get_mut(&key)?, self.waiters.get_mut(&rank)?);
        let (due, _) = queue.scheduled.take()?;
        let date = due.max(entry.joined).max(now - MAX_LATENESS).min(now);
        let must_yield = date > entry.stale && queue.waiters.len() > 1;
        let connected_by = entry.connected_by.unwrap_or(queue.connected_by);
        let is_put_off = entry.awaits_answer || now < connected_by;
        if (date > entry.deadline || must_yield) && !is_put_off {
            let (waiter, until) = self.remove(rank, date)?;
            return Some(Step::Refuse(waiter, until));
        }
        let is_outdated = |known: &mut Exhausted| {
            entry.cost < known.cost || rank.0.0 > known.priority || now >= known.until
        };
        queue.exhausted.take_if(is_outdated);
        let this_try = Try {
            rank,
            key,
            now,
            date,
            freed: queue.exhausted.as_ref().map(|known| known.freed.clone()),
            is_out_of_turn: false,
        };
        Some(Step::Try(entry.waiter.take()?, this_try))
    }

    /// The first waiter whose time is up, and for whose queue no connection is being opened.
    fn next_expired(&mut self, now: Time) -> Option<Rank> {
        loop {
            let &(_, rank) = (self.expiries.first()).filter(|(expiry, _)| *expiry <= now)?;
            let entry = self.waiters.get_mut(&rank)?;
            let connected_by = self.queues.get(&entry.key)?.connected_by;
            if now >= connected_by.min(*entry.connected_by.get_or_insert(connected_by)) {
                return Some(rank);
            }
            self.expiries.pop_first();
            entry.expires = now + CONNECTION_STEP;
            self.expiries.insert((entry.expires, rank));
        }
    }

    fn next_retry(&mut self, now: Time) -> Option<Step<W>> {
        let is_waiting =
            |rank: &Rank| (self.waiters.get(rank)).is_some_and(|entry| now <= entry.deadline);
        let rank = std::iter::from_fn(|| self.to_retry.pop()).find(is_waiting)?;
        let entry = self.waiters.get_mut(&rank)?;
        let this_try = Try {
            rank,
            key: entry.key,
            now,
            date: now,
            freed: None,
            is_out_of_turn: true,
        };
        Some(Step::Try(entry.waiter.take()?, this_try))
    }

    /// Records that a head passed. The next may be due as of the same date.
    pub(super) fn admitted(&mut self, this_try: &Try) {
        self.remove(this_try.rank, this_try.date);
    }

    /// Puts back a head that did not pass, or gives it back to be refused.
    pub(super) fn blocked(
        &mut self,
        waiter: W,
        this_try: &Try,
        mut blocked: Blocked<()>,
    ) -> Option<(W, Time)> {
        let &Try { rank, key, now, .. } = this_try;
        let (Some(entry), Some(queue)) = (self.waiters.get_mut(&rank), self.queues.get_mut(&key))
        else {
            return Some((waiter, blocked.until));
        };
        let stays = blocked.key == key;
        // A try that asked only the freed owners says nothing of the others.
        let earlier = queue.exhausted.as_ref().filter(|_| stays);
        blocked.until = earlier.map_or(blocked.until, |known| known.until.min(blocked.until));
        if earlier.is_some() {
            blocked.connected_by = blocked.connected_by.max(queue.connected_by);
        }
        queue.connected_by = blocked.connected_by;
        (entry.waiter, entry.until) = (Some(waiter), blocked.until);
        if !blocked.is_worth_waiting(now, entry.deadline) {
            return self.remove(rank, this_try.date);
        }
        let next_try = match blocked.until {
            until if until > this_try.date => until,
            _ => now.plus_nanos(1),
        };
        let (cost, was_partial) = (entry.cost, earlier.is_some());
        let may_move = !stays && entry.count_move(now);
        self.allow_for_answer(rank, &blocked, now);
        if stays && this_try.is_out_of_turn {
            // What is known of its queue is the head's to say.
        } else if stays {
            self.note_exhausted(rank, cost, blocked, was_partial);
            self.schedule(key, next_try);
        } else if may_move {
            self.leave_queue(rank, this_try.date);
            self.enter_queue(rank, blocked, next_try.min(now));
        } else {
            self.schedule(key, now + TICK);
        }
        None
    }

    fn note_exhausted(&mut self, head: Rank, cost: u32, blocked: Blocked<()>, was_partial: bool) {
        let Blocked { key, members, .. } = blocked;
        // Another key's limit may have been what blocked this head, and need not block the next.
        let binds_all = (members.iter()).all(|member| [0, key.scope].contains(&member.scope));
        let is_set = was_partial || !members.is_empty();
        if let Some(queue) = self.queues.get_mut(&key) {
            queue.exhausted = (is_set && binds_all).then(|| Exhausted {
                cost,
                priority: head.0.0,
                until: blocked.until,
                freed: Vec::new(),
            });
        }
        if !was_partial {
            self.drop_claims(key);
        }
        self.add_claims(key, members);
    }

    fn allow_for_answer(&mut self, rank: Rank, blocked: &Blocked<()>, now: Time) {
        if let Some(entry) = self.waiters.get_mut(&rank)
            && blocked.patience == Patience::Answer
            && !std::mem::replace(&mut entry.awaits_answer, true)
        {
            self.expiries.remove(&(entry.expires, rank));
            // Twice, because an answer that is already on its way may not cover this call.
            entry.expires = entry.expires + blocked.until.since(now).saturating_mul(2);
            self.expiries.insert((entry.expires, rank));
        }
    }

    fn apply_wakeups(&mut self, now: Time) {
        if std::mem::take(&mut self.is_all_woken) {
            (self.queues.values_mut()).for_each(|queue| queue.exhausted = None);
            for key in self.queues.keys().copied().collect::<Vec<_>>() {
                self.schedule(key, now);
            }
        }
        for resource in std::mem::take(&mut self.woken) {
            for key in self.claimants(resource).collect::<Vec<_>>() {
                let queue = self.queues.get_mut(&key);
                if let Some(known) = queue.and_then(|queue| queue.exhausted.as_mut()) {
                    known.freed.push(resource.owner);
                }
                self.schedule(key, now);
            }
        }
    }

    fn enter_queue(&mut self, rank: Rank, blocked: Blocked<()>, date: Time) {
        let Some(entry) = self.waiters.get_mut(&rank) else {
            return;
        };
        entry.key = blocked.key;
        let queue = self.queues.entry(blocked.key).or_default();
        queue.waiters.insert(rank);
        queue.connected_by = queue.connected_by.max(blocked.connected_by);
        *queue.cost_by_priority.entry(rank.0.0).or_default() += entry.weight();
        let is_head = queue.waiters.first() == Some(&rank);
        if queue.waiters.len() == 1 {
            self.set_claim(blocked.key, blocked.key, true);
            self.add_claims(blocked.key, blocked.members);
        }
        // A new head is tried at once, because only a head's try leaves wake-ups with its resources.
        if is_head {
            self.schedule(blocked.key, date);
        }
    }

    fn leave_queue(&mut self, rank: Rank, date: Time) -> Option<()> {
        let entry = self.waiters.get(&rank)?;
        let (key, queue) = (entry.key, self.queues.get_mut(&entry.key)?);
        let was_head = queue.waiters.first() == Some(&rank);
        queue.waiters.remove(&rank);
        *queue.cost_by_priority.get_mut(&rank.0.0)? -= entry.weight();
        if queue.waiters.is_empty() {
            self.unschedule(key);
            self.drop_claims(key);
            self.set_claim(key, key, false);
            self.queues.remove(&key);
        } else if was_head {
            self.schedule(key, date);
        }
        Some(())
    }

    /// Makes sure that a queue is tried by `time`.
    fn schedule(&mut self, key: QueueKey, time: Time) {
        let time = self.unschedule(key).map_or(time, |was| was.min(time));
        if let Some(queue) = self.queues.get_mut(&key) {
            queue.scheduled = Some((time, None));
            self.timetable.insert((time, key));
        }
    }

    fn unschedule(&mut self, key: QueueKey) -> Option<Time> {
        let (time, head) = self.queues.get_mut(&key)?.scheduled.take()?;
        match head {
            Some(head) => self.due.remove(&(head, key)),
            None => self.timetable.remove(&(time, key)),
        };
        Some(time)
    }

    fn claimants(&self, resource: Resource) -> impl Iterator<Item = QueueKey> {
        let claims = self.claims.range((resource, Resource::of(0))..);
        claims.map_while(move |&(claimed, key)| (claimed == resource).then_some(key))
    }

    fn add_claims(&mut self, key: QueueKey, mut members: Vec<Resource>) {
        members.retain(|&member| self.set_claim(member, key, true));
        if let Some(queue) = self.queues.get_mut(&key) {
            queue.claims.append(&mut members);
        }
    }

    fn drop_claims(&mut self, key: QueueKey) {
        let queue = self.queues.get_mut(&key);
        for member in queue.map_or(Vec::new(), |queue| std::mem::take(&mut queue.claims)) {
            self.set_claim(member, key, false);
        }
    }

    /// Returns whether that was a change.
    fn set_claim(&mut self, resource: Resource, key: QueueKey, is_claimed: bool) -> bool {
        let (is_change, step) = match is_claimed {
            true => (self.claims.insert((resource, key)), 1),
            false => (self.claims.remove(&(resource, key)), 1_u32.wrapping_neg()),
        };
        if is_change {
            self.claimed.slot(resource).fetch_add(step, Release);
        }
        is_change
    }
}

impl<W> Entry<W> {
    /// A call of cost 0 still holds its place.
    fn weight(&self) -> u64 {
        self.cost.max(1).into()
    }

    /// Counts a move to another queue. Returns whether it is allowed.
    fn count_move(&mut self, now: Time) -> bool {
        if now >= self.moves.0 + TICK {
            self.moves = (now, 0);
        }
        self.moves.1 = self.moves.1.saturating_add(1);
        self.moves.1 <= MOVES_PER_TICK
    }
}

/// A counting Bloom filter, with one hash, of the resources that are claimed. It is written under
/// the lock and read without it.
pub(super) struct ClaimFilter([AtomicU32; FILTER_SLOTS]);

impl ClaimFilter {
    #[inline]
    pub(super) fn may_contain(&self, resource: Resource) -> bool {
        self.slot(resource).load(Acquire) != 0
    }

    #[inline]
    fn slot(&self, resource: Resource) -> &AtomicU32 {
        &self.0[mix(resource.owner, resource.scope) as usize % FILTER_SLOTS]
    }
}

impl Default for ClaimFilter {
    fn default() -> Self {
        Self(std::array::from_fn(|_| AtomicU32::new(0)))
    }
}
