//! Which of the eligible providers gets a call.

mod candidates;
mod consistent_hash;
mod latency_aware;
mod least_active;
mod ring;
mod round_robin;
mod sticky;
mod strategy;
mod test_fleet;
mod weighted_random;

pub use self::candidates::Candidates;
pub use self::consistent_hash::ConsistentHash;
pub use self::latency_aware::LatencyAware;
pub use self::least_active::LeastActive;
pub(crate) use self::ring::MAX_MEMBERS;
pub use self::ring::{Ring, RingLayout};
pub use self::round_robin::RoundRobin;
pub use self::sticky::Sticky;
pub use self::strategy::{LoadBalance, Pick};
pub use self::test_fleet::TestFleet;
pub use self::weighted_random::WeightedRandom;
pub use crate::provider::ramped_weight;
