//! Scripted hyper servers, and shorthand for calling them.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use http::{Request, Response};
use http_body::Frame;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::task::{AbortHandle, JoinSet};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{RootCertStore, ServerConfig};
use tower::BoxError;
use tower_cluster::balance::RoundRobin;
use tower_cluster::transport::{Connection, HttpClient, MemoryConnector, Transport};
use tower_cluster::{Builder, Cluster, ProviderState};

use crate::process::eventually;

pub type Body = UnsyncBoxBody<Bytes, BoxError>;
pub type Reply = Result<Response<Body>, BoxError>;

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub fn text(text: impl Into<Bytes>) -> Body {
    Full::new(text.into()).map_err(Into::into).boxed_unsync()
}

/// A body of undeclared length.
pub fn streamed(frames: impl Stream<Item = Frame<Bytes>> + Send + 'static) -> Body {
    StreamBody::new(frames.map(Ok)).boxed_unsync()
}

/// Speaks HTTP/1.1 and HTTP/2. Dropping it closes every connection at once.
pub struct Server {
    pub address: SocketAddr,
    counts: Arc<Counts>,
    task: AbortHandle,
}

#[derive(Default)]
struct Counts {
    connections: AtomicUsize,
    closed: AtomicUsize,
    requests: AtomicUsize,
}

/// How a [`Server`] behaves.
#[derive(Default)]
pub struct Manner {
    pub tls: Option<ServerConfig>,
    pub max_streams: Option<u32>,
    /// Closes each connection gracefully at this age.
    pub max_age: Option<Duration>,
}

/// Settings that offer HTTP/2 and HTTP/1.1, and want a certificate from `clients` if that is given.
pub fn tls_config(certificate: &str, key: &str, clients: Option<&str>) -> ServerConfig {
    let crypto = Arc::new(aws_lc_rs::default_provider());
    let verifier = clients.map_or_else(WebPkiClientVerifier::no_client_auth, |authority| {
        let mut roots = RootCertStore::empty();
        roots
            .add(PemObject::from_pem_slice(authority.as_bytes()).unwrap())
            .unwrap();
        WebPkiClientVerifier::builder_with_provider(roots.into(), Arc::clone(&crypto))
            .build()
            .unwrap()
    });
    let chain = vec![PemObject::from_pem_slice(certificate.as_bytes()).unwrap()];
    let mut config = ServerConfig::builder_with_provider(crypto)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_client_cert_verifier(verifier)
        .with_single_cert(chain, PemObject::from_pem_slice(key.as_bytes()).unwrap())
        .unwrap();
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    config
}

