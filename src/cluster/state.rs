//! What every clone of a cluster shares, and what is known of one call.

use std::cell::Cell;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;
use tokio::sync::mpsc;
use tower::Service;

use super::hooks::{Hooks, TimeoutFn};
use crate::discovery::{Command, SnapshotCell};
use crate::error::Error;
use crate::health::{Classifier, KeyHash};
use crate::policy::{CallOptions, Resolved};
use crate::provider::{FleetContext, InFlight, ProviderService, is_inside_provider};
use crate::queue::{self, Terms, Ticket};
use crate::random::Random;
use crate::sync::{Lock, Mutex};
use crate::time::Time;

const CACHED_REFUSALS: usize = 64;

/// Why a call has no provider yet, with the error that it ends in if it never gets one.
pub(super) type Blocked = queue::Blocked<Error<Infallible>>;

/// The alignment keeps the count of clones, which changes on every call, off the lines that calls read.
#[repr(align(128))]
pub(super) struct ClusterState<S: ProviderService<Req>, Req> {
    pub(super) snapshot: Arc<SnapshotCell<S, Req>>,
    pub(super) context: Arc<FleetContext>,
    pub(super) random: Random,
    pub(super) hooks: Hooks<S, Req>,
    pub(super) classifier: Classifier<S::Response, S::Error>,
    pub(super) refusals: RefusalCache,
    pub(super) commands: mpsc::Sender<Command<S, Req>>,
    pub(super) runtime: tokio::runtime::Handle,
    /// A pointer, because queueing needs `'static` and the way of a call must not; see [`ProviderService`].
    pub(super) enqueue: fn(QueuedCall<S, Req>, Terms, Blocked) -> CallTicket<S, Req>,
}

/// What is known of a call beyond its request.
#[derive(Clone)]
pub(super) struct CallState {
    pub(super) began: Time,
    /// When the response must have arrived: the sooner of the timeout and the deadline.
    pub(super) expiry: Time,
    /// When a streamed response must have ended.
    pub(super) deadline: Time,
    /// Whether its time limits are its caller's, and not the policy's.
    pub(super) has_own_limit: bool,
    pub(super) timeout: Option<Duration>,
    pub(super) attempt_timeout: Option<Duration>,
    pub(super) idle_timeout: Option<Duration>,
    /// 1 for the first attempt.
    pub(super) number: u32,
    /// How many earlier attempts were not resent, and so may have been seen.
    pub(super) repeats: u32,
    /// The ids of the providers that earlier attempts went to.
    pub(super) tried: SmallVec<[u64; 2]>,
    /// Whether to use one of those again, if no other is up.
    pub(super) may_revisit: bool,
    /// Whether to use a provider that has a penalty, if no other will do.
    pub(super) may_fall_back: bool,
    /// Whether it is about to be refused, and so is looking only at providers that have a penalty.
    pub(super) is_last_resort: bool,
    /// False for a hedge or a fork: one that had to wait would only add to the load.
    pub(super) may_wait: bool,
    /// Whether it was made from inside a provider, and so must not sleep on a provider's lock.
    pub(super) is_nested: bool,
    /// The one provider that a broadcast's attempt is for.
    pub(super) only: Option<u64>,
    /// Random bits for routers. They are drawn once, so a split cannot drift between tries.
    pub(super) seed: Cell<Option<u64>>,
    /// The hash of its key, if the strategy went by one.
    pub(super) key: Cell<Option<KeyHash>>,
    /// The provider whose shared limit is fetching this call's permit.
    pub(super) awaited: Cell<Option<u64>>,
}

impl CallState {
    #[inline]
    pub(super) fn new(began: Time) -> Self {
        Self {
            began,
            expiry: Time::NEVER,
            deadline: Time::NEVER,
            has_own_limit: false,
            timeout: None,
            attempt_timeout: None,
            idle_timeout: None,
            number: 1,
            repeats: 0,
            tried: SmallVec::new(),
            may_revisit: false,
            may_fall_back: true,
            is_last_resort: false,
            may_wait: true,
            is_nested: is_inside_provider(),
            only: None,
            seed: Cell::new(None),
            key: Cell::new(None),
            awaited: Cell::new(None),
        }
    }

