//! The `providers` list.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Deserializer};

use super::connection::ConnectionConfig;
use super::quota::{Context, QuotaConfig};
use super::set;
use super::text::Files;
use super::value::{ShortOrLong, Span, deserialize_list};
use crate::balance::MAX_MEMBERS;
use crate::error::{ConfigError, ensure};
use crate::provider::{Description, authority_of, split_address};

#[derive(Clone, Default, PartialEq)]
pub(super) struct ProviderList(Vec<Entry>);

impl ProviderList {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn quotas(&self) -> impl Iterator<Item = &QuotaConfig> {
        self.0.iter().filter_map(|entry| entry.0.quota.as_ref())
    }

    pub(super) fn connections(&self) -> impl Iterator<Item = &ConnectionConfig> {
        (self.0.iter()).filter_map(|entry| entry.0.connection.as_deref())
    }

    pub(super) fn resolve(&mut self, folder: &Path, files: &mut Files) -> Result<(), ConfigError> {
        let mut own = self
            .0
            .iter_mut()
            .filter_map(|entry| entry.0.connection.as_mut());
        own.try_for_each(|connection| connection.resolve(folder, files))
    }

    pub(super) fn descriptions(&self, context: &Context) -> Vec<Description> {
        // Each was checked when it was read.
        self.0
            .iter()
            .filter_map(|entry| entry.0.description(context).ok())
            .collect()
    }
}

impl<'de> Deserialize<'de> for ProviderList {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut names = HashSet::new();
        let check = |entry: &Entry| {
            let name = entry.0.description(&Context::default())?.name;
            ensure!(
                names.insert(name.clone()),
                "the provider {name:?} is listed twice"
            );
            ensure!(
                names.len() <= MAX_MEMBERS,
                "a cluster holds at most {MAX_MEMBERS} providers"
            );
            Ok(())
        };
        deserialize_list(deserializer, "a list of providers", check).map(Self)
    }
}

/// Fails if `address` ends in a number that is no port. Other names are the transport's to judge.
pub(super) fn ensure_port(address: &str) -> Result<(), ConfigError> {
    let (_, port) = split_address(authority_of(address));
    let number = port.filter(|port| !port.is_empty() && port.bytes().all(|b| b.is_ascii_digit()));
    ensure!(
        number.is_none_or(|port| port.parse::<u16>().is_ok()),
        "the port of {address:?} must be at most 65535"
    );
    Ok(())
}

/// A provider's address, or a table with that and more.
#[derive(Clone, PartialEq)]
struct Entry(Table);

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Table {
    address: String,
    name: Option<String>,
    connection: Option<Box<ConnectionConfig>>,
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
            None | Some(("http" | "https" | "unix", _)) => Description::new(address),
            Some(_) => Description::from_dubbo_url(address)?,
        };
        ensure_port(provider.name())?;
        if let Some(name) = &self.name {
            provider.address = Some(std::mem::replace(&mut provider.name, name.trim().into()));
        }
        provider.connection = (self.connection.as_ref()).map(|own| Arc::new(own.settings()));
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
