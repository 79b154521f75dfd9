//! What is kept of a request's body while it streams: its clock, its length and its time limits.

use std::sync::Arc;
use std::task::{Context, Poll};

use http_body::Frame;

use super::source::{NextFrame, UploadError};
use super::timers::Timers;
use crate::provider::UploadClock;

pub(super) const WRONG_LENGTH: &str =
    "the request's body is not as long as its Content-Length says";

#[derive(Default)]
pub(super) struct UploadState {
    pub(super) clock: Arc<UploadClock>,
    /// By its `Content-Length`.
    pub(super) left: Option<u64>,
    /// They act only once the response has ended. Until then they are the response's to keep.
    pub(super) timers: Option<Box<Timers>>,
}

impl UploadState {
    /// Notes what the body gave, and turns it into an error if that breaks a limit.
    pub(super) fn check(
        &mut self,
        polled: NextFrame,
        is_last: bool,
        cx: &mut Context<'_>,
    ) -> NextFrame {
        let Poll::Ready(frame) = polled else {
            self.clock.on_wait();
            return self.poll_expired(cx);
        };
        self.clock.on_progress();
        let data = frame.iter().flatten().find_map(Frame::data_ref);
        if let Some(left) = self.left.filter(|_| !matches!(frame, Some(Err(_)))) {
            self.left = left.checked_sub(data.map_or(0, |data| data.len() as u64));
            if self
                .left
                .is_none_or(|left| left > 0 && (is_last || data.is_none()))
            {
                return Poll::Ready(Some(Err(UploadError(WRONG_LENGTH.into()).into())));
            }
        }
        Poll::Ready(frame)
    }

    fn poll_expired(&mut self, cx: &mut Context<'_>) -> NextFrame {
        while let Some(timers) = &mut self.timers
            && let Poll::Ready(error) = timers.poll_expired(cx)
        {
            if self.clock.is_answered() {
                return Poll::Ready(Some(Err(UploadError(error.cause).into())));
            }
            if timers.on_data().is_err() {
                self.timers = None;
            }
        }
        Poll::Pending
    }
}
