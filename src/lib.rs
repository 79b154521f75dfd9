//! Load balancing, routing, rate limits and failover for any tower client, in one `Service`.
//!
//! A [`Cluster`] holds many providers, each a [`tower::Service`], and is one itself:
//!
//! ```
//! use std::time::Duration;
//! use tower::{BoxError, ServiceExt, service_fn};
//! use tower_cluster::limit::TokenBucket;
//! use tower_cluster::{Cluster, Description, Error};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), BoxError> {
//! let connect = |name| service_fn(move |()| async move { Ok::<_, BoxError>(name) });
//! let cluster = Cluster::builder()
//!     .limit_each(TokenBucket::per_minute(1))
//!     .timeout(Duration::from_secs(1))
//!     .list([
//!         (Description::new("large").weight(300), connect("large")),
//!         (Description::new("small"), connect("small")),
//!     ])?;
//!
//! // A provider with no token is passed over, so a call is refused only when none has one.
//! assert_ne!(cluster.clone().oneshot(()).await?, cluster.clone().oneshot(()).await?);
//! assert!(matches!(cluster.oneshot(()).await, Err(Error::Limited { .. })));
//! # Ok(()) }
//! ```
//!
//! Each call is [routed](route) to the providers that may take it, [balanced](balance) among those
//! that are [healthy](health), and [limited](limit). Every setting is on the [`Builder`]. By default a
//! cluster follows weights, avoids slow providers, ejects failing ones, and has no timeout.
//!
//! | To | See |
//! |---|---|
//! | Call HTTP or gRPC servers | The module `transport`, with the feature `http` or `grpc` |
//! | Give a method its own timeout, retries or limits | [`Builder::for_methods`], [`CallPolicy`] |
//! | Change providers or settings while calls run | [`Handle`], [`Update`] |
//! | Follow a registry | [`discovery::Resolver`], [`Builder::discover`] |
//! | Retry or hedge | [`Failover`] |
//! | Limit a server, or anything else | [`limit::LimitLayer`], [`limit::Throttle`] |
//! | Shard without a cluster | [`balance::Ring`] |
//! | Read it all from a file | The module `config`, with that feature |
//!
//! With all features, the module `manual` has a page on each subject.

pub mod balance;
mod cluster;
#[cfg(feature = "config")]
pub mod config;
pub mod discovery;
mod error;
pub mod health;
mod key;
pub mod limit;
#[cfg(all(
    any(doc, doctest),
    feature = "config",
    feature = "dns",
    feature = "grpc",
    feature = "redis",
    feature = "tls"
))]
pub mod manual;
mod policy;
mod provider;
mod queue;
mod random;
mod report;
pub mod route;
mod sync;
mod tagged;
mod time;
mod trace;
#[cfg(feature = "http")]
pub mod transport;
mod verdict;

pub use self::cluster::{
    Attempt, Builder, Cluster, Completion, Delivery, Direct, FailBack, FailBackService, Handle,
    OnResponse, ProviderState, ProviderStatus, ResponseFuture, Status,
};
pub use self::discovery::Update;
pub use self::error::{ConfigError, ConfigErrorKind, Error, Refusal, UpdateError};
pub use self::key::Key;
pub use self::policy::{Backoff, CallOptions, CallPolicy, Failover, Hedge, RetryOn};
pub use self::provider::{
    Description, DownSwitch, InFlight, Percentiles, Provider, ProviderService, Subset,
};
pub use self::report::{AnsweredBy, CallReport, Outcome};
pub use self::time::{Clock, Time};
pub use self::verdict::Verdict;
