//! The turns of a large subset, without a scan.
//!
//! Providers of one weight earn alike, so they keep their order, and only the richest can win.
//! One that goes down is noticed when it gets to the front, and earns until then.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};

use super::Account;
use crate::balance::Candidates;
use crate::provider::WARM;

/// With fewer providers for each weight, a scan is quicker.
const MEMBERS_PER_WEIGHT: usize = 16;

#[derive(Debug)]
pub(super) struct Rota {
    /// Sorted by weight.
    queues: Vec<Queue>,
    /// Those in no queue: the last round's contenders, and any that are down or warming up.
    loose: Vec<usize>,
}

#[derive(Debug)]
struct Queue {
    /// In the units of [`Candidates::effective_weight`].
    weight: u64,
    /// What a provider would have earned by being here from the start.
    earned: i128,
    /// Each one's credit less `earned`, and its index.
    members: BinaryHeap<(i128, Reverse<usize>)>,
}

impl Rota {
    /// A rota of the candidates' subset, if that would repay it.
    pub(super) fn enlist(accounts: &mut [Account], candidates: &Candidates<'_>) -> Option<Self> {
        let subset = candidates.subset();
        let (room, mut weights) = (subset.len() / MEMBERS_PER_WEIGHT, BTreeSet::new());
        // Before the set allocates, since a small fleet comes here again and again.
        if room == 0 {
            return None;
        }
        for index in subset.iter() {
            weights.insert(full_weight(&accounts[index]));
            if weights.len() > room {
                return None;
            }
        }
        for index in subset.iter() {
            accounts[index].rota = Some(subset.id());
        }
        let queue = |weight| Queue {
            weight,
            earned: 0,
            members: BinaryHeap::new(),
        };
        Some(Self {
            queues: weights.into_iter().map(queue).collect(),
            loose: subset.iter().collect(),
        })
    }

    /// Who could win the next round, with their accounts up to date, and what the others earn in it.
    pub(super) fn turn(
        &mut self,
        accounts: &mut [Account],
        candidates: &Candidates<'_>,
    ) -> (&[usize], i128) {
        let is_steady = |index, weight| {
            candidates.admits(index) && candidates.effective_weight(index) == weight
        };
        self.loose.retain(|&index| {
            let weight = full_weight(&accounts[index]);
            let stays = !is_steady(index, weight);
            if !stays {
                let place = self.queues.partition_point(|queue| queue.weight < weight);
                let queue = &mut self.queues[place];
                queue
                    .members
                    .push((accounts[index].credit - queue.earned, Reverse(index)));
            }
            stays
        });
        let mut others = 0;
        for queue in &mut self.queues {
            while let Some((credit, Reverse(index))) = queue.members.pop() {
                accounts[index].credit = credit + queue.earned;
                self.loose.push(index);
                if is_steady(index, queue.weight) {
                    break;
                }
            }
            queue.earned += i128::from(queue.weight);
            others += i128::from(queue.weight) * queue.members.len() as i128;
        }
        (&self.loose, others)
    }

    /// Brings every account up to date, and lets go of it.
    pub(super) fn disband(self, accounts: &mut [Account]) {
        for index in self.loose {
            accounts[index].rota = None;
        }
        for Queue {
            earned, members, ..
        } in self.queues
        {
            for (credit, Reverse(index)) in members {
                (accounts[index].credit, accounts[index].rota) = (credit + earned, None);
            }
        }
    }
}

fn full_weight(account: &Account) -> u64 {
    u64::from(account.holder.1) * u64::from(WARM)
}
