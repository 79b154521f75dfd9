//! The task that sends a request body which streams.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;

use bytes::Bytes;
use h2::{Reason, SendStream};
use http_body::{Body, Frame};
use tokio::task::coop::consume_budget;
use tower::BoxError;

use super::http2::Lease;
use crate::sync::{Lock, Mutex};
use crate::transport::body::RequestBody;

/// What a call shares with that task.
#[derive(Default)]
pub(super) struct Upload {
    pub(super) error: Option<BoxError>,
    /// The stream's, once the response has ended before the request.
    pub(super) lease: Option<Lease>,
}

/// `unanswered` counts the bytes as they go.
pub(super) async fn send_body(
    mut body: RequestBody,
    mut stream: SendStream<Bytes>,
    shared: Arc<Mutex<Upload>>,
    unanswered: Arc<AtomicUsize>,
) {
    if let Err(Some(error)) = pipe(&mut body, &mut stream, &unanswered).await {
        shared.locked().error = Some(error);
        stream.send_reset(Reason::CANCEL);
    }
}

/// The error is `None` if it is the stream's, which the response reports.
async fn pipe(
    body: &mut RequestBody,
    stream: &mut SendStream<Bytes>,
    unanswered: &AtomicUsize,
) -> Result<(), Option<BoxError>> {
    loop {
        let next = poll_fn(|cx| match stream.poll_reset(cx) {
            Poll::Ready(_) => Poll::Ready(Err(None)),
            Poll::Pending => {
                (Pin::new(&mut *body).poll_frame(cx)).map(|frame| frame.transpose().map_err(Some))
            }
        });
        let data = match next.await?.map(Frame::into_data) {
            Some(Ok(data)) => data,
            Some(Err(frame)) => {
                let trailers = frame.into_trailers().unwrap_or_default();
                return stream
                    .send_trailers(trailers)
                    .map_err(|error| Some(error.into()));
            }
            None => return stream.send_data(Bytes::new(), true).map_err(|_| None),
        };
        let is_last = body.is_end_stream();
        unanswered.fetch_add(data.len(), Relaxed);
        if is_last || !data.is_empty() {
            stream.send_data(data, is_last).map_err(|_| None)?;
        }
        if is_last {
            return Ok(());
        }
        // No more is read until the peer has room for it, so a stream that the peer then disowns
        // can still be replayed.
        stream.reserve_capacity(1);
        while stream.capacity() == 0 {
            let granted = poll_fn(|cx| stream.poll_capacity(cx)).await;
            granted.and_then(Result::ok).ok_or(None)?;
        }
        stream.reserve_capacity(0);
        consume_budget().await;
    }
}
