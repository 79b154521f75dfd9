//! Errors in settings. Messages quote users' input, so each is shortened and has its credentials
//! masked when it is made.

use std::cell::RefCell;
use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use crate::time::CENTURY;

/// The most bytes kept of one quoted value, and of a whole message.
const MAX_WORD: usize = 240;
const MAX_MESSAGE: usize = 800;

/// A setting that was not accepted. Whatever was running keeps running.
#[derive(Clone, PartialEq, Eq)]
pub struct ConfigError {
    kind: ConfigErrorKind,
    message: String,
}

/// What is wrong, for programs that act on a [`ConfigError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ConfigErrorKind {
    /// A setting is malformed, out of range, or in conflict with another.
    Invalid,
    /// A file could not be read.
    Io,
    /// An update names a provider that the cluster does not have.
    UnknownProvider,
    /// A server that the settings name could not be used. The same settings may work later.
    Unavailable,
    /// A strategy, router, quota or function that was given to the cluster panicked.
    Panicked,
}

impl ConfigError {
    /// An [invalid](ConfigErrorKind::Invalid) setting. `message` names it, and what was expected.
    pub fn new(message: impl fmt::Display) -> Self {
        Self::of_kind(ConfigErrorKind::Invalid, message)
    }

    /// What is wrong.
    pub fn kind(&self) -> ConfigErrorKind {
        self.kind
    }

    pub(crate) fn of_kind(kind: ConfigErrorKind, message: impl fmt::Display) -> Self {
        let message = redact(&message.to_string());
        let words: Vec<_> = (message.split(' '))
            .map(|word| shorten(word, MAX_WORD))
            .collect();
        let message = shorten(&words.join(" "), MAX_MESSAGE);
        Self { kind, message }
    }

    pub(crate) fn panicked(what: &str) -> Self {
        Self::of_kind(ConfigErrorKind::Panicked, format_args!("{what} panicked"))
    }

    /// Says where the error arose.
    pub(crate) fn within(self, place: impl fmt::Display) -> Self {
        Self::of_kind(self.kind, format_args!("{place}: {}", self.message))
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl fmt::Debug for ConfigError {
    /// The plain message, because `main` and `unwrap` show errors this way.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for ConfigError {}

/// Why a running cluster was not changed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum UpdateError {
    /// The change is wrong. The cluster runs on as it was.
    Rejected(ConfigError),
    /// The cluster has shut down, or the runtime that it was built on has.
    Closed,
}

impl From<ConfigError> for UpdateError {
    fn from(error: ConfigError) -> Self {
        Self::Rejected(error)
    }
}

impl fmt::Display for UpdateError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rejected(error) => error.fmt(f),
            Self::Closed => f.write_str("the cluster has shut down"),
        }
    }
}

impl std::error::Error for UpdateError {}

/// An error found by a function that returns a closure, and so cannot return the error.
///
/// The closure keeps this. The next setter that is called on the same thread, which is the one that
/// the closure is passed to, takes the error and fails the build with it.
#[derive(Clone)]
pub(crate) struct DeferredError {
    _error: Arc<ConfigError>,
}

thread_local! {
    /// Weak, so that a closure that was dropped unused fails nothing.
    static DEFERRED: RefCell<Weak<ConfigError>> = const { RefCell::new(Weak::new()) };
}

impl DeferredError {
    #[cfg_attr(not(feature = "http"), expect(dead_code))]
    pub(crate) fn new(error: ConfigError) -> Self {
        let error = Arc::new(error);
        DEFERRED.set(Arc::downgrade(&error));
        Self { _error: error }
    }

    pub(crate) fn take() -> Option<ConfigError> {
        DEFERRED.take().upgrade().map(Arc::unwrap_or_clone)
    }
}

/// Masks the user, password and query of each URL in `text`, and the start of `user:password@host`.
pub(crate) fn redact(text: &str) -> String {
    let redact_word = |word: &str| {
        let start = word.find("://").map(|scheme| scheme + 3);
        let start = start.unwrap_or(word.len() - word.trim_start_matches(['"', '`']).len());
        let (prefix, rest) = word.split_at(start);
        let rest = match rest.rsplit_once('@') {
            Some((user, host)) if prefix.ends_with('/') || user.contains(':') => {
                format!("***@{host}")
            }
            _ => rest.to_owned(),
        };
        match rest.split_once('?').filter(|_| prefix.ends_with('/')) {
            Some((path, query)) => {
                let end = query.trim_end_matches(['"', '`', ',', ':', ';']).len();
                format!("{prefix}{path}?***{}", &query[end..])
            }
            None => format!("{prefix}{rest}"),
        }
    };
    let words: Vec<_> = text.split(' ').map(redact_word).collect();
    words.join(" ")
}

/// Cuts from the middle, because a message starts with the place and ends with the cause.
pub(crate) fn shorten(text: &str, max_bytes: usize) -> String {
    if text.len() <= max_bytes {
        return text.to_owned();
    }
    let kept = (max_bytes - '…'.len_utf8()) / 2;
    let head = &text[..text.floor_char_boundary(kept)];
    let tail = &text[text.ceil_char_boundary(text.len() - kept)..];
    format!("{head}…{tail}")
}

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
