//! Calls over loopback: gRPC, plain HTTP, and limits on a Redis that this starts.

#[path = "../tests/support/process.rs"]
#[expect(dead_code)]
mod process;

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bytes::Bytes;
use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, BenchmarkId, Criterion, criterion_group, criterion_main};
use http::Uri;
use http_body_util::{BodyExt, Empty};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use tokio::runtime::{Builder, Runtime};
use tonic::transport::channel::Change;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Endpoint, Server};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tower_cluster::Cluster;
use tower_cluster::config::{Config, Format};
use tower_cluster::limit::shared::{Shareable, Store};
use tower_cluster::limit::{Throttle, TokenBucket};
use tower_cluster::transport::{GrpcClient, HttpClient, Transport};

const IN_FLIGHT: [u64; 2] = [1, 64];
const EVERYTHING: &str = r#"
    limits.each = "1000000000/s"
    limits.all = { rate = "1000000000/s", per_key = "method" }
    faults = { timeout = "10s", repeatable = ["Check"] }
    routes.conditions = ["method = Check => host = 127.*"]
"#;

/// One thread for the client and one for the servers.
fn runtime() -> Runtime {
    Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .build()
        .unwrap()
}

/// Times calls from `tasks` tasks, each with its own clone of `client`.
fn time<C, F>(
    group: &mut BenchmarkGroup<'_, WallTime>,
    runtime: &Runtime,
    (who, size): (&str, u64),
    tasks: u64,
    client: &C,
    call: fn(C) -> F,
) where
    C: Clone + Send + 'static,
    F: Future<Output = ()> + Send + 'static,
{
    group.bench_function(BenchmarkId::new(who, size), |bencher| {
        bencher.iter_custom(|calls| {
            let (start, each) = (Instant::now(), calls.div_ceil(tasks));
            let caller = |client: C| async move {
                for _ in 0..each {
                    call(client.clone()).await;
                }
            };
            let callers = (0..tasks).map(|_| runtime.spawn(caller(client.clone())));
            runtime
                .block_on(futures_util::future::try_join_all(callers))
                .unwrap();
            start
                .elapsed()
                .mul_f64(calls as f64 / (each * tasks) as f64)
        });
    });
}

fn grpc_servers(runtime: &Runtime, count: usize) -> Vec<SocketAddr> {
    let _inside = runtime.enter();
    let serve = |_| {
        let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into())
            .unwrap()
            .with_nodelay(Some(true));
        let address = incoming.local_addr().unwrap();
        runtime.spawn(
            Server::builder()
                .serve_with_incoming(tonic_health::server::health_reporter().1, incoming),
        );
        address
    };
    (0..count).map(serve).collect()
}

fn http_servers(runtime: &Runtime, count: usize) -> Vec<SocketAddr> {
    let serve = |_| {
        let listener = runtime
            .block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))
            .unwrap();
        let address = listener.local_addr().unwrap();
        runtime.spawn(
            axum::serve(listener, axum::Router::new().fallback(async || "hello")).into_future(),
        );
        address
    };
    (0..count).map(serve).collect()
}

fn endpoint(address: &SocketAddr) -> Endpoint {
    Endpoint::from_shared(format!("http://{address}")).unwrap()
}

async fn check_ours(client: GrpcClient) {
    HealthClient::new(client)
        .check(HealthCheckRequest::default())
        .await
        .unwrap();
}

async fn check_tonic(channel: Channel) {
    HealthClient::new(channel)
        .check(HealthCheckRequest::default())
        .await
        .unwrap();
}

async fn get_ours((client, uri): (HttpClient, Uri)) {
    let request = http::Request::get(uri).body(Empty::<Bytes>::new()).unwrap();
    client.send(request).await.unwrap().collect().await.unwrap();
}

fn grpc(criterion: &mut Criterion) {
    let (servers, clients) = (runtime(), runtime());
    let addresses = grpc_servers(&servers, 3);
    let _inside = clients.enter();
    let ours = Cluster::builder()
        .grpc(Transport::addresses(addresses.clone()))
        .unwrap();
    let tonic = Channel::balance_list(addresses.iter().map(endpoint));
    let group = &mut criterion.benchmark_group("grpc_loopback");
    for tasks in IN_FLIGHT {
        time(group, &clients, ("ours", tasks), tasks, &ours, check_ours);
        time(
            group,
            &clients,
            ("tonic", tasks),
            tasks,
            &tonic,
            check_tonic,
        );
    }
}

