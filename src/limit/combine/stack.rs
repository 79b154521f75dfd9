//! Quotas that wrap others. Each only lists its [parts](Quota::parts), and one type runs them all,
//! so a limit keeps its count however a change wraps or reorders it.

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::set::AnyLimiter;
use crate::error::{ConfigError, ensure, ensure_ratio};
use crate::limit::limiter::Limiter;
use crate::limit::quota::{ErasedQuota, Part, Quota, Reserved};
use crate::tagged::Tagged;
use crate::time::Time;

/// The items of [`Quota`] that are the same for every wrapper.
macro_rules! run_as_parts {
    () => {
        type Limiter = AnyLimiter;

        fn limiter(&self, provider: &str, now: Time) -> AnyLimiter {
            AnyLimiter::new(&self.parts(), provider, now)
        }

        fn retune(&self, limiter: &AnyLimiter, now: Time) -> bool {
            limiter.migrate(&self.parts(), now);
            true
        }
    };
}

/// Two limits that a call must both pass. If either denies it, neither is spent.
/// Made by [`Quota::and`].
#[derive(Clone, Copy, Debug)]
pub struct Stack<A, B>(pub(in crate::limit) A, pub(in crate::limit) B);

impl<A: Quota, B: Quota> Quota for Stack<A, B> {
    run_as_parts!();

    fn validate(&self) -> Result<(), ConfigError> {
        self.0.validate().and_then(|()| self.1.validate())
    }

    fn keys(&self) -> usize {
        self.0.keys().max(self.1.keys())
    }

    fn parts(&self) -> Vec<Part<'_>> {
        [self.0.parts(), self.1.parts()].concat()
    }
}

/// A limit with part of its capacity kept for high priorities. Made by [`Quota::reserve`].
#[derive(Clone, Copy, Debug)]
pub struct Reserve<Q> {
    pub(in crate::limit) quota: Q,
    pub(in crate::limit) share: f64,
    pub(in crate::limit) priority: u8,
}

impl<Q: Quota> Reserve<Q> {
    fn reserved(&self) -> Reserved {
        let fresh = self.quota.limiter("", Time::ZERO);
        let capacity = fresh.status(Time::ZERO).capacity;
        let kept = (capacity as f64 * self.share).round() as u64;
        Reserved {
            priority: self.priority,
            kept,
            open: capacity.saturating_sub(kept),
        }
    }
}

impl<Q: Quota> Quota for Reserve<Q> {
    run_as_parts!();

    fn validate(&self) -> Result<(), ConfigError> {
        self.quota.validate()?;
        ensure_ratio("a reserved share", self.share)?;
        ensure!(
            self.priority > 0,
            "a share reserved for priority 0 is open to every call"
        );
        let Reserved { kept, open, .. } = self.reserved();
        ensure!(
            kept > 0 && open > 0,
            "reserving {} of a capacity of {} must leave at least one permit on each side",
            self.share,
            kept + open
        );
        Ok(())
    }

    fn keys(&self) -> usize {
        self.quota.keys()
    }

    fn parts(&self) -> Vec<Part<'_>> {
        let (mut parts, reserved) = (self.quota.parts(), self.reserved());
        for part in &mut parts {
            Arc::make_mut(&mut part.terms).reserves.push(reserved);
        }
        parts
    }
}

/// A limit that refuses the calls that it would hold too long. Made by [`Quota::refuse_after`].
#[derive(Clone, Copy, Debug)]
pub struct MaxWait<Q> {
    pub(in crate::limit) quota: Q,
    pub(in crate::limit) max_wait: Duration,
}

impl<Q: Quota> Quota for MaxWait<Q> {
    run_as_parts!();

    fn validate(&self) -> Result<(), ConfigError> {
        self.quota.validate()
    }

    fn keys(&self) -> usize {
        self.quota.keys()
    }

    fn parts(&self) -> Vec<Part<'_>> {
        let mut parts = self.quota.parts();
        for part in &mut parts {
            let own = &mut Arc::make_mut(&mut part.terms).max_wait;
            *own = Some(own.map_or(self.max_wait, |own| own.min(self.max_wait)));
        }
        parts
    }
}

/// Any [`Quota`], for when the kind is chosen at run time. A [`Throttle`](crate::limit::Throttle)
/// of this type can change to any other kind of limit. Two are equal if they are clones of one.
#[derive(Clone, PartialEq)]
pub struct AnyQuota(Tagged<dyn ErasedQuota>);

impl AnyQuota {
    /// Hides the type of `quota`.
    pub fn new(quota: impl Quota) -> Self {
        match (&quota as &dyn Any).downcast_ref::<Self>() {
            Some(erased) => erased.clone(),
            None => Self(Tagged::new(Arc::new(quota))),
        }
    }

    /// Makes it equal to any other that was made from equal settings.
    #[cfg(feature = "config")]
    pub(crate) fn made_from(self, origin: impl Any + Send + Sync + PartialEq) -> Self {
        Self(self.0.made_from(origin))
    }

    /// One quota that is all of `quotas`; `None` if there are none.
    #[cfg(feature = "config")]
    pub(crate) fn all(quotas: impl Iterator<Item = Self>) -> Option<Self> {
        quotas.reduce(|first, second| Self::new(first.and(second)))
    }
}

impl Quota for AnyQuota {
    run_as_parts!();

    fn validate(&self) -> Result<(), ConfigError> {
        self.0.erased_validate()
    }

    fn keys(&self) -> usize {
        self.0.erased_keys()
    }

    fn parts(&self) -> Vec<Part<'_>> {
        self.0.erased_parts()
    }
}

impl fmt::Debug for AnyQuota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
