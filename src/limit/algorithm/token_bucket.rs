//! The token bucket, as the Generic Cell Rate Algorithm (GCRA, ITU-T I.371).
//!
//! The state is one number: the tick at which the bucket will be full again. Taking a permit moves it
//! later by the permit's price, and is allowed while it stays within one burst of now. So a check is
//! one compare-and-swap, and nothing needs to refill the bucket.

use std::fmt;
use std::time::Duration;

use super::pace::{Pace, Rate};
use super::plain::Algorithm;
use crate::error::{ConfigError, ensure};
use crate::limit::ask::{Ask, Denial, Wait};
use crate::limit::grant::Grant;
use crate::limit::limiter::{LimitStatus, Limiter};
use crate::limit::quota::{Quota, Signature};
use crate::sync::atomic::AtomicU64;
use crate::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use crate::sync::{Lock, Mutex};
use crate::time::Time;

/// Admits at most `burst + rate × t` permits in any span `t`. It starts full, and takes no lock.
///
/// ```
/// use tower_cluster::limit::{Throttle, TokenBucket};
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), tower::BoxError> {
/// let bucket = Throttle::new(TokenBucket::per_second(100).burst(200))?;
/// assert!(bucket.try_acquire(200).is_ok());
/// let refusal = bucket.try_acquire(1).unwrap_err();
/// assert_eq!(refusal.retry_after(), Some(std::time::Duration::from_millis(10)));
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, PartialEq)]
pub struct TokenBucket {
    pub(in crate::limit) rate: Rate,
    shape: Shape,
}

impl TokenBucket {
    /// Earns `permits` every `period`, evenly. The burst is one period's worth, and at least 1.
    pub fn new(permits: impl Into<f64>, period: Duration) -> Self {
        let permits = permits.into();
        let rate = Rate { permits, period };
        let shape = Shape {
            pace: Pace::new(rate),
            burst: (permits as u32).max(1).into(),
        };
        Self { rate, shape }
    }

    /// Earns `permits` every second.
    pub fn per_second(permits: impl Into<f64>) -> Self {
        Self::new(permits, Duration::from_secs(1))
    }

    /// Earns `permits` every minute.
    pub fn per_minute(permits: impl Into<f64>) -> Self {
        Self::new(permits, Duration::from_secs(60))
    }

    /// The bucket's capacity: how many permits can pass at once after a quiet spell.
    #[must_use]
    pub fn burst(mut self, burst: u32) -> Self {
        self.shape.burst = burst.into();
        self
    }

    pub(in crate::limit) fn capacity(&self) -> u32 {
        self.shape.burst as u32
    }
}

impl fmt::Debug for TokenBucket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TokenBucket")
            .field("rate", &self.rate)
            .field("burst", &self.shape.burst)
            .finish()
    }
}

impl Quota for TokenBucket {
    type Limiter = AtomicBucket;

    fn validate(&self) -> Result<(), ConfigError> {
        ensure!(
            self.shape.burst > 0,
            "a token bucket's burst must be at least 1"
        );
        self.rate.validate(self.capacity())
    }

    fn limiter(&self, _: &str, _: Time) -> AtomicBucket {
        AtomicBucket {
            full_at: AtomicU64::new(0),
            ticks_per_permit: AtomicU64::new(self.shape.pace.ticks_per_permit),
            stretch: AtomicU64::new(self.shape.pace.stretch),
            burst: AtomicU64::new(self.shape.burst),
            retuning: Mutex::new(()),
        }
    }

    fn signature(&self) -> Signature {
        self.rate.signature()
    }

    fn retune(&self, bucket: &AtomicBucket, now: Time) -> bool {
        let _retuning = bucket.retuning.locked();
        let (full_at, old) = loop {
            let (full_at, old) = bucket.read();
            if bucket.replace(full_at, RETUNING) {
                break (full_at, old);
            }
        };
        let Shape { pace, burst } = self.shape;
        bucket
            .ticks_per_permit
            .store(pace.ticks_per_permit, Release);
        bucket.stretch.store(pace.stretch, Release);
        bucket.burst.store(burst, Release);
        let adopted = self.shape.adopt(old, full_at, now).min(RETUNING - 2);
        // A caller that read half of each shape must fail its exchange, so the value has to change.
        let is_stale = adopted == full_at && old != self.shape;
        bucket.full_at.store(
            if is_stale {
                adopted.saturating_sub(1)
            } else {
                adopted
            },
            Release,
        );
        true
    }
}

impl Algorithm for TokenBucket {
    type State = u64;

    fn start(&self, _: &str, _: Option<&[u8]>, _: Time) -> u64 {
        0
    }

    #[inline]
    fn fits(&self, full_at: &mut u64, ask: &Ask<'_>) -> Result<(), Wait> {
        self.shape.take(*full_at, ask).map(drop)
    }

    #[inline]
    fn spend(&self, full_at: &mut u64, ask: &Ask<'_>) -> Grant {
        let Shape { pace, .. } = self.shape;
        *full_at = pace
            .ticks(ask.now)
            .max(*full_at)
            .saturating_add(pace.price(ask.cost.into()));
        Grant::default()
    }

    fn refund(&self, full_at: &mut u64, ask: &Ask<'_>, now: Time) {
        *full_at = self.shape.refund(*full_at, ask, now);
    }

