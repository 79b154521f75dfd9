//! Each provider's own URL, TLS, headers, layers and connector, in code and in a file.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use futures_util::stream;
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tower::Service;
use tower::discover::Change;
use tower::util::{MapRequestLayer, MapResponseLayer};
use tower_cluster::config::{Config, Format};
use tower_cluster::limit::TokenBucket;
use tower_cluster::transport::{
    self, ConnectionOptions, HttpClient, MemoryConnector, RequestBody, ResponseBody, Tls, Transport,
};
use tower_cluster::{
    AnsweredBy, Cluster, Delivery, Description, Error, FailBack, Failover, ProviderState, Update,
};

use crate::certificate::issue;
use crate::process::{eventually, free_address};
use crate::requests::describe;
use crate::server::*;

fn appending(
    mark: &'static str,
) -> MapRequestLayer<impl Fn(transport::Request) -> transport::Request + Clone> {
    MapRequestLayer::new(move |mut request: transport::Request| {
        let before = request
            .headers()
            .get("x-marks")
            .map_or("", |marks| marks.to_str().unwrap());
        let marks = format!("{before}{mark}{}", request.uri().path())
            .parse()
            .unwrap();
        request.headers_mut().insert("x-marks", marks);
        request
    })
}

#[tokio::test]
async fn providers_on_one_host_have_their_own_paths_headers_layers_and_quotas() {
    let server = Server::new(describe).await;
    for protocol in PROTOCOLS {
        let provider = |name: &str, options: ConnectionOptions| {
            let own = options
                .name("api.test")
                .header("Authorization", format!("key-{name}"));
            Description::new(name)
                .address(format!("http://{}/{name}/", server.address))
                .connection(own)
        };
        let providers = [
            provider("a", ConnectionOptions::new().layer(appending("own"))),
            provider("b", ConnectionOptions::new()),
        ];
        assert!(!format!("{providers:?}").contains("key-"));
        let boxing =
            MapResponseLayer::new(|response: Response<ResponseBody>| response.map(BodyExt::boxed));
        let transport = Transport::addresses(providers)
            .header("x-all", "1")
            .layer(boxing)
            .layer(appending("all"));
        let client = in_rotation()
            .limit_each(TokenBucket::per_minute(1))
            .http(protocol(transport))
            .unwrap();
        let send = async || {
            fetch(
                &client,
                Request::get("http://gateway/x?y")
                    .header("host", "gateway")
                    .header("authorization", "caller")
                    .body(text(""))?,
            )
            .await
        };
        let mut seen = [send().await.unwrap(), send().await.unwrap()];
        seen.sort();
        assert_eq!(
            seen,
            [
                "api.test /a/x?y authorization=key-a x-all=1 x-marks=all/a/xown/a/x",
                "api.test /b/x?y authorization=key-b x-all=1 x-marks=all/b/x",
            ]
        );
        assert!(matches!(
            client.send(at("/")).await,
            Err(Error::Limited { .. })
        ));
    }
}

#[tokio::test]
async fn checks_use_the_base_path_headers_and_layers_and_no_path_leaves_the_base() {
    let (seen, requests) = std::sync::mpsc::channel();
    let server = Server::new(move |request: Request<Incoming>| {
        let header = |name| request.headers()[name].to_str().unwrap().to_owned();
        (
            seen.send([header("x-marks"), header("x-key")]),
            echo(request),
        )
            .1
    })
    .await;
    let transport = Transport::addresses([format!("http://{}/v1", server.address)]);
    let transport = transport
        .header("x-key", "k")
        .layer(appending(""))
        .check_path("/healthz", secs(60));
    let client = Cluster::builder().http(transport).unwrap();
    eventually("it is checked", async || server.requests() > 0).await;
    assert_eq!(requests.recv().unwrap(), ["/v1/healthz", "k"]);
    for path in ["/../admin", "/a/%2E%2e/%2e./admin", "/..%2fadmin"] {
        let error = client.send(at(path)).await.unwrap_err();
        assert!(error.to_string().contains("base path"), "{error}");
    }
    get(&client).await.unwrap();
}

