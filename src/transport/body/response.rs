//! A response's body, which keeps its call in flight and makes its report.

use std::any::Any;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;
use tower::BoxError;

use super::source::BoxBody;
use super::timers::Timers;
use crate::error::TransportError;
use crate::provider::InFlight;
use crate::report::Outcome;
use crate::sync::{Lock, Mutex};
use crate::transport::outcome::{
    is_deadline_exceeded, no_grpc_status, of_error, of_grpc_status, of_layer,
};
use crate::verdict::Verdict;

type NextFrame = Poll<Option<Result<Frame<Bytes>, TransportError>>>;

/// A body as it comes from a connection. Dropping it before its end cancels the call.
pub(crate) trait Download:
    Body<Data = Bytes, Error = TransportError> + Send + Sync + Unpin
{
}

impl<B: Body<Data = Bytes, Error = TransportError> + Send + Sync + Unpin> Download for B {}

/// A response's body. Its call is in flight until it ends or is dropped, and a `grpc-status` in
/// its trailers decides the call's outcome. The default is empty.
#[derive(Default)]
pub struct ResponseBody {
    /// `None` once it has ended.
    download: Option<Box<dyn Download>>,
    call: Option<InFlight>,
    pub(crate) timers: Option<Box<Timers>>,
    /// Whether it is a failure for it to end with no `grpc-status`.
    pub(crate) awaits_grpc_status: bool,
    /// The longest pause that its provider may ask for.
    pub(crate) max_pause: Duration,
    progress: Progress,
}

/// How far the caller has got with a body.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Progress {
    #[default]
    Unread,
    Awaited,
    Delivering,
}

impl ResponseBody {
    pub(crate) fn new(download: impl Download + 'static) -> Self {
        let mut body = Self::default();
        body.download = (!download.is_end_stream()).then(|| Box::new(download) as _);
        body
    }

    /// The body that a user's layer has given.
    pub(crate) fn of_layer(
        mut body: impl Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
        provider: &Arc<str>,
    ) -> Self {
        if let Some(own) = (&mut body as &mut dyn Any).downcast_mut() {
            return std::mem::take(own);
        }
        let body = Mutex::new(body.map_err(Into::into).boxed_unsync());
        Self::new(Layered(body, Arc::clone(provider)))
    }

    /// Takes over the call, whose response has these headers.
    pub(crate) fn track(&mut self, call: InFlight, headers: &HeaderMap) {
        self.call = Some(call);
        if self.download.is_none() {
            self.end(self.excuse(headers), None);
        }
    }

    /// Reads to the end, and gives the outcome if that differs from the head's.
    pub(crate) async fn drain(mut self) -> Option<Outcome> {
        loop {
            let frame = self.frame().await;
            if !matches!(&frame, Some(Ok(frame)) if frame.is_data()) {
                return self.verdict_of(frame.as_ref()).map(|own| own.outcome);
            }
        }
    }

    fn poll_in_time(&mut self, cx: &mut Context<'_>) -> NextFrame {
        let Some(download) = &mut self.download else {
            return Poll::Ready(None);
        };
        let polled = Pin::new(download).poll_frame(cx);
        let Some(timers) = &mut self.timers else {
            return polled;
        };
        Poll::Ready(match polled {
            Poll::Pending => Some(Err(ready!(timers.poll_expired(cx)))),
            Poll::Ready(Some(Ok(frame))) if frame.is_data() => {
                Some(timers.on_data().map(|()| frame))
            }
            // A server that was told the deadline may reset the stream at it.
            Poll::Ready(Some(Err(error))) => Some(timers.check_deadline().and(Err(error))),
            Poll::Ready(last) => last,
        })
    }

    /// The verdict on a call whose body ended with `last`, unless its head's stands.
    fn verdict_of(&self, last: Option<&Result<Frame<Bytes>, TransportError>>) -> Option<Verdict> {
        let trailers = match last {
            Some(Err(error)) => return Some(of_error(error)),
            Some(Ok(frame)) => frame.trailers_ref(),
            None => None,
        };
        let status = trailers.and_then(|end| {
            self.excuse(end)
                .or_else(|| of_grpc_status(end, self.max_pause))
        });
        status.or(self.awaits_grpc_status.then(no_grpc_status))
    }

    /// A deadline that the server met while it waited for the request is the caller's doing.
    fn excuse(&self, status: &HeaderMap) -> Option<Verdict> {
        let upload = self.call.as_ref()?.upload.as_ref()?;
        (upload.is_waiting() && is_deadline_exceeded(status)).then_some(Outcome::CallerFault.into())
    }

    fn end(&mut self, verdict: Option<Verdict>, error: Option<&TransportError>) {
        (self.download, self.timers) = (None, None);
        if let Some(upload) = self.call.as_ref().and_then(|call| call.upload.as_ref()) {
            upload.on_answered();
        }
        if let Some((call, verdict)) = self.call.take().zip(verdict) {
            call.finish_with(&verdict, error.map(|error| error as _));
        }
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = TransportError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> NextFrame {
        self.progress = self.progress.max(Progress::Awaited);
        let mut frame = ready!(self.poll_in_time(cx));
        self.progress = Progress::Delivering;
        if let (Some(Err(error)), Some(call)) = (&mut frame, &self.call) {
            error.by.attempts = call.attempts;
        }
        // A reader need not poll again once it has been told that the stream has ended.
        if !matches!(&frame, Some(Ok(frame)) if frame.is_data()) || self.is_end_stream() {
            let verdict = self.verdict_of(frame.as_ref());
            self.end(verdict, frame.as_ref().and_then(|last| last.as_ref().err()));
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        (self.download.as_ref()).is_none_or(|download| download.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        (self.download.as_ref()).map_or(SizeHint::with_exact(0), |download| download.size_hint())
    }
}

impl Drop for ResponseBody {
    /// A head alone must not count as a quick success, if the caller waited for more in vain.
    fn drop(&mut self) {
        let abandoned = self.call.take_if(|_| self.progress == Progress::Awaited);
        abandoned.into_iter().for_each(InFlight::abandon);
    }
}

impl fmt::Debug for ResponseBody {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseBody").finish_non_exhaustive()
    }
}

/// The lock keeps a [`ResponseBody`] `Sync` whatever a layer puts in it.
struct Layered(Mutex<BoxBody>, Arc<str>);

impl Body for Layered {
    type Data = Bytes;
    type Error = TransportError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> NextFrame {
        let polled = Pin::new(&mut *self.0.locked()).poll_frame(cx);
        polled.map_err(|error| of_layer(&self.1, error))
    }

    fn is_end_stream(&self) -> bool {
        self.0.locked().is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.0.locked().size_hint()
    }
}
