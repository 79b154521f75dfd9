//! Addressing a request to one provider: its scheme, authority, base path and headers.

use std::sync::Arc;

use http::header::{
    CONNECTION, CONTENT_LENGTH, COOKIE, Entry, HOST, TE, TRANSFER_ENCODING, UPGRADE,
};
use http::uri::{Authority, PathAndQuery, Scheme};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Uri, Version};
use http_body::Body;

use super::Request;
use super::destination::{Destination, has_user};
use super::outcome::is_grpc;
use crate::error::{ConfigError, ensure};
use crate::provider::connection::ConnectionSettings;

/// These describe one HTTP/1.1 connection, and HTTP/2 forbids them (RFC 9113, section 8.2.2).
static HOP_BY_HOP: [HeaderName; 5] = [
    CONNECTION,
    TRANSFER_ENCODING,
    UPGRADE,
    HeaderName::from_static("keep-alive"),
    HeaderName::from_static("proxy-connection"),
];

/// What one provider's requests call it, and what they all carry.
pub(super) struct Origin {
    scheme: Scheme,
    pub(super) authority: Authority,
    host: HeaderValue,
    base_path: Arc<str>,
    /// Whether it has a URL of its own, for which no caller's `Host` can be meant.
    is_own_site: bool,
    headers: HeaderMap,
}

impl Origin {
    pub(super) fn new(
        to: &Destination,
        settings: &ConnectionSettings,
        is_secure: bool,
    ) -> Result<Self, ConfigError> {
        let name = (settings.server_name.as_deref()).or(to.provider().get_server_name());
        let authority = name.map_or(Ok(to.authority.clone()), parse_name)?;
        let mut headers = HeaderMap::new();
        for (name, value) in &settings.headers {
            let mut value = HeaderValue::try_from(value).map_err(ConfigError::new)?;
            value.set_sensitive(true);
            let name = HeaderName::try_from(name).map_err(ConfigError::new)?;
            headers.try_insert(name, value).map_err(ConfigError::new)?;
        }
        Ok(Self {
            scheme: if is_secure {
                Scheme::HTTPS
            } else {
                Scheme::HTTP
            },
            host: authority.as_str().parse().map_err(ConfigError::new)?,
            authority,
            base_path: Arc::clone(&to.base_path),
            is_own_site: !to.base_path.is_empty()
                || (to.scheme.is_some() && to.provider().address.is_some()),
            headers,
        })
    }

