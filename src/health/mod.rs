//! Keeping calls away from what keeps failing: outlier detection, circuit breakers, and budgets
//! for retries.

mod allowance;
mod avoidance;
mod breaker;
mod budget;
mod classifier;
mod config;
mod evidence;
mod judgement;
mod layer;
mod outlier;
mod pause;
mod penalty;
mod provider;

pub(crate) use self::avoidance::KeyHash;
pub use self::breaker::Breaker;
pub(crate) use self::breaker::CallKind;
pub use self::budget::Budget;
#[cfg(feature = "config")]
pub(crate) use self::budget::MAX_TOKENS;
pub(crate) use self::budget::RetryBudget;
pub(crate) use self::classifier::{Classifier, ClassifierSettings};
pub(crate) use self::config::HealthConfig;
pub(crate) use self::judgement::{HealthEvent, Placement};
pub use self::layer::{BreakerFuture, BreakerLayer, BreakerService};
pub(crate) use self::outlier::OutlierDetector;
pub use self::penalty::{Penalty, PenaltyKind};
pub(crate) use self::provider::{ProviderHealth, Reach};
pub use crate::report::Outcome;
