//! Dubbo's YAML rule files, as they are. Like Dubbo, these ignore fields that they do not know.

use std::str::FromStr;
use std::sync::Arc;

use regex::Regex;
use serde::Deserialize;

use super::address_pattern::AddressPattern;
use super::text::Format;
use super::value::{ShortOrLong, deserialize_checked};
use crate::error::{ConfigError, ensure};
use crate::provider::Provider;
use crate::route::{Condition, Tags};

/// A Dubbo condition rule file. Parse one with [`str::parse`].
///
/// ```
/// use tower_cluster::config::DubboConditions;
/// use tower_cluster::route::Conditions;
///
/// let file: DubboConditions = "conditions: ['method = get* => zone = $zone']".parse()?;
/// let router = Conditions::new(file.conditions()).consumer("zone", "east");
/// # Ok::<(), tower_cluster::ConfigError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(remote = "Self", rename_all = "camelCase")]
pub struct DubboConditions {
    config_version: Option<String>,
    force: Option<bool>,
    enabled: Option<bool>,
    conditions: Vec<TextRule>,
}

deserialize_checked!(DubboConditions);

impl DubboConditions {
    /// Its rules in order, with its `force` and `enabled`.
    pub fn conditions(&self) -> impl Iterator<Item = Condition> {
        let flagged = |rule: &TextRule| {
            rule.0
                .clone()
                .force(self.force.unwrap_or(false))
                .enabled(self.enabled.unwrap_or(true))
        };
        self.conditions.iter().map(flagged)
    }

    fn check(&self) -> Result<(), ConfigError> {
        ensure!(!self.conditions.is_empty(), "`conditions` is empty");
        check_version(self.config_version.as_deref())
    }
}

fn check_version(version: Option<&str>) -> Result<(), ConfigError> {
    let version = version.unwrap_or("v2.7");
    ensure!(
        ["v2.", "v3.0", "2.", "3.0"]
            .iter()
            .any(|known| version.to_lowercase().starts_with(known)),
        "configVersion {version:?} is not supported; v2.7 and v3.0 are"
    );
    Ok(())
}

#[derive(Clone, Debug, PartialEq)]
struct TextRule(Condition);

impl FromStr for TextRule {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        text.parse().map(Self)
    }
}

impl TryFrom<serde::de::IgnoredAny> for TextRule {
    type Error = &'static str;

    fn try_from(_: serde::de::IgnoredAny) -> Result<Self, Self::Error> {
        Err(
            "a condition must be text; for the `from` and `to` of v3.1, use a condition and a split",
        )
    }
}

impl<'de> Deserialize<'de> for TextRule {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ShortOrLong::<Self, serde::de::IgnoredAny>::expecting(
            "a condition",
        ))
    }
}

/// A Dubbo tag rule file. Parse one with [`str::parse`], and give it to [`Tags::dubbo_rule`].
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(remote = "Self", rename_all = "camelCase")]
pub struct DubboTags {
    config_version: Option<String>,
    force: Option<bool>,
    enabled: Option<bool>,
    tags: Vec<Tag>,
}

deserialize_checked!(DubboTags);

#[derive(Clone, Debug, PartialEq, Deserialize)]
struct Tag {
    name: String,
    addresses: Option<Vec<AddressPattern>>,
    r#match: Option<Vec<ParamMatch>>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
struct ParamMatch {
    key: String,
    value: ValueMatch,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
struct ValueMatch {
    exact: Option<String>,
    prefix: Option<String>,
    regex: Option<WholeRegex>,
    wildcard: Option<String>,
    empty: Option<bool>,
    noempty: Option<bool>,
}

impl DubboTags {
    fn check(&self) -> Result<(), ConfigError> {
        ensure!(!self.tags.is_empty(), "`tags` is empty");
        let is_v3 = self
            .config_version
            .as_deref()
            .is_some_and(|version| version.contains("3."));
        for Tag {
            name,
            addresses,
            r#match,
        } in &self.tags
        {
            let has_members =
                addresses.as_ref().is_some_and(|list| !list.is_empty()) || r#match.is_some();
            ensure!(
                has_members || !is_v3,
                "the tag {name:?} has neither `addresses` nor `match`"
            );
        }
        check_version(self.config_version.as_deref())
    }
}

impl<Req> Tags<Req> {
    /// Adds the groups of a Dubbo tag rule.
    #[must_use]
    pub fn dubbo_rule(self, rule: &DubboTags) -> Self {
        if rule.enabled == Some(false) {
            return self;
        }
        let tags = if rule.force == Some(true) {
            self.force_groups()
        } else {
            self
        };
        rule.tags.iter().cloned().fold(
            tags,
            |tags,
             Tag {
                 name,
                 addresses,
                 r#match,
             }| {
                match (addresses.filter(|list| !list.is_empty()), r#match) {
                    (Some(list), _) => tags.group(&name, move |provider| {
                        list.iter().any(|address| address.matches(provider))
                    }),
                    (None, Some(all)) => {
                        let test = move |provider: &Provider| {
                            all.iter()
                                .all(|each| each.value.fits(provider.param(&each.key)))
                        };
                        tags.add_group(&name, Arc::new(test), false)
                    }
                    (None, None) => tags,
                }
            },
        )
    }
}

impl ValueMatch {
    fn fits(&self, value: Option<&str>) -> bool {
        let is_empty = value.is_none_or(str::is_empty);
        let fits_text = |value: &str| {
            self.exact.as_deref() == Some(value)
                || self
                    .prefix
                    .as_deref()
                    .is_some_and(|prefix| value.starts_with(prefix))
                || self
                    .regex
                    .as_ref()
                    .is_some_and(|regex| regex.0.is_match(value))
                || self
                    .wildcard
                    .as_deref()
                    .is_some_and(|text| text == "*" || text == value)
        };
        value.is_some_and(fits_text)
            || self.empty == Some(is_empty)
            || self.noempty == Some(!is_empty)
    }
}

/// A regular expression that must match the whole value. It runs in linear time.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
struct WholeRegex(Regex);

impl TryFrom<String> for WholeRegex {
    type Error = regex::Error;

    fn try_from(pattern: String) -> Result<Self, regex::Error> {
        // By itself first: `a)(b` is valid only once it is wrapped.
        Regex::new(&pattern)
            .and_then(|_| Regex::new(&format!("^(?:{pattern})$")))
            .map(Self)
    }
}

impl PartialEq for WholeRegex {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_str() == other.0.as_str()
    }
}

impl FromStr for DubboConditions {
    type Err = ConfigError;

    fn from_str(yaml: &str) -> Result<Self, ConfigError> {
        Format::Yaml.parse(yaml)
    }
}

impl FromStr for DubboTags {
    type Err = ConfigError;

    fn from_str(yaml: &str) -> Result<Self, ConfigError> {
        Format::Yaml.parse(yaml)
    }
}
