//! A generated tonic client over a cluster. The service is gRPC's own health service, which needs no protoc.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use futures_util::stream;
use http::{HeaderMap, Request, Response};
use http_body::Frame;
use hyper::body::Incoming;
use tonic::Code;
use tonic::transport::server::TcpIncoming;
use tonic_health::ServingStatus;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tonic_health::server::{HealthReporter, health_reporter};
use tower_cluster::limit::{LimitLayer, Throttle, TokenBucket};
use tower_cluster::route::Conditions;
use tower_cluster::transport::{GrpcClient, MemoryConnector, Transport};
use tower_cluster::{
    AnsweredBy, CallOptions, CallPolicy, Cluster, Delivery, FailBack, Failover, ProviderState,
};

use crate::process::{eventually, free_address};
use crate::server::*;

pub fn checks_are_repeatable() -> Failover<tower_cluster::transport::Request> {
    Failover::http().repeat_methods(["grpc.health.v1.Health/Check"])
}

async fn check(client: &GrpcClient) -> Code {
    let mut generated = HealthClient::new(client.clone());
    let call = tokio::spawn(async move { generated.check(HealthCheckRequest::default()).await });
    call.await
        .unwrap()
        .map_or_else(|status| status.code(), |_| Code::Ok)
}

fn tonic_server() -> (SocketAddr, HealthReporter) {
    let ((reporter, service), incoming) = (
        health_reporter(),
        TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap(),
    );
    let address = incoming.local_addr().unwrap();
    tokio::spawn(
        tonic::transport::Server::builder()
            .serve_with_incoming(service, incoming.with_nodelay(Some(true))),
    );
    (address, reporter)
}

fn failing_with(code: Code, in_trailers: bool) -> Reply {
    let status = HeaderMap::from_iter([("grpc-status".parse()?, (code as i32).into())]);
    let mut response = Response::builder()
        .header("content-type", "application/grpc")
        .body(text(""))?;
    match in_trailers {
        true => *response.body_mut() = streamed(stream::iter([Frame::trailers(status)])),
        false => response.headers_mut().extend(status),
    }
    Ok(response)
}

#[tokio::test]
async fn grpc_status_decides_the_outcome() {
    for (code, in_trailers) in [Code::Unavailable, Code::NotFound, Code::InvalidArgument]
        .into_iter()
        .flat_map(|code| [(code, false), (code, true)])
    {
        let (bad, (good, _)) = (
            Server::new(move |_| async move { failing_with(code, in_trailers) }).await,
            tonic_server(),
        );
        let client = in_rotation()
            .failover(checks_are_repeatable())
            .grpc(Transport::addresses([bad.address, good]))
            .unwrap();
        until_ready(&client, 2).await;
        let mut failures = 0;
        for _ in 0..100 {
            failures += usize::from(check(&client).await == code);
        }
        let expected = match (code, in_trailers) {
            (Code::Unavailable, false) => (5, 0, ProviderState::Ejected),
            // Its head has reached the caller by then, so it is not retried.
            (Code::Unavailable, true) => (5, 5, ProviderState::Ejected),
            _ => (50, 50, ProviderState::Ready),
        };
        assert_eq!(
            (bad.requests(), failures, state_of(&client, bad.address)),
            expected,
            "{code} {in_trailers}"
        );
    }
}

#[tokio::test]
async fn grpc_timeout_is_honoured_and_shrinks_with_each_attempt() {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = Arc::clone(&seen);
    let slow = move |request: Request<Incoming>| {
        let micros: u64 = request.headers()["grpc-timeout"]
            .to_str()
            .unwrap()
            .strip_suffix('u')
            .unwrap()
            .parse()
            .unwrap();
        let mut log = log.lock().unwrap();
        log.push(micros);
        let delay = if log.len() == 1 { ms(200) } else { ms(60_000) };
        async move {
            (
                tokio::time::sleep(delay).await,
                failing_with(Code::Unavailable, false),
            )
                .1
        }
    };
    let servers = [Server::new(slow.clone()).await, Server::new(slow).await];
    let client = Cluster::builder()
        .failover(checks_are_repeatable())
        .grpc(to(&servers.each_ref()))
        .unwrap();
    until_ready(&client, 2).await;
    let mut request = tonic::Request::new(HealthCheckRequest::default());
    request.set_timeout(ms(1000));
    assert_eq!(
        HealthClient::new(client)
            .check(request)
            .await
            .unwrap_err()
            .code(),
        Code::DeadlineExceeded
    );
    let seen = seen.lock().unwrap();
    assert!(
        seen.len() == 2 && seen[0] <= 1_000_000 && seen[1] <= 800_000,
        "{seen:?}"
    );
}

