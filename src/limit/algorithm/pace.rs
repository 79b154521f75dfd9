//! Rates in fixed-point arithmetic. Time is counted in ticks, of which a permit takes a whole number,
//! so rounding never adds up.

use std::time::Duration;

use crate::error::{ConfigError, ensure, ensure_span};
use crate::limit::quota::Signature;
use crate::time::{CENTURY, Time, nanos};

/// A rate as the user gave it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::limit) struct Rate {
    pub(in crate::limit) permits: f64,
    pub(in crate::limit) period: Duration,
}

impl Rate {
    /// Nanoseconds from one permit to the next.
    pub(in crate::limit) fn interval(self) -> f64 {
        self.period.as_nanos() as f64 / self.permits
    }

    pub(in crate::limit) fn signature(self) -> Signature {
        Signature::new(self.permits, self.period)
    }

    /// Checks the rate, and that `burst` permits take no more than a century to earn.
    pub(super) fn validate(self, burst: u32) -> Result<(), ConfigError> {
        let Self { permits, period } = self;
        ensure!(
            permits > 0.0 && permits.is_finite(),
            "a rate must be a positive number, not {permits}"
        );
        ensure_span("the period of a rate", period)?;
        ensure!(
            self.interval() >= 1.0,
            "a rate must be at most a billion a second, not {permits:?} per {period:?}"
        );
        ensure!(
            self.interval() * f64::from(burst) <= nanos(CENTURY) as f64,
            "at {permits:?} per {period:?}, earning a burst of {burst} takes over 100 years"
        );
        Ok(())
    }
}

/// A rate measured in ticks: nanoseconds shortened just enough that a permit takes a whole number
/// of them. 170 a second is then as exact as 100.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Pace {
    pub(super) ticks_per_permit: u64,
    /// Ticks per nanosecond, minus one, as a fraction of 2^64.
    pub(super) stretch: u64,
}

impl Pace {
    pub(super) fn new(rate: Rate) -> Self {
        let interval = rate.interval();
        let whole = interval.ceil().max(1.0);
        let stretch = (whole - interval) / interval;
        // Erring upwards by the division's error keeps a permit from falling due 1 ns late.
        let stretch = if stretch > 0.0 {
            stretch + f64::EPSILON
        } else {
            0.0
        };
        Self {
            ticks_per_permit: whole as u64,
            stretch: (stretch * 2_f64.powi(64)) as u64,
        }
    }

    #[inline]
    pub(super) fn ticks(self, time: Time) -> u64 {
        let nanos = time.as_nanos();
        if self.stretch == 0 {
            return nanos;
        }
        nanos.saturating_add(((u128::from(nanos) * u128::from(self.stretch)) >> 64) as u64)
    }

    #[inline]
    pub(super) fn price(self, permits: u64) -> u64 {
        permits.saturating_mul(self.ticks_per_permit)
    }

    /// The first moment at which the clock shows `ticks`.
    #[inline]
    pub(super) fn time(self, ticks: u64) -> Time {
        if self.stretch == 0 {
            return Time::from_nanos(ticks);
        }
        let nanos = (u128::from(ticks) << 64).div_ceil((1 << 64) + u128::from(self.stretch));
        Time::from_nanos(nanos as u64)
    }

    /// What `ticks` at the pace `old` are worth at this one.
    pub(super) fn convert(self, ticks: u64, old: Self) -> u64 {
        let worth = u128::from(ticks) * u128::from(self.ticks_per_permit);
        u64::try_from(worth / u128::from(old.ticks_per_permit)).unwrap_or(u64::MAX)
    }
}
