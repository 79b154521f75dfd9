//! The way of one attempt: route, pick, check readiness, take the tokens, call.

use std::cell::Cell;
use std::pin::Pin;

use pin_project_lite::pin_project;
use smallvec::SmallVec;

use super::failover::Attempt;
use super::shared::Shared;
use crate::balance::{Candidates, Pick};
use crate::directory::{Member, ProviderService, Snapshot};
use crate::health::{Outcome, Passage};
use crate::limit::line::{Blocked, Cause, Turn};
use crate::limit::{Demand, Limiter};
use crate::provider::{InFlight, Miss, Provider, Ready, Subset};
use crate::route;
use crate::time::Time;
use crate::trace::event;

/// Waiters for the whole cluster's limit queue under this; those for a provider, under its id.
pub(super) const WHOLE_CLUSTER: u64 = u64::MAX;

/// What is known of a call beyond its request.
#[derive(Clone)]
pub(super) struct Plan {
    /// The providers that earlier attempts went to.
    pub(super) tried: SmallVec<[u64; 2]>,
    /// Whether to use one of those again, if no other is up.
    pub(super) may_revisit: bool,
    /// The one provider that a broadcast's attempt is for.
    pub(super) only: Option<u64>,
    pub(super) luck: Cell<Option<u64>>,
    /// The provider, by index and id, whose shared limit is fetching this call's permit.
    pub(super) awaited: Cell<Option<(usize, u64)>>,
    pub(super) number: u32,
    pub(super) began: Time,
    pub(super) deadline: Time,
}

impl Plan {
    #[inline]
    pub(super) fn first() -> Self {
        Self {
            tried: SmallVec::new(),
            may_revisit: false,
            only: None,
            luck: Cell::new(None),
            awaited: Cell::new(None),
            number: 1,
            began: Time::ZERO,
            deadline: Time::NEVER,
        }
    }

    #[inline]
    pub(super) fn is_restricted(&self) -> bool {
        self.number > 1 || self.only.is_some()
    }
}

pin_project! {
    /// An attempt that a provider has been given. A dispatch fills it in where it lies.
    pub(super) struct Sent<F> {
        #[pin]
        pub(super) response: Option<F>,
        pub(super) in_flight: InFlight,
        // Ids start at 1.
        pub(super) provider: u64,
    }
}

impl<F> Sent<F> {
    #[inline]
    pub(super) fn vacant() -> Self {
        Self {
            response: None,
            in_flight: InFlight::vacant(),
            provider: 0,
        }
    }

    #[inline]
    pub(super) fn parts(self: Pin<&mut Self>) -> (Option<Pin<&mut F>>, &mut InFlight) {
        let this = self.project();
        (this.response.as_pin_mut(), this.in_flight)
    }
}

/// A provider that is locked, ready and paid for.
pub(super) struct Reservation<'a, S> {
    ready: Ready<'a, S>,
    provider: &'a Provider,
}

/// Why one provider did not take a call.
pub(super) enum Obstacle {
    Down,
    Busy(Blocked),
    /// No provider would have: the cluster's own limit is spent.
    Cluster(Blocked),
}

/// One try at placing a call, on one snapshot.
pub(super) struct Dispatch<'a, 'r, S: ProviderService<Req>, Req> {
    pub(super) shared: &'a Shared<S, Req>,
    pub(super) snapshot: &'a Snapshot<S, Req>,
    pub(super) request: &'r Req,
    pub(super) demand: &'r Demand<'r>,
    pub(super) plan: &'r Plan,
    pub(super) turn: &'r Turn<'r>,
}

impl<S: ProviderService<Req>, Req> Shared<S, Req> {
    /// Moves the request from `slot` to a provider, or says what it must wait for.
    #[inline(always)]
    pub(super) fn dispatch(
        &self,
        snapshot: &Snapshot<S, Req>,
        slot: &mut Option<Req>,
        plan: &Plan,
        turn: &Turn<'_>,
        sent: &mut Sent<S::Future>,
    ) -> Result<(), Blocked> {
        let request = slot.as_ref().ok_or(Blocked::PANICKED)?;
        let read = self.read_demand(request);
        let demand = read.as_ref().unwrap_or(Demand::PLAIN);
        let dispatch = Dispatch {
            shared: self,
            snapshot,
            request,
            demand,
            plan,
            turn,
        };
        let reservation = dispatch.reserve(&mut sent.in_flight)?;
        drop(read);
        let request = slot.take().ok_or(Blocked::PANICKED)?;
        self.send(reservation, request, plan, turn, sent)
    }

