//! Against grpcio: the client cases of gRPC's interop descriptions, and its connection management.
//! `$GRPCIO_PYTHON` names a Python that has the package.

use std::net::SocketAddr;
use std::process::Command;

use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use http::uri::PathAndQuery;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::client::Grpc;
use tonic::metadata::MetadataValue;
use tonic::{Code, Request, Response, Status, Streaming};
use tower_cluster::Cluster;
use tower_cluster::transport::{GrpcClient, Transport};

use crate::bytes_codec::BytesCodec;
use crate::process::{Process, eventually, free_address};
use crate::server::{failed, ms, secs};

/// The sizes that the interop descriptions use.
const REQUEST_SIZES: [usize; 4] = [27_182, 8, 1828, 45_904];
const REPLY_SIZES: [usize; 4] = [31_415, 9, 2653, 58_979];

pub fn grpcio(options: &[&str]) -> (SocketAddr, Process) {
    let (address, python) = (free_address(), std::env::var("GRPCIO_PYTHON"));
    let mut command = Command::new(python.as_deref().unwrap_or("python3"));
    command.args(["-c", include_str!("grpcio_server.py"), &address.to_string()]);
    (address, Process::listening(command.args(options), address))
}

fn connect(options: &[&str]) -> (GrpcClient, Process) {
    let (address, server) = grpcio(options);
    (
        Cluster::builder()
            .grpc(Transport::addresses([address]))
            .unwrap(),
        server,
    )
}

fn path(method: &str) -> PathAndQuery {
    format!("/test.Interop/{method}").parse().unwrap()
}

fn padded(command: &str, length: usize) -> Bytes {
    let mut message = command.as_bytes().to_vec();
    message.resize(length.max(command.len()), 0);
    message.into()
}

async fn call(
    client: &GrpcClient,
    path: PathAndQuery,
    request: Request<Bytes>,
) -> Result<Response<Bytes>, Status> {
    Grpc::new(client.clone())
        .unary(request, path, BytesCodec)
        .await
}

pub async fn unary(client: &GrpcClient, command: &str) -> Result<Bytes, Status> {
    Ok(
        call(client, path("Unary"), Request::new(padded(command, 0)))
            .await?
            .into_inner(),
    )
}

/// How many messages the server has answered, and how many streams it saw cancelled.
pub async fn counts(client: &GrpcClient) -> Vec<usize> {
    let text = unary(client, "counts").await.unwrap();
    str::from_utf8(&text)
        .unwrap()
        .split(' ')
        .map(|count| count.parse().unwrap())
        .collect()
}

type Opened = Result<Response<Streaming<Bytes>>, Status>;

/// A call that streams both ways, starting with `first`.
async fn duplex(
    client: &GrpcClient,
    first: Request<Bytes>,
) -> (mpsc::UnboundedSender<Bytes>, Opened) {
    let (sender, messages) = mpsc::unbounded_channel();
    let request =
        first.map(|first| stream::iter([first]).chain(UnboundedReceiverStream::new(messages)));
    (
        sender,
        Grpc::new(client.clone())
            .streaming(request, path("Duplex"), BytesCodec)
            .await,
    )
}

async fn sizes(replies: Streaming<Bytes>) -> Vec<usize> {
    replies.map(|reply| reply.unwrap().len()).collect().await
}

#[tokio::test]
#[ignore = "needs grpcio"]
async fn interop_empty_and_large_unary() {
    let (client, _server) = connect(&[]);
    assert_eq!(unary(&client, "").await.unwrap(), "");
    let large = |_| {
        call(
            &client,
            path("Unary"),
            Request::new(padded("size 314159", 271_828)),
        )
    };
    for reply in join_all((0..100).map(large)).await {
        assert_eq!(reply.unwrap().into_inner(), vec![0; 314_159]);
    }
}

#[tokio::test]
#[ignore = "needs grpcio"]
async fn interop_client_streaming_server_streaming_and_empty_stream() {
    let (client, _server) = connect(&[]);
    let (mut grpc, messages) = (
        Grpc::new(client),
        stream::iter(REQUEST_SIZES.map(|size| padded("", size))),
    );
    let total = grpc
        .client_streaming(Request::new(messages), path("Upload"), BytesCodec)
        .await;
    assert_eq!(total.unwrap().into_inner(), "74922");
    let wanted = Request::new(REPLY_SIZES.map(|size| size.to_string()).join(" ").into());
    let replies = grpc
        .server_streaming(wanted, path("Download"), BytesCodec)
        .await;
    assert_eq!(sizes(replies.unwrap().into_inner()).await, REPLY_SIZES);
    let replies = grpc
        .streaming(Request::new(stream::empty()), path("Duplex"), BytesCodec)
        .await;
    assert!(sizes(replies.unwrap().into_inner()).await.is_empty());
}

#[tokio::test]
#[ignore = "needs grpcio"]
async fn interop_ping_pong() {
    let (client, _server) = connect(&[]);
    let (sender, replies) = duplex(&client, Request::new(Bytes::new())).await;
    let mut replies = replies.unwrap().into_inner();
    assert_eq!(replies.message().await.unwrap().unwrap(), "");
    for (out, back) in REQUEST_SIZES.into_iter().zip(REPLY_SIZES) {
        sender.send(padded(&format!("size {back}"), out)).unwrap();
        assert_eq!(replies.message().await.unwrap().unwrap().len(), back);
    }
    drop(sender);
    assert_eq!(replies.message().await.unwrap(), None);
}

