//! One call through a cluster, beside the nearest stack of tower's own parts.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::hint::black_box;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, BenchmarkId, Criterion, criterion_group, criterion_main};
use tokio::runtime::{self, Runtime};
use tower::balance::p2c::Balance;
use tower::buffer::Buffer;
use tower::discover::ServiceList;
use tower::limit::{RateLimit, rate::Rate};
use tower::load::{CompleteOnResponse, PeakEwma, PendingRequests};
use tower::retry::budget::{Budget, TpsBudget};
use tower::util::BoxCloneService;
use tower::{BoxError, Service, ServiceBuilder, ServiceExt};
use tower_cluster::balance::{ConsistentHash, LeastActive, WeightedRandom};
use tower_cluster::limit::TokenBucket;
use tower_cluster::route::{Conditions, Invocation, Tags};
use tower_cluster::{Builder, Cluster, Description, Failover, ProviderService};

const SIZES: [usize; 2] = [10, 1000];
/// Calls a second for each provider: a limit that is checked and never reached.
const RATE: u32 = 1_000_000_000;

/// Answers at once.
#[derive(Clone)]
struct Echo;

impl<Req> Service<Req> for Echo {
    type Response = Req;
    type Error = Infallible;
    type Future = Ready<Result<Req, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Req) -> Self::Future {
        ready(Ok(request))
    }
}

fn ours<S, Req>(builder: Builder<S, Req>, provider: S, size: usize) -> Cluster<S, Req>
where
    S: ProviderService<Req> + Clone + 'static,
    Req: Send + 'static,
{
    let describe = |index: usize| {
        let provider = Description::new(format!("10.0.{}.{}:80", index / 256, index % 256))
            .tag(["blue", "green"][index % 2]);
        provider
            .param("role", ["primary", "replica"][index / 2 % 2])
            .zone(["east", "west", "south"][index / 4 % 3])
    };
    let providers = (0..size).map(|index| (describe(index), provider.clone()));
    builder
        .limit_each(TokenBucket::per_second(RATE))
        .list(providers)
        .unwrap()
}

fn limited<S>(provider: S) -> RateLimit<S> {
    RateLimit::new(provider, Rate::new(RATE.into(), Duration::from_secs(1)))
}

fn tower_pending(
    size: usize,
) -> impl Service<u64, Response = u64, Error = BoxError, Future: Send> + Send {
    let provider = |_| PendingRequests::new(limited(Echo), CompleteOnResponse::default());
    Balance::new(ServiceList::new::<u64>(
        (0..size).map(provider).collect::<Vec<_>>(),
    ))
}

fn tower_peak_ewma<S, Req: Send>(
    provider: S,
    size: usize,
) -> impl Service<Req, Response = S::Response, Error = BoxError, Future: Send> + Send
where
    S: Service<Req, Error = Infallible, Future: Send> + Clone + Send,
{
    let (rtt, decay_nanos) = (Duration::from_millis(30), 10e9);
    let provider = |_| {
        PeakEwma::new(
            limited(provider.clone()),
            rtt,
            decay_nanos,
            CompleteOnResponse::default(),
        )
    };
    Balance::new(ServiceList::new::<Req>(
        (0..size).map(provider).collect::<Vec<_>>(),
    ))
}

/// Times `ready`, `call` and the reply, in a task, with `held` other calls left open.
fn time<S, Req: From<u64> + Send + 'static>(
    group: &mut BenchmarkGroup<'_, WallTime>,
    who: &str,
    size: usize,
    held: usize,
    make: impl FnOnce() -> S,
) where
    S: Service<Req, Error: std::fmt::Debug, Future: Send> + Send + 'static,
{
    let runtime = runtime::Builder::new_current_thread()
        .enable_time()
        .build()
        .unwrap();
    let (service, _held) = runtime.block_on(async {
        let (mut service, mut open) = (make(), Vec::new());
        for request in 0..held {
            open.push(service.ready().await.unwrap().call((request as u64).into()));
        }
        (service, open)
    });
    let mut service = Some(service);
    group.bench_function(BenchmarkId::new(who, size), |bencher| {
        bencher.iter_custom(|calls| {
            let mut taken = service.take().unwrap();
            let task = runtime.spawn(async move {
                let start = Instant::now();
                for request in 0..calls {
                    let reply = taken.ready().await.unwrap().call(black_box(request).into());
                    black_box(reply.await.unwrap());
                }
                (taken, start.elapsed())
            });
            let (taken, elapsed) = runtime.block_on(task).unwrap();
            service = Some(taken);
            elapsed
        });
    });
}

