//! The JSON of a service config. Values are read by hand, so that each error names its field.
//! Protobuf's JSON allows both spellings of a name, and numbers in quotes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;

use crate::error::{ConfigError, ensure};
use crate::health::{Budget, MAX_TOKENS};
use crate::policy::{Backoff, Hedge, RetryOn, Rules};
use crate::time::CENTURY;
use crate::verdict::GRPC_CODES;

/// gRPC's clients take any higher `maxAttempts` as this.
const MAX_ATTEMPTS: f64 = 5.0;

/// By service and method. Either can be empty, which stands for all.
pub(super) type Methods = BTreeMap<(String, String), MethodSettings>;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct MethodSettings {
    pub(super) deadline: Option<Duration>,
    pub(super) wait_for_ready: Option<bool>,
    pub(super) repeats: Option<Repeats>,
}

/// A retry policy or a hedging policy.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Repeats {
    pub(super) retries: u32,
    pub(super) backoff: Option<Backoff>,
    pub(super) hedge: Option<Hedge>,
    pub(super) codes: Arc<[RetryOn]>,
}

#[derive(Deserialize)]
#[serde(
    rename_all = "camelCase",
    deny_unknown_fields,
    expecting = "a service config"
)]
pub(super) struct Document {
    #[serde(alias = "method_config")]
    method_config: Option<Vec<MethodConfig>>,
    #[serde(alias = "retry_throttling")]
    retry_throttling: Option<Throttling>,
}

#[derive(Default, Deserialize)]
#[serde(
    rename_all = "camelCase",
    default,
    deny_unknown_fields,
    expecting = "a methodConfig"
)]
struct MethodConfig {
    name: Option<Vec<Name>>,
    timeout: Value,
    #[serde(alias = "wait_for_ready")]
    wait_for_ready: Value,
    #[serde(alias = "retry_policy")]
    retry_policy: Option<RetryPolicy>,
    #[serde(alias = "hedging_policy")]
    hedging_policy: Option<HedgingPolicy>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a name with `service` and `method`")]
struct Name {
    service: Option<String>,
    method: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(
    rename_all = "camelCase",
    default,
    deny_unknown_fields,
    expecting = "a retryPolicy"
)]
struct RetryPolicy {
    #[serde(alias = "max_attempts")]
    max_attempts: Value,
    #[serde(alias = "initial_backoff")]
    initial_backoff: Value,
    #[serde(alias = "max_backoff")]
    max_backoff: Value,
    #[serde(alias = "backoff_multiplier")]
    backoff_multiplier: Value,
    #[serde(alias = "retryable_status_codes")]
    retryable_status_codes: Value,
}

#[derive(Default, Deserialize)]
#[serde(
    rename_all = "camelCase",
    default,
    deny_unknown_fields,
    expecting = "a hedgingPolicy"
)]
struct HedgingPolicy {
    #[serde(alias = "max_attempts")]
    max_attempts: Value,
    #[serde(alias = "hedging_delay")]
    hedging_delay: Value,
    #[serde(alias = "non_fatal_status_codes")]
    non_fatal_status_codes: Value,
}

#[derive(Default, Deserialize)]
#[serde(
    rename_all = "camelCase",
    default,
    deny_unknown_fields,
    expecting = "a retryThrottling"
)]
struct Throttling {
    #[serde(alias = "max_tokens")]
    max_tokens: Value,
    #[serde(alias = "token_ratio")]
    token_ratio: Value,
}

impl Document {
    pub(super) fn read(self) -> Result<(Methods, Option<Budget>), ConfigError> {
        let mut methods = BTreeMap::new();
        for (index, entry) in self.method_config.into_iter().flatten().enumerate() {
            (entry.add_to(&mut methods))
                .map_err(|error| error.within(format_args!("methodConfig[{index}]")))?;
        }
        Rules::<()>::validate_counts(methods.len(), 0)?;
        let throttling = self.retry_throttling.map(Throttling::read).transpose();
        let throttling = throttling.map_err(|error| error.within("retryThrottling"))?;
        Ok((methods, throttling))
    }
}

impl MethodConfig {
    fn add_to(self, methods: &mut Methods) -> Result<(), ConfigError> {
        let repeats = match (self.retry_policy, self.hedging_policy) {
            (Some(_), Some(_)) => {
                return Err(ConfigError::new(
                    "give `retryPolicy` or `hedgingPolicy`, not both",
                ));
            }
            (Some(own), _) => Some(own.read().map_err(|error| error.within("retryPolicy"))?),
            (_, Some(own)) => Some(own.read().map_err(|error| error.within("hedgingPolicy"))?),
            _ => None,
        };
        ensure!(
            self.wait_for_ready.is_null() || self.wait_for_ready.is_boolean(),
            "`waitForReady` must be true or false"
        );
        let settings = MethodSettings {
            deadline: Some(span_or_zero("timeout", &self.timeout)?).filter(|own| !own.is_zero()),
            wait_for_ready: self.wait_for_ready.as_bool(),
            repeats,
        };
        for name in self.name.into_iter().flatten() {
            let [service, method] = [name.service, name.method].map(Option::unwrap_or_default);
            let label = format!("{service}/{method}");
            let is_plain = |text: &str| {
                text.chars()
                    .all(|c| c.is_alphanumeric() || "._-".contains(c))
            };
            ensure!(
                is_plain(&service) && is_plain(&method) && label.len() < 1000,
                r#"a `name` takes a `service` such as "shop.Cart" and a `method` such as "Get", not {label:?}"#
            );
            ensure!(
                method.is_empty() || !service.is_empty(),
                "the `name` with the `method` {method:?} needs a `service`"
            );
            let earlier = methods.insert((service, method), settings.clone());
            ensure!(earlier.is_none(), "the `name` {label:?} is given twice");
        }
        Ok(())
    }
}