    /// Takes the time limits from the call's own options, its policy and the request.
    #[inline]
    pub(super) fn set_times<S: Service<Req>, Req>(
        &mut self,
        request: &Req,
        options: &CallOptions,
        policy: &Resolved<'_, Req>,
        hooks: &Hooks<S, Req>,
    ) {
        let shortest = |hooks: &[TimeoutFn<Req>], given: Option<Duration>| {
            hooks.iter().filter_map(|of| of(request)).chain(given).min()
        };
        let after = |span: Option<Duration>| span.map_or(Time::NEVER, |span| self.began + span);
        let usual = (policy.timeout(), policy.deadline());
        let deadline = shortest(&hooks.deadlines, options.deadline.unwrap_or(usual.1));
        self.timeout = shortest(&hooks.timeouts, options.timeout.unwrap_or(usual.0));
        self.deadline = after(deadline);
        self.has_own_limit = (self.timeout, deadline) != usual;
        self.expiry = after(self.timeout).min(self.deadline);
        self.attempt_timeout =
            (options.attempt_timeout).unwrap_or_else(|| policy.attempt_timeout());
        self.idle_timeout = (options.idle_timeout).unwrap_or_else(|| policy.idle_timeout());
    }

    /// Whether some providers of its route are not open to it.
    #[inline]
    pub(super) fn is_restricted(&self) -> bool {
        self.number > 1 || self.only.is_some() || self.is_last_resort
    }

    /// When an attempt that is sent at `sent` runs out of time.
    #[inline]
    pub(super) fn attempt_expiry(&self, sent: Time) -> Time {
        let own = self.attempt_timeout.map_or(Time::NEVER, |span| sent + span);
        own.min(self.expiry)
    }

    #[inline]
    pub(super) fn note_tried(&mut self, provider: u64) {
        if !self.tried.contains(&provider) {
            self.tried.push(provider);
        }
    }

    pub(super) fn seed(&self, random: &Random) -> u64 {
        let seed = self.seed.get().unwrap_or_else(|| random.next());
        self.seed.set(Some(seed));
        seed
    }
}

/// A call in the wait queue.
pub(super) struct QueuedCall<S: ProviderService<Req>, Req> {
    pub(super) cluster: Arc<ClusterState<S, Req>>,
    pub(super) request: Option<Req>,
    pub(super) call: CallState,
}

pub(super) type CallTicket<S, Req> = Ticket<Dequeued<S, Req>, Error<Infallible>>;

/// A call that has left the queue, and has not been refused.
pub(super) enum Dequeued<S: ProviderService<Req>, Req> {
    Sent(Sent<S::Future>),
    /// It would be, unless a provider that has a penalty can take it.
    ForLastResort(Box<(QueuedCall<S, Req>, Blocked)>),
}

/// An attempt that a provider has been given.
pub(super) struct Sent<F> {
    /// `None` if the provider's `call` panicked.
    pub(super) response: Option<F>,
    pub(super) in_flight: InFlight,
}

/// For each set of providers that was lately found out of tokens: until when. A flood of refusals
/// then need not scan the set again. An entry holds while the fleet's count of changes is the same.
pub(super) struct RefusalCache([Mutex<(u64, u64, Time)>; CACHED_REFUSALS]);

impl RefusalCache {
    pub(super) fn new() -> Self {
        Self(std::array::from_fn(|_| Mutex::default()))
    }

    pub(super) fn get(&self, set: u64, changes: u64) -> Option<Time> {
        let (known, seen, until) = *self.0[set as usize % CACHED_REFUSALS].locked();
        ((known, seen) == (set, changes)).then_some(until)
    }

    pub(super) fn insert(&self, set: u64, changes: u64, until: Time) {
        *self.0[set as usize % CACHED_REFUSALS].locked() = (set, changes, until);
    }
}
