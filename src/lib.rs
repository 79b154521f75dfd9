//! Load balancing, routing, rate limits and failover for any tower client, in one `Service`.

pub mod balance;
mod cluster;
#[cfg(feature = "config")]
pub mod config;
mod directory;
mod error;
pub mod health;
mod key;
pub mod limit;
mod provider;
mod random;
pub mod route;
mod sync;
mod time;
mod trace;
#[cfg(feature = "http")]
pub mod transport;

pub use self::cluster::{
    Attempt, Builder, Cluster, Completion, Delivery, Direct, FailBack, FailBackService, Failover,
    Handle, Hedge, OnResponse, ProviderState, ProviderStatus, ResponseFuture, Status,
};
pub use self::directory::{ProviderService, Update};
pub use self::error::{ConfigError, Error, Refusal};
pub use self::health::Outcome;
pub use self::key::Key;
pub use self::provider::{Description, DownSwitch, InFlight, Percentiles, Provider, Subset};
pub use self::time::{Clock, Time};
