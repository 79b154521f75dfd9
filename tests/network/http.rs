//! Connections, outcomes, replayed bodies and errors, over both versions of HTTP.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use http::{Request, Response, StatusCode};
use http_body::Frame;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;
use tower::discover::Change;
use tower_cluster::balance::ConsistentHash;
use tower_cluster::config::Config;
use tower_cluster::health::Budget;
use tower_cluster::limit::{LimitLayer, Quota, Throttle, TokenBucket};
use tower_cluster::transport::{Tls, Transport, TransportError, header};
use tower_cluster::{CallOptions, Cluster, Failover, Hedge, Outcome, ProviderState};

use crate::certificate::issue;
use crate::process::{eventually, free_address};
use crate::server::*;

fn put(chunks: &[Bytes]) -> Request<Body> {
    Request::put("/")
        .body(streamed(stream::iter(chunks.to_vec()).map(Frame::data)))
        .unwrap()
}

fn chunks(count: u8, size: usize) -> Vec<Bytes> {
    (0..count)
        .map(|number| vec![b'a' + number % 26; size].into())
        .collect()
}

/// Names the two so that round robin tries `first` first.
fn ordered(first: &Server, second: &Server) -> Transport {
    Transport::addresses(
        [(first, 2), (second, 1)].map(|(server, weight)| {
            tower_cluster::Description::from(server.address).weight(weight)
        }),
    )
}

#[tokio::test]
async fn dead_address_is_not_ready() {
    for protocol in PROTOCOLS {
        let (alive, dead) = (Server::saying("a").await, free_address());
        let no_retries = in_rotation().failover(Failover::http().budget(Budget::ratio(0.0)));
        let client = no_retries
            .http(protocol(
                Transport::addresses([alive.address, dead]).max_backoff(ms(100)),
            ))
            .unwrap();
        assert_eq!(answers(&client, 100).await, "a".repeat(100));
        let _late = Server::at(dead, None, async |_| Ok(Response::new(text("b")))).await;
        until_ready(&client, 2).await;
        assert_eq!(answers(&client, 4).await, "aabb");
        assert!(
            client
                .cluster()
                .status()
                .providers
                .iter()
                .all(|provider| provider.failed == 0)
        );
    }
}

#[tokio::test]
async fn retried_body_is_identical() {
    for (protocol, frames_read) in PROTOCOLS
        .into_iter()
        .flat_map(|protocol| [0, 1, 99].map(|read| (protocol, read)))
    {
        let failing = Server::new(move |request: Request<Incoming>| async move {
            request
                .into_body()
                .into_data_stream()
                .take(frames_read)
                .count()
                .await;
            Err("gave up".into())
        });
        let (a, b) = (failing.await, Server::new(echo).await);
        let client = in_rotation()
            .failover(Failover::http().repeat_idempotent())
            .http(protocol(ordered(&a, &b)))
            .unwrap();
        until_ready(&client, 2).await;
        let body = chunks(3, 10 * 1024);
        assert_eq!(
            fetch(&client, put(&body)).await.unwrap().as_bytes(),
            body.concat()
        );
        assert_eq!((a.requests(), b.requests()), (1, 1));

        if frames_read == 99 {
            let (large, client) = (
                chunks(16, 64 * 1024),
                in_rotation()
                    .failover(Failover::http().repeat_idempotent())
                    .http(protocol(ordered(&a, &b)))
                    .unwrap(),
            );
            until_ready(&client, 2).await;
            assert!(fetch(&client, put(&large)).await.is_err());
            assert_eq!((a.requests(), b.requests()), (2, 1));
            assert_eq!(
                fetch(&client, put(&large)).await.unwrap().as_bytes(),
                large.concat()
            );
        }
    }
}

#[tokio::test]
async fn only_idempotent_methods_are_repeated_and_only_when_asked() {
    let (a, b) = (
        Server::new(async |_| Ok(Response::builder().status(503).body(text("a"))?)).await,
        Server::saying("b").await,
    );
    for (failover, method, expected) in [
        (Failover::http(), "GET", "a"),
        (Failover::http().repeat_idempotent(), "POST", "a"),
        (Failover::http().repeat_idempotent(), "GET", "b"),
    ] {
        let client = in_rotation()
            .failover(failover)
            .http(ordered(&a, &b))
            .unwrap();
        until_ready(&client, 2).await;
        assert_eq!(
            fetch(
                &client,
                Request::builder().method(method).body(text("")).unwrap()
            )
            .await
            .unwrap(),
            expected
        );
    }
}

