//! When the store is slow, gone or back empty.

use std::time::Instant;

use futures_util::future::join_all;
use tower_cluster::limit::TokenBucket;
use tower_cluster::limit::shared::{Outage, Shareable, Store};

use crate::process::{eventually, free_address};
use crate::server::*;

#[tokio::test]
#[ignore = "needs redis-server"]
async fn silent_store_does_not_hang_calls() {
    let (_alone, redis) = (ALONE.lock().await, Redis::start());
    for (policy, expected) in [
        (Outage::Allow, 100),
        (Outage::Refuse, 0),
        (Outage::Share, 20),
    ] {
        let store = Store::single(redis.url())
            .timeout(ms(50))
            .connect()
            .await
            .unwrap();
        let name = format!("{policy:?}");
        let throttle = refusing(
            TokenBucket::per_minute(200)
                .shared(&store, &name)
                .on_outage(policy),
        );
        redis.process.signal("STOP");
        let start = Instant::now();
        let grants = join_all((0..100).map(|_| throttle.acquire(1))).await;
        assert!(start.elapsed() < ms(100), "{:?}", start.elapsed());
        assert_eq!(
            grants.iter().filter(|grant| grant.is_ok()).count(),
            expected
        );
        assert!(
            !store.status().is_up
                && throttle.status().degraded
                && store.status().last_error.unwrap().contains("no answer")
        );

        redis.process.signal("CONT");
        eventually("the store is back", async || !throttle.status().degraded).await;
        let total = || {
            redis
                .ask::<Option<u64>>(&format!("HGET tower-cluster:1:bucket:{name}: total"))
                .unwrap_or(0)
        };
        let before = total();
        assert_eq!((passing(&throttle, b"", 3).await, total() - before), (3, 3));
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn store_restart_is_survived() {
    let redis = Redis::start();
    let (store, address) = (redis.store().await, redis.address);
    let throttle = refusing(TokenBucket::per_minute(10).shared(&store, "restart"));
    assert_eq!(passing(&throttle, b"", 4).await, 4);
    redis.ask::<()>("SCRIPT FLUSH");
    assert_eq!(
        (passing(&throttle, b"", 3).await, store.status().last_error),
        (3, None)
    );
    assert_eq!(
        redis.ask::<u64>("HGET tower-cluster:1:bucket:restart: total"),
        7
    );

    drop(redis);
    let _empty = Redis::at(address, "", &[]);
    assert_eq!(passing(&throttle, b"", 11).await, 10);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_client_that_has_never_reached_the_store_keeps_to_its_first_share() {
    let address = free_address();
    let builder = || Store::single(format!("redis://{address}"));
    assert!(
        builder()
            .connect()
            .await
            .unwrap_err()
            .to_string()
            .contains("refused")
    );
    let store = builder().start_even_if_down().connect().await.unwrap();
    assert_eq!(
        passing(
            &refusing(
                TokenBucket::per_minute(40)
                    .shared(&store, "cold")
                    .first_share(0.25)
            ),
            b"",
            40
        )
        .await,
        10
    );
    let _redis = Redis::at(address, "", &[]);
    eventually("it connects by itself", async || store.status().is_up).await;
}

/// Four clients with skewed demand offer twice the quota. Returns what passed from the start of
/// `upheaval` to its end, as a share of the quota.
pub async fn share_of_quota_during(
    connect: impl AsyncFn() -> Store,
    upheaval: impl AsyncFnOnce(&[Store]),
) -> f64 {
    const RATE: u32 = 2000;
    let (stores, granted) = (
        join_all((0..4).map(|_| connect())).await,
        std::cell::Cell::new(0),
    );
    let client = async |(store, demand): (&Store, f64)| {
        let throttle = refusing(
            TokenBucket::per_second(RATE)
                .burst(200)
                .shared(store, "fleet"),
        );
        offer(&throttle, demand, ms(600_000), || {
            granted.set(granted.get() + 1)
        })
        .await;
    };
    let measure = async {
        tokio::time::sleep(ms(2500)).await;
        let (start, before) = (Instant::now(), granted.get());
        upheaval(&stores).await;
        f64::from(granted.get() - before) / start.elapsed().as_secs_f64() / f64::from(RATE)
    };
    tokio::select! {
        share = measure => share,
        _ = join_all(stores.iter().zip([2800.0, 400.0, 400.0, 400.0]).map(client)) => unreachable!(),
    }
}

pub async fn until_all(stores: &[Store], up: bool) {
    eventually("every store agrees", async || {
        stores.iter().all(|store| store.status().is_up == up)
    })
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_total_stays_near_the_quota_while_the_store_is_frozen_or_killed() {
    let _alone = ALONE.lock().await;
    for signal in ["STOP", "KILL"] {
        let redis = Redis::start();
        let (url, address) = (redis.url(), redis.address);
        let outage = async |stores: &[Store]| {
            redis.process.signal(signal);
            until_all(stores, false).await;
            tokio::time::sleep(ms(3000)).await;
            drop(redis);
            let _empty = Redis::at(address, "", &[]);
            until_all(stores, true).await;
        };
        let share = share_of_quota_during(
            async || Store::single(&url).connect().await.unwrap(),
            outage,
        )
        .await;
        println!("{signal}: {share:.3} of the quota");
        assert!((0.8..=1.2).contains(&share));
    }
}
