//! The ring's promises, by itself and inside a cluster.

use std::collections::BTreeMap;
use std::time::SystemTime;

use proptest::prelude::*;
use tower_cluster::Update;
use tower_cluster::balance::{Ring, RingLayout};
use tower_cluster::limit::TokenBucket;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::rig::*;

fn owners(ring: &Ring, keys: u64) -> Vec<Option<String>> {
    (0..keys)
        .map(|key| ring.owner(key).map(str::to_owned))
        .collect()
}

/// The placement as the manual states it, with no table and no shortcut.
fn owner_by_definition(
    members: &BTreeMap<String, u32>,
    nodes: u32,
    probes: usize,
    key: u64,
) -> Option<&str> {
    let step = |hash: &u64| Some(hash.wrapping_mul(0xd134_2543_de82_ef95));
    let probes: Vec<_> = std::iter::successors(Some(xxh3_64(&key.to_le_bytes())), step)
        .take(probes)
        .collect();
    let distance = |name: &str| {
        let points =
            (0..nodes).map(|node| xxh3_64_with_seed(&node.to_le_bytes(), xxh3_64(name.as_bytes())));
        let gaps = points.flat_map(|point| {
            probes
                .iter()
                .map(move |probe| ((point >> 32) as u32).wrapping_sub((probe >> 32) as u32))
        });
        u64::from(gaps.min().unwrap())
    };
    let scored = members
        .iter()
        .filter(|(_, weight)| **weight > 0)
        .map(|(name, &weight)| (name, distance(name), u64::from(weight)));
    scored
        .min_by(|x, y| (x.1 * y.2).cmp(&(y.1 * x.2)))
        .map(|(name, ..)| name.as_str())
}

fn weight() -> impl Strategy<Value = u32> {
    prop_oneof![6 => Just(100), 3 => 0..400_u32, 1 => any::<u32>()]
}

fn fleet() -> impl Strategy<Value = BTreeMap<String, u32>> {
    let even = prop::collection::btree_map("[a-f]{1,2}", Just(100), 0..40);
    prop_oneof![
        even,
        prop::collection::btree_map("[a-f]{1,2}", weight(), 0..20)
    ]
}

proptest! {
    #![proptest_config(cases(48))]

    #[test]
    fn churn_moves_only_the_keys_that_it_must(
        mut members in fleet(),
        changes in prop::collection::vec(("[a-f]{1,2}", prop::option::of(weight())), 1..8),
        probes in prop_oneof![Just(1), Just(3)],
    ) {
        const KEYS: u64 = 2000;
        let layout = RingLayout::new().probes(probes);
        let mut ring = layout.build(members.clone()).unwrap();
        for (name, weight) in changes {
            let share = |members: &BTreeMap<String, u32>| {
                let total: f64 = members.values().copied().map(f64::from).sum();
                members.get(&name).map_or(0.0, |&weight| f64::from(weight) / total.max(1.0))
            };
            let (before, share_before) = (owners(&ring, KEYS), share(&members));
            match weight {
                Some(weight) => _ = (ring.insert(&name, weight), members.insert(name.clone(), weight)),
                None => prop_assert_eq!(ring.remove(&name), members.remove(&name).is_some()),
            }
            let (after, growth) = (owners(&ring, KEYS), share(&members) - share_before);
            let moves: Vec<_> = before.iter().zip(&after).filter(|(from, to)| from != to).collect();
            for (from, to) in &moves {
                let changed = if growth > 0.0 { to } else { from };
                prop_assert_eq!(changed.as_ref(), Some(&name));
            }
            let moved = moves.len() as f64 / KEYS as f64;
            prop_assert!((moved - growth.abs()).abs() <= 0.3 * growth.abs() + 0.02, "{moved} for {growth}");
            prop_assert_eq!(after, owners(&layout.build(members.clone().into_iter().rev()).unwrap(), KEYS));
        }
    }

    #[test]
    fn placement_follows_its_definition_after_any_history(
        mut members in fleet(),
        changes in prop::collection::vec(("[a-f]{1,2}", prop_oneof![Just(0), Just(100)]), 0..40),
        (nodes, probes) in (1..30_u32, 1..6_u32),
    ) {
        let mut ring = RingLayout::new().virtual_nodes(nodes).probes(probes).build(members.clone()).unwrap();
        for (name, weight) in changes {
            ring.insert(&name, weight).unwrap();
            members.insert(name, weight);
        }
        let half: BTreeMap<_, _> = members.clone().into_iter().step_by(2).collect();
        for key in 0..200 {
            prop_assert_eq!(ring.owner(key), owner_by_definition(&members, nodes, probes as usize, key));
            let among_half = ring.owner_where(key, |name| half.contains_key(name));
            prop_assert_eq!(among_half, owner_by_definition(&half, nodes, probes as usize, key));
        }
        prop_assert_eq!(ring.points().count(), members.values().filter(|&&weight| weight > 0).count() * nodes as usize);
    }
}

