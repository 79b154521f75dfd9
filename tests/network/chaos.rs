//! Seeded resets, stalls and `GOAWAY`s over real sockets, at every stage of a call.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body::Frame;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Runtime};
use tokio::time::{sleep, timeout};
use tower_cluster::transport::{HttpClient, Transport};
use tower_cluster::{Cluster, Failover};

use crate::process::{eventually, this_test_as};
use crate::server::*;

const CALLERS: u64 = 100;
const CALLS: u64 = 25;

/// Relays a connection until a random byte in either direction, and then resets, closes or stalls it.
async fn relay(
    mut client: TcpStream,
    upstream: SocketAddr,
    mut rng: SmallRng,
) -> std::io::Result<()> {
    let mut server = TcpStream::connect(upstream).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let scale = rng.random_range(3..23);
    let (mut left, mut up, mut down) = (
        rng.random_range(0..1_usize << scale),
        vec![0; 1 << 14],
        vec![0; 1 << 14],
    );
    while left > 0 {
        let (to, bytes) = tokio::select! {
            length = client.read(&mut up) => (&mut server, &up[..length?]),
            length = server.read(&mut down) => (&mut client, &down[..length?]),
        };
        if bytes.is_empty() {
            return Ok(());
        }
        to.write_all(&bytes[..bytes.len().min(left)]).await?;
        left = left.saturating_sub(bytes.len());
    }
    match rng.random_range(0..3) {
        0 => client.set_zero_linger(),
        1 => Ok(()),
        _ => timeout(
            secs(3),
            tokio::io::copy(&mut client, &mut tokio::io::sink()),
        )
        .await?
        .map(drop),
    }
}

/// The ids of the POSTs that have begun to run, and of those that began again.
type Ledger = Arc<Mutex<(HashSet<u64>, Vec<u64>)>>;

async fn erratic(request: Request<Incoming>, ledger: Ledger) -> Reply {
    let id = request.uri().path()[1..].parse()?;
    if request.method() == "POST" && !ledger.lock().unwrap().0.insert(id) {
        ledger.lock().unwrap().1.push(id);
    }
    let mood = SmallRng::seed_from_u64(!id).random_range(0..60);
    if mood == 0 {
        return Err("before reading".into());
    }
    let body = request.collect().await?.to_bytes();
    match mood {
        1 => Err("after reading".into()),
        2 => std::future::pending().await,
        3 => Ok(Response::new(endless())),
        4 => {
            let fail = stream::once(async { (sleep(ms(5)).await, Err("in the body".into())).1 });
            let frames = stream::iter([Ok(Frame::data("x".into()))]).chain(fail);
            Ok(Response::new(
                http_body_util::StreamBody::new(frames).boxed_unsync(),
            ))
        }
        _ => Ok(Response::new(text(body))),
    }
}

async fn unruly_server(seed: u64, ledger: Ledger) -> SocketAddr {
    let manner = Manner {
        max_age: Some(ms(150)),
        ..streams_limited_to(8)
    };
    let server = Server::with(([127, 0, 0, 1], 0).into(), manner, move |request| {
        erratic(request, Arc::clone(&ledger))
    })
    .await;
    let (listener, mut rng) = (
        TcpListener::bind("127.0.0.1:0").await.unwrap(),
        SmallRng::seed_from_u64(seed),
    );
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(relay(client, server.address, SmallRng::from_rng(&mut rng)));
        }
        drop(server);
    });
    address
}

/// Returns whether the call was answered. An answer must be the whole of what was sent.
async fn call(client: &HttpClient, id: u64) -> bool {
    let mut rng = SmallRng::seed_from_u64(id);
    let piece = Bytes::from(vec![b'a' + (id % 26) as u8; 1 << rng.random_range(0..15)]);
    let (body, pieces) = match rng.random_range(0..3) {
        0 => {
            let slowly = async |piece| (sleep(ms(1)).await, Frame::data(piece)).1;
            (
                streamed(stream::repeat(piece.clone()).take(4).then(slowly)),
                4,
            )
        }
        _ => (text(piece.clone()), 1),
    };
    let request = Request::builder().method(if rng.random() { "POST" } else { "PUT" });
    let reply = fetch(client, request.uri(format!("/{id}")).body(body).unwrap());
    if rng.random_ratio(1, 10) {
        return timeout(ms(rng.random_range(0..5)), reply)
            .await
            .is_ok_and(|reply| reply.is_ok());
    }
    let reply = timeout(secs(20), reply)
        .await
        .expect("the call never ended");
    reply.is_ok_and(|reply| (assert!(reply.as_bytes() == piece.repeat(pieces)), true).1)
}

fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

/// Runs one round on this thread, and leaves no task or descriptor behind.
fn round(runtime: &Runtime, seed: u64, addresses: [SocketAddr; 3]) {
    let before = descriptors();
    runtime.block_on(async {
        let (reports, reported) = std::sync::mpsc::channel();
        let transport =
            PROTOCOLS[seed as usize % 2](Transport::addresses(addresses)).connect_timeout(ms(500));
        let client = Cluster::builder()
            .deadline(ms(600))
            .failover(Failover::http().repeat_idempotent())
            .on_report(move |_, _| reports.send(()).unwrap())
            .http(transport)
            .unwrap();
        let caller = async |number| {
            let ids = stream::iter(0..CALLS).map(|call| (seed * CALLERS + number) * CALLS + call);
            ids.filter(|&id| call(&client, id)).count().await
        };
        let answered: usize = join_all((0..CALLERS).map(caller)).await.into_iter().sum();
        let providers = client.cluster().status().providers;
        let sent: u64 = providers.iter().map(|provider| provider.sent).sum();
        assert!(
            answered as u64 > CALLERS * CALLS / 4,
            "only {answered} were answered"
        );
        assert!(providers.iter().all(|provider| provider.in_flight == 0));
        assert_eq!(reported.try_iter().count() as u64, sent);
        drop(client);
        let is_clean = async || runtime.metrics().num_alive_tasks() == 0 && descriptors() <= before;
        eventually("tasks and descriptors are gone", is_clean).await;
    });
}

/// It runs in a process of its own, so that the descriptors are its own.
#[test]
fn every_call_ends_once_no_post_runs_twice_and_nothing_is_left() {
    if std::env::var("CHILD").is_err() {
        return assert!(this_test_as("alone").status().unwrap().success());
    }
    let (servers, ledger) = (
        Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap(),
        Ledger::default(),
    );
    let addresses =
        [1, 2, 3].map(|seed| servers.block_on(unruly_server(seed, Arc::clone(&ledger))));
    for seed in 0..std::env::var("CHAOS_SEEDS").map_or(4, |seeds| seeds.parse().unwrap()) {
        let memory = allocation_counter::measure(|| {
            round(
                &Builder::new_current_thread().enable_all().build().unwrap(),
                seed,
                addresses,
            );
        });
        assert!(
            memory.bytes_current < 16 << 10,
            "seed {seed} left {} bytes",
            memory.bytes_current
        );
    }
    assert_eq!(ledger.lock().unwrap().1, [0; 0]);
}
