//! HTTP and gRPC clients: from addresses or a DNS name to a cluster that holds its own connections.
//!
//! Finish a [`Builder`](crate::Builder) with `http` or `grpc`, and give it a [`Transport`].
//! The manual has more, under HTTP and gRPC.

mod body;
mod check;
mod client;
mod connection;
mod connector;
mod destination;
mod dial;
mod factory;
#[cfg(feature = "grpc")]
mod grpc;
mod layer;
mod options;
mod origin;
mod outcome;
mod pool;
mod request;
mod response;
mod server;
mod settings;
#[cfg_attr(not(feature = "tls"), path = "no_tls.rs")]
mod tls;

pub use self::body::{RequestBody, ResponseBody};
pub use self::client::{HttpClient, HttpFuture, Streaming};
pub use self::connection::{Connection, ConnectionFuture};
#[cfg(unix)]
pub use self::connector::UnixConnector;
pub use self::connector::{Connector, MemoryConnector, MemoryListener, TcpConnector};
pub use self::destination::Destination;
#[cfg(feature = "grpc")]
pub use self::grpc::{GrpcBody, GrpcClient, GrpcFailBack, GrpcFuture};
pub use self::layer::Sender;
pub use self::options::ConnectionOptions;
pub use self::request::{extension, header, header_number, path};
pub use self::response::error_response;
pub use self::server::{HttpLimitFuture, HttpLimitLayer, HttpLimitService};
pub use self::settings::Transport;
#[cfg(feature = "tls")]
pub use self::tls::Tls;
#[cfg(feature = "dns")]
pub use crate::discovery::Dns;
pub use crate::error::TransportError;

/// A request as the cluster's routers, strategy and limits see it.
pub type Request = http::Request<RequestBody>;

/// A [`CallPolicy`](crate::CallPolicy) for HTTP or gRPC, whose closures need no annotations.
pub type HttpPolicy = crate::CallPolicy<Request>;

/// An [`Update`](crate::Update) for HTTP or gRPC, whose closures need no annotations.
pub type HttpUpdate = crate::Update<Connection, Request>;
