//! How an attempt ended. Statistics, health, limiters and metrics all read this one record.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::time::nanos;

/// The verdict on an attempt. By default `Ok` is a success and `Err` is the provider's fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Outcome {
    /// The provider did its job.
    Success,
    /// The request was wrong. It is not repeated, and says nothing about the provider.
    CallerFault,
    /// The provider failed, perhaps after acting. It is repeated only if it is marked safe.
    ProviderFault,
    /// The provider failed before it could have acted, so repeating the call is always safe.
    NeverSent,
    /// The provider did not act and did nothing wrong, as when it was recycling the connection.
    /// The call is sent again, perhaps to the same provider.
    Unprocessed,
    /// The provider is full, as a 429 says. It is avoided, and never ejected for it. It may have
    /// acted, so the call is repeated only if it is marked safe.
    Refused,
    /// The provider is full, and says that it did not act. The call goes to another provider.
    Shed,
}

impl Outcome {
    /// Whether it counts against the provider.
    #[inline]
    pub fn is_failure(self) -> bool {
        matches!(self, Self::ProviderFault | Self::NeverSent)
    }

    /// Whether the provider said that it is full.
    #[inline]
    pub fn is_refusal(self) -> bool {
        matches!(self, Self::Refused | Self::Shed)
    }

    /// `Ok` is a success, and `Err` is the provider's fault.
    #[inline]
    pub(crate) fn of<T, E>(result: &Result<T, E>) -> Self {
        match result {
            Ok(_) => Self::Success,
            Err(_) => Self::ProviderFault,
        }
    }
}

/// How one attempt ended. Every attempt that a provider was given ends in exactly one report: at
/// its response, at the end of a streamed body, at its timeout, or when it is cancelled.
///
/// Read them with [`Builder::on_report`](crate::Builder::on_report), or in a limiter with
/// [`Release::on_report`](crate::limit::custom::Release::on_report).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CallReport {
    pub(crate) outcome: Option<Outcome>,
    pub(crate) first_byte_nanos: u64,
    pub(crate) total_nanos: u64,
    pub(crate) cost: u32,
}

impl CallReport {
    /// The report of an attempt of cost 1 that ended at its response, after `latency`.
    pub fn new(outcome: impl Into<Option<Outcome>>, latency: Duration) -> Self {
        Self {
            outcome: outcome.into(),
            first_byte_nanos: nanos(latency),
            total_nanos: nanos(latency),
            cost: 1,
        }
    }

    /// The verdict, or `None` if the attempt was cancelled before it had one.
    pub fn outcome(&self) -> Option<Outcome> {
        self.outcome
    }

    /// The time from sending to the response, or to the end if there was no response. Time spent
    /// waiting for the caller to upload the request is left out.
    pub fn first_byte(&self) -> Duration {
        Duration::from_nanos(self.first_byte_nanos)
    }

    /// The time from sending to the end, a streamed body included.
    pub fn total(&self) -> Duration {
        Duration::from_nanos(self.total_nanos)
    }

    /// The permits that it took.
    pub fn cost(&self) -> u32 {
        self.cost
    }

    #[inline]
    pub(crate) fn is_failure(&self) -> bool {
        self.outcome.is_some_and(Outcome::is_failure)
    }
}

/// Which provider gave a call's reply or error, and how many attempts the call made.
///
/// [`ResponseFuture::attributed`](crate::ResponseFuture::attributed) gives one for any call. The HTTP
/// and gRPC clients also put one among each response's extensions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AnsweredBy {
    pub(crate) provider: Arc<str>,
    pub(crate) attempts: u32,
}

impl AnsweredBy {
    /// The provider's name.
    pub fn provider(&self) -> &str {
        &self.provider
    }

    /// The attempts of every kind, the first included.
    pub fn attempts(&self) -> u32 {
        self.attempts
    }
}

impl fmt::Display for AnsweredBy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plural = if self.attempts == 1 { "" } else { "s" };
        write!(f, "{} ({} attempt{plural})", self.provider, self.attempts)
    }
}
