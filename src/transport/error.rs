//! What can go wrong between a client and one provider.

use std::error::Error as StdError;
use std::fmt;
use std::sync::Arc;

use tower::BoxError;

use super::replay::Overtaken;
use crate::health::Outcome;

/// A failure to reach a provider or to get its response. It prints the provider and every cause.
#[derive(Debug)]
pub struct TransportError {
    provider: Arc<str>,
    cause: BoxError,
    outcome: Outcome,
}

impl TransportError {
    /// The provider's name.
    pub fn provider(&self) -> &str {
        &self.provider
    }

    /// Whose fault it was, and whether the provider can have seen the request.
    pub fn outcome(&self) -> Outcome {
        self.outcome
    }

    pub(super) fn new(provider: &Arc<str>, cause: impl Into<BoxError>, outcome: Outcome) -> Self {
        Self {
            provider: Arc::clone(provider),
            cause: cause.into(),
            outcome,
        }
    }

    pub(super) fn of_send<T>(
        provider: &Arc<str>,
        mut error: hyper::client::conn::TrySendError<T>,
    ) -> Self {
        let handed_back = error.take_message().is_some();
        let error = error.into_error();
        let outcome = if handed_back || was_turned_away(&error) {
            Outcome::NeverSent
        } else {
            blame(&error)
        };
        Self::new(provider, error, outcome)
    }
}

fn causes<'a>(
    error: &'a (dyn StdError + 'static),
) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

/// RFC 9113, section 8.7. h2 gives a stream the peer's GOAWAY only if it is above the last stream id.
fn was_turned_away(error: &hyper::Error) -> bool {
    h2_error(error).is_some_and(|h2| {
        h2.is_remote() && (h2.is_go_away() || h2.reason() == Some(h2::Reason::REFUSED_STREAM))
    })
}

/// A request whose own body fails says nothing of the provider.
pub(super) fn blame(error: &hyper::Error) -> Outcome {
    // On HTTP/2 all that comes back is the reset that hyper sent for it.
    let is_own_reset = h2_error(error).is_some_and(|h2| {
        h2.is_reset()
            && !h2.is_remote()
            && !h2.is_library()
            && h2.reason() != Some(Overtaken::REASON)
    });
    match (error.is_user() || is_own_reset) && !causes(error).any(|cause| cause.is::<Overtaken>()) {
        true => Outcome::CallerFault,
        false => Outcome::ProviderFault,
    }
}

fn h2_error(error: &hyper::Error) -> Option<&h2::Error> {
    causes(error).find_map(|cause| cause.downcast_ref())
}

/// An error with all of its causes, which hyper and rustls keep out of their own messages.
pub(super) fn in_full(error: &(dyn StdError + 'static)) -> String {
    let mut messages: Vec<_> = causes(error).map(ToString::to_string).collect();
    messages.dedup();
    messages.join(": ")
}

impl fmt::Display for TransportError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.provider, in_full(&*self.cause))
    }
}

impl StdError for TransportError {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(&*self.cause)
    }
}
