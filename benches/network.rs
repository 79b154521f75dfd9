//! Calls over loopback: gRPC, plain HTTP, and limits on a Redis that this starts.

#[path = "../tests/support/process.rs"]
#[expect(dead_code)]
mod process;

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bytes::Bytes;
use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, BenchmarkId, Criterion, criterion_group, criterion_main};
use http_body_util::{BodyExt, Empty};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use tokio::runtime::{Builder, Runtime};
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Endpoint, Server};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tower_cluster::Cluster;
use tower_cluster::limit::shared::{Shareable, Store};
use tower_cluster::limit::{Throttle, TokenBucket};
use tower_cluster::transport::Transport;

const IN_FLIGHT: [u64; 2] = [1, 64];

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
    id: (&str, u64),
    client: &C,
    call: fn(C) -> F,
) where
    C: Clone + Send + 'static,
    F: Future<Output = ()> + Send + 'static,
{
    let (who, tasks) = id;
    group.bench_function(BenchmarkId::new(who, tasks), |bencher| {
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

fn grpc(criterion: &mut Criterion) {
    let (servers, clients) = (runtime(), runtime());
    let addresses = [(); 3].map(|()| {
        let _inside = servers.enter();
        let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into())
            .unwrap()
            .with_nodelay(Some(true));
        let address = incoming.local_addr().unwrap();
        servers.spawn(
            Server::builder()
                .serve_with_incoming(tonic_health::server::health_reporter().1, incoming),
        );
        address
    });
    let _inside = clients.enter();
    let ours = HealthClient::new(
        Cluster::builder()
            .grpc(Transport::addresses(addresses))
            .unwrap(),
    );
    let endpoints =
        addresses.map(|address| Endpoint::from_shared(format!("http://{address}")).unwrap());
    let tonic = HealthClient::new(Channel::balance_list(endpoints.into_iter()));
    let group = &mut criterion.benchmark_group("grpc_loopback");
    for tasks in IN_FLIGHT {
        time(
            group,
            &clients,
            ("ours", tasks),
            &ours,
            |mut client| async move {
                client.check(HealthCheckRequest::default()).await.unwrap();
            },
        );
        time(
            group,
            &clients,
            ("tonic", tasks),
            &tonic,
            |mut client| async move {
                client.check(HealthCheckRequest::default()).await.unwrap();
            },
        );
    }
}

fn http(criterion: &mut Criterion) {
    let (server, clients) = (runtime(), runtime());
    let listener = server
        .block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))
        .unwrap();
    let address: SocketAddr = listener.local_addr().unwrap();
    server
        .spawn(axum::serve(listener, axum::Router::new().fallback(async || "hello")).into_future());
    let _inside = clients.enter();
    let uri: http::Uri = format!("http://{address}/").parse().unwrap();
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
        time(
            group,
            &clients,
            ("ours", tasks),
            &ours,
            |(client, uri)| async move {
                let request = http::Request::get(uri).body(Empty::<Bytes>::new()).unwrap();
                client.send(request).await.unwrap().collect().await.unwrap();
            },
        );
        time(
            group,
            &clients,
            ("hyper", tasks),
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
            &ours,
            |throttle| async move { drop(throttle.acquire(1).await.unwrap()) },
        );
        time(
            &mut group,
            &clients,
            ("round_trip", tasks),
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
    targets = grpc, http, shared_limit
}
criterion_main!(benches);
