//! A look at a running cluster.

use super::shared::Shared;
use crate::directory::{Member, ProviderService};
use crate::limit::LimitStatus;
use crate::provider::{Absence, Percentiles, Provider};
use crate::sync::Lock;
use crate::time::Time;

/// A cluster at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Status {
    /// Sorted by name.
    pub providers: Vec<ProviderStatus>,
    /// Calls in line.
    pub waiting: usize,
    /// The whole cluster's limit, if it has one.
    pub limit: Option<LimitStatus>,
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
    /// Why it is down or has failed.
    pub cause: Option<String>,
    /// Calls that it has not finished.
    pub in_flight: usize,
    /// Its limit, if it has one; [`LimitStatus::available`] is its tokens.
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
    /// It can, if it has a token.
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

    pub(super) fn of<S: ProviderService<Req>, Req>(shared: &Shared<S, Req>) -> Self {
        let (snapshot, now) = (shared.board.snapshot.load(), shared.clock.now());
        let discovery = shared.board.discovery.locked().clone();
        let providers = snapshot.fleet.iter().zip(&snapshot.members);
        Self {
            providers: providers
                .map(|(provider, member)| ProviderStatus::of(provider, member, now))
                .collect(),
            waiting: shared.line.waiting(),
            limit: snapshot.limiter.as_ref().map(|limiter| limiter.status(now)),
            discovery_error: discovery.error,
            discovery_ended: discovery.ended,
        }
    }
}

impl ProviderStatus {
    fn of<S, Req>(provider: &Provider, member: &Member<S, Req>, now: Time) -> Self {
        let presence = &provider.presence;
        let state = match () {
            () if presence.is_absent_by(Absence::NoService) => ProviderState::Failed,
            () if !presence.is_present() => ProviderState::Down,
            () if provider.weight() == 0 => ProviderState::Drained,
            () if presence.vitals.circuit.is_open() => ProviderState::Ejected,
            () if presence.is_busy(None) => ProviderState::Busy,
            () => ProviderState::Ready,
        };
        Self {
            name: provider.name().to_owned(),
            weight: provider.weight(),
            state,
            cause: presence.fault().map(|cause| cause.to_string()),
            in_flight: provider.in_flight(),
            limit: member.limiter.as_ref().map(|limiter| limiter.status(now)),
            sent: member.endpoint.sent(),
            failed: provider.failed(),
            passed_over: presence.passed_over(),
            latency: presence.vitals.percentiles(now),
        }
    }
}
