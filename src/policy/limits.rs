//! Which calls share which limiters, and which running limiters a new policy continues.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use smallvec::SmallVec;

use super::setting::List;
use crate::error::{ConfigError, ensure};
use crate::limit::{AnyQuota, Part, Quota, ensure_keys};
use crate::time::Time;

/// Each provider keeps a place for each group's limiters, used or not.
const MAX_GROUPS: usize = 1024;

/// The labels of the overrides that share a limit. It is empty for a default limit.
type Owners = Arc<[Arc<str>]>;

/// Whose a limit is.
#[derive(Clone, Copy)]
pub(crate) enum LimitKind {
    /// Each provider's.
    Each,
    /// The whole cluster's.
    All,
}

/// A limit, and the calls that it was given for.
#[derive(Clone, PartialEq)]
pub(crate) struct OwnedQuota {
    pub(super) owners: Owners,
    quota: AnyQuota,
}

impl From<AnyQuota> for OwnedQuota {
    fn from(quota: AnyQuota) -> Self {
        let owners = Owners::default();
        Self { owners, quota }
    }
}

/// The limits that one set of calls shares.
pub(crate) struct LimitGroup {
    owners: Owners,
    pub(crate) quotas: Vec<AnyQuota>,
    /// Calls that this group blocks wait under this scope, and so hold up no other method.
    pub(crate) scope: u64,
}

/// The groups of `limit_each`, or those of `limit_all`. The first is the defaults', even if empty.
pub(crate) struct LimitGroups {
    pub(crate) groups: Vec<LimitGroup>,
    by_owner: HashMap<Arc<str>, SmallVec<[usize; 1]>>,
}

/// The running groups whose counts a new group continues.
#[derive(Clone, Default)]
pub(crate) struct Predecessors {
    /// Those whose limiters it takes over. There are several if overrides were merged.
    pub(crate) taken: SmallVec<[usize; 1]>,
    /// One that another group has taken, because an override was split.
    pub(crate) copied: Option<usize>,
    pub(crate) is_unchanged: bool,
}

impl LimitGroups {
    pub(super) fn new(defaults: &List<OwnedQuota>) -> Self {
        let group = LimitGroup {
            owners: Owners::default(),
            quotas: quotas(&defaults.items),
            scope: 0,
        };
        Self {
            groups: vec![group],
            by_owner: HashMap::new(),
        }
    }

    /// The indexes of the groups that hold an override's limits.
    pub(super) fn add(&mut self, limits: &List<OwnedQuota>) -> Vec<usize> {
        let runs = limits
            .items
            .chunk_by(|a, b| Arc::ptr_eq(&a.owners, &b.owners));
        runs.map(|run| self.find_or_add(&run[0].owners, quotas(run)))
            .collect()
    }

    fn find_or_add(&mut self, owners: &Owners, quotas: Vec<AnyQuota>) -> usize {
        let is_same = |&index: &usize| {
            let group = &self.groups[index];
            Arc::ptr_eq(&group.owners, owners) && group.quotas == quotas
        };
        if let Some(index) = self.sharing(&owners[..1]).find(is_same) {
            return index;
        }
        for owner in &**owners {
            (self.by_owner.entry(Arc::clone(owner)).or_default()).push(self.groups.len());
        }
        self.groups.push(LimitGroup {
            scope: BuildHasherDefault::<DefaultHasher>::new().hash_one(owners) | 1,
            owners: Arc::clone(owners),
            quotas,
        });
        self.groups.len() - 1
    }

    /// The groups that have any of these owners.
    fn sharing(&self, owners: &[Arc<str>]) -> impl Iterator<Item = usize> {
        let lists = owners.iter().filter_map(|owner| self.by_owner.get(owner));
        lists.flatten().copied()
    }

    /// Checks each quota, and makes a limiter of it, so that committing cannot fail.
    pub(super) fn validate(&self, setter: &str, keys: usize) -> Result<(), ConfigError> {
        ensure!(
            self.groups.len() <= MAX_GROUPS + 1,
            "at most {MAX_GROUPS} overrides can have a {setter}"
        );
        for group in &self.groups {
            let place =
                (group.owners.first()).map_or(setter.into(), |of| format!("{of}: {setter}"));
            let check = |quota| Self::validate_quota(quota, keys);
            (group.quotas.iter().try_for_each(check)).map_err(|error| error.within(place))?;
        }
        Ok(())
    }

    pub(crate) fn validate_quota(quota: &AnyQuota, keys: usize) -> Result<(), ConfigError> {
        quota.validate()?;
        drop(quota.limiter("", Time::ZERO));
        ensure_keys(quota.keys(), keys, "limit_key")
    }

    /// For each group, the one in `old` with the same owners, or else those that share an owner.
    pub(crate) fn predecessors(&self, old: &Self) -> Vec<Predecessors> {
        let mut is_taken = vec![false; old.groups.len()];
        let mut found = vec![Predecessors::default(); self.groups.len()];
        for (group, found) in self.groups.iter().zip(&mut found) {
            let is_same =
                |&index: &usize| !is_taken[index] && old.groups[index].owners == group.owners;
            let same = match group.owners.get(..1) {
                Some(first) => old.sharing(first).find(is_same),
                None => Some(0),
            };
            if let Some(index) = same {
                is_taken[index] = true;
                found.taken.push(index);
                found.is_unchanged = old.groups[index].quotas == group.quotas;
            }
        }
        let unmatched = self.groups.iter().zip(&mut found);
        for (group, found) in unmatched.filter(|(_, found)| found.taken.is_empty()) {
            for index in old.sharing(&group.owners) {
                match std::mem::replace(&mut is_taken[index], true) {
                    false => found.taken.push(index),
                    true => found.copied = Some(index),
                }
            }
        }
        found
    }
}

impl LimitGroup {
    pub(crate) fn parts(&self) -> Vec<Part<'_>> {
        self.quotas.iter().flat_map(Quota::parts).collect()
    }
}

fn quotas(owned: &[OwnedQuota]) -> Vec<AnyQuota> {
    owned.iter().map(|owned| owned.quota.clone()).collect()
}
