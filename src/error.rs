//! Why a call failed, and why a setting was not accepted.

use std::any::Any;
use std::fmt;
use std::time::Duration;

use tower::BoxError;

use crate::time::CENTURY;

/// Why a call got no reply. `E` is the provider's own error.
///
/// It implements [`std::error::Error`] for any `E` that prints, [`BoxError`] included.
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
    /// No provider was ready, no slot came free, or the line was full. The call was not sent.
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
        // `BoxError` is not an `Error`, so no bound on `E` covers both it and ordinary errors.
        let Self::Provider(error) = self else {
            return None;
        };
        Some(&**(error as &dyn Any).downcast_ref::<BoxError>()?)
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
    /// No slot came free, or the line was full. When that changes is up to other calls.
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

/// A setting or an update that was not accepted. Whatever was running keeps running.
#[derive(Clone, PartialEq, Eq)]
pub struct ConfigError(String);

impl ConfigError {
    /// An error whose `message` names the setting and what was expected.
    pub fn new(message: impl fmt::Display) -> Self {
        Self(message.to_string())
    }

    /// Says where the error arose.
    pub(crate) fn within(self, place: impl fmt::Display) -> Self {
        Self(format!("{place}: {}", self.0))
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Debug for ConfigError {
    /// The plain message, because `main` and `unwrap` show errors this way.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for ConfigError {}

/// Returns a [`ConfigError`] with the given message unless the condition holds.
macro_rules! ensure {
    ($holds:expr, $($message:tt)+) => {
        let holds: bool = $holds;
        if !holds {
            return Err($crate::error::ConfigError::new(format_args!($($message)+)));
        }
    };
}
pub(crate) use ensure;

pub(crate) fn ensure_span(setting: &str, span: Duration) -> Result<(), ConfigError> {
    ensure!(
        !span.is_zero() && span <= CENTURY,
        "{setting} must be longer than zero and at most 100 years, not {span:?}"
    );
    Ok(())
}

pub(crate) fn ensure_ratio(setting: &str, ratio: f64) -> Result<(), ConfigError> {
    ensure!(
        (0.0..=1.0).contains(&ratio),
        "{setting} must be from 0 to 1, not {ratio}"
    );
    Ok(())
}
