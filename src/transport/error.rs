//! Whose fault an error of hyper's is, and whether the request can have been seen.

use std::sync::Arc;

use hyper::client::conn::TrySendError;

use super::replay::Overtaken;
use crate::error::{TransportError, causes};
use crate::report::Outcome;

pub(super) fn of_send<T>(provider: &Arc<str>, mut error: TrySendError<T>) -> TransportError {
    let handed_back = error.take_message().is_some();
    let error = error.into_error();
    let outcome = match handed_back || was_turned_away(&error) {
        true => Outcome::NeverSent,
        false => blame(&error),
    };
    TransportError::new(provider, error, outcome)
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
