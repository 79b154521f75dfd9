//! What each strategy does with weights, load, latency and warm-up.

use std::time::SystemTime;

use tokio::time::sleep;
use tower_cluster::balance::{
    Candidates, LatencyAware, LeastActive, LoadBalance, Pick, RoundRobin, Sticky, WeightedRandom,
};
use tower_cluster::route::{ProviderSet, Route, Router};
use tower_cluster::{Failover, Provider, Update};

use crate::rig::*;

fn weighted(fleet: &[Node], weights: &[u32]) -> Vec<(tower_cluster::Description, Link)> {
    fleet
        .iter()
        .zip(weights)
        .map(|(node, &weight)| node.weighing(weight))
        .collect()
}

#[tokio::test(start_paused = true)]
async fn an_idle_fleet_is_shared_by_weight() {
    for scale in [1, u32::MAX / 5] {
        for (name, builder) in strategies() {
            let cluster = builder
                .list(weighted(&nodes::<3>(), &[5 * scale, 3 * scale, 2 * scale]))
                .unwrap();
            let served = in_turn(&cluster, 10_000).await;
            let slack = if name.contains("hash") { 600 } else { 150 };
            for (provider, share) in [("a", 5000), ("b", 3000), ("c", 2000)] {
                assert!(
                    served.of(provider).abs_diff(share) < slack,
                    "{name}: {served:?}"
                );
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_seed_replays_every_pick() {
    let run = async |seed| {
        replies(
            &builder().seed(seed).list(entries(&nodes::<5>())).unwrap(),
            vec![job(); 50],
        )
        .await
    };
    assert_eq!(run(1).await, run(1).await);
    assert_ne!(run(1).await, run(2).await);
}

#[tokio::test(start_paused = true)]
async fn round_robin_is_fair_in_short_spans() {
    let fleet = nodes::<3>();
    let cluster = builder()
        .balance(RoundRobin::new())
        .list(weighted(&fleet, &[5, 1, 1]))
        .unwrap();
    let picks: String = replies(&cluster, vec![job(); 70])
        .await
        .into_iter()
        .map(Result::unwrap)
        .collect();
    assert!(!picks.contains("aaaaa"));
    for span in picks.as_bytes().windows(7) {
        assert_eq!(
            b"abc".map(|name| span.iter().filter(|&&pick| pick == name).count()),
            [5, 1, 1]
        );
    }
    let mut light = 0;
    for _ in 0..505 {
        cluster
            .handle()
            .replace(weighted(&fleet, &[50, 50, 1]))
            .await
            .unwrap();
        light += in_turn(&cluster, 20).await.of("c");
    }
    assert!((70..=130).contains(&light), "{light}");
}

#[tokio::test(start_paused = true)]
async fn zero_weight_drains() {
    let sticky = ("sticky", builder().balance(Sticky::new(RoundRobin::new())));
    for (name, builder) in strategies().into_iter().chain([sticky]) {
        let fleet = nodes::<3>();
        let cluster = builder.list(weighted(&fleet, &[100, 0, 100])).unwrap();
        let served = in_turn(&cluster, 1000).await;
        assert_eq!(served.of("a") + served.of("c"), 1000, "{name}");
        cluster
            .handle()
            .apply(Update::new().set_weight("a", 0).set_weight("c", 0))
            .await
            .unwrap();
        assert_eq!(
            timed(call(&cluster, keyed(1))).await,
            (Err(NO_PROVIDER), ms(500)),
            "{name}"
        );
        cluster.handle().set_weight("b", 100).await.unwrap();
        assert_eq!(in_turn(&cluster, 10).await.of("b"), 10, "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn load_is_counted_by_default() {
    let [a, b] = nodes();
    let providers = [a.takes(ms(300)).entry(), b.takes(ms(5)).entry()];
    let cluster = Cluster::builder()
        .balance(LeastActive::new())
        .list(providers)
        .unwrap();
    let served = closed_loop(&cluster, 8, 400).await;
    assert!(
        served.of("a") < 60 && served.of("a") + served.of("b") == 400,
        "{served:?}"
    );
    assert_eq!(in_flight(&cluster), 0);
}

#[tokio::test(start_paused = true)]
async fn least_active_is_exact_and_breaks_busy_ties_by_weight() {
    let fleet: Vec<_> = (0..200).map(Node::new).collect();
    let cluster = builder()
        .balance(LeastActive::new())
        .list(entries(&fleet))
        .unwrap();
    let _held: Vec<_> = (0..600).map(|_| call(&cluster, job())).collect();
    assert!(fleet.iter().all(|node| node.calls() == 3));

    let cluster = builder()
        .balance(LeastActive::new())
        .list(weighted(&nodes::<3>(), &[1, 3, 1000]))
        .unwrap();
    let _held: Vec<_> = (0..4).map(|_| call(&cluster, job())).collect();
    assert_eq!(status(&cluster, "c").in_flight, 2);
    let served = in_turn(&cluster, 4000).await;
    assert!(
        served.of("a").abs_diff(1000) < 100 && served.of("c") == 0,
        "{served:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn warm_up_holds_under_least_active() {
    // Every other strategy but hashing is held to the same.
    for (name, builder) in strategies()
        .into_iter()
        .filter(|(name, _)| !name.contains("hash"))
    {
        let fleet @ [.., d] = &nodes::<4>();
        fleet.iter().for_each(|node| _ = node.takes(ms(10)));
        let cluster = builder
            .warm_up(secs(600))
            .list(entries(&fleet[..3]))
            .unwrap();
        cluster.handle().insert("d", d.link()).await.unwrap();
        sleep(secs(60)).await;
        let cold = closed_loop(&cluster, 30, 1000).await.of("d");
        sleep(secs(540)).await;
        let warm = closed_loop(&cluster, 30, 1000).await.of("d");
        assert!(
            (15..55).contains(&cold) && (210..290).contains(&warm),
            "{name}: {cold} then {warm}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_announced_start_time_warms_up_at_weight_one_and_moves_no_key() {
    let [a, b] = nodes();
    let providers = || {
        [
            a.weighing(1),
            b.described(|d| d.weight(1).started(SystemTime::now() - secs(150))),
        ]
    };
    let cluster = builder()
        .balance(WeightedRandom::new())
        .list(providers())
        .unwrap();
    assert!(in_turn(&cluster, 5000).await.of("b").abs_diff(1000) < 100);

    let hashed =
        async |providers| in_turn(&builder().balance(by_key()).list(providers).unwrap(), 500).await;
    assert_eq!(
        hashed(providers()).await,
        hashed([a.entry(), b.entry()]).await
    );
}

#[tokio::test(start_paused = true)]
async fn a_fleet_that_is_cold_all_over_is_still_balanced_by_load() {
    let [a, b] = nodes();
    let fresh = |node: &Node| {
        node.described(|description| description.started(SystemTime::now() - secs(30)))
    };
    let cluster = builder()
        .balance(LeastActive::new())
        .list([fresh(a.takes(ms(300))), fresh(b.takes(ms(5)))])
        .unwrap();
    assert!(closed_loop(&cluster, 8, 400).await.of("a") < 60);
}

#[tokio::test(start_paused = true)]
async fn fast_failure_is_not_speed() {
    for strategy in [LatencyAware::new(), LatencyAware::shortest_response()] {
        let fleet @ [a, b, c] = &nodes();
        a.takes(ms(1)).set(Mode::Failing(Fault::Broken));
        _ = (b.takes(ms(50)), c.takes(ms(50)));
        let cluster = builder()
            .balance(strategy)
            .breaker(None)
            .list(entries(fleet))
            .unwrap();
        closed_loop(&cluster, 4, 100).await;
        let served = closed_loop(&cluster, 4, 1000).await;
        assert!(served.of("Provider(Broken)") < 50, "{served:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn latency_history_fades() {
    let [a, b] = nodes();
    let cluster = builder()
        .list([a.takes(ms(10)).entry(), b.takes(ms(20)).entry()])
        .unwrap();
    let share_of_a =
        async |seconds: usize| paced(&cluster, ms(10), seconds * 100).await.of("a") / seconds;
    assert!(share_of_a(3600).await >= 50);
    a.takes(ms(500));
    share_of_a(20).await;
    assert!(share_of_a(10).await < 20);
    a.takes(ms(10));
    share_of_a(110).await;
    assert!(share_of_a(10).await >= 50);
}

#[tokio::test(start_paused = true)]
async fn sticky_calls_stay_until_their_provider_fails() {
    let fleet = nodes::<3>();
    let failover = Failover::new().repeatable(|job: &Job| job.safe);
    let cluster = builder()
        .balance(Sticky::new(RoundRobin::new()))
        .failover(failover)
        .list(entries(&fleet))
        .unwrap();
    assert_eq!(in_turn(&cluster, 50).await.of("a"), 50);
    cluster
        .handle()
        .insert("0", Node::new(0).link())
        .await
        .unwrap();
    assert_eq!(in_turn(&cluster, 50).await.of("a"), 50);

    fleet[0].set(Mode::Failing(Fault::Broken));
    let next = call(&cluster, safe()).await.unwrap();
    fleet[0].set(Mode::Healthy);
    assert_ne!(next, "a");
    assert_eq!(in_turn(&cluster, 50).await.of(&next), 50);
}

#[tokio::test(start_paused = true)]
async fn a_faulty_strategy_cannot_reach_a_drained_provider_or_break_the_cluster() {
    struct Faulty;
    impl LoadBalance<Job> for Faulty {
        fn pick(&self, job: &Job, _: &Candidates<'_>) -> Option<Pick> {
            match job.id {
                0 => Some(Pick::Only(0)),
                1 => Some(Pick::Prefer(usize::MAX)),
                2 => None,
                _ => quiet_panic(),
            }
        }
    }
    let cluster = builder()
        .balance(Faulty)
        .list(weighted(&nodes::<2>(), &[0, 1]))
        .unwrap();
    let served: Tally = replies(&cluster, [3, 0, 1, 2].map(|id| Job { id, ..job() }))
        .await
        .into_iter()
        .collect();
    assert_eq!(
        ["b", "NoProvider", "Panicked"].map(|reply| served.of(reply)),
        [1, 2, 1]
    );
}

/// Takes a job's id as its route.
struct ById;

impl Router<Job> for ById {
    fn route(&self, job: &Job, route: &mut Route<'_, Job>) {
        route.apply(job.id);
    }

    fn narrow(&self, class: u64, _: &[Provider], kept: &mut ProviderSet) {
        kept.retain(|index| is_on_route(class, index));
    }
}

/// Routes 1 and 2 are halves of the fleet, and route 0 is all of it.
fn is_on_route(route: u64, index: usize) -> bool {
    route == 0 || index as u64 % 2 == route - 1
}

fn numbered(count: usize) -> Vec<Node> {
    (0..count)
        .map(|index| Node::new(format!("{index:03}")))
        .collect()
}

#[tokio::test(start_paused = true)]
async fn round_robin_over_a_large_fleet_picks_by_its_definition() {
    let fleet = numbered(120);
    let mut weights: Vec<u32> = (0..120).map(|index| [7, 3, 3][index % 3]).collect();
    let cluster = builder()
        .balance(RoundRobin::new())
        .route(ById)
        .list(weighted(&fleet, &weights))
        .unwrap();
    let mut credits = [0_i64; 120];
    for (stage, routes) in [&[0][..], &[1, 2], &[0, 0, 1], &[2], &[0], &[0]]
        .into_iter()
        .enumerate()
    {
        if stage == 5 {
            (weights[5], credits[5]) = (7, 0);
            cluster.handle().set_weight("005", 7).await.unwrap();
        }
        for &id in routes.iter().cycle().take(700) {
            let routed = || (0..120).filter(|&index| is_on_route(id, index));
            routed().for_each(|index| credits[index] += i64::from(weights[index]));
            let richest = routed().min_by_key(|&index| -credits[index]).unwrap();
            credits[richest] -= routed().map(|index| i64::from(weights[index])).sum::<i64>();
            let reply = call(&cluster, Job { id, ..job() }).await;
            assert_eq!(reply.as_ref(), Ok(&fleet[richest].name), "stage {stage}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn round_robin_over_a_large_fleet_skips_the_down_and_the_busy_and_warms_the_new() {
    let fleet = numbered(200);
    let cluster = builder()
        .balance(RoundRobin::new())
        .warm_up(secs(100))
        .list(entries(&fleet[1..]))
        .unwrap();
    in_turn(&cluster, 199).await;
    let (description, link) = fleet[0].entry();
    let update = Update::new()
        .insert(description, link)
        .set_down("001", true);
    cluster.handle().apply(update).await.unwrap();
    fleet[2].set(Mode::NotReady);
    sleep(secs(25)).await;
    let tally = in_turn(&cluster, 197 * 20 + 5).await;
    assert_eq!([tally.of("001"), tally.of("002")], [0, 0]);
    assert!((4..=6).contains(&tally.of("000")), "{tally:?}");
    assert!(
        fleet[3..]
            .iter()
            .all(|node| (19..=21).contains(&tally.of(&node.name))),
        "{tally:?}"
    );

    fleet[2..199]
        .iter()
        .chain(&fleet[..1])
        .for_each(|node| _ = node.set(Mode::NotReady));
    assert_eq!(in_turn(&cluster, 50).await.of("199"), 50);
}
