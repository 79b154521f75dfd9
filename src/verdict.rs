//! What a classifier makes of a result: its outcome, and what the provider said about trying again.

use std::time::Duration;

use crate::error::Error;
use crate::report::Outcome;

/// The longest pause that a provider gets for asking, unless its connection has another `max_pause`.
pub(crate) const MAX_PAUSE: Duration = Duration::from_secs(30);

pub(crate) const DEADLINE_EXCEEDED: u8 = 4;

/// An [`Outcome`], with the details that retries and pauses go by. A
/// [classifier](crate::Builder::classify) may give either.
///
/// ```
/// use std::time::Duration;
/// use tower_cluster::{Outcome, Verdict};
///
/// let over_quota = Verdict::from(Outcome::Shed).status(429).retry_after(Duration::from_secs(2));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Verdict {
    pub(crate) outcome: Outcome,
    pub(crate) ending: Ending,
    pub(crate) status: Option<u16>,
    pub(crate) grpc_code: Option<u8>,
    pushback: Pushback,
    /// For how long other calls keep away.
    pause_millis: u32,
}

/// What ended an attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    Response,
    Error,
    Timeout,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Pushback {
    None,
    Millis(u32),
    NoRetry,
}

impl Verdict {
    /// The provider's status code, for [`RetryOn::Status`](crate::RetryOn::Status) and for the status.
    pub fn status(mut self, code: u16) -> Self {
        self.status = Some(code);
        self
    }

    /// The provider asked to be left alone for this long. The call does not return there sooner,
    /// and the provider is paused for as long, up to 30 s.
    pub fn retry_after(self, wait: Duration) -> Self {
        self.pushback(wait, MAX_PAUSE)
    }

    /// The provider asked that the call not be repeated anywhere.
    pub fn no_retry(mut self) -> Self {
        self.pushback = Pushback::NoRetry;
        self
    }

    pub(crate) fn pushback(mut self, wait: Duration, max_pause: Duration) -> Self {
        let millis =
            |span: Duration| u32::try_from(span.as_nanos().div_ceil(1_000_000)).unwrap_or(u32::MAX);
        self.pushback = Pushback::Millis(millis(wait));
        self.pause_millis = millis(wait.min(max_pause));
        self
    }

    pub(crate) fn timed_out() -> Self {
        Self {
            ending: Ending::Timeout,
            grpc_code: Some(DEADLINE_EXCEEDED),
            ..Outcome::ProviderFault.into()
        }
    }

    pub(crate) fn is_out_of_time(&self) -> bool {
        self.grpc_code == Some(DEADLINE_EXCEEDED)
    }

    pub(crate) fn wait(&self) -> Option<Duration> {
        match self.pushback {
            Pushback::Millis(millis) => Some(Duration::from_millis(millis.into())),
            _ => None,
        }
    }

    pub(crate) fn forbids_retry(&self) -> bool {
        self.pushback == Pushback::NoRetry
    }

    pub(crate) fn pause(&self) -> Option<Duration> {
        let is_providers = self.outcome.is_failure() || self.outcome.is_refusal();
        (is_providers && self.pause_millis > 0)
            .then(|| Duration::from_millis(self.pause_millis.into()))
    }

    /// This, with the details that it leaves out taken from `earlier`.
    pub(crate) fn or(self, earlier: Self) -> Self {
        let asked = match self.pushback {
            Pushback::None => earlier,
            _ => self,
        };
        Self {
            outcome: self.outcome,
            ending: earlier.ending,
            status: self.status.or(earlier.status),
            grpc_code: self.grpc_code.or(earlier.grpc_code),
            ..asked
        }
    }

    /// Its codes in words, such as "status 503" or "UNAVAILABLE".
    pub(crate) fn describe(&self) -> Option<String> {
        let name = self
            .grpc_code
            .and_then(|code| GRPC_CODES.get(code as usize));
        match (self.ending, self.status) {
            (Ending::Timeout, _) => Some("timed out".to_owned()),
            (_, Some(status)) if status != 200 || name.is_none() => {
                Some(format!("status {status}"))
            }
            _ => name.map(|&name| name.to_owned()),
        }
    }
}

/// The names of gRPC's status codes, in order.
pub(crate) const GRPC_CODES: [&str; 17] = [
    "OK",
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "UNAUTHENTICATED",
];

impl From<Outcome> for Verdict {
    #[inline]
    fn from(outcome: Outcome) -> Self {
        Self {
            outcome,
            ending: Ending::Response,
            status: None,
            grpc_code: None,
            pushback: Pushback::None,
            pause_millis: 0,
        }
    }
}

/// For a provider that is itself a [`LimitLayer`](crate::limit::LimitLayer) or a cluster. A limit's
/// refusal is [shed](Outcome::Shed). It pauses nothing, because the limit may be one caller's.
impl<E> From<&Error<E>> for Verdict {
    fn from(error: &Error<E>) -> Self {
        let shed = Self::from(Outcome::Shed);
        match error {
            Error::Limited { retry_after } => shed.pushback(*retry_after, Duration::ZERO),
            Error::Busy | Error::TooCostly => shed,
            _ => Outcome::ProviderFault.into(),
        }
    }
}
