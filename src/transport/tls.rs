//! TLS, through rustls.

use std::sync::Arc;

use rustls_platform_verifier::BuilderVerifierExt;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::crypto::{CryptoProvider, aws_lc_rs};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName};
use tokio_rustls::rustls::{ClientConfig, ConfigBuilder, RootCertStore, WantsVerifier};
use tower::BoxError;

use crate::error::{ConfigError, ensure};

/// Whom a client trusts. Certificates are checked against the service's name if it has one, and
/// otherwise against each provider's host.
#[derive(Clone, Debug)]
pub struct Tls(Arc<ClientConfig>);

impl Tls {
    /// Trusts what the operating system does.
    pub fn new() -> Result<Self, ConfigError> {
        let verifying = builder()?
            .with_platform_verifier()
            .map_err(ConfigError::new)?;
        Ok(Self::from_rustls(verifying.with_no_client_auth()))
    }

    /// Trusts only the authorities whose certificates are in `pem`.
    pub fn trusting(pem: &[u8]) -> Result<Self, ConfigError> {
        let mut roots = RootCertStore::empty();
        for certificate in CertificateDer::pem_slice_iter(pem) {
            roots
                .add(certificate.map_err(ConfigError::new)?)
                .map_err(ConfigError::new)?;
        }
        ensure!(!roots.is_empty(), "the PEM text holds no certificate");
        Ok(Self::from_rustls(
            builder()?
                .with_root_certificates(roots)
                .with_no_client_auth(),
        ))
    }

    /// Any rustls settings, such as a client certificate. The client sets the ALPN protocols.
    pub fn from_rustls(config: ClientConfig) -> Self {
        Self(Arc::new(config))
    }

    pub(super) fn offering(mut self, protocols: &[&str]) -> Self {
        Arc::make_mut(&mut self.0).alpn_protocols = protocols
            .iter()
            .map(|name| name.as_bytes().to_vec())
            .collect();
        self
    }

    /// The stream, and whether the peer chose HTTP/2.
    pub(super) async fn connect(
        &self,
        host: &str,
        tcp: TcpStream,
    ) -> Result<(TlsStream<TcpStream>, bool), BoxError> {
        let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned())?;
        let stream = TlsConnector::from(Arc::clone(&self.0))
            .connect(name, tcp)
            .await?;
        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
        Ok((stream, is_http2))
    }
}

/// With the process's own cryptography if it has chosen some, and otherwise rustls's default.
fn builder() -> Result<ConfigBuilder<ClientConfig, WantsVerifier>, ConfigError> {
    let provider = CryptoProvider::get_default()
        .cloned()
        .unwrap_or_else(|| Arc::new(aws_lc_rs::default_provider()));
    ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(ConfigError::new)
}
