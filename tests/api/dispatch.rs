//! The way of a call when its first pick does not work out, or the cluster changes under it.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::time::Instant;

use futures_util::future::join_all;
use tokio::time::{advance, sleep};
use tower_cluster::balance::{Candidates, LoadBalance, Pick, WeightedRandom};
use tower_cluster::limit::custom::{Ask, Denial, Limiter, Signal, Wait};
use tower_cluster::limit::{AnyQuota, Concurrency, Grant, LimitStatus, Quota, TokenBucket};
use tower_cluster::route::Tags;
use tower_cluster::{ConfigError, Failover, Provider, Time, Update};

use crate::rig::*;

fn hourly(burst: u32) -> TokenBucket {
    TokenBucket::new(1, secs(3600)).burst(burst)
}

fn costing(cost: u32) -> Job {
    Job {
        extra_cost: cost - 1,
        ..job()
    }
}

/// Makes the same choice, whoever the candidates are.
struct Stubborn(Pick);

impl LoadBalance<Job> for Stubborn {
    fn pick(&self, _: &Job, _: &Candidates<'_>) -> Option<Pick> {
        Some(self.0)
    }
}

#[tokio::test(start_paused = true)]
async fn a_strategy_cannot_take_a_call_out_of_its_route_or_to_a_provider_that_is_down() {
    for pick in [0, 1, 999]
        .into_iter()
        .flat_map(|index| [Pick::Prefer(index), Pick::Only(index)])
    {
        let [a, b, c] = nodes();
        let tags = Tags::new(|job: &Job| job.key.as_ref().into());
        let strategy: Box<dyn LoadBalance<Job>> = Box::new(Stubborn(pick));
        let providers = [a.described(|d| d.tag("other")), b.entry(), c.entry()];
        let cluster = builder()
            .route(tags)
            .balance(strategy)
            .list(providers)
            .unwrap();
        set_down(&cluster, "b").await;
        let reply = match pick {
            Pick::Prefer(_) => "c",
            _ => "NoProvider",
        };
        assert_eq!(repeated(&cluster, job(), 2).await.of(reply), 2, "{pick:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_remembered_refusal_ends_when_a_token_is_due_and_binds_no_other_call() {
    let [a, b] = nodes();
    let fleet = || {
        [
            a.described(|d| d.quota(hourly(1))),
            b.described(|d| d.quota(TokenBucket::per_second(1).burst(3))),
        ]
    };
    let refusing = |builder: Builder| builder.balance(Stubborn(Pick::Prefer(0))).max_wait(ms(0));
    let cluster = refusing(Cluster::builder()).list(fleet()).unwrap();
    assert_eq!(in_turn(&cluster, 9).await.of("Limited"), 5);
    for wait in [1000, 1001] {
        advance(ms(wait)).await;
        assert_eq!(in_turn(&cluster, 3).await.of("b"), 1);
    }

    let both = [&a, &b].map(|node| node.described(|d| d.quota(hourly(3))));
    let cluster = refusing(builder()).list(both).unwrap();
    let served: Tally = replies(&cluster, [3, 2, 3, 1].map(costing))
        .await
        .into_iter()
        .collect();
    assert_eq!(["a", "b", "Limited"].map(|name| served.of(name)), [1, 2, 1]);

    let cluster = Cluster::builder()
        .balance(by_key())
        .limit_each(hourly(1))
        .list(entries(&nodes::<2>()))
        .unwrap();
    let owner = call(&cluster, keyed("hot")).await.unwrap();
    assert!(call(&cluster, keyed("hot")).await.is_err());
    assert_eq!(
        repeated(&cluster, job(), 9)
            .await
            .of(if owner == "a" { "b" } else { "a" }),
        1
    );
}

#[tokio::test(start_paused = true)]
async fn a_keys_waiters_get_every_providers_tokens_and_the_hopeless_hear_at_once() {
    let per_key = || TokenBucket::per_second(10).burst(1).per_key().seed(7);
    for (size, overall) in [(1, false), (1, true), (2, false), (3, false)] {
        let builder = builder().limit_each(per_key());
        let builder = if overall {
            builder.limit_all(per_key())
        } else {
            builder
        };
        let cluster = builder.list(entries(&nodes::<3>()[..size])).unwrap();
        let replies = join_all((0..30).map(|_| timed(call(&cluster, keyed("hot"))))).await;
        let (served, refused): (Vec<_>, Vec<_>) =
            replies.into_iter().partition(|(reply, _)| reply.is_ok());
        assert_eq!(served.len(), 6 * size);
        assert!(size > 1 || refused.iter().all(|(_, waited)| waited.is_zero()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_that_is_spent_on_one_provider_holds_up_no_other_while_the_rest_are_slow() {
    for order in [0, 1] {
        let [a, b] = nodes();
        let [open, slow] = if order == 0 { [&a, &b] } else { [&b, &a] };
        let providers = [
            open.described(|d| d.quota(hourly(2).per_key())),
            slow.described(|d| d.quota(TokenBucket::per_second(8).burst(2))),
        ];
        let cluster = builder().list(providers).unwrap();
        let hot = || Job {
            extra_cost: 1,
            ..keyed("hot")
        };
        assert_eq!(repeated(&cluster, hot(), 2).await.of(&open.name), 1);
        let _waiting = call(&cluster, hot());
        assert_eq!(
            timed(call(&cluster, keyed("cold"))).await,
            (Ok(open.name.clone()), ms(0))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_waits_for_the_one_provider_whose_limit_lets_it() {
    let [a, b] = nodes();
    let paced = |rate| TokenBucket::per_second(rate).burst(1);
    let providers = [
        a.described(|d| d.quota(paced(5).refuse_after(ms(0)))),
        b.described(|d| d.quota(paced(4))),
    ];
    let cluster = builder().list(providers).unwrap();
    in_turn(&cluster, 2).await;
    assert_eq!(
        timed(call(&cluster, job())).await,
        (Ok("a".to_owned()), ms(200))
    );
}

#[tokio::test(start_paused = true)]
async fn a_turn_is_forecast_without_the_providers_that_cannot_serve_it() {
    let [a, b, c] = nodes();
    let sized = |node: &Node, rate, burst| {
        node.described(|d| d.quota(TokenBucket::per_second(rate).burst(burst)))
    };
    let cluster = builder()
        .list([sized(&a, 10, 2), sized(&b, 1000, 1), sized(&c, 1000, 2)])
        .unwrap();
    set_down(&cluster, "c").await;
    let _queue: Vec<_> = (0..700).map(|_| call(&cluster, job())).collect();
    assert_eq!(
        timed(call(&cluster, costing(3))).await,
        (Err(Error::TooCostly), ms(0))
    );
    let (refusal, waited) = timed(call(&cluster, costing(2))).await;
    assert!(refusal.unwrap_err().retry_after() > Some(ms(500)) && waited.is_zero());
}

#[tokio::test(start_paused = true)]
async fn a_refusal_counts_on_no_probe_that_would_have_no_token() {
    let fleet @ [a, _] = &nodes();
    a.set(Mode::Failing(Fault::Broken));
    let cluster = builder()
        .limit_each(hourly(5))
        .list(entries(fleet))
        .unwrap();
    assert_eq!(in_turn(&cluster, 10).await.of("Provider(Broken)"), 5);
    assert_eq!(
        call(&cluster, job()).await,
        Err(Error::Limited {
            retry_after: secs(3600)
        })
    );
}

#[tokio::test(start_paused = true)]
async fn an_attempt_that_times_out_is_dropped_before_its_retry_ends() {
    let [a, b] = nodes();
    let retrying = builder().failover(Failover::new().repeatable(|_| true));
    let providers = [a.takes(secs(9)).entry(), b.takes(ms(90)).entry()];
    let (allowed, told) = mpsc::channel();
    let retrying = retrying
        .timeout(ms(195))
        .edit_attempt(move |_, attempt| allowed.send(attempt.time_left).unwrap());
    let cluster = retrying
        .attempt_timeout(ms(100))
        .balance(Stubborn(Pick::Prefer(0)))
        .list(providers)
        .unwrap();
    let reply = tokio::spawn(call(&cluster, job()));
    sleep(ms(150)).await;
    assert_eq!([a.open_calls(), b.open_calls()], [0, 1]);
    assert_eq!(reply.await.unwrap().as_deref(), Ok("b"));
    assert!(told.try_iter().eq([Some(ms(100)), Some(ms(95))]));
}

#[tokio::test(start_paused = true)]
async fn a_refusal_is_not_remembered_while_a_provider_may_come_ready() {
    let [a, b] = nodes();
    let refusing = Cluster::builder()
        .balance(Stubborn(Pick::Prefer(0)))
        .max_wait(ms(0));
    let cluster = refusing
        .limit_each(hourly(2))
        .list([a.entry(), b.set(Mode::NotReady).entry()])
        .unwrap();
    assert_eq!(in_turn(&cluster, 5).await.of("a"), 2);
    b.set(Mode::Healthy);
    assert_eq!(in_turn(&cluster, 5).await.of("b"), 2);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_would_be_refused_goes_to_an_ejected_provider_unless_that_is_down() {
    let fleet @ [a, b] = &nodes();
    let cluster = builder().max_wait(ms(0)).list(entries(fleet)).unwrap();
    eject(&cluster, a).await;
    b.set(Mode::NotReady);
    assert_eq!(in_turn(&cluster, 5).await.of("Provider(Broken)"), 5);
    set_down(&cluster, "a").await;
    assert_eq!(call(&cluster, job()).await, Err(Error::Busy));
}

#[tokio::test(start_paused = true)]
async fn a_retry_waits_for_a_busy_provider_rather_than_return_to_one_that_failed() {
    let [a, b] = nodes();
    let providers = [
        a.set(Mode::Failing(Fault::Broken)).entry(),
        b.described(|d| d.quota(TokenBucket::per_second(10).burst(1))),
    ];
    let retrying = builder().failover(Failover::new().repeatable(|_| true));
    let cluster = retrying
        .balance(Stubborn(Pick::Prefer(0)))
        .list(providers)
        .unwrap();
    assert_eq!((in_turn(&cluster, 3).await.of("b"), a.calls()), (3, 3));
}

#[tokio::test(start_paused = true)]
async fn a_flood_on_a_spent_or_full_fleet_asks_few_limiters_for_each_call() {
    let fleet: Vec<_> = (0..300).map(Node::new).collect();
    let (spent, full) = (AnyQuota::new(hourly(1)), AnyQuota::new(Concurrency::new(1)));
    for quota in [spent, full] {
        let counter = Remote::default();
        counter.0.has_answer.store(true, SeqCst);
        let cluster = Cluster::builder()
            .seed(7)
            .limit_each(quota.and(counter.clone()))
            .list(entries(&fleet))
            .unwrap();
        let flood = |calls| {
            (0..calls)
                .map(|_| call(&cluster, job()))
                .collect::<Vec<_>>()
        };
        let _held = flood(310);
        counter.0.looks.store(0, SeqCst);
        let _more = flood(100);
        assert!(counter.0.looks.load(SeqCst) <= 100 * 100, "{counter:?}");
    }
}

/// A limit that must fetch each permit from somewhere, as a shared one does.
#[derive(Clone, Debug, Default)]
struct Remote(Arc<Store>);

#[derive(Debug, Default)]
struct Store {
    fetches: AtomicUsize,
    looks: AtomicUsize,
    has_answer: AtomicBool,
    answered: Signal,
}

impl Quota for Remote {
    type Limiter = Self;

    fn validate(&self) -> Result<(), ConfigError> {
        Ok(())
    }

    fn limiter(&self, _: &str, _: Time) -> Self {
        self.clone()
    }

    fn retune(&self, _: &Self, _: Time) -> bool {
        false
    }
}

impl Limiter for Remote {
    fn acquire(&self, ask: &Ask<'_>) -> Result<Grant, Denial> {
        let Store {
            fetches,
            has_answer,
            answered,
            ..
        } = &*self.0;
        fetches.fetch_add(1, SeqCst);
        ask.waker.inspect(|waker| answered.register(waker));
        let grant = has_answer.load(SeqCst).then(Grant::default);
        grant.ok_or(Wait::Deciding(ask.now + ms(100)).into())
    }

    fn check(&self, _: &Ask<'_>) -> Result<(), Denial> {
        self.0.looks.fetch_add(1, SeqCst);
        Ok(())
    }

    fn undo(&self, _: &Ask<'_>, _: Time) {}

    fn status(&self, _: Time) -> LimitStatus {
        LimitStatus::new(1, 1)
    }
}

#[tokio::test(start_paused = true)]
async fn one_provider_fetches_a_calls_permit_and_another_only_if_that_one_leaves() {
    let (fleet, stores) = (nodes::<8>(), [(); 8].map(|()| Remote::default()));
    let providers = fleet
        .iter()
        .zip(&stores)
        .map(|(node, store)| node.described(|d| d.quota(store.clone())));
    let cluster = builder().max_wait(ms(0)).list(providers).unwrap();
    let asked = || {
        (0..8)
            .filter(|&index| stores[index].0.fetches.swap(0, SeqCst) > 0)
            .collect::<Vec<_>>()
    };
    let reply = call(&cluster, job());
    sleep(ms(10)).await;
    let [first] = asked()[..] else {
        panic!("several were asked")
    };
    cluster.handle().remove(&fleet[first].name).await.unwrap();
    sleep(ms(10)).await;
    let [second] = asked()[..] else {
        panic!("several were asked")
    };
    let Store {
        has_answer,
        answered,
        ..
    } = &*stores[second].0;
    has_answer.store(true, SeqCst);
    answered.notify();
    assert_eq!(timed(reply).await, (Ok(fleet[second].name.clone()), ms(0)));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_call_is_not_refused_because_its_providers_were_replaced_under_it() {
    let (fleet, handle) = (
        nodes::<3>(),
        Arc::new(OnceLock::<tower_cluster::Handle<_, _>>::new()),
    );
    let (successors, shared) = (Mutex::new(entries(&fleet[1..])), Arc::downgrade(&handle));
    // A tag is read after the snapshot, on the first look and again in the queue.
    let replacing = Tags::new(move |job: &Job| {
        if let Some(next) = successors.lock().unwrap().pop_if(|_| job.safe) {
            let handle = shared.upgrade().unwrap();
            let replaced = handle.get().unwrap().replace([next]);
            tokio::task::block_in_place(|| tokio::runtime::Handle::current().block_on(replaced))
                .unwrap();
        }
        tower_cluster::Key::NONE
    });
    let cluster = builder()
        .route(replacing)
        .max_wait(ms(0))
        .list(entries(&fleet[..1]))
        .unwrap();
    handle.set(cluster.handle()).unwrap();
    assert_eq!(call(&cluster, job()).await.as_deref(), Ok("a"));
    assert_eq!(call(&cluster, safe()).await.as_deref(), Ok("b"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_call_that_waited_for_a_providers_lock_takes_no_token_from_the_past() {
    let (entered, is_inside) = mpsc::channel();
    let dawdler = tower::service_fn(move |nap: u64| {
        entered.send(()).unwrap();
        std::thread::sleep(ms(nap));
        std::future::ready(Ok::<_, Fault>(Instant::now()))
    });
    let limited =
        tower_cluster::Cluster::builder().limit_each(TokenBucket::per_second(10).burst(3));
    let cluster = limited.list([("a", dawdler)]).unwrap();
    cluster.send(0).await.unwrap();
    is_inside.recv().unwrap();
    let (first, second) = std::thread::scope(|scope| {
        let first = scope.spawn(|| cluster.send(350));
        is_inside.recv().unwrap();
        let second = cluster.send(0);
        (first.join().unwrap(), second)
    });
    let left = cluster.status().providers[0].limit.unwrap().available;
    let earned = first.await.unwrap().elapsed().as_millis() / 100;
    assert!(
        second.await.is_ok() && u128::from(left) <= 2 + earned,
        "{left} tokens"
    );
}

/// Runs some calls while the next snapshot is being prepared.
struct Meanwhile(Arc<OnceLock<Cluster>>);

impl LoadBalance<Job> for Meanwhile {
    fn pick(&self, job: &Job, candidates: &Candidates<'_>) -> Option<Pick> {
        WeightedRandom::new().pick(job, candidates)
    }

    fn prepare(&self, _: &[Provider]) -> Option<Arc<dyn LoadBalance<Job>>> {
        self.0
            .get()
            .inspect(|cluster| (0..6).for_each(|_| drop(call(cluster, job()))));
        None
    }
}

#[tokio::test(start_paused = true)]
async fn tokens_spent_while_a_limit_changes_its_kind_stay_spent() {
    let stacked = |burst| hourly(burst).and(Concurrency::new(99));
    let changes = [
        (
            builder().limit_each(hourly(5)),
            Update::new().limit_each(stacked(5)),
        ),
        (
            builder().limit_all(hourly(10)),
            Update::new().limit_all(stacked(10)),
        ),
    ];
    for (builder, change) in changes {
        let ([a, b, c], shared) = (nodes(), Arc::new(OnceLock::new()));
        let providers = [a.weighing(0), b.entry(), c.entry()];
        let cluster = builder
            .balance(Meanwhile(Arc::clone(&shared)))
            .list(providers)
            .unwrap();
        shared.set(cluster.clone()).unwrap();
        cluster.handle().apply(change.remove("a")).await.unwrap();
        in_turn(&cluster, 20).await;
        assert_eq!(b.calls() + c.calls(), 10);
    }
}

#[tokio::test(start_paused = true)]
async fn a_second_limit_or_route_adds_to_the_first() {
    for builder in [
        builder()
            .limit_all(hourly(2).per_key())
            .limit_all(hourly(3)),
        builder()
            .limit_each(hourly(2).per_key())
            .limit_each(hourly(3)),
    ] {
        let cluster = builder.list(entries(&nodes::<1>())).unwrap();
        assert_eq!(repeated(&cluster, keyed("ann"), 5).await.of("a"), 2);
        assert_eq!(repeated(&cluster, keyed("bob"), 5).await.of("a"), 1);
    }
    let only = |names: &'static str| {
        tower_cluster::route::Split::new().group(1, move |provider| names.contains(provider.name()))
    };
    let cluster = builder()
        .route(only("ab"))
        .list(entries(&nodes::<3>()))
        .unwrap();
    let kept = || cluster.explain(&job()).kept().collect::<String>();
    cluster
        .handle()
        .apply(Update::new().route(only("bc")))
        .await
        .unwrap();
    assert_eq!(kept(), "b");
    cluster
        .handle()
        .apply(
            Update::new()
                .no_routes()
                .route(only("c").group(0, |_| false)),
        )
        .await
        .unwrap();
    assert_eq!(kept(), "c");
    assert_eq!(
        cluster.explain(&job()).skipped,
        ["split: group 2 of 2: no provider passes its test"]
    );
}
