//! The unhappy paths and the large set-ups, from 1 to 10,000 providers, each beside the plain call.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::future::{Ready, ready};
use std::hint::black_box;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use criterion::{BenchmarkId, Criterion, criterion_group, criterion_main};
use futures_util::FutureExt;
use tokio::runtime::Runtime;
use tower::limit::ConcurrencyLimit;
use tower::util::ServiceFn;
use tower_cluster::balance::{ConsistentHash, LeastActive, RoundRobin};
use tower_cluster::config::{Config, Format};
use tower_cluster::limit::{Concurrency, Quota, SlidingWindow, TokenBucket};
use tower_cluster::route::{Conditions, Invocation, Split, Zones};
use tower_cluster::{
    Builder, CallPolicy, Cluster, Description, Failover, Hedge, ProviderService, Update,
};

#[derive(Clone, Copy)]
struct Call(&'static str);

impl Invocation for Call {
    fn method(&self) -> &str {
        self.0
    }
}

type Echo = ServiceFn<fn(Call) -> Ready<Result<(), Infallible>>>;
type Describe = fn(usize, Description) -> Description;

const SIZES: [usize; 4] = [1, 3, 100, 10_000];
const PLAIN: Describe = |_, provider| provider;

fn echo() -> Echo {
    tower::service_fn(|_| ready(Ok(())))
}

fn name(index: usize) -> String {
    format!("shard-{index}.cache.internal:11211")
}

fn fleet(size: usize, describe: Describe) -> impl Iterator<Item = (Description, Echo)> {
    (0..size).map(move |index| {
        (
            describe(
                index,
                Description::new(name(index)).zone(format!("z{}", index % 3)),
            ),
            echo(),
        )
    })
}

fn four_weights(index: usize, provider: Description) -> Description {
    provider.weight(50 + index as u32 % 4 * 50)
}

fn hashed() -> ConsistentHash<Call> {
    ConsistentHash::new(|call: &Call| call.0.into())
}

fn once_a_day() -> TokenBucket {
    TokenBucket::new(1, Duration::from_secs(86_400))
}

fn everything<S: ProviderService<Call> + 'static>() -> Builder<S, Call> {
    let unlimited = TokenBucket::per_second(1_000_000_000);
    Cluster::builder()
        .route(Conditions::parse(["method = 0* => zone != z2"]).unwrap())
        .route(Zones::prefer("z0"))
        .warm_up(Duration::from_secs(60))
        .limit_key(|call: &Call| call.0.into())
        .priority(|call| call.0.as_bytes()[19] % 2)
        .limit_all(unlimited.per_key())
        .limit_each(unlimited.and(Concurrency::new(9)))
        .timeout(Duration::from_secs(1))
        .failover(Failover::new().repeatable(|_| true).hedge(Hedge::new()))
}

fn keys(length: usize) -> Vec<Call> {
    (0..4096)
        .map(|key| Call(format!("{key:0length$}").leak()))
        .collect()
}

fn runtime() -> Runtime {
    tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build()
        .unwrap()
}

/// Providers that are pending when first polled, so that timers are set and then cancelled.
fn later(criterion: &mut Criterion) {
    let (runtime, keys) = (runtime(), keys(20));
    let _inside = runtime.enter();
    let provider = tower::service_fn(|_: Call| {
        let mut was_polled = false;
        std::future::poll_fn(move |_| match std::mem::replace(&mut was_polled, true) {
            true => Poll::Ready(Ok::<_, Infallible>(())),
            false => Poll::Pending,
        })
    });
    let mut group = criterion.benchmark_group("rough");
    for size in SIZES {
        for (who, builder) in [
            ("answers-later", Cluster::builder()),
            ("answers-later-everything-on", everything()),
        ] {
            let cluster = builder
                .list(fleet(size, PLAIN).map(|(description, _)| (description, provider)))
                .unwrap();
            let mut keys = keys.iter().cycle();
            let mut call = || {
                let mut reply = pin!(cluster.send(*keys.next().unwrap()));
                reply
                    .as_mut()
                    .now_or_never()
                    .or_else(|| reply.now_or_never())
                    .unwrap()
                    .unwrap();
            };
            group.bench_function(BenchmarkId::new(who, size), |bencher| {
                bencher.iter(&mut call)
            });
        }
    }
}