#[tokio::test]
async fn a_hedge_reads_the_same_body_while_it_is_still_arriving() {
    for protocol in PROTOCOLS {
        let stuck =
            Server::new(async |request| (echo(request).await, std::future::pending().await).1)
                .await;
        let b = Server::new(echo).await;
        let hedged = Failover::http()
            .repeat_idempotent()
            .hedge(Hedge::after(ms(5)).budget(Budget::ratio(1.0)));
        let client = in_rotation()
            .failover(hedged)
            .http(protocol(ordered(&stuck, &b)))
            .unwrap();
        until_ready(&client, 2).await;
        let slowly = stream::iter(chunks(5, 3))
            .then(async |chunk| (tokio::time::sleep(ms(10)).await, Frame::data(chunk)).1);
        assert_eq!(
            fetch(&client, Request::put("/").body(streamed(slowly)).unwrap())
                .await
                .unwrap(),
            "aaabbbcccdddeee"
        );
    }
}

/// A bare HTTP/2 server that does `act` to its connection on the first request.
async fn raw_http2(
    act: fn(
        &mut h2::server::Connection<tokio::net::TcpStream, Bytes>,
        h2::server::SendResponse<Bytes>,
    ),
) -> std::net::SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        let mut connection = h2::server::handshake(listener.accept().await.unwrap().0)
            .await
            .unwrap();
        let (_request, respond) = connection.accept().await.unwrap().unwrap();
        act(&mut connection, respond);
        while connection.accept().await.is_some() {}
    });
    address
}

#[tokio::test]
async fn only_what_the_peer_disowns_counts_as_never_sent() {
    let outcome = async |address| {
        let (report, first) = std::sync::mpsc::channel();
        let client = Cluster::builder()
            .on_report(move |_, attempt| report.send(attempt.outcome()).unwrap_or(()))
            .timeout(ms(1000))
            .http(Transport::addresses([address]).http2_only())
            .unwrap();
        assert!(client.send(Request::<Body>::default()).await.is_err());
        first.recv().unwrap().unwrap()
    };
    assert_eq!(
        outcome(raw_http2(|_, mut stream| stream.send_reset(h2::Reason::REFUSED_STREAM)).await)
            .await,
        Outcome::NeverSent
    );
    assert_eq!(
        outcome(raw_http2(|_, mut stream| stream.send_reset(h2::Reason::INTERNAL_ERROR)).await)
            .await,
        Outcome::ProviderFault
    );
    let goes_away =
        raw_http2(|connection, _stream| connection.abrupt_shutdown(h2::Reason::NO_ERROR));
    assert_eq!(outcome(goes_away.await).await, Outcome::ProviderFault);

    // By hand, because h2's server never disowns a stream: SETTINGS, then GOAWAY with a last stream id.
    for (last_stream, expected) in [(0, Outcome::NeverSent), (1, Outcome::ProviderFault)] {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(async move {
            let mut tcp = listener.accept().await.unwrap().0;
            tcp.write_all(&[0, 0, 0, 4, 0, 0, 0, 0, 0]).await.unwrap();
            tokio::time::sleep(ms(300)).await;
            tcp.write_all(&[0, 0, 8, 7, 0, 0, 0, 0, 0, 0, 0, 0, last_stream, 0, 0, 0, 0])
                .await
                .unwrap();
            tokio::time::sleep(ms(100)).await;
        });
        assert_eq!(outcome(address).await, expected);
    }
}

#[tokio::test]
async fn retry_after_pauses_a_provider_up_to_a_cap() {
    let a = Server::new(async |_| {
        Ok(Response::builder()
            .status(429)
            .header("retry-after", "86400")
            .body(text("a"))?)
    })
    .await;
    let b = Server::saying("b").await;
    let client = in_rotation()
        .http(ordered(&a, &b).max_pause(ms(1000)))
        .unwrap();
    until_ready(&client, 2).await;
    assert_eq!(
        (
            answers(&client, 6).await.as_str(),
            state_of(&client, a.address)
        ),
        ("abbbbb", ProviderState::Down)
    );
    until_ready(&client, 2).await;
}

