//! Scripted hyper servers, and shorthand for calling them.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body::Frame;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tokio::net::TcpListener;
use tokio::task::{AbortHandle, JoinSet};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tower::BoxError;
use tower_cluster::balance::RoundRobin;
use tower_cluster::transport::{Connection, HttpClient, Transport};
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
pub fn streamed(frames: impl futures_util::Stream<Item = Frame<Bytes>> + Send + 'static) -> Body {
    StreamBody::new(futures_util::StreamExt::map(frames, Ok)).boxed_unsync()
}

/// Speaks HTTP/1.1 and HTTP/2. Dropping it closes every connection at once.
pub struct Server {
    pub address: SocketAddr,
    counts: Arc<[AtomicUsize; 2]>,
    task: AbortHandle,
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
        let acceptor = tls.map(|[certificate, key]| {
            let (chain, key) = (
                PemObject::from_pem_slice(certificate.as_bytes()),
                PemObject::from_pem_slice(key.as_bytes()),
            );
            let mut config =
                ServerConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()))
                    .with_safe_default_protocol_versions()
                    .unwrap()
                    .with_no_client_auth()
                    .with_single_cert(vec![chain.unwrap()], key.unwrap())
                    .unwrap();
            config.alpn_protocols = vec![b"h2".to_vec()];
            TlsAcceptor::from(Arc::new(config))
        });
        let (listener, counts) = (
            TcpListener::bind(address).await.unwrap(),
            Arc::<[AtomicUsize; 2]>::default(),
        );
        let (address, counted) = (listener.local_addr().unwrap(), Arc::clone(&counts));
        let accept = async move {
            let mut connections = JoinSet::new();
            while let Ok((tcp, _)) = listener.accept().await {
                tcp.set_nodelay(true).unwrap();
                counted[0].fetch_add(1, SeqCst);
                while connections.try_join_next().is_some() {}
                let (handler, counted, acceptor) =
                    (handler.clone(), Arc::clone(&counted), acceptor.clone());
                let service = move |name: String| {
                    hyper::service::service_fn(move |mut request: Request<Incoming>| {
                        counted[1].fetch_add(1, SeqCst);
                        request.extensions_mut().insert(name.clone());
                        handler(request)
                    })
                };
                connections.spawn(async move {
                    let server = auto::Builder::new(TokioExecutor::new());
                    let Some(acceptor) = acceptor else {
                        return server
                            .serve_connection(TokioIo::new(tcp), service(String::new()))
                            .await
                            .ok();
                    };
                    let tls = acceptor.accept(tcp).await.ok()?;
                    let service =
                        service(tls.get_ref().1.server_name().unwrap_or_default().to_owned());
                    server
                        .serve_connection(TokioIo::new(tls), service)
                        .await
                        .ok()
                });
            }
        };
        Self {
            address,
            counts,
            task: tokio::spawn(accept).abort_handle(),
        }
    }

    pub fn connections(&self) -> usize {
        self.counts[0].load(SeqCst)
    }

    pub fn requests(&self) -> usize {
        self.counts[1].load(SeqCst)
    }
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
