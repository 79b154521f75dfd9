//! nginx, HAProxy and gunicorn as people run them, with a thousand callers and no retries marked safe.

use std::cell::Cell;
use std::net::SocketAddr;
use std::process::{Command, Stdio};

use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::stream;
use http::Request;
use http_body::Frame;
use tempfile::TempDir;
use tokio::time::sleep;
use tower_cluster::Cluster;
use tower_cluster::transport::{HttpClient, Tls, Transport};

use crate::certificate::issue;
use crate::grpcio::{counts, grpcio, unary};
use crate::process::{Process, free_address};
use crate::server::*;

const CALLERS: usize = 1000;

/// A server with worker processes, which only its own shutdown ends.
struct Peer {
    process: Process,
    _folder: TempDir,
}

impl Peer {
    fn start(program: &str, arguments: &str, files: &[(&str, &str)], address: SocketAddr) -> Self {
        rlimit::increase_nofile_limit(u64::MAX).unwrap();
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in files {
            std::fs::write(folder.path().join(name), text).unwrap();
        }
        let mut command = Command::new(program);
        command
            .args(arguments.split(' '))
            .current_dir(folder.path())
            .stderr(Stdio::null());
        Self {
            process: Process::listening(&mut command, address),
            _folder: folder,
        }
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.process.signal("TERM");
        self.process.0.wait().ok();
    }
}

/// Stock settings, but for its files and enough connections for the callers.
fn nginx(server: &str, files: &[(&str, &str)], address: SocketAddr) -> Peer {
    let config = format!(
        "daemon off; pid nginx.pid; events {{ worker_connections 8192; }} http {{ access_log off;
         client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
         {server} }}"
    );
    let files = [&[("nginx.conf", &*config)], files].concat();
    Peer::start("nginx", "-e stderr -c nginx.conf -p .", &files, address)
}

/// Runs the callers until each has made `each` calls and `upheaval` is over. Returns how many they made.
async fn load(each: usize, call: impl AsyncFn(usize), upheaval: impl Future) -> usize {
    let (made, is_over) = (Cell::new(0), Cell::new(false));
    let caller = async |_| {
        for _ in (0..).take_while(|&count| count < each || !is_over.get()) {
            call(made.replace(made.get() + 1)).await;
        }
    };
    tokio::join!(join_all((0..CALLERS).map(caller)), async {
        (upheaval.await, is_over.set(true))
    });
    made.get()
}

async fn reload(peer: &Peer, signal: &str) {
    for _ in 0..3 {
        sleep(ms(1000)).await;
        peer.process.signal(signal);
    }
    sleep(ms(1000)).await;
}

async fn post(client: &HttpClient, body: String) -> String {
    fetch(client, Request::post("/").body(text(body)).unwrap())
        .await
        .unwrap()
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn recycled_connection_loses_no_call() {
    let ([authority, certificate, key], [cleartext, secure]) =
        (issue("svc.test"), [(); 2].map(|()| free_address()));
    let server = format!(
        "server {{ listen {cleartext} http2; listen {secure} ssl http2;
         ssl_certificate cert.pem; ssl_certificate_key key.pem; return 200 '$server_protocol $host'; }}"
    );
    let nginx = nginx(
        &server,
        &[("cert.pem", &certificate), ("key.pem", &key)],
        secure,
    );
    let to = |address| Transport::addresses([address]).name("svc.test");
    for transport in [
        to(cleartext).http2_only(),
        to(secure).tls(Tls::trusting(authority.as_bytes()).unwrap()),
    ] {
        let client = Cluster::builder().http(transport).unwrap();
        let call = async |_| assert_eq!(post(&client, "x".into()).await, "HTTP/2.0 svc.test");
        let made = load(10, call, reload(&nginx, "HUP")).await;
        assert!(client.cluster().status().providers[0].sent > made as u64);
    }
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn nginx_recycles_http1_connections_with_no_call_lost() {
    let address = free_address();
    let server = format!(
        "keepalive_requests 5; server {{ listen {address}; return 200 '$server_protocol $args'; }}"
    );
    let _nginx = nginx(&server, &[], address);
    let client = Cluster::builder()
        .max_wait(secs(20))
        .http(Transport::addresses([address]))
        .unwrap();
    let call = async |_| {
        assert_eq!(
            fetch(&client, at("http://host?x=1")).await.unwrap(),
            "HTTP/1.1 x=1"
        )
    };
    load(10, call, async {}).await;
    assert_eq!(failed(&client), 0);
}

