//! Each algorithm's promise, against a plain log of what it admitted.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use proptest::prelude::*;
use tokio::time::{advance, sleep};
use tower_cluster::limit::custom::{Ask, Limiter, Wait};
use tower_cluster::limit::{
    AnyQuota, Concurrency, Demand, FixedWindow, LeakyBucket, Quota, SlidingWindow, Throttle,
    TokenBucket, WarmUp,
};
use tower_cluster::{Refusal, Time};

use crate::rig::*;

/// Offers each cost after its gap, and checks that looks and refusals tell the truth.
/// With `comes_back`, some refused calls return when they were told to. Returns what was admitted.
fn offer(
    quota: &impl Quota,
    arrivals: impl IntoIterator<Item = (Duration, u32)>,
    comes_back: bool,
) -> Vec<(Duration, u32)> {
    quota.validate().unwrap();
    let (limiter, mut now, mut log) = (quota.limiter("", Time::ZERO), Time::ZERO, Vec::new());
    for (number, (gap, cost)) in arrivals.into_iter().enumerate() {
        now = now + gap;
        let looked = limiter.check(&Ask::new(now, cost));
        let taken = limiter.acquire(&Ask::new(now, cost)).map(drop);
        assert_eq!(looked, taken);
        match taken.map_err(|denial| denial.wait) {
            Ok(()) => log.push((now.since(Time::ZERO), cost)),
            Err(Wait::Until(time)) => {
                assert!(time > now, "{quota:?} gave no wait for call {number}");
                if comes_back && number % 9 == 0 {
                    now = time;
                    assert!(
                        limiter.acquire(&Ask::new(now, cost)).is_ok(),
                        "{quota:?} broke its word on call {number}"
                    );
                    log.push((now.since(Time::ZERO), cost));
                }
            }
            Err(_) => assert!(cost > 1),
        }
    }
    log
}

fn admitted(
    quota: &impl Quota,
    arrivals: impl IntoIterator<Item = (Duration, u32)>,
) -> Vec<(Duration, u32)> {
    offer(quota, arrivals, false)
}

fn steadily(gap: Duration, count: usize) -> impl Iterator<Item = (Duration, u32)> {
    std::iter::once((ms(0), 1)).chain(std::iter::repeat_n((gap, 1), count - 1))
}

fn permits(log: &[(Duration, u32)]) -> Vec<Duration> {
    log.iter()
        .flat_map(|&(time, cost)| std::iter::repeat_n(time, cost as usize))
        .collect()
}

fn arrivals() -> impl Strategy<Value = Vec<(Duration, u32)>> {
    let gap = prop_oneof![5 => Just(0), 5 => 0..20_000_000_u64, 1 => 0..1_500_000_000_u64];
    prop::collection::vec(
        (
            gap.prop_map(Duration::from_nanos),
            prop_oneof![8 => Just(1), 1 => 0..12_u32],
        ),
        1..400,
    )
}

proptest! {
    #![proptest_config(cases(128))]

    #[test]
    fn a_token_bucket_admits_burst_plus_rate(rate in 0.1..2000.0, burst in 1..30_u32, arrivals in arrivals()) {
        assert_within_bucket(&offer(&TokenBucket::per_second(rate).burst(burst), arrivals, true), rate, burst.into());
    }

    #[test]
    fn a_strict_window_holds_in_every_span(limit in 1..80_u32, length in 1..2000_u64, arrivals in arrivals()) {
        let log = offer(&SlidingWindow::new(limit, ms(length)), arrivals, true);
        prop_assert!(peak(&permits(&log), ms(length)) <= limit as usize);
    }

    #[test]
    fn a_bucketed_window_holds_over_whole_buckets(limit in 1..80_u32, buckets in 1..12_u32, arrivals in arrivals()) {
        let log = offer(&SlidingWindow::per_second(limit).buckets(buckets), arrivals, true);
        let by_bucket: Vec<_> = permits(&log).into_iter().map(|time| secs((time * buckets).as_secs())).collect();
        prop_assert!(peak(&by_bucket, secs(buckets.into())) <= limit as usize);
    }

    #[test]
    fn a_leaky_bucket_spaces_calls_by_their_cost(rate in 0.1..2000.0, arrivals in arrivals()) {
        let mut log = offer(&LeakyBucket::per_second(rate), arrivals, true);
        log.retain(|(_, cost)| *cost > 0);
        for pair in log.windows(2) {
            prop_assert!((pair[1].0 - pair[0].0).as_secs_f64() + 3e-9 >= f64::from(pair[1].1) / rate);
        }
    }

    #[test]
    fn a_warm_up_starts_at_a_third_and_never_passes_the_rate(rate in 1..200_u32, paced: bool, arrivals in arrivals()) {
        let quota = WarmUp::per_second(rate).period(secs(3));
        let arrivals = arrivals.into_iter().map(|(gap, cost)| (gap, if paced { 1 } else { cost }));
        let times = permits(&offer(&if paced { quota.paced() } else { quota }, arrivals, true));
        prop_assert!(peak(&times, secs(1)) <= rate as usize);
        prop_assert!(times.partition_point(|time| *time < secs(1)) <= rate as usize / 3 + 1);
    }

    #[test]
    fn concurrency_holds_what_it_checks(limit in 1..20_u32, steps in prop::collection::vec((0..8_u32, any::<bool>()), 200)) {
        let (throttle, mut held) = (Throttle::new(Concurrency::new(limit)).unwrap(), Vec::new());
        for (cost, release) in steps {
            let used: u32 = held.iter().map(|(_, cost)| cost).sum();
            let grant = throttle.try_acquire(cost);
            prop_assert_eq!(grant.is_ok(), used + cost <= limit);
            held.extend(grant.ok().map(|grant| (grant, cost)));
            if release && !held.is_empty() {
                drop(held.swap_remove(0));
            }
        }
    }

    #[test]
    fn a_stack_keeps_both_promises(limit in 1..40_u32, rate in 1.0..200.0, arrivals in arrivals()) {
        let log = offer(&TokenBucket::per_second(rate).burst(8).and(SlidingWindow::per_second(limit)), arrivals, true);
        assert_within_bucket(&log, rate, 8.0);
        prop_assert!(peak(&permits(&log), secs(1)) <= limit as usize);
    }
}

