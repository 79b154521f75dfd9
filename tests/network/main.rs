//! The HTTP and gRPC clients against real servers on loopback.

#[path = "../support/bytes_codec.rs"]
mod bytes_codec;
#[path = "../support/certificate.rs"]
mod certificate;
#[cfg(target_os = "linux")]
mod chaos;
mod deadlines;
mod dns;
mod grpc;
mod grpcio;
mod http;
mod judging;
mod liveness;
mod middlebox;
mod open_transport;
mod peers;
mod pools;
#[path = "../support/process.rs"]
mod process;
mod requests;
mod server;
mod service_config;
#[cfg(target_os = "linux")]
mod soak;
mod trials;
