//! Smooth weighted round robin, as in nginx and Dubbo: in each round every candidate gains its weight
//! in credit, and the one with the most is picked and loses the total.

mod weight_classes;

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use self::weight_classes::WeightClasses;
use super::{Candidates, LoadBalance, Pick};
use crate::provider::Provider;
use crate::sync::{Lock, Mutex};

/// Grouping by weight costs about as much as this many scans, so only one scan in as many tries to.
const SCANS_PER_GROUPING: u64 = 32;
/// Skipping those with no room may take this many looks. Then a pick draws from those with some.
const MAX_LOOKS: usize = 256;

/// Takes providers in turn, in proportion to weight and interleaved: weights 5, 1 and 1 give
/// `a a b a c a a`. It picks as Dubbo does.
///
/// A pick holds one lock. It looks at one provider of each weight and at those that are down or
/// warming up, or at all of them while routes overlap.
#[derive(Debug, Default)]
pub struct RoundRobin(Mutex<Credits>);

impl RoundRobin {
    /// The strategy, which has no settings.
    pub fn new() -> Self {
        Self::default()
    }
}

impl<Req> LoadBalance<Req> for RoundRobin {
    fn pick(&self, _: &Req, candidates: &Candidates<'_>) -> Option<Pick> {
        // The filter runs limiters, so it is applied outside the lock. A provider that fails it
        // loses its turn, as it would by being picked first.
        let (everyone, mut looks) = (candidates.unfiltered(), 0);
        while looks < MAX_LOOKS {
            let (index, contenders) = self.0.locked().next_turn(&everyone)?;
            if candidates.contains(index) {
                return Some(Pick::Prefer(index));
            }
            looks += contenders;
        }
        candidates.draw().map(Pick::Prefer)
    }

    fn prepare(&self, fleet: &[Provider]) -> Option<Arc<dyn LoadBalance<Req>>> {
        let credits = self.0.locked().credits();
        let account = |provider: &Provider| {
            let holder = (provider.id(), provider.weight());
            let credit = credits.get(&holder).copied().unwrap_or(0);
            Account {
                holder,
                credit,
                grouped_in: None,
            }
        };
        let accounts = fleet.iter().map(account).collect();
        Some(Arc::new(Self(Mutex::new(Credits {
            accounts,
            ..Credits::default()
        }))))
    }
}

#[derive(Debug, Default)]
struct Credits {
    /// In the order of the fleet.
    accounts: Vec<Account>,
    /// By subset. No provider is in two.
    classes: BTreeMap<u64, WeightClasses>,
    scans: u64,
}

#[derive(Debug)]
struct Account {
    /// The provider's id and weight. A change in either restarts the credit.
    holder: (u64, u32),
    /// Out of date while the provider is in a weight class.
    credit: i128,
    grouped_in: Option<u64>,
}

impl Credits {
    /// Whose turn it is, and how many providers were looked at.
    fn next_turn(&mut self, candidates: &Candidates<'_>) -> Option<(usize, usize)> {
        let subset = candidates.subset();
        // A wrapper that passes on `pick` but not `prepare` leaves no accounts.
        if self.accounts.len() != candidates.fleet().len() {
            return Some((candidates.draw()?, MAX_LOOKS));
        }
        if let Some(classes) = self.classes.get_mut(&subset.id()) {
            let (contenders, others) = classes.turn(&mut self.accounts, candidates);
            let indexes = contenders.iter().copied();
            let index = highest_credit(&mut self.accounts, indexes, others, candidates)?;
            return Some((index, contenders.len()));
        }
        for index in subset.iter() {
            if let Some(overlapping) = self.accounts[index].grouped_in {
                self.dissolve(overlapping);
            }
        }
        self.scans += 1;
        if self.scans.is_multiple_of(SCANS_PER_GROUPING) {
            let classes = WeightClasses::new(&mut self.accounts, candidates);
            self.classes
                .extend(classes.map(|classes| (subset.id(), classes)));
        }
        let index = highest_credit(&mut self.accounts, subset.iter(), 0, candidates)?;
        Some((index, subset.len()))
    }

    fn dissolve(&mut self, id: u64) {
        if let Some(classes) = self.classes.remove(&id) {
            classes.dissolve(&mut self.accounts);
        }
    }

    fn credits(&mut self) -> HashMap<(u64, u32), i128> {
        for classes in std::mem::take(&mut self.classes).into_values() {
            classes.dissolve(&mut self.accounts);
        }
        self.accounts
            .iter()
            .map(|account| (account.holder, account.credit))
            .collect()
    }
}

/// One round among `contenders`. Providers that cannot win it have earned `total` between them.
fn highest_credit(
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
    let (_, Reverse(highest_credit)) = contenders
        .filter(|&index| candidates.contains(index))
        .map(earn)
        .max()?;
    accounts[highest_credit].credit -= total;
    Some(highest_credit)
}
