//! Every setting that can change while a cluster runs.
//!
//! The builder, the resolver or file, and the handle each give one layer of [`Rules`]. The
//! [`Layers`] are merged and compiled into one immutable [`Policy`], which a call resolves once.

mod call;
mod compiled;
mod failover;
mod hedge;
mod layers;
mod limits;
mod method;
mod options;
mod resolved;
mod retry;
mod rules;
mod setters;
mod setting;

pub use self::call::CallPolicy;
pub(crate) use self::compiled::Policy;
pub use self::failover::Failover;
pub use self::hedge::Hedge;
pub(crate) use self::hedge::LatencyQuantile;
pub(crate) use self::layers::Layers;
pub(crate) use self::limits::{LimitGroups, LimitKind, Predecessors};
#[cfg(feature = "config")]
pub(crate) use self::method::MethodPattern;
pub use self::options::CallOptions;
pub(crate) use self::resolved::{Matches, Parallel, Resolved};
pub use self::retry::{Backoff, RetryOn};
pub use self::rules::Rules;
pub(crate) use self::setters::{call_setters, rule_setters};
