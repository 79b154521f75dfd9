//! What statuses and headers say about a provider.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};

use tower::BoxError;

use crate::error::TransportError;
use crate::report::Outcome;

pub(super) const GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");

/// Marks a refusal that concerns one request's key, cost or priority, and not the server.
pub(super) const LIMIT_SCOPE: HeaderName = HeaderName::from_static("x-limit-scope");
pub(super) const ONE_REQUEST: HeaderValue = HeaderValue::from_static("request");

pub(super) fn is_grpc(headers: &HeaderMap) -> bool {
    headers
        .get(CONTENT_TYPE)
        .is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"))
}

/// Whether it is gRPC proper, whose status comes in trailers, and not gRPC-Web.
pub(super) fn is_native_grpc(headers: &HeaderMap) -> bool {
    let kind = headers.get(CONTENT_TYPE).map(HeaderValue::as_bytes);
    let rest = kind.and_then(|kind| kind.strip_prefix(b"application/grpc"));
    matches!(rest, Some([] | [b'+' | b';', ..]))
}

/// `lacks_status` says that a gRPC call's reply can no longer bring a `grpc-status` in trailers.
pub(super) fn of_head<B>(response: &Response<B>, lacks_status: bool) -> Outcome {
    match response.status() {
        StatusCode::OK => of_grpc_status(response.headers()).unwrap_or(match lacks_status {
            true => Outcome::ProviderFault,
            false => Outcome::Success,
        }),
        StatusCode::NOT_IMPLEMENTED | StatusCode::HTTP_VERSION_NOT_SUPPORTED => {
            Outcome::CallerFault
        }
        status if status.is_server_error() || retry_after(response).is_some() => {
            Outcome::ProviderFault
        }
        status if status.is_client_error() => Outcome::CallerFault,
        _ => Outcome::Success,
    }
}

pub(super) fn of_grpc_status(headers: &HeaderMap) -> Option<Outcome> {
    Some(match headers.get(GRPC_STATUS)?.as_bytes() {
        b"0" => Outcome::Success,
        // UNKNOWN, DEADLINE_EXCEEDED, INTERNAL, UNAVAILABLE and DATA_LOSS.
        b"2" | b"4" | b"13" | b"14" | b"15" => Outcome::ProviderFault,
        _ => Outcome::CallerFault,
    })
}

pub(super) fn is_deadline_exceeded(headers: &HeaderMap) -> bool {
    headers.get(GRPC_STATUS).is_some_and(|code| code == "4")
}

/// An error that has come through a user's layer. One of the layer's own may follow a send.
pub(super) fn of_layer(provider: &Arc<str>, error: BoxError) -> TransportError {
    match error.downcast() {
        Ok(own) => *own,
        Err(error) => TransportError::new(provider, error, Outcome::ProviderFault),
    }
}

/// How long a 429 or a 503 asks to be left alone.
pub(super) fn retry_after<B>(response: &Response<B>) -> Option<Duration> {
    let asks = matches!(
        response.status(),
        StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE
    ) && response.headers().get(LIMIT_SCOPE) != Some(&ONE_REQUEST);
    let text = asks
        .then(|| response.headers().get(RETRY_AFTER))??
        .to_str()
        .ok()?;
    let until_date = || {
        httpdate::parse_http_date(text)
            .ok()?
            .duration_since(SystemTime::now())
            .ok()
    };
    text.parse()
        .ok()
        .map(Duration::from_secs)
        .or_else(until_date)
}
