//! What share of the calls should leave the local zone: a proportional-integral controller on the
//! ratio of the local mean latency to the remote one.
//!
//! The share rises while the local zone is the slower, and falls while it is not. Remote latency is
//! known only from calls that went there. Until some have, the local zone's own latency at its best
//! stands in for it, so no call leaves a zone that is as quick as it has ever been.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::provider::{Provider, Subset};
use crate::sync::{Lock, Mutex};
use crate::time::Time;

/// The providers' totals are read after this many calls, and one more for every two of them.
const CALLS_PER_READING: usize = 8;
/// For calls that take twice as long as is allowed: the share that spills at once, and how much each
/// adds to that for good. With the second alone, the share swings and overloads the remote zone.
const PROPORTIONAL_GAIN: f32 = 0.4;
const INTEGRAL_GAIN: f32 = 0.004;
/// The most that all the calls in flight may add between them, since each shows its effect only when it ends.
const GAIN_PER_ROUND_TRIP: f32 = 0.03;
/// In a calm zone the integral rests below zero, so that a few slow calls spill nothing.
const MIN_INTEGRAL: f32 = -0.4;
/// The local zone keeps some calls, or nothing would show that it has recovered.
const MAX_SHARE: f32 = 0.95;
/// The local zone is slower only past this factor and these nanoseconds, so that noise spills little.
const TOLERANCE: (f32, f32) = (1.05, 1e6);
/// Remote latency is guessed as this many times the best local one, and the guess weighs as so many calls.
const GUESS: (f32, f32) = (1.2, 8.0);
/// How many calls a zone's mean spans.
const MEMORY: f32 = 128.0;
/// What is known of remote latency is dropped after this long without a call there.
const REMOTE_LIFE: Duration = Duration::from_secs(30);
const BEST_DOUBLES_IN: Duration = Duration::from_secs(3600);
/// Past this many routes, all of them start afresh.
const MAX_ROUTES: usize = 4096;

/// A controller for each set of providers that earlier routers leave.
#[derive(Debug, Default)]
pub(super) struct SpillShares(Mutex<BTreeMap<u64, Controller>>);

impl SpillShares {
    /// Counts a call that may go to the `[local, remote]` providers, and gives the share.
    pub(super) fn on_call(&self, fleet: &[Provider], zones: [&Subset; 2], now: Time) -> f32 {
        if zones.iter().any(|zone| zone.is_empty()) {
            return 0.0;
        }
        let mut routes = self.0.locked();
        if routes.len() > MAX_ROUTES {
            routes.clear();
        }
        let controller = routes.entry(zones[0].id()).or_default();
        controller.calls_to_reading =
            controller
                .calls_to_reading
                .checked_sub(1)
                .unwrap_or_else(|| {
                    let in_flight = zones[0].iter().map(|index| fleet[index].in_flight()).sum();
                    controller.on_reading(zones.map(|zone| Total::of(fleet, zone)), in_flight, now);
                    CALLS_PER_READING + (zones[0].len() + zones[1].len()) / 2
                });
        controller.share
    }

    /// Keeps what has been learned. The totals of another fleet cannot be compared with the last.
    pub(super) fn for_new_fleet(&self) -> Self {
        let mut routes = self.0.locked().clone();
        (routes.values_mut()).for_each(|own| (own.totals, own.calls_to_reading) = (None, 0));
        Self(Mutex::new(routes))
    }
}

#[derive(Clone, Debug, Default)]
struct Controller {
    share: f32,
    integral: f32,
    calls_to_reading: usize,
    totals: Option<[Total; 2]>,
    local: Mean,
    /// The lowest that the local mean has been. It creeps up, in case the calls have changed.
    best_local: Option<f32>,
    remote: Mean,
    remote_heard: Time,
    last_reading: Time,
}

impl Controller {
    fn on_reading(&mut self, totals: [Total; 2], in_flight: usize, now: Time) {
        let Some(earlier) = self.totals.replace(totals) else {
            return;
        };
        let [local, remote] = [0, 1].map(|zone| totals[zone].since(earlier[zone]));
        if now > self.remote_heard + REMOTE_LIFE {
            self.remote = Mean::default();
        }
        if remote.calls > 0.0 {
            (self.remote, self.remote_heard) = (self.remote.plus(remote), now);
        }
        if local.calls == 0.0 {
            return;
        }
        self.local = self.local.plus(local);
        let age = now.since(std::mem::replace(&mut self.last_reading, now));
        let crept = |best: f32| best * (1.0 + age.div_duration_f32(BEST_DOUBLES_IN));
        let best =
            (self.best_local).map_or(self.local.nanos, |best| self.local.nanos.min(crept(best)));
        self.best_local = Some(best);
        let guess = Mean {
            nanos: best * GUESS.0,
            calls: GUESS.1,
        };
        let allowed = guess.plus(self.remote).nanos * TOLERANCE.0 + TOLERANCE.1;
        let error = (local.nanos / allowed - 1.0).min(1.0);
        let gain = INTEGRAL_GAIN.min(GAIN_PER_ROUND_TRIP / in_flight as f32);
        let integral = self.integral + gain * local.calls.min(MEMORY) * error;
        self.integral = integral.clamp(MIN_INTEGRAL, MAX_SHARE);
        self.share = (self.integral + PROPORTIONAL_GAIN * error).clamp(0.0, MAX_SHARE);
    }
}

/// The latencies and the number of a zone's calls, ever.
#[derive(Clone, Copy, Debug)]
struct Total(Duration, u64);

impl Total {
    fn of(fleet: &[Provider], zone: &Subset) -> Self {
        let totals = zone.iter().map(|index| fleet[index].total_latency());
        totals.fold(Self(Duration::ZERO, 0), |sum, own| {
            Self(sum.0 + own.0, sum.1 + own.1)
        })
    }

    fn since(self, earlier: Self) -> Mean {
        let calls = self.1.saturating_sub(earlier.1) as f32;
        let nanos = self.0.saturating_sub(earlier.0).as_nanos() as f32 / calls.max(1.0);
        Mean { nanos, calls }
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Mean {
    nanos: f32,
    calls: f32,
}

impl Mean {
    fn plus(self, more: Self) -> Self {
        let calls = self.calls + more.calls;
        Self {
            nanos: self.nanos + (more.nanos - self.nanos) * more.calls / calls,
            calls: calls.min(MEMORY),
        }
    }
}
