//! What shared limits promise while the store is well.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::{Duration, Instant, SystemTime};

use futures_util::future::join_all;
use tower::{Layer, ServiceExt, service_fn};
use tower_cluster::config::{Config, Format};
use tower_cluster::limit::shared::{Shareable, Shared, Store};
use tower_cluster::limit::{
    FixedWindow, LeakyBucket, LimitLayer, Quota, SlidingWindow, Throttle, TokenBucket,
};
use tower_cluster::{Cluster, Refusal};

use crate::process::{Process, this_test_as};
use crate::server::*;

/// Each algorithm at `count` for each `period`, with how many pass at once.
pub fn algorithms(store: &Store, count: u32, period: Duration) -> [(Shared, u32); 5] {
    [
        (
            TokenBucket::new(count, period).shared(store, "limit"),
            count,
        ),
        (
            FixedWindow::new(count, period).shared(store, "limit"),
            count,
        ),
        (
            SlidingWindow::new(count, period).shared(store, "limit"),
            count,
        ),
        (
            SlidingWindow::new(count, period)
                .buckets(5)
                .shared(store, "limit"),
            count,
        ),
        (LeakyBucket::new(count, period).shared(store, "limit"), 1),
    ]
}

const MINUTE: Duration = ms(60_000);

#[tokio::test]
#[ignore = "needs redis-server"]
async fn small_quotas_are_exact_across_clients_and_a_refused_flood_sends_no_flood() {
    let redis = Redis::start();
    let stores = [redis.store().await, redis.store().await];
    for ((first, at_once), (second, _)) in algorithms(&stores[0], 5, MINUTE)
        .into_iter()
        .zip(algorithms(&stores[1], 5, MINUTE))
    {
        let clients = [refusing(first), refusing(second)];
        assert!(clients[0].check(1).is_ok());
        let grants = join_all(
            clients
                .iter()
                .cycle()
                .take(40)
                .map(|client| client.acquire(1)),
        )
        .await;
        assert_eq!(
            grants.iter().filter(|grant| grant.is_ok()).count(),
            at_once as usize
        );
        assert_eq!(passing(&clients[1], b"", 5000).await, 0);
        let wait = clients[0]
            .acquire(1)
            .await
            .unwrap_err()
            .retry_after()
            .unwrap();
        assert!((ms(8000)..ms(62_000)).contains(&wait), "{wait:?}");
        assert_eq!(clients[0].acquire(6).await.unwrap_err(), Refusal::TooCostly);
    }
    assert!(stores.iter().all(|store| store.status().commands <= 20));
}

