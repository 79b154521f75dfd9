//! What one try at admitting a call may know of the queue.

use std::cell::Cell;
use std::sync::Arc;

use super::blocked::{QueueKey, Resource};
use super::books::Try;
use super::signal::Wakeup;
use super::wait_queue::WaitQueue;
use crate::time::Time;

/// The time of a try, and the call's place: a newcomer behind the waiters, or the head of a queue.
pub(crate) struct AdmitContext<'a> {
    pub(crate) now: Time,
    /// When the permit counts as taken. It is before `now` for a waiter whose timer fired late.
    pub(crate) date: Time,
    place: Place<'a>,
    /// Set once [`cost_ahead`](Self::cost_ahead) has counted waiters that may be served elsewhere.
    is_overestimate: Cell<bool>,
}

#[derive(Clone, Copy)]
enum Place<'a> {
    /// A newcomer, with nobody waiting.
    Alone,
    Behind(&'a WaitQueue),
    Head(&'a Arc<WaitQueue>, &'a Try),
}

impl<'a> AdmitContext<'a> {
    #[inline]
    pub(crate) fn newcomer(queue: &'a WaitQueue, now: Time) -> Self {
        let place = match queue.waiting() {
            0 => Place::Alone,
            _ => Place::Behind(queue),
        };
        Self::new(place, now, now)
    }

    pub(super) fn head(queue: &'a Arc<WaitQueue>, this_try: &'a Try) -> Self {
        Self::new(Place::Head(queue, this_try), this_try.now, this_try.date)
    }

    #[inline]
    fn new(place: Place<'a>, now: Time, date: Time) -> Self {
        Self {
            now,
            date,
            place,
            is_overestimate: Cell::new(false),
        }
    }

    /// The same try, after some time has passed. A permit that was dated back stays so.
    pub(crate) fn at(&self, now: Time) -> Self {
        let date = if self.date < self.now { self.date } else { now };
        Self::new(self.place, now, date)
    }

    #[inline]
    pub(crate) fn is_newcomer(&self) -> bool {
        !matches!(self.place, Place::Head(..))
    }

    /// Whether anybody may be ahead of this call.
    #[inline]
    pub(crate) fn is_behind_others(&self) -> bool {
        matches!(self.place, Place::Behind(_))
    }

    /// The cost of the waiters for `resource` that go before a call of `priority`.
    #[inline]
    pub(crate) fn cost_ahead(&self, resource: Resource, priority: u8) -> u64 {
        let Place::Behind(queue) = self.place else {
            return 0;
        };
        let (cost, has_alternatives) = queue.cost_ahead(resource, priority);
        self.is_overestimate.update(|was| was || has_alternatives);
        cost
    }

    /// Whether a wait that was forecast from [`cost_ahead`](Self::cost_ahead) may be too long.
    pub(crate) fn is_overestimate(&self) -> bool {
        self.is_overestimate.get()
    }

    /// What `resource` must wake when it has room. Only a queue's head leaves one.
    #[inline]
    pub(crate) fn wakeup(&self, resource: Resource) -> Option<Wakeup<'a>> {
        match self.place {
            Place::Head(queue, ..) => Some(Wakeup { queue, resource }),
            _ => None,
        }
    }

    /// For the head of a set's queue: that queue, and the only owners that can have gained room
    /// since the set was found exhausted. `None` if any of them can have.
    pub(crate) fn freed(&self) -> Option<(QueueKey, &'a [u64])> {
        match self.place {
            Place::Head(_, this_try) => Some((this_try.key, this_try.freed.as_deref()?)),
            _ => None,
        }
    }
}
