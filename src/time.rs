//! The one clock that every limit, latency and deadline reads.

use std::ops::{Add, Sub};
use std::time::Duration;

/// A moment on a [`Clock`], in nanoseconds since the clock was made. Arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time(u64);

impl Time {
    /// The moment the clock was made.
    pub const ZERO: Self = Self(0);
    /// Later than any reading.
    pub const NEVER: Self = Self(u64::MAX);

    /// The moment `nanos` after [`Time::ZERO`].
    #[inline]
    pub const fn from_nanos(nanos: u64) -> Self {
        Self(nanos)
    }

    /// Nanoseconds since [`Time::ZERO`].
    #[inline]
    pub const fn as_nanos(self) -> u64 {
        self.0
    }

    /// How long after `earlier` this is; zero if it is not after it.
    #[inline]
    pub const fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.nanos_since(earlier))
    }

    #[inline]
    pub(crate) const fn nanos_since(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }

    #[inline]
    pub(crate) const fn plus_nanos(self, nanos: u64) -> Self {
        Self(self.0.saturating_add(nanos))
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    #[inline]
    fn add(self, span: Duration) -> Self {
        self.plus_nanos(nanos(span))
    }
}

impl Sub<Duration> for Time {
    type Output = Self;

    #[inline]
    fn sub(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(nanos(span)))
    }
}

/// Where time comes from. The default is tokio's clock, which `tokio::time::pause` controls.
#[derive(Clone, Debug)]
pub struct Clock(Source);

#[derive(Clone, Debug)]
enum Source {
    Tokio(std::time::Instant),
    #[cfg(feature = "quanta")]
    Quanta(quanta::Clock, u64),
}

impl Clock {
    /// The processor's time-stamp counter: quicker to read, and deaf to paused time.
    /// The first one in a process takes up to 200 ms to calibrate.
    #[cfg(feature = "quanta")]
    pub fn quanta() -> Self {
        let clock = quanta::Clock::new();
        let origin = clock.raw();
        Self(Source::Quanta(clock, origin))
    }

    /// Reads the clock.
    #[inline]
    pub fn now(&self) -> Time {
        Time(match &self.0 {
            Source::Tokio(origin) => nanos(tokio::time::Instant::now().into_std() - *origin),
            #[cfg(feature = "quanta")]
            Source::Quanta(clock, origin) => clock.delta_as_nanos(*origin, clock.raw()),
        })
    }

    /// The moment `at` in the terms of tokio's timers.
    pub(crate) fn instant(&self, at: Time) -> tokio::time::Instant {
        // Some platforms cannot represent an instant centuries away.
        let at = at.min(Time::ZERO + CENTURY);
        match &self.0 {
            Source::Tokio(origin) => (*origin + at.since(Time::ZERO)).into(),
            #[cfg(feature = "quanta")]
            Source::Quanta(..) => tokio::time::Instant::now() + at.since(self.now()),
        }
    }

    pub(crate) fn sleep_until(&self, at: Time) -> tokio::time::Sleep {
        tokio::time::sleep_until(self.instant(at))
    }
}

impl Default for Clock {
    fn default() -> Self {
        Self(Source::Tokio(tokio::time::Instant::now().into_std()))
    }
}

/// The longest span that a setting may name, so that sums of spans fit in 64 bits of nanoseconds.
pub(crate) const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);

#[inline]
pub(crate) fn nanos(span: Duration) -> u64 {
    span.as_secs()
        .saturating_mul(1_000_000_000)
        .saturating_add(span.subsec_nanos().into())
}
