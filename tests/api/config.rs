//! Clusters from files, and changes to them.

use std::fs;
use std::path::Path;

use futures_util::future::join_all;
use tokio::time::sleep;
use tower_cluster::config::{Config, Format, Reloader, SentinelRules};
use tower_cluster::{Description, Failover, ProviderState};

use crate::rig::*;

const TOML: &str = r#"
# Two providers, one of them a canary.
version = 1
providers = ["a", { address = "b", weight = 50, tag = "canary", quota = "5/min" }]

[balance]
strategy = "consistent-hash"
key = "header:user"

[limits]
max_wait = "250ms"
each = [{ rate = "100/s", burst = 200 }, { algorithm = "concurrency", in_flight = 8, per_key = "method" }]

[faults]
timeout = "1.5s"
repeatable = ["get*"]

[routes]
tags = { key = "header:tag" }
conditions = ["method = drop => false", { rule = "=> zone = east", force = false }]
"#;

const YAML: &str = r#"
# Two providers, one of them a canary.
providers:
  - a
  - {address: b, weight: 50, tag: canary, quota: 5/min}
balance: {strategy: consistent-hash, key: "header:user"}
limits:
  max_wait: 250ms
  each:
    - {rate: 100/s, burst: 200}
    - {algorithm: concurrency, in_flight: 8, per_key: method}
faults: {timeout: 1.5s, repeatable: [get*]}
routes:
  tags: {key: "header:tag"}
  conditions:
    - method = drop => false
    - rule: => zone = east
"#;

const JSON: &str = r#"{
  // Two providers, one of them a canary.
  "providers": ["a", {"address": "b", "weight": 50, "tag": "canary", "quota": "5 / minute"}],
  "balance": {"strategy": "consistent-hash", "key": "header:user"},
  "limits": {"max_wait": "250 ms", "each": [{"rate": "100/s", "burst": 200},
    {"algorithm": "concurrency", "in_flight": 8, "per_key": "method"}]},
  "faults": {"timeout": "1s 500ms", "repeatable": ["get*"]},
  "routes": {"tags": {"key": "header:tag"}, "conditions": ["method = drop => false", "=> zone = east"]}
}"#;

pub fn toml(text: &str) -> Config {
    Config::parse(text, Format::Toml).unwrap()
}

pub fn start(config: Config, fleet: &[Node]) -> (Cluster, Reloader<Link, Job>) {
    let fleet = fleet.to_vec();
    let connect = move |provider: &Description| {
        fleet
            .iter()
            .find(|node| node.name == provider.name())
            .unwrap()
            .link()
    };
    Cluster::builder()
        .seed(7)
        .failover(Failover::new())
        .config(config, connect)
        .unwrap()
}