#[tokio::test(start_paused = true)]
async fn a_bucket_of_200_at_100_a_second() {
    let bucket = Throttle::new(TokenBucket::per_second(100).burst(200)).unwrap();
    let passing = || {
        (0..1000)
            .take_while(|_| bucket.try_acquire(1).is_ok())
            .count()
    };
    assert_eq!(passing(), 200);
    advance(ms(1)).await;
    assert_eq!(
        bucket.try_acquire(1).unwrap_err(),
        Refusal::Limited { retry_after: ms(9) }
    );
    advance(ms(100)).await;
    assert_eq!((bucket.status().available, passing()), (10, 10));
    assert_eq!(bucket.check(201), Err(Refusal::TooCostly));
}

#[tokio::test(start_paused = true)]
async fn rates_and_waits_are_not_rounded() {
    for rate in [170_u32, 1500, 5000] {
        let overload = || steadily(Duration::from_micros(20), 500_000);
        let expected = rate as usize * 10;
        assert!(
            admitted(&TokenBucket::per_second(rate).burst(2), overload())
                .len()
                .abs_diff(expected + 1)
                <= 1
        );
        assert_eq!(
            admitted(&FixedWindow::per_second(rate), overload()).len(),
            expected
        );
        let paced = Throttle::builder(LeakyBucket::per_second(rate))
            .max_wait(secs(10))
            .max_waiting(99_999)
            .build()
            .unwrap();
        let passed = join_all((0..expected * 3 / 2).map(|_| paced.acquire(1))).await;
        assert_eq!(
            passed.iter().filter(|grant| grant.is_ok()).count(),
            expected + 1
        );
    }
    let slow = Throttle::new(TokenBucket::per_second(1)).unwrap();
    drop(slow.try_acquire(1));
    advance(ms(800)).await;
    assert_eq!(
        slow.try_acquire(1).unwrap_err().retry_after(),
        Some(ms(200))
    );
    advance(ms(200)).await;
    assert!(slow.try_acquire(1).is_ok());
}

#[test]
fn each_limit_keeps_its_promise() {
    let window = permits(&admitted(
        &SlidingWindow::per_minute(60),
        steadily(ms(100), 3000),
    ));
    assert_eq!((peak(&window, secs(60)), window.len()), (60, 300));
    let bucket = admitted(
        &TokenBucket::per_second(1).burst(10),
        steadily(ms(100), 3000),
    );
    assert_within_bucket(&bucket, 1.0, 10.0);
    assert_eq!(bucket.len(), 309);
}

#[test]
fn a_strict_window_admits_96_percent_under_steady_overload() {
    for (limit, gap) in [
        (7, 10_000),
        (100, 9_000),
        (1000, 900),
        (1000, 100),
        (5000, 190),
    ] {
        let log = admitted(
            &SlidingWindow::per_second(limit),
            steadily(Duration::from_micros(gap), 100_000_000 / gap as usize / 2),
        );
        assert!(log.len() >= limit as usize * 48, "{} at {limit}", log.len());
    }
}