#[tokio::test]
async fn a_fleet_mixes_tls_and_plain_text_but_discovery_cannot_turn_tls_off() {
    let [authority, certificate, key] = issue("svc.test");
    let secure = Server::at(free_address(), Some([&certificate, &key]), async |_| {
        Ok(Response::new(text("s")))
    })
    .await;
    let (plain, tls) = (
        Server::saying("p").await,
        Tls::trusting(authority.as_bytes()).unwrap(),
    );
    let addresses = [
        format!("https://{}", secure.address),
        format!("http://{}", plain.address),
    ];
    let client = in_rotation()
        .http(
            Transport::addresses(&addresses)
                .name("svc.test")
                .tls(tls.clone()),
        )
        .unwrap();
    until_ready(&client, 2).await;
    assert_eq!(answers(&client, 4).await, "ppss");

    let changes = stream::iter(
        addresses.map(|address| Ok::<_, String>(Change::Insert(address.clone(), address))),
    );
    let client = in_rotation()
        .http(Transport::discover(changes).name("svc.test").tls(tls))
        .unwrap();
    assert_eq!(answers(&client, 4).await, "ssss");
    assert!(
        client
            .cluster()
            .status()
            .discovery_error
            .unwrap()
            .contains("plain_text")
    );
}

#[tokio::test]
async fn a_client_certificate_is_reloaded_and_a_refused_one_is_named() {
    let ([authority, certificate, key], old, new) =
        (issue("svc.test"), issue("client"), issue("client"));
    let manner = Manner {
        tls: Some(tls_config(&certificate, &key, Some(&new[0]))),
        ..Manner::default()
    };
    let (server, folder) = (
        Server::with(free_address(), manner, echo).await,
        tempfile::tempdir().unwrap(),
    );
    let write = |name, text: &str| std::fs::write(folder.path().join(name), text).unwrap();
    let file = format!(
        "providers = ['{}']\n[connection]\nserver_name = 'svc.test'\nmax_backoff = '50ms'
         tls = {{ ca = 'ca.pem', certificate = 'client.pem', key = 'client.key' }}",
        server.address
    );
    for (name, text) in [
        ("ca.pem", &authority),
        ("client.pem", &old[1]),
        ("client.key", &old[2]),
        ("cluster.toml", &file),
    ] {
        write(name, text);
    }
    let config = Config::load(folder.path().join("cluster.toml")).unwrap();
    let client = Cluster::builder().http(Transport::config(config)).unwrap();
    let is_refused = async || {
        get(&client)
            .await
            .is_err_and(|error| error.to_string().contains("fatal alert"))
    };
    eventually("the refusal shows", is_refused).await;

    write("client.pem", &new[1]);
    eventually("half of a rotation changes nothing", is_refused).await;
    write("client.key", &new[2]);
    eventually("the new one is used", async || get(&client).await.is_ok()).await;

    let tls = || Tls::trusting(authority.as_bytes()).unwrap();
    assert!(
        tls()
            .client_certificate(new[1].as_bytes(), old[2].as_bytes())
            .is_err()
    );
    let fixed = tls()
        .client_certificate(new[1].as_bytes(), new[2].as_bytes())
        .unwrap();
    get(&Cluster::builder()
        .http(to(&[&server]).name("svc.test").tls(fixed))
        .unwrap())
    .await
    .unwrap();
}

#[cfg(unix)]
#[tokio::test]
async fn a_unix_socket_is_an_address() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("shop.sock");
    let listener = tokio::net::UnixListener::bind(&path).unwrap();
    tokio::spawn(
        axum::serve(listener, axum::Router::new().fallback(async || "unix")).into_future(),
    );
    for (protocol, prefix) in PROTOCOLS.into_iter().zip(["unix:", "unix://"]) {
        let config = Config::parse(
            &format!("providers = ['{prefix}{}']", path.display()),
            Format::Toml,
        );
        let client = Cluster::builder()
            .http(protocol(Transport::config(config.unwrap())))
            .unwrap();
        assert_eq!(get(&client).await.unwrap(), "unix");
    }
}

