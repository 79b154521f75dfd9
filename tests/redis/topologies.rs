//! Redis Cluster, Sentinel, passwords and TLS.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tower_cluster::limit::shared::{Shareable, Store, StoreBuilder};
use tower_cluster::limit::{Quota, TokenBucket};

use crate::certificate::issue;
use crate::limits::algorithms;
use crate::outages::{share_of_quota_during, until_all};
use crate::process::{eventually, free_address};
use crate::server::*;

#[tokio::test]
#[ignore = "needs redis-server"]
async fn one_check_one_slot() {
    let buses = [(); 3].map(|()| free_address().port());
    let nodes = buses.map(|bus| {
        Redis::at(
            free_address(),
            &format!("cluster-enabled yes\ncluster-port {bus}"),
            &[],
        )
    });
    for (node, (first, last)) in nodes
        .iter()
        .zip([(0, 5000), (5001, 11_000), (11_001, 16_383)])
    {
        node.ask::<()>(&format!("CLUSTER ADDSLOTSRANGE {first} {last}"));
        node.ask::<()>(&format!(
            "CLUSTER MEET 127.0.0.1 {} {}",
            nodes[0].address.port(),
            buses[0]
        ));
    }
    eventually("the cluster forms", async || {
        nodes.iter().all(|node| {
            node.ask::<String>("CLUSTER INFO")
                .contains("cluster_state:ok")
        })
    })
    .await;
    let store = Store::cluster([nodes[0].url()])
        .timeout(PATIENT)
        .connect()
        .await
        .unwrap();
    for (quota, at_once) in algorithms(&store, 5, ms(60_000)) {
        let throttle = &refusing(quota.per_key());
        let keys = (0..20).map(|number| {
            if number % 2 == 0 {
                format!("{{tag}}{number}")
            } else {
                format!("user}}{number}{{")
            }
        });
        let passed = futures_util::future::join_all(
            keys.map(async |key| passing(throttle, key.as_bytes(), 10).await),
        )
        .await;
        assert_eq!(passed, [at_once as usize; 20]);
    }
    assert!(
        store.status().last_error.is_none()
            && nodes.iter().all(|node| node.ask::<u32>("DBSIZE") > 10)
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_sentinel_failover_needs_no_help() {
    let _alone = ALONE.lock().await;
    let master = Redis::at(free_address(), "repl-diskless-sync-delay 0", &[]);
    let replica = Redis::at(
        free_address(),
        &format!("replicaof 127.0.0.1 {}", master.address.port()),
        &[],
    );
    eventually("the replica syncs", async || {
        replica
            .ask::<String>("INFO replication")
            .contains("master_link_status:up")
    })
    .await;
    let watch = format!(
        "sentinel monitor main 127.0.0.1 {} 1\nsentinel down-after-milliseconds main 1000",
        master.address.port()
    );
    let sentinel = Redis::at(free_address(), &watch, &["--sentinel"]);
    let failover = async |stores: &[Store]| {
        master.process.signal("KILL");
        until_all(stores, false).await;
        until_all(stores, true).await;
        let total = || replica.ask::<Option<u64>>("HGET tower-cluster:1:bucket:fleet: total");
        let before = total();
        eventually("the new master counts", async || total() != before).await;
    };
    let share = share_of_quota_during(
        async || {
            Store::sentinel([sentinel.url()], "main")
                .connect()
                .await
                .unwrap()
        },
        failover,
    )
    .await;
    println!("failover: {share:.3} of the quota");
    assert!((0.8..=1.2).contains(&share));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn passwords_and_tls_work_and_a_wrong_one_is_a_clear_error_that_hides_it() {
    let (folder, [authority, certificate, key], secure) = (
        tempfile::tempdir().unwrap(),
        issue("127.0.0.1"),
        free_address(),
    );
    let file = |name, text| {
        (
            std::fs::write(folder.path().join(name), text),
            folder.path().join(name),
        )
            .1
    };
    let config = format!(
        "requirepass s3cret\ntls-port {}\ntls-auth-clients no\ntls-cert-file {:?}\ntls-key-file {:?}",
        secure.port(),
        file("cert.pem", certificate),
        file("key.pem", key)
    );
    let redis = Redis::at(free_address(), &config, &[]);
    let over_tls = || Store::single(format!("rediss://:s3cret@{secure}"));
    let store = over_tls()
        .trusting(authority.as_bytes())
        .timeout(PATIENT)
        .connect()
        .await
        .unwrap();
    assert_eq!(
        passing(
            &refusing(TokenBucket::per_minute(3).shared(&store, "tls")),
            b"",
            9
        )
        .await,
        3
    );

    let wrong: [(StoreBuilder, &str); 5] = [
        (
            Store::single(format!("redis://:s3cret-not@{}", redis.address)).start_even_if_down(),
            "password",
        ),
        (
            Store::single(redis.url()).start_even_if_down(),
            "authentication",
        ),
        (Store::single("radish://:s3cret@127.0.0.1"), "url"),
        (Store::cluster(["redis://:s3cret@127.0.0.1:port"]), "url"),
        (over_tls(), "certificate"),
    ];
    for (builder, expected) in wrong {
        let error = (format!("{builder:?}") + &builder.connect().await.unwrap_err().to_string())
            .to_lowercase();
        assert!(
            error.contains(expected) && !error.contains("s3cret"),
            "{error}"
        );
    }
}

/// No distribution ships so old a Redis, so a relay rewrites the version in a real one's reply.
#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_server_that_is_too_old_is_a_clear_error() {
    let (redis, relay) = (
        Redis::start(),
        TcpListener::bind("127.0.0.1:0").await.unwrap(),
    );
    let (url, real) = (
        format!("redis://{}", relay.local_addr().unwrap()),
        redis.address,
    );
    tokio::spawn(async move {
        let (mut commands, mut to_client) = relay.accept().await.unwrap().0.into_split();
        let (mut replies, mut to_redis) = TcpStream::connect(real).await.unwrap().into_split();
        tokio::spawn(async move { tokio::io::copy(&mut commands, &mut to_redis).await });
        let mut reply = [0; 4096];
        while let Ok(length @ 1..) = replies.read(&mut reply).await {
            if let [b'$', b'1', b'\r', b'\n', version, ..] = &mut reply[..length] {
                *version = b'4';
            }
            to_client.write_all(&reply[..length]).await.unwrap();
        }
    });
    let connected = Store::single(url).timeout(PATIENT).connect().await;
    let error = connected.unwrap_err().to_string();
    assert!(error.contains("version 4, and 5 is needed"), "{error}");
}
