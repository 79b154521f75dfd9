//! Routers, by themselves and with strategies, limits and retries.

use futures_util::FutureExt;
use proptest::prelude::*;
use tower::Service;
use tower_cluster::balance::{ConsistentHash, Ring, RoundRobin};
use tower_cluster::limit::{Concurrency, TokenBucket};
use tower_cluster::route::{
    Condition, Conditions, Invocation, ProviderSet, Route, Router, Split, Tags, Term, Tiers, Zones,
};
use tower_cluster::{Failover, Hedge, Provider, Update};

use crate::footprint::{allocations, echoes};
use crate::rig::*;

fn tags() -> Tags<Job> {
    Tags::new(|job: &Job| job.attachment("tag").into())
}

fn zoned(fleet: &[Node], zones: &[&str]) -> Vec<(tower_cluster::Description, Link)> {
    fleet
        .iter()
        .zip(zones)
        .map(|(node, zone)| node.described(|d| d.zone(*zone)))
        .collect()
}

#[tokio::test(start_paused = true)]
async fn tags_isolate_and_fall_back() {
    let [a, b, c] = nodes();
    let providers = [
        a.described(|d| d.tag("red")),
        b.described(|d| d.tag("blue")),
        c.entry(),
    ];
    let rule = || tags().group("red", |provider| provider.name() == "a");
    let cluster = builder().route(rule()).list(providers).unwrap();
    for (job, expected) in [
        (job(), "c"),
        (with("tag", "red"), "a"),
        (with("tag", "red|x"), "a"),
        (with("tag", "blue"), "b"),
        (with("tag", "green"), "c"),
    ] {
        assert_eq!(repeated(&cluster, job, 100).await.of(expected), 100);
    }
    cluster
        .handle()
        .apply(Update::new().no_routes().route(rule().force(true)))
        .await
        .unwrap();
    assert_eq!(
        timed(call(&cluster, with("tag", "green"))).await,
        (Err(Error::NoRoute), ms(0))
    );
}

#[tokio::test(start_paused = true)]
async fn rule_flags_and_empty_results() {
    let rule: Condition = "method = get => zone = east".parse().unwrap();
    let run = async |first_zone, force, enabled| {
        let router = Conditions::new([rule.clone().force(force).enabled(enabled)]);
        let cluster = builder()
            .balance(RoundRobin::new())
            .route(router)
            .list(zoned(&nodes::<3>(), &[first_zone, "west", "west"]))
            .unwrap();
        let served = repeated(&cluster, calling("get"), 99).await;
        (served.of("a"), served.of("NoRoute"))
    };
    assert_eq!(
        [
            run("east", false, true).await,
            run("east", true, true).await
        ],
        [(99, 0); 2]
    );
    assert_eq!(
        [
            run("east", true, false).await,
            run("north", false, true).await
        ],
        [(33, 0); 2]
    );
    assert_eq!(run("north", true, true).await, (0, 99));
}

#[tokio::test(start_paused = true)]
async fn absent_attribute_is_not_equal() {
    let to = |name| [Term::param("address").is(name)];
    let typed = Condition::when([Term::attachment("env").is("canary")])
        .then(to("a"))
        .otherwise(to("b"));
    let cluster = builder()
        .route(Conditions::new([typed]))
        .list(entries(&nodes::<2>()))
        .unwrap();
    assert_eq!(
        (
            repeated(&cluster, job(), 100).await.of("b"),
            repeated(&cluster, with("env", "canary"), 100).await.of("a")
        ),
        (100, 100)
    );

    let parsed = Conditions::parse(["attachments[env] != canary => address = b"]).unwrap();
    cluster
        .handle()
        .apply(Update::new().no_routes().route(parsed))
        .await
        .unwrap();
    assert!(cluster.explain(&job()).to_string().ends_with(
        "\nskipped condition `attachments[env] != canary => address = b`: \
         `attachments[env]` has no value, and even `!=` needs one\na: kept\nb: kept\n"
    ));
}

