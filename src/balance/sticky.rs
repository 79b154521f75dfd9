//! Sticky sessions, as in Dubbo: staying with one provider until it fails. It uses only the public API.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use super::{Candidates, LoadBalance, Pick};
use crate::error::ConfigError;
use crate::provider::Provider;
use crate::sync::{Lock, Mutex};

/// Past this many routes, all of them choose afresh.
const MAX_ROUTES: usize = 4096;

/// Sends every call to one provider, and waits for it when it is busy, until it fails a call or
/// goes down. The inner strategy then chooses another. Each routed set has its own.
pub struct Sticky<Req> {
    chooser: Arc<dyn LoadBalance<Req>>,
    choices: Mutex<HashMap<u64, Choice>>,
}

#[derive(Clone, Copy)]
struct Choice {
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
            choices: Mutex::default(),
        }
    }
}

impl<Req: 'static> LoadBalance<Req> for Sticky<Req> {
    fn pick(&self, request: &Req, candidates: &Candidates<'_>) -> Option<Pick> {
        let (fleet, route) = (candidates.fleet(), candidates.subset().id());
        let current = self.choices.locked().get(&route).copied();
        let choose = |candidates: &Candidates<'_>| self.chooser.pick(request, candidates);
        let pick = match current {
            Some(Choice { index, failed, .. }) if fleet[index].failed() != failed => {
                choose(&candidates.filter(&|other| other != index)).or_else(|| choose(candidates))
            }
            Some(Choice { index, .. }) if candidates.contains(index) => {
                return Some(Pick::Only(index));
            }
            // It has done nothing wrong: this call is a hedge or a retry, and moves no other.
            Some(Choice { index, .. })
                if candidates.subset().contains(index) && fleet[index].is_up(candidates.now()) =>
            {
                return choose(candidates);
            }
            _ => choose(candidates),
        };
        let index = pick?.index();
        let provider = fleet.get(index)?;
        let mut choices = self.choices.locked();
        if choices.len() >= MAX_ROUTES {
            choices.clear();
        }
        let (id, failed) = (provider.id(), provider.failed());
        choices.insert(route, Choice { index, id, failed });
        Some(Pick::Only(index))
    }

    fn prepare(&self, fleet: &[Provider]) -> Option<Arc<dyn LoadBalance<Req>>> {
        let indexes: HashMap<_, _> = fleet.iter().map(Provider::id).zip(0..).collect();
        let mut choices = self.choices.locked().clone();
        choices.retain(|_, choice| {
            indexes
                .get(&choice.id)
                .map(|&index| choice.index = index)
                .is_some()
        });
        Some(Arc::new(Self {
            chooser: self
                .chooser
                .prepare(fleet)
                .unwrap_or_else(|| Arc::clone(&self.chooser)),
            choices: Mutex::new(choices),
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
