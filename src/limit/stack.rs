//! Two limits taken together, all or nothing.

use super::limiter::{Ask, Denial, Grant, LimitStatus, Limiter, Wait};
use super::quota::Quota;
use crate::error::ConfigError;
use crate::time::Time;

/// Two limits that a call must both pass. If either denies it, neither is spent.
/// Made by [`Quota::and`].
#[derive(Clone, Copy, Debug)]
pub struct Stack<A, B>(pub(super) A, pub(super) B);

impl<A: Quota, B: Quota> Quota for Stack<A, B> {
    type Limiter = Stack<A::Limiter, B::Limiter>;

    fn keys(&self) -> usize {
        self.0.keys().max(self.1.keys())
    }

    fn validate(&self) -> Result<(), ConfigError> {
        self.0.validate().and_then(|()| self.1.validate())
    }

    fn limiter(&self, provider: &str, now: Time) -> Self::Limiter {
        Stack(self.0.limiter(provider, now), self.1.limiter(provider, now))
    }

    fn retune(&self, limiter: &Self::Limiter, now: Time) -> bool {
        self.0.retune(&limiter.0, now) && self.1.retune(&limiter.1, now)
    }
}

impl<A: Limiter, B: Limiter> Limiter for Stack<A, B> {
    #[inline]
    fn acquire(&self, ask: &Ask<'_>) -> Result<Grant, Denial> {
        // Looking first keeps a flood that the second limit denies from borrowing from the first.
        if let Err(second) = self.1.check(ask) {
            return Err(later(self.0.check(ask).err(), second));
        }
        let mut grant = self.0.acquire(ask)?;
        let second = (self.1.acquire(ask)).inspect_err(|_| self.0.undo(ask, ask.now))?;
        grant.absorb(second);
        Ok(grant)
    }

    fn check(&self, ask: &Ask<'_>) -> Result<(), Denial> {
        let first = self.0.check(ask);
        self.1
            .check(ask)
            .map_err(|second| later(first.err(), second))?;
        first
    }

    fn undo(&self, ask: &Ask<'_>, now: Time) {
        self.0.undo(ask, now);
        self.1.undo(ask, now);
    }

    fn status(&self, now: Time) -> LimitStatus {
        self.0.status(now).and(self.1.status(now))
    }
}

/// The denial that lasts longer. On a tie, one key's, so that its waiters hold up no other key.
fn later(first: Option<Denial>, second: Denial) -> Denial {
    let rank = |denial: &Denial| {
        (
            denial.wait == Wait::Never,
            denial.is_final,
            denial.wait,
            denial.scope,
        )
    };
    first
        .filter(|first| rank(first) > rank(&second))
        .unwrap_or(second)
}
