//! Which of the eligible providers gets a call.

mod candidates;
mod consistent_hash;
mod latency_aware;
mod least_active;
mod ring;
mod round_robin;
mod sticky;
mod weighted_random;

use std::sync::Arc;

pub use self::candidates::Candidates;
pub use self::consistent_hash::ConsistentHash;
pub use self::latency_aware::LatencyAware;
pub use self::least_active::LeastActive;
pub(crate) use self::ring::MAX_MEMBERS;
pub use self::ring::{Ring, RingLayout};
pub use self::round_robin::RoundRobin;
pub use self::sticky::Sticky;
pub use self::weighted_random::WeightedRandom;
use crate::error::ConfigError;
use crate::provider::Provider;
pub use crate::provider::ramped_weight;

/// A strategy. Most need only [`pick`](Self::pick).
///
/// ```
/// use tower_cluster::balance::{Candidates, LoadBalance, Pick};
///
/// /// Sends everything to the first provider that can take it.
/// struct FirstAvailable;
///
/// impl<Req> LoadBalance<Req> for FirstAvailable {
///     fn pick(&self, _: &Req, candidates: &Candidates<'_>) -> Option<Pick> {
///         candidates.iter().next().map(Pick::Prefer)
///     }
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot balance requests of type `{Req}`",
    label = "expected a strategy such as `LeastActive::new()`"
)]
pub trait LoadBalance<Req>: Send + Sync {
    /// Chooses one of the candidates, or `None` if there are none.
    ///
    /// If the choice turns out to be busy, this is called again with only those that have room.
    fn pick(&self, request: &Req, candidates: &Candidates<'_>) -> Option<Pick>;

    /// Called for each new fleet, which is sorted by name, and off the async workers if it is large.
    /// A strategy with tables returns its successor, built from its own; others return `None`.
    fn prepare(&self, _fleet: &[Provider]) -> Option<Arc<dyn LoadBalance<Req>>> {
        None
    }

    /// Checks the settings, before anything else is called.
    fn validate(&self) -> Result<(), ConfigError> {
        Ok(())
    }

    /// Whether it reads [`Provider::latency`], which costs a second clock reading for each call.
    fn uses_latency(&self) -> bool {
        false
    }
}

/// For a strategy that is chosen at run time.
impl<Req> LoadBalance<Req> for Box<dyn LoadBalance<Req>> {
    fn pick(&self, request: &Req, candidates: &Candidates<'_>) -> Option<Pick> {
        (**self).pick(request, candidates)
    }

    fn prepare(&self, fleet: &[Provider]) -> Option<Arc<dyn LoadBalance<Req>>> {
        (**self).prepare(fleet)
    }

    fn validate(&self) -> Result<(), ConfigError> {
        (**self).validate()
    }

    fn uses_latency(&self) -> bool {
        (**self).uses_latency()
    }
}

/// A strategy's choice, as an index into the fleet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pick {
    /// This provider; if it is busy, another.
    Prefer(usize),
    /// This provider; if it is busy, wait for it.
    Only(usize),
}