#[tokio::test]
async fn a_files_connection_settings_reload_with_no_call_dropped() {
    let (is_well, folder) = (
        Arc::new(AtomicBool::new(false)),
        tempfile::tempdir().unwrap(),
    );
    let health = Arc::clone(&is_well);
    let server = Server::new(move |request: Request<Incoming>| {
        let is_sick = request.uri().path() == "/v2/health" && !health.load(SeqCst);
        async move {
            tokio::time::sleep(ms(5)).await;
            if is_sick {
                Ok(Response::builder().status(503).body(text(""))?)
            } else {
                describe(request).await
            }
        }
    })
    .await;
    let path = folder.path().join("cluster.yaml");
    let write = |version: &str, rest: &str| {
        let provider = format!(
            "{{ name: a, address: 'http://{}/{version}', connection: {{ headers: {{ x-key: {version} }} }} }}",
            server.address
        );
        let all = "server_name: api\n  headers_from_env: { x-env: CARGO_PKG_NAME }";
        std::fs::write(
            &path,
            format!("providers: [{provider}]\nconnection:\n  {all}\n  {rest}"),
        )
        .unwrap();
    };
    write("v1", "protocol: http1");
    let client = Cluster::builder()
        .http(Transport::config(Config::load(&path).unwrap()))
        .unwrap();
    assert_eq!(
        get(&client).await.unwrap(),
        "api /v1/ x-env=tower-cluster x-key=v1"
    );
    write("v2", "protocol: http2");
    let is_new = async || get(&client).await.unwrap() == "api /v2/ x-env=tower-cluster x-key=v2";
    futures_util::future::join_all((0..20).map(|_| eventually("it is reloaded", is_new))).await;

    write("v2", "check: { path: /health, every: 100ms }");
    let status = || client.cluster().status().providers.remove(0);
    eventually("the check runs", async || {
        status().state == ProviderState::Down
    })
    .await;
    assert!(status().cause.unwrap().contains("503") && status().sent > 20);
    is_well.store(true, SeqCst);
    until_ready(&client, 1).await;
}

#[tokio::test]
async fn bad_connection_settings_give_their_line_and_no_secret() {
    for (setting, cause) in [
        (
            "headers = { 'authorization: Bearer secret' = '' }",
            "\"authorization\"",
        ),
        ("headers = { x-key = \"secret\\n\" }", "line break"),
        ("headers = 'Bearer secret'", "map"),
        ("headers = { x-key = 'secret', X-Key = 'secret' }", "twice"),
        (
            "headers = { x-key = 9988776655 }",
            "integer, expected a string",
        ),
        ("protocol = 'http3'", "http1"),
        ("max_connections = 0", "at least 1"),
        ("stream_window = 5", "65535"),
        ("tls = { key = 'a.key' }", "together"),
        ("check = { every = '1s' }", "either"),
        ("check = { path = '/a b', every = '1s' }", "not a path"),
        ("conect_timeout = '1s'", "did you mean `connect_timeout`"),
    ] {
        let error = Config::parse(&format!("\n[connection]\n{setting}"), Format::Toml)
            .unwrap_err()
            .to_string();
        assert!(
            error.contains(cause) && error.contains("line ") && !error.contains("secret"),
            "{error}"
        );
    }
    let config = || {
        Config::parse(
            "providers = ['127.0.0.1:1']\nconnection.protocol = 'http1'",
            Format::Toml,
        )
        .unwrap()
    };
    let error = Cluster::builder()
        .grpc(Transport::config(config()))
        .unwrap_err();
    assert!(error.to_string().contains("gRPC needs HTTP/2"), "{error}");
    let any = |_: &Description| tower::service_fn(async |_: Request<()>| Ok::<_, String>(()));
    let error = Cluster::builder().config(config(), any).unwrap_err();
    assert!(error.to_string().contains("only to the HTTP"), "{error}");
}

fn fleet(names: &[&'static str]) -> (MemoryConnector, Vec<Server>) {
    let network = MemoryConnector::new();
    let serve = |&name: &&'static str| {
        let status = if name == "bad" { 503 } else { 200 };
        let answer =
            move |_| async move { Ok(Response::builder().status(status).body(text(name))?) };
        Server::in_memory((&network, name), Manner::default(), answer)
    };
    let servers = names.iter().map(serve).collect();
    (network, servers)
}

