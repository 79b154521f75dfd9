//! The time limits that outlast a response's head: the deadline, and the wait for progress.
//!
//! The wait runs only while the caller is polling for something that has not come, so a slow reader
//! is never timed out for it. One timer is kept, and moved only when it fires early.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep_until};

use crate::error::{Expired, TransportError};
use crate::provider::UploadClock;
use crate::report::Outcome;

#[derive(Debug)]
pub(crate) struct Timers {
    provider: Arc<str>,
    deadline: Option<Instant>,
    max_idle: Option<Duration>,
    upload: Option<Arc<UploadClock>>,
    waiting_since: Option<Instant>,
    has_delivered: bool,
    sleep: Option<Pin<Box<Sleep>>>,
}

impl Timers {
    /// `None` if there is no limit to keep.
    pub(crate) fn new(
        provider: &Arc<str>,
        deadline: Option<Instant>,
        max_idle: Option<Duration>,
        upload: Option<&Arc<UploadClock>>,
    ) -> Option<Box<Self>> {
        (deadline.is_some() || max_idle.is_some()).then(|| {
            Box::new(Self {
                provider: Arc::clone(provider),
                deadline,
                max_idle,
                upload: upload.cloned(),
                waiting_since: None,
                has_delivered: false,
                sleep: None,
            })
        })
    }

    /// Notes that data has come. A stream that never has to wait still ends at its deadline.
    pub(super) fn on_data(&mut self) -> Result<(), TransportError> {
        (self.waiting_since, self.has_delivered) = (None, true);
        self.check_deadline()
    }

    pub(super) fn check_deadline(&self) -> Result<(), TransportError> {
        match self.deadline {
            Some(deadline) if Instant::now() >= deadline => Err(self.error(Expired::Deadline)),
            _ => Ok(()),
        }
    }

    /// To be called whenever the caller has to wait.
    pub(crate) fn poll_expired(&mut self, cx: &mut Context<'_>) -> Poll<TransportError> {
        let waiting_since = *self.waiting_since.get_or_insert_with(Instant::now);
        loop {
            let uploaded = (self.upload.as_ref()).and_then(|upload| upload.last_progress());
            let quiet_since = waiting_since.max(uploaded.unwrap_or(waiting_since));
            let idle_at = (self.max_idle).and_then(|span| quiet_since.checked_add(span));
            let Some(due) = idle_at.into_iter().chain(self.deadline).min() else {
                return Poll::Pending;
            };
            let sleep = (self.sleep).get_or_insert_with(|| Box::pin(sleep_until(due)));
            ready!(sleep.as_mut().poll(cx));
            if sleep.deadline() >= due {
                let idle = self.max_idle.filter(|_| idle_at == Some(due));
                return Poll::Ready(self.error(idle.map_or(Expired::Deadline, Expired::Idle)));
            }
            sleep.as_mut().reset(due);
        }
    }

    fn error(&self, expired: Expired) -> TransportError {
        let awaits_caller = (self.upload.as_ref()).is_some_and(|upload| upload.is_waiting());
        // A deadline is the ordinary end of a stream that has been delivering.
        let was_delivering = matches!(expired, Expired::Deadline) && self.has_delivered;
        let outcome = match awaits_caller || was_delivering {
            true => Outcome::CallerFault,
            false => Outcome::ProviderFault,
        };
        TransportError::new(&self.provider, expired, outcome)
    }
}
