//! Caps extra attempts at a share of the calls, so that retries cannot multiply an outage.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::error::{ConfigError, ensure, ensure_ratio};
use crate::limit::{AnyQuota, Ask, Limiter, Quota, TokenBucket};
use crate::time::Time;

/// One attempt, in the units of a balance.
const ATTEMPT: u64 = 1_000_000;
/// A budget saves up the earnings of this many calls.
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

    pub(crate) fn open(self) -> Result<Purse, ConfigError> {
        ensure_ratio("a budget's ratio", self.ratio)?;
        ensure!(
            self.reserve <= MAX_RESERVE,
            "a budget's reserve must be at most {MAX_RESERVE}"
        );
        let earning = (self.ratio * ATTEMPT as f64).round() as u64;
        let reserve = AnyQuota::new(TokenBucket::new(self.reserve, RESERVE_REFILL));
        Ok(Purse {
            balance: AtomicU64::new(0),
            earning,
            ceiling: (earning * SAVED_CALLS).max(ATTEMPT),
            reserve: (self.reserve > 0).then(|| reserve.limiter("", Time::ZERO)),
        })
    }
}

/// A running [`Budget`].
pub(crate) struct Purse {
    balance: AtomicU64,
    earning: u64,
    ceiling: u64,
    reserve: Option<std::sync::Arc<dyn Limiter>>,
}

impl Purse {
    #[inline]
    pub(crate) fn earn(&self) {
        // A healthy cluster's purse is full, and then threads share it without writing.
        if self.balance.load(Relaxed) < self.ceiling {
            self.balance.fetch_add(self.earning, Relaxed);
        }
    }

    pub(crate) fn spend(&self, now: Time) -> bool {
        let earned = self
            .balance
            .fetch_update(Relaxed, Relaxed, |left| left.checked_sub(ATTEMPT));
        earned.is_ok()
            || (self.reserve.as_ref())
                .is_some_and(|reserve| reserve.acquire(&Ask::new(now, 1)).is_ok())
    }

    /// Returns the price of an attempt that was never sent.
    pub(crate) fn refund(&self) {
        self.balance.fetch_add(ATTEMPT, Relaxed);
    }
}
