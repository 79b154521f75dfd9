//! The channel that generated clients take.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use futures_util::FutureExt;
use http::Response;
use tonic::Status;
use tower::Service;

use super::body::GrpcBody;
use super::fail_back::GrpcFailBack;
use super::status::status;
use super::timeout::{grpc_timeout, send_deadline};
use crate::cluster::{Builder, Cluster, FailBack, to_each};
use crate::error::{ConfigError, TransportError};
use crate::provider::InFlight;
use crate::report::Outcome;
use crate::transport::{Connection, HttpClient, HttpFuture, Request, RequestBody, Transport};

const PREVIOUS_ATTEMPTS: &str = "grpc-previous-rpc-attempts";

/// Goes into a generated tonic client in place of a `Channel`. Made by [`Builder::grpc`].
///
/// The cluster's errors reach the caller as `UNAVAILABLE`, `RESOURCE_EXHAUSTED` or
/// `DEADLINE_EXCEEDED`. It dereferences to the [`HttpClient`] under it.
#[derive(Clone, Debug)]
pub struct GrpcClient {
    http: HttpClient,
    /// In a broadcast, the one provider that it calls.
    only: Option<Arc<Only>>,
}

#[derive(Debug)]
struct Only {
    provider: u64,
    is_routed_out: AtomicBool,
}

impl Builder<Connection, Request> {
    /// Builds a gRPC client: as [`http`](Self::http), on HTTP/2. A caller's `grpc-timeout` is the
    /// call's [`deadline`](Self::deadline), and each attempt tells the server what is left of that.
    pub fn grpc(self, transport: Transport) -> Result<GrpcClient, ConfigError> {
        let builder = self
            .deadline_of(grpc_timeout)
            .edit_attempt(|request, attempt| {
                send_deadline(request, attempt);
                if attempt.repeats > 0 {
                    request
                        .headers_mut()
                        .try_insert(PREVIOUS_ATTEMPTS, attempt.repeats.into())
                        .ok();
                }
            });
        let http = builder.client(transport, true)?;
        Ok(GrpcClient { http, only: None })
    }
}

impl GrpcClient {
    /// [`Cluster::builder`] with its types filled in, so that closures need no annotations.
    pub fn builder() -> Builder<Connection, Request> {
        Cluster::builder()
    }

    /// Runs `call` for every provider at once, each time with a channel to that one alone, and gives
    /// the name and result of each that routing allows. Otherwise it is as [`Cluster::broadcast`].
    ///
    /// ```no_run
    /// # use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
    /// # async fn example(channel: tower_cluster::transport::GrpcClient) {
    /// let check = async |one| HealthClient::new(one).check(HealthCheckRequest::default()).await;
    /// for (provider, reply) in channel.broadcast(check).await {
    ///     println!("{provider}: {reply:?}");
    /// }
    /// # }
    /// ```
    pub async fn broadcast<F: Future>(
        &self,
        mut call: impl FnMut(Self) -> F,
    ) -> Vec<(String, F::Output)> {
        let results = to_each(self.cluster().serving(), |provider| {
            let is_routed_out = AtomicBool::new(false);
            let only = Arc::new(Only {
                provider,
                is_routed_out,
            });
            let channel = Self {
                http: self.http.clone(),
                only: Some(Arc::clone(&only)),
            };
            call(channel).map(move |result| (!only.is_routed_out.load(Relaxed)).then_some(result))
        });
        let results = results.await.into_iter();
        (results.filter_map(|(name, result)| Some((name, result?)))).collect()
    }

    /// A channel that queues the calls that fail, as [`Cluster::fail_back`] does. Such a call gets an
    /// empty reply, with [`Delivery::<()>::Queued`](crate::Delivery::Queued) among its extensions.
    pub fn fail_back(
        &self,
        settings: FailBack<Request, TransportError>,
    ) -> Result<GrpcFailBack, ConfigError> {
        self.http.fail_back(settings).map(GrpcFailBack)
    }
}

impl std::ops::Deref for GrpcClient {
    type Target = HttpClient;

    fn deref(&self) -> &HttpClient {
        &self.http
    }
}

impl Service<http::Request<tonic::body::Body>> for GrpcClient {
    type Response = Response<GrpcBody>;
    type Error = Status;
    type Future = GrpcFuture;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Status>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<tonic::body::Body>) -> GrpcFuture {
        let request = request.map(RequestBody::new);
        if let Some(only) = &self.only {
            let is_routed = self.cluster().routes_to(only.provider, &request);
            only.is_routed_out.store(!is_routed, Relaxed);
        }
        let only = self.only.as_ref().map(|only| only.provider);
        GrpcFuture(self.http.send_to(only, request))
    }
}

/// The future of a [`GrpcClient`].
pub struct GrpcFuture(HttpFuture);

impl Future for GrpcFuture {
    type Output = Result<Response<GrpcBody>, Status>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let if_failed = |outcome, call: Option<&InFlight>| {
            call.filter(|_| outcome != Some(Outcome::Success))
                .map(InFlight::answered_by)
        };
        let (reply, by) = ready!(Pin::new(&mut self.0).poll_with(cx, if_failed));
        Poll::Ready(
            reply
                .map(GrpcBody::wrap)
                .map_err(|error| status(error, by.as_ref())),
        )
    }
}

impl fmt::Debug for GrpcFuture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
