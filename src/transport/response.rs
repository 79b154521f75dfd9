//! The cluster's errors as HTTP and gRPC responses.

use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::uri::PathAndQuery;
use http::{HeaderValue, Response, StatusCode};

use super::outcome::{
    GRPC_PUSHBACK, GRPC_STATUS, INTERNAL, LIMIT_SCOPE, LIMIT_SHED, ONE_REQUEST, RESOURCE_EXHAUSTED,
    UNAVAILABLE,
};
use crate::error::Error;
use crate::verdict::DEADLINE_EXCEEDED;

/// The HTTP status and the gRPC code that fit `error`.
pub(super) fn statuses<E>(error: &Error<E>) -> (StatusCode, u8) {
    match error {
        Error::Limited { .. } | Error::Busy | Error::TooCostly => {
            (StatusCode::TOO_MANY_REQUESTS, RESOURCE_EXHAUSTED)
        }
        Error::TimedOut => (StatusCode::GATEWAY_TIMEOUT, DEADLINE_EXCEEDED),
        Error::Panicked => (StatusCode::INTERNAL_SERVER_ERROR, INTERNAL),
        Error::Provider(_) => (StatusCode::BAD_GATEWAY, UNAVAILABLE),
        Error::NoProvider { .. } | Error::NoRoute | Error::BreakerOpen { .. } | Error::Closed => {
            (StatusCode::SERVICE_UNAVAILABLE, UNAVAILABLE)
        }
    }
}

/// What a gateway answers for `error`: 429 for a limit, 502, 503 or 504 for the rest, with
/// `Retry-After` if that is known. The body is empty, so it gives nothing away.
///
/// It carries `x-limit-scope: request`, so that one user's 429 does not make a client of this
/// library pause the gateway for every user.
pub fn error_response<B: Default>(error: &Error<impl Sized>) -> Response<B> {
    let mut response = whole_server_response(error);
    response.headers_mut().insert(LIMIT_SCOPE, ONE_REQUEST);
    response
}

/// The same for a limit that every request meets alike.
fn whole_server_response<B: Default, E>(error: &Error<E>) -> Response<B> {
    let mut response = Response::default();
    *response.status_mut() = statuses(error).0;
    if let Some(wait) = error.retry_after() {
        response
            .headers_mut()
            .insert(RETRY_AFTER, (wait.as_secs_f64().ceil() as u64).into());
    }
    response
}

/// The same for a gRPC caller, as a response that has only trailers.
fn grpc_error_response<B: Default, E>(error: &Error<E>) -> Response<B> {
    let mut response = Response::default();
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    headers.insert(GRPC_STATUS, u16::from(statuses(error).1).into());
    if let Some(millis) = pushback_millis(error) {
        headers.insert(GRPC_PUSHBACK, millis.into());
    }
    response
}

/// What a limit in front of a server answers.
pub(super) fn shed_response<B: Default, E>(
    error: &Error<E>,
    grpc_method: Option<&PathAndQuery>,
    is_for_one_request: bool,
) -> Response<B> {
    let (mut response, mark) = match grpc_method {
        Some(method) => (grpc_error_response(error), method.as_str()),
        None => (whole_server_response(error), "true"),
    };
    let headers = response.headers_mut();
    headers.extend(HeaderValue::from_str(mark).map(|mark| (LIMIT_SHED, mark)));
    if is_for_one_request {
        headers.insert(LIMIT_SCOPE, ONE_REQUEST);
    }
    response
}

pub(super) fn pushback_millis<E>(error: &Error<E>) -> Option<u64> {
    Some(error.retry_after()?.as_nanos().div_ceil(1_000_000) as u64)
}
