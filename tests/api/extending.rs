//! Strategies, limiters, resolvers and observers that a user writes.

use std::collections::HashMap;
use std::error::Error as _;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tower::{BoxError, service_fn};
use tower_cluster::balance::{Candidates, LoadBalance, Pick, RoundRobin, Sticky, TestFleet};
use tower_cluster::discovery::{Resolution, Rules};
use tower_cluster::limit::custom::{Ask, Denial, Limiter};
use tower_cluster::limit::{Concurrency, Grant, LimitStatus, Quota, TokenBucket};
use tower_cluster::{ConfigError, Description, Failover, Outcome, Time};

use crate::rig::*;

/// Sends each call to the provider that its key names, and to no other.
struct ByName;

impl LoadBalance<Job> for ByName {
    fn pick(&self, job: &Job, candidates: &Candidates<'_>) -> Option<Pick> {
        let indexes = candidates.table(|| {
            let names = candidates.fleet().iter().map(|p| p.name().to_owned());
            names.zip(0..).collect::<HashMap<_, usize>>()
        });
        indexes.get(job.key.as_ref()?).copied().map(Pick::Only)
    }
}

#[tokio::test(start_paused = true)]
async fn a_strategy_can_say_no() {
    let cluster = (builder().balance(ByName).list(entries(&nodes::<3>()))).unwrap();
    set_down(&cluster, "b").await;
    for refused in [job(), keyed("b")] {
        let (reply, waited) = timed(call(&cluster, refused)).await;
        assert!(matches!(reply, Err(Error::NoProvider { .. })) && waited == ms(500));
    }
    let waiting = call(&cluster, keyed("b"));
    let back = tower_cluster::Update::new().set_down("b", false);
    cluster.handle().apply(back).await.unwrap();
    assert_eq!(waiting.await.unwrap(), "b");
    assert_eq!(cluster.explain(&job()).setting("balance"), Some("ByName"));
}

#[test]
fn a_strategy_is_tested_without_a_cluster() {
    let fleet = TestFleet::new([Description::new("b").zone("east"), "a".into()]);
    assert_eq!(fleet.providers()[1].description().get_zone(), Some("east"));
    let sticky = Sticky::new(RoundRobin::new());
    let sticky = LoadBalance::<()>::prepare(&sticky, fleet.providers()).unwrap();
    let pick = || sticky.pick(&(), &fleet.candidates());
    assert_eq!([pick(), pick()], [Some(Pick::Only(0)); 2]);
    fleet.start_call(0).finish(Outcome::ProviderFault);
    assert_eq!([pick(), pick()], [Some(Pick::Only(1)); 2]);
}

/// Another quota for each key, which counts the questions that it is asked.
#[derive(Clone, Debug)]
struct PerKey<Q>(Q, Arc<AtomicUsize>);

struct Limiters<Q: Quota>(PerKey<Q>, Mutex<HashMap<u64, Q::Limiter>>);

impl<Q: Quota + Clone> Quota for PerKey<Q> {
    type Limiter = Limiters<Q>;

    fn validate(&self) -> Result<(), ConfigError> {
        self.0.validate()
    }

    fn limiter(&self, _: &str, _: Time) -> Limiters<Q> {
        Limiters(self.clone(), Mutex::default())
    }

    fn retune(&self, _: &Limiters<Q>, _: Time) -> bool {
        false
    }

    fn keys(&self) -> usize {
        1
    }
}

impl<Q: Quota> Limiters<Q> {
    fn ask<T>(
        &self,
        ask: &Ask<'_>,
        question: impl FnOnce(&Q::Limiter, &Ask<'_>) -> Result<T, Denial>,
    ) -> Result<T, Denial> {
        let Self(PerKey(quota, asked), limiters) = self;
        asked.fetch_add(1, Relaxed);
        let key = xxhash_rust::xxh3::xxh3_64(ask.keys[0].bytes().unwrap_or_default());
        let mut limiters = limiters.lock().unwrap();
        let own = (limiters.entry(key)).or_insert_with(|| quota.limiter("", ask.now));
        ask.for_key(key, |ask| question(own, ask))
    }
}

impl<Q: Quota> Limiter for Limiters<Q> {
    fn acquire(&self, ask: &Ask<'_>) -> Result<Grant, Denial> {
        self.ask(ask, Limiter::acquire)
    }

    fn check(&self, ask: &Ask<'_>) -> Result<(), Denial> {
        self.ask(ask, Limiter::check)
    }

    fn undo(&self, ask: &Ask<'_>, now: Time) {
        let undo = |own: &Q::Limiter, ask: &Ask<'_>| {
            own.undo(ask, now);
            Ok(())
        };
        self.ask(ask, undo).ok();
    }

    fn status(&self, now: Time) -> LimitStatus {
        self.0.0.limiter("", now).status(now)
    }
}

#[tokio::test(start_paused = true)]
async fn a_users_keyed_limiter_makes_no_key_wait_for_another() {
    let cluster = builder()
        .limit_all(PerKey(TokenBucket::per_second(10).burst(1), Arc::default()))
        .list(entries(&nodes::<1>()))
        .unwrap();
    let calls = ["ann", "ann", "ann", "bob", "bob"].map(|key| timed(call(&cluster, keyed(key))));
    let waits: Vec<_> = join_all(calls).await.iter().map(|ended| ended.1).collect();
    assert_eq!(waits, [0, 100, 200, 0, 100].map(ms));
}

