//! The running limiters of a snapshot, and how they follow a change of policy.

use std::sync::{Arc, OnceLock};

use crate::limit::{AnyQuota, LimiterSet, Part, Quota};
use crate::policy::{LimitGroups, Predecessor};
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
    predecessors: Option<(Arc<LimitGroups>, Vec<Option<Predecessor>>)>,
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
        let predecessors = self.groups.predecessors(old).into_iter().enumerate();
        let follow = |(group, from): (usize, Option<Predecessor>)| {
            let migrated = contain(|| match from {
                Some(from) => self.follow(group, from, &running[from.index], ""),
                None => LimiterSet::new(self.parts(group), "", self.now),
            });
            // A quota that panics while it is retuned leaves the old limit in force.
            (migrated.or_else(|| Some(running[from?.index].clone()))).unwrap_or_default()
        };
        predecessors.map(follow).collect()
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
        let is_unchanged = was_own == Some(own)
            && (own.is_some() || known.1[0].is_some_and(|defaults| defaults.is_unchanged));
        let default = match own {
            _ if is_unchanged => old.default.clone(),
            Some(own) => old.default.migrate(&own.parts(), name, self.now),
            None => old.default.migrate(self.parts(0), name, self.now),
        };
        let follow = |(group, from): (usize, &Option<Predecessor>)| {
            let running = old.overrides.get((*from)?.index - 1)?.get()?;
            Some(self.follow(group, (*from)?, running, name))
        };
        let overrides = known.1.iter().enumerate().skip(1).map(follow);
        let overrides = overrides.map(|set| set.map_or_else(OnceLock::new, OnceLock::from));
        let limiters = ProviderLimiters {
            default,
            overrides: overrides.collect(),
            made_for: Some((Arc::clone(self.groups), own.clone())),
        };
        self.predecessors = Some(known);
        limiters
    }

    fn follow(&self, group: usize, from: Predecessor, old: &LimiterSet, name: &str) -> LimiterSet {
        match from {
            _ if from.is_taken => old.fork(self.parts(group), name, self.now),
            _ if from.is_unchanged => old.clone(),
            _ => old.migrate(self.parts(group), name, self.now),
        }
    }

    fn parts(&self, group: usize) -> &[Part<'a>] {
        self.parts[group].get_or_init(|| self.groups.groups[group].parts())
    }
}
