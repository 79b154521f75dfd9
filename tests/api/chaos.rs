//! Random configurations under churn, freezes, errors, panics and cancellations.

use std::collections::HashSet;

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use tokio::time::{Instant, sleep, timeout};
use tower_cluster::limit::{Concurrency, Quota, TokenBucket};
use tower_cluster::{Failover, Hedge, ProviderState};

use crate::rig::*;

const MODES: [Mode; 9] = [
    Mode::Healthy,
    Mode::Healthy,
    Mode::Failing(Fault::Broken),
    Mode::Failing(Fault::Refused),
    Mode::Failing(Fault::BadRequest),
    Mode::NotReady,
    Mode::ReadinessFails,
    Mode::PanicsInCall,
    Mode::PanicsInFuture,
];
const RATE: u32 = 200;
const BURST: u32 = 5;
const SLOTS: u32 = 4;

fn configured(mut builder: Builder, rng: &mut SmallRng) -> Builder {
    builder = builder.limit_each(
        TokenBucket::per_second(RATE)
            .burst(BURST)
            .and(Concurrency::new(SLOTS)),
    );
    builder = builder
        .max_wait(ms(rng.random_range(0..3) * 100))
        .max_waiting(rng.random_range(1..50));
    builder = builder.max_ejected(rng.random_range(0..3) as f64 / 2.0);
    let failover = Failover::new()
        .retries(rng.random_range(0..4))
        .repeatable(|job: &Job| job.safe);
    builder = match rng.random_range(0..4) {
        0 => builder.failover(failover),
        1 => builder.failover(failover.hedge(Hedge::after(ms(20)))),
        2 => builder.failover(failover.fork(2)),
        _ => builder,
    };
    match rng.random_range(0..4) {
        0 => builder.timeout(ms(300)).warm_up(secs(2)),
        1 => builder
            .attempt_timeout(ms(80))
            .limit_all(Concurrency::new(3 * SLOTS)),
        2 => builder
            .timeout(ms(300))
            .attempt_timeout(ms(80))
            .limit_all(TokenBucket::per_second(500)),
        _ => builder,
    }
}

async fn run(seed: u64) {
    let (mut rng, start) = (SmallRng::seed_from_u64(seed), Instant::now());
    let fleet = nodes::<5>();
    let mut strategies = strategies();
    let (strategy, builder) = strategies.remove(rng.random_range(..strategies.len()));
    let cluster = configured(builder, &mut rng).list(entries(&fleet)).unwrap();
    let (handle, mut calls, mut maybe_unsent) = (cluster.handle(), Vec::new(), HashSet::new());
    for id in 0..1500 {
        let node = fleet.choose(&mut rng).unwrap();
        match rng.random_range(0..100) {
            0..3 => _ = node.set(*MODES.choose(&mut rng).unwrap()),
            3..5 => _ = node.takes(*[ms(0), ms(5), ms(40), secs(20)].choose(&mut rng).unwrap()),
            5 => handle.remove(&node.name).await.unwrap(),
            6..9 => handle
                .replace(
                    fleet
                        .iter()
                        .map(|node| node.weighing(rng.random_range(0..4))),
                )
                .await
                .unwrap(),
            9..50 => sleep(ms(rng.random_range(0..8))).await,
            _ => {}
        }
        if node.state().mode == Mode::Failing(Fault::Refused) {
            maybe_unsent.insert(node.name.clone());
        }
        let (safe, priority, extra_cost) = (
            rng.random(),
            rng.random_range(0..3),
            rng.random_range(0..5) / 4,
        );
        let reply = call(
            &cluster,
            Job {
                id,
                safe,
                priority,
                extra_cost,
                ..keyed(id % 20)
            },
        );
        let patience = if rng.random_ratio(1, 5) {
            ms(rng.random_range(0..50))
        } else {
            secs(3600)
        };
        calls.push(tokio::spawn(async move {
            timeout(patience, reply).await.is_ok() || patience < secs(1)
        }));
        assert!(
            cluster
                .status()
                .providers
                .iter()
                .all(|provider| provider.in_flight <= SLOTS as usize)
        );
    }
    for call in calls {
        assert!(call.await.unwrap(), "a call never ended");
    }
    assert_eq!((in_flight(&cluster), cluster.status().waiting), (0, 0));

    let mut run_once = HashSet::new();
    for node in &fleet {
        let calls = std::mem::take(&mut node.state().calls);
        let log: Vec<_> = calls
            .iter()
            .map(|(time, job)| (*time - start, 1 + job.extra_cost))
            .collect();
        // A waiter's permit is dated up to one timer tick before it is sent.
        assert_within_bucket(
            &log,
            RATE.into(),
            f64::from(BURST) + f64::from(RATE) / 1000.0,
        );
        if !maybe_unsent.contains(&node.name) {
            assert!(
                calls
                    .iter()
                    .all(|(_, job)| job.safe || run_once.insert(job.id)),
                "an unsafe call ran twice"
            );
        }
        node.set(Mode::Healthy).takes(ms(1));
    }

    handle.replace(entries(&fleet)).await.unwrap();
    // After a spell in which all were slow, a trickle of calls keeps old averages alive for minutes.
    paced(&cluster, ms(200), 1500).await;
    let healed = paced(&cluster, ms(10), 500).await;
    // Shortest response gives an idle fleet's calls to whichever is quickest by a hair.
    let least = if strategy == "shortest-response" {
        1
    } else {
        60
    };
    assert!(
        fleet.iter().all(|node| healed.of(&node.name) >= least),
        "{strategy}: {healed:?}"
    );
    for provider in cluster.status().providers {
        assert_eq!(
            (provider.state, provider.in_flight),
            (ProviderState::Ready, 0)
        );
    }
}

/// `CHAOS_SEEDS` searches further.
#[test]
fn every_promise_holds_under_chaos() {
    let seeds = std::env::var("CHAOS_SEEDS").map_or(60, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        println!("seed {seed}");
        on_paused_time(run(seed));
    }
}
