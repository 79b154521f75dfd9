//! The settings of connections, for a whole client or for one provider.

use std::fmt;
use std::sync::Arc;

use crate::provider::Description;
use crate::provider::connection::{ConnectionSettings, Opaque};
use crate::tagged::Tagged;

/// The setters that `Transport` and `ConnectionOptions` share. The type must have a field
/// `settings: ConnectionSettings`.
macro_rules! connection_setters {
    () => {
        /// Connects with TLS, and verifies the provider's certificate. The default is TLS with the
        /// system's authorities for an `https` address, and plain text for any other.
        #[cfg(feature = "tls")]
        pub fn tls(mut self, tls: $crate::transport::Tls) -> Self {
            let tls = $crate::transport::options::opaque(tls.clone()).made_from(tls);
            self.settings.security = Some($crate::provider::connection::Security::Custom(tls));
            self
        }

        /// The service's name, with a port if it should carry one: what certificates must cover, and
        /// the authority of requests that have none. The default is the provider's
        /// [`server_name`](crate::Description::server_name), which DNS sets, or else its address.
        pub fn name(mut self, name: impl Into<String>) -> Self {
            self.settings.server_name = Some(name.into());
            self
        }

        /// Sets a header on every request and check, in place of the caller's. Its value is marked
        /// as sensitive, and shows in no error or `Debug` output.
        pub fn header(mut self, name: impl AsRef<str>, value: impl Into<String>) -> Self {
            let name = name.as_ref().to_ascii_lowercase();
            self.settings.headers.insert(name, value.into());
            self
        }

        /// Speaks only HTTP/2, as gRPC does. Otherwise TLS negotiates, and plain text is HTTP/1.1.
        pub fn http2_only(mut self) -> Self {
            self.settings.protocol = Some($crate::provider::connection::Protocol::Http2);
            self
        }

        /// Speaks only HTTP/1.1, even if TLS could negotiate HTTP/2.
        pub fn http1_only(mut self) -> Self {
            self.settings.protocol = Some($crate::provider::connection::Protocol::Http1);
            self
        }

        /// Where byte streams come from. The default is TCP, or a Unix socket for a `unix:` address.
        pub fn connector(mut self, connector: impl $crate::transport::Connector) -> Self {
            let connector: std::sync::Arc<dyn $crate::transport::connector::AnyConnector> =
                std::sync::Arc::new(connector);
            self.settings.connector = Some($crate::transport::options::opaque(connector));
            self
        }

        /// Wraps each attempt and check, inside any layer given before. It sees the request's whole
        /// URI and the provider's headers, so it can sign them.
        pub fn layer<L, B>(mut self, layer: L) -> Self
        where
            L: tower::Layer<$crate::transport::Sender> + Send + Sync + 'static,
            L::Service: tower::Service<
                    $crate::transport::Request,
                    Response = http::Response<B>,
                    Error: Into<tower::BoxError>,
                    Future: Send,
                > + Clone
                + Send
                + Sync
                + 'static,
            B: http_body::Body<Data = bytes::Bytes, Error: Into<tower::BoxError>> + Send + 'static,
        {
            let layer = $crate::transport::layer::AnyLayer::new(layer);
            self.settings
                .layers
                .push($crate::transport::options::opaque(layer));
            self
        }

        /// The time for connecting, TLS and HTTP/2's greeting together. The default is 5 s.
        pub fn connect_timeout(mut self, timeout: std::time::Duration) -> Self {
            self.settings.connect_timeout = Some(timeout);
            self
        }

        /// Pings an HTTP/2 peer that has been silent for `interval`, and hangs up if it does not
        /// answer in `timeout`. Dead peers are found without it; set it to keep a proxy from closing
        /// quiet connections. The interval doubles whenever a gRPC server says `too_many_pings`.
        pub fn keep_alive(
            mut self,
            interval: std::time::Duration,
            timeout: std::time::Duration,
        ) -> Self {
            self.settings.keep_alive = Some((interval, timeout));
            self
        }

        /// The longest wait between attempts to connect, which start 50 ms apart and double.
        /// The default is 5 s.
        pub fn max_backoff(mut self, backoff: std::time::Duration) -> Self {
            self.settings.max_backoff = Some(backoff);
            self
        }

        /// How many connections to one provider may take calls. With all of them full it is busy.
        /// The default is 512 for HTTP/1.1, and 64 for HTTP/2.
        pub fn max_connections(mut self, connections: usize) -> Self {
            self.settings.max_connections = Some(connections);
            self
        }

        /// Closes a connection that has had no call for this long, unless it is a provider's last
        /// one of HTTP/2. The default is 30 s, or less for a server that is seen to close sooner.
        pub fn max_idle(mut self, idle: std::time::Duration) -> Self {
            self.settings.max_idle = Some(idle);
            self
        }

        /// The longest that a 429 or a 503 with `Retry-After` pauses its provider. The default is
        /// 30 s; zero ignores the header.
        pub fn max_pause(mut self, pause: std::time::Duration) -> Self {
            self.settings.max_pause = Some(pause);
            self
        }

        /// The most bytes of one HTTP/2 response that are held until they are read. The default is
        /// 2 MiB. Raise it for large downloads from far away, and lower it for many slow readers.
        pub fn stream_window(mut self, bytes: u32) -> Self {
            self.settings.stream_window = Some(bytes);
            self
        }

        /// The most bytes in a response's headers. The default is 256 KiB.
        pub fn max_header_bytes(mut self, bytes: u32) -> Self {
            self.settings.max_header_bytes = Some(bytes);
            self
        }

        /// The most fields in a response's headers. The default is 1,000.
        pub fn max_headers(mut self, fields: u32) -> Self {
            self.settings.max_headers = Some(fields);
            self
        }

        /// Gets `path`, under any base path, at this interval, and wants a 2xx status. A provider
        /// that fails twice in a row is down until it passes.
        pub fn check_path(mut self, path: impl Into<String>, every: std::time::Duration) -> Self {
            let check = $crate::provider::connection::Check::Path(path.into());
            self.settings.checks.push((check, every));
            self
        }

        /// Asks the gRPC health service about `service` at this interval, and wants `SERVING`. The
        /// empty name stands for the whole server. A server with no such service passes (gRFC A17).
        #[cfg(feature = "grpc")]
        pub fn check_grpc_health(
            mut self,
            service: impl Into<String>,
            every: std::time::Duration,
        ) -> Self {
            let check = $crate::provider::connection::Check::GrpcHealth(service.into());
            self.settings.checks.push((check, every));
            self
        }
    };
}
pub(super) use connection_setters;

