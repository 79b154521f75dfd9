//! What stands for TLS without the feature `tls`.

use crate::error::ConfigError;
use crate::provider::connection::Security;

pub(super) enum Tls {}

#[derive(Default)]
pub(super) struct TlsCache(());

impl TlsCache {
    pub(super) fn get(&self, _: Security) -> Result<Tls, ConfigError> {
        Err(ConfigError::new("TLS needs the `tls` feature"))
    }
}
