//! One try at placing a call: route, pick, check readiness, take the tokens, call.

use std::time::Duration;

use super::hooks::Attempt;
use super::search::search;
use super::state::{Blocked, CallState, ClusterState, Sent};
use crate::balance::{Candidates, LoadBalance};
use crate::discovery::Snapshot;
use crate::error::Error;
use crate::health::{CallKind, Placement, Reach};
use crate::limit::{Ask, Demand, Denial, Grant, Limiter, LimiterSet};
use crate::policy::{LimitKind, Resolved};
use crate::provider::{InFlight, NotReady, Provider, ProviderService, ServiceGuard, Subset};
use crate::queue::{AdmitContext, Patience, Resource};
use crate::route::{self, Chain};
use crate::time::Time;
use crate::trace::event;

/// The owners of resources. A provider's limits are owned by its id, which starts at 1.
pub(super) const WHOLE_CLUSTER: u64 = 0;
/// Added to a provider's id, for its readiness.
pub(super) const READINESS: u64 = 1 << 62;
/// A nested call that finds a provider's lock held tries again after this long.
const LOCK_RETRY: Duration = Duration::from_millis(1);
/// Far longer than limiters take to hand their counts over. The new snapshot ends the wait.
const HAND_OVER: Duration = Duration::from_secs(5);

/// Finds a provider for a call, or says what it must wait for. The reservation does not borrow the
/// request, which can then be moved into it.
#[inline]
pub(super) fn reserve<'a, S: ProviderService<Req>, Req>(
    cluster: &'a ClusterState<S, Req>,
    snapshot: &'a Snapshot<S, Req>,
    policy: &Resolved<'_, Req>,
    request: &Req,
    call: &CallState,
    cx: &AdmitContext<'_>,
) -> Result<Reservation<'a, S, Req>, Blocked> {
    let mut demand = Demand::new();
    policy.read_demand(request, &mut demand);
    let ask = &demand.ask_at(cx.date);
    Dispatch {
        cluster,
        snapshot,
        request,
        call,
        cx,
        policy,
        ask,
    }
    .reserve()
}

/// One try at placing a call, on one snapshot.
pub(super) struct Dispatch<'a, 'r, S: ProviderService<Req>, Req> {
    pub(super) cluster: &'a ClusterState<S, Req>,
    pub(super) snapshot: &'a Snapshot<S, Req>,
    pub(super) request: &'r Req,
    pub(super) call: &'r CallState,
    pub(super) cx: &'r AdmitContext<'r>,
    pub(super) policy: &'r Resolved<'r, Req>,
    /// The call's cost, priority and keys.
    pub(super) ask: &'r Ask<'r>,
}

/// A provider that is locked, ready and paid for.
pub(super) struct Reservation<'a, S, Req> {
    service: ServiceGuard<'a, S, Req>,
    provider: &'a Provider,
    kind: CallKind,
    grant: Grant,
    cost: u32,
    now: Time,
}

