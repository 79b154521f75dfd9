//! Server processes that are killed, restarted and frozen under load. Tonic's own balancer goes
//! through the same trials; run with `--nocapture` to see both.
#![cfg(unix)]

use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::sleep;
use tonic::transport::{Channel, Endpoint};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tower_cluster::transport::{GrpcClient, Transport};
use tower_cluster::{Cluster, Failover, ProviderState};

use crate::grpc::checks_are_repeatable;
use crate::process::{Process, eventually, free_address, this_test_as};
use crate::server::{ms, state_of, until_ready};

const CALLERS: usize = 16;
const TIMEOUT: Duration = ms(1000);

/// In a child process, serves until SIGTERM, shuts down gracefully and exits.
async fn serve_if_child() {
    let Ok(address) = std::env::var("CHILD") else {
        return;
    };
    let mut terminate = signal(SignalKind::terminate()).unwrap();
    let (server, service) = (
        tonic::transport::Server::builder(),
        tonic_health::server::health_reporter().1,
    );
    server
        .serve_with_shutdown(address.parse().unwrap(), service, async {
            _ = terminate.recv().await
        })
        .await
        .unwrap();
    std::process::exit(0);
}

fn start(address: SocketAddr) -> Process {
    Process::listening(&mut this_test_as(&address.to_string()), address)
}

fn three_servers() -> ([SocketAddr; 3], [Process; 3]) {
    let addresses = [(); 3].map(|()| free_address());
    (addresses, addresses.map(start))
}

async fn ours(
    addresses: [SocketAddr; 3],
    failover: Failover<tower_cluster::transport::Request>,
) -> GrpcClient {
    let client = Cluster::builder()
        .timeout(TIMEOUT)
        .failover(failover)
        .grpc(Transport::addresses(addresses).max_backoff(ms(100)))
        .unwrap();
    until_ready(&client, 3).await;
    client
}

fn tonics(addresses: [SocketAddr; 3]) -> Channel {
    Channel::balance_list(addresses.into_iter().map(|address| {
        Endpoint::from_shared(format!("http://{address}"))
            .unwrap()
            .timeout(TIMEOUT)
    }))
}

/// When each call began, and whether it succeeded.
type Log = Vec<(Instant, bool)>;

/// Keeps calls going through our clients and through tonic's, all at once, while `upheaval` runs.
async fn under_load<T>(
    clients: &[GrpcClient],
    channel: Channel,
    upheaval: impl Future<Output = T>,
) -> (Vec<Log>, T) {
    let done = AtomicBool::new(false);
    let load = async |call: &dyn Fn() -> futures_util::future::LocalBoxFuture<'static, bool>| {
        let caller = async |_| {
            let mut log = Log::new();
            while !done.load(SeqCst) {
                log.push((Instant::now(), call().await));
                tokio::task::yield_now().await;
            }
            log
        };
        join_all((0..CALLERS).map(caller)).await.concat()
    };
    macro_rules! through {
        ($channel:expr) => {
            load(&|| {
                let mut client = HealthClient::new($channel.clone());
                Box::pin(async move { client.check(HealthCheckRequest::default()).await.is_ok() })
            })
        };
    }
    let upheaval = async {
        sleep(ms(300)).await;
        (upheaval.await, done.store(true, SeqCst)).0
    };
    let (mut logs, theirs, result) = tokio::join!(
        join_all(clients.iter().map(async |client| through!(client).await)),
        async { through!(channel).await },
        upheaval
    );
    logs.push(theirs);
    (logs, result)
}

fn failures(trial: &str, log: &Log, since: Instant) -> (usize, usize) {
    let calls: Vec<_> = log.iter().filter(|(began, _)| *began >= since).collect();
    let failed = calls.iter().filter(|(_, succeeded)| !succeeded).count();
    println!("{trial}: {failed} of {} calls failed", calls.len());
    assert!(!calls.is_empty());
    (failed, calls.len())
}

#[tokio::test]
async fn a_killed_server_costs_only_the_unsafe_calls_that_it_held() {
    serve_if_child().await;
    let (addresses, [victim, _b, _c]) = three_servers();
    let (began, clients) = (
        Instant::now(),
        [
            ours(addresses, Failover::http()).await,
            ours(addresses, checks_are_repeatable()).await,
        ],
    );
    let kill = async {
        let killed = (drop(victim), Instant::now()).1;
        eventually("the close is seen", async || {
            state_of(&clients[0], addresses[0]) != ProviderState::Ready
        })
        .await;
        (killed, Instant::now(), sleep(ms(2000)).await)
    };
    let (logs, (killed, seen, ())) = under_load(&clients, tonics(addresses), kill).await;
    assert!(failures("SIGKILL, ours", &logs[0], began).0 <= 2 * CALLERS);
    assert_eq!(failures("SIGKILL, ours once seen", &logs[0], seen).0, 0);
    assert_eq!(
        failures("SIGKILL, ours with safe retries", &logs[1], began).0,
        0
    );
    failures("SIGKILL, tonic", &logs[2], killed);
}

#[tokio::test]
async fn a_rolling_restart_fails_no_call() {
    serve_if_child().await;
    let (addresses, mut servers) = three_servers();
    let (began, clients) = (Instant::now(), [ours(addresses, Failover::http()).await]);
    let roll = async {
        for (server, address) in servers.iter_mut().zip(addresses) {
            server.signal("TERM");
            eventually("the server ends", async || {
                server.0.try_wait().unwrap().is_some()
            })
            .await;
            sleep(ms(300)).await;
            *server = start(address);
            until_ready(&clients[0], 3).await;
        }
    };
    let (logs, ()) = under_load(&clients, tonics(addresses), roll).await;
    assert_eq!(failures("rolling restart, ours", &logs[0], began).0, 0);
    failures("rolling restart, tonic", &logs[1], began);
}

#[tokio::test]
async fn a_frozen_server_costs_under_one_percent_of_calls() {
    serve_if_child().await;
    let (addresses, servers) = three_servers();
    let clients = [ours(addresses, Failover::http()).await];
    let freeze = async {
        (
            servers[0].signal("STOP"),
            Instant::now(),
            sleep(ms(5000)).await,
        )
            .1
    };
    let (logs, frozen) = under_load(&clients, tonics(addresses), freeze).await;
    let (failed, calls) = failures("SIGSTOP, ours", &logs[0], frozen);
    assert!(failed * 100 < calls);
    failures("SIGSTOP, tonic", &logs[1], frozen);
}

#[tokio::test]
async fn keep_alives_find_a_frozen_server_with_no_calls_and_it_returns_when_it_thaws() {
    serve_if_child().await;
    let address = free_address();
    let server = start(address);
    let watchful = Transport::addresses([address])
        .keep_alive(ms(100), ms(200))
        .connect_timeout(ms(500));
    let client = Cluster::builder().grpc(watchful).unwrap();
    until_ready(&client, 1).await;
    server.signal("STOP");
    eventually("it is down", async || {
        state_of(&client, address) == ProviderState::Down
    })
    .await;
    server.signal("CONT");
    until_ready(&client, 1).await;
}
