//! The `overrides` list: settings for some methods, or for the calls that pass a condition.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Deserializer};

use super::balance::BalanceConfig;
use super::faults::FaultsConfig;
use super::limits::LimitsConfig;
use super::quota::Context;
use super::value::{Method, deserialize_checked, deserialize_list, ensure_used};
use crate::error::{ConfigError, ensure};
use crate::policy::{CallPolicy, Rules};
use crate::route::{Condition, Conditions, Invocation};
use crate::tagged::Tagged;

#[derive(Clone, Default, PartialEq)]
pub(super) struct OverrideList(pub(super) Vec<Override>);

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(remote = "Self", default, deny_unknown_fields)]
pub(super) struct Override {
    methods: Vec<Method>,
    when: Option<When>,
    balance: BalanceConfig,
    pub(super) limits: LimitsConfig,
    faults: FaultsConfig,
}

deserialize_checked!(Override);

/// The `when` side of a condition, by itself.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(try_from = "String")]
struct When(String, Condition);

impl TryFrom<String> for When {
    type Error = ConfigError;

    fn try_from(terms: String) -> Result<Self, ConfigError> {
        ensure!(
            !terms.contains("=>") && !terms.trim().is_empty(),
            r#"`when` takes plain terms such as "attachments[x-bulk] = true", not {terms:?}"#
        );
        let condition: Condition = format!("{terms} =>").parse()?;
        ensure!(
            condition.reads_only_the_call() && !terms.contains(['"', '\'']),
            "`when` tests `method`, `arguments[0]` or `attachments[a-header]` against values with no quotes, not {terms:?}"
        );
        // As printed, so that spacing does not tell two tests apart.
        let printed = condition.to_string();
        let name = printed.split(" =>").next().unwrap_or_default();
        Ok(Self(name.to_owned(), condition))
    }
}

impl Override {
    fn check(&self) -> Result<(), ConfigError> {
        ensure!(
            self.methods.is_empty() != self.when.is_none(),
            "an override takes either `methods` or `when`"
        );
        let (limits, faults) = (&self.limits, &self.faults);
        ensure_used(
            "an override, since it holds for the whole cluster",
            &[
                ("balance.warm_up", self.balance.warm_up.is_some(), false),
                ("limits.sentinel", limits.sentinel.is_some(), false),
                ("limits.max_waiting", limits.max_waiting.is_some(), false),
                ("faults.breaker", faults.breaker().is_some(), false),
                (
                    "faults.service_config",
                    faults.service_config.is_some(),
                    false,
                ),
                ("faults.max_ejected", faults.max_ejected.is_some(), false),
            ],
        )
    }

    /// Every method pattern in it, as written.
    pub(super) fn methods(&self) -> impl Iterator<Item = &str> {
        (self.methods.iter().map(|method| &*method.0)).chain(self.faults.methods())
    }

    pub(super) fn add_to<Req: Invocation + 'static>(
        &self,
        rules: &mut Rules<Req>,
        context: &Context,
        defaults: &FaultsConfig,
    ) {
        let mut policy = CallPolicy::new();
        self.balance.add_to(&mut policy);
        self.limits.add_to(&mut policy, context);
        self.faults.with_budget_of(defaults).add_to(&mut policy);
        let Some(When(name, condition)) = &self.when else {
            return rules.add_method_override(self.methods.iter().map(|method| &method.0), policy);
        };
        let conditions = Conditions::new([condition.clone()]);
        let test = Arc::new(move |call: &Req| conditions.all_hold_for(call));
        rules.add_request_override(name, Tagged::new(test), policy);
    }
}

impl<'de> Deserialize<'de> for OverrideList {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (mut methods, mut tests) = (BTreeSet::new(), BTreeSet::new());
        let check = |entry: &Override| {
            for method in entry
                .methods
                .iter()
                .map(|method| &method.1)
                .collect::<BTreeSet<_>>()
            {
                let is_new = methods.insert(method.clone());
                ensure!(is_new, "the method \"{method}\" has two overrides");
            }
            if let Some(When(name, _)) = &entry.when {
                ensure!(
                    tests.insert(name.clone()),
                    "the test {name:?} has two overrides"
                );
            }
            Rules::<()>::validate_counts(methods.len(), tests.len())
        };
        deserialize_list(deserializer, "a list of overrides", check).map(Self)
    }
}
