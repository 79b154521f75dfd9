//! The `limits` section.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;

use super::quota::{Context, QuotaConfig};
use super::sentinel::SentinelRules;
use super::text::{Files, Format};
use super::value::{KeySource, PlainOr, Span, deserialize_checked};
use crate::error::{ConfigError, ensure};
use crate::limit::RequestFn;
use crate::policy::CallPolicy;
use crate::queue::Bounds;
use crate::route::Invocation;
use crate::tagged::Tagged;

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(remote = "Self", default, deny_unknown_fields)]
pub(super) struct LimitsConfig {
    each: Option<QuotaConfig>,
    all: Option<QuotaConfig>,
    /// In an override: whether the calls are also under the default limits.
    pub(super) inherit: Option<bool>,
    pub(super) sentinel: Option<PathBuf>,
    #[serde(skip)]
    sentinel_rules: Option<SentinelRules>,
    max_wait: Option<Span>,
    pub(super) max_waiting: Option<usize>,
    cost: Option<PlainOr<u32, KeySource>>,
    priority: Option<PlainOr<u8, KeySource>>,
}

deserialize_checked!(LimitsConfig);

impl LimitsConfig {
    fn check(&self) -> Result<(), ConfigError> {
        self.bounds().validate().map(drop)
    }

    fn bounds(&self) -> Bounds {
        let default = Bounds::default();
        Bounds {
            max_wait: self.max_wait.map_or(default.max_wait, |span| span.0),
            max_waiting: self.max_waiting.unwrap_or(default.max_waiting),
        }
    }

    pub(super) fn resolve(&mut self, folder: &Path, files: &mut Files) -> Result<(), ConfigError> {
        let load = |path| files.load::<SentinelRules>(&folder.join(path), Some(Format::Json));
        self.sentinel_rules = self.sentinel.as_ref().map(load).transpose()?;
        let needed = self
            .sentinel_rules
            .as_ref()
            .map(SentinelRules::longest_wait);
        let needed = needed.unwrap_or_default();
        ensure!(
            needed <= self.bounds().max_wait,
            "a Sentinel rule's maxQueueingTimeMs is {needed:?}, so limits.max_wait must be at least that"
        );
        Ok(())
    }

    pub(super) fn quotas(&self) -> impl Iterator<Item = &QuotaConfig> {
        self.each.iter().chain(&self.all)
    }

    pub(super) fn add_to<Req: Invocation + 'static>(
        &self,
        policy: &mut CallPolicy<Req>,
        context: &Context,
    ) {
        let quota = |quota: &QuotaConfig| quota.within(context).into();
        let sentinel = self
            .sentinel_rules
            .iter()
            .map(|rules| rules.by_method().into());
        policy.limit_each.items = self.each.iter().map(quota).collect();
        policy.limit_all.items = self.all.iter().map(quota).chain(sentinel).collect();
        policy.lifts_limits = self.inherit.map(|inherits| !inherits);
        policy.max_wait = self.max_wait.map(|span| span.0);
        // A cost of 0 would be a way round the limit for anyone who can set a header.
        policy.cost = self.cost.as_ref().map(|cost| reader(cost, 1));
        policy.priority = self.priority.as_ref().map(|priority| reader(priority, 0));
    }
}

/// A constant, or the number in a key of the request, which counts as at least `least`.
fn reader<Req: Invocation + 'static, N>(
    setting: &PlainOr<N, KeySource>,
    least: N,
) -> RequestFn<Req, N>
where
    N: std::str::FromStr + Copy + Ord + Send + Sync + 'static,
{
    let reader: RequestFn<Req, N> = match setting {
        &PlainOr::Plain(constant) => Tagged::new(Arc::new(move |_| constant)),
        PlainOr::Full(key) => {
            let read = key.number::<Req, N>();
            Tagged::new(Arc::new(move |call| {
                read(call).map_or(least, |n| n.max(least))
            }))
        }
    };
    reader.made_from(setting.clone())
}
