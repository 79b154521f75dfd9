//! The errors of calls, and those of settings.

mod config;
#[cfg_attr(not(feature = "http"), allow(dead_code))]
mod transport;

use std::any::Any;
use std::fmt;
use std::time::Duration;

use tower::BoxError;

pub use self::config::{ConfigError, ConfigErrorKind, UpdateError};
pub(crate) use self::config::{DeferredError, ensure, ensure_ratio, ensure_span, redact, shorten};
pub use self::transport::TransportError;
#[cfg(feature = "http")]
pub(crate) use self::transport::{Expired, causes, in_full};

/// Why a call got no reply. `E` is the provider's own error.
///
/// It implements [`std::error::Error`] for any `E` that prints. Its `source` is the provider's error
/// if that is a [`BoxError`], an [`io::Error`](std::io::Error) or the built-in transport's. For any
/// other type, [`boxed`](Self::boxed) keeps the chain of causes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error<E = BoxError> {
    /// No provider was up for the whole wait. The call was not sent.
    NoProvider {
        /// Why one of them is down, or why discovery failed, if that is known.
        cause: Option<String>,
    },
    /// The routing rules allow no provider. The call was not sent.
    NoRoute,
    /// A rate limit is spent. The call was not sent.
    Limited {
        /// How long until a call like this one could pass.
        retry_after: Duration,
    },
    /// No provider was ready, no slot came free, or the queue was full. The call was not sent.
    Busy,
    /// The call costs more than its limit could ever grant. It was not sent.
    TooCostly,
    /// A circuit breaker is open. The call was not sent.
    BreakerOpen {
        /// How long until the breaker lets a probe through.
        retry_after: Duration,
    },
    /// The cluster has shut down. The call was not sent.
    Closed,
    /// The attempt or the whole call ran out of time. It may have been sent.
    TimedOut,
    /// The provider, or a function given to the cluster, panicked. The call may have been sent.
    Panicked,
    /// The provider's own error.
    Provider(E),
}

impl<E> Error<E> {
    /// When to come back, if that is known.
    pub fn retry_after(&self) -> Option<Duration> {
        match self {
            Self::Limited { retry_after } | Self::BreakerOpen { retry_after } => Some(*retry_after),
            _ => None,
        }
    }

    /// The same error with the provider's own in a box, which [`source`](std::error::Error::source)
    /// can then reach whatever its type.
    pub fn boxed(self) -> Error
    where
        E: Into<BoxError>,
    {
        self.map_provider(Into::into)
    }

    pub(crate) fn map_provider<F>(self, convert: impl FnOnce(E) -> F) -> Error<F> {
        match self {
            Self::NoProvider { cause } => Error::NoProvider { cause },
            Self::NoRoute => Error::NoRoute,
            Self::Limited { retry_after } => Error::Limited { retry_after },
            Self::Busy => Error::Busy,
            Self::TooCostly => Error::TooCostly,
            Self::BreakerOpen { retry_after } => Error::BreakerOpen { retry_after },
            Self::Closed => Error::Closed,
            Self::TimedOut => Error::TimedOut,
            Self::Panicked => Error::Panicked,
            Self::Provider(error) => Error::Provider(convert(error)),
        }
    }

    /// The same as a limit's refusal, if it is one.
    pub(crate) fn as_limit(&self) -> Option<Refusal> {
        match *self {
            Self::Limited { retry_after } => Some(Refusal::Limited { retry_after }),
            Self::Busy => Some(Refusal::Busy),
            Self::TooCostly => Some(Refusal::TooCostly),
            _ => None,
        }
    }

    /// The variant's name, for metrics and events.
    pub(crate) fn label(&self) -> &'static str {
        match self {
            Self::NoProvider { .. } => "no_provider",
            Self::NoRoute => "no_route",
            Self::Limited { .. } => "limited",
            Self::Busy => "busy",
            Self::TooCostly => "too_costly",
            Self::BreakerOpen { .. } => "breaker_open",
            Self::Closed => "closed",
            Self::TimedOut => "timed_out",
            Self::Panicked => "panicked",
            Self::Provider(_) => "provider",
        }
    }

    /// Whether the call was turned away before any provider saw it, so that repeating it is safe.
    pub fn is_refusal(&self) -> bool {
        !matches!(self, Self::TimedOut | Self::Panicked | Self::Provider(_))
    }
}

impl<E: fmt::Display> fmt::Display for Error<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoProvider { cause: None } => f.write_str("no provider is available"),
            Self::NoProvider { cause: Some(cause) } => {
                write!(f, "no provider is available: {cause}")
            }
            Self::NoRoute => f.write_str("the routing rules allow no provider"),
            &Self::Limited { retry_after } => Refusal::Limited { retry_after }.fmt(f),
            Self::Busy => Refusal::Busy.fmt(f),
            Self::TooCostly => Refusal::TooCostly.fmt(f),
            Self::BreakerOpen { retry_after } => {
                write!(f, "circuit breaker open; retry after {retry_after:?}")
            }
            Self::Closed => f.write_str("the cluster has shut down"),
            Self::TimedOut => f.write_str("the call timed out"),
            Self::Panicked => f.write_str("the call panicked"),
            Self::Provider(error) => error.fmt(f),
        }
    }
}

impl<E: fmt::Debug + fmt::Display + 'static> std::error::Error for Error<E> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        let Self::Provider(error) = self else {
            return None;
        };
        // `BoxError` is not an `Error`, so no bound on `E` covers both it and ordinary errors.
        let error: &dyn Any = error;
        None.or_else(|| Some(&**error.downcast_ref::<BoxError>()? as _))
            .or_else(|| Some(error.downcast_ref::<std::io::Error>()? as _))
            .or_else(|| Some(error.downcast_ref::<TransportError>()? as _))
    }
}

/// Why a limit turned a call away.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Refusal {
    /// The rate is spent.
    Limited {
        /// How long until a call like this one could pass. Never zero.
        retry_after: Duration,
    },
    /// No slot came free, or the queue was full. When that changes is up to other calls.
    Busy,
    /// The call costs more than the limit could ever grant.
    TooCostly,
}

impl Refusal {
    /// When to come back, if that is known.
    pub fn retry_after(&self) -> Option<Duration> {
        Error::<()>::from(*self).retry_after()
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Limited { retry_after } => write!(f, "rate limited; retry after {retry_after:?}"),
            Self::Busy => f.write_str("too busy to take the call"),
            Self::TooCostly => f.write_str("the call costs more than its limit can ever grant"),
        }
    }
}

impl std::error::Error for Refusal {}

impl<E> From<Refusal> for Error<E> {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Limited { retry_after } => Self::Limited { retry_after },
            Refusal::Busy => Self::Busy,
            Refusal::TooCostly => Self::TooCostly,
        }
    }
}
