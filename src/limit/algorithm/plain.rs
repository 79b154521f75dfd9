//! Limits written as arithmetic on a plain state, with the locking done for them.

use crate::limit::ask::{Ask, Denial, Wait};
use crate::limit::grant::Grant;
use crate::limit::limiter::{LimitStatus, Limiter};
use crate::limit::quota::Quota;
use crate::sync::{Lock, Mutex};
use crate::time::Time;

/// A limit whose state is a plain value. [`Locked`] makes a [`Limiter`] of one such state, and
/// [`Keyed`](crate::limit::Keyed) keeps one for each key. Its methods run under a lock, and must not block.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be counted for each key",
    note = "call `per_key` on the plain limit, before `and`, `reserve` or `refuse_after`"
)]
pub trait Algorithm: Quota + Clone {
    /// What is remembered between calls.
    type State: Send + 'static;

    /// The state of a limit that nobody has used, for a provider and perhaps a key.
    fn start(&self, provider: &str, key: Option<&[u8]>, now: Time) -> Self::State;

    /// Whether [`Ask::need`] fits, and if not, when it will.
    fn fits(&self, state: &mut Self::State, ask: &Ask<'_>) -> Result<(), Wait>;

    /// Spends a cost that has just been found to fit.
    fn spend(&self, state: &mut Self::State, ask: &Ask<'_>) -> Grant;

    /// See [`Limiter::undo`].
    fn refund(&self, state: &mut Self::State, ask: &Ask<'_>, now: Time);

    /// How much is left.
    fn status(&self, state: &mut Self::State, now: Time) -> LimitStatus;

    /// Whether starting afresh would allow nothing that this state does not.
    fn is_idle(&self, state: &mut Self::State, now: Time) -> bool {
        let status = self.status(state, now);
        status.available == status.capacity
    }

    /// Converts a state that was kept under the settings `old` to these.
    fn adopt(&self, old: &Self, state: &mut Self::State, now: Time);
}

/// One state of an [`Algorithm`], behind a lock.
pub struct Locked<A: Algorithm>(Mutex<(A, A::State)>);

impl<A: Algorithm> Locked<A> {
    /// What [`Quota::limiter`] returns for an algorithm.
    pub fn new(algorithm: &A, provider: &str, now: Time) -> Self {
        Self::resume(algorithm, algorithm.start(provider, None, now))
    }

    pub(in crate::limit) fn resume(algorithm: &A, state: A::State) -> Self {
        Self(Mutex::new((algorithm.clone(), state)))
    }

    /// Gives up its state to `heir`, and starts afresh.
    pub(in crate::limit) fn take_state(&self, heir: &A, now: Time) -> A::State {
        let (algorithm, state) = &mut *self.0.locked();
        heir.adopt(algorithm, state, now);
        std::mem::replace(state, algorithm.start("", None, now))
    }

    /// What [`Quota::retune`] does for an algorithm. It always succeeds.
    pub fn retune(&self, new: &A, now: Time) -> bool {
        let (algorithm, state) = &mut *self.0.locked();
        new.adopt(algorithm, state, now);
        *algorithm = new.clone();
        true
    }
}

impl<A: Algorithm> Limiter for Locked<A> {
    #[inline]
    fn acquire(&self, ask: &Ask<'_>) -> Result<Grant, Denial> {
        let (algorithm, state) = &mut *self.0.locked();
        algorithm.fits(state, ask)?;
        Ok(algorithm.spend(state, ask))
    }

    fn check(&self, ask: &Ask<'_>) -> Result<(), Denial> {
        let (algorithm, state) = &mut *self.0.locked();
        Ok(algorithm.fits(state, &ask.look())?)
    }

    fn undo(&self, ask: &Ask<'_>, now: Time) {
        let (algorithm, state) = &mut *self.0.locked();
        algorithm.refund(state, ask, now);
    }

    fn status(&self, now: Time) -> LimitStatus {
        let (algorithm, state) = &mut *self.0.locked();
        algorithm.status(state, now)
    }
}

impl<A: Algorithm> std::fmt::Debug for Locked<A> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Locked").field(&self.0.locked().0).finish()
    }
}

/// Implements [`Quota`] through [`Locked`] for an algorithm with a `check_settings` method,
/// given the function that makes its signature.
macro_rules! locked_quota {
    ($algorithm:ty, $signature:expr) => {
        impl $crate::limit::Quota for $algorithm {
            type Limiter = $crate::limit::Locked<Self>;

            fn validate(&self) -> Result<(), $crate::error::ConfigError> {
                self.check_settings()
            }

            fn limiter(&self, provider: &str, now: $crate::time::Time) -> Self::Limiter {
                $crate::limit::Locked::new(self, provider, now)
            }

            fn retune(&self, limiter: &Self::Limiter, now: $crate::time::Time) -> bool {
                limiter.retune(self, now)
            }

            fn signature(&self) -> $crate::limit::Signature {
                let signature: fn(&Self) -> $crate::limit::Signature = $signature;
                signature(self)
            }
        }
    };
}
pub(crate) use locked_quota;
