//! The `faults` section.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::service_config::ServiceConfig;
use super::set;
use super::text::{Files, Format};
use super::value::{AnyCall, Method, PlainOr, Span, Timeout, deserialize_checked};
use crate::error::{ConfigError, ensure, ensure_ratio};
use crate::health::{Breaker, Budget};
use crate::policy::{Backoff, CallPolicy, Hedge, RetryOn, Rules};
use crate::route::Invocation;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(remote = "Self", default, deny_unknown_fields)]
pub(super) struct FaultsConfig {
    timeout: Option<Timeout>,
    attempt_timeout: Option<Timeout>,
    deadline: Option<Timeout>,
    idle_timeout: Option<Timeout>,
    retries: Option<u32>,
    retry_on: Option<Vec<Retryable>>,
    backoff: Option<PlainOr<bool, BackoffConfig>>,
    resend_refused: Option<bool>,
    wait_for_ready: Option<bool>,
    repeatable: Option<PlainOr<bool, Vec<Method>>>,
    budget: Option<f64>,
    budget_reserve: Option<u32>,
    hedge: Option<PlainOr<bool, HedgeConfig>>,
    fork: Option<u32>,
    breaker: BreakerConfig,
    pub(super) max_ejected: Option<f64>,
    pub(super) service_config: Option<PathBuf>,
    #[serde(skip)]
    service_rules: Option<ServiceConfig>,
}

deserialize_checked!(FaultsConfig);

/// A word, or a status with or without quotes.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "serde_json::Value")]
struct Retryable(RetryOn);

impl TryFrom<serde_json::Value> for Retryable {
    type Error = ConfigError;

