//! A limit's settings, from which running limiters are made.

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::algorithm::Algorithm;
use super::impatient::Impatient;
use super::keyed::Keyed;
use super::limiter::{Ask, Limiter};
use super::reserve::Reserve;
use super::stack::Stack;
use crate::error::ConfigError;
use crate::time::Time;

/// The settings of a limit: a factory that makes one [`Limiter`] for each provider.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a quota",
    label = "expected a quota such as `TokenBucket::per_second(100)`"
)]
pub trait Quota: fmt::Debug + Send + Sync + 'static {
    /// The running form of this quota.
    type Limiter: Limiter;

    /// Checks the settings. The other methods are called only if this passes.
    fn validate(&self) -> Result<(), ConfigError>;

    /// Makes a limiter for the named provider. The name is empty if the limit is not a provider's.
    fn limiter(&self, provider: &str, now: Time) -> Self::Limiter;

    /// Gives a running limiter these settings; what it has spent stays spent.
    /// Returns `false` if it cannot take them, and must be replaced.
    fn retune(&self, limiter: &Self::Limiter, now: Time) -> bool;

    /// How many keys it reads of a call, so that a cluster which gives fewer can be refused.
    fn keys(&self) -> usize {
        0
    }

    /// Both this limit and `other`, taken all or nothing.
    fn and<Q: Quota>(self, other: Q) -> Stack<Self, Q>
    where
        Self: Sized,
    {
        Stack(self, other)
    }

    /// Keeps `share` of the capacity (the burst, the window's limit or the slots) for calls of
    /// `priority` or higher. Other calls are denied once only that share is left.
    fn reserve(self, share: f64, priority: u8) -> Reserve<Self>
    where
        Self: Sized,
    {
        Reserve {
            quota: self,
            share,
            priority,
        }
    }

    /// Refuses a call that this limit would hold for longer than `max_wait`, even if the line would
    /// let it wait. With zero, one limit of a stack refuses its excess while another delays its own.
    fn refuse_after(self, max_wait: Duration) -> Impatient<Self>
    where
        Self: Sized,
    {
        Impatient::new(self, max_wait)
    }

    /// This limit for each key separately.
    fn per_key(self) -> Keyed<Self>
    where
        Self: Algorithm,
    {
        Keyed::new(self)
    }
}

/// Any [`Quota`], for when the kind is chosen at run time.
#[derive(Clone)]
pub struct AnyQuota(Arc<dyn ErasedQuota>);

impl AnyQuota {
    /// Hides the type of `quota`.
    pub fn new(quota: impl Quota) -> Self {
        match (&quota as &dyn Any).downcast_ref::<Self>() {
            Some(erased) => erased.clone(),
            None => Self(Arc::new(quota)),
        }
    }

    /// One quota that is all of `quotas`; `None` if there are none.
    pub(crate) fn all(quotas: impl Iterator<Item = Self>) -> Option<Self> {
        quotas.reduce(|first, second| Self::new(first.and(second)))
    }

    pub(crate) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// The limiter to use in place of `old`: itself retuned, or a new one with no more left.
    pub(crate) fn succeed(
        &self,
        old: Option<&Arc<dyn Limiter>>,
        provider: &str,
        now: Time,
    ) -> Arc<dyn Limiter> {
        match old {
            Some(old) if self.retune(old, now) => Arc::clone(old),
            Some(old) => self.limiter_with(old.status(now).available, provider, now),
            None => self.limiter(provider, now),
        }
    }

    /// A new limiter that starts with at most `available` permits.
    pub(crate) fn limiter_with(
        &self,
        available: u64,
        provider: &str,
        now: Time,
    ) -> Arc<dyn Limiter> {
        let limiter = self.limiter(provider, now);
        spend_down(&*limiter, available, now);
        limiter
    }
}

/// Spends from `limiter` until at most `available` permits are left.
pub(crate) fn spend_down(limiter: &dyn Limiter, available: u64, now: Time) {
    let excess = limiter.status(now).available.saturating_sub(available);
    if let Ok(excess @ 1..) = u32::try_from(excess) {
        drop(limiter.acquire(&Ask::new(now, excess)));
    }
}

impl Quota for AnyQuota {
    type Limiter = Arc<dyn Limiter>;

    fn validate(&self) -> Result<(), ConfigError> {
        self.0.validate_erased()
    }

    fn limiter(&self, provider: &str, now: Time) -> Self::Limiter {
        self.0.limiter_erased(provider, now)
    }

    fn retune(&self, limiter: &Self::Limiter, now: Time) -> bool {
        self.0.retune_erased(&**limiter, now)
    }

    fn keys(&self) -> usize {
        self.0.keys_erased()
    }
}

impl fmt::Debug for AnyQuota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

trait ErasedQuota: fmt::Debug + Send + Sync {
    fn validate_erased(&self) -> Result<(), ConfigError>;
    fn limiter_erased(&self, provider: &str, now: Time) -> Arc<dyn Limiter>;
    fn retune_erased(&self, limiter: &dyn Any, now: Time) -> bool;
    fn keys_erased(&self) -> usize;
}

impl<Q: Quota> ErasedQuota for Q {
    fn keys_erased(&self) -> usize {
        self.keys()
    }

    fn validate_erased(&self) -> Result<(), ConfigError> {
        self.validate()
    }

    fn limiter_erased(&self, provider: &str, now: Time) -> Arc<dyn Limiter> {
        Arc::new(self.limiter(provider, now))
    }

    fn retune_erased(&self, limiter: &dyn Any, now: Time) -> bool {
        limiter
            .downcast_ref()
            .is_some_and(|limiter| self.retune(limiter, now))
    }
}
