//! A shared quota's settings.

use std::sync::Arc;

use super::lease::Lease;
use super::store::Store;
use super::terms::{Terms, key_end};
use crate::error::{ConfigError, ensure};
use crate::limit::algorithm::locked_quota;
use crate::limit::{
    Algorithm, Ask, Grant, LeakyBucket, LimitStatus, Quota, Signature, SlidingWindow, TokenBucket,
    Wait,
};
use crate::time::Time;

/// A quota that processes can share: a token bucket, a leaky bucket, or a fixed or sliding window.
pub trait Shareable: Quota + Into<Terms> {
    /// The same quota, counted in `store` by every process that gives it the same `name`.
    /// In a cluster each provider has a count of its own, as each key does under `per_key`.
    fn shared(self, store: &Store, name: &str) -> Shared {
        let validity = self.validate();
        let terms: Terms = self.into();
        Shared(Arc::new(Settings {
            key_start: terms.key_start(store.prefix(), name),
            terms,
            store: store.clone(),
            exact: false,
            outage: Outage::Share,
            first_share: 0.1,
            validity,
        }))
    }
}

impl Shareable for TokenBucket {}
impl Shareable for LeakyBucket {}
impl Shareable for SlidingWindow {}

/// What a client does while it cannot reach the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outage {
    /// Keeps to the share of the permits that it has lately had, so that the total stays near the limit.
    Share,
    /// Refuses every call.
    Refuse,
    /// Allows every call.
    Allow,
}

/// A quota that is counted in a [`Store`]. Made by [`Shareable::shared`].
///
/// With no permit in hand, a call waits for the store's answer, even where `max_wait` is zero.
/// [`Throttle::try_acquire`](crate::limit::Throttle::try_acquire) cannot, and answers `Busy`.
#[derive(Clone, Debug)]
pub struct Shared(Arc<Settings>);

#[derive(Clone, Debug)]
pub(super) struct Settings {
    pub(super) terms: Terms,
    pub(super) store: Store,
    pub(super) key_start: String,
    pub(super) exact: bool,
    pub(super) outage: Outage,
    pub(super) first_share: f64,
    validity: Result<(), ConfigError>,
}

impl Shared {
    /// Leases nothing, and so asks the store for every call. Quotas under 40 a second, and those
    /// with a burst under 4, are like this already.
    #[must_use]
    pub fn exact(mut self) -> Self {
        Arc::make_mut(&mut self.0).exact = true;
        self
    }

    /// What to do while the store cannot be reached. The default is [`Outage::Share`].
    #[must_use]
    pub fn on_outage(mut self, outage: Outage) -> Self {
        Arc::make_mut(&mut self.0).outage = outage;
        self
    }

    /// The share of the quota to keep to in an outage, if this client has not learned its own.
    /// The default is 0.1.
    #[must_use]
    pub fn first_share(mut self, share: f64) -> Self {
        Arc::make_mut(&mut self.0).first_share = share;
        self
    }

    fn check_settings(&self) -> Result<(), ConfigError> {
        let share = self.0.first_share;
        ensure!(
            share > 0.0 && share <= 1.0,
            "first_share must be above 0 and at most 1, not {share}"
        );
        self.0.validity.clone()
    }
}

locked_quota!(Shared, |this| Signature {
    is_shared: true,
    ..this.0.terms.rate.signature()
});

impl Algorithm for Shared {
    type State = Arc<Lease>;

    fn start(&self, provider: &str, key: Option<&[u8]>, _: Time) -> Arc<Lease> {
        Arc::new(Lease::new(key_end(provider, key)))
    }

    fn fits(&self, lease: &mut Arc<Lease>, ask: &Ask<'_>) -> Result<(), Wait> {
        lease.fits(&self.0, ask)
    }

    fn spend(&self, lease: &mut Arc<Lease>, ask: &Ask<'_>) -> Grant {
        lease.spend(&self.0, ask);
        Grant::default()
    }

    fn refund(&self, lease: &mut Arc<Lease>, ask: &Ask<'_>, now: Time) {
        lease.refund(&self.0, ask, now);
    }

    fn status(&self, lease: &mut Arc<Lease>, now: Time) -> LimitStatus {
        lease.status(&self.0, now)
    }

    fn is_idle(&self, lease: &mut Arc<Lease>, now: Time) -> bool {
        lease.is_idle(now)
    }

    fn adopt(&self, old: &Self, lease: &mut Arc<Lease>, now: Time) {
        let (was, is) = (&*old.0, &*self.0);
        if (&was.store, &was.key_start, was.terms) != (&is.store, &is.key_start, is.terms) {
            lease.change_terms(was, is, now);
        }
    }
}
