//! The trait of a running limit.

use std::any::Any;

use super::ask::{Ask, Denial};
use super::grant::Grant;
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

    /// What is left, for a limiter of another type that takes this one's place. A keyed limiter
    /// gives one balance for each key that has spent something.
    fn balances(&self, now: Time) -> Vec<Balance> {
        vec![Balance::new(None, self.status(now).available)]
    }

    /// Spends until no more is left than the limiter that it replaces had.
    fn inherit(&self, balances: &[Balance], now: Time) {
        for balance in balances.iter().filter(|balance| balance.key.is_none()) {
            let excess = self.status(now).available.saturating_sub(balance.available);
            if let Ok(excess @ 1..) = u32::try_from(excess) {
                drop(self.acquire(&Ask::new(now, excess)));
            }
        }
    }
}

/// The permits that a limit, or one key of it, has left; see [`Limiter::balances`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Balance {
    /// A hash of the key, or `None` for a limit that has no keys.
    pub key: Option<u128>,
    /// Permits that would be granted now.
    pub available: u64,
}

impl Balance {
    /// `available` permits are left for `key`.
    pub fn new(key: Option<u128>, available: u64) -> Self {
        Self { key, available }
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
    #[must_use]
    pub fn and(self, other: Self) -> Self {
        Self {
            available: self.available.min(other.available),
            capacity: self.capacity.min(other.capacity),
            keys: self.keys + other.keys,
            overflowed: self.overflowed + other.overflowed,
            degraded: self.degraded || other.degraded,
        }
    }
}
