//! Discovery against a real DNS server.

use std::net::SocketAddr;
use std::process::Command;

use http::{Request, Response};
use hyper::body::Incoming;
use tower_cluster::balance::RoundRobin;
use tower_cluster::config::Config;
use tower_cluster::transport::{Dns, Tls, Transport};
use tower_cluster::{Cluster, Description};

use crate::certificate::issue;
use crate::process::{Process, eventually, free_address};
use crate::server::*;

/// Answers for `.test` from `records` alone, and forwards nothing.
fn dnsmasq(address: SocketAddr, records: impl IntoIterator<Item = String>) -> Process {
    let mut command = Command::new("dnsmasq");
    command.args([
        "--no-daemon",
        "--conf-file=/dev/null",
        "--no-resolv",
        "--no-hosts",
        "--bind-interfaces",
        "--local=/test/",
    ]);
    command
        .arg("--listen-address=127.0.0.1")
        .arg(format!("--port={}", address.port()))
        .args(records);
    Process::listening(command.stderr(std::process::Stdio::null()), address)
}

fn hosts(count: u8) -> impl Iterator<Item = String> {
    (1..=count).map(|host| format!("--host-record=svc.test,127.0.0.{host}"))
}

fn follow(name: &str, server: SocketAddr) -> Transport {
    Transport::dns(Dns::new(name).server(server).refresh(ms(50), ms(100)))
}

#[tokio::test]
#[ignore = "needs dnsmasq"]
async fn dns_refresh_is_safe_and_regular() {
    let (resolver, port, mut servers) = (free_address(), free_address().port(), Vec::new());
    for host in 1..=4 {
        servers.push(
            Server::at(
                ([127, 0, 0, host], port).into(),
                None,
                move |_| async move { Ok(Response::new(text(host.to_string()))) },
            )
            .await,
        );
    }
    let mut dns = dnsmasq(resolver, hosts(3));
    let client = in_rotation()
        .http(follow(&format!("svc.test:{port}"), resolver).http2_only())
        .unwrap();
    until_ready(&client, 3).await;

    // First it says that the name is gone, and then it does not answer at all.
    for answers_at_all in [true, false] {
        drop(dns);
        dns = dnsmasq(
            if answers_at_all {
                resolver
            } else {
                free_address()
            },
            [],
        );
        eventually("the failure shows", async || {
            client.cluster().status().discovery_error.is_some()
        })
        .await;
        tokio::time::sleep(ms(300)).await;
        assert_eq!(answers(&client, 6).await, "112233");
    }
    let _dns = dnsmasq(resolver, hosts(4));
    until_ready(&client, 4).await;
    assert_eq!(
        (
            answers(&client, 4).await.as_str(),
            client.cluster().status().discovery_error
        ),
        ("1234", None)
    );
    assert!(servers.iter().all(|server| server.connections() == 1));
}

#[tokio::test]
#[ignore = "needs dnsmasq"]
async fn name_survives_resolution() {
    let (resolver, port, [authority, certificate, key]) =
        (free_address(), free_address().port(), issue("svc.test"));
    let names = async |request: Request<Incoming>| {
        Ok(Response::new(text(format!(
            "{} {};",
            request.extensions().get::<String>().unwrap(),
            request.uri()
        ))))
    };
    let at = |host| {
        Server::at(
            ([127, 0, 0, host], port).into(),
            Some([&certificate, &key]),
            names,
        )
    };
    let (servers, _dns) = ([at(1).await, at(2).await], dnsmasq(resolver, hosts(2)));
    let client = in_rotation()
        .http(
            follow(&format!("svc.test:{port}"), resolver)
                .tls(Tls::trusting(authority.as_bytes()).unwrap()),
        )
        .unwrap();
    until_ready(&client, 2).await;
    assert_eq!(
        answers(&client, 2).await,
        format!("svc.test https://svc.test:{port}/;").repeat(2)
    );
    assert!(servers.iter().all(|server| server.requests() == 1));
}

