//! One lock's worth of keys: finding a key's state, and making room for a new one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use hashbrown::HashTable;

use crate::limit::algorithm::Algorithm;
use crate::limit::limiter::{Ask, Denial, Grant, LimitStatus, Limiter, Wait};
use crate::limit::quota::{AnyQuota, Quota};
use crate::time::Time;

/// A fruitless sweep is repeated only after this share of the shard's keys in new arrivals, or
/// this long for each key, so that a flood costs O(1) a call.
const SWEEP_SHARE: usize = 16;
const SWEEP_NANOS_PER_KEY: u64 = 4_000;

/// Stands for a key. At 128 seeded bits, no two keys meet.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Digest(u64, u64);

impl Digest {
    #[inline]
    pub(super) fn of(key: &[u8], seed: u64) -> Self {
        let hash = xxhash_rust::xxh3::xxh3_128_with_seed(key, seed);
        Self(hash as u64, (hash >> 64) as u64)
    }

    /// `shards` is a power of two.
    #[inline]
    pub(super) fn shard(self, shards: usize) -> usize {
        self.1 as usize & (shards - 1)
    }

    /// Never 0, which stands for the whole limiter.
    #[inline]
    fn scope(self) -> u64 {
        self.0 | 1
    }
}

/// What all shards count together.
pub(super) struct Census {
    provider: Box<str>,
    pub(super) keys: AtomicUsize,
    pub(super) max_keys: AtomicUsize,
    pub(super) overflowed: AtomicU64,
}

