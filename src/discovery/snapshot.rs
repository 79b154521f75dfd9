//! What calls read: the providers, the policy, and the tables prepared for both. A snapshot is
//! immutable, and a change swaps in a new one.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use arc_swap::{ArcSwap, Guard};

use super::limiters::ProviderLimiters;
use crate::balance::LoadBalance;
use crate::limit::LimiterSet;
use crate::policy::Policy;
use crate::provider::{Endpoint, Provider};
use crate::route::Chain;
use crate::sync::{Lock, Mutex};
use crate::tagged::Tagged;

/// Holds the current snapshot.
pub(crate) struct SnapshotCell<S, Req> {
    pub(super) current: ArcSwap<Snapshot<S, Req>>,
    pub(crate) discovery: Mutex<DiscoveryState>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct DiscoveryState {
    /// The latest error, until a good change follows it.
    pub(crate) error: Option<String>,
    pub(crate) ended: bool,
}

impl<S, Req> SnapshotCell<S, Req> {
    #[inline]
    pub(crate) fn load(&self) -> Guard<Arc<Snapshot<S, Req>>> {
        self.current.load()
    }

    /// Whether `snapshot` has been replaced, so that providers may have left and others come.
    pub(crate) fn has_replaced(&self, snapshot: &Snapshot<S, Req>) -> bool {
        !std::ptr::eq(snapshot, &**self.load())
    }

    pub(crate) fn is_all_down(&self) -> bool {
        let fleet = &self.load().fleet;
        !fleet.is_empty() && fleet.iter().all(|own| own.state.availability.is_down())
    }

    /// What is known of why no provider is up.
    pub(crate) fn why_no_provider(&self) -> Option<String> {
        let cause = |provider: &Provider| {
            let availability = &provider.state.availability;
            let cause = availability.is_down().then(|| availability.cause())??;
            Some(crate::error::redact(&format!(
                "{}: {cause}",
                provider.name()
            )))
        };
        let cause = self.load().fleet.iter().find_map(cause);
        cause.or_else(|| self.discovery.locked().error.clone())
    }
}

pub(crate) struct Snapshot<S, Req> {
    /// Sorted by name.
    pub(crate) fleet: Vec<Provider>,
    /// In the order of `fleet`.
    pub(crate) members: Vec<Member<S, Req>>,
    pub(crate) policy: Arc<Policy<Req>>,
    pub(crate) chain: Chain<Req>,
    /// The policy's strategies, prepared for this fleet.
    pub(crate) strategies: Vec<Arc<dyn LoadBalance<Req>>>,
    /// By the groups of the policy's `limit_all`.
    pub(crate) limiters: Vec<LimiterSet>,
    /// Set before the limiters hand their counts to a later snapshot's, after which a permit from
    /// them might not be counted. Snapshots that have the same limiters share it.
    pub(super) is_handed_over: Arc<AtomicBool>,
    indexes: HashMap<u64, u32>,
    /// Whether anything reads how long calls take.
    pub(crate) is_timed: bool,
    pub(crate) is_closed: bool,
}

/// What a call needs of a provider, beyond what strategies see.
pub(crate) struct Member<S, Req> {
    pub(crate) endpoint: Arc<Endpoint<S, Req>>,
    pub(crate) limiters: ProviderLimiters,
}

impl<S, Req> Snapshot<S, Req> {
    /// Builds the tables, from those of `running` where a strategy or router stays. It runs users'
    /// code and changes nothing. The limiters are left for the commit to fill in.
    pub(super) fn prepare(
        providers: Vec<(Provider, Member<S, Req>)>,
        policy: Arc<Policy<Req>>,
        running: Option<&Self>,
    ) -> Self {
        let (fleet, members): (Vec<_>, Vec<_>) = providers.into_iter().unzip();
        let routers = running.map(|old| (&old.policy.routers[..], old.chain.routers()));
        let routers = successors(&policy.routers, routers, |router| router.prepare(&fleet));
        let strategies = running.map(|old| (&old.policy.strategies[..], &old.strategies[..]));
        let strategies = successors(&policy.strategies, strategies, |own| own.prepare(&fleet));
        Self {
            chain: Chain::new(routers, &fleet),
            is_timed: policy.health.slow_after().is_some()
                || strategies.iter().any(|strategy| strategy.uses_latency()),
            indexes: fleet.iter().map(Provider::id).zip(0..).collect(),
            strategies,
            fleet,
            members,
            policy,
            limiters: Vec::new(),
            is_handed_over: Arc::default(),
            is_closed: false,
        }
    }

    #[inline]
    pub(crate) fn has_cluster_limits(&self) -> bool {
        !matches!(&self.limiters[..], [only] if only.is_empty())
    }

    #[inline]
    pub(crate) fn is_handed_over(&self) -> bool {
        self.is_handed_over.load(SeqCst)
    }

    /// Makes way for `new`, unless that has the same limits.
    pub(super) fn hand_over(&self, new: &mut Self) {
        let has_same_quota = |provider: &Provider| {
            let was = self
                .index_of(provider.id)
                .map(|at| &self.fleet[at as usize]);
            was.is_none_or(|was| was.description.quota == provider.description.quota)
        };
        match Arc::ptr_eq(&self.policy, &new.policy) && new.fleet.iter().all(has_same_quota) {
            true => new.is_handed_over = Arc::clone(&self.is_handed_over),
            false => self.is_handed_over.store(true, SeqCst),
        }
    }

    /// Where in the fleet the provider with this id is.
    pub(crate) fn index_of(&self, id: u64) -> Option<u32> {
        self.indexes.get(&id).copied()
    }

    pub(super) fn providers(&self) -> impl Iterator<Item = (Provider, Member<S, Req>)> {
        self.fleet.iter().cloned().zip(self.members.iter().cloned())
    }
}

/// Strategies or routers as they were given, and as they were prepared.
type Running<'a, T> = (&'a [Tagged<T>], &'a [Arc<T>]);

/// Each of `wanted` prepared anew: from its running form if it has one, which may hold state.
fn successors<T: ?Sized>(
    wanted: &[Tagged<T>],
    running: Option<Running<'_, T>>,
    prepare: impl Fn(&T) -> Option<Arc<T>>,
) -> Vec<Arc<T>> {
    let (settings, prepared) = running.unwrap_or_default();
    let successor = |wanted: &Tagged<T>| {
        let place = settings.iter().position(|own| own == wanted);
        let current = place.map_or_else(|| wanted.shared(), |place| Arc::clone(&prepared[place]));
        prepare(&current).unwrap_or(current)
    };
    wanted.iter().map(successor).collect()
}

impl<S, Req> Clone for Member<S, Req> {
    fn clone(&self) -> Self {
        Self {
            endpoint: Arc::clone(&self.endpoint),
            limiters: self.limiters.clone(),
        }
    }
}
