//! The trait of a strategy.

use std::sync::Arc;

use super::candidates::Candidates;
use crate::error::ConfigError;
use crate::provider::Provider;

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
    /// Chooses one of the candidates, or `None` if none will do. The call then waits for one that
    /// does, and fails with [`Error::NoProvider`](crate::Error::NoProvider) after its `max_wait`.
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

    /// What [`Cluster::explain`](crate::Cluster::explain) calls it. The default is its type's name.
    fn name(&self) -> &str {
        let path = std::any::type_name::<Self>().split('<').next();
        (path.and_then(|path| path.rsplit("::").next())).unwrap_or_default()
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

    fn name(&self) -> &str {
        (**self).name()
    }
}

/// A strategy's choice, as an index into the fleet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pick {
    /// This provider; if it is busy or no candidate, another.
    Prefer(usize),
    /// This provider; if it is busy or down, wait for it. The call goes to no other.
    Only(usize),
}

impl Pick {
    /// The index of the provider that was picked.
    #[inline]
    pub fn index(self) -> usize {
        let (Self::Prefer(index) | Self::Only(index)) = self;
        index
    }
}
