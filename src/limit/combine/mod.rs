//! Limits made of other limits: stacks, reserves, and a limit for each key.

mod keyed;
mod set;
mod stack;

pub use self::keyed::{Keyed, KeyedLimiter};
pub use self::set::AnyLimiter;
pub(crate) use self::set::LimiterSet;
pub use self::stack::{AnyQuota, MaxWait, Reserve, Stack};
