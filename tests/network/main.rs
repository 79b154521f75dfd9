//! The HTTP and gRPC clients against real servers on loopback.

#[path = "../support/certificate.rs"]
mod certificate;
mod dns;
mod grpc;
mod http;
#[path = "../support/process.rs"]
mod process;
mod server;
#[cfg(target_os = "linux")]
mod soak;
mod trials;
