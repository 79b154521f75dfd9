//! Which providers may take a call, decided before a strategy picks one.

mod chain;
mod condition;
mod explanation;
mod invocation;
mod provider_set;
mod spill;
mod spill_share;
mod split;
mod tags;

use std::sync::Arc;

pub use self::chain::Route;
pub(crate) use self::chain::{Chain, Context};
#[cfg(feature = "config")]
pub(crate) use self::condition::holds_for_provider;
pub use self::condition::{Condition, Conditions, Term};
pub use self::explanation::Explanation;
pub use self::invocation::Invocation;
pub use self::provider_set::ProviderSet;
pub use self::spill::{Tiers, Zones};
pub use self::split::Split;
pub use self::tags::Tags;
use crate::error::ConfigError;
use crate::provider::Provider;

/// A user's test of a provider.
type ProviderTest = Arc<dyn Fn(&Provider) -> bool + Send + Sync>;

/// A routing rule. Each router sees the providers that the ones before it kept.
///
/// Routing has two halves, so that a call does no work for each provider. [`route`](Self::route)
/// sorts the request into a class, and [`narrow`](Self::narrow) says which providers a class may
/// use. The cluster runs the second once for each combination of classes, and keeps the result.
///
/// ```
/// use tower_cluster::Provider;
/// use tower_cluster::route::{ProviderSet, Route, Router};
///
/// /// Sends large payloads to the providers that have room for them.
/// struct BySize;
///
/// impl Router<Vec<u8>> for BySize {
///     fn route(&self, payload: &Vec<u8>, route: &mut Route<'_, Vec<u8>>) {
///         if payload.len() > 1 << 20 {
///             route.apply(0);
///         }
///     }
///
///     fn narrow(&self, _class: u64, fleet: &[Provider], kept: &mut ProviderSet) {
///         kept.retain(|index| fleet[index].param("memory") == Some("large"));
///     }
/// }
/// ```
#[diagnostic::on_unimplemented(message = "`{Self}` cannot route requests of type `{Req}`")]
pub trait Router<Req>: Send + Sync {
    /// Calls [`Route::apply`] for each class that the request falls in, if any.
    /// Classes should come from the rules, not from the request's own values, so that they are few.
    fn route(&self, request: &Req, route: &mut Route<'_, Req>);

    /// Removes from `kept` the providers that `class` may not use. If it leaves none, the call
    /// fails with [`Error::NoRoute`](crate::Error::NoRoute).
    fn narrow(&self, class: u64, fleet: &[Provider], kept: &mut ProviderSet);

    /// Called for each new fleet. A router with tables returns its successor; others return `None`.
    fn prepare(&self, _fleet: &[Provider]) -> Option<Arc<dyn Router<Req>>> {
        None
    }

    /// Checks the settings, before anything else is called.
    fn validate(&self) -> Result<(), ConfigError> {
        Ok(())
    }

    /// Whether it reads [`Provider::total_latency`], which costs a clock reading for each call.
    fn uses_latency(&self) -> bool {
        false
    }

    /// Names the rule behind `class`, for [`Cluster::explain`](crate::Cluster::explain).
    fn describe(&self, _class: u64) -> String {
        std::any::type_name::<Self>().to_owned()
    }

    /// Names the rules that pass `request` by, each with the reason, for the same.
    fn describe_skipped(&self, _request: &Req) -> Vec<String> {
        Vec::new()
    }
}