#[tokio::test]
async fn the_clusters_errors_become_fitting_statuses() {
    let limited = Cluster::builder()
        .limit_all(TokenBucket::per_minute(1))
        .grpc(Transport::addresses([tonic_server().0]))
        .unwrap();
    assert_eq!(check(&limited).await, Code::Ok);
    let status = HealthClient::new(limited)
        .check(HealthCheckRequest::default())
        .await
        .unwrap_err();
    assert!(
        status.code() == Code::ResourceExhausted
            && status.metadata().contains_key("grpc-retry-pushback-ms")
    );
    assert_eq!(
        check(
            &Cluster::builder()
                .grpc(Transport::addresses([free_address()]))
                .unwrap()
        )
        .await,
        Code::Unavailable
    );
}

#[tokio::test]
async fn a_limit_on_a_tonic_server_answers_resource_exhausted() {
    let (limit, address) = (
        LimitLayer::new(Throttle::new(TokenBucket::per_minute(2)).unwrap())
            .unwrap()
            .http(),
        free_address(),
    );
    tokio::spawn(
        tonic::transport::Server::builder()
            .layer(limit)
            .serve(address, health_reporter().1),
    );
    let client = Cluster::builder()
        .max_wait(ms(5000))
        .grpc(Transport::addresses([address]))
        .unwrap();
    assert_eq!(
        [
            check(&client).await,
            check(&client).await,
            check(&client).await
        ],
        [Code::Ok, Code::Ok, Code::ResourceExhausted]
    );
}

#[tokio::test]
async fn grpc_health_takes_a_provider_out_and_a_stream_outlives_the_timeout() {
    let (address, reporter) = tonic_server();
    let client = Cluster::builder()
        .timeout(ms(500))
        .grpc(Transport::addresses([address]).check_grpc_health("", ms(600)))
        .unwrap();
    let mut updates = HealthClient::new(client.clone())
        .watch(HealthCheckRequest::default())
        .await
        .unwrap()
        .into_inner();
    for (status, state) in [
        (ServingStatus::NotServing, ProviderState::Down),
        (ServingStatus::Serving, ProviderState::Ready),
    ] {
        assert!(updates.message().await.unwrap().is_some());
        reporter.set_service_status("", status).await;
        eventually("the check notices", async || {
            state_of(&client, address) == state
        })
        .await;
    }
    assert_eq!(client.cluster().status().providers[0].in_flight, 1);
}

#[tokio::test]
async fn a_method_and_one_call_have_their_own_timeouts() {
    let slow = Server::new(async |_| {
        tokio::time::sleep(ms(200)).await;
        failing_with(Code::NotFound, false)
    })
    .await;
    for pattern in [
        "Check",
        "/grpc.health.v1.Health/Check",
        "grpc.health.v1.Health/C*",
    ] {
        let client = in_rotation()
            .for_methods([pattern], CallPolicy::new().timeout(ms(20)))
            .grpc(to(&[&slow]))
            .unwrap();
        until_ready(&client, 1).await;
        assert_eq!(check(&client).await, Code::DeadlineExceeded);

        let (mut generated, plain) = (HealthClient::new(client), HealthCheckRequest::default);
        let other_method = generated.watch(plain()).await.unwrap_err();
        let mut patient = tonic::Request::new(plain());
        (patient.extensions_mut()).insert(CallOptions::new().timeout(None));
        let patient = generated.check(patient).await.unwrap_err();
        assert_eq!([other_method.code(), patient.code()], [Code::NotFound; 2]);
    }
}

#[tokio::test]
async fn a_reply_with_no_status_is_a_failure() {
    let bare = async |_| Ok(Response::new(text("")));
    let cut_short = async |_| {
        Ok(Response::builder()
            .header("content-type", "application/grpc")
            .body(text(vec![0; 5]))?)
    };
    for bad in [Server::new(bare).await, Server::new(cut_short).await] {
        let addresses = [bad.address, tonic_server().0, tonic_server().0];
        let client = Cluster::builder()
            .grpc(Transport::addresses(addresses))
            .unwrap();
        until_ready(&client, 3).await;
        for _ in 0..600 {
            check(&client).await;
        }
        assert!(bad.requests() <= 10, "{}", bad.requests());
    }
}

