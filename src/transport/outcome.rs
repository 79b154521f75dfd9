//! What statuses and headers say about a provider.

use std::str::FromStr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use h2::Reason;
use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};
use tower::BoxError;

use crate::error::TransportError;
use crate::policy::RetryOn;
use crate::report::Outcome;
use crate::verdict::{DEADLINE_EXCEEDED, GRPC_CODES, Verdict};

const CANCELLED: u8 = 1;
const UNKNOWN: u8 = 2;
const PERMISSION_DENIED: u8 = 7;
pub(super) const RESOURCE_EXHAUSTED: u8 = 8;
const UNIMPLEMENTED: u8 = 12;
pub(super) const INTERNAL: u8 = 13;
pub(super) const UNAVAILABLE: u8 = 14;
const DATA_LOSS: u8 = 15;
const UNAUTHENTICATED: u8 = 16;

pub(super) const GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");
pub(super) const GRPC_PUSHBACK: HeaderName = HeaderName::from_static("grpc-retry-pushback-ms");
/// Marks a refusal that was made before the server had done anything for the request.
/// For gRPC it names the method, because a handler that passes on another call's status passes this on too.
pub(super) const LIMIT_SHED: HeaderName = HeaderName::from_static("x-limit-shed");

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
#[inline]
pub(super) fn of_head<B>(
    response: &Response<B>,
    lacks_status: bool,
    max_pause: Duration,
) -> Verdict {
    let (status, headers) = (response.status(), response.headers());
    if status == StatusCode::OK {
        return of_grpc_status(headers, max_pause).unwrap_or(match lacks_status {
            true => no_grpc_status(),
            false => Outcome::Success.into(),
        });
    }
    let mut verdict = Verdict::from(match status {
        StatusCode::NOT_IMPLEMENTED | StatusCode::HTTP_VERSION_NOT_SUPPORTED => {
            Outcome::CallerFault
        }
        StatusCode::TOO_MANY_REQUESTS => of_refusal(headers),
        _ if status.is_server_error() => Outcome::ProviderFault,
        _ if status.is_client_error() => Outcome::CallerFault,
        _ => return Verdict::from(Outcome::Success).status(status.as_u16()),
    });
    verdict.grpc_code = Some(grpc_code_of(status));
    let asks = matches!(
        status,
        StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE
    );
    match asks.then(|| retry_after(headers)).flatten() {
        Some(wait) => verdict.pushback(wait, allowed_pause(headers, max_pause)),
        None => verdict,
    }
    .status(status.as_u16())
}

#[inline]
pub(super) fn of_grpc_status(headers: &HeaderMap, max_pause: Duration) -> Option<Verdict> {
    match headers.get(GRPC_STATUS)? {
        code if code == "0" => Some(Outcome::Success.into()),
        code => Some(of_grpc_error(code, headers, max_pause)),
    }
}

/// For a gRPC call that ended with no status.
pub(super) fn no_grpc_status() -> Verdict {
    let mut verdict = Verdict::from(Outcome::ProviderFault);
    verdict.grpc_code = Some(UNKNOWN);
    verdict
}

fn of_grpc_error(code: &HeaderValue, headers: &HeaderMap, max_pause: Duration) -> Verdict {
    let code = number(code).filter(|&code| usize::from(code) < GRPC_CODES.len());
    let code: u8 = code.unwrap_or(UNKNOWN);
    let mut verdict = Verdict::from(match code {
        UNKNOWN | DEADLINE_EXCEEDED | INTERNAL | UNAVAILABLE | DATA_LOSS => Outcome::ProviderFault,
        RESOURCE_EXHAUSTED => of_refusal(headers),
        _ => Outcome::CallerFault,
    });
    verdict.grpc_code = Some(code);
    match headers.get(GRPC_PUSHBACK).map(number::<u32>) {
        None => verdict,
        Some(None) => verdict.no_retry(),
        Some(Some(millis)) => {
            let wait = Duration::from_millis(millis.into());
            verdict.pushback(wait, allowed_pause(headers, max_pause))
        }
    }
}

fn of_refusal(headers: &HeaderMap) -> Outcome {
    match () {
        () if headers.contains_key(LIMIT_SHED) => Outcome::Shed,
        () if is_for_one_request(headers) => Outcome::CallerFault,
        () => Outcome::Refused,
    }
}

fn allowed_pause(headers: &HeaderMap, max_pause: Duration) -> Duration {
    max_pause * (!is_for_one_request(headers)).into()
}

fn is_for_one_request(headers: &HeaderMap) -> bool {
    headers.get(LIMIT_SCOPE) == Some(&ONE_REQUEST)
}

/// As gRPC's "HTTP to gRPC Status Code Mapping" has it.
fn grpc_code_of(status: StatusCode) -> u8 {
    match status.as_u16() {
        400 => INTERNAL,
        401 => UNAUTHENTICATED,
        403 => PERMISSION_DENIED,
        404 => UNIMPLEMENTED,
        429 | 502..=504 => UNAVAILABLE,
        _ => UNKNOWN,
    }
}

/// The gRPC code is that of the table of errors in gRPC's PROTOCOL-HTTP2.
pub(super) fn of_error(error: &TransportError) -> Verdict {
    let reset = (error.cause.downcast_ref::<h2::Error>()).filter(|error| error.is_reset());
    let mut verdict = Verdict::from(error.outcome());
    verdict.grpc_code = Some(match reset.and_then(h2::Error::reason) {
        _ if error.is_timeout() => DEADLINE_EXCEEDED,
        _ if error.outcome() == Outcome::CallerFault => INTERNAL,
        None | Some(Reason::REFUSED_STREAM) => UNAVAILABLE,
        Some(Reason::CANCEL) => CANCELLED,
        Some(Reason::ENHANCE_YOUR_CALM) => RESOURCE_EXHAUSTED,
        Some(Reason::INADEQUATE_SECURITY) => PERMISSION_DENIED,
        Some(_) => INTERNAL,
    });
    verdict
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

fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let value = headers.get(RETRY_AFTER)?;
    let until_date = || {
        let date = httpdate::parse_http_date(value.to_str().ok()?).ok()?;
        date.duration_since(SystemTime::now()).ok()
    };
    number(value).map(Duration::from_secs).or_else(until_date)
}

fn number<N: FromStr>(value: &HeaderValue) -> Option<N> {
    value.to_str().ok()?.parse().ok()
}

impl From<StatusCode> for RetryOn {
    fn from(status: StatusCode) -> Self {
        Self::Status(status.as_u16())
    }
}