#[test]
fn a_fixed_window_lets_twice_its_limit_through_at_an_edge() {
    let bursts = || {
        [ms(999), ms(1)]
            .into_iter()
            .flat_map(|gap| [(gap, 60), (ms(0), 40), (ms(0), 1)])
    };
    assert_eq!(
        permits(&admitted(&FixedWindow::per_second(100), bursts())).len(),
        200
    );
    assert_eq!(
        permits(&admitted(&SlidingWindow::per_second(100), bursts())).len(),
        100
    );
}

#[tokio::test(start_paused = true)]
async fn a_leaky_bucket_paces_its_queue_and_refuses_the_rest_at_once() {
    let throttle = Throttle::new(LeakyBucket::per_second(100)).unwrap();
    for (place, (grant, waited)) in
        (0..).zip(join_all((0..60).map(|_| timed(throttle.acquire(1)))).await)
    {
        let expected = if place <= 50 {
            (None, ms(place * 10))
        } else {
            (Some(ms(510)), ms(0))
        };
        assert_eq!(
            (
                grant.err().and_then(|refusal| refusal.retry_after()),
                waited
            ),
            expected
        );
    }
}

#[test]
fn warm_up_reaches_full_rate() {
    let log = admitted(
        &WarmUp::per_second(10).period(ms(500)),
        steadily(ms(120), 250),
    );
    assert_eq!(
        log.iter().filter(|(time, _)| *time >= secs(5)).count(),
        250 - 42
    );
}

