//! The HTTP client, on which the gRPC one is built.

use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::Response;
use http_body::Body;
use tower::{BoxError, Service};

use super::Request;
use super::body::{RequestBody, ResponseBody};
use super::connection::{Connection, ConnectionFuture};
use super::factory::{Author, Factory};
use super::outcome::{LIMIT_SHED, is_native_grpc, of_error, of_head};
use super::request::{call_options, copy};
use super::settings::{Providers, Transport};
use crate::cluster::{
    Builder, Cluster, Completion, FailBack, FailBackService, Handle, Protocol, ResponseFuture,
    to_each,
};
use crate::discovery::{Connect, Edit, Update};
use crate::error::{ConfigError, Error, TransportError, UpdateError};
use crate::policy::Failover;
use crate::provider::connection::Section;
use crate::provider::{Description, InFlight};
use crate::sync::Lock;
use crate::verdict::Verdict;

/// How long a client's first calls wait for discovery's first answer, as they do for a connection.
const FIRST_LIST_WAIT: Duration = Duration::from_secs(5);

/// The [`Completion`] of the HTTP and gRPC clients: a call is over when its response's body is.
#[derive(Clone, Copy, Debug)]
pub struct Streaming;

impl Completion<Response<ResponseBody>> for Streaming {
    type Output = Response<ResponseBody>;

    fn track(&self, call: InFlight, response: Response<ResponseBody>) -> Self::Output {
        let (mut head, mut body) = response.into_parts();
        head.extensions.insert(call.answered_by());
        // A server that passes this response on may have acted, so the mark goes no further.
        head.headers.remove(LIMIT_SHED);
        body.track(call, &head.headers);
        Response::from_parts(head, body)
    }
}

/// The future of an [`HttpClient`].
pub type HttpFuture = ResponseFuture<Connection, Request, Streaming>;

type Reply = Result<Response<ResponseBody>, Error<TransportError>>;

/// Sends HTTP/1.1 and HTTP/2 requests to a cluster. A request needs only its path, and each response
/// has an [`AnsweredBy`](crate::AnsweredBy) among its extensions. Made by [`Builder::http`].
#[derive(Clone)]
pub struct HttpClient {
    cluster: Cluster<Connection, Request, Streaming>,
    connect: Connect<Connection>,
    section: Section,
    #[cfg(feature = "config")]
    watch: Option<Arc<crate::config::Watch>>,
}

impl HttpClient {
    /// [`Cluster::builder`] with its types filled in, so that closures need no annotations.
    ///
    /// ```
    /// use tower_cluster::transport::{HttpClient, HttpPolicy};
    ///
    /// let builder = HttpClient::builder()
    ///     .cost(|request| if request.method() == "POST" { 5 } else { 1 })
    ///     .for_methods(["/search"], HttpPolicy::new().priority(|request| request.headers().len() as u8));
    /// ```
    pub fn builder() -> Builder<Connection, Request> {
        Cluster::builder()
    }

    /// Sends a request. [`CallOptions`](crate::CallOptions) among its extensions apply to it.
    pub fn send(
        &self,
        request: http::Request<impl Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static>,
    ) -> HttpFuture {
        self.send_to(None, request.map(RequestBody::new))
    }

    pub(super) fn send_to(&self, only: Option<u64>, request: Request) -> HttpFuture {
        let options = call_options(&request);
        (self.cluster).send_to(only, request.map(RequestBody::read_if_ready), &options)
    }

    /// Sends a request to every provider, as [`Cluster::broadcast`] does. Its body is its bytes.
    pub fn broadcast<B: Into<Bytes>>(
        &self,
        request: http::Request<B>,
    ) -> impl Future<Output = Vec<(String, Reply)>> + use<B> {
        let request = request.map(Into::<Bytes>::into);
        let copy = || request.clone().map(RequestBody::from);
        to_each(self.cluster.routed(&copy()), |provider| {
            self.send_to(Some(provider), copy())
        })
    }

    /// A service that queues the calls that fail, as [`Cluster::fail_back`] does. Give it
    /// `request.map(RequestBody::new)`. A body that [cannot be replayed](Failover::http) is not queued.
    pub fn fail_back(
        &self,
        settings: FailBack<Request, TransportError>,
    ) -> Result<FailBackService<Connection, Request, Streaming>, ConfigError> {
        let protocol = Protocol {
            copy,
            options: call_options,
            drain: |response: Response<ResponseBody>| Box::pin(response.into_body().drain()),
        };
        FailBackService::new(self.cluster.clone(), settings, protocol)
    }

    /// Adds a provider by its address. One that is there keeps its connections, unless its address
    /// or connection settings have changed.
    pub async fn insert(&self, provider: impl Into<Description>) -> Result<(), UpdateError> {
        let edit = Edit::Ensure(self.describe(provider), Arc::clone(&self.connect));
        self.handle().apply(Update::new().edit(edit)).await
    }

    /// Replaces the whole set of providers at once. Those that stay keep their connections, and the
    /// calls in flight of those that leave finish.
    pub async fn replace<D: Into<Description>>(
        &self,
        providers: impl IntoIterator<Item = D>,
    ) -> Result<(), UpdateError> {
        let providers = providers
            .into_iter()
            .map(|own| self.describe(own))
            .collect();
        let edits = Edit::reconcile(providers, &self.connect).into_iter();
        (self.handle().apply(edits.fold(Update::new(), Update::edit))).await
    }

    /// A provider that is added by hand connects as those of the client's file do.
    fn describe(&self, provider: impl Into<Description>) -> Description {
        provider.into().over(self.section.locked().as_ref())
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
        self.client(transport, false)
    }

    pub(super) fn client(
        mut self,
        transport: Transport,
        is_grpc: bool,
    ) -> Result<HttpClient, ConfigError> {
        if self.call_policy().failover.is_none() {
            self = self.failover(Failover::http());
        }
        let of_file = self.connection().take().unwrap_or_default();
        let builder = self
            .classify_first(classify)
            .edit_attempt(|request, attempt| request.body_mut().terms = attempt.into())
            .upload_of(ConnectionFuture::upload)
            .completion(Streaming);
        let factory = Factory::new(transport.settings.under(&of_file), is_grpc)?;
        let (connect, section) = (factory.connect(Author::User), Section::default());
        #[cfg(feature = "config")]
        let mut watch = None;
        let cluster = match transport.providers {
            Providers::List(list) => builder.build(Edit::reconcile(list, &connect), None)?,
            Providers::Source(source) => {
                let source = source(factory.connect(Author::Discovery))?;
                (builder.first_list_wait(FIRST_LIST_WAIT)).build(Vec::new(), Some(source))?
            }
            #[cfg(feature = "config")]
            Providers::Config(config) => {
                let builder = builder.first_list_wait(FIRST_LIST_WAIT);
                let (cluster, reloader) = builder.config_with(
                    *config,
                    Arc::clone(&connect),
                    Some(Arc::clone(&section)),
                )?;
                if reloader.has_file() {
                    watch = Some(Arc::new(reloader.watch()?));
                }
                cluster
            }
        };
        Ok(HttpClient {
            cluster,
            connect,
            section,
            #[cfg(feature = "config")]
            watch,
        })
    }
}

fn classify(result: &Result<Response<ResponseBody>, TransportError>) -> Verdict {
    result.as_ref().map_or_else(of_error, |response| {
        let (body, headers) = (response.body(), response.headers());
        let lacks_status =
            body.awaits_grpc_status && (!is_native_grpc(headers) || body.is_end_stream());
        of_head(response, lacks_status, body.max_pause)
    })
}
