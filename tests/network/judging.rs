//! What real servers' refusals, pauses and failures do to their share of the calls.

use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::stream;
use http::{Request, Response, StatusCode};
use hyper::body::Incoming;
use tokio::time::{Instant, sleep, timeout};
use tonic::Code;
use tonic::client::Grpc;
use tower::{Layer, ServiceExt, service_fn};
use tower_cluster::health::PenaltyKind;
use tower_cluster::limit::{LimitLayer, Throttle, TokenBucket};
use tower_cluster::transport::{GrpcClient, HttpClient, HttpPolicy};
use tower_cluster::{AnsweredBy, Error, Failover, Outcome};

use crate::bytes_codec::BytesCodec;
use crate::server::*;

type Headers = &'static [(&'static str, &'static str)];

const GRPC_OK: Headers = &[("content-type", "application/grpc"), ("grpc-status", "0")];

async fn answering(status: u16, headers: Headers, millis: u64) -> Server {
    Server::new(move |_| async move {
        if millis > 0 {
            sleep(ms(millis)).await;
        }
        let add =
            |head: http::response::Builder, &(name, value): &(&str, &str)| head.header(name, value);
        Ok(headers
            .iter()
            .fold(Response::builder().status(status), add)
            .body(text(""))?)
    })
    .await
}

async fn status_of(client: &HttpClient, request: Request<Body>) -> u16 {
    client.send(request).await.unwrap().status().as_u16()
}

fn post() -> Request<Body> {
    Request::post("/").body(text("order")).unwrap()
}

async fn grpc_call(client: &GrpcClient, within: Option<u64>) -> tonic::Result<()> {
    let mut request = tonic::Request::new(Bytes::new());
    within.inspect(|&millis| request.set_timeout(ms(millis)));
    let mut grpc = Grpc::new(client.clone());
    let reply = grpc.server_streaming(request, "/a.B/Get".parse().unwrap(), BytesCodec);
    reply.await.map(drop)
}

#[tokio::test]
async fn quick_refusals_attract_nothing() {
    let exhausted: Headers = &[("content-type", "application/grpc"), ("grpc-status", "8")];
    for (status, headers, shown) in [
        (429, &[][..], "status 429"),
        (404, &[], "status 404"),
        (401, &[], "status 401"),
        (200, exhausted, "RESOURCE_EXHAUSTED"),
    ] {
        let quick = answering(status, headers, 0).await;
        let good = join_all((0..4).map(|_| answering(200, &[], 5))).await;
        let servers: Vec<_> = good.iter().chain([&quick]).collect();
        let client = HttpClient::builder()
            .http(to(&servers).http2_only())
            .unwrap();
        until_ready(&client, 5).await;
        join_all((0..20).map(|_| answers(&client, 50))).await;
        assert!(quick.requests() < 25, "{} for {shown}", quick.requests());
        let now = client.cluster().status();
        let penalty = now
            .provider(&quick.address.to_string())
            .unwrap()
            .penalty
            .clone()
            .unwrap();
        assert_eq!(
            (penalty.kind, penalty.last_error.as_deref()),
            (PenaltyKind::Avoided, Some(shown))
        );
        assert_eq!(failed(&client), 0);
    }
}

#[tokio::test]
async fn a_post_that_a_limit_layer_refused_goes_to_another_server() {
    for is_keyed in [false, true] {
        let layer = LimitLayer::builder(Throttle::new(TokenBucket::per_minute(1)).unwrap());
        let layer = if is_keyed {
            layer.priority(|_| 0)
        } else {
            layer
        };
        let limited =
            layer
                .build()
                .unwrap()
                .http()
                .layer(service_fn(async |_: Request<Incoming>| {
                    Ok::<_, tower::BoxError>(Response::new(text("")))
                }));
        let full = Server::new(move |request| limited.clone().oneshot(request)).await;
        let roomy = answering(200, &[], 0).await;
        let client = in_rotation().http(to(&[&full, &roomy])).unwrap();
        until_ready(&client, 2).await;
        let statuses = join_all((0..200).map(|_| status_of(&client, post()))).await;
        assert_eq!((statuses, roomy.requests()), (vec![200; 200], 199));

        // A gateway that passes the refusal on may have acted, so the mark must not reach it.
        let alone = in_rotation().http(to(&[&full])).unwrap();
        let refusal = alone.send(post()).await.unwrap();
        assert_eq!(
            (
                refusal.status().as_u16(),
                refusal.headers().get("x-limit-shed")
            ),
            (429, None)
        );
        assert_eq!(
            refusal.extensions().get::<AnsweredBy>().unwrap().attempts(),
            1
        );
    }
}

