//! Discovery against a real DNS server.

use std::net::{Ipv6Addr, SocketAddr};
use std::process::Command;

use http::{Request, Response};
use hyper::body::Incoming;
use tokio::net::UdpSocket;
use tower_cluster::balance::RoundRobin;
use tower_cluster::config::Config;
use tower_cluster::transport::{Dns, HttpClient, Tls, Transport};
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
async fn srv_records_give_weights_and_standbys() {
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
    let records = [srv(&a, 1, 30), srv(&b, 1, 10), srv(&standby, 2, 0)];
    let _dns = dnsmasq(resolver, hosts(1).chain(records));
    let client = in_rotation()
        .http(follow("_web._tcp.svc.test", resolver))
        .unwrap();
    until_ready(&client, 3).await;
    assert_eq!(answers(&client, 8).await, "aaaaaabb");
    drop((a, b));
    eventually("the standby serves", async || {
        get(&client).await.is_ok_and(|name| name == "s")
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

fn names(client: &HttpClient) -> Vec<String> {
    let providers = client.cluster().status().providers.into_iter();
    providers.map(|provider| provider.name).collect()
}

#[tokio::test]
#[ignore = "needs dnsmasq"]
async fn a_dual_stack_host_is_one_provider_that_either_family_reaches() {
    let (resolver, port, standby) = (
        free_address(),
        free_address().port(),
        Server::saying("s").await,
    );
    let records = [
        "--host-record=both.test,127.0.0.1,::1".to_owned(),
        format!("--srv-host=_web._tcp.svc.test,both.test,{port},1,1"),
        format!(
            "--srv-host=_web._tcp.svc.test,both.test,{},2,1",
            standby.address.port()
        ),
    ];
    let _dns = dnsmasq(resolver, records);
    for (address, name) in [
        (([127, 0, 0, 1], port).into(), "4"),
        ((Ipv6Addr::LOCALHOST, port).into(), "6"),
    ] {
        let _only = Server::at(address, None, move |_| async move {
            Ok(Response::new(text(name)))
        })
        .await;
        for (dns_name, providers) in [
            (&*format!("both.test:{port}"), 1),
            ("_web._tcp.svc.test", 2),
        ] {
            let client = Cluster::builder().http(follow(dns_name, resolver)).unwrap();
            assert_eq!(answers(&client, 100).await, name.repeat(100));
            assert_eq!(names(&client).len(), providers);
        }
    }
}

/// Passes queries on to `upstream` after `delay`, but never those for AAAA records.
async fn without_aaaa(upstream: SocketAddr, delay: std::time::Duration) -> SocketAddr {
    let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
    let address = socket.local_addr().unwrap();
    tokio::spawn(async move {
        let (onward, mut packet) = (UdpSocket::bind("127.0.0.1:0").await.unwrap(), [0; 2048]);
        while let Ok((length, client)) = socket.recv_from(&mut packet).await {
            let name_end = 12 + packet[12..].iter().position(|&byte| byte == 0).unwrap();
            if packet[name_end + 2] != 28 {
                tokio::time::sleep(delay).await;
                onward.send_to(&packet[..length], upstream).await.unwrap();
                let length = onward.recv(&mut packet).await.unwrap();
                socket.send_to(&packet[..length], client).await.unwrap();
            }
        }
    });
    address
}

#[tokio::test]
#[ignore = "needs dnsmasq"]
async fn a_first_call_survives_unanswered_aaaa_queries_and_a_slow_server() {
    let (resolver, server) = (free_address(), Server::saying("a").await);
    let _dns = dnsmasq(resolver, hosts(1));
    for delay in [ms(0), ms(700)] {
        let name = format!("svc.test:{}", server.address.port());
        let transport = follow(&name, without_aaaa(resolver, delay).await);
        let client = Cluster::builder()
            .timeout(delay + ms(1000))
            .http(transport)
            .unwrap();
        assert_eq!(get(&client).await.unwrap(), "a");
    }
}

#[tokio::test]
#[ignore = "needs dnsmasq"]
async fn both_families_stop_at_the_same_name_of_the_search_list() {
    let records = ["svc.near.test,127.0.0.1", "svc.far.test,127.0.0.2,::1"];
    let resolver = free_address();
    let _dns = dnsmasq(
        resolver,
        records.map(|record| format!("--host-record={record}")),
    );
    let port = free_address().port();
    let _unrelated = Server::at((Ipv6Addr::LOCALHOST, port).into(), None, async |_| {
        Ok(Response::new(text("far")))
    })
    .await;
    let dns = Dns::new(format!("svc:{port}")).server(resolver).search([
        "none.test",
        "near.test",
        "far.test",
    ]);
    let client = Cluster::builder().http(Transport::dns(dns)).unwrap();
    assert!(get(&client).await.is_err());
    assert_eq!(names(&client), [format!("127.0.0.1:{port}")]);
}

#[tokio::test]
#[ignore = "needs dnsmasq"]
async fn an_srv_target_of_a_dot_removes_every_provider() {
    let (resolver, server) = (free_address(), Server::saying("a").await);
    let record = format!(
        "--srv-host=_web._tcp.svc.test,svc.test,{}",
        server.address.port()
    );
    let dns = dnsmasq(resolver, hosts(1).chain([record]));
    let client = Cluster::builder()
        .http(follow("_web._tcp.svc.test", resolver))
        .unwrap();
    assert_eq!(get(&client).await.unwrap(), "a");
    drop(dns);
    let _dns = dnsmasq(resolver, ["--srv-host=_web._tcp.svc.test".to_owned()]);
    eventually("none is left", async || names(&client).is_empty()).await;
}