    /// Puts the base path before the request's own, and adds the provider's headers.
    pub(super) fn apply(&self, request: &mut Request) -> Result<(), &'static str> {
        let uri = request.uri();
        if uri.scheme() == Some(&Scheme::HTTPS) && self.scheme != Scheme::HTTPS {
            return Err("the request is for an https URI, and the provider has no TLS");
        }
        let target = uri.path_and_query().map_or("/", PathAndQuery::as_str);
        if target != "*" && (!self.base_path.is_empty() || !target.starts_with('/')) {
            if !self.base_path.is_empty() && leaves_its_folder(uri.path()) {
                return Err("a path with a `..` segment could leave the provider's base path");
            }
            let target = format!(
                "{}/{}",
                self.base_path,
                target.strip_prefix('/').unwrap_or(target)
            );
            let mut parts = uri.clone().into_parts();
            parts.path_and_query = Some(target.try_into().map_err(|_| "the path is too long")?);
            parts.scheme = parts.authority.as_ref().map(|_| self.scheme.clone());
            *request.uri_mut() = Uri::from_parts(parts).unwrap_or_default();
        }
        if self.is_own_site {
            request.headers_mut().remove(HOST);
            let path = request.uri().path_and_query().cloned();
            *request.uri_mut() = path.map(Uri::from).unwrap_or_default();
        }
        for (name, value) in &self.headers {
            let inserted = request.headers_mut().try_insert(name, value.clone());
            inserted.map_err(|_| "the request has too many headers")?;
        }
        Ok(())
    }

    /// Gives the request a whole URI. One that names its own authority, as a proxied one does,
    /// keeps it, less any user and password.
    pub(super) fn complete_uri(&self, request: &mut Request) {
        let mut uri = std::mem::take(request.uri_mut()).into_parts();
        let host = request.headers_mut().remove(HOST);
        let host = host.and_then(|host| host.as_bytes().try_into().ok());
        let own = host.or(uri.authority).and_then(without_user);
        uri.authority = own.or_else(|| Some(self.authority.clone()));
        uri.scheme = Some(self.scheme.clone());
        (uri.path_and_query).get_or_insert_with(|| PathAndQuery::from_static("/"));
        *request.uri_mut() = Uri::from_parts(uri).unwrap_or_default();
    }

    pub(super) fn as_http1(&self, request: &mut Request) {
        let uri = std::mem::take(request.uri_mut()).into_parts();
        let own = uri.authority.and_then(without_user);
        if let Ok(Entry::Vacant(host)) = request.headers_mut().try_entry(HOST) {
            let own = own.as_ref().and_then(|own| own.as_str().parse().ok());
            host.insert(own.unwrap_or_else(|| self.host.clone()));
        }
        *request.uri_mut() = match own {
            Some(authority) if request.method() == Method::CONNECT => authority.into(),
            _ => uri.path_and_query.map(Uri::from).unwrap_or_default(),
        };
        *request.version_mut() = Version::HTTP_11;
        join_cookies(request.headers_mut());
    }

    pub(super) fn as_http2(&self, request: &mut Request) {
        self.complete_uri(request);
        *request.version_mut() = Version::HTTP_2;
        let has_payload = [Method::POST, Method::PUT, Method::PATCH].contains(request.method());
        let length = request.body().size_hint().exact();
        let headers = request.headers_mut();
        if headers.keys().any(|name| HOP_BY_HOP.contains(name)) {
            remove_hop_by_hop(headers);
        }
        if headers.get(TE).is_some_and(|coding| coding != "trailers") {
            headers.remove(TE);
        }
        if let Some(length) = length.filter(|&length| has_payload || length > 0)
            && !is_grpc(headers)
            && let Ok(Entry::Vacant(entry)) = headers.try_entry(CONTENT_LENGTH)
        {
            entry.insert(length.into());
        }
    }
}

/// Whether the request takes over its connection, which only HTTP/1.1 allows.
pub(super) fn is_upgrade(request: &Request) -> bool {
    // An offer of HTTP/2 is moot on a connection that already speaks it.
    let protocol = request.headers().get(UPGRADE);
    protocol.is_some_and(|protocol| protocol != "h2c") || request.method() == Method::CONNECT
}

pub(super) fn parse_name(name: &str) -> Result<Authority, ConfigError> {
    let wrong = |_| ConfigError::new(format_args!("{name:?} is not a host name"));
    let authority = name.parse().map_err(wrong)?;
    ensure!(!has_user(&authority), "{name:?} is not a host name");
    Ok(authority)
}

fn without_user(authority: Authority) -> Option<Authority> {
    match has_user(&authority) {
        true => authority.as_str().rsplit('@').next()?.parse().ok(),
        false => Some(authority),
    }
}

/// Servers decode these escapes, and some take a backslash for a slash, before they resolve `..`.
fn leaves_its_folder(path: &str) -> bool {
    let path = path.to_ascii_lowercase().replace("%2e", ".");
    let path = path.replace("%2f", "/").replace("%5c", "/");
    (path.split(['/', '\\'])).any(|segment| segment.split(';').next() == Some(".."))
}

fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let lists: Vec<_> = headers.get_all(CONNECTION).iter().cloned().collect();
    let listed = lists.iter().filter_map(|list| list.to_str().ok());
    let listed = listed.flat_map(|list| list.split(',')).map(str::trim);
    for name in listed.chain(HOP_BY_HOP.iter().map(HeaderName::as_str)) {
        if !name.eq_ignore_ascii_case("te") {
            headers.remove(name);
        }
    }
}

/// HTTP/2 lets a `Cookie` come in crumbs, and HTTP/1.1 does not (RFC 9113, section 8.2.3).
fn join_cookies(headers: &mut HeaderMap) {
    let crumbs = headers.get_all(COOKIE);
    if crumbs.iter().nth(1).is_some() {
        let crumbs: Vec<_> = crumbs.iter().map(HeaderValue::as_bytes).collect();
        if let Ok(joined) = HeaderValue::from_bytes(&crumbs.join(&b"; "[..])) {
            headers.insert(COOKIE, joined);
        }
    }
}
