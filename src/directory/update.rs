//! Changes to a running cluster.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use crate::balance::LoadBalance;
use crate::error::{ConfigError, ensure};
use crate::limit::{AnyQuota, Quota};
use crate::provider::Description;
use crate::route::Router;

/// Changes that a [`Handle`](crate::Handle) applies together or not at all. No call is dropped,
/// and providers keep their tokens, health and counters.
#[must_use = "an update does nothing until it is given to `Handle::apply`"]
pub struct Update<S, Req> {
    pub(crate) edits: Vec<Edit<S>>,
    pub(crate) balance: Option<Arc<dyn LoadBalance<Req>>>,
    pub(crate) clears_routers: bool,
    pub(crate) routers: Vec<Arc<dyn Router<Req>>>,
    pub(crate) limit_each: Option<Option<AnyQuota>>,
    pub(crate) limit_all: Option<Option<AnyQuota>>,
}

/// Makes a provider's service. A transport adds its switch to the description as it does.
pub(crate) type Connect<S> = Arc<dyn Fn(&mut Description) -> S + Send + Sync>;

pub(crate) enum Edit<S> {
    Insert(Description, S),
    /// Inserts a provider, with a new service only if it has none.
    Ensure(Vec<Description>, Connect<S>),
    Remove(Arc<str>),
    RemoveAllBut(HashSet<Arc<str>>),
    Describe(Description),
    Reweight(Arc<str>, u32),
    SetDown(Arc<str>, bool),
}

impl<S, Req> Update<S, Req> {
    /// No changes yet.
    pub fn new() -> Self {
        Self {
            edits: Vec::new(),
            balance: None,
            clears_routers: false,
            routers: Vec::new(),
            limit_each: None,
            limit_all: None,
        }
    }

    /// Adds a provider. If its name is in use, replaces that one's service and description.
    pub fn insert(self, description: impl Into<Description>, service: S) -> Self {
        self.edit(Edit::Insert(description.into(), service))
    }

    /// Removes a provider, if it is there. Its calls in flight finish.
    pub fn remove(self, name: &str) -> Self {
        self.edit(Edit::Remove(name.into()))
    }

    /// Replaces the whole set of providers.
    pub fn replace<D: Into<Description>>(
        self,
        providers: impl IntoIterator<Item = (D, S)>,
    ) -> Self {
        let providers: Vec<_> = providers
            .into_iter()
            .map(|(d, service)| (d.into(), service))
            .collect();
        let names = providers
            .iter()
            .map(|(description, _)| Arc::clone(&description.name));
        let cleared = self.edit(Edit::RemoveAllBut(names.collect()));
        (providers.into_iter()).fold(cleared, |update, (d, service)| update.insert(d, service))
    }

    /// Replaces the whole set of providers, but keeps the services of those that stay.
    /// `connect` makes the others'.
    pub fn reconcile<D: Into<Description>>(
        self,
        providers: impl IntoIterator<Item = D>,
        connect: impl Fn(&Description) -> S + Send + Sync + 'static,
    ) -> Self {
        let providers = providers.into_iter().map(Into::into).collect();
        self.reconcile_by(providers, Arc::new(move |description| connect(description)))
    }

    pub(crate) fn reconcile_by(self, providers: Vec<Description>, connect: Connect<S>) -> Self {
        let names = providers
            .iter()
            .map(|description| Arc::clone(&description.name));
        self.edit(Edit::RemoveAllBut(names.collect()))
            .edit(Edit::Ensure(providers, connect))
    }

    /// Replaces the description of the provider with that name, and keeps its service.
    pub fn describe(self, description: Description) -> Self {
        self.edit(Edit::Describe(description))
    }

    /// Changes a provider's weight.
    pub fn set_weight(self, name: &str, weight: u32) -> Self {
        self.edit(Edit::Reweight(name.into(), weight))
    }

    /// Declares a provider down, or takes that back.
    pub fn set_down(self, name: &str, down: bool) -> Self {
        self.edit(Edit::SetDown(name.into(), down))
    }

    /// Changes the strategy.
    pub fn balance(mut self, strategy: impl LoadBalance<Req> + 'static) -> Self {
        self.balance = Some(Arc::new(strategy));
        self
    }

    /// Adds a router after those that are running.
    pub fn route(mut self, router: impl Router<Req> + 'static) -> Self {
        self.routers.push(Arc::new(router));
        self
    }

    /// Removes every router. Follow it with [`route`](Self::route) to replace them.
    pub fn no_routes(mut self) -> Self {
        (self.clears_routers, self.routers) = (true, Vec::new());
        self
    }

    /// Changes the quota of each provider that has none of its own, with no free burst.
    /// Several in one update all apply.
    pub fn limit_each(mut self, quota: impl Quota) -> Self {
        let earlier = self.limit_each.flatten().into_iter();
        self.limit_each = Some(AnyQuota::all(earlier.chain([AnyQuota::new(quota)])));
        self
    }

    /// Changes the quota of the whole cluster, with no free burst. Several in one update all apply.
    pub fn limit_all(mut self, quota: impl Quota) -> Self {
        let earlier = self.limit_all.flatten().into_iter();
        self.limit_all = Some(AnyQuota::all(earlier.chain([AnyQuota::new(quota)])));
        self
    }

    /// Removes both of those quotas.
    pub fn no_limits(mut self) -> Self {
        (self.limit_each, self.limit_all) = (Some(None), Some(None));
        self
    }

    pub(crate) fn edit(mut self, edit: Edit<S>) -> Self {
        self.edits.push(edit);
        self
    }

    /// The checks that need no knowledge of the running cluster.
    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        let mut inserted = HashSet::new();
        for edit in &self.edits {
            for description in edit.descriptions() {
                description.validate()?;
                let name = &description.name;
                ensure!(
                    matches!(edit, Edit::Describe(_)) || inserted.insert(name),
                    "the provider {name:?} is listed twice"
                );
            }
        }
        for (setting, quota) in [
            ("limit_each", &self.limit_each),
            ("limit_all", &self.limit_all),
        ] {
            if let Some(Some(quota)) = quota {
                quota.validate().map_err(|error| error.within(setting))?;
            }
        }
        self.routers
            .iter()
            .try_for_each(|router| router.validate())?;
        self.balance
            .as_ref()
            .map_or(Ok(()), |strategy| strategy.validate())
    }
}

impl<S> Edit<S> {
    pub(super) fn descriptions(&self) -> &[Description] {
        match self {
            Self::Describe(description) => std::slice::from_ref(description),
            edit => edit.insertions(),
        }
    }

    pub(super) fn insertions(&self) -> &[Description] {
        match self {
            Self::Insert(description, _) => std::slice::from_ref(description),
            Self::Ensure(descriptions, _) => descriptions,
            _ => &[],
        }
    }
}

impl<S, Req> Default for Update<S, Req> {
    fn default() -> Self {
        Self::new()
    }
}

impl<S, Req> fmt::Debug for Update<S, Req> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Update").finish_non_exhaustive()
    }
}
