//! gRPC service configs: for the same config and the same failures, the server must see the same
//! attempts from this crate as from grpcio, and each call must end in the same code.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures_util::stream;
use http::{HeaderMap, Request, Response};
use http_body::Frame;
use hyper::body::Incoming;
use tonic::client::Grpc;
use tower_cluster::transport::GrpcClient;

use crate::bytes_codec::BytesCodec;
use crate::server::*;

/// For each call, the `grpc-previous-rpc-attempts` of each of its attempts.
type Seen = Arc<Mutex<BTreeMap<usize, Vec<String>>>>;

/// A script has a step for each attempt, after which calls succeed. A step is a gRPC code, perhaps with
/// `+pushback`; `head` before a code sends the headers first; `http503`, `reset` and `hang` are as they say.
async fn follow_script(request: Request<Incoming>, seen: Seen) -> Reply {
    let header = |name| (request.headers().get(name)).map_or("", |own| own.to_str().unwrap());
    let attempt = {
        let mut seen = seen.lock().unwrap();
        let attempts = seen.entry(header("x-call").parse().unwrap()).or_default();
        attempts.push(header("grpc-previous-rpc-attempts").to_owned());
        attempts.len() - 1
    };
    let step = header("x-script")
        .split(',')
        .nth(attempt)
        .unwrap_or("head0");
    let response = Response::builder().header("content-type", "application/grpc");
    if let Some(code) = step.strip_prefix("head") {
        let trailers = HeaderMap::from_iter([("grpc-status".parse()?, code.parse()?)]);
        let frames = [
            Frame::data(Bytes::from(vec![0; 5])),
            Frame::trailers(trailers),
        ];
        return Ok(response.body(streamed(stream::iter(frames)))?);
    }
    let response = match (step, step.strip_prefix("http"), step.split_once('+')) {
        ("hang", ..) => std::future::pending().await,
        ("reset", ..) => return Err(h2::Error::from(h2::Reason::INTERNAL_ERROR).into()),
        (_, Some(status), _) => Response::builder().status(status),
        (.., Some((code, pushback))) => {
            (response.header("grpc-status", code)).header("grpc-retry-pushback-ms", pushback)
        }
        (code, ..) => response.header("grpc-status", code),
    };
    Ok(response.body(text(""))?)
}

/// Each call's code and attempts.
async fn run(config: &str, calls: &[&str], is_ours: bool) -> Vec<(i32, Vec<String>)> {
    let seen = Seen::default();
    let server = Server::new({
        let seen = Arc::clone(&seen);
        move |request| follow_script(request, Arc::clone(&seen))
    })
    .await;
    let mut codes = Vec::new();
    if is_ours {
        let builder = GrpcClient::builder().service_config(&config.parse().unwrap());
        let mut client = Grpc::new(builder.grpc(to(&[&server])).unwrap());
        for (number, call) in calls.iter().enumerate() {
            let (path, script) = call.split_once(':').unwrap();
            let mut request = tonic::Request::new(Bytes::new());
            request.metadata_mut().insert("x-call", number.into());
            request
                .metadata_mut()
                .insert("x-script", script.parse().unwrap());
            let reply = client
                .unary(request, path.parse().unwrap(), BytesCodec)
                .await;
            codes.push(reply.map_or_else(|status| status.code() as i32, |_| 0));
        }
    } else {
        let mut python = Command::new(
            std::env::var("GRPCIO_PYTHON")
                .as_deref()
                .unwrap_or("python3"),
        );
        python.args([
            "-c",
            include_str!("grpcio_client.py"),
            &server.address.to_string(),
            config,
        ]);
        python.args(calls);
        let output = tokio::task::spawn_blocking(move || python.output())
            .await
            .unwrap()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        let lines = str::from_utf8(&output.stdout).unwrap().lines();
        codes.extend(lines.map(|code| code.parse::<i32>().unwrap()));
    }
    let attempts = seen.lock().unwrap().clone().into_values();
    codes.into_iter().zip(attempts).collect()
}

