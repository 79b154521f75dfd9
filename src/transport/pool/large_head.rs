//! Requests with large headers. Many HTTP/2 servers close the whole connection on one, so a size that
//! the provider has not yet accepted is tried on a connection of its own.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use http::StatusCode;
use http::uri::PathAndQuery;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::{Pool, Reply};
use crate::provider::DownSwitch;
use crate::report::Outcome;
use crate::transport::Request;

/// What every common server accepts. nginx stops at 8 KiB for one field.
const SAFE_BYTES: usize = 8000;
/// What HTTP/2 counts for each field besides its text.
const FIELD_OVERHEAD: usize = 32;
const MAX_TRIALS: usize = 32;

/// The bytes of a request's longest field, and of all of them.
type HeadSize = [usize; 2];

pub(super) struct LargeHeads {
    accepted: [AtomicUsize; 2],
    trials: Semaphore,
}

impl LargeHeads {
    pub(super) fn new() -> Self {
        Self {
            accepted: [SAFE_BYTES; 2].map(AtomicUsize::new),
            trials: Semaphore::new(MAX_TRIALS),
        }
    }

    /// The size of the request's head, if the provider has accepted none as large.
    pub(super) fn untried(&self, request: &Request) -> Option<HeadSize> {
        let path = request
            .uri()
            .path_and_query()
            .map_or("", PathAndQuery::as_str)
            .len();
        let fields = request.headers().iter();
        let fields = fields.map(|(name, value)| name.as_str().len() + value.len() + FIELD_OVERHEAD);
        let size = fields.fold([path; 2], |[longest, all], field| {
            [longest.max(field), all + field]
        });
        (size.iter().zip(&self.accepted))
            .any(|(own, most)| *own > most.load(Relaxed))
            .then_some(size)
    }
}

impl Pool {
    pub(super) async fn try_large_head(self: Arc<Self>, request: Request) -> Reply {
        let Ok(Ok(turn)) = timeout(
            self.dialer.connect_timeout,
            self.large_heads.trials.acquire(),
        )
        .await
        else {
            return Err(self.error("too many requests have large headers", Outcome::Unprocessed));
        };
        let Some(size) = self.large_heads.untried(&request) else {
            drop(turn);
            return self.send_pooled(request, false).await;
        };
        let alone = Self::start(Arc::clone(&self.dialer), DownSwitch::new());
        let response = alone
            .pool
            .send_pooled(request, false)
            .await
            .map_err(|error| {
                match error.cause.is::<h2::Error>() || error.outcome() == Outcome::ProviderFault {
                    true => {
                        let cause = format!(
                            "the peer refused {} bytes of headers: {}",
                            size[1], error.cause
                        );
                        self.error(cause, Outcome::CallerFault)
                    }
                    false => error,
                }
            })?;
        let too_large = [
            StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
            StatusCode::URI_TOO_LONG,
            StatusCode::BAD_REQUEST,
        ];
        if !too_large.contains(&response.status()) {
            for (own, most) in size.into_iter().zip(&self.large_heads.accepted) {
                most.fetch_max(own, Relaxed);
            }
        }
        Ok(response)
    }
}
