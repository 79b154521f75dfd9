//! A limit for each key, in bounded memory.

mod shard;

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use self::shard::{Census, Digest, Shard};
use super::algorithm::Algorithm;
use super::limiter::{Ask, Denial, Grant, LimitStatus, Limiter};
use super::quota::{AnyQuota, Quota};
use crate::error::{ConfigError, ensure};
use crate::key::Key;
use crate::sync::SpinLock;
use crate::time::Time;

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
    exceptions: Vec<(Key<'static>, AnyQuota)>,
    max_keys: usize,
    position: usize,
    exempt_keyless: bool,
    seed: Option<u64>,
}

impl<A: Algorithm> Keyed<A> {
    pub(super) fn new(algorithm: A) -> Self {
        Self {
            algorithm,
            exceptions: Vec::new(),
            max_keys: 100_000,
            position: 0,
            exempt_keyless: false,
            seed: None,
        }
    }

    /// Gives one key a quota of its own, of any kind.
    #[must_use]
    pub fn except<'a>(mut self, key: impl Into<Key<'a>>, quota: impl Quota) -> Self {
        self.exceptions
            .push((key.into().to_static(), AnyQuota::new(quota)));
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
        let of_exceptions = self.exceptions.iter().map(|(_, quota)| quota.keys());
        of_exceptions.fold(self.position.saturating_add(1), usize::max)
    }

    fn validate(&self) -> Result<(), ConfigError> {
        ensure!(self.max_keys > 0, "max_keys must be at least 1");
        for (number, (_, quota)) in (1..).zip(&self.exceptions) {
            (quota.validate()).map_err(|error| error.within(format_args!("exception {number}")))?;
        }
        self.algorithm.validate()
    }

    fn limiter(&self, provider: &str, now: Time) -> KeyedLimiter<A> {
        let shards = 1
            << (self.max_keys / KEYS_PER_SHARD)
                .clamp(1, MAX_SHARDS)
                .ilog2();
        let shard = |_| {
            Padded(SpinLock::new(Shard::new(
                &self.algorithm,
                OVERFLOW_LIMITERS / shards,
            )))
        };
        let limiter = KeyedLimiter {
            shards: (0..shards).map(shard).collect(),
            seed: self.seed.unwrap_or_else(|| RandomState::new().hash_one(0)),
            position: AtomicUsize::new(0),
            exempt_keyless: AtomicBool::new(false),
            census: Census::new(provider),
        };
        limiter.configure(self, now, true);
        limiter
    }

    fn retune(&self, limiter: &KeyedLimiter<A>, now: Time) -> bool {
        limiter.configure(self, now, false);
        true
    }
}

/// A running [`Keyed`] limit.
pub struct KeyedLimiter<A: Algorithm> {
    shards: Box<[Padded<SpinLock<Shard<A>>>]>,
    seed: u64,
    position: AtomicUsize,
    exempt_keyless: AtomicBool,
    census: Census,
}

#[repr(align(128))]
struct Padded<T>(T);

impl<A: Algorithm> KeyedLimiter<A> {
    fn configure(&self, settings: &Keyed<A>, now: Time, is_new: bool) {
        self.position.store(settings.position, Relaxed);
        self.exempt_keyless.store(settings.exempt_keyless, Relaxed);
        self.census.max_keys.store(settings.max_keys, Relaxed);
        let mut exceptions = vec![Vec::new(); self.shards.len()];
        for (key, quota) in &settings.exceptions {
            let key = key.bytes().unwrap_or_default();
            let digest = Digest::of(key, self.seed);
            exceptions[digest.shard(self.shards.len())].push((digest, key, quota));
        }
        for (shard, exceptions) in self.shards.iter().zip(exceptions) {
            let mut shard = shard.0.lock();
            if !is_new {
                shard.adopt(&settings.algorithm, now);
            }
            shard.set_exceptions(&exceptions, &self.census, now);
        }
    }

    /// Runs `visit` on the shard of the call's key; `None` if the call is exempt.
    #[inline]
    fn with_shard<T>(
        &self,
        ask: &Ask<'_>,
        visit: impl FnOnce(&mut Shard<A>, Digest, &[u8]) -> T,
    ) -> Option<T> {
        let key = match ask
            .keys
            .get(self.position.load(Relaxed))
            .and_then(Key::bytes)
        {
            Some(key) => key,
            None if self.exempt_keyless.load(Relaxed) => return None,
            None => &[],
        };
        let digest = Digest::of(key, self.seed);
        let shard = &self.shards[digest.shard(self.shards.len())];
        Some(visit(&mut shard.0.lock(), digest, key))
    }
}

impl<A: Algorithm> Limiter for KeyedLimiter<A> {
    #[inline]
    fn acquire(&self, ask: &Ask<'_>) -> Result<Grant, Denial> {
        self.with_shard(ask, |shard, digest, key| {
            shard.acquire(digest, key, ask, &self.census)
        })
        .unwrap_or(Ok(Grant::default()))
    }

    fn check(&self, ask: &Ask<'_>) -> Result<(), Denial> {
        self.with_shard(ask, |shard, digest, key| {
            shard.check(digest, key, ask, &self.census)
        })
        .unwrap_or(Ok(()))
    }

    fn undo(&self, ask: &Ask<'_>, now: Time) {
        self.with_shard(ask, |shard, digest, _| shard.undo(digest, ask, now));
    }

    fn status(&self, now: Time) -> LimitStatus {
        LimitStatus {
            keys: self.census.keys.load(Relaxed),
            overflowed: self.census.overflowed.load(Relaxed),
            ..self.shards[0].0.lock().status_of_new_key(&self.census, now)
        }
    }
}

impl<A: Algorithm> fmt::Debug for KeyedLimiter<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyedLimiter").finish_non_exhaustive()
    }
}
