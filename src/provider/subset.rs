//! A set of providers, with the table that draws from it by weight in O(1).

use std::any::Any;
use std::sync::{Mutex, OnceLock};

use super::Provider;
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
    warmest: Option<(Time, usize)>,
    /// When every member was last found out of tokens: until when, and the ward's count of changes.
    pub(crate) dry: Mutex<(Time, u64)>,
    attachment: OnceLock<Box<dyn Any + Send + Sync>>,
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
        let indexes = members.iter().map(|&index| index as usize);
        let warmest = indexes
            .map(|index| (fleet[index].vitals().warmth.warm_at(), index))
            .min();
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
            warmest,
            dry: Mutex::default(),
            attachment: OnceLock::new(),
        }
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

    /// The member that is furthest through its warm-up, unless that one has since started again.
    pub(crate) fn warmest(&self, fleet: &[Provider]) -> Option<usize> {
        let (warm_at, index) = self.warmest?;
        (fleet[index].vitals().warmth.warm_at() == warm_at).then_some(index)
    }

    /// A strategy's own table for this subset, made on first use and dropped with it.
    /// There is room for one; a table of a second type gets `None`.
    pub fn table<T: Any + Send + Sync>(&self, make: impl FnOnce() -> T) -> Option<&T> {
        self.attachment
            .get_or_init(|| Box::new(make()))
            .downcast_ref()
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
