//! A whole cluster from a TOML, YAML or JSON file, and changes to it while it runs.
//!
//! The format is in the manual, under Configuration.

mod address_pattern;
mod balance;
mod dubbo;
mod faults;
mod limits;
mod providers;
mod quota;
mod redis;
mod reload;
mod routes;
mod sentinel;
mod text;
mod value;

use std::path::{Path, PathBuf};

use serde::Deserialize;

use self::balance::BalanceConfig;
pub use self::dubbo::{DubboConditions, DubboTags};
use self::faults::FaultsConfig;
use self::limits::LimitsConfig;
use self::providers::ProviderList;
use self::quota::Context;
use self::redis::RedisConfig;
pub use self::reload::{Reloader, Watch};
use self::routes::RoutesConfig;
pub use self::sentinel::SentinelRules;
use self::text::Files;
pub use self::text::Format;
pub use self::value::{Rate, Span};
use crate::cluster::Builder;
use crate::directory::{ProviderService, Update};
use crate::error::{ConfigError, ensure};
use crate::provider::Description;
use crate::route::Invocation;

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
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(
    default,
    deny_unknown_fields,
    expecting = "a table of cluster settings"
)]
pub struct Config {
    version: Version,
    providers: ProviderList,
    dns: Option<String>,
    redis: Option<RedisConfig>,
    balance: BalanceConfig,
    limits: LimitsConfig,
    faults: FaultsConfig,
    routes: RoutesConfig,
    #[serde(skip)]
    files: Files,
}

impl Config {
    /// Reads a file, in the format that its extension names, with the rule files that it refers to.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        Self::load_with(path.as_ref(), &mut Files::default())
    }

    /// Reads text. Rule files that it refers to are relative to the working directory.
    pub fn parse(text: &str, format: Format) -> Result<Self, ConfigError> {
        format.parse::<Self>(text)?.resolve(Path::new(""))
    }

    /// Reads the rule files that a deserialized configuration refers to, relative to `folder`, and
    /// checks the whole. [`load`](Self::load) and [`parse`](Self::parse) have done this already.
    pub fn resolve(self, folder: &Path) -> Result<Self, ConfigError> {
        self.resolve_with(folder, &mut Files::default())
    }

    /// The providers that it lists.
    pub fn providers(&self) -> Vec<Description> {
        self.providers.descriptions()
    }

    /// The DNS name that it gives in place of providers.
    pub fn dns(&self) -> Option<&str> {
        self.dns.as_deref()
    }

    fn load_with(path: &Path, files: &mut Files) -> Result<Self, ConfigError> {
        let config: Self = files.load(path, None)?;
        let folder = path.parent().map(PathBuf::from).unwrap_or_default();
        config
            .resolve_with(&folder, files)
            .map_err(|error| error.within(path.display()))
    }

    fn resolve_with(mut self, folder: &Path, files: &mut Files) -> Result<Self, ConfigError> {
        ensure!(
            self.dns.is_none() || self.providers.is_empty(),
            "give `providers` or `dns`, not both"
        );
        ensure!(
            self.redis.is_some() || !self.limits.has_shared(&self.providers),
            "a `shared` limit needs a `redis` section"
        );
        self.routes.resolve(folder, files)?;
        self.limits.resolve(folder, files)?;
        self.files = files.clone();
        Ok(self)
    }

    /// Everything that can change while a cluster runs, but the providers.
    /// A strategy that is as `running` has it is left alone, and so keeps its state.
    fn update<S, Req: Invocation + 'static>(
        &self,
        running: Option<&Self>,
        update: Update<S, Req>,
    ) -> Update<S, Req> {
        let mut update = self
            .routes
            .update(self.limits.update(&self.context(), update));
        if running.is_none_or(|running| running.balance != self.balance) {
            update.balance = Some(self.balance.strategy());
        }
        update
    }

    /// The providers, with quotas that count by the keys that the cluster reads.
    fn descriptions(&self) -> Vec<Description> {
        self.providers.descriptions_with(&self.context())
    }

    fn context(&self) -> Context {
        Context {
            keys: self.limits.keys(&self.providers),
            #[cfg(feature = "redis")]
            store: self.redis.as_ref().and_then(|redis| redis.store.clone()),
        }
    }
}

impl<S: ProviderService<Req> + 'static, Req: Invocation + Send + 'static, C> Builder<S, Req, C> {
    /// Takes the strategy, limits, fault handling and routes from `config`, but not the providers.
    ///
    /// For retries, call [`failover`](Self::failover) first, to say how a request is copied.
    pub fn configure(self, config: &Config) -> Result<Self, ConfigError> {
        if let Some(setter) = self.live_setting() {
            return Err(ConfigError::new(format_args!(
                "the configuration would replace the builder's `{setter}`; move that setting into it"
            )));
        }
        config
            .redis
            .as_ref()
            .map_or(Ok(()), RedisConfig::ensure_connected)?;
        let builder = config.limits.configure(
            &config.providers,
            self.update(|update| config.update(None, update)),
        )?;
        config.faults.configure(config.balance.configure(builder))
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
