//! Stream limits, recycled connections, flow control and idle connections.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body::Frame;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::time::sleep;
use tower_cluster::balance::ConsistentHash;
use tower_cluster::health::Budget;
use tower_cluster::transport::{MemoryConnector, Transport, header};
use tower_cluster::{AnsweredBy, Cluster, Error, Failover, Hedge, Outcome, ProviderState};

use crate::middlebox::read_frame_head;
use crate::server::*;

fn over(network: &MemoryConnector, names: &[&str]) -> Transport {
    Transport::addresses(names.iter().copied()).connector(network.clone())
}

async fn long_or_short(request: Request<Incoming>) -> Reply {
    Ok(Response::new(if request.uri().path() == "/long" {
        endless()
    } else {
        text("short")
    }))
}

#[tokio::test(start_paused = true)]
async fn stream_limit_is_seen() {
    let network = MemoryConnector::new();
    let narrow = Server::in_memory((&network, "a"), streams_limited_to(4), long_or_short);
    let wide = Server::in_memory((&network, "b"), Manner::default(), long_or_short);
    let client = in_rotation()
        .http(over(&network, &["a", "b"]).http2_only())
        .unwrap();
    let open = join_all((0..40).map(|_| client.send(at("/long")))).await;
    assert!(open.iter().all(Result::is_ok));
    assert_eq!(
        (narrow.requests() + wide.requests(), wide.connections()),
        (40, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn connections_are_added_up_to_the_bound_and_closed_when_idle() {
    let network = MemoryConnector::new();
    let server = Server::in_memory((&network, "a"), streams_limited_to(4), long_or_short);
    let transport = over(&network, &["a"]).http2_only().max_connections(5);
    let client = Cluster::builder().http(transport).unwrap();
    let mut open = join_all((0..20).map(|_| client.send(at("/long")))).await;
    assert!(open.iter().all(Result::is_ok));
    assert!(matches!(client.send(at("/")).await, Err(Error::Busy)));
    assert_eq!(server.connections(), 5);

    let (waiting, ()) = tokio::join!(get(&client), async {
        (sleep(ms(100)).await, drop(open.pop())).1
    });
    assert_eq!(waiting.unwrap(), "short");
    drop(open);
    sleep(secs(40)).await;
    assert_eq!(server.open_connections(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_full_provider_passes_its_check() {
    for protocol in PROTOCOLS {
        let network = MemoryConnector::new();
        let _server = Server::in_memory((&network, "a"), streams_limited_to(1), long_or_short);
        let transport = protocol(
            over(&network, &["a"])
                .max_connections(1)
                .check_path("/", secs(1)),
        );
        let client = Cluster::builder().http(transport).unwrap();
        let _open = client.send(at("/long")).await.unwrap();
        sleep(secs(20)).await;
        assert!(matches!(client.send(at("/")).await, Err(Error::Busy)));
    }
}

#[tokio::test(start_paused = true)]
async fn slow_readers_stall_nobody_and_hold_one_window_each() {
    static CHUNK: [u8; 1 << 16] = [0; 1 << 16];
    for (unread, window) in [(8, None), (100, None), (100, Some(1 << 16))] {
        let (network, served) = (MemoryConnector::new(), Arc::new(AtomicUsize::new(0)));
        let counted = Arc::clone(&served);
        let server = Server::in_memory((&network, "a"), Manner::default(), move |request| {
            let counted = Arc::clone(&counted);
            let chunk = move || {
                (
                    counted.fetch_add(CHUNK.len(), SeqCst),
                    Frame::data(Bytes::from_static(&CHUNK)),
                )
                    .1
            };
            let is_long = request.uri().path() == "/long";
            async move {
                Ok(Response::new(if is_long {
                    streamed(stream::repeat_with(chunk))
                } else {
                    text("short")
                }))
            }
        });
        let transport = over(&network, &["a"]).http2_only();
        let transport = window.into_iter().fold(transport, Transport::stream_window);
        let client = Cluster::builder().timeout(secs(1)).http(transport).unwrap();
        let _unread = join_all((0..unread).map(|_| client.send(at("/long")))).await;
        sleep(secs(60)).await;
        assert_eq!(
            (get(&client).await.unwrap(), server.connections()),
            ("short".into(), 1)
        );
        let window = window.unwrap_or(2 << 20) as usize;
        assert!((window..=window + 2 * CHUNK.len()).contains(&(served.load(SeqCst) / unread)));
    }
}

/// A bare HTTP/2 server that answers `per_connection` requests with a 200, disowns the rest with a
/// `GOAWAY`, and counts those that it answered.
fn recycling(network: &MemoryConnector, name: &str, per_connection: usize) -> Arc<AtomicUsize> {
    let (mut listener, answered) = (network.listen(name), Arc::new(AtomicUsize::new(0)));
    let counted = Arc::clone(&answered);
    tokio::spawn(async move {
        while let Some(io) = listener.accept().await {
            tokio::spawn(answer_some(io, per_connection, Arc::clone(&counted)));
        }
    });
    answered
}

async fn answer_some(
    mut io: DuplexStream,
    mut left: usize,
    answered: Arc<AtomicUsize>,
) -> std::io::Result<()> {
    const HEADERS: u8 = 1;
    io.read_exact(&mut [0; 24]).await?;
    io.write_all(&[0, 0, 0, 4, 0, 0, 0, 0, 0]).await?;
    let mut last = [0; 4];
    loop {
        let head = read_frame_head(&mut io).await?;
        let frame = match (head[3], left) {
            (HEADERS, 0) => [&[0, 0, 8, 7, 0, 0, 0, 0, 0], &last[..], &[0; 4]].concat(),
            (HEADERS, _) => {
                (left, last) = (left - 1, head[5..].try_into().unwrap());
                answered.fetch_add(1, SeqCst);
                [&[0, 0, 1, HEADERS, 5], &last[..], &[0x88]].concat()
            }
            _ => continue,
        };
        io.write_all(&frame).await?;
    }
}

#[tokio::test(start_paused = true)]
async fn calls_that_never_left_cost_no_retry_no_budget_and_no_health() {
    let network = MemoryConnector::new();
    let answered = recycling(&network, "a", 10);
    let stingy = Failover::http().retries(0).budget(Budget::ratio(0.0));
    let client = Cluster::builder()
        .failover(stingy)
        .http(over(&network, &["a"]).http2_only())
        .unwrap();
    let post = |_| client.send(Request::post("/").body(text("x")).unwrap());
    let replies = join_all((0..300).map(post)).await.into_iter();
    let attempts = replies.map(|reply| {
        reply
            .unwrap()
            .extensions()
            .get::<AnsweredBy>()
            .unwrap()
            .attempts()
    });
    assert!(attempts.max() > Some(3));
    assert_eq!((answered.load(SeqCst), failed(&client)), (300, 0));
}

#[tokio::test(start_paused = true)]
async fn a_recycled_connection_moves_no_hashed_key_and_loses_no_broadcast() {
    let network = MemoryConnector::new();
    let answered = ["a", "b", "c"].map(|name| recycling(&network, name, 3));
    let builder = Cluster::builder().balance(ConsistentHash::new(header("x-user")));
    let client = builder
        .http(over(&network, &["a", "b", "c"]).http2_only())
        .unwrap();
    let as_ann = |_| {
        fetch(
            &client,
            Request::get("/")
                .header("x-user", "ann")
                .body(text(""))
                .unwrap(),
        )
    };
    assert!(
        join_all((0..30).map(as_ann))
            .await
            .iter()
            .all(Result::is_ok)
    );
    assert!(answered.iter().any(|count| count.load(SeqCst) == 30));
    for _ in 0..10 {
        let replies = client.broadcast(Request::new("")).await;
        assert!(replies.len() == 3 && replies.iter().all(|(_, reply)| reply.is_ok()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_that_takes_no_call_at_all_ends_the_resends() {
    let network = MemoryConnector::new();
    recycling(&network, "a", 0);
    let client = Cluster::builder()
        .http(over(&network, &["a"]).http2_only())
        .unwrap();
    let Err(Error::Provider(error)) = client.send(at("/")).await else {
        panic!("it was not the provider's error");
    };
    assert_eq!((error.outcome(), error.attempts()), (Outcome::NeverSent, 6));
}

#[tokio::test(start_paused = true)]
async fn idle_http1_connections_are_closed_the_last_one_too() {
    let network = MemoryConnector::new();
    let slow = async |request| (sleep(ms(10)).await, echo(request).await).1;
    let server = Server::in_memory((&network, "a"), Manner::default(), slow);
    let client = Cluster::builder().http(over(&network, &["a"])).unwrap();
    let look = || {
        (
            server.open_connections(),
            client.cluster().status().providers[0].state,
        )
    };
    sleep(ms(200)).await;
    assert_eq!(
        (server.connections(), look()),
        (1, (0, ProviderState::Ready))
    );
    join_all((0..10).map(|_| answers(&client, 3))).await;
    sleep(secs(29)).await;
    assert!(look().0 >= 10);
    sleep(secs(2)).await;
    assert_eq!(look(), (0, ProviderState::Ready));
    assert_eq!(answers(&client, 1).await, "");
}

#[tokio::test(start_paused = true)]
async fn a_server_that_closes_idle_connections_early_is_never_down() {
    for protocol in PROTOCOLS {
        let network = MemoryConnector::new();
        let manner = Manner {
            max_age: Some(ms(200)),
            ..Manner::default()
        };
        let server = Server::in_memory((&network, "a"), manner, echo);
        let client = Cluster::builder()
            .max_wait(ms(0))
            .http(protocol(over(&network, &["a"])))
            .unwrap();
        for pause in (0..40).map(|step| ms(step * 25)) {
            get(&client).await.unwrap();
            sleep(pause).await;
            assert_ne!(
                client.cluster().status().providers[0].state,
                ProviderState::Down
            );
        }
        let connections = server.connections();
        sleep(secs(600)).await;
        assert!(server.connections() <= connections + 2);
    }
}

#[tokio::test(start_paused = true)]
async fn an_upload_goes_on_after_an_early_response_and_stops_with_a_dropped_call() {
    let (network, (sender, mut received)) = (
        MemoryConnector::new(),
        tokio::sync::mpsc::unbounded_channel(),
    );
    let _server = Server::in_memory(
        (&network, "a"),
        Manner::default(),
        move |request: Request<Incoming>| {
            let (sender, is_long) = (sender.clone(), request.uri().path() == "/long");
            tokio::spawn(async move {
                sender.send(request.collect().await.map(|all| all.to_bytes()).ok())
            });
            async move {
                Ok(Response::new(if is_long {
                    endless()
                } else {
                    text("accepted")
                }))
            }
        },
    );
    let client = Cluster::builder()
        .http(over(&network, &["a"]).http2_only())
        .unwrap();
    let slowly = || {
        streamed(
            stream::iter(["a", "b"])
                .then(async |part| (sleep(secs(1)).await, Frame::data(part.into())).1),
        )
    };
    assert_eq!(
        fetch(&client, Request::post("/").body(slowly()).unwrap())
            .await
            .unwrap(),
        "accepted"
    );
    assert_eq!(received.recv().await.unwrap().unwrap(), "ab");
    drop(
        client
            .send(Request::post("/long").body(slowly()).unwrap())
            .await
            .unwrap(),
    );
    assert_ne!(received.recv().await.unwrap().unwrap_or_default(), "ab");
}

#[tokio::test(start_paused = true)]
async fn an_upload_that_outlives_its_response_keeps_the_calls_limits() {
    for (protocol, is_idle) in PROTOCOLS
        .into_iter()
        .flat_map(|own| [(own, true), (own, false)])
    {
        let network = MemoryConnector::new();
        let _server = Server::in_memory(
            (&network, "a"),
            streams_limited_to(1),
            async |request: Request<Incoming>| {
                tokio::spawn(request.collect());
                Ok(Response::new(text("accepted")))
            },
        );
        let builder = Cluster::builder()
            .idle_timeout(is_idle.then_some(secs(1)))
            .deadline((!is_idle).then_some(secs(1)));
        let client = builder
            .http(protocol(over(&network, &["a"]).max_connections(1)))
            .unwrap();
        for _ in 0..3 {
            assert_eq!(
                fetch(&client, Request::post("/").body(endless()).unwrap())
                    .await
                    .unwrap(),
                "accepted"
            );
            sleep(secs(2)).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_burst_on_a_stale_connection_is_refused_as_one_on_a_fresh_one() {
    let network = MemoryConnector::new();
    let _server = Server::in_memory((&network, "a"), streams_limited_to(10), long_or_short);
    let transport = over(&network, &["a"]).http2_only().max_connections(1);
    let client = Cluster::builder().max_wait(ms(0)).http(transport).unwrap();
    sleep(secs(12)).await;
    let (began, replies) = (
        tokio::time::Instant::now(),
        join_all((0..100).map(|_| client.send(at("/long")))).await,
    );
    let busy = replies
        .iter()
        .filter(|reply| matches!(reply, Err(Error::Busy)));
    assert_eq!(
        (busy.count(), failed(&client), began.elapsed() < secs(1)),
        (90, 0, true)
    );
}

#[tokio::test(start_paused = true)]
async fn unread_small_frames_are_joined_and_arrive_in_order() {
    const MESSAGES: u64 = 100_000;
    let network = MemoryConnector::new();
    let messages = || stream::iter(0..MESSAGES).map(|number| Bytes::from(format!("{number:016}")));
    let _server = Server::in_memory((&network, "a"), Manner::default(), move |_| async move {
        Ok(Response::new(streamed(messages().map(Frame::data))))
    });
    let client = Cluster::builder()
        .http(over(&network, &["a"]).http2_only())
        .unwrap();
    let unread = client.send(at("/")).await.unwrap();
    sleep(secs(1)).await;
    let pieces: Vec<_> = unread
        .into_data_stream()
        .map(Result::unwrap)
        .collect()
        .await;
    assert!(pieces.concat() == messages().collect::<Vec<_>>().await.concat());
    assert!((pieces.len() as u64) < MESSAGES / 4, "{}", pieces.len());
}

#[tokio::test(start_paused = true)]
async fn a_hedge_that_is_overtaken_in_a_large_upload_blames_nobody() {
    for protocol in PROTOCOLS {
        let network = MemoryConnector::new();
        let late = async |request| (sleep(secs(1)).await, echo(request).await).1;
        let _servers =
            ["a", "b"].map(|name| Server::in_memory((&network, name), Manner::default(), late));
        let hedged = Failover::http()
            .repeat_idempotent()
            .hedge(Hedge::after(ms(5)).budget(Budget::ratio(1.0)));
        let client = Cluster::builder()
            .failover(hedged)
            .http(protocol(over(&network, &["a", "b"])))
            .unwrap();
        for _ in 0..5 {
            let pieces = stream::repeat(Bytes::from_static(&[0; 50_000])).take(60);
            let slowly = pieces.then(async |piece| (sleep(ms(4)).await, Frame::data(piece)).1);
            assert_eq!(
                fetch(&client, Request::put("/").body(streamed(slowly)).unwrap())
                    .await
                    .unwrap()
                    .len(),
                3_000_000
            );
        }
        assert_eq!(failed(&client), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn one_requests_large_headers_cost_no_other_call() {
    let network = MemoryConnector::new();
    let slow = async |request| (sleep(secs(1)).await, echo(request).await).1;
    let server = Server::in_memory((&network, "a"), Manner::default(), slow);
    let client = Cluster::builder()
        .http(over(&network, &["a"]).http2_only())
        .unwrap();
    let with_cookie = |bytes| {
        client.send(
            Request::get("/")
                .header("cookie", "c".repeat(bytes))
                .body(text(""))
                .unwrap(),
        )
    };
    until_ready(&client, 1).await;
    let (others, huge) = tokio::join!(
        join_all((0..40).map(|_| get(&client))),
        with_cookie(100_000)
    );
    assert!(others.iter().all(Result::is_ok));
    assert!(
        matches!(huge, Err(Error::Provider(error)) if error.outcome() == Outcome::CallerFault && error.attempts() == 1)
    );
    for _ in 0..5 {
        assert_eq!(with_cookie(12_000).await.unwrap().status(), 200);
    }
    assert!(server.connections() <= 4 && failed(&client) == 0);
}

#[tokio::test(start_paused = true)]
async fn a_provider_gets_no_call_before_its_first_check_and_a_panic_ends_no_checks() {
    let (network, checks) = (MemoryConnector::new(), Arc::new(AtomicUsize::new(0)));
    let answer = |status| {
        move |_| async move {
            Ok((
                sleep(ms(700)).await,
                Response::builder().status(status).body(text("a"))?,
            )
                .1)
        }
    };
    let _servers = [("a", 200), ("sick", 503)].map(|(name, status)| {
        Server::in_memory((&network, name), Manner::default(), answer(status))
    });
    let counted = Arc::clone(&checks);
    let panics_at_first = tower::util::MapRequestLayer::new(move |request| {
        assert!(counted.fetch_add(1, SeqCst) > 0);
        request
    });
    let transport = over(&network, &["a", "sick"])
        .layer(panics_at_first)
        .check_path("/", secs(5));
    let client = in_rotation().http(transport).unwrap();
    for reply in join_all((0..20).map(|_| client.send(at("/")))).await {
        assert_eq!(reply.unwrap().status(), 200);
    }
    let before = checks.load(SeqCst);
    sleep(secs(60)).await;
    assert!(checks.load(SeqCst) > before + 20);
}