/// Released clients read and write these keys. They change only with the format's version.
#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_key_layout_is_pinned_and_users_keys_stay_data() {
    let redis = Redis::start();
    let store = redis.store().await;
    for (quota, _) in algorithms(&store, 1, MINUTE) {
        assert_eq!(passing(&refusing(quota), b"", 2).await, 1);
    }
    let once = |name| refusing(TokenBucket::per_minute(1).shared(&store, name).per_key());
    let (long, longer) = ([b'x'; 200], [b'x'; 201]);
    for (name, key) in [
        ("a", &b"b::c"[..]),
        ("a::b", b"c"),
        ("a", b"{\xff}\r\n"),
        ("a", b""),
        ("a", &long),
        ("a", &longer),
    ] {
        assert_eq!(passing(&once(name), key, 2).await, 1);
    }
    let mut keys: Vec<String> = redis.ask("KEYS *");
    keys.retain(|key| !key.contains('#'));
    keys.sort();
    let expected = [
        "bucket:a%3A%3Ab::c",
        "bucket:a::",
        "bucket:a::%7B%FF%7D%0D%0A",
        "bucket:a::b%3A%3Ac",
        "bucket:limit:",
        "pace:limit:",
        "strict-60000000000:limit:",
        "window-60000000000-1:limit:",
        "window-60000000000-5:limit:",
    ];
    assert_eq!(keys, expected.map(|rest| format!("tower-cluster:1:{rest}")));
    let fields = |key: &str| {
        redis
            .ask::<std::collections::BTreeSet<String>>(&format!("HKEYS {key}"))
            .into_iter()
            .collect::<Vec<_>>()
    };
    assert_eq!(fields(&keys[4]), ["at", "total", "used", "v"]);
    assert_eq!(fields(&keys[6]), ["0", "at", "origin", "total", "v"]);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_key_of_the_wrong_type_is_reported_and_left_alone() {
    let redis = Redis::start();
    let store = redis.store().await;
    for (name, write, read) in [
        ("text", "SET {} precious", "GET {}"),
        ("hash", "HSET {} field precious", "HGET {} field"),
    ] {
        let key = format!("tower-cluster:1:bucket:{name}:");
        redis.ask::<()>(&write.replace("{}", &key));
        let throttle = refusing(TokenBucket::per_minute(20).shared(&store, name));
        assert_eq!(
            (passing(&throttle, b"", 9).await, throttle.status().degraded),
            (2, true)
        );
        assert!(store.status().is_up && store.status().last_error.unwrap().contains("WRONGTYPE"));
        assert_eq!(
            (
                redis.ask::<String>(&read.replace("{}", &key)),
                redis.ask(&format!("TTL {key}"))
            ),
            ("precious".into(), -1)
        );
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn clients_that_disagree_share_one_count_and_each_stops_at_its_own_limit() {
    let redis = Redis::start();
    let store = redis.store().await;
    let [old, new] =
        [3, 8].map(|limit| refusing(TokenBucket::per_minute(limit).shared(&store, "rollout")));
    assert_eq!(
        (
            passing(&old, b"", 9).await,
            passing(&new, b"", 9).await,
            passing(&old, b"", 9).await
        ),
        (3, 5, 0)
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_shared_limit_works_as_a_layer_and_for_each_provider_from_a_file() {
    let redis = Redis::start();
    let answer = service_fn(|_: http::Request<()>| {
        std::future::ready(Ok::<_, std::convert::Infallible>(()))
    });
    let layered = LimitLayer::new(refusing(
        TokenBucket::per_minute(2).shared(&redis.store().await, "layer"),
    ))
    .unwrap()
    .layer(answer);
    let replies = join_all((0..5).map(|_| layered.clone().oneshot(http::Request::default()))).await;
    assert_eq!(replies.iter().filter(|reply| reply.is_ok()).count(), 2);

    let text = format!(
        "providers = ['a', 'b', 'c']\nredis = {{ url = '{}', timeout = '5s' }}\nlimits = {{ max_wait = '0s', each = {{ rate = '4/min', shared = 'each' }} }}",
        redis.url()
    );
    let config = Config::parse(&text, Format::Toml).unwrap();
    assert!(
        Cluster::builder()
            .config(config.clone(), move |_| answer)
            .unwrap_err()
            .to_string()
            .contains("Config::connect")
    );
    let mut served = 0;
    for calls in [5, 20] {
        let (cluster, mut reloader) = Cluster::builder()
            .config(config.clone().connect().await.unwrap(), move |_| answer)
            .unwrap();
        reloader.reload(config.clone()).await.unwrap();
        for _ in 0..calls {
            served += usize::from(cluster.send(http::Request::default()).await.is_ok());
        }
    }
    assert_eq!(served, 12);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn client_clocks_do_not_matter() {
    let (_alone, redis) = (ALONE.lock().await, Redis::start());
    let quota = TokenBucket::per_second(2)
        .burst(4)
        .shared(&redis.store().await, "clocks");
    // A limiter knows only the time since its clock was made.
    let early = refusing(quota.clone());
    tokio::time::sleep(ms(10_000)).await;
    let (clients, start, mut granted) = ([early, refusing(quota)], Instant::now(), 0);
    for client in clients
        .iter()
        .cycle()
        .take_while(|_| start.elapsed() < ms(5000))
    {
        granted += passing(client, b"", 1).await;
        tokio::time::sleep(ms(5)).await;
    }
    assert!((13..=14).contains(&granted), "{granted}");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn expiry_is_always_right() {
    let (_alone, redis) = (ALONE.lock().await, Redis::start());
    // A decision is one script, so a client can be cut off only before it or before its answer.
    for waits_for_answer in [false, true] {
        let store = redis.store().await;
        for (quota, _) in algorithms(&store, 1, ms(300)) {
            let call = Box::pin(refusing(quota).acquire(1));
            tokio::task::yield_now().await;
            if waits_for_answer {
                call.await.ok();
            }
        }
    }
    let keys: Vec<String> = redis.ask("KEYS *");
    assert!(
        keys.len() == 5
            && keys
                .iter()
                .all(|key| (1..2400).contains(&redis.ask::<i64>(&format!("PTTL {key}"))))
    );
    tokio::time::sleep(ms(350)).await;
    let store = redis.store().await;
    for (quota, _) in algorithms(&store, 1, ms(300)) {
        assert_eq!(passing(&refusing(quota), b"", 1).await, 1);
    }
    let (mut granted, start) = (0, Instant::now());
    offer(
        &refusing(
            TokenBucket::per_second(100)
                .burst(1)
                .shared(&store, "brief"),
        ),
        2000.0,
        ms(1000),
        || granted += 1,
    )
    .await;
    assert!(
        (50..=1 + start.elapsed().as_millis() / 10).contains(&granted),
        "{granted}"
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn every_algorithm_keeps_its_bound_in_any_window_while_leasing() {
    let (_alone, redis) = (ALONE.lock().await, Redis::start());
    let stores = [redis.store().await, redis.store().await];
    for (kind, ((first, _), (second, _))) in algorithms(&stores[0], 1000, ms(500))
        .into_iter()
        .zip(algorithms(&stores[1], 1000, ms(500)))
        .enumerate()
    {
        let times = std::cell::RefCell::new(Vec::new());
        let client = async |quota| {
            // Enough callers that the leaky bucket always has one waiting.
            let throttle = Throttle::builder(quota).max_wait(ms(30)).build().unwrap();
            join_all((0..20).map(|_| {
                offer(&throttle, 100.0, ms(2400), || {
                    times.borrow_mut().push(Instant::now())
                })
            }))
            .await
        };
        let start = Instant::now();
        tokio::join!(client(first), client(second));
        let (times, seconds) = (times.into_inner(), start.elapsed().as_secs_f64());
        let peak = (0..times.len())
            .map(|from| times[from..].partition_point(|time| *time < times[from] + ms(500)))
            .max()
            .unwrap();
        // The algorithm's own bound, and one lease of 50 ms for each client.
        let bound = [2000, 2000, 1000, 2000, 1200][kind] + 2 * 100;
        assert!(
            peak <= bound && times.len() as f64 >= 0.85 * 2000.0 * seconds.min(2.4),
            "kind {kind}: peak {peak}, {} in all",
            times.len()
        );
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn leases_need_under_one_command_for_100_calls_and_exact_mode_one_each() {
    let (_alone, redis) = (ALONE.lock().await, Redis::start());
    for rate in [1_000_000, 5000] {
        let (store, mut granted) = (redis.store().await, 0);
        offer(
            &refusing(TokenBucket::per_second(rate).shared(&store, "busy")),
            10_000.0,
            ms(2000),
            || granted += 1,
        )
        .await;
        assert!(
            granted > 14_000 && store.status().commands <= 200,
            "{granted} calls, {:?}",
            store.status()
        );
        redis.ask::<()>("FLUSHALL");
    }
    let store = redis.store().await;
    assert_eq!(
        passing(
            &refusing(
                TokenBucket::per_second(10_000)
                    .shared(&store, "exact")
                    .exact()
            ),
            b"",
            100
        )
        .await,
        100
    );
    assert_eq!(
        (
            store.status().commands,
            redis.ask("HGET tower-cluster:1:bucket:exact: total")
        ),
        (100, 100)
    );
}

fn micros_now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_micros() as u64
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn eight_processes_with_skewed_demand_use_the_quota_and_never_exceed_it() {
    const RATE: u32 = 10_000;
    const BURST: u32 = 1000;
    if let Ok(role) = std::env::var("CHILD") {
        let [url, rate, millis] = role.split(' ').collect::<Vec<_>>()[..] else {
            panic!()
        };
        let store = Store::single(url).timeout(PATIENT).connect().await.unwrap();
        let throttle = refusing(
            TokenBucket::per_second(RATE)
                .burst(BURST)
                .shared(&store, "fleet"),
        );
        return offer(
            &throttle,
            rate.parse().unwrap(),
            ms(millis.parse().unwrap()),
            || println!("\n{}", micros_now()),
        )
        .await;
    }
    let (_alone, redis) = (ALONE.lock().await, Redis::start());
    // Each prints when its permits pass, so that one which is killed has still reported.
    let join = |rate: u32, millis: u32| {
        let mut process = Process(
            this_test_as(&format!("{} {rate} {millis}", redis.url()))
                .stdout(Stdio::piped())
                .spawn()
                .unwrap(),
        );
        let lines = BufReader::new(process.0.stdout.take().unwrap()).lines();
        (
            process,
            std::thread::spawn(|| {
                lines
                    .filter_map(|line| line.unwrap().parse::<u64>().ok())
                    .collect::<Vec<_>>()
            }),
        )
    };
    // 15,000 a second between them, 70% of it from the first. The last leaves early.
    let demands = [(10_500, 10_500)]
        .into_iter()
        .chain([(643, 10_500); 6])
        .chain([(643, 4000)]);
    let mut clients: Vec<_> = demands.map(|(rate, millis)| join(rate, millis)).collect();
    tokio::time::sleep(ms(5000)).await;
    clients[1].0.signal("KILL");
    clients.push(join(1300, 5500));
    let mut times: Vec<_> = clients
        .into_iter()
        .flat_map(|(_process, reader)| reader.join().unwrap())
        .collect();
    times.sort_unstable();
    // The first permit was granted a moment before it was used.
    let start = times[0] - 5000;
    for (count, time) in (1_u64..).zip(&times) {
        assert!(
            count <= u64::from(BURST) + (time - start) * u64::from(RATE) / 1_000_000,
            "{count} by {} µs",
            time - start
        );
    }
    let in_ten_seconds = times.partition_point(|&time| time < start + 10_000_000);
    println!("{in_ten_seconds} permits in 10 s");
    assert!(in_ten_seconds >= 95_000);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_reload_moves_to_another_redis_only_if_that_answers() {
    let (_alone, first, second) = (ALONE.lock().await, Redis::start(), Redis::start());
    let file = |url: String| {
        let text = format!(
            "providers = ['a']\nredis = {{ url = '{url}', timeout = '5s' }}\nlimits.all = {{ rate = '3/h', shared = 'all', exact = true }}"
        );
        Config::parse(&text, Format::Toml).unwrap()
    };
    let answer = tower::service_fn(async |_: http::Request<()>| Ok::<_, std::io::Error>(()));
    let (cluster, mut reloader) = Cluster::builder()
        .config(file(first.url()).connect().await.unwrap(), move |_| answer)
        .unwrap();
    let send = async || cluster.send(http::Request::default()).await.unwrap();
    let dead = format!("redis://:hunter2@{}", crate::process::free_address());
    let error = reloader.reload(file(dead)).await.unwrap_err();
    assert!(!format!("{error:?}").contains("hunter2"));
    let keys = || [&first, &second].map(|redis| redis.ask::<usize>("DBSIZE") > 0);
    send().await;
    assert_eq!(keys(), [true, false]);
    reloader.reload(file(second.url())).await.unwrap();
    send().await;
    assert_eq!(keys(), [true, true]);
}
