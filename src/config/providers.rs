//! The `providers` list.

use std::collections::BTreeMap;
use std::str::FromStr;

use serde::{Deserialize, Deserializer};

use super::quota::{Context, QuotaConfig};
use super::set;
use super::value::{ShortOrLong, Span};
use crate::error::{ConfigError, ensure};
use crate::provider::Description;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub(super) struct ProviderList(Vec<Entry>);

impl ProviderList {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn quotas(&self) -> impl Iterator<Item = &QuotaConfig> {
        self.0.iter().filter_map(|entry| entry.0.quota.as_ref())
    }

    pub(super) fn descriptions(&self) -> Vec<Description> {
        self.descriptions_with(&Context::default())
    }

    pub(super) fn descriptions_with(&self, context: &Context) -> Vec<Description> {
        // Each was checked when it was read.
        self.0
            .iter()
            .filter_map(|entry| entry.0.description(context).ok())
            .collect()
    }
}

/// A provider's address, or a table with that and more.
#[derive(Clone, Debug, PartialEq)]
struct Entry(Table);

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Table {
    address: String,
    weight: Option<u32>,
    tag: Option<String>,
    zone: Option<String>,
    tier: Option<u16>,
    params: BTreeMap<String, String>,
    warm_up: Option<Span>,
    quota: Option<QuotaConfig>,
}

impl Table {
    fn description(&self, context: &Context) -> Result<Description, ConfigError> {
        let address = self.address.trim();
        ensure!(!address.is_empty(), "a provider needs an `address`");
        let mut provider = match address.split_once("://") {
            None | Some(("http" | "https", _)) => Description::new(address),
            Some(_) => Description::from_dubbo_url(address)?,
        };
        provider.params.extend(self.params.clone());
        provider = set(
            set(provider, self.weight, Description::weight),
            self.tier,
            Description::tier,
        );
        provider = set(
            set(provider, self.tag.as_ref(), Description::tag),
            self.zone.as_ref(),
            Description::zone,
        );
        provider = set(
            provider,
            self.warm_up.map(|period| period.0),
            Description::warm_up,
        );
        provider = set(
            provider,
            self.quota.as_ref().map(|quota| quota.within(context)),
            Description::quota,
        );
        provider.validate().map(|()| provider)
    }
}

impl FromStr for Entry {
    type Err = ConfigError;

    fn from_str(address: &str) -> Result<Self, ConfigError> {
        Table {
            address: address.to_owned(),
            ..Table::default()
        }
        .try_into()
    }
}

impl TryFrom<Table> for Entry {
    type Error = ConfigError;

    fn try_from(table: Table) -> Result<Self, ConfigError> {
        table.description(&Context::default()).map(|_| Self(table))
    }
}

impl<'de> Deserialize<'de> for Entry {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ShortOrLong::<Self, Table>::expecting(
            "an address, or a table with `address`",
        ))
    }
}
