//! Changes of settings through the handle.

use std::time::Duration;

use futures_util::future::join_all;
use proptest::prelude::*;
use tokio::time::{Instant, sleep};
use tower_cluster::balance::{Candidates, LeastActive, LoadBalance, Pick, RoundRobin};
use tower_cluster::health::Breaker;
use tower_cluster::limit::{
    AnyQuota, Concurrency, FixedWindow, Quota, SlidingWindow, Throttle, TokenBucket,
};
use tower_cluster::route::{Conditions, Split};
use tower_cluster::{CallPolicy, ConfigErrorKind, Failover, ProviderState, UpdateError};

use crate::rig::*;

type Update = tower_cluster::Update<Link, Job>;

const HOUR: Duration = secs(3600);

async fn apply(cluster: &Cluster, update: Update) {
    cluster.handle().apply(update).await.unwrap();
}

struct PanicsInPrepare;

impl LoadBalance<Job> for PanicsInPrepare {
    fn pick(&self, _: &Job, _: &Candidates<'_>) -> Option<Pick> {
        None
    }

    fn prepare(
        &self,
        _: &[tower_cluster::Provider],
    ) -> Option<std::sync::Arc<dyn LoadBalance<Job>>> {
        quiet_panic()
    }
}

#[tokio::test(start_paused = true)]
async fn a_rejected_update_changes_nothing_even_after_a_later_one() {
    let [a, b, canary] = nodes();
    let cluster = builder()
        .limit_all(TokenBucket::new(50, HOUR))
        .list([a.entry(), b.entry()])
        .unwrap();
    let edits = || {
        let (description, link) = canary.entry();
        let update = Update::new().insert(description, link).remove("b");
        (update.set_down("a", true).timeout(ms(1))).limit_all(TokenBucket::new(1, HOUR))
    };
    let cases = [
        (edits().route(Split::new()), ConfigErrorKind::Invalid),
        (edits().balance(PanicsInPrepare), ConfigErrorKind::Panicked),
        (edits().set_weight("z", 1), ConfigErrorKind::UnknownProvider),
    ];
    for (update, kind) in cases {
        let result = cluster.handle().apply(update).await;
        assert!(matches!(&result, Err(UpdateError::Rejected(error)) if error.kind() == kind));
        apply(&cluster, Update::new().set_weight("b", 99)).await;
        let status = cluster.status();
        let states: Vec<_> = status.providers.iter().map(|p| p.state).collect();
        assert_eq!(states, [ProviderState::Ready; 2]);
        assert_eq!(status.limit.unwrap().available, 50);
        assert_eq!(cluster.explain(&job()).setting("timeout"), Some("none"));
    }
    assert_eq!({ canary.state().links }, 0);
    cluster.handle().shutdown().await;
    let late = cluster.handle().remove("a").await;
    assert_eq!(late, Err(UpdateError::Closed));
}

#[tokio::test(start_paused = true)]
async fn a_wrong_update_takes_no_other_of_its_batch_with_it() {
    let cluster = builder().list(entries(&nodes::<4>())).unwrap();
    let handle = cluster.handle();
    let results = join_all(["a", "z", "b", "c"].map(|name| handle.set_weight(name, 7))).await;
    let applied: Vec<_> = results.iter().map(Result::is_ok).collect();
    assert_eq!(applied, [true, false, true, true]);
    assert_eq!(status(&cluster, "c").weight, 7);
}

/// Stacks in which `limit` stands beside others that never bind.
fn reshaped<Q: Quota>(limit: impl Fn() -> Q) -> [AnyQuota; 6] {
    let (wide, slots) = (TokenBucket::per_second(9999), Concurrency::new(9999));
    [
        AnyQuota::new(limit().and(wide)),
        AnyQuota::new(wide.and(limit())),
        AnyQuota::new(slots.and(wide.per_key()).and(limit())),
        AnyQuota::new(limit().refuse_after(ms(1)).and(slots)),
        AnyQuota::new(wide.reserve(0.1, 1).and(limit())),
        AnyQuota::new(limit()),
    ]
}