fn calls(criterion: &mut Criterion) {
    let runtime = runtime();
    let _inside = runtime.enter();
    let (short, long) = (keys(20), keys(1024));
    let mut group = criterion.benchmark_group("rough");
    for size in SIZES {
        let build =
            |builder: Builder<Echo, Call>, describe| builder.list(fleet(size, describe)).unwrap();
        let mut time = |who: &str, cluster: Cluster<Echo, Call>, keys: &[Call], held: usize| {
            let (_held, mut keys) = (
                (0..held).map(|_| cluster.send(keys[0])).collect::<Vec<_>>(),
                keys.iter().cycle(),
            );
            let mut call = || black_box(cluster.send(*keys.next().unwrap()).now_or_never());
            group.bench_function(BenchmarkId::new(who, size), |bencher| {
                bencher.iter(&mut call)
            });
        };
        let (new, unlimited) = (Cluster::builder, TokenBucket::per_second(1_000_000_000));
        let refusing = || new().max_wait(Duration::ZERO).limit_each(once_a_day());
        time("plain", build(new(), PLAIN), &short, 0);
        time("busy", build(new(), PLAIN), &short, size * 3);
        time(
            "busy-least-active",
            build(new().balance(LeastActive::new()), PLAIN),
            &short,
            size * 3,
        );
        time(
            "round-robin",
            build(new().balance(RoundRobin::new()), PLAIN),
            &short,
            0,
        );
        time(
            "hash-long-keys",
            build(new().balance(hashed()), PLAIN),
            &long,
            0,
        );
        time(
            "hash-weighted",
            build(new().balance(hashed()), four_weights),
            &short,
            0,
        );
        time(
            "hash-very-unequal",
            build(new().balance(hashed()), |index, provider| {
                provider.weight(if index == 0 { 100 } else { 1 })
            }),
            &short,
            0,
        );
        time(
            "hash-bounded",
            build(new().balance(hashed().bounded_load(1.25)), PLAIN),
            &short,
            0,
        );
        let one_in_ten = |index, provider: Description| {
            if index % 10 == 0 {
                provider.quota(TokenBucket::per_second(1_000_000_000))
            } else {
                provider
            }
        };
        time(
            "mostly-out-of-tokens",
            build(refusing(), one_in_ten),
            &short,
            size,
        );
        time("all-refused", build(refusing(), PLAIN), &short, size);
        time(
            "full-queue",
            build(
                new()
                    .limit_each(Concurrency::new(1))
                    .max_waiting(100)
                    .max_wait(Duration::from_secs(3600)),
                PLAIN,
            ),
            &short,
            size + 100,
        );
        let stacked = new()
            .limit_key(|call| call.0.into())
            .limit_all(unlimited.per_key().and(SlidingWindow::per_second(u32::MAX)));
        time(
            "stacked-limits",
            build(stacked.limit_each(Concurrency::new(9)), PLAIN),
            &short,
            0,
        );
        let split = Split::new()
            .group(5, |provider| provider.zone() == Some("z1"))
            .group(95, |_| true);
        time(
            "split-and-zones",
            build(new().route(split).route(Zones::prefer("z0")), PLAIN),
            &short,
            0,
        );
        let config = Config::parse(
            "limits.each = '1000000000/s'\nroutes.conditions = ['method = 0* => zone = z0']",
            Format::Toml,
        )
        .unwrap();
        time(
            "from-a-file",
            build(new().configure(&config).unwrap(), PLAIN),
            &short,
            0,
        );
        time("everything-on", build(everything(), PLAIN), &short, 0);
        time(
            "round-robin-weighted",
            build(new().balance(RoundRobin::new()), four_weights),
            &short,
            0,
        );
        time(
            "round-robin-out-of-tokens",
            build(refusing().balance(RoundRobin::new()), one_in_ten),
            &short,
            size,
        );
        let mostly_down = build(new(), PLAIN);
        let update = (0..size)
            .filter(|index| index % 10 != 0)
            .fold(Update::new(), |update, index| {
                update.set_down(&name(index), true)
            });
        runtime
            .block_on(mostly_down.handle().apply(update))
            .unwrap();
        time("mostly-down", mostly_down, &short, 0);
    }
}

