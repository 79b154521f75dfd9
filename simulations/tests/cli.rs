//! The simulator as its users run it.

use std::path::Path;
use std::process::{Command, Output};

use serde_json::Value;

fn simulate(arguments: &[&str]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_simulations"))
        .args(arguments)
        .output()
        .unwrap()
}

fn stdout(arguments: &[&str]) -> String {
    let output = simulate(arguments);
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

struct Rows(Vec<Value>);

impl Rows {
    fn of(arguments: &[&str]) -> Self {
        let findings: Value =
            serde_json::from_str(&stdout(&[arguments, &["--json"]].concat())).unwrap();
        Self(findings["rows"].as_array().unwrap().clone())
    }

    /// One metric of one policy, for each case.
    fn get(&self, policy: &str, metric: &str) -> Vec<f64> {
        let values: Vec<_> = self
            .0
            .iter()
            .filter(|row| row["policy"] == policy)
            .map(|row| row[metric].as_f64().unwrap())
            .collect();
        assert!(!values.is_empty(), "no rows for {policy}");
        values
    }

    fn ratios(&self, policy: &str, to: &[&str], metric: &str) -> Vec<f64> {
        let best = |case: usize| {
            to.iter()
                .map(|peer| self.get(peer, metric)[case])
                .fold(f64::MAX, f64::min)
        };
        self.get(policy, metric)
            .iter()
            .enumerate()
            .map(|(case, own)| own / best(case))
            .collect()
    }
}

#[track_caller]
fn assert_within(values: Vec<f64>, range: std::ops::RangeInclusive<f64>) {
    assert!(
        values.iter().all(|value| range.contains(value)),
        "{values:?} are not all in {range:?}"
    );
}

fn saved(folder: &Path, name: &str, text: &str) -> String {
    std::fs::write(folder.join(name), text).unwrap();
    folder.join(name).to_str().unwrap().to_owned()
}

const TOWER: &[&str] = &["tower-pending", "tower-peak-ewma"];
const SMALL: &str = "policies = ['default']\ncalls = 1000\narrivals.steady = '100/s'\n";

#[test]
fn every_built_in_scenario_runs_and_a_seed_gives_the_same_bytes() {
    assert_eq!(stdout(&[]).lines().count(), 16);
    for scenario in ["slow-half", "overload", "hot-keys"] {
        let run = |seed| {
            stdout(&[scenario, "--calls", "3000", "--seed", seed, "--json"])
                .replace(&format!("\"seed\":{seed}"), "")
        };
        assert!(run("1") == run("1") && run("1") != run("2"), "{scenario}");
    }
    for scenario in stdout(&[])
        .lines()
        .filter_map(|line| line.split(' ').next())
    {
        assert!(!Rows::of(&[scenario, "--calls", "100"]).0.is_empty());
    }
}

#[test]
fn flags_override_a_built_in() {
    let rows = Rows::of(&[
        "ring-spread",
        "--nodes",
        "2,3",
        "--vnodes",
        "1,160",
        "--weights",
        "5,3,2",
        "--calls",
        "100",
        "--policies",
        "default",
    ]);
    let cases: Vec<_> = rows
        .0
        .iter()
        .map(|row| row["case"].as_str().unwrap())
        .collect();
    assert_eq!(
        cases,
        [
            "2 × 1 vnodes",
            "2 × 160 vnodes",
            "3 × 1 vnodes",
            "3 × 160 vnodes"
        ]
    );
    let rows = Rows::of(&["weights", "--weights", "1,9", "--calls", "1000"]);
    assert_within(rows.get("round-robin", "share_error"), 0.0..=1e-9);
}

#[test]
fn events_keys_and_a_deployed_file_take_effect() {
    let folder = tempfile::tempdir().unwrap();
    saved(folder.path(), "keys.txt", "\u{feff}only\r\n\r\nonly\r\n");
    saved(
        folder.path(),
        "cluster.yaml",
        "providers: [a:1]\nbalance: {strategy: consistent-hash, key: 'header:user'}",
    );
    let scenario = "\u{feff}calls = 1000\narrivals.steady = '100/s'\nkeys.file = 'keys.txt'\nwatch = 'b'\n\
        policies = ['round-robin', { name = 'deployed', file = 'cluster.yaml' }]\n\
        providers = [{ name = 'a', distribution = 'constant' }, { name = 'b', distribution = 'constant' }]\n\
        events = [{ at = '2s', group = 'b', action = 'join' }, { at = '4s', group = 'b', action.reweight = 300 },\n\
        { at = '8s', group = 'b', action = 'leave' }, { at = '9s', group = 'a', action.freeze = '500ms' }]";
    let rows = Rows::of(&[&saved(
        folder.path(),
        "mine.toml",
        &scenario.replace('\n', "\r\n"),
    )]);
    assert_eq!(rows.get("round-robin", "watched_share"), [0.4]);
    assert_within(rows.get("round-robin", "p999_ms"), 490.0..=511.0);
    assert!(
        [0.0, 0.4, 0.6].contains(&rows.get("deployed", "watched_share")[0])
            && rows.get("deployed", "error_rate") == [0.0]
    );
}

#[test]
fn bad_input_names_the_file_the_line_and_what_was_expected() {
    let folder = tempfile::tempdir().unwrap();
    let cases = [
        ("providers = [{ wieght = 1 }]", "did you mean `weight`?"),
        ("providers = [{ service_time = 10 }]", "with its unit"),
        ("providers = [{ quota = '100' }]", "such as \"100/s\""),
        ("providers = [{ failure_rate = 5.0 }]", "from 0 to 1"),
        ("providers = [{ count = 99999999 }]", "from 1 to 100000"),
        ("watch = 'nobody'\nproviders = [{}]", "unknown group"),
        ("duration = '1s'\nproviders = [{}]", "not both"),
    ];
    for (line, expected) in cases {
        let output = simulate(&[&saved(folder.path(), "bad.toml", &format!("{SMALL}{line}"))]);
        let error = String::from_utf8(output.stderr).unwrap();
        assert!(
            output.status.code() == Some(2)
                && error.contains("bad.toml: line 4")
                && error.contains(expected),
            "{error}"
        );
    }
    for arguments in [
        &["slow-fith"][..],
        &["weights", "--policies", "fastest"],
        &["weights", "--nodes", "0"],
    ] {
        let output = simulate(arguments);
        assert!(
            output.status.code() == Some(2)
                && String::from_utf8(output.stderr)
                    .unwrap()
                    .contains("expected")
        );
    }
}

#[test]
fn names_stay_text_in_the_page_and_the_csv() {
    let folder = tempfile::tempdir().unwrap();
    let text = SMALL.replace("'default'", "{ name = '=1+<script>' }")
        + "description = '<script>'\n[[cases]]\nname = '@<script>'\nweights = [1]";
    let csv = stdout(&[
        &saved(folder.path(), "names.toml", &text),
        "--csv",
        "--report",
        folder.path().to_str().unwrap(),
    ]);
    let page = std::fs::read_to_string(folder.path().join("index.html")).unwrap();
    assert!(csv.contains(",'@<script>,'=1+<script>,"), "{csv}");
    assert!(page.contains("<svg") && page.contains("&lt;script&gt;") && !page.contains("<script>"));
}

#[test]
fn the_manuals_scenario_runs() {
    let folder = tempfile::tempdir().unwrap();
    let sample = include_str!("../../docs/simulations.md")
        .split("```")
        .find_map(|block| block.strip_prefix("toml"))
        .unwrap();
    saved(
        folder.path(),
        "cluster.toml",
        "balance.strategy = 'least-active'",
    );
    assert_eq!(
        Rows::of(&[
            &saved(folder.path(), "sample.toml", sample),
            "--calls",
            "500"
        ])
        .0
        .len(),
        3
    );
}

/// Erlang's formula for the mean wait in an M/M/c queue with 10 ms service.
fn mean_wait_ms(workers: u32, load: f64) -> f64 {
    let offered = load * f64::from(workers);
    let blocking = (1..=workers).fold(1.0, |blocking, n| {
        offered * blocking / (f64::from(n) + offered * blocking)
    });
    blocking / (1.0 - load * (1.0 - blocking)) * 10.0 / (f64::from(workers) - offered)
}

#[test]
#[ignore = "needs a release build"]
fn mean_waits_agree_with_queueing_theory() {
    let folder = tempfile::tempdir().unwrap();
    for (workers, load, calls) in [
        (1, 50, 500_000),
        (4, 70, 1_000_000),
        (1, 90, 5_000_000),
        (8, 90, 5_000_000),
    ] {
        let text = format!(
            "policies = ['default']\ncalls = {calls}\narrivals.poisson = '{load}%'\nproviders = [{{ workers = {workers} }}]"
        );
        let expected = mean_wait_ms(workers, f64::from(load) / 100.0);
        assert_within(
            Rows::of(&[&saved(folder.path(), "queue.toml", &text)]).get("default", "mean_wait_ms"),
            expected * 0.97..=expected * 1.03,
        );
    }
}

#[test]
#[ignore = "needs a release build"]
fn weights_rings_and_limits_meet_their_targets() {
    assert_within(
        Rows::of(&["weights"]).get("weighted-random", "share_error"),
        0.0..=0.005,
    );
    assert_within(
        Rows::of(&["ring-spread"]).ratios("ketama", &["default"], "spread"),
        2.0..=9.0,
    );
    let churn = Rows::of(&["ring-churn"]);
    assert_within(churn.get("default", "stray"), 0.0..=0.0);
    assert_within(
        churn
            .get("default", "moved")
            .iter()
            .zip(churn.get("default", "ideal_moved"))
            .map(|(moved, ideal)| moved / ideal)
            .collect(),
        0.8..=1.2,
    );
    assert_within(
        Rows::of(&["quota-skew"]).get("default", "avoidable_refusals"),
        0.0..=0.0,
    );
    assert_within(
        Rows::of(&["overload"]).get("default", "goodput"),
        0.95..=1.01,
    );
    assert_within(
        Rows::of(&["priority"]).get("default", "high_priority_refused"),
        0.0..=0.0,
    );
    let edge = Rows::of(&["window-edge"]);
    assert_eq!(
        [
            edge.get("fixed-window", "peak"),
            edge.get("sliding-window", "peak")
        ],
        [[200.0], [100.0]]
    );
    assert_within(
        Rows::of(&[
            "uniform",
            "--nodes",
            "10000",
            "--clients",
            "1",
            "--calls",
            "100000",
            "--policies",
            "default",
        ])
        .get("default", "error_rate"),
        0.0..=0.0,
    );
}

#[test]
#[ignore = "needs a release build"]
fn the_default_strategy_meets_its_targets() {
    let fifth = Rows::of(&["slow-fifth"]);
    assert_within(fifth.ratios("default", TOWER, "p99_ms"), 0.0..=1.0 / 1.35);
    assert_within(fifth.ratios("default", &["oracle"], "p99_ms"), 0.0..=1.15);
    assert_within(
        fifth.ratios("hedged", TOWER, "p999_ms")[..1].to_vec(),
        0.0..=1.0 / 2.5,
    );
    assert_within(fifth.get("hedged", "extra_load"), 0.0..=0.05);
    assert_within(
        Rows::of(&["slow-half"]).ratios("default", TOWER, "p99_ms"),
        0.0..=0.25,
    );
    assert_within(
        Rows::of(&["uniform"]).ratios("default", TOWER, "p99_ms"),
        0.0..=1.0,
    );
    assert_within(
        Rows::of(&["canary"]).get("default", "watched_share"),
        0.03..=0.07,
    );
    let zones = Rows::of(&["remote-zone-2ms"]);
    assert_eq!(zones.get("prefer-zone", "error_rate"), [0.0; 2]);
    assert!(zones.get("prefer-zone", "watched_share")[0] < 0.05);
    assert_within(
        zones.ratios("prefer-zone", &["oracle"], "p99_ms"),
        0.0..=1.3,
    );
    let hole = Rows::of(&["black-hole"]);
    assert!(
        hole.get("default", "error_rate")[0] <= 0.001
            && hole.get("one-retry", "error_rate") == [0.0]
    );

    for row in Rows::of(&["cold-start", "--policies", "default,least-active"]).0 {
        // Each share covers 7 s. The newcomer joins nine others at 30 s, and warms up for 120 s.
        for (span, share) in (1..).zip(row["share_over_time"].as_array().unwrap()) {
            let warmth = ((f64::from(span) * 7.0 - 30.0) / 120.0).clamp(0.0, 1.0);
            assert!(
                warmth == 1.0 || share.as_f64().unwrap() <= warmth / (9.0 + warmth) * 1.02,
                "{row}"
            );
        }
    }
}
