//! A response's body, as tonic wants it.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::Response;
use http_body::{Body, Frame, SizeHint};
use tonic::Status;

use super::status::status;
use crate::error::Error;
use crate::report::AnsweredBy;
use crate::transport::body::ResponseBody;

/// The body of a [`GrpcClient`](super::GrpcClient)'s response: a [`ResponseBody`] whose errors
/// are statuses.
#[derive(Debug)]
pub struct GrpcBody {
    body: ResponseBody,
    by: Option<AnsweredBy>,
}

impl GrpcBody {
    pub(super) fn wrap(mut response: Response<ResponseBody>) -> Response<Self> {
        let by = response.extensions().get::<AnsweredBy>().cloned();
        (by.iter()).for_each(|by| by.mark_if_failed(response.headers_mut()));
        response.map(|body| Self { body, by })
    }
}

impl Body for GrpcBody {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let mut frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        if let Some(Ok(frame)) = &mut frame
            && let Some((trailers, by)) = frame.trailers_mut().zip(self.by.as_ref())
        {
            by.mark_if_failed(trailers);
        }
        Poll::Ready(frame).map_err(|error| status(Error::Provider(error), None))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