impl<'a: 'r, 'r, S: ProviderService<Req>, Req> Dispatch<'a, 'r, S, Req> {
    #[inline]
    fn reserve(&self) -> Result<Reservation<'a, S, Req>, Blocked> {
        let subset = self.route(|chain, context| chain.route(self.request, context));
        // A call that no route allows must not wait for a token first.
        if !subset.is_empty() {
            self.limits(None, self.cx, LimiterSet::check)?;
        }
        let mut failed = None;
        // With waiters or earlier attempts, there is more to weigh than a first pick.
        if !self.call.is_restricted() && self.cx.is_newcomer() && !self.cx.is_behind_others() {
            let candidates = self.candidates(&subset);
            let pick = self.strategy().pick(self.request, &candidates);
            if let Some(pick) = pick.filter(|pick| candidates.contains(pick.index())) {
                match self.claim(pick.index(), Reach::Well) {
                    Ok(reservation) => return Ok(reservation),
                    Err(blocked) => failed = Some((pick, blocked)),
                }
            }
        }
        search(self, &subset, failed)
    }

    #[inline]
    pub(super) fn route<T>(&self, run: impl FnOnce(&'a Chain<Req>, route::Context<'_>) -> T) -> T {
        let context = route::Context {
            fleet: &self.snapshot.fleet,
            now: self.cx.now,
            seed: &|| self.call.seed(&self.cluster.random),
            tried: &self.call.tried,
            has_room: &|index| self.will_have_room(index),
        };
        run(&self.snapshot.chain, context)
    }

    #[inline]
    pub(super) fn strategy(&self) -> &'a dyn LoadBalance<Req> {
        &*self.snapshot.strategies[self.policy.strategy()]
    }

    #[inline]
    pub(super) fn candidates<'s>(&'s self, subset: &'s Subset) -> Candidates<'s> {
        let ClusterState {
            context, random, ..
        } = self.cluster;
        let mut all = Candidates::new(&self.snapshot.fleet, subset, context, random, self.cx.now);
        (all.strategy, all.key) = (self.policy.strategy(), Some(&self.call.key));
        all
    }

    /// Whether a provider seems ready and has the tokens. It spends nothing and locks no service.
    pub(super) fn check_provider(&self, index: usize) -> Result<(), Blocked> {
        self.limits(Some(index), self.cx, LimiterSet::check)?;
        let (provider, readiness) = (&self.snapshot.fleet[index], self.readiness(index));
        let is_busy = (provider.state.availability).is_busy(self.cx.wakeup(readiness));
        match is_busy || self.cx.cost_ahead(readiness, self.ask.priority) > 0 {
            true => Err(self.blocked(index, NotReady::Pending)),
            false => Ok(()),
        }
    }

    /// Whether a provider has room, or lacks only a connection or a store's answer that is on its way.
    fn will_have_room(&self, index: usize) -> bool {
        self.check_provider(index).err().is_none_or(|blocked| {
            blocked.patience == Patience::Answer || self.cx.now < blocked.connected_by
        })
    }

    /// Readies one provider for the call. Tokens are taken last, so none is spent on a call not sent.
    #[inline]
    pub(super) fn claim(
        &self,
        index: usize,
        reach: Reach,
    ) -> Result<Reservation<'a, S, Req>, Blocked> {
        let provider = &self.snapshot.fleet[index];
        let mut waited = false;
        let Some(mut service) = self.lock(index, &mut waited) else {
            return Err(self.blocked(index, NotReady::Locked));
        };
        if let Err(why) = self.ready(index, &mut service) {
            return Err(self.blocked(index, why));
        }
        // A reading from before the wait would grant a second burst.
        let fresh = waited.then(|| self.cx.at(self.cluster.context.clock.now()));
        let cx = fresh.as_ref().unwrap_or(self.cx);
        let (health, detector) = (&provider.state.health, &self.cluster.context.detector);
        let kind = match detector.has_penalties(cx.now) && health.has_penalty(cx.now) {
            true => (health.enter(reach, detector.progress(cx.now), cx.now))
                .ok_or_else(|| self.blocked(index, NotReady::Gone))?,
            false => CallKind::Ordinary,
        };
        let mut grant = Grant::default();
        if let Err(blocked) = self.pay(index, cx, &mut grant) {
            if kind == CallKind::Probe {
                health.circuit.free_probe();
                self.cluster.context.note_change();
            }
            return Err(blocked);
        }
        if kind != CallKind::Ordinary {
            health.on_sent(kind, detector.progress(cx.now), cx.now);
        }
        Ok(Reservation {
            service,
            provider,
            kind,
            grant,
            cost: self.ask.cost,
            now: cx.now,
        })
    }

    /// Locks a provider's service, unless a nested call finds it held. Sets `waited` if it was held:
    /// returning that beside the guard costs 15 ns in copies.
    #[inline]
    fn lock(&self, index: usize, waited: &mut bool) -> Option<ServiceGuard<'a, S, Req>> {
        let endpoint = &self.snapshot.members[index].endpoint;
        endpoint.try_lock().or_else(|| {
            *waited = true;
            (!self.call.is_nested).then(|| endpoint.lock())
        })
    }

    /// Whether a locked service is ready, and no waiter is ahead for it.
    #[inline]
    fn ready(&self, index: usize, service: &mut ServiceGuard<'a, S, Req>) -> Result<(), NotReady> {
        if self.cx.cost_ahead(self.readiness(index), self.ask.priority) > 0 {
            return Err(NotReady::Pending);
        }
        service
            .poll_ready()
            .inspect_err(|&why| self.await_readiness(index, why))
    }

    /// Asks the service itself whether it is ready.
    pub(super) fn check_service(&self, index: usize) -> Result<(), Blocked> {
        let readiness = match self.lock(index, &mut false) {
            Some(mut service) => self.ready(index, &mut service),
            None => Err(NotReady::Locked),
        };
        readiness.map_err(|why| self.blocked(index, why))
    }

    #[cold]
    fn await_readiness(&self, index: usize, why: NotReady) {
        let availability = &self.snapshot.fleet[index].state.availability;
        if why == NotReady::Pending
            && let Some(wakeup) = self.cx.wakeup(self.readiness(index))
            && !availability.is_busy(Some(wakeup))
        {
            // Its waker fired before the wake-up was left with it.
            wakeup.wake();
        }
    }

    /// Takes the tokens of every limit of the provider and of the cluster, or none.
    #[inline]
    fn pay(&self, index: usize, cx: &AdmitContext<'_>, grant: &mut Grant) -> Result<(), Blocked> {
        let mut taken = 0;
        for owner in [Some(index), None] {
            let take = |limiter: &LimiterSet, ask: &Ask<'_>| {
                limiter.acquire(ask).map(|more| grant.merge(more))?;
                taken += 1;
                Ok(())
            };
            if let Err(blocked) = self.limits(owner, cx, take) {
                self.refund(index, cx, taken, &blocked);
                return Err(blocked);
            }
        }
        if taken > 0 && self.snapshot.is_handed_over() {
            let blocked = Blocked {
                until: cx.now + HAND_OVER,
                patience: Patience::Answer,
                ..Blocked::on(Resource::of(WHOLE_CLUSTER), Error::Busy)
            };
            self.refund(index, cx, taken, &blocked);
            return Err(blocked);
        }
        Ok(())
    }

    /// Gives back the tokens of the first `taken` limits, for a call that cannot go after all.
    #[cold]
    fn refund(&self, index: usize, cx: &AdmitContext<'_>, mut taken: usize, blocked: &Blocked) {
        let may_have_misled = taken > 0 || blocked.patience == Patience::Answer;
        for owner in [Some(index), None] {
            let undo = |limiter: &LimiterSet, ask: &Ask<'_>| {
                if taken > 0 {
                    limiter.undo(ask, ask.now);
                    taken -= 1;
                }
                Ok(())
            };
            self.limits(owner, cx, undo).ok();
        }
        // Another call may have seen the tokens gone, and cached a refusal.
        if may_have_misled {
            self.cluster.context.note_change();
        }
    }

    /// Puts `question` to each limit that the call must pass, until one denies it: those of the
    /// provider at `index`, or with `None` those of the whole cluster.
    #[inline(always)]
    fn limits(
        &self,
        index: Option<usize>,
        cx: &AdmitContext<'_>,
        mut question: impl FnMut(&LimiterSet, &Ask<'_>) -> Result<(), Denial>,
    ) -> Result<(), Blocked> {
        let Snapshot {
            fleet,
            members,
            policy,
            ..
        } = self.snapshot;
        let (kind, groups) = match index {
            Some(_) => (LimitKind::Each, &policy.limit_each),
            None if !self.snapshot.has_cluster_limits() => return Ok(()),
            None => (LimitKind::All, &policy.limit_all),
        };
        self.policy.try_groups(
            kind,
            #[inline(always)]
            |group| {
                let (limiter, owner) = match index {
                    Some(at) => (
                        members[at].limiters.get(group, &fleet[at], cx.now),
                        fleet[at].id,
                    ),
                    None => (&self.snapshot.limiters[group], WHOLE_CLUSTER),
                };
                if limiter.is_empty() {
                    return Ok(());
                }
                let scope = groups.groups[group].scope;
                let ask = self.ask.of(Resource { owner, scope }, cx);
                question(limiter, &ask).map_err(|denial| ask.blocked(denial))
            },
        )
    }

    #[inline]
    fn readiness(&self, index: usize) -> Resource {
        Resource::of(self.snapshot.fleet[index].id | READINESS)
    }

    #[inline]
    fn blocked(&self, index: usize, why: NotReady) -> Blocked {
        let mut blocked = Blocked::on(self.readiness(index), Error::Busy);
        let availability = &self.snapshot.fleet[index].state.availability;
        match why {
            NotReady::Pending => blocked.connected_by = availability.connected_by(),
            NotReady::Locked => blocked.until = self.cx.now + LOCK_RETRY,
            NotReady::Gone => blocked.error = Error::NoProvider { cause: None },
        }
        blocked
    }
}

