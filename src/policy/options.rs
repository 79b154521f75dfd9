//! What one call may say for itself.

use std::time::Duration;

/// Settings for one call, which take the place of its policy's.
///
/// Give them to [`Cluster::send_with`](crate::Cluster::send_with). The HTTP and gRPC clients find
/// them among a request's extensions.
///
/// ```
/// use std::time::Duration;
/// use tower_cluster::CallOptions;
///
/// let patient = CallOptions::new().timeout(Duration::from_secs(30)).repeatable(true);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct CallOptions {
    pub(crate) timeout: Option<Option<Duration>>,
    pub(crate) attempt_timeout: Option<Option<Duration>>,
    pub(crate) deadline: Option<Option<Duration>>,
    pub(crate) idle_timeout: Option<Option<Duration>>,
    pub(crate) repeatable: Option<bool>,
}

impl CallOptions {
    /// Nothing set yet.
    pub const fn new() -> Self {
        Self {
            timeout: None,
            attempt_timeout: None,
            deadline: None,
            idle_timeout: None,
            repeatable: None,
        }
    }

    /// The time until the response, longer or shorter than the policy's, or `None` for no limit.
    pub fn timeout(mut self, timeout: impl Into<Option<Duration>>) -> Self {
        self.timeout = Some(timeout.into());
        self
    }

    /// The same for each attempt.
    pub fn attempt_timeout(mut self, timeout: impl Into<Option<Duration>>) -> Self {
        self.attempt_timeout = Some(timeout.into());
        self
    }

    /// The same for the [`deadline`](crate::Builder::deadline), which covers a body too.
    pub fn deadline(mut self, deadline: impl Into<Option<Duration>>) -> Self {
        self.deadline = Some(deadline.into());
        self
    }

    /// The same for the [`idle_timeout`](crate::Builder::idle_timeout).
    pub fn idle_timeout(mut self, timeout: impl Into<Option<Duration>>) -> Self {
        self.idle_timeout = Some(timeout.into());
        self
    }

    /// Whether the call may run twice without harm. Repeating it also needs a
    /// [`Failover`](crate::Failover), which the HTTP and gRPC clients always have.
    pub fn repeatable(mut self, is_safe: bool) -> Self {
        self.repeatable = Some(is_safe);
        self
    }
}