#[tokio::test]
async fn a_streaming_call_is_in_flight_until_its_body_ends_or_is_dropped() {
    let server = Server::new(move |_| async move { Ok(Response::new(endless())) }).await;
    for protocol in PROTOCOLS {
        let client = Cluster::builder()
            .timeout(ms(5000))
            .http(protocol(to(&[&server])))
            .unwrap();
        let in_flight = || client.cluster().status().providers[0].in_flight;
        let mut response = client.send(Request::<Body>::default()).await.unwrap();
        assert!(response.frame().await.is_some() && in_flight() == 1);
        drop(response);
        assert_eq!(in_flight(), 0);
    }
}

#[tokio::test]
async fn http1_connections_are_reused_and_capped() {
    let server =
        Server::new(async |request| (tokio::time::sleep(ms(5)).await, echo(request).await).1).await;
    let client = Cluster::builder()
        .max_wait(ms(20_000))
        .http(to(&[&server]).max_connections(4))
        .unwrap();
    assert!(
        join_all((0..100).map(|_| get(&client)))
            .await
            .iter()
            .all(Result::is_ok)
    );
    assert_eq!((server.connections(), server.requests()), (4, 100));

    let closing = Server::new(async |_| {
        Ok(Response::builder()
            .header("connection", "close")
            .body(text("c"))?)
    })
    .await;
    assert_eq!(
        answers(&Cluster::builder().http(to(&[&closing])).unwrap(), 50)
            .await
            .len(),
        50
    );
}

#[tokio::test]
async fn a_failing_request_body_is_the_callers_fault() {
    let server = Server::new(echo).await;
    for protocol in PROTOCOLS {
        let client = Cluster::builder().http(protocol(to(&[&server]))).unwrap();
        let broken = http_body_util::StreamBody::new(stream::iter([
            Ok(Frame::data(Bytes::from("x"))),
            Err("disk error"),
        ]));
        assert!(
            client
                .send(Request::put("/").body(broken).unwrap())
                .await
                .is_err()
        );
        assert_eq!(client.cluster().status().providers[0].failed, 0);
    }
}

#[tokio::test]
async fn a_path_check_takes_a_provider_out_and_back() {
    let is_well = Arc::new(AtomicBool::new(false));
    let health = Arc::clone(&is_well);
    let a = Server::new(move |request: Request<Incoming>| {
        let status = if request.uri().path() == "/healthz" && !health.load(SeqCst) {
            500
        } else {
            200
        };
        async move { Ok(Response::builder().status(status).body(text("a"))?) }
    });
    let (a, b) = (a.await, Server::saying("b").await);
    let client = in_rotation()
        .http(to(&[&a, &b]).check_path("/healthz", ms(200)))
        .unwrap();
    eventually("a is down", async || {
        state_of(&client, a.address) == ProviderState::Down
    })
    .await;
    assert_eq!(answers(&client, 4).await, "bbbb");
    is_well.store(true, SeqCst);
    until_ready(&client, 2).await;
}

#[tokio::test]
async fn errors_name_the_provider_and_the_cause() {
    for wrong in [
        "",
        "no-port",
        "host:99999",
        "http://host:80/path?key=secret",
        "http://host:99999",
        "user:secret@host:80",
        "ftp://host:21",
        "a b:1",
    ] {
        let error = Cluster::builder()
            .http(Transport::addresses([wrong]))
            .unwrap_err()
            .to_string();
        assert!(
            (error.contains("address") || error.contains("name")) && !error.contains("secret"),
            "{error}"
        );
    }
    let ([authority, certificate, key], [stranger, ..]) = (issue("svc.test"), issue("svc.test"));
    let secure = Server::at(free_address(), Some([&certificate, &key]), echo).await;
    let trusting = |pem: &str, name| {
        to(&[&secure])
            .tls(Tls::trusting(pem.as_bytes()).unwrap())
            .name(name)
    };
    let smtp = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (other_protocol, dead) = (smtp.local_addr().unwrap(), free_address());
    tokio::spawn(async move {
        let mut open = Vec::new();
        while let Ok((mut tcp, _)) = smtp.accept().await {
            tcp.write_all(b"220 ready\r\n").await.ok();
            open.push(tcp);
        }
    });
    let cases = [
        (Transport::addresses([dead]), dead, "refused"),
        (
            trusting(&stranger, "svc.test"),
            secure.address,
            "invalid peer certificate",
        ),
        (
            to(&[&secure]).tls(Tls::new().unwrap()).name("svc.test"),
            secure.address,
            "invalid peer certificate",
        ),
        (
            trusting(&authority, "other.test"),
            secure.address,
            "not valid for name \"other.test\"",
        ),
        (
            Transport::addresses([other_protocol]).http2_only(),
            other_protocol,
            "HTTP/2",
        ),
    ];
    join_all(cases.map(async |(transport, address, cause)| {
        let error = get(&Cluster::builder()
            .max_wait(ms(1500))
            .http(transport)
            .unwrap())
        .await
        .unwrap_err()
        .to_string();
        assert!(
            error.contains(&address.to_string()) && error.contains(cause),
            "{error}"
        );
    }))
    .await;
    assert!(
        get(&Cluster::builder()
            .http(trusting(&authority, "svc.test"))
            .unwrap())
        .await
        .is_ok()
    );
}

