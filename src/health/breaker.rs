//! The circuit breaker. It judges by the last calls, not the last seconds, so that a success on a
//! healthy provider reads no clock and writes nothing.

use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::error::{ConfigError, ensure, ensure_ratio, ensure_span};
use crate::sync::Lock;
use crate::time::Time;

const MAX_WINDOW: u32 = u64::BITS;

/// When to stop calling a provider, and for how long.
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

    #[inline]
    pub(crate) fn watches_latency(&self) -> bool {
        self.slow.is_some()
    }

    #[inline]
    pub(crate) fn is_slow(&self, latency: Duration) -> bool {
        self.slow.is_some_and(|(threshold, _)| latency > threshold)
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

/// How a call got past a breaker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Passage {
    Ordinary,
    Probe,
}

/// The state of one [`Breaker`].
#[derive(Debug, Default)]
#[repr(C)]
pub(crate) struct Circuit {
    /// When the next probe may go; zero while closed.
    probe_at: AtomicU64,
    /// A bit for each of the latest calls, the newest lowest.
    failed: AtomicU64,
    slow: AtomicU64,
    episode: Mutex<Episode>,
}

#[derive(Debug, Default)]
struct Episode {
    cool_down: Duration,
    /// When the current cool-down ends, or when the breaker last closed.
    ends: Time,
}

impl Circuit {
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
    pub(crate) fn enter(&self, now: Time) -> Option<Passage> {
        if self.is_open() {
            self.enter_open(now)
        } else {
            Some(Passage::Ordinary)
        }
    }

    #[cold]
    fn enter_open(&self, now: Time) -> Option<Passage> {
        let episode = self.episode.locked();
        if !self.is_open() {
            return Some(Passage::Ordinary);
        }
        (self.admits_at() <= now).then(|| {
            self.set_probe_at(now + episode.cool_down);
            Passage::Probe
        })
    }

    /// Counts an ordinary call. Returns whether the breaker should open.
    #[inline]
    pub(crate) fn record(&self, breaker: &Breaker, failed: bool, slow: bool) -> bool {
        (failed || slow || !self.is_spotless()) && self.record_blemished(breaker, failed, slow)
    }

    /// Whether one more success would change nothing.
    #[inline]
    pub(crate) fn is_spotless(&self) -> bool {
        self.failed.load(Relaxed) | self.slow.load(Relaxed) == 0
    }

    fn record_blemished(&self, breaker: &Breaker, failed: bool, slow: bool) -> bool {
        let push = |history: &AtomicU64, bad: bool| {
            let shifted = |bits: u64| bits << 1 | u64::from(bad);
            let (Ok(bits) | Err(bits)) =
                history.fetch_update(Relaxed, Relaxed, |bits| Some(shifted(bits)));
            shifted(bits)
        };
        if self.is_open() {
            return false;
        }
        let (failed, slow) = (push(&self.failed, failed), push(&self.slow, slow));
        failed.trailing_ones() >= breaker.in_a_row
            || breaker.reaches(failed, breaker.error_ratio)
            || breaker
                .slow
                .is_some_and(|(_, ratio)| breaker.reaches(slow, ratio))
    }

    /// Opens a closed breaker. Returns for how long.
    pub(crate) fn trip(&self, breaker: &Breaker, now: Time) -> Option<Duration> {
        let mut episode = self.episode.locked();
        if self.is_open() {
            return None;
        }
        // Behaving for as long as it was last shut out earns a provider a clean slate.
        if now > episode.ends + episode.cool_down {
            episode.cool_down = Duration::ZERO;
        }
        Some(self.cool(&mut episode, breaker, now))
    }

    pub(crate) fn probe_failed(&self, breaker: &Breaker, now: Time) {
        let mut episode = self.episode.locked();
        if self.is_open() {
            self.cool(&mut episode, breaker, now);
        }
    }

    /// Frees the slot of a probe that gave no verdict.
    pub(crate) fn probe_abandoned(&self) {
        let episode = self.episode.locked();
        if self.is_open() {
            self.set_probe_at(episode.ends);
        }
    }

    /// Ends the cool-down early, on news that the provider is back.
    pub(crate) fn invite_probe(&self, now: Time) {
        if self.is_open() {
            self.episode.locked().ends = now;
            self.probe_abandoned();
        }
    }

    /// Returns whether it was open.
    pub(crate) fn close(&self, now: Time) -> bool {
        let mut episode = self.episode.locked();
        episode.ends = now;
        self.failed.store(0, Relaxed);
        self.slow.store(0, Relaxed);
        self.probe_at.swap(0, Relaxed) != 0
    }

    fn cool(&self, episode: &mut Episode, breaker: &Breaker, now: Time) -> Duration {
        let doubled = episode.cool_down.saturating_mul(2);
        episode.cool_down = doubled.clamp(breaker.cool_down, breaker.longest_cool_down());
        episode.ends = now + episode.cool_down;
        self.set_probe_at(episode.ends);
        episode.cool_down
    }

    fn set_probe_at(&self, time: Time) {
        self.probe_at.store(time.as_nanos().max(1), Relaxed);
    }
}
