//! Runs conditions. Each rule's providers are worked out when the fleet or the rules change.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::Condition;
use super::term::{Field, Term};
use crate::error::{ConfigError, ensure};
use crate::provider::Provider;
use crate::route::{Invocation, ProviderSet, Route, Router};

const MAX_RULES: usize = 10_000;

/// Applies [`Condition`]s in order, each to the providers that the ones before it kept.
#[derive(Clone, Debug, Default)]
pub struct Conditions {
    rules: Arc<[Condition]>,
    consumer: BTreeMap<String, String>,
    /// For each rule, the providers of `then` and of `otherwise`. A class is an index into this.
    targets: Vec<ProviderSet>,
}

impl Conditions {
    /// A router of up to 10,000 rules.
    pub fn new(rules: impl IntoIterator<Item = Condition>) -> Self {
        Self {
            rules: rules.into_iter().collect(),
            ..Self::default()
        }
    }

    /// The same, from rules in Dubbo's grammar.
    pub fn parse<'a>(rules: impl IntoIterator<Item = &'a str>) -> Result<Self, ConfigError> {
        Ok(Self::new(
            rules
                .into_iter()
                .map(str::parse)
                .collect::<Result<Vec<_>, _>>()?,
        ))
    }

    /// Sets one of this client's own parameters, such as `host`, `application` or `zone`.
    /// `when` sides read them, and `then` sides can refer to them as `$zone`.
    #[must_use]
    pub fn consumer(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.consumer.insert(key.into(), value.into());
        self
    }

    /// Whether `call` passes the `when` side of every rule.
    #[cfg(feature = "config")]
    pub(crate) fn all_hold_for(&self, call: &impl Invocation) -> bool {
        (self.rules.iter()).all(|rule| self.first_failing(rule, call).is_none())
    }

    fn own(&self, key: &str) -> Option<&str> {
        self.consumer.get(key).map(String::as_str)
    }

    #[inline]
    fn with_value<T>(
        &self,
        field: &Field,
        call: &impl Invocation,
        read: impl FnOnce(Option<&str>) -> T,
    ) -> T {
        let argument;
        read(match field {
            Field::Method => Some(call.method()),
            Field::Attachment(key) => call.attachment(key),
            Field::Param(key) => self.own(key),
            Field::Argument(index) => {
                argument = call.argument(*index);
                argument.as_deref()
            }
        })
    }

    #[inline]
    fn first_failing<'r>(&self, rule: &'r Condition, call: &impl Invocation) -> Option<&'r Term> {
        let holds = |term: &Term| self.with_value(&term.field, call, |value| term.holds(value));
        rule.when.iter().find(|term| !holds(term))
    }
}

impl<Req: Invocation> Router<Req> for Conditions {
    fn route(&self, request: &Req, route: &mut Route<'_, Req>) {
        for (class, rule) in (0..)
            .step_by(2)
            .zip(&*self.rules)
            .filter(|(_, rule)| rule.enabled)
        {
            if self.first_failing(rule, request).is_none() {
                route.apply(class);
            } else if rule.otherwise.is_some() {
                route.apply(class + 1);
            }
        }
    }

    fn narrow(&self, class: u64, _: &[Provider], kept: &mut ProviderSet) {
        let (rule, target) = (
            &self.rules[class as usize / 2],
            &self.targets[class as usize],
        );
        let blocks = rule.then.is_none() && class.is_multiple_of(2);
        if rule.force || blocks {
            kept.intersect(target);
        } else {
            kept.prefer(target);
        }
    }

    fn prepare(&self, fleet: &[Provider]) -> Option<Arc<dyn Router<Req>>> {
        let mut columns = HashMap::new();
        let mut target = |terms: &Option<Vec<Term>>| {
            let Some(terms) = terms else {
                return ProviderSet::default();
            };
            let mut passing = ProviderSet::from_flags(fleet.iter().map(|_| true));
            for term in terms {
                let key = term.field.to_string();
                let column = columns
                    .entry(key)
                    .or_insert_with_key(|key| Column::of(fleet, key));
                passing.intersect(&column.passing(&term.resolved(|name| self.own(name))));
            }
            passing
        };
        let targets = self
            .rules
            .iter()
            .flat_map(|rule| [&rule.then, &rule.otherwise])
            .map(&mut target)
            .collect();
        Some(Arc::new(Self {
            rules: Arc::clone(&self.rules),
            consumer: self.consumer.clone(),
            targets,
        }))
    }

    fn validate(&self) -> Result<(), ConfigError> {
        ensure!(
            self.rules.len() <= MAX_RULES,
            "there can be at most {MAX_RULES} conditions"
        );
        for rule in &*self.rules {
            let mut terms = rule.then.iter().chain(&rule.otherwise).flatten();
            ensure!(
                terms.all(|term| matches!(term.field, Field::Param(_))),
                "the condition `{rule}` must choose providers by their parameters"
            );
        }
        Ok(())
    }

    fn describe(&self, class: u64) -> String {
        let rule = &self.rules[class as usize / 2];
        format!(
            "condition `{rule}`{}",
            if rule.force { ", forced" } else { "" }
        )
    }

    fn describe_skipped(&self, request: &Req) -> Vec<String> {
        let reason = |rule: &Condition| match self.first_failing(rule, request) {
            _ if !rule.enabled => Some("it is disabled".to_owned()),
            Some(_) if rule.otherwise.is_some() => None,
            Some(term) if self.with_value(&term.field, request, |value| value.is_none()) => Some(
                format!("`{}` has no value, and even `!=` needs one", term.field),
            ),
            failing => failing.map(|term| format!("`{term}` does not hold")),
        };
        self.rules
            .iter()
            .filter_map(|rule| Some(format!("condition `{rule}`: {}", reason(rule)?)))
            .collect()
    }
}

/// Whether `provider` passes the `then` side of `rule`.
#[cfg(feature = "config")]
pub(crate) fn holds_for_provider(rule: &Condition, provider: &Provider) -> bool {
    let holds = |term: &Term| term.holds(value_of(provider, &term.field.to_string()));
    rule.then
        .as_ref()
        .is_some_and(|terms| terms.iter().all(holds))
}

fn value_of<'a>(provider: &'a Provider, key: &str) -> Option<&'a str> {
    match key {
        "address" => Some(provider.name()),
        "host" => Some(provider.host_and_port().0),
        "port" => provider.host_and_port().1,
        _ => provider.param(key),
    }
}

/// One key's values across the fleet. Few differ, so a term is tested once for each that does.
struct Column<'a> {
    distinct: Vec<Option<&'a str>>,
    places: Vec<usize>,
}

impl<'a> Column<'a> {
    fn of(fleet: &'a [Provider], key: &str) -> Self {
        let (mut distinct, mut known) = (Vec::new(), HashMap::new());
        let place = |provider| {
            *known
                .entry(value_of(provider, key))
                .or_insert_with_key(|&value| {
                    distinct.push(value);
                    distinct.len() - 1
                })
        };
        let places = fleet.iter().map(place).collect();
        Self { distinct, places }
    }

    fn passing(&self, term: &Term) -> ProviderSet {
        let holds: Vec<_> = self
            .distinct
            .iter()
            .map(|&value| term.holds(value))
            .collect();
        ProviderSet::from_flags(self.places.iter().map(|&place| holds[place]))
    }
}
