//! gRPC service configs, as they are: timeouts, wait-for-ready, retries, hedging and retry
//! throttling (gRFC A6).

mod document;

use std::str::FromStr;

use serde::Deserialize;

use self::document::{Document, MethodSettings, Methods};
use super::text::Format;
use crate::cluster::Builder;
use crate::discovery::Update;
use crate::error::ConfigError;
use crate::health::Budget;
use crate::policy::{CallPolicy, Rules};
use crate::provider::ProviderService;
use crate::route::Invocation;

/// A gRPC service config. Parse one with [`str::parse`], and give it to [`Builder::service_config`].
///
/// It takes `methodConfig` with `timeout`, `waitForReady`, `retryPolicy` and `hedgingPolicy`, and
/// `retryThrottling`. Any other field is an error. A method that has either policy is repeatable.
///
/// ```
/// use tower_cluster::config::ServiceConfig;
///
/// let config: ServiceConfig = r#"{"methodConfig": [{
///     "name": [{"service": "shop.Cart", "method": "Get"}],
///     "timeout": "1.5s",
///     "hedgingPolicy": {"maxAttempts": 3, "hedgingDelay": "0.05s"}
/// }]}"#.parse()?;
/// # Ok::<(), tower_cluster::ConfigError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Document")]
pub struct ServiceConfig {
    methods: Methods,
    throttling: Option<Budget>,
}

impl ServiceConfig {
    pub(super) fn rules<Req: Invocation + 'static>(&self) -> Rules<Req> {
        let mut rules = Rules::new();
        for ((service, method), settings) in &self.methods {
            let wider = [(service.clone(), String::new()), Default::default()];
            let wider: Vec<_> = wider
                .iter()
                .filter_map(|name| self.methods.get(name))
                .collect();
            let mut policy = settings.policy(&wider);
            if settings.repeats.is_some() && self.throttling.is_none() {
                policy.budget = Some(None);
            }
            match (&**service, &**method) {
                ("", _) => rules.defaults = policy,
                (_, "") => rules.add_method_override([format!("/{service}/*")], policy),
                _ => rules.add_method_override([format!("/{service}/{method}")], policy),
            }
        }
        if let Some(throttling) = self.throttling {
            rules.defaults.budget = Some(Some(throttling));
        }
        rules
    }
}

impl MethodSettings {
    /// In gRPC the most specific entry holds alone, so this undoes what the `wider` ones set.
    fn policy<Req>(&self, wider: &[&Self]) -> CallPolicy<Req> {
        let is_set = |test: fn(&Self) -> bool| test(self) || wider.iter().any(|own| test(own));
        let mut policy = CallPolicy::new();
        if is_set(|own| own.deadline.is_some()) {
            policy = policy.deadline(self.deadline);
        }
        if is_set(|own| own.wait_for_ready.is_some()) {
            policy = policy.wait_for_ready(self.wait_for_ready == Some(true));
        }
        if is_set(|own| own.repeats.is_some()) {
            let own = self.repeats.clone().unwrap_or_default();
            policy = (policy
                .repeatable(self.repeats.is_some())
                .retries(own.retries))
            .backoff(own.backoff)
            .hedge(own.hedge)
            .retry_on(own.codes.iter().copied());
        }
        policy
    }
}

impl TryFrom<Document> for ServiceConfig {
    type Error = ConfigError;

    fn try_from(document: Document) -> Result<Self, ConfigError> {
        let (methods, throttling) = document.read()?;
        Ok(Self {
            methods,
            throttling,
        })
    }
}

impl FromStr for ServiceConfig {
    type Err = ConfigError;

    fn from_str(json: &str) -> Result<Self, ConfigError> {
        Format::Json.parse(json)
    }
}

/// # gRPC service configs
impl<S: ProviderService<Req> + 'static, Req: Invocation + Send + 'static, C> Builder<S, Req, C> {
    /// Sets what a gRPC service config gives, over the settings so far.
    pub fn service_config(mut self, config: &ServiceConfig) -> Self {
        self.rules().overlay(&config.rules());
        self
    }
}

/// # gRPC service configs
impl<S, Req: Invocation + 'static> Update<S, Req> {
    /// Sets what a gRPC service config gives. To replace an earlier one, first
    /// [`reset_settings`](Self::reset_settings).
    pub fn service_config(mut self, config: &ServiceConfig) -> Self {
        self.rules().overlay(&config.rules());
        self
    }
}

/// # gRPC service configs
impl<Req: Invocation + 'static> Rules<Req> {
    /// Sets what a gRPC service config gives, over the settings so far.
    pub fn service_config(mut self, config: &ServiceConfig) -> Self {
        self.overlay(&config.rules());
        self
    }
}
