//! The connection to Redis: its settings and its status.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use redis::RedisError;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use super::backend::{Backend, Layout};
use super::lease::LeaseRequest;
use super::worker::{StoreHealth, Worker, connect};
use crate::error::{ConfigError, ConfigErrorKind, ensure_span};
use crate::sync::Lock;

/// A connection to Redis or Valkey for shared limits. Clones share it. It reconnects by itself.
#[derive(Clone)]
pub struct Store(Arc<Inner>);

struct Inner {
    /// Bounded by the number of leases, each of which has at most one request out.
    requests: UnboundedSender<LeaseRequest>,
    health: Arc<StoreHealth>,
    timeout: Duration,
}

/// A [`Store`] at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoreStatus {
    /// Whether it is connected. If not, limits follow their [`Outage`](super::Outage) policy.
    pub is_up: bool,
    /// The latest failure, even if it has since passed.
    pub last_error: Option<String>,
    /// How many requests for permits it has sent.
    pub commands: u64,
}

impl Store {
    /// One server, at a URL such as `redis://:password@host:6379/0`, or `rediss://` for TLS.
    pub fn single(url: impl Into<String>) -> StoreBuilder {
        StoreBuilder::new(Layout::Single(url.into()))
    }

    /// A Redis Cluster, by the URLs of some of its nodes.
    pub fn cluster(nodes: impl IntoIterator<Item = impl Into<String>>) -> StoreBuilder {
        StoreBuilder::new(Layout::Cluster(nodes.into_iter().map(Into::into).collect()))
    }

    /// The master that these sentinels name. `master` is its name, or a URL with that name as the
    /// host, such as `rediss://:password@mymaster/0`.
    pub fn sentinel(
        sentinels: impl IntoIterator<Item = impl Into<String>>,
        master: impl Into<String>,
    ) -> StoreBuilder {
        StoreBuilder::new(Layout::Sentinel(
            sentinels.into_iter().map(Into::into).collect(),
            master.into(),
        ))
    }

    /// Whether it is connected, and what last went wrong.
    pub fn status(&self) -> StoreStatus {
        let health = &self.0.health;
        StoreStatus {
            is_up: self.is_up(),
            last_error: health.error.locked().clone(),
            commands: health.commands.load(Relaxed),
        }
    }

    pub(super) fn is_up(&self) -> bool {
        self.0.health.is_up.load(Relaxed) && !self.0.requests.is_closed()
    }

    pub(super) fn prefix(&self) -> &str {
        &self.0.health.prefix
    }

    pub(super) fn timeout(&self) -> Duration {
        self.0.timeout
    }

    /// Returns whether the request will be settled.
    pub(super) fn place(&self, request: LeaseRequest) -> bool {
        self.0.requests.send(request).is_ok()
    }
}

/// Two stores are equal if they are clones of one connection.
impl PartialEq for Store {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Store")
            .field("prefix", &self.prefix())
            .finish_non_exhaustive()
    }
}

/// The settings of a [`Store`].
#[must_use]
pub struct StoreBuilder {
    layout: Layout,
    timeout: Duration,
    prefix: String,
    authority: Option<Vec<u8>>,
    may_start_down: bool,
}

impl StoreBuilder {
    fn new(layout: Layout) -> Self {
        Self {
            layout,
            timeout: Duration::from_millis(100),
            prefix: "tower-cluster".to_owned(),
            authority: None,
            may_start_down: false,
        }
    }

    /// How long a call may wait for the store before the outage policy decides it. The default is 100 ms.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// What every key starts with. The default is `tower-cluster`.
    pub fn prefix(mut self, prefix: &str) -> Self {
        prefix.clone_into(&mut self.prefix);
        self
    }

    /// For TLS, trusts the authorities in `pem` in place of the system's.
    pub fn trusting(mut self, pem: &[u8]) -> Self {
        self.authority = Some(pem.to_vec());
        self
    }

    /// Starts in an outage if the server cannot be reached. A wrong URL or password is still an error.
    pub fn start_even_if_down(mut self) -> Self {
        self.may_start_down = true;
        self
    }

    /// Connects, and checks the password and the server's version. No error shows a password.
    pub async fn connect(self) -> Result<Store, ConfigError> {
        ensure_span("the store's timeout", self.timeout)?;
        // The redis crate would panic if the process had several kinds of cryptography and no choice.
        if rustls::crypto::CryptoProvider::get_default().is_none() && self.layout.uses_tls() {
            rustls::crypto::aws_lc_rs::default_provider()
                .install_default()
                .ok();
        }
        let failed = |error: RedisError| {
            let kind = match error.is_io_error() {
                true => ConfigErrorKind::Unavailable,
                false => ConfigErrorKind::Invalid,
            };
            ConfigError::of_kind(kind, error).within("Redis")
        };
        let mut backend = Backend::new(self.layout, self.authority).map_err(failed)?;
        let health = Arc::new(StoreHealth {
            prefix: self.prefix,
            ..StoreHealth::default()
        });
        let link = match connect(&mut backend).await {
            Err(error) if !(self.may_start_down && error.is_io_error()) => {
                return Err(failed(error));
            }
            attempt => health.connected(attempt),
        };
        let (requests, inbox) = unbounded_channel();
        tokio::spawn(
            Worker {
                inbox,
                health: Arc::clone(&health),
                timeout: self.timeout,
            }
            .run(backend, link),
        );
        Ok(Store(Arc::new(Inner {
            requests,
            health,
            timeout: self.timeout,
        })))
    }
}

impl fmt::Debug for StoreBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StoreBuilder")
            .field("prefix", &self.prefix)
            .finish_non_exhaustive()
    }
}