    fn status(&self, full_at: &mut u64, now: Time) -> LimitStatus {
        self.shape.status(*full_at, now)
    }

    #[inline]
    fn is_idle(&self, full_at: &mut u64, now: Time) -> bool {
        *full_at <= self.shape.pace.ticks(now)
    }

    fn adopt(&self, old: &Self, full_at: &mut u64, now: Time) {
        *full_at = self.shape.adopt(old.shape, *full_at, now);
    }
}

/// A running [`TokenBucket`]. The alignment keeps it off its neighbours' cache lines.
#[derive(Debug)]
#[repr(align(64))]
pub struct AtomicBucket {
    full_at: AtomicU64,
    ticks_per_permit: AtomicU64,
    stretch: AtomicU64,
    burst: AtomicU64,
    /// Held during a change of quota, so that a caller that meets one can sleep until it is over.
    retuning: Mutex<()>,
}

/// Stands in `full_at` for the few stores that a change of quota takes.
const RETUNING: u64 = u64::MAX;

impl AtomicBucket {
    /// The state and the shape. They belong together if the state is unchanged afterwards.
    #[inline]
    fn read(&self) -> (u64, Shape) {
        let mut full_at = self.full_at.load(Acquire);
        while full_at == RETUNING {
            self.wait_for_retune();
            full_at = self.full_at.load(Acquire);
        }
        let pace = Pace {
            ticks_per_permit: self.ticks_per_permit.load(Acquire),
            stretch: self.stretch.load(Acquire),
        };
        let burst = self.burst.load(Acquire);
        (full_at, Shape { pace, burst })
    }

    #[cold]
    fn wait_for_retune(&self) {
        drop(self.retuning.locked());
    }

    #[inline]
    fn replace(&self, old: u64, new: u64) -> bool {
        (self.full_at.compare_exchange(old, new, AcqRel, Acquire)).is_ok()
    }

    #[inline]
    fn inspect<T>(&self, look: impl Fn(u64, Shape) -> T) -> T {
        loop {
            let (full_at, shape) = self.read();
            if self.full_at.load(Acquire) == full_at {
                return look(full_at, shape);
            }
        }
    }
}

impl Limiter for AtomicBucket {
    #[inline(always)]
    fn acquire(&self, ask: &Ask<'_>) -> Result<Grant, Denial> {
        loop {
            let (full_at, shape) = self.read();
            match shape.take(full_at, ask) {
                Ok(spent) if self.replace(full_at, spent) => {
                    return Ok(Grant::default());
                }
                Err(wait) if self.full_at.load(Acquire) == full_at => return Err(wait.into()),
                _ => {}
            }
        }
    }

    #[inline]
    fn check(&self, ask: &Ask<'_>) -> Result<(), Denial> {
        Ok(self.inspect(|full_at, shape| shape.take(full_at, ask).map(drop))?)
    }

    fn undo(&self, ask: &Ask<'_>, now: Time) {
        loop {
            let (full_at, shape) = self.read();
            if self.replace(full_at, shape.refund(full_at, ask, now)) {
                return;
            }
        }
    }

    fn status(&self, now: Time) -> LimitStatus {
        self.inspect(|full_at, shape| shape.status(full_at, now))
    }
}

/// The arithmetic that both forms of the bucket share.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Shape {
    pace: Pace,
    burst: u64,
}

impl Shape {
    /// The state after the cost is spent, if it fits.
    #[inline]
    fn take(self, full_at: u64, ask: &Ask<'_>) -> Result<u64, Wait> {
        let (now, depth) = (self.pace.ticks(ask.now), self.pace.price(self.burst));
        let ahead = self.pace.price(ask.ahead());
        let spent = full_at
            .max(now)
            .checked_add(self.pace.price(ask.cost.into()));
        match spent.and_then(|spent| spent.checked_add(ahead)) {
            Some(all) if all - now <= depth && all != RETUNING => Ok(all - ahead),
            _ if u64::from(ask.cost) > self.burst => Err(Wait::Never),
            all => Err(Wait::Until(self.pace.time(all.unwrap_or(u64::MAX) - depth))),
        }
    }

    fn refund(self, full_at: u64, ask: &Ask<'_>, now: Time) -> u64 {
        // The bucket may have filled up since, in which case time has already made the refund.
        let elapsed = self
            .pace
            .ticks(now)
            .saturating_sub(self.pace.ticks(ask.now));
        full_at.saturating_sub(self.pace.price(ask.cost.into()).saturating_sub(elapsed))
    }

    /// The bucket's contents, in ticks.
    fn level(self, full_at: u64, now: Time) -> u64 {
        let missing = full_at.saturating_sub(self.pace.ticks(now));
        self.pace.price(self.burst).saturating_sub(missing)
    }

    fn status(self, full_at: u64, now: Time) -> LimitStatus {
        LimitStatus::new(
            self.level(full_at, now) / self.pace.ticks_per_permit,
            self.burst,
        )
    }

    fn adopt(self, old: Self, full_at: u64, now: Time) -> u64 {
        if old == self {
            return full_at;
        }
        let level = self.pace.convert(old.level(full_at, now), old.pace);
        let missing = self.pace.price(self.burst).saturating_sub(level);
        self.pace.ticks(now).saturating_add(missing)
    }
}
