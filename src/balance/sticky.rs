//! Staying with one provider until it fails.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex};

use super::{Candidates, LoadBalance, Pick};
use crate::error::ConfigError;
use crate::provider::Provider;
use crate::sync::Lock;

/// Past this many routes, all of them choose afresh.
const MAX_ROUTES: usize = 4096;

/// Sends every call to one provider, and waits for it when it is busy, until it fails a call or
/// goes down. The inner strategy then chooses another. Each routed set has its own.
pub struct Sticky<Req> {
    chooser: Arc<dyn LoadBalance<Req>>,
    favourites: Mutex<HashMap<u64, Favourite>>,
}

#[derive(Clone, Copy)]
struct Favourite {
    index: usize,
    id: u64,
    /// Its count of failures when it was chosen.
    failed: u64,
}

impl<Req> Sticky<Req> {
    /// Stays with whichever provider `chooser` picks.
    pub fn new(chooser: impl LoadBalance<Req> + 'static) -> Self {
        Self {
            chooser: Arc::new(chooser),
            favourites: Mutex::default(),
        }
    }
}

impl<Req: 'static> LoadBalance<Req> for Sticky<Req> {
    fn pick(&self, request: &Req, candidates: &Candidates<'_>) -> Option<Pick> {
        let (fleet, route) = (candidates.fleet(), candidates.subset().id());
        let mut favourites = self.favourites.locked();
        let choose = |candidates: &Candidates<'_>| self.chooser.pick(request, candidates);
        let pick = match favourites.get(&route) {
            Some(&Favourite { index, failed, .. }) if fleet[index].failed() != failed => {
                let others = |other| other != index && candidates.contains(other);
                choose(&Candidates {
                    filter: Some(&others),
                    ..*candidates
                })
                .or_else(|| choose(candidates))
            }
            Some(&Favourite { index, .. }) if candidates.contains(index) => {
                return Some(Pick::Only(index));
            }
            // It has done nothing wrong: this call is a hedge or a retry, and moves no other.
            Some(&Favourite { index, .. })
                if candidates.subset().contains(index) && fleet[index].is_up(candidates.now()) =>
            {
                return choose(candidates);
            }
            _ => choose(candidates),
        };
        let (Pick::Prefer(index) | Pick::Only(index)) = pick?;
        let provider = fleet.get(index)?;
        if favourites.len() >= MAX_ROUTES {
            favourites.clear();
        }
        let (id, failed) = (provider.id(), provider.failed());
        favourites.insert(route, Favourite { index, id, failed });
        Some(Pick::Only(index))
    }

    fn prepare(&self, fleet: &[Provider]) -> Option<Arc<dyn LoadBalance<Req>>> {
        let indexes: HashMap<_, _> = fleet.iter().map(Provider::id).zip(0..).collect();
        let mut favourites = self.favourites.locked().clone();
        favourites.retain(|_, favourite| {
            indexes
                .get(&favourite.id)
                .map(|&index| favourite.index = index)
                .is_some()
        });
        Some(Arc::new(Self {
            chooser: self
                .chooser
                .prepare(fleet)
                .unwrap_or_else(|| Arc::clone(&self.chooser)),
            favourites: Mutex::new(favourites),
        }))
    }

    fn validate(&self) -> Result<(), ConfigError> {
        self.chooser.validate()
    }

    fn uses_latency(&self) -> bool {
        self.chooser.uses_latency()
    }
}

impl<Req> fmt::Debug for Sticky<Req> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sticky").finish_non_exhaustive()
    }
}
