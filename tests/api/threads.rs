//! Real threads racing each other. These assert counts, never speed.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use futures_util::future::try_join_all;
use tower::ServiceExt;
use tower_cluster::limit::custom::{Ask, Limiter};
use tower_cluster::limit::{
    AnyQuota, Concurrency, LeakyBucket, Quota, SlidingWindow, TokenBucket, WarmUp,
};
use tower_cluster::{Error, Time, Update};

use crate::rig::*;

/// Runs `calls` on each of 8 tasks while providers come and go, and counts the replies.
async fn under_churn(cluster: &Cluster, fleet: &[Node], calls: usize) -> Tally {
    let done = Arc::new(AtomicBool::new(false));
    let callers = (0..8)
        .map(|_| cluster.clone())
        .map(|cluster| tokio::spawn(async move { replies(&cluster, (0..calls).map(keyed)).await }));
    let callers = async {
        (
            try_join_all(callers).await.unwrap(),
            done.store(true, SeqCst),
        )
            .0
    };
    let churn = async {
        for turn in (0..).take_while(|_| !done.load(SeqCst)) {
            let staying = fleet.iter().cycle().skip(turn % fleet.len()).take(2);
            cluster
                .handle()
                .replace(staying.map(Node::entry).collect::<Vec<_>>())
                .await
                .unwrap();
        }
    };
    tokio::join!(callers, churn)
        .0
        .into_iter()
        .flatten()
        .collect()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn calls_racing_churn_lose_no_wake_up() {
    for (name, builder) in strategies() {
        let fleet = nodes::<4>();
        let cluster = builder
            .limit_each(Concurrency::new(1))
            .max_wait(secs(60))
            .list(entries(&fleet))
            .unwrap();
        let served = under_churn(&cluster, &fleet, 500).await;
        assert_eq!(
            fleet
                .iter()
                .map(|node| served.of(&node.name))
                .sum::<usize>(),
            4000,
            "{name}: {served:?}"
        );
        assert_eq!((in_flight(&cluster), cluster.status().waiting), (0, 0));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn calls_racing_churn_overspend_no_token_and_are_not_refused_while_one_is_left() {
    for (burst, refusals) in [(100, true), (16_000, false)] {
        let fleet = nodes::<4>();
        let quota = TokenBucket::new(1, secs(86_400)).burst(burst);
        let cluster = builder()
            .limit_each(quota)
            .max_wait(ms(0))
            .list(entries(&fleet))
            .unwrap();
        let served = under_churn(&cluster, &fleet, 2000).await;
        assert!(fleet.iter().all(|node| node.calls() <= burst as usize));
        assert_eq!(
            (served.of("Limited") > 0, served.of("NoProvider")),
            (refusals, 0),
            "{served:?}"
        );
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn providers_that_are_often_not_ready_lose_no_wake_up() {
    let provider = || {
        let yielding = |()| futures_util::FutureExt::map(tokio::task::yield_now(), Ok::<_, Fault>);
        tower::ServiceBuilder::new()
            .concurrency_limit(1)
            .service_fn(yielding)
    };
    let cluster = tower_cluster::Cluster::builder()
        .max_wait(secs(60))
        .list([("a", provider()), ("b", provider())])
        .unwrap();
    let caller = |cluster: tower_cluster::Cluster<_, ()>| async move {
        for _ in 0..2000 {
            cluster.clone().oneshot(()).await.unwrap();
        }
    };
    try_join_all((0..8).map(|_| tokio::spawn(caller(cluster.clone()))))
        .await
        .unwrap();
    assert_eq!(
        cluster
            .status()
            .providers
            .iter()
            .map(|provider| provider.sent)
            .sum::<u64>(),
        16_000
    );
}

#[test]
fn racing_threads_get_exactly_the_limit() {
    let bucket = TokenBucket::per_second(3000);
    let limits = [
        (AnyQuota::new(bucket), 3000),
        (AnyQuota::new(bucket.per_key()), 3000),
        (
            AnyQuota::new(bucket.and(SlidingWindow::per_second(2000))),
            2000,
        ),
        (AnyQuota::new(SlidingWindow::per_second(3000)), 3000),
        (
            AnyQuota::new(SlidingWindow::per_second(3000).buckets(5)),
            3000,
        ),
        (AnyQuota::new(WarmUp::per_second(9000)), 3000),
        (AnyQuota::new(Concurrency::new(3000)), 3000),
        (AnyQuota::new(LeakyBucket::per_second(3000)), 1),
    ];
    for (quota, limit) in limits {
        let (limiter, granted, start) = (
            quota.limiter("", Time::ZERO),
            AtomicUsize::new(0),
            std::sync::Barrier::new(4),
        );
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    start.wait();
                    let grants: Vec<_> = (0..2000)
                        .filter_map(|_| limiter.acquire(&Ask::new(Time::ZERO, 1)).ok())
                        .collect();
                    granted.fetch_add(grants.len(), SeqCst);
                    start.wait();
                });
            }
        });
        assert_eq!(granted.into_inner(), limit, "{quota:?}");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn a_limit_that_changes_its_algorithm_under_load_grants_nothing_twice() {
    const PERMITS: u32 = 100_000;
    let (fleet, year) = (nodes::<2>(), secs(365 * 86_400));
    let quotas = [
        AnyQuota::new(SlidingWindow::new(PERMITS, year)),
        AnyQuota::new(TokenBucket::new(PERMITS, year)),
    ];
    let builder = Cluster::builder()
        .limit_all(quotas[0].clone())
        .max_wait(ms(0));
    let cluster = builder.list(entries(&fleet)).unwrap();
    let until_spent = async |cluster: Cluster| {
        for granted in 0.. {
            match cluster.send(keyed(0)).await {
                Ok(_) => tokio::task::consume_budget().await,
                Err(Error::Limited { .. }) => return granted,
                Err(error) => panic!("{error}"),
            }
        }
        0
    };
    let callers = tokio::spawn(try_join_all(
        (0..3).map(|_| tokio::spawn(until_spent(cluster.clone()))),
    ));
    for quota in quotas.iter().cycle().take_while(|_| !callers.is_finished()) {
        cluster
            .handle()
            .apply(Update::new().limit_all(quota.clone()))
            .await
            .unwrap();
    }
    let granted: u32 = callers.await.unwrap().unwrap().into_iter().sum();
    assert!((PERMITS * 9 / 10..=PERMITS).contains(&granted), "{granted}");
}