fn against_pending(
    criterion: &mut Criterion,
    name: &str,
    configure: impl Fn(Builder<Echo, u64>) -> Builder<Echo, u64>,
) {
    let mut group = criterion.benchmark_group(name);
    for size in SIZES {
        time::<_, u64>(&mut group, "ours", size, 0, || {
            ours(configure(Cluster::builder()), Echo, size)
        });
        time::<_, u64>(&mut group, "tower", size, 0, || tower_pending(size));
    }
}

fn idle(criterion: &mut Criterion) {
    against_pending(criterion, "call_random", |builder| {
        builder.balance(WeightedRandom::new())
    });
    against_pending(criterion, "call_least_active", |builder| {
        builder.balance(LeastActive::new())
    });
    against_pending(criterion, "call_hash", |builder| {
        builder.balance(ConsistentHash::new(|key: &u64| (*key).into()))
    });
    against_pending(criterion, "call_quanta", |builder| {
        builder
            .balance(WeightedRandom::new())
            .clock(tower_cluster::Clock::quanta())
    });
    let mut group = criterion.benchmark_group("call_default");
    for size in SIZES {
        time::<_, u64>(&mut group, "ours", size, 0, || {
            ours(Cluster::builder(), Echo, size)
        });
        time::<_, u64>(&mut group, "tower", size, 0, || tower_peak_ewma(Echo, size));
    }
}

/// Each balancer places 2.5 open calls for each provider itself, which leaves 1 to 4 on each.
fn busy(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("call_busy");
    for (size, strategy) in SIZES
        .into_iter()
        .zip([LeastActive::new(), LeastActive::power_of_two()])
    {
        let held = size * 5 / 2;
        time::<_, u64>(&mut group, "ours", size, held, || {
            ours(Cluster::builder().balance(strategy), Echo, size)
        });
        time::<_, u64>(&mut group, "tower", size, held, || tower_pending(size));
    }
    group.finish();
    let mut group = criterion.benchmark_group("call_default_busy");
    for size in SIZES {
        let held = size * 5 / 2;
        time::<_, u64>(&mut group, "ours", size, held, || {
            ours(Cluster::builder(), Echo, size)
        });
        time::<_, u64>(&mut group, "tower", size, held, || {
            tower_peak_ewma(Echo, size)
        });
    }
}

/// Times `tasks` callers on two threads, each of which clones the service for every call.
fn time_shared<S, Req: From<u64> + Send>(
    group: &mut BenchmarkGroup<'_, WallTime>,
    runtime: &Runtime,
    who: &str,
    (size, tasks): (usize, u64),
    service: S,
) where
    S: Service<Req, Error: std::fmt::Debug, Future: Send> + Clone + Send + 'static,
{
    group.bench_function(BenchmarkId::new(who, size), |bencher| {
        bencher.iter_custom(|calls| {
            let (start, each) = (Instant::now(), calls.div_ceil(tasks));
            let caller = |_| {
                let service = service.clone();
                runtime.spawn(async move {
                    for request in 0..each {
                        let mut clone = service.clone();
                        let reply = clone.ready().await.unwrap().call(black_box(request).into());
                        black_box(reply.await.unwrap());
                    }
                })
            };
            runtime
                .block_on(futures_util::future::try_join_all((0..tasks).map(caller)))
                .unwrap();
            start
                .elapsed()
                .mul_f64(calls as f64 / (each * tasks) as f64)
        });
    });
}

fn two_threads() -> Runtime {
    let mut runtime = runtime::Builder::new_multi_thread();
    runtime.worker_threads(2).enable_time().build().unwrap()
}

fn shared(criterion: &mut Criterion) {
    let runtime = two_threads();
    let _inside = runtime.enter();
    let mut group = criterion.benchmark_group("call_shared");
    for size in SIZES {
        let cluster = ours(Cluster::builder().balance(LeastActive::new()), Echo, size);
        time_shared::<_, u64>(&mut group, &runtime, "ours", (size, 64), cluster);
        time_shared::<_, u64>(
            &mut group,
            &runtime,
            "tower",
            (size, 64),
            Buffer::new(tower_pending(size), 1024),
        );
    }
}

/// A request of 200 bytes.
struct Payload([u64; 25]);

