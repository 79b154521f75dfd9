//! An axum reverse proxy that limits each user, and keeps each user on one backend.

use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::HeaderMap;
use axum::response::Response;
use tokio::net::TcpListener;
use tower::BoxError;
use tower_cluster::balance::ConsistentHash;
use tower_cluster::limit::{Concurrency, LimitLayer, Quota, Throttle, TokenBucket};
use tower_cluster::transport::{HttpClient, Transport, error_response, header};
use tower_cluster::{Cluster, Failover};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let mut backends = Vec::new();
    for name in ["backend-1", "backend-2", "backend-3"] {
        backends.push(serve(Router::new().fallback(async move || name)).await?);
    }
    let upstream = Cluster::builder()
        .balance(ConsistentHash::new(header("x-user")))
        .limit_each(Concurrency::new(100))
        .failover(Failover::http().repeat_idempotent())
        .timeout(Duration::from_secs(5))
        .http(Transport::addresses(backends))?;
    let per_user = Throttle::new(TokenBucket::per_minute(2).per_key())?;
    let limits = LimitLayer::builder(per_user)
        .key(header("x-user"))
        .build()?
        .http();
    let gateway = serve(
        Router::new()
            .fallback(proxy)
            .layer(limits)
            .with_state(upstream),
    )
    .await?;

    let client = Cluster::builder().http(Transport::addresses([gateway]))?;
    for user in ["ann", "ann", "ann", "bob", "cy"] {
        let (head, body) = client
            .send(
                Request::get("/")
                    .header("x-user", user)
                    .body(Body::empty())?,
            )
            .await?
            .into_parts();
        let body = axum::body::to_bytes(Body::new(body), 1024).await?;
        let retry_after = head
            .headers
            .get("retry-after")
            .map(|seconds| format!("retry after {seconds:?} s"));
        println!(
            "{user}: {} {}",
            head.status,
            retry_after.unwrap_or(String::from_utf8(body.into())?)
        );
    }
    Ok(())
}

async fn proxy(State(upstream): State<HttpClient>, mut request: Request) -> Response {
    remove_hop_headers(request.headers_mut());
    let mut response = match upstream.send(request).await {
        Ok(response) => response.map(Body::new),
        Err(error) => error_response(&error),
    };
    remove_hop_headers(response.headers_mut());
    response
}

/// These describe one connection, so a proxy does not pass them on.
fn remove_hop_headers(headers: &mut HeaderMap) {
    let lists: Vec<_> = headers.get_all("connection").iter().cloned().collect();
    let listed = lists
        .iter()
        .flat_map(|list| list.to_str().unwrap_or("").split(','));
    for name in listed.chain([
        "connection",
        "keep-alive",
        "proxy-connection",
        "te",
        "upgrade",
    ]) {
        headers.remove(name.trim());
    }
}

async fn serve(router: Router) -> Result<SocketAddr, BoxError> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(axum::serve(listener, router).into_future());
    Ok(address)
}
