//! Overrides in files, and how a file combines with the builder and the handle.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use allocation_counter::measure;
use tower_cluster::config::{Config, Format};
use tower_cluster::limit::TokenBucket;
use tower_cluster::{Description, Failover, Hedge, Update};

use crate::config::{start, toml};
use crate::rig::*;

fn error_of(text: &str, format: Format) -> String {
    Config::parse(text, format).unwrap_err().to_string()
}

#[tokio::test(start_paused = true)]
async fn a_file_gives_settings_by_method_and_by_test() {
    let text = "
        providers = ['a']
        faults = { timeout = '1s', repeatable = ['/shop.Cart/Get'] }
        limits.all = '2/h'
        [[overrides]]
        methods = ['shop.Cart/*']
        faults = { timeout = 'none', attempt_timeout = '2s', retries = 5, hedge = { after = '5ms' } }
        balance.strategy = 'round-robin'
        limits = { inherit = false, each = '4/h', priority = 3, max_wait = '7ms' }
        [[overrides]]
        when = 'attachments[bulk] = yes'
        limits.cost = 2";
    let (cluster, _) = start(toml(text), &nodes::<1>());
    let explained = cluster.explain(&calling("shop.Cart/Get"));
    let expected = [
        ("timeout", "none"),
        ("attempt_timeout", "2s"),
        ("retries", "5"),
        ("repeatable", "true"),
        ("balance", "RoundRobin"),
        ("priority", "3"),
        ("max_wait", "7ms"),
    ];
    for (name, value) in expected {
        assert_eq!(explained.setting(name), Some(value));
    }
    assert_ne!(explained.setting("hedge"), Some("none"));
    assert_eq!(repeated(&cluster, with("bulk", "yes"), 9).await.of("a"), 1);
    let cart = repeated(&cluster, calling("shop.Cart/Put"), 9).await;
    assert_eq!(cart.of("a"), 4);
}

#[tokio::test(start_paused = true)]
async fn every_edit_of_a_file_applies_together() {
    let fleet @ [_, b] = &nodes();
    let (cluster, mut reloader) = start(toml("providers = ['a', 'b']"), fleet);
    let edited = "
        providers = [{ address = 'a', weight = 0 }, 'b']
        balance.warm_up = '1s'
        faults = { timeout = '50ms', retries = 1, breaker.failures_in_a_row = 9, max_ejected = 0.1 }
        [limits]
        all = { rate = '4/h', per_key = 'header:user' }
        cost = 2
        priority = 'header:rank'
        max_wait = '1ms'
        max_waiting = 5";
    reloader.reload(toml(edited)).await.unwrap();
    for user in ["ann", "bob"] {
        assert_eq!(repeated(&cluster, with("user", user), 5).await.of("b"), 2);
    }
    // A new key that comes first must not take the old one's place.
    let another_key = "all = [{ rate = '99/s', per_key = 'header:app' }, { rate = '4/h', per_key = 'header:user' }]";
    let edited = edited.replace(
        "all = { rate = '4/h', per_key = 'header:user' }",
        another_key,
    );
    reloader.reload(toml(&edited)).await.unwrap();
    assert_eq!(repeated(&cluster, with("user", "ann"), 5).await.of("b"), 0);
    b.takes(secs(1));
    let ended = timed(call(&cluster, with("user", "cat"))).await;
    assert_eq!(ended, (Err(Error::TimedOut), ms(50)));
}

