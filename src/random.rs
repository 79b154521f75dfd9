//! Randomness that costs no shared write, or that replays from a seed.

use std::cell::RefCell;
use std::hash::{BuildHasher, RandomState};

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::sync::{Lock, Mutex};

thread_local! {
    static THREAD: RefCell<SmallRng> =
        RefCell::new(SmallRng::seed_from_u64(RandomState::new().hash_one(0)));
}

#[derive(Debug, Default)]
pub(crate) struct Random(Option<Mutex<SmallRng>>);

impl Random {
    pub(crate) fn new(seed: Option<u64>) -> Self {
        Self(seed.map(|seed| Mutex::new(SmallRng::seed_from_u64(seed))))
    }

    #[inline]
    pub(crate) fn next(&self) -> u64 {
        match &self.0 {
            None => THREAD.with_borrow_mut(SmallRng::next_u64),
            Some(seeded) => next_seeded(seeded),
        }
    }
}

#[cold]
fn next_seeded(rng: &Mutex<SmallRng>) -> u64 {
    rng.locked().next_u64()
}

/// Maps 64 random bits onto `0..bound`.
#[inline]
pub(crate) fn below(bits: u64, bound: u64) -> u64 {
    ((u128::from(bits) * u128::from(bound)) >> 64) as u64
}

/// Folds two identifiers into one.
#[inline]
pub(crate) fn mix(first: u64, second: u64) -> u64 {
    // Two odd constants with well-mixed bits: from the golden ratio, and from π.
    let product =
        u128::from(first ^ 0x9e37_79b9_7f4a_7c15) * u128::from(second ^ 0x243f_6a88_85a3_08d3);
    let folded = (product >> 64) as u64 ^ product as u64;
    folded.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(32)
}