impl From<u64> for Payload {
    fn from(number: u64) -> Self {
        Self([number; 25])
    }
}

fn with_timeout(criterion: &mut Criterion) {
    let runtime = two_threads();
    let _inside = runtime.enter();
    let provider = BoxCloneService::new(tower::service_fn(async |request: Payload| {
        tokio::task::yield_now().await;
        Ok::<_, Infallible>(request.0[0])
    }));
    let (mut group, timeout) = (
        criterion.benchmark_group("call_timeout"),
        Duration::from_secs(10),
    );
    for size in [7, 300] {
        let providers = (0..size).map(|index| {
            let weight = [100, 200, 50][index % 3];
            let description = Description::new(format!("provider-{index}")).weight(weight);
            (description, provider.clone())
        });
        let cluster = Cluster::builder()
            .limit_each(TokenBucket::per_second(RATE))
            .timeout(timeout)
            .list(providers)
            .unwrap();
        time_shared::<_, Payload>(&mut group, &runtime, "ours", (size, 800), cluster);
        let buffer = Buffer::new(tower_peak_ewma(provider.clone(), size), 1024);
        let stack = ServiceBuilder::new().timeout(timeout).service(buffer);
        time_shared::<_, Payload>(&mut group, &runtime, "tower", (size, 800), stack);
    }
}

/// A call with a tag and a method, for routers to read.
#[derive(Clone, Copy)]
struct Call(u64);

impl From<u64> for Call {
    fn from(number: u64) -> Self {
        Self(number)
    }
}

impl Invocation for Call {
    fn method(&self) -> &str {
        ["findUser", "findOrder", "saveUser", "ping"][self.0 as usize % 4]
    }

    fn attachment(&self, key: &str) -> Option<&str> {
        (key == "tag").then_some(["blue", "green"][self.0 as usize / 4 % 2])
    }
}

fn with_rules<S: ProviderService<Call> + 'static>(builder: Builder<S, Call>) -> Builder<S, Call> {
    let rules = [
        "method = find* => role = replica",
        "method = save* => role = primary",
        "=> zone != south",
    ];
    builder
        .route(Tags::new(|call: &Call| call.attachment("tag").into()))
        .route(Conditions::parse(rules).unwrap())
}

fn routed(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("call_routed");
    time::<_, Call>(&mut group, "ours", 1000, 0, || {
        ours(with_rules(Cluster::builder()), Echo, 1000)
    });
    time::<_, Call>(&mut group, "unrouted", 1000, 0, || {
        ours(Cluster::builder(), Echo, 1000)
    });
}

/// Up to two retries, within a budget, as ours has by default.
#[derive(Clone)]
struct Retries(u32, Arc<TpsBudget>);

impl<T> tower::retry::Policy<Call, T, BoxError> for Retries {
    type Future = Ready<()>;

    fn retry(&mut self, _: &mut Call, result: &mut Result<T, BoxError>) -> Option<Ready<()>> {
        if result.is_ok() {
            self.1.deposit();
            return None;
        }
        self.0 = self.0.checked_sub(1)?;
        self.1.withdraw().then(|| ready(()))
    }

    fn clone_request(&mut self, call: &Call) -> Option<Call> {
        Some(*call)
    }
}

fn full(criterion: &mut Criterion) {
    let yields_once = tower::service_fn(|_: Call| {
        let mut has_yielded = false;
        std::future::poll_fn(move |cx| match std::mem::replace(&mut has_yielded, true) {
            true => Poll::Ready(Ok::<_, Infallible>(())),
            false => (cx.waker().wake_by_ref(), Poll::Pending).1,
        })
    });
    let (mut group, timeout) = (
        criterion.benchmark_group("call_full"),
        Duration::from_secs(10),
    );
    for size in SIZES {
        let builder = || {
            with_rules(Cluster::builder())
                .timeout(timeout)
                .failover(Failover::new().repeatable(|_| true))
        };
        time(&mut group, "ours", size, 0, || {
            ours(builder(), yields_once, size)
        });
        time(&mut group, "tower", size, 0, || {
            let outer = ServiceBuilder::new()
                .timeout(timeout)
                .retry(Retries(2, Arc::default()));
            outer.service(Buffer::new(tower_peak_ewma(yields_once, size), 1024))
        });
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default().warm_up_time(Duration::from_millis(500)).measurement_time(Duration::from_secs(2));
    targets = idle, busy, shared, with_timeout, routed, full
}
criterion_main!(benches);
