//! From a provider's description and the client's settings to its [`Connection`].

use std::sync::Arc;

use http::uri::Scheme;

use super::check::validate_check;
use super::connection::Connection;
use super::destination::Destination;
use super::dial::Dialer;
#[cfg(not(feature = "tls"))]
use super::dial::Tls;
use super::origin::parse_name;
#[cfg(feature = "tls")]
use super::tls::Tls;
use crate::discovery::Connect;
use crate::error::{ConfigError, ensure};
use crate::provider::Description;
use crate::provider::connection::{ConnectionSettings, Protocol, Security};
use crate::sync::{Lock, Mutex};

/// Reading the system's authorities takes milliseconds, so providers share the latest results.
const CACHED_TLS: usize = 8;

pub(super) struct Factory {
    defaults: ConnectionSettings,
    is_grpc: bool,
    tls: Mutex<Vec<(Security, Tls)>>,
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
        let tls = Mutex::default();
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
        let tls = security.map(|security| self.tls(security)).transpose()?;
        let dialer = Dialer::new(destination, &settings, tls)?;
        let switch = provider.switch.get_or_insert_default().clone();
        Ok(Connection::new(dialer, switch, settings))
    }

    fn tls(&self, security: Security) -> Result<Tls, ConfigError> {
        let mut cache = self.tls.locked();
        if let Some((_, tls)) = cache.iter().find(|(known, _)| *known == security) {
            return Ok(Tls::clone(tls));
        }
        let tls = make_tls(&security)?;
        cache.insert(0, (security, Tls::clone(&tls)));
        cache.truncate(CACHED_TLS);
        Ok(tls)
    }
}

#[cfg(feature = "tls")]
fn make_tls(security: &Security) -> Result<Tls, ConfigError> {
    match security {
        Security::Custom(own) => own.downcast_ref().cloned().map_or_else(Tls::new, Ok),
        Security::Tls {
            authorities,
            identity,
        } => {
            let tls = (authorities.as_ref())
                .map_or_else(Tls::new, |pem| Tls::trusting(pem.as_bytes()))?;
            match identity {
                Some([chain, key]) => tls.client_certificate_files(chain, key),
                None => Ok(tls),
            }
        }
        Security::PlainText => Tls::new(),
    }
}

#[cfg(not(feature = "tls"))]
fn make_tls(_: &Security) -> Result<Tls, ConfigError> {
    Err(ConfigError::new("TLS needs the `tls` feature"))
}
