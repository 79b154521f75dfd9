//! A set of providers, with the alias table (Walker's method, as Vose builds it) that draws from it by
//! weight in O(1).

use std::any::Any;
use std::sync::OnceLock;

use super::record::Provider;
use crate::time::Time;

/// The providers that routing allows for a call, as indexes into the fleet.
#[derive(Debug)]
pub struct Subset {
    id: u64,
    members: Box<[u32]>,
    bits: Box<[u64]>,
    columns: Box<[Column]>,
    weight: u64,
    /// The member that was furthest through its warm-up, and when that was to end.
    warmest: OnceLock<Option<(Time, usize)>>,
    tables: OnceLock<Box<Table>>,
}

/// One strategy's table for a subset, in a list that only grows and so needs no lock.
#[derive(Debug)]
struct Table {
    strategy: usize,
    table: Box<dyn Any + Send + Sync>,
    next: OnceLock<Box<Table>>,
}

/// One column of an alias table: a draw lands in a column, then takes one of its two providers.
#[derive(Clone, Copy, Debug)]
struct Column {
    threshold: u32,
    choices: [u32; 2],
}

impl Subset {
    /// `members` are in ascending order, and all have weight.
    pub(crate) fn new(id: u64, fleet: &[Provider], members: impl Iterator<Item = usize>) -> Self {
        let members: Box<[u32]> = members.map(|index| index as u32).collect();
        let mut bits = vec![0; fleet.len().div_ceil(64)].into_boxed_slice();
        for &index in &members {
            bits[index as usize / 64] |= 1 << (index % 64);
        }
        let weight = members
            .iter()
            .map(|&index| u64::from(fleet[index as usize].weight()))
            .sum();
        Self {
            id,
            columns: alias_table(fleet, &members, weight),
            weight,
            members,
            bits,
            warmest: OnceLock::new(),
            tables: OnceLock::new(),
        }
    }

    /// Every provider that has weight.
    pub(crate) fn of_weighted(fleet: &[Provider]) -> Self {
        let weighted = (0..fleet.len()).filter(|&index| fleet[index].weight() > 0);
        Self::new(0, fleet, weighted)
    }

    /// The same for every call that is routed the same way, even after the fleet changes.
    #[inline]
    pub fn id(&self) -> u64 {
        self.id
    }

    /// How many providers it holds.
    #[inline]
    pub fn len(&self) -> usize {
        self.members.len()
    }

    /// The sum of its providers' weights.
    #[inline]
    pub fn weight(&self) -> u64 {
        self.weight
    }

    /// Whether it holds none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    /// Whether it holds the provider at `index`.
    #[inline]
    pub fn contains(&self, index: usize) -> bool {
        (self.bits.get(index / 64)).is_some_and(|word| word >> (index % 64) & 1 == 1)
    }

    /// Its indexes, in ascending order.
    #[inline]
    pub fn iter(&self) -> impl ExactSizeIterator<Item = usize> + Clone {
        self.members.iter().map(|&index| index as usize)
    }

    #[inline]
    pub(crate) fn members(&self) -> &[u32] {
        &self.members
    }

    /// The member that is furthest through its warm-up, unless that one has since started again.
    pub(crate) fn warmest(&self, fleet: &[Provider]) -> Option<usize> {
        let warm_at = |index: usize| (fleet[index].state.slow_start.warm_at(), index);
        let warmest = (*self.warmest.get_or_init(|| self.iter().map(warm_at).min()))?;
        (warm_at(warmest.1) == warmest).then_some(warmest.1)
    }

    pub(crate) fn table<T: Any + Send + Sync>(&self, strategy: usize, make: impl Fn() -> T) -> &T {
        let mut place = &self.tables;
        loop {
            let entry = place.get_or_init(|| {
                Box::new(Table {
                    strategy,
                    table: Box::new(make()),
                    next: OnceLock::new(),
                })
            });
            match entry.table.downcast_ref() {
                Some(table) if entry.strategy == strategy => return table,
                _ => place = &entry.next,
            }
        }
    }

    /// Turns 64 random bits into a member, by weight; `None` if there are none.
    #[inline]
    pub fn draw(&self, bits: u64) -> Option<usize> {
        let column = self
            .columns
            .get((((bits >> 32) * self.columns.len() as u64) >> 32) as usize)?;
        Some(column.choices[usize::from(bits as u32 >= column.threshold)] as usize)
    }
}

/// Vose's method, in integers: top up each light column from a heavy one.
fn alias_table(fleet: &[Provider], members: &[u32], height: u64) -> Box<[Column]> {
    let weight = |index: u32| u64::from(fleet[index as usize].weight());

    let scaled = members
        .iter()
        .map(|&index| (index, weight(index) * members.len() as u64));
    let (mut light, mut heavy): (Vec<_>, Vec<_>) = scaled.partition(|&(_, mass)| mass < height);
    let mut columns = Vec::with_capacity(members.len());
    while let Some((donor, mut mass)) = heavy.pop() {
        while mass >= height
            && let Some((index, own)) = light.pop()
        {
            let threshold = ((u128::from(own) << 32) / u128::from(height)) as u32;
            columns.push(Column {
                threshold,
                choices: [index, donor],
            });
            mass -= height - own;
        }
        if mass < height {
            light.push((donor, mass));
        } else {
            columns.push(Column {
                threshold: 0,
                choices: [donor; 2],
            });
        }
    }
    columns.into()
}