#[tokio::test(start_paused = true)]
async fn a_reshaped_stack_keeps_each_keys_spending() {
    let limit = || TokenBucket::new(10, HOUR).per_key();
    for is_each in [false, true] {
        let cluster = builder().list(entries(&nodes::<1>())).unwrap();
        let other_algorithms = [
            AnyQuota::new(SlidingWindow::new(10, HOUR).per_key()),
            AnyQuota::new(FixedWindow::new(10, HOUR).per_key()),
        ];
        for (step, stack) in reshaped(limit)
            .into_iter()
            .chain(other_algorithms)
            .enumerate()
        {
            let update = match is_each {
                true => Update::new().limit_each(stack),
                false => Update::new().limit_all(stack),
            };
            apply(&cluster, update).await;
            let spent = repeated(&cluster, keyed("ann"), 12).await.of("a");
            assert_eq!(spent, if step == 0 { 10 } else { 0 }, "step {step}");
            assert_eq!(repeated(&cluster, keyed(step), 12).await.of("a"), 10);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_reshaped_stack_keeps_its_slots_held() {
    let limit = || Concurrency::new(500);
    let throttle = Throttle::new(reshaped(limit)[2].clone()).unwrap();
    let held = throttle.try_acquire(500).unwrap();
    for stack in reshaped(limit) {
        throttle.set_quota(stack).unwrap();
        assert!(throttle.try_acquire(1).is_err());
    }
    drop(held);
    assert!(throttle.try_acquire(500).is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_waiter_is_served_under_the_new_limit_and_a_sent_call_keeps_its_deadline() {
    let [a] = nodes();
    let cluster = builder()
        .timeout(secs(10))
        .max_wait(secs(9))
        .limit_all(Concurrency::new(1))
        .list([a.takes(secs(5)).entry()])
        .unwrap();
    let calls = join_all([job(), job()].map(|job| timed(call(&cluster, job))));
    let update = Update::new().timeout(ms(1)).limit_all(Concurrency::new(2));
    apply(&cluster, update).await;
    assert_eq!(calls.await, vec![(Ok("a".to_owned()), secs(5)); 2]);
    assert_eq!(call(&cluster, job()).await, Err(Error::TimedOut));

    let hidden = cluster.status().overridden.join("; ");
    assert!(
        hidden.contains("timeout is overridden by the handle"),
        "{hidden}"
    );
    apply(&cluster, Update::new().reset_settings()).await;
    assert!(call(&cluster, job()).await.is_ok() && cluster.status().overridden.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_waiter_behind_others_is_tried_under_a_new_policy_at_once() {
    let [a] = nodes();
    let cluster = builder()
        .max_wait(secs(9))
        .limit_all(Concurrency::new(1))
        .list([a.takes(secs(1)).entry()])
        .unwrap();
    let methods = ["Holder", "Head", "Lifted", "Last"];
    let calls = join_all(methods.map(|method| timed(call(&cluster, calling(method)))));
    let lifted = CallPolicy::new().no_limits();
    apply(&cluster, Update::new().for_methods(["Lifted"], lifted)).await;
    let times: Vec<_> = calls.await.into_iter().map(|(_, time)| time).collect();
    assert_eq!(times, [1, 2, 1, 3].map(secs));

    let calls = methods.map(|method| timed(call(&cluster, calling(method))));
    let blocked = Conditions::parse(["method = Last => false"]).unwrap();
    apply(&cluster, Update::new().route(blocked)).await;
    assert_eq!(
        join_all(calls).await[3],
        (Err(Error::NoRoute), Duration::ZERO)
    );
}

#[tokio::test(start_paused = true)]
async fn health_outlives_a_change_of_the_breaker_until_that_is_turned_off() {
    let fleet @ [a, _] = &nodes();
    let cluster = (builder().balance(RoundRobin::new()).list(entries(fleet))).unwrap();
    eject(&cluster, a).await;
    let breaker = Breaker::new().failures_in_a_row(50);
    apply(&cluster, Update::new().breaker(breaker).timeout(secs(1))).await;
    assert_eq!(in_turn(&cluster, 20).await.of("b"), 20);
    apply(&cluster, Update::new().breaker(None)).await;
    assert_eq!(in_turn(&cluster, 20).await.of("b"), 10);
}

/// A valid policy. Whatever else it says, each user gets 20 calls a second and `Slow` gets 3 slots.
#[derive(Clone, Debug)]
struct Settings {
    shape: usize,
    other_shape: usize,
    strategy: u8,
    timeout: Option<u64>,
    slow_timeout: Option<u64>,
    max_wait: u64,
    retries: u32,
    slow_cost: u32,
    has_breaker: bool,
}

fn settings() -> impl Strategy<Value = Settings> {
    let timeout = || proptest::option::of(2..200_u64);
    let limits = (0..6_usize, 0..6_usize, 0..300_u64, 1..3_u32);
    let faults = (timeout(), timeout(), 0..3_u32, any::<bool>());
    (limits, faults, 0..3_u8).prop_map(|(limits, faults, strategy)| Settings {
        shape: limits.0,
        other_shape: limits.1,
        max_wait: limits.2,
        slow_cost: limits.3,
        timeout: faults.0,
        slow_timeout: faults.1,
        retries: faults.2,
        has_breaker: faults.3,
        strategy,
    })
}

/// `Builder` and `Update` have the same setters.
macro_rules! with_settings {
    ($target:expr, $settings:expr) => {{
        let (settings, slow_cost) = ($settings, $settings.slow_cost);
        let per_user = reshaped(|| TokenBucket::per_second(20).burst(5).per_key());
        let slow = CallPolicy::new()
            .timeout(settings.slow_timeout.map(ms))
            .cost(move |_| slow_cost)
            .limit_all(reshaped(|| Concurrency::new(3))[settings.other_shape].clone());
        let target = $target
            .limit_all(per_user[settings.shape].clone())
            .timeout(settings.timeout.map(ms))
            .max_wait(ms(settings.max_wait))
            .retries(settings.retries)
            .breaker(settings.has_breaker.then(Breaker::new))
            .for_methods(["Slow"], slow);
        match settings.strategy {
            0 => target.balance(RoundRobin::new()),
            1 => target.balance(LeastActive::new()),
            _ => target.balance(by_key()),
        }
    }};
}

fn mixed_jobs(count: u64) -> impl Iterator<Item = Job> {
    (0..count).map(|id| Job {
        id,
        method: ["Slow", "Quick", "Quick"][id as usize % 3],
        ..keyed(id % 4)
    })
}

proptest! {
    #![proptest_config(cases(48))]

    #[test]
    fn reloads_under_load_overspend_nothing_lose_no_call_and_leave_no_trace(
        steps in prop::collection::vec((settings(), 0..120_u64), 1..8),
    ) {
        on_paused_time(async {
            let (start, fleet) = (Instant::now(), nodes::<3>());
            fleet.iter().for_each(|node| _ = node.takes(ms(30)));
            let build = |settings: &Settings| {
                let builder = builder().failover(Failover::new());
                with_settings!(builder, settings).list(entries(&fleet)).unwrap()
            };
            let cluster = build(&steps[0].0);
            let reloads = async {
                for (settings, pause) in &steps {
                    sleep(ms(*pause)).await;
                    apply(&cluster, with_settings!(Update::new(), settings)).await;
                }
            };
            let (replies, ()) = tokio::join!(open_loop(&cluster, ms(3), mixed_jobs(300)), reloads);

            let mut sent: Vec<_> = fleet.iter().flat_map(|node| node.state().calls.clone()).collect();
            sent.sort_by_key(|(time, _)| *time);
            for (id, reply) in (0..).zip(&replies) {
                let attempts = sent.iter().filter(|(_, job)| job.id == id).count();
                match reply {
                    Ok(_) => assert_eq!(attempts, 1),
                    Err(Error::TimedOut) => assert!(attempts <= 1),
                    Err(Error::Limited { .. } | Error::Busy) => assert_eq!(attempts, 0),
                    Err(error) => panic!("{error:?}"),
                }
            }
            for user in 0..4 {
                let own = sent.iter().filter(|(_, job)| job.id % 4 == user);
                let log: Vec<_> = own.map(|(time, _)| (*time - start, 1)).collect();
                // A waiter's permit is dated up to a timer's tick before it is sent.
                assert_within_bucket(&log, 20.0, 5.02);
            }
            let served = |job: &Job| job.method == "Slow" && replies[job.id as usize].is_ok();
            let slow: Vec<_> = sent.iter().filter(|(_, job)| served(job)).map(|(time, _)| *time - start).collect();
            assert!(peak(&slow, ms(30)) <= 3);
            assert_eq!((in_flight(&cluster), cluster.status().waiting), (0, 0));

            sleep(HOUR).await;
            let fresh = build(&steps.last().unwrap().0);
            let behaviour = async |cluster: &Cluster| {
                let explained = mixed_jobs(2).map(|job| cluster.explain(&job).settings);
                let replies = open_loop(cluster, ms(3), mixed_jobs(60)).await;
                let replies = replies.into_iter().map(|reply| reply.map(drop));
                (explained.collect::<Vec<_>>(), replies.collect::<Vec<_>>())
            };
            assert_eq!(behaviour(&cluster).await, behaviour(&fresh).await);
        });
    }
}