#[test]
fn every_format_reads_alike_however_it_was_saved() {
    for (text, format) in [
        (TOML, Format::Toml),
        (YAML, Format::Yaml),
        (JSON, Format::Json),
    ] {
        for saved in [
            text.to_owned(),
            format!("\u{feff}{}", text.replace('\n', "\r\n")),
        ] {
            assert_eq!(Config::parse(&saved, format), Ok(toml(TOML)), "{format:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_file_gives_a_whole_cluster() {
    let fleet @ [a, _] = &nodes();
    let (cluster, _) = start(toml(TOML), fleet);
    let canary = repeated(&cluster, with("tag", "canary"), 6).await;
    assert_eq!((canary.of("b"), canary.of("Limited")), (5, 1));
    assert_eq!(call(&cluster, calling("drop")).await, Err(Error::NoRoute));
    a.takes(secs(9));
    let served: Tally = join_all(
        ["get", "put"]
            .repeat(9)
            .into_iter()
            .map(|method| call(&cluster, calling(method))),
    )
    .await
    .into_iter()
    .collect();
    assert_eq!((served.of("TimedOut"), served.of("Busy")), (16, 2));
}

#[tokio::test(start_paused = true)]
async fn the_methods_that_a_file_names_are_retried() {
    let fleet @ [a, _] = &nodes();
    let text = "providers = ['a', 'b']\nbalance.strategy = 'round-robin'\nfaults = { repeatable = ['get*'], breaker.enabled = false }";
    let (cluster, _) = start(toml(text), fleet);
    a.set(Mode::Failing(Fault::Broken));
    assert_eq!(
        (
            repeated(&cluster, calling("getUser"), 8).await.of("b"),
            repeated(&cluster, calling("put"), 8).await.of("b")
        ),
        (8, 4)
    );
    assert!(
        Cluster::builder()
            .configure(&toml(text))
            .unwrap_err()
            .to_string()
            .contains("call `failover`")
    );
}

#[test]
fn a_wrong_file_is_rejected_with_its_line_and_cause() {
    let cases = [
        (
            Format::Toml,
            "\n[limits]\nmax_wiat = '1s'",
            &["line 3", "did you mean `max_wait`?"][..],
        ),
        (
            Format::Yaml,
            "balance:\n  strategy: round_robin",
            &["line 2", "did you mean `round-robin`?"],
        ),
        (
            Format::Json,
            "{\n\"provider\": []}",
            &["line 2", "did you mean `providers`?"],
        ),
        (
            Format::Yaml,
            "\nlimit: {}",
            &["line 2", "did you mean `limits`?"],
        ),
        (
            Format::Toml,
            "\nfaults.timeout = 500",
            &["line 2", "with its unit"],
        ),
        (
            Format::Yaml,
            "faults:\n  timeout: 500",
            &["line 2", "\"500ms\""],
        ),
        (
            Format::Toml,
            "\nlimits.each = '100/parsec'",
            &["line 2", "positive rate"],
        ),
        (
            Format::Toml,
            "\nlimits.each = { rate = '1/s', burst = 0 }",
            &["line 2", "burst must be at least 1"],
        ),
        (
            Format::Toml,
            "\nlimits.all = { algorithm = 'leaky-bucket', rate = '1/s', burst = 2 }",
            &["line 2", "`burst` does not apply"],
        ),
        (
            Format::Toml,
            "\nlimits.all = { in_flight = 5, per_key = 'header:x user' }",
            &["line 2", "header:NAME"],
        ),
        (
            Format::Toml,
            "\n[balance]\nprobes = 3",
            &["line 2", "`probes` does not apply"],
        ),
        (
            Format::Toml,
            "\n[faults]\nmax_ejected = 3.0",
            &["line 2", "from 0 to 1"],
        ),
        (
            Format::Toml,
            "providers = [\n'a',\n{ address = 'b', weight = 4294967296 }]",
            &["line 3", "u32"],
        ),
        (
            Format::Yaml,
            "routes:\n  conditions:\n    - a = b\n    - a == b",
            &["line 4", "at character 4"],
        ),
        (Format::Toml, "version = 2", &["line 1", "version 1"]),
        (
            Format::Toml,
            "providers = ['a']\ndns = 'svc:80'",
            &["not both"],
        ),
        (Format::Yaml, " \n", &["empty"]),
    ];
    for (format, text, expected) in cases {
        let error = Config::parse(text, format).unwrap_err().to_string();
        assert!(
            expected.iter().all(|part| error.contains(part)),
            "{error:?} lacks one of {expected:?}"
        );
    }
}

#[test]
fn files_past_the_limits_are_refused() {
    let laughs = (1..12).fold("a0: &a0 [x, x]\n".to_owned(), |all, n| {
        format!(
            "{all}a{n}: &a{n} [{}]\n",
            format!("*a{}, ", n - 1).repeat(9)
        )
    });
    let too_many = format!("routes.conditions = [{}]", "'a = b',".repeat(10_001));
    assert!(
        Config::parse(&too_many, Format::Toml)
            .unwrap_err()
            .to_string()
            .contains("at most 10000 conditions")
    );
    assert!(
        Config::parse(&"#".repeat(9 << 20), Format::Toml)
            .unwrap_err()
            .to_string()
            .contains("at most 8 MiB")
    );
    for (text, format) in [
        (laughs, Format::Yaml),
        ("[".repeat(99_999), Format::Yaml),
        ("[".repeat(99_999), Format::Json),
        (format!("a = {}", "[".repeat(99_999)), Format::Toml),
    ] {
        assert!(format.parse::<serde_json::Value>(&text).is_err());
    }
}

#[tokio::test(start_paused = true)]
async fn a_reload_drops_no_call_and_keeps_tokens_health_and_counters() {
    let fleet @ [a, b, c] = &nodes();
    let (cluster, mut reloader) = start(
        toml("providers = ['a', 'b']\nlimits.each = '50/h'\nbalance.strategy = 'round-robin'"),
        fleet,
    );
    b.set(Mode::Failing(Fault::Broken));
    in_turn(&cluster, 50).await;
    a.takes(secs(1));
    let running = call(&cluster, job());
    let changed = "providers = ['a', 'b', { address = 'c', zone = 'east' }]\nlimits.each = '99/h'\nroutes.conditions = ['=> zone = east']";
    reloader.reload(toml(changed)).await.unwrap();
    assert_eq!(
        (running.await.unwrap(), in_turn(&cluster, 5).await.of("c")),
        ("a".to_owned(), 5)
    );
    assert_eq!(
        (
            status(&cluster, "a").limit.unwrap().available,
            status(&cluster, "a").sent
        ),
        (4, 46)
    );
    assert_eq!(
        (
            status(&cluster, "b").state,
            [a, b, c].map(|node| node.state().links)
        ),
        (ProviderState::Ejected, [1; 3])
    );

    for (text, expected) in [
        ("version = 1", "no `providers`"),
        ("providers = ['a', 'nobody']", "panicked"),
    ] {
        assert!(
            reloader
                .reload(toml(text))
                .await
                .unwrap_err()
                .to_string()
                .contains(expected)
        );
        assert_eq!(cluster.status().providers.len(), 3);
    }
}

#[cfg(unix)]
#[tokio::test(start_paused = true)]
async fn a_watched_file_may_be_rewritten_renamed_over_or_relinked() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &str| folder.path().join(name);
    let publish = |version: &str, text: &str| {
        fs::create_dir(at(version)).unwrap();
        fs::write(at(version).join("cluster.yaml"), text).unwrap();
        std::os::unix::fs::symlink(version, at("next")).unwrap();
        fs::rename(at("next"), at("data")).unwrap();
    };
    publish("v1", "providers: [a]");
    std::os::unix::fs::symlink(Path::new("data/cluster.yaml"), at("cluster.yaml")).unwrap();
    let (cluster, reloader) = start(Config::load(at("cluster.yaml")).unwrap(), &nodes::<4>());
    let watch = reloader.watch().unwrap();
    let serving = async || {
        (
            sleep(secs(2)).await,
            call(&cluster, job()).await.unwrap(),
            watch.error().is_some(),
        )
    };

    publish("v2", "providers: [b]");
    assert_eq!(serving().await, ((), "b".to_owned(), false));
    for half_written in ["", "providers:", "providers: [c"] {
        fs::write(at("cluster.yaml"), half_written).unwrap();
        assert_eq!(serving().await, ((), "b".to_owned(), true));
    }
    fs::write(
        at("new"),
        "providers: [c, d]\nroutes: {dubbo_conditions: [rule.yaml]}",
    )
    .unwrap();
    fs::rename(at("new"), at("cluster.yaml")).unwrap();
    assert_eq!(serving().await, ((), "b".to_owned(), true));
    for name in ["c", "d"] {
        fs::write(
            at("rule.yaml"),
            format!("conditions: ['=> address = {name}']"),
        )
        .unwrap();
        assert_eq!(serving().await, ((), name.to_owned(), false));
    }
}

#[tokio::test(start_paused = true)]
async fn sentinel_flow_rules_load_as_they_are() {
    let folder = tempfile::tempdir().unwrap();
    let rules = r#"[
      {"id": 1, "app": "shop", "resource": "pay", "limitApp": "default", "grade": 1, "count": 3.0, "strategy": 0, "controlBehavior": 0, "clusterMode": false},
      {"resource": "mail", "count": 10, "controlBehavior": 2, "maxQueueingTimeMs": 400, "warmUpPeriodSec": null},
      {"resource": "report", "count": 9, "controlBehavior": 1},
      {"resource": "export", "count": 2, "grade": 0},
      {"resource": "legacy", "count": 0}
    ]"#;
    fs::write(folder.path().join("flow.json"), rules).unwrap();
    fs::write(
        folder.path().join("cluster.toml"),
        "providers = ['a']\nlimits.sentinel = 'flow.json'",
    )
    .unwrap();
    let (cluster, _) = start(
        Config::load(folder.path().join("cluster.toml")).unwrap(),
        &nodes::<1>(),
    );
    for (resource, passing) in [
        ("pay", 3),
        ("mail", 5),
        ("report", 3),
        ("export", 2),
        ("legacy", 0),
        ("other", 20),
    ] {
        let served: Tally = join_all((0..20).map(|_| call(&cluster, calling(resource))))
            .await
            .into_iter()
            .collect();
        assert_eq!(served.of("a"), passing, "{resource}");
    }
    let error = r#"[{"resource": "pay", "count": 1, "strategy": 1}]"#
        .parse::<SentinelRules>()
        .unwrap_err()
        .to_string();
    assert!(
        error.contains(r#""pay": this value of `strategy` is not supported"#),
        "{error}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_dubbo_url_gives_weight_tag_and_warm_up() {
    let started = std::time::SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap()
        .as_millis()
        - 100_000;
    let url = |rest: &str| Description::from_dubbo_url(&format!("dubbo://{rest}"));
    let cold = url(&format!(
        "[::1]:20880/shop.Cart?weight=400&warmup=400000&timestamp={started}&dubbo.tag=a%20b"
    ))
    .unwrap();
    let [a, b] = nodes();
    let routed = builder()
        .route(tower_cluster::route::Tags::dubbo(true))
        .balance(tower_cluster::balance::RoundRobin::new());
    let cluster = routed
        .list([
            (cold, a.link()),
            (url("10.0.0.2:1?dubbo.tag=a+b").unwrap(), b.link()),
        ])
        .unwrap();
    assert!(
        repeated(&cluster, with("dubbo.tag", "a b"), 200)
            .await
            .of("a")
            .abs_diff(100)
            <= 2
    );
    assert_eq!(status(&cluster, "[::1]:20880").weight, 400);
    assert!(
        url("host:1?weight=heavy")
            .unwrap_err()
            .to_string()
            .contains("weight of host:1 must be a whole number")
    );
    assert!(
        !url("user:secret@host")
            .unwrap_err()
            .to_string()
            .contains("secret")
    );
}

#[test]
fn the_manuals_samples_are_valid() {
    for page in [
        include_str!("../../docs/configuration.md"),
        include_str!("../../docs/connections.md"),
        include_str!("../../docs/from-dubbo.md"),
    ] {
        let samples: Vec<_> = page
            .split("```toml")
            .skip(1)
            .filter_map(|rest| rest.split("```").next())
            .collect();
        assert!(
            !samples.is_empty()
                && samples.iter().all(
                    |sample| Format::Toml.parse::<Config>(sample).unwrap() != Config::default()
                )
        );
    }
}
