//! Slow start, which Dubbo calls warm-up: the weight of a provider that has just started rises in a
//! straight line from almost nothing to its full value.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::time::{Time, nanos};

/// The warmth of a provider that gets its full share.
pub(crate) const WARM: u32 = 1 << 10;

/// Scales `weight` by the elapsed share of `period`, as Dubbo does. Only a zero weight yields zero.
///
/// ```
/// # use {std::time::Duration, tower_cluster::balance::ramped_weight};
/// assert_eq!(ramped_weight(100, Duration::from_secs(150), Duration::from_secs(600)), 25);
/// ```
pub fn ramped_weight(weight: u32, uptime: Duration, period: Duration) -> u32 {
    if weight == 0 || uptime >= period {
        return weight;
    }
    let scaled = u128::from(weight) * uptime.as_nanos() / period.as_nanos();
    // At zero the provider would get no calls, and calls are what warm it up.
    (scaled as u32).max(1)
}

#[derive(Debug, Default)]
pub(crate) struct SlowStart {
    warm_at: AtomicU64,
    period: AtomicU64,
}

impl SlowStart {
    /// From 1 to [`WARM`].
    #[inline]
    pub(crate) fn at(&self, now: Time) -> u32 {
        if self.warm_at() <= now {
            WARM
        } else {
            self.on_ramp(now)
        }
    }

    #[cold]
    fn on_ramp(&self, now: Time) -> u32 {
        ramped_weight(WARM, self.uptime(now), self.period())
    }

    /// How far along the ramp it is; [`Duration::MAX`] once it is past it.
    pub(crate) fn uptime(&self, now: Time) -> Duration {
        match self.warm_at().since(now) {
            Duration::ZERO => Duration::MAX,
            left => self.period().saturating_sub(left),
        }
    }

    #[inline]
    pub(crate) fn warm_at(&self) -> Time {
        Time::from_nanos(self.warm_at.load(Relaxed))
    }

    pub(super) fn begin(&self, period: Duration, uptime: Duration, now: Time) {
        let left = period.saturating_sub(uptime);
        self.period.store(nanos(period), Relaxed);
        self.warm_at.store(
            if left.is_zero() {
                0
            } else {
                (now + left).as_nanos()
            },
            Relaxed,
        );
    }

    pub(super) fn period(&self) -> Duration {
        Duration::from_nanos(self.period.load(Relaxed))
    }
}
