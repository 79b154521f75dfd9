//! Leasing: a client takes permits from the store in batches, and spends them locally.
//!
//! A batch is sized to 50 ms of the client's own demand, an exponentially weighted moving average. The
//! next is fetched when half is gone, so a steady caller never waits for the network.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::quota::{Outage, Settings};
use super::terms::HORIZON;
use crate::limit::algorithm::Departure;
use crate::limit::{Algorithm, Ask, LimitStatus, Signal, TokenBucket, Wait};
use crate::sync::{Lock, Mutex};
use crate::time::Time;

/// How long a leased permit is good. An idle or dead client strands no more than this.
const LEASE: Duration = Duration::from_millis(250);
/// After the store runs short, a leasing client lets permits gather for up to this long.
const PAUSE: Duration = Duration::from_millis(20);
/// How long a key whose request failed follows the outage policy before it is tried again.
const RETRY: Duration = Duration::from_millis(500);
/// The span over which a client's share of the permits is averaged.
const SHARE_MEMORY: Duration = Duration::from_secs(2);

/// A request to the store.
pub(super) struct LeaseRequest {
    pub(super) key: String,
    pub(super) least: u64,
    pub(super) most: u64,
    pub(super) arguments: [f64; 4],
    /// The one moment on both clocks, since the store's task does not have the limiter's.
    placed: (Time, Instant),
    pause: Duration,
    lease: Arc<Lease>,
}

/// Granted, left, microseconds to wait, microseconds that the grant is good for, and the total.
pub(super) type Answer = (u64, u64, u64, u64, u64);

/// What a [`Shared`](super::Shared) limit remembers.
#[derive(Debug)]
pub struct Lease {
    key_end: String,
    answered: Signal,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    /// Permits in hand, oldest first, each batch with its expiry.
    stock: VecDeque<(u64, Time)>,
    is_requesting: bool,
    /// Until when the store has said that it lacks a cost, and what cost.
    short: (Time, u64),
    /// The most that waiting calls have needed together.
    wanted: u64,
    /// Permits spent lately, fading over the horizon, as of the last request; and those since.
    demand: (f64, Time),
    spent: u64,
    left_in_store: Option<u64>,
    share: Share,
    failed_until: Time,
    /// The local bucket of an outage, with its state.
    fallback: Option<(TokenBucket, u64)>,
    last_paced: Option<Departure>,
    /// Where the last `fits` found its permits, for the `spend` that follows.
    is_falling_back: bool,
}

/// This client's grants and everybody's, both fading.
#[derive(Debug, Default)]
struct Share {
    own: f64,
    all: f64,
    last: Option<(u64, Time)>,
}

impl Share {
    fn note(&mut self, granted: u64, total: u64, now: Time) {
        if let Some((before, then)) = self.last.replace((total, now)) {
            let kept = fading(now.since(then), SHARE_MEMORY);
            // The total starts again when the key expires.
            let everyone = total
                .checked_sub(before)
                .filter(|&since| since >= granted)
                .unwrap_or(total);
            (self.own, self.all) = (
                self.own * kept + granted as f64,
                self.all * kept + everyone as f64,
            );
        }
    }

    fn get(&self) -> Option<f64> {
        (self.own > 0.0 && self.all > 0.0).then(|| (self.own / self.all).clamp(1e-6, 1.0))
    }
}

fn fading(age: Duration, memory: Duration) -> f64 {
    (-age.div_duration_f64(memory)).exp()
}

impl Lease {
    pub(super) fn new(key_end: String) -> Self {
        Self {
            key_end,
            answered: Signal::default(),
            state: Mutex::default(),
        }
    }

