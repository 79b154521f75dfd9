//! The HTTP client, on which the gRPC one is built.

use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::{Response, Uri};
use http_body::Body;
use hyper::body::Incoming;
use tower::{BoxError, Service};

use super::Request;
use super::body::{RequestBody, ResponseBody};
use super::connection::Connection;
use super::outcome::classify;
use super::settings::{Check, Providers, Transport};
use crate::cluster::{Builder, Cluster, Completion, Direct, Handle, ResponseFuture};
use crate::discovery::{Connect, Edit, Update};
use crate::error::{ConfigError, Error, TransportError, UpdateError};
use crate::policy::{CallOptions, Failover};
use crate::provider::{Description, InFlight};

/// The [`Completion`] of the HTTP and gRPC clients: a call is over when its response's body is.
#[derive(Clone, Copy, Debug)]
pub struct Streaming;

impl Completion<Response<Incoming>> for Streaming {
    type Output = Response<ResponseBody>;

    fn track(&self, call: InFlight, response: Response<Incoming>) -> Self::Output {
        response.map(|body| ResponseBody::new(body, call))
    }
}

/// The future of an [`HttpClient`].
pub type HttpFuture = ResponseFuture<Connection, Request, Streaming>;

/// Sends HTTP/1.1 and HTTP/2 requests to a cluster. A request needs only its path.
/// Made by [`Builder::http`].
#[derive(Clone)]
pub struct HttpClient {
    cluster: Cluster<Connection, Request, Streaming>,
    connect: Connect<Connection>,
    #[cfg(feature = "config")]
    watch: Option<Arc<crate::config::Watch>>,
}

impl HttpClient {
    /// Sends a request. [`CallOptions`] among its extensions apply to it.
    pub fn send(
        &self,
        request: http::Request<impl Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static>,
    ) -> HttpFuture {
        let options = request.extensions().get().copied();
        let options: CallOptions = options.unwrap_or_default();
        (self.cluster).send_with(request.map(RequestBody::new), &options)
    }

    /// Adds a provider by its address. One that is there keeps its connections.
    pub async fn insert(&self, provider: impl Into<Description>) -> Result<(), UpdateError> {
        let edit = Edit::Ensure(provider.into(), Arc::clone(&self.connect));
        self.handle().apply(Update::new().edit(edit)).await
    }

    /// Makes every other change while calls run.
    pub fn handle(&self) -> Handle<Connection, Request> {
        self.cluster.handle()
    }

    /// The cluster, for its status and `explain`.
    pub fn cluster(&self) -> &Cluster<Connection, Request, Streaming> {
        &self.cluster
    }

    /// Why the [watched file](Transport::config) as it now stands was rejected, if it was.
    #[cfg(feature = "config")]
    pub fn config_error(&self) -> Option<ConfigError> {
        self.watch.as_ref()?.error()
    }

    fn of(cluster: Cluster<Connection, Request, Streaming>, connect: Connect<Connection>) -> Self {
        Self {
            cluster,
            connect,
            #[cfg(feature = "config")]
            watch: None,
        }
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static> Service<http::Request<B>>
    for HttpClient
{
    type Response = Response<ResponseBody>;
    type Error = Error<TransportError>;
    type Future = HttpFuture;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<B>) -> HttpFuture {
        self.send(request)
    }
}

impl fmt::Debug for HttpClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("HttpClient").field(&self.cluster).finish()
    }
}

/// # HTTP and gRPC
impl Builder<Connection, Request> {
    /// Builds an HTTP client. Unless the builder has its own, it gets [`Failover::http`] and a
    /// classifier that goes by the status.
    pub fn http(mut self, transport: Transport) -> Result<HttpClient, ConfigError> {
        if !self.has_classifier() {
            self = self.classify(classify);
        }
        if self.call_policy().failover.is_none() {
            self = self.failover(Failover::http());
        }
        for (every, check) in transport.checks {
            self = match check {
                Check::Path(path) => {
                    let wrong = |_| ConfigError::new(format_args!("{path:?} is not a path"));
                    let path: Uri = path.parse().map_err(wrong)?;
                    self.check_every(every, move |provider| answers_well(provider, path.clone()))
                }
                #[cfg(feature = "grpc")]
                Check::GrpcHealth(service) => self.check_every(every, move |provider| {
                    super::grpc::is_serving(provider, service.clone())
                }),
            };
        }
        let builder = self.completion(Streaming);
        let connect = Connection::connector(transport.options.finish(transport.name)?);
        let cluster = match transport.providers {
            Providers::List(list) => builder.build(Edit::reconcile(list, &connect), None)?,
            Providers::Source(source) => {
                builder.build(Vec::new(), Some(source(Arc::clone(&connect))?))?
            }
            #[cfg(feature = "config")]
            Providers::Config(config) => {
                let (cluster, reloader) = builder.config_with(*config, Arc::clone(&connect))?;
                let watch = reloader.has_file().then(|| reloader.watch()).transpose()?;
                return Ok(HttpClient {
                    watch: watch.map(Arc::new),
                    ..HttpClient::of(cluster, connect)
                });
            }
        };
        Ok(HttpClient::of(cluster, connect))
    }
}

async fn answers_well(provider: Direct<Connection, Request>, path: Uri) -> bool {
    let mut request = Request::default();
    *request.uri_mut() = path;
    provider
        .call(request)
        .await
        .is_ok_and(|response| response.status().is_success())
}
