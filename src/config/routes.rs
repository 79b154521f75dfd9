//! The `routes` section. Routers run in the order of its fields here.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;

use super::dubbo::{DubboConditions, DubboTags};
use super::set;
use super::text::{Files, Format};
use super::value::{AnyCall, KeySource, ShortOrLong, deserialize_checked};
use crate::error::{ConfigError, ensure};
use crate::route::{
    Condition, Conditions, Invocation, Router, Split, Tags, Tiers, Zones, holds_for_provider,
};
use crate::tagged::Tagged;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct RoutesConfig {
    consumer: BTreeMap<String, String>,
    tags: Option<TagsConfig>,
    conditions: Vec<Rule>,
    dubbo_conditions: Vec<PathBuf>,
    #[serde(skip)]
    dubbo_rules: Vec<Condition>,
    split: Option<SplitConfig>,
    pub(super) tiers: bool,
    zone: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct TagsConfig {
    key: Option<KeySource>,
    default: Option<String>,
    force: bool,
    groups: BTreeMap<String, Selector>,
    dubbo_rule: Option<PathBuf>,
    #[serde(skip)]
    dubbo_groups: Option<DubboTags>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(remote = "Self", default, deny_unknown_fields)]
struct SplitConfig {
    key: Option<KeySource>,
    groups: Vec<SplitGroup>,
}

deserialize_checked!(SplitConfig);

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
struct SplitGroup {
    weight: u32,
    providers: Option<Selector>,
}

/// The `then` side of a condition, by itself.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
struct Selector(Condition);

impl TryFrom<String> for Selector {
    type Error = ConfigError;

    fn try_from(terms: String) -> Result<Self, ConfigError> {
        ensure!(
            !terms.contains("=>") && !terms.contains('$'),
            r#"providers are chosen by plain terms such as "zone = east", not {terms:?}"#
        );
        terms.parse().map(Self)
    }
}

/// A condition's text, or a table with that and its flags.
#[derive(Clone, Debug, PartialEq)]
struct Rule(Condition);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RuleTable {
    rule: Condition,
    #[serde(default)]
    force: bool,
    enabled: Option<bool>,
}

impl std::str::FromStr for Rule {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        text.parse().map(Self)
    }
}

impl From<RuleTable> for Rule {
    fn from(
        RuleTable {
            rule,
            force,
            enabled,
        }: RuleTable,
    ) -> Self {
        Self(rule.force(force).enabled(enabled.unwrap_or(true)))
    }
}

impl<'de> Deserialize<'de> for Rule {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ShortOrLong::<Self, RuleTable>::expecting(
            "a condition, or a table with `rule`",
        ))
    }
}

impl RoutesConfig {
    pub(super) fn resolve(&mut self, folder: &Path, files: &mut Files) -> Result<(), ConfigError> {
        self.dubbo_rules.clear();
        for path in &self.dubbo_conditions {
            let rules: DubboConditions = files.load(&folder.join(path), Some(Format::Yaml))?;
            self.dubbo_rules.extend(rules.conditions());
        }
        if let Some(tags) = &mut self.tags {
            let load = |path| files.load(&folder.join(path), Some(Format::Yaml));
            tags.dubbo_groups = tags.dubbo_rule.as_ref().map(load).transpose()?;
        }
        Ok(())
    }

    pub(super) fn routers<Req: Invocation + 'static>(self) -> Vec<Tagged<dyn Router<Req>>> {
        let rules = self.conditions.iter().map(|rule| &rule.0);
        let rules: Vec<_> = rules.chain(&self.dubbo_rules).cloned().collect();
        let routers: [Option<Arc<dyn Router<Req>>>; _] = [
            (self.tags.as_ref()).map(|tags| Arc::new(tags.router()) as _),
            (!rules.is_empty()).then(|| Arc::new(self.with_consumer(Conditions::new(rules))) as _),
            (self.split.as_ref()).map(|split| Arc::new(split.router()) as _),
            self.tiers.then(|| Arc::new(Tiers::new()) as _),
            (self.zone.as_ref()).map(|zone| Arc::new(Zones::prefer(zone)) as _),
        ];
        let section = Arc::new(self);
        let tag = |(place, router): (usize, Arc<dyn Router<Req>>)| {
            Tagged::new(router).made_from((place, Arc::clone(&section)))
        };
        routers.into_iter().flatten().enumerate().map(tag).collect()
    }

    fn with_consumer(&self, conditions: Conditions) -> Conditions {
        (self.consumer.iter()).fold(conditions, |all, (key, value)| all.consumer(key, value))
    }
}

impl TagsConfig {
    fn router<Req: Invocation + 'static>(&self) -> Tags<Req> {
        let force = self.force;
        let mut tags = match &self.key {
            Some(key) => Tags::new(key.reader()).force(force),
            None => Tags::dubbo(force),
        };
        for (name, Selector(rule)) in self.groups.clone() {
            tags = tags.group(&name, move |provider| holds_for_provider(&rule, provider));
        }
        set(
            set(tags, self.default.as_deref(), Tags::default_tag),
            self.dubbo_groups.as_ref(),
            Tags::dubbo_rule,
        )
    }
}

impl SplitConfig {
    fn check(&self) -> Result<(), ConfigError> {
        self.router::<AnyCall>().validate()
    }

    fn router<Req: Invocation + 'static>(&self) -> Split<Req> {
        let split = set(Split::new(), self.key.as_ref(), |split, key| {
            split.stable_by(key.reader())
        });
        self.groups
            .iter()
            .cloned()
            .fold(split, |split, SplitGroup { weight, providers }| {
                split.group(weight, move |provider| {
                    providers
                        .as_ref()
                        .is_none_or(|only| holds_for_provider(&only.0, provider))
                })
            })
    }
}
