//! Smooth weighted round robin: every candidate earns its weight, and the richest pays the total.

mod rota;

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use self::rota::Rota;
use super::{Candidates, LoadBalance, Pick};
use crate::provider::Provider;
use crate::sync::Lock;

/// Making a rota costs about as much as this many scans, so only one scan in as many tries to.
const SCANS_PER_ROTA: u64 = 32;
/// Skipping those with no room may take this many looks. Then a pick draws from those with some.
const MAX_LOOKS: usize = 256;

/// Takes providers in turn, in proportion to weight and interleaved: weights 5, 1 and 1 give
/// `a a b a c a a`. It picks as Dubbo does.
///
/// A pick holds one lock. It looks at one provider of each weight and at those that are down or
/// warming up, or at all of them while routes overlap.
#[derive(Debug, Default)]
pub struct RoundRobin(Mutex<Ledger>);

impl RoundRobin {
    /// The strategy, which has no settings.
    pub fn new() -> Self {
        Self::default()
    }
}

impl<Req> LoadBalance<Req> for RoundRobin {
    fn pick(&self, _: &Req, candidates: &Candidates<'_>) -> Option<Pick> {
        self.0.locked().pick(candidates).map(Pick::Prefer)
    }

    fn prepare(&self, fleet: &[Provider]) -> Option<Arc<dyn LoadBalance<Req>>> {
        let credits = self.0.locked().credits();
        let account = |provider: &Provider| {
            let holder = (provider.id(), provider.weight());
            let credit = credits.get(&holder).copied().unwrap_or(0);
            Account {
                holder,
                credit,
                rota: None,
            }
        };
        let accounts = fleet.iter().map(account).collect();
        Some(Arc::new(Self(Mutex::new(Ledger {
            accounts,
            rotas: BTreeMap::new(),
        }))))
    }
}

#[derive(Debug, Default)]
struct Ledger {
    /// In the order of the fleet.
    accounts: Vec<Account>,
    /// By subset. No provider is in two.
    rotas: BTreeMap<u64, Rota>,
}

#[derive(Debug)]
struct Account {
    /// The provider's id and weight. A change in either restarts the credit.
    holder: (u64, u32),
    /// Out of date while a rota has the provider in a queue.
    credit: i128,
    rota: Option<u64>,
}

impl Ledger {
    fn pick(&mut self, candidates: &Candidates<'_>) -> Option<usize> {
        let subset = candidates.subset();
        // A wrapper that passes on `pick` but not `prepare` leaves no accounts.
        if self.accounts.len() != candidates.fleet().len() {
            return None;
        }
        if let Some(rota) = self.rotas.get_mut(&subset.id()) {
            // One that cannot take this call loses its turn, as it would by being picked first.
            let everyone = &Candidates {
                filter: None,
                ..*candidates
            };
            let mut looks = 0;
            let mut turns = std::iter::from_fn(|| {
                let (contenders, others) =
                    (looks < MAX_LOOKS).then(|| rota.turn(&mut self.accounts, everyone))?;
                looks += contenders.len();
                richest(
                    &mut self.accounts,
                    contenders.iter().copied(),
                    others,
                    everyone,
                )
            });
            return turns
                .find(|&index| candidates.admits(index))
                .or_else(|| candidates.draw());
        }
        for index in subset.iter() {
            if let Some(overlapping) = self.accounts[index].rota {
                self.disband(overlapping);
            }
        }
        if candidates.random().is_multiple_of(SCANS_PER_ROTA) {
            let rota = Rota::enlist(&mut self.accounts, candidates);
            self.rotas.extend(rota.map(|rota| (subset.id(), rota)));
        }
        richest(&mut self.accounts, subset.iter(), 0, candidates)
    }

    fn disband(&mut self, id: u64) {
        if let Some(rota) = self.rotas.remove(&id) {
            rota.disband(&mut self.accounts);
        }
    }

    fn credits(&mut self) -> HashMap<(u64, u32), i128> {
        for rota in std::mem::take(&mut self.rotas).into_values() {
            rota.disband(&mut self.accounts);
        }
        self.accounts
            .iter()
            .map(|account| (account.holder, account.credit))
            .collect()
    }
}

/// One round among `contenders`. Providers that cannot win it have earned `total` between them.
fn richest(
    accounts: &mut [Account],
    contenders: impl Iterator<Item = usize>,
    mut total: i128,
    candidates: &Candidates<'_>,
) -> Option<usize> {
    let earn = |index: usize| {
        let weight = i128::from(candidates.effective_weight(index));
        total += weight;
        accounts[index].credit += weight;
        (accounts[index].credit, Reverse(index))
    };
    let (_, Reverse(richest)) = contenders
        .filter(|&index| candidates.admits(index))
        .map(earn)
        .max()?;
    accounts[richest].credit -= total;
    Some(richest)
}
