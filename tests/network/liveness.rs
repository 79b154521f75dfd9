//! Dead peers and slow handshakes, with no settings, on paused time.

use futures_util::future::join_all;
use http::{Request, Response};
use hyper::body::Incoming;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::time::{Instant, sleep};
use tower_cluster::transport::{ConnectionOptions, HttpClient, MemoryConnector, Transport};
use tower_cluster::{Cluster, Description, Error, ProviderState};

use crate::middlebox::{Middlebox, read_frame_head};
use crate::server::*;

const SETTINGS: u8 = 4;
const PING: u8 = 6;

/// Answers after as many seconds as its path says.
async fn after_a_while(request: Request<Incoming>) -> Reply {
    sleep(secs(request.uri().path()[1..].parse().unwrap_or(0))).await;
    Ok(Response::new(text("a")))
}

fn behind(middlebox: &Middlebox) -> (Server, Transport) {
    let server = Server::in_memory((&middlebox.network, "a"), Manner::default(), after_a_while);
    (
        server,
        Transport::addresses(["a"])
            .connector(middlebox.clone())
            .http2_only(),
    )
}

fn state(client: &HttpClient) -> ProviderState {
    client.cluster().status().providers[0].state
}

#[tokio::test(start_paused = true)]
async fn dead_connection_is_replaced() {
    let middlebox = Middlebox::default();
    let (_server, transport) = behind(&middlebox);
    let client = Cluster::builder().timeout(secs(1)).http(transport).unwrap();
    get(&client).await.unwrap();
    middlebox.black_hole();
    let began = Instant::now();
    while get(&client).await.is_err() {
        assert!(began.elapsed() < secs(5));
    }
    assert_eq!(answers(&client, 20).await.len(), 20);
}