/// Users' caches rely on these answers. They never change.
#[test]
fn placement_is_pinned() {
    let fingerprint = |ring: &Ring| {
        let owners: String = (0..10_000)
            .map(|user| ring.owner(format!("user:{user}")).unwrap())
            .collect();
        (owners[..24].to_owned(), xxh3_64(owners.as_bytes()))
    };
    let (even, weighted) = (
        [("a", 100), ("b", 100), ("c", 100)],
        [("a", 5), ("b", 3), ("c", 2)],
    );
    let rings = [
        Ring::new(even),
        Ring::new(weighted),
        RingLayout::new().probes(1).build(even),
    ]
    .map(Result::unwrap);
    let pinned = [
        ("ccabaacbbccacaacaacaaccc", 7938135448550269412),
        ("ccabaacbbacaaaacaacaacbc", 15017265149900344647),
        ("bbcbbccbbbcbaabccbcaabbc", 12678115123336286257),
    ];
    assert_eq!(
        rings.each_ref().map(fingerprint),
        pinned.map(|(start, hash)| (start.to_owned(), hash))
    );
    assert_eq!(
        fingerprint(&Ring::new([("a", 500), ("b", 300), ("c", 200)]).unwrap()),
        fingerprint(&rings[1])
    );
}

async fn placement(cluster: &Cluster) -> Vec<String> {
    replies(cluster, (0..10_000).map(keyed))
        .await
        .into_iter()
        .map(Result::unwrap)
        .collect()
}

