//! A limit's settings, from which running limiters are made.

use std::any::{Any, TypeId};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::algorithm::Algorithm;
use super::combine::{Keyed, MaxWait, Reserve, Stack};
use super::limiter::Limiter;
use crate::error::ConfigError;
use crate::time::Time;

/// The settings of a limit: a factory that makes one [`Limiter`] for each provider.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a quota",
    label = "expected a quota such as `TokenBucket::per_second(100)`"
)]
pub trait Quota: fmt::Debug + Send + Sync + Sized + 'static {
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

    /// What it counts. When a stack of limits changes, each new limit continues the count of the
    /// old one whose signature is nearest, wherever that stood in the stack.
    fn signature(&self) -> Signature {
        Signature::default()
    }

    /// The single limits that it is made of. Only a quota that stacks others needs to override this.
    fn parts(&self) -> Vec<Part<'_>> {
        let terms = PartTerms {
            type_id: TypeId::of::<Self>(),
            signature: self.signature(),
            reserves: Vec::new(),
            max_wait: None,
        };
        vec![Part {
            quota: self,
            terms: Arc::new(terms),
        }]
    }

    /// Both this limit and `other`, taken all or nothing.
    fn and<Q: Quota>(self, other: Q) -> Stack<Self, Q> {
        Stack(self, other)
    }

    /// Keeps `share` of the capacity (the burst, the window's limit or the slots) for calls of
    /// `priority` or higher. Other calls are denied once only that share is left.
    fn reserve(self, share: f64, priority: u8) -> Reserve<Self> {
        Reserve {
            quota: self,
            share,
            priority,
        }
    }

    /// Refuses a call that this limit would hold for longer than `max_wait`, even if the queue would
    /// let it wait. With zero, one limit of a stack refuses its excess while another delays its own.
    fn refuse_after(self, max_wait: Duration) -> MaxWait<Self> {
        MaxWait {
            quota: self,
            max_wait,
        }
    }

    /// This limit for each key separately.
    fn per_key(self) -> Keyed<Self>
    where
        Self: Algorithm,
    {
        Keyed::new(self)
    }
}

/// What a limit counts; see [`Quota::signature`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Signature {
    /// The permits of one period, or the slots of a concurrency limit.
    pub permits: f64,
    /// `None` if it does not count by time.
    pub period: Option<Duration>,
    /// Tells which of a call's keys it counts by, if any.
    pub key: Option<u64>,
    /// Whether its count is kept outside this process, and so takes over no local one.
    pub is_shared: bool,
}

impl Signature {
    /// That of a limit of `permits` in each `period`, or in flight if there is no period.
    pub fn new(permits: impl Into<f64>, period: impl Into<Option<Duration>>) -> Self {
        Self {
            permits: permits.into(),
            period: period.into(),
            ..Self::default()
        }
    }
}

/// One limit of a stack; see [`Quota::parts`].
#[derive(Clone, Debug)]
pub struct Part<'a> {
    pub(super) quota: &'a dyn ErasedQuota,
    pub(super) terms: Arc<PartTerms>,
}

/// The settings of a part that have no running state, so that they can change with nothing lost.
#[derive(Clone, Debug)]
pub(super) struct PartTerms {
    pub(super) type_id: TypeId,
    pub(super) signature: Signature,
    pub(super) reserves: Vec<Reserved>,
    pub(super) max_wait: Option<Duration>,
}

/// Calls below `priority` must leave `kept` permits, and so can never take more than `open`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Reserved {
    pub(super) priority: u8,
    pub(super) kept: u64,
    pub(super) open: u64,
}

/// [`Quota`] as a trait object.
pub(super) trait ErasedQuota: fmt::Debug + Send + Sync {
    fn erased_validate(&self) -> Result<(), ConfigError>;
    fn erased_limiter(&self, provider: &str, now: Time) -> Arc<dyn Limiter>;
    fn erased_retune(&self, limiter: &dyn Any, now: Time) -> bool;
    fn erased_keys(&self) -> usize;
    fn erased_parts(&self) -> Vec<Part<'_>>;
}

impl<Q: Quota> ErasedQuota for Q {
    fn erased_validate(&self) -> Result<(), ConfigError> {
        self.validate()
    }

    fn erased_limiter(&self, provider: &str, now: Time) -> Arc<dyn Limiter> {
        Arc::new(self.limiter(provider, now))
    }

    fn erased_retune(&self, limiter: &dyn Any, now: Time) -> bool {
        (limiter.downcast_ref()).is_some_and(|limiter| self.retune(limiter, now))
    }

    fn erased_keys(&self) -> usize {
        self.keys()
    }

    fn erased_parts(&self) -> Vec<Part<'_>> {
        self.parts()
    }
}
