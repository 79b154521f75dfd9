//! What calls allocate, and what providers and keys occupy.

use std::convert::Infallible;
use std::future::{Ready, ready};

use allocation_counter::measure;
use futures_util::FutureExt;
use tower::Service;
use tower::util::ServiceFn;
use tower_cluster::balance::{ConsistentHash, LeastActive, RoundRobin, WeightedRandom};
use tower_cluster::limit::{
    AnyQuota, Concurrency, Demand, FixedWindow, LeakyBucket, Quota, SlidingWindow, Throttle,
    TokenBucket, WarmUp,
};
use tower_cluster::{Builder, CallPolicy, Cluster, Description, Failover};

use crate::rig::{ms, secs};

pub type Echo = ServiceFn<fn(u64) -> Ready<Result<u64, Infallible>>>;

pub fn echoes(
    count: u32,
    describe: impl Fn(u32, Description) -> Description,
) -> impl Iterator<Item = (Description, Echo)> {
    let echo: Echo = tower::service_fn(|request| ready(Ok(request)));
    (0..count).map(move |n| {
        (
            describe(
                n,
                Description::new(format!("10.0.{}.{}:8080", n / 256, n % 256)),
            ),
            echo,
        )
    })
}

/// The allocations in 1,000 calls, after 100 that set up what is made on first use.
pub fn allocations(mut cluster: Cluster<Echo, u64>) -> u64 {
    let mut calls = |count| {
        (0..count).for_each(|key| assert_eq!(cluster.call(key).now_or_never(), Some(Ok(key))))
    };
    calls(100);
    measure(|| calls(1000)).count_total
}

fn by_number() -> ConsistentHash<u64> {
    ConsistentHash::new(|key: &u64| (*key).into())
}

#[tokio::test(start_paused = true)]
async fn a_call_that_finds_a_provider_allocates_and_spawns_nothing() {
    type Setting = fn(Builder<Echo, u64>) -> Builder<Echo, u64>;
    let strategies: [Setting; 6] = [
        |builder| builder,
        |builder| builder.balance(WeightedRandom::new()),
        |builder| builder.balance(LeastActive::new()),
        |builder| builder.balance(RoundRobin::new()),
        |builder| builder.balance(by_number().spill()),
        |builder| {
            builder
                .limit_all(Concurrency::new(5).per_key())
                .limit_key(|key| (key % 10).into())
        },
    ];
    // Nine providers in ten are soon out of tokens, so most calls pass over their first pick.
    let skewed = |n, description: Description| {
        description.quota(TokenBucket::per_second(if n % 10 == 0 { 9999 } else { 1 }))
    };
    for strategy in strategies {
        assert_eq!(
            allocations(
                strategy(Cluster::builder())
                    .list(echoes(100, skewed))
                    .unwrap()
            ),
            0
        );
    }
    let cluster = Cluster::builder()
        .balance(by_number())
        .list(echoes(100, |_, plain| plain))
        .unwrap();
    let tasks = || {
        tokio::runtime::Handle::current()
            .metrics()
            .num_alive_tasks()
    };
    assert_eq!((tasks(), allocations(cluster)), (tasks(), 0));
}

#[tokio::test(start_paused = true)]
async fn no_limiter_allocates_for_a_check() {
    let quotas = [
        AnyQuota::new(TokenBucket::per_second(500)),
        AnyQuota::new(LeakyBucket::per_second(500)),
        AnyQuota::new(FixedWindow::per_second(500)),
        AnyQuota::new(SlidingWindow::per_second(500)),
        AnyQuota::new(SlidingWindow::per_second(u32::MAX)),
        AnyQuota::new(WarmUp::per_second(500)),
        AnyQuota::new(Concurrency::new(1)),
    ];
    for quota in quotas {
        let throttle = Throttle::new(quota).unwrap();
        for _ in 0..3000 {
            assert_eq!(measure(|| drop(throttle.try_acquire(1))).count_total, 0);
            tokio::time::advance(ms(1)).await;
        }
    }
}

#[tokio::test]
async fn ten_thousand_providers_take_under_4_kib_each_with_their_ring() {
    let mut cluster = None;
    let builder = Cluster::builder()
        .balance(by_number())
        .limit_each(TokenBucket::per_second(100));
    let held = measure(|| cluster = Some(builder.list(echoes(10_000, |_, plain| plain)).unwrap()))
        .bytes_current;
    println!("{} bytes a provider", held / 10_000);
    assert!(held < 10_000 * 4096);
}

#[test]
fn a_bucket_key_takes_at_most_64_bytes() {
    let throttle = Throttle::new(
        TokenBucket::new(1, secs(3600))
            .per_key()
            .max_keys(1_000_000),
    )
    .unwrap();
    let mut held = 0;
    for keys in (10_000..=300_000_i64).step_by(10_000) {
        let add = || {
            (keys - 10_000..keys).for_each(|key| drop(throttle.try_acquire(Demand::new().key(key))))
        };
        held += measure(add).bytes_current;
        assert!(held <= keys * 64, "{} bytes a key at {keys}", held / keys);
    }
    assert_eq!(throttle.status().keys, 300_000);
}

#[test]
fn providers_that_come_and_go_leave_no_memory_behind() {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build()
        .unwrap();
    let _inside = runtime.enter();
    let mut fleet = echoes(4000, |_, plain| plain);
    let cluster = Cluster::builder().list(fleet.next()).unwrap();
    let mut churn = |count| {
        let mut replace = || {
            runtime
                .block_on(cluster.handle().replace(fleet.next()))
                .unwrap()
        };
        measure(|| (0..count).for_each(|_| replace())).bytes_current
    };
    let (first, later) = (churn(500), churn(3000));
    assert!(later < first / 4, "{first} bytes, then {later}");
}

#[tokio::test(start_paused = true)]
async fn a_call_with_a_timeout_failover_and_overrides_allocates_once() {
    let patient = || CallPolicy::new().timeout(secs(9));
    let cluster = Cluster::builder()
        .timeout(secs(1))
        .failover(Failover::new().repeatable(|_| true))
        .for_requests("even", |key| key % 2 == 0, patient())
        .for_requests("any", |_| true, patient().limit_all(Concurrency::new(9)))
        .list(echoes(10, |_, plain| plain));
    assert_eq!(allocations(cluster.unwrap()), 1000);
}
