//! What goes on the wire, as HTTP specifies it.

use http::{Request, Response, StatusCode};
use http_body::Frame;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tower_cluster::config::Config;
use tower_cluster::transport::{Tls, Transport};
use tower_cluster::{Cluster, Error, Outcome};

use crate::certificate::issue;
use crate::process::{eventually, free_address};
use crate::server::*;

pub async fn describe(request: Request<Incoming>) -> Reply {
    let host = request
        .headers()
        .get("host")
        .map(|host| host.to_str().unwrap());
    let host = host
        .or(request.uri().authority().map(|own| own.as_str()))
        .unwrap();
    let others = (request.headers().iter()).filter(|(name, _)| *name != "host");
    let mut others: Vec<_> = others
        .map(|(name, value)| format!(" {name}={}", value.to_str().unwrap()))
        .collect();
    others.sort();
    let target = request.uri().path_and_query().unwrap();
    Ok(Response::new(text(format!(
        "{host} {target}{}",
        others.concat()
    ))))
}

#[tokio::test]
async fn https_never_goes_in_clear() {
    let server = Server::new(describe).await;
    for protocol in PROTOCOLS {
        let (client, before) = (
            Cluster::builder().http(protocol(to(&[&server]))).unwrap(),
            server.requests(),
        );
        let Err(Error::Provider(error)) = client.send(at("https://shop.test/pay")).await else {
            panic!("it was sent");
        };
        assert_eq!(
            (error.outcome(), server.requests()),
            (Outcome::CallerFault, before)
        );
        assert_eq!(
            fetch(&client, at("http://ann:secret@shop.test:81/"))
                .await
                .unwrap(),
            "shop.test:81 /"
        );
    }
}

#[tokio::test]
async fn each_protocol_gets_the_headers_and_the_target_that_it_specifies() {
    let server = Server::new(describe).await;
    let expected = ["cookie=a=1; b=2 te=gzip x-hop=1", "cookie=a=1 cookie=b=2"];
    for (protocol, expected) in PROTOCOLS.into_iter().zip(expected) {
        let client = Cluster::builder()
            .http(protocol(to(&[&server]).name("a")))
            .unwrap();
        assert_eq!(
            fetch(&client, at("http://host?x=1")).await.unwrap(),
            "host /?x=1"
        );
        let post = Request::post("/").body(text("")).unwrap();
        assert!(["a /", "a / content-length=0"].contains(&&*fetch(&client, post).await.unwrap()));
        let mut request = Request::get("/");
        for (name, value) in [
            ("cookie", "a=1"),
            ("cookie", "b=2"),
            ("connection", "x-hop"),
            ("x-hop", "1"),
            ("te", "gzip"),
        ] {
            request = request.header(name, value);
        }
        let seen = fetch(&client, request.body(text("")).unwrap())
            .await
            .unwrap();
        assert_eq!(
            seen.replace("connection=x-hop ", ""),
            format!("a / {expected}")
        );
    }
}

#[tokio::test]
async fn large_and_many_headers_arrive_up_to_their_limits() {
    let server = Server::new(async |request: Request<Incoming>| {
        let (count, size) = if request.uri().path() == "/many" {
            (300, 1)
        } else {
            (1, 20_000)
        };
        let add = |response: http::response::Builder, number| {
            response.header(format!("x-{number}"), "v".repeat(size))
        };
        Ok((0..count).fold(Response::builder(), add).body(text("ok"))?)
    })
    .await;
    for protocol in PROTOCOLS {
        let client = |transport| Cluster::builder().http(protocol(transport)).unwrap();
        for path in ["/many", "/large"] {
            assert_eq!(
                fetch(&client(to(&[&server])), at(path)).await.unwrap(),
                "ok"
            );
        }
        assert!(
            fetch(&client(to(&[&server]).max_headers(200)), at("/many"))
                .await
                .is_err()
        );
        assert!(
            fetch(
                &client(to(&[&server]).max_header_bytes(10_000)),
                at("/large")
            )
            .await
            .is_err()
        );
    }
}

