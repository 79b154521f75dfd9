//! What every kind of limit, and every wrapper of one, owes its queue: a true status, a true
//! forecast, and nothing minted or lost by a change of quota or a forgotten key.

use proptest::prelude::*;
use tokio::time::advance;
use tower_cluster::limit::custom::{Algorithm, Ask, Limiter, Wait};
use tower_cluster::limit::{
    AnyQuota, Concurrency, Demand, FixedWindow, Grant, LeakyBucket, LimitLayer, Quota,
    SlidingWindow, Throttle, TokenBucket, WarmUp,
};
use tower_cluster::{Refusal, Time};

use crate::rig::*;

fn at(millis: u64) -> Time {
    Time::ZERO + ms(millis)
}

fn urgent(now: Time, cost: u32) -> Ask<'static> {
    let mut ask = Ask::new(now, cost);
    ask.priority = u8::MAX;
    ask
}

fn take_all(limiter: &impl Limiter, now: Time) -> Vec<Grant> {
    (0..999)
        .map_while(|_| limiter.acquire(&urgent(now, 1)).ok())
        .collect()
}

fn due(limiter: &impl Limiter, ask: &Ask<'_>) -> Time {
    match limiter.check(ask).map_err(|denial| denial.wait) {
        Ok(()) => ask.now,
        Err(Wait::Until(time)) => time,
        Err(wait) => panic!("{wait:?}"),
    }
}

/// `quota` under each wrapper, and on each side of a stack.
fn wrapped(quota: impl Quota) -> [AnyQuota; 5] {
    let (quota, ample) = (AnyQuota::new(quota), TokenBucket::per_second(900));
    [
        quota.clone(),
        AnyQuota::new(quota.clone().refuse_after(ms(1))),
        AnyQuota::new(quota.clone().reserve(0.5, 1)),
        AnyQuota::new(quota.clone().and(ample)),
        AnyQuota::new(ample.and(quota)),
    ]
}

#[test]
fn the_status_shows_what_can_be_taken() {
    let kinds = [
        AnyQuota::new(TokenBucket::per_second(10)),
        AnyQuota::new(SlidingWindow::per_second(10)),
        AnyQuota::new(WarmUp::per_second(30)),
        AnyQuota::new(Concurrency::new(10)),
    ];
    let paces = [
        AnyQuota::new(LeakyBucket::per_second(10)),
        AnyQuota::new(WarmUp::per_second(30).paced()),
    ];
    let roomy = kinds.into_iter().flat_map(wrapped).map(|quota| (quota, 10));
    for (quota, capacity) in roomy.chain(paces.map(|quota| (quota, 1))) {
        let limiter = quota.limiter("", at(0));
        assert_eq!(limiter.status(at(5)).available, capacity, "{quota:?}");
        let _first = limiter.acquire(&urgent(at(5), 1)).unwrap();
        let status = limiter.status(at(5));
        assert_eq!(
            (status.available, status.capacity),
            (capacity - 1, capacity),
            "{quota:?}"
        );
        assert_eq!(
            take_all(&limiter, at(5)).len() as u64,
            capacity - 1,
            "{quota:?}"
        );
    }
}