    /// `None` if every request makes the default demand.
    #[inline]
    pub(super) fn read_demand<'r>(&self, request: &'r Req) -> Option<Demand<'r>> {
        (!self.hooks.demand.is_plain()).then(|| self.hooks.demand.read(request))
    }

    #[inline(always)]
    fn send(
        &self,
        Reservation { ready, provider }: Reservation<'_, S>,
        mut request: Req,
        plan: &Plan,
        turn: &Turn<'_>,
        sent: &mut Sent<S::Future>,
    ) -> Result<(), Blocked> {
        for edit in &self.hooks.edits {
            let by_attempt = self
                .timeouts
                .attempt
                .map_or(Time::NEVER, |limit| turn.now + limit);
            let deadline = Some(plan.deadline.min(by_attempt)).filter(|&time| time != Time::NEVER);
            let elapsed = turn.now.since(plan.began);
            let time_left = deadline.map(|deadline| deadline.since(turn.now));
            edit(
                &mut request,
                &Attempt {
                    number: plan.number,
                    provider,
                    elapsed,
                    time_left,
                },
            );
        }
        event!(
            TRACE,
            "picked",
            provider = provider.name(),
            attempt = plan.number,
            in_flight = provider.in_flight() - 1
        );
        sent.provider = provider.id();
        if ready.send(request, &mut sent.response) {
            return Ok(());
        }
        sent.in_flight.take().finish(Outcome::ProviderFault);
        Err(Blocked::on(provider.id(), Cause::Panicked))
    }
}

