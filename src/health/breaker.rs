//! The circuit breaker: closed, open, or half-open while one probe is out.
//!
//! It keeps a bit for each of the last 64 calls. Counting calls and not seconds means that a success
//! on a healthy provider reads no clock and writes nothing.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use crate::error::{ConfigError, ensure, ensure_ratio, ensure_span};
use crate::report::{CallReport, Outcome};
use crate::sync::{Lock, Mutex};
use crate::time::{Clock, Time};

const MAX_WINDOW: u32 = u64::BITS;

/// When to stop calling a provider, and for how long. In a cluster, failures must also set the
/// provider apart from the others before it is ejected.
///
/// An open breaker lets one probe through after its cool-down. A good probe closes it; a bad one
/// doubles the cool-down. A probe that ends with no verdict frees its slot at once, and one that
/// never ends frees it after another cool-down.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Breaker {
    in_a_row: u32,
    error_ratio: f64,
    slow: Option<(Duration, f64)>,
    window: u32,
    cool_down: Duration,
    max_cool_down: Option<Duration>,
}

impl Breaker {
    /// Opens on 5 failures in a row, or 32 in the last 64 calls, for 10 s at first.
    pub fn new() -> Self {
        Self {
            in_a_row: 5,
            error_ratio: 0.5,
            slow: None,
            window: MAX_WINDOW,
            cool_down: Duration::from_secs(10),
            max_cool_down: None,
        }
    }

    /// Opens after this many failures in a row, from 1 to 64. The default is 5.
    #[must_use]
    pub fn failures_in_a_row(mut self, failures: u32) -> Self {
        self.in_a_row = failures;
        self
    }

    /// Opens when at least this share of the window failed. The default is 0.5.
    #[must_use]
    pub fn error_ratio(mut self, ratio: f64) -> Self {
        self.error_ratio = ratio;
        self
    }

    /// Opens when at least `ratio` of the window took longer than `threshold`, waiting excluded.
    /// Off by default; it costs a clock reading for each call.
    #[must_use]
    pub fn slow_calls(mut self, threshold: Duration, ratio: f64) -> Self {
        self.slow = Some((threshold, ratio));
        self
    }

    /// How many of the latest calls the ratios cover, from 1 to 64. The default is 64.
    /// Calls not yet made count as good, so a few early failures cannot open the breaker.
    #[must_use]
    pub fn window(mut self, calls: u32) -> Self {
        self.window = calls;
        self
    }

    /// How long the breaker stays open the first time. The default is 10 s.
    #[must_use]
    pub fn cool_down(mut self, cool_down: Duration) -> Self {
        self.cool_down = cool_down;
        self
    }

    /// Where the doubling stops. The default is 8 times the first cool-down.
    #[must_use]
    pub fn max_cool_down(mut self, max: Duration) -> Self {
        self.max_cool_down = Some(max);
        self
    }

    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        for (setting, calls) in [
            ("failures_in_a_row", self.in_a_row),
            ("window", self.window),
        ] {
            ensure!(
                (1..=MAX_WINDOW).contains(&calls),
                "a breaker's {setting} must be from 1 to {MAX_WINDOW}, not {calls}"
            );
        }
        ensure_ratio("a breaker's error_ratio", self.error_ratio)?;
        if let Some((threshold, ratio)) = self.slow {
            ensure_span("a breaker's slow-call threshold", threshold)?;
            ensure_ratio("a breaker's slow-call ratio", ratio)?;
        }
        ensure_span("a breaker's cool_down", self.cool_down)?;
        ensure!(
            self.longest_cool_down() >= self.cool_down,
            "a breaker's max_cool_down must be at least its cool_down of {:?}",
            self.cool_down
        );
        Ok(())
    }

    pub(super) fn slow_after(&self) -> Option<Duration> {
        self.slow.map(|(threshold, _)| threshold)
    }

    fn longest_cool_down(&self) -> Duration {
        self.max_cool_down
            .unwrap_or(self.cool_down.saturating_mul(8))
    }

    fn reaches(&self, history: u64, ratio: f64) -> bool {
        let bad = (history << (MAX_WINDOW - self.window)).count_ones();
        history & 1 == 1 && f64::from(bad) >= ratio * f64::from(self.window)
    }
}

impl Default for Breaker {
    fn default() -> Self {
        Self::new()
    }
}

/// How a call got to a provider.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CallKind {
    Ordinary,
    /// The one trial call of a half-open breaker.
    Probe,
    /// The one trial call of a provider that is avoided.
    Trial,
    /// Any other call to a provider that has a penalty.
    Fallback,
}

/// What a report calls for. Opening and closing are left to the caller, which may have a cap to keep.
pub(super) enum Transition {
    Open(Trigger),
    Close,
    /// Done already: another probe may go.
    FreeProbe,
}

#[derive(Clone, Copy)]
pub(super) enum Trigger {
    Failures,
    SlowCalls,
}

/// The state of one [`Breaker`].
#[derive(Debug, Default)]
#[repr(C)]
pub(crate) struct CircuitBreaker {
    /// When the next probe may go; zero while closed.
    probe_at: AtomicU64,
    /// A bit for each of the latest calls, the newest lowest.
    failed: AtomicU64,
    slow: AtomicU64,
    cool_down: Mutex<CoolDown>,
    /// Whether its provider is in the fleet with some weight. The outlier detector keeps this.
    pub(super) is_serving: AtomicBool,
}

#[derive(Debug, Default)]
struct CoolDown {
    length: Duration,
    began: Time,
    /// When the current cool-down ends, or when the breaker last closed.
    ends: Time,
}

