//! Where the providers are, and how to connect to them.

use std::fmt::{self, Display};
use std::hash::Hash;
use std::sync::Arc;

use tower::discover::Discover;

use super::Request;
use super::connection::Connection;
use super::options::connection_setters;
use crate::discovery::{Connect, Edit, Resolver, Source, follow_discover, follow_resolver};
use crate::error::ConfigError;
use crate::provider::Description;
use crate::provider::connection::ConnectionSettings;

type MakeSource =
    dyn FnOnce(Connect<Connection>) -> Result<Source<Connection, Request>, ConfigError> + Send;

pub(super) enum Providers {
    List(Vec<Description>),
    Source(Box<MakeSource>),
    #[cfg(feature = "config")]
    Config(Box<crate::config::Config>),
}

/// Where a client's providers are, and how it connects to them.
///
/// An address is `host:port`, a URL such as `https://shop.test/v1` whose path goes before each
/// request's, or `unix:/run/shop.sock`. Each provider can have [settings of its own](super::ConnectionOptions).
#[must_use]
pub struct Transport {
    pub(super) providers: Providers,
    pub(super) settings: ConnectionSettings,
}

/// # Providers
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

    fn of(providers: Providers) -> Self {
        let settings = ConnectionSettings::default();
        Self {
            providers,
            settings,
        }
    }
}

/// # Connections
impl Transport {
    connection_setters!();
}

impl fmt::Debug for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transport")
            .field("name", &self.settings.server_name)
            .finish_non_exhaustive()
    }
}