    pub(super) fn fits(self: &Arc<Self>, settings: &Settings, ask: &Ask<'_>) -> Result<(), Wait> {
        let (mut state, now, cost) = (self.state.locked(), ask.now, u64::from(ask.cost));
        if ask.cost > settings.terms.capacity {
            return Err(Wait::Never);
        }
        if let Some(pacer) = &settings.terms.pacer {
            pacer.fits(&mut state.last_paced, ask)?;
        }
        let missing = ask.need().saturating_sub(state.in_hand(now));
        state.is_falling_back = missing > 0 && state.is_cut_off(settings, now);
        if state.is_falling_back {
            return state.fits_in_outage(settings, ask);
        }
        if missing == 0 {
            return Ok(());
        }
        let least = cost.saturating_sub(state.in_hand(now)).max(1);
        if now < state.short.0 && least >= state.short.1 {
            let behind = (missing - least) as f64 * settings.terms.rate.interval();
            return Err(Wait::Until(state.short.0.plus_nanos(behind as u64)));
        }
        // Fetching would spend, so a look goes by what is known.
        if ask.is_look {
            return Ok(());
        }
        state.wanted = state.wanted.max(ask.need());
        // Under the lock, so the answer cannot slip in between.
        ask.waker.inspect(|waker| self.answered.register(waker));
        self.request(&mut state, settings, least, now);
        Err(Wait::Deciding(now + settings.store.timeout()))
    }

    pub(super) fn spend(self: &Arc<Self>, settings: &Settings, ask: &Ask<'_>) {
        let (state, now, cost) = (&mut *self.state.locked(), ask.now, u64::from(ask.cost));
        settings
            .terms
            .pacer
            .inspect(|pacer| drop(pacer.spend(&mut state.last_paced, ask)));
        if state.is_falling_back {
            return state
                .fallback
                .iter_mut()
                .for_each(|(bucket, level)| drop(bucket.spend(level, ask)));
        }
        let mut owed = cost;
        for (permits, _) in &mut state.stock {
            let taken = owed.min(*permits);
            (*permits, owed) = (*permits - taken, owed - taken);
        }
        (state.spent, state.wanted) = (state.spent + cost, state.wanted.saturating_sub(cost));
        // Fetching ahead, at half of the target, keeps the next calls off the network.
        let is_low = state.in_hand(now) * 2 < state.target(settings, state.demand.0);
        if is_low && now >= state.short.0 && !state.is_cut_off(settings, now) {
            self.request(state, settings, 1, now);
        }
    }

    pub(super) fn refund(&self, settings: &Settings, ask: &Ask<'_>, now: Time) {
        let state = &mut *self.state.locked();
        settings
            .terms
            .pacer
            .inspect(|pacer| pacer.refund(&mut state.last_paced, ask, now));
        match &mut state.fallback {
            _ if !state.is_falling_back => {
                state.stock.push_front((ask.cost.into(), ask.now + LEASE))
            }
            Some((bucket, level)) => bucket.refund(level, ask, now),
            None => {}
        }
    }

    /// What is available is what is in hand, and what the store last said that it had.
    pub(super) fn status(&self, settings: &Settings, now: Time) -> LimitStatus {
        let (mut state, capacity) = (self.state.locked(), u64::from(settings.terms.capacity));
        let available = state.in_hand(now) + state.left_in_store.unwrap_or(capacity);
        LimitStatus {
            degraded: state.is_cut_off(settings, now),
            ..LimitStatus::new(available.min(capacity), capacity)
        }
    }

    pub(super) fn is_idle(&self, now: Time) -> bool {
        let state = &mut *self.state.locked();
        let owes_locally = state
            .fallback
            .as_mut()
            .is_some_and(|(bucket, level)| !bucket.is_idle(level, now));
        !state.is_requesting
            && !owes_locally
            && state.in_hand(now) == 0
            && now >= state.short.0.max(state.failed_until)
    }

    pub(super) fn change_terms(&self, old: &Settings, new: &Settings, now: Time) {
        let mut state = self.state.locked();
        (state.short, state.fallback) = Default::default();
        match old.terms.pacer.zip(new.terms.pacer) {
            Some((old, new)) => new.adopt(&old, &mut state.last_paced, now),
            None => state.last_paced = None,
        }
    }