#[tokio::test]
async fn any_discover_of_addresses_works_and_a_header_gives_the_key() {
    let (a, b) = (Server::saying("a").await, Server::saying("b").await);
    let changes = [
        a.address.to_string(),
        "nonsense".to_owned(),
        format!("http://{}", b.address),
    ];
    let changes = stream::iter(changes.map(|address| {
        Ok::<_, std::convert::Infallible>(Change::Insert(address.clone(), address))
    }));
    let client = Cluster::builder()
        .balance(ConsistentHash::new(header("X-User")))
        .http(Transport::discover(changes))
        .unwrap();
    let ask = async |user: usize| {
        fetch(
            &client,
            Request::get("/")
                .header("x-user", user)
                .body(text(""))
                .unwrap(),
        )
        .await
        .unwrap()
    };
    let owners = join_all((0..40).map(ask)).await;
    assert!(owners.contains(&"a".into()) && owners.contains(&"b".into()));
    assert_eq!(join_all((0..40).map(ask)).await, owners);
}

#[tokio::test]
async fn a_client_from_a_file_follows_it() {
    let (a, b, folder) = (
        Server::saying("a").await,
        Server::saying("b").await,
        tempfile::tempdir().unwrap(),
    );
    let path = folder.path().join("cluster.toml");
    let write = |rest: &str| {
        std::fs::write(
            &path,
            format!("providers = ['{}', '{}'{rest}", a.address, b.address),
        )
        .unwrap()
    };
    write(&format!(
        "]\nroutes.conditions = ['method = GET => port = {}']",
        a.address.port()
    ));
    let client = Cluster::builder()
        .http(Transport::config(Config::load(&path).unwrap()))
        .unwrap();
    assert_eq!(answers(&client, 5).await, "aaaaa");
    write(", 'nonsense']");
    eventually("the file is rejected", async || {
        client.config_error().is_some()
    })
    .await;
    write(&format!(
        "]\nroutes.conditions = ['attachments[:path] = /* => port = {}']",
        b.address.port()
    ));
    eventually("the file is applied", async || {
        get(&client).await.unwrap() == "b"
    })
    .await;
    assert_eq!((client.config_error(), a.connections() < 3), (None, true));
}

#[tokio::test]
async fn an_axum_gateway_proxies_and_answers_429_with_retry_after() {
    let backend = Server::new(async |request: Request<Incoming>| {
        Ok(Response::new(text(format!(
            "{} {:?}",
            request.uri(),
            request.headers()["host"]
        ))))
    })
    .await;
    let upstream = Cluster::builder().http(to(&[&backend])).unwrap();
    let proxy = move |request: axum::extract::Request| upstream.send(request);
    let proxy = move |request| futures_util::FutureExt::map(proxy(request), Result::unwrap);
    let per_user =
        LimitLayer::builder(Throttle::new(TokenBucket::per_minute(1).per_key()).unwrap())
            .key(header("x-user"))
            .build()
            .unwrap()
            .http();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let client = Cluster::builder()
        .http(Transport::addresses([listener.local_addr().unwrap()]).name("shop.test"))
        .unwrap();
    tokio::spawn(
        axum::serve(
            listener,
            axum::Router::new().fallback(proxy).layer(per_user),
        )
        .into_future(),
    );
    let as_user = |user| {
        Request::get("/cart?id=1")
            .header("x-user", user)
            .body(text(""))
            .unwrap()
    };
    assert_eq!(
        fetch(&client, as_user("ann")).await.unwrap(),
        r#"/cart?id=1 "shop.test""#
    );
    let refused = client.send(as_user("ann")).await.unwrap();
    assert_eq!(refused.status(), StatusCode::TOO_MANY_REQUESTS);
    assert!(
        (50..=60).contains(
            &refused.headers()["retry-after"]
                .to_str()
                .unwrap()
                .parse()
                .unwrap()
        )
    );
    assert!(
        fetch(&client, as_user("bob"))
            .await
            .unwrap()
            .starts_with("/cart")
    );
}

