//! The `limits` section.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::providers::ProviderList;
use super::quota::{Context, Limit, QuotaConfig};
use super::sentinel::SentinelRules;
use super::set;
use super::text::{Files, Format};
use super::value::{KeySource, Span};
use crate::cluster::Builder;
use crate::directory::{ProviderService, Update};
use crate::error::{ConfigError, ensure};
use crate::limit::AnyQuota;
use crate::limit::line::Bounds;
use crate::route::Invocation;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct LimitsConfig {
    each: Option<QuotaConfig>,
    all: Option<QuotaConfig>,
    sentinel: Option<PathBuf>,
    #[serde(skip)]
    sentinel_rules: Option<SentinelRules>,
    max_wait: Option<Span>,
    max_waiting: Option<usize>,
    cost: Option<KeySource>,
    priority: Option<KeySource>,
}

impl LimitsConfig {
    pub(super) fn resolve(&mut self, folder: &Path, files: &mut Files) -> Result<(), ConfigError> {
        let load = |path| files.load::<SentinelRules>(&folder.join(path), Some(Format::Json));
        self.sentinel_rules = self.sentinel.as_ref().map(load).transpose()?;
        let allowed = self
            .max_wait
            .map_or(Bounds::default().max_wait, |span| span.0);
        let needed = self
            .sentinel_rules
            .as_ref()
            .map(SentinelRules::longest_wait)
            .unwrap_or_default();
        ensure!(
            needed <= allowed,
            "a Sentinel rule's maxQueueingTimeMs is {needed:?}, so limits.max_wait must be at least that"
        );
        Ok(())
    }

    fn limits<'a>(&'a self, providers: &'a ProviderList) -> impl Iterator<Item = &'a Limit> {
        self.each
            .iter()
            .chain(&self.all)
            .chain(providers.quotas())
            .flat_map(QuotaConfig::limits)
    }

    pub(super) fn has_shared(&self, providers: &ProviderList) -> bool {
        self.limits(providers).any(|limit| limit.shared.is_some())
    }

    /// Every key that some quota counts by. A key's place here is its position in a call's demand.
    pub(super) fn keys(&self, providers: &ProviderList) -> Vec<KeySource> {
        let mut keys: BTreeSet<_> = self
            .limits(providers)
            .filter_map(|limit| limit.per_key.clone())
            .collect();
        // The method sorts first, which is where Sentinel's rules look for it.
        keys.extend(self.sentinel.iter().map(|_| KeySource::Method));
        keys.into_iter().collect()
    }

    /// The settings that a running cluster cannot change.
    pub(super) fn fixed(&self, providers: &ProviderList) -> [(&'static str, String); 3] {
        [
            (
                "limits.max_wait or limits.max_waiting",
                format!("{:?}", (self.max_wait, self.max_waiting)),
            ),
            (
                "limits.cost or limits.priority",
                format!("{:?}", (&self.cost, &self.priority)),
            ),
            (
                "the set of keys that limits count by",
                format!("{:?}", self.keys(providers)),
            ),
        ]
    }

    pub(super) fn update<S, Req>(
        &self,
        context: &Context,
        mut update: Update<S, Req>,
    ) -> Update<S, Req> {
        let all = self.all.iter().map(|quota| quota.within(context));
        update.limit_all = Some(AnyQuota::all(
            all.chain(self.sentinel_rules.iter().map(SentinelRules::quota)),
        ));
        update.limit_each = Some(self.each.as_ref().map(|quota| quota.within(context)));
        update
    }

    pub(super) fn configure<
        S: ProviderService<Req> + 'static,
        Req: Invocation + Send + 'static,
        C,
    >(
        &self,
        providers: &ProviderList,
        mut builder: Builder<S, Req, C>,
    ) -> Result<Builder<S, Req, C>, ConfigError> {
        let keys = self.keys(providers);
        ensure!(
            keys.is_empty() || !builder.has_limit_keys(),
            "call `configure` before `limit_key`, whose keys follow the file's"
        );
        builder = keys
            .iter()
            .fold(builder, |builder, key| builder.limit_key(key.reader()));
        builder = set(builder, self.max_wait, |builder, span| {
            builder.max_wait(span.0)
        });
        builder = set(builder, self.max_waiting, Builder::max_waiting);
        // A cost of 0 would be a way round the limit for anyone who can set a header.
        let cost = self.cost.as_ref().map(KeySource::number::<Req, u32>);
        builder = set(builder, cost, |builder, read| {
            builder.cost(move |call| read(call).unwrap_or(1).max(1))
        });
        let priority = self.priority.as_ref().map(KeySource::number::<Req, u8>);
        Ok(set(builder, priority, |builder, read| {
            builder.priority(move |call| read(call).unwrap_or(0))
        }))
    }
}
