//! TLS, through rustls.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls_platform_verifier::BuilderVerifierExt;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::client::{ResolvesClientCert, Resumption};
use tokio_rustls::rustls::crypto::{CryptoProvider, aws_lc_rs};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio_rustls::rustls::{
    ClientConfig, ConfigBuilder, RootCertStore, SignatureScheme, WantsVerifier,
};
use tower::BoxError;

use super::connector::BoxIo;
use crate::error::{ConfigError, ConfigErrorKind, ensure};
use crate::provider::connection::{Protocol, Security};
use crate::sync::{Lock, Mutex};
use crate::trace::event;

/// Whom a client trusts, and who it says it is. Certificates are checked against the service's name
/// if it has one, and otherwise against each provider's host. Two are equal if they are clones.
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
        for certificate in certificates(pem)? {
            roots.add(certificate).map_err(ConfigError::new)?;
        }
        let verifying = builder()?.with_root_certificates(roots);
        Ok(Self::from_rustls(verifying.with_no_client_auth()))
    }

    /// Any rustls settings. The client sets the ALPN protocols.
    pub fn from_rustls(config: ClientConfig) -> Self {
        Self(Arc::new(config))
    }

    /// Shows this certificate chain to servers that ask for one. Both it and its key are in PEM.
    pub fn client_certificate(mut self, chain: &[u8], key: &[u8]) -> Result<Self, ConfigError> {
        let identity = SingleCertAndKey::from(identity(chain, key, self.0.crypto_provider())?);
        let config = Arc::make_mut(&mut self.0);
        // A session that another identity began must not be resumed.
        (config.client_auth_cert_resolver, config.resumption) =
            (Arc::new(identity), Resumption::default());
        Ok(self)
    }

    /// The same from two files, which are read again for each new connection, so that a rotated
    /// certificate needs no restart. While they are unreadable or do not match, the last good pair
    /// is used.
    pub fn client_certificate_files(
        mut self,
        chain: impl Into<PathBuf>,
        key: impl Into<PathBuf>,
    ) -> Result<Self, ConfigError> {
        let (paths, crypto) = (
            [chain.into(), key.into()],
            Arc::clone(self.0.crypto_provider()),
        );
        let last_good = Mutex::new(read_identity(&paths, &crypto)?);
        let config = Arc::make_mut(&mut self.0);
        config.client_auth_cert_resolver = Arc::new(IdentityFiles {
            paths,
            crypto,
            last_good,
        });
        // A resumed session would go on under the certificate that began it.
        config.resumption = Resumption::disabled();
        Ok(self)
    }

    /// The stream, and the protocol that is to be spoken on it.
    pub(super) async fn connect(
        &self,
        host: &str,
        wanted: Option<Protocol>,
        stream: BoxIo,
    ) -> Result<(BoxIo, Protocol), BoxError> {
        let mut config = ClientConfig::clone(&self.0);
        let offered = [(Protocol::Http2, "h2"), (Protocol::Http1, "http/1.1")].into_iter();
        let offered = offered.filter(|(protocol, _)| wanted.is_none_or(|own| own == *protocol));
        config.alpn_protocols = offered.map(|(_, name)| name.into()).collect();
        let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned())?;
        let stream = (TlsConnector::from(Arc::new(config)).connect(name, stream)).await?;
        let chosen = match stream.get_ref().1.alpn_protocol() {
            Some(b"h2") => Protocol::Http2,
            _ => wanted.unwrap_or(Protocol::Http1),
        };
        Ok((Box::new(stream), chosen))
    }
}

impl PartialEq for Tls {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

/// Reading the system's authorities takes milliseconds, so providers share the latest results.
#[derive(Default)]
pub(super) struct TlsCache(Mutex<Vec<(Security, Tls)>>);

impl TlsCache {
    const SIZE: usize = 8;

    pub(super) fn get(&self, security: Security) -> Result<Tls, ConfigError> {
        let mut cache = self.0.locked();
        if let Some((_, tls)) = cache.iter().find(|(known, _)| *known == security) {
            return Ok(tls.clone());
        }
        let tls = match &security {
            Security::Tls {
                authorities,
                identity,
            } => {
                let trusting = |pem: &str| Tls::trusting(pem.as_bytes());
                let tls = authorities.as_deref().map_or_else(Tls::new, trusting)?;
                match identity {
                    Some([chain, key]) => tls.client_certificate_files(chain, key)?,
                    None => tls,
                }
            }
            Security::Custom(own) => own.downcast_ref().cloned().map_or_else(Tls::new, Ok)?,
            Security::PlainText => return Err(ConfigError::new("TLS is turned off")),
        };
        cache.insert(0, (security, tls.clone()));
        cache.truncate(Self::SIZE);
        Ok(tls)
    }
}

#[derive(Debug)]
struct IdentityFiles {
    paths: [PathBuf; 2],
    crypto: Arc<CryptoProvider>,
    last_good: Mutex<Arc<CertifiedKey>>,
}

impl ResolvesClientCert for IdentityFiles {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        match read_identity(&self.paths, &self.crypto) {
            Ok(identity) => *self.last_good.locked() = identity,
            Err(error) => event!(WARN, "keeping the last client certificate", error = error),
        }
        Some(Arc::clone(&self.last_good.locked()))
    }

    fn has_certs(&self) -> bool {
        true
    }
}

fn read_identity(
    [chain, key]: &[PathBuf; 2],
    crypto: &CryptoProvider,
) -> Result<Arc<CertifiedKey>, ConfigError> {
    let read = |path: &Path| {
        let failed =
            |error| ConfigError::of_kind(ConfigErrorKind::Io, error).within(path.display());
        std::fs::read(path).map_err(failed)
    };
    let identity = identity(&read(chain)?, &read(key)?, crypto);
    identity
        .map(Arc::new)
        .map_err(|error| error.within(chain.display()))
}

fn identity(
    chain: &[u8],
    key: &[u8],
    crypto: &CryptoProvider,
) -> Result<CertifiedKey, ConfigError> {
    // The parser's own errors quote the text.
    let key = PrivateKeyDer::from_pem_slice(key)
        .map_err(|_| ConfigError::new("the key's PEM text holds no unencrypted private key"))?;
    CertifiedKey::from_der(certificates(chain)?, key, crypto)
        .map_err(|error| ConfigError::new(error).within("the client certificate and its key"))
}

fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, ConfigError> {
    let certificates: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
    let certificates = certificates.map_err(ConfigError::new)?;
    ensure!(
        !certificates.is_empty(),
        "the PEM text holds no certificate"
    );
    Ok(certificates)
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
