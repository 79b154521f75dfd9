//! The `redis` section.

use std::fmt;

use serde::Deserialize;

use super::value::Span;
use crate::error::{ConfigError, ensure};

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct RedisConfig {
    url: Option<String>,
    cluster: Vec<String>,
    sentinels: Vec<String>,
    master: Option<String>,
    timeout: Option<Span>,
    prefix: Option<String>,
    #[cfg(feature = "redis")]
    #[serde(skip)]
    pub(super) store: Option<crate::limit::shared::Store>,
}

impl RedisConfig {
    pub(super) fn ensure_connected(&self) -> Result<(), ConfigError> {
        #[cfg(feature = "redis")]
        ensure!(
            self.store.is_some(),
            "the configuration uses Redis, so call `Config::connect` first"
        );
        ensure!(
            cfg!(feature = "redis"),
            "`redis` in a configuration needs the `redis` feature"
        );
        Ok(())
    }

    /// Takes over the running configuration's connection.
    pub(super) fn inherit(&mut self, running: &Self) {
        #[cfg(feature = "redis")]
        self.store.clone_from(&running.store);
        #[cfg(not(feature = "redis"))]
        let _ = running;
    }
}

#[cfg(feature = "redis")]
impl super::Config {
    /// Connects to the Redis that the configuration names, if it names one.
    pub async fn connect(mut self) -> Result<Self, ConfigError> {
        use crate::limit::shared::{Store, StoreBuilder};
        if let Some(redis) = &mut self.redis {
            let builder = match (
                &redis.url,
                &redis.cluster[..],
                &redis.sentinels[..],
                &redis.master,
            ) {
                (Some(url), [], [], None) => Store::single(url),
                (None, nodes @ [_, ..], [], None) => Store::cluster(nodes),
                (None, [], sentinels @ [_, ..], Some(master)) => Store::sentinel(sentinels, master),
                _ => {
                    return Err(ConfigError::new(
                        "`redis` takes `url`, or `cluster`, or `sentinels` with `master`",
                    ));
                }
            };
            let builder = super::set(
                builder,
                redis.timeout.map(|span| span.0),
                StoreBuilder::timeout,
            );
            redis.store = Some(
                super::set(builder, redis.prefix.as_deref(), StoreBuilder::prefix)
                    .connect()
                    .await?,
            );
        }
        Ok(self)
    }
}

/// URLs hold passwords.
impl fmt::Debug for RedisConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisConfig").finish_non_exhaustive()
    }
}
