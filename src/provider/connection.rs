//! How a provider is to be connected to, as plain data that code or a file can give.

use std::any::Any;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::error::{ConfigError, ensure, ensure_span};
use crate::sync::Mutex;
use crate::tagged::Tagged;

pub(crate) const NEEDS_TRANSPORT: &str = "`connection` applies only to the HTTP and gRPC clients";

/// A value whose type only the transport knows.
pub(crate) type Opaque = Tagged<dyn Any + Send + Sync>;

/// What is `None` comes from the layer below, and at last from the transport's defaults.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct ConnectionSettings {
    pub(crate) protocol: Option<Protocol>,
    pub(crate) security: Option<Security>,
    pub(crate) server_name: Option<String>,
    /// By lower-case name.
    pub(crate) headers: BTreeMap<String, String>,
    pub(crate) connect_timeout: Option<Duration>,
    pub(crate) keep_alive: Option<(Duration, Duration)>,
    pub(crate) max_backoff: Option<Duration>,
    pub(crate) max_connections: Option<usize>,
    pub(crate) max_idle: Option<Duration>,
    pub(crate) max_pause: Option<Duration>,
    pub(crate) stream_window: Option<u32>,
    pub(crate) max_header_bytes: Option<u32>,
    pub(crate) max_headers: Option<u32>,
    pub(crate) checks: Vec<(Check, Duration)>,
    pub(crate) connector: Option<Opaque>,
    /// The outermost first.
    pub(crate) layers: Vec<Opaque>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Protocol {
    Http1,
    Http2,
}

#[derive(Clone, PartialEq)]
pub(crate) enum Security {
    PlainText,
    Tls {
        /// In PEM. `None` trusts what the operating system does.
        authorities: Option<Arc<str>>,
        /// The files of a client certificate and its key.
        identity: Option<[PathBuf; 2]>,
    },
    /// TLS settings that were made in code.
    Custom(Opaque),
}

#[derive(Clone, PartialEq)]
pub(crate) enum Check {
    Path(String),
    GrpcHealth(String),
}

impl ConnectionSettings {
    /// This with `upper` laid over it. Layers add up, and `upper`'s checks replace these.
    pub(crate) fn under(&self, upper: &Self) -> Self {
        let (lower, upper) = (self.clone(), upper.clone());
        Self {
            protocol: upper.protocol.or(lower.protocol),
            security: upper.security.or(lower.security),
            server_name: upper.server_name.or(lower.server_name),
            headers: lower.headers.into_iter().chain(upper.headers).collect(),
            connect_timeout: upper.connect_timeout.or(lower.connect_timeout),
            keep_alive: upper.keep_alive.or(lower.keep_alive),
            max_backoff: upper.max_backoff.or(lower.max_backoff),
            max_connections: upper.max_connections.or(lower.max_connections),
            max_idle: upper.max_idle.or(lower.max_idle),
            max_pause: upper.max_pause.or(lower.max_pause),
            stream_window: upper.stream_window.or(lower.stream_window),
            max_header_bytes: upper.max_header_bytes.or(lower.max_header_bytes),
            max_headers: upper.max_headers.or(lower.max_headers),
            checks: if upper.checks.is_empty() {
                lower.checks
            } else {
                upper.checks
            },
            connector: upper.connector.or(lower.connector),
            layers: [lower.layers, upper.layers].concat(),
        }
    }

    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        let spans = [
            ("connect_timeout", self.connect_timeout),
            ("keep_alive", self.keep_alive.map(|(interval, _)| interval)),
            ("keep_alive", self.keep_alive.map(|(_, timeout)| timeout)),
            ("max_backoff", self.max_backoff),
            ("max_idle", self.max_idle),
        ];
        for (name, span) in spans {
            span.map_or(Ok(()), |span| ensure_span(name, span))?;
        }
        ensure!(
            self.max_connections != Some(0),
            "max_connections must be at least 1"
        );
        for (name, value, least, most) in [
            ("stream_window", self.stream_window, 65_535, 1 << 28),
            ("max_header_bytes", self.max_header_bytes, 8192, 1 << 24),
            ("max_headers", self.max_headers, 1, 10_000),
        ] {
            ensure!(
                value.is_none_or(|value| (least..=most).contains(&value)),
                "{name} must be from {least} to {most}"
            );
        }
        for (name, value) in &self.headers {
            let is_token = |c: char| c.is_ascii_alphanumeric() || "!#$%&'*+-.^_`|~".contains(c);
            // A name with a colon or a space is often a whole header, secret and all.
            let start = name.split(|c| !is_token(c)).next().unwrap_or_default();
            ensure!(
                !name.is_empty() && start == name,
                "the header whose name starts with {start:?} has a character that no name can have"
            );
            ensure!(
                !value.contains(|c: char| c.is_ascii_control() && c != '\t'),
                "the value of the header {name:?} has a line break or another control character"
            );
        }
        for (check, every) in &self.checks {
            ensure_span("the interval of checks", *every)?;
            if let Check::Path(path) = check {
                ensure!(
                    path.chars().all(|c| c.is_ascii_graphic()) && !path.contains("://"),
                    "{path:?} is not a path"
                );
            }
        }
        Ok(())
    }
}

/// The settings that a file gives for all providers, as they now stand.
pub(crate) type Section = Arc<Mutex<Option<Arc<ConnectionSettings>>>>;