#[tokio::test]
async fn a_reset_becomes_the_status_that_grpc_specifies_before_or_after_the_head() {
    for (reason, code) in [
        (h2::Reason::INTERNAL_ERROR, Code::Internal),
        (h2::Reason::PROTOCOL_ERROR, Code::Internal),
        (h2::Reason::CANCEL, Code::Cancelled),
        (h2::Reason::ENHANCE_YOUR_CALM, Code::ResourceExhausted),
        (h2::Reason::INADEQUATE_SECURITY, Code::PermissionDenied),
    ] {
        let reset = move || tower::BoxError::from(h2::Error::from(reason));
        let early = Server::new(move |_| async move { Err(reset()) }).await;
        let late = Server::new(move |_| async move {
            let frames =
                stream::once(async move { (tokio::time::sleep(ms(20)).await, Err(reset())).1 });
            let body =
                http_body_util::BodyExt::boxed_unsync(http_body_util::StreamBody::new(frames));
            Ok(Response::builder()
                .header("content-type", "application/grpc")
                .body(body)?)
        })
        .await;
        for server in [early, late] {
            assert_eq!(
                check(&Cluster::builder().grpc(to(&[&server])).unwrap()).await,
                code
            );
        }
    }
}

#[tokio::test]
async fn a_server_with_no_health_service_passes_its_check() {
    let server = Server::new(async |_| failing_with(Code::Unimplemented, false)).await;
    let client = Cluster::builder()
        .grpc(to(&[&server]).check_grpc_health("", ms(100)))
        .unwrap();
    eventually("it is checked", async || server.requests() > 4).await;
    assert_eq!(state_of(&client, server.address), ProviderState::Ready);
}

#[tokio::test]
async fn replies_and_statuses_name_their_provider() {
    let ask = async |address: SocketAddr| {
        let client = Cluster::builder()
            .timeout(ms(500))
            .grpc(Transport::addresses([address]));
        let by = match HealthClient::new(client.unwrap())
            .check(HealthCheckRequest::default())
            .await
        {
            Ok(reply) => reply.extensions().get::<AnsweredBy>().cloned(),
            Err(status) => AnsweredBy::of_status(&status),
        };
        assert_eq!(by.unwrap().to_string(), format!("{address} (1 attempt)"));
    };
    ask(tonic_server().0).await;
    for server in [
        Server::new(async |_| failing_with(Code::NotFound, false)).await,
        Server::new(async |_| failing_with(Code::NotFound, true)).await,
        Server::new(async |_| Err("no".into())).await,
        Server::new(async |_| std::future::pending().await).await,
    ] {
        ask(server.address).await;
    }
}

#[tokio::test]
async fn a_broadcast_reaches_each_routed_provider() {
    let addresses = [(); 3].map(|()| tonic_server().0);
    let rule = format!("method = Check => port != {}", addresses[0].port());
    let builder = GrpcClient::builder().route(Conditions::new([rule.parse().unwrap()]));
    let client = builder.grpc(Transport::addresses(addresses)).unwrap();
    let replies = client
        .broadcast(async |one| {
            HealthClient::new(one)
                .check(HealthCheckRequest::default())
                .await
        })
        .await;
    assert_eq!(replies.len(), 2);
    for (name, reply) in replies {
        assert_ne!(name, addresses[0].to_string());
        assert_eq!(
            reply
                .unwrap()
                .extensions()
                .get::<AnsweredBy>()
                .unwrap()
                .provider(),
            name
        );
    }
}

#[tokio::test(start_paused = true)]
async fn fail_back_answers_at_once_and_delivers_later() {
    let network = MemoryConnector::new();
    let client = Cluster::builder()
        .grpc(Transport::addresses(["a"]).connector(network.clone()))
        .unwrap();
    let notifier = client
        .fail_back(FailBack::new(|_, error| panic!("{error:?}")))
        .unwrap();
    let reply = HealthClient::new(notifier.clone())
        .check(HealthCheckRequest::default())
        .await;
    assert_eq!(
        (reply.unwrap().extensions().get(), notifier.queued()),
        (Some(&Delivery::<()>::Queued), 1)
    );
    tokio::spawn(
        tonic::transport::Server::builder()
            .serve_with_incoming(health_reporter().1, network.listen("a")),
    );
    tokio::time::sleep(secs(60)).await;
    assert_eq!(
        (
            notifier.queued(),
            client.cluster().status().providers[0].sent,
            failed(&client)
        ),
        (0, 1, 0)
    );
}
