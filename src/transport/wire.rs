//! The byte stream under an HTTP/2 connection.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::oneshot;

/// The type of the frame that an HTTP/2 server must begin with, and where in its header that is.
const SETTINGS_FRAME: (usize, u8) = (3, 4);
/// A write of this size is worth its system call.
const WORTH_A_WRITE: usize = 4096;

pub(super) struct Wire<T> {
    io: T,
    greet: Option<oneshot::Sender<bool>>,
    read: usize,
    /// Since the last flush, so that a socket that is full is not polled in a spin.
    has_yielded: bool,
}

impl<T> Wire<T> {
    /// The stream, and word of whether the peer's first bytes look like HTTP/2.
    pub(super) fn new(io: T) -> (Self, oneshot::Receiver<bool>) {
        let (greet, greeting) = oneshot::channel();
        (
            Self {
                io,
                greet: Some(greet),
                read: 0,
                has_yielded: false,
            },
            greeting,
        )
    }

    /// Lets the other ready tasks run once before a small write. h2 takes a request's body only
    /// after it has queued the head, so each call would otherwise cost two writes and two packets.
    fn poll_gathered(&mut self, cx: &Context<'_>, bytes: usize) -> Poll<()> {
        if bytes < WORTH_A_WRITE && !std::mem::replace(&mut self.has_yielded, true) {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(())
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Wire<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.io).poll_read(cx, buffer))?;
        if self.greet.is_some() {
            let (fresh, (offset, kind)) = (&buffer.filled()[before..], SETTINGS_FRAME);
            match fresh.get(offset - self.read) {
                Some(&byte) => drop(self.greet.take().map(|greet| greet.send(byte == kind))),
                None => self.read += fresh.len(),
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Wire<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_gathered(cx, bytes.len()));
        Pin::new(&mut self.io).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_gathered(cx, slices.iter().map(|slice| slice.len()).sum()));
        Pin::new(&mut self.io).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.has_yielded = false;
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
