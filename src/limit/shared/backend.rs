//! Talking to a Redis server, a Redis Cluster, or the master that Sentinel names.

use std::sync::LazyLock;
use std::time::Duration;

use futures_util::future::join_all;
use redis::aio::MultiplexedConnection;
use redis::cluster::ClusterClient;
use redis::cluster_async::ClusterConnection;
use redis::sentinel::{SentinelClient, SentinelClientBuilder, SentinelServerType};
use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionAddr, ErrorKind, IntoConnectionInfo, RedisError,
    RedisResult, Script, TlsCertificates, TlsMode, Value,
};

use super::lease::{Answer, LeaseRequest};

const SOURCE: &str = include_str!("take.lua");
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));

/// Before version 5, a script could not write after reading the clock.
const OLDEST_VERSION: u32 = 5;
/// As a script, so that it goes to one node and shows that scripts are allowed.
const READ_VERSION: &str = "local info = redis.pcall('INFO', 'server') return type(info) == 'string' and string.match(info, 'redis_version:(%d+)') or false";

#[derive(Clone)]
pub(super) enum Layout {
    Single(String),
    Cluster(Vec<String>),
    Sentinel(Vec<String>, String),
}

impl Layout {
    pub(super) fn uses_tls(&self) -> bool {
        let is_secure = |url: &String| url.starts_with("rediss:") || url.starts_with("valkeys:");
        match self {
            Self::Single(url) => is_secure(url),
            Self::Cluster(nodes) => nodes.iter().any(is_secure),
            Self::Sentinel(sentinels, master) => sentinels.iter().chain([master]).any(is_secure),
        }
    }
}

pub(super) enum Backend {
    Single(Box<Client>),
    Cluster(Box<ClusterClient>),
    Sentinel(Box<SentinelClient>),
}

#[derive(Clone)]
pub(super) enum Link {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

fn misconfigured(what: &'static str) -> RedisError {
    (ErrorKind::InvalidClientConfig, what).into()
}

impl Backend {
    pub(super) fn new(layout: Layout, authority: Option<Vec<u8>>) -> RedisResult<Self> {
        let certificates = authority.map(|pem| TlsCertificates {
            client_tls: None,
            root_cert: Some(pem),
        });
        Ok(match layout {
            Layout::Single(url) => Self::Single(Box::new(match certificates {
                Some(certificates) => Client::build_with_tls(url, certificates)?,
                None => Client::open(url)?,
            })),
            Layout::Cluster(nodes) => {
                let builder = certificates
                    .into_iter()
                    .fold(ClusterClient::builder(nodes), |builder, trusted| {
                        builder.certs(trusted)
                    });
                Self::Cluster(Box::new(builder.build()?))
            }
            Layout::Sentinel(urls, master) => {
                Self::Sentinel(Box::new(sentinel(urls, &master, certificates)?))
            }
        })
    }