#[tokio::test(start_paused = true)]
async fn the_handles_edits_hold_until_the_file_changes_that_very_value() {
    let file = |weight, timeout, zone| {
        toml(&format!(
            "providers = [{{ address = 'a', weight = {weight}, zone = '{zone}' }}, 'b', 'c']
             faults.timeout = '{timeout}s'"
        ))
    };
    let (cluster, mut reloader) = start(file(100, 1, "east"), &nodes::<3>());
    let seen = || {
        let timeout = cluster
            .explain(&job())
            .setting("timeout")
            .map(str::to_owned);
        let providers = cluster.status().providers;
        (providers[0].weight, timeout.unwrap(), providers.len())
    };
    let incident = || {
        Update::new()
            .set_weight("a", 0)
            .remove("c")
            .timeout(secs(9))
    };
    cluster.handle().apply(incident()).await.unwrap();
    reloader.reload(file(100, 1, "west")).await.unwrap();
    assert_eq!(seen(), (0, "9s".to_owned(), 2));
    reloader.reload(file(50, 1, "west")).await.unwrap();
    assert_eq!(seen(), (50, "9s".to_owned(), 2));
    reloader.reload(file(50, 2, "west")).await.unwrap();
    assert_eq!(seen(), (50, "2s".to_owned(), 2));

    cluster.handle().apply(incident()).await.unwrap();
    let all_clear = Update::new().reset_provider("a").reset_provider("c");
    (cluster.handle().apply(all_clear.reset_settings()).await).unwrap();
    assert_eq!(seen(), (50, "2s".to_owned(), 3));
}

#[tokio::test(start_paused = true)]
async fn a_file_replaces_the_builders_values_openly_and_adds_to_its_lists() {
    let [a] = nodes();
    let text =
        "providers = ['a']\nfaults = { timeout = '2s', repeatable = ['Get'] }\nlimits.all = '5/h'";
    let (cluster, _) = builder()
        .timeout(secs(1))
        .max_wait(ms(9))
        .limit_all(TokenBucket::new(3, secs(3600)))
        .failover(Failover::new().repeat_methods(["List"]))
        .config(toml(text), move |_| a.link())
        .unwrap();
    for method in ["Get", "List"] {
        let explained = cluster.explain(&calling(method));
        let settings = ["timeout", "max_wait", "repeatable"].map(|name| explained.setting(name));
        assert_eq!(settings, ["2s", "9ms", "true"].map(Some));
    }
    assert_eq!(
        cluster.status().overridden,
        ["timeout is overridden by the file or resolver"]
    );
    assert_eq!(in_turn(&cluster, 9).await.of("a"), 3);
}

#[test]
fn a_file_that_cannot_start_does_not_load() {
    assert_eq!(
        error_of("providers = []", Format::Toml),
        "`providers` is empty"
    );
    let cases = [
        (
            "overrides = [{ when = 'x-bulk = true' }]",
            "attachments[a-header]",
        ),
        ("overrides = [{ when = 'method = \"Get\"' }]", "no quotes"),
        (
            "overrides = [{ when = 'method = A' }, { when = 'method=A' }]",
            "two overrides",
        ),
        ("providers = ['a:1', 'a:1']", "a:1"),
        ("providers = ['a:99999']", "99999"),
        ("dns = 'name:99999'", "99999"),
        (
            "faults = { timeout = '1s', attempt_timeout = '2s' }",
            "attempt_timeout",
        ),
        ("redis = { url = 'redis://a', master = 'b' }", "redis"),
        (
            "overrides = [{ faults.retries = 1 }]",
            "either `methods` or `when`",
        ),
        (
            "overrides = [{ methods = ['A'], faults.max_ejected = 0.1 }]",
            "whole cluster",
        ),
    ];
    for (text, cause) in cases {
        let error = error_of(&format!("\n{text}"), Format::Toml);
        assert!(error.contains(cause) && error.contains("line 2"), "{error}");
    }
}

