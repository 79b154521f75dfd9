//! The leaky bucket as a queue: an even pace with no burst, like Sentinel's throttling controller.
//! The state is the time at which the last call left.

use std::fmt;
use std::time::Duration;

use super::pace::{Pace, Rate};
use super::plain::{Algorithm, locked_quota};
use crate::error::ConfigError;
use crate::limit::ask::{Ask, Wait};
use crate::limit::grant::Grant;
use crate::limit::limiter::LimitStatus;
use crate::time::Time;

/// Lets calls out at an even pace: each leaves `cost ÷ rate` after the one before it.
///
/// Idle time earns nothing, and the first call passes at once. Calls wait in the queue, and one
/// that would wait longer than `max_wait` is refused at once.
#[derive(Clone, Copy, PartialEq)]
pub struct LeakyBucket {
    pub(in crate::limit) rate: Rate,
    pace: Pace,
}

impl LeakyBucket {
    /// Lets out `permits` every `period`.
    pub fn new(permits: impl Into<f64>, period: Duration) -> Self {
        let permits = permits.into();
        let rate = Rate { permits, period };
        let pace = Pace::new(rate);
        Self { rate, pace }
    }

    /// Lets out `permits` every second.
    pub fn per_second(permits: impl Into<f64>) -> Self {
        Self::new(permits, Duration::from_secs(1))
    }

    /// Lets out `permits` every minute.
    pub fn per_minute(permits: impl Into<f64>) -> Self {
        Self::new(permits, Duration::from_secs(60))
    }

    fn check_settings(&self) -> Result<(), ConfigError> {
        self.rate.validate(1)
    }
}

locked_quota!(LeakyBucket, |this| this.rate.signature());

impl fmt::Debug for LeakyBucket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LeakyBucket").field(&self.rate).finish()
    }
}

/// When the last call left, in ticks, and what it cost.
#[derive(Clone, Copy, Debug)]
pub struct Departure {
    tick: u64,
    cost: u32,
}

impl Algorithm for LeakyBucket {
    type State = Option<Departure>;

    fn start(&self, _: &str, _: Option<&[u8]>, _: Time) -> Self::State {
        None
    }

    #[inline]
    fn fits(&self, last: &mut Self::State, ask: &Ask<'_>) -> Result<(), Wait> {
        let (Some(last), 1..) = (last, ask.cost) else {
            return Ok(());
        };
        let slot = last.tick.saturating_add(self.pace.price(ask.need()));
        match slot {
            u64::MAX => Err(Wait::Never),
            _ if slot <= self.pace.ticks(ask.now) => Ok(()),
            _ => Err(Wait::Until(self.pace.time(slot))),
        }
    }

    #[inline]
    fn spend(&self, last: &mut Self::State, ask: &Ask<'_>) -> Grant {
        if ask.cost > 0 {
            let now = self.pace.ticks(ask.now);
            let price = self.pace.price(ask.cost.into());
            // A slot can fall between two nanoseconds; keeping its own tick stops the pace drifting.
            let slot = last.map(|last| last.tick.saturating_add(price));
            let tick = slot
                .filter(|&slot| now.saturating_sub(slot) < 2)
                .unwrap_or(now);
            *last = Some(Departure {
                tick,
                cost: ask.cost,
            });
        }
        Grant::default()
    }

    fn refund(&self, last: &mut Self::State, ask: &Ask<'_>, _: Time) {
        if let Some(departure) = last
            && departure.tick <= self.pace.ticks(ask.now)
        {
            let earlier = departure.tick.checked_sub(self.pace.price(ask.cost.into()));
            *last = earlier.map(|tick| Departure { tick, ..*departure });
        }
    }

    fn status(&self, last: &mut Self::State, now: Time) -> LimitStatus {
        LimitStatus::new(self.fits(last, &Ask::new(now, 1)).is_ok().into(), 1)
    }

    /// A forgotten key's next call passes at once whatever it costs, so a key is remembered until
    /// it has sat out the cost of its last.
    fn is_idle(&self, last: &mut Self::State, now: Time) -> bool {
        let cost = last.map_or(1, |last| last.cost);
        self.fits(last, &Ask::new(now, cost)).is_ok()
    }

    fn adopt(&self, old: &Self, last: &mut Self::State, now: Time) {
        if let Some(last) = last {
            let earned = old.pace.ticks(now).saturating_sub(last.tick);
            last.tick = (self.pace.ticks(now)).saturating_sub(self.pace.convert(earned, old.pace));
        }
    }
}