#[tokio::test]
async fn an_upgrade_takes_http1_even_where_tls_chose_http2() {
    let [authority, certificate, key] = issue("svc.test");
    let server = Server::at(
        free_address(),
        Some([&certificate, &key]),
        async |request: Request<Incoming>| {
            if !request.headers().contains_key("upgrade") {
                return Ok(Response::new(text(format!("{:?}", request.version()))));
            }
            tokio::spawn(async {
                TokioIo::new(hyper::upgrade::on(request).await.unwrap())
                    .write_all(b"hi")
                    .await
            });
            Ok(Response::builder()
                .status(101)
                .header("upgrade", "chat")
                .body(text(""))?)
        },
    )
    .await;
    let secure = || {
        to(&[&server])
            .name("svc.test")
            .tls(Tls::trusting(authority.as_bytes()).unwrap())
    };
    let upgrade = || {
        Request::get("/")
            .header("connection", "upgrade")
            .header("upgrade", "chat")
            .body(text(""))
            .unwrap()
    };
    let client = Cluster::builder().http(secure()).unwrap();
    assert_eq!(get(&client).await.unwrap(), "HTTP/2.0");
    let (response, mut greeting) = (client.send(upgrade()).await.unwrap(), [0; 2]);
    assert_eq!(response.status(), StatusCode::SWITCHING_PROTOCOLS);
    TokioIo::new(hyper::upgrade::on(response).await.unwrap())
        .read_exact(&mut greeting)
        .await
        .unwrap();
    assert_eq!(&greeting, b"hi");

    assert_eq!(
        get(&Cluster::builder().http(secure().http1_only()).unwrap())
            .await
            .unwrap(),
        "HTTP/1.1"
    );
    let error = Cluster::builder()
        .http(secure().http2_only())
        .unwrap()
        .send(upgrade())
        .await
        .unwrap_err();
    assert!(error.to_string().contains("needs HTTP/1.1"), "{error}");
}

#[tokio::test]
async fn a_check_path_needs_no_leading_slash() {
    let (seen, paths) = std::sync::mpsc::channel();
    let server = Server::new(move |request: Request<Incoming>| {
        (seen.send(request.uri().to_string()), echo(request)).1
    })
    .await;
    let _client = Cluster::builder()
        .http(Transport::addresses([server.address]).check_path("healthz", secs(9)))
        .unwrap();
    eventually("it is checked", async || server.requests() > 0).await;
    assert_eq!(paths.recv().unwrap(), "/healthz");
}

#[tokio::test]
async fn a_pattern_that_no_http_request_can_match_is_reported_with_its_file_and_line() {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in [
        (
            "a.toml",
            "providers = ['127.0.0.1:1']\n[[overrides]] # shop.Cart\nmethods = ['shop.Cart/Get', 'shop.Cart']",
        ),
        (
            "a.yaml",
            "providers: ['127.0.0.1:1']\nfaults:\n  repeatable: [Get, shop.Cart]",
        ),
    ] {
        let path = folder.path().join(name);
        std::fs::write(&path, text).unwrap();
        let error = Cluster::builder()
            .http(Transport::config(Config::load(&path).unwrap()))
            .unwrap_err();
        assert!(
            error
                .to_string()
                .contains(&format!("{name}: line 3: the method pattern")),
            "{error}"
        );
    }
}

#[tokio::test]
async fn a_wrong_content_length_is_the_callers_fault() {
    let server = Server::new(echo).await;
    for protocol in PROTOCOLS {
        let client = Cluster::builder().http(protocol(to(&[&server]))).unwrap();
        let pieces = || {
            streamed(futures_util::stream::iter(
                ["ab", "cd", "ef"].map(|piece| Frame::data(piece.into())),
            ))
        };
        for length in ["3", "99", "six", "6"] {
            for body in [text("abcdef"), pieces()] {
                let reply = fetch(
                    &client,
                    Request::post("/")
                        .header("content-length", length)
                        .body(body)
                        .unwrap(),
                )
                .await;
                match length {
                    "6" => assert_eq!(reply.unwrap(), "abcdef"),
                    _ => assert!(reply.unwrap_err().to_string().contains("Content-Length")),
                }
            }
        }
        assert_eq!(failed(&client), 0);
    }
}
