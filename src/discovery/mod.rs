//! Where providers come from, and how changes reach calls.
//!
//! To follow a registry of your own, implement [`Resolver`] and give it to
//! [`Builder::resolve`](crate::Builder::resolve).

mod change;
mod discover;
#[cfg(feature = "dns")]
mod dns;
mod draft;
mod limiters;
mod membership;
mod resolver;
mod snapshot;
mod task;
mod update;

#[cfg(any(feature = "config", feature = "http"))]
pub(crate) use self::change::Connect;
pub(crate) use self::change::{Change, Edit, Source};
pub(crate) use self::discover::follow_discover;
#[cfg(feature = "dns")]
pub use self::dns::{Dns, DnsResolver};
pub(crate) use self::resolver::follow_resolver;
pub use self::resolver::{Resolution, Resolver};
pub(crate) use self::snapshot::{Member, Snapshot, SnapshotCell};
pub(crate) use self::task::{Command, Reconciler};
pub use self::update::Update;
pub use crate::policy::Rules;
