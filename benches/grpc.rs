//! What a gRPC call costs its client, beside tonic's own channel. The client has one thread, and
//! three tonic servers run in another process.

#[path = "support/bare.rs"]
mod bare;
#[path = "../tests/support/bytes_codec.rs"]
mod bytes_codec;
#[path = "../tests/support/certificate.rs"]
mod certificate;
#[path = "../tests/support/process.rs"]
#[expect(dead_code)]
mod process;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::process::Command;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use criterion::{BenchmarkId, Criterion, SamplingMode};
use futures_util::future::{BoxFuture, try_join_all};
use futures_util::{StreamExt, stream};
use rustix::time::{ClockId, clock_gettime};
use tokio::runtime::{Builder, Runtime};
use tonic::body::Body;
use tonic::client::{Grpc, GrpcService};
use tonic::server::NamedService;
use tonic::transport::{
    Certificate, Channel, ClientTlsConfig, Endpoint, Identity, Server, ServerTlsConfig,
};
use tonic::{Request, Response, Status, Streaming};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tower::{BoxError, Service};
use tower_cluster::Cluster;
use tower_cluster::transport::{Tls, Transport};

use self::bare::Bare;
use self::bytes_codec::BytesCodec;
use self::process::{Process, free_address};

const TIMEOUT: Duration = Duration::from_secs(10);
static MEBIBYTE: [u8; 1 << 20] = [7; 1 << 20];
const STREAMED_MESSAGES: usize = 200;

/// What is called.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Shape {
    Unary,
    /// With the caller's own `grpc-timeout`.
    Deadline,
    Large,
    Upload,
    /// The server takes 100 ms.
    Slow,
    /// 200 messages of 100 bytes come back, each in its own frame.
    Download,
    /// As many go out, each after the answer to the one before.
    PingPong,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Servers {
    Plain,
    Tls,
    HundredStreams,
}

const GROUPS: [(&str, Shape, Servers, &[u64]); 9] = [
    ("grpc_cpu", Shape::Unary, Servers::Plain, &[1, 48]),
    ("grpc_large", Shape::Large, Servers::Plain, &[6]),
    (
        "grpc_crowded",
        Shape::Slow,
        Servers::HundredStreams,
        &[1200],
    ),
    ("grpc_deadline", Shape::Deadline, Servers::Plain, &[48]),
    ("grpc_upload", Shape::Upload, Servers::Plain, &[6]),
    ("grpc_stream", Shape::Download, Servers::Plain, &[6]),
    ("grpc_ping_pong", Shape::PingPong, Servers::Plain, &[6]),
    ("grpc_tls", Shape::Unary, Servers::Tls, &[1, 48]),
    ("grpc_tls_large", Shape::Large, Servers::Tls, &[6]),
];

fn bytes(length: usize) -> Bytes {
    Bytes::from_static(&MEBIBYTE[..length])
}

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

fn processor_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}

#[derive(Clone)]
struct Shapes;

impl NamedService for Shapes {
    const NAME: &'static str = "bench.Shapes";
}

impl Service<http::Request<Body>> for Shapes {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let method = request.uri().path().rsplit('/').next().unwrap().to_owned();
        let answer = tower::service_fn(move |request: Request<Streaming<Bytes>>| {
            let (method, mut messages) = (method.clone(), request.into_inner());
            async move {
                if method == "PingPong" {
                    return Ok(Response::new(messages.boxed()));
                }
                while messages.message().await?.is_some() {}
                let once = |length| stream::iter([Ok(bytes(length))]).boxed();
                let apart = async |_| (tokio::task::yield_now().await, Ok(bytes(100))).1;
                Ok::<_, Status>(Response::new(match &*method {
                    "Large" => once(MEBIBYTE.len()),
                    "Slow" => {
                        (
                            tokio::time::sleep(Duration::from_millis(100)).await,
                            once(0),
                        )
                            .1
                    }
                    "Download" => stream::iter(0..STREAMED_MESSAGES).then(apart).boxed(),
                    _ => once(0),
                }))
            }
        });
        Box::pin(async {
            Ok(tonic::server::Grpc::new(BytesCodec)
                .streaming(answer, request)
                .await)
        })
    }
}

fn serve(addresses: &str) {
    let variable = |name| std::env::var(name).unwrap();
    let serve = async |address: &str| {
        let mut server = Server::builder();
        if variable("KIND") == "Tls" {
            let identity = Identity::from_pem(variable("CERTIFICATE"), variable("KEY"));
            server = server.tls_config(ServerTlsConfig::new().identity(identity))?;
        }
        let limit = (variable("KIND") == "HundredStreams").then_some(100);
        let mut server = server.max_concurrent_streams(limit);
        let routes = server
            .add_service(tonic_health::server::health_reporter().1)
            .add_service(Shapes);
        routes.serve(address.parse().unwrap()).await
    };
    runtime()
        .block_on(try_join_all(addresses.split(' ').map(serve)))
        .unwrap();
}

trait AnyChannel:
    GrpcService<
        Body,
        Error: std::fmt::Debug,
        ResponseBody: http_body::Body<Data = Bytes, Error: Into<BoxError> + Send> + Send + 'static,
    > + Clone
    + 'static
{
}

impl AnyChannel for Bare {}
impl AnyChannel for Channel {}
impl AnyChannel for tower_cluster::transport::GrpcClient {}