#[test]
fn a_wrong_override_gets_a_short_error_with_its_file_line_and_cause() {
    let (folder, huge) = (tempfile::tempdir().unwrap(), "x".repeat(1 << 20));
    let huge_rule = format!("method = {huge}");
    let cases = [
        ("methods", r#"["Ge*t"]"#.to_owned(), "only be at the end"),
        ("methods", r#"["/a.B/C"]"#.to_owned(), "two overrides"),
        ("methods", format!("[{huge:?}]"), "at most 1024 bytes"),
        ("when", format!("{huge_rule:?}"), "at most"),
        (&huge, "1".to_owned(), "unknown"),
    ];
    for (key, value, cause) in cases {
        let files = [
            (
                "toml",
                format!("overrides = [\n{{ methods = ['a.B/C'] }},\n{{ {key} = {value} }}]"),
            ),
            (
                "yaml",
                format!("overrides:\n- methods: [a.B/C]\n- {{ ? {key} : {value} }}"),
            ),
            (
                "json",
                format!(
                    "{{\"overrides\": [\n{{\"methods\": [\"a.B/C\"]}},\n{{\"{key}\": {value}}}]}}"
                ),
            ),
        ];
        for (extension, text) in files {
            let path = folder.path().join(format!("cluster.{extension}"));
            std::fs::write(&path, text).unwrap();
            let error = Config::load(path).unwrap_err().to_string();
            let parts = [&format!("cluster.{extension}"), "line 3", cause];
            let is_whole = parts.iter().all(|part| error.contains(part));
            assert!(is_whole && error.len() <= 800, "{error}");
        }
    }
}

#[test]
fn no_error_or_debug_output_shows_a_secret() {
    let wrong = [
        "redis = 'redis://:hunter2@host'",
        "redis.url = 'reddis://user:hunter2@host'",
        "providers = 'dubbo://user:hunter2@host:1/a'",
        "providers = ['dubbo://user:hunter2@host:99999/a']",
        "providers = ['dubbo://host:1/a?token=hunter2&weight=x']",
        "redis.url = 'redis://:hunter2@host\n",
        "limits.all = { rate = '1/s', per_key = 'method', except.hunter2 = { rate = '1/s', burst = 0 } }",
    ];
    let errors = wrong.map(|text| format!("{:?}", Config::parse(text, Format::Toml).err()));
    let right = "
        providers = ['dubbo://user:hunter2@host:1/a?token=hunter2', { address = 'b', params.key = 'hunter2' }]
        limits.all = { rate = '1/s', per_key = 'header:key', except.hunter2 = '2/s' }";
    let description = Description::new("a").param("password", "hunter2");
    let shown = [format!("{:?}", toml(right)), format!("{description:?}")];
    for text in errors.iter().chain(&shown) {
        assert!(!text.contains("hunter2"), "{text}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_small_file_takes_little_memory() {
    let providers: Vec<_> = (0..500).map(|n| format!("10.0.0.1:{}", n + 1)).collect();
    let exceptions: String = (0..2000).map(|n| format!("user{n} = '9/s'\n")).collect();
    let text = format!(
        "providers = {providers:?}\n[limits.each]\nrate = '1/s'\nper_key = 'header:user'\n[limits.each.except]\n{exceptions}"
    );
    let build = || {
        drop(
            Cluster::builder()
                .config(toml(&text), |_| Node::new("a").link())
                .unwrap(),
        )
    };
    let peak = measure(build).bytes_max;
    println!("{peak} bytes");
    assert!(peak < 30 << 20);
}

#[tokio::test(start_paused = true)]
async fn a_limit_keeps_its_count_when_it_moves_or_its_methods_change() {
    let places = [
        "overrides = [{ methods = ['Add'], LIMIT }, { methods = ['Get'], LIMIT }]",
        "overrides = [{ methods = ['Add', 'Get'], LIMIT }]",
        "overrides = [{ methods = ['Get*'], LIMIT }]",
        "overrides = [{ when = 'method = Get', LIMIT }]",
        "overrides = [{ when = 'method=Get,Put', LIMIT }]",
        "LIMIT",
        "overrides = [{ methods = ['Get'], LIMIT }]",
    ];
    let limits = [
        "limits.all = '5/h'",
        "limits.each = '5/h'",
        "limits.all = { rate = '5/h', per_key = 'method' }",
        "limits.all = { in_flight = 5 }",
        "limits.each = { in_flight = 5 }",
    ];
    for limit in limits {
        let file = |place: &str| {
            toml(&format!(
                "providers = ['a']\n{}",
                place.replace("LIMIT", limit)
            ))
        };
        let fleet @ [a] = &nodes();
        a.takes(secs(60));
        let ((cluster, mut reloader), mut open) = (start(file(places[0]), fleet), Vec::new());
        for place in places {
            reloader.reload(file(place)).await.unwrap();
            open.extend((0..9).map(|_| call(&cluster, calling("Get"))));
            assert_eq!(a.calls(), 5, "{limit} in {place}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_keeps_its_slots_as_it_gains_and_loses_an_exception() {
    let file = |except| {
        let limit = format!("{{ in_flight = 5, per_key = 'header:user' {except} }}");
        toml(&format!(
            "providers = ['a']\nlimits = {{ max_wait = '0s', all = {limit} }}"
        ))
    };
    let fleet @ [a] = &nodes();
    a.takes(secs(60));
    let ((cluster, mut reloader), mut open) = (start(file(""), fleet), Vec::new());
    let send = || (0..9).map(|_| call(&cluster, with("user", "ann")));
    for (except, in_flight) in [("", 5), (", except.ann.in_flight = 6", 6), ("", 6)] {
        reloader.reload(file(except)).await.unwrap();
        open.extend(send());
        assert_eq!(a.open_calls(), in_flight);
    }
    open.clear();
    open.extend(send());
    assert_eq!(a.open_calls(), 5);
}

#[tokio::test(start_paused = true)]
async fn taking_marks_away_is_allowed_under_a_hedge_that_is_running() {
    let marked = "providers = ['a']\nfaults.repeatable = true";
    let (cluster, mut reloader) = start(toml(marked), &nodes::<1>());
    let handle = cluster.handle();
    handle
        .apply(Update::new().hedge(Hedge::new()))
        .await
        .unwrap();
    reloader.reload(toml("providers = ['a']")).await.unwrap();
    reloader.reload(toml(marked)).await.unwrap();
    handle.apply(Update::new().repeatable(false)).await.unwrap();
    assert_eq!(cluster.explain(&job()).setting("repeatable"), Some("false"));
}

#[tokio::test(start_paused = true)]
async fn a_watched_file_that_the_cluster_rejects_is_tried_again() {
    let (folder, is_open) = (
        tempfile::tempdir().unwrap(),
        Arc::new(AtomicBool::new(false)),
    );
    let (path, may_connect) = (folder.path().join("cluster.toml"), Arc::clone(&is_open));
    std::fs::write(&path, "providers = ['a']").unwrap();
    let connect = move |provider: &Description| match provider.name() {
        "b" if !may_connect.load(Relaxed) => quiet_panic(),
        name => Node::new(name).link(),
    };
    let (cluster, reloader) = (builder().config(Config::load(&path).unwrap(), connect)).unwrap();
    let watch = reloader.watch().unwrap();
    std::fs::write(&path, "providers = ['b']").unwrap();
    tokio::time::sleep(secs(3)).await;
    assert!(watch.error().unwrap().to_string().contains("cluster.toml"));
    is_open.store(true, Relaxed);
    tokio::time::sleep(secs(3)).await;
    assert_eq!(
        (call(&cluster, job()).await.unwrap().as_str(), watch.error()),
        ("b", None)
    );
}

#[tokio::test(start_paused = true)]
async fn an_override_of_half_a_budget_keeps_the_other_half() {
    let text = "providers = ['a', 'b']
        faults = { repeatable = true, budget = 0.0, breaker.enabled = false }
        overrides = [{ methods = ['Get'], faults.budget_reserve = 1 }]";
    let fleet @ [a, b] = &nodes();
    let (cluster, _) = start(toml(text), fleet);
    fleet
        .iter()
        .for_each(|node| _ = node.set(Mode::Failing(Fault::Broken)));
    repeated(&cluster, calling("Get"), 100).await;
    assert_eq!(a.calls() + b.calls(), 101);
}
