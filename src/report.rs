//! How an attempt ended. Statistics, health, limiters and metrics all read this one record.

use std::time::Duration;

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
#[non_exhaustive]
pub struct CallReport {
    /// The verdict, or `None` if the attempt was cancelled before it had one.
    pub outcome: Option<Outcome>,
    /// The time from sending to the response, or to the end if there was no response.
    pub first_byte: Duration,
    /// The time from sending to the end, a streamed body included.
    pub total: Duration,
    /// The permits that it took.
    pub cost: u32,
}

impl CallReport {
    /// The report of an attempt of cost 1 that ended at its response, after `latency`.
    pub fn new(outcome: impl Into<Option<Outcome>>, latency: Duration) -> Self {
        Self {
            outcome: outcome.into(),
            first_byte: latency,
            total: latency,
            cost: 1,
        }
    }

    #[inline]
    pub(crate) fn is_failure(&self) -> bool {
        self.outcome.is_some_and(Outcome::is_failure)
    }
}
