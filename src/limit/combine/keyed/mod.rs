//! A limit for each key, in bounded memory: a sharded hash table from a key's digest to its state.
//! Idle keys are swept out when room is needed.

mod shard;

use std::collections::BTreeMap;
use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, LazyLock};

use self::shard::{Digest, Exceptions, KeyCounts, Shard};
use super::stack::AnyQuota;
use crate::error::{ConfigError, ensure};
use crate::key::Key;
use crate::limit::algorithm::Algorithm;
use crate::limit::ask::{Ask, Denial};
use crate::limit::grant::Grant;
use crate::limit::limiter::{Balance, LimitStatus, Limiter};
use crate::limit::quota::{Quota, Signature};
use crate::sync::{Lock, Mutex, MutexGuard};
use crate::time::Time;

/// One for the process, so that a key has one digest in every limiter and callers cannot guess it.
static SEED: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(0));

/// With this many keys in a shard, one that has no idle key speaks for the others.
const KEYS_PER_SHARD: usize = 1024;
const MAX_SHARDS: usize = 64;
const OVERFLOW_LIMITERS: usize = 256;

/// A separate limit for each key: user, address, method or hot parameter. Made by [`Quota::per_key`].
///
/// Only a 128-bit hash of each key is held, and only while its limit is in use. When `max_keys`
/// are in use, further keys share 256 overflow limiters, so a flood of new keys frees nobody and is
/// never unlimited. Calls without a key share one limit.
///
/// ```
/// use tower_cluster::limit::{Demand, Quota, Throttle, TokenBucket};
///
/// let per_user = TokenBucket::per_minute(1).per_key().except("admin", TokenBucket::per_minute(60));
/// let throttle = Throttle::new(per_user)?;
/// let passes = |user| throttle.try_acquire(Demand::new().key(user)).is_ok();
///
/// assert!(passes("ann") && !passes("ann"));
/// assert!(passes("bob"));
/// assert!(passes("admin") && passes("admin"));
/// # Ok::<(), tower_cluster::ConfigError>(())
/// ```
#[derive(Clone)]
pub struct Keyed<A> {
    algorithm: A,
    /// Shared by every provider's limiter. An exception gets a limiter only when its key calls.
    exceptions: Arc<Exceptions>,
    max_keys: usize,
    position: usize,
    /// Takes the place of `position` for a key that a file gives.
    name: Option<u64>,
    exempt_keyless: bool,
    seed: Option<u64>,
}

impl<A: Algorithm> Keyed<A> {
    pub(in crate::limit) fn new(algorithm: A) -> Self {
        Self {
            algorithm,
            exceptions: Arc::new(BTreeMap::new()),
            max_keys: 100_000,
            position: 0,
            name: None,
            exempt_keyless: false,
            seed: None,
        }
    }

    /// Gives one key a quota of its own, of any kind. If it is given several, all apply.
    #[must_use]
    pub fn except<'a>(mut self, key: impl Into<Key<'a>>, quota: impl Quota) -> Self {
        let (key, exceptions) = (key.into(), Arc::make_mut(&mut self.exceptions));
        let (key, number) = (key.bytes().unwrap_or_default(), exceptions.len() + 1);
        let exception = match exceptions.remove(key) {
            Some((number, earlier)) => (number, AnyQuota::new(earlier.and(quota))),
            None => (number, AnyQuota::new(quota)),
        };
        exceptions.insert(key.into(), exception);
        self
    }

    /// How many keys can have a limiter of their own at one time. The default is 100,000.
    #[must_use]
    pub fn max_keys(mut self, max_keys: usize) -> Self {
        self.max_keys = max_keys;
        self
    }

    /// Which of a call's keys to count by, from 0, when it has several.
    #[must_use]
    pub fn key_position(mut self, position: usize) -> Self {
        self.position = position;
        self
    }

    /// Lets calls without a key pass unlimited.
    #[must_use]
    pub fn exempt_keyless(mut self) -> Self {
        self.exempt_keyless = true;
        self
    }

    /// Fixes which keys share an overflow limiter, for repeatable tests. The default is random.
    #[must_use]
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = Some(seed);
        self
    }

    /// Counts by the key that has this name among a call's `LimitKeys`.
    #[cfg(feature = "config")]
    pub(crate) fn key_name(mut self, name: u64) -> Self {
        self.name = Some(name);
        self
    }

    fn key_id(&self) -> u64 {
        self.name.unwrap_or(self.position as u64)
    }
}

impl<A: fmt::Debug> fmt::Debug for Keyed<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Keyed")
            .field("each", &self.algorithm)
            .field("max_keys", &self.max_keys)
            .finish_non_exhaustive()
    }
}

impl<A: Algorithm> Quota for Keyed<A> {
    type Limiter = KeyedLimiter<A>;

    fn keys(&self) -> usize {
        let own = self.name.map_or(self.position.saturating_add(1), |_| 0);
        let of_exceptions = self.exceptions.values().map(|(_, quota)| quota.keys());
        of_exceptions.fold(own, usize::max)
    }

