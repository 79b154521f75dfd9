//! A generated tonic client over three servers, one of which goes away. No call fails.
//! The service is gRPC's own health service, so nothing here needs protoc.

use std::time::Duration;

use tokio::sync::oneshot;
use tonic::transport::{Server, server::TcpIncoming};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tower::BoxError;
use tower_cluster::transport::Transport;
use tower_cluster::{Cluster, Failover};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let (mut addresses, mut stops) = (Vec::new(), Vec::new());
    for _ in 0..3 {
        let (incoming, (stop, stopped)) = (
            TcpIncoming::bind("127.0.0.1:0".parse()?)?,
            oneshot::channel::<()>(),
        );
        addresses.push(incoming.local_addr()?);
        stops.push(stop);
        let (service, incoming) = (
            tonic_health::server::health_reporter().1,
            incoming.with_nodelay(Some(true)),
        );
        tokio::spawn(
            Server::builder()
                .serve_with_incoming_shutdown(service, incoming, async { _ = stopped.await }),
        );
    }

    let channel = Cluster::builder()
        .deadline(Duration::from_secs(1))
        .failover(Failover::http().repeat_methods(["grpc.health.v1.Health/Check"]))
        .grpc(Transport::addresses(addresses))?;
    let mut client = HealthClient::new(channel.clone());

    for call in 0..3000 {
        if call == 1000 {
            stops.pop();
        }
        client.check(HealthCheckRequest::default()).await?;
    }
    println!("all 3000 calls succeeded");
    for provider in channel.cluster().status().providers {
        println!(
            "{}: {:?} after {} attempts {}",
            provider.name,
            provider.state,
            provider.sent,
            provider.cause.unwrap_or_default()
        );
    }
    Ok(())
}
