//! A provider's address, taken apart.

use std::fmt;
use std::sync::Arc;

use http::Uri;
use http::uri::{Authority, Scheme};

use crate::error::{ConfigError, ensure};
use crate::provider::Description;

/// The provider that a [`Connector`](super::Connector) is to reach.
#[derive(Clone)]
pub struct Destination {
    provider: Arc<Description>,
    pub(super) scheme: Option<Scheme>,
    pub(super) authority: Authority,
    /// With a leading slash and no trailing one, or empty.
    pub(super) base_path: Arc<str>,
}

impl Destination {
    /// Reads `host:port`, an `http` or `https` URL, or `unix:` and a path. With a connector of the
    /// user's own, any other address is left for that to judge.
    pub(super) fn new(provider: &Description, has_connector: bool) -> Result<Self, ConfigError> {
        let text = provider.get_address();
        let mut this = Self {
            provider: Arc::new(provider.clone()),
            scheme: None,
            authority: Authority::from_static("localhost"),
            base_path: "".into(),
        };
        let uri = (text.parse::<Uri>().ok()).filter(|uri| !uri.host().unwrap_or("").is_empty());
        if this.socket_path().is_some() || (has_connector && uri.is_none()) {
            return Ok(this);
        }
        let wrong = || {
            ConfigError::new(format_args!(
                r#"expected an address such as "10.0.0.7:443" or "https://shop.test/v1", not {text:?}"#
            ))
        };
        let uri = uri.ok_or_else(wrong)?;
        ensure!(
            !text.contains(['?', '#']) && !uri.authority().is_some_and(has_user),
            "the address {text:?} can have no user, password, query or fragment; send credentials in a header"
        );
        this.base_path = uri.path().trim_end_matches('/').into();
        let parts = uri.into_parts();
        (this.scheme, this.authority) = (parts.scheme, parts.authority.ok_or_else(wrong)?);
        let has_bad_port =
            this.authority.port().is_none() && this.authority != this.authority.host();
        let is_http = (this.scheme.iter()).all(|own| [Scheme::HTTP, Scheme::HTTPS].contains(own));
        match !has_bad_port && (has_connector || (is_http && this.port().is_some())) {
            true => Ok(this),
            false => Err(wrong()),
        }
    }

    /// All that the provider says about itself.
    pub fn provider(&self) -> &Description {
        &self.provider
    }

    /// The host in its address, with no brackets around an IPv6 one.
    pub fn host(&self) -> &str {
        self.authority.host().trim_matches(['[', ']'])
    }

    /// The port in its address, or else its scheme's.
    pub fn port(&self) -> Option<u16> {
        let of_scheme = match self.scheme.as_ref().map(Scheme::as_str) {
            Some("http") => Some(80),
            Some("https") => Some(443),
            _ => None,
        };
        self.authority.port_u16().or(of_scheme)
    }

    /// The path in an address such as `unix:/run/shop.sock` or `unix:///run/shop.sock`.
    pub(super) fn socket_path(&self) -> Option<&str> {
        let path = self.provider.get_address().strip_prefix("unix:")?;
        // `unix:80` is a host and a port.
        (path.parse::<u16>().is_err()).then(|| path.strip_prefix("//").unwrap_or(path))
    }
}

pub(super) fn has_user(authority: &Authority) -> bool {
    authority.as_str().contains('@')
}

impl fmt::Debug for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Destination").field(&self.provider).finish()
    }
}
