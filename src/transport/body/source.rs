//! The caller's own body. Its errors and panics are marked, so that no provider is blamed for them.

use std::collections::VecDeque;
use std::error::Error;
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use http_body_util::combinators::UnsyncBoxBody;
use tower::BoxError;

use crate::error::causes;
use crate::report::Outcome;
use crate::sync::contain;

pub(super) type BoxBody = UnsyncBoxBody<Bytes, BoxError>;
pub(super) type NextFrame = Poll<Option<Result<Frame<Bytes>, BoxError>>>;

pub(super) struct Source {
    /// Frames that were read before any attempt asked for them.
    ahead: VecDeque<Result<Frame<Bytes>, BoxError>>,
    rest: BoxBody,
}

impl Source {
    pub(super) fn new(rest: BoxBody) -> Self {
        let ahead = VecDeque::new();
        Self { ahead, rest }
    }

    /// The whole body, if it is one piece that is ready now. It never waits.
    pub(super) fn read_whole(&mut self) -> Option<Bytes> {
        if !self.ahead.is_empty() {
            return None;
        }
        let cx = &mut Context::from_waker(Waker::noop());
        let first = match self.poll_frame(cx) {
            Poll::Pending => return None,
            Poll::Ready(None) => return Some(Bytes::new()),
            Poll::Ready(Some(first)) => first,
        };
        let second = match &first {
            Ok(frame) if frame.is_data() && self.rest.is_end_stream() => Poll::Ready(None),
            Ok(frame) if frame.is_data() => self.poll_frame(cx),
            _ => Poll::Pending,
        };
        match second {
            Poll::Ready(None) => return first.ok()?.into_data().ok(),
            Poll::Ready(Some(second)) => self.ahead.extend([first, second]),
            Poll::Pending => self.ahead.push_back(first),
        }
        None
    }

    pub(super) fn poll_frame(&mut self, cx: &mut Context<'_>) -> NextFrame {
        if let Some(frame) = self.ahead.pop_front() {
            return Poll::Ready(Some(frame));
        }
        let polled = contain(|| Pin::new(&mut self.rest).poll_frame(cx));
        let polled = polled.unwrap_or_else(|| Poll::Ready(Some(Err("it panicked".into()))));
        polled.map_err(|error| UploadError(error).into())
    }

    pub(super) fn is_end_stream(&self) -> bool {
        self.ahead.is_empty() && self.rest.is_end_stream()
    }

    pub(super) fn size_hint(&self) -> SizeHint {
        let ahead = self.ahead.iter().flatten().filter_map(Frame::data_ref);
        let ahead: u64 = ahead.map(|data| data.len() as u64).sum();
        let rest = self.rest.size_hint().exact();
        rest.map_or_else(SizeHint::new, |rest| SizeHint::with_exact(rest + ahead))
    }
}

/// The caller's body failed.
#[derive(Debug)]
pub(crate) struct UploadError(pub(super) BoxError);

impl fmt::Display for UploadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the request's body failed")
    }
}

impl Error for UploadError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&*self.0)
    }
}

/// Another attempt has read further than the replay cap allows keeping.
#[derive(Debug)]
pub(super) struct Overtaken;

impl fmt::Display for Overtaken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the request's body can no longer be replayed")
    }
}

impl Error for Overtaken {}

/// Whose fault it is that an attempt which may have been sent ended in `error`.
pub(crate) fn blame(error: &(dyn Error + 'static)) -> Outcome {
    let own = |cause: &(dyn Error + 'static)| match () {
        () if cause.is::<UploadError>() => Some(Outcome::CallerFault),
        // Nobody is at fault, and the attempt that is ahead goes on.
        () if cause.is::<Overtaken>() => Some(Outcome::Unprocessed),
        () => None,
    };
    causes(error)
        .find_map(own)
        .unwrap_or(Outcome::ProviderFault)
}
