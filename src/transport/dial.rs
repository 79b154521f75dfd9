//! Opening one connection to a provider, and sending on it.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{Either, select};
use http::header::HOST;
use http::uri::{Authority, PathAndQuery, Scheme};
use http::{HeaderValue, Response, Uri, Version};
use hyper::body::Incoming;
use hyper::client::conn::{TrySendError, http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tower::BoxError;

use super::Request;
use super::body::RequestBody;
use super::wire::Wire;
use crate::error::{ConfigError, ensure};
use crate::provider::Description;

/// How connections are made, the same for every provider.
#[derive(Clone, Debug)]
pub(super) struct Options {
    pub(super) http2_only: bool,
    pub(super) name: Option<Authority>,
    #[cfg(feature = "tls")]
    pub(super) tls: Option<super::Tls>,
    pub(super) connect_timeout: Duration,
    pub(super) keep_alive: Option<(Duration, Duration)>,
    pub(super) max_backoff: Duration,
    pub(super) max_connections: usize,
    pub(super) max_pause: Duration,
}

impl Options {
    fn scheme(&self) -> Scheme {
        #[cfg(feature = "tls")]
        if self.tls.is_some() {
            return Scheme::HTTPS;
        }
        Scheme::HTTP
    }

    /// Reads `host:port`, or a URL with no path whose scheme agrees with the TLS setting.
    fn address(&self, text: &str) -> Result<Authority, ConfigError> {
        let wrong = || {
            ConfigError::new(format_args!(
                "expected an address such as \"10.0.0.7:443\", not {:?}",
                (text.rsplit_once('@')).map_or(text.to_owned(), |(_, host)| format!("***@{host}"))
            ))
        };
        let uri: Uri = text.parse().map_err(|_| wrong())?;
        let authority = uri
            .authority()
            .filter(|authority| !authority.as_str().contains('@') && !authority.host().is_empty());
        let authority = authority
            .filter(|_| {
                uri.path_and_query()
                    .is_none_or(|path| matches!(path.as_str(), "" | "/"))
            })
            .ok_or_else(wrong)?;
        let is_secure = self.scheme() == Scheme::HTTPS;
        ensure!(
            uri.scheme().is_none_or(|scheme| *scheme == self.scheme()),
            "the address {text:?} does not fit a transport {} TLS",
            if is_secure { "with" } else { "without" }
        );
        match (authority.port_u16(), uri.scheme()) {
            (Some(_), _) => Ok(authority.clone()),
            (None, Some(_)) => format!("{authority}:{}", if is_secure { 443 } else { 80 })
                .parse()
                .map_err(|_| wrong()),
            (None, None) => Err(wrong()),
        }
    }
}

pub(super) fn parse_name(name: &str) -> Result<Authority, ConfigError> {
    (name.parse()).map_err(|_| ConfigError::new(format_args!("{name:?} is not a host name")))
}

/// Where one provider is, and what its requests call it.
pub(super) struct Dialer {
    pub(super) options: Arc<Options>,
    address: Authority,
    authority: Authority,
    host_header: Option<HeaderValue>,
    /// Told whenever a connection closes.
    pub(super) closed: Arc<Notify>,
}

pub(super) enum Sender {
    Http1(http1::SendRequest<RequestBody>),
    Http2(http2::SendRequest<RequestBody>),
}

impl Sender {
    pub(super) fn is_closed(&self) -> bool {
        match self {
            Self::Http1(sender) => sender.is_closed(),
            Self::Http2(sender) => sender.is_closed(),
        }
    }

    pub(super) fn is_ready(&self) -> bool {
        match self {
            Self::Http1(sender) => sender.is_ready(),
            Self::Http2(sender) => sender.is_ready(),
        }
    }
}

impl Dialer {
    pub(super) fn new(provider: &Description, options: &Arc<Options>) -> Result<Self, ConfigError> {
        let address = options.address(provider.name())?;
        let own = provider.get_server_name().map(parse_name).transpose()?;
        let authority = options.name.clone().or(own).unwrap_or(address.clone());
        let host_header = authority.as_str().parse().ok();
        Ok(Self {
            options: Arc::clone(options),
            address,
            authority,
            host_header,
            closed: Arc::default(),
        })
    }

    pub(super) async fn dial(&self) -> Result<Sender, BoxError> {
        let limit = self.options.connect_timeout;
        tokio::time::timeout(limit, self.connect())
            .await
            .map_err(|_| format!("no connection within {limit:?}"))?
    }

    async fn connect(&self) -> Result<Sender, BoxError> {
        let tcp = TcpStream::connect(self.address.as_str()).await?;
        tcp.set_nodelay(true)?;
        #[cfg(feature = "tls")]
        if let Some(tls) = &self.options.tls {
            let (stream, chose_http2) = tls.connect(self.authority.host(), tcp).await?;
            return self
                .handshake(stream, chose_http2 || self.options.http2_only)
                .await;
        }
        self.handshake(tcp, self.options.http2_only).await
    }

    async fn handshake(
        &self,
        io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        is_http2: bool,
    ) -> Result<Sender, BoxError> {
        if !is_http2 {
            let (mut sender, connection) = http1::handshake(TokioIo::new(io)).await?;
            self.run(connection.with_upgrades());
            sender.ready().await?;
            return Ok(Sender::Http1(sender));
        }
        // gRPC servers may hang up on a client that pings more often than every five minutes.
        let (interval, timeout) = self
            .options
            .keep_alive
            .unwrap_or((Duration::from_secs(300), Duration::from_secs(20)));
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder
            .timer(TokioTimer::new())
            .keep_alive_interval(interval)
            .keep_alive_timeout(timeout);
        builder.keep_alive_while_idle(self.options.keep_alive.is_some());
        let (wire, greeting) = Wire::new(io);
        let (sender, mut connection) = builder.handshake(TokioIo::new(wire)).await?;
        // hyper does not wait to hear from the peer, and the kernel of a frozen one still accepts.
        match select(greeting, &mut connection).await {
            Either::Left((Ok(true), _)) => {}
            Either::Left((Ok(false), _)) => return Err("the peer does not speak HTTP/2".into()),
            _ => return Err("the peer closed the connection without speaking HTTP/2".into()),
        }
        self.run(connection);
        Ok(Sender::Http2(sender))
    }

    fn run(&self, connection: impl Future + Send + 'static) {
        let closed = Arc::clone(&self.closed);
        tokio::spawn(async move {
            // Its error reaches the requests that it concerns.
            drop(connection.await);
            closed.notify_one();
        });
    }

    /// Addresses the request as the sender's protocol wants, and sends it. A request that names
    /// its own authority, as a proxied one does, keeps it.
    pub(super) fn send(
        &self,
        sender: &mut Sender,
        mut request: Request,
    ) -> impl Future<Output = Result<Response<Incoming>, TrySendError<Request>>> + use<> {
        let mut uri = std::mem::take(request.uri_mut()).into_parts();
        let path = uri
            .path_and_query
            .take()
            .filter(|path| !path.as_str().is_empty())
            .unwrap_or(PathAndQuery::from_static("/"));
        match sender {
            Sender::Http1(sender) => {
                let own = uri
                    .authority
                    .and_then(|authority| authority.as_str().parse().ok());
                if let Some(host) = own.or_else(|| self.host_header.clone()) {
                    request.headers_mut().entry(HOST).or_insert(host);
                }
                (*request.uri_mut(), *request.version_mut()) = (path.into(), Version::HTTP_11);
                Either::Left(sender.try_send_request(request))
            }
            Sender::Http2(sender) => {
                let host = request
                    .headers_mut()
                    .remove(HOST)
                    .and_then(|host| host.as_bytes().try_into().ok());
                uri.authority = uri
                    .authority
                    .or(host)
                    .or_else(|| Some(self.authority.clone()));
                (uri.scheme, uri.path_and_query) = (Some(self.options.scheme()), Some(path));
                (*request.uri_mut(), *request.version_mut()) =
                    (Uri::from_parts(uri).unwrap_or_default(), Version::HTTP_2);
                Either::Right(sender.try_send_request(request))
            }
        }
    }
}
