//! Load balancing, routing, rate limits and failover for any tower client, in one `Service`.

mod error;
mod key;
pub mod limit;
mod random;
mod sync;
mod time;

pub use self::error::{ConfigError, Error, Refusal};
pub use self::key::Key;
pub use self::time::{Clock, Time};
