//! The service: its builder, the way of a call through it, and its handle.

mod attempts;
mod broadcast;
mod builder;
mod check;
mod completion;
mod dispatch;
mod fail_back;
mod failover;
mod flight;
mod future;
mod handle;
mod hedge;
mod search;
mod service;
mod shared;
mod status;

pub use self::builder::Builder;
pub use self::check::Direct;
pub use self::completion::{Completion, OnResponse};
pub use self::fail_back::{Delivery, FailBack, FailBackService};
pub use self::failover::{Attempt, Failover};
pub use self::future::ResponseFuture;
pub use self::handle::Handle;
pub use self::hedge::Hedge;
pub use self::service::Cluster;
pub use self::status::{ProviderState, ProviderStatus, Status};
