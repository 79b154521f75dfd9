//! Follows a `tower::discover::Discover`, whose keys need not be the providers' names.

use std::collections::HashMap;
use std::fmt::Display;
use std::hash::Hash;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use tower::discover::{self, Discover};

use super::change::{Change, Edit, Source};

/// `insert` gives the name for a key and its service, and the edit that adds them.
pub(crate) fn follow_discover<D, S, Req>(
    discover: D,
    mut insert: impl FnMut(&D::Key, D::Service) -> (Arc<str>, Edit<S>) + Send + 'static,
) -> Source<S, Req>
where
    D: Discover<Key: Hash + Send, Error: Display> + Send + 'static,
{
    let (mut discover, mut names) = (Box::pin(discover), Names::default());
    let changes = stream::poll_fn(move |cx| discover.as_mut().poll_discover(cx));
    Box::pin(changes.map(move |change| {
        let (removed, inserted) = match change.map_err(|error| error.to_string())? {
            discover::Change::Insert(key, service) => {
                let (name, edit) = insert(&key, service);
                (names.insert(key, name), Some(edit))
            }
            discover::Change::Remove(key) => (names.remove(&key), None),
        };
        let edits = removed.map(Edit::Remove).into_iter().chain(inserted);
        Ok(Change::from_source(edits.collect()))
    }))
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
