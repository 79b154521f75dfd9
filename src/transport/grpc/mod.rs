//! The gRPC client, for generated tonic code.

mod body;
mod client;
mod fail_back;
mod health;
mod status;
mod timeout;

pub use self::body::GrpcBody;
pub use self::client::{GrpcClient, GrpcFuture};
pub use self::fail_back::GrpcFailBack;
pub(super) use self::health::ask_health;
