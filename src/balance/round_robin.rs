//! Smooth weighted round robin.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use super::{Candidates, LoadBalance, Pick};
use crate::provider::Provider;
use crate::sync::Lock;

/// Takes providers in turn, in proportion to weight and interleaved: weights 5, 1 and 1 give
/// `a a b a c a a`. It picks as Dubbo does.
///
/// A pick takes O(providers), under one lock.
#[derive(Debug, Default)]
pub struct RoundRobin {
    accounts: Mutex<Vec<Account>>,
}

#[derive(Debug)]
struct Account {
    /// The provider's id and weight. A change in either restarts the credit.
    holder: (u64, u32),
    credit: i64,
}

impl RoundRobin {
    /// The strategy, which has no settings.
    pub fn new() -> Self {
        Self::default()
    }
}

impl<Req> LoadBalance<Req> for RoundRobin {
    fn pick(&self, _: &Req, candidates: &Candidates<'_>) -> Option<Pick> {
        let mut accounts = self.accounts.locked();
        let (mut richest, mut most, mut total) = (None, i64::MIN, 0);
        for index in candidates.iter() {
            let weight = candidates.effective_weight(index) as i64;
            let credit = &mut accounts.get_mut(index)?.credit;
            *credit = credit.saturating_add(weight);
            total += weight;
            if *credit > most {
                (richest, most) = (Some(index), *credit);
            }
        }
        accounts[richest?].credit = most.saturating_sub(total);
        richest.map(Pick::Prefer)
    }

    fn prepare(&self, fleet: &[Provider]) -> Option<Arc<dyn LoadBalance<Req>>> {
        let credits: HashMap<_, _> = (self
            .accounts
            .locked()
            .iter()
            .map(|account| (account.holder, account.credit)))
        .collect();
        let account = |provider: &Provider| {
            let holder = (provider.id(), provider.weight());
            let credit = credits.get(&holder).copied().unwrap_or(0);
            Account { holder, credit }
        };
        let accounts = Mutex::new(fleet.iter().map(account).collect());
        Some(Arc::new(Self { accounts }))
    }
}