#[tokio::test]
async fn any_429_can_be_declared_safe_to_resend_while_other_posts_are_not_repeated() {
    for (status, resends, refused) in [(429, true, 0), (429, false, 1), (500, true, 1)] {
        let (bad, good) = (
            answering(status, &[], 0).await,
            answering(200, &[], 0).await,
        );
        let client = in_rotation()
            .resend_refused(resends)
            .http(to(&[&bad, &good]))
            .unwrap();
        until_ready(&client, 2).await;
        let statuses = join_all([(); 2].map(|()| status_of(&client, post()))).await;
        assert_eq!(
            statuses.iter().filter(|&&own| own == status).count(),
            refused
        );
    }
}

#[tokio::test]
async fn the_built_in_classifier_is_extended_and_each_method_has_its_own_statuses() {
    let (conflict, broken) = (answering(409, &[], 0).await, answering(500, &[], 0).await);
    for (server, path, attempts, counted) in [
        (&conflict, "/", 3, 3),
        (&broken, "/", 3, 3),
        (&broken, "/picky", 1, 1),
    ] {
        let client = HttpClient::builder()
            .failover(Failover::http().repeat_idempotent())
            .reclassify(|result, outcome| match result {
                Ok(response) if response.status() == 409 => Outcome::ProviderFault,
                _ => outcome,
            })
            .for_methods(
                ["/picky"],
                HttpPolicy::new().retry_on([StatusCode::BAD_GATEWAY]),
            )
            .http(to(&[server]))
            .unwrap();
        let before = server.requests();
        status_of(&client, at(path)).await;
        assert_eq!(
            (server.requests() - before, failed(&client)),
            (attempts, counted)
        );
    }
}

#[tokio::test]
async fn reconnecting_undoes_no_ejection() {
    let closing = answering(500, &[("connection", "close")], 0).await;
    let (one, other) = (answering(200, &[], 0).await, answering(200, &[], 0).await);
    let client = HttpClient::builder()
        .http(to(&[&closing, &one, &other]))
        .unwrap();
    until_ready(&client, 3).await;
    answers(&client, 300).await;
    assert!(
        (1..=10).contains(&closing.requests()),
        "{}",
        closing.requests()
    );
}

#[tokio::test]
async fn stalled_bodies_attract_nothing() {
    for own_timeout in [None, Some(ms(50))] {
        let stalling = Server::new(async |_| {
            let head = Response::builder().header("content-length", 5);
            Ok(head.body(streamed(stream::pending()))?)
        })
        .await;
        let good = answering(200, &[], 2).await;
        let client = HttpClient::builder()
            .timeout(own_timeout)
            .http(to(&[&stalling, &good]))
            .unwrap();
        until_ready(&client, 2).await;
        for _ in 0..120 {
            timeout(ms(100), get(&client)).await.ok();
        }
        assert!(stalling.requests() <= 8, "{}", stalling.requests());
    }
}

#[tokio::test]
async fn short_deadlines_eject_nobody() {
    let servers = join_all((0..4).map(|_| answering(200, GRPC_OK, 100))).await;
    let client = in_rotation().grpc(to(&Vec::from_iter(&servers))).unwrap();
    until_ready(&client, 4).await;
    grpc_call(&client, None).await.unwrap();
    for _ in 0..30 {
        assert_eq!(
            grpc_call(&client, Some(2)).await.unwrap_err().code(),
            Code::DeadlineExceeded
        );
    }
    assert_eq!(failed(&client), 0);
    until_ready(&client, 4).await;
}

