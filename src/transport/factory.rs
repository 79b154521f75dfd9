//! From a provider's description and the client's settings to its [`Connection`].

use std::sync::Arc;

use http::uri::Scheme;

use super::check::validate_check;
use super::connection::Connection;
use super::destination::Destination;
use super::dial::Dialer;
use super::origin::parse_name;
use super::tls::TlsCache;
use crate::discovery::Connect;
use crate::error::{ConfigError, ensure};
use crate::provider::Description;
use crate::provider::connection::{ConnectionSettings, Protocol, Security};

pub(super) struct Factory {
    defaults: ConnectionSettings,
    is_grpc: bool,
    tls: TlsCache,
}

/// Who gave a provider's address.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Author {
    /// Code or a file. Their `http://` means plain text.
    User,
    /// A registry, which must not be able to turn TLS off.
    Discovery,
}

impl Factory {
    pub(super) fn new(
        defaults: ConnectionSettings,
        is_grpc: bool,
    ) -> Result<Arc<Self>, ConfigError> {
        let tls = TlsCache::default();
        let this = Self {
            defaults,
            is_grpc,
            tls,
        };
        this.validate(&this.defaults)?;
        Ok(Arc::new(this))
    }

    pub(super) fn connect(self: &Arc<Self>, author: Author) -> Connect<Connection> {
        let this = Arc::clone(self);
        Arc::new(move |provider| {
            let connection = this.connection(provider, author);
            connection.map_err(|error| error.within(format_args!("provider {:?}", provider.name())))
        })
    }

    fn validate(&self, settings: &ConnectionSettings) -> Result<(), ConfigError> {
        settings.validate()?;
        ensure!(
            !self.is_grpc || settings.protocol != Some(Protocol::Http1),
            "gRPC needs HTTP/2, so it cannot be limited to HTTP/1.1"
        );
        settings
            .server_name
            .as_deref()
            .map(parse_name)
            .transpose()?;
        (settings.checks.iter()).try_for_each(|(check, _)| validate_check(check))
    }

    /// Starts connecting, and gives the description the switch by which it is declared down.
    fn connection(
        &self,
        provider: &mut Description,
        author: Author,
    ) -> Result<Connection, ConfigError> {
        let own = provider.connection.clone().unwrap_or_default();
        let mut settings = self.defaults.under(&own);
        self.validate(&settings)?;
        if self.is_grpc {
            settings.protocol = Some(Protocol::Http2);
        }
        let destination = Destination::new(provider, settings.connector.is_some())?;
        let security = match (destination.scheme.as_ref(), settings.security.take()) {
            (Some(scheme), Some(Security::PlainText)) if *scheme == Scheme::HTTPS => {
                return Err(ConfigError::new(
                    "its address is https, and TLS is turned off",
                ));
            }
            (Some(scheme), None) if *scheme == Scheme::HTTPS => Some(Security::Tls {
                authorities: None,
                identity: None,
            }),
            (_, None | Some(Security::PlainText)) => None,
            (Some(scheme), _) if *scheme == Scheme::HTTP => {
                ensure!(
                    author == Author::User,
                    "its address is http, and the client has TLS; give it `ConnectionOptions::plain_text`"
                );
                None
            }
            (_, security) => security,
        };
        let tls = security
            .map(|security| self.tls.get(security))
            .transpose()?;
        let dialer = Dialer::new(destination, &settings, tls)?;
        let switch = provider.switch.get_or_insert_default().clone();
        Ok(Connection::new(dialer, switch, settings))
    }
}
