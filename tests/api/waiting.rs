//! Balancing and limiting as one decision, and the queue behind it.

use std::time::Duration;

use futures_util::future::join_all;
use proptest::prelude::*;
use tokio::time::{Instant, advance, sleep};
use tower::{Layer, Service, ServiceExt};
use tower_cluster::balance::{RoundRobin, WeightedRandom};
use tower_cluster::limit::{
    Concurrency, Demand, LeakyBucket, LimitLayer, Quota, SlidingWindow, Throttle, TokenBucket,
};
use tower_cluster::{Refusal, Update};

use crate::rig::*;

fn ranked(priority: u8, id: u64) -> Job {
    Job {
        priority,
        id,
        ..job()
    }
}

fn order_of_arrival(node: &Node) -> Vec<u64> {
    node.state().calls.iter().map(|(_, job)| job.id).collect()
}

proptest! {
    #![proptest_config(cases(64))]

    #[test]
    fn no_call_is_refused_while_a_token_is_free_and_no_bucket_overspends(
        quotas in prop::collection::vec((1..500_u32, 1..6_u32, 1..1000_u32), 1..40),
        gaps in prop::collection::vec(prop_oneof![9 => Just(0), 1 => 0..20_000_u64], 300),
        strategy in 0..SPILLING,
    ) {
        on_paused_time(async {
            let (start, fleet) = (Instant::now(), (0..quotas.len()).map(Node::new).collect::<Vec<_>>());
            let providers = fleet.iter().zip(&quotas).map(|(node, &(rate, burst, weight))| {
                node.described(|d| d.weight(weight).quota(TokenBucket::per_second(rate).burst(burst)))
            });
            let cluster = strategies().remove(strategy).1.max_wait(ms(0)).list(providers).unwrap();
            for (key, gap) in gaps.into_iter().enumerate() {
                advance(Duration::from_micros(gap)).await;
                let tokens: u64 = cluster.status().providers.iter().map(|p| p.limit.unwrap().available).sum();
                let reply = call(&cluster, keyed(key)).await;
                assert_eq!(reply.is_ok(), tokens > 0, "{reply:?} with {tokens} tokens");
                if let (Err(error), 0) = (reply, key % 16) {
                    advance(error.retry_after().unwrap()).await;
                    call(&cluster, keyed(key)).await.unwrap();
                }
            }
            for (node, (rate, burst, _)) in fleet.iter().zip(quotas) {
                let log: Vec<_> = node.state().calls.iter().map(|(time, _)| (*time - start, 1)).collect();
                assert_within_bucket(&log, rate.into(), burst.into());
            }
        });
    }
}

#[tokio::test(start_paused = true)]
async fn the_status_counts_tokens_and_calls_sent_failed_and_passed_over() {
    let [a, b] = nodes();
    let providers = [
        a.described(|d| d.quota(TokenBucket::per_minute(2))),
        b.set(Mode::Failing(Fault::Broken)).entry(),
    ];
    let cluster = builder()
        .balance(RoundRobin::new())
        .breaker(None)
        .limit_each(TokenBucket::per_minute(50))
        .list(providers)
        .unwrap();
    in_turn(&cluster, 8).await;
    let counts = |name| {
        let provider = status(&cluster, name);
        (
            provider.limit.unwrap().available,
            provider.sent,
            provider.failed,
            provider.passed_over,
        )
    };
    assert_eq!((counts("a"), counts("b")), ((0, 2, 0, 4), (44, 6, 6, 0)));
}

#[tokio::test(start_paused = true)]
async fn waiters_are_served_in_order_and_a_hopeless_one_is_refused_at_once() {
    let [a, b] = nodes();
    let paced = |node: &Node, rate: u32| {
        node.described(|d| d.quota(TokenBucket::per_second(rate).burst(1)))
    };
    let cluster = builder().list([paced(&a, 90), paced(&b, 10)]).unwrap();
    let replies = join_all((0..80).map(|id| timed(call(&cluster, ranked(0, id))))).await;
    let served = replies
        .iter()
        .take_while(|(reply, _)| reply.is_ok())
        .count();
    assert_eq!(served, 52);
    assert!(replies[..served].is_sorted_by_key(|(_, waited)| *waited));
    for (reply, waited) in &replies[served + 2..] {
        assert!(*waited == ms(0) && reply.as_ref().unwrap_err().retry_after().unwrap() > ms(500));
    }
}

