//! One layer of settings: defaults, overrides, and what holds for the whole cluster.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::call::CallPolicy;
use super::method::{MethodPattern, NameReaders, name_readers};
use super::setters::{call_setters, rule_setters};
use super::setting::{List, settings};
use crate::error::{ConfigError, ensure, ensure_span};
use crate::health::{Breaker, HealthConfig};
use crate::key::KeyFn;
use crate::limit::RequestFn;
use crate::queue::Bounds;
use crate::route::{Invocation, Router};
use crate::tagged::Tagged;

const MAX_METHOD_OVERRIDES: usize = 10_000;
/// Every call runs every test.
const MAX_REQUEST_OVERRIDES: usize = 256;

/// Settings that a [`Resolver`](crate::discovery::Resolver) gives along with providers. They have
/// the same setters as the [`Builder`](crate::Builder), and lie over its settings as a file's do.
#[must_use]
pub struct Rules<Req> {
    pub(crate) defaults: CallPolicy<Req>,
    pub(crate) cluster: ClusterSettings<Req>,
    /// An override of several methods is entered once for each, so that layers merge by pattern.
    pub(super) methods: BTreeMap<MethodPattern, CallPolicy<Req>>,
    pub(super) name_readers: Option<NameReaders<Req>>,
    /// The one that wins comes first.
    pub(super) requests: Vec<RequestOverride<Req>>,
}

pub(super) type RequestOverride<Req> = (Arc<str>, RequestFn<Req, bool>, CallPolicy<Req>);

/// The settings that are the same for every call.
pub(crate) struct ClusterSettings<Req> {
    pub(crate) routes: List<Tagged<dyn Router<Req>>>,
    pub(crate) limit_key: List<KeyFn<Req>>,
    /// The keys that a file's limits count by, each with its name.
    pub(crate) named_keys: List<(u64, KeyFn<Req>)>,
    pub(crate) max_waiting: Option<usize>,
    pub(crate) breaker: Option<Option<Breaker>>,
    pub(crate) max_ejected: Option<f64>,
    pub(crate) warm_up: Option<Option<Duration>>,
    pub(crate) keep_last_list: Option<Duration>,
}

settings!(ClusterSettings {
    routes,
    limit_key,
    named_keys,
    max_waiting,
    breaker,
    max_ejected,
    warm_up,
    keep_last_list,
});

impl<Req> Rules<Req> {
    /// Nothing set yet.
    pub fn new() -> Self {
        Self::default()
    }

    call_setters!();
    rule_setters!();

    pub(crate) fn call_policy(&mut self) -> &mut CallPolicy<Req> {
        self.defaults.call_policy()
    }

    pub(crate) fn rules(&mut self) -> &mut Self {
        self.call_policy();
        self
    }

    pub(crate) fn add_method_override(
        &mut self,
        patterns: impl IntoIterator<Item = impl AsRef<str>>,
        mut policy: CallPolicy<Req>,
    ) where
        Req: Invocation,
    {
        self.name_readers = Some(name_readers());
        let added = MethodPattern::parse_all::<Req>(patterns).and_then(|mut patterns| {
            ensure!(!patterns.is_empty(), "an override needs a method");
            patterns.sort();
            patterns.dedup();
            policy.own_limits(patterns.iter().map(method_label).collect());
            for pattern in patterns {
                let label = method_label(&pattern);
                let earlier = self.methods.insert(pattern, policy.clone());
                ensure!(earlier.is_none(), "{label} has two overrides");
            }
            Ok(())
        });
        self.defaults.fail(added.err());
    }

    pub(crate) fn add_request_override(
        &mut self,
        name: &str,
        test: RequestFn<Req, bool>,
        mut policy: CallPolicy<Req>,
    ) {
        let label: Arc<str> = format!("the test {name:?}").into();
        let twice = (self.request(&label)).map(|_| format!("{label} has two overrides"));
        self.defaults.fail(twice.map(ConfigError::new));
        policy.own_limits([Arc::clone(&label)].into());
        self.requests.push((label, test, policy));
    }

    fn request(&self, label: &str) -> Option<&CallPolicy<Req>> {
        let found = self.requests.iter().find(|(own, ..)| &**own == label);
        found.map(|(.., policy)| policy)
    }

    /// Each override, with the words that name it in messages: those by method, then the others.
    pub(super) fn overrides(&self) -> impl Iterator<Item = (Arc<str>, &CallPolicy<Req>)> {
        let methods = self.methods.iter();
        let requests = self.requests.iter();
        (methods.map(|(pattern, policy)| (method_label(pattern), policy)))
            .chain(requests.map(|(label, _, policy)| (Arc::clone(label), policy)))
    }

    pub(crate) fn validate_counts(methods: usize, tests: usize) -> Result<(), ConfigError> {
        ensure!(
            methods <= MAX_METHOD_OVERRIDES && tests <= MAX_REQUEST_OVERRIDES,
            "there can be at most {MAX_METHOD_OVERRIDES} overrides by method, and {MAX_REQUEST_OVERRIDES} by a test"
        );
        Ok(())
    }