    fn try_from(value: serde_json::Value) -> Result<Self, ConfigError> {
        let text = value
            .as_str()
            .map_or_else(|| value.to_string(), str::to_owned);
        text.parse().map(Self)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
struct BackoffConfig {
    initial: Span,
    /// Ten times the first by default, as in Envoy.
    max: Option<Span>,
    multiplier: Option<f64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct HedgeConfig {
    quantile: Option<f64>,
    after: Option<Span>,
    attempts: Option<u32>,
    budget: Option<f64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct BreakerConfig {
    enabled: Option<bool>,
    failures_in_a_row: Option<u32>,
    error_ratio: Option<f64>,
    slow_after: Option<Span>,
    slow_ratio: Option<f64>,
    window: Option<u32>,
    cool_down: Option<Span>,
    max_cool_down: Option<Span>,
}

impl FaultsConfig {
    fn check(&self) -> Result<(), ConfigError> {
        if let Some(PlainOr::Full(hedge)) = &self.hedge {
            ensure!(
                hedge.quantile.is_none() || hedge.after.is_none(),
                "a hedge takes `quantile` or `after`, not both"
            );
            ensure!(
                hedge.attempts.is_none() || hedge.budget.is_none(),
                "a hedge with `attempts` is paid for by `faults.budget`, and takes no `budget` of its own"
            );
        }
        ensure!(
            self.breaker.slow_ratio.is_none() || self.breaker.slow_after.is_some(),
            "`slow_ratio` needs `slow_after`"
        );
        ensure_ratio("max_ejected", self.max_ejected.unwrap_or_default())?;
        self.breaker.settings().validate()?;
        let mut policy = CallPolicy::<AnyCall>::new();
        self.add_to(&mut policy);
        policy.validate()
    }

    pub(super) fn add_to<Req: Invocation + 'static>(&self, policy: &mut CallPolicy<Req>) {
        policy.timeout = self.timeout.map(|timeout| timeout.0);
        policy.attempt_timeout = self.attempt_timeout.map(|timeout| timeout.0);
        policy.deadline = self.deadline.map(|deadline| deadline.0);
        policy.idle_timeout = self.idle_timeout.map(|timeout| timeout.0);
        (policy.retries, policy.fork) = (self.retries, self.fork);
        policy.retry_on =
            (self.retry_on.as_ref()).map(|list| list.iter().map(|own| own.0).collect());
        policy.backoff = self.backoff.as_ref().map(|backoff| match backoff {
            PlainOr::Plain(is_on) => is_on.then_some(Backoff::DEFAULT),
            PlainOr::Full(backoff) => Some(backoff.settings()),
        });
        (policy.resend_refused, policy.wait_for_ready) = (self.resend_refused, self.wait_for_ready);
        if self.budget.is_some() || self.budget_reserve.is_some() {
            let Budget { ratio, reserve, .. } = Budget::FOR_RETRIES;
            let budget = Budget::ratio(self.budget.unwrap_or(ratio));
            policy.budget = Some(Some(budget.reserve(self.budget_reserve.unwrap_or(reserve))));
        }
        policy.hedge = self.hedge.as_ref().map(|hedge| match hedge {
            PlainOr::Plain(is_on) => is_on.then(Hedge::new),
            PlainOr::Full(hedge) => Some(hedge.settings()),
        });
        match &self.repeatable {
            Some(PlainOr::Plain(is_safe)) => policy.mark_all(*is_safe),
            Some(PlainOr::Full(methods)) if !methods.is_empty() => {
                let patterns = methods.iter().map(|method| &method.0);
                policy.mark_methods(patterns);
            }
            _ => {}
        }
        for mark in &mut policy.repeatable.items {
            *mark = mark.clone().made_from(self.repeatable.clone());
        }
    }

    pub(super) fn resolve(&mut self, folder: &Path, files: &mut Files) -> Result<(), ConfigError> {
        let load = |path| files.load(&folder.join(path), Some(Format::Json));
        self.service_rules = self.service_config.as_ref().map(load).transpose()?;
        Ok(())
    }

    /// Lays the file's own rules over those of the service config that it names.
    pub(super) fn over_service_config<Req: Invocation + 'static>(
        &self,
        own: Rules<Req>,
    ) -> Rules<Req> {
        let Some(mut rules) = self.service_rules.as_ref().map(ServiceConfig::rules) else {
            return own;
        };
        rules.overlay(&own);
        rules
    }

    /// The patterns of `repeatable`, as written.
    pub(super) fn methods(&self) -> impl Iterator<Item = &str> {
        let methods = match &self.repeatable {
            Some(PlainOr::Full(methods)) => &methods[..],
            _ => &[],
        };
        methods.iter().map(|method| &*method.0)
    }

    /// This, with the half of its budget that it leaves out taken from `defaults`.
    pub(super) fn with_budget_of(&self, defaults: &Self) -> Self {
        let mut whole = self.clone();
        if self.budget.is_some() || self.budget_reserve.is_some() {
            whole.budget = self.budget.or(defaults.budget);
            whole.budget_reserve = self.budget_reserve.or(defaults.budget_reserve);
        }
        whole
    }

    /// The breaker, if the section says anything of one.
    pub(super) fn breaker(&self) -> Option<Option<Breaker>> {
        let is_enabled = self.breaker.enabled.unwrap_or(true);
        (self.breaker != BreakerConfig::default())
            .then(|| is_enabled.then(|| self.breaker.settings()))
    }
}

impl BackoffConfig {
    fn settings(self) -> Backoff {
        let max = self.max.map_or(self.initial.0 * 10, |max| max.0);
        set(
            Backoff::new(self.initial.0, max),
            self.multiplier,
            Backoff::multiplier,
        )
    }
}

impl HedgeConfig {
    fn settings(self) -> Hedge {
        let hedge = (self.after.map(|delay| Hedge::after(delay.0)))
            .or(self.quantile.map(Hedge::at_quantile));
        set(
            set(hedge.unwrap_or_default(), self.attempts, Hedge::attempts),
            self.budget.map(Budget::ratio),
            Hedge::budget,
        )
    }
}

impl BreakerConfig {
    fn settings(self) -> Breaker {
        let mut breaker = set(
            Breaker::new(),
            self.failures_in_a_row,
            Breaker::failures_in_a_row,
        );
        breaker = set(
            set(breaker, self.error_ratio, Breaker::error_ratio),
            self.window,
            Breaker::window,
        );
        breaker = set(breaker, self.slow_after, |breaker, after| {
            breaker.slow_calls(after.0, self.slow_ratio.unwrap_or(0.5))
        });
        breaker = set(breaker, self.cool_down, |breaker, span| {
            breaker.cool_down(span.0)
        });
        set(breaker, self.max_cool_down, |breaker, span| {
            breaker.max_cool_down(span.0)
        })
    }
}
