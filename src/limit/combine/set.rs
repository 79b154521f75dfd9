//! Several running limits, taken all or nothing, and how they follow a change of settings.
//!
//! Old and new limits are paired greedily, the most alike first. A pair of one type keeps its
//! limiter. For a pair of different types, the new limiter starts with what the old had left.

use std::any::Any;
use std::fmt;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use smallvec::SmallVec;

use crate::limit::ask::{Ask, Denial, Wait};
use crate::limit::grant::Grant;
use crate::limit::limiter::{Balance, LimitStatus, Limiter};
use crate::limit::quota::{Part, PartTerms};
use crate::time::Time;

/// The limiters of a quota's parts. An empty set admits every call. Clones share the limiters.
#[derive(Clone, Default)]
pub(crate) struct LimiterSet(Limits);

type Limits = SmallVec<[Running; 1]>;

#[derive(Clone)]
struct Running {
    limiter: Arc<dyn Limiter>,
    terms: Arc<PartTerms>,
}

impl LimiterSet {
    pub(crate) fn new(parts: &[Part<'_>], provider: &str, now: Time) -> Self {
        Self::default().migrate(parts, provider, now)
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The set to use from now on. It retunes this set's limiters, so this set must be retired.
    pub(crate) fn migrate(&self, parts: &[Part<'_>], provider: &str, now: Time) -> Self {
        self.follow(parts, provider, now, true)
    }

    /// A separate set that starts with no more than this one has left.
    pub(crate) fn fork(&self, parts: &[Part<'_>], provider: &str, now: Time) -> Self {
        self.follow(parts, provider, now, false)
    }

    fn follow(&self, parts: &[Part<'_>], provider: &str, now: Time, may_reuse: bool) -> Self {
        let start = |(part, old): (&Part<'_>, Option<usize>)| {
            let limiter = match old.map(|old| &self.0[old].limiter) {
                Some(old) if may_reuse && part.quota.erased_retune(&**old, now) => Arc::clone(old),
                old => {
                    let new = part.quota.erased_limiter(provider, now);
                    if let Some(old) = old.filter(|_| !part.terms.signature.is_shared) {
                        new.inherit(&old.balances(now), now);
                    }
                    new
                }
            };
            let terms = Arc::clone(&part.terms);
            Running { limiter, terms }
        };
        Self(parts.iter().zip(self.pair(parts, now)).map(start).collect())
    }

    /// Moves to `spare` the limits that none of `parts` would continue.
    pub(crate) fn give_unpaired(&mut self, spare: &mut Self, parts: &[Part<'_>], now: Time) {
        let (paired, unpaired) = self.split(parts, now);
        // Where two equal limits become one, each key keeps the less of what it had left.
        for gone in unpaired
            .iter()
            .filter(|gone| !gone.terms.signature.is_shared)
        {
            let is_equal = |kept: &&Running| kept.terms.signature == gone.terms.signature;
            if let Some(kept) = paired.iter().find(is_equal) {
                kept.limiter.inherit(&gone.limiter.balances(now), now);
            }
        }
        self.0 = paired;
        spare.0.extend(unpaired);
    }

    /// Takes from `spare` a limit for each of `parts` that has none here to continue.
    pub(crate) fn take_missing(&mut self, spare: &mut Self, parts: &[Part<'_>], now: Time) {
        let pairs = parts.iter().zip(self.pair(parts, now));
        let missing = pairs
            .filter(|(_, old)| old.is_none())
            .map(|(part, _)| part.clone());
        let (paired, unpaired) = spare.split(&missing.collect::<Vec<_>>(), now);
        self.0.extend(paired);
        spare.0 = unpaired;
    }

    /// The limits that `parts` would continue, and the others.
    fn split(&self, parts: &[Part<'_>], now: Time) -> (Limits, Limits) {
        let pairs = self.pair(parts, now);
        let of = |is_paired| {
            let indexes = (0..self.0.len()).filter(|&old| pairs.contains(&Some(old)) == is_paired);
            indexes.map(|old| self.0[old].clone()).collect()
        };
        (of(true), of(false))
    }

    /// For each new part, the index of the running limit whose count it continues. Of several that
    /// are alike, that is the one with the least left.
    fn pair(&self, parts: &[Part<'_>], now: Time) -> Vec<Option<usize>> {
        let mut pairs = Vec::new();
        for (new, part) in parts.iter().enumerate() {
            for (old, running) in self.0.iter().enumerate() {
                let left = || running.limiter.status(now).available;
                let far = distance(&running.terms, &part.terms);
                pairs.extend(far.map(|far| (far, left(), new, old)));
            }
        }
        pairs.sort_by(|a, b| a.partial_cmp(b).unwrap_or(std::cmp::Ordering::Equal));
        let mut unpaired: Vec<_> = (0..self.0.len()).map(Some).collect();
        let mut paired = vec![None; parts.len()];
        for (_, _, new, old) in pairs {
            paired[new] = paired[new].or_else(|| unpaired[old].take());
        }
        paired
    }

    /// A set of one limiter that is already running for `part`.
    pub(super) fn running(part: &Part<'_>, limiter: impl Limiter) -> Self {
        let (limiter, terms) = (Arc::new(limiter), Arc::clone(&part.terms));
        Self([Running { limiter, terms }].into())
    }

    /// Its first limiter of type `L`.
    pub(super) fn find<L: Limiter>(&self) -> Option<&L> {
        (self.0.iter()).find_map(|part| (&*part.limiter as &dyn Any).downcast_ref())
    }
}

impl<'a> FromIterator<&'a LimiterSet> for LimiterSet {
    fn from_iter<I: IntoIterator<Item = &'a Self>>(sets: I) -> Self {
        Self(sets.into_iter().flat_map(|set| set.0.clone()).collect())
    }
}

/// How unlike two limits are, or `None` if they count different things.
fn distance(old: &PartTerms, new: &PartTerms) -> Option<(f64, bool, f64)> {
    let (was, is) = (old.signature, new.signature);
    let apart = |a: f64, b: f64| (a.max(1e-9) / b.max(1e-9)).ln().abs();
    let periods = match (was.period, is.period) {
        (Some(was), Some(is)) => apart(was.as_secs_f64(), is.as_secs_f64()),
        (None, None) => 0.0,
        _ => return None,
    };
    let permits = apart(was.permits, is.permits);
    (was.key == is.key).then_some((periods, old.type_id != new.type_id, permits))
}

impl Limiter for LimiterSet {
    #[inline]
    fn acquire(&self, ask: &Ask<'_>) -> Result<Grant, Denial> {
        match &self.0[..] {
            [only] => only.acquire(ask),
            all => acquire_all(all, ask),
        }
    }

    #[inline]
    fn check(&self, ask: &Ask<'_>) -> Result<(), Denial> {
        let denials = self.0.iter().filter_map(|part| part.check(ask).err());
        denials.reduce(Denial::later).map_or(Ok(()), Err)
    }

    fn undo(&self, ask: &Ask<'_>, now: Time) {
        (self.0.iter()).for_each(|part| part.limiter.undo(ask, now));
    }

    fn status(&self, now: Time) -> LimitStatus {
        let each = self.0.iter().map(|part| part.limiter.status(now));
        each.fold(LimitStatus::new(u64::MAX, u64::MAX), LimitStatus::and)
    }

    fn inherit(&self, balances: &[Balance], now: Time) {
        let local = self.0.iter().filter(|part| !part.terms.signature.is_shared);
        local.for_each(|part| part.limiter.inherit(balances, now));
    }
}

fn acquire_all(parts: &[Running], ask: &Ask<'_>) -> Result<Grant, Denial> {
    // Looking first keeps a flood that a later limit denies from borrowing from the first.
    if let Some(denial) = parts.iter().skip(1).find_map(|part| part.check(ask).err()) {
        let denials = parts.iter().filter_map(|part| part.check(ask).err());
        return Err(denials.fold(denial, Denial::later));
    }
    let mut grant = Grant::default();
    for (taken, part) in parts.iter().enumerate() {
        let undo = |_: &_| (parts[..taken].iter()).for_each(|part| part.limiter.undo(ask, ask.now));
        grant.merge(part.acquire(ask).inspect_err(undo)?);
    }
    Ok(grant)
}

impl Running {
    #[inline]
    fn acquire(&self, ask: &Ask<'_>) -> Result<Grant, Denial> {
        self.ask(ask, |ask| self.limiter.acquire(ask))
    }

    #[inline]
    fn check(&self, ask: &Ask<'_>) -> Result<(), Denial> {
        self.ask(ask, |ask| self.limiter.check(ask))
    }

    /// Applies the part's reserves and longest wait to a question.
    #[inline]
    fn ask<T>(
        &self,
        ask: &Ask<'_>,
        question: impl FnOnce(&Ask<'_>) -> Result<T, Denial>,
    ) -> Result<T, Denial> {
        let mut kept = 0;
        for reserve in (self.terms.reserves.iter()).filter(|kept| ask.priority < kept.priority) {
            if u64::from(ask.cost) > reserve.open {
                return Err(Wait::Never.into());
            }
            kept += reserve.kept;
        }
        let behind = (kept > 0).then(|| ask.behind(kept));
        question(behind.as_ref().unwrap_or(ask)).map_err(|mut denial| {
            denial.is_final |= (self.terms.max_wait).is_some_and(|max_wait| match denial.wait {
                Wait::Until(time) => time.since(ask.now) > max_wait,
                wait => wait == Wait::Woken && max_wait.is_zero(),
            });
            denial
        })
    }
}

/// The running form of a stack, a reserve or an [`AnyQuota`](crate::limit::AnyQuota).
pub struct AnyLimiter {
    set: RwLock<LimiterSet>,
    provider: Box<str>,
}

impl AnyLimiter {
    pub(super) fn new(parts: &[Part<'_>], provider: &str, now: Time) -> Self {
        Self {
            set: RwLock::new(LimiterSet::new(parts, provider, now)),
            provider: provider.into(),
        }
    }

    pub(super) fn migrate(&self, parts: &[Part<'_>], now: Time) {
        let mut set = self.set.write().unwrap_or_else(PoisonError::into_inner);
        *set = set.migrate(parts, &self.provider, now);
    }

    #[inline]
    fn set(&self) -> RwLockReadGuard<'_, LimiterSet> {
        self.set.read().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Limiter for AnyLimiter {
    #[inline]
    fn acquire(&self, ask: &Ask<'_>) -> Result<Grant, Denial> {
        self.set().acquire(ask)
    }

    fn check(&self, ask: &Ask<'_>) -> Result<(), Denial> {
        self.set().check(ask)
    }

    fn undo(&self, ask: &Ask<'_>, now: Time) {
        self.set().undo(ask, now);
    }

    fn status(&self, now: Time) -> LimitStatus {
        self.set().status(now)
    }
}

impl fmt::Debug for AnyLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AnyLimiter").finish_non_exhaustive()
    }
}
