//! One quota for many processes, counted in Redis or Valkey.
//!
//! A client leases permits in batches that follow its demand, so a call normally touches only
//! local memory. The manual has the bounds and the key layout.
//!
//! ```no_run
//! use tower_cluster::limit::shared::{Shareable, Store};
//! use tower_cluster::limit::{Throttle, TokenBucket};
//!
//! # async fn example() -> Result<(), tower::BoxError> {
//! let store = Store::single("redis://127.0.0.1").connect().await?;
//! let throttle = Throttle::new(TokenBucket::per_second(10_000).shared(&store, "search"))?;
//! throttle.acquire(1).await?;
//! # Ok(()) }
//! ```

mod backend;
pub(super) mod lease;
mod quota;
mod store;
pub(super) mod terms;
mod worker;

pub use self::quota::{Outage, Shareable, Shared};
pub use self::store::{Store, StoreBuilder, StoreStatus};