    fn request(self: &Arc<Self>, state: &mut State, settings: &Settings, least: u64, now: Time) {
        if std::mem::replace(&mut state.is_requesting, true) {
            return;
        }
        let (demand, since) = state.demand;
        state.demand = (demand * fading(now.since(since), HORIZON), now);
        let target = state.target(settings, state.demand.0);
        state.demand.0 += std::mem::take(&mut state.spent) as f64;
        let gathering = settings.terms.rate.interval()
            * if settings.exact {
                0
            } else {
                settings.terms.largest_lease()
            } as f64;
        let request = LeaseRequest {
            key: format!("{}{}", settings.key_start, self.key_end),
            least,
            most: target
                .max(state.wanted)
                .saturating_sub(state.in_hand(now))
                .max(least),
            arguments: settings.terms.arguments(),
            placed: (now, Instant::now()),
            pause: PAUSE.min(Duration::from_nanos(gathering as u64)),
            lease: Arc::clone(self),
        };
        state.is_requesting = settings.store.place(request);
    }
}

impl State {
    fn in_hand(&mut self, now: Time) -> u64 {
        self.stock
            .retain(|&(permits, expires)| permits > 0 && expires > now);
        self.stock.iter().map(|(permits, _)| permits).sum()
    }

    /// How many permits to hold: no more than have lately been spent, so a lease at most doubles.
    fn target(&self, settings: &Settings, demand: f64) -> u64 {
        let target = (demand as u64 + self.spent).min(settings.terms.largest_lease());
        if settings.exact || target < 2 {
            0
        } else {
            target
        }
    }

    fn is_cut_off(&self, settings: &Settings, now: Time) -> bool {
        now < self.failed_until || !settings.store.is_up()
    }

    fn fits_in_outage(&mut self, settings: &Settings, ask: &Ask<'_>) -> Result<(), Wait> {
        match settings.outage {
            Outage::Allow => return Ok(()),
            Outage::Refuse => return Err(Wait::Until(ask.now + RETRY)),
            Outage::Share => {}
        }
        let (bucket, level) = self.fallback.get_or_insert_with(|| {
            let (share, terms) = (
                self.share.get().unwrap_or(settings.first_share),
                settings.terms,
            );
            let burst = ((f64::from(terms.capacity) * share) as u32).max(1);
            let (bucket, mut level) = (
                TokenBucket::new(terms.rate.permits * share, terms.rate.period).burst(burst),
                0,
            );
            // It starts with its share of what the store last had, not with a fresh burst.
            let left = self
                .left_in_store
                .map_or(burst, |left| (left as f64 * share).ceil() as u32);
            drop(bucket.spend(&mut level, &Ask::new(ask.now, burst.saturating_sub(left))));
            (bucket, level)
        });
        // A cost that is too large for this client's share will fit again once the store is back.
        bucket.fits(level, ask).map_err(|wait| {
            if wait == Wait::Never {
                Wait::Until(ask.now + RETRY)
            } else {
                wait
            }
        })
    }
}

impl LeaseRequest {
    /// When the calls that wait for it must be decided without it.
    pub(super) fn deadline(&self, timeout: Duration) -> Instant {
        self.placed.1 + timeout
    }

    /// Hands the store's answer to the lease; `None` if there is none.
    pub(super) fn settle(self, answer: Option<Answer>) {
        let (placed, now) = (self.placed.0, self.placed.0 + self.placed.1.elapsed());
        let mut state = self.lease.state.locked();
        state.is_requesting = false;
        if let Some((granted, left, wait, good_for, total)) = answer {
            let window_ends = if good_for == 0 {
                Time::NEVER
            } else {
                placed + Duration::from_micros(good_for)
            };
            state
                .stock
                .push_back((granted, window_ends.min(now + LEASE)));
            state.share.note(granted, total, now);
            (state.left_in_store, state.fallback) = (Some(left), None);
            if granted < self.most || wait > 0 {
                (state.short, state.wanted) = (
                    (
                        now + self.pause.max(Duration::from_micros(wait)),
                        self.least,
                    ),
                    0,
                );
            }
        } else {
            (state.failed_until, state.wanted) = (now + RETRY, 0);
        }
        drop(state);
        self.lease.answered.notify();
    }
}