impl<S: ProviderService<Req>, Req> Reservation<'_, S, Req> {
    #[inline]
    pub(super) fn send(
        self,
        mut request: Req,
        cluster: &ClusterState<S, Req>,
        snapshot: &Snapshot<S, Req>,
        call: &CallState,
    ) -> Sent<S::Future> {
        let (provider, now) = (self.provider, self.now);
        for edit in &cluster.hooks.edits {
            let left = |until: Time| (until != Time::NEVER).then(|| until.since(now));
            let attempt = Attempt {
                number: call.number,
                repeats: call.repeats,
                provider,
                elapsed: now.since(call.began),
                time_left: left(call.attempt_expiry(now)),
                deadline: left(call.deadline),
                timeout: call.timeout.or(call.attempt_timeout),
                idle_timeout: call.idle_timeout,
            };
            edit(&mut request, &attempt);
        }
        event!(
            TRACE,
            "picked",
            provider = provider.name(),
            attempt = call.number,
            in_flight = provider.in_flight()
        );
        provider.state.on_sent();
        let paid = (self.grant, self.cost);
        let response = self.service.call(request);
        let upload = (cluster.hooks.upload).and_then(|upload_of| upload_of(response.as_ref()?));
        let placement = Placement {
            kind: self.kind,
            key: call.key.get(),
            is_repeat: call.repeats > 0,
        };
        // Calls with a time limit teach how long calls usually take, and so do all that cross a network.
        let is_timed =
            snapshot.is_timed || call.expiry != Time::NEVER || cluster.hooks.upload.is_some();
        let mut in_flight = InFlight::new(provider, placement, paid, (now, is_timed), upload);
        if call.has_own_limit {
            in_flight.set_callers_limit(call.expiry);
        }
        Sent {
            response,
            in_flight,
        }
    }
}
