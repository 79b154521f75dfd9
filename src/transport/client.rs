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
use super::dial::Options;
use super::error::TransportError;
use super::outcome::classify;
use super::settings::{Check, Providers, Transport};
use crate::cluster::{Builder, Cluster, Completion, Direct, Failover, Handle, ResponseFuture};
use crate::directory::{Edit, Update};
use crate::error::{ConfigError, Error, ensure};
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
    options: Arc<Options>,
    #[cfg(feature = "config")]
    watch: Option<Arc<crate::config::Watch>>,
}

impl HttpClient {
    /// Sends a request.
    pub fn send(
        &self,
        request: http::Request<impl Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static>,
    ) -> HttpFuture {
        self.cluster.send(request.map(RequestBody::new))
    }

    /// Adds a provider by its address. One that is there keeps its connections.
    pub async fn insert(&self, provider: impl Into<Description>) -> Result<(), ConfigError> {
        let provider = provider.into();
        self.options.vet(&provider)?;
        let edit = Edit::Ensure(vec![provider], Connection::connector(&self.options));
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

    fn of(cluster: Cluster<Connection, Request, Streaming>, options: Arc<Options>) -> Self {
        Self {
            cluster,
            options,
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
    pub fn http(self, transport: Transport) -> Result<HttpClient, ConfigError> {
        ensure!(
            tokio::runtime::Handle::try_current().is_ok(),
            "a cluster must be built inside a tokio runtime"
        );
        let Transport {
            providers,
            options,
            name,
            check,
        } = transport;
        let mut builder = self
            .or_classify(classify)
            .or_failover(Failover::http)
            .completion(Streaming);
        builder = match check {
            Some((every, Check::Path(path))) => {
                let path: Uri = path
                    .parse()
                    .map_err(|_| ConfigError::new(format_args!("{path:?} is not a path")))?;
                builder.check_every(every, move |provider| answers_well(provider, path.clone()))
            }
            #[cfg(feature = "grpc")]
            Some((every, Check::GrpcHealth(service))) => builder
                .check_every(every, move |provider| {
                    super::grpc::is_serving(provider, service.clone())
                }),
            None => builder,
        };
        #[cfg(feature = "dns")]
        let (options, source) = {
            let dns = providers.dns();
            let options =
                options.finish(name.or_else(|| dns.as_ref().map(super::Dns::service_name)))?;
            let source = dns.map(|dns| dns.source(&options)).transpose()?;
            (options, source)
        };
        #[cfg(not(feature = "dns"))]
        let (options, source) = (options.finish(name)?, None);
        let cluster = match providers {
            Providers::List(list) => {
                list.iter().try_for_each(|provider| options.vet(provider))?;
                let connect = Connection::connector(&options);
                builder
                    .update(|update| update.reconcile_by(list, connect))
                    .build(source)?
            }
            Providers::Discover(source) => builder.build(Some(source(Arc::clone(&options))))?,
            #[cfg(feature = "dns")]
            Providers::Dns(dns) if dns.is_srv() => {
                builder.route(crate::route::Tiers::new()).build(source)?
            }
            #[cfg(feature = "dns")]
            Providers::Dns(_) => builder.build(source)?,
            #[cfg(feature = "config")]
            Providers::Config(config) => return configured(builder, *config, options, source),
        };
        Ok(HttpClient::of(cluster, options))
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

#[cfg(feature = "config")]
fn configured(
    builder: Builder<Connection, Request, Streaming>,
    config: crate::config::Config,
    options: Arc<Options>,
    source: Option<crate::directory::Source<Connection>>,
) -> Result<HttpClient, ConfigError> {
    ensure!(
        config.dns().is_none() || source.is_some(),
        "`dns` in a configuration needs the `dns` feature"
    );
    let vetting = Arc::clone(&options);
    let vet = Arc::new(move |provider: &Description| vetting.vet(provider));
    let (cluster, reloader) =
        builder.config_with(config, Connection::connector(&options), vet, source)?;
    Ok(HttpClient {
        watch: reloader
            .has_file()
            .then(|| reloader.watch())
            .transpose()?
            .map(Arc::new),
        ..HttpClient::of(cluster, options)
    })
}