    /// Connects, and checks that the server can run the script.
    pub(super) async fn connect(&mut self) -> RedisResult<Link> {
        // The store's own timeout covers every request.
        let config = AsyncConnectionConfig::new().set_response_timeout(None);
        let mut link = match self {
            Self::Single(client) => Link::Single(
                client
                    .get_multiplexed_async_connection_with_config(&config)
                    .await?,
            ),
            Self::Cluster(client) => Link::Cluster(client.get_async_connection().await?),
            Self::Sentinel(client) => {
                Link::Single(client.get_async_connection_with_config(&config).await?)
            }
        };
        let version: Option<u32> = link
            .query(redis::cmd("EVAL").arg(READ_VERSION).arg(1).arg("version"))
            .await?;
        match version {
            Some(version) if version < OLDEST_VERSION => Err((
                ErrorKind::InvalidClientConfig,
                "the server is too old",
                format!("it is version {version}, and {OLDEST_VERSION} is needed"),
            )
                .into()),
            _ => Ok(link),
        }
    }
}

/// `master` is a URL whose host is the master's name, and which carries its password, database and scheme.
fn sentinel(
    urls: Vec<String>,
    master: &str,
    certificates: Option<TlsCertificates>,
) -> RedisResult<SentinelClient> {
    let sentinels = urls
        .into_iter()
        .map(IntoConnectionInfo::into_connection_info)
        .collect::<RedisResult<Vec<_>>>()?;
    let own = sentinels
        .first()
        .ok_or_else(|| misconfigured("no sentinel is listed"))?
        .redis_settings();
    let master = if master.contains("://") {
        master.to_owned()
    } else {
        format!("redis://{master}")
    }
    .into_connection_info()?;
    let (ConnectionAddr::Tcp(name, _) | ConnectionAddr::TcpTls { host: name, .. }) = master.addr()
    else {
        return Err(misconfigured("the master's URL has no name"));
    };
    let (addresses, login) = (
        sentinels.iter().map(|sentinel| sentinel.addr().clone()),
        master.redis_settings(),
    );
    let mut builder = SentinelClientBuilder::new(addresses, name, SentinelServerType::Master)?
        .set_client_to_redis_db(login.db());
    builder = own.username().into_iter().fold(
        builder,
        SentinelClientBuilder::set_client_to_sentinel_username,
    );
    builder = own.password().into_iter().fold(
        builder,
        SentinelClientBuilder::set_client_to_sentinel_password,
    );
    builder = login
        .username()
        .into_iter()
        .fold(builder, SentinelClientBuilder::set_client_to_redis_username);
    builder = login
        .password()
        .into_iter()
        .fold(builder, SentinelClientBuilder::set_client_to_redis_password);
    let is_secure = |address: &ConnectionAddr| matches!(address, ConnectionAddr::TcpTls { .. });
    if is_secure(master.addr()) {
        builder = builder.set_client_to_redis_tls_mode(TlsMode::Secure);
        builder = certificates.clone().into_iter().fold(
            builder,
            SentinelClientBuilder::set_client_to_redis_certificates,
        );
    }
    if is_secure(sentinels[0].addr()) {
        builder = certificates.into_iter().fold(
            builder,
            SentinelClientBuilder::set_client_to_sentinel_certificates,
        );
    }
    builder.build()
}

impl Link {
    /// Whether a failed request means that the whole store is out of reach. A cluster's client
    /// mends its own connections, and one node's trouble is not another's.
    pub(super) fn is_broken_by(&self, error: &RedisError) -> bool {
        matches!(self, Self::Single(_)) && error.code() != Some("WRONGTYPE")
    }

    /// Sends the requests together, and gives each one's answer, within `timeout`.
    pub(super) async fn take(
        self,
        requests: &[LeaseRequest],
        timeout: Duration,
    ) -> Vec<RedisResult<Answer>> {
        // Sent side by side, they share the connection's writes as a pipeline would, and on a
        // cluster each finds its own slot.
        let silent = || {
            RedisError::from(std::io::Error::new(
                std::io::ErrorKind::TimedOut,
                format!("no answer within {timeout:?}"),
            ))
        };
        let take = |request| {
            let answer = tokio::time::timeout_at(
                LeaseRequest::deadline(request, timeout),
                self.clone().take_one(request),
            );
            futures_util::FutureExt::map(answer, |answer| answer.unwrap_or_else(|_| Err(silent())))
        };
        join_all(requests.iter().map(take)).await
    }

    async fn take_one(mut self, request: &LeaseRequest) -> RedisResult<Answer> {
        let command = |name, script| {
            let mut command = redis::cmd(name);
            command
                .arg(script)
                .arg(1)
                .arg(&request.key)
                .arg(request.least)
                .arg(request.most)
                .arg(&request.arguments);
            command
        };
        match self.query(&command("EVALSHA", SCRIPT.get_hash())).await {
            // The script did not run, so this counts nothing twice, and leaves it loaded.
            Err(error) if error.code() == Some("NOSCRIPT") => {
                self.query(&command("EVAL", SOURCE)).await
            }
            answer => answer,
        }
    }

    async fn query<T: redis::FromRedisValue>(&mut self, command: &Cmd) -> RedisResult<T> {
        let value: Value = match self {
            Self::Single(connection) => command.query_async(connection).await?,
            Self::Cluster(connection) => command.query_async(connection).await?,
        };
        Ok(redis::from_redis_value(value)?)
    }
}