#[tokio::test(start_paused = true)]
async fn a_warm_up_ramps_under_load_and_cools_when_idle() {
    for (rate, paced) in [(90, false), (90, true), (3000, true), (2, false), (1, true)] {
        let quota = WarmUp::per_second(rate).period(secs(10));
        let throttle = Throttle::builder(if paced { quota.paced() } else { quota })
            .max_wait(secs(60))
            .max_waiting(99_999)
            .build()
            .unwrap();
        for _ in 0..2 {
            let waits = join_all((0..rate * 30).map(|_| timed(throttle.acquire(1)))).await;
            let passed = |from, to| {
                waits
                    .iter()
                    .filter(|(_, waited)| (secs(from)..secs(to)).contains(waited))
                    .count() as u32
            };
            assert!(
                passed(0, 1) <= rate * 2 / 5 + 1,
                "{} at first of {rate}",
                passed(0, 1)
            );
            assert!(
                passed(20, 30) >= rate * 19 / 2,
                "{} later of {rate}",
                passed(20, 30)
            );
            sleep(secs(60)).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn live_change_gives_no_free_burst() {
    async fn check<Q: Quota>(quota: impl Fn(u32) -> Q) {
        let throttle = Throttle::new(quota(10)).unwrap();
        let passing = || {
            (0..99)
                .take_while(|_| throttle.try_acquire(Demand::new().key("k")).is_ok())
                .count()
        };
        assert_eq!(passing(), 10);
        throttle.set_quota(quota(20)).unwrap();
        assert_eq!(passing(), 0);
        advance(ms(500)).await;
        assert_eq!(passing(), 10);
        advance(ms(500)).await;
        assert_eq!(passing(), 10);
    }
    check(TokenBucket::per_second).await;
    check(|rate| TokenBucket::per_second(rate).per_key()).await;
    check(|rate| {
        TokenBucket::per_second(1)
            .per_key()
            .except("k", TokenBucket::per_second(rate))
    })
    .await;
    check(|rate| TokenBucket::per_second(rate).and(Concurrency::new(1))).await;
    let promoted = |rate| {
        TokenBucket::per_second(10).per_key().except(
            if rate > 10 { "k" } else { "-" },
            TokenBucket::per_second(20),
        )
    };
    check(promoted).await;
    let demoted = |rate| {
        TokenBucket::per_second(20).per_key().except(
            if rate > 10 { "-" } else { "k" },
            TokenBucket::per_second(10),
        )
    };
    check(demoted).await;
}

#[tokio::test(start_paused = true)]
async fn a_live_change_keeps_what_windows_paces_and_slots_have_spent() {
    let changes = [
        (
            AnyQuota::new(SlidingWindow::per_second(1)),
            AnyQuota::new(SlidingWindow::per_minute(1)),
            Some(secs(60)),
        ),
        (
            AnyQuota::new(LeakyBucket::per_second(1)),
            AnyQuota::new(LeakyBucket::per_second(4)),
            Some(ms(250)),
        ),
        (
            AnyQuota::new(WarmUp::per_second(300)),
            AnyQuota::new(WarmUp::per_second(3)),
            Some(secs(1)),
        ),
        (
            AnyQuota::new(Concurrency::new(5)),
            AnyQuota::new(Concurrency::new(1)),
            None,
        ),
    ];
    for (old, new, wait) in changes {
        let throttle = Throttle::new(old).unwrap();
        let _grant = throttle.try_acquire(1).unwrap();
        throttle.set_quota(new).unwrap();
        assert_eq!(throttle.check(1).unwrap_err().retry_after(), wait);
        let other_kind = AnyQuota::new(TokenBucket::per_minute(1));
        throttle.set_quota(other_kind).unwrap();
        // A rate takes over what a rate has spent, but not the slots of a concurrency limit.
        assert_eq!(throttle.check(1).is_ok(), wait.is_none());
    }
}

fn every_rate_limit() -> [AnyQuota; 8] {
    [
        AnyQuota::new(TokenBucket::per_second(3).reserve(0.3, 1)),
        AnyQuota::new(TokenBucket::per_second(3)),
        AnyQuota::new(TokenBucket::per_second(3).per_key()),
        AnyQuota::new(LeakyBucket::per_second(3)),
        AnyQuota::new(SlidingWindow::per_second(3)),
        AnyQuota::new(FixedWindow::per_second(3)),
        AnyQuota::new(WarmUp::per_second(3)),
        AnyQuota::new(WarmUp::per_second(3).paced()),
    ]
}

#[test]
fn idle_years_huge_costs_and_a_still_or_backward_clock_give_no_free_permits() {
    for quota in every_rate_limit() {
        let limiter = quota.limiter("", Time::ZERO);
        for now in [Time::ZERO, Time::ZERO + secs(200 * 365 * 86_400)] {
            let passing = |now, cost| {
                (0..100)
                    .filter(|_| limiter.acquire(&Ask::new(now, cost)).is_ok())
                    .count()
            };
            let at_once = passing(now, 1);
            assert!((1..=3).contains(&at_once), "{quota:?} passed {at_once}");
            assert_eq!(
                passing(now, u32::MAX) + passing(now - secs(5), 1),
                0,
                "{quota:?}"
            );
            assert!(
                limiter
                    .check(&Ask::new(now, u32::MAX).behind(u64::MAX))
                    .is_err()
            );
            assert!(limiter.status(now).available <= 3);
        }
    }
}

#[test]
fn an_undone_grant_can_be_taken_once_more() {
    for quota in every_rate_limit() {
        let (limiter, ask) = (
            quota.limiter("", Time::ZERO),
            Ask::new(Time::ZERO + secs(9), 1),
        );
        while limiter.acquire(&ask).is_ok() {}
        limiter.undo(&ask, ask.now);
        assert!(
            limiter.acquire(&ask).is_ok() && limiter.acquire(&ask).is_err(),
            "{quota:?}"
        );
    }
}

#[test]
fn a_reserved_share_is_open_only_to_its_priority() {
    let throttle = Throttle::new(SlidingWindow::per_minute(10).reserve(0.3, 5)).unwrap();
    let passing = |priority| {
        (0..99)
            .take_while(|_| {
                throttle
                    .try_acquire(Demand::new().priority(priority))
                    .is_ok()
            })
            .count()
    };
    assert_eq!(throttle.check(8), Err(Refusal::TooCostly));
    assert_eq!((passing(4), passing(5)), (7, 3));
}

#[tokio::test]
#[ignore = "needs a release build, and 20 s of a quiet machine"]
async fn a_leaky_bucket_holds_its_rate_on_the_real_clock() {
    for (rate, calls) in [
        (0.1, 2),
        (170.0, 500),
        (5000.0, 15_000),
        (50_000.0, 150_000),
    ] {
        let throttle = Throttle::builder(LeakyBucket::per_second(rate))
            .max_wait(secs(60))
            .build()
            .unwrap();
        let start = std::time::Instant::now();
        let all = futures_util::stream::iter(0..calls)
            .map(|_| throttle.acquire(1))
            .buffered(5000);
        assert_eq!(
            all.filter(|grant| std::future::ready(grant.is_ok()))
                .count()
                .await,
            calls
        );
        let measured = (calls - 1) as f64 / start.elapsed().as_secs_f64();
        println!("{measured:.4} a second for {rate}");
        assert!((0.99..=1.0).contains(&(measured / rate)));
    }
}

#[test]
fn an_undone_grant_leaves_no_trace_in_later_windows() {
    for quota in every_rate_limit() {
        let (start, later) = (Time::ZERO + secs(9), Time::ZERO + secs(30));
        let [undone, untouched] = [true, false].map(|takes| {
            let (limiter, ask) = (quota.limiter("", Time::ZERO), Ask::new(start, 1));
            if takes {
                drop(limiter.acquire(&ask).unwrap());
                limiter.undo(&ask, start);
            }
            (0..10)
                .filter(|_| limiter.acquire(&Ask::new(later, 1)).is_ok())
                .count()
        });
        assert_eq!(undone, untouched, "{quota:?}");
    }
}
