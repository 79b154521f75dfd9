//! Sentinel's warm-up controller, which comes from Guava's `SmoothWarmingUp`.
//!
//! Unused permits are stored, up to a cap. The more that are stored, the colder the service is taken
//! to be, and the lower the limit: from the full rate down to a third of it.

use std::time::Duration;

use super::plain::{Algorithm, locked_quota};
use super::window::SlidingWindow;
use super::window_counter::WindowCounter;
use crate::error::{ConfigError, ensure};
use crate::limit::ask::{Ask, Wait};
use crate::limit::grant::Grant;
use crate::limit::limiter::LimitStatus;
use crate::limit::quota::Quota;
use crate::time::Time;

/// The warm rate divided by the cold one.
const COLD_FACTOR: u64 = 3;
const SECOND: u64 = 1_000_000_000;
const MAX_PERIOD: Duration = Duration::from_secs(86_400);

/// Protects a service with cold caches: the limit starts at a third of the rate, reaches all of it
/// after about one period of heavy traffic, and falls again when traffic is light.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WarmUp {
    window: SlidingWindow,
    period: Duration,
    paced: bool,
}

impl WarmUp {
    /// Rises to `rate` permits a second. The excess in each second is turned away or waits.
    pub fn per_second(rate: u32) -> Self {
        Self {
            window: SlidingWindow::per_second(rate),
            period: Duration::from_secs(10),
            paced: false,
        }
    }

    /// How long the ramp takes under heavy traffic, up to a day. The default is 10 s.
    #[must_use]
    pub fn period(mut self, period: Duration) -> Self {
        self.period = period;
        self
    }

    /// Spaces calls evenly at the current limit, as a [`LeakyBucket`](super::LeakyBucket) does.
    #[must_use]
    pub fn paced(mut self) -> Self {
        self.paced = true;
        self
    }

    /// Counts each second in buckets; see [`SlidingWindow::buckets`].
    #[must_use]
    pub fn buckets(mut self, buckets: u32) -> Self {
        self.window = self.window.buckets(buckets);
        self
    }

    fn check_settings(&self) -> Result<(), ConfigError> {
        ensure!(
            !self.period.is_zero() && self.period <= MAX_PERIOD,
            "a warm-up period must be longer than zero and at most a day, not {:?}",
            self.period
        );
        ensure!(
            !(self.paced && self.window.buckets.is_some()),
            "a paced warm-up counts no buckets; set `paced` or `buckets`, not both"
        );
        self.window.validate()
    }

    fn rate(&self) -> u64 {
        self.window.limit.into()
    }

    /// The stored permits at which the ramp ends, and how many more a cold limiter has.
    fn ramp(&self) -> (u64, u64) {
        let permits = self.period.as_nanos() * u128::from(self.rate());
        let part = |permits: u128, parts: u64| (permits / u128::from(parts * SECOND)) as u64;
        (
            part(permits, COLD_FACTOR - 1),
            part(2 * permits, COLD_FACTOR + 1),
        )
    }

    /// The level in the second that holds `now`.
    #[inline]
    fn level_at(&self, level: Level, now: Time) -> Level {
        match now.nanos_since(level.second) / SECOND {
            0 => level,
            seconds => self.after(level, seconds),
        }
    }

    fn after(&self, level: Level, seconds: u64) -> Level {
        let (rate, (warm, span)) = (self.rate(), self.ramp());
        // Below one call a second, a cold limiter's own pace leaves seconds empty.
        let idle = seconds > if rate < COLD_FACTOR { COLD_FACTOR } else { 1 };
        let passed = if idle { 0 } else { level.passed };
        let mut stored = level.stored;
        if idle || stored < warm || passed < rate / COLD_FACTOR {
            stored = stored
                .saturating_add(seconds.saturating_mul(rate))
                .min(warm + span);
        }
        self.level(
            stored.saturating_sub(passed),
            level.second.plus_nanos(seconds * SECOND),
        )
    }

    fn level(&self, stored: u64, second: Time) -> Level {
        let (warm, span) = self.ramp();
        let span = u128::from(span.max(1));
        let slowdown = span + u128::from((COLD_FACTOR - 1) * stored.saturating_sub(warm));
        let permits = u128::from(self.rate()) * span;
        Level {
            stored,
            second,
            passed: 0,
            limit: ((permits / slowdown) as u64).max(1),
            interval: SECOND as f64 * slowdown as f64 / permits as f64,
        }
    }

    /// The earliest time at which `cost` fits if the level stays as it is.
    fn slot(&self, state: &Ramp, level: Level, cost: u64) -> Time {
        if self.paced {
            let gap = (cost as f64 * level.interval).ceil() as u64;
            return state.last.map_or(Time::ZERO, |last| last.plus_nanos(gap));
        }
        if cost > level.limit {
            // Too large for a cold second, it passes alone after the quiet that its size is worth.
            let quiet = (cost * SECOND).div_ceil(level.limit);
            return state.last.unwrap_or(state.started).plus_nanos(quiet);
        }
        state
            .counter
            .room_at(self.window.window(), level.limit, cost)
    }

