//! The `faults` section.

use std::sync::Arc;

use serde::Deserialize;

use super::set;
use super::value::{AnyCall, Span, deserialize_checked};
use crate::cluster::{Builder, Failover, Hedge};
use crate::directory::ProviderService;
use crate::error::{ConfigError, ensure, ensure_ratio, ensure_span};
use crate::health::{Breaker, Budget};
use crate::route::Invocation;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(remote = "Self", default, deny_unknown_fields)]
pub(super) struct FaultsConfig {
    timeout: Option<Span>,
    attempt_timeout: Option<Span>,
    retries: Option<u32>,
    /// Method names, each of which may end in `*`.
    repeatable: Vec<String>,
    budget: Option<f64>,
    budget_reserve: Option<u32>,
    hedge: Option<HedgeConfig>,
    fork: Option<u32>,
    breaker: BreakerConfig,
    max_ejected: Option<f64>,
}

deserialize_checked!(FaultsConfig);

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct HedgeConfig {
    quantile: Option<f64>,
    after: Option<Span>,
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
        for (setting, span) in [
            ("timeout", self.timeout),
            ("attempt_timeout", self.attempt_timeout),
        ] {
            span.map_or(Ok(()), |span| ensure_span(setting, span.0))?;
        }
        ensure!(
            self.hedge
                .is_none_or(|hedge| hedge.quantile.is_none() || hedge.after.is_none()),
            "a hedge takes `quantile` or `after`, not both"
        );
        ensure!(
            self.breaker.slow_ratio.is_none() || self.breaker.slow_after.is_some(),
            "`slow_ratio` needs `slow_after`"
        );
        ensure_ratio("max_ejected", self.max_ejected.unwrap_or_default())?;
        self.breaker.settings().validate()?;
        self.failover(Failover::<AnyCall>::copying(|_| None))
            .validate()
    }

    fn failover<Req: Invocation + 'static>(&self, failover: Failover<Req>) -> Failover<Req> {
        let mut failover = set(
            set(failover, self.retries, Failover::retries),
            self.fork,
            Failover::fork,
        );
        if self.budget.is_some() || self.budget_reserve.is_some() {
            let Budget { ratio, reserve } = Budget::FOR_RETRIES;
            failover = failover.budget(
                Budget::ratio(self.budget.unwrap_or(ratio))
                    .reserve(self.budget_reserve.unwrap_or(reserve)),
            );
        }
        if !self.repeatable.is_empty() {
            let methods: Arc<[String]> = self.repeatable.clone().into();
            failover = failover.repeatable(move |call: &Req| {
                let fits = |name: &String| {
                    name.strip_suffix('*')
                        .map_or(name == call.method(), |start| {
                            call.method().starts_with(start)
                        })
                };
                methods.iter().any(fits)
            });
        }
        set(
            failover,
            self.hedge.map(HedgeConfig::settings),
            Failover::hedge,
        )
    }

    pub(super) fn configure<
        S: ProviderService<Req> + 'static,
        Req: Invocation + Send + 'static,
        C,
    >(
        &self,
        mut builder: Builder<S, Req, C>,
    ) -> Result<Builder<S, Req, C>, ConfigError> {
        builder = set(builder, self.timeout, |builder, timeout| {
            builder.timeout(timeout.0)
        });
        builder = set(builder, self.attempt_timeout, |builder, timeout| {
            builder.attempt_timeout(timeout.0)
        });
        builder = set(builder, self.max_ejected, Builder::max_ejected);
        if self.breaker != BreakerConfig::default() {
            builder = builder.breaker(
                self.breaker
                    .enabled
                    .unwrap_or(true)
                    .then(|| self.breaker.settings()),
            );
        }
        let failover = builder
            .take_failover()
            .map(|failover| self.failover(failover));
        ensure!(
            failover.is_some() || (self.retries.unwrap_or(0) == 0 && self.repeatable.is_empty()),
            "the configuration asks for further attempts, so call `failover` before `configure`"
        );
        Ok(set(builder, failover, Builder::failover))
    }
}

impl HedgeConfig {
    fn settings(self) -> Hedge {
        let hedge = (self.after.map(|delay| Hedge::after(delay.0)))
            .or(self.quantile.map(Hedge::at_quantile));
        set(
            hedge.unwrap_or_default(),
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