#[tokio::test(start_paused = true)]
async fn a_response_names_its_provider_and_counts_the_attempts() {
    let (network, _servers) = fleet(&["bad", "good"]);
    let builder = in_rotation().failover(Failover::http().repeat_idempotent());
    let client = builder
        .http(Transport::addresses(["bad", "good"]).connector(network))
        .unwrap();
    until_ready(&client, 2).await;
    let response = client.send(at("/")).await.unwrap();
    let by = response.extensions().get::<AnsweredBy>().unwrap();
    assert_eq!((by.provider(), by.attempts()), ("good", 2));
}

#[tokio::test(start_paused = true)]
async fn the_set_of_providers_is_replaced_and_a_broadcast_reaches_it() {
    let (network, servers) = fleet(&["a", "b", "c"]);
    let builder = HttpClient::builder().cost(|request| request.uri().path().len() as u32);
    let client = builder
        .http(
            Transport::addresses(["a", "b"])
                .connector(network)
                .http2_only(),
        )
        .unwrap();
    until_ready(&client, 2).await;
    client.replace(["b", "c"]).await.unwrap();
    let mut bodies = Vec::new();
    for (name, reply) in client
        .broadcast(Request::post("/flush").body("all").unwrap())
        .await
    {
        bodies.push((name, reply.unwrap().collect().await.unwrap().to_bytes()));
    }
    assert_eq!(bodies, [("b".into(), "b".into()), ("c".into(), "c".into())]);
    tokio::time::sleep(secs(1)).await;
    let connections: Vec<_> = servers
        .iter()
        .map(|own| (own.connections(), own.open_connections()))
        .collect();
    assert_eq!(connections, [(1, 0), (1, 1), (1, 1)]);
    let moved = Update::new().describe(Description::new("b").address("c"));
    assert!(client.handle().apply(moved).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn fail_back_delivers_a_post_once_its_server_is_there() {
    let network = MemoryConnector::new();
    let client = Cluster::builder()
        .http(Transport::addresses(["a"]).connector(network.clone()))
        .unwrap();
    let mut notifier = client
        .fail_back(FailBack::new(|_, error| panic!("{error:?}")))
        .unwrap();
    let request = Request::post("/")
        .body(RequestBody::new(text("news")))
        .unwrap();
    assert!(matches!(notifier.call(request).await, Ok(Delivery::Queued)));
    let (sender, mut received) = tokio::sync::mpsc::unbounded_channel();
    let server = Server::in_memory(
        (&network, "a"),
        Manner::default(),
        move |request: Request<Incoming>| {
            let sender = sender.clone();
            async move {
                Ok((
                    sender.send(request.collect().await?.to_bytes()),
                    Response::new(text("ok")),
                )
                    .1)
            }
        },
    );
    assert_eq!(received.recv().await.unwrap(), "news");
    tokio::time::sleep(secs(60)).await;
    assert_eq!((server.requests(), notifier.queued()), (1, 0));
}

#[tokio::test]
async fn a_files_connection_section_reaches_providers_that_it_does_not_list() {
    let server = Server::new(describe).await;
    let text = format!(
        "providers = ['{}']\nconnection = {{ server_name = 'api', headers.x-key = 'k' }}",
        free_address()
    );
    let config = Config::parse(&text, Format::Toml).unwrap();
    let configured = Cluster::builder()
        .configure(&config)
        .unwrap()
        .http(to(&[&server]));
    assert_eq!(get(&configured.unwrap()).await.unwrap(), "api / x-key=k");
    let client = Cluster::builder().http(Transport::config(config)).unwrap();
    client.insert(server.address).await.unwrap();
    assert_eq!(get(&client).await.unwrap(), "api / x-key=k");
}

#[cfg(unix)]
#[tokio::test]
async fn a_burst_waits_for_a_unix_sockets_backlog() {
    let (folder, socket) = (
        tempfile::tempdir().unwrap(),
        tokio::net::UnixSocket::new_stream().unwrap(),
    );
    let path = folder.path().join("shop.sock");
    socket.bind(&path).unwrap();
    let listener = socket.listen(4).unwrap();
    tokio::spawn(async {
        tokio::time::sleep(ms(200)).await;
        axum::serve(listener, axum::Router::new().fallback(async || "u")).await
    });
    let client = Cluster::builder()
        .http(Transport::addresses([format!("unix:{}", path.display())]))
        .unwrap();
    assert_eq!(
        futures_util::future::join_all((0..50).map(|_| answers(&client, 1)))
            .await
            .concat()
            .len(),
        50
    );
}
