//! One call on one HTTP/2 stream, straight on `h2`. A body that is at hand goes from the caller's
//! task along with the head; only one that streams gets a task of its own.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use h2::Reason;
use h2::client::{ResponseFuture, SendRequest};
use http::Method;
use http::header::CONTENT_LENGTH;
use http_body::{Body, Frame, SizeHint};
use tokio::task::AbortHandle;

use super::Reply;
use super::http2::{Lease, error_of, is_failed_go_away};
use super::http2_shared::{Inbox, PROXY_BUFFER};
use super::http2_upload::{Upload, send_body};
use crate::error::TransportError;
use crate::report::Outcome;
use crate::sync::{Lock, Mutex};
use crate::transport::Request;
use crate::transport::body::{ResponseBody, blame};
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
    /// The bytes of a large or streaming request that have gone since the peer last answered.
    unanswered: Option<Arc<AtomicUsize>>,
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
                let outcome = disowned(&lease, &closed);
                lease.pool.error(closed, outcome)
            }
            None => lease.pool.error(error, Outcome::CallerFault),
        })?;
        let count = |bytes| lease.shared.uploads.add(AtomicUsize::new(bytes));
        let (upload, unanswered) = match body.whole() {
            _ if is_empty => (None, None),
            Some(whole) => {
                // If the stream has failed already, the response says why.
                sending.send_data(whole.clone(), true).ok();
                (
                    None,
                    (whole.len() > PROXY_BUFFER).then(|| count(whole.len())),
                )
            }
            None => {
                let (shared, unanswered) = (Arc::default(), count(0));
                let task = send_body(body, sending, Arc::clone(&shared), Arc::clone(&unanswered));
                let task = lease.pool.runtime.spawn(task).abort_handle();
                (Some((task, shared)), Some(unanswered))
            }
        };
        let lease = Some(lease);
        Ok(Self {
            response,
            stream: Some(Stream {
                lease,
                upload,
                unanswered,
            }),
            is_head,
        })
    }

    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Reply> {
        let response = ready!(Pin::new(&mut self.response).poll(cx));
        let mut stream = self.stream.take().expect("polled after completion");
        let (head, body) = response
            .map_err(|error| stream.error(error, true))?
            .into_parts();
        stream.on_answer();
        let lease = stream.lease();
        lease.was_answered = true;
        if head.headers.len() > lease.pool.dialer.max_headers as usize {
            let cause = "the response has more headers than `max_headers`";
            return Poll::Ready(Err(lease.pool.error(cause, Outcome::ProviderFault)));
        }
        let length = head.headers.get(CONTENT_LENGTH).filter(|_| !self.is_head);
        let download = Download {
            left: length.and_then(|length| length.to_str().ok()?.parse().ok()),
            body: lease.shared.downloads.add(Mutex::new(Inbox::new(body))),
            ends_upload: stream.upload.is_some() && is_grpc(&head.headers),
            stream,
        };
        Poll::Ready(Ok(http::Response::from_parts(
            head,
            ResponseBody::new(download),
        )))
    }
}

/// The outcome of a stream that a closing connection did not take. One that closes on an error, or
/// takes no call at all, is not being recycled.
fn disowned(lease: &Lease, error: &h2::Error) -> Outcome {
    match lease.is_first || is_failed_go_away(error) {
        true => Outcome::NeverSent,
        false => Outcome::Unprocessed,
    }
}

impl Stream {
    fn lease(&mut self) -> &mut Lease {
        self.lease.as_mut().expect("held until the drop")
    }

    fn on_answer(&self) {
        self.unanswered
            .iter()
            .for_each(|bytes| bytes.store(0, Relaxed));
    }

    /// RFC 9113, section 8.7, says which streams the peer has not acted on.
    fn error(&mut self, error: h2::Error, is_before_head: bool) -> TransportError {
        let upload = (self.upload.as_ref()).and_then(|(_, upload)| upload.locked().error.take());
        let lease = self.lease();
        if let Some(error) = upload {
            let outcome = blame(&*error);
            return lease.pool.error(error, outcome);
        }
        if !error.is_reset() {
            lease.retire();
        }
        if let Some(cause) = lease.shared.close_cause.get().filter(|_| error.is_io()) {
            return lease.pool.error(cause.as_str(), Outcome::ProviderFault);
        }
        let outcome = match error.reason() {
            _ if !is_before_head || !error.is_remote() => Outcome::ProviderFault,
            // h2 gives a stream the peer's GOAWAY only if it is above the last stream id.
            _ if error.is_go_away() => disowned(lease, &error),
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

struct Download {
    body: Arc<Mutex<Inbox>>,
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
        let frame = ready!(self.body.locked().poll_frame(cx));
        if let Some(data) = frame.iter().flatten().find_map(Frame::data_ref) {
            self.left = self.left.map(|left| left.saturating_sub(data.len() as u64));
            self.stream.on_answer();
        }
        Poll::Ready(frame).map_err(|error| self.stream.error(error, false))
    }

    fn is_end_stream(&self) -> bool {
        self.body.locked().is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.left.map_or_else(SizeHint::new, SizeHint::with_exact)
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        let may_go_on = |_: &mut _| !self.ends_upload && self.body.locked().is_end_stream();
        if let Some((_, upload)) = self.stream.upload.take_if(may_go_on) {
            upload.locked().lease = self.stream.lease.take();
        }
    }
}
