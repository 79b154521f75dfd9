//! The retry policy: what is retried, where and when; and gRPC service configs.

use std::convert::Infallible;

use futures_util::future::join_all;
use tokio::time::sleep;
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_cluster::balance::RoundRobin;
use tower_cluster::config::{Config, Format, ServiceConfig};
use tower_cluster::limit::{LimitLayer, Throttle, TokenBucket};
use tower_cluster::{Backoff, CallPolicy, Failover, Hedge, Outcome, RetryOn, Update, Verdict};

use crate::rig::*;

const BROKEN: Mode = Mode::Failing(Fault::Broken);

fn retrying() -> Builder {
    builder()
        .balance(RoundRobin::new())
        .failover(Failover::new().repeatable(|job: &Job| job.safe))
}

fn all<const N: usize>(fault: Fault) -> [Node; N] {
    nodes().map(|node: Node| node.set(Mode::Failing(fault)).clone())
}

/// When each attempt arrived, in milliseconds from the first.
fn arrivals(fleet: &[Node]) -> Vec<u128> {
    let of = |node: &Node| {
        node.state()
            .calls
            .iter()
            .map(|call| call.0)
            .collect::<Vec<_>>()
    };
    let mut times: Vec<_> = fleet.iter().flat_map(of).collect();
    times.sort();
    times
        .iter()
        .map(|time| (*time - times[0]).as_millis())
        .collect()
}

#[tokio::test(start_paused = true)]
async fn what_is_retried_is_apart_from_what_counts_against_health() {
    let by_status = CallPolicy::new().retry_on([RetryOn::Status(400)]);
    for (fault, method, attempts, failed) in [
        (Fault::Broken, "Get", 3, 3),
        (Fault::Full, "Get", 3, 0),
        (Fault::BadRequest, "Get", 1, 0),
        (Fault::Broken, "Find", 1, 1),
        (Fault::BadRequest, "Find", 3, 0),
    ] {
        let fleet = all::<3>(fault);
        let cluster = retrying()
            .for_methods(["Find"], by_status.clone())
            .list(entries(&fleet))
            .unwrap();
        assert_eq!(
            call(&cluster, Job { method, ..safe() }).await,
            Err(Error::Provider(fault))
        );
        let counted = cluster
            .status()
            .providers
            .iter()
            .map(|own| own.failed)
            .sum();
        assert_eq!(
            (arrivals(&fleet), counted),
            (vec![0; attempts], failed),
            "{fault} {method}"
        );
        call(&cluster, calling(method)).await.unwrap_err();
        assert_eq!(arrivals(&fleet).len(), attempts + 1);
    }
}

#[tokio::test(start_paused = true)]
async fn back_off_grows_to_its_cap_with_jitter_and_ends_at_the_deadline() {
    let mut firsts = Vec::new();
    for seed in 0..20 {
        let fleet = all::<3>(Fault::Broken);
        let backoff = Backoff::new(ms(100), ms(1000)).multiplier(3.0);
        let patient = retrying()
            .seed(seed)
            .retries(9)
            .backoff(backoff)
            .timeout(secs(3));
        let (reply, took) = timed(call(&patient.list(entries(&fleet)).unwrap(), safe())).await;
        let times = arrivals(&fleet);
        assert_eq!(
            (reply, took.as_millis()),
            (Err(Error::Provider(Fault::Broken)), times[times.len() - 1])
        );
        assert_eq!(times.len(), 5);
        for (pair, nominal) in times.windows(2).zip([100, 300, 900, 1000]) {
            assert!(
                (pair[1] - pair[0]).abs_diff(nominal) <= nominal / 5 + 1,
                "{times:?}"
            );
        }
        firsts.push(times[1]);
    }
    assert!(firsts.iter().max().unwrap() - firsts.iter().min().unwrap() > 25);
}

#[tokio::test(start_paused = true)]
async fn retry_waits_out_a_short_pause() {
    let fleet @ [a, b] = &all(Fault::ComeBackIn(1000));
    let cluster = retrying()
        .retries(5)
        .timeout(secs(5))
        .list(entries(fleet))
        .unwrap();
    let heal = async {
        (
            sleep(ms(1500)).await,
            a.set(Mode::Healthy),
            b.set(Mode::Healthy),
        )
    };
    assert!(tokio::join!(call(&cluster, safe()), heal).0.is_ok());
    assert_eq!(arrivals(fleet), [0, 0, 1000, 1000, 2000]);
}

