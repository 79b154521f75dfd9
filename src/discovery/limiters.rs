//! The running limiters of a snapshot, and how they follow a change of policy.
//!
//! A limit continues the count of one that was given for the same calls. Failing that, it continues
//! one that no other limit does, so that moving a limit or editing its methods grants nothing anew.

use std::sync::{Arc, OnceLock};

use crate::limit::{AnyQuota, LimiterSet, Part, Quota};
use crate::policy::{LimitGroups, Predecessors};
use crate::provider::{Description, Provider};
use crate::sync::contain;
use crate::time::Time;

/// One provider's limiters, by the groups of `limit_each`.
#[derive(Clone, Default)]
pub(crate) struct ProviderLimiters {
    /// The first group's, or those of the provider's own quota.
    pub(crate) default: LimiterSet,
    /// The overrides', each made when a call first needs it.
    overrides: Arc<[OnceLock<LimiterSet>]>,
    /// What they were made for. A provider that returns may have missed several policies.
    made_for: Option<(Arc<LimitGroups>, Option<AnyQuota>)>,
}

impl ProviderLimiters {
    #[inline]
    pub(crate) fn get(&self, group: usize, provider: &Provider, now: Time) -> &LimiterSet {
        match (group.checked_sub(1), &self.made_for) {
            (Some(place), Some((each, _))) => self.overrides[place]
                .get_or_init(|| LimiterSet::new(&each.groups[group].parts(), provider.name(), now)),
            _ => &self.default,
        }
    }
}

/// Migrates limiters to one policy's groups. It retunes running limiters, so it is used
/// only in a commit.
pub(super) struct Migration<'a> {
    groups: &'a Arc<LimitGroups>,
    parts: Vec<OnceLock<Vec<Part<'a>>>>,
    /// For the old groups last seen. Nearly all providers share them.
    predecessors: Option<(Arc<LimitGroups>, Vec<Predecessors>)>,
    now: Time,
}

impl<'a> Migration<'a> {
    pub(super) fn new(groups: &'a Arc<LimitGroups>, now: Time) -> Self {
        Self {
            groups,
            parts: groups.groups.iter().map(|_| OnceLock::new()).collect(),
            predecessors: None,
            now,
        }
    }

    /// The limiters of `limit_all`, after those that ran for the groups `old`.
    pub(super) fn of_cluster(&self, old: &LimitGroups, running: &[LimiterSet]) -> Vec<LimiterSet> {
        let from = self.groups.predecessors(old);
        let migrate = || {
            let old: Vec<_> = running.iter().map(Some).collect();
            let sets = self.follow(&old, &from, (self.parts(0), from[0].is_unchanged), "");
            let start = |group| LimiterSet::new(self.parts(group), "", self.now);
            let or_start = |(set, group): (Option<_>, _)| set.unwrap_or_else(|| start(group));
            sets.into_iter().zip(0..).map(or_start).collect()
        };
        // A quota that panics while it is retuned leaves the old limits in force.
        let keep = |from: &Predecessors| from.taken.iter().map(|&index| &running[index]).collect();
        contain(migrate).unwrap_or_else(|| from.iter().map(keep).collect())
    }

    pub(super) fn of_provider(
        &mut self,
        old: &ProviderLimiters,
        provider: &Description,
    ) -> ProviderLimiters {
        let (name, own) = (provider.name(), &provider.quota);
        let (was_each, was_own) = match &old.made_for {
            Some((each, was)) if Arc::ptr_eq(each, self.groups) && was == own => {
                return old.clone();
            }
            Some((each, was)) => (each, Some(was)),
            None => (self.groups, None),
        };
        (self.predecessors).take_if(|(known, _)| !Arc::ptr_eq(known, was_each));
        let found = || (Arc::clone(was_each), self.groups.predecessors(was_each));
        let known = self.predecessors.take().unwrap_or_else(found);
        let is_unchanged = was_own == Some(own) && (own.is_some() || known.1[0].is_unchanged);
        let own_parts = own.as_ref().map(Quota::parts);
        let parts = own_parts.as_deref().unwrap_or_else(|| self.parts(0));
        let overrides = old.overrides.iter().map(OnceLock::get);
        let running: Vec<_> = [Some(&old.default)].into_iter().chain(overrides).collect();
        let mut sets = (self.follow(&running, &known.1, (parts, is_unchanged), name)).into_iter();
        let limiters = ProviderLimiters {
            default: (sets.next().flatten())
                .unwrap_or_else(|| LimiterSet::new(parts, name, self.now)),
            overrides: sets
                .map(|set| set.map_or_else(OnceLock::new, OnceLock::from))
                .collect(),
            made_for: Some((Arc::clone(self.groups), own.clone())),
        };
        self.predecessors = Some(known);
        limiters
    }

    /// Each group's limiters, or `None` if it continues none of `old`. `first` has the parts of
    /// the first group, and whether they are unchanged.
    fn follow(
        &self,
        old: &[Option<&LimiterSet>],
        from: &[Predecessors],
        first: (&[Part<'_>], bool),
        name: &str,
    ) -> Vec<Option<LimiterSet>> {
        let changed_parts = |group: usize| match group {
            0 => (!first.1).then_some(first.0),
            _ => (!from[group].is_unchanged).then(|| self.parts(group)),
        };
        let (mut untaken, mut spare) = (old.to_vec(), LimiterSet::default());
        let take_over = |(group, from): (usize, &Predecessors)| {
            let taken = from
                .taken
                .iter()
                .filter_map(|&index| untaken.get_mut(index)?.take());
            let mut set: LimiterSet = taken.collect();
            if let Some(parts) = changed_parts(group) {
                set.give_unpaired(&mut spare, parts, self.now);
            }
            set
        };
        let sets: Vec<_> = from.iter().enumerate().map(take_over).collect();
        spare = untaken.into_iter().flatten().chain([&spare]).collect();
        let migrate = |(group, mut set): (usize, LimiterSet)| {
            let Some(parts) = changed_parts(group) else {
                return (!set.is_empty()).then_some(set);
            };
            if let Some(copied) = from[group].copied.filter(|_| set.is_empty()) {
                return Some((*old.get(copied)?)?.fork(parts, name, self.now));
            }
            set.take_missing(&mut spare, parts, self.now);
            (!set.is_empty()).then(|| set.migrate(parts, name, self.now))
        };
        sets.into_iter().enumerate().map(migrate).collect()
    }

    fn parts(&self, group: usize) -> &[Part<'a>] {
        self.parts[group].get_or_init(|| self.groups.groups[group].parts())
    }
}