#[tokio::test]
#[ignore = "needs grpcio"]
async fn interop_cancel_after_begin_and_after_first_response() {
    let (client, _server) = connect(&["grpc.max_concurrent_streams=1"]);
    let mut grpc = Grpc::new(client.clone());
    let begun = grpc.client_streaming(Request::new(stream::pending()), path("Upload"), BytesCodec);
    assert!(tokio::time::timeout(ms(1000), begun).await.is_err());
    eventually("the server sees it", async || counts(&client).await[1] == 1).await;

    let (sender, replies) = duplex(&client, Request::new(padded("size 31415", 27_182))).await;
    assert_eq!(
        replies
            .unwrap()
            .into_inner()
            .message()
            .await
            .unwrap()
            .unwrap()
            .len(),
        31_415
    );
    eventually("the server sees it", async || counts(&client).await[1] == 2).await;
    assert!(sender.is_closed());
    assert_eq!(
        (
            client.cluster().status().providers[0].in_flight,
            failed(&client)
        ),
        (0, 0)
    );
}

#[tokio::test]
#[ignore = "needs grpcio"]
async fn interop_timeout_on_sleeping_server() {
    let (client, _server) = connect(&[]);
    for (command, timeout) in [
        ("sleep 60", ms(1)),
        ("sleep 60", ms(300)),
        ("size 1", ms(300)),
    ] {
        let mut request = Request::new(padded(command, 27_182));
        request.set_timeout(timeout);
        let (_sender, replies) = duplex(&client, request).await;
        let end = async { replies?.into_inner().trailers().await };
        assert_eq!(end.await.unwrap_err().code(), Code::DeadlineExceeded);
    }
    assert_eq!(failed(&client), 0);
    client
        .handle()
        .apply(tower_cluster::Update::new().deadline(secs(5)))
        .await
        .unwrap();
    let left: f64 = str::from_utf8(&unary(&client, "deadline").await.unwrap())
        .unwrap()
        .parse()
        .unwrap();
    assert!((1.0..5.1).contains(&left), "{left}");
}

#[tokio::test]
#[ignore = "needs grpcio"]
async fn interop_custom_metadata() {
    let (client, _server) = connect(&[]);
    let trailing = MetadataValue::from_bytes(&[0xab; 3]);
    let request = || {
        let mut request = Request::new(padded("size 314159", 271_828));
        request
            .metadata_mut()
            .insert("x-initial", "first".parse().unwrap());
        request
            .metadata_mut()
            .insert_bin("x-trailing-bin", trailing.clone());
        request
    };
    let reply = call(&client, path("Unary"), request()).await.unwrap();
    assert_eq!(reply.metadata().get("x-initial").unwrap(), "first");
    assert_eq!(
        reply.metadata().get_bin("x-trailing-bin").unwrap(),
        &trailing
    );
    let replies = duplex(&client, request()).await.1.unwrap();
    assert_eq!(replies.metadata().get("x-initial").unwrap(), "first");
    let trailers = replies.into_inner().trailers().await.unwrap().unwrap();
    assert_eq!(trailers.get_bin("x-trailing-bin").unwrap(), &trailing);
}

#[tokio::test]
#[ignore = "needs grpcio"]
async fn interop_statuses_and_unimplemented() {
    let (client, _server) = connect(&[]);
    for message in ["plain words", "\t\nspaces\r\n, ☺ and 😈\t\n"] {
        let command = format!("fail 2 {message}");
        let (_sender, replies) = duplex(&client, Request::new(padded(&command, 0))).await;
        let streamed = async { replies?.into_inner().message().await };
        for status in [
            unary(&client, &command).await.unwrap_err(),
            streamed.await.unwrap_err(),
        ] {
            assert_eq!((status.code(), status.message()), (Code::Unknown, message));
        }
    }
    for missing in [path("Missing"), "/test.Missing/Unary".parse().unwrap()] {
        let status = call(&client, missing, Request::new(Bytes::new()))
            .await
            .unwrap_err();
        assert_eq!(status.code(), Code::Unimplemented);
    }
}

#[tokio::test]
#[ignore = "needs grpcio"]
async fn connection_age_and_a_stream_limit_lose_no_call() {
    let (client, _server) = connect(&[
        "grpc.max_connection_age_ms=1000",
        "grpc.max_concurrent_streams=50",
    ]);
    let caller = async |_| {
        for _ in 0..10 {
            unary(&client, "sleep 0.01").await.unwrap();
        }
    };
    join_all((0..1000).map(caller)).await;
    assert_eq!((counts(&client).await[0], failed(&client)), (10_000, 0));
}

#[tokio::test]
#[ignore = "needs grpcio"]
async fn too_many_pings_lengthens_the_interval() {
    let (address, _server) = grpcio(&["grpc.http2.min_ping_interval_without_data_ms=300"]);
    let transport = Transport::addresses([address]).keep_alive(ms(50), secs(10));
    let client = Cluster::builder().grpc(transport).unwrap();
    let status = unary(&client, "sleep 3").await.unwrap_err();
    assert_eq!(status.code(), Code::Unavailable);
    eventually("a long call survives", async || {
        unary(&client, "sleep 3").await.is_ok()
    })
    .await;
}

#[tokio::test]
#[ignore = "needs grpcio, and takes 10 minutes"]
async fn soak_a_call_that_is_silent_for_ten_minutes() {
    let (client, _server) = connect(&[]);
    assert_eq!(unary(&client, "sleep 600").await.unwrap(), "");
}