/// Both clients by the size of the fleet, with 64 calls in flight: as they come, and from a file
/// that turns on routes, limits, a timeout and retries.
fn fleets(criterion: &mut Criterion) {
    let descriptors = rlimit::increase_nofile_limit(u64::MAX).unwrap();
    let group = &mut criterion.benchmark_group("fleet_loopback");
    for size in [1, 3, 100, 3000] {
        // A listener, and both ends of two clients' connections.
        let needed = size * 5 + 1000;
        if descriptors < needed {
            return eprintln!("{size} providers need a limit of {needed} open files");
        }
        let (servers, clients) = (runtime(), runtime());
        let addresses = grpc_servers(&servers, size as usize);
        let _inside = clients.enter();
        let file = format!(
            "providers = {:?}\n{EVERYTHING}",
            addresses
                .iter()
                .map(ToString::to_string)
                .collect::<Vec<_>>()
        );
        let transports = [
            ("grpc", Transport::addresses(addresses.clone())),
            (
                "grpc-from-a-file",
                Transport::config(Config::parse(&file, Format::Toml).unwrap()),
            ),
        ];
        for (who, transport) in transports {
            let ours = Cluster::builder()
                .max_wait(Duration::from_secs(10))
                .grpc(transport)
                .unwrap();
            time(group, &clients, (who, size), 64, &ours, check_ours);
        }
        let (tonic, changes) = Channel::balance_channel(addresses.len());
        for address in &addresses {
            changes
                .try_send(Change::Insert(*address, endpoint(address)))
                .unwrap();
        }
        time(group, &clients, ("tonic", size), 64, &tonic, check_tonic);
        drop((tonic, servers));
        let server = runtime();
        let transport = Transport::addresses(http_servers(&server, size as usize));
        let ours = Cluster::builder()
            .max_wait(Duration::from_secs(10))
            .http(transport)
            .unwrap();
        time(
            group,
            &clients,
            ("http", size),
            64,
            &(ours, Uri::from_static("/")),
            get_ours,
        );
    }
}

fn http(criterion: &mut Criterion) {
    let (server, clients) = (runtime(), runtime());
    let address = http_servers(&server, 1)[0];
    let _inside = clients.enter();
    let uri: Uri = format!("http://{address}/").parse().unwrap();
    let ours = (
        Cluster::builder()
            .http(Transport::addresses([address]))
            .unwrap(),
        uri.clone(),
    );
    let hyper = (
        std::sync::Arc::new(Client::builder(TokioExecutor::new()).build_http::<Empty<Bytes>>()),
        uri,
    );
    let group = &mut criterion.benchmark_group("http_loopback");
    for tasks in IN_FLIGHT {
        time(group, &clients, ("ours", tasks), tasks, &ours, get_ours);
        time(
            group,
            &clients,
            ("hyper", tasks),
            tasks,
            &hyper,
            |(client, uri)| async move {
                client.get(uri).await.unwrap().collect().await.unwrap();
            },
        );
    }
}

fn shared_limit(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("shared_limit");
    let (clients, address) = (runtime(), process::free_address());
    let mut server = std::process::Command::new("redis-server");
    server.args([
        "--bind",
        "127.0.0.1",
        "--port",
        &address.port().to_string(),
        "--save",
        "",
    ]);
    // Without it, this group alone is left out.
    if std::process::Command::new("redis-server")
        .arg("--version")
        .output()
        .is_err()
    {
        return eprintln!("shared_limit needs redis-server");
    }
    let (_server, url) = (
        process::Process::listening(&mut server, address),
        format!("redis://{address}"),
    );
    let store = clients
        .block_on(
            Store::single(&url)
                .timeout(Duration::from_secs(5))
                .connect(),
        )
        .unwrap();
    let ours =
        Throttle::new(TokenBucket::per_second(1_000_000_000).shared(&store, "bench")).unwrap();
    // The least that a script can do for a permit.
    let script = std::sync::Arc::new(redis::Script::new(
        "local n = redis.call('INCR', KEYS[1]) if n == 1 then redis.call('EXPIRE', KEYS[1], 1) end return n",
    ));
    let round_trip = (
        clients
            .block_on(
                redis::Client::open(url)
                    .unwrap()
                    .get_multiplexed_async_connection(),
            )
            .unwrap(),
        script,
    );
    for tasks in IN_FLIGHT {
        time(
            &mut group,
            &clients,
            ("ours", tasks),
            tasks,
            &ours,
            |throttle| async move { drop(throttle.acquire(1).await.unwrap()) },
        );
        time(
            &mut group,
            &clients,
            ("round_trip", tasks),
            tasks,
            &round_trip,
            |(mut connection, script)| async move {
                script
                    .key("counter")
                    .invoke_async::<u64>(&mut connection)
                    .await
                    .unwrap();
            },
        );
    }
    assert_eq!(store.status().last_error, None);
}

criterion_group! {
    name = benches;
    config = Criterion::default().warm_up_time(Duration::from_secs(1)).measurement_time(Duration::from_secs(4));
    targets = grpc, http, shared_limit, fleets
}
criterion_main!(benches);
