//! Bad settings stop at construction, with a message that names the cause.

use std::time::Duration;

use tower_cluster::balance::{LatencyAware, LeastActive, Ring, RingLayout};
use tower_cluster::health::{Breaker, Budget};
use tower_cluster::limit::{
    Concurrency, FixedWindow, LeakyBucket, Quota, SlidingWindow, TokenBucket, WarmUp,
};
use tower_cluster::{Failover, Hedge};

use crate::rig::*;

#[tokio::test]
async fn each_bad_setting_is_named() {
    let failover = |failover: Failover<Job>| builder().failover(failover);
    let safe = || Failover::new().repeatable(|_| true);
    let cases = [
        (
            builder().limit_each(TokenBucket::per_second(0)),
            "limit_each: a rate must be a positive number, not 0",
        ),
        (
            builder().limit_all(TokenBucket::per_second(-1)),
            "limit_all: a rate must be a positive number, not -1",
        ),
        (
            builder().limit_each(TokenBucket::per_second(f64::NAN)),
            "not NaN",
        ),
        (
            builder().limit_each(LeakyBucket::per_second(f64::INFINITY)),
            "not inf",
        ),
        (
            builder().limit_each(TokenBucket::per_second(1e300)),
            "at most a billion a second",
        ),
        (
            builder().limit_each(TokenBucket::per_second(1e-300)),
            "over 100 years",
        ),
        (
            builder().limit_each(TokenBucket::per_minute(1).burst(u32::MAX)),
            "over 100 years",
        ),
        (
            builder().limit_each(TokenBucket::per_second(1).burst(0)),
            "burst must be at least 1",
        ),
        (
            builder().limit_each(TokenBucket::new(1, ms(0))),
            "period of a rate must be longer than zero",
        ),
        (
            builder().limit_each(FixedWindow::new(1, ms(0))),
            "a window must be longer than zero",
        ),
        (
            builder().limit_each(SlidingWindow::new(1, Duration::MAX)),
            "at most 100 years",
        ),
        (
            builder().limit_each(SlidingWindow::per_second(0)),
            "limit must be at least 1",
        ),
        (
            builder().limit_each(SlidingWindow::per_second(1).buckets(0)),
            "1 to 10000 buckets, not 0",
        ),
        (
            builder().limit_each(WarmUp::per_second(1).period(ms(0))),
            "warm-up period",
        ),
        (
            builder().limit_each(WarmUp::per_second(1).paced().buckets(2)),
            "not both",
        ),
        (
            builder().limit_each(Concurrency::new(0).per_key()),
            "concurrency limit must be at least 1",
        ),
        (
            builder().limit_each(Concurrency::new(1).per_key().max_keys(0)),
            "max_keys",
        ),
        (
            builder().limit_each(
                Concurrency::new(1)
                    .per_key()
                    .except("k", Concurrency::new(0)),
            ),
            "exception 1",
        ),
        (
            builder().limit_each(Concurrency::new(9).reserve(1.5, 1)),
            "from 0 to 1, not 1.5",
        ),
        (
            builder().limit_each(LeakyBucket::per_second(9).reserve(0.2, 1)),
            "one permit on each side",
        ),
        (
            builder().balance(by_key().layout(RingLayout::new().virtual_nodes(0))),
            "virtual nodes must be from 1",
        ),
        (
            builder().balance(by_key().layout(RingLayout::new().probes(0))),
            "probes must be from 1",
        ),
        (
            builder().balance(by_key().bounded_load(0.5)),
            "at least 1, not 0.5",
        ),
        (
            builder().balance(LeastActive::new().sample(1)),
            "a sample must be of 2",
        ),
        (
            builder().balance(LatencyAware::new().tolerance(f32::NAN)),
            "tolerance",
        ),
        (builder().max_waiting(0), "max_waiting"),
        (builder().max_wait(Duration::MAX), "max_wait"),
        (builder().timeout(ms(0)), "timeout must be longer than zero"),
        (
            builder().timeout(ms(1)).attempt_timeout(ms(2)),
            "longer than the whole call's",
        ),
        (
            builder().max_ejected(1.1),
            "max_ejected must be from 0 to 1",
        ),
        (
            builder().breaker(Breaker::new().error_ratio(-0.1)),
            "error_ratio must be from 0 to 1",
        ),
        (
            builder().breaker(Breaker::new().failures_in_a_row(0)),
            "failures_in_a_row",
        ),
        (
            builder().breaker(Breaker::new().max_cool_down(ms(1))),
            "max_cool_down",
        ),
        (
            builder().check_every(ms(0), async |_| true),
            "interval of checks",
        ),
        (
            failover(Failover::new().budget(Budget::ratio(2.0))),
            "ratio must be from 0 to 1",
        ),
        (
            failover(Failover::new().hedge(Hedge::new())),
            "marked repeatable",
        ),
        (failover(safe().hedge(Hedge::at_quantile(1.0))), "quantile"),
        (failover(safe().hedge(Hedge::new()).fork(2)), "not both"),
        (failover(safe().fork(0)), "a fork must be to 1"),
    ];
    for (builder, expected) in cases {
        let error = builder.list(entries(&[])).unwrap_err().to_string();
        assert!(error.contains(expected), "{error:?} lacks {expected:?}");
    }
}

#[tokio::test]
async fn each_bad_provider_is_named() {
    let [a] = nodes();
    let error = |providers: Vec<_>| builder().list(providers).unwrap_err().to_string();
    assert_eq!(
        error(vec![a.entry(), a.entry()]),
        r#"the provider "a" is listed twice"#
    );
    assert!(error(vec![Node::new("").entry()]).contains("name must be 1 to 4096 bytes"));
    assert!(
        error(vec![a.described(|d| d.quota(Concurrency::new(0)))]).starts_with(r#"provider "a": "#)
    );
    assert!(
        error((0..100_001).map(|n| Node::new(n).entry()).collect())
            .contains("at most 100000 providers")
    );
    assert!(
        Ring::new([("a", 1), ("a", 2)])
            .unwrap_err()
            .to_string()
            .contains("listed twice")
    );
}

#[test]
fn building_outside_a_runtime_is_an_error() {
    assert!(
        builder()
            .list(entries(&[]))
            .unwrap_err()
            .to_string()
            .contains("inside a tokio runtime")
    );
}