pub(super) fn opaque(value: impl Send + Sync + 'static) -> Opaque {
    Tagged::new(Arc::new(value))
}

/// One provider's own connection settings. They lie over the [`Transport`](super::Transport)'s:
/// headers and layers add to those, and the rest replace them.
///
/// A provider whose options change is connected anew, and its calls in flight finish. Connectors and
/// layers are equal only to their clones, so a resolver should clone options and not build them again.
///
/// ```
/// use tower_cluster::{Description, transport::ConnectionOptions};
///
/// let second_key = Description::new("models-2")
///     .address("https://models.example.com/v1")
///     .connection(ConnectionOptions::new().header("authorization", "Bearer key-2"));
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct ConnectionOptions {
    settings: ConnectionSettings,
}

impl ConnectionOptions {
    /// Nothing set yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Connects without TLS, whatever the client's other providers use.
    pub fn plain_text(mut self) -> Self {
        self.settings.security = Some(crate::provider::connection::Security::PlainText);
        self
    }

    connection_setters!();
}

impl fmt::Debug for ConnectionOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConnectionOptions")
            .field("headers", &self.settings.headers.keys())
            .finish_non_exhaustive()
    }
}

/// # HTTP and gRPC
impl Description {
    /// Its own TLS, headers, layers and other connection settings, over any that it has.
    #[must_use]
    pub fn connection(mut self, options: ConnectionOptions) -> Self {
        let earlier = self.connection.take().unwrap_or_default();
        self.connection = Some(Arc::new(earlier.under(&options.settings)));
        self
    }
}