#[tokio::test(start_paused = true)]
async fn the_queue_advances_past_futures_that_are_never_polled() {
    let [a] = nodes();
    let cluster = builder()
        .limit_each(TokenBucket::per_second(10).burst(1))
        .list([a.entry()])
        .unwrap();
    let _ignored = [call(&cluster, job()), call(&cluster, job())];
    assert_eq!(
        timed(call(&cluster, job())).await,
        (Ok("a".to_owned()), ms(200))
    );
}

#[tokio::test(start_paused = true)]
async fn a_newcomer_does_not_take_a_slot_freed_for_a_waiter() {
    let [a] = nodes();
    let cluster = builder()
        .limit_each(Concurrency::new(1))
        .list([a.entry()])
        .unwrap();
    let (first, second) = (call(&cluster, ranked(0, 1)), call(&cluster, ranked(0, 2)));
    drop(first);
    let third = call(&cluster, ranked(0, 3));
    assert!(join_all([second, third]).await.iter().all(Result::is_ok));
    assert_eq!(order_of_arrival(&a), [1, 2, 3]);
}

#[tokio::test(start_paused = true)]
async fn cheap_calls_do_not_starve_a_costly_waiter() {
    let bucket = TokenBucket::per_second(100).burst(10);
    for builder in [
        builder().limit_each(bucket),
        builder().limit_all(bucket),
        builder().balance(by_key()).limit_each(bucket),
        builder().limit_each(bucket.per_key()),
    ] {
        let cluster = builder.list(entries(&nodes::<1>())).unwrap();
        let costing = |cost: u32| {
            call(
                &cluster,
                Job {
                    extra_cost: cost - 1,
                    ..keyed("k")
                },
            )
        };
        costing(10).await.unwrap();
        let (costly, _) = tokio::join!(
            timed(costing(10)),
            open_loop(&cluster, ms(5), vec![keyed("k"); 40])
        );
        assert_eq!(costly, (Ok("a".to_owned()), ms(100)));
        assert_eq!(timed(costing(11)).await, (Err(Error::TooCostly), ms(0)));
    }
}

#[tokio::test(start_paused = true)]
async fn higher_priorities_go_first_and_push_the_lowest_out_of_a_full_queue() {
    let [a] = nodes();
    let cluster = builder()
        .limit_all(LeakyBucket::per_second(100))
        .max_waiting(3)
        .list([a.entry()])
        .unwrap();
    let jobs = [
        ranked(0, 0),
        ranked(1, 1),
        ranked(0, 2),
        ranked(0, 3),
        ranked(5, 4),
        ranked(0, 5),
    ];
    let replies = join_all(jobs.map(|job| call(&cluster, job))).await;
    assert_eq!(
        replies.iter().map(Result::is_ok).collect::<Vec<_>>(),
        [true, true, true, false, true, false]
    );
    assert_eq!(order_of_arrival(&a), [0, 4, 1, 2]);
}

#[tokio::test(start_paused = true)]
async fn at_twice_the_load_no_high_priority_call_is_refused() {
    let reserved = builder()
        .limit_each(TokenBucket::per_second(50).reserve(0.2, 1))
        .max_wait(ms(0));
    for builder in [
        builder().limit_each(TokenBucket::per_second(50)),
        builder().limit_all(LeakyBucket::per_second(100)),
        reserved,
    ] {
        let cluster = builder.list(entries(&nodes::<2>())).unwrap();
        let replies = open_loop(
            &cluster,
            ms(5),
            (0..4000).map(|id| ranked((id % 5 == 0).into(), id)),
        )
        .await;
        assert!(replies.iter().step_by(5).all(Result::is_ok));
        assert!((2000..2200).contains(&replies.iter().filter(|reply| reply.is_ok()).count()));
    }
}

