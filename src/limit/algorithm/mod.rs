//! The limiting algorithms. Each takes the time as an argument, and does no I/O.

mod concurrency;
mod leaky_bucket;
pub(super) mod pace;
mod plain;
mod token_bucket;
mod warm_up;
mod window;
pub(super) mod window_counter;

pub use self::concurrency::{Concurrency, Slots};
pub use self::leaky_bucket::{Departure, LeakyBucket};
#[cfg(any(feature = "config", feature = "redis"))]
pub(crate) use self::plain::locked_quota;
pub use self::plain::{Algorithm, Locked};
pub use self::token_bucket::{AtomicBucket, TokenBucket};
pub use self::warm_up::{Ramp, WarmUp};
pub use self::window::{FixedWindow, SlidingWindow};
pub use self::window_counter::WindowCounter;
