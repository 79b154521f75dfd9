//! What is compared: the library under some configuration, or a peer.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::str::FromStr;

use serde::de::{self, IntoDeserializer, value::MapAccessDeserializer};
use serde::{Deserialize, Deserializer};
use tower::BoxError;
use tower_cluster::config::{Config, Format, Rate};

use crate::scenario::Scenario;

#[derive(Clone, Default, Deserialize)]
#[serde(remote = "Self", deny_unknown_fields)]
pub struct Policy {
    pub name: String,
    /// The library's own configuration, inline or as the file that is deployed.
    config: Option<Config>,
    file: Option<PathBuf>,
    pub peer: Option<Peer>,
    /// For tower's peers, a `RateLimit` on each provider in place of its quota.
    pub rate_limit: Option<Rate>,
    /// For a ring study.
    pub probes: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Peer {
    TowerPending,
    TowerPeakEwma,
    TowerHedge,
    BalanceThenLimit,
    Ketama,
    Modulo,
    Oracle,
}

const PEERS: &str =
    "tower-pending, tower-peak-ewma, tower-hedge, balance-then-limit, ketama, modulo, oracle";

impl Policy {
    pub fn configured(name: String, config: Config) -> Self {
        Self {
            name,
            config: Some(config),
            ..Self::default()
        }
    }

    pub fn config(&self, scenario: &Scenario) -> Result<Config, BoxError> {
        Ok(match &self.file {
            Some(file) => Config::load(scenario.folder().join(file))?,
            None => self
                .config
                .clone()
                .unwrap_or_default()
                .resolve(scenario.folder())?,
        })
    }

    pub fn check(&self, scenario: &Scenario) -> Result<(), BoxError> {
        let kinds = [
            self.config.is_some(),
            self.file.is_some(),
            self.peer.is_some(),
        ];
        if kinds.into_iter().filter(|&given| given).count() > 1 {
            return Err("expected only one of `config`, `file` and `peer`".into());
        }
        let is_a_ring = self.config(scenario)? == Config::default()
            && matches!(self.peer, None | Some(Peer::Ketama | Peer::Modulo));
        match (&scenario.ring, self.probes) {
            (Some(_), _) if !is_a_ring => Err(
                "a ring study takes `default`, `ketama`, `modulo`, or a name with `probes`".into(),
            ),
            (None, Some(_)) => Err("outside a ring study, set `config.balance.probes`".into()),
            _ => Ok(()),
        }
    }
}

impl FromStr for Policy {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let named: Result<BTreeMap<String, Config>, _> =
            Format::Toml.parse(include_str!("../policies.toml"));
        let mut named = named.map_err(|error| error.to_string())?;
        let peer: Result<Peer, de::value::Error> = Peer::deserialize(name.into_deserializer());
        let (config, peer) = (named.remove(name), peer.ok());
        if config.is_none() && peer.is_none() {
            let ours = named.into_keys().collect::<Vec<_>>().join(", ");
            return Err(format!(
                "unknown policy `{name}`, expected one of {ours}, {PEERS}"
            ));
        }
        Ok(Self {
            name: name.to_owned(),
            config,
            peer,
            ..Self::default()
        })
    }
}

impl<'de> Deserialize<'de> for Policy {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct NameOrTable;
        impl<'de> de::Visitor<'de> for NameOrTable {
            type Value = Policy;

            fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str("a policy's name, or a table with `name`")
            }

            fn visit_str<E: de::Error>(self, name: &str) -> Result<Policy, E> {
                name.parse().map_err(E::custom)
            }

            fn visit_map<A: de::MapAccess<'de>>(self, table: A) -> Result<Policy, A::Error> {
                Policy::deserialize(MapAccessDeserializer::new(table))
            }
        }
        deserializer.deserialize_any(NameOrTable)
    }
}
