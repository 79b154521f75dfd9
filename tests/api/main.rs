//! The library through its public API, on paused time and fixed seeds.

mod balancing;
mod chaos;
#[cfg(feature = "config")]
mod config;
mod contract;
mod discovery;
mod dispatch;
mod extending;
mod failover;
mod footprint;
mod hashing;
mod health;
mod isolation;
mod judging;
mod keyed;
mod limiters;
#[cfg(all(feature = "histogram", feature = "metrics", feature = "tracing"))]
mod observing;
mod overrides;
mod queue;
#[cfg(feature = "config")]
mod reloads;
mod retries;
mod rig;
mod routing;
mod settings;
mod threads;
mod updates;
mod waiting;
