//! The retry budget, after Finagle's: each call deposits a fraction of an attempt, and each retry or
//! hedge withdraws a whole one. Retries then cannot multiply the load in an outage.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::error::{ConfigError, ensure, ensure_ratio};
use crate::limit::{Algorithm, Ask, TokenBucket};
use crate::sync::{Lock, Mutex};
use crate::time::Time;

/// One attempt, in the units of a balance.
const ATTEMPT: u64 = 1_000_000;
/// A budget saves up the deposits of this many calls.
const SAVED_CALLS: u64 = 1_000;
const RESERVE_REFILL: Duration = Duration::from_secs(10);
const MAX_RESERVE: u32 = 1_000_000;

/// How many extra attempts the calls may cause. Each call earns a fraction of one, and the
/// earnings of up to 1,000 calls can be saved.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Budget {
    pub(crate) ratio: f64,
    pub(crate) reserve: u32,
}

impl Budget {
    pub(crate) const FOR_RETRIES: Self = Self {
        ratio: 0.2,
        reserve: 10,
    };

    /// `ratio` extra attempts for each call, from 0 to 1, with no reserve.
    pub fn ratio(ratio: f64) -> Self {
        Self { ratio, reserve: 0 }
    }

    /// Also allows `attempts` in every 10 s that no call has earned, for clients with little traffic.
    #[must_use]
    pub fn reserve(mut self, attempts: u32) -> Self {
        self.reserve = attempts;
        self
    }

    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        ensure_ratio("a budget's ratio", self.ratio)?;
        ensure!(
            self.reserve <= MAX_RESERVE,
            "a budget's reserve must be at most {MAX_RESERVE}"
        );
        Ok(())
    }
}

/// A running [`Budget`].
#[derive(Clone)]
pub(crate) struct RetryBudget {
    deposit: u64,
    ceiling: u64,
    reserve: Option<TokenBucket>,
    account: Arc<Account>,
}

/// What is left. It means the same under any settings, so a change of them keeps it.
#[derive(Default)]
struct Account {
    balance: AtomicU64,
    /// The state of the reserve's bucket.
    reserve: Mutex<u64>,
}

impl RetryBudget {
    /// Starts `budget`, on the account of the budget that it replaces if there is one.
    pub(crate) fn new(budget: Budget, replaces: Option<&Self>) -> Self {
        let deposit = (budget.ratio * ATTEMPT as f64).round() as u64;
        Self {
            deposit,
            ceiling: (deposit * SAVED_CALLS).max(ATTEMPT),
            reserve: (budget.reserve > 0).then(|| TokenBucket::new(budget.reserve, RESERVE_REFILL)),
            account: replaces.map_or_else(Arc::default, |old| Arc::clone(&old.account)),
        }
    }

    #[inline]
    pub(crate) fn deposit(&self) {
        // A healthy cluster's balance is full, and then threads share it without writing.
        if self.account.balance.load(Relaxed) < self.ceiling {
            self.account.balance.fetch_add(self.deposit, Relaxed);
        }
    }

    pub(crate) fn withdraw(&self, now: Time) -> bool {
        let Account { balance, reserve } = &*self.account;
        let take = |left: u64| left.min(self.ceiling + self.deposit).checked_sub(ATTEMPT);
        let from_reserve = |bucket: TokenBucket| {
            let (state, ask) = (&mut *reserve.locked(), Ask::new(now, 1));
            (bucket.fits(state, &ask).map(|()| bucket.spend(state, &ask))).is_ok()
        };
        balance.fetch_update(Relaxed, Relaxed, take).is_ok()
            || self.reserve.is_some_and(from_reserve)
    }

    /// Returns the price of an attempt that was never sent.
    pub(crate) fn refund(&self) {
        self.account.balance.fetch_add(ATTEMPT, Relaxed);
    }
}
