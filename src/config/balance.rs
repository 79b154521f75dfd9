//! The `balance` section.

use std::sync::Arc;

use serde::Deserialize;

use super::set;
use super::value::{AnyCall, KeySource, Span, deserialize_checked, ensure_used};
use crate::balance::{
    ConsistentHash, LatencyAware, LeastActive, LoadBalance, RingLayout, RoundRobin, Sticky,
    WeightedRandom,
};
use crate::error::{ConfigError, ensure, ensure_span};
use crate::policy::CallPolicy;
use crate::route::Invocation;
use crate::tagged::Tagged;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(remote = "Self", default, deny_unknown_fields)]
pub(super) struct BalanceConfig {
    strategy: Option<Strategy>,
    sticky: bool,
    sample: Option<usize>,
    tolerance: Option<f32>,
    key: Option<KeySource>,
    virtual_nodes: Option<u32>,
    probes: Option<u32>,
    spill: bool,
    bounded_load: Option<f64>,
    pub(super) warm_up: Option<Span>,
}

deserialize_checked!(BalanceConfig);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Strategy {
    #[default]
    LatencyAware,
    ShortestResponse,
    LeastActive,
    WeightedRandom,
    RoundRobin,
    ConsistentHash,
    DubboHash,
}

impl BalanceConfig {
    fn check(&self) -> Result<(), ConfigError> {
        let strategy = self.strategy.unwrap_or_default();
        let hashes = matches!(strategy, Strategy::ConsistentHash | Strategy::DubboHash);
        let weighs_latency = strategy == Strategy::LatencyAware;
        ensure_used(
            "this strategy",
            &[
                (
                    "sample",
                    self.sample.is_some(),
                    weighs_latency || strategy == Strategy::LeastActive,
                ),
                ("tolerance", self.tolerance.is_some(), weighs_latency),
                ("key", self.key.is_some(), hashes),
                ("virtual_nodes", self.virtual_nodes.is_some(), hashes),
                ("probes", self.probes.is_some(), hashes),
                ("spill", self.spill, hashes),
                ("bounded_load", self.bounded_load.is_some(), hashes),
                ("sticky", self.sticky, !hashes),
            ],
        )?;
        ensure!(
            self.key.is_some() || strategy != Strategy::ConsistentHash,
            r#"consistent-hash needs a `key`, such as "header:x-user""#
        );
        (self.warm_up).map_or(Ok(()), |period| ensure_span("warm_up", period.0))?;
        self.strategy::<AnyCall>().validate()
    }

    fn strategy<Req: Invocation + 'static>(&self) -> Arc<dyn LoadBalance<Req>> {
        match self.strategy.unwrap_or_default() {
            Strategy::LatencyAware => {
                let sampled = set(LatencyAware::new(), self.sample, LatencyAware::sample);
                self.finish(set(sampled, self.tolerance, LatencyAware::tolerance))
            }
            Strategy::ShortestResponse => self.finish(LatencyAware::shortest_response()),
            Strategy::LeastActive => {
                self.finish(set(LeastActive::new(), self.sample, LeastActive::sample))
            }
            Strategy::WeightedRandom => self.finish(WeightedRandom::new()),
            Strategy::RoundRobin => self.finish(RoundRobin::new()),
            Strategy::ConsistentHash => self.hash(RingLayout::new()),
            Strategy::DubboHash => self.hash(RingLayout::dubbo()),
        }
    }

    fn finish<Req: 'static>(
        &self,
        strategy: impl LoadBalance<Req> + 'static,
    ) -> Arc<dyn LoadBalance<Req>> {
        if self.sticky {
            Arc::new(Sticky::new(strategy))
        } else {
            Arc::new(strategy)
        }
    }

    fn hash<Req: Invocation + 'static>(&self, layout: RingLayout) -> Arc<dyn LoadBalance<Req>> {
        let layout = set(
            set(layout, self.virtual_nodes, RingLayout::virtual_nodes),
            self.probes,
            RingLayout::probes,
        );
        let key = self.key.clone().unwrap_or(KeySource::Arguments(vec![0]));
        let hash = set(
            ConsistentHash::new(key.reader()).layout(layout),
            self.bounded_load,
            ConsistentHash::bounded_load,
        );
        Arc::new(if self.spill { hash.spill() } else { hash })
    }

    /// Gives `policy` the strategy, if the section says anything of one.
    pub(super) fn add_to<Req: Invocation + 'static>(&self, policy: &mut CallPolicy<Req>) {
        let settings = Self {
            warm_up: None,
            ..self.clone()
        };
        if settings != Self::default() {
            policy.balance = Some(Tagged::new(self.strategy()).made_from(settings));
        }
    }
}