#[test]
fn wrappers_pass_on_errors_undoing_and_changes() {
    for quota in wrapped(SlidingWindow::new(10, ms(0))) {
        assert!(
            quota
                .validate()
                .unwrap_err()
                .to_string()
                .contains("longer than zero"),
            "{quota:?}"
        );
    }
    let changes = wrapped(TokenBucket::per_second(20))
        .into_iter()
        .zip(wrapped(Concurrency::new(20)));
    for (quota, (faster, other_kind)) in wrapped(TokenBucket::per_second(10))
        .into_iter()
        .zip(changes)
    {
        assert!(LimitLayer::<_, ()>::new(Throttle::new(quota.clone()).unwrap()).is_ok());
        let limiter = quota.limiter("", at(0));
        let left = |now| limiter.status(at(now)).available;
        drop(limiter.acquire(&urgent(at(0), 7)).unwrap());
        limiter.undo(&urgent(at(0), 1), at(0));
        assert!(quota.retune(&limiter, at(0)) && left(0) == 4, "{quota:?}");
        assert!(faster.retune(&limiter, at(100)), "{quota:?}");
        assert_eq!([100, 149, 150, 9000].map(left), [5, 5, 6, 20], "{quota:?}");
        assert!(other_kind.retune(&limiter, at(9000)), "{quota:?}");
        assert_eq!(take_all(&limiter, at(9000)).len(), 20, "{quota:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_change_of_quota_keeps_what_a_key_or_a_pace_has_earned() {
    let keyed = Throttle::new(TokenBucket::per_second(10).per_key()).unwrap();
    let paced = Throttle::new(LeakyBucket::per_second(1)).unwrap();
    let costing = |cost| Demand::new().key("ann").cost(cost);
    advance(secs(7)).await;
    drop((
        keyed.try_acquire(costing(10)).unwrap(),
        paced.try_acquire(1).unwrap(),
    ));
    advance(ms(400)).await;
    keyed
        .set_quota(TokenBucket::per_second(100).per_key())
        .unwrap();
    paced.set_quota(LeakyBucket::per_second(10)).unwrap();
    assert_eq!(
        keyed.check(costing(5)).unwrap_err().retry_after(),
        Some(ms(10))
    );
    assert_eq!(paced.check(1).unwrap_err().retry_after(), Some(ms(60)));
}

#[tokio::test(start_paused = true)]
async fn a_reserve_and_a_shorter_wait_hold_at_their_edges_and_follow_a_change() {
    let reserving = |share| TokenBucket::per_minute(10).reserve(share, 1);
    let throttle = Throttle::new(reserving(0.3)).unwrap();
    assert_eq!(
        [7, 8].map(|cost| throttle.check(cost)),
        [Ok(()), Err(Refusal::TooCostly)]
    );
    throttle.set_quota(reserving(0.1)).unwrap();
    assert_eq!(
        [9, 10].map(|cost| throttle.check(cost)),
        [Ok(()), Err(Refusal::TooCostly)]
    );

    let within = |wait| LeakyBucket::per_second(10).refuse_after(ms(wait));
    let throttle = Throttle::new(within(99)).unwrap();
    drop(throttle.try_acquire(1).unwrap());
    assert!(throttle.acquire(1).await.is_err());
    throttle.set_quota(within(100)).unwrap();
    assert!(throttle.acquire(1).await.is_ok());

    for (wait, waited) in [(0, 0), (1, 500)] {
        let throttle = Throttle::new(Concurrency::new(1).refuse_after(ms(wait))).unwrap();
        let _held = throttle.try_acquire(1).unwrap();
        let (refusal, took) = timed(throttle.acquire(1)).await;
        assert_eq!((refusal.unwrap_err(), took), (Refusal::Busy, ms(waited)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_is_forgotten_once_it_is_idle_and_no_sooner() {
    async fn check(quota: impl Algorithm, busy_millis: u64) {
        let throttle = Throttle::new(quota.clone().per_key().max_keys(1)).unwrap();
        let overflowed_after = |key| {
            drop(throttle.try_acquire(Demand::new().key(key).cost(2)));
            throttle.status().overflowed
        };
        let held = throttle
            .try_acquire(Demand::new().key("ann").cost(2))
            .unwrap();
        advance(ms(busy_millis - 1)).await;
        assert_eq!(overflowed_after("bob"), 1, "{quota:?}");
        drop(held);
        advance(ms(1)).await;
        assert_eq!(overflowed_after("cy"), 1, "{quota:?}");
    }
    check(TokenBucket::per_second(10), 200).await;
    check(LeakyBucket::per_second(10), 200).await;
    check(SlidingWindow::per_second(10), 1000).await;
    check(WarmUp::per_second(30), 1000).await;
    check(Concurrency::new(10), 5000).await;
}

#[test]
fn a_free_or_undone_call_delays_no_other() {
    let paces = [
        AnyQuota::new(LeakyBucket::per_second(10)),
        AnyQuota::new(WarmUp::per_second(30).paced()),
    ];
    for quota in paces {
        let limiter = quota.limiter("", at(0));
        drop(limiter.acquire(&Ask::new(at(0), 1)).unwrap());
        drop(limiter.acquire(&Ask::new(at(150), 0)).unwrap());
        assert_eq!(due(&limiter, &Ask::new(at(150), 1)), at(150), "{quota:?}");
        drop(limiter.acquire(&Ask::new(at(300), 2)).unwrap());
        limiter.undo(&Ask::new(at(300), 2), at(300));
        assert_eq!(
            [2, 3].map(|cost| due(&limiter, &Ask::new(at(300), cost)) > at(300)),
            [false, true],
            "{quota:?}"
        );
        drop(limiter.acquire(&Ask::new(at(400), 1)).unwrap());
        limiter.undo(&Ask::new(at(300), 1), at(400));
        assert!(due(&limiter, &Ask::new(at(400), 1)) > at(400), "{quota:?}");
    }
}

/// What passes in each second, when a call comes every millisecond of the busy ones.
fn by_second(quota: &impl Quota, busy: impl Fn(u64) -> bool, retunes: bool) -> Vec<usize> {
    let limiter = quota.limiter("", at(0));
    let passes = |&millis: &u64| {
        let retuned = || !retunes || millis % 700 != 0 || quota.retune(&limiter, at(millis));
        busy(millis / 1000) && retuned() && limiter.acquire(&Ask::new(at(millis), 1)).is_ok()
    };
    (0..16)
        .map(|second| (second * 1000..(second + 1) * 1000).filter(passes).count())
        .collect()
}

#[test]
fn a_change_to_the_same_quota_changes_nothing() {
    let warm_up = WarmUp::per_second(90).period(secs(6));
    let quotas = [
        AnyQuota::new(TokenBucket::per_second(170)),
        AnyQuota::new(LeakyBucket::per_second(170)),
        AnyQuota::new(SlidingWindow::per_second(170)),
        AnyQuota::new(warm_up),
        AnyQuota::new(warm_up.paced()),
    ];
    for quota in quotas {
        let [retuned, untouched] =
            [true, false].map(|retunes| by_second(&quota, |second| second / 3 != 3, retunes));
        assert_eq!(retuned, untouched, "{quota:?}");
    }
}

#[test]
fn a_paced_warm_up_follows_the_ramp_of_a_counted_one() {
    let warm_up = WarmUp::per_second(30).period(secs(8));
    let [counted, paced] =
        [warm_up.buckets(1), warm_up.paced()].map(|quota| by_second(&quota, |_| true, false));
    assert_eq!((counted[0], counted[15]), (10, 30));
    assert!(
        counted
            .iter()
            .zip(&paced)
            .all(|(counted, paced)| counted.abs_diff(*paced) <= 5),
        "{counted:?} {paced:?}"
    );
}

#[test]
fn a_warm_up_stays_as_warm_at_another_rate() {
    let ramp = |rate| WarmUp::per_second(rate).period(secs(10)).buckets(1);
    let limiter = ramp(300).limiter("", at(0));
    (0..7).for_each(|second| drop(take_all(&limiter, at(second * 1000))));
    let before = limiter.status(at(7000)).capacity;
    assert!(ramp(3000).retune(&limiter, at(7000)));
    assert!((120..250).contains(&before) && limiter.status(at(7000)).capacity / 10 == before);
}

#[tokio::test(start_paused = true)]
async fn a_bucket_that_is_changed_as_it_starts_is_still_full() {
    let throttle = Throttle::new(TokenBucket::per_second(10)).unwrap();
    throttle.set_quota(TokenBucket::per_second(5)).unwrap();
    assert_eq!(throttle.status().available, 5);
}

#[test]
fn a_cost_that_would_take_centuries_to_pace_is_never_granted() {
    let limiter = LeakyBucket::per_minute(1).limiter("", at(0));
    drop(limiter.acquire(&Ask::new(at(0), 1)).unwrap());
    assert_eq!(
        limiter.check(&Ask::new(at(0), u32::MAX)).unwrap_err().wait,
        Wait::Never
    );
}

#[test]
fn a_cost_that_fills_a_cold_second_passes_at_once_and_a_larger_one_after_its_quiet() {
    let limiter = WarmUp::per_second(30).limiter("", at(0));
    assert_eq!(
        [10, 11, 30].map(|cost| due(&limiter, &Ask::new(at(0), cost))),
        [0, 1100, 3000].map(at)
    );
    assert_eq!(
        limiter.check(&Ask::new(at(0), 31)).unwrap_err().wait,
        Wait::Never
    );
}

proptest! {
    #![proptest_config(cases(200))]

    /// A queue refuses a call at once on the strength of this forecast.
    #[test]
    fn a_turn_behind_others_is_forecast_exactly_or_early(
        limit in 3..40_u32,
        earlier in prop::collection::vec(0..400_u64, 1..30),
        ahead in 1..150_u64,
    ) {
        let warm_up = WarmUp::per_second(limit).period(secs(3));
        let quotas = [
            (AnyQuota::new(TokenBucket::per_second(limit)), true),
            (AnyQuota::new(FixedWindow::per_second(limit)), true),
            (AnyQuota::new(SlidingWindow::per_second(limit).buckets(4)), true),
            (AnyQuota::new(SlidingWindow::per_second(limit)), false),
            (AnyQuota::new(LeakyBucket::per_second(limit)), false),
            (AnyQuota::new(warm_up), false),
            (AnyQuota::new(warm_up.paced()), false),
        ];
        for (quota, is_exact) in quotas {
            let (limiter, mut now) = (quota.limiter("", at(0)), at(0));
            for &gap in &earlier {
                now = now + ms(gap);
                drop(limiter.acquire(&Ask::new(now, 1)));
            }
            let (asked, forecast) = (now, due(&limiter, &Ask::new(now, 1).behind(ahead)));
            for _ in 0..=ahead {
                now = due(&limiter, &Ask::new(now, 1));
                drop(limiter.acquire(&Ask::new(now, 1)).unwrap());
            }
            prop_assert!(forecast <= now + std::time::Duration::from_nanos(2), "{quota:?}: {forecast:?} for {now:?}");
            prop_assert!(!is_exact || forecast == now, "{quota:?}: {forecast:?} for {now:?}");
            let at_full_rate = secs(ahead / u64::from(limit)).saturating_sub(secs(1));
            prop_assert!(forecast.since(asked) >= at_full_rate, "{quota:?}: {forecast:?}");
        }
    }
}
