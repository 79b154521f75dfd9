//! The byte stream under an HTTP/2 connection. It notes each sign that the peer is alive.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::transport::connector::BoxIo;

/// The type of the frame that an HTTP/2 server must begin with, and where in its header that is.
const SETTINGS_FRAME: (usize, u8) = (3, 4);

pub(super) struct Wire {
    io: BoxIo,
    was_heard: Arc<AtomicBool>,
    /// How far off the type of the peer's first frame is, until it has been read.
    to_first_type: Option<usize>,
    is_blocked: bool,
    is_broken: bool,
}

impl Wire {
    /// The stream, and a flag that it sets whenever the peer sends bytes or makes room for more.
    pub(super) fn new(io: BoxIo) -> (Self, Arc<AtomicBool>) {
        let was_heard = Arc::default();
        let wire = Self {
            io,
            was_heard: Arc::clone(&was_heard),
            to_first_type: Some(SETTINGS_FRAME.0),
            is_blocked: false,
            is_broken: false,
        };
        (wire, was_heard)
    }

    /// Writes are dropped once one has failed, and reading reports the end. h2 would otherwise give
    /// up before it had read the responses and the `GOAWAY` that came before the peer's close.
    fn write<T>(
        &mut self,
        if_broken: T,
        write: impl FnOnce(Pin<&mut BoxIo>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        if !self.is_broken {
            match write(Pin::new(&mut self.io)) {
                Poll::Ready(Err(_)) => self.is_broken = true,
                polled => return polled,
            }
        }
        Poll::Ready(Ok(if_broken))
    }
}

impl AsyncRead for Wire {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.io).poll_read(cx, buffer))?;
        let fresh = &buffer.filled()[before..];
        if let Some(offset) = self.to_first_type {
            if fresh
                .get(offset)
                .is_some_and(|&kind| kind != SETTINGS_FRAME.1)
            {
                return Poll::Ready(Err(io::Error::other("the peer does not speak HTTP/2")));
            }
            self.to_first_type = offset.checked_sub(fresh.len());
        }
        if !fresh.is_empty() {
            self.was_heard.store(true, Relaxed);
        }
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
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let length = slices.iter().map(|slice| slice.len()).sum();
        let polled = self.write(length, |io| match slices {
            [only] => io.poll_write(cx, only),
            _ => io.poll_write_vectored(cx, slices),
        });
        // A probe can wait behind megabytes of an upload, and then this is the only sign of life.
        if std::mem::replace(&mut self.is_blocked, polled.is_pending())
            && !self.is_blocked
            && !self.is_broken
        {
            self.was_heard.store(true, Relaxed);
        }
        polled
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.write((), |io| io.poll_flush(cx))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.write((), |io| io.poll_shutdown(cx))
    }
}
