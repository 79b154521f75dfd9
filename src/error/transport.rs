//! The error of the HTTP and gRPC clients. It is defined here so that [`Error`](super::Error) can
//! give it as its source.

use std::error::Error as StdError;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tower::BoxError;

use crate::report::{AnsweredBy, Outcome};

/// A failure to reach a provider or to get its response. It prints the provider and every cause.
#[derive(Debug)]
#[cfg_attr(not(feature = "http"), allow(unnameable_types))]
pub struct TransportError {
    pub(crate) by: AnsweredBy,
    pub(crate) cause: BoxError,
    outcome: Outcome,
}

impl TransportError {
    /// The provider's name.
    pub fn provider(&self) -> &str {
        self.by.provider()
    }

    /// How many attempts the call had made, the one that failed so included.
    pub fn attempts(&self) -> u32 {
        self.by.attempts()
    }

    /// Whose fault it was, and whether the provider can have seen the request.
    pub fn outcome(&self) -> Outcome {
        self.outcome
    }

    /// Whether a body passed its deadline, or the call was idle or stalled for too long.
    pub fn is_timeout(&self) -> bool {
        self.cause.is::<Expired>()
    }

    pub(crate) fn new(provider: &Arc<str>, cause: impl Into<BoxError>, outcome: Outcome) -> Self {
        let (provider, attempts) = (Arc::clone(provider), 1);
        Self {
            by: AnsweredBy { provider, attempts },
            cause: cause.into(),
            outcome,
        }
    }
}

/// A time limit that the transport keeps has run out.
#[derive(Debug)]
pub(crate) enum Expired {
    Deadline,
    Idle(Duration),
}

impl fmt::Display for Expired {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Deadline => f.write_str("the deadline passed before the response had ended"),
            Self::Idle(span) => write!(f, "the call made no progress for {span:?}"),
        }
    }
}

impl StdError for Expired {}

impl fmt::Display for TransportError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.by, in_full(&*self.cause))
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
