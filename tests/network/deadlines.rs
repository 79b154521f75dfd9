//! Time limits that reach into bodies, and whose fault it is when they run out.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body::Frame;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::time::{Instant, sleep};
use tonic::Code;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tower_cluster::config::{Config, Format};
use tower_cluster::health::Breaker;
use tower_cluster::transport::{HttpClient, MemoryConnector, Transport};
use tower_cluster::{AnsweredBy, CallOptions, Cluster, Error, Outcome, ProviderState};

use crate::server::*;

fn only<F>(
    handler: impl Fn(Request<Incoming>) -> F + Clone + Send + Sync + 'static,
) -> (Server, Transport)
where
    F: Future<Output = Reply> + Send + 'static,
{
    let network = MemoryConnector::new();
    let server = Server::in_memory((&network, "a"), Manner::default(), handler);
    (server, Transport::addresses(["a"]).connector(network))
}

/// `count` bytes, each after `pause`.
fn drip(count: usize, pause: Duration) -> Body {
    streamed(
        stream::iter(0..count)
            .then(move |_| async move { (sleep(pause).await, Frame::data("x".into())).1 }),
    )
}

/// When reading the response fails, and that it was a timeout.
async fn time_to_fail(client: &HttpClient, request: Request<Body>) -> Duration {
    let (began, response) = (Instant::now(), client.send(request).await.unwrap());
    let error = response.collect().await.unwrap_err();
    assert!(error.is_timeout() && error.provider() == "a", "{error}");
    began.elapsed()
}