impl<'a, S: ProviderService<Req>, Req> Dispatch<'a, '_, S, Req> {
    #[inline(always)]
    fn reserve(&self, call: &mut InFlight) -> Result<Reservation<'a, S>, Blocked> {
        let Snapshot {
            balance, limiter, ..
        } = self.snapshot;
        if let Some(limiter) = limiter {
            self.turn.check(&**limiter, self.demand, WHOLE_CLUSTER)?;
        }
        let subset = self.route(|chain, context| chain.route(self.request, context));
        // In the line, or for a second attempt, there is more to weigh than a first pick.
        if self.plan.is_restricted()
            || self.turn.queued.is_some()
            || self.plan.awaited.get().is_some()
        {
            return self.search(&subset, None, call);
        }
        let pick = balance.pick(self.request, &self.candidates(&subset));
        let Some(pick @ (Pick::Prefer(index) | Pick::Only(index))) = pick else {
            return self.search(&subset, None, call);
        };
        match self.claim(&subset, index, false, call) {
            Ok(reservation) => Ok(reservation),
            Err(obstacle) => self.search(&subset, Some((pick, obstacle)), call),
        }
    }

    #[inline(always)]
    pub(super) fn route<'s, T>(
        &'s self,
        run: impl FnOnce(&'a route::Chain<Req>, route::Context<'_>) -> T,
    ) -> T {
        let context = route::Context {
            fleet: &self.snapshot.fleet,
            now: self.turn.now,
            random: &self.shared.random,
            luck: &self.plan.luck,
            tried: &self.plan.tried,
            has_room: &|index| self.peek(index).is_ok(),
        };
        run(&self.snapshot.chain, context)
    }

    #[inline]
    pub(super) fn candidates<'s>(&'s self, subset: &'s Subset) -> Candidates<'s> {
        Candidates {
            fleet: &self.snapshot.fleet,
            subset,
            now: self.turn.now,
            random: &self.shared.random,
            filter: None,
            ejected_until: self.turn.now,
            is_calm: self.shared.ward.is_calm(self.turn.now),
        }
    }

    /// Whether a provider seems ready and has the tokens. It spends nothing and takes no provider's lock.
    pub(super) fn peek(&self, index: usize) -> Result<(), Blocked> {
        let provider = &self.snapshot.fleet[index];
        let Member {
            limiter, bucket, ..
        } = &self.snapshot.members[index];
        if let Some(bucket) = bucket {
            let ask = self.turn.bare_ask(self.demand.cost, provider.id());
            bucket
                .check(&ask)
                .map_err(|denial| Blocked::denied(provider.id(), denial))?;
        } else if let Some(limiter) = limiter {
            self.turn.check(&**limiter, self.demand, provider.id())?;
        }
        match provider.presence.is_busy(self.turn.waker) {
            true => Err(Blocked::on(provider.id(), Cause::Limit)),
            false => Ok(()),
        }
    }

    /// Readies one provider for the call. Tokens are taken last, so none is spent on a call not sent.
    #[inline(always)]
    pub(super) fn claim(
        &self,
        subset: &Subset,
        index: usize,
        even_if_ejected: bool,
        call: &mut InFlight,
    ) -> Result<Reservation<'a, S>, Obstacle> {
        // A strategy's mistake must not take a call out of its route.
        if !subset.contains(index) || !self.snapshot.fleet[index].presence.is_present() {
            return Err(Obstacle::Down);
        }
        let provider = &self.snapshot.fleet[index];
        let member = &self.snapshot.members[index];
        let mut waited = false;
        let ready = member
            .endpoint
            .ready(&mut waited)
            .map_err(|miss| self.missed(provider, miss))?;
        // A stale reading would grant a second burst.
        let fresh;
        let turn = if waited && self.turn.date == self.turn.now {
            let now = self.shared.clock.now();
            fresh = Turn {
                now,
                date: now,
                ..*self.turn
            };
            &fresh
        } else {
            self.turn
        };
        let vitals = &provider.presence.vitals;
        let passage = vitals.circuit.enter(turn.now);
        let passage = passage
            .or(even_if_ejected.then_some(Passage::Ordinary))
            .ok_or(Obstacle::Down)?;
        if let Err(obstacle) = self.pay(provider, member, turn, call) {
            if passage == Passage::Probe {
                vitals.circuit.probe_abandoned();
            }
            // Another call may have seen the probe or the tokens taken, and remembered a refusal.
            let was_undone =
                !matches!(obstacle, Obstacle::Busy(blocked) if blocked.cause != Cause::Deciding);
            if passage == Passage::Probe || was_undone {
                self.shared.ward.note_change();
            }
            return Err(obstacle);
        }
        call.begin(vitals, passage, turn.now, self.snapshot.timed);
        Ok(Reservation { ready, provider })
    }

    #[inline(always)]
    fn pay(
        &self,
        provider: &Provider,
        member: &Member<S, Req>,
        turn: &Turn<'_>,
        call: &mut InFlight,
    ) -> Result<(), Obstacle> {
        let (own, id) = (member.limiter.as_deref(), provider.id());
        let mut take = |limiter: &dyn Limiter, resource| {
            turn.ask(self.demand, resource, |ask| {
                limiter.acquire(ask).map(|grant| call.hold(grant))
            })
        };
        if let Some(bucket) = &member.bucket {
            bucket
                .acquire_alone(&turn.bare_ask(self.demand.cost, id))
                .map_err(|wait| Obstacle::Busy(Blocked::denied(id, wait.into())))?;
        } else if let Some(own) = own {
            take(own, id).map_err(Obstacle::Busy)?;
        }
        if let Some(overall) = &self.snapshot.limiter
            && let Err(blocked) = take(&**overall, WHOLE_CLUSTER)
        {
            own.inspect(|own| own.undo(&self.demand.ask(turn.date), turn.date));
            call.end();
            return Err(Obstacle::Cluster(blocked));
        }
        Ok(())
    }

    #[cold]
    fn missed(&self, provider: &Provider, miss: Miss) -> Obstacle {
        if miss == Miss::Down {
            return Obstacle::Down;
        }
        // It may have woken already, before the line's waker was left with it.
        if let Some(waker) = self.turn.waker
            && !provider.presence.is_busy(Some(waker))
        {
            waker.wake_by_ref();
        }
        Obstacle::Busy(Blocked::on(provider.id(), Cause::Limit))
    }
}
