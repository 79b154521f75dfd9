//! The `redis` section.

use serde::Deserialize;

use super::value::{Span, deserialize_checked};
use crate::error::{ConfigError, ensure, ensure_span};
#[cfg(feature = "redis")]
use crate::limit::shared::{Store, StoreBuilder};

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(remote = "Self", default, deny_unknown_fields)]
pub(super) struct RedisConfig {
    url: Option<String>,
    cluster: Vec<String>,
    sentinels: Vec<String>,
    master: Option<String>,
    timeout: Option<Span>,
    prefix: Option<String>,
}

deserialize_checked!(RedisConfig);

impl RedisConfig {
    fn check(&self) -> Result<(), ConfigError> {
        let (is_cluster, has_sentinels) = (!self.cluster.is_empty(), !self.sentinels.is_empty());
        let layouts = [self.url.is_some(), is_cluster, has_sentinels];
        ensure!(
            layouts.iter().filter(|&&is| is).count() == 1 && has_sentinels == self.master.is_some(),
            "`redis` takes `url`, or `cluster`, or `sentinels` with `master`"
        );
        let mut urls = self.url.iter().chain(&self.cluster).chain(&self.sentinels);
        ensure!(
            urls.all(|text| url::Url::parse(text).is_ok_and(|url| !url.cannot_be_a_base())),
            r#"a Redis address must be a URL such as "redis://host:6379""#
        );
        (self.timeout).map_or(Ok(()), |span| ensure_span("the store's timeout", span.0))
    }

    #[cfg(feature = "redis")]
    pub(super) async fn connect(&self) -> Result<Store, ConfigError> {
        let builder = match (&self.url, &self.master) {
            (Some(url), _) => Store::single(url),
            (None, Some(master)) => Store::sentinel(&self.sentinels, master),
            (None, None) => Store::cluster(&self.cluster),
        };
        let builder = super::set(
            builder,
            self.timeout.map(|span| span.0),
            StoreBuilder::timeout,
        );
        let builder = super::set(builder, self.prefix.as_deref(), StoreBuilder::prefix);
        builder.connect().await
    }
}
