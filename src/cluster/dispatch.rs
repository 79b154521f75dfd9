//! One try at placing a call: route, pick, check readiness, take the tokens, call.

use smallvec::SmallVec;

use super::hooks::Attempt;
use super::search::search;
use super::state::{Blocked, CallState, ClusterState, Sent};
use crate::balance::{Candidates, LoadBalance};
use crate::discovery::Snapshot;
use crate::error::Error;
use crate::health::CallKind;
use crate::limit::{Ask, Demand, Grant, Limiter, LimiterSet};
use crate::policy::Resolved;
use crate::provider::{InFlight, NotReady, Provider, ProviderService, ServiceGuard, Subset};
use crate::queue::{AdmitContext, Patience, Resource};
use crate::route::{self, Chain};
use crate::trace::event;

/// The owners of resources. A provider's limits are owned by its id, which starts at 1.
pub(super) const WHOLE_CLUSTER: u64 = 0;
/// Added to a provider's id, for its readiness.
pub(super) const READINESS: u64 = 1 << 62;
/// A nested call that finds a provider's lock held tries again after this long.
const LOCK_RETRY: std::time::Duration = std::time::Duration::from_millis(1);

/// One try at placing a call, on one snapshot. What it returns borrows only for `'a`, so that the
/// request can then be moved.
pub(super) struct Dispatch<'a, 'r, S: ProviderService<Req>, Req> {
    pub(super) cluster: &'a ClusterState<S, Req>,
    pub(super) snapshot: &'a Snapshot<S, Req>,
    pub(super) request: &'r Req,
    pub(super) call: &'r CallState,
    pub(super) cx: &'r AdmitContext<'r>,
    pub(super) demand: Demand<'r>,
    strategy: usize,
    /// The groups of limits that the call must pass.
    pub(super) limit_each: SmallVec<[usize; 2]>,
    limit_all: SmallVec<[usize; 2]>,
}

/// A provider that is locked, ready and paid for.
pub(super) struct Reservation<'a, S, Req> {
    service: ServiceGuard<'a, S, Req>,
    provider: &'a Provider,
    in_flight: InFlight,
}

