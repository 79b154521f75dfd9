//! One lock's worth of keys: finding a key's state, and making room for a new one.

use std::collections::btree_map::{BTreeMap, Entry};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use hashbrown::HashTable;

use crate::limit::algorithm::{Algorithm, Locked};
use crate::limit::ask::{Ask, Denial, Wait};
use crate::limit::combine::set::LimiterSet;
use crate::limit::combine::stack::AnyQuota;
use crate::limit::grant::Grant;
use crate::limit::limiter::{Balance, LimitStatus, Limiter};
use crate::limit::quota::Quota;
use crate::time::Time;

/// A fruitless sweep is repeated only after this share of the shard's keys in new arrivals, or
/// this long for each key, so that a flood costs O(1) a call.
const SWEEP_SHARE: usize = 16;
const SWEEP_NANOS_PER_KEY: u64 = 4_000;

/// A key's hash. At 128 seeded bits, collisions can be ignored.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Digest(u64, u64);

impl Digest {
    #[inline]
    pub(super) fn of(key: &[u8], seed: u64) -> Self {
        xxhash_rust::xxh3::xxh3_128_with_seed(key, seed).into()
    }

    /// `shards` is a power of two.
    #[inline]
    pub(super) fn shard(self, shards: usize) -> usize {
        self.1 as usize & (shards - 1)
    }

    #[inline]
    pub(super) fn hash(self) -> u64 {
        self.0
    }

    fn balance(self, available: u64) -> Balance {
        let key = u128::from(self.1) << 64 | u128::from(self.0);
        Balance::new(Some(key), available)
    }
}

impl From<u128> for Digest {
    #[inline]
    fn from(hash: u128) -> Self {
        Self(hash as u64, (hash >> 64) as u64)
    }
}

/// What all shards count together.
pub(super) struct KeyCounts {
    provider: Box<str>,
    pub(super) keys: AtomicUsize,
    pub(super) max_keys: AtomicUsize,
    pub(super) overflowed: AtomicU64,
}

impl KeyCounts {
    pub(super) fn new(provider: &str) -> Self {
        Self {
            provider: provider.into(),
            keys: AtomicUsize::new(0),
            max_keys: AtomicUsize::new(0),
            overflowed: AtomicU64::new(0),
        }
    }

    /// A shared limiter is found by its provider's name, so an exception's must tell keys apart.
    fn name_of(&self, exception: &[u8]) -> String {
        format!("{}\0{}", self.provider, exception.escape_ascii())
    }

    fn is_full(&self) -> bool {
        self.keys.load(Relaxed) >= self.max_keys.load(Relaxed)
    }

    fn add_key(&self) -> bool {
        let max = self.max_keys.load(Relaxed);
        (self
            .keys
            .fetch_update(Relaxed, Relaxed, |keys| (keys < max).then_some(keys + 1)))
        .is_ok()
    }
}

/// The keys that have a quota of their own, each with its number in the order given.
pub(super) type Exceptions = BTreeMap<Box<[u8]>, (usize, AnyQuota)>;

pub(super) struct Shard<A: Algorithm> {
    states: HashTable<(Digest, A::State)>,
    algorithm: A,
    pub(super) exceptions: Arc<Exceptions>,
    /// The exceptions whose keys have called.
    running: BTreeMap<Digest, (Box<[u8]>, LimiterSet)>,
    overflow: Box<[Option<A::State>]>,
    arrivals_before_sweep: usize,
    next_sweep: Time,
}

impl<A: Algorithm> Shard<A> {
    pub(super) fn new(algorithm: &A, overflow_limiters: usize) -> Self {
        Self {
            states: HashTable::new(),
            algorithm: algorithm.clone(),
            exceptions: Arc::default(),
            running: BTreeMap::new(),
            overflow: (0..overflow_limiters).map(|_| None).collect(),
            arrivals_before_sweep: 0,
            next_sweep: Time::ZERO,
        }
    }

