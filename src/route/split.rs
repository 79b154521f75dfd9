//! A fixed share of the calls for each group of providers.

use std::fmt;
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::spill::sample_finds;
use super::{ProviderSet, ProviderTest, Route, Router};
use crate::error::{ConfigError, ensure};
use crate::key::{Key, KeyFn};
use crate::provider::Provider;
use crate::random::below;
use crate::tagged::Tagged;

/// Keeps a key's group unrelated to its place on a ring. Changing it would move users' keys.
const SEED: u64 = 1;

/// Divides calls between groups by weight, whatever the groups' sizes and load.
///
/// A provider that passes several groups' tests belongs to the one that the fewest pass, so a
/// catch-all can stand anywhere. A busy group keeps its calls; only while none of its providers is
/// up do they go to the other groups.
///
/// ```
/// use tower_cluster::route::Split;
///
/// let canary = Split::<()>::new()
///     .group(5, |provider| provider.param("track") == Some("canary"))
///     .group(95, |_| true);
/// ```
pub struct Split<Req> {
    groups: Vec<(u32, ProviderTest)>,
    key: Option<KeyFn<Req>>,
    /// Each group's providers, from the group that the fewest pass to the one that the most do.
    members: Vec<(u64, ProviderSet)>,
}

impl<Req> Split<Req> {
    /// No groups yet. Calls are divided at random.
    pub fn new() -> Self {
        Self {
            groups: Vec::new(),
            key: None,
            members: Vec::new(),
        }
    }

    /// Adds a group with its weight.
    #[must_use]
    pub fn group(
        mut self,
        weight: u32,
        test: impl Fn(&Provider) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.groups.push((weight, Arc::new(test)));
        self
    }

    /// Keeps each key in one group. Moving weight between two neighbouring groups moves keys only
    /// that way, so a growing canary keeps its users. Calls without a key are divided at random.
    #[must_use]
    pub fn stable_by(mut self, key: impl Fn(&Req) -> Key<'_> + Send + Sync + 'static) -> Self {
        self.key = Some(Tagged::new(Arc::new(key)));
        self
    }

    /// The group in which `bits` fall, among those that pass `test`.
    fn draw(&self, bits: u64, test: impl Fn(u64) -> bool) -> Option<u64> {
        let weights = (0..).zip(&self.groups).filter(|&(group, _)| test(group));
        let weights = weights.map(|(group, (weight, _))| (group, u64::from(*weight)));
        let mut left = below(bits, weights.clone().map(|(_, weight)| weight).sum());
        weights
            .into_iter()
            .find_map(|(group, weight)| match left.checked_sub(weight) {
                Some(rest) => {
                    left = rest;
                    None
                }
                None => Some(group),
            })
    }
}

impl<Req: 'static> Router<Req> for Split<Req> {
    fn route(&self, request: &Req, route: &mut Route<'_, Req>) {
        let hashed = self
            .key
            .as_ref()
            .and_then(|key| Some(xxh3_64_with_seed(key(request).bytes()?, SEED)));
        let bits = hashed.unwrap_or_else(|| route.seed());
        let is_up = |group| {
            let (members, is_up) = (route.remaining_after(group), |index| route.is_up(index));
            sample_finds(&members, bits, is_up) || members.iter().any(is_up)
        };
        let own = self.draw(bits, |_| true);
        if let Some(group) = own
            .filter(|&own| is_up(own))
            .or_else(|| self.draw(xxh3_64_with_seed(&bits.to_le_bytes(), SEED), is_up))
            .or(own)
        {
            route.apply(group);
        }
    }

    fn narrow(&self, group: u64, _: &[Provider], kept: &mut ProviderSet) {
        for (other, members) in &self.members {
            if *other == group {
                return kept.intersect(members);
            }
            kept.subtract(members);
        }
    }

    fn prepare(&self, fleet: &[Provider]) -> Option<Arc<dyn Router<Req>>> {
        let passing = |(_, test): &(u32, ProviderTest)| ProviderSet::of(fleet, &**test);
        let mut members: Vec<_> = (0..).zip(self.groups.iter().map(passing)).collect();
        members.sort_by_cached_key(|(_, members)| members.iter().count());
        Some(Arc::new(Self {
            members,
            ..self.clone()
        }))
    }

    fn validate(&self) -> Result<(), ConfigError> {
        ensure!(
            self.groups.iter().any(|(weight, _)| *weight > 0),
            "a split needs a group with a weight above 0"
        );
        Ok(())
    }

    fn describe(&self, group: u64) -> String {
        format!("split: group {} of {}", group + 1, self.groups.len())
    }

    fn describe_skipped(&self, _: &Req) -> Vec<String> {
        let empty = self
            .members
            .iter()
            .filter(|(_, members)| members.is_empty());
        empty
            .map(|&(group, _)| format!("{}: no provider passes its test", self.describe(group)))
            .collect()
    }
}

impl<Req> Clone for Split<Req> {
    fn clone(&self) -> Self {
        Self {
            groups: self.groups.clone(),
            key: self.key.clone(),
            members: self.members.clone(),
        }
    }
}

impl<Req> Default for Split<Req> {
    fn default() -> Self {
        Self::new()
    }
}

impl<Req> fmt::Debug for Split<Req> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list()
            .entries(self.groups.iter().map(|(weight, _)| weight))
            .finish()
    }
}
