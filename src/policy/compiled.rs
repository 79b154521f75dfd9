//! The policy: all layers of rules, merged, checked and indexed for calls to read.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use super::call::CallPolicy;
use super::layers::Layers;
use super::limits::LimitGroups;
use super::method::MethodTable;
use super::resolved::{Matches, Resolved, Rule};
use super::rules::Rules;
use crate::balance::{LatencyAware, LoadBalance};
use crate::error::{ConfigError, ensure};
use crate::health::{Budget, HealthConfig, RetryBudget};
use crate::limit::{LimitKeys, RequestFn};
use crate::route::Router;
use crate::tagged::Tagged;

/// Each strategy may build a table of the whole fleet.
const MAX_STRATEGIES: usize = 64;

/// All that can change while a cluster runs, but the providers. It is immutable, apart from the
/// budgets and latency estimates that it shares with the policies before and after it.
pub(crate) struct Policy<Req> {
    defaults: Rule<Req>,
    /// Those by method, in the order of `methods`, and then those of `tests`.
    overrides: Vec<Rule<Req>>,
    methods: MethodTable<Req>,
    tests: Vec<RequestFn<Req, bool>>,
    pub(crate) keys: LimitKeys<Req>,
    pub(crate) limit_each: Arc<LimitGroups>,
    pub(crate) limit_all: Arc<LimitGroups>,
    /// The defaults' comes first.
    pub(crate) strategies: Vec<Tagged<dyn LoadBalance<Req>>>,
    pub(crate) routers: Vec<Tagged<dyn Router<Req>>>,
    pub(crate) health: HealthConfig,
    pub(crate) max_waiting: usize,
    pub(crate) warm_up: Option<Duration>,
    pub(crate) keep_last_list: Duration,
    /// A sentence for each setting that a higher layer hides.
    pub(crate) overridden: Vec<String>,
}

impl<Req: 'static> Policy<Req> {
    /// Checks and compiles `layers`. Each rule keeps the state of the `running` one of its name.
    /// It runs users' `validate` methods, and changes nothing.
    pub(crate) fn new(layers: &Layers<Req>, running: Option<&Self>) -> Result<Self, ConfigError> {
        let (rules, overridden) = layers.merged()?;
        Rules::<Req>::validate_counts(rules.methods.len(), rules.requests.len())?;
        let (defaults, cluster) = (&rules.defaults, &rules.cluster);
        let earlier = running.into_iter().flat_map(Self::rules);
        let earlier: HashMap<_, _> = earlier.map(|rule| (&*rule.label, rule)).collect();
        let default_strategy = || Tagged::new(Arc::new(LatencyAware::new()) as _);
        let mut strategies = vec![defaults.balance.clone().unwrap_or_else(default_strategy)];
        let mut limit_each = LimitGroups::new(&defaults.limit_each);
        let mut limit_all = LimitGroups::new(&defaults.limit_all);
        let mut overrides = Vec::new();
        for (label, settings) in rules.overrides() {
            let mut rule = Rule::start(&label, settings, earlier.get(&*label).copied());
            rule.groups = [
                limit_each.add(&settings.limit_each),
                limit_all.add(&settings.limit_all),
            ];
            rule.strategy = (settings.balance.as_ref()).map(|own| index_in(&mut strategies, own));
            ensure!(
                strategies.len() <= MAX_STRATEGIES,
                "there can be at most {MAX_STRATEGIES} different strategies"
            );
            overrides.push(rule);
        }
        let mut defaults = defaults.clone();
        defaults.budget.get_or_insert(Some(Budget::FOR_RETRIES));
        let defaults = Rule::start(
            &"the defaults".into(),
            &defaults,
            running.map(|p| &p.defaults),
        );
        let (names, named): (_, Vec<_>) = cluster.named_keys.items.iter().cloned().unzip();
        let readers = [&cluster.limit_key.items[..], &named].concat();
        let policy = Self {
            defaults,
            overrides,
            methods: MethodTable::new(rules.methods.keys(), rules.name_readers),
            tests: (rules.requests.iter().map(|(_, test, _)| test.clone())).collect(),
            keys: LimitKeys { readers, names },
            limit_each: Arc::new(limit_each),
            limit_all: Arc::new(limit_all),
            strategies,
            routers: cluster.routes.items.clone(),
            health: cluster.health(),
            max_waiting: cluster.bounds().max_waiting,
            warm_up: cluster.warm_up.flatten(),
            keep_last_list: cluster.keep_last_list.unwrap_or_default(),
            overridden,
        };
        policy.validate(running).map(|()| policy)
    }

    /// The checks of settings that may come from different layers.
    fn validate(&self, running: Option<&Self>) -> Result<(), ConfigError> {
        (self.limit_each).validate("limit_each", self.keys.unnamed())?;
        (self.limit_all).validate("limit_all", self.keys.unnamed())?;
        (self.routers.iter()).try_for_each(|router| router.validate())?;
        (self.strategies.iter()).try_for_each(|strategy| strategy.validate())?;
        let has_marks = (self.rules()).any(|rule| !rule.settings.repeatable.items.is_empty());
        // Taking marks away only makes calls safer, so a hedge that is running must not prevent it.
        let mut earlier = running.into_iter().flat_map(Self::rules);
        let was_parallel = earlier.any(|rule| rule.settings.runs_in_parallel());
        for Rule { settings, .. } in self.rules() {
            ensure!(
                settings.fork <= Some(1) || settings.hedge.flatten().is_none(),
                "a call can be forked or hedged, not both"
            );
            ensure!(
                has_marks || was_parallel || !settings.runs_in_parallel(),
                "hedging and forking run a call twice, so some calls must be marked repeatable"
            );
            let repeats = settings.retries > Some(0)
                || settings.runs_in_parallel()
                || settings.resend_refused == Some(true)
                || !settings.repeatable.items.is_empty();
            ensure!(
                !repeats
                    || settings.failover.is_some()
                    || self.defaults.settings.failover.is_some(),
                "further attempts need a copy of the request, so call `failover` on the builder first"
            );
        }
        Ok(())
    }
}