#[tokio::test(start_paused = true)]
async fn only_necessary_keys_move() {
    for probes in [1, 3] {
        let fleet @ [.., d, e] = &nodes::<5>();
        let strategy = by_key().layout(RingLayout::new().probes(probes));
        let cluster = builder()
            .balance(strategy)
            .list(entries(&fleet[..4]))
            .unwrap();
        let (handle, original) = (cluster.handle(), placement(&cluster).await);

        handle
            .apply(Update::new().set_down("d", true))
            .await
            .unwrap();
        let while_down = placement(&cluster).await;
        handle.remove("d").await.unwrap();
        assert_eq!(placement(&cluster).await, while_down);
        assert!(
            original
                .iter()
                .zip(&while_down)
                .all(|(was, is)| (was == is) != (was == "d"))
        );

        let (restarted, link) = d.described(|description| description.started(SystemTime::now()));
        handle.insert(restarted, link).await.unwrap();
        assert_eq!(placement(&cluster).await, original);

        handle.insert("e", e.link()).await.unwrap();
        let moved: Vec<_> = placement(&cluster)
            .await
            .into_iter()
            .zip(original)
            .filter(|(is, was)| is != was)
            .collect();
        assert!(
            moved.iter().all(|(is, _)| is == "e") && moved.len().abs_diff(2000) < 400,
            "{}",
            moved.len()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_cluster_and_a_ring_agree_and_keyless_calls_spread() {
    let cluster = builder()
        .balance(by_key())
        .list(entries(&nodes::<3>()))
        .unwrap();
    let ring = Ring::new([("a", 1), ("b", 1), ("c", 1)]).unwrap();
    assert!(
        placement(&cluster)
            .await
            .iter()
            .zip(0..)
            .all(|(owner, key)| ring.owner(key.to_string()) == Some(owner))
    );
    let served: Tally = replies(&cluster, vec![job(); 900])
        .await
        .into_iter()
        .collect();
    assert!(["a", "b", "c"].iter().all(|name| served.of(name) > 250));
}

#[tokio::test(start_paused = true)]
async fn ring_walk_ends() {
    for (strategy, providers) in [
        (by_key(), 1),
        (by_key().spill(), 3),
        (by_key().bounded_load(1.25), 3),
    ] {
        let limited = builder()
            .balance(strategy)
            .limit_each(TokenBucket::per_minute(10_000))
            .max_wait(ms(0));
        let cluster = limited.list(entries(&nodes::<3>())).unwrap();
        let served: Tally = replies(&cluster, std::iter::repeat_n(keyed("hot"), 100_000))
            .await
            .into_iter()
            .collect();
        assert_eq!(served.of("Limited"), 100_000 - 10_000 * providers);
    }
}

#[tokio::test(start_paused = true)]
async fn a_saturated_hot_key_delays_no_cold_key() {
    let limited = builder()
        .balance(by_key())
        .limit_each(TokenBucket::per_second(100).burst(1));
    let cluster = limited
        .max_waiting(40)
        .list(entries(&nodes::<4>()))
        .unwrap();
    let ring = Ring::new(["a", "b", "c", "d"].map(|name| (name, 1))).unwrap();
    let hot: Vec<_> = (0..1000).map(|_| call(&cluster, keyed("hot"))).collect();
    assert_eq!(cluster.status().waiting, 40);
    let cold = (0..)
        .map(|key| key.to_string())
        .find(|key| ring.owner(key) != ring.owner("hot"))
        .unwrap();
    assert_eq!(timed(call(&cluster, keyed(&cold))).await.1, ms(0));
    assert_eq!(
        timed(call(&cluster, keyed(&cold))).await,
        (Ok(ring.owner(&cold).unwrap().to_owned()), ms(10))
    );
    let hot: Tally = futures_util::future::join_all(hot)
        .await
        .into_iter()
        .collect();
    assert_eq!(
        (hot.of(ring.owner("hot").unwrap()), hot.of("Limited")),
        (41, 959)
    );
}

#[tokio::test(start_paused = true)]
async fn a_call_waits_for_an_owner_that_is_not_ready_and_moves_if_it_leaves() {
    let fleet = nodes::<2>();
    let cluster = builder().balance(by_key()).list(entries(&fleet)).unwrap();
    let owner = call(&cluster, keyed("k")).await.unwrap();
    let node = fleet.iter().find(|node| node.name == owner).unwrap();

    node.set(Mode::NotReady);
    assert_eq!(
        timed(call(&cluster, keyed("k"))).await,
        (Err(Error::Busy), ms(500))
    );
    let waiting = call(&cluster, keyed("k"));
    node.set(Mode::Healthy);
    assert_eq!(timed(waiting).await, (Ok(owner.clone()), ms(0)));

    node.set(Mode::NotReady);
    let waiting = call(&cluster, keyed("k"));
    cluster.handle().remove(&owner).await.unwrap();
    assert_ne!(waiting.await.unwrap(), owner);
}

#[tokio::test(start_paused = true)]
async fn a_bounded_load_spills_a_hot_key_at_its_factor() {
    let fleet = nodes::<10>();
    let cluster = builder()
        .balance(by_key().bounded_load(1.5))
        .list(entries(&fleet))
        .unwrap();
    let _held: Vec<_> = (0..200).map(|_| call(&cluster, keyed("hot"))).collect();
    assert_eq!(fleet.iter().map(Node::calls).max(), Some(30));
    assert_eq!(fleet.iter().filter(|node| node.calls() > 0).count(), 7);
}

#[test]
fn a_large_rings_table_agrees_with_its_points_through_churn() {
    let mut ring = Ring::new((0..300).map(|member| (member.to_string(), 100))).unwrap();
    for step in 0..60 {
        ring.insert(&format!("{step}+"), 100).unwrap();
        assert!(step % 2 == 0 || ring.remove(&step.to_string()));
        for key in step * 300..(step + 1) * 300_u64 {
            assert_eq!(ring.owner(key), ring.owner_where(key, |_| true));
        }
    }
    assert!(
        ring.points()
            .eq(Ring::new(ring.members()).unwrap().points())
    );
}

/// In Dubbo's layout, a member's name and a 0 hash to its first point.
#[cfg(feature = "dubbo")]
#[test]
fn a_key_that_lands_on_a_point_belongs_to_it() {
    for members in [2, 200] {
        let ring = RingLayout::dubbo()
            .build((0..members).map(|member| (format!("{member}:80"), 1)))
            .unwrap();
        for (name, _) in ring.members() {
            let key = format!("{name}0");
            assert_eq!(
                [ring.owner(&key), ring.owner_where(&key, |_| true)],
                [Some(name); 2]
            );
        }
    }
}

#[test]
fn a_lookup_tests_few_members_whatever_the_weights() {
    for heavy in [1, 8, 100, 1_000_000] {
        let members =
            (0..1000).map(|member| (format!("{member:03}"), if member < 900 { heavy } else { 1 }));
        let ring = Ring::new(members).unwrap();
        let tests_a_key = |least: &str| {
            let tests = std::cell::Cell::new(0);
            for key in 0..100 {
                ring.owner_where(key, |name| (tests.set(tests.get() + 1), name >= least).1);
            }
            tests.get() / 100
        };
        assert!(tests_a_key("000") <= 4, "{} at {heavy}", tests_a_key("000"));
        assert!(
            tests_a_key("900").max(tests_a_key("none")) <= 4000,
            "at {heavy}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_small_route_places_keys_as_a_ring_of_its_own_members_would() {
    let (fleet, layout) = (
        (0..100).map(Node::new).collect::<Vec<_>>(),
        RingLayout::new().virtual_nodes(9).probes(2),
    );
    let few = ["3", "40", "77"];
    let route =
        tower_cluster::route::Split::new().group(1, move |provider| few.contains(&provider.name()));
    let cluster = builder()
        .route(route)
        .balance(by_key().layout(layout))
        .list(entries(&fleet))
        .unwrap();
    let ring = layout.build(few.map(|name| (name, 1))).unwrap();
    for key in (0..200).map(|key| key.to_string()) {
        assert_eq!(
            call(&cluster, keyed(&key)).await.ok().as_deref(),
            ring.owner(&key)
        );
    }
}

#[test]
fn a_ring_refuses_more_than_100_000_members() {
    let of = |size| {
        RingLayout::new()
            .virtual_nodes(1)
            .build((0..size).map(|member: u32| (member.to_string(), 1)))
    };
    assert!(of(100_001).is_err() && of(100_000).unwrap().insert("one more", 1).is_err());
}
