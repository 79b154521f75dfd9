//! One call on one HTTP/2 stream, straight on `h2`. A body that is at hand goes from the caller's
//! task along with the head; only one that streams gets a task of its own.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use h2::client::{ResponseFuture, SendRequest};
use h2::{Reason, RecvStream, SendStream};
use http::Method;
use http::header::CONTENT_LENGTH;
use http_body::{Body, Frame, SizeHint};
use tokio::task::AbortHandle;
use tokio::task::coop::consume_budget;
use tower::BoxError;

use super::Reply;
use super::http2::{Lease, error_of};
use crate::error::TransportError;
use crate::report::Outcome;
use crate::sync::{Lock, Mutex};
use crate::transport::Request;
use crate::transport::body::{RequestBody, ResponseBody, blame};
use crate::transport::outcome::is_grpc;

/// A request that has been sent, until its response's head.
pub(crate) struct Exchange {
    response: ResponseFuture,
    stream: Option<Stream>,
    is_head: bool,
}

/// What a call holds from its start to its end. Dropping it stops the upload, and h2 then resets
/// the stream.
struct Stream {
    lease: Option<Lease>,
    upload: Option<(AbortHandle, Arc<Mutex<Upload>>)>,
}

/// What a call shares with the task that sends its body.
#[derive(Default)]
struct Upload {
    error: Option<BoxError>,
    /// The stream's, once the response has ended before the request.
    lease: Option<Lease>,
}

impl Exchange {
    pub(super) fn start(
        lease: Lease,
        mut sender: SendRequest<Bytes>,
        mut request: Request,
    ) -> Result<Self, TransportError> {
        lease.pool.dialer.origin.as_http2(&mut request);
        let (head, body) = request.into_parts();
        let (is_head, is_empty) = (head.method == Method::HEAD, body.is_end_stream());
        let sent = sender.send_request(http::Request::from_parts(head, ()), is_empty);
        let (response, mut sending) = sent.map_err(|error| match error_of(&mut sender) {
            Some(closed) => {
                lease.retire();
                lease.pool.error(closed, disowned(&lease))
            }
            None => lease.pool.error(error, Outcome::CallerFault),
        })?;
        let mut upload = None;
        match body.whole() {
            _ if is_empty => {}
            // If the stream has failed already, the response says why.
            Some(whole) => drop(sending.send_data(whole.clone(), true)),
            None => {
                let shared = Arc::default();
                let task =
                    (lease.pool.runtime).spawn(send_body(body, sending, Arc::clone(&shared)));
                upload = Some((task.abort_handle(), shared));
            }
        }
        let lease = Some(lease);
        Ok(Self {
            response,
            stream: Some(Stream { lease, upload }),
            is_head,
        })
    }

    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Reply> {
        let response = ready!(Pin::new(&mut self.response).poll(cx));
        let mut stream = self.stream.take().expect("polled after completion");
        let (head, body) = response
            .map_err(|error| stream.error(error, true))?
            .into_parts();
        let lease = stream.lease();
        lease.was_answered = true;
        if head.headers.len() > lease.pool.dialer.max_headers as usize {
            let cause = "the response has more headers than `max_headers`";
            return Poll::Ready(Err(lease.pool.error(cause, Outcome::ProviderFault)));
        }
        let length = head.headers.get(CONTENT_LENGTH).filter(|_| !self.is_head);
        let download = Download {
            left: length.and_then(|length| length.to_str().ok()?.parse().ok()),
            ends_upload: stream.upload.is_some() && is_grpc(&head.headers),
            body,
            stream,
        };
        Poll::Ready(Ok(http::Response::from_parts(
            head,
            ResponseBody::new(download),
        )))
    }
}

/// The outcome of a stream that a closing connection did not take. One that takes no call at all is
/// not being recycled.
fn disowned(lease: &Lease) -> Outcome {
    match lease.is_first {
        true => Outcome::NeverSent,
        false => Outcome::Unprocessed,
    }
}

impl Stream {
    fn lease(&mut self) -> &mut Lease {
        self.lease.as_mut().expect("held until the drop")
    }

    /// RFC 9113, section 8.7, says which streams the peer has not acted on.
    fn error(&mut self, error: h2::Error, is_before_head: bool) -> TransportError {
        let upload = (self.upload.as_ref()).and_then(|(_, upload)| upload.locked().error.take());
        let lease = self.lease();
        if let Some(error) = upload {
            let outcome = blame(&*error);
            return lease.pool.error(error, outcome);
        }
        if let Some(cause) = lease.hung_up.get() {
            return lease.pool.error(*cause, Outcome::ProviderFault);
        }
        if !error.is_reset() {
            lease.retire();
        }
        let outcome = match error.reason() {
            _ if !is_before_head || !error.is_remote() => Outcome::ProviderFault,
            // h2 gives a stream the peer's GOAWAY only if it is above the last stream id.
            _ if error.is_go_away() => disowned(lease),
            Some(Reason::REFUSED_STREAM) if lease.on_refused() => Outcome::Unprocessed,
            Some(Reason::REFUSED_STREAM) => Outcome::NeverSent,
            _ => Outcome::ProviderFault,
        };
        lease.pool.error(error, outcome)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.upload.iter().for_each(|(task, _)| task.abort());
    }
}

async fn send_body(
    mut body: RequestBody,
    mut stream: SendStream<Bytes>,
    shared: Arc<Mutex<Upload>>,
) {
    if let Err(Some(error)) = pipe(&mut body, &mut stream).await {
        shared.locked().error = Some(error);
        stream.send_reset(Reason::CANCEL);
    }
}

/// The error is `None` if it is the stream's, which the response reports.
async fn pipe(
    body: &mut RequestBody,
    stream: &mut SendStream<Bytes>,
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
        if !data.is_empty() {
            // Room for one byte shows that what was sent before has mostly left.
            stream.reserve_capacity(1);
            while stream.capacity() == 0 {
                let granted = poll_fn(|cx| stream.poll_capacity(cx)).await;
                granted.and_then(Result::ok).ok_or(None)?;
            }
        }
        if is_last || !data.is_empty() {
            stream.send_data(data, is_last).map_err(|_| None)?;
        }
        if is_last {
            return Ok(());
        }
        consume_budget().await;
    }
}

struct Download {
    body: RecvStream,
    stream: Stream,
    /// By its `Content-Length`.
    left: Option<u64>,
    /// Whether the response's end is the call's, as in gRPC. In plain HTTP an upload may go on.
    ends_upload: bool,
}

impl Body for Download {
    type Data = Bytes;
    type Error = TransportError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, TransportError>>> {
        let frame = match ready!(self.body.poll_data(cx)) {
            Some(data) => Some(data.map(|data| {
                self.body.flow_control().release_capacity(data.len()).ok();
                self.left = self.left.map(|left| left.saturating_sub(data.len() as u64));
                Frame::data(data)
            })),
            None => (ready!(self.body.poll_trailers(cx)).transpose())
                .map(|end| end.map(Frame::trailers)),
        };
        Poll::Ready(frame).map_err(|error| self.stream.error(error, false))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.left.map_or_else(SizeHint::new, SizeHint::with_exact)
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        let may_go_on = |_: &mut _| !self.ends_upload && self.body.is_end_stream();
        if let Some((_, upload)) = self.stream.upload.take_if(may_go_on) {
            upload.locked().lease = self.stream.lease.take();
        }
    }
}
