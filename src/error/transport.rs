//! The error of the HTTP and gRPC clients. It is defined here so that [`Error`](super::Error) can
//! give it as its source.

use std::error::Error as StdError;
use std::fmt;
use std::sync::Arc;

use tower::BoxError;

use crate::report::Outcome;

/// A failure to reach a provider or to get its response. It prints the provider and every cause.
#[derive(Debug)]
#[cfg_attr(not(feature = "http"), allow(unnameable_types))]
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

    pub(crate) fn new(provider: &Arc<str>, cause: impl Into<BoxError>, outcome: Outcome) -> Self {
        Self {
            provider: Arc::clone(provider),
            cause: cause.into(),
            outcome,
        }
    }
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

/// `error`, its source, and so on.
pub(crate) fn causes<'a>(
    error: &'a (dyn StdError + 'static),
) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

/// An error with all of its causes, which hyper and rustls keep out of their own messages.
pub(crate) fn in_full(error: &(dyn StdError + 'static)) -> String {
    let mut messages: Vec<_> = causes(error).map(ToString::to_string).collect();
    messages.dedup();
    messages.join(": ")
}
