//! One provider's active checks. They go through its base path, headers and layers, as calls do.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures_util::FutureExt;
use http::Uri;
use tokio::time::{sleep, timeout};
use tower::ServiceExt;

use super::Request;
use super::connection::Connection;
use crate::error::ConfigError;
use crate::provider::connection::Check;
use crate::random::{Random, below};

/// One lost packet should not take a provider out.
const TRIES: usize = 2;
const BODY_WAIT: Duration = Duration::from_millis(20);

pub(super) fn validate_check(check: &Check) -> Result<(), ConfigError> {
    match check {
        Check::Path(path) => uri_of(path).map(drop),
        Check::GrpcHealth(_) if cfg!(feature = "grpc") => Ok(()),
        Check::GrpcHealth(_) => Err(ConfigError::new("a gRPC check needs the `grpc` feature")),
    }
}

fn uri_of(path: &str) -> Result<Uri, ConfigError> {
    let uri = format!("/{}", path.strip_prefix('/').unwrap_or(path)).parse();
    uri.map_err(|_| ConfigError::new(format_args!("{path:?} is not a path")))
}

pub(super) async fn run_check(
    mut provider: Connection,
    number: usize,
    check: Check,
    every: Duration,
) {
    // The first wait is random, so that a large fleet is not checked all at once.
    let mut wait = Duration::from_micros(below(Random::default().next(), every.as_micros() as u64));
    loop {
        let mut verdict = Ok(());
        for _ in 0..TRIES {
            let asking = AssertUnwindSafe(async {
                // A provider that is only full must not fail its check for want of a stream.
                let mut spare = provider.pool().is_full().then(|| provider.spare());
                ask(spare.as_mut().unwrap_or(&mut provider), &check).await
            });
            verdict = match timeout(every, asking.catch_unwind()).await {
                Ok(verdict) => verdict.unwrap_or_else(|_| Err("a layer panicked".to_owned())),
                Err(_) => Err(format!("no answer within {every:?}")),
            };
            if verdict.is_ok() {
                break;
            }
        }
        provider.pool().on_check(number, verdict);
        sleep(std::mem::replace(&mut wait, every)).await;
    }
}

async fn ask(provider: &mut Connection, check: &Check) -> Result<(), String> {
    let path = match check {
        Check::Path(path) => path,
        #[cfg(feature = "grpc")]
        Check::GrpcHealth(service) => return super::grpc::ask_health(provider, service).await,
        #[cfg(not(feature = "grpc"))]
        Check::GrpcHealth(_) => return Ok(()),
    };
    let mut request = Request::default();
    *request.uri_mut() = uri_of(path).unwrap_or_default();
    let response = provider.oneshot(request).await;
    let (head, body) = response
        .map_err(|error| error.cause.to_string())?
        .into_parts();
    // Reading it lets an HTTP/1.1 connection be used again.
    timeout(BODY_WAIT, body.drain()).await.ok();
    (head.status.is_success().then_some(())).ok_or_else(|| format!("it answered {}", head.status))
}