#[tokio::test]
#[ignore = "needs nginx and grpcio"]
async fn grpc_pass_loses_no_call_and_runs_none_twice_across_reloads() {
    let ((backend, _grpcio), address) = (grpcio(&[]), free_address());
    let server = format!(
        "upstream backend {{ server {backend}; keepalive 1024; }}
         server {{ listen {address} http2; location / {{ grpc_pass grpc://backend; }} }}"
    );
    let nginx = nginx(&server, &[], address);
    let client = Cluster::builder()
        .grpc(Transport::addresses([address]))
        .unwrap();
    let call = async |_| assert_eq!(unary(&client, "size 3").await.unwrap().len(), 3);
    let made = load(3, call, reload(&nginx, "HUP")).await;
    assert_eq!(counts(&client).await[0], made);
}

#[tokio::test]
#[ignore = "needs haproxy"]
async fn haproxy_reloads_lose_no_call_and_run_none_twice() {
    let (backend, address) = (Server::new(echo).await, free_address());
    let config = format!(
        "global\n maxconn 4000\n stats socket unix@admin.sock expose-fd listeners
         defaults\n mode http\n timeout connect 20s\n timeout client 50s\n timeout server 50s
         listen shop\n bind {address} proto h2\n server one {} proto h2\n",
        backend.address
    );
    let haproxy = Peer::start(
        "haproxy",
        "-W -db -f haproxy.cfg",
        &[("haproxy.cfg", &config)],
        address,
    );
    let client = Cluster::builder()
        .http(Transport::addresses([address]).http2_only())
        .unwrap();
    let call = async |number: usize| {
        let body = number.to_string().repeat(if number.is_multiple_of(100) {
            100_000
        } else {
            1
        });
        assert!(post(&client, body.clone()).await == body);
    };
    let made = load(5, call, reload(&haproxy, "USR2")).await;
    assert_eq!(backend.requests(), made);
}

#[tokio::test]
#[ignore = "needs gunicorn"]
async fn idle_client_holds_no_worker() {
    let app =
        "def app(_, start):\n    start('200 OK', [('Content-Length', '1')])\n    return [b'g']\n";
    for workers in ["--workers 2", "--workers 2 --threads 2"] {
        let address = free_address();
        let _gunicorn = Peer::start(
            "gunicorn",
            &format!("{workers} --bind {address} app:app"),
            &[("app.py", app)],
            address,
        );
        let client = || {
            Cluster::builder()
                .timeout(secs(10))
                .http(Transport::addresses([address]))
                .unwrap()
        };
        let idle = [(); 4].map(|()| client());
        for client in &idle {
            until_ready(client, 1).await;
        }
        let busy = client();
        assert_eq!(
            join_all((0..100).map(|_| answers(&busy, 5)))
                .await
                .concat()
                .len(),
            500
        );
    }
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn uploads_that_stream_in_large_pieces_survive_recycling() {
    let (backend, address) = (
        Server::new(async |request| Ok(echo(request).await?.map(|_| text("ok")))).await,
        free_address(),
    );
    let server = format!(
        "keepalive_requests 20; proxy_request_buffering off; proxy_http_version 1.1;
         server {{ listen {address} http2; location / {{ proxy_pass http://{}; }} }}",
        backend.address
    );
    let _nginx = nginx(&server, &[], address);
    let client = Cluster::builder()
        .http(Transport::addresses([address]).http2_only())
        .unwrap();
    let piece = || Frame::data(Bytes::from_static(&[0; 300_000]));
    let upload = |_| {
        fetch(
            &client,
            Request::post("/")
                .body(streamed(stream::iter([piece(), piece(), piece()])))
                .unwrap(),
        )
    };
    for reply in join_all((0..200).map(upload)).await {
        assert_eq!(reply.unwrap(), "ok");
    }
    assert_eq!(backend.requests(), 200);
}
