//! HTTP and gRPC clients: from addresses or a DNS name to a cluster that holds its own connections.
//!
//! Finish a [`Builder`](crate::Builder) with `http` or `grpc`, and give it a [`Transport`].
//! The manual has more, under HTTP and gRPC.

mod body;
mod client;
mod connection;
mod dial;
mod error;
#[cfg(feature = "grpc")]
mod grpc;
#[cfg(feature = "grpc")]
mod grpc_timeout;
mod outcome;
mod replay;
mod request;
mod response;
mod server;
mod settings;
#[cfg(feature = "tls")]
mod tls;
mod wire;

pub use self::body::{RequestBody, ResponseBody};
pub use self::client::{HttpClient, HttpFuture, Streaming};
pub use self::connection::Connection;
#[cfg(feature = "grpc")]
pub use self::grpc::{GrpcClient, GrpcFuture};
pub use self::request::{extension, header, header_number, path};
pub use self::response::error_response;
pub use self::server::{HttpLimitLayer, HttpLimitService};
pub use self::settings::Transport;
#[cfg(feature = "tls")]
pub use self::tls::Tls;
#[cfg(feature = "dns")]
pub use crate::discovery::Dns;
pub use crate::error::TransportError;

/// A request as the cluster's routers, strategy and limits see it.
pub type Request = http::Request<RequestBody>;