impl RetryPolicy {
    fn read(self) -> Result<Repeats, ConfigError> {
        let retries = attempts(&self.max_attempts)? - 1;
        let span = |field, value| {
            let span = span_or_zero(field, value)?;
            ensure!(
                !span.is_zero(),
                "`{field}` must be given, and longer than zero"
            );
            Ok(span)
        };
        let initial = span("initialBackoff", &self.initial_backoff)?;
        let backoff = Backoff::new(initial, span("maxBackoff", &self.max_backoff)?)
            .multiplier(positive("backoffMultiplier", &self.backoff_multiplier)?);
        let codes = codes("retryableStatusCodes", &self.retryable_status_codes)?;
        ensure!(
            !codes.is_empty(),
            "`retryableStatusCodes` needs at least one code"
        );
        Ok(Repeats {
            retries,
            backoff: Some(backoff),
            hedge: None,
            codes,
        })
    }
}

impl HedgingPolicy {
    fn read(self) -> Result<Repeats, ConfigError> {
        let hedge = Hedge::after(span_or_zero("hedgingDelay", &self.hedging_delay)?);
        Ok(Repeats {
            hedge: Some(hedge.attempts(attempts(&self.max_attempts)?)),
            codes: codes("nonFatalStatusCodes", &self.non_fatal_status_codes)?,
            ..Repeats::default()
        })
    }
}

impl Throttling {
    fn read(self) -> Result<Budget, ConfigError> {
        let max_tokens = positive("maxTokens", &self.max_tokens)?;
        ensure!(
            max_tokens <= MAX_TOKENS,
            "`maxTokens` must be at most {MAX_TOKENS}"
        );
        // gRPC reads three decimal places. The nudge keeps 0.29 from rounding down.
        let ratio =
            (positive("tokenRatio", &self.token_ratio)?.min(MAX_TOKENS) * 1e3 + 1e-6).floor() / 1e3;
        ensure!(ratio > 0.0, "`tokenRatio` must be at least 0.001");
        Ok(Budget::throttling(max_tokens, ratio))
    }
}

fn positive(field: &str, value: &Value) -> Result<f64, ConfigError> {
    let number = value.as_f64().or_else(|| value.as_str()?.parse().ok());
    (number.filter(|number: &f64| *number > 0.0 && number.is_finite())).ok_or_else(|| {
        ConfigError::new(format_args!(
            "`{field}` must be a number above 0, not {value}"
        ))
    })
}

fn attempts(value: &Value) -> Result<u32, ConfigError> {
    let count = positive("maxAttempts", value)?;
    ensure!(
        count >= 2.0 && count.fract() == 0.0,
        "`maxAttempts` must be a whole number of at least 2, not {value}"
    );
    Ok(count.min(MAX_ATTEMPTS) as u32)
}

/// A length longer than a century is read as one, since some files write protobuf's longest for "never".
fn span_or_zero(field: &str, value: &Value) -> Result<Duration, ConfigError> {
    let seconds = match value {
        Value::Null => Some(0.0),
        _ => (value
            .as_str()
            .and_then(|text| text.strip_suffix('s')?.parse::<f64>().ok()))
        .filter(|seconds| seconds.is_finite()),
    };
    (seconds.and_then(|own| Duration::try_from_secs_f64(own.min(CENTURY.as_secs_f64())).ok()))
        .ok_or_else(|| {
            ConfigError::new(format_args!(
                r#"`{field}` must be seconds such as "0.5s", not {value}"#
            ))
        })
}

fn codes(field: &str, value: &Value) -> Result<Arc<[RetryOn]>, ConfigError> {
    ensure!(
        value.is_null() || value.is_array(),
        "`{field}` must be a list"
    );
    let code = |item: &Value| {
        let is_it = |&(code, name): &(u8, &str)| {
            *item == code
                || item
                    .as_str()
                    .is_some_and(|own| own.eq_ignore_ascii_case(name))
        };
        let found = (0..).zip(GRPC_CODES).find(is_it).map(|(code, _)| code);
        found.ok_or_else(|| {
            ConfigError::new(format_args!(
                r#"`{field}` takes codes such as "UNAVAILABLE" or 14, not {item}"#
            ))
        })
    };
    let codes: Vec<_> = value
        .as_array()
        .into_iter()
        .flatten()
        .map(code)
        .collect::<Result<_, _>>()?;
    // OK is never retried, and gRPC's clients let it stand in the list.
    Ok((codes
        .into_iter()
        .filter(|&code| code != 0)
        .map(RetryOn::Grpc))
    .collect())
}
