//! A request's body inside the cluster, and the terms of the attempt that travel with it.

use std::any::Any;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::HeaderValue;
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;
use tokio::time::Instant;
use tower::BoxError;

use super::replay::Replay;
use super::source::{NextFrame, Source};
use super::timers::Timers;
use super::upload::{UploadState, WRONG_LENGTH};
use crate::cluster::Attempt;
use crate::provider::UploadClock;

/// A larger body in one piece is sent in pieces of this size, so that its progress shows.
const MAX_PIECE: usize = 1 << 20;

/// A request's body inside the cluster. The clients make one from any body of [`Bytes`].
#[derive(Default)]
pub struct RequestBody {
    kind: Kind,
    pub(crate) terms: Terms,
    upload: Option<Box<UploadState>>,
}

enum Kind {
    Whole(Bytes),
    Once(Box<Source>),
    Replay(Replay),
}

impl Default for Kind {
    fn default() -> Self {
        Self::Whole(Bytes::new())
    }
}

/// What the connection needs to know of an attempt.
#[derive(Clone, Copy, Default)]
pub(crate) struct Terms {
    pub(crate) number: u32,
    pub(crate) deadline: Option<Instant>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) idle_timeout: Option<Duration>,
}

impl From<&Attempt<'_>> for Terms {
    fn from(attempt: &Attempt<'_>) -> Self {
        Self {
            number: attempt.number,
            deadline: (attempt.deadline).and_then(|left| Instant::now().checked_add(left)),
            timeout: attempt.timeout,
            idle_timeout: attempt.idle_timeout,
        }
    }
}

impl RequestBody {
    /// Wraps `body`, without reading or copying it.
    pub fn new(mut body: impl Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static) -> Self {
        let is_empty = body.is_end_stream();
        match (&mut body as &mut dyn Any).downcast_mut() {
            Some(wrapped) => std::mem::take(wrapped),
            None if is_empty => Self::default(),
            None => {
                let source = Source::new(body.map_err(Into::into).boxed_unsync());
                Self::of(Kind::Once(Box::new(source)))
            }
        }
    }

    fn of(kind: Kind) -> Self {
        Self {
            kind,
            ..Self::default()
        }
    }

    /// Takes in a body that is ready in one piece, as a unary call's is. It then needs no task to
    /// send it and no buffer to replay it.
    pub(crate) fn read_if_ready(mut self) -> Self {
        // Outside a runtime, a body that starts a timer would panic.
        if let Kind::Once(source) = &mut self.kind
            && tokio::runtime::Handle::try_current().is_ok()
            && let Some(whole) = source.read_whole()
        {
            self.kind = Kind::Whole(whole);
        }
        self
    }

    /// All of it, if it is at hand and small enough to go at once.
    pub(crate) fn whole(&self) -> Option<&Bytes> {
        match &self.kind {
            Kind::Whole(whole) if whole.len() <= MAX_PIECE => Some(whole),
            _ => None,
        }
    }

    /// Starts timing the upload, unless the body goes at once.
    pub(crate) fn start_clock(&mut self, provider: &Arc<str>) -> Option<Arc<UploadClock>> {
        if self.whole().is_some() {
            return None;
        }
        let (terms, upload) = (self.terms, self.upload.insert(Box::default()));
        upload.timers = Timers::new(
            provider,
            terms.deadline,
            terms.idle_timeout,
            Some(&upload.clock),
        );
        Some(Arc::clone(&upload.clock))
    }

    /// Holds the body to its `Content-Length`, so that no server is blamed for refusing a wrong one.
    pub(crate) fn declare_length(&mut self, header: &HeaderValue) -> Result<(), &'static str> {
        let length = (header.to_str().ok()).and_then(|text| text.trim().parse().ok());
        let length = length.ok_or("the request's Content-Length is not a number")?;
        match self.size_hint().exact() {
            Some(exact) if exact != length => return Err(WRONG_LENGTH),
            Some(_) => {}
            None => self.upload.get_or_insert_default().left = Some(length),
        }
        Ok(())
    }

    /// A copy for another attempt, unless it streams and has been read past `cap` bytes.
    pub(crate) fn again(&mut self, cap: usize) -> Option<Self> {
        let (own, copy) = match std::mem::take(&mut self.kind) {
            Kind::Whole(whole) => (Kind::Whole(whole.clone()), Some(Kind::Whole(whole))),
            Kind::Once(source) => Self::replayed(Replay::new(*source, cap)),
            Kind::Replay(replay) => Self::replayed(replay),
        };
        self.kind = own;
        copy.map(Self::of)
    }

    fn replayed(replay: Replay) -> (Kind, Option<Kind>) {
        let copy = replay.again().map(Kind::Replay);
        (Kind::Replay(replay), copy)
    }
}

impl From<Bytes> for RequestBody {
    fn from(whole: Bytes) -> Self {
        Self::of(Kind::Whole(whole))
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> NextFrame {
        if let Kind::Replay(replay) = &mut self.kind
            && let Some(source) = replay.take_source()
        {
            self.kind = Kind::Once(Box::new(source));
        }
        let polled = match &mut self.kind {
            Kind::Whole(rest) if rest.is_empty() => Poll::Ready(None),
            Kind::Whole(rest) => {
                let piece = rest.split_to(rest.len().min(MAX_PIECE));
                Poll::Ready(Some(Ok(Frame::data(piece))))
            }
            Kind::Once(source) => source.poll_frame(cx),
            Kind::Replay(replay) => replay.poll_frame(cx),
        };
        let is_last =
            self.upload.as_ref().is_some_and(|own| own.left.is_some()) && self.is_end_stream();
        match &mut self.upload {
            Some(upload) => upload.check(polled, is_last, cx),
            None => polled,
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.kind {
            Kind::Whole(rest) => rest.is_empty(),
            Kind::Once(source) => source.is_end_stream(),
            Kind::Replay(replay) => replay.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.kind {
            Kind::Whole(rest) => SizeHint::with_exact(rest.len() as u64),
            Kind::Once(source) => source.size_hint(),
            Kind::Replay(replay) => replay.size_hint(),
        }
    }
}

impl fmt::Debug for RequestBody {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RequestBody").finish_non_exhaustive()
    }
}
