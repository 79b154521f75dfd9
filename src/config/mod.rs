//! A whole cluster from a TOML, YAML or JSON file, and changes to it while it runs.
//!
//! The format is in the manual, under Configuration.

mod address_pattern;
mod balance;
mod connection;
mod dubbo;
mod faults;
mod limits;
mod overrides;
mod providers;
mod quota;
mod redis;
mod reload;
mod resolver;
mod routes;
mod sentinel;
mod service_config;
mod text;
mod value;

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;

use self::balance::BalanceConfig;
use self::connection::ConnectionConfig;
pub use self::dubbo::{DubboConditions, DubboTags};
use self::faults::FaultsConfig;
use self::limits::LimitsConfig;
use self::overrides::{Override, OverrideList};
use self::providers::{ProviderList, ensure_port};
use self::quota::{Context, Limit, QuotaConfig};
use self::redis::RedisConfig;
pub use self::reload::{Reloader, Watch};
use self::routes::RoutesConfig;
pub use self::sentinel::SentinelRules;
pub use self::service_config::ServiceConfig;
pub use self::text::Format;
use self::text::{Files, Source, parse_file};
use self::value::{AnyCall, KeySource};
pub use self::value::{Rate, Span};
use crate::error::{ConfigError, ensure};
use crate::key::KeyFn;
use crate::policy::{Failover, Layers, Policy, Rules};
use crate::provider::connection::ConnectionSettings;
use crate::provider::{Description, split_address};
use crate::route::Invocation;
use crate::tagged::Tagged;

/// A cluster's providers, strategy, limits, fault handling and routes.
///
/// ```
/// use tower_cluster::config::{Config, Format};
///
/// let config = Config::parse(r#"
///     providers = ["10.0.0.1:80", { address = "10.0.0.2:80", weight = 50 }]
///     limits.each = { rate = "100/s", burst = 200 }
/// "#, Format::Toml)?;
/// assert_eq!(config.providers().len(), 2);
/// # Ok::<(), tower_cluster::ConfigError>(())
/// ```
#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(
    default,
    deny_unknown_fields,
    expecting = "a table of cluster settings"
)]
pub struct Config {
    version: Version,
    providers: Option<ProviderList>,
    dns: Option<DnsName>,
    connection: Option<ConnectionConfig>,
    redis: Option<RedisConfig>,
    balance: BalanceConfig,
    limits: LimitsConfig,
    faults: FaultsConfig,
    routes: RoutesConfig,
    overrides: OverrideList,
    #[serde(skip)]
    context: Context,
    #[serde(skip)]
    files: Files,
    #[serde(skip)]
    source: Source,
}

