//! Which provider is blamed, and for what: avoidance, ejection and pauses, against the fleet.

use futures_util::future::join_all;
use proptest::prelude::*;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::time::{Instant, sleep};
use tower_cluster::balance::{RoundRobin, Sticky, WeightedRandom};
use tower_cluster::health::PenaltyKind;
use tower_cluster::limit::{Concurrency, TokenBucket};
use tower_cluster::route::{Tiers, Zones};
use tower_cluster::{CallOptions, DownSwitch, Failover, ProviderState};

use crate::rig::*;

const BROKEN: Mode = Mode::Failing(Fault::Broken);

fn poisoned(key: impl ToString) -> Job {
    Job {
        poison: Some(Fault::Broken),
        ..keyed(key)
    }
}

fn penalty(cluster: &Cluster, name: &str) -> Option<PenaltyKind> {
    status(cluster, name).penalty.map(|own| own.kind)
}

fn ejected(cluster: &Cluster) -> usize {
    let providers = cluster.status().providers.into_iter();
    (providers.filter(|own| own.state == ProviderState::Ejected)).count()
}

fn all_take<const N: usize>(millis: u64) -> [Node; N] {
    nodes().map(|node: Node| node.takes(ms(millis)).clone())
}

/// The strategies that choose by load or by chance, and the one that hashes.
fn choosing_and_hashing() -> impl Iterator<Item = (&'static str, Builder)> {
    let sticky = builder().balance(Sticky::new(WeightedRandom::new()));
    strategies().into_iter().take(8).chain([("sticky", sticky)])
}

