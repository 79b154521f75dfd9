//! A set of providers that routers can combine a word at a time.

use crate::provider::Provider;

/// Some of a fleet's providers, by index.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ProviderSet(Vec<u64>);

impl ProviderSet {
    /// The providers of `fleet` that pass `test`.
    pub fn of(fleet: &[Provider], test: impl FnMut(&Provider) -> bool) -> Self {
        Self::from_flags(fleet.iter().map(test))
    }

    pub(super) fn from_flags(flags: impl ExactSizeIterator<Item = bool>) -> Self {
        let mut words = vec![0; flags.len().div_ceil(64)];
        for (index, flag) in flags.enumerate() {
            words[index / 64] |= u64::from(flag) << (index % 64);
        }
        Self(words)
    }

    /// Whether it holds the provider at `index`.
    pub fn contains(&self, index: usize) -> bool {
        self.0
            .get(index / 64)
            .is_some_and(|word| word >> (index % 64) & 1 == 1)
    }

    /// Whether it holds none.
    pub fn is_empty(&self) -> bool {
        self.0.iter().all(|&word| word == 0)
    }

    /// Its indexes, in ascending order.
    pub fn iter(&self) -> impl Iterator<Item = usize> {
        (0..self.0.len() * 64).filter(|&index| self.contains(index))
    }

    /// Keeps the indexes that pass `test`.
    pub fn retain(&mut self, mut test: impl FnMut(usize) -> bool) {
        for index in 0..self.0.len() * 64 {
            if self.contains(index) && !test(index) {
                self.0[index / 64] &= !(1 << (index % 64));
            }
        }
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.0
            .iter()
            .zip(&other.0)
            .any(|(own, other)| own & other != 0)
    }

    /// Keeps only what `other` holds too, unless that would be nothing. Returns whether it did.
    pub fn prefer(&mut self, other: &Self) -> bool {
        let overlaps = self.overlaps(other);
        if overlaps {
            self.intersect(other);
        }
        overlaps
    }

    /// Removes what `other` holds.
    pub fn subtract(&mut self, other: &Self) {
        self.0
            .iter_mut()
            .zip(&other.0)
            .for_each(|(own, other)| *own &= !other);
    }

    /// Keeps only what `other` holds too.
    pub fn intersect(&mut self, other: &Self) {
        let others = other.0.iter().chain(std::iter::repeat(&0));
        self.0
            .iter_mut()
            .zip(others)
            .for_each(|(own, other)| *own &= other);
    }
}