#[tokio::test(start_paused = true)]
async fn a_connection_that_died_while_idle_loses_no_call() {
    for idle in [11, 100, 10_000] {
        let middlebox = Middlebox::default();
        let (server, transport) = behind(&middlebox);
        let client = Cluster::builder().timeout(secs(1)).http(transport).unwrap();
        get(&client).await.unwrap();
        middlebox.black_hole();
        sleep(secs(idle)).await;
        assert!(
            join_all((0..50).map(|_| get(&client)))
                .await
                .iter()
                .all(Result::is_ok)
        );
        assert_eq!((server.requests(), failed(&client)), (51, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn calls_on_a_dead_peer_end_within_a_minute_however_long_they_have_been_silent() {
    let frozen = (0..700)
        .step_by(13)
        .map(|silent| (silent, Middlebox::freeze as fn(&Middlebox)));
    let lost = (0..700)
        .step_by(17)
        .map(|silent| (silent, Middlebox::black_hole as _));
    for (silent, die) in frozen.chain(lost) {
        let middlebox = Middlebox::default();
        let (_server, transport) = behind(&middlebox);
        let client = Cluster::builder().http(transport).unwrap();
        let call = tokio::spawn(client.send(at("/100000")));
        sleep(secs(silent) + ms(100)).await;
        die(&middlebox);
        let ended = tokio::time::timeout(secs(60), call).await;
        let error = ended
            .unwrap_or_else(|_| panic!("after {silent} s"))
            .unwrap()
            .unwrap_err();
        assert!(matches!(&error, Error::Provider(own) if own.provider() == "a"));
        assert!(error.to_string().contains("stopped answering"), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_frozen_server_gets_no_call_after_15_s_and_returns_when_it_thaws() {
    for pause in [ms(10), secs(4), secs(20)] {
        let (middlebox, direct) = (Middlebox::default(), MemoryConnector::new());
        let (_frozen, _) = behind(&middlebox);
        let _well = Server::in_memory((&direct, "b"), Manner::default(), after_a_while);
        let through = ConnectionOptions::new().connector(middlebox.clone());
        let providers = [Description::new("a").connection(through), "b".into()];
        let client = in_rotation()
            .http(
                Transport::addresses(providers)
                    .connector(direct)
                    .http2_only(),
            )
            .unwrap();
        until_ready(&client, 2).await;
        middlebox.freeze();
        let began = Instant::now();
        while began.elapsed() < secs(15) {
            tokio::spawn(client.send(at("/")));
            sleep(pause).await;
        }
        for _ in 0..10 {
            tokio::time::timeout(secs(1), get(&client))
                .await
                .unwrap()
                .unwrap();
            sleep(secs(1)).await;
        }
        assert_eq!(state(&client), ProviderState::Down);
        middlebox.thaw();
        sleep(secs(60)).await;
        answers(&client, 4).await;
        assert_eq!(state(&client), ProviderState::Ready);
    }
}

#[tokio::test(start_paused = true)]
async fn a_silent_call_is_left_alone_with_no_pings_and_a_probe_each_half_minute() {
    let middlebox = Middlebox::default();
    let (server, transport) = behind(&middlebox);
    let client = Cluster::builder().http(transport).unwrap();
    assert_eq!(fetch(&client, at("/600")).await.unwrap(), "a");
    let sent = || [PING, SETTINGS].map(|kind| middlebox.frames_sent(kind));
    assert_eq!(sent(), [0, 21]);

    let connections = server.connections();
    sleep(secs(3600)).await;
    assert_eq!(
        (sent(), server.connections(), server.open_connections()),
        ([0, 21], connections, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_silent_call_outlives_its_servers_listener() {
    let middlebox = Middlebox::default();
    let (_server, transport) = behind(&middlebox);
    let client = Cluster::builder().http(transport).unwrap();
    let stop_listening = async { (sleep(secs(1)).await, drop(middlebox.network.listen("a"))) };
    let (reply, _) = tokio::join!(fetch(&client, at("/600")), stop_listening);
    assert_eq!(reply.unwrap(), "a");
}

#[tokio::test(start_paused = true)]
async fn first_call_waits_for_the_handshake() {
    for (protocol, max_wait) in PROTOCOLS
        .into_iter()
        .flat_map(|own| [(own, ms(500)), (own, ms(0))])
    {
        let mut middlebox = Middlebox::default();
        middlebox.delay = ms(800);
        let (_server, _) = behind(&middlebox);
        let transport = protocol(Transport::addresses(["a"]).connector(middlebox));
        let client = Cluster::builder()
            .timeout(secs(10))
            .max_wait(max_wait)
            .http(transport)
            .unwrap();
        for reply in join_all((0..100).map(|_| get(&client))).await {
            reply.unwrap();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_wait_for_a_handshake_ends_at_the_timeout_or_with_the_cause() {
    let middlebox = Middlebox::default();
    middlebox.freeze();
    let (_server, transport) = behind(&middlebox);
    let client = Cluster::builder().timeout(secs(1)).http(transport).unwrap();
    let began = Instant::now();
    assert!(matches!(client.send(at("/")).await, Err(Error::TimedOut)));
    assert_eq!(began.elapsed(), secs(1));

    let client = Cluster::builder().http(behind(&middlebox).1).unwrap();
    let _server = behind(&middlebox);
    for reply in join_all((0..20).map(|_| client.send(at("/")))).await {
        let error = reply.unwrap_err();
        assert!(
            error.to_string().contains("no connection within 5s"),
            "{error}"
        );
    }
    assert!(began.elapsed() < secs(7));
}

#[tokio::test(start_paused = true)]
async fn a_probe_behind_an_upload_ends_the_call_only_if_the_server_is_frozen() {
    for (stop, survives) in [
        (Middlebox::black_hole as fn(&Middlebox), true),
        (Middlebox::freeze, false),
    ] {
        let middlebox = Middlebox::default();
        let (_server, transport) = behind(&middlebox);
        let client = Cluster::builder().http(transport).unwrap();
        get(&client).await.unwrap();
        stop(&middlebox);
        let call =
            tokio::spawn(client.send(Request::post("/").body(text(vec![0; 100_000])).unwrap()));
        sleep(secs(60)).await;
        assert_eq!(call.is_finished(), !survives);
        sleep(secs(540)).await;
        middlebox.thaw();
        assert_eq!(call.await.unwrap().is_ok(), survives);
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_that_pings_after_each_probe_gets_few_of_them() {
    let middlebox = Middlebox::default();
    let mut listener = middlebox.network.listen("a");
    tokio::spawn(async move {
        while let Some(io) = listener.accept().await {
            tokio::spawn(ping_after_each_settings(io));
        }
    });
    let transport = Transport::addresses(["a"])
        .connector(middlebox.clone())
        .http2_only();
    let call = Cluster::builder().http(transport).unwrap();
    assert!(tokio::time::timeout(secs(600), get(&call)).await.is_err());
    assert_eq!(middlebox.frames_sent(SETTINGS), 5);
}

/// As Tomcat does. It answers no request.
async fn ping_after_each_settings(mut io: DuplexStream) -> std::io::Result<()> {
    io.read_exact(&mut [0; 24]).await?;
    io.write_all(&[0, 0, 0, SETTINGS, 0, 0, 0, 0, 0]).await?;
    loop {
        if read_frame_head(&mut io).await?[3..5] == [SETTINGS, 0] {
            io.write_all(&[0, 0, 0, SETTINGS, 1, 0, 0, 0, 0]).await?;
            sleep(ms(2)).await;
            io.write_all(&[&[0, 0, 8, PING][..], &[0; 13]].concat())
                .await?;
        }
    }
}
