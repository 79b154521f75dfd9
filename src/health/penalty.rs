//! Why calls are being kept from a provider, as the status shows it.

use std::fmt;
use std::time::Duration;

/// Why a provider is ejected, paused or avoided, and for how long.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Penalty {
    /// Which of the three it is.
    pub kind: PenaltyKind,
    /// What the provider did, such as "its last 5 calls failed".
    pub reason: String,
    /// Its last error or status, on one line, with any password in a URL masked.
    pub last_error: Option<String>,
    /// The time until the pause ends, or until its next trial call is due. Where many providers
    /// are failing or calls are few, that call may come later.
    pub remaining: Duration,
}

/// The ways in which calls are kept from a provider. Under each, it still gets a call that would
/// otherwise be refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PenaltyKind {
    /// Its calls have gone badly, so it gets only a trial call now and then.
    Avoided,
    /// It asked to be left alone.
    Paused,
    /// It has been shown to fail while the others do not.
    Ejected,
}

impl fmt::Display for Penalty {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            PenaltyKind::Avoided => "avoided",
            PenaltyKind::Paused => "paused",
            PenaltyKind::Ejected => "ejected",
        };
        match self.remaining {
            Duration::ZERO => write!(f, "{kind} until a trial call succeeds: {}", self.reason)?,
            left => write!(f, "{kind} for {left:.1?}: {}", self.reason)?,
        }
        (self.last_error.iter()).try_for_each(|error| write!(f, "; last error: {error}"))
    }
}
