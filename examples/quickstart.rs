//! Sends traffic through a cluster of real HTTP servers with unequal weights and quotas, removes
//! one midway, and prints who got what. It uses no optional feature: each provider is a plain
//! hyper client.

use std::collections::BTreeMap;
use std::time::Duration;

use http_body_util::{BodyExt, Empty};
use hyper::body::Bytes;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use tokio::net::TcpListener;
use tower::util::BoxService;
use tower::{BoxError, ServiceExt, service_fn};
use tower_cluster::balance::WeightedRandom;
use tower_cluster::limit::TokenBucket;
use tower_cluster::{Cluster, Description, Error};

/// Takes a path, and gives the body of the reply.
type Provider = BoxService<String, String, BoxError>;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let mut providers = Vec::new();
    for (name, weight, rate) in [("large", 5, 300), ("medium", 3, 200), ("small", 2, 50)] {
        let quota = TokenBucket::per_second(rate).burst(20);
        providers.push((
            Description::new(name).weight(weight).quota(quota),
            start_server(name).await?,
        ));
        println!("{name:<7} weight {weight}, at most {rate} calls a second");
    }
    let cluster = Cluster::builder()
        .balance(WeightedRandom::new())
        .max_wait(Duration::from_millis(50))
        .timeout(Duration::from_secs(1))
        .list(providers)?;

    println!("\n400 calls in a second. What `small` has no tokens for goes to the others:");
    send_traffic(&cluster).await?;

    cluster.handle().remove("large").await?;
    println!("\nThe same without `large`. The quotas now add up to 250 a second:");
    send_traffic(&cluster).await?;

    println!();
    for provider in cluster.status().providers {
        println!(
            "{:<7} {} sent in all, {} failed, passed over {} times",
            provider.name, provider.sent, provider.failed, provider.passed_over
        );
    }
    Ok(())
}

async fn send_traffic(cluster: &Cluster<Provider, String>) -> Result<(), BoxError> {
    let (mut ticks, mut calls) = (
        tokio::time::interval(Duration::from_micros(2500)),
        Vec::new(),
    );
    for _ in 0..400 {
        ticks.tick().await;
        calls.push(tokio::spawn(cluster.send("/".to_owned())));
    }
    let mut tally = BTreeMap::<String, u32>::new();
    for call in calls {
        let who = match call.await? {
            Ok(server) => server,
            Err(Error::Limited { .. }) => "refused".to_owned(),
            Err(other) => return Err(other.into()),
        };
        *tally.entry(who).or_default() += 1;
    }
    tally
        .iter()
        .for_each(|(who, calls)| println!("  {who:<8}{calls:>4}"));
    Ok(())
}

/// Starts a server that answers with its name, and returns a client for it.
async fn start_server(name: &'static str) -> Result<Provider, BoxError> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(
        axum::serve(listener, axum::Router::new().fallback(async move || name)).into_future(),
    );

    let client = Client::builder(TokioExecutor::new()).build_http::<Empty<Bytes>>();
    let get = move |path: String| {
        let client = client.clone();
        async move {
            let response = client
                .get(format!("http://{address}{path}").parse()?)
                .await?;
            Ok(String::from_utf8(
                response.into_body().collect().await?.to_bytes().into(),
            )?)
        }
    };
    Ok(service_fn(get).boxed())
}
