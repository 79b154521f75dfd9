//! Opening one byte stream to a provider: its connector, then TLS.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tower::BoxError;

use super::connector::{AnyConnector, BoxIo, TcpConnector};
use super::destination::Destination;
use super::origin::Origin;
use super::tls::Tls;
use crate::error::ConfigError;
use crate::provider::connection::{ConnectionSettings, Protocol};
use crate::verdict::MAX_PAUSE;

/// One provider's settings, with the defaults filled in.
pub(super) struct Dialer {
    pub(super) provider: Arc<str>,
    pub(super) origin: Origin,
    pub(super) protocol: Option<Protocol>,
    pub(super) connect_timeout: Duration,
    pub(super) keep_alive: Option<(Duration, Duration)>,
    pub(super) max_backoff: Duration,
    pub(super) max_http1_connections: usize,
    pub(super) max_http2_connections: usize,
    pub(super) max_idle: Duration,
    pub(super) max_pause: Duration,
    pub(super) stream_window: u32,
    pub(super) max_header_bytes: u32,
    pub(super) max_headers: u32,
    destination: Destination,
    connector: Arc<dyn AnyConnector>,
    tls: Option<Tls>,
}

impl Dialer {
    pub(super) fn new(
        destination: Destination,
        settings: &ConnectionSettings,
        tls: Option<Tls>,
    ) -> Result<Self, ConfigError> {
        let own = settings
            .connector
            .as_ref()
            .and_then(|own| own.downcast_ref());
        let connector: Arc<dyn AnyConnector> = match (own, destination.socket_path()) {
            (Some(own), _) => Arc::clone(own),
            (None, None) => Arc::new(TcpConnector),
            #[cfg(unix)]
            (None, Some(_)) => Arc::new(super::UnixConnector),
            #[cfg(not(unix))]
            (None, Some(_)) => return Err(ConfigError::new("this system has no Unix sockets")),
        };
        Ok(Self {
            provider: Arc::clone(&destination.provider().name),
            origin: Origin::new(&destination, settings, tls.is_some())?,
            protocol: settings.protocol,
            connect_timeout: settings.connect_timeout.unwrap_or(Duration::from_secs(5)),
            keep_alive: settings.keep_alive,
            max_backoff: settings.max_backoff.unwrap_or(Duration::from_secs(5)),
            max_http1_connections: settings.max_connections.unwrap_or(512),
            max_http2_connections: settings.max_connections.unwrap_or(64),
            max_idle: settings.max_idle.unwrap_or(Duration::from_secs(30)),
            max_pause: settings.max_pause.unwrap_or(MAX_PAUSE),
            stream_window: settings.stream_window.unwrap_or(2 << 20),
            max_header_bytes: settings.max_header_bytes.unwrap_or(256 << 10),
            max_headers: settings.max_headers.unwrap_or(1000),
            destination,
            connector,
            tls,
        })
    }

    /// A stream for the `wanted` protocol, or else for the one that TLS negotiates.
    pub(super) async fn open(
        &self,
        wanted: Option<Protocol>,
    ) -> Result<(BoxIo, Protocol), BoxError> {
        let opening = AssertUnwindSafe(self.connector.open(self.destination.clone()));
        let stream = opening
            .catch_unwind()
            .await
            .map_err(|_| "the connector panicked")??;
        match &self.tls {
            #[cfg(feature = "tls")]
            Some(tls) => {
                tls.connect(self.origin.authority.host(), wanted, stream)
                    .await
            }
            _ => Ok((stream, wanted.unwrap_or(Protocol::Http1))),
        }
    }

    /// Gives connecting, TLS and a handshake together the `connect_timeout`.
    pub(super) async fn in_time<T>(
        &self,
        connecting: impl Future<Output = Result<T, BoxError>>,
    ) -> Result<T, BoxError> {
        let limit = self.connect_timeout;
        let result = tokio::time::timeout(limit, connecting).await;
        result.map_err(|_| format!("no connection within {limit:?}"))?
    }
}
