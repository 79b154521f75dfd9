//! Limiters by themselves and as a layer. No limit is ever reached.

use std::convert::Infallible;
use std::future::ready;
use std::hint::black_box;
use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, BenchmarkId, Criterion, criterion_group, criterion_main};
use governor::RateLimiter;
use tower::buffer::Buffer;
use tower::limit::{RateLimit, rate::Rate};
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_cluster::Clock;
use tower_cluster::limit::{
    Concurrency, Demand, FixedWindow, LeakyBucket, LimitLayer, Quota, SlidingWindow, Throttle,
    TokenBucket, WarmUp,
};

const RATE: u32 = 1_000_000_000;

fn on_quanta<Q: Quota>(quota: Q) -> Throttle<Q> {
    Throttle::builder(quota)
        .clock(Clock::quanta())
        .build()
        .unwrap()
}

fn time_threads(
    group: &mut BenchmarkGroup<'_, WallTime>,
    who: &str,
    threads: u64,
    passes: impl Fn() -> bool + Sync,
) {
    group.bench_function(BenchmarkId::new(who, threads), |bencher| {
        bencher.iter_custom(|checks| {
            let start = Instant::now();
            std::thread::scope(|scope| {
                for _ in 0..threads {
                    scope.spawn(|| (0..checks.div_ceil(threads)).for_each(|_| assert!(passes())));
                }
            });
            start.elapsed()
        });
    });
}

fn token_bucket(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("token_bucket");
    for threads in [1, 2] {
        let ours = on_quanta(TokenBucket::per_second(RATE));
        let governor =
            RateLimiter::direct(governor::Quota::per_second(NonZeroU32::new(RATE).unwrap()));
        time_threads(&mut group, "ours", threads, || ours.try_acquire(1).is_ok());
        time_threads(&mut group, "governor", threads, || governor.check().is_ok());
    }
}

fn keyed_limit(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("keyed_limit");
    for keys in [1000_u64, 1_000_000] {
        // So slow a refill that no key becomes idle, and so large a burst that none runs out.
        let (period, burst) = (Duration::from_secs(600), 5_000_000);
        let ours = on_quanta(
            TokenBucket::new(1, period)
                .burst(burst)
                .per_key()
                .max_keys(1_000_000),
        );
        let quota = governor::Quota::with_period(period)
            .unwrap()
            .allow_burst(NonZeroU32::new(burst).unwrap());
        let governor = RateLimiter::keyed(quota);
        let ours_passes = |key: u64| ours.try_acquire(Demand::new().key(key)).is_ok();
        let governor_passes = |key: u64| governor.check_key(&key).is_ok();
        assert!((0..keys).all(|key| ours_passes(key) && governor_passes(key)));
        let mut key = 0;
        let mut next_key = || {
            key = if key + 1 == keys { 0 } else { key + 1 };
            black_box(key)
        };
        group.bench_function(BenchmarkId::new("ours", keys), |bencher| {
            bencher.iter(|| assert!(ours_passes(next_key())))
        });
        group.bench_function(BenchmarkId::new("governor", keys), |bencher| {
            bencher.iter(|| assert!(governor_passes(next_key())));
        });
        assert_eq!(
            (ours.status().keys, governor.len()),
            (keys as usize, keys as usize)
        );
    }
}

/// Every algorithm's check, on the default clock.
fn algorithms(criterion: &mut Criterion) {
    fn time(group: &mut BenchmarkGroup<'_, WallTime>, who: &str, quota: impl Quota) {
        let throttle = Throttle::new(quota).unwrap();
        group.bench_function(BenchmarkId::new(who, 1), |bencher| {
            bencher.iter(|| throttle.try_acquire(1).is_ok())
        });
    }
    let group = &mut criterion.benchmark_group("limiter_check");
    time(group, "token-bucket", TokenBucket::per_second(RATE));
    time(group, "leaky-bucket", LeakyBucket::per_second(RATE));
    time(group, "fixed-window", FixedWindow::per_second(RATE));
    time(group, "sliding-window", SlidingWindow::per_second(RATE));
    time(group, "warm-up", WarmUp::per_second(RATE));
    time(group, "concurrency", Concurrency::new(100));
}

fn layer(criterion: &mut Criterion) {
    fn time<S>(group: &mut BenchmarkGroup<'_, WallTime>, who: &str, make: impl Fn() -> S)
    where
        S: Service<u64, Error: std::fmt::Debug, Future: Send> + Send + 'static,
    {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .build()
            .unwrap();
        let _inside = runtime.enter();
        group.bench_function(BenchmarkId::new(who, 1), |bencher| {
            bencher.iter_custom(|calls| {
                let mut service = make();
                let task = runtime.spawn(async move {
                    let start = Instant::now();
                    for request in 0..calls {
                        let reply = service.ready().await.unwrap().call(black_box(request));
                        black_box(reply.await.unwrap());
                    }
                    start.elapsed()
                });
                runtime.block_on(task).unwrap()
            });
        });
    }
    let echo = service_fn(|request: u64| ready(Ok::<_, Infallible>(request)));
    let tower = || RateLimit::new(echo, Rate::new(RATE.into(), Duration::from_secs(1)));
    let group = &mut criterion.benchmark_group("limit_layer");
    time(group, "ours", || {
        LimitLayer::new(Throttle::new(TokenBucket::per_second(RATE)).unwrap())
            .unwrap()
            .layer(echo)
    });
    time(group, "tower", tower);
    time(group, "tower-buffer", || Buffer::new(tower(), 1024));
}

/// The cost for each waiter to join a queue and leave it, by cancelling or by being served.
fn queue(criterion: &mut Criterion) {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build()
        .unwrap();
    let mut group = criterion.benchmark_group("queue");
    for (waiters, who) in [1000, 100_000]
        .into_iter()
        .flat_map(|size| [(size, "cancel"), (size, "wake")])
    {
        group
            .sample_size(10)
            .throughput(criterion::Throughput::Elements(waiters));
        let builder = Throttle::builder(Concurrency::new(1)).max_wait(Duration::from_secs(60));
        let throttle = builder.max_waiting(100_000).build().unwrap();
        let round = async || {
            let held = throttle.try_acquire(1).unwrap();
            let queue: Vec<_> = (0..waiters).map(|_| throttle.acquire(1)).collect();
            if who == "wake" {
                drop(held);
                for waiter in queue {
                    drop(waiter.await.unwrap());
                }
            }
        };
        group.bench_function(BenchmarkId::new(who, waiters), |bencher| {
            bencher.iter(|| runtime.block_on(round()))
        });
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default().warm_up_time(Duration::from_millis(500)).measurement_time(Duration::from_secs(2));
    targets = token_bucket, keyed_limit, algorithms, layer, queue
}
criterion_main!(benches);
