//! The byte stream under an HTTP/2 connection. It gathers writes, and notes each sign that the peer
//! is alive.
//!
//! h2 flushes after every large frame, and most servers allow frames of only 16 KiB. So its flushes
//! are ignored, and the connection's task sends what has gathered once h2 has no more to give.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::sync::{Lock, Mutex, MutexGuard};
use crate::transport::connector::BoxIo;

/// The type of the frame that an HTTP/2 server must begin with, and where in its header that is.
const SETTINGS_FRAME: (usize, u8) = (3, 4);
/// It fits one of the kernel's 64 KiB segments, and stays in the cache. More measured slower.
const MAX_GATHERED: usize = 60 << 10;
/// A write of this size is worth its system call.
const WORTH_A_WRITE: usize = 4096;

/// h2 owns one clone, and the connection's task the other. Only that task ever takes the lock.
#[derive(Clone)]
pub(super) struct Wire(Arc<Mutex<Stream>>);

pub(super) struct Stream {
    io: BoxIo,
    /// Set whenever the peer sends bytes or makes room for more.
    pub(super) was_heard: bool,
    /// Bytes read since the connection's task last cleared this.
    pub(super) bytes_read: usize,
    /// How far off the type of the peer's first frame is, until it has been read.
    to_first_type: Option<usize>,
    gathered: Vec<u8>,
    /// How much of `gathered` has gone.
    sent: usize,
    has_yielded: bool,
    is_blocked: bool,
    is_broken: bool,
}

impl Wire {
    pub(super) fn new(io: BoxIo) -> Self {
        Self(Arc::new(Mutex::new(Stream {
            io,
            was_heard: false,
            bytes_read: 0,
            to_first_type: Some(SETTINGS_FRAME.0),
            gathered: Vec::new(),
            sent: 0,
            has_yielded: false,
            is_blocked: false,
            is_broken: false,
        })))
    }

    pub(super) fn stream(&self) -> MutexGuard<'_, Stream> {
        self.0.locked()
    }
}

impl Stream {
    /// Sends what has gathered. On a connection that `is_shared`, a small write first lets the other
    /// ready tasks run once, because tokio would otherwise run this one after each of their calls.
    pub(super) fn send(&mut self, cx: &mut Context<'_>, is_shared: bool) {
        let is_small = (1..WORTH_A_WRITE).contains(&self.gathered.len());
        if is_shared && is_small && !std::mem::replace(&mut self.has_yielded, true) {
            cx.waker().wake_by_ref();
        } else {
            _ = self.poll_send(cx);
        }
    }

    /// Gives back the memory of a past upload.
    pub(super) fn shrink(&mut self) {
        self.gathered.shrink_to(WORTH_A_WRITE);
    }

    /// Writes are dropped once one has failed, and reading reports the end. h2 would otherwise give
    /// up before it had read the responses and the `GOAWAY` that came before the peer's close.
    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if !self.is_broken && !self.gathered.is_empty() {
            let written = self.poll_write_all(cx);
            self.is_blocked = written.is_pending();
            self.is_broken = ready!(written).is_err();
        }
        self.gathered.clear();
        (self.sent, self.has_yielded) = (0, false);
        Poll::Ready(())
    }

    fn poll_write_all(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.sent < self.gathered.len() {
            match ready!(Pin::new(&mut self.io).poll_write(cx, &self.gathered[self.sent..]))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => self.sent += written,
            }
            // A probe can wait behind megabytes of an upload, and then this is the only sign of life.
            self.was_heard |= self.is_blocked && self.gathered.len() > WORTH_A_WRITE;
        }
        Pin::new(&mut self.io).poll_flush(cx)
    }
}

impl AsyncRead for Wire {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (mut stream, before) = (self.stream(), buffer.filled().len());
        ready!(Pin::new(&mut stream.io).poll_read(cx, buffer))?;
        let fresh = &buffer.filled()[before..];
        if let Some(offset) = stream.to_first_type {
            if fresh
                .get(offset)
                .is_some_and(|&kind| kind != SETTINGS_FRAME.1)
            {
                return Poll::Ready(Err(io::Error::other("the peer does not speak HTTP/2")));
            }
            stream.to_first_type = offset.checked_sub(fresh.len());
        }
        stream.was_heard |= !fresh.is_empty();
        stream.bytes_read += fresh.len();
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Wire {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut stream = self.stream();
        if stream.gathered.len() == MAX_GATHERED {
            ready!(stream.poll_send(cx));
        }
        let before = stream.gathered.len();
        for slice in slices {
            let room = MAX_GATHERED - stream.gathered.len();
            stream
                .gathered
                .extend_from_slice(&slice[..slice.len().min(room)]);
        }
        Poll::Ready(Ok(stream.gathered.len() - before))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut stream = self.stream();
        ready!(stream.poll_send(cx));
        Pin::new(&mut stream.io).poll_shutdown(cx)
    }
}