async fn assert_as_grpcio(config: &str, calls: &[&str]) {
    let (ours, theirs) = (
        run(config, calls, true).await,
        run(config, calls, false).await,
    );
    assert_eq!((ours.len(), theirs.len()), (calls.len(), calls.len()));
    for (number, call) in calls.iter().enumerate() {
        assert_eq!(ours[number], theirs[number], "call {number}, {call}");
    }
}

fn retry_policy(attempts: u32, codes: &str) -> String {
    format!(
        r#""retryPolicy": {{"maxAttempts": {attempts}, "initialBackoff": "0.005s", "maxBackoff": "0.02s",
            "backoffMultiplier": 2, "retryableStatusCodes": [{codes}]}}"#
    )
}

#[tokio::test]
#[ignore = "needs grpcio"]
async fn retries_go_as_grpcios_do() {
    let config = format!(
        r#"{{"methodConfig": [
            {{"name": [{{}}], {}}},
            {{"name": [{{"service": "a.B"}}], "timeout": "2s", {}}},
            {{"name": [{{"service": "a.B", "method": "Once"}}]}}
        ]}}"#,
        retry_policy(9, r#""INTERNAL""#),
        retry_policy(4, r#""UNAVAILABLE", "ABORTED", "RESOURCE_EXHAUSTED""#),
    );
    let mut calls = vec![
        "/a.B/Get:head0",
        "/a.B/Get:14,10,8",
        "/a.B/Get:14,13",
        "/a.B/Get:3",
        "/a.B/Get:head14",
        "/a.B/Get:http503,http429,http404",
        "/a.B/Get:14+-1",
        "/a.B/Get:3+10",
        "/a.B/Get:14+50,8+50,14+1",
        "/a.B/Get:14+20,14+20,14+20,14+20",
        "/a.B/Get:14,hang",
        "/a.B/Once:14",
        "/a.C/Get:14",
        "/a.C/Get:reset,13",
        "/a.C/Get:13,13,13,13,13,13,13",
    ];
    calls.extend(["/a.B/Get:14,14,14,14,14"; 20]);
    assert_as_grpcio(&config, &calls).await;
}

#[tokio::test]
#[ignore = "needs grpcio"]
async fn throttling_goes_as_grpcios_does() {
    for (tokens, ratio) in [(10, 0.5), (7, 0.29), (3, 2.0)] {
        let config = format!(
            r#"{{"methodConfig": [{{"name": [{{"service": "a.B"}}], {}}}],
                "retryThrottling": {{"maxTokens": {tokens}, "tokenRatio": {ratio:?}}}}}"#,
            retry_policy(3, r#""UNAVAILABLE""#),
        );
        let kinds = [
            "/a.B/Get:14,14,14",
            "/a.B/Get:14",
            "/a.B/Get:13",
            "/a.C/Get:14",
            "/a.B/Get:14+-1",
        ];
        let good = ["/a.B/Get:head0", "/a.C/Get:head0"];
        let calls: Vec<_> = (0..40)
            .flat_map(|round| [vec![kinds[round % 5]], vec![good[round % 2]; round % 7]].concat())
            .collect();
        assert_as_grpcio(&config, &calls).await;
    }
}

/// grpcio does not hedge, so these are the counts that gRFC A6 gives.
#[tokio::test]
async fn hedges_go_as_specified() {
    let config = r#"{"methodConfig": [{"name": [{}], "timeout": "3s", "hedgingPolicy":
        {"maxAttempts": 3, "hedgingDelay": "0.4s", "nonFatalStatusCodes": ["UNAVAILABLE"]}}]}"#;
    let cases = [
        ("/a.B/Get:head0", 0, 1),
        ("/a.B/Get:hang,hang", 0, 3),
        ("/a.B/Get:14,14,14", 14, 3),
        ("/a.B/Get:hang,13", 13, 2),
        ("/a.B/Get:14+-1", 14, 1),
        ("/a.B/Get:14+soon", 14, 1),
    ];
    let seen = run(config, &cases.map(|case| case.0), true).await;
    let expected =
        cases.map(|(_, code, count)| (code, ["", "1", "2"].map(String::from)[..count].to_vec()));
    assert_eq!(seen, expected);
}
