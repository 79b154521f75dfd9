//! Preferring some providers, and spilling to others in order as those run out of room.

use std::collections::BTreeSet;
use std::ops::Deref;
use std::sync::Arc;

use super::spill_share::SpillShares;
use super::{ProviderSet, Route, Router};
use crate::provider::{Provider, Subset};
use crate::random::mix;

const SAMPLES: u64 = 3;
/// A larger class than this is sampled as many times, and not scanned, while a later one has room.
const MAX_LOOKS: usize = 256;

/// Whether a few draws from `subset` find a provider that `is_fit`.
pub(super) fn sample_finds(subset: &Subset, seed: u64, is_fit: impl Fn(usize) -> bool) -> bool {
    draws(subset, seed, SAMPLES).any(is_fit)
}

fn draws(subset: &Subset, seed: u64, count: u64) -> impl Iterator<Item = usize> {
    (0..count).filter_map(move |sample| subset.draw(mix(seed, sample)))
}

/// The first class in which a provider that the call has not tried has room. With none, the call
/// stays unrouted, and waits for whichever class has some first.
fn first_with_room<Req, Members: Deref<Target = Subset>>(
    route: &Route<'_, Req>,
    mut classes: impl Iterator<Item = u64> + Clone,
    members_of: impl Fn(u64) -> Members,
) -> Option<u64> {
    let (seed, is_fit) = (route.seed(), |index| {
        !route.has_tried(index) && route.has_room(index)
    });
    let seems_fit = |&class: &u64| match members_of(class) {
        small if small.len() <= MAX_LOOKS => {
            sample_finds(&small, seed, is_fit) || small.iter().any(is_fit)
        }
        large => draws(&large, seed, MAX_LOOKS as u64).any(is_fit),
    };
    let is_fit_after_all = |&class: &u64| {
        let members = members_of(class);
        members.len() > MAX_LOOKS && members.iter().any(is_fit)
    };
    (classes.clone().find(seems_fit)).or_else(|| classes.find(is_fit_after_all))
}

/// Keeps calls in the client's own [zone](crate::Description::zone). They spill to the other zones
/// when no local provider has room, and in part when load has made the local ones slower than those.
#[derive(Clone, Debug)]
pub struct Zones {
    local: String,
    shares: Arc<SpillShares>,
}

const LOCAL: u64 = 0;
const REMOTE: u64 = 1;

impl Zones {
    /// Prefers the providers in the zone `local`.
    pub fn prefer(local: impl Into<String>) -> Self {
        Self {
            local: local.into(),
            shares: Arc::default(),
        }
    }
}

impl<Req> Router<Req> for Zones {
    fn route(&self, _: &Req, route: &mut Route<'_, Req>) {
        let zones = [LOCAL, REMOTE].map(|class| route.remaining_after(class));
        let share = (self.shares).on_call(route.fleet(), [&zones[0], &zones[1]], route.now());
        let order = match (route.seed() as u32 as f32) < share * u32::MAX as f32 {
            true => [REMOTE, LOCAL],
            false => [LOCAL, REMOTE],
        };
        if let Some(class) =
            first_with_room(route, order.into_iter(), |class| &*zones[class as usize])
        {
            route.apply(class);
        }
    }

    fn narrow(&self, class: u64, fleet: &[Provider], kept: &mut ProviderSet) {
        kept.retain(|index| (fleet[index].zone() == Some(&self.local)) == (class == LOCAL));
    }

    fn prepare(&self, _: &[Provider]) -> Option<Arc<dyn Router<Req>>> {
        Some(Arc::new(Self {
            local: self.local.clone(),
            shares: Arc::new(self.shares.for_new_fleet()),
        }))
    }

    fn uses_latency(&self) -> bool {
        true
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

/// Keeps calls in the lowest [tier](crate::Description::tier) that has room. A standby gets a call
/// only when every provider before it is down, failing, not ready or out of tokens.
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
            && let Some(tier) = first_with_room(route, tiers, |tier| route.remaining_after(tier))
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