impl<Req> Policy<Req> {
    /// The rules that apply to `request`. `found` must be empty.
    #[inline]
    pub(crate) fn resolve<'a, 'f>(
        &'a self,
        request: &Req,
        found: &'f mut Matches<'a, Req>,
    ) -> Resolved<'f, Req> {
        if !self.overrides.is_empty() {
            self.find_overrides(request, found);
        }
        Resolved {
            defaults: &self.defaults,
            keys: &self.keys,
            overrides: found,
        }
    }

    fn find_overrides<'a>(&'a self, request: &Req, found: &mut Matches<'a, Req>) {
        (self.methods).matches(request, |index| found.push(&self.overrides[index]));
        for (rule, test) in self.overrides.iter().rev().zip(self.tests.iter().rev()) {
            if test(request) {
                found.push(rule);
            }
        }
    }

    fn rules(&self) -> impl Iterator<Item = &Rule<Req>> {
        self.overrides.iter().chain([&self.defaults])
    }
}

impl<Req> Rule<Req> {
    fn start(label: &Arc<str>, settings: &CallPolicy<Req>, running: Option<&Self>) -> Self {
        let budget = |budget, running: Option<&Option<RetryBudget>>| {
            RetryBudget::new(budget, running.and_then(Option::as_ref))
        };
        let (retries, hedge) = (settings.budget.flatten(), settings.hedge.flatten());
        Self {
            label: Arc::clone(label),
            settings: settings.clone(),
            strategy: None,
            groups: Default::default(),
            retry_budget: retries.map(|own| budget(own, running.map(|rule| &rule.retry_budget))),
            hedge_budget: hedge
                .map(|own| budget(own.budget, running.map(|rule| &rule.hedge_budget))),
            latency: running.map_or_else(Arc::default, |rule| Arc::clone(&rule.latency)),
        }
    }
}

fn index_in<T: Clone + PartialEq>(list: &mut Vec<T>, item: &T) -> usize {
    list.iter().position(|own| own == item).unwrap_or_else(|| {
        list.push(item.clone());
        list.len() - 1
    })
}