    /// The limit changes every second, so a slot in a later second is worked out again there.
    fn next_slot(&self, state: &Ramp, cost: u64) -> Time {
        let (mut level, mut earliest) = (state.level, Time::ZERO);
        for _ in 0..=COLD_FACTOR {
            let slot = self.slot(state, level, cost).max(earliest);
            let then = self.level_at(state.level, slot);
            if self.slot(state, then, cost) <= slot {
                return slot;
            }
            (level, earliest) = (then, slot);
        }
        let (warm, span) = self.ramp();
        self.slot(state, self.level(warm + span, level.second), cost)
    }
}

locked_quota!(WarmUp, |this| this.window.signature());

/// What a [`WarmUp`] remembers.
#[derive(Clone, Debug)]
pub struct Ramp {
    level: Level,
    counter: WindowCounter,
    started: Time,
    last: Option<Time>,
}

#[derive(Clone, Copy, Debug)]
struct Level {
    /// Unused permits pile up here: the more there are, the colder the limiter.
    stored: u64,
    second: Time,
    passed: u64,
    limit: u64,
    interval: f64,
}

impl Algorithm for WarmUp {
    type State = Ramp;

    fn start(&self, provider: &str, key: Option<&[u8]>, now: Time) -> Ramp {
        let (warm, span) = self.ramp();
        Ramp {
            level: self.level(warm + span, now),
            counter: self.window.start(provider, key, now),
            started: now,
            last: None,
        }
    }

    #[inline]
    fn fits(&self, state: &mut Ramp, ask: &Ask<'_>) -> Result<(), Wait> {
        state.level = self.level_at(state.level, ask.now);
        let (cost, ahead) = (u64::from(ask.cost), ask.ahead());
        let used = state.counter.used(ask.now);
        if !self.paced && used.saturating_add(ask.need()) <= state.level.limit {
            return Ok(());
        }
        if !self.paced && cost > self.rate() {
            return Err(Wait::Never);
        }
        if ahead == 0 && self.slot(state, state.level, cost) <= ask.now {
            return Ok(());
        }
        // Those ahead may warm it up, so from the next second they are reckoned at the full rate.
        let behind = match (self.paced, state.last) {
            _ if ahead == 0 => Time::ZERO,
            (true, last) => (last.unwrap_or(ask.now))
                .plus_nanos(ask.need().saturating_mul(SECOND) / self.rate()),
            (false, _) => {
                let room_at = |limit| {
                    state
                        .counter
                        .room_at(self.window.window(), limit, ask.need())
                };
                let next_second = state.level.second.plus_nanos(SECOND);
                room_at(state.level.limit)
                    .min(next_second)
                    .max(room_at(self.rate()))
            }
        };
        let slot = self.next_slot(state, cost).max(behind);
        Err(Wait::Until(slot.max(ask.now.plus_nanos(1))))
    }

    #[inline]
    fn spend(&self, state: &mut Ramp, ask: &Ask<'_>) -> Grant {
        if ask.cost > 0 {
            state.level.passed += u64::from(ask.cost);
            state.last = state.last.max(Some(ask.now));
        }
        self.window.spend(&mut state.counter, ask)
    }

    fn refund(&self, state: &mut Ramp, ask: &Ask<'_>, _: Time) {
        state.level.passed = state.level.passed.saturating_sub(ask.cost.into());
        state.counter.refund(ask);
        if self.paced && state.last == Some(ask.now) {
            let gap = (f64::from(ask.cost) * state.level.interval) as u64;
            state.last = ask.now.as_nanos().checked_sub(gap).map(Time::from_nanos);
        }
    }

    fn status(&self, state: &mut Ramp, now: Time) -> LimitStatus {
        let level = self.level_at(state.level, now);
        match self.paced {
            true => LimitStatus::new((self.slot(state, level, 1) <= now).into(), 1),
            false => LimitStatus::new(
                level.limit.saturating_sub(state.counter.used(now)),
                level.limit,
            ),
        }
    }

    fn adopt(&self, old: &Self, state: &mut Ramp, now: Time) {
        let level = old.level_at(state.level, now);
        let ((old_warm, old_span), (warm, span)) = (old.ramp(), self.ramp());
        let coldness = level.stored as f64 / (old_warm + old_span).max(1) as f64;
        let stored = (coldness * (warm + span) as f64).round() as u64;
        state.level = Level {
            passed: level.passed,
            ..self.level(stored, level.second)
        };
        self.window.adopt(&old.window, &mut state.counter, now);
    }
}
