//! Ten minutes of churn and faults on real sockets.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use http::{Request, Response};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::time::sleep;
use tower::discover::Change;
use tower_cluster::limit::{Concurrency, Quota, TokenBucket};
use tower_cluster::transport::{Transport, header};
use tower_cluster::{Cluster, Failover, Hedge};

use crate::server::*;

/// Resident KiB, live tasks, open descriptors, and ticks of processor time.
fn footprint() -> [usize; 4] {
    let stat = std::fs::read_to_string("/proc/self/stat").unwrap();
    let field = |number: usize| {
        stat.rsplit(") ")
            .next()
            .unwrap()
            .split(' ')
            .nth(number - 3)
            .unwrap()
            .parse::<usize>()
            .unwrap()
    };
    let tasks = tokio::runtime::Handle::current()
        .metrics()
        .num_alive_tasks();
    [
        field(24) * 4,
        tasks,
        std::fs::read_dir("/proc/self/fd").unwrap().count(),
        field(14) + field(15),
    ]
}

async fn moody(mood: u8) -> Server {
    Server::new(move |_| async move {
        sleep(ms([1, 30, 60_000, 1, 1][usize::from(mood)])).await;
        match mood {
            3 => Ok(Response::builder()
                .status(503)
                .header("retry-after", "1")
                .body(text(""))?),
            4 => Err("dropped".into()),
            _ => Ok(Response::new(text("ok"))),
        }
    })
    .await
}

#[tokio::test]
#[ignore = "needs 10 minutes, in a process of its own"]
async fn memory_tasks_and_descriptors_stay_flat_and_an_idle_cluster_is_still() {
    let (feeds, clients): (Vec<_>, Vec<_>) = PROTOCOLS
        .map(|protocol| {
            let (feed, changes) =
                tokio::sync::mpsc::unbounded_channel::<Result<_, std::convert::Infallible>>();
            let limited = Cluster::builder()
                .limit_key(header("x-user"))
                .limit_all(TokenBucket::per_second(5).per_key())
                .limit_each(Concurrency::new(8));
            let builder = limited
                .timeout(ms(200))
                .failover(Failover::http().repeat_idempotent().hedge(Hedge::new()));
            (
                feed,
                builder
                    .http(protocol(Transport::discover(
                        tokio_stream::wrappers::UnboundedReceiverStream::new(changes),
                    )))
                    .unwrap(),
            )
        })
        .into_iter()
        .unzip();
    let (mut rng, mut servers, mut answered) = (
        SmallRng::seed_from_u64(7),
        std::collections::VecDeque::new(),
        0,
    );
    let mut minutes = Vec::new();
    for minute in 1..=10 {
        let start = Instant::now();
        while start.elapsed() < Duration::from_secs(60) {
            // A server joins, and the oldest dies, a round before discovery says so.
            servers.push_back(moody(rng.random_range(0..8_u8).saturating_sub(3)).await);
            let (joined, died) = (
                servers.back().unwrap().address,
                (servers.len() > 8).then(|| servers.pop_front().unwrap().address),
            );
            feeds
                .iter()
                .for_each(|feed| feed.send(Ok(Change::Insert(joined, joined))).unwrap());
            let request = || {
                Request::put("/")
                    .header("x-user", rng.random::<u32>())
                    .body(text("payload"))
                    .unwrap()
            };
            let calls = std::iter::repeat_with(request)
                .zip(clients.iter().cycle())
                .take(200)
                .map(|(request, client)| fetch(client, request));
            answered += join_all(calls)
                .await
                .iter()
                .filter(|reply| reply.is_ok())
                .count();
            died.into_iter().for_each(|died| {
                feeds
                    .iter()
                    .for_each(|feed| feed.send(Ok(Change::Remove(died))).unwrap())
            });
        }
        minutes.push(footprint());
        println!(
            "minute {minute}: {:?} KiB, tasks, descriptors; {answered} answered",
            &footprint()[..3]
        );
    }
    let (early, late) = (minutes[2], minutes[9]);
    assert!(late[0] <= early[0] * 5 / 4 && late[1] < 1000 && late[2] < 600 && answered > 100_000);

    sleep(Duration::from_secs(2)).await;
    let before = footprint()[3];
    sleep(Duration::from_secs(10)).await;
    println!("idle for 10 s: {} ticks", footprint()[3] - before);
    assert!(footprint()[3] - before <= 1);
}
