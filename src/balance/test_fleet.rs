//! Providers with no services and no cluster, for unit tests of strategies.

use std::fmt;
use std::sync::Arc;

use super::candidates::Candidates;
use crate::health::{CallKind, Placement};
use crate::limit::Grant;
use crate::provider::{Description, FleetContext, InFlight, Metering, Provider, State, Subset};
use crate::random::Random;
use crate::time::Clock;

/// A fleet on which to unit-test a [strategy](super::LoadBalance). It needs no runtime, ejects
/// nobody, and its random choices repeat from run to run. Latency follows tokio's clock.
///
/// ```
/// use tower_cluster::balance::{LeastActive, LoadBalance, Pick, TestFleet};
///
/// let fleet = TestFleet::new(["a", "b", "c"]);
/// let _open_call = fleet.start_call(0);
/// fleet.set_down(2, true);
/// assert_eq!(LeastActive::new().pick(&(), &fleet.candidates()), Some(Pick::Prefer(1)));
/// ```
pub struct TestFleet {
    providers: Vec<Provider>,
    subset: Subset,
    random: Random,
    context: Arc<FleetContext>,
}

impl TestFleet {
    /// These providers, sorted by name as in a cluster.
    pub fn new(providers: impl IntoIterator<Item = impl Into<Description>>) -> Self {
        let context = FleetContext::new(Clock::default(), Metering::default());
        let provider = |(id, description): (u64, Description)| {
            let state = State::new(&description.name, &context);
            Provider::new(id, Arc::new(description), state)
        };
        let numbered = (1..).zip(providers.into_iter().map(Into::into));
        let mut providers: Vec<_> = numbered.map(provider).collect();
        providers.sort_by(|a, b| a.name().cmp(b.name()));
        Self {
            subset: Subset::of_weighted(&providers),
            providers,
            random: Random::new(Some(0)),
            context,
        }
    }

    /// What [`prepare`](super::LoadBalance::prepare) takes. Indexes refer to this.
    pub fn providers(&self) -> &[Provider] {
        &self.providers
    }

    /// What [`pick`](super::LoadBalance::pick) takes: every provider that has weight and is up.
    pub fn candidates(&self) -> Candidates<'_> {
        let now = self.context.clock.now();
        Candidates::new(
            &self.providers,
            &self.subset,
            &self.context,
            &self.random,
            now,
        )
    }

    /// Counts a call on the provider at `index` until the guard is dropped or
    /// [finished](InFlight::finish).
    pub fn start_call(&self, index: usize) -> InFlight {
        let (provider, now) = (&self.providers[index], self.context.clock.now());
        provider.state.on_sent();
        InFlight::new(
            provider,
            Placement {
                kind: CallKind::Ordinary,
                key: None,
                is_repeat: false,
            },
            (Grant::default(), 1),
            (now, true),
            None,
        )
    }

    /// Declares the provider at `index` down, or takes that back.
    pub fn set_down(&self, index: usize, down: bool) {
        self.providers[index].state.declare_down(down);
    }
}

impl fmt::Debug for TestFleet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(&self.providers).finish()
    }
}
