//! What a call waits for, and for how long it may.

use std::time::Duration;

use crate::error::{ConfigError, ensure};
use crate::time::{CENTURY, Time};

/// Something that can run out: a limit, one key of a limit, or a provider's readiness.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Resource {
    /// Whose it is. The queue only compares these numbers, and hands them back.
    pub(crate) owner: u64,
    /// Zero if every call shares it; otherwise the key or method that it belongs to.
    pub(crate) scope: u64,
}

impl Resource {
    pub(crate) const fn of(owner: u64) -> Self {
        Self { owner, scope: 0 }
    }
}

/// Names one queue: by the resource that its calls need, or by a set of which any one would do.
pub(crate) type QueueKey = Resource;

/// Why a call cannot pass now, and what would change that.
#[derive(Debug)]
pub(crate) struct Blocked<E> {
    pub(crate) key: QueueKey,
    /// If `key` names a set, the members that were found exhausted.
    pub(crate) members: Vec<Resource>,
    /// When time alone would let it pass.
    pub(crate) until: Time,
    /// Whether it might pass before `until`, as when another call frees a slot.
    pub(crate) may_wake: bool,
    pub(crate) patience: Patience,
    /// If a provider that could take it is being connected to or tried, when that gives up. Until then
    /// the call outwaits its `max_wait`, which is meant for overload.
    pub(crate) connected_by: Time,
    /// What its caller is told if it never passes.
    pub(crate) error: E,
}

/// How long a blocked call may wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Patience {
    /// Not at all.
    None,
    /// Up to its `max_wait`.
    MaxWait,
    /// For a remote store's answer or a change of limits, which is due by `until`, even if `max_wait` is zero.
    Answer,
}

impl<E> Blocked<E> {
    /// Blocked until something wakes the queue `key`.
    pub(crate) const fn on(key: QueueKey, error: E) -> Self {
        Self {
            key,
            members: Vec::new(),
            until: Time::NEVER,
            may_wake: true,
            patience: Patience::MaxWait,
            connected_by: Time::ZERO,
            error,
        }
    }

    /// Refused, with no wait.
    pub(crate) const fn for_good(error: E) -> Self {
        let mut blocked = Self::on(Resource::of(0), error);
        blocked.patience = Patience::None;
        blocked
    }

    /// The same blockage with another error, and the error that it had.
    pub(super) fn with_error<F>(self, error: F) -> (Blocked<F>, E) {
        let blocked = Blocked {
            key: self.key,
            members: self.members,
            until: self.until,
            may_wake: self.may_wake,
            patience: self.patience,
            connected_by: self.connected_by,
            error,
        };
        (blocked, self.error)
    }

    /// Whether waiting from `now` until `deadline` could end in a pass.
    pub(crate) fn is_worth_waiting(&self, now: Time, deadline: Time) -> bool {
        match self.patience {
            Patience::None => false,
            Patience::MaxWait if now < self.connected_by => true,
            Patience::MaxWait => self.until <= deadline || (self.may_wake && now < deadline),
            Patience::Answer => true,
        }
    }

    /// How long until time alone would let it pass, if that is known. It is never zero.
    pub(crate) fn retry_after(&self, now: Time) -> Option<Duration> {
        let is_known = self.until != Time::NEVER && self.patience != Patience::Answer;
        is_known.then(|| self.until.since(now).max(Duration::from_nanos(1)))
    }
}

/// How long calls may wait, and how many.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Bounds {
    pub(crate) max_wait: Duration,
    /// In one queue.
    pub(crate) max_waiting: usize,
}

impl Default for Bounds {
    fn default() -> Self {
        Self {
            max_wait: Duration::from_millis(500),
            max_waiting: 10_000,
        }
    }
}

impl Bounds {
    pub(crate) fn validate(self) -> Result<Self, ConfigError> {
        ensure!(
            self.max_wait <= CENTURY,
            "max_wait must be at most 100 years"
        );
        ensure!(
            self.max_waiting > 0,
            "max_waiting must be at least 1; to refuse at once, set max_wait to zero"
        );
        Ok(self)
    }
}

/// What the queue needs to know of a call.
#[derive(Clone, Copy)]
pub(crate) struct Terms {
    pub(crate) cost: u32,
    pub(crate) priority: u8,
    pub(crate) bounds: Bounds,
    /// When its caller's timeout ends it.
    pub(crate) deadline: Time,
}
