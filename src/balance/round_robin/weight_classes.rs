//! Round robin over a large subset without a scan: one heap for each distinct weight.
//!
//! Providers of one weight gain credit alike, so they keep their order, and only the top of each heap
//! can win. One that goes down is noticed when it gets to the top, and gains credit until then.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};

use super::Account;
use crate::balance::Candidates;
use crate::provider::WARM;

/// With fewer providers for each weight, a scan is quicker.
const MEMBERS_PER_WEIGHT: usize = 16;

#[derive(Debug)]
pub(super) struct WeightClasses {
    /// Sorted by weight.
    classes: Vec<Class>,
    /// Those in no class: the last round's contenders, and any that are down or warming up.
    loose: Vec<usize>,
}

#[derive(Debug)]
struct Class {
    /// In the units of [`Candidates::effective_weight`].
    weight: u64,
    /// What a provider would have earned by being here from the start.
    earned: i128,
    /// Each one's credit less `earned`, and its index.
    members: BinaryHeap<(i128, Reverse<usize>)>,
}

impl WeightClasses {
    /// The classes of the candidates' subset, if that would repay it.
    pub(super) fn new(accounts: &mut [Account], candidates: &Candidates<'_>) -> Option<Self> {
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
            accounts[index].grouped_in = Some(subset.id());
        }
        let class = |weight| Class {
            weight,
            earned: 0,
            members: BinaryHeap::new(),
        };
        Some(Self {
            classes: weights.into_iter().map(class).collect(),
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
            candidates.contains(index) && candidates.effective_weight(index) == weight
        };
        self.loose.retain(|&index| {
            let weight = full_weight(&accounts[index]);
            let stays = !is_steady(index, weight);
            if !stays {
                let place = self.classes.partition_point(|class| class.weight < weight);
                let class = &mut self.classes[place];
                class
                    .members
                    .push((accounts[index].credit - class.earned, Reverse(index)));
            }
            stays
        });
        let mut others = 0;
        for class in &mut self.classes {
            while let Some((credit, Reverse(index))) = class.members.pop() {
                accounts[index].credit = credit + class.earned;
                self.loose.push(index);
                if is_steady(index, class.weight) {
                    break;
                }
            }
            class.earned += i128::from(class.weight);
            others += i128::from(class.weight) * class.members.len() as i128;
        }
        (&self.loose, others)
    }

    /// Brings every account up to date, and lets go of it.
    pub(super) fn dissolve(self, accounts: &mut [Account]) {
        for index in self.loose {
            accounts[index].grouped_in = None;
        }
        for Class {
            earned, members, ..
        } in self.classes
        {
            for (credit, Reverse(index)) in members {
                (accounts[index].credit, accounts[index].grouped_in) = (credit + earned, None);
            }
        }
    }
}

fn full_weight(account: &Account) -> u64 {
    u64::from(account.holder.1) * u64::from(WARM)
}
