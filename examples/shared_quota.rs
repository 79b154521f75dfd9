//! Four processes with unequal demand share one quota of 2,000 calls a second. It starts its own
//! `redis-server`.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use tower::BoxError;
use tower_cluster::limit::shared::{Shareable, Store};
use tower_cluster::limit::{Throttle, TokenBucket};

const SECONDS: u64 = 3;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    match &std::env::args().collect::<Vec<_>>()[..] {
        [_, url, demand] => client(url, demand.parse()?).await,
        _ => fleet().await,
    }
}

async fn client(url: &str, demand: u32) -> Result<(), BoxError> {
    let store = Store::single(url).connect().await?;
    let quota = TokenBucket::per_second(2000)
        .burst(100)
        .shared(&store, "search-api");
    let throttle = Throttle::builder(quota).max_wait(Duration::ZERO).build()?;

    let (mut ticks, start, mut passed) = (
        tokio::time::interval(Duration::from_secs(1) / demand),
        Instant::now(),
        0,
    );
    while start.elapsed().as_secs() < SECONDS {
        ticks.tick().await;
        passed += u64::from(throttle.acquire(1).await.is_ok());
    }
    println!(
        "wanted {demand:>4} a second, got {:>4}, with {} commands to Redis",
        passed / SECONDS,
        store.status().commands
    );
    Ok(())
}

async fn fleet() -> Result<(), BoxError> {
    let port = std::net::TcpListener::bind("127.0.0.1:0")?
        .local_addr()?
        .port()
        .to_string();
    let mut redis = tokio::process::Command::new("redis-server");
    redis
        .args(["--bind", "127.0.0.1", "--port", &port, "--save", ""])
        .stdout(Stdio::null())
        .kill_on_drop(true);
    let _redis = redis.spawn().map_err(|error| {
        format!("redis-server: {error}; try `apt install redis-server` or `brew install redis`")
    })?;
    tokio::time::sleep(Duration::from_millis(500)).await;

    let (this, url) = (
        std::env::current_exe()?,
        format!("redis://127.0.0.1:{port}"),
    );
    let clients = ["3000", "500", "300", "200"]
        .map(|demand| Command::new(&this).args([&url, demand]).spawn());
    for client in clients {
        if !client?.wait()?.success() {
            return Err("a client failed".into());
        }
    }
    Ok(())
}
