//! Rate and concurrency limits.
//!
//! Pick a [`Quota`] by its promise, then use it by itself in a [`Throttle`], in front of a service
//! with a [`LimitLayer`], or inside a cluster.

mod algorithm;
mod concurrency;
mod demand;
mod impatient;
mod keyed;
mod layer;
mod leaky_bucket;
mod limiter;
pub(crate) mod line;
mod pace;
mod quota;
mod reserve;
#[cfg(feature = "redis")]
pub mod shared;
mod signal;
mod stack;
mod tally;
mod throttle;
mod token_bucket;
mod warm_up;
mod window;

#[cfg(feature = "config")]
pub(crate) use self::algorithm::locked_quota;
pub use self::concurrency::Concurrency;
pub(crate) use self::custom::*;
pub use self::demand::Demand;
pub(crate) use self::demand::{DemandReader, ensure_keys};
pub use self::impatient::Impatient;
pub use self::keyed::Keyed;
pub use self::layer::{LimitFuture, LimitLayer, LimitLayerBuilder, LimitService};
pub use self::leaky_bucket::LeakyBucket;
pub use self::limiter::{Grant, LimitStatus};
pub(crate) use self::quota::spend_down;
pub use self::quota::{AnyQuota, Quota};
pub use self::reserve::Reserve;
pub use self::stack::Stack;
pub use self::throttle::{Acquire, Throttle, ThrottleBuilder};
pub(crate) use self::token_bucket::AtomicBucket;
pub use self::token_bucket::TokenBucket;
pub use self::warm_up::WarmUp;
pub use self::window::{FixedWindow, SlidingWindow};

/// What it takes to write a limit of your own. Start with [`Algorithm`].
pub mod custom {
    pub use super::algorithm::{Algorithm, Locked};
    pub use super::limiter::{Ask, Denial, Limiter, Release, Wait};
    pub use super::signal::Signal;
}
