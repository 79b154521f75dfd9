//! Judging calls, and keeping them away from what keeps failing.

mod breaker;
mod budget;
mod layer;
mod outcome;

pub use self::breaker::Breaker;
pub(crate) use self::breaker::{Circuit, Passage};
pub use self::budget::Budget;
pub(crate) use self::budget::Purse;
pub use self::layer::{BreakerFuture, BreakerLayer, BreakerService};
pub(crate) use self::outcome::Classifier;
pub use self::outcome::Outcome;
