//! Breakers, ejection and active checks.

use tokio::time::sleep;
use tower::{Layer, Service, ServiceExt};
use tower_cluster::balance::RoundRobin;
use tower_cluster::health::{Breaker, BreakerLayer};
use tower_cluster::limit::{Concurrency, Quota, TokenBucket};
use tower_cluster::{InFlight, Outcome, ProviderState};

use crate::rig::*;

const BROKEN: Mode = Mode::Failing(Fault::Broken);

fn in_rotation(builder: Builder, fleet: &[Node]) -> Cluster {
    builder
        .balance(RoundRobin::new())
        .list(entries(fleet))
        .unwrap()
}

fn ejected(cluster: &Cluster) -> usize {
    cluster
        .status()
        .providers
        .iter()
        .filter(|provider| provider.state == ProviderState::Ejected)
        .count()
}

#[tokio::test(start_paused = true)]
async fn ejections_double_up_to_a_cap_and_end_with_a_good_probe() {
    let fleet @ [a, _] = &nodes();
    let (cluster, start) = (in_rotation(builder(), fleet), tokio::time::Instant::now());
    a.set(BROKEN);
    paced(&cluster, ms(100), 2400).await;
    let probes: Vec<_> = a.state().calls[5..]
        .iter()
        .map(|(time, _)| (*time - start).as_secs() / 10)
        .collect();
    assert_eq!(probes, [1, 3, 7, 15, 23]);
    a.set(Mode::Healthy);
    sleep(secs(80)).await;
    assert_eq!(
        (in_turn(&cluster, 20).await.of("a"), ejected(&cluster)),
        (10, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn the_error_and_slow_ratios_eject_what_failures_in_a_row_would_not() {
    let fleet @ [a, _] = &nodes();
    let cluster = in_rotation(builder().max_ejected(1.0), fleet);
    for round in 0..100 {
        a.set(if round % 3 == 0 {
            Mode::Healthy
        } else {
            BROKEN
        });
        in_turn(&cluster, 2).await;
    }
    assert_eq!((ejected(&cluster), status(&cluster, "a").failed), (1, 32));

    let fleet @ [a, b] = &nodes();
    let cluster = in_rotation(
        builder().breaker(Breaker::new().window(10).slow_calls(ms(50), 0.8)),
        fleet,
    );
    _ = (a.takes(ms(51)), b.takes(ms(50)));
    assert_eq!(
        (
            in_turn(&cluster, 40).await.of("a"),
            status(&cluster, "b").state
        ),
        (8, ProviderState::Ready)
    );
}

#[tokio::test(start_paused = true)]
async fn the_callers_faults_eject_nobody() {
    let fleet @ [a, _] = &nodes();
    let cluster = in_rotation(builder(), fleet);
    a.set(Mode::Failing(Fault::BadRequest));
    assert_eq!(
        (
            in_turn(&cluster, 100).await.of("b"),
            status(&cluster, "a").failed
        ),
        (50, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn probe_slot_is_never_lost() {
    for run in ["limited", "dropped", "not counted", "never ends"] {
        let [a] = nodes();
        let once_a_key = TokenBucket::per_minute(1).per_key();
        let cluster = builder()
            .max_ejected(1.0)
            .max_wait(ms(0))
            .limit_each(once_a_key)
            .list([a.set(BROKEN).entry()])
            .unwrap();
        assert_eq!(in_turn(&cluster, 6).await.of("NoProvider"), 1);
        sleep(secs(10)).await;
        a.set(Mode::Failing(Fault::BadRequest));
        let probe = call(
            &cluster,
            keyed(if run == "limited" { "0" } else { "probe" }),
        );
        let _stuck = match run {
            "never ends" => {
                assert_eq!(call(&cluster, keyed("second")).await, Err(NO_PROVIDER));
                sleep(secs(10)).await;
                Some(probe)
            }
            "dropped" => Some(probe).filter(|_| false),
            _ => probe.await.map(|_| unreachable!()).ok(),
        };
        a.set(Mode::Healthy);
        assert!(call(&cluster, keyed("next")).await.is_ok(), "{run}");
        assert_eq!(ejected(&cluster), 0, "{run}");
    }
}

#[tokio::test(start_paused = true)]
async fn ejection_cap_holds() {
    for (cap, most) in [(0.75, 3), (0.5, 2), (0.0, 0)] {
        let fleet = nodes::<4>();
        fleet[1..].iter().for_each(|node| _ = node.set(BROKEN));
        let (cluster, mut seen, mut served) =
            (in_rotation(builder().max_ejected(cap), &fleet), 0, 0);
        for _ in 0..4000 {
            served += usize::from(call(&cluster, job()).await.is_ok());
            seen = ejected(&cluster).max(seen);
            sleep(ms(10)).await;
        }
        assert_eq!((seen, served > 3960), (most, true), "{served}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_ejected_provider_serves_when_no_other_can() {
    let fleet @ [a, b] = &nodes();
    let cluster = in_rotation(builder(), fleet);
    eject(&cluster, a).await;
    b.set(Mode::ReadinessFails);
    let served = in_turn(&cluster, 5).await;
    assert_eq!((served.of("Provider(Broken)"), ejected(&cluster)), (5, 1));
    a.set(Mode::Healthy);
    assert_eq!(
        (in_turn(&cluster, 5).await.of("a"), ejected(&cluster)),
        (5, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn a_provider_that_is_left_alone_is_no_longer_ejected() {
    let fleet @ [a, _] = &nodes();
    let cluster = in_rotation(builder(), fleet);
    eject(&cluster, a).await;
    cluster.handle().remove("b").await.unwrap();
    assert_eq!(ejected(&cluster), 0);
}

#[tokio::test(start_paused = true)]
async fn a_recovered_provider_warms_up_again() {
    let fleet @ [a, _] = &nodes();
    let cluster = in_rotation(builder().warm_up(secs(100)), fleet);
    eject(&cluster, a).await;
    a.set(Mode::Healthy);
    sleep(secs(10)).await;
    in_turn(&cluster, 4).await;
    sleep(secs(25)).await;
    assert!(in_turn(&cluster, 1000).await.of("a").abs_diff(200) <= 2);
}

#[tokio::test(start_paused = true)]
async fn active_checks_take_an_idle_provider_out_and_bring_it_back() {
    let fleet @ [a, b, _] = &nodes();
    let cluster = in_rotation(
        builder().check_every(secs(1), async |provider| provider.call(job()).await.is_ok()),
        fleet,
    );
    _ = (a.set(BROKEN), b.takes(secs(3600)));
    sleep(secs(3)).await;
    assert_eq!(in_turn(&cluster, 30).await.of("c"), 30);
    assert_eq!(
        (status(&cluster, "a").state, status(&cluster, "a").sent),
        (ProviderState::Down, 0)
    );
    _ = (a.set(Mode::Healthy), b.takes(ms(0)));
    sleep(secs(3)).await;
    assert_eq!(in_turn(&cluster, 30).await.of("c"), 10);
}

#[tokio::test(start_paused = true)]
async fn a_completion_keeps_a_call_in_flight_and_reports_its_outcome_later() {
    let streaming = builder()
        .balance(RoundRobin::new())
        .completion(|call: InFlight, name: String| (name, call));
    let mut cluster = streaming.list(entries(&nodes::<2>())).unwrap();
    for _ in 0..50 {
        let (name, stream) = cluster.call(job()).await.unwrap();
        assert_eq!(cluster.status().provider(&name).unwrap().in_flight, 1);
        stream.finish(if name == "a" {
            Outcome::ProviderFault
        } else {
            Outcome::Success
        });
    }
    let states: Vec<_> = cluster
        .status()
        .providers
        .iter()
        .map(|provider| (provider.state, provider.in_flight))
        .collect();
    assert_eq!(
        states,
        [(ProviderState::Ejected, 0), (ProviderState::Ready, 0)]
    );
}

#[tokio::test(start_paused = true)]
async fn the_breaker_is_also_a_layer() {
    let [a] = nodes();
    let mut guarded = BreakerLayer::new(Breaker::new().failures_in_a_row(2))
        .unwrap()
        .layer(a.set(BROKEN).link());
    let mut next = async || guarded.ready().await.unwrap().call(job());
    for expected in [
        Error::Provider(Fault::Broken),
        Error::Provider(Fault::Broken),
        Error::BreakerOpen {
            retry_after: secs(10),
        },
    ] {
        assert_eq!(next().await.await, Err(expected));
    }
    sleep(secs(10)).await;
    drop(next().await);
    assert_eq!(next().await.await, Err(Error::Provider(Fault::Broken)));
    assert_eq!(
        next().await.await,
        Err(Error::BreakerOpen {
            retry_after: secs(20)
        })
    );
    sleep(secs(20)).await;
    a.set(Mode::Healthy);
    assert!(next().await.await.is_ok() && next().await.await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_waiter_brings_a_probe_forward() {
    let fleet @ [a, _] = &nodes();
    let cluster = in_rotation(
        builder().limit_each(Concurrency::new(1)).max_wait(secs(30)),
        fleet,
    );
    eject(&cluster, a).await;
    a.set(Mode::Healthy);
    let _held = call(&cluster, job());
    assert_eq!(
        timed(call(&cluster, job())).await,
        (Ok("a".to_owned()), secs(5))
    );
}

#[tokio::test(start_paused = true)]
async fn every_provider_of_a_warm_fleet_ramps_when_it_comes_back() {
    for name in ["a", "b"] {
        let random = builder().balance(tower_cluster::balance::WeightedRandom::new());
        let cluster = random
            .warm_up(secs(100))
            .list(entries(&nodes::<2>()))
            .unwrap();
        let switch = tower_cluster::DownSwitch::new();
        let switched = tower_cluster::Description::new(name).switch(switch.clone());
        cluster
            .handle()
            .apply(tower_cluster::Update::new().describe(switched))
            .await
            .unwrap();
        switch.down("restarting");
        switch.up();
        sleep(secs(25)).await;
        assert!(
            in_turn(&cluster, 1000).await.of(name).abs_diff(200) <= 40,
            "{name}"
        );
    }
}
