//! Turns any `Discover` into a stream of edits by name.

use std::collections::HashMap;
use std::fmt::Display;
use std::hash::Hash;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tower::discover::{Change, Discover};

use super::update::Edit;
use crate::provider::Description;

type Next<S> = Poll<Option<Result<Vec<Edit<S>>, String>>>;

type PollNext<S> = dyn FnMut(&mut Context<'_>) -> Next<S> + Send;

pub(crate) struct Source<S>(Box<PollNext<S>>);

impl<S> Source<S> {
    pub(crate) fn new<D>(
        discover: D,
        mut describe: impl FnMut(&D::Key, D::Service) -> Result<(Description, S), String>
        + Send
        + 'static,
    ) -> Self
    where
        D: Discover<Key: Hash + Send, Error: Display> + Send + 'static,
    {
        let mut discover = Box::pin(discover);
        let mut names = Names::default();
        Self(Box::new(move |cx| {
            let change = ready!(discover.as_mut().poll_discover(cx));
            Poll::Ready(
                change.map(|change| match change.map_err(|error| error.to_string())? {
                    Change::Insert(key, service) => {
                        let (description, service) = describe(&key, service)?;
                        description.validate().map_err(|error| error.to_string())?;
                        let renamed = names.insert(key, Arc::clone(&description.name));
                        let insert = Edit::Insert(description, service);
                        Ok(renamed
                            .map(Edit::Remove)
                            .into_iter()
                            .chain([insert])
                            .collect())
                    }
                    Change::Remove(key) => {
                        Ok(names.remove(&key).map(Edit::Remove).into_iter().collect())
                    }
                }),
            )
        }))
    }

    /// A source that gives the whole set each time. Providers that stay keep their services.
    #[cfg(feature = "dns")]
    pub(crate) fn of_lists(
        lists: impl futures_util::Stream<Item = Result<Vec<Description>, String>> + Send + 'static,
        connect: super::update::Connect<S>,
    ) -> Self
    where
        S: 'static,
    {
        let mut lists = Box::pin(lists);
        let edits = move |list| {
            super::Update::<S, ()>::new()
                .reconcile_by(list, Arc::clone(&connect))
                .edits
        };
        Self(Box::new(move |cx| {
            lists.as_mut().poll_next(cx).map_ok(&edits)
        }))
    }

    pub(super) fn poll_next(&mut self, cx: &mut Context<'_>) -> Next<S> {
        (self.0)(cx)
    }
}

/// Several keys can carry one name, as when a key includes a weight and its new form arrives
/// before its old one is removed. The provider stays while any of them does.
struct Names<K> {
    by_key: HashMap<K, Arc<str>>,
    keys_per_name: HashMap<Arc<str>, usize>,
}

impl<K> Default for Names<K> {
    fn default() -> Self {
        Self {
            by_key: HashMap::new(),
            keys_per_name: HashMap::new(),
        }
    }
}

impl<K: Hash + Eq> Names<K> {
    /// Returns the key's former name, if no key has that any more.
    fn insert(&mut self, key: K, name: Arc<str>) -> Option<Arc<str>> {
        *self.keys_per_name.entry(Arc::clone(&name)).or_default() += 1;
        let former = self.by_key.insert(key, name)?;
        self.release(former)
    }

    /// Returns the key's name, if no key has that any more.
    fn remove(&mut self, key: &K) -> Option<Arc<str>> {
        let name = self.by_key.remove(key)?;
        self.release(name)
    }

    fn release(&mut self, name: Arc<str>) -> Option<Arc<str>> {
        let keys = self.keys_per_name.get_mut(&name)?;
        *keys -= 1;
        (*keys == 0).then(|| {
            self.keys_per_name.remove(&name);
            name
        })
    }
}