async fn call(channel: impl AnyChannel, shape: Shape) {
    if matches!(shape, Shape::Unary | Shape::Deadline) {
        let mut request = Request::new(HealthCheckRequest::default());
        if shape == Shape::Deadline {
            request.set_timeout(TIMEOUT);
        }
        return drop(HealthClient::new(channel).check(request).await.unwrap());
    }
    let (mut client, path) = (
        Grpc::new(channel),
        format!("/bench.Shapes/{shape:?}").parse().unwrap(),
    );
    client.ready().await.unwrap();
    match shape {
        Shape::Download => {
            let replies = client
                .server_streaming(Request::new(bytes(0)), path, BytesCodec)
                .await;
            assert_eq!(
                replies.unwrap().into_inner().count().await,
                STREAMED_MESSAGES
            );
        }
        Shape::PingPong => {
            let (sender, messages) = tokio::sync::mpsc::channel(1);
            let messages = Request::new(tokio_stream::wrappers::ReceiverStream::new(messages));
            let mut replies = client
                .streaming(messages, path, BytesCodec)
                .await
                .unwrap()
                .into_inner();
            for _ in 0..STREAMED_MESSAGES {
                sender.send(bytes(100)).await.unwrap();
                replies.message().await.unwrap().unwrap();
            }
            drop(sender);
            assert!(replies.message().await.unwrap().is_none());
        }
        _ => {
            let message = bytes(if shape == Shape::Upload {
                MEBIBYTE.len()
            } else {
                0
            });
            let reply = client
                .unary(Request::new(message), path, BytesCodec)
                .await
                .unwrap();
            assert_eq!(reply.get_ref().is_empty(), shape != Shape::Large);
        }
    }
}

/// The processor time of `calls` calls from `tasks` tasks, or for slow servers the time on the wall.
async fn time(channel: &impl AnyChannel, shape: Shape, tasks: u64, calls: u64) -> Duration {
    let each = calls.div_ceil(tasks).max(4);
    let (began, used) = (Instant::now(), processor_time());
    let callers = (0..tasks).map(|_| {
        let channel = channel.clone();
        tokio::task::spawn_local(async move {
            for _ in 0..each {
                call(channel.clone(), shape).await;
            }
        })
    });
    try_join_all(callers).await.unwrap();
    let spent = match shape {
        Shape::Slow => began.elapsed(),
        _ => processor_time() - used,
    };
    spent.mul_f64(calls as f64 / (each * tasks) as f64)
}

fn main() {
    if let Ok(addresses) = std::env::var("SERVE") {
        return serve(&addresses);
    }
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_secs(1))
        .measurement_time(Duration::from_secs(3))
        .sample_size(10)
        .configure_from_args();
    let [authority, certificate, key] = certificate::issue("svc.test");
    for (name, shape, servers, sizes) in GROUPS {
        let addresses: [SocketAddr; 3] = std::array::from_fn(|_| free_address());
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.env(
            "SERVE",
            addresses.map(|address| address.to_string()).join(" "),
        );
        command.envs([
            ("KIND", &format!("{servers:?}")),
            ("CERTIFICATE", &certificate),
            ("KEY", &key),
        ]);
        let _servers = Process::listening(&mut command, addresses[2]);

        let runtime = Builder::new_current_thread()
            .enable_all()
            .build_local(Default::default())
            .unwrap();
        let _inside = runtime.enter();
        let mut transport = Transport::addresses(addresses);
        let scheme = if servers == Servers::Tls {
            "https"
        } else {
            "http"
        };
        let mut endpoints = addresses.map(|address| {
            Endpoint::from_shared(format!("{scheme}://{address}"))
                .unwrap()
                .timeout(TIMEOUT)
        });
        if servers == Servers::Tls {
            transport = transport
                .name("svc.test")
                .tls(Tls::trusting(authority.as_bytes()).unwrap());
            let tls = ClientTlsConfig::new()
                .domain_name("svc.test")
                .ca_certificate(Certificate::from_pem(&authority));
            endpoints = endpoints.map(|endpoint| endpoint.tls_config(tls.clone()).unwrap());
        }
        let ours = Cluster::builder().timeout(TIMEOUT).grpc(transport).unwrap();
        let tonic = Channel::balance_list(endpoints.into_iter());

        if name == "grpc_cpu" {
            let bare = runtime.block_on(Bare::connect(addresses));
            let mut group = criterion.benchmark_group("grpc_floor");
            for &tasks in sizes {
                group.bench_function(BenchmarkId::new("h2", tasks), |bencher| {
                    bencher.iter_custom(|calls| runtime.block_on(time(&bare, shape, tasks, calls)));
                });
            }
        }
        let mut group = criterion.benchmark_group(name);
        group.sampling_mode(SamplingMode::Flat);
        for &tasks in sizes {
            group.bench_function(BenchmarkId::new("ours", tasks), |bencher| {
                bencher.iter_custom(|calls| runtime.block_on(time(&ours, shape, tasks, calls)));
            });
            group.bench_function(BenchmarkId::new("tonic", tasks), |bencher| {
                bencher.iter_custom(|calls| runtime.block_on(time(&tonic, shape, tasks, calls)));
            });
        }
    }
    criterion.final_summary();
}