#[tokio::test(start_paused = true)]
async fn a_call_returns_only_where_it_can_wait_for() {
    for (asks, timeout, expected) in [
        ([60_000, 1000], Some(secs(5)), vec![0, 0, 1000]),
        ([1000, 60_000], Some(secs(5)), vec![0, 0, 1000]),
        ([9000, 9000], Some(secs(5)), vec![0, 0]),
        ([9000, 9000], Some(secs(10)), vec![0, 0, 9000]),
        ([9000, 9000], None, vec![0, 0]),
        ([2000, 9000], None, vec![0, 0, 2000]),
    ] {
        let fleet = nodes::<2>();
        for (node, millis) in fleet.iter().zip(asks) {
            node.set(Mode::Failing(Fault::ComeBackIn(millis)));
        }
        let cluster = retrying().timeout(timeout).list(entries(&fleet)).unwrap();
        let ((reply, by), took) = timed(call(&cluster, safe()).attributed()).await;
        assert_eq!(Some(&took.as_millis()), expected.last());
        assert!(matches!(reply, Err(Error::Provider(Fault::ComeBackIn(_)))));
        assert_eq!(by.unwrap().attempts() as usize, expected.len());
        assert_eq!(arrivals(&fleet), expected);
        assert!(asks[0] == asks[1] || fleet[usize::from(asks[1] > asks[0])].calls() == 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_returns_to_a_good_provider_rather_than_go_to_an_ejected_one() {
    let fleet @ [a, b] = &nodes();
    let cluster = retrying().list(entries(fleet)).unwrap();
    eject(&cluster, a).await;
    b.set(BROKEN);
    let reply = call(&cluster, safe());
    b.set(Mode::Healthy);
    assert_eq!((reply.await, a.calls()), (Ok("b".to_owned()), 5));
}

#[tokio::test(start_paused = true)]
async fn a_call_that_was_shed_goes_elsewhere_though_it_is_not_repeatable() {
    for (fault, is_resendable, served) in [
        (Fault::Shed, false, 1000),
        (Fault::Full, true, 1000),
        (Fault::Full, false, 500),
    ] {
        let fleet @ [a, _] = &nodes();
        a.set(Mode::Failing(fault));
        let cluster = retrying()
            .resend_refused(is_resendable)
            .list(entries(fleet))
            .unwrap();
        let replies = join_all((0..1000).map(|_| call(&cluster, job()))).await;
        assert_eq!(Tally::from_iter(replies).of("b"), served);
    }
    let fleet = all::<2>(Fault::Broken);
    call(
        &retrying()
            .resend_refused(true)
            .list(entries(&fleet))
            .unwrap(),
        job(),
    )
    .await
    .unwrap_err();
    assert_eq!(arrivals(&fleet), [0]);
}

#[tokio::test(start_paused = true)]
async fn a_limit_layers_refusal_is_shed_unless_a_box_hides_where_it_came_from() {
    let limited = |rate| {
        let throttle = Throttle::new(TokenBucket::per_minute(rate)).unwrap();
        LimitLayer::new(throttle)
            .unwrap()
            .layer(service_fn(async |()| Ok::<_, Infallible>(())))
    };
    let providers = || [("small", limited(1)), ("large", limited(100))];
    let cluster = tower_cluster::Cluster::builder()
        .failover(Failover::new())
        .list(providers())
        .unwrap();
    let boxed = providers().map(|(name, own)| (name, own.map_err(BoxError::from)));
    let boxed = tower_cluster::Cluster::builder()
        .balance(RoundRobin::new())
        .failover(Failover::new())
        .list(boxed)
        .unwrap();
    let mut refused = 0;
    for _ in 0..90 {
        cluster.send(()).await.unwrap();
        refused += boxed.send(()).await.map_or(1, |()| 0);
    }
    assert_eq!(
        (refused, boxed.status().provider("small").unwrap().failed),
        (5, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn a_storm_makes_at_most_a_quarter_more_attempts() {
    for fault in [
        Fault::Broken,
        Fault::Full,
        Fault::Shed,
        Fault::ComeBackIn(10),
    ] {
        for (providers, bad_in_ten) in [(1, 10), (9, 10), (10, 10), (10, 9), (10, 5), (10, 2)] {
            let fleet = nodes::<10>();
            let hashing = CallPolicy::new().balance(by_key());
            let policy = if providers == 9 {
                hashing
            } else {
                CallPolicy::new()
            };
            let cluster = retrying()
                .for_requests("all", |_| true, policy)
                .retries(5)
                .list(entries(&fleet[..providers]))
                .unwrap();
            let poison = |number| (number % 10 < bad_in_ten).then_some(fault);
            open_loop(
                &cluster,
                ms(1),
                (0..3000).map(|number| Job {
                    poison: poison(number),
                    key: Some(number.to_string()),
                    ..safe()
                }),
            )
            .await;
            let attempts = arrivals(&fleet).len();
            assert!(
                attempts <= 3750,
                "{attempts} for {fault}, {providers}, {bad_in_ten}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_classifier_can_be_extended_and_can_forbid_a_retry() {
    let fleet = all::<3>(Fault::Broken);
    let cluster = retrying()
        .reclassify(|_, outcome| match outcome {
            Outcome::ProviderFault => Verdict::from(outcome).no_retry(),
            other => other.into(),
        })
        .list(entries(&fleet))
        .unwrap();
    call(&cluster, safe()).await.unwrap_err();
    assert_eq!(
        (arrivals(&fleet), status(&cluster, "a").failed),
        (vec![0], 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_series_of_hedges_goes_as_in_grpc() {
    let hedge = Hedge::after(ms(100)).attempts(4);
    for (mode, takes, expected) in [
        (Mode::Healthy, 1000, vec![0, 100, 200, 300]),
        (Mode::Healthy, 150, vec![0, 100]),
        (BROKEN, 10, vec![0, 10, 20, 30]),
        (Mode::Failing(Fault::BadRequest), 150, vec![0, 100]),
        (
            Mode::Failing(Fault::ComeBackIn(500)),
            10,
            vec![0, 510, 1020, 1530],
        ),
    ] {
        let [a] = nodes();
        let hedging = retrying().retries(0).hedge(hedge);
        let cluster = hedging
            .list([a.set(mode).takes(ms(takes)).entry()])
            .unwrap();
        call(&cluster, safe()).await.ok();
        assert_eq!((a.open_calls(), arrivals(&[a])), (0, expected));
    }
}

#[tokio::test(start_paused = true)]
async fn wait_for_ready_outwaits_max_wait_up_to_the_timeout() {
    let [a] = nodes();
    let cluster = builder()
        .wait_for_ready(true)
        .timeout(secs(10))
        .list([a.entry()])
        .unwrap();
    set_down(&cluster, "a").await;
    assert_eq!(
        timed(call(&cluster, job())).await,
        (Err(Error::TimedOut), secs(10))
    );
    let come_up = async {
        sleep(secs(7)).await;
        cluster
            .handle()
            .apply(Update::new().set_down("a", false))
            .await
            .unwrap();
    };
    assert_eq!(
        tokio::join!(timed(call(&cluster, job())), come_up).0,
        (Ok("a".to_owned()), secs(7))
    );
}

fn setting(cluster: &Cluster, method: &'static str, name: &str) -> String {
    let explained = cluster.explain(&calling(method));
    let found = explained.settings.iter().find(|(own, _)| *own == name);
    found.unwrap().1.clone()
}

const SERVICE_CONFIG: &str = r#"{"methodConfig": [
    {"name": [{}], "timeout": "9s", "waitForReady": true},
    {"name": [{"service": "shop.Cart"}], "timeout": "1.5s", "retry_policy": {
        "maxAttempts": "9", "initialBackoff": ".1s", "maxBackoff": "1s", "backoffMultiplier": 2,
        "retryableStatusCodes": ["unavailable", 10]}},
    {"name": [{"service": "shop.Cart", "method": "Add"}]}
]}"#;

fn assert_follows_service_config(cluster: &Cluster) {
    let names = ["deadline", "wait_for_ready", "repeatable", "retries"];
    for (method, expected) in [
        ("shop.Bank/Get", ["9s", "true", "false", "2"]),
        ("shop.Cart/Get", ["1.5s", "false", "true", "4"]),
        ("shop.Cart/Add", ["none", "false", "false", "0"]),
    ] {
        assert_eq!(names.map(|name| setting(cluster, method, name)), expected);
    }
    assert_eq!(
        setting(cluster, "shop.Cart/Get", "retry_on"),
        "[Grpc(14), Grpc(10)]"
    );
}

#[tokio::test]
async fn the_most_specific_entry_of_a_service_config_holds_alone() {
    let config: ServiceConfig = SERVICE_CONFIG.parse().unwrap();
    let fleet = nodes::<1>();
    assert_follows_service_config(
        &retrying()
            .service_config(&config)
            .list(entries(&fleet))
            .unwrap(),
    );

    let cluster = retrying().list(entries(&fleet)).unwrap();
    cluster
        .handle()
        .apply(Update::new().service_config(&config))
        .await
        .unwrap();
    assert_follows_service_config(&cluster);

    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("grpc.json"), SERVICE_CONFIG).unwrap();
    let path = folder.path().join("cluster.toml");
    std::fs::write(
        &path,
        "providers = ['a']\nfaults.service_config = 'grpc.json'",
    )
    .unwrap();
    let (cluster, _) = retrying()
        .config(Config::load(path).unwrap(), move |_| fleet[0].link())
        .unwrap();
    assert_follows_service_config(&cluster);
}

#[test]
fn what_a_service_config_cannot_have_is_named() {
    let method = |fields: &str| format!(r#"{{"methodConfig": [{{"name": [{{}}], {fields}}}]}}"#);
    let retry = |fields: &str| method(&format!(r#""retryPolicy": {{{fields}}}"#));
    let backoff =
        r#""maxAttempts": 2, "initialBackoff": "1s", "maxBackoff": "1s", "backoffMultiplier": 1"#;
    for (json, field) in [
        (
            r#"{"loadBalancingConfig": []}"#.to_owned(),
            "loadBalancingConfig",
        ),
        (
            r#"{"retryThrottling": {"maxTokens": 1001, "tokenRatio": 1}}"#.to_owned(),
            "maxTokens",
        ),
        (
            r#"{"retryThrottling": {"maxTokens": 10}}"#.to_owned(),
            "tokenRatio",
        ),
        (
            r#"{"methodConfig": [{"name": [{"method": "Get"}]}]}"#.to_owned(),
            "`service`",
        ),
        (
            r#"{"methodConfig": [{"name": [{}, {"service": ""}]}]}"#.to_owned(),
            "twice",
        ),
        (
            method(r#""maxRequestMessageBytes": 1"#),
            "maxRequestMessageBytes",
        ),
        (method(r#""timeout": "500ms""#), "`timeout`"),
        (method(r#""timeout": "-1s""#), "`timeout`"),
        (method(r#""waitForReady": "yes""#), "waitForReady"),
        (
            method(r#""retryPolicy": {}, "hedgingPolicy": {}"#),
            "not both",
        ),
        (
            method(r#""hedgingPolicy": {"maxAttempts": 1}"#),
            "maxAttempts",
        ),
        (
            retry(r#""perAttemptRecvTimeout": "1s""#),
            "perAttemptRecvTimeout",
        ),
        (retry(r#""maxAttempts": 2"#), "initialBackoff"),
        (retry(backoff), "retryableStatusCodes"),
        (
            retry(&format!(r#"{backoff}, "retryableStatusCodes": [17]"#)),
            "retryableStatusCodes",
        ),
    ] {
        let error = json.parse::<ServiceConfig>().unwrap_err().to_string();
        assert!(error.contains(field), "{error}");
    }
}

#[tokio::test]
async fn a_file_gives_the_retry_policy() {
    let text = r#"
        providers = ["a"]
        [faults]
        repeatable = true
        retry_on = [503, "429", "5xx", "timeout", "ABORTED"]
        backoff = { initial = "10ms" }
        resend_refused = true
        hedge = { after = "0s", attempts = 3 }
    "#;
    let config = Config::parse(text, Format::Toml).unwrap();
    let (cluster, _) = retrying()
        .config(config, |_| Node::new("a").link())
        .unwrap();
    assert_eq!(
        ["retry_on", "backoff", "resend_refused"].map(|name| setting(&cluster, "Get", name)),
        [
            "[Status(503), Status(429), ServerError, Timeout, Grpc(10)]".to_owned(),
            format!("{:?}", Backoff::new(ms(10), ms(100))),
            "true".to_owned()
        ]
    );
    let error = Config::parse(&text.replace("503", "200"), Format::Toml).unwrap_err();
    assert!(error.to_string().starts_with("line 5: expected"), "{error}");
}