#[tokio::test(start_paused = true)]
async fn deadline_covers_the_body() {
    let (seen, sent) = std::sync::mpsc::channel();
    let stall = move |request: Request<Incoming>| {
        seen.send(request.headers().get("grpc-timeout").cloned())
            .unwrap();
        async {
            Ok(Response::builder()
                .header("content-type", "application/grpc")
                .body(streamed(stream::pending()))?)
        }
    };
    for (policy, own) in [
        (None, Some(200)),
        (Some(200), None),
        (Some(200), Some(900)),
        (Some(900), Some(200)),
    ] {
        let (_server, transport) = only(stall.clone());
        let client = Cluster::builder()
            .timeout(ms(200))
            .deadline(policy.map(ms))
            .grpc(transport)
            .unwrap();
        until_ready(&client, 1).await;
        let (began, mut request) = (
            Instant::now(),
            tonic::Request::new(HealthCheckRequest::default()),
        );
        own.inspect(|&millis| request.set_timeout(ms(millis)));
        let status = HealthClient::new(client.clone())
            .check(request)
            .await
            .unwrap_err();
        assert_eq!(
            (status.code(), began.elapsed()),
            (Code::DeadlineExceeded, ms(200))
        );
        assert_eq!(sent.recv().unwrap().unwrap(), "200000u");
        assert_eq!(AnsweredBy::of_status(&status).unwrap().provider(), "a");
        assert_eq!(
            (
                failed(&client),
                client.cluster().status().providers[0].in_flight
            ),
            (1, 0)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_deadline_ends_a_stream_that_flows_and_blames_nobody() {
    for protocol in PROTOCOLS {
        let (_server, transport) = only(async |_| Ok(Response::new(drip(1000, ms(30)))));
        let config = Config::parse("faults.deadline = '1s'", Format::Toml).unwrap();
        let client = Cluster::builder()
            .configure(&config)
            .unwrap()
            .http(protocol(transport))
            .unwrap();
        assert_eq!(time_to_fail(&client, at("/")).await, secs(1));
        let mut patient = at("/");
        patient
            .extensions_mut()
            .insert(CallOptions::new().deadline(None));
        assert_eq!(
            (
                fetch(&client, patient).await.unwrap().len(),
                failed(&client)
            ),
            (1000, 0)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_timeout_fails_only_a_body_of_known_length_that_stalls() {
    for protocol in PROTOCOLS {
        let (_server, transport) = only(async |request: Request<Incoming>| {
            let known = Response::builder().header("content-length", 5);
            Ok(match request.uri().path() {
                "/stalled" => known.body(endless())?,
                "/slow" => known.body(drip(5, ms(900)))?,
                _ => Response::new(drip(5, secs(60))),
            })
        });
        let client = Cluster::builder()
            .timeout(secs(1))
            .http(protocol(transport))
            .unwrap();
        for path in ["/slow", "/quiet"] {
            assert_eq!(fetch(&client, at(path)).await.unwrap(), "xxxxx");
        }
        assert_eq!(
            (time_to_fail(&client, at("/stalled")).await, failed(&client)),
            (secs(1), 1)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_reader_is_never_timed_out() {
    for protocol in PROTOCOLS {
        let (_server, transport) = only(async |_| Ok(Response::new(text(vec![0; 8 << 20]))));
        let client = Cluster::builder()
            .timeout(secs(1))
            .idle_timeout(secs(1))
            .http(protocol(transport))
            .unwrap();
        let (mut body, mut length) = (client.send(at("/")).await.unwrap().into_data_stream(), 0);
        while let Some(data) = body.next().await {
            length += data.unwrap().len();
            sleep(secs(5)).await;
        }
        assert_eq!((length, failed(&client)), (8 << 20, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn an_idle_timeout_counts_silence_in_both_directions() {
    for protocol in PROTOCOLS {
        let (_server, transport) =
            only(
                async |request: Request<Incoming>| match request.uri().path() {
                    "/mute" => std::future::pending().await,
                    "/stops" => Ok(Response::new(endless())),
                    "/drips" => Ok(Response::new(drip(9, ms(900)))),
                    _ => echo(request).await,
                },
            );
        let client = Cluster::builder()
            .idle_timeout(secs(1))
            .http(protocol(transport))
            .unwrap();
        for request in [
            at("/drips"),
            Request::post("/").body(drip(9, ms(900))).unwrap(),
        ] {
            assert_eq!(fetch(&client, request).await.unwrap().len(), 9);
        }
        assert_eq!(time_to_fail(&client, at("/stops")).await, secs(1));
        let mute = client.send(at("/mute")).await;
        assert!(matches!(mute, Err(Error::Provider(error)) if error.is_timeout()));
    }
}

#[tokio::test(start_paused = true)]
async fn slow_uploads_eject_nobody() {
    for (protocol, pause) in PROTOCOLS
        .into_iter()
        .flat_map(|own| [(own, ms(20)), (own, ms(95)), (own, secs(9))])
    {
        let (network, names) = (MemoryConnector::new(), ["a", "b", "c", "d"]);
        let answer = async |request| (echo(request).await, sleep(ms(100)).await).0;
        let _servers =
            names.map(|name| Server::in_memory((&network, name), Manner::default(), answer));
        let transport = protocol(Transport::addresses(names).connector(network));
        let strict = Breaker::new().window(4).slow_calls(ms(150), 0.5);
        let client = in_rotation()
            .timeout(secs(1))
            .breaker(strict)
            .http(transport)
            .unwrap();
        until_ready(&client, 4).await;
        let upload = |_| fetch(&client, Request::post("/").body(drip(10, pause)).unwrap());
        let replies = join_all((0..40).map(upload)).await;
        assert!(
            replies
                .iter()
                .all(|reply| reply.is_ok() == (pause == ms(20)))
        );
        let providers = client.cluster().status().providers;
        assert!(
            providers
                .iter()
                .all(|own| own.state == ProviderState::Ready && own.failed == 0)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_that_does_not_read_an_upload_is_at_fault() {
    for protocol in PROTOCOLS {
        let (_server, transport) = only(async |request| (request, std::future::pending().await).1);
        let client = Cluster::builder()
            .timeout(secs(1))
            .http(protocol(transport))
            .unwrap();
        let flood = stream::repeat_with(|| Frame::data(Bytes::from_static(&[0; 4096])));
        let (reply, by) = client
            .send(Request::post("/").body(streamed(flood)).unwrap())
            .attributed()
            .await;
        assert!(matches!(reply, Err(Error::TimedOut)));
        assert_eq!(
            (by.unwrap().to_string(), failed(&client)),
            ("a (1 attempt)".into(), 1)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_is_reported_when_its_body_ends() {
    for protocol in PROTOCOLS {
        let ((_server, transport), (report, reports)) = (
            only(async |_| Ok(Response::new(drip(3, secs(1))))),
            std::sync::mpsc::channel(),
        );
        let builder = Cluster::builder().on_report(move |_, call| report.send(*call).unwrap());
        get(&builder.http(protocol(transport)).unwrap())
            .await
            .unwrap();
        let reports: Vec<_> = reports
            .try_iter()
            .map(|call| (call.outcome(), call.first_byte(), call.total()))
            .collect();
        assert_eq!(reports, [(Some(Outcome::Success), ms(0), secs(3))]);
    }
}
