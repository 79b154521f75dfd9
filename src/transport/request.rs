//! Reading keys and priorities from HTTP requests, and copying them for failover.

use std::borrow::Cow;
use std::str::FromStr;

use http::HeaderName;

use super::Request;
use super::outcome::is_grpc;
use crate::error::{ConfigError, DeferredError, ensure};
use crate::key::Key;
use crate::policy::{CallOptions, Failover};
use crate::route::Invocation;

const REPLAY_CAP: usize = 256 * 1024;

/// Takes a key from a header: for hashing, limiting, tags or a split.
/// A name that no header can have fails the build of the cluster or layer that is given this.
///
/// ```
/// use tower_cluster::balance::ConsistentHash;
/// use tower_cluster::transport::{Request, header};
///
/// let by_user: ConsistentHash<Request> = ConsistentHash::new(header("x-user"));
/// ```
pub fn header<B>(
    name: &str,
) -> impl Fn(&http::Request<B>) -> Key<'_> + Clone + Send + Sync + use<B> {
    let name = HeaderName::from_str(name).map_err(|_| {
        let message = format_args!("no HTTP header can have the name {name:?}");
        DeferredError::new(ConfigError::new(message))
    });
    move |request| {
        let name = name.as_ref().ok();
        name.and_then(|name| request.headers().get(name)).into()
    }
}

/// Takes a priority or a cost from a header, or gives `default` if it holds no such number.
pub fn header_number<B, N>(
    name: &str,
    default: N,
) -> impl Fn(&http::Request<B>) -> N + Clone + Send + Sync + use<B, N>
where
    N: FromStr + Copy + Send + Sync,
{
    let header = header(name);
    move |request| {
        header(request)
            .bytes()
            .and_then(|text| str::from_utf8(text).ok()?.parse().ok())
            .unwrap_or(default)
    }
}

/// Takes the path as the key. For gRPC that is `/package.Service/Method`.
pub fn path<B>(request: &http::Request<B>) -> Key<'_> {
    request.uri().path().into()
}

/// Takes a key from an extension, such as the peer's address in a server.
pub fn extension<B, T: Send + Sync + 'static>(
    key: impl Fn(&T) -> Key<'_> + Send + Sync,
) -> impl Fn(&http::Request<B>) -> Key<'_> + Send + Sync {
    move |request| request.extensions().get().map(&key).into()
}

/// The method is a gRPC call's bare name, or else the HTTP verb, and its full name is the path.
/// Arguments are the path's segments. Attachments are headers, and `:path` and `:method`.
impl<B> Invocation for http::Request<B> {
    fn method(&self) -> &str {
        let name = is_grpc(self.headers())
            .then(|| self.uri().path().rsplit('/').next())
            .flatten();
        name.unwrap_or(self.method().as_str())
    }

    fn full_name(&self) -> &str {
        self.uri().path()
    }

    fn validate_pattern(pattern: &str) -> Result<(), ConfigError> {
        ensure!(
            !pattern.contains([' ', '?', '#']),
            "the method pattern {pattern:?} cannot match: no path has a space, `?` or `#`"
        );
        ensure!(
            !pattern.contains('.') || pattern.contains(['/', '*']),
            "the method pattern {pattern:?} cannot match: write a service as \"shop.Cart/*\", and a method as \"shop.Cart/Get\""
        );
        Ok(())
    }

    fn argument(&self, index: usize) -> Option<Cow<'_, str>> {
        self.uri()
            .path()
            .split('/')
            .skip(1)
            .nth(index)
            .map(Cow::Borrowed)
    }

    fn attachment(&self, key: &str) -> Option<&str> {
        match key {
            ":path" => Some(self.uri().path()),
            ":method" => Some(self.method().as_str()),
            _ => str::from_utf8(self.headers().get(key)?.as_bytes()).ok(),
        }
    }
}

impl Failover<Request> {
    /// Failover for HTTP and gRPC, which replays a body that is ready in one piece, or up to 256 KiB
    /// of one that streams. The clients use this unless they are given another, so requests that
    /// were never sent are repeated.
    pub fn http() -> Self {
        Self::http_replaying(REPLAY_CAP)
    }

    /// The same, with another cap. A request is not repeated once more of a stream has been read.
    pub fn http_replaying(bytes: usize) -> Self {
        Self::copying(move |request| copy_within(request, bytes))
    }

    /// Marks GET, HEAD, OPTIONS, TRACE, PUT and DELETE as repeatable, which HTTP says they are.
    #[must_use]
    pub fn repeat_idempotent(self) -> Self {
        self.repeatable(|request| request.method().is_idempotent())
    }
}

pub(super) fn copy(request: &mut Request) -> Option<Request> {
    copy_within(request, REPLAY_CAP)
}

fn copy_within(request: &mut Request, cap: usize) -> Option<Request> {
    let mut copy = Request::new(request.body_mut().again(cap)?);
    *copy.method_mut() = request.method().clone();
    *copy.uri_mut() = request.uri().clone();
    *copy.headers_mut() = request.headers().clone();
    *copy.extensions_mut() = request.extensions().clone();
    Some(copy)
}

pub(super) fn call_options(request: &Request) -> CallOptions {
    request.extensions().get().copied().unwrap_or_default()
}
