//! A request body that several attempts can read. The first reads it as it comes, with no delay.

use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Frame, SizeHint};

use super::source::{NextFrame, Overtaken, Source};
use crate::sync::{Lock, Mutex};

/// What each kept chunk counts for at least, so that tiny ones cannot add up to much.
const CHUNK_OVERHEAD: usize = size_of::<Bytes>();

/// One attempt's place in the body.
pub(super) struct Replay {
    buffer: Arc<Mutex<ReplayBuffer>>,
    /// Frames read so far, and their bytes.
    frames: usize,
    bytes: u64,
}

struct ReplayBuffer {
    source: Source,
    size: SizeHint,
    /// The frames read so far, unless they have outgrown the cap or the source has failed.
    kept: Option<Vec<Kept>>,
    frames: usize,
    /// `None` once the cap is passed. The frame that passes it is still kept, since it is in
    /// memory anyway while it is sent.
    room: Option<usize>,
    ended: bool,
    /// Wakes every reader, when there are several: the source remembers only one.
    readers: Option<Arc<Readers>>,
}

#[derive(Clone)]
enum Kept {
    Data(Bytes),
    Trailers(HeaderMap),
}

#[derive(Default)]
struct Readers(Mutex<Vec<Waker>>);

impl Readers {
    fn register(&self, waker: &Waker) {
        let mut wakers = self.0.locked();
        if !wakers.iter().any(|known| known.will_wake(waker)) {
            wakers.push(waker.clone());
        }
    }
}

impl Wake for Readers {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let wakers = std::mem::take(&mut *self.0.locked());
        wakers.into_iter().for_each(Waker::wake);
    }
}

impl Replay {
    pub(super) fn new(source: Source, cap: usize) -> Self {
        let buffer = ReplayBuffer {
            size: source.size_hint(),
            source,
            kept: Some(Vec::new()),
            frames: 0,
            room: Some(cap),
            ended: false,
            readers: None,
        };
        Self {
            buffer: Arc::new(Mutex::new(buffer)),
            frames: 0,
            bytes: 0,
        }
    }

    /// Another reader from the start, if the start is still there.
    pub(super) fn again(&self) -> Option<Self> {
        self.buffer.locked().kept.as_ref()?;
        Some(Self {
            buffer: Arc::clone(&self.buffer),
            frames: 0,
            bytes: 0,
        })
    }
}

impl ReplayBuffer {
    fn advance(&mut self, cx: &mut Context<'_>) -> NextFrame {
        let mut polled = self.source.poll_frame(cx);
        if polled.is_pending() {
            let readers = self.readers.get_or_insert_default();
            readers.register(cx.waker());
            polled = self
                .source
                .poll_frame(&mut Context::from_waker(&Arc::clone(readers).into()));
        }
        let frame = std::task::ready!(polled);
        match &frame {
            Some(Ok(frame)) => self.keep(frame),
            Some(Err(_)) => (self.kept, self.frames) = (None, usize::MAX),
            None => self.ended = true,
        }
        self.readers.iter().for_each(Wake::wake_by_ref);
        Poll::Ready(frame)
    }

    fn keep(&mut self, frame: &Frame<Bytes>) {
        self.frames += 1;
        let size = frame.data_ref().map_or(0, Bytes::len).max(CHUNK_OVERHEAD);
        match (&mut self.kept, self.room) {
            (Some(kept), Some(room)) => {
                kept.extend(
                    frame
                        .data_ref()
                        .cloned()
                        .map(Kept::Data)
                        .or_else(|| frame.trailers_ref().cloned().map(Kept::Trailers)),
                );
                self.room = room.checked_sub(size);
            }
            _ => self.kept = None,
        }
    }
}

impl Replay {
    /// The source itself, once no other attempt can read it and this one has caught up.
    pub(super) fn take_source(&mut self) -> Option<Source> {
        let is_alone = Arc::strong_count(&self.buffer) == 1;
        let mut buffer = is_alone.then(|| self.buffer.locked())?;
        let empty = || Source::new(Default::default());
        (self.frames == buffer.frames && !buffer.ended)
            .then(|| std::mem::replace(&mut buffer.source, empty()))
    }

    pub(super) fn poll_frame(&mut self, cx: &mut Context<'_>) -> NextFrame {
        let mut buffer = self.buffer.locked();
        let frame = if self.frames < buffer.frames {
            match buffer
                .kept
                .as_ref()
                .and_then(|kept| kept.get(self.frames))
                .cloned()
            {
                Some(Kept::Data(data)) => Some(Ok(Frame::data(data))),
                Some(Kept::Trailers(trailers)) => Some(Ok(Frame::trailers(trailers))),
                None => Some(Err(Overtaken.into())),
            }
        } else if buffer.ended {
            None
        } else {
            std::task::ready!(buffer.advance(cx))
        };
        if let Some(Ok(frame)) = &frame {
            self.frames += 1;
            self.bytes += frame.data_ref().map_or(0, |data| data.len() as u64);
        }
        Poll::Ready(frame)
    }

    pub(super) fn is_end_stream(&self) -> bool {
        let buffer = self.buffer.locked();
        self.frames == buffer.frames && (buffer.ended || buffer.source.is_end_stream())
    }

    pub(super) fn size_hint(&self) -> SizeHint {
        let exact = self.buffer.locked().size.exact();
        exact
            .map(|size| SizeHint::with_exact(size.saturating_sub(self.bytes)))
            .unwrap_or_default()
    }
}