#[tokio::test(start_paused = true)]
async fn a_freed_slot_costs_a_few_questions_however_many_keys_or_providers_there_are() {
    for (keys, providers) in [(2000, 1), (1, 1000)] {
        let (asked, node) = (Arc::<AtomicUsize>::default(), Node::new("a"));
        let fleet = (0..providers).map(|n| (n.to_string(), node.takes(secs(9)).link()));
        let cluster = builder()
            .limit_each(PerKey(Concurrency::new(1), Arc::clone(&asked)))
            .list(fleet)
            .unwrap();
        let send = |n| call(&cluster, keyed(n % keys));
        let mut open: Vec<_> = (0..keys * providers).map(send).collect();
        let _waiting: Vec<_> = (0..keys * 2 + 20).map(send).collect();
        tokio::time::sleep(ms(1)).await;
        asked.store(0, Relaxed);
        for _ in 0..20 {
            open.pop();
            tokio::time::sleep(ms(1)).await;
        }
        assert_eq!(node.calls(), keys * providers + 20);
        assert!(asked.load(Relaxed) <= 20 * 8, "{asked:?} for {providers}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_full_fleet_is_found_with_a_few_questions_for_each_provider() {
    let (asked, node) = (Arc::<AtomicUsize>::default(), Node::new("a"));
    let one_at_a_time = || tower::limit::ConcurrencyLimit::new(node.takes(secs(9)).link(), 1);
    let cluster = tower_cluster::Cluster::builder()
        .limit_key(|_| "all".into())
        .limit_each(PerKey(Concurrency::new(9), Arc::clone(&asked)))
        .list((0..1000).map(|n| (n.to_string(), one_at_a_time())))
        .unwrap();
    let _open: Vec<_> = (0..1000).map(|_| cluster.send(job())).collect();
    asked.store(0, Relaxed);
    let _waiting = cluster.send(job());
    assert_eq!((node.calls(), cluster.status().waiting), (1000, 1));
    assert!(asked.load(Relaxed) <= 16 * 1000, "{asked:?}");
}

#[tokio::test(start_paused = true)]
async fn a_resolver_gives_lists_deltas_and_rules_and_what_stays_keeps_its_service() {
    let ((registry, news), connected) = (mpsc::unbounded_channel(), Arc::new(AtomicUsize::new(0)));
    let count = Arc::clone(&connected);
    let connect = move |provider: &Description| {
        count.fetch_add(1, Relaxed);
        Node::new(provider.name()).link()
    };
    let cluster = (builder().resolve(UnboundedReceiverStream::new(news), connect)).unwrap();
    let announce = async |resolution: Resolution<Job>| {
        let (done, result) = oneshot::channel();
        let resolution = resolution.on_result(|result| drop(done.send(result)));
        registry.send(Ok::<_, BoxError>(resolution)).unwrap();
        let is_taken = result.await.unwrap().is_ok();
        let names: String = (cluster.status().providers.into_iter().map(|p| p.name)).collect();
        (is_taken, names, connected.load(Relaxed))
    };
    let weighted = [Description::new("b").weight(5), "a".into()];
    let steps = [
        (Resolution::list(["a", "b"]), (true, "ab", 2)),
        (Resolution::list(weighted), (true, "ab", 2)),
        (Resolution::delta().insert("c").remove("a"), (true, "bc", 3)),
        (
            Resolution::delta().rules(Rules::new().timeout(ms(7))),
            (true, "bc", 3),
        ),
        (
            Resolution::list(["b"]).rules(Rules::new().max_ejected(2.0)),
            (false, "bc", 3),
        ),
    ];
    for (resolution, (is_taken, names, connections)) in steps {
        assert_eq!(
            announce(resolution).await,
            (is_taken, names.to_owned(), connections)
        );
    }
    assert_eq!(cluster.explain(&job()).setting("timeout"), Some("7ms"));
    assert!(
        cluster
            .status()
            .discovery_error
            .unwrap()
            .contains("max_ejected")
    );
}

#[tokio::test(start_paused = true)]
async fn every_attempt_ends_in_exactly_one_report() {
    let ([a, b], (log, mut reports)) = (nodes(), mpsc::unbounded_channel());
    let cluster = builder()
        .balance(RoundRobin::new())
        .attempt_timeout(ms(50))
        .failover(Failover::new().repeatable(|job: &Job| job.safe))
        .on_report(move |name, report| {
            let seen = (report.outcome(), report.total(), report.cost());
            log.send((name.to_owned(), seen)).unwrap();
        })
        .list([a.takes(secs(1)).entry(), b.takes(ms(3)).entry()])
        .unwrap();
    let costly = Job {
        extra_cost: 4,
        ..safe()
    };
    call(&cluster, costly).await.unwrap();
    tokio::time::timeout(ms(2), call(&cluster, job()))
        .await
        .unwrap_err();
    let seen: Vec<_> = std::iter::from_fn(|| reports.try_recv().ok()).collect();
    let (names, seen): (String, Vec<_>) = seen.into_iter().unzip();
    let expected = [
        (Some(Outcome::ProviderFault), ms(50), 5),
        (Some(Outcome::Success), ms(3), 5),
        (None, ms(2), 1),
    ];
    assert_eq!((&names[..2], seen), ("ab", expected.to_vec()));
}

#[tokio::test(start_paused = true)]
async fn an_error_keeps_its_source() {
    let fails = service_fn(|()| async { Err::<(), BoxError>(std::fmt::Error.into()) });
    let cluster = (tower_cluster::Cluster::builder().list([("a", fails)])).unwrap();
    let error = cluster.send(()).await.unwrap_err();
    assert!(error.source().unwrap().is::<std::fmt::Error>());
}
