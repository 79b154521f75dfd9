//! How an attempt ended. Statistics, health, limiters and metrics all read this one record.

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
}

impl Outcome {
    /// Whether it counts against the provider.
    #[inline]
    pub fn is_failure(self) -> bool {
        matches!(self, Self::ProviderFault | Self::NeverSent)
    }

    /// The default verdict.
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

    /// The time from sending to the response, or to the end if there was no response.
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
