//! What calls read: the providers and the tables prepared for them.

use std::any::Any;
use std::sync::{Arc, Mutex};

use arc_swap::ArcSwap;

use crate::balance::{LoadBalance, WeightedRandom};
use crate::limit::{AtomicBucket, Limiter, spend_down};
use crate::provider::{Endpoint, Provider};
use crate::route::{Chain, Router};
use crate::sync::{Lock, contain};
use crate::time::Clock;

/// Where the directory publishes.
pub(crate) struct Board<S, Req> {
    pub(crate) snapshot: ArcSwap<Snapshot<S, Req>>,
    pub(crate) discovery: Mutex<DiscoveryState>,
}

impl<S, Req> Board<S, Req> {
    /// Whether `snapshot` has been replaced, so that providers may have left and others come.
    pub(crate) fn has_replaced(&self, snapshot: &Snapshot<S, Req>) -> bool {
        !std::ptr::eq(snapshot, &**self.snapshot.load())
    }

    /// What is known of why no provider is up.
    pub(crate) fn why_none(&self) -> Option<String> {
        let down = |provider: &Provider| {
            Some(format!(
                "{}: {}",
                provider.name(),
                provider.presence.fault()?
            ))
        };
        let cause = self
            .snapshot
            .load()
            .fleet
            .iter()
            .filter(|provider| !provider.presence.is_present())
            .find_map(down);
        cause.or_else(|| self.discovery.locked().error.clone())
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct DiscoveryState {
    /// The latest error, until a good change follows it.
    pub(crate) error: Option<String>,
    pub(crate) ended: bool,
}

pub(crate) struct Snapshot<S, Req> {
    /// Sorted by name.
    pub(crate) fleet: Vec<Provider>,
    /// In the order of `fleet`.
    pub(crate) members: Vec<Member<S, Req>>,
    pub(crate) chain: Chain<Req>,
    pub(crate) balance: Arc<dyn LoadBalance<Req>>,
    pub(crate) limiter: Option<Arc<dyn Limiter>>,
    /// Whether anything needs to know how long calls take.
    pub(crate) timed: bool,
    pub(crate) closed: bool,
}

pub(crate) struct Member<S, Req> {
    pub(crate) endpoint: Arc<Endpoint<S, Req>>,
    pub(crate) limiter: Option<Arc<dyn Limiter>>,
    /// The same limiter, if it is the usual kind, so that calls can have its few steps inlined.
    /// Only the holder of the endpoint's lock may take from it or retune it.
    pub(crate) bucket: Option<Arc<AtomicBucket>>,
}

impl<S, Req> Member<S, Req> {
    pub(super) fn new(endpoint: Arc<Endpoint<S, Req>>, limiter: Option<Arc<dyn Limiter>>) -> Self {
        let any = limiter
            .clone()
            .map(|limiter| limiter as Arc<dyn Any + Send + Sync>);
        let bucket = any.and_then(|limiter| limiter.downcast().ok());
        Self {
            endpoint,
            limiter,
            bucket,
        }
    }
}

/// What a snapshot holds besides providers.
pub(crate) struct Policy<Req> {
    pub(crate) balance: Arc<dyn LoadBalance<Req>>,
    pub(crate) routers: Vec<Arc<dyn Router<Req>>>,
    pub(crate) limiter: Option<Arc<dyn Limiter>>,
    pub(crate) timed: bool,
    pub(crate) closed: bool,
}

impl<S, Req: 'static> Snapshot<S, Req> {
    pub(super) fn empty() -> Self {
        let policy = Policy {
            balance: Arc::new(WeightedRandom::new()),
            routers: Vec::new(),
            limiter: None,
            timed: false,
            closed: false,
        };
        Self::prepare(Vec::new(), Vec::new(), policy)
    }

    /// Leaves each limiter that replaces one of `running` no more than that has left. Calls went on
    /// spending the old ones while this snapshot was prepared.
    pub(super) fn take_over(&self, running: &Self, clock: &Clock) {
        let follow = |old: &Option<Arc<dyn Limiter>>, new: &Option<Arc<dyn Limiter>>| {
            if let (Some(old), Some(new)) = (old, new)
                && !Arc::ptr_eq(old, new)
            {
                let now = clock.now();
                contain(|| spend_down(&**new, old.status(now).available, now));
            }
        };
        follow(&running.limiter, &self.limiter);
        let mut olds = running.fleet.iter().zip(&running.members).peekable();
        for (provider, new) in self.fleet.iter().zip(&self.members) {
            let is_same = |member: &Member<S, Req>| Arc::ptr_eq(&member.endpoint, &new.endpoint);
            while olds
                .next_if(|(old, member)| !is_same(member) && old.name() < provider.name())
                .is_some()
            {}
            if let Some((_, old)) = olds.next_if(|(_, member)| is_same(member)) {
                follow(&old.limiter, &new.limiter);
            }
        }
    }

    pub(super) fn prepare(
        fleet: Vec<Provider>,
        members: Vec<Member<S, Req>>,
        policy: Policy<Req>,
    ) -> Self {
        let routers = policy
            .routers
            .into_iter()
            .map(|router| router.prepare(&fleet).unwrap_or(router));
        Self {
            chain: Chain::new(routers.collect(), &fleet),
            timed: policy.timed || policy.balance.uses_latency(),
            balance: policy.balance.prepare(&fleet).unwrap_or(policy.balance),
            limiter: policy.limiter,
            closed: policy.closed,
            fleet,
            members,
        }
    }
}
