//! Rate and concurrency limits.
//!
//! Pick a [`Quota`] by its promise, then use it by itself in a [`Throttle`], in front of a service
//! with a [`LimitLayer`], or inside a cluster.

mod algorithm;
mod ask;
mod combine;
mod demand;
mod grant;
mod layer;
mod limiter;
mod quota;
#[cfg(feature = "redis")]
pub mod shared;
mod throttle;

#[cfg(feature = "config")]
pub(crate) use self::algorithm::locked_quota;
pub use self::algorithm::{
    Concurrency, FixedWindow, LeakyBucket, SlidingWindow, TokenBucket, WarmUp,
};
pub(crate) use self::combine::LimiterSet;
pub use self::combine::{AnyQuota, Keyed, MaxWait, Reserve, Stack};
pub(crate) use self::custom::*;
pub use self::demand::Demand;
pub(crate) use self::demand::{LimitKeys, RequestFn, ensure_keys};
pub use self::grant::Grant;
pub use self::layer::{LimitFuture, LimitLayer, LimitLayerBuilder, LimitService};
pub use self::limiter::LimitStatus;
pub use self::quota::Quota;
pub use self::throttle::{Acquire, Throttle, ThrottleBuilder};

/// What it takes to write a limit of your own. Start with [`Algorithm`], which needs no locks.
/// For one that wraps others, as [`Keyed`] does, implement [`Limiter`] and see [`Ask::for_key`].
pub mod custom {
    pub use super::algorithm::{Algorithm, Locked};
    pub use super::ask::{Ask, Denial, Wait};
    pub use super::grant::Release;
    pub use super::limiter::{Balance, Limiter};
    pub use super::quota::{Part, Signature};
    pub use crate::queue::{Signal, Wakeup};
}

/// The running forms of the built-in limits. Nothing needs to name them but associated types.
pub mod state {
    pub use super::algorithm::{AtomicBucket, Departure, Ramp, Slots, WindowCounter};
    pub use super::combine::{AnyLimiter, KeyedLimiter};
    #[cfg(feature = "redis")]
    pub use super::shared::{lease::Lease, terms::Terms};
}