impl Config {
    /// Reads a file, in the format that its extension names, with the rule files that it refers to.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        Self::load_with(path.as_ref(), &mut Files::default())
    }

    /// Reads text. Rule files that it refers to are relative to the working directory.
    pub fn parse(text: &str, format: Format) -> Result<Self, ConfigError> {
        let source = Source::new(None, text);
        Self {
            source,
            ..format.parse(text)?
        }
        .resolve(Path::new(""))
    }

    /// Reads the rule files that a deserialized configuration refers to, relative to `folder`, and
    /// checks the whole. [`load`](Self::load) and [`parse`](Self::parse) have done this already.
    pub fn resolve(self, folder: &Path) -> Result<Self, ConfigError> {
        self.resolve_with(folder, &mut Files::default())
    }

    /// The providers that it lists.
    pub fn providers(&self) -> Vec<Description> {
        let each = |list: &ProviderList| list.descriptions(&self.context);
        self.connected()(self.providers.as_ref().map_or(Vec::new(), each))
    }

    /// Lays each provider's own connection settings over the section's.
    fn connected(&self) -> impl Fn(Vec<Description>) -> Vec<Description> + use<> {
        let section = self.section();
        move |providers| {
            providers
                .into_iter()
                .map(|own| own.over(section.as_ref()))
                .collect()
        }
    }

    fn section(&self) -> Option<Arc<ConnectionSettings>> {
        self.connection.as_ref().map(|all| Arc::new(all.settings()))
    }

    fn connections(&self) -> impl Iterator<Item = &ConnectionConfig> {
        (self.connection.iter()).chain(self.providers.iter().flat_map(ProviderList::connections))
    }

    /// The DNS name that it gives in place of providers.
    pub fn dns(&self) -> Option<&str> {
        Some(&self.dns.as_ref()?.0)
    }

    /// Connects to the Redis that the configuration names, if it names one and has not yet done so.
    #[cfg(feature = "redis")]
    pub async fn connect(mut self) -> Result<Self, ConfigError> {
        if let (Some(redis), None) = (&self.redis, &self.context.store) {
            self.context.store = Some(redis.connect().await?);
        }
        Ok(self)
    }

    fn load_with(path: &Path, files: &mut Files) -> Result<Self, ConfigError> {
        let text = files.read(path)?;
        let mut config: Self = parse_file(path, &text, None)?;
        config.source = Source::new(Some(path), &text);
        let folder = path.parent().map(PathBuf::from).unwrap_or_default();
        config
            .resolve_with(&folder, files)
            .map_err(|error| error.within(path.display()))
    }

    fn resolve_with(mut self, folder: &Path, files: &mut Files) -> Result<Self, ConfigError> {
        match (&self.providers, &self.dns) {
            (Some(list), Some(_)) => {
                ensure!(list.is_empty(), "give `providers` or `dns`, not both");
            }
            (list, dns) => {
                let is_empty = list.as_ref().is_some_and(ProviderList::is_empty);
                ensure!(!is_empty || dns.is_some(), "`providers` is empty");
            }
        }
        ensure!(
            self.redis.is_some() || self.all_limits().all(|limit| limit.shared.is_none()),
            "a `shared` limit needs a `redis` section"
        );
        ensure!(
            self.limits.inherit.is_none(),
            "`limits.inherit` applies only to an override"
        );
        (self.connection.iter_mut()).try_for_each(|all| all.resolve(folder, files))?;
        (self.providers.iter_mut()).try_for_each(|list| list.resolve(folder, files))?;
        self.routes.resolve(folder, files)?;
        self.limits.resolve(folder, files)?;
        self.faults.resolve(folder, files)?;
        self.files = files.clone();
        // What no single section can tell is found by compiling the whole, as a cluster would.
        let mut layers = Layers::<AnyCall>::default();
        layers.builder = Rules::new().failover(Failover::copying(|_| None));
        layers.set_source(&self.rules_as_connected())?;
        Policy::new(&layers, None).map(|_| self)
    }

    /// Everything but the providers, as one layer of settings.
    fn rules<Req: Invocation + 'static>(&self) -> Result<Rules<Req>, ConfigError> {
        #[cfg(feature = "redis")]
        ensure!(
            self.redis.is_none() || self.context.store.is_some(),
            "the configuration uses Redis, so call `Config::connect` first"
        );
        ensure!(
            self.redis.is_none() || cfg!(feature = "redis"),
            "`redis` in a configuration needs the `redis` feature"
        );
        ensure!(
            !self.connections().any(ConnectionConfig::is_unresolved),
            "the configuration refers to files or variables, so call `Config::resolve` first"
        );
        // Only the request's type knows what it can match, so the parser could not judge these.
        let overridden = self.overrides.0.iter().flat_map(Override::methods);
        for pattern in overridden.chain(self.faults.methods()) {
            Req::validate_pattern(pattern).map_err(|error| self.source.locate(error, pattern))?;
        }
        Ok(self.rules_as_connected())
    }

    fn rules_as_connected<Req: Invocation + 'static>(&self) -> Rules<Req> {
        let mut rules = Rules::new();
        self.balance.add_to(&mut rules.defaults);
        self.limits.add_to(&mut rules.defaults, &self.context);
        self.faults.add_to(&mut rules.defaults);
        for entry in &self.overrides.0 {
            entry.add_to(&mut rules, &self.context, &self.faults);
        }
        let mut routes = self.routes.clone();
        // SRV priorities are tiers.
        routes.tiers |= self.dns.as_ref().is_some_and(DnsName::is_srv);
        let mut keys: BTreeSet<_> = self.all_limits().flat_map(|limit| &limit.per_key).collect();
        keys.extend(self.limits.sentinel.as_ref().map(|_| &KeySource::Method));
        let named = |key: &KeySource| {
            let reader: KeyFn<Req> = Tagged::new(Arc::new(key.reader()));
            (key.name(), reader.made_from(key.clone()))
        };
        let cluster = &mut rules.cluster;
        cluster.routes.items = routes.routers();
        cluster.named_keys.items = keys.into_iter().map(named).collect();
        cluster.max_waiting = self.limits.max_waiting;
        (cluster.breaker, cluster.max_ejected) = (self.faults.breaker(), self.faults.max_ejected);
        cluster.warm_up = self.balance.warm_up.map(|period| Some(period.0));
        self.faults.over_service_config(rules)
    }

    /// Every limit in the file, wherever it stands.
    fn all_limits(&self) -> impl Iterator<Item = &Limit> {
        let sections = self.overrides.0.iter().map(|entry| &entry.limits);
        (sections
            .chain([&self.limits])
            .flat_map(LimitsConfig::quotas))
        .chain(self.providers.iter().flat_map(ProviderList::quotas))
        .flat_map(QuotaConfig::limits)
    }
}

impl fmt::Debug for Config {
    /// URLs, parameters and the keys of exceptions can all be secrets, so few values are shown.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config")
            .field("providers", &self.providers())
            .field("dns", &self.dns())
            .field("balance", &self.balance)
            .field("faults", &self.faults)
            .field("overrides", &self.overrides.0.len())
            .finish_non_exhaustive()
    }
}

/// `host:port`, or the name of SRV records.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(try_from = "String")]
struct DnsName(String);

impl DnsName {
    fn is_srv(&self) -> bool {
        self.0.starts_with('_')
    }
}

impl TryFrom<String> for DnsName {
    type Error = ConfigError;

    fn try_from(text: String) -> Result<Self, ConfigError> {
        let name = Self(text);
        let (host, port) = split_address(&name.0);
        ensure_port(&name.0)?;
        ensure!(
            !host.is_empty()
                && !host.contains([' ', '/', '@'])
                && port.map_or(name.is_srv(), |port| !name.is_srv()
                    && port.parse::<u16>().is_ok()),
            r#"expected a name such as "shop.internal:443" or "_grpc._tcp.shop.internal", not {:?}"#,
            name.0
        );
        Ok(name)
    }
}

/// The version of the format. Files without one are version 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(try_from = "u32")]
struct Version;

impl TryFrom<u32> for Version {
    type Error = ConfigError;

    fn try_from(version: u32) -> Result<Self, ConfigError> {
        ensure!(
            version == 1,
            "this release reads version 1 of the format, not {version}"
        );
        Ok(Self)
    }
}

/// Applies a setter if its setting was given.
fn set<T, V>(target: T, value: Option<V>, setter: impl FnOnce(T, V) -> T) -> T {
    match value {
        Some(value) => setter(target, value),
        None => target,
    }
}
