//! Changes to a running cluster.

use std::fmt;
use std::sync::Arc;

use super::change::{Change, Connect, Edit};
use crate::policy::{CallPolicy, Rules, call_setters, rule_setters};
use crate::provider::Description;

/// Changes that a [`Handle`](crate::Handle) applies together or not at all. No call is dropped,
/// what was spent stays spent, and providers keep their health and counters.
///
/// What an update sets lies over the builder's and the file's settings. It holds until it is reset,
/// or until the file or resolver changes that very value. Its limits and limit keys replace those
/// given for the same calls before, and its routes follow the others.
///
/// ```
/// use std::time::Duration;
/// use tower_cluster::Update;
///
/// let incident: Update<(), ()> = Update::new().timeout(Duration::from_secs(5)).set_weight("a", 0);
/// let all_clear: Update<(), ()> = Update::new().reset_settings().reset_provider("a");
/// ```
#[must_use = "an update does nothing until it is given to `Handle::apply`"]
pub struct Update<S, Req>(pub(crate) Change<S, Req>);

/// # Providers
impl<S, Req> Update<S, Req> {
    /// No changes yet.
    pub fn new() -> Self {
        Self(Change {
            is_from_handle: true,
            ..Change::from_source(Vec::new())
        })
    }

    /// Adds a provider. If its name is in use, replaces that one's service and description.
    pub fn insert(self, description: impl Into<Description>, service: S) -> Self {
        self.edit(Edit::insert(description.into(), service))
    }

    /// Removes a provider, if it is there. Its calls in flight finish.
    pub fn remove(self, name: &str) -> Self {
        self.edit(Edit::Remove(name.into()))
    }

    /// Replaces the whole set of providers.
    pub fn replace<D: Into<Description>>(
        mut self,
        providers: impl IntoIterator<Item = (D, S)>,
    ) -> Self {
        let providers = providers
            .into_iter()
            .map(|(d, service)| (d.into(), service));
        self.0.edits.extend(Edit::replace_all(providers));
        self
    }

    /// Replaces the whole set of providers, but keeps the services of those that stay.
    /// `connect` makes the others'.
    pub fn reconcile<D: Into<Description>>(
        mut self,
        providers: impl IntoIterator<Item = D>,
        connect: impl Fn(&Description) -> S + Send + Sync + 'static,
    ) -> Self {
        let providers = providers.into_iter().map(Into::into).collect();
        let connect: Connect<S> = Arc::new(move |provider| Ok(connect(provider)));
        self.0.edits.extend(Edit::reconcile(providers, &connect));
        self
    }

    /// Replaces the description of the provider with that name, and keeps its service.
    pub fn describe(self, description: Description) -> Self {
        self.edit(Edit::Describe(description))
    }

    /// Changes a provider's weight.
    pub fn set_weight(self, name: &str, weight: u32) -> Self {
        self.edit(Edit::SetWeight(name.into(), weight))
    }

    /// Declares a provider down, or takes that back.
    pub fn set_down(self, name: &str, down: bool) -> Self {
        self.edit(Edit::SetDown(name.into(), down))
    }

    /// Undoes all that updates have done to a provider, so that it is as the builder, file or
    /// resolver last gave it. One that only an update added is removed.
    ///
    /// Only a file or a resolver can make a service anew. Without one, [`insert`](Self::insert) a
    /// provider that was removed.
    pub fn reset_provider(self, name: &str) -> Self {
        self.edit(Edit::Reset(name.into()))
    }

    pub(crate) fn edit(mut self, edit: Edit<S>) -> Self {
        self.0.edits.push(edit);
        self
    }
}

/// # Settings
impl<S, Req> Update<S, Req> {
    call_setters!();
    rule_setters!();

    /// Drops every setting that earlier updates gave, so that the builder's and the file's hold again.
    pub fn reset_settings(mut self) -> Self {
        self.0.resets_rules = true;
        self
    }

    pub(crate) fn rules(&mut self) -> &mut Rules<Req> {
        self.0.rules.get_or_insert_default().rules()
    }

    fn call_policy(&mut self) -> &mut CallPolicy<Req> {
        self.rules().call_policy()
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
