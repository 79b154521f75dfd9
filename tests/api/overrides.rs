//! Settings for some methods, some requests, or one call.

use std::time::Duration;

use futures_util::future::join_all;
use tower_cluster::balance::RoundRobin;
use tower_cluster::health::Budget;
use tower_cluster::limit::{Concurrency, TokenBucket};
use tower_cluster::{CallOptions, CallPolicy, Failover, Hedge, Update};

use crate::rig::*;

fn within(timeout: impl Into<Option<Duration>>) -> CallPolicy<Job> {
    CallPolicy::new().timeout(timeout)
}

#[tokio::test(start_paused = true)]
async fn an_override_lowers_raises_or_lifts_a_timeout() {
    let [a] = nodes();
    let cluster = builder()
        .timeout(secs(1))
        .for_methods(["Get"], within(ms(50)))
        .for_methods(["Report"], within(secs(30)))
        .for_methods(["Watch"], within(None))
        .list([a.takes(secs(60)).entry()])
        .unwrap();
    for (method, limit) in [("Get", ms(50)), ("Put", secs(1)), ("Report", secs(30))] {
        let ended = timed(call(&cluster, calling(method))).await;
        assert_eq!(ended, (Err(Error::TimedOut), limit), "{method}");
    }
    assert_eq!(call(&cluster, calling("Watch")).await.unwrap(), "a");
}

#[tokio::test(start_paused = true)]
async fn the_most_specific_override_wins_and_the_others_fill_in() {
    let cluster = builder()
        .for_methods(["G*"], within(ms(1)).max_wait(ms(7)))
        .for_methods(["/shop.Cart/Get"], within(ms(5)))
        .for_methods(["shop.Cart/*"], within(ms(3)))
        .for_methods(["Get"], within(ms(4)))
        .for_methods(["Get*"], within(ms(2)))
        .for_requests("safe", |job| job.safe, within(ms(6)))
        .for_requests("also safe", |job| job.safe, within(ms(9)))
        .list(entries(&nodes::<1>()))
        .unwrap();
    let safely = Job {
        safe: true,
        ..calling("shop.Cart/Get")
    };
    let cases = [
        (calling("x.Y/Go"), "1ms"),
        (calling("x.Y/GetAll"), "2ms"),
        (calling("shop.Cart/GetAll"), "3ms"),
        (calling("x.Y/Get"), "4ms"),
        (calling("shop.Cart/Get"), "5ms"),
        (safely, "6ms"),
    ];
    for (job, timeout) in cases {
        let explained = cluster.explain(&job);
        let settings = ["timeout", "max_wait"].map(|name| explained.setting(name).unwrap());
        assert_eq!(settings, [timeout, "7ms"], "{job:?}");
    }
    let text = cluster.explain(&calling("x.Y/GetAll")).to_string();
    assert!(text.contains("Get*") && !text.contains("shop"), "{text}");
    assert!(cluster.explain(&calling("Put")).overrides.is_empty());
}

#[tokio::test(start_paused = true)]
async fn an_overrides_limits_add_to_the_defaults_or_take_their_place() {
    let hourly = |count| TokenBucket::new(count, secs(3600));
    let cluster = builder()
        .limit_all(hourly(10))
        .for_methods(["A", "B"], CallPolicy::new().limit_each(hourly(3)))
        .for_methods(["Big"], CallPolicy::new().cost(|_| 3))
        .for_methods(["Own"], CallPolicy::new().no_limits().limit_all(hourly(20)))
        .for_methods(["Free"], CallPolicy::new().no_limits())
        .list(entries(&nodes::<1>()))
        .unwrap();
    let expected = [
        ("A", 3),
        ("B", 0),
        ("Own", 20),
        ("Free", 30),
        ("Big", 2),
        ("Other", 1),
    ];
    for (method, served) in expected {
        let tally = repeated(&cluster, calling(method), 30).await;
        assert_eq!(tally.of("a"), served, "{method}");
    }
}

#[tokio::test(start_paused = true)]
async fn each_method_has_its_own_wait_and_rank() {
    let [a] = nodes();
    let cluster = builder()
        .limit_all(Concurrency::new(1))
        .for_methods(["Hasty"], CallPolicy::new().max_wait(Duration::ZERO))
        .for_methods(["Urgent"], CallPolicy::new().priority(|_| 9))
        .list([a.takes(ms(10)).entry()])
        .unwrap();
    let methods = ["First", "Plain", "Hasty", "Urgent"];
    let replies = join_all(methods.map(|method| call(&cluster, calling(method)))).await;
    assert_eq!(replies[2], Err(Error::Busy));
    let order: Vec<_> = a.state().calls.iter().map(|(_, job)| job.method).collect();
    assert_eq!(order, ["First", "Urgent", "Plain"]);
}