/// A call whose method is one of 1,000 with an override, beside one with no overrides to look through.
fn overrides(criterion: &mut Criterion) {
    let runtime = runtime();
    let _inside = runtime.enter();
    let mut group = criterion.benchmark_group("overrides");
    let verbs = ["Get", "List", "Create", "Update", "Delete"];
    let method = |n: usize| {
        format!(
            "shop.v1.Service{}/{}Item{}",
            n / 20,
            verbs[n % 5],
            n % 20 / 5
        )
    };
    let calls: Vec<_> = (0..1000)
        .map(|n| Call(method(n * 387 % 1000).leak()))
        .collect();
    for count in [0, 10, 1000] {
        let policy = || CallPolicy::new().max_wait(Duration::from_secs(1));
        let add =
            |builder: Builder<Echo, Call>, call: &Call| builder.for_methods([call.0], policy());
        let builder = calls[..count].iter().fold(Cluster::builder(), add);
        let (cluster, mut calls) = (builder.list(fleet(3, PLAIN)).unwrap(), calls.iter().cycle());
        group.bench_function(BenchmarkId::from_parameter(count), |bencher| {
            bencher.iter(|| cluster.send(*calls.next().unwrap()).now_or_never())
        });
    }
}

/// Calls that must wait, among many providers or many other waiters.
fn waits(criterion: &mut Criterion) {
    let runtime = runtime();
    let _inside = runtime.enter();
    let mut group = criterion.benchmark_group("waits");
    let hour = Duration::from_secs(3600);
    for size in [500, 8000] {
        let one_at_a_time = |(name, echo)| (name, ConcurrencyLimit::new(echo, 1));
        let builder = Cluster::builder().max_wait(Duration::ZERO);
        let cluster = builder.list(fleet(size, PLAIN).map(one_at_a_time)).unwrap();
        let _open: Vec<_> = (0..size).map(|_| cluster.send(Call(""))).collect();
        group.bench_function(BenchmarkId::new("full-fleet", size), |bencher| {
            bencher.iter(|| cluster.send(Call("")).now_or_never())
        });
    }
    for count in [1000, 12_000] {
        let builder = Cluster::builder().limit_key(|call: &Call| call.0.into());
        let builder = builder.limit_all(Concurrency::new(1).per_key());
        let cluster = builder.max_wait(hour).list(fleet(1, PLAIN)).unwrap();
        let holder_and_waiter = |key| (key, cluster.send(key), cluster.send(key));
        let keys = (0..count).map(|key| Call(key.to_string().leak()));
        let mut keys: VecDeque<_> = keys.map(holder_and_waiter).collect();
        let mut hand_over = async || {
            let (key, holder, waiter) = keys.pop_front().unwrap();
            holder.await.unwrap();
            waiter.await.unwrap();
            keys.push_back(holder_and_waiter(key));
        };
        group.bench_function(BenchmarkId::new("keyed-slot", count), |bencher| {
            bencher.iter(|| runtime.block_on(hand_over()))
        });
    }
}

fn changes(criterion: &mut Criterion) {
    let runtime = runtime();
    let _inside = runtime.enter();
    let mut group = criterion.benchmark_group("setup");
    group.sample_size(10);
    let build = |size| {
        Cluster::builder()
            .balance(hashed())
            .limit_each(once_a_day())
            .list(fleet(size, PLAIN))
            .unwrap()
    };
    for size in [100, 10_000, 100_000] {
        group.bench_function(BenchmarkId::new("build", size), |bencher| {
            bencher.iter(|| (build(size), runtime.block_on(tokio::task::yield_now())).1)
        });
    }
    for size in [100, 10_000] {
        let handle = build(size).handle();
        let flap = async || {
            (
                handle.remove(&name(0)).await.unwrap(),
                handle.insert(name(0), echo()).await.unwrap(),
            )
        };
        group.bench_function(BenchmarkId::new("leave-and-join", size), |bencher| {
            bencher.iter(|| runtime.block_on(flap()))
        });
        let burst = || {
            futures_util::future::try_join_all(
                (0..1000).map(|turn| handle.insert(name(size + turn % 50), echo())),
            )
        };
        group.bench_function(BenchmarkId::new("1000-changes", size), |bencher| {
            bencher.iter(|| runtime.block_on(burst()).unwrap())
        });
        let rules: Vec<_> = (0..1000)
            .map(|rule| {
                format!(
                    "method = m{rule}* => zone = z{} & host != shard-{rule}*",
                    rule % 3
                )
            })
            .collect();
        let load = || {
            handle.apply(
                Update::new()
                    .no_routes()
                    .route(Conditions::parse(rules.iter().map(String::as_str)).unwrap()),
            )
        };
        group.bench_function(BenchmarkId::new("1000-rules", size), |bencher| {
            bencher.iter(|| runtime.block_on(load()).unwrap())
        });
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default().warm_up_time(Duration::from_millis(200)).measurement_time(Duration::from_secs(1));
    targets = calls, later, overrides, waits, changes
}
criterion_main!(benches);