impl<'a: 'r, 'r, S: ProviderService<Req>, Req> Dispatch<'a, 'r, S, Req> {
    #[inline]
    pub(super) fn new(
        cluster: &'a ClusterState<S, Req>,
        snapshot: &'a Snapshot<S, Req>,
        policy: &Resolved<'_, Req>,
        request: &'r Req,
        call: &'r CallState,
        cx: &'r AdmitContext<'r>,
    ) -> Self {
        Self {
            cluster,
            snapshot,
            request,
            call,
            cx,
            demand: policy.demand(&snapshot.policy.keys, request),
            strategy: policy.strategy(),
            limit_each: policy.limit_each(),
            limit_all: policy.limit_all(),
        }
    }

    /// Finds a provider for the call, or says what it must wait for.
    #[inline]
    pub(super) fn reserve(&self) -> Result<Reservation<'a, S, Req>, Blocked> {
        self.check(self.cluster_limits(self.cx))?;
        let subset = self.route(|chain, context| chain.route(self.request, context));
        // With waiters or earlier attempts, there is more to weigh than a first pick.
        if self.call.is_restricted() || !self.cx.is_newcomer() || self.cx.is_behind_others() {
            return search(self, &subset, None);
        }
        let candidates = self.candidates(&subset);
        match self.strategy().pick(self.request, &candidates) {
            Some(pick) if candidates.contains(pick.index()) => self
                .claim(pick.index(), false)
                .or_else(|blocked| search(self, &subset, Some((pick, blocked)))),
            _ => search(self, &subset, None),
        }
    }

    #[inline]
    pub(super) fn route<T>(&self, run: impl FnOnce(&'a Chain<Req>, route::Context<'_>) -> T) -> T {
        let context = route::Context {
            fleet: &self.snapshot.fleet,
            now: self.cx.now,
            seed: &|| self.call.seed(&self.cluster.random),
            tried: &self.call.tried,
            has_room: &|index| self.check_provider(index).is_ok(),
        };
        run(&self.snapshot.chain, context)
    }

    #[inline]
    pub(super) fn strategy(&self) -> &'a dyn LoadBalance<Req> {
        &*self.snapshot.strategies[self.strategy]
    }

    #[inline]
    pub(super) fn candidates<'s>(&'s self, subset: &'s Subset) -> Candidates<'s> {
        let ClusterState {
            context, random, ..
        } = self.cluster;
        let mut all = Candidates::new(&self.snapshot.fleet, subset, context, random, self.cx.now);
        all.strategy = self.strategy;
        all
    }

    /// Whether a provider seems ready and has the tokens. It spends nothing and locks no service.
    pub(super) fn check_provider(&self, index: usize) -> Result<(), Blocked> {
        self.check(self.provider_limits(index, self.cx))?;
        let (provider, readiness) = (&self.snapshot.fleet[index], self.readiness(index));
        let is_busy = (provider.state.availability).is_busy(self.cx.wakeup(readiness));
        match is_busy || self.cx.cost_ahead(readiness, self.demand.priority) > 0 {
            true => Err(Blocked::on(readiness, Error::Busy)),
            false => Ok(()),
        }
    }

    /// Readies one provider for the call. Tokens are taken last, so none is spent on a call not sent.
    #[inline]
    pub(super) fn claim(
        &self,
        index: usize,
        even_if_ejected: bool,
    ) -> Result<Reservation<'a, S, Req>, Blocked> {
        let provider = &self.snapshot.fleet[index];
        let (service, waited) = self.lock_ready(index)?;
        // A reading from before the wait would grant a second burst.
        let fresh = waited.then(|| self.cx.at(self.cluster.context.clock.now()));
        let cx = fresh.as_ref().unwrap_or(self.cx);
        let circuit = &provider.state.circuit;
        let kind = (circuit.enter(cx.now))
            .or(even_if_ejected.then_some(CallKind::Ordinary))
            .ok_or_else(|| self.down(index))?;
        let grant = self.pay(index, cx).inspect_err(|_| {
            if kind == CallKind::Probe {
                circuit.free_probe();
                self.cluster.context.note_change();
            }
        })?;
        let (paid, is_timed) = ((grant, self.demand.cost), self.snapshot.is_timed);
        Ok(Reservation {
            in_flight: InFlight::begin(&provider.state, kind, paid, cx.now, is_timed),
            service,
            provider,
        })
    }

    /// Locks a provider's service if it is ready. Also says whether that meant waiting for the lock.
    #[inline]
    pub(super) fn lock_ready(
        &self,
        index: usize,
    ) -> Result<(ServiceGuard<'a, S, Req>, bool), Blocked> {
        let (endpoint, readiness) = (
            &self.snapshot.members[index].endpoint,
            self.readiness(index),
        );
        let busy = || Blocked::on(readiness, Error::Busy);
        if self.cx.cost_ahead(readiness, self.demand.priority) > 0 {
            return Err(busy());
        }
        let (mut service, waited) = match endpoint.try_lock() {
            Some(service) => (service, false),
            None if self.call.is_nested => {
                let until = self.cx.now + LOCK_RETRY;
                return Err(Blocked { until, ..busy() });
            }
            None => (endpoint.lock(), true),
        };
        match service.poll_ready() {
            Ok(()) => Ok((service, waited)),
            Err(NotReady::Gone) => Err(self.down(index)),
            Err(NotReady::Pending) => {
                let availability = &self.snapshot.fleet[index].state.availability;
                if let Some(wakeup) = self.cx.wakeup(readiness)
                    && !availability.is_busy(Some(wakeup))
                {
                    // Its waker fired before the wake-up was left with it.
                    wakeup.wake();
                }
                Err(busy())
            }
        }
    }

    /// Takes the tokens of every limit of the provider and of the cluster, or none.
    #[inline]
    fn pay(&self, index: usize, cx: &AdmitContext<'_>) -> Result<Grant, Blocked> {
        let limits = || (self.provider_limits(index, cx)).chain(self.cluster_limits(cx));
        let mut grant = Grant::default();
        for (taken, (limiter, ask)) in limits().enumerate() {
            match limiter.acquire(&ask) {
                Ok(more) => grant = grant.and(more),
                Err(denial) => {
                    let blocked: Blocked = ask.blocked(denial);
                    (limits().take(taken)).for_each(|(paid, ask)| paid.undo(&ask, ask.now));
                    // Another call may have seen the tokens gone, and cached a refusal.
                    if taken > 0 || blocked.patience == Patience::Answer {
                        self.cluster.context.note_change();
                    }
                    return Err(blocked);
                }
            }
        }
        Ok(grant)
    }

    #[inline]
    fn check<'l>(
        &self,
        mut limits: impl Iterator<Item = (&'l LimiterSet, Ask<'l>)>,
    ) -> Result<(), Blocked> {
        limits.try_for_each(|(limiter, ask)| limiter.check(&ask).map_err(|no| ask.blocked(no)))
    }

    #[inline]
    fn provider_limits<'l>(
        &'l self,
        index: usize,
        cx: &'l AdmitContext<'l>,
    ) -> impl Iterator<Item = (&'l LimiterSet, Ask<'l>)> {
        let (provider, member) = (&self.snapshot.fleet[index], &self.snapshot.members[index]);
        self.limit_each.iter().filter_map(move |&group| {
            let limiter = member.limiters.get(group, provider, cx.now);
            let scope = self.snapshot.policy.limit_each.groups[group].scope;
            let owner = provider.id;
            (!limiter.is_empty()).then(|| (limiter, self.demand.ask(Resource { owner, scope }, cx)))
        })
    }

    #[inline]
    fn cluster_limits<'l>(
        &'l self,
        cx: &'l AdmitContext<'l>,
    ) -> impl Iterator<Item = (&'l LimiterSet, Ask<'l>)> {
        self.limit_all.iter().filter_map(move |&group| {
            let limiter = Some(&self.snapshot.limiters[group]).filter(|set| !set.is_empty())?;
            let scope = self.snapshot.policy.limit_all.groups[group].scope;
            let owner = WHOLE_CLUSTER;
            Some((limiter, self.demand.ask(Resource { owner, scope }, cx)))
        })
    }

    #[inline]
    fn readiness(&self, index: usize) -> Resource {
        Resource::of(self.snapshot.fleet[index].id | READINESS)
    }

    #[cold]
    fn down(&self, index: usize) -> Blocked {
        Blocked::on(self.readiness(index), Error::NoProvider { cause: None })
    }
}

impl<S: ProviderService<Req>, Req> Reservation<'_, S, Req> {
    #[inline]
    pub(super) fn send(
        self,
        mut request: Req,
        cluster: &ClusterState<S, Req>,
        call: &CallState,
    ) -> Sent<S::Future> {
        let (provider, now) = (self.provider, self.in_flight.sent_at());
        for edit in &cluster.hooks.edits {
            let deadline = call.attempt_deadline(now);
            let attempt = Attempt {
                number: call.number,
                provider,
                elapsed: now.since(call.began),
                time_left: (deadline != crate::Time::NEVER).then(|| deadline.since(now)),
            };
            edit(&mut request, &attempt);
        }
        event!(
            TRACE,
            "picked",
            provider = provider.name(),
            attempt = call.number,
            in_flight = provider.in_flight() - 1
        );
        Sent {
            response: self.service.call(request),
            in_flight: self.in_flight,
            provider: provider.id,
        }
    }
}
