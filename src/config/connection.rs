//! The `connection` section, and each provider's own.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::text::Files;
use super::value::{PlainOr, Span, deserialize_checked};
use crate::error::{ConfigError, ensure};
use crate::provider::connection::{Check, ConnectionSettings, Protocol, Security};

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(remote = "Self", default, deny_unknown_fields)]
pub(super) struct ConnectionConfig {
    protocol: Option<ProtocolName>,
    tls: Option<PlainOr<bool, TlsConfig>>,
    server_name: Option<String>,
    headers: BTreeMap<String, String>,
    /// The name of the environment variable that holds each value.
    headers_from_env: BTreeMap<String, String>,
    connect_timeout: Option<Span>,
    keep_alive: Option<KeepAlive>,
    max_backoff: Option<Span>,
    max_connections: Option<usize>,
    max_idle: Option<Span>,
    max_pause: Option<Span>,
    stream_window: Option<u32>,
    max_header_bytes: Option<u32>,
    max_headers: Option<u32>,
    check: Option<CheckConfig>,
}

deserialize_checked!(ConnectionConfig);

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum ProtocolName {
    Http1,
    Http2,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(
    default,
    deny_unknown_fields,
    expecting = "a flag, or a table of files"
)]
struct TlsConfig {
    ca: Option<PathBuf>,
    certificate: Option<PathBuf>,
    key: Option<PathBuf>,
    /// What is in `ca`.
    #[serde(skip)]
    authorities: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "a table with `interval` and `timeout`"
)]
struct KeepAlive {
    interval: Span,
    timeout: Span,
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "a table with `every`, and `path` or `grpc`"
)]
struct CheckConfig {
    path: Option<String>,
    grpc: Option<String>,
    every: Span,
}

impl ConnectionConfig {
    fn check(&self) -> Result<(), ConfigError> {
        if let Some(PlainOr::Full(tls)) = &self.tls {
            ensure!(
                tls.certificate.is_some() == tls.key.is_some(),
                "give `certificate` and `key` together"
            );
        }
        ensure!(
            (self.check.iter()).all(|check| check.path.is_some() != check.grpc.is_some()),
            "a check takes either `path` or `grpc`"
        );
        let settings = self.settings();
        ensure!(
            settings.headers.len() == self.headers.len(),
            "a header is given twice"
        );
        settings.validate()
    }

    /// Reads the authorities and the environment. Paths are relative to `folder`.
    pub(super) fn resolve(&mut self, folder: &Path, files: &mut Files) -> Result<(), ConfigError> {
        if let Some(PlainOr::Full(tls)) = &mut self.tls {
            let ca = tls.ca.take().map(|path| files.read(&folder.join(path)));
            tls.authorities = ca.transpose()?.or(tls.authorities.take());
            for path in tls.certificate.iter_mut().chain(&mut tls.key) {
                // The working directory may change before the files are next read.
                *path = std::path::absolute(folder.join(&*path)).map_err(ConfigError::new)?;
            }
        }
        for (header, variable) in std::mem::take(&mut self.headers_from_env) {
            // What was meant as a variable's name may be the secret itself, so it is not quoted.
            let unset = |_| format!("the variable for the header {header:?} is not set");
            let value = std::env::var(variable)
                .map_err(unset)
                .map_err(ConfigError::new)?;
            let earlier = self.headers.insert(header, value.trim().to_owned());
            ensure!(earlier.is_none(), "a header is given twice");
        }
        self.check()
    }

    pub(super) fn settings(&self) -> ConnectionSettings {
        let span = |span: Option<Span>| span.map(|span| span.0);
        let lower_case =
            |(name, value): (&String, &String)| (name.to_ascii_lowercase(), value.clone());
        let check = self.check.as_ref().and_then(|check| {
            let grpc = check.grpc.clone().map(Check::GrpcHealth);
            Some((check.path.clone().map(Check::Path).or(grpc)?, check.every.0))
        });
        ConnectionSettings {
            protocol: self.protocol.map(|name| match name {
                ProtocolName::Http1 => Protocol::Http1,
                ProtocolName::Http2 => Protocol::Http2,
            }),
            security: self.tls.as_ref().map(|tls| match tls {
                PlainOr::Plain(false) => Security::PlainText,
                PlainOr::Plain(true) => TlsConfig::default().security(),
                PlainOr::Full(tls) => tls.security(),
            }),
            server_name: self.server_name.clone(),
            headers: self.headers.iter().map(lower_case).collect(),
            connect_timeout: span(self.connect_timeout),
            keep_alive: self.keep_alive.map(|own| (own.interval.0, own.timeout.0)),
            max_backoff: span(self.max_backoff),
            max_connections: self.max_connections,
            max_idle: span(self.max_idle),
            max_pause: span(self.max_pause),
            stream_window: self.stream_window,
            max_header_bytes: self.max_header_bytes,
            max_headers: self.max_headers,
            checks: check.into_iter().collect(),
            ..ConnectionSettings::default()
        }
    }

    /// Whether it refers to a file or a variable that has not been read.
    pub(super) fn is_unresolved(&self) -> bool {
        !self.headers_from_env.is_empty()
            || matches!(&self.tls, Some(PlainOr::Full(tls)) if tls.ca.is_some())
    }
}

impl TlsConfig {
    fn security(&self) -> Security {
        Security::Tls {
            // An unread file must trust nobody, and not everybody whom the system does.
            authorities: (self.authorities.as_deref())
                .or(self.ca.as_ref().map(|_| ""))
                .map(Into::into),
            identity: (self.certificate.clone().zip(self.key.clone())).map(Into::into),
        }
    }
}
