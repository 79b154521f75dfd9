//! The time that an attempt spends waiting for its caller, which is never the provider's fault.

use std::time::Duration;

use tokio::time::Instant;

use crate::sync::{Lock, Mutex};

/// A stopwatch that runs while a request's body has nothing to send.
#[derive(Debug, Default)]
pub(crate) struct UploadClock(Mutex<Times>);

#[derive(Debug, Default)]
struct Times {
    waited: Duration,
    waiting_since: Option<Instant>,
    last_progress: Option<Instant>,
    is_answered: bool,
}

impl UploadClock {
    pub(crate) fn on_wait(&self) {
        (self.0.locked().waiting_since).get_or_insert_with(Instant::now);
    }

    pub(crate) fn on_progress(&self) {
        let (now, mut times) = (Instant::now(), self.0.locked());
        let wait = times.waiting_since.take().map(|since| now - since);
        times.waited += wait.unwrap_or_default();
        times.last_progress = Some(now);
    }

    /// Notes that the response has ended.
    pub(crate) fn on_answered(&self) {
        self.0.locked().is_answered = true;
    }

    pub(crate) fn is_answered(&self) -> bool {
        self.0.locked().is_answered
    }

    pub(crate) fn waited(&self) -> Duration {
        let times = self.0.locked();
        times.waited + (times.waiting_since).map_or(Duration::ZERO, |since| since.elapsed())
    }

    pub(crate) fn last_progress(&self) -> Option<Instant> {
        self.0.locked().last_progress
    }

    pub(crate) fn is_waiting(&self) -> bool {
        self.0.locked().waiting_since.is_some()
    }
}