#[tokio::test(start_paused = true)]
async fn dead_providers_lose_under_one_call_in_a_hundred_however_many_they_are() {
    for dead in [1, 5, 9] {
        for (name, builder) in choosing_and_hashing() {
            let fleet = all_take::<10>(200);
            (fleet[..dead].iter()).for_each(|node| _ = node.set(BROKEN).takes(ms(0)));
            let cluster = builder.list(entries(&fleet)).unwrap();
            let failed = closed_loop(&cluster, 100, 30_000)
                .await
                .of("Provider(Broken)");
            assert!(failed < 300, "{name}: {failed} with {dead} dead");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn providers_that_die_with_a_thousand_calls_each_in_flight_lose_few_more() {
    for dead in [1, 5, 9] {
        let fleet = all_take::<10>(1000);
        let cluster = builder().list(entries(&fleet)).unwrap();
        let kill = async {
            sleep(ms(1500)).await;
            (fleet[..dead].iter()).for_each(|node| _ = node.set(BROKEN).takes(ms(0)));
        };
        let caller = |number: u64| {
            let cluster = cluster.clone();
            tokio::spawn(async move {
                sleep(ms(number % 1000)).await;
                let replies = replies(&cluster, vec![job(); 6]).await;
                replies.iter().filter(|reply| reply.is_err()).count()
            })
        };
        let (callers, ()) = tokio::join!(join_all((0..10_000).map(caller)), kill);
        let failed: usize = callers.into_iter().map(Result::unwrap).sum();
        assert!(failed < 200, "{failed} with {dead} dead");
    }
}

#[tokio::test(start_paused = true)]
async fn dead_stays_unattractive_under_load() {
    let fleet @ [a, b, c] = &nodes();
    _ = (a.set(BROKEN), b.set(BROKEN), c.takes(ms(200)));
    let cluster = builder().list(entries(fleet)).unwrap();
    let halves = tokio::join!(
        paced(&cluster, ms(1), 10_000),
        paced(&cluster, ms(1), 10_000)
    );
    assert!(halves.0.of("c") + halves.1.of("c") > 19_950, "{halves:?}");
}

#[tokio::test(start_paused = true)]
async fn a_provider_that_alone_fails_is_ejected_soon_and_the_status_says_why() {
    for (name, builder) in choosing_and_hashing().take(8) {
        let fleet @ [a, _, _] = &nodes();
        let cluster = builder.list(entries(fleet)).unwrap();
        eject(&cluster, a).await;
        let shown = status(&cluster, "a");
        let penalty = shown.penalty.unwrap();
        assert!(shown.failed <= 10, "{name}: {}", shown.failed);
        assert_eq!(
            penalty.reason,
            format!("its last {} calls failed", shown.failed)
        );
        assert_eq!(
            (penalty.kind, penalty.remaining),
            (PenaltyKind::Ejected, secs(10))
        );
        assert_eq!(penalty.last_error.as_deref(), Some("Broken"));
        assert_eq!(shown.cause, Some(penalty.to_string()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_provider_that_fails_some_of_its_calls_is_avoided() {
    for (rate, providers) in [(0.5, 2), (0.2, 2), (0.1, 10)] {
        let (fleet, mut random) = (nodes::<10>(), SmallRng::seed_from_u64(1));
        let rotating = builder().balance(RoundRobin::new());
        let cluster = rotating.list(entries(&fleet[..providers])).unwrap();
        for _ in 0..20_000 {
            fleet[0].set([Mode::Healthy, BROKEN][usize::from(random.random_bool(rate))]);
            call(&cluster, job()).await.ok();
            sleep(ms(2)).await;
        }
        assert!(
            fleet[0].calls() < 5_000 / providers,
            "{} at {rate}",
            fleet[0].calls()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn quick_refusals_attract_nothing() {
    let refusing = [Fault::Full, Fault::Shed].map(|fault| {
        strategies()
            .into_iter()
            .take(6)
            .map(move |own| (fault, own))
    });
    let misconfigured = (Fault::BadRequest, ("default", builder()));
    for (fault, (name, builder)) in refusing.into_iter().flatten().chain([misconfigured]) {
        let fleet = all_take::<5>(20);
        fleet[0].set(Mode::Failing(fault)).takes(ms(0));
        let cluster = builder.list(entries(&fleet)).unwrap();
        closed_loop(&cluster, 50, 2000).await;
        let shown = status(&cluster, "a");
        assert!(shown.sent < 20, "{name}: {} for {fault}", shown.sent);
        assert_eq!(
            (shown.failed, penalty(&cluster, "a")),
            (0, Some(PenaltyKind::Avoided))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn refusals_and_client_errors_move_no_hashed_key() {
    for fault in [Fault::Full, Fault::BadRequest] {
        let fleet @ [a, _] = &nodes();
        let cluster = builder().balance(by_key()).list(entries(fleet)).unwrap();
        let elsewhere = in_turn(&cluster, 500).await.of("b");
        a.set(Mode::Failing(fault));
        assert_eq!(in_turn(&cluster, 500).await.of("b"), elsewhere);
    }
}

#[tokio::test(start_paused = true)]
async fn a_frozen_provider_is_avoided_even_if_the_timeout_is_outside_the_cluster() {
    let fleet @ [a, _, _] = &all_take(10);
    let cluster = builder().list(entries(fleet)).unwrap();
    closed_loop(&cluster, 10, 1000).await;
    let before = a.takes(secs(3600)).calls();
    for _ in 0..1000 {
        tokio::time::timeout(ms(12), call(&cluster, job()))
            .await
            .ok();
    }
    assert!(a.calls() - before < 15, "{}", a.calls() - before);
}

#[tokio::test(start_paused = true)]
async fn short_deadlines_eject_nobody() {
    for (name, builder) in choosing_and_hashing() {
        let cluster = builder.list(entries(&all_take::<4>(50))).unwrap();
        let within = |millis| cluster.send_with(keyed(1), &CallOptions::new().deadline(ms(millis)));
        within(1000).await.unwrap();
        for _ in 0..30 {
            assert_eq!(within(2).await, Err(Error::TimedOut));
        }
        for provider in cluster.status().providers {
            assert_eq!(
                (provider.failed, provider.state),
                (0, ProviderState::Ready),
                "{name}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_callers_deadline_that_others_meet_still_ejects_a_frozen_provider() {
    let fleet @ [a, _] = &all_take(50);
    let cluster = builder()
        .balance(RoundRobin::new())
        .list(entries(fleet))
        .unwrap();
    a.takes(secs(3600));
    for _ in 0..60 {
        let options = CallOptions::new().deadline(ms(60));
        cluster.send_with(job(), &options).await.ok();
    }
    let shown = status(&cluster, "a").penalty.unwrap();
    assert_eq!(
        (shown.kind, shown.last_error.as_deref()),
        (PenaltyKind::Ejected, Some("timed out"))
    );
}

#[tokio::test(start_paused = true)]
async fn poison_ejects_nobody() {
    for (name, builder) in strategies().into_iter().take(SPILLING) {
        let limited = builder
            .limit_each(TokenBucket::per_second(100))
            .max_wait(ms(0));
        let cluster = limited.list(entries(&nodes::<4>())).unwrap();
        replies(&cluster, (0..30).map(poisoned)).await;
        let served = paced(&cluster, ms(3), 3000).await;
        assert_eq!((served.of("Limited"), ejected(&cluster)), (0, 0), "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn one_bad_key_moves_no_other() {
    let cluster = builder()
        .balance(by_key())
        .list(entries(&all_take::<4>(5)))
        .unwrap();
    let owners = replies(&cluster, (0..500).map(keyed)).await;
    for (key, owner) in owners.iter().enumerate() {
        join_all((0..5).map(|_| call(&cluster, poisoned("bad")))).await;
        assert_eq!(call(&cluster, keyed(key)).await, *owner);
    }
}

#[tokio::test(start_paused = true)]
async fn the_only_key_leaves_its_dead_owner_and_returns() {
    let fleet = nodes::<3>();
    let cluster = builder().balance(by_key()).list(entries(&fleet)).unwrap();
    let owner = call(&cluster, keyed("k")).await.unwrap();
    let node = fleet
        .iter()
        .find(|node| node.name == owner)
        .unwrap()
        .set(BROKEN);
    assert!(
        repeated(&cluster, keyed("k"), 1000)
            .await
            .of("Provider(Broken)")
            <= 8
    );
    node.set(Mode::Healthy);
    sleep(secs(10)).await;
    assert_eq!(repeated(&cluster, keyed("k"), 10).await.of(&owner), 10);
}

#[tokio::test(start_paused = true)]
async fn even_errors_keep_shares_even() {
    for rate in [0.01, 0.3] {
        let (fleet, mut random) = (all_take::<10>(10), SmallRng::seed_from_u64(1));
        let cluster = builder().list(entries(&fleet)).unwrap();
        for _ in 0..10 {
            let before = fleet.each_ref().map(Node::calls);
            let jobs = (0..1000).map(|key| {
                if random.random_bool(rate) {
                    poisoned(key)
                } else {
                    job()
                }
            });
            open_loop(&cluster, ms(1), jobs).await;
            for (node, before) in fleet.iter().zip(before) {
                let calls = node.calls() - before;
                assert!((60..140).contains(&calls), "{calls} at {rate}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn standby_takes_over() {
    for (name, builder) in choosing_and_hashing() {
        let [a, b, c] = nodes();
        let providers = [
            a.set(BROKEN).entry(),
            b.set(BROKEN).entry(),
            c.described(|d| d.tier(1)),
        ];
        let cluster = builder.route(Tiers::new()).list(providers).unwrap();
        let failed = in_turn(&cluster, 1000).await.of("Provider(Broken)");
        assert!(
            failed <= if name.ends_with("hash") { 20 } else { 13 },
            "{name}: {failed}"
        );
        _ = (a.set(Mode::Healthy), b.set(Mode::Healthy));
        sleep(secs(10)).await;
        assert_eq!(in_turn(&cluster, 100).await.of("c"), 0, "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_fleet_comes_back_from_an_outage_together() {
    let fleet = all_take::<10>(5);
    let cluster = builder().list(entries(&fleet)).unwrap();
    fleet.iter().for_each(|node| _ = node.set(BROKEN));
    paced(&cluster, ms(10), 6000).await;
    assert_eq!(ejected(&cluster), 0);
    fleet.iter().for_each(|node| _ = node.set(Mode::Healthy));
    let served = paced(&cluster, ms(1), 300).await;
    assert!(
        fleet.iter().all(|node| served.of(&node.name) > 15),
        "{served:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_fleet_that_recovers_is_back_at_its_full_quota_within_10_s() {
    // Few callers only ever wait, and many are refused.
    for callers in [4, 500] {
        let fleet = nodes::<4>();
        let limited = builder().limit_each(TokenBucket::per_second(100).burst(1));
        let cluster = limited.list(entries(&fleet)).unwrap();
        fleet[..2].iter().for_each(|node| _ = node.set(BROKEN));
        paced(&cluster, ms(100), 2000).await;
        assert_eq!(ejected(&cluster), 2);
        fleet.iter().for_each(|node| _ = node.set(Mode::Healthy));
        let began = Instant::now();
        let caller = async |_| {
            while began.elapsed() < secs(7) {
                if call(&cluster, job()).await.is_err() {
                    sleep(ms(100)).await;
                }
            }
        };
        join_all((0..callers).map(caller)).await;
        let in_last_second = |(at, _): &&(Instant, Job)| (*at - began).as_secs() == 6;
        for node in &fleet {
            assert!(node.state().calls.iter().filter(in_last_second).count() >= 99);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_waits_for_a_good_provider_and_takes_an_ejected_one_only_at_the_end() {
    let fleet @ [a, b] = &nodes();
    let cluster = builder()
        .limit_each(Concurrency::new(1))
        .list(entries(fleet))
        .unwrap();
    eject(&cluster, a).await;
    _ = (a.set(Mode::Healthy), b.takes(ms(400)));
    let calls = join_all([(); 3].map(|()| timed(call(&cluster, job())))).await;
    let by = |name: &str, millis| (Ok(name.to_owned()), ms(millis));
    assert_eq!(
        (calls, ejected(&cluster)),
        (vec![by("b", 400), by("b", 800), by("a", 500)], 0)
    );
}

#[tokio::test(start_paused = true)]
async fn reconnecting_undoes_no_ejection() {
    let ([a, b], switch) = (nodes(), DownSwitch::new());
    let providers = [
        a.set(BROKEN).described(|d| d.switch(switch.clone())),
        b.entry(),
    ];
    let cluster = builder().list(providers).unwrap();
    for _ in 0..300 {
        call(&cluster, job()).await.ok();
        switch.up();
    }
    assert_eq!(a.calls(), 5);
}

#[tokio::test(start_paused = true)]
async fn one_user_pauses_no_fleet() {
    let fleet = all_take::<3>(3000);
    let retrying = builder().failover(Failover::new()).repeatable(true);
    let cluster = retrying.list(entries(&fleet)).unwrap();
    let poison = Some(Fault::ComeBackIn(20_000));
    let refused = timed(call(&cluster, Job { poison, ..job() })).await;
    assert_eq!(
        refused,
        (Err(Error::Provider(Fault::ComeBackIn(20_000))), ms(0))
    );
    assert!(
        ["a", "b", "c"]
            .iter()
            .all(|name| penalty(&cluster, name) == Some(PenaltyKind::Paused))
    );

    let next: Vec<_> = (0..50).map(|_| call(&cluster, job())).collect();
    assert_eq!(in_flight(&cluster), 3);
    assert!(join_all(next).await.iter().all(Result::is_ok));
    assert!(
        cluster
            .status()
            .providers
            .iter()
            .all(|own| own.penalty.is_none())
    );
}

#[tokio::test(start_paused = true)]
async fn a_pause_keeps_its_time() {
    let [a] = nodes();
    let cluster = builder()
        .list([a.set(Mode::Failing(Fault::ComeBackIn(20_000))).entry()])
        .unwrap();
    assert_eq!(in_turn(&cluster, 10).await.of("Limited"), 7);
    sleep(secs(5)).await;
    let retry_after = secs(15);
    assert_eq!(
        timed(call(&cluster, job())).await,
        (Err(Error::Limited { retry_after }), ms(0))
    );
    let shown = status(&cluster, "a").cause.unwrap();
    assert_eq!(
        shown,
        "paused for 15.0s: it asked for a pause; last error: ComeBackIn(20000)"
    );
    a.set(Mode::Healthy);
    sleep(ms(14_900)).await;
    assert_eq!(
        timed(call(&cluster, job())).await,
        (Ok("a".to_owned()), ms(100))
    );
}

#[tokio::test(start_paused = true)]
async fn a_pause_by_the_switch_lets_no_call_through() {
    let ([a], switch) = (nodes(), DownSwitch::new());
    let cluster = builder()
        .list([a.described(|d| d.switch(switch.clone()))])
        .unwrap();
    switch.pause(secs(3));
    assert_eq!(
        call(&cluster, job()).await,
        Err(Error::Limited {
            retry_after: secs(3)
        })
    );
    sleep(secs(3)).await;
    assert!(call(&cluster, job()).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn calls_leave_a_zone_while_it_is_the_slower_and_then_return() {
    let [a, b] = nodes();
    let providers = [
        a.takes(ms(10)).described(|d| d.zone("near")),
        b.takes(ms(20)).entry(),
    ];
    let cluster = builder()
        .balance(RoundRobin::new())
        .route(Zones::prefer("near"))
        .list(providers)
        .unwrap();
    for (near, expected) in [(10, 0..1), (50, 1850..1950), (18, 0..40), (10, 0..1)] {
        a.takes(ms(near));
        paced(&cluster, ms(1), 20_000).await;
        let far = paced(&cluster, ms(1), 2000).await.of("b");
        assert!(expected.contains(&far), "{far} at {near} ms");
    }
}

#[tokio::test(start_paused = true)]
async fn a_zone_that_slows_gradually_spills_too() {
    let [a, b] = nodes();
    let providers = [a.described(|d| d.zone("near")), b.takes(ms(12)).entry()];
    let cluster = builder()
        .route(Zones::prefer("near"))
        .list(providers)
        .unwrap();
    for near in 10..40 {
        a.takes(ms(near));
        paced(&cluster, ms(1), 1000).await;
    }
    assert!(paced(&cluster, ms(1), 1000).await.of("b") > 900);
}

#[tokio::test(start_paused = true)]
async fn a_standby_takes_over_however_few_the_calls_and_whatever_the_fault() {
    for (primaries, gap) in [(1, secs(2)), (5, ms(250)), (2, secs(100))] {
        for fault in [Fault::Broken, Fault::Full, Fault::BadRequest] {
            let fleet = nodes::<6>();
            let bad = fleet[..primaries]
                .iter()
                .map(|node| node.set(Mode::Failing(fault)).entry());
            let providers = bad.chain([fleet[5].described(|d| d.tier(1))]);
            let cluster = builder().route(Tiers::new()).list(providers).unwrap();
            let lost = 1000 - paced(&cluster, gap, 1000).await.of("f");
            assert!(
                lost <= 15 + 15 * primaries,
                "{lost} for {primaries} with {fault}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn trials_cost_under_one_call_in_a_hundred_in_a_large_or_quiet_fleet() {
    for (size, gap) in [(10, secs(1)), (200, ms(10))] {
        for builder in [builder(), builder().balance(by_key())] {
            let fleet: Vec<_> = (0..size).map(Node::new).collect();
            fleet[size / 10..]
                .iter()
                .for_each(|node| _ = node.set(BROKEN));
            let cluster = builder.list(entries(&fleet)).unwrap();
            paced(&cluster, gap, 60 * size).await;
            let failed = paced(&cluster, gap, 3000).await.of("Provider(Broken)");
            assert!(failed < 30, "{failed} of {size}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn when_the_rest_die_an_ejected_provider_that_has_recovered_takes_over() {
    let fleet @ [a, b] = &nodes();
    let cluster = builder().list(entries(fleet)).unwrap();
    a.set(BROKEN);
    paced(&cluster, ms(50), 2000).await;
    _ = (a.set(Mode::Healthy), b.set(BROKEN));
    assert!(paced(&cluster, ms(50), 200).await.of("a") >= 180);
}

#[tokio::test(start_paused = true)]
async fn slow_calls_that_end_during_an_outage_eject_nobody() {
    for seed in 0..10 {
        let (fleet, mut random) = (nodes::<10>(), SmallRng::seed_from_u64(seed));
        let cluster = builder().seed(seed).list(entries(&fleet)).unwrap();
        let before = std::cell::Cell::new([0; 10]);
        let jobs = (0..3000).map(|number| {
            let latency = ms(500).mul_f64(-random.random::<f64>().ln());
            fleet.iter().for_each(|node| _ = node.takes(latency));
            if number == 2000 {
                before.set(fleet.each_ref().map(Node::calls));
            }
            assert_eq!(ejected(&cluster), 0);
            if (1000..1500).contains(&number) {
                poisoned(number)
            } else {
                job()
            }
        });
        open_loop(&cluster, ms(2), jobs).await;
        assert!(
            fleet
                .iter()
                .zip(before.get())
                .all(|(node, before)| node.calls() > before + 20)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn one_user_who_keeps_being_refused_holds_no_pause_against_the_others() {
    let ([a], mut random) = (all_take(5), SmallRng::seed_from_u64(1));
    let cluster = builder().list([a.entry()]).unwrap();
    let jobs = (0..5000).map(|_| Job {
        poison: random.random_bool(0.3).then_some(Fault::ComeBackIn(30_000)),
        ..job()
    });
    assert_eq!(
        Tally::from_iter(open_loop(&cluster, ms(10), jobs).await).of("Limited"),
        0
    );
}

#[tokio::test(start_paused = true)]
async fn calls_that_would_be_refused_do_not_pile_up_on_a_frozen_provider() {
    let fleet @ [a, b] = &nodes();
    let timing = builder()
        .balance(RoundRobin::new())
        .timeout(secs(1))
        .max_wait(ms(0));
    let cluster = timing.list(entries(fleet)).unwrap();
    eject(&cluster, a.takes(secs(3600))).await;
    b.set(Mode::NotReady);
    let replies = Tally::from_iter(join_all((0..10).map(|_| call(&cluster, job()))).await);
    assert_eq!((replies.of("TimedOut"), replies.of("Limited")), (1, 9));
}

/// A stretch of traffic: how many calls, the shares of poison, short deadlines and refusals, and how
/// many keys those have.
type Phase = (usize, [f64; 3], u32);

fn phases() -> impl Strategy<Value = Vec<Phase>> {
    let share = || prop_oneof![Just(0.0), 0.0..1.0, Just(1.0)];
    prop::collection::vec(
        (1..300_usize, [share(), share(), share()], 1..2000_u32),
        1..6,
    )
}

proptest! {
    #![proptest_config(cases(96))]

    #[test]
    fn bad_calls_eject_no_healthy_provider_and_cost_no_other_call(
        phases in phases(),
        providers in 2..=8_usize,
        strategy in 0..SPILLING,
        gap in 1..5_u64,
        retries in 0..2_u32,
        seed: u64,
    ) {
        on_paused_time(async {
            let (fleet, mut random) = (all_take::<8>(10), SmallRng::seed_from_u64(seed));
            // The fleet has just the tokens for every attempt, and no call may wait.
            let calls: usize = phases.iter().map(|phase| phase.0).sum();
            let quota = (calls * (1 + retries as usize)).div_ceil(providers) as u32;
            let cluster = (strategies().swap_remove(strategy).1.seed(seed))
                .limit_each(TokenBucket::new(quota, secs(86_400)))
                .max_wait(ms(0))
                .failover(Failover::new().retries(retries))
                .repeatable(true)
                .list(entries(&fleet[..providers]))
                .unwrap();
            let mut calls = Vec::new();
            for (count, shares, keys) in phases {
                for _ in 0..count {
                    let [is_poison, is_short, is_refused] = shares.map(|share| random.random_bool(share));
                    let is_bad = is_poison || is_short || is_refused;
                    let key = if is_bad { random.random_range(0..keys) } else { random.random() };
                    let poison = is_poison.then_some(Fault::Broken).or(is_refused.then_some(Fault::Full));
                    let options = CallOptions::new().deadline(is_short.then_some(ms(2)));
                    calls.push((is_bad, tokio::spawn(cluster.send_with(Job { poison, ..keyed(key) }, &options))));
                    sleep(ms(gap)).await;
                    assert_eq!(ejected(&cluster), 0, "{:#?}", cluster.status());
                }
            }
            for (is_bad, call) in calls {
                let reply = call.await.unwrap();
                assert!(reply.as_ref().err().is_none_or(|error| is_bad && !error.is_refusal()), "{reply:?}");
            }
        });
    }
}