#[tokio::test]
async fn a_gateways_own_refusal_pauses_it_for_nobody_else() {
    let limited = tower_cluster::Error::<()>::Limited {
        retry_after: std::time::Duration::from_secs(60),
    };
    let refuse = move || {
        std::future::ready(tower_cluster::transport::error_response::<axum::body::Body>(&limited))
    };
    let gateway = axum::Router::new()
        .route("/ann", axum::routing::get(refuse))
        .fallback(async || "welcome");
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let client = Cluster::builder()
        .http(Transport::addresses([listener.local_addr().unwrap()]))
        .unwrap();
    tokio::spawn(axum::serve(listener, gateway).into_future());
    let get = |path| Request::get(path).body(text("")).unwrap();
    assert_eq!(
        client.send(get("/ann")).await.unwrap().status(),
        StatusCode::TOO_MANY_REQUESTS
    );
    assert_eq!(fetch(&client, get("/bob")).await.unwrap(), "welcome");
}

/// Counts the chunks that are alive, which is what the client holds of the stream.
#[tokio::test]
async fn streaming_a_gibibyte_keeps_memory_flat() {
    static CHUNK: [u8; 1 << 15] = [7; 1 << 15];
    static ALIVE: AtomicUsize = AtomicUsize::new(0);
    struct Counted;
    impl AsRef<[u8]> for Counted {
        fn as_ref(&self) -> &[u8] {
            &CHUNK
        }
    }
    impl Drop for Counted {
        fn drop(&mut self) {
            ALIVE.fetch_sub(1, SeqCst);
        }
    }
    let length = async |body: Incoming| {
        body.into_data_stream()
            .fold(0, async |sum, chunk| sum + chunk.unwrap().len())
            .await
    };
    let server = Server::new(move |request: Request<Incoming>| async move {
        Ok(Response::new(text(
            length(request.into_body()).await.to_string(),
        )))
    })
    .await;
    let client = Cluster::builder()
        .failover(Failover::http().repeat_idempotent())
        .http(to(&[&server]))
        .unwrap();
    let chunk = |_| {
        assert!(ALIVE.fetch_add(1, SeqCst) < 64);
        Frame::data(Bytes::from_owner(Counted))
    };
    let upload = Request::put("/")
        .body(streamed(stream::iter(0..1 << 15).map(chunk)))
        .unwrap();
    assert_eq!(
        fetch(&client, upload).await.unwrap(),
        (1_u64 << 30).to_string()
    );
}

#[tokio::test]
async fn a_provider_joins_a_running_client_by_its_address() {
    let (a, b) = (Server::saying("a").await, Server::saying("b").await);
    let client = Cluster::builder().http(to(&[&a])).unwrap();
    assert!(client.insert("no port").await.is_err());
    client.insert(b.address).await.unwrap();
    client
        .handle()
        .remove(&a.address.to_string())
        .await
        .unwrap();
    assert_eq!(get(&client).await.unwrap(), "b");
}

#[tokio::test]
async fn a_request_can_say_that_it_is_safe_to_repeat() {
    let fails = async |_| Ok(Response::builder().status(500).body(text(""))?);
    let (bad, good) = (Server::new(fails).await, Server::new(echo).await);
    let client = in_rotation().http(ordered(&bad, &good)).unwrap();
    until_ready(&client, 2).await;
    let mut request = put(&chunks(1, 3));
    (request.extensions_mut()).insert(CallOptions::new().repeatable(true));
    assert_eq!(fetch(&client, request).await.unwrap(), "aaa");
    assert_eq!(bad.requests(), 1);
}

#[tokio::test]
async fn a_header_that_no_request_can_have_is_an_error() {
    let builders = [
        Cluster::builder().limit_key(header("x-user ")),
        Cluster::builder().balance(ConsistentHash::new(header("x-user "))),
    ];
    for builder in builders {
        let error = (builder.http(Transport::addresses([free_address()]))).unwrap_err();
        assert!(error.to_string().contains("\"x-user \""), "{error}");
    }
}

#[tokio::test]
async fn a_transport_error_is_the_source_of_the_calls_error() {
    let hangs_up = Server::new(async |_| Err("no".into())).await;
    let client = in_rotation().http(to(&[&hangs_up])).unwrap();
    let error = get(&client).await.unwrap_err();
    assert!(error.source().unwrap().is::<TransportError>(), "{error:?}");
}