impl Server {
    pub async fn new<F>(
        handler: impl Fn(Request<Incoming>) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Reply> + Send + 'static,
    {
        Self::at(([127, 0, 0, 1], 0).into(), None, handler).await
    }

    pub async fn saying(name: &'static str) -> Self {
        Self::new(move |_| async move { Ok(Response::new(text(name))) }).await
    }

    /// With `tls`, a certificate and its key, each request gets the TLS server name as a `String` extension.
    pub async fn at<F>(
        address: SocketAddr,
        tls: Option<[&str; 2]>,
        handler: impl Fn(Request<Incoming>) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Reply> + Send + 'static,
    {
        let tls = tls.map(|[certificate, key]| tls_config(certificate, key, None));
        Self::with(
            address,
            Manner {
                tls,
                ..Manner::default()
            },
            handler,
        )
        .await
    }

    pub async fn with<F>(
        address: SocketAddr,
        manner: Manner,
        handler: impl Fn(Request<Incoming>) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Reply> + Send + 'static,
    {
        let listener = TcpListener::bind(address).await.unwrap();
        let address = listener.local_addr().unwrap();
        let streams = tokio_stream::wrappers::TcpListenerStream::new(listener);
        let streams = streams.inspect(|tcp| {
            tcp.iter()
                .for_each(|tcp| tcp.set_nodelay(true).unwrap_or(()))
        });
        Self::on(address, streams, manner, handler)
    }

    /// One that opens no socket, for tests on paused time.
    pub fn in_memory<F>(
        (network, name): (&MemoryConnector, &str),
        manner: Manner,
        handler: impl Fn(Request<Incoming>) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Reply> + Send + 'static,
    {
        Self::on(([0; 4], 0).into(), network.listen(name), manner, handler)
    }

    fn on<F, Io: AsyncRead + AsyncWrite + Send + Unpin + 'static>(
        address: SocketAddr,
        mut streams: impl Stream<Item = std::io::Result<Io>> + Send + Unpin + 'static,
        manner: Manner,
        handler: impl Fn(Request<Incoming>) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Reply> + Send + 'static,
    {
        let acceptor = manner.tls.map(|config| TlsAcceptor::from(Arc::new(config)));
        let mut server = auto::Builder::new(TokioExecutor::new());
        server.http2().max_concurrent_streams(manner.max_streams);
        let counts = Arc::<Counts>::default();
        let counted = Arc::clone(&counts);
        let serve = async move |io: Io| {
            let (io, name): (Box<dyn AnyIo>, _) = match acceptor {
                None => (Box::new(io), String::new()),
                Some(acceptor) => {
                    let tls = acceptor.accept(io).await.ok()?;
                    let name = tls.get_ref().1.server_name().unwrap_or_default().to_owned();
                    (Box::new(tls), name)
                }
            };
            let service = hyper::service::service_fn(move |mut request: Request<Incoming>| {
                counted.requests.fetch_add(1, SeqCst);
                request.extensions_mut().insert(name.clone());
                handler(request)
            });
            let mut serving =
                std::pin::pin!(server.serve_connection_with_upgrades(TokioIo::new(io), service));
            if let Some(age) = manner.max_age {
                tokio::time::timeout(age, serving.as_mut()).await.err()?;
                serving.as_mut().graceful_shutdown();
            }
            serving.await.ok()
        };
        let counted = Arc::clone(&counts);
        let accept = async move {
            let mut connections = JoinSet::new();
            while let Some(Ok(io)) = streams.next().await {
                counted.connections.fetch_add(1, SeqCst);
                while connections.try_join_next().is_some() {}
                let (serve, counted) = (serve.clone(), Arc::clone(&counted));
                connections
                    .spawn(async move { (serve(io).await, counted.closed.fetch_add(1, SeqCst)) });
            }
            connections.join_all().await;
        };
        Self {
            address,
            counts,
            task: tokio::spawn(accept).abort_handle(),
        }
    }

    pub fn connections(&self) -> usize {
        self.counts.connections.load(SeqCst)
    }

    pub fn open_connections(&self) -> usize {
        self.connections() - self.counts.closed.load(SeqCst)
    }

    pub fn requests(&self) -> usize {
        self.counts.requests.load(SeqCst)
    }
}

trait AnyIo: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> AnyIo for T {}

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub fn streams_limited_to(streams: u32) -> Manner {
    Manner {
        max_streams: Some(streams),
        ..Manner::default()
    }
}

pub async fn echo(request: Request<Incoming>) -> Reply {
    Ok(Response::new(text(
        request.into_body().collect().await?.to_bytes(),
    )))
}

/// One byte, and then silence.
pub fn endless() -> Body {
    streamed(
        futures_util::stream::iter([Frame::data("x".into())])
            .chain(futures_util::stream::pending()),
    )
}

pub fn at(path: &str) -> Request<Body> {
    Request::get(path).body(text("")).unwrap()
}

/// How many attempts have counted against any provider.
pub fn failed(client: &HttpClient) -> u64 {
    (client.cluster().status().providers.iter())
        .map(|provider| provider.failed)
        .sum()
}

impl Drop for Server {
    fn drop(&mut self) {
        self.task.abort();
    }
}

pub fn in_rotation() -> Builder<Connection, tower_cluster::transport::Request> {
    Cluster::builder().balance(RoundRobin::new())
}

/// HTTP/1.1, then HTTP/2.
pub const PROTOCOLS: [fn(Transport) -> Transport; 2] =
    [|transport| transport, Transport::http2_only];

pub fn to(servers: &[&Server]) -> Transport {
    Transport::addresses(servers.iter().map(|server| server.address))
}

pub fn state_of(client: &HttpClient, address: SocketAddr) -> ProviderState {
    client
        .cluster()
        .status()
        .provider(&address.to_string())
        .unwrap()
        .state
}

pub async fn until_ready(client: &HttpClient, providers: usize) {
    let ready = || {
        client
            .cluster()
            .status()
            .providers
            .iter()
            .filter(|provider| provider.state == ProviderState::Ready)
            .count()
    };
    eventually("the providers are ready", async || ready() == providers).await;
}

pub async fn fetch(client: &HttpClient, request: Request<Body>) -> Result<String, BoxError> {
    Ok(String::from_utf8(
        client
            .send(request)
            .await?
            .into_body()
            .collect()
            .await?
            .to_bytes()
            .to_vec(),
    )?)
}

pub async fn get(client: &HttpClient) -> Result<String, BoxError> {
    fetch(client, Request::default()).await
}

/// The bodies of `count` replies, sorted and joined.
pub async fn answers(client: &HttpClient, count: usize) -> String {
    let mut bodies = Vec::new();
    for _ in 0..count {
        bodies.push(get(client).await.unwrap());
    }
    bodies.sort();
    bodies.concat()
}
