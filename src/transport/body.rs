//! The bodies of requests and responses.

use std::any::Any;
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tower::BoxError;

use super::error::blame;
use super::outcome::of_grpc_status;
use super::replay::{BoxBody, Replay};
use crate::provider::InFlight;

/// A request's body inside the cluster. The clients make one from any body of [`Bytes`].
#[derive(Default)]
pub struct RequestBody(Kind);

#[derive(Default)]
enum Kind {
    #[default]
    Empty,
    Once(BoxBody),
    Replay(Replay),
}

impl RequestBody {
    /// Wraps `body`, without reading or copying it.
    pub fn new(mut body: impl Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static) -> Self {
        let is_empty = body.is_end_stream();
        match (&mut body as &mut dyn Any).downcast_mut() {
            Some(wrapped) => std::mem::take(wrapped),
            None if is_empty => Self(Kind::Empty),
            None => Self(Kind::Once(body.map_err(Into::into).boxed_unsync())),
        }
    }

    /// A copy for another attempt, unless more than `cap` bytes have been read.
    pub(super) fn again(&mut self, cap: usize) -> Option<Self> {
        self.0 = match std::mem::take(&mut self.0) {
            Kind::Once(source) => Kind::Replay(Replay::new(source, cap)),
            replayable => replayable,
        };
        match &self.0 {
            Kind::Replay(replay) => replay.again().map(Kind::Replay).map(Self),
            _ => Some(Self(Kind::Empty)),
        }
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        match &mut self.0 {
            Kind::Empty => Poll::Ready(None),
            Kind::Once(body) => Pin::new(body).poll_frame(cx),
            Kind::Replay(body) => Pin::new(body).poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.0 {
            Kind::Empty => true,
            Kind::Once(body) => body.is_end_stream(),
            Kind::Replay(body) => body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.0 {
            Kind::Empty => SizeHint::with_exact(0),
            Kind::Once(body) => body.size_hint(),
            Kind::Replay(body) => body.size_hint(),
        }
    }
}

impl fmt::Debug for RequestBody {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RequestBody").finish_non_exhaustive()
    }
}

/// A response's body. Its call is in flight until it ends or is dropped, and a `grpc-status` in
/// its trailers decides the call's outcome.
#[derive(Debug)]
pub struct ResponseBody {
    body: Incoming,
    call: Option<InFlight>,
}

impl ResponseBody {
    pub(super) fn new(body: Incoming, call: InFlight) -> Self {
        let call = (!body.is_end_stream()).then_some(call);
        Self { body, call }
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, hyper::Error>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        let outcome = match &frame {
            Some(Ok(frame)) if frame.is_data() && !self.body.is_end_stream() => None,
            Some(Ok(frame)) => Some(frame.trailers_ref().and_then(of_grpc_status)),
            Some(Err(error)) => Some(Some(blame(error))),
            None => Some(None),
        };
        if let Some(outcome) = outcome
            && let Some((call, outcome)) = self.call.take().zip(outcome)
        {
            call.finish(outcome);
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
