//! Timeouts and every way of making more than one attempt.

use std::sync::{Arc, Mutex};

use tokio::time::sleep;
use tower::ServiceExt;
use tower_cluster::balance::RoundRobin;
use tower_cluster::health::Budget;
use tower_cluster::limit::{Concurrency, TokenBucket};
use tower_cluster::{Delivery, FailBack, Failover, Hedge, ProviderState};

use crate::rig::*;

const BROKEN: Mode = Mode::Failing(Fault::Broken);
const REFUSING: Mode = Mode::Failing(Fault::Refused);

fn when_safe() -> Failover<Job> {
    Failover::new().repeatable(|job: &Job| job.safe)
}

fn in_rotation(failover: Failover<Job>) -> Builder {
    builder().balance(RoundRobin::new()).failover(failover)
}

fn attempts(fleet: &[Node]) -> usize {
    fleet.iter().map(Node::calls).sum()
}

#[tokio::test(start_paused = true)]
async fn retry_goes_elsewhere() {
    for (name, builder) in strategies() {
        let fleet @ [a, _] = &nodes();
        let failover = Failover::new().retries(1).budget(None);
        let cluster = builder
            .failover(failover)
            .breaker(None)
            .list(entries(fleet))
            .unwrap();
        a.set(REFUSING);
        assert_eq!(in_turn(&cluster, 1000).await.of("b"), 1000, "{name}");
        assert!(
            a.calls() > 0
                && a.state()
                    .calls
                    .windows(2)
                    .all(|pair| pair[0].1.key != pair[1].1.key),
            "{name}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn sent_write_is_not_repeated() {
    let run = async |mode, job| {
        let fleet @ [a, _] = &nodes();
        a.set(mode)
            .takes(if mode == REFUSING { ms(0) } else { secs(60) });
        let cluster = in_rotation(when_safe().retries(2))
            .attempt_timeout(secs(1))
            .list(entries(fleet))
            .unwrap();
        (
            timed(call(&cluster, job)).await,
            attempts(fleet),
            in_flight(&cluster),
        )
    };
    assert_eq!(
        run(Mode::Healthy, job()).await,
        ((Err(Error::TimedOut), secs(1)), 1, 0)
    );
    assert_eq!(
        run(REFUSING, job()).await,
        ((Ok("b".to_owned()), ms(0)), 2, 0)
    );
    assert_eq!(
        run(Mode::Healthy, safe()).await,
        ((Ok("b".to_owned()), secs(1)), 2, 0)
    );
    assert_eq!(
        run(Mode::PanicsInCall, job()).await,
        ((Err(Error::Panicked), ms(0)), 1, 0)
    );
    assert_eq!(
        run(Mode::PanicsInCall, safe()).await,
        ((Ok("b".to_owned()), ms(0)), 2, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn retry_budget_is_exact() {
    for (failover, calls, retries) in [
        (when_safe().budget(Budget::ratio(0.6)), 100, 60),
        (when_safe(), 5000, 1010),
    ] {
        let fleet = nodes::<5>();
        fleet.iter().for_each(|node| _ = node.set(BROKEN));
        // Nobody is avoided, so no retry backs off, and the reserve has no time to refill.
        let cluster = in_rotation(failover)
            .breaker(None)
            .list(entries(&fleet))
            .unwrap();
        let replies = replies(&cluster, vec![safe(); calls]).await;
        assert!(
            replies
                .iter()
                .all(|reply| *reply == Err(Error::Provider(Fault::Broken)))
        );
        assert_eq!(attempts(&fleet), calls + retries);
    }
}

#[tokio::test(start_paused = true)]
async fn a_lone_provider_gets_resends_at_once_and_retries_after_a_back_off() {
    for (mode, expected, wait) in [
        (BROKEN, 3, ms(60)..ms(92)),
        (REFUSING, 6, ms(0)..ms(1)),
        (Mode::Failing(Fault::BadRequest), 1, ms(0)..ms(1)),
    ] {
        let [a] = nodes();
        let cluster = in_rotation(when_safe())
            .list([a.set(mode).entry()])
            .unwrap();
        let (reply, took) = timed(call(&cluster, safe())).await;
        assert!(matches!(reply, Err(Error::Provider(_))));
        assert_eq!((a.calls(), wait.contains(&took)), (expected, true));
    }
}

#[tokio::test(start_paused = true)]
async fn every_attempt_pays_its_token_and_can_be_edited() {
    let fleet @ [a, b] = &nodes();
    a.set(BROKEN).takes(ms(300));
    let stamp = in_rotation(when_safe())
        .timeout(secs(1))
        .edit_attempt(|job, attempt| {
            job.id += attempt.time_left.unwrap().as_millis() as u64 + u64::from(attempt.number);
        });
    let cluster = stamp
        .limit_each(TokenBucket::per_minute(1))
        .list(entries(fleet))
        .unwrap();
    assert_eq!(call(&cluster, safe()).await.unwrap(), "b");
    assert_eq!([a, b].map(|node| node.state().calls[0].1.id), [1001, 702]);
    assert!(matches!(
        call(&cluster, safe()).await,
        Err(Error::Limited { .. })
    ));
}

#[tokio::test(start_paused = true)]
async fn the_timeout_covers_waiting_and_blames_only_a_provider_that_had_its_chance() {
    let [a] = nodes();
    let timed_builder = builder()
        .timeout(ms(300))
        .timeout_of(|job| (job.id > 0).then(|| ms(job.id)));
    let cluster = timed_builder
        .limit_each(TokenBucket::per_second(4).burst(1))
        .list([a.takes(secs(9)).entry()])
        .unwrap();
    let (first, second, third) = tokio::join!(
        timed(call(&cluster, job())),
        timed(call(&cluster, job())),
        timed(call(&cluster, job()))
    );
    assert_eq!(
        [first, second],
        [
            (Err(Error::TimedOut), ms(300)),
            (Err(Error::TimedOut), ms(300))
        ]
    );
    assert_eq!(
        third,
        (
            Err(Error::Limited {
                retry_after: ms(500)
            }),
            ms(0)
        )
    );
    assert_eq!(
        (status(&cluster, "a").sent, status(&cluster, "a").failed),
        (2, 1)
    );
    a.set(Mode::NotReady);
    sleep(secs(1)).await;
    assert_eq!(
        timed(call(&cluster, Job { id: 20, ..job() })).await,
        (Err(Error::TimedOut), ms(20))
    );
    assert_eq!(cluster.status().waiting, 0);
}

#[tokio::test(start_paused = true)]
async fn a_frozen_provider_is_ejected_by_its_timeouts() {
    let fleet @ [a, _] = &nodes();
    a.takes(secs(3600));
    let cluster = builder()
        .balance(RoundRobin::new())
        .timeout(ms(100))
        .list(entries(fleet))
        .unwrap();
    assert_eq!(
        (
            in_turn(&cluster, 100).await.of("TimedOut"),
            status(&cluster, "a").state
        ),
        (5, ProviderState::Ejected)
    );
}

#[tokio::test(start_paused = true)]
async fn a_fork_takes_the_first_good_reply_and_cancels_the_rest() {
    let fleet @ [a, b, c] = &nodes();
    _ = (a.set(BROKEN).takes(ms(1)), b.takes(ms(50)), c.takes(ms(20)));
    let cluster = in_rotation(when_safe().retries(0).fork(5))
        .list(entries(fleet))
        .unwrap();
    assert_eq!(
        timed(call(&cluster, safe())).await,
        (Ok("c".to_owned()), ms(20))
    );
    assert_eq!(
        (
            attempts(fleet),
            in_flight(&cluster),
            status(&cluster, "b").failed
        ),
        (3, 0, 0)
    );
    call(&cluster, job()).await.ok();
    assert_eq!(attempts(fleet), 4);
}

#[tokio::test(start_paused = true)]
async fn a_hedge_goes_after_its_delay_within_its_budget() {
    let fleet @ [a, b] = &nodes();
    _ = (a.takes(secs(1)), b.takes(ms(5)));
    let hedged =
        |budget| in_rotation(when_safe().hedge(Hedge::after(ms(30)).budget(Budget::ratio(budget))));
    let cluster = hedged(1.0).list(entries(fleet)).unwrap();
    assert_eq!(
        (timed(call(&cluster, safe())).await, in_flight(&cluster)),
        ((Ok("b".to_owned()), ms(35)), 0)
    );

    b.takes(secs(1));
    let cluster = hedged(0.05).list(entries(fleet)).unwrap();
    replies(&cluster, vec![safe(); 200]).await;
    replies(&cluster, vec![job(); 200]).await;
    assert_eq!(attempts(fleet), 2 + 400 + 10);
}

#[tokio::test(start_paused = true)]
async fn a_hedge_learns_its_percentile() {
    let fleet = nodes::<2>();
    let cluster =
        in_rotation(when_safe().hedge(Hedge::at_quantile(0.9).budget(Budget::ratio(1.0))))
            .list(entries(&fleet))
            .unwrap();
    for round in 0..4000 {
        fleet
            .iter()
            .for_each(|node| _ = node.takes(ms(1 + round * 37 % 100)));
        call(&cluster, safe()).await.unwrap();
    }
    assert!(attempts(&fleet).abs_diff(4400) < 80, "{}", attempts(&fleet));
}

#[tokio::test(start_paused = true)]
async fn a_broadcast_gives_each_providers_result() {
    let [a, b, c, d] = nodes();
    let providers = [
        a.takes(ms(10)).entry(),
        b.set(BROKEN).takes(ms(10)).entry(),
        c.weighing(0),
        d.set(Mode::ReadinessFails).entry(),
    ];
    let cluster = in_rotation(when_safe()).list(providers).unwrap();
    let expected = [
        ("a", Ok("a".to_owned())),
        ("b", Err(Error::Provider(Fault::Broken))),
        (
            "d",
            Err(Error::NoProvider {
                cause: Some("d: poll_ready failed: Broken".into()),
            }),
        ),
    ];
    assert_eq!(
        timed(cluster.broadcast(safe())).await,
        (
            expected
                .map(|(name, reply)| (name.to_owned(), reply))
                .to_vec(),
            ms(10)
        )
    );
    assert_eq!(a.calls(), 1);
}

#[tokio::test(start_paused = true)]
async fn fail_safe_answers_with_the_fallback() {
    let cluster = builder()
        .list(entries(&[]))
        .unwrap()
        .fail_safe(|error| format!("cached, since {error}"));
    assert_eq!(
        cluster.oneshot(job()).await.unwrap(),
        "cached, since no provider is available"
    );
}

#[tokio::test(start_paused = true)]
async fn fail_back_queues_what_it_may_repeat_and_reports_what_it_gives_up() {
    let ([a], given_up) = (nodes(), Arc::new(Mutex::new(Vec::new())));
    let report = Arc::clone(&given_up);
    let settings =
        FailBack::new(move |job: Job, error| report.lock().unwrap().push((job.id, error)));
    let cluster = builder().list([a.set(BROKEN).entry()]).unwrap();
    let service = cluster
        .fail_back(settings.capacity(1).repeatable(|job| job.safe))
        .unwrap();
    let send = async |id, safe| service.clone().oneshot(Job { id, safe, ..job() }).await;
    let failure = Err(Error::Provider(Fault::Broken));
    assert_eq!(
        [
            send(1, false).await,
            send(2, true).await,
            send(3, true).await
        ],
        [failure.clone(), Ok(Delivery::Queued), failure]
    );
    sleep(secs(16)).await;
    assert_eq!(
        (a.calls(), &*given_up.lock().unwrap()),
        (6, &vec![(2, Some(Error::Provider(Fault::Broken)))])
    );

    a.set(REFUSING);
    assert_eq!(
        (send(4, false).await, service.queued()),
        (Ok(Delivery::Queued), 1)
    );
    a.set(Mode::Healthy);
    sleep(secs(60)).await;
    assert_eq!(
        (a.calls(), service.queued(), given_up.lock().unwrap().len()),
        (8, 0, 1)
    );
    assert_eq!(send(5, false).await, Ok(Delivery::Answered("a".to_owned())));
}

#[cfg(feature = "quanta")]
#[tokio::test]
async fn timeouts_fire_on_the_quanta_clock() {
    let [a] = nodes();
    let cluster = builder()
        .clock(tower_cluster::Clock::quanta())
        .timeout(ms(20))
        .list([a.takes(secs(20)).entry()])
        .unwrap();
    assert_eq!(call(&cluster, job()).await, Err(Error::TimedOut));
}

#[tokio::test(start_paused = true)]
async fn under_overload_calls_are_sent_while_they_can_still_be_answered() {
    for builder in [
        builder().limit_each(TokenBucket::per_second(100).burst(1)),
        builder().limit_each(Concurrency::new(5)),
    ] {
        let [a] = nodes();
        let cluster = builder
            .timeout(ms(200))
            .list([a.takes(ms(50)).entry()])
            .unwrap();
        let served = paced(&cluster, ms(5), 2000).await;
        assert!(
            served.of("a") >= 1000 && a.calls() <= served.of("a") + 5,
            "{served:?} of {}",
            a.calls()
        );
    }
}
