//! A look at a running cluster.

use super::state::ClusterState;
use crate::discovery::Member;
use crate::health::Penalty;
use crate::limit::{LimitStatus, Limiter, LimiterSet};
use crate::provider::{DownReason, Percentiles, Provider, ProviderService};
use crate::sync::Lock;
use crate::time::Time;

/// A cluster at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Status {
    /// Sorted by name.
    pub providers: Vec<ProviderStatus>,
    /// Calls in the queue.
    pub waiting: usize,
    /// The whole cluster's default limit, if it has one.
    pub limit: Option<LimitStatus>,
    /// A sentence for each setting that a higher layer hides: the file's over the builder's, or the
    /// handle's over either.
    pub overridden: Vec<String>,
    /// Discovery's latest error, until a good change follows it. The last good set is in use.
    pub discovery_error: Option<String>,
    /// Whether discovery's stream has ended. The last set stays in use.
    pub discovery_ended: bool,
}

/// One provider at one moment. Counts run from when it first joined.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ProviderStatus {
    /// Its identity.
    pub name: String,
    /// Its weight, before any warm-up.
    pub weight: u32,
    /// Whether it can take calls.
    pub state: ProviderState,
    /// Why it is down or has failed, or else its penalty in words.
    pub cause: Option<String>,
    /// Why it is ejected, paused or avoided, and for how long.
    pub penalty: Option<Penalty>,
    /// Calls that it has not finished.
    pub in_flight: usize,
    /// Its default limit, if it has one; [`LimitStatus::available`] is its tokens.
    pub limit: Option<LimitStatus>,
    /// Attempts sent to it.
    pub sent: u64,
    /// Attempts that were its fault.
    pub failed: u64,
    /// Times that it was picked first but had no token or was not ready.
    pub passed_over: u64,
    /// Its recent latency, if the cluster keeps `percentiles` and it has had calls.
    pub latency: Option<Percentiles>,
}

/// Whether a provider can take calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ProviderState {
    /// It can, if it has a token. It may be [avoided](ProviderStatus::penalty) all the same.
    Ready,
    /// Its service is not ready.
    Busy,
    /// Its weight is 0.
    Drained,
    /// Its breaker is open.
    Ejected,
    /// It was declared down or paused, or it fails its active check.
    Down,
    /// Its `poll_ready` failed. It stays so until it is inserted again.
    Failed,
}

impl Status {
    /// The provider with this name.
    pub fn provider(&self, name: &str) -> Option<&ProviderStatus> {
        self.providers.iter().find(|provider| provider.name == name)
    }

    pub(super) fn of<S: ProviderService<Req>, Req>(state: &ClusterState<S, Req>) -> Self {
        let (snapshot, now) = (state.snapshot.load(), state.context.clock.now());
        let discovery = state.snapshot.discovery.locked().clone();
        let providers = snapshot.fleet.iter().zip(&snapshot.members);
        Self {
            providers: providers
                .map(|(provider, member)| ProviderStatus::of(provider, member, now))
                .collect(),
            waiting: state.context.queue.waiting(),
            limit: limit_status(&snapshot.limiters[0], now),
            overridden: snapshot.policy.overridden.clone(),
            discovery_error: discovery.error,
            discovery_ended: discovery.ended,
        }
    }
}

impl ProviderStatus {
    fn of<S, Req>(provider: &Provider, member: &Member<S, Req>, now: Time) -> Self {
        let (own, availability) = (&provider.state, &provider.state.availability);
        let penalty = own.health.penalty(now);
        let state = match () {
            () if availability.is_down_for(DownReason::NoService) => ProviderState::Failed,
            () if availability.is_down() || own.health.is_paused(now) => ProviderState::Down,
            () if provider.weight() == 0 => ProviderState::Drained,
            () if provider.is_ejected() => ProviderState::Ejected,
            () if availability.is_busy(None) => ProviderState::Busy,
            () => ProviderState::Ready,
        };
        Self {
            name: provider.name().to_owned(),
            weight: provider.weight(),
            state,
            cause: (availability.cause().map(|cause| cause.to_string()))
                .or(penalty.as_ref().map(Penalty::to_string)),
            penalty,
            in_flight: provider.in_flight(),
            limit: limit_status(&member.limiters.default, now),
            sent: own.sent(),
            failed: provider.failed(),
            passed_over: own.passed_over(),
            latency: own.percentiles(now),
        }
    }
}

fn limit_status(limiters: &LimiterSet, now: Time) -> Option<LimitStatus> {
    (!limiters.is_empty()).then(|| limiters.status(now))
}
