//! The one form that every change takes, whether it comes from a resolver or from the handle.

use std::collections::HashSet;
use std::sync::Arc;

use futures_util::stream::BoxStream;

use crate::error::{ConfigError, UpdateError, ensure};
use crate::policy::Rules;
use crate::provider::Description;
use crate::sync::{Lock, Mutex};

/// Makes a provider's service. A transport adds its switch to the description as it does.
pub(crate) type Connect<S> = Arc<dyn Fn(&mut Description) -> Result<S, ConfigError> + Send + Sync>;

/// Hears whether a change was committed.
pub(crate) type OnResult = Box<dyn FnOnce(Result<(), UpdateError>) + Send>;

/// A resolver or a `Discover`, as a stream of changes.
pub(crate) type Source<S, Req> = BoxStream<'static, Result<Change<S, Req>, String>>;

/// Edits and rules that apply together or not at all.
pub(crate) struct Change<S, Req> {
    pub(crate) is_from_handle: bool,
    pub(crate) edits: Vec<Edit<S>>,
    /// A source's replace its earlier ones. The handle's are laid over its earlier ones.
    pub(crate) rules: Option<Box<Rules<Req>>>,
    /// Whether the handle's earlier rules are dropped first.
    pub(crate) resets_rules: bool,
    pub(crate) on_result: Option<OnResult>,
}

pub(crate) enum Edit<S> {
    /// Adds a provider, or replaces its service.
    Insert(Description, NewService<S>),
    /// Adds or describes a provider, and connects only if it has no service.
    Ensure(Description, Connect<S>),
    Remove(Arc<str>),
    RemoveAllBut(HashSet<Arc<str>>),
    Describe(Description),
    SetWeight(Arc<str>, u32),
    SetDown(Arc<str>, bool),
    /// Undoes what the handle has done to a provider.
    Reset(Arc<str>),
}

/// A service on its way in. Drafts share it, since a change may be drafted again after another in
/// its batch is rejected; only the commit takes it.
pub(crate) struct NewService<S>(Arc<Mutex<Option<S>>>);

impl<S, Req> Change<S, Req> {
    pub(crate) fn from_source(edits: Vec<Edit<S>>) -> Self {
        Self {
            is_from_handle: false,
            edits,
            rules: None,
            resets_rules: false,
            on_result: None,
        }
    }

    /// The checks of its providers that need no knowledge of the running cluster.
    pub(super) fn validate(&self) -> Result<(), ConfigError> {
        let mut inserted = HashSet::new();
        for edit in &self.edits {
            if let Edit::Insert(new, _) | Edit::Ensure(new, _) | Edit::Describe(new) = edit {
                new.validate()?;
                ensure!(
                    matches!(edit, Edit::Describe(_)) || inserted.insert(&new.name),
                    "the provider {:?} is listed twice",
                    new.name
                );
            }
        }
        Ok(())
    }
}

impl<S> Edit<S> {
    pub(crate) fn insert(description: Description, service: S) -> Self {
        Self::Insert(description, NewService::new(service))
    }

    /// The edits that make `providers` the whole set, with new services.
    pub(crate) fn replace_all(providers: impl Iterator<Item = (Description, S)>) -> Vec<Self> {
        let (names, mut edits): (_, Vec<_>) = providers
            .map(|(new, service)| (Arc::clone(&new.name), Self::insert(new, service)))
            .unzip();
        edits.insert(0, Self::RemoveAllBut(names));
        edits
    }

    /// The edits that make `providers` the whole set. Those that stay keep their services.
    pub(crate) fn reconcile(providers: Vec<Description>, connect: &Connect<S>) -> Vec<Self> {
        let names = providers.iter().map(|new| Arc::clone(&new.name)).collect();
        let ensure = (providers.into_iter()).map(|new| Self::Ensure(new, Arc::clone(connect)));
        [Self::RemoveAllBut(names)]
            .into_iter()
            .chain(ensure)
            .collect()
    }
}

impl<S> NewService<S> {
    pub(super) fn new(service: S) -> Self {
        Self(Arc::new(Mutex::new(Some(service))))
    }

    pub(super) fn take(&self) -> Option<S> {
        self.0.locked().take()
    }
}

impl<S> Clone for NewService<S> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}