    #[inline]
    pub(super) fn acquire(
        &mut self,
        digest: Digest,
        key: &[u8],
        ask: &Ask<'_>,
        counts: &KeyCounts,
    ) -> Result<Grant, Denial> {
        let take = |algorithm: &A, state: &mut A::State, ask: &Ask<'_>| {
            algorithm.fits(state, ask)?;
            Ok(algorithm.spend(state, ask))
        };
        self.answer(digest, key, ask, counts, take, LimiterSet::acquire)
    }

    pub(super) fn check(
        &mut self,
        digest: Digest,
        key: &[u8],
        ask: &Ask<'_>,
        counts: &KeyCounts,
    ) -> Result<(), Denial> {
        self.answer(digest, key, ask, counts, A::fits, LimiterSet::check)
    }

    /// Puts `ask` to the key's state, or to its limiter if it has a quota of its own.
    #[inline]
    fn answer<T>(
        &mut self,
        digest: Digest,
        key: &[u8],
        ask: &Ask<'_>,
        counts: &KeyCounts,
        of_state: impl Fn(&A, &mut A::State, &Ask<'_>) -> Result<T, Wait>,
        of_limiter: impl Fn(&LimiterSet, &Ask<'_>) -> Result<T, Denial>,
    ) -> Result<T, Denial> {
        let visit = |algorithm: &A, state: &mut A::State| Ok(of_state(algorithm, state, ask)?);
        if let Some((_, state)) = self.states.find_mut(digest.0, |(held, _)| *held == digest) {
            return visit(&self.algorithm, state);
        }
        match self.exception(digest, key, counts, ask.now) {
            Some(limiter) => of_limiter(limiter, ask),
            None => self.with_new_key(digest, Some(key), ask.now, counts, !ask.is_look, visit),
        }
    }

    /// The limiter of a key that has a quota of its own, which is made on first use.
    fn exception(
        &mut self,
        digest: Digest,
        key: &[u8],
        counts: &KeyCounts,
        now: Time,
    ) -> Option<&LimiterSet> {
        let running = match self.running.entry(digest) {
            Entry::Occupied(running) => running.into_mut(),
            Entry::Vacant(place) => {
                let (_, quota) = self.exceptions.get(key)?;
                let limiter = LimiterSet::new(&quota.parts(), &counts.name_of(key), now);
                place.insert((key.into(), limiter))
            }
        };
        Some(&running.1)
    }

    pub(super) fn undo(&mut self, digest: Digest, ask: &Ask<'_>, now: Time) {
        let slot = self.overflow_slot(digest);
        if let Some((_, state)) = self.states.find_mut(digest.0, |(held, _)| *held == digest) {
            self.algorithm.refund(state, ask, now);
        } else if let Some((_, limiter)) = self.running.get(&digest) {
            limiter.undo(ask, now);
        } else if let Some(state) = &mut self.overflow[slot] {
            self.algorithm.refund(state, ask, now);
        }
    }

    pub(super) fn status_of_new_key(&self, counts: &KeyCounts, now: Time) -> LimitStatus {
        let mut state = self.algorithm.start(&counts.provider, None, now);
        self.algorithm.status(&mut state, now)
    }

    /// Takes new settings. A key that loses its exception keeps no more than it had left.
    pub(super) fn retune(
        &mut self,
        algorithm: &A,
        exceptions: &Arc<Exceptions>,
        counts: &KeyCounts,
        now: Time,
    ) {
        let held = self.states.iter_mut().map(|(_, state)| state);
        for state in held.chain(self.overflow.iter_mut().flatten()) {
            algorithm.adopt(&self.algorithm, state, now);
        }
        (self.algorithm, self.exceptions) = (algorithm.clone(), Arc::clone(exceptions));
        let counts_slots = algorithm.signature().period.is_none();
        for (digest, (key, limiter)) in std::mem::take(&mut self.running) {
            if let Some((_, quota)) = exceptions.get(&key) {
                let limiter = limiter.migrate(&quota.parts(), &counts.name_of(&key), now);
                self.running.insert(digest, (key, limiter));
            } else if let Some(slots) = limiter.find::<Locked<A>>().filter(|_| counts_slots) {
                // Calls in flight will free the very slots that they took.
                let entry = (digest, slots.take_state(algorithm, now));
                (self.states).insert_unique(digest.0, entry, |(held, _)| held.0);
                counts.keys.fetch_add(1, Relaxed);
            } else {
                let available = limiter.status(now).available;
                self.restrict(digest, Some(&key), available, counts, now);
            }
        }
    }

    /// Moves a key from its state to its exception, which continues its count.
    pub(super) fn promote(&mut self, digest: Digest, key: &[u8], counts: &KeyCounts, now: Time) {
        let entry = (self.states).find_entry(digest.0, |(held, _)| *held == digest);
        let (Ok(entry), Some((_, quota))) = (entry, self.exceptions.get(key)) else {
            return;
        };
        let ((_, state), _) = entry.remove();
        counts.keys.fetch_sub(1, Relaxed);
        let parts = self.algorithm.parts();
        let old = LimiterSet::running(&parts[0], Locked::resume(&self.algorithm, state));
        // A shared state is tied to its name in the store, and an exception has another.
        let follow = match self.algorithm.signature().is_shared {
            true => LimiterSet::fork,
            false => LimiterSet::migrate,
        };
        let limiter = follow(&old, &quota.parts(), &counts.name_of(key), now);
        self.running.insert(digest, (key.into(), limiter));
    }

    /// Leaves a key at most `available` permits.
    pub(super) fn restrict(
        &mut self,
        digest: Digest,
        key: Option<&[u8]>,
        available: u64,
        counts: &KeyCounts,
        now: Time,
    ) {
        let spend =
            |algorithm: &A, state: &mut A::State| drop(drain(algorithm, state, available, now));
        if let Some((_, state)) = self.states.find_mut(digest.0, |(held, _)| *held == digest) {
            spend(&self.algorithm, state);
        } else if let Some((_, limiter)) = self.running.get(&digest) {
            limiter.inherit(&[Balance::new(None, available)], now);
        } else {
            self.with_new_key(digest, key, now, counts, false, spend);
        }
    }

    /// What is left of each key that has spent something.
    pub(super) fn balances(&mut self, now: Time) -> Vec<Balance> {
        let states = self.states.iter_mut();
        let states = states.map(|(digest, state)| (*digest, self.algorithm.status(state, now)));
        let running = self.running.iter();
        let running = running.map(|(digest, (_, limiter))| (*digest, limiter.status(now)));
        (states.chain(running))
            .filter(|(_, status)| status.available < status.capacity)
            .map(|(digest, status)| digest.balance(status.available))
            .collect()
    }

    fn overflow_slot(&self, digest: Digest) -> usize {
        (digest.1 >> 32) as usize % self.overflow.len()
    }

    /// Gives a key a state of its own, or else its overflow limiter's, and runs `visit` on that.
    #[cold]
    fn with_new_key<T>(
        &mut self,
        digest: Digest,
        key: Option<&[u8]>,
        now: Time,
        counts: &KeyCounts,
        is_call: bool,
        visit: impl FnOnce(&A, &mut A::State) -> T,
    ) -> T {
        if counts.is_full() || self.states.len() == self.states.capacity() {
            self.sweep(counts, now);
        }
        let slot = self.overflow_slot(digest);
        let (algorithm, overflow) = (&self.algorithm, &mut self.overflow[slot]);
        if !counts.is_full() {
            let mut state = algorithm.start(&counts.provider, key, now);
            // What the overflow limiter has spent may have been spent by this key.
            let left = overflow
                .as_mut()
                .map(|shared| algorithm.status(shared, now).available);
            let still_in_flight =
                drain(algorithm, &mut state, left.unwrap_or(u64::MAX), now).holds();
            if !still_in_flight && counts.add_key() {
                let entry =
                    (self.states).insert_unique(digest.0, (digest, state), |(held, _)| held.0);
                return visit(algorithm, &mut entry.into_mut().1);
            }
        }
        counts.overflowed.fetch_add(is_call.into(), Relaxed);
        let start = || algorithm.start(&format!("{}\0\0{slot}", counts.provider), None, now);
        visit(algorithm, overflow.get_or_insert_with(start))
    }

    /// Forgets the idle keys.
    fn sweep(&mut self, counts: &KeyCounts, now: Time) {
        if self.arrivals_before_sweep > 0 && now < self.next_sweep {
            self.arrivals_before_sweep -= 1;
            return;
        }
        let before = self.states.len();
        self.states
            .retain(|(_, state)| !self.algorithm.is_idle(state, now));
        let held = self.states.len();
        counts.keys.fetch_sub(before - held, Relaxed);
        self.arrivals_before_sweep = (before / SWEEP_SHARE).saturating_sub(before - held);
        self.next_sweep = now.plus_nanos(held as u64 * SWEEP_NANOS_PER_KEY);
        if held < self.states.capacity() / 8 {
            self.states.shrink_to(held * 2, |(digest, _)| digest.0);
        }
    }
}

/// Spends from `state` until at most `available` permits are left.
fn drain<A: Algorithm>(algorithm: &A, state: &mut A::State, available: u64, now: Time) -> Grant {
    let excess = algorithm
        .status(state, now)
        .available
        .saturating_sub(available);
    let ask = Ask::new(now, u32::try_from(excess).unwrap_or(u32::MAX));
    match excess > 0 && algorithm.fits(state, &ask).is_ok() {
        true => algorithm.spend(state, &ask),
        false => Grant::default(),
    }
}
