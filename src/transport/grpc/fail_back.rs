//! Fail-back for generated clients.

use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Response};
use http_body_util::{BodyExt, Full};
use tonic::Status;
use tonic::body::Body;
use tower::Service;

use super::body::GrpcBody;
use super::status::status;
use crate::cluster::{Delivery, FailBackService};
use crate::transport::outcome::GRPC_STATUS;
use crate::transport::{Connection, Request, RequestBody, Streaming};

/// A message of no bytes, which protobuf reads as one with every field at its default.
const EMPTY_MESSAGE: Bytes = Bytes::from_static(&[0; 5]);

/// Goes into a generated client, and queues the calls that fail; see
/// [`GrpcClient::fail_back`](super::GrpcClient::fail_back). Clones share the queue.
#[derive(Clone, Debug)]
pub struct GrpcFailBack(pub(super) FailBackService<Connection, Request, Streaming>);

impl GrpcFailBack {
    /// How many calls are queued.
    pub fn queued(&self) -> usize {
        self.0.queued()
    }
}

impl Service<http::Request<Body>> for GrpcFailBack {
    type Response = Response<Body>;
    type Error = Status;
    type Future = BoxFuture<'static, Result<Response<Body>, Status>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Status>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let request = request.map(|body| RequestBody::new(body).read_if_ready());
        Box::pin(self.0.call(request).map(|result| match result {
            Ok(Delivery::Answered(response)) => Ok(GrpcBody::wrap(response).map(Body::new)),
            Ok(Delivery::Queued) => Ok(queued()),
            Err(error) => Err(status(error, None)),
        }))
    }
}

fn queued() -> Response<Body> {
    let ok = HeaderMap::from_iter([(GRPC_STATUS, HeaderValue::from_static("0"))]);
    let body = Full::new(EMPTY_MESSAGE).with_trailers(std::future::ready(Some(Ok(ok))));
    let mut response = Response::new(Body::new(body));
    let grpc = HeaderValue::from_static("application/grpc");
    response.headers_mut().insert(CONTENT_TYPE, grpc);
    response.extensions_mut().insert(Delivery::<()>::Queued);
    response
}
