//! The gRPC client.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use http::Response;
use tonic::{Code, Status};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tower::Service;

use super::Request;
use super::body::{RequestBody, ResponseBody};
use super::client::{HttpClient, HttpFuture};
use super::connection::Connection;
use super::grpc_timeout::{grpc_timeout, shrink_grpc_timeout};
use super::response::{GRPC_PUSHBACK, pushback_millis, statuses};
use super::settings::Transport;
use crate::cluster::{Builder, Direct};
use crate::error::TransportError;
use crate::error::{ConfigError, Error};

/// Goes into a generated tonic client in place of a `Channel`. Made by [`Builder::grpc`].
///
/// The cluster's errors reach the caller as `UNAVAILABLE`, `RESOURCE_EXHAUSTED` or
/// `DEADLINE_EXCEEDED`. It dereferences to the [`HttpClient`] under it.
#[derive(Clone, Debug)]
pub struct GrpcClient(HttpClient);

impl Builder<Connection, Request> {
    /// Builds a gRPC client: as [`http`](Self::http), on HTTP/2, with `grpc-timeout` honoured.
    pub fn grpc(self, transport: Transport) -> Result<GrpcClient, ConfigError> {
        self.timeout_of(grpc_timeout)
            .edit_attempt(shrink_grpc_timeout)
            .http(transport.http2_only())
            .map(GrpcClient)
    }
}

impl std::ops::Deref for GrpcClient {
    type Target = HttpClient;

    fn deref(&self) -> &HttpClient {
        &self.0
    }
}

impl Service<http::Request<tonic::body::Body>> for GrpcClient {
    type Response = Response<ResponseBody>;
    type Error = Status;
    type Future = GrpcFuture;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Status>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<tonic::body::Body>) -> GrpcFuture {
        GrpcFuture(self.0.send(request))
    }
}

/// The future of a [`GrpcClient`].
pub struct GrpcFuture(HttpFuture);

impl Future for GrpcFuture {
    type Output = Result<Response<ResponseBody>, Status>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0).poll(cx).map_err(status)
    }
}

impl fmt::Debug for GrpcFuture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

fn status(error: Error<TransportError>) -> Status {
    let mut status = Status::new(Code::from_i32(statuses(&error).1.into()), error.to_string());
    if let Some(millis) = pushback_millis(&error) {
        status.metadata_mut().insert(GRPC_PUSHBACK, millis.into());
    }
    status.set_source(std::sync::Arc::new(error));
    status
}

pub(super) async fn is_serving(provider: Direct<Connection, Request>, service: String) -> bool {
    let channel = tower::service_fn(move |request: http::Request<tonic::body::Body>| {
        let provider = provider.clone();
        async move {
            provider
                .call(request.map(RequestBody::new))
                .await
                .map_err(status)
        }
    });
    let reply = HealthClient::new(channel)
        .check(HealthCheckRequest { service })
        .await;
    reply.is_ok_and(|reply| reply.get_ref().status() == ServingStatus::Serving)
}