    /// The checks that need no other layer.
    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        self.defaults.validate()?;
        for (label, policy) in self.overrides() {
            policy.validate().map_err(|error| error.within(label))?;
        }
        self.cluster.validate()
    }

    /// Lays `upper` over this, and returns the names of the settings that it hid.
    pub(crate) fn overlay(&mut self, upper: &Self) -> Vec<String> {
        self.defaults.fail(upper.defaults.error.clone());
        let mut hidden = self.defaults.overlay(&upper.defaults);
        hidden.extend(self.cluster.overlay(&upper.cluster));
        let mut hidden: Vec<_> = hidden.into_iter().map(str::to_owned).collect();
        let mut overlay = |label: &str, own: &mut CallPolicy<Req>, upper| {
            let names = own.overlay(upper).into_iter();
            hidden.extend(names.map(|name| format!("{name} for {label}")));
        };
        for (pattern, policy) in &upper.methods {
            let own = self.methods.entry(pattern.clone()).or_default();
            overlay(&method_label(pattern), own, policy);
        }
        for (label, test, policy) in upper.requests.iter().rev() {
            let place = self.requests.iter().position(|(own, ..)| own == label);
            let mut own = place.map_or_else(CallPolicy::new, |at| self.requests.remove(at).2);
            overlay(label, &mut own, policy);
            (self.requests).insert(0, (Arc::clone(label), test.clone(), own));
        }
        self.name_readers = self.name_readers.or(upper.name_readers);
        hidden
    }

    /// Stops hiding each setting that a lower layer has changed from `old` to `new`.
    pub(super) fn give_way(&mut self, old: &Self, new: &Self) {
        self.defaults.give_way(&old.defaults, &new.defaults);
        self.cluster.give_way(&old.cluster, &new.cluster);
        let none = &CallPolicy::new();
        for (pattern, own) in &mut self.methods {
            let [old, new] = [old, new].map(|rules| rules.methods.get(pattern).unwrap_or(none));
            own.give_way(old, new);
        }
        for (label, _, own) in &mut self.requests {
            let [old, new] = [old, new].map(|rules| rules.request(label).unwrap_or(none));
            own.give_way(old, new);
        }
    }

    /// Makes the limits and keys that this gives replace those below it, and not add to them.
    pub(super) fn replace_limits(&mut self) {
        let requests = self.requests.iter_mut().map(|(.., policy)| policy);
        for policy in (self.methods.values_mut().chain(requests)).chain([&mut self.defaults]) {
            policy.limit_each.replace_if_given();
            policy.limit_all.replace_if_given();
        }
        self.cluster.limit_key.replace_if_given();
    }
}

fn method_label(pattern: &MethodPattern) -> Arc<str> {
    format!("the method \"{pattern}\"").into()
}

impl<Req> CallPolicy<Req> {
    fn own_limits(&mut self, owners: Arc<[Arc<str>]>) {
        for quota in (self.limit_each.items.iter_mut()).chain(&mut self.limit_all.items) {
            quota.owners = Arc::clone(&owners);
        }
    }
}

impl<Req> ClusterSettings<Req> {
    pub(super) fn health(&self) -> HealthConfig {
        let default = HealthConfig::default();
        HealthConfig {
            breaker: self.breaker.unwrap_or(default.breaker),
            max_ejected: self.max_ejected.unwrap_or(default.max_ejected),
            ..default
        }
    }

    pub(super) fn bounds(&self) -> Bounds {
        let default = Bounds::default();
        Bounds {
            max_waiting: self.max_waiting.unwrap_or(default.max_waiting),
            ..default
        }
    }

    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        let grace = self.keep_last_list.filter(|grace| !grace.is_zero());
        grace.map_or(Ok(()), |span| ensure_span("keep_last_list", span))?;
        (self.warm_up.flatten()).map_or(Ok(()), |span| ensure_span("warm_up", span))?;
        self.bounds().validate()?;
        self.health().validate()
    }
}

impl<Req> Default for Rules<Req> {
    fn default() -> Self {
        Self {
            defaults: CallPolicy::default(),
            cluster: ClusterSettings::default(),
            methods: BTreeMap::new(),
            name_readers: None,
            requests: Vec::new(),
        }
    }
}

impl<Req> Clone for Rules<Req> {
    fn clone(&self) -> Self {
        Self {
            defaults: self.defaults.clone(),
            cluster: self.cluster.clone(),
            methods: self.methods.clone(),
            name_readers: self.name_readers,
            requests: self.requests.clone(),
        }
    }
}

impl<Req> fmt::Debug for Rules<Req> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rules")
            .field("defaults", &self.defaults)
            .finish_non_exhaustive()
    }
}