#[tokio::test(start_paused = true)]
async fn each_method_has_its_own_strategy_retries_and_hedge() {
    let fleet = nodes::<4>();
    let repeatable = || CallPolicy::new().repeatable(true);
    let cluster = builder()
        .balance(RoundRobin::new())
        .breaker(None)
        .failover(Failover::new())
        .for_methods(["Cached"], CallPolicy::new().balance(by_key()))
        .for_methods(["Once"], repeatable().retries(0))
        .for_methods(["Keen"], repeatable().retries(3))
        .for_methods(
            ["Hedged"],
            repeatable().hedge(Hedge::after(ms(5)).budget(Budget::ratio(1.0))),
        )
        .for_methods(["Cut"], repeatable().attempt_timeout(ms(5)))
        .list(entries(&fleet))
        .unwrap();
    let attempts = async |method| {
        let sent = || fleet.iter().map(Node::calls).sum::<usize>();
        let before = sent();
        call(&cluster, calling(method)).await.ok();
        sent() - before
    };
    let cached = Job {
        method: "Cached",
        ..keyed("k")
    };
    repeated(&cluster, cached, 8).await;
    assert_eq!(fleet.iter().map(Node::calls).max(), Some(8));
    assert_eq!(repeated(&cluster, keyed("k"), 8).await.of("a"), 2);

    fleet.iter().for_each(|node| _ = node.takes(ms(50)));
    for (method, count) in [("Plain", 1), ("Hedged", 2), ("Cut", 3)] {
        assert_eq!(attempts(method).await, count, "{method}");
    }
    for node in &fleet {
        node.set(Mode::Failing(Fault::Broken));
    }
    for (method, count) in [("Plain", 1), ("Once", 1), ("Keen", 4)] {
        assert_eq!(attempts(method).await, count, "{method}");
    }
}

#[tokio::test(start_paused = true)]
async fn one_call_sets_its_own_timeout_and_says_whether_it_is_safe() {
    let [a, b] = nodes();
    let cluster = builder()
        .timeout(secs(1))
        .breaker(None)
        .failover(Failover::new().repeatable(|job: &Job| job.safe))
        .list([a.takes(secs(5)).entry(), b.takes(secs(5)).entry()])
        .unwrap();
    let with_timeout = |timeout| cluster.send_with(job(), &CallOptions::new().timeout(timeout));
    assert_eq!(timed(with_timeout(Some(ms(10)))).await.1, ms(10));
    assert!(with_timeout(Some(secs(6))).await.is_ok() && with_timeout(None).await.is_ok());

    for node in [&a, &b] {
        node.takes(ms(1)).set(Mode::Failing(Fault::Broken));
    }
    for (job, is_safe, attempts) in [(job(), true, 3), (safe(), false, 1)] {
        let before = a.calls() + b.calls();
        let options = CallOptions::new().repeatable(is_safe);
        cluster.send_with(job, &options).await.unwrap_err();
        assert_eq!(a.calls() + b.calls() - before, attempts);
    }
}

#[tokio::test(start_paused = true)]
async fn a_method_has_one_spelling_and_a_second_mark_adds_to_the_first() {
    for pattern in [
        "Get",
        "G*",
        "shop.Cart/Get",
        "/shop.Cart/Get",
        "shop.Cart/*",
    ] {
        let failover = Failover::new()
            .repeat_methods([pattern])
            .repeatable(|job: &Job| job.safe)
            .repeat_methods(["List"]);
        let cluster = (builder().failover(failover).list(entries(&nodes::<1>()))).unwrap();
        let marks = [
            calling("shop.Cart/Get"),
            safe(),
            calling("List"),
            calling("shop.Till/Put"),
        ]
        .map(|job| cluster.explain(&job).setting("repeatable") == Some("true"));
        assert_eq!(marks, [true, true, true, false], "{pattern}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_wrong_override_is_named_when_building_and_when_updating() {
    let long = "x".repeat(1 << 20);
    let cases = [
        (["Get", "/a.B/*x"], "a `*` can only be at the end"),
        (["Get", ""], "it is empty"),
        (["Get", "Put "], "a space"),
        (["Get", "http://host/path"], "it is a URL"),
        (["Get", &long], "at most 1024 bytes"),
        (["/a.B/C", "a.B/C"], "two overrides"),
    ];
    let cluster = builder().list(entries(&nodes::<1>())).unwrap();
    for ([first, second], cause) in cases {
        let wrong = builder()
            .for_methods([first], within(ms(1)))
            .for_methods([second], within(ms(2)));
        let update = Update::new()
            .for_methods([first], within(ms(1)))
            .for_methods([second], within(ms(2)));
        for error in [
            wrong.list(entries(&[])).unwrap_err().to_string(),
            (cluster.handle().apply(update).await.unwrap_err()).to_string(),
        ] {
            assert!(error.contains(cause) && error.len() < 300, "{error}");
        }
        assert!(
            cluster
                .explain(&calling(first.to_owned().leak()))
                .overrides
                .is_empty()
        );
    }
}
