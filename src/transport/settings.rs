//! Where the providers are, and how to connect to them.

use std::fmt::{self, Display};
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use tower::discover::Discover;

use super::Request;
use super::connection::Connection;
use super::dial::{Options, parse_name};
use crate::discovery::{Connect, Edit, Resolver, Source, follow_discover, follow_resolver};
use crate::error::{ConfigError, ensure, ensure_span};
use crate::provider::Description;

type MakeSource =
    dyn FnOnce(Connect<Connection>) -> Result<Source<Connection, Request>, ConfigError> + Send;

pub(super) enum Providers {
    List(Vec<Description>),
    Source(Box<MakeSource>),
    #[cfg(feature = "config")]
    Config(Box<crate::config::Config>),
}

pub(super) enum Check {
    Path(String),
    #[cfg(feature = "grpc")]
    GrpcHealth(String),
}

/// Where a client's providers are, and how it connects to them.
///
/// An address is `host:port`. A host name there is resolved anew for each connection.
#[must_use]
pub struct Transport {
    pub(super) providers: Providers,
    pub(super) options: Options,
    pub(super) name: Option<String>,
    pub(super) checks: Vec<(Duration, Check)>,
}

impl Transport {
    /// These providers, each an address or a [`Description`] named by one.
    pub fn addresses<D: Into<Description>>(providers: impl IntoIterator<Item = D>) -> Self {
        Self::of(Providers::List(
            providers.into_iter().map(Into::into).collect(),
        ))
    }

    /// The providers that `discover` announces. In place of a service, each insertion carries an
    /// address or a [`Description`] named by one.
    pub fn discover<D>(discover: D) -> Self
    where
        D: Discover<Service: Into<Description>, Key: Hash + Send, Error: Display> + Send + 'static,
    {
        Self::of(Providers::Source(Box::new(|connect| {
            Ok(follow_discover(discover, move |_, provider| {
                let provider: Description = provider.into();
                (
                    Arc::clone(&provider.name),
                    Edit::Ensure(provider, Arc::clone(&connect)),
                )
            }))
        })))
    }

    /// The providers that `resolver` gives, each named by its address, and its rules.
    pub fn resolver(resolver: impl Resolver<Request>) -> Self {
        Self::of(Providers::Source(Box::new(|connect| {
            Ok(follow_resolver(resolver, connect))
        })))
    }

    /// The providers behind a DNS name: `"host:port"` for its A and AAAA records, a name that
    /// starts with `_` for its SRV records, or a [`Dns`](super::Dns) with more settings.
    #[cfg(feature = "dns")]
    pub fn dns(name: impl Into<super::Dns>) -> Self {
        let dns = name.into();
        Self::of(Providers::Source(Box::new(move |connect| {
            Ok(follow_resolver(dns.resolver()?, connect))
        })))
    }

    /// The providers and the settings of `config`.
    /// If it was loaded from a file, that file is [watched](crate::config::Reloader::watch).
    #[cfg(feature = "config")]
    pub fn config(config: crate::config::Config) -> Self {
        Self::of(Providers::Config(Box::new(config)))
    }

    /// Connects with TLS, and verifies each provider's certificate.
    #[cfg(feature = "tls")]
    pub fn tls(mut self, tls: super::Tls) -> Self {
        self.options.tls = Some(tls);
        self
    }

    /// The service's name, with a port if it should carry one: what certificates must cover, and
    /// the authority of requests that have none. The default is each provider's
    /// [`server_name`](Description::server_name), which DNS sets, or else its address.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// Speaks only HTTP/2, as gRPC does. Otherwise TLS negotiates, and plain text is HTTP/1.1.
    pub fn http2_only(mut self) -> Self {
        self.options.http2_only = true;
        self
    }

    /// The time for connecting, TLS and HTTP/2's greeting together. The default is 5 s.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.options.connect_timeout = timeout;
        self
    }

    /// Pings an HTTP/2 peer that has been silent for `interval`, and hangs up if it does not answer
    /// in `timeout`. The default is 5 minutes and 20 s, and only while calls are open, because
    /// gRPC servers allow no more unless they are told to.
    pub fn keep_alive(mut self, interval: Duration, timeout: Duration) -> Self {
        self.options.keep_alive = Some((interval, timeout));
        self
    }

    /// The longest wait between attempts to connect, which start 50 ms apart and double.
    /// The default is 5 s.
    pub fn max_backoff(mut self, backoff: Duration) -> Self {
        self.options.max_backoff = backoff;
        self
    }

    /// How many HTTP/1.1 connections a provider may have. With all in use it is busy.
    /// The default is 512.
    pub fn max_connections(mut self, connections: usize) -> Self {
        self.options.max_connections = connections;
        self
    }

    /// The longest that a 429 or a 503 with `Retry-After` pauses its provider. The default is 30 s;
    /// zero ignores the header.
    pub fn max_pause(mut self, pause: Duration) -> Self {
        self.options.max_pause = pause;
        self
    }

    /// Gets `path` from each provider at this interval, and wants a 2xx status.
    pub fn check_path(mut self, path: impl Into<String>, every: Duration) -> Self {
        self.checks.push((every, Check::Path(path.into())));
        self
    }

    /// Asks each provider's gRPC health service about `service` at this interval, and wants
    /// `SERVING`. The empty name stands for the whole server.
    #[cfg(feature = "grpc")]
    pub fn check_grpc_health(mut self, service: impl Into<String>, every: Duration) -> Self {
        self.checks.push((every, Check::GrpcHealth(service.into())));
        self
    }

    fn of(providers: Providers) -> Self {
        let options = Options {
            http2_only: false,
            name: None,
            #[cfg(feature = "tls")]
            tls: None,
            connect_timeout: Duration::from_secs(5),
            keep_alive: None,
            max_backoff: Duration::from_secs(5),
            max_connections: 512,
            max_pause: Duration::from_secs(30),
        };
        Self {
            providers,
            options,
            name: None,
            checks: Vec::new(),
        }
    }
}

impl Options {
    pub(super) fn finish(mut self, name: Option<String>) -> Result<Arc<Self>, ConfigError> {
        ensure_span("connect_timeout", self.connect_timeout)?;
        ensure_span("max_backoff", self.max_backoff)?;
        self.keep_alive
            .iter()
            .flat_map(|&(interval, timeout)| [interval, timeout])
            .try_for_each(|span| ensure_span("keep_alive", span))?;
        ensure!(
            self.max_connections > 0,
            "max_connections must be at least 1"
        );
        self.name = name.as_deref().map(parse_name).transpose()?;
        #[cfg(feature = "tls")]
        {
            let protocols: &[_] = if self.http2_only {
                &["h2"]
            } else {
                &["h2", "http/1.1"]
            };
            self.tls = self.tls.map(|tls| tls.offering(protocols));
        }
        Ok(Arc::new(self))
    }
}

impl fmt::Debug for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transport")
            .field("name", &self.name)
            .finish_non_exhaustive()
    }
}