impl Census {
    pub(super) fn new(provider: &str) -> Self {
        Self {
            provider: provider.into(),
            keys: AtomicUsize::new(0),
            max_keys: AtomicUsize::new(0),
            overflowed: AtomicU64::new(0),
        }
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

/// A key with a quota of its own, and its limiter.
type Exception = (Box<[u8]>, Arc<dyn Limiter>);

pub(super) struct Shard<A: Algorithm> {
    states: HashTable<(Digest, A::State)>,
    algorithm: A,
    exceptions: BTreeMap<Digest, Exception>,
    overflow: Box<[Option<A::State>]>,
    arrivals_before_sweep: usize,
    next_sweep: Time,
}

impl<A: Algorithm> Shard<A> {
    pub(super) fn new(algorithm: &A, overflow_limiters: usize) -> Self {
        Self {
            states: HashTable::new(),
            algorithm: algorithm.clone(),
            exceptions: BTreeMap::new(),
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
        census: &Census,
    ) -> Result<Grant, Denial> {
        let take = |algorithm: &A, state: &mut A::State, ask: &Ask<'_>| {
            algorithm.fits(state, ask)?;
            Ok(algorithm.spend(state, ask))
        };
        self.answer(digest, key, ask, census, take, |limiter, ask| {
            limiter.acquire(ask)
        })
    }

    pub(super) fn check(
        &mut self,
        digest: Digest,
        key: &[u8],
        ask: &Ask<'_>,
        census: &Census,
    ) -> Result<(), Denial> {
        self.answer(digest, key, &ask.look(), census, A::fits, |limiter, ask| {
            limiter.check(ask)
        })
    }

    /// Puts `ask` to the key's state, or to its limiter if it has a quota of its own.
    #[inline(always)]
    fn answer<T>(
        &mut self,
        digest: Digest,
        key: &[u8],
        ask: &Ask<'_>,
        census: &Census,
        of_state: impl Fn(&A, &mut A::State, &Ask<'_>) -> Result<T, Wait>,
        of_limiter: impl Fn(&dyn Limiter, &Ask<'_>) -> Result<T, Denial>,
    ) -> Result<T, Denial> {
        let scope = digest.scope();
        let ask = &Ask { scope, ..*ask };
        let visit = |algorithm: &A, state: &mut A::State| Ok(of_state(algorithm, state, ask)?);
        let verdict = match self.states.find_mut(digest.0, |(held, _)| *held == digest) {
            Some((_, state)) => visit(&self.algorithm, state),
            None => match self.exceptions.get(&digest) {
                Some((_, limiter)) => of_limiter(&**limiter, ask),
                None => self.with_new_key(digest, key, ask.now, census, !ask.is_look, visit),
            },
        };
        verdict.map_err(|denial| Denial { scope, ..denial })
    }

    pub(super) fn undo(&mut self, digest: Digest, ask: &Ask<'_>, now: Time) {
        let slot = self.overflow_slot(digest);
        if let Some((_, state)) = self.states.find_mut(digest.0, |(held, _)| *held == digest) {
            self.algorithm.refund(state, ask, now);
        } else if let Some((_, limiter)) = self.exceptions.get(&digest) {
            limiter.undo(ask, now);
        } else if let Some(state) = &mut self.overflow[slot] {
            self.algorithm.refund(state, ask, now);
        }
    }

    pub(super) fn status_of_new_key(&self, census: &Census, now: Time) -> LimitStatus {
        let mut state = self.algorithm.start(&census.provider, None, now);
        self.algorithm.status(&mut state, now)
    }

    pub(super) fn adopt(&mut self, algorithm: &A, now: Time) {
        let held = self.states.iter_mut().map(|(_, state)| state);
        for state in held.chain(self.overflow.iter_mut().flatten()) {
            algorithm.adopt(&self.algorithm, state, now);
        }
        self.algorithm = algorithm.clone();
    }

    /// Replaces the exceptions. A key that gains or loses one keeps no more than it had left.
    pub(super) fn set_exceptions(
        &mut self,
        exceptions: &[(Digest, &[u8], &AnyQuota)],
        census: &Census,
        now: Time,
    ) {
        let mut former = std::mem::take(&mut self.exceptions);
        for &(digest, key, quota) in exceptions {
            // A shared limiter is found by this name, so it has to tell keys apart.
            let name = format!("{}\0{}", census.provider, key.escape_ascii());
            let limiter = match self
                .states
                .find_entry(digest.0, |(held, _)| *held == digest)
            {
                Ok(entry) => {
                    let ((_, mut state), _) = entry.remove();
                    census.keys.fetch_sub(1, Relaxed);
                    quota.limiter_with(self.algorithm.status(&mut state, now).available, &name, now)
                }
                Err(_) => match former.remove(&digest) {
                    Some((_, old)) => quota.succeed(Some(&old), &name, now),
                    None => quota.limiter(&name, now),
                },
            };
            self.exceptions.insert(digest, (key.into(), limiter));
        }
        for (digest, (key, limiter)) in former {
            let available = limiter.status(now).available;
            self.with_new_key(digest, &key, now, census, true, |algorithm, state| {
                drop(drain(algorithm, state, available, now));
            });
        }
    }

    fn overflow_slot(&self, digest: Digest) -> usize {
        (digest.1 >> 32) as usize % self.overflow.len()
    }

    /// Gives a key a state of its own, or else its overflow limiter's, and runs `visit` on that.
    #[cold]
    fn with_new_key<T>(
        &mut self,
        digest: Digest,
        key: &[u8],
        now: Time,
        census: &Census,
        is_call: bool,
        visit: impl FnOnce(&A, &mut A::State) -> T,
    ) -> T {
        if census.is_full() || self.states.len() == self.states.capacity() {
            self.sweep(census, now);
        }
        let slot = self.overflow_slot(digest);
        let (algorithm, overflow) = (&self.algorithm, &mut self.overflow[slot]);
        if !census.is_full() {
            let mut state = algorithm.start(&census.provider, Some(key), now);
            // What the overflow limiter has spent may have been spent by this key.
            let left = overflow
                .as_mut()
                .map(|shared| algorithm.status(shared, now).available);
            let still_in_flight =
                drain(algorithm, &mut state, left.unwrap_or(u64::MAX), now).holds();
            if !still_in_flight && census.add_key() {
                let entry =
                    (self.states).insert_unique(digest.0, (digest, state), |(held, _)| held.0);
                return visit(algorithm, &mut entry.into_mut().1);
            }
        }
        census.overflowed.fetch_add(is_call.into(), Relaxed);
        let start = || algorithm.start(&format!("{}\0\0{slot}", census.provider), None, now);
        visit(algorithm, overflow.get_or_insert_with(start))
    }

    /// Forgets the idle keys.
    fn sweep(&mut self, census: &Census, now: Time) {
        if self.arrivals_before_sweep > 0 && now < self.next_sweep {
            self.arrivals_before_sweep -= 1;
            return;
        }
        let before = self.states.len();
        self.states
            .retain(|(_, state)| !self.algorithm.is_idle(state, now));
        let held = self.states.len();
        census.keys.fetch_sub(before - held, Relaxed);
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