#[tokio::test(start_paused = true)]
async fn explain_names_the_rule_that_dropped_each_provider_and_sends_nothing() {
    let fleet @ [a, b, c, d] = &nodes();
    let providers = [
        a.described(|d| d.tag("red")),
        b.entry(),
        c.described(|d| d.zone("east")),
        d.weighing(0),
    ];
    let cluster = builder()
        .route(tags())
        .route(Conditions::parse(["=> zone = east"]).unwrap())
        .list(providers)
        .unwrap();
    let explanation = cluster.explain(&job());
    let dropped_by: Vec<_> = explanation
        .providers
        .iter()
        .map(|(_, rule)| rule.as_deref().map(|rule| &rule[..8]))
        .collect();
    assert_eq!(
        dropped_by,
        [Some("untagged"), Some("conditio"), None, Some("weight 0")]
    );
    assert_eq!(
        (
            explanation.kept().collect::<Vec<_>>(),
            fleet.iter().map(Node::calls).sum()
        ),
        (vec!["c"], 0)
    );
}

#[tokio::test(start_paused = true)]
async fn no_retry_spill_hedge_or_wait_leaves_the_routed_set() {
    for (name, builder) in strategies() {
        let fleet = nodes::<6>();
        fleet[..2]
            .iter()
            .for_each(|node| _ = node.takes(ms(50)).set(Mode::Failing(Fault::Refused)));
        let failover = Failover::new()
            .retries(5)
            .budget(None)
            .repeatable(|_| true)
            .hedge(Hedge::after(ms(1)));
        let routed = builder
            .route(Conditions::parse(["=> zone = east"]).unwrap())
            .failover(failover);
        let cluster = routed
            .limit_each(TokenBucket::per_second(20))
            .list(zoned(&fleet, &["east", "east", "w", "w", "w", "w"]))
            .unwrap();
        paced(&cluster, ms(10), 300).await;
        assert_eq!(
            fleet.each_ref().map(|node| node.calls() > 0),
            [true, true, false, false, false, false],
            "{name}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn calls_stay_in_their_zone_until_it_gives_out() {
    let fleet = nodes::<6>();
    let cluster = builder()
        .route(Zones::prefer("home"))
        .list(zoned(
            &fleet,
            &["home", "home", "home", "home", "far", "far"],
        ))
        .unwrap();
    for (down, expected) in [("", 0), ("a", 0), ("b", 0), ("c", 0), ("d", 2000)] {
        cluster
            .handle()
            .apply(Update::new().set_down(down, true))
            .await
            .ok();
        let served = in_turn(&cluster, 2000).await;
        assert_eq!(served.of("e") + served.of("f"), expected);
    }
    let limited = builder()
        .route(Zones::prefer("home"))
        .limit_each(TokenBucket::per_minute(10))
        .max_wait(ms(0));
    let cluster = limited
        .list(zoned(&fleet, &["home", "far", "far"]))
        .unwrap();
    assert_eq!(in_turn(&cluster, 10).await.of("a"), 10);
    assert_eq!(in_turn(&cluster, 21).await.of("Limited"), 1);
}

#[tokio::test(start_paused = true)]
async fn tiers_spill_in_order_as_their_quotas_are_spent() {
    let fleet = nodes::<22>();
    let tier = |index: usize| [[0, 1][index % 2], 7][usize::from(index > 19)];
    let providers =
        (fleet.iter().enumerate()).map(|(at, node)| node.described(|d| d.tier(tier(at))));
    let cluster = builder()
        .route(Tiers::new())
        .limit_each(TokenBucket::per_minute(10))
        .list(providers)
        .unwrap();
    let tier_of = |reply: Reply| {
        reply
            .ok()
            .map(|name| tier(usize::from(name.as_bytes()[0] - b'a')))
    };
    let served: Vec<_> = replies(&cluster, vec![job(); 221])
        .await
        .into_iter()
        .map(tier_of)
        .collect();
    let expected = [
        vec![Some(0); 100],
        vec![Some(1); 100],
        vec![Some(7); 20],
        vec![None],
    ];
    assert_eq!(served, expected.concat());
}

fn canary(weight: u32) -> Split<Job> {
    Split::new()
        .group(weight, |provider| provider.zone() == Some("canary"))
        .group(100 - weight, |_| true)
}

#[tokio::test(start_paused = true)]
async fn a_split_holds_whatever_the_groups_sizes_and_load() {
    let fleet @ [main, ..] = &nodes::<6>();
    let split = builder()
        .route(canary(5))
        .limit_each(TokenBucket::per_second(300).burst(1));
    let cluster = split
        .list(zoned(
            fleet,
            &["main", "canary", "canary", "canary", "canary", "canary"],
        ))
        .unwrap();
    paced(&cluster, ms(1), 10_000).await;
    let to_canary: usize = fleet[1..].iter().map(Node::calls).sum();
    assert!(
        to_canary.abs_diff(500) < 70 && main.calls() < 3200,
        "{to_canary}"
    );
    cluster
        .handle()
        .apply(Update::new().set_down("a", true).no_limits())
        .await
        .unwrap();
    assert!(
        replies(&cluster, vec![job(); 100])
            .await
            .iter()
            .all(Result::is_ok)
    );
}

#[tokio::test(start_paused = true)]
async fn a_growing_canary_keeps_its_keys() {
    let in_canary = async |weight| {
        let router = canary(weight).stable_by(|job| job.key.as_ref().into());
        let cluster = builder()
            .seed(weight.into())
            .route(router)
            .list(zoned(&nodes::<2>(), &["canary", "main"]))
            .unwrap();
        let replies = replies(&cluster, (0..4000).map(keyed)).await;
        (0..4000)
            .filter(|&key| replies[key].as_deref() == Ok("a"))
            .collect::<std::collections::BTreeSet<_>>()
    };
    let (small, large) = (in_canary(5).await, in_canary(20).await);
    assert!(
        small.is_subset(&large) && small.len().abs_diff(200) < 40 && large.len().abs_diff(800) < 80
    );
}

/// Building a ring allocates, so calls that allocate nothing build none.
#[tokio::test(start_paused = true)]
async fn routing_does_not_rebuild_the_ring() {
    let by_parity =
        Tags::new(|key: &u64| if key.is_multiple_of(2) { "few" } else { "many" }.into());
    let hashed = tower_cluster::Cluster::builder()
        .route(by_parity)
        .balance(ConsistentHash::new(|key: &u64| (*key).into()));
    let cluster = hashed
        .list(echoes(300, |n, provider| {
            provider.tag(if n < 5 { "few" } else { "many" })
        }))
        .unwrap();
    assert_eq!(
        (0..10).map(|_| allocations(cluster.clone())).sum::<u64>(),
        0
    );
}

#[tokio::test(start_paused = true)]
async fn the_cache_stays_bounded_and_right_whatever_classes_calls_fall_in() {
    struct EveryCallItsOwn;
    impl Router<u64> for EveryCallItsOwn {
        fn route(&self, request: &u64, route: &mut Route<'_, u64>) {
            route.apply(*request);
        }

        fn narrow(&self, class: u64, _: &[Provider], kept: &mut ProviderSet) {
            kept.retain(|index| index as u64 == class % 4);
        }
    }
    let mut cluster = tower_cluster::Cluster::builder()
        .route(EveryCallItsOwn)
        .list(echoes(4, |_, plain| plain))
        .unwrap();
    let mut held = |keys: std::ops::Range<u64>| {
        allocation_counter::measure(|| {
            keys.for_each(|key| assert_eq!(cluster.call(key).now_or_never(), Some(Ok(key))))
        })
        .bytes_current
    };
    assert!(held(0..20_000) < 1 << 20 && held(20_000..40_000) < 1 << 10);
    assert!(
        cluster
            .status()
            .providers
            .iter()
            .all(|provider| provider.sent == 10_000)
    );
}

#[test]
fn a_wrong_condition_is_rejected_with_its_place() {
    let error = "method = get => zone == east"
        .parse::<Condition>()
        .unwrap_err()
        .to_string();
    assert_eq!(
        error,
        r#"in the condition "method = get => zone == east", expected a value at character 23"#
    );
    for wrong in [
        "a ! = b",
        "a = b c = d",
        "a = b &",
        "a",
        "a = b => c = d => e",
        "a = $b => c = d",
        "=> arguments[0] = 1",
        "a = x~9",
        "a = *b*",
        "a = b\0",
    ] {
        assert!(wrong.parse::<Condition>().is_err(), "{wrong}");
    }
}

fn rule_text() -> impl Strategy<Value = String> {
    let key = "(consumer\\.|provider\\.)?(methods?|zone|true|false|é|arguments\\[[0-9]{1,2}\\]|attachments\\[[a.\\]]{0,3}\\])";
    let value = "([a>é]{1,2}|[ab]?\\*[ab]?|[0-9]{0,2}~[0-9]{1,2}|\\$[a*]{0,2})";
    let term = format!("{key} ?!?= ?{value}( ?, ?{value}){{0,2}}");
    let side = format!("(|true|false|{term}( ?& ?{term}){{0,2}})");
    prop::string::string_regex(&format!("({side} ?=> ?)?{side}")).unwrap()
}

proptest! {
    #![proptest_config(cases(2000))]

    #[test]
    fn the_parser_never_panics_and_reads_back_what_it_prints(text in prop_oneof![4 => rule_text(), 1 => "[a=>!&, *~$\\[\\]1é]{0,20}", 1 => ".{0,30}"]) {
        if let Ok(rule) = text.parse::<Condition>() {
            prop_assert_eq!(rule.to_string().parse(), Ok(rule));
        }
    }
}

proptest! {
    #![proptest_config(cases(24))]

    #[test]
    fn a_routed_key_goes_where_a_ring_of_the_routed_providers_sends_it(
        providers in prop::collection::vec((prop_oneof![Just(100), 1..300_u32], 0..100_u32), 1..120),
        cut in prop_oneof![0..6_u32, 0..100_u32],
    ) {
        on_paused_time(async {
            let entry = |(n, &(weight, rank)): (usize, &(u32, u32))| Node::new(n).described(|d| d.weight(weight).param("rank", rank.to_string()));
            let router = Conditions::new([Condition::when([]).then([Term::param("rank").between(0..=cut.into())]).force(true)]);
            let cluster = builder().route(router).balance(by_key()).list(providers.iter().enumerate().map(entry)).unwrap();
            let routed = providers.iter().enumerate().filter(|(_, (_, rank))| *rank <= cut);
            let ring = Ring::new(routed.map(|(n, (weight, _))| (n.to_string(), *weight))).unwrap();
            for key in (0..200).map(|key| key.to_string()) {
                assert_eq!(call(&cluster, keyed(&key)).await.ok().as_deref(), ring.owner(&key));
            }
        });
    }
}

#[tokio::test(start_paused = true)]
async fn a_catch_all_listed_first_leaves_the_canary_its_share() {
    let split = Split::new()
        .group(95, |_| true)
        .group(5, |provider| provider.zone() == Some("canary"));
    let fleet @ [canary, _] = &nodes::<2>();
    let providers = zoned(fleet, &["canary", "main"]);
    let cluster = builder().route(split).list(providers).unwrap();
    paced(&cluster, ms(1), 4000).await;
    assert!(canary.calls().abs_diff(200) < 45, "{}", canary.calls());
}

#[tokio::test(start_paused = true)]
async fn a_line_for_one_tag_holds_up_no_other_tag() {
    let [slow, fast] = nodes();
    let providers = [
        slow.takes(ms(400))
            .described(|provider| provider.tag("slow")),
        fast.takes(ms(10))
            .described(|provider| provider.tag("fast")),
    ];
    let one_at_a_time = builder().route(tags()).limit_each(Concurrency::new(1));
    let cluster = one_at_a_time.list(providers).unwrap();
    let _stuck = [(); 2].map(|()| tokio::spawn(call(&cluster, with("tag", "slow"))));
    let pair = [(); 2].map(|()| call(&cluster, with("tag", "fast")));
    let (replies, took) = timed(futures_util::future::join_all(pair)).await;
    assert!(
        replies.iter().all(Result::is_ok) && took < ms(25),
        "{took:?}"
    );
}