#[tokio::test]
#[ignore = "needs dnsmasq"]
async fn srv_records_give_weights_and_standbys_and_aaaa_records_count() {
    let (resolver, a, b, standby) = (
        free_address(),
        Server::saying("a").await,
        Server::saying("b").await,
        Server::saying("s").await,
    );
    let srv = |server: &Server, priority, weight| {
        format!(
            "--srv-host=_web._tcp.svc.test,svc.test,{},{priority},{weight}",
            server.address.port()
        )
    };
    let records = [
        srv(&a, 1, 30),
        srv(&b, 1, 10),
        srv(&standby, 2, 0),
        "--host-record=both.test,127.0.0.1,::1".to_owned(),
    ];
    let _dns = dnsmasq(resolver, hosts(1).chain(records));
    let client = in_rotation()
        .http(follow("_web._tcp.svc.test", resolver))
        .unwrap();
    until_ready(&client, 3).await;
    assert_eq!(answers(&client, 8).await, "aaaaaabb");
    drop((a, b));
    until_ready(&client, 1).await;
    eventually("the standby serves", async || {
        get(&client).await.is_ok_and(|name| name == "s")
    })
    .await;

    let both = Cluster::builder()
        .http(follow(
            &format!("both.test:{}", standby.address.port()),
            resolver,
        ))
        .unwrap();
    eventually("both families resolve", async || {
        both.cluster().status().providers.len() == 2
    })
    .await;
    let error = get(&Cluster::builder()
        .http(follow("missing.test:80", resolver))
        .unwrap())
    .await
    .unwrap_err()
    .to_string();
    assert!(error.contains("missing.test did not resolve"), "{error}");
}

#[tokio::test]
async fn a_malformed_name_is_an_error() {
    for name in ["svc.test", "svc.test:http", "_web._tcp.svc.test:80", ":80"] {
        assert!(
            Cluster::builder()
                .http(follow(name, free_address()))
                .unwrap_err()
                .to_string()
                .contains("name"),
            "{name}"
        );
    }
}

#[tokio::test]
#[ignore = "needs dnsmasq"]
async fn dns_serves_any_service() {
    let server = free_address();
    let _dns = dnsmasq(server, hosts(2));
    let resolver = Dns::new("svc.test:7").server(server).resolver().unwrap();
    let connect = |provider: &Description| {
        let name = provider.name().to_owned();
        tower::service_fn(move |()| std::future::ready(Ok::<_, std::io::Error>(name.clone())))
    };
    let builder = Cluster::builder().balance(RoundRobin::new());
    let cluster = builder
        .max_wait(ms(10_000))
        .resolve(resolver, connect)
        .unwrap();
    for expected in ["127.0.0.1:7", "127.0.0.2:7"] {
        assert_eq!(cluster.send(()).await.unwrap(), expected);
    }
}

/// `localhost` is answered with no query, so this asks no server.
#[tokio::test]
async fn a_reload_changes_the_dns_name() {
    let (a, b) = (Server::saying("a").await, Server::saying("b").await);
    let (folder, port) = (tempfile::tempdir().unwrap(), |server: &Server| {
        server.address.port()
    });
    let path = folder.path().join("cluster.toml");
    let write = |text: String| std::fs::write(&path, text).unwrap();
    write(format!("dns = 'localhost:{}'", port(&a)));
    let transport = Transport::config(Config::load(&path).unwrap());
    let client = Cluster::builder().http(transport).unwrap();
    let steps = [
        (format!("dns = 'localhost:{}'", port(&a)), "a"),
        (format!("dns = 'localhost:{}'", port(&b)), "b"),
        (format!("providers = ['{}']", a.address), "a"),
    ];
    for (text, name) in steps {
        write(text);
        let is_followed = async || get(&client).await.is_ok_and(|reply| reply == name);
        eventually("the new name is followed", is_followed).await;
    }
}