impl CircuitBreaker {
    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        self.probe_at.load(Relaxed) != 0
    }

    /// When a call may next pass.
    #[inline]
    pub(crate) fn admits_at(&self) -> Time {
        Time::from_nanos(self.probe_at.load(Relaxed))
    }

    #[inline]
    pub(crate) fn enter(&self, now: Time) -> Option<CallKind> {
        if self.is_open() {
            self.enter_open(now)
        } else {
            Some(CallKind::Ordinary)
        }
    }

    #[cold]
    fn enter_open(&self, now: Time) -> Option<CallKind> {
        let cool_down = self.cool_down.locked();
        if !self.is_open() {
            return Some(CallKind::Ordinary);
        }
        (self.admits_at() <= now).then(|| {
            self.set_probe_at(now + cool_down.length);
            CallKind::Probe
        })
    }

    /// Counts a call. One that was cancelled or was the caller's fault counts only if it was slow.
    pub(super) fn on_report(
        &self,
        breaker: &Breaker,
        kind: CallKind,
        report: &CallReport,
        clock: &Clock,
    ) -> Option<Transition> {
        let failed = report.is_failure();
        let slow = (breaker.slow_after()).is_some_and(|threshold| report.first_byte() > threshold);
        let succeeded = report.outcome == Some(Outcome::Success);
        match kind {
            CallKind::Fallback if succeeded && !slow && self.is_open() => Some(Transition::Close),
            CallKind::Ordinary | CallKind::Trial | CallKind::Fallback => {
                let counts = failed || slow || (succeeded && !self.has_only_successes());
                counts
                    .then(|| self.record(breaker, failed, slow))?
                    .map(Transition::Open)
            }
            CallKind::Probe if failed || slow => {
                self.probe_failed(breaker, clock.now());
                None
            }
            CallKind::Probe if succeeded => Some(Transition::Close),
            CallKind::Probe => {
                self.free_probe();
                Some(Transition::FreeProbe)
            }
        }
    }

    /// Whether one more success would change nothing.
    #[inline]
    pub(crate) fn has_only_successes(&self) -> bool {
        self.failed.load(Relaxed) | self.slow.load(Relaxed) == 0
    }

    /// Returns why the breaker should open, if it should.
    fn record(&self, breaker: &Breaker, failed: bool, slow: bool) -> Option<Trigger> {
        let push = |history: &AtomicU64, bad: bool| {
            let shifted = |bits: u64| bits << 1 | u64::from(bad);
            let (Ok(bits) | Err(bits)) =
                history.fetch_update(Relaxed, Relaxed, |bits| Some(shifted(bits)));
            shifted(bits)
        };
        if self.is_open() {
            return None;
        }
        let (failed, slow) = (push(&self.failed, failed), push(&self.slow, slow));
        let is_slow = (breaker.slow).is_some_and(|(_, ratio)| breaker.reaches(slow, ratio));
        let is_failing = failed.trailing_ones() >= breaker.in_a_row
            || breaker.reaches(failed, breaker.error_ratio);
        (is_slow.then_some(Trigger::SlowCalls)).or(is_failing.then_some(Trigger::Failures))
    }

    /// Opens a closed breaker. Returns for how long.
    pub(super) fn open(&self, breaker: &Breaker, now: Time) -> Option<Duration> {
        let mut cool_down = self.cool_down.locked();
        if self.is_open() {
            return None;
        }
        // The doubling starts again once it has stayed closed for as long as it was last open.
        if now > cool_down.ends + cool_down.length {
            cool_down.length = Duration::ZERO;
        }
        Some(self.double_cool_down(&mut cool_down, breaker, now))
    }

    fn probe_failed(&self, breaker: &Breaker, now: Time) {
        let mut cool_down = self.cool_down.locked();
        if self.is_open() {
            self.double_cool_down(&mut cool_down, breaker, now);
        }
    }

    /// Frees the slot of a probe that gave no verdict.
    pub(crate) fn free_probe(&self) {
        let cool_down = self.cool_down.locked();
        if self.is_open() {
            self.set_probe_at(cool_down.ends);
        }
    }

    /// Ends the cool-down early, on news that the provider is back.
    pub(crate) fn end_cool_down(&self, now: Time) {
        if self.is_open() {
            self.cool_down.locked().ends = now;
            self.free_probe();
        }
    }

    /// Cuts the current cool-down to `longest`, unless its probe is out.
    pub(super) fn probe_within(&self, longest: Duration) {
        let mut cool_down = self.cool_down.locked();
        if self.is_open() && self.admits_at() == cool_down.ends {
            cool_down.ends = cool_down.ends.min(cool_down.began + longest);
            self.set_probe_at(cool_down.ends);
        }
    }

    /// Returns whether it was open.
    pub(super) fn close(&self, now: Time) -> bool {
        let mut cool_down = self.cool_down.locked();
        cool_down.ends = now;
        self.failed.store(0, Relaxed);
        self.slow.store(0, Relaxed);
        self.probe_at.swap(0, Relaxed) != 0
    }

    fn double_cool_down(&self, cool_down: &mut CoolDown, breaker: &Breaker, now: Time) -> Duration {
        let doubled = cool_down.length.saturating_mul(2);
        cool_down.length = doubled.clamp(breaker.cool_down, breaker.longest_cool_down());
        (cool_down.began, cool_down.ends) = (now, now + cool_down.length);
        self.set_probe_at(cool_down.ends);
        cool_down.length
    }

    fn set_probe_at(&self, time: Time) {
        self.probe_at.store(time.as_nanos().max(1), Relaxed);
    }
}
