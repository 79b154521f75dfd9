//! Preferring some providers, and spilling to others as those give out.
//!
//! A call samples three of the preferred, and stays if any is fit. With a share `x` of them unfit,
//! `x³` of the calls spill: next to none for one bad provider, and all when none is left.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{ProviderSet, Route, Router};
use crate::provider::{Provider, Subset};
use crate::random::mix;

const SAMPLES: u64 = 3;

/// Whether a few draws from `subset` find a provider that `is_fit`.
pub(super) fn sample_finds(subset: &Subset, seed: u64, is_fit: impl Fn(usize) -> bool) -> bool {
    (0..SAMPLES)
        .filter_map(|sample| subset.draw(mix(seed, sample)))
        .any(is_fit)
}

/// The first class whose sample is fit, or else the first that has anybody fit.
fn first_fit<Req>(
    route: &Route<'_, Req>,
    mut classes: impl Iterator<Item = u64> + Clone,
    is_fit: impl Fn(usize) -> bool,
) -> Option<u64> {
    let (seed, is_fit) = (route.seed(), |index| {
        !route.has_tried(index) && is_fit(index)
    });
    (classes
        .clone()
        .find(|&class| sample_finds(&route.remaining_after(class), seed, is_fit)))
    .or_else(|| classes.find(|&class| route.remaining_after(class).iter().any(is_fit)))
}

/// Keeps calls in the client's own [zone](crate::Description::zone), and spills them to other
/// zones as local providers go down, are not ready, or run out of tokens.
#[derive(Clone, Debug)]
pub struct Zones {
    local: String,
}

const LOCAL: u64 = 0;
const REMOTE: u64 = 1;

impl Zones {
    /// Prefers the providers in the zone `local`.
    pub fn prefer(local: impl Into<String>) -> Self {
        Self {
            local: local.into(),
        }
    }
}

impl<Req> Router<Req> for Zones {
    fn route(&self, _: &Req, route: &mut Route<'_, Req>) {
        // With no room anywhere the call stays unrouted, and waits for whichever zone has some first.
        if let Some(class) = first_fit(route, LOCAL..=REMOTE, |index| route.has_room(index)) {
            route.apply(class);
        }
    }

    fn narrow(&self, class: u64, fleet: &[Provider], kept: &mut ProviderSet) {
        kept.retain(|index| (fleet[index].zone() == Some(&self.local)) == (class == LOCAL));
    }

    fn describe(&self, class: u64) -> String {
        let how = if class == LOCAL {
            "stay in"
        } else {
            "spill from"
        };
        format!("{how} zone {:?}", self.local)
    }
}

/// Keeps calls in the lowest [tier](crate::Description::tier), and spills them to the standbys as
/// its providers go down. A tier that is only busy keeps its calls.
#[derive(Clone, Debug, Default)]
pub struct Tiers {
    tiers: BTreeSet<u16>,
}

impl Tiers {
    /// The router, which has no settings.
    pub fn new() -> Self {
        Self::default()
    }
}

impl<Req> Router<Req> for Tiers {
    fn route(&self, _: &Req, route: &mut Route<'_, Req>) {
        let tiers = self.tiers.iter().map(|&tier| tier.into());
        if self.tiers.len() > 1
            && let Some(tier) = first_fit(route, tiers, |index| route.is_up(index))
        {
            route.apply(tier);
        }
    }

    fn narrow(&self, tier: u64, fleet: &[Provider], kept: &mut ProviderSet) {
        kept.retain(|index| u64::from(fleet[index].tier()) == tier);
    }

    fn prepare(&self, fleet: &[Provider]) -> Option<Arc<dyn Router<Req>>> {
        let tiers = fleet.iter().map(Provider::tier).collect();
        Some(Arc::new(Self { tiers }))
    }

    fn describe(&self, tier: u64) -> String {
        format!("tier {tier}")
    }
}
