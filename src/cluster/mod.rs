//! The service: its builder, the way of a call through it, and its handle.
//!
//! A call passes through `service`, `future`, `attempt` and `dispatch`, in that order. It needs
//! `search` only if its first pick cannot take it, and `retry` only if it has a failover.

mod attempt;
mod broadcast;
mod builder;
mod check;
mod completion;
mod dispatch;
mod exhausted;
mod explain;
mod fail_back;
mod future;
mod handle;
mod hooks;
mod retry;
mod search;
mod service;
mod state;
mod status;
mod supervisor;

#[cfg(feature = "http")]
pub(crate) use self::broadcast::to_each;
pub use self::builder::Builder;
pub use self::check::Direct;
pub use self::completion::{Completion, OnResponse};
#[cfg(feature = "http")]
pub(crate) use self::fail_back::Protocol;
pub use self::fail_back::{Delivery, FailBack, FailBackService};
pub use self::future::ResponseFuture;
pub use self::handle::Handle;
pub use self::hooks::Attempt;
pub use self::service::Cluster;
pub use self::status::{ProviderState, ProviderStatus, Status};
