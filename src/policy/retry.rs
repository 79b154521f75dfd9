//! Which results are retried, and after how long: exponential back-off with jitter, as in gRFC A6.

use std::str::FromStr;
use std::time::Duration;

use crate::error::{ConfigError, ensure, ensure_span};
use crate::verdict::{Ending, GRPC_CODES, Verdict};

/// A wait is within this share of its nominal length, as in gRPC.
const JITTER: f64 = 0.2;

/// A kind of result to retry; see [`Builder::retry_on`](crate::Builder::retry_on).
///
/// An `http::StatusCode` or a `tonic::Code` converts into one, and so does the text that a file uses.
///
/// ```
/// use tower_cluster::RetryOn;
///
/// assert_eq!("503".parse(), Ok(RetryOn::Status(503)));
/// assert_eq!("UNAVAILABLE".parse(), Ok(RetryOn::Grpc(14)));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RetryOn {
    /// `"failure"`: whatever counts against the provider's health.
    Failure,
    /// `"refusal"`: the provider said that it is full.
    Refusal,
    /// `"timeout"`: the `attempt_timeout` passed.
    Timeout,
    /// `"error"`: the provider gave an `Err` and no response, as when a connection is reset.
    Error,
    /// `"5xx"`: any status from 500 to 599.
    ServerError,
    /// This HTTP status, or the [one that a classifier gave](crate::Verdict::status).
    Status(u16),
    /// This gRPC code, whether the server sent it or a transport error maps to it.
    Grpc(u8),
}

impl RetryOn {
    pub(super) const DEFAULT: [Self; 2] = [Self::Failure, Self::Refusal];

    pub(crate) fn matches(self, verdict: &Verdict) -> bool {
        match self {
            Self::Failure => verdict.outcome.is_failure(),
            Self::Refusal => verdict.outcome.is_refusal(),
            Self::Timeout => verdict.ending == Ending::Timeout,
            Self::Error => verdict.ending == Ending::Error,
            Self::ServerError => matches!(verdict.status, Some(500..600)),
            Self::Status(status) => verdict.status == Some(status),
            Self::Grpc(code) => verdict.grpc_code == Some(code),
        }
    }

    pub(super) fn validate(&self) -> Result<(), ConfigError> {
        if let Self::Grpc(code) = *self {
            ensure!(
                (1..GRPC_CODES.len()).contains(&code.into()),
                "a gRPC code to retry must be from 1 to 16, not {code}"
            );
        }
        Ok(())
    }
}

impl FromStr for RetryOn {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let word = text.trim().to_ascii_uppercase().replace('-', "_");
        let code = (1..).zip(&GRPC_CODES[1..]).find(|(_, name)| **name == word);
        Ok(match (&*word, word.parse(), code) {
            ("FAILURE", ..) => Self::Failure,
            ("REFUSAL", ..) => Self::Refusal,
            ("TIMEOUT", ..) => Self::Timeout,
            ("ERROR", ..) => Self::Error,
            ("5XX", ..) => Self::ServerError,
            (_, Ok(status @ 400..600), _) => Self::Status(status),
            (.., Some((code, _))) => Self::Grpc(code),
            _ => {
                return Err(ConfigError::new(format_args!(
                    r#"expected "failure", "refusal", "timeout", "error", "5xx", a status from 400 to 599, or a gRPC code such as "UNAVAILABLE", not {text:?}"#
                )));
            }
        })
    }
}

/// The waits before retries; see [`Builder::backoff`](crate::Builder::backoff). Each is the one
/// before it times the multiplier, up to the longest, and then 20% more or less at random.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Backoff {
    initial: Duration,
    max: Duration,
    multiplier: f64,
}

impl Backoff {
    /// Before a call returns to a provider, unless the user gives another. These are Envoy's.
    pub(crate) const DEFAULT: Self =
        Self::new(Duration::from_millis(25), Duration::from_millis(250));

    /// From `initial`, doubling up to `max`.
    pub const fn new(initial: Duration, max: Duration) -> Self {
        Self {
            initial,
            max,
            multiplier: 2.0,
        }
    }

    /// How much longer each wait is than the last. The default is 2.
    #[must_use]
    pub fn multiplier(mut self, factor: f64) -> Self {
        self.multiplier = factor;
        self
    }

    /// The wait after `earlier` others. `bits` are random.
    pub(crate) fn wait(&self, earlier: u32, bits: u64) -> Duration {
        let nominal = self.initial.as_secs_f64() * self.multiplier.powf(earlier.into());
        let jitter = 1.0 + JITTER * (bits as i64 as f64 / i64::MAX as f64);
        Duration::from_secs_f64(nominal.min(self.max.as_secs_f64()) * jitter)
    }

    pub(super) fn validate(&self) -> Result<(), ConfigError> {
        ensure_span("a back-off's initial wait", self.initial)?;
        ensure_span("a back-off's longest wait", self.max)?;
        ensure!(
            self.multiplier > 0.0 && self.multiplier.is_finite(),
            "a back-off's multiplier must be above 0, not {}",
            self.multiplier
        );
        Ok(())
    }
}
