//! A request for permits, and the answer "no".

use std::fmt;

use crate::error::Refusal;
use crate::key::Key;
use crate::queue::{AdmitContext, Blocked, Patience, Resource, Wakeup};
use crate::random::mix;
use crate::time::Time;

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
    /// After a [`Wait::Woken`], what to leave with a [`Signal`](crate::queue::Signal).
    pub waker: Option<Wakeup<'a>>,
    /// Whether nothing will be spent on the answer, as in [`Limiter::check`](super::Limiter::check).
    pub is_look: bool,
    /// The names of the last `keys`, which are a file's. A reload shifts their positions.
    pub(super) key_names: &'a [u64],
    /// Permits to leave untouched, besides those that waiters need.
    spare: u64,
    resource: Resource,
    /// `None` unless calls may be waiting ahead of this one.
    queue: Option<&'a AdmitContext<'a>>,
}

impl<'a> Ask<'a> {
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
            key_names: &[],
            spare: 0,
            resource: Resource::of(0),
            queue: None,
        }
    }

    /// The same question, for a call that must let `permits` more go first.
    #[inline]
    #[must_use]
    pub fn behind(mut self, permits: u64) -> Self {
        self.spare = self.spare.saturating_add(permits);
        self
    }

    /// The permits that must fit before this call's own: a reserve's, and those of waiting calls.
    #[inline]
    pub fn ahead(&self) -> u64 {
        let waiting = |queue: &AdmitContext<'_>| queue.cost_ahead(self.resource, self.priority);
        // A call that costs nothing takes nothing from those who wait.
        let queue = self.queue.filter(|_| self.cost > 0);
        self.spare.saturating_add(queue.map_or(0, waiting))
    }

    /// The cost plus what is ahead of it.
    #[inline]
    pub fn need(&self) -> u64 {
        self.ahead().saturating_add(self.cost.into())
    }

    /// Puts the question to the part of a limit that belongs to one key, given a hash of that key.
    /// A call that `question` denies then waits with that key's calls, and holds up no others.
    ///
    /// ```
    /// use tower_cluster::limit::custom::{Ask, Denial, Limiter};
    /// use tower_cluster::limit::Grant;
    ///
    /// /// Gives each priority a limiter of its own.
    /// fn acquire(limiters: &[impl Limiter; 256], ask: &Ask<'_>) -> Result<Grant, Denial> {
    ///     let own = &limiters[usize::from(ask.priority)];
    ///     ask.for_key(ask.priority.into(), |ask| own.acquire(ask))
    /// }
    /// ```
    #[inline]
    pub fn for_key<T>(
        &self,
        hash: u64,
        question: impl FnOnce(&Ask<'_>) -> Result<T, Denial>,
    ) -> Result<T, Denial> {
        let mut ask = *self;
        // Never 0, which stands for the whole limit.
        ask.resource.scope = mix(self.resource.scope, hash) | 1;
        if let Some(waker) = &mut ask.waker {
            waker.resource = ask.resource;
        }
        question(&ask).map_err(|denial| Denial {
            scope: ask.scope_of(denial),
            ..denial
        })
    }

    /// Says which limit is being asked, and where the call stands in that limit's queue.
    #[inline]
    pub(crate) fn of(mut self, resource: Resource, cx: &'a AdmitContext<'a>) -> Self {
        (self.now, self.resource) = (cx.date, resource);
        self.waker = cx.wakeup(resource);
        self.queue = cx.is_behind_others().then_some(cx);
        self
    }

    /// The key at a position, or with a name.
    #[inline]
    pub(super) fn key(&self, id: u64) -> Option<&'a [u8]> {
        let named = self.key_names.iter().rev().position(|&name| name == id);
        let position = named.map_or(id as usize, |from_end| self.keys.len() - 1 - from_end);
        self.keys.get(position)?.bytes()
    }

    pub(super) fn look(mut self) -> Self {
        self.is_look = true;
        self
    }

    /// A denial of this question, as the queue takes it.
    #[cold]
    pub(crate) fn blocked<E: From<Refusal>>(&self, denial: Denial) -> Blocked<E> {
        let (until, patience) = match denial.wait {
            Wait::Woken => (Time::NEVER, Patience::MaxWait),
            Wait::Until(time) => (time, Patience::MaxWait),
            Wait::Deciding(time) => (time, Patience::Answer),
            Wait::Never => (Time::NEVER, Patience::None),
        };
        let refusal = match denial.wait {
            Wait::Never => Refusal::TooCostly,
            _ => Refusal::Busy,
        };
        let key = Resource {
            scope: self.scope_of(denial),
            ..self.resource
        };
        Blocked {
            connected_by: Time::ZERO,
            until,
            may_wake: matches!(denial.wait, Wait::Woken | Wait::Deciding(_)),
            patience: match patience {
                Patience::MaxWait if denial.is_final => Patience::None,
                patience => patience,
            },
            ..Blocked::on(key, refusal.into())
        }
    }

    fn scope_of(&self, denial: Denial) -> u64 {
        match denial.scope {
            0 => self.resource.scope,
            inner => inner,
        }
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
    /// this time at the latest. A call waits for that even if its `max_wait` is zero.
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
    /// Whether the call is refused at once, even if its `max_wait` would let it wait.
    pub is_final: bool,
    /// Which key ran out, or 0 for the whole limit.
    scope: u64,
}

impl Denial {
    /// Of two limits that a call must both pass, the denial that lasts longer. On a tie it is one
    /// key's, so that the call holds up no other key.
    #[must_use]
    pub fn later(self, other: Self) -> Self {
        let rank = |of: &Self| (of.wait == Wait::Never, of.is_final, of.wait, of.scope);
        std::cmp::max_by_key(self, other, rank)
    }
}

impl From<Wait> for Denial {
    #[inline]
    fn from(wait: Wait) -> Self {
        Self {
            wait,
            is_final: false,
            scope: 0,
        }
    }
}
