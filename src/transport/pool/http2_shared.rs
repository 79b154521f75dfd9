//! What one HTTP/2 connection's calls share with its task, and what that does for them.

use std::collections::VecDeque;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Context, Poll, Waker, ready};

use bytes::{Bytes, BytesMut};
use h2::RecvStream;
use http_body::Frame;

use crate::sync::{Lock, Mutex};

/// A proxy buffers about this much of a request. With more, HAProxy stops reading the connection.
pub(super) const PROXY_BUFFER: usize = 16_000;
/// h2 keeps some 300 bytes for each unread frame, so smaller ones than this are joined.
const SMALL_FRAME: usize = 4096;
const MAX_JOINED: usize = 64 << 10;

#[derive(Default)]
pub(super) struct Shared {
    /// Why it ended, where h2 would say only that the pipe is broken.
    pub(super) close_cause: OnceLock<String>,
    /// For each large or streaming request, the bytes sent since the peer last answered on its stream.
    pub(super) uploads: WeakList<AtomicUsize>,
    pub(super) downloads: WeakList<Mutex<Inbox>>,
}

impl Shared {
    /// Whether a probe may be stuck behind an upload that a healthy peer is not ready for.
    pub(super) fn may_be_blocked(&self) -> bool {
        (self.uploads.live().iter()).any(|unanswered| unanswered.load(Relaxed) > PROXY_BUFFER)
    }

    /// Joins the small frames that callers have not read. Left in h2, they would take many times
    /// their size, and at last make it close the connection.
    pub(super) fn compact(&self) {
        for inbox in self.downloads.live() {
            let reader = inbox.locked().compact();
            reader.into_iter().for_each(Waker::wake);
        }
    }
}

/// Values that are listed for as long as their owners keep them.
pub(super) struct WeakList<T>(Mutex<Vec<Weak<T>>>);

impl<T> WeakList<T> {
    pub(super) fn add(&self, value: T) -> Arc<T> {
        let (value, mut list) = (Arc::new(value), self.0.locked());
        if list.len() == list.capacity() {
            list.retain(|listed| listed.strong_count() > 0);
            let live = list.len();
            list.reserve(live);
        }
        list.push(Arc::downgrade(&value));
        value
    }

    fn live(&self) -> Vec<Arc<T>> {
        self.0.locked().iter().filter_map(Weak::upgrade).collect()
    }
}

impl<T> Default for WeakList<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

/// What has come of one response. Its window reopens only as the caller reads.
pub(super) struct Inbox {
    stream: RecvStream,
    /// Data that was taken from h2 before the caller asked for it.
    taken: VecDeque<Bytes>,
    reader: Option<Waker>,
}

impl Inbox {
    pub(super) fn new(stream: RecvStream) -> Self {
        Self {
            stream,
            taken: VecDeque::new(),
            reader: None,
        }
    }

    pub(super) fn poll_frame(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, h2::Error>>> {
        let polled = self.poll_next(cx);
        self.reader = polled.is_pending().then(|| cx.waker().clone());
        polled
    }

    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, h2::Error>>> {
        let data = match self.taken.pop_front() {
            None => ready!(self.stream.poll_data(cx)?),
            taken => taken,
        };
        let Some(data) = data else {
            return Poll::Ready(
                ready!(self.stream.poll_trailers(cx)?).map(|end| Ok(Frame::trailers(end))),
            );
        };
        self.stream.flow_control().release_capacity(data.len()).ok();
        Poll::Ready(Some(Ok(Frame::data(data))))
    }

    pub(super) fn is_end_stream(&self) -> bool {
        self.taken.is_empty() && self.stream.is_end_stream()
    }

    /// Returns the reader if it must be woken, since h2 has forgotten it.
    fn compact(&mut self) -> Option<Waker> {
        if self.stream.flow_control().used_capacity() < SMALL_FRAME {
            return None;
        }
        let (cx, mut joined) = (&mut Context::from_waker(Waker::noop()), BytesMut::new());
        // h2 gives an error or the trailers again when the reader asks.
        while let Poll::Ready(Some(Ok(data))) = self.stream.poll_data(cx) {
            let is_small = data.len() < SMALL_FRAME;
            if !joined.is_empty() && (!is_small || joined.len() >= MAX_JOINED) {
                self.taken.push_back(std::mem::take(&mut joined).freeze());
            }
            match is_small {
                true => joined.extend_from_slice(&data),
                false => self.taken.push_back(data),
            }
        }
        self.taken
            .extend((!joined.is_empty()).then(|| joined.freeze()));
        self.reader.take()
    }
}
