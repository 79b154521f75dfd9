//! The retry budget, after Finagle's: each call deposits a fraction of an attempt, and each retry or
//! hedge withdraws a whole one. Retries then cannot multiply the load in an outage.
//!
//! The other kind is gRPC's retry throttling (gRFC A6), which failures drain and successes fill.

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
pub(crate) const MAX_TOKENS: f64 = 1_000.0;

/// How many extra attempts the calls may cause. Each call earns a fraction of one, and the
/// earnings of up to 1,000 calls can be saved.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Budget {
    pub(crate) ratio: f64,
    pub(crate) reserve: u32,
    /// Set if it is gRPC's throttling.
    max_tokens: Option<f64>,
}

impl Budget {
    pub(crate) const FOR_RETRIES: Self = Self {
        ratio: 0.2,
        reserve: 10,
        max_tokens: None,
    };

    /// `ratio` extra attempts for each call, from 0 to 1, with no reserve.
    pub fn ratio(ratio: f64) -> Self {
        Self {
            ratio,
            reserve: 0,
            max_tokens: None,
        }
    }

    /// gRPC's retry throttling. Of `max_tokens`, up to 1,000, each failure that could be retried takes
    /// one, and each repeatable call that succeeds gives back `token_ratio`. Extra attempts go while over half are left.
    pub fn throttling(max_tokens: f64, token_ratio: f64) -> Self {
        Self {
            max_tokens: Some(max_tokens),
            ..Self::ratio(token_ratio)
        }
    }

    /// Also allows `attempts` in every 10 s that no call has earned, for clients with little traffic.
    #[must_use]
    pub fn reserve(mut self, attempts: u32) -> Self {
        self.reserve = attempts;
        self
    }

    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        if let Some(max_tokens) = self.max_tokens {
            ensure!(
                max_tokens > 0.0 && max_tokens <= MAX_TOKENS && self.reserve == 0,
                "throttling takes above 0 and up to {MAX_TOKENS} tokens, and no reserve"
            );
            ensure!(
                self.ratio > 0.0 && self.ratio.is_finite(),
                "throttling's token ratio must be above 0, not {}",
                self.ratio
            );
            return Ok(());
        }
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
    is_throttle: bool,
    reserve: Option<TokenBucket>,
    account: Arc<Account>,
}

/// What is left. It means the same under any settings, so a change of them keeps it.
#[derive(Default)]
struct Account {
    balance: AtomicU64,
    /// The tokens that throttling lacks.
    debt: AtomicU64,
    /// The state of the reserve's bucket.
    reserve: Mutex<u64>,
}

impl RetryBudget {
    /// Starts `budget`, on the account of the budget that it replaces if there is one.
    pub(crate) fn new(budget: Budget, replaces: Option<&Self>) -> Self {
        let units = |attempts: f64| (attempts.min(MAX_TOKENS) * ATTEMPT as f64).round() as u64;
        let deposit = units(budget.ratio);
        Self {
            deposit,
            ceiling: (budget.max_tokens).map_or((deposit * SAVED_CALLS).max(ATTEMPT), units),
            is_throttle: budget.max_tokens.is_some(),
            reserve: (budget.reserve > 0).then(|| TokenBucket::new(budget.reserve, RESERVE_REFILL)),
            account: replaces.map_or_else(Arc::default, |old| Arc::clone(&old.account)),
        }
    }

    #[inline]
    pub(crate) fn deposit(&self) {
        // A healthy cluster's balance is full, and then threads share it without writing.
        if !self.is_throttle && self.account.balance.load(Relaxed) < self.ceiling {
            self.account.balance.fetch_add(self.deposit, Relaxed);
        }
    }

    #[inline]
    pub(crate) fn is_throttle(&self) -> bool {
        self.is_throttle
    }

    pub(crate) fn on_success(&self) {
        let repay = |debt: u64| (debt > 0).then(|| debt.saturating_sub(self.deposit));
        self.account.debt.fetch_update(Relaxed, Relaxed, repay).ok();
    }

    pub(crate) fn on_failure(&self) {
        let owe = |debt: u64| self.is_throttle.then(|| (debt + ATTEMPT).min(self.ceiling));
        self.account.debt.fetch_update(Relaxed, Relaxed, owe).ok();
    }

    pub(crate) fn withdraw(&self, now: Time) -> bool {
        let Account {
            balance,
            debt,
            reserve,
        } = &*self.account;
        if self.is_throttle {
            return debt.load(Relaxed) * 2 < self.ceiling;
        }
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
