//! The `grpc-timeout` header.

use std::time::Duration;

use http::{HeaderName, HeaderValue};

use crate::cluster::Attempt;
use crate::transport::Request;

const GRPC_TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");
/// gRPC's units, each with its length in nanoseconds.
const UNITS: [(char, u64); 6] = [
    ('n', 1),
    ('u', 1_000),
    ('m', 1_000_000),
    ('S', 1_000_000_000),
    ('M', 60_000_000_000),
    ('H', 3_600_000_000_000),
];
const MAX_TIMEOUT_DIGITS: u32 = 8;

pub(super) fn grpc_timeout(request: &Request) -> Option<Duration> {
    let text = request.headers().get(GRPC_TIMEOUT)?.to_str().ok()?;
    let read = |&(unit, nanos): &(char, u64)| {
        Duration::from_nanos(nanos).checked_mul(text.strip_suffix(unit)?.parse().ok()?)
    };
    UNITS.iter().find_map(read)
}

/// Tells the server how much of the deadline is left. Timeouts end at the response's head, so they
/// are not sent: the server would cut a stream short.
pub(super) fn send_deadline(request: &mut Request, attempt: &Attempt<'_>) {
    let Some(left) = attempt.deadline else {
        return;
    };
    let counts = UNITS
        .iter()
        .map(|&(unit, nanos)| (left.as_nanos().div_ceil(nanos.into()), unit));
    let text = counts
        .filter(|(count, _)| *count < 10_u128.pow(MAX_TIMEOUT_DIGITS))
        .map(|(count, unit)| format!("{count}{unit}"))
        .next();
    if let Some(value) = text.and_then(|text| HeaderValue::try_from(text).ok()) {
        request.headers_mut().insert(GRPC_TIMEOUT, value);
    }
}
