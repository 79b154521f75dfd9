//! Fixed and sliding window limits, both on one [`WindowCounter`].

use std::time::Duration;

use super::plain::{Algorithm, locked_quota};
use super::window_counter::{Window, WindowCounter};
use crate::error::{ConfigError, ensure, ensure_span};
use crate::limit::ask::{Ask, Wait};
use crate::limit::grant::Grant;
use crate::limit::limiter::LimitStatus;
use crate::limit::quota::Signature;
use crate::time::{Time, nanos};

/// A strict window holds a permit for up to one group longer than it must, which costs at most
/// 1 ÷ 33 of the rate.
const STRICT_GROUPS: u32 = 32;

const MAX_BUCKETS: u32 = 10_000;

/// Admits at most `limit` permits in any span of the window's length.
///
/// Under steady overload it admits at least 96% of the limit, and its memory does not grow with
/// the limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SlidingWindow {
    pub(in crate::limit) limit: u32,
    pub(in crate::limit) length: Duration,
    pub(in crate::limit) buckets: Option<u32>,
}

impl SlidingWindow {
    /// At most `limit` permits in any span of `length`.
    pub fn new(limit: u32, length: Duration) -> Self {
        Self {
            limit,
            length,
            buckets: None,
        }
    }

    /// At most `limit` permits in any second.
    pub fn per_second(limit: u32) -> Self {
        Self::new(limit, Duration::from_secs(1))
    }

    /// At most `limit` permits in any minute.
    pub fn per_minute(limit: u32) -> Self {
        Self::new(limit, Duration::from_secs(60))
    }

    /// Counts as Sentinel does, in 1 to 10,000 equal buckets that expire whole. The limit then
    /// holds over spans one bucket shorter than the window, and a whole window can see twice it.
    #[must_use]
    pub fn buckets(mut self, buckets: u32) -> Self {
        self.buckets = Some(buckets);
        self
    }

    #[inline]
    pub(in crate::limit) fn window(&self) -> Window {
        Window {
            nanos: nanos(self.length),
            buckets: self.buckets.unwrap_or(STRICT_GROUPS),
            strict: self.buckets.is_none(),
        }
    }

    fn check_settings(&self) -> Result<(), ConfigError> {
        ensure!(self.limit > 0, "a window's limit must be at least 1");
        ensure_span("a window", self.length)?;
        let buckets = self.window().buckets;
        ensure!(
            (1..=MAX_BUCKETS).contains(&buckets),
            "a window must have 1 to {MAX_BUCKETS} buckets, not {buckets}"
        );
        Ok(())
    }
}

locked_quota!(SlidingWindow, |this| Signature::new(
    this.limit,
    this.length
));

impl Algorithm for SlidingWindow {
    type State = WindowCounter;

    fn start(&self, _: &str, _: Option<&[u8]>, now: Time) -> WindowCounter {
        WindowCounter::new(self.window(), self.limit, now)
    }

    #[inline]
    fn fits(&self, counter: &mut WindowCounter, ask: &Ask<'_>) -> Result<(), Wait> {
        counter.fits(self.window(), self.limit.into(), ask)
    }

    #[inline]
    fn spend(&self, counter: &mut WindowCounter, ask: &Ask<'_>) -> Grant {
        counter.add(self.window(), ask.cost.into());
        Grant::default()
    }

    fn refund(&self, counter: &mut WindowCounter, ask: &Ask<'_>, _: Time) {
        counter.refund(ask);
    }

    fn status(&self, counter: &mut WindowCounter, now: Time) -> LimitStatus {
        let limit = u64::from(self.limit);
        LimitStatus::new(limit.saturating_sub(counter.used(now)), limit)
    }

    fn adopt(&self, old: &Self, counter: &mut WindowCounter, now: Time) {
        counter.reshape(old.window(), self.window(), now);
    }
}

/// Makes fixed windows: at most `limit` permits in each of a row of windows, the first of which
/// starts with the limiter.
///
/// A burst at the end of one window and another at the start of the next both pass, so a short
/// span can see twice the limit. A fixed window is a [`SlidingWindow`] with one bucket.
#[derive(Debug)]
pub enum FixedWindow {}

#[expect(
    clippy::new_ret_no_self,
    reason = "a name for one setting of `SlidingWindow`"
)]
impl FixedWindow {
    /// At most `limit` permits in each window of `length`.
    pub fn new(limit: u32, length: Duration) -> SlidingWindow {
        SlidingWindow::new(limit, length).buckets(1)
    }

    /// At most `limit` permits in each second.
    pub fn per_second(limit: u32) -> SlidingWindow {
        SlidingWindow::per_second(limit).buckets(1)
    }

    /// At most `limit` permits in each minute.
    pub fn per_minute(limit: u32) -> SlidingWindow {
        SlidingWindow::per_minute(limit).buckets(1)
    }
}
