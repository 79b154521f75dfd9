//! Keeping calls away from what keeps failing: circuit breakers, and budgets for retries.

mod breaker;
mod budget;
mod classifier;
mod layer;
mod outlier;

pub use self::breaker::Breaker;
pub(crate) use self::breaker::{CallKind, CircuitBreaker};
pub use self::budget::Budget;
pub(crate) use self::budget::RetryBudget;
pub(crate) use self::classifier::Classifier;
pub use self::layer::{BreakerFuture, BreakerLayer, BreakerService};
pub(crate) use self::outlier::{HealthConfig, HealthEvent, OutlierDetector};
pub use crate::report::Outcome;
