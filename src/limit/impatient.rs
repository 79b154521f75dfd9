//! A limit with a shorter wait than its line's.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::limiter::{Ask, Denial, Grant, LimitStatus, Limiter, Wait};
use super::quota::Quota;
use crate::error::ConfigError;
use crate::time::{Time, nanos};

/// A limit that refuses calls which it would hold too long. Made by [`Quota::refuse_after`].
#[derive(Debug)]
pub struct Impatient<T> {
    limit: T,
    max_wait: AtomicU64,
}

impl<T> Impatient<T> {
    pub(super) fn new(limit: T, max_wait: Duration) -> Self {
        let max_wait = AtomicU64::new(nanos(max_wait));
        Self { limit, max_wait }
    }

    fn harden(&self, ask: &Ask<'_>, mut denial: Denial) -> Denial {
        let max_wait = self.max_wait.load(Relaxed);
        denial.is_final |= match denial.wait {
            Wait::Until(time) => time.nanos_since(ask.now) > max_wait,
            Wait::Woken => max_wait == 0,
            _ => false,
        };
        denial
    }
}

impl<T: Clone> Clone for Impatient<T> {
    fn clone(&self) -> Self {
        Self {
            limit: self.limit.clone(),
            max_wait: self.max_wait.load(Relaxed).into(),
        }
    }
}

impl<Q: Quota> Quota for Impatient<Q> {
    type Limiter = Impatient<Q::Limiter>;

    fn keys(&self) -> usize {
        self.limit.keys()
    }

    fn validate(&self) -> Result<(), ConfigError> {
        self.limit.validate()
    }

    fn limiter(&self, provider: &str, now: Time) -> Self::Limiter {
        Impatient {
            limit: self.limit.limiter(provider, now),
            max_wait: self.max_wait.load(Relaxed).into(),
        }
    }

    fn retune(&self, limiter: &Self::Limiter, now: Time) -> bool {
        limiter.max_wait.store(self.max_wait.load(Relaxed), Relaxed);
        self.limit.retune(&limiter.limit, now)
    }
}

impl<L: Limiter> Limiter for Impatient<L> {
    #[inline]
    fn acquire(&self, ask: &Ask<'_>) -> Result<Grant, Denial> {
        self.limit
            .acquire(ask)
            .map_err(|denial| self.harden(ask, denial))
    }

    fn check(&self, ask: &Ask<'_>) -> Result<(), Denial> {
        self.limit
            .check(ask)
            .map_err(|denial| self.harden(ask, denial))
    }

    fn undo(&self, ask: &Ask<'_>, now: Time) {
        self.limit.undo(ask, now);
    }

    fn status(&self, now: Time) -> LimitStatus {
        self.limit.status(now)
    }
}