    fn signature(&self) -> Signature {
        Signature {
            key: Some(self.key_id()),
            ..self.algorithm.signature()
        }
    }

    fn validate(&self) -> Result<(), ConfigError> {
        ensure!(self.max_keys > 0, "max_keys must be at least 1");
        // By number, because the key may be a secret.
        for (number, quota) in self.exceptions.values() {
            (quota.validate()).map_err(|error| error.within(format_args!("exception {number}")))?;
        }
        self.algorithm.validate()
    }

    fn limiter(&self, provider: &str, now: Time) -> KeyedLimiter<A> {
        let shards = (self.max_keys / KEYS_PER_SHARD).clamp(1, MAX_SHARDS);
        let shards = 1 << shards.ilog2();
        let shard = || Shard::new(&self.algorithm, OVERFLOW_LIMITERS / shards);
        let limiter = KeyedLimiter {
            shards: (0..shards).map(|_| Padded(Mutex::new(shard()))).collect(),
            seed: self.seed.unwrap_or(*SEED),
            key_id: AtomicU64::new(0),
            exempt_keyless: AtomicBool::new(false),
            counts: KeyCounts::new(provider),
        };
        self.retune(&limiter, now);
        limiter
    }

    fn retune(&self, limiter: &KeyedLimiter<A>, now: Time) -> bool {
        limiter.key_id.store(self.key_id(), Relaxed);
        limiter.exempt_keyless.store(self.exempt_keyless, Relaxed);
        limiter.counts.max_keys.store(self.max_keys, Relaxed);
        for Padded(shard) in &limiter.shards {
            (shard.locked()).retune(&self.algorithm, &self.exceptions, &limiter.counts, now);
        }
        limiter.start_exceptions(&self.exceptions, now);
        true
    }
}

/// A running [`Keyed`] limit.
pub struct KeyedLimiter<A: Algorithm> {
    shards: Box<[Padded<Mutex<Shard<A>>>]>,
    seed: u64,
    key_id: AtomicU64,
    exempt_keyless: AtomicBool,
    counts: KeyCounts,
}

/// Keeps each shard's lock off its neighbours' cache lines.
#[repr(align(128))]
struct Padded<T>(T);

impl<A: Algorithm> KeyedLimiter<A> {
    /// The call's key and its digest; `None` if the call is exempt.
    #[inline]
    fn key<'a>(&self, ask: &Ask<'a>) -> Option<(&'a [u8], Digest)> {
        let key = ask.key(self.key_id.load(Relaxed));
        let key = key.or_else(|| (!self.exempt_keyless.load(Relaxed)).then_some(&[][..]))?;
        Some((key, Digest::of(key, self.seed)))
    }

    #[inline]
    fn shard(&self, digest: Digest) -> MutexGuard<'_, Shard<A>> {
        self.shards[digest.shard(self.shards.len())].0.locked()
    }

    /// Moves each key that has both a state and an exception over to the exception.
    fn start_exceptions(&self, exceptions: &Exceptions, now: Time) {
        if self.counts.keys.load(Relaxed) == 0 {
            return;
        }
        for key in exceptions.keys() {
            let digest = Digest::of(key, self.seed);
            self.shard(digest).promote(digest, key, &self.counts, now);
        }
    }
}

impl<A: Algorithm> Limiter for KeyedLimiter<A> {
    #[inline]
    fn acquire(&self, ask: &Ask<'_>) -> Result<Grant, Denial> {
        let Some((key, digest)) = self.key(ask) else {
            return Ok(Grant::default());
        };
        ask.for_key(digest.hash(), |ask| {
            self.shard(digest).acquire(digest, key, ask, &self.counts)
        })
    }

    fn check(&self, ask: &Ask<'_>) -> Result<(), Denial> {
        let Some((key, digest)) = self.key(ask) else {
            return Ok(());
        };
        ask.look().for_key(digest.hash(), |ask| {
            self.shard(digest).check(digest, key, ask, &self.counts)
        })
    }

    fn undo(&self, ask: &Ask<'_>, now: Time) {
        if let Some((_, digest)) = self.key(ask) {
            self.shard(digest).undo(digest, ask, now);
        }
    }

    fn status(&self, now: Time) -> LimitStatus {
        LimitStatus {
            keys: self.counts.keys.load(Relaxed),
            overflowed: self.counts.overflowed.load(Relaxed),
            ..(self.shards[0].0.locked()).status_of_new_key(&self.counts, now)
        }
    }

    fn balances(&self, now: Time) -> Vec<Balance> {
        let shards = self.shards.iter();
        (shards.flat_map(|shard| shard.0.locked().balances(now))).collect()
    }

    fn inherit(&self, balances: &[Balance], now: Time) {
        for balance in balances {
            if let Some(digest) = balance.key.map(Digest::from) {
                (self.shard(digest)).restrict(digest, None, balance.available, &self.counts, now);
            }
        }
        let exceptions = Arc::clone(&self.shards[0].0.locked().exceptions);
        self.start_exceptions(&exceptions, now);
    }
}

impl<A: Algorithm> fmt::Debug for KeyedLimiter<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyedLimiter").finish_non_exhaustive()
    }
}
