//! Shared limits on real servers, which each test starts on loopback.
//! `REDIS_SERVER=valkey-server` runs them on Valkey.
#![cfg(unix)]

#[path = "../support/certificate.rs"]
mod certificate;
mod limits;
mod outages;
#[path = "../support/process.rs"]
mod process;
mod server;
mod topologies;
