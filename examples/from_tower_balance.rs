//! The same client twice: from tower's own parts, and as one cluster. Both take any `Discover`.

use std::time::Duration;

use tower::balance::p2c::Balance;
use tower::discover::ServiceList;
use tower::limit::{RateLimit, rate::Rate};
use tower::load::{CompleteOnResponse, PeakEwmaDiscover};
use tower::util::BoxService;
use tower::{BoxError, ServiceBuilder, ServiceExt, service_fn};
use tower_cluster::Cluster;
use tower_cluster::limit::TokenBucket;

const SECOND: Duration = Duration::from_secs(1);

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let limited = providers().map(|provider| RateLimit::new(provider, Rate::new(100, SECOND)));
    let loaded = PeakEwmaDiscover::new(
        ServiceList::new(limited),
        SECOND / 30,
        SECOND * 10,
        CompleteOnResponse::default(),
    );
    let before = ServiceBuilder::new()
        .buffer(1024)
        .timeout(SECOND)
        .service(Balance::new(loaded));
    println!("tower's stack: {}", before.oneshot(1).await?);

    let after = Cluster::builder()
        .limit_each(TokenBucket::per_second(100))
        .timeout(SECOND)
        .discover(ServiceList::new(providers()))?;
    println!("one cluster:   {}", after.oneshot(2).await?);
    Ok(())
}

fn providers() -> [BoxService<u32, String, BoxError>; 3] {
    ["a", "b", "c"].map(|name| {
        service_fn(move |number| async move { Ok(format!("{name} answered call {number}")) })
            .boxed()
    })
}
