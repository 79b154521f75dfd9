//! A queue's books as waiters come, go and move.

use futures_util::FutureExt;
use tokio::time::sleep;
use tower_cluster::balance::Ring;
use tower_cluster::limit::{Demand, LeakyBucket, Quota, Throttle, TokenBucket};
use tower_cluster::route::{Invocation, Tags};
use tower_cluster::{CallPolicy, Refusal};

use crate::rig::*;

/// Ten permits a second, all spent.
fn drained() -> Throttle<TokenBucket> {
    let throttle = Throttle::builder(TokenBucket::per_second(10))
        .max_waiting(3)
        .build()
        .unwrap();
    drop(throttle.try_acquire(10).unwrap());
    throttle
}

#[tokio::test(start_paused = true)]
async fn a_refusal_counts_those_who_wait_and_not_those_who_have_left() {
    let throttle = drained();
    let mut queue: Vec<_> = (0..3).map(|_| throttle.acquire(1)).collect();
    sleep(ms(1)).await;
    let told = async || throttle.acquire(10).await.unwrap_err();
    assert_eq!(
        told().await,
        Refusal::Limited {
            retry_after: ms(1299)
        }
    );
    queue.truncate(1);
    assert_eq!(
        told().await,
        Refusal::Limited {
            retry_after: ms(1099)
        }
    );
    queue.extend((0..3).map(|_| throttle.acquire(1)));
    assert_eq!(throttle.waiting(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_cheap_waiter_goes_as_soon_as_the_costly_one_before_it_leaves() {
    let throttle = drained();
    let (costly, cheap) = (throttle.acquire(4), throttle.acquire(1));
    sleep(ms(150)).await;
    drop(costly);
    assert_eq!(timed(cheap).await.1, ms(0));
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_never_collects_does_not_take_its_successors_place_with_it() {
    let throttle = drained();
    let served = throttle.acquire(1);
    sleep(ms(100)).await;
    assert!(throttle.check(1).is_err());
    let successor = throttle.acquire(2);
    drop(served);
    assert!(successor.await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_newcomer_that_is_due_sooner_brings_the_timer_forward() {
    let throttle = Throttle::new(LeakyBucket::per_second(10).per_key()).unwrap();
    let costing = |key, cost| Demand::new().key(key).cost(cost);
    drop(["slow", "quick"].map(|key| throttle.try_acquire(costing(key, 1)).unwrap()));
    let _slow = throttle.acquire(costing("slow", 4));
    sleep(ms(10)).await;
    assert_eq!(timed(throttle.acquire(costing("quick", 1))).await.1, ms(90));
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_comes_to_wait_for_something_else_lets_those_behind_it_by() {
    let each = builder()
        .balance(by_key())
        .limit_each(LeakyBucket::per_second(3));
    let cluster = each
        .limit_all(LeakyBucket::per_second(100))
        .list(entries(&nodes::<2>()))
        .unwrap();
    let ring = Ring::new([("a", 1), ("b", 1)]).unwrap();
    let cold = (0..)
        .map(|key| key.to_string())
        .find(|key| ring.owner(key) != ring.owner("hot"))
        .unwrap();
    let _hot = [(); 2].map(|()| call(&cluster, keyed("hot")));
    assert_eq!(timed(call(&cluster, keyed(cold))).await.1, ms(10));
}

#[tokio::test(start_paused = true)]
async fn a_costly_waiter_saves_up_against_other_routes_and_slows_no_other_key() {
    let [a, b] = nodes();
    let cluster = builder()
        .route(Tags::new(|job: &Job| job.attachment("tag").into()))
        .limit_all(TokenBucket::per_second(100).burst(10).per_key())
        .list([a.entry(), b.described(|d| d.tag("b"))])
        .unwrap();
    let costing = |cost: u32| Job {
        extra_cost: cost - 1,
        ..job()
    };
    call(&cluster, costing(10)).await.unwrap();
    let costly = timed(call(&cluster, costing(10)));
    assert!(call(&cluster, keyed("other")).now_or_never().is_some());
    let rivals = open_loop(&cluster, ms(5), vec![with("tag", "b"); 30]);
    assert_eq!(
        tokio::join!(costly, rivals).0,
        (Ok("a".to_owned()), ms(100))
    );
}

#[tokio::test(start_paused = true)]
async fn a_call_that_costs_nothing_waits_behind_nobody() {
    let quota = TokenBucket::per_second(10).burst(1);
    for builder in [builder().limit_all(quota), builder().limit_each(quota)] {
        let free = CallPolicy::new().cost(|_| 0);
        let cluster = (builder
            .for_methods(["Ping"], free)
            .list(entries(&nodes::<1>())))
        .unwrap();
        let _waiting = [(); 5].map(|()| call(&cluster, job()));
        let ping = call(&cluster, calling("Ping")).now_or_never();
        assert_eq!(ping, Some(Ok("a".to_owned())));
    }
}
