//! The question that every limiter answers, and its possible answers.

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::task::Waker;

use crate::key::Key;
use crate::time::Time;

/// A running limit. It reads no clock, does no I/O and never blocks; waiting is its caller's job.
///
/// To write one, [`Algorithm`](super::Algorithm) is usually enough, and needs no locks or atomics.
pub trait Limiter: Any + Send + Sync {
    /// Spends the cost if it fits, along with whatever is [ahead](Ask::ahead) of it.
    /// A denial spends nothing.
    fn acquire(&self, ask: &Ask<'_>) -> Result<Grant, Denial>;

    /// Answers as `acquire` would, and spends nothing.
    fn check(&self, ask: &Ask<'_>) -> Result<(), Denial>;

    /// Takes back, at `now`, what was granted to `ask` and not used, as far as that is safe.
    fn undo(&self, ask: &Ask<'_>, now: Time);

    /// How much is left.
    fn status(&self, now: Time) -> LimitStatus;
}

/// A request for permits.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Ask<'a> {
    /// The date of the permit. It can be a little older than one already granted.
    pub now: Time,
    /// How many permits.
    pub cost: u32,
    /// Higher goes first.
    pub priority: u8,
    /// What keyed limits count by.
    pub keys: &'a [Key<'a>],
    /// Who to wake after a [`Wait::Woken`]; see [`Signal`](super::Signal).
    pub waker: Option<&'a Waker>,
    /// Whether this is only a look, as from [`Limiter::check`] by way of an [`Algorithm`](super::Algorithm).
    pub is_look: bool,
    /// Permits to leave untouched, besides those that waiters need.
    pub(crate) spare: u64,
    /// Which part of the limiter is being asked: 0 for all of it, otherwise one key.
    pub(crate) scope: u64,
    /// The cost that waits for a scope and goes before this call.
    pub(crate) queued: Option<&'a dyn Fn(u64) -> u64>,
}

impl Ask<'_> {
    /// Asks for `cost` permits at `now`, with no key and the lowest priority.
    #[inline]
    pub fn new(now: Time, cost: u32) -> Self {
        Self {
            now,
            cost,
            priority: 0,
            keys: &[],
            waker: None,
            is_look: false,
            spare: 0,
            scope: 0,
            queued: None,
        }
    }

    /// The same question, for a call that must let `permits` more go first.
    #[inline]
    #[must_use]
    pub fn behind(mut self, permits: u64) -> Self {
        self.spare = self.spare.saturating_add(permits);
        self
    }

    pub(super) fn look(mut self) -> Self {
        self.is_look = true;
        self
    }

    /// The permits that must fit before this call's own.
    #[inline]
    pub fn ahead(&self) -> u64 {
        match self.queued {
            None => self.spare,
            Some(queued) => self.spare.saturating_add(queued(self.scope)),
        }
    }

    /// The cost plus what is ahead of it.
    #[inline]
    pub fn need(&self) -> u64 {
        self.ahead().saturating_add(self.cost.into())
    }
}

impl fmt::Debug for Ask<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ask")
            .field("now", &self.now)
            .field("cost", &self.cost)
            .field("priority", &self.priority)
            .finish_non_exhaustive()
    }
}

/// When a denied cost could pass. Ordered from the soonest to the latest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Wait {
    /// Unknown: the limiter wakes [`Ask::waker`] when it is worth asking again.
    Woken,
    /// The limiter is asking a remote store. It wakes [`Ask::waker`] with the answer, and has one by
    /// this time at the latest. A line waits for that even if it allows no wait.
    Deciding(Time),
    /// Not before this time.
    Until(Time),
    /// Never: the cost is larger than the limit.
    Never,
}

/// A limiter's "no". Make one from a [`Wait`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Denial {
    /// When the cost could pass.
    pub wait: Wait,
    /// What ran out, as in `Ask::scope`, so that a waiter for one key delays no other.
    pub(crate) scope: u64,
    /// Whether the limit refuses the call even if its line would let it wait.
    pub(crate) is_final: bool,
}

impl From<Wait> for Denial {
    #[inline]
    fn from(wait: Wait) -> Self {
        Self {
            wait,
            scope: 0,
            is_final: false,
        }
    }
}

/// A limiter's "yes". Keep it until the call ends: a concurrency limit frees its slot on drop.
#[derive(Default)]
#[must_use = "dropping a grant frees any slot that it holds"]
pub struct Grant(Option<(Arc<dyn Release>, u32)>);

/// Something that a [`Grant`] holds until its call ends.
pub trait Release: Send + Sync + 'static {
    /// Frees `cost` units.
    fn release(&self, cost: u32);
}

impl Grant {
    /// A grant that holds `cost` units of `resource` until it is dropped.
    #[inline]
    pub fn holding(resource: Arc<dyn Release>, cost: u32) -> Self {
        Self(Some((resource, cost)))
    }

    #[inline]
    pub(crate) fn holds(&self) -> bool {
        self.0.is_some()
    }

    /// Takes over whatever `other` holds.
    #[inline]
    pub(crate) fn absorb(&mut self, other: Self) {
        match (self.holds(), other.holds()) {
            (_, false) => {}
            (false, true) => *self = other,
            (true, true) => *self = Self::holding(Arc::new([std::mem::take(self), other]), 0),
        }
    }
}

/// A pair of grants lets go when the last pointer to it does.
impl Release for [Grant; 2] {
    fn release(&self, _: u32) {}
}

impl Drop for Grant {
    #[inline]
    fn drop(&mut self) {
        if let Some((resource, cost)) = &self.0 {
            resource.release(*cost);
        }
    }
}

impl fmt::Debug for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Grant").finish_non_exhaustive()
    }
}

/// How much of a limit is left. For a keyed limit, the permits are those of a new key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LimitStatus {
    /// Permits that would be granted now.
    pub available: u64,
    /// The most permits that can be granted at one moment.
    pub capacity: u64,
    /// Keys that have a limiter of their own.
    pub keys: usize,
    /// Calls that were put to an overflow limiter because no held key was idle.
    pub overflowed: u64,
    /// Whether a shared limit cannot reach its store, and is following its outage policy.
    pub degraded: bool,
}

impl LimitStatus {
    /// The status of a limit with `available` of its `capacity` left.
    pub fn new(available: u64, capacity: u64) -> Self {
        Self {
            available,
            capacity,
            ..Self::default()
        }
    }

    /// The status of two limits that a call must both pass.
    pub(crate) fn and(self, other: Self) -> Self {
        Self {
            available: self.available.min(other.available),
            capacity: self.capacity.min(other.capacity),
            keys: self.keys + other.keys,
            overflowed: self.overflowed + other.overflowed,
            degraded: self.degraded || other.degraded,
        }
    }
}

impl Limiter for Arc<dyn Limiter> {
    #[inline]
    fn acquire(&self, ask: &Ask<'_>) -> Result<Grant, Denial> {
        (**self).acquire(ask)
    }

    #[inline]
    fn check(&self, ask: &Ask<'_>) -> Result<(), Denial> {
        (**self).check(ask)
    }

    fn undo(&self, ask: &Ask<'_>, now: Time) {
        (**self).undo(ask, now);
    }

    fn status(&self, now: Time) -> LimitStatus {
        (**self).status(now)
    }
}
