//! A share of a limit that only important calls may use.

use super::limiter::{Ask, Denial, Grant, LimitStatus, Limiter, Wait};
use super::quota::Quota;
use crate::error::{ConfigError, ensure, ensure_ratio};
use crate::sync::atomic::Ordering::Relaxed;
use crate::sync::atomic::{AtomicU8, AtomicU64};
use crate::time::Time;

/// A limit with part of its capacity kept for high priorities. Made by [`Quota::reserve`].
#[derive(Clone, Copy, Debug)]
pub struct Reserve<Q> {
    pub(super) quota: Q,
    pub(super) share: f64,
    pub(super) priority: u8,
}

impl<Q: Quota> Reserve<Q> {
    /// The permits that are kept back, and those that any call may use.
    fn split(&self) -> (u64, u64) {
        let capacity = self
            .quota
            .limiter("", Time::ZERO)
            .status(Time::ZERO)
            .capacity;
        let kept = (capacity as f64 * self.share).round() as u64;
        (kept, capacity.saturating_sub(kept))
    }
}

impl<Q: Quota> Quota for Reserve<Q> {
    type Limiter = Reserved<Q::Limiter>;

    fn keys(&self) -> usize {
        self.quota.keys()
    }

    fn validate(&self) -> Result<(), ConfigError> {
        self.quota.validate()?;
        ensure_ratio("a reserved share", self.share)?;
        ensure!(
            self.priority > 0,
            "a share reserved for priority 0 is open to every call"
        );
        let (kept, open) = self.split();
        ensure!(
            kept > 0 && open > 0,
            "reserving {} of a capacity of {} must leave at least one permit on each side",
            self.share,
            kept + open
        );
        Ok(())
    }

    fn limiter(&self, provider: &str, now: Time) -> Self::Limiter {
        let (kept, open) = self.split();
        Reserved {
            limiter: self.quota.limiter(provider, now),
            kept: AtomicU64::new(kept),
            open: AtomicU64::new(open),
            priority: AtomicU8::new(self.priority),
        }
    }

    fn retune(&self, reserved: &Self::Limiter, now: Time) -> bool {
        let retuned = self.quota.retune(&reserved.limiter, now);
        if retuned {
            let (kept, open) = self.split();
            reserved.kept.store(kept, Relaxed);
            reserved.open.store(open, Relaxed);
            reserved.priority.store(self.priority, Relaxed);
        }
        retuned
    }
}

/// A running [`Reserve`].
#[derive(Debug)]
pub struct Reserved<L> {
    limiter: L,
    kept: AtomicU64,
    open: AtomicU64,
    priority: AtomicU8,
}

impl<L> Reserved<L> {
    /// An ordinary call asks as if it stood behind the reserve.
    #[inline]
    fn restrict<'a>(&self, ask: &Ask<'a>) -> Result<Ask<'a>, Wait> {
        if ask.priority >= self.priority.load(Relaxed) {
            Ok(*ask)
        } else if u64::from(ask.cost) > self.open.load(Relaxed) {
            Err(Wait::Never)
        } else {
            Ok(ask.behind(self.kept.load(Relaxed)))
        }
    }
}

impl<L: Limiter> Limiter for Reserved<L> {
    #[inline]
    fn acquire(&self, ask: &Ask<'_>) -> Result<Grant, Denial> {
        self.limiter.acquire(&self.restrict(ask)?)
    }

    fn check(&self, ask: &Ask<'_>) -> Result<(), Denial> {
        self.limiter.check(&self.restrict(ask)?)
    }

    fn undo(&self, ask: &Ask<'_>, now: Time) {
        self.limiter.undo(ask, now);
    }

    fn status(&self, now: Time) -> LimitStatus {
        self.limiter.status(now)
    }
}