#[tokio::test(start_paused = true)]
async fn refusal_spends_nothing() {
    let (overall, per_key) = (
        SlidingWindow::per_minute(100),
        TokenBucket::per_minute(10).per_key(),
    );
    let builders = [
        builder().limit_each(overall.and(per_key.clone())),
        builder().limit_each(per_key.clone().and(overall)),
        builder().limit_each(per_key.clone()).limit_all(overall),
        builder().limit_each(overall).limit_all(per_key),
    ];
    for builder in builders {
        let cluster = builder.list(entries(&nodes::<1>())).unwrap();
        let flood: Tally = join_all((0..100).map(|_| call(&cluster, keyed("hot"))))
            .await
            .into_iter()
            .collect();
        let others: Tally = replies(&cluster, (0..91).map(|n| keyed(n / 10)))
            .await
            .into_iter()
            .collect();
        assert_eq!(
            (flood.of("a"), others.of("a"), others.of("Limited")),
            (10, 90, 1)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_that_waits_holds_up_no_other_key() {
    let per_key = TokenBucket::per_second(10).burst(1).per_key();
    for builder in [
        builder().limit_each(per_key.clone()),
        builder().limit_all(per_key),
    ] {
        let cluster = builder.list(entries(&nodes::<1>())).unwrap();
        let _hot: Vec<_> = (0..5).map(|_| call(&cluster, keyed("hot"))).collect();
        assert_eq!(
            timed(call(&cluster, keyed("cold"))).await,
            (Ok("a".to_owned()), ms(0))
        );
        assert_eq!(
            timed(call(&cluster, keyed("cold"))).await,
            (Ok("a".to_owned()), ms(100))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn waiters_share_one_limit() {
    let [a] = nodes();
    let throttle = Throttle::builder(TokenBucket::per_second(1).burst(1))
        .max_wait(secs(10))
        .build()
        .unwrap();
    let served = a.clone();
    let limited = LimitLayer::new(throttle.clone())
        .unwrap()
        .layer(tower::service_fn(move |job| served.link().oneshot(job)));
    let mut clones = vec![limited; 6];
    drop(throttle.try_acquire(1));
    clones[0].ready().await.unwrap();
    let cancelled = clones[1].ready().await.unwrap().call(job());
    let waiters = join_all(clones.drain(2..).map(|clone| timed(clone.oneshot(job()))));
    let (waited, ()) = tokio::join!(waiters, async {
        sleep(ms(500)).await;
        drop(cancelled)
    });
    assert_eq!(
        waited,
        [1, 2, 3, 4].map(|seconds| (Ok("a".to_owned()), secs(seconds)))
    );
    assert_eq!(a.calls(), 4);
}

#[tokio::test(start_paused = true)]
async fn a_permit_that_is_never_collected_goes_back() {
    let throttle = Throttle::new(TokenBucket::per_second(10).burst(1)).unwrap();
    drop(throttle.try_acquire(1));
    let abandoned = throttle.acquire(1);
    sleep(ms(100)).await;
    tokio::task::yield_now().await;
    assert!(throttle.check(1).is_err() && throttle.waiting() == 0);
    drop(abandoned);
    assert!(throttle.try_acquire(1).is_ok() && throttle.try_acquire(1).is_err());
}

#[tokio::test(start_paused = true)]
async fn a_layer_holds_its_slot_until_the_reply_and_reads_cost_and_priority() {
    let [a] = nodes();
    let served = a.takes(ms(100)).clone();
    let layer = LimitLayer::builder(Throttle::new(Concurrency::new(2)).unwrap())
        .cost(|job: &Job| 1 + job.extra_cost)
        .priority(|job| job.priority)
        .build()
        .unwrap();
    let limited = layer.layer(tower::service_fn(move |job| served.link().oneshot(job)));
    let jobs = [(0, 1), (0, 1), (1, 0), (0, 2)].map(|(priority, extra_cost)| Job {
        priority,
        extra_cost,
        ..job()
    });
    let replies = join_all(jobs.map(|job| timed(limited.clone().oneshot(job)))).await;
    let served = |after| (Ok("a".to_owned()), ms(after));
    assert_eq!(
        replies,
        [
            served(100),
            served(300),
            served(200),
            (Err(Error::TooCostly), ms(0))
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn the_queue_is_bounded_and_no_single_key_fills_it() {
    let throttle = Throttle::builder(Concurrency::new(1).per_key())
        .max_waiting(10)
        .build()
        .unwrap();
    let flood = |key: u32| {
        (0..100)
            .map(|_| throttle.acquire(Demand::new().key(key)))
            .collect::<Vec<_>>()
    };
    let first = flood(0);
    assert_eq!(throttle.waiting(), 10);
    let others: Vec<_> = (1..10).map(flood).collect();
    assert_eq!(throttle.waiting(), 40);
    drop((first, others));
    assert_eq!(throttle.waiting(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_hundred_thousand_waiters_share_one_task() {
    let throttle = Throttle::builder(LeakyBucket::per_second(50_000))
        .max_wait(secs(3))
        .max_waiting(100_000)
        .build()
        .unwrap();
    let mut queue: Vec<_> = (0..100_001).map(|_| throttle.acquire(1)).collect();
    assert_eq!(
        tokio::runtime::Handle::current()
            .metrics()
            .num_alive_tasks(),
        1
    );
    let (last, waited) = timed(queue.pop().unwrap()).await;
    assert!(last.is_ok() && waited == secs(2), "{waited:?}");
}

#[tokio::test(start_paused = true)]
async fn a_live_change_reaches_waiters_and_grants_no_free_burst() {
    let cluster = builder()
        .balance(WeightedRandom::new())
        .limit_each(TokenBucket::per_second(2))
        .list(entries(&nodes::<1>()))
        .unwrap();
    in_turn(&cluster, 2).await;
    let waiting = call(&cluster, job());
    cluster
        .handle()
        .apply(Update::new().limit_each(TokenBucket::per_second(100)))
        .await
        .unwrap();
    assert_eq!(timed(waiting).await.1, ms(10));
    cluster
        .handle()
        .apply(Update::new().limit_each(SlidingWindow::per_second(100)))
        .await
        .unwrap();
    assert_eq!(in_turn(&cluster, 1).await.of("Limited"), 1);
    cluster
        .handle()
        .apply(Update::new().no_limits())
        .await
        .unwrap();
    assert_eq!(timed(in_turn(&cluster, 500)).await.1, ms(0));
}

#[test]
fn a_wait_ends_when_there_is_no_runtime_to_end_it() {
    let throttle = Throttle::new(Concurrency::new(1)).unwrap();
    let _held = throttle.try_acquire(1).unwrap();
    let outside = throttle.acquire(1);
    let orphaned = on_paused_time(async { Some(throttle.acquire(1)) }).unwrap();
    for waiter in [outside, orphaned] {
        assert_eq!(
            futures_util::FutureExt::now_or_never(waiter)
                .unwrap()
                .unwrap_err(),
            Refusal::Busy
        );
    }
}

#[tokio::test(start_paused = true)]
async fn one_limit_of_a_stack_can_refuse_while_the_other_delays() {
    let per_key = TokenBucket::per_second(10)
        .burst(1)
        .per_key()
        .refuse_after(ms(0));
    let cluster = builder()
        .limit_each(per_key.and(LeakyBucket::per_second(100)))
        .list(entries(&nodes::<1>()))
        .unwrap();
    let replies =
        join_all(["ann", "ann", "bob"].map(|user| timed(call(&cluster, keyed(user))))).await;
    let refused = Err(Error::Limited {
        retry_after: ms(100),
    });
    assert_eq!(
        replies,
        [
            (Ok("a".to_owned()), ms(0)),
            (refused, ms(0)),
            (Ok("a".to_owned()), ms(10))
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn a_waiter_too_large_for_one_provider_leaves_that_one_to_others() {
    let [a, b] = nodes();
    let sized =
        |node: &Node, burst| node.described(|d| d.quota(TokenBucket::per_second(25).burst(burst)));
    let cluster = builder().list([sized(&a, 10), sized(&b, 5)]).unwrap();
    let large = || {
        call(
            &cluster,
            Job {
                extra_cost: 9,
                ..job()
            },
        )
    };
    large().await.unwrap();
    let (waited, small) = tokio::join!(timed(large()), timed(paced(&cluster, ms(40), 9)));
    assert_eq!(
        (waited, small.0.of("b"), small.1),
        ((Ok("a".to_owned()), ms(400)), 9, ms(360))
    );
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_refusals_misses_no_provider_that_comes_back() {
    let [a, b] = nodes();
    let switch = tower_cluster::DownSwitch::new();
    switch.down("starting");
    let providers = [
        a.entry(),
        b.described(|description| description.switch(switch.clone())),
    ];
    let cluster = Cluster::builder()
        .balance(RoundRobin::new())
        .limit_each(TokenBucket::per_minute(4))
        .list(providers)
        .unwrap();
    assert_eq!(in_turn(&cluster, 10).await.of("Limited"), 6);
    switch.up();
    assert_eq!(in_turn(&cluster, 4).await.of("b"), 4);
    assert_eq!(
        call(&cluster, job()).await,
        Err(Error::Limited {
            retry_after: secs(15)
        })
    );
    advance(secs(15)).await;
    assert_eq!(in_turn(&cluster, 10).await.of("Limited"), 8);
}

#[tokio::test(start_paused = true)]
async fn a_large_fleet_serves_its_queue_in_order() {
    let fleet: Vec<_> = (0..200).map(Node::new).collect();
    let cluster = builder()
        .limit_each(TokenBucket::per_second(5).burst(1))
        .list(entries(&fleet))
        .unwrap();
    let replies = join_all((0..700).map(|_| timed(call(&cluster, job())))).await;
    assert!(
        replies[..600]
            .iter()
            .enumerate()
            .all(|(n, (reply, waited))| reply.is_ok() && *waited == ms(n as u64 / 200 * 200))
    );
    assert!(
        replies[600..]
            .iter()
            .all(|(reply, _)| matches!(reply, Err(Error::Limited { .. })))
    );
}

#[tokio::test(start_paused = true)]
async fn a_call_waits_for_an_unready_provider_though_the_others_are_spent_for_long() {
    let fleet @ [_, late] = &nodes();
    late.set(Mode::NotReady);
    let hourly = builder().limit_each(TokenBucket::new(1, secs(3600)));
    let cluster = hourly.list(entries(fleet)).unwrap();
    assert_eq!(call(&cluster, job()).await.as_deref(), Ok("a"));
    let waiting = tokio::spawn(call(&cluster, job()));
    sleep(ms(100)).await;
    late.set(Mode::Healthy);
    assert_eq!(waiting.await.unwrap().as_deref(), Ok("b"));
}

#[tokio::test(start_paused = true)]
async fn a_refusal_is_not_repeated_once_a_token_is_due() {
    let [a, b] = nodes();
    let hourly = b.described(|provider| provider.quota(TokenBucket::new(1, secs(3600))));
    let refusing = Cluster::builder().seed(7).max_wait(Duration::ZERO);
    let limited = refusing.limit_each(TokenBucket::per_second(1));
    let cluster = limited.list([a.entry(), hourly]).unwrap();
    for _ in 0..20 {
        assert!(in_turn(&cluster, 5).await.of("Limited") > 0);
        sleep(ms(1001)).await;
        assert_eq!(call(&cluster, job()).await.as_deref(), Ok("a"));
    }
}