#[tokio::test]
async fn one_user_pauses_no_fleet() {
    let by_user = async |request: Request<Incoming>| {
        Ok(match request.uri().path() {
            "/greedy" => Response::builder()
                .status(429)
                .header("retry-after", 20)
                .body(text(""))?,
            _ => Response::new(text("")),
        })
    };
    let servers = join_all((0..3).map(|_| Server::new(by_user))).await;
    let retrying = HttpClient::builder().failover(Failover::http().repeat_idempotent());
    let client = retrying.http(to(&Vec::from_iter(&servers))).unwrap();
    until_ready(&client, 3).await;
    assert_eq!(status_of(&client, at("/greedy")).await, 429);
    assert!(servers.iter().all(|server| server.requests() == 1));
    assert_eq!(
        join_all((0..50).map(|_| status_of(&client, at("/")))).await,
        [200; 50]
    );
}

#[tokio::test]
async fn a_pause_keeps_its_time() {
    let server = answering(429, &[("retry-after", "20")], 0).await;
    let client = HttpClient::builder()
        .max_wait(secs(10))
        .http(to(&[&server]))
        .unwrap();
    answers(&client, 3).await;
    let error = client.send(at("/")).await.unwrap_err();
    assert!(
        matches!(error, Error::Limited { retry_after } if retry_after > secs(15)),
        "{error}"
    );
}

#[tokio::test]
async fn pushback_is_heard() {
    for code in [
        &[("grpc-status", "14"), ("grpc-retry-pushback-ms", "60000")],
        &[("grpc-status", "8"), ("grpc-retry-pushback-ms", "60000")],
    ] {
        let (asking, good) = (
            answering(200, code, 0).await,
            answering(200, GRPC_OK, 0).await,
        );
        let client = in_rotation()
            .repeatable(true)
            .grpc(to(&[&asking, &good]))
            .unwrap();
        until_ready(&client, 2).await;
        for _ in 0..40 {
            grpc_call(&client, None).await.unwrap();
        }
        assert_eq!((asking.requests(), good.requests()), (1, 40));
    }
}

#[tokio::test]
async fn retry_waits_out_a_short_pause() {
    let began = Instant::now();
    let for_a_second = move |_| async move {
        let status = if began.elapsed() < ms(900) { 503 } else { 200 };
        Ok(Response::builder()
            .status(status)
            .header("retry-after", 1)
            .body(text(""))?)
    };
    let (one, other) = (
        Server::new(for_a_second).await,
        Server::new(for_a_second).await,
    );
    let patient = HttpClient::builder()
        .repeatable(true)
        .retries(5)
        .timeout(secs(5));
    let client = patient.http(to(&[&one, &other])).unwrap();
    until_ready(&client, 2).await;
    assert_eq!(
        (
            status_of(&client, at("/")).await,
            one.requests() + other.requests()
        ),
        (200, 3)
    );
}

#[tokio::test]
async fn a_grpc_call_is_shed_only_by_a_limit_on_that_very_call() {
    let layer = LimitLayer::new(Throttle::new(TokenBucket::per_minute(1)).unwrap()).unwrap();
    let limited = layer.http().layer(service_fn(async |_: Request<Incoming>| {
        Ok::<_, tower::BoxError>(
            Response::builder()
                .header("grpc-status", 0)
                .body(text(""))?,
        )
    }));
    let full = Server::new(move |request| limited.clone().oneshot(request)).await;
    // What a handler answers if it acts, calls a full server, and returns that call's status.
    let passed_on: Headers = &[("grpc-status", "8"), ("x-limit-shed", "/a.Stock/Get")];
    for (server, refused) in [(full, 0), (answering(200, passed_on, 0).await, 3)] {
        let roomy = answering(200, GRPC_OK, 0).await;
        let client = in_rotation().grpc(to(&[&server, &roomy])).unwrap();
        until_ready(&client, 2).await;
        let replies = join_all((0..6).map(|_| grpc_call(&client, None))).await;
        assert_eq!(
            replies.iter().filter(|reply| reply.is_err()).count(),
            refused
        );
    }
}
