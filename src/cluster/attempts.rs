//! A call with a deadline or further attempts. Retries, hedges and forks are all the same thing
//! here: another flight of a copy, to a provider not yet tried.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use pin_project_lite::pin_project;
use tokio::time::Sleep;

use super::dispatch::Plan;
use super::failover::Repeater;
use super::flight::{Flight, Landing};
use super::shared::Shared;
use crate::directory::{ProviderService, Snapshot};
use crate::error::Error;
use crate::health::{Outcome, Purse};
use crate::provider::InFlight;
use crate::time::Time;
use crate::trace::event;

pin_project! {
    pub(super) struct Attempts<S, Req> where S: ProviderService<Req> {
        // Whether the first flight, which lies in the call's future, has yet to land.
 first_is_out: bool,
        #[pin]
        timer: Option<Sleep>,
 timer_set_for: Time,
        call: Call<S, Req>,
    }
}

struct Call<S: ProviderService<Req>, Req> {
    shared: Arc<Shared<S, Req>>,
    plan: Plan,
    /// The clock is read again only when the timer fires.
    now: Time,
    later: Vec<Later<S, Req>>,
    /// The request as the caller made it, from which each further attempt is copied.
    spare: Option<Req>,
    repeatable: bool,
    retries_left: u32,
    /// Hedges or forks that may still go alongside the first attempt.
    companions_left: u32,
    /// What the caller gets if no attempt does better.
    failure: Option<(Landing<S, Req>, InFlight)>,
}

type Later<S, Req> = (Pin<Box<Flight<S, Req>>>, Reason);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Reason {
    Retry,
    Companion,
}

impl<S: ProviderService<Req>, Req> Attempts<S, Req> {
    #[inline(never)]
    pub(super) fn start(
        shared: &Arc<Shared<S, Req>>,
        snapshot: &Snapshot<S, Req>,
        mut request: Req,
        mut plan: Plan,
        first: &mut Flight<S, Req>,
    ) -> Pin<Box<Self>> {
        let began = plan.began;
        let own = shared
            .timeouts
            .of_request
            .as_ref()
            .and_then(|timeout| timeout(&request));
        let timeout = own.into_iter().chain(shared.timeouts.call).min();
        plan.deadline = timeout.map_or(Time::NEVER, |timeout| began + timeout);
        plan.luck
            .set(plan.luck.get().or_else(|| Some(shared.random.next())));
        let repeater = shared.repeater.as_ref().filter(|_| plan.only.is_none());
        repeater.inspect(|repeater| repeater.earn());
        let repeatable = repeater.is_some_and(|repeater| repeater.is_repeatable(&request));
        let spare = repeater.and_then(|repeater| repeater.copy(&mut request));
        let first_is_out = began < plan.deadline;
        if first_is_out {
            first.launch(shared, snapshot, request, &plan, began, plan.deadline);
        }
        let call = Call {
            shared: Arc::clone(shared),
            plan,
            now: began,
            later: Vec::new(),
            spare,
            repeatable,
            retries_left: repeater.map_or(0, Repeater::retries),
            companions_left: repeater
                .filter(|_| repeatable)
                .map_or(0, Repeater::companions),
            failure: None,
        };
        Box::pin(Self {
            first_is_out,
            timer: None,
            timer_set_for: Time::NEVER,
            call,
        })
    }

    /// Gives the landing that ends the call, and leaves that attempt's guard in `first`.
    #[inline(never)]
    pub(super) fn poll(
        self: Pin<&mut Self>,
        mut first: Pin<&mut Flight<S, Req>>,
        cx: &mut Context<'_>,
    ) -> Poll<Landing<S, Req>> {
        let mut this = self.project();
        let call = this.call;
        let mut now = call.now;
        loop {
            let mut next = call.plan.deadline;
            if *this.first_is_out {
                if let Poll::Ready(landing) = call.watch(first.as_mut(), now, &mut next, cx) {
                    if let Some(last) = call.settle(landing, first.as_mut(), None) {
                        return Poll::Ready(last);
                    }
                    *this.first_is_out = false;
                } else {
                    call.accompany(&first, now, &mut next);
                }
            }
            let mut last = call.poll_later(now, &mut next, cx);
            if last.is_none() && !*this.first_is_out && call.later.is_empty() {
                let never_sent = || ((Err(Error::TimedOut), None), InFlight::vacant());
                last = Some(call.failure.take().unwrap_or_else(never_sent));
            }
            if let Some((landing, guard)) = last {
                first.as_mut().cancel();
                *first.in_flight() = guard;
                return Poll::Ready(landing);
            }
            if next == Time::NEVER {
                return Poll::Pending;
            }
            if std::mem::replace(this.timer_set_for, next) != next {
                this.timer.set(Some(call.shared.clock.sleep_until(next)));
            }
            if this
                .timer
                .as_mut()
                .as_pin_mut()
                .is_some_and(|timer| timer.poll(cx).is_pending())
            {
                return Poll::Pending;
            }
            now = call.shared.clock.now().max(next);
            call.now = now;
        }
    }
}

impl<S: ProviderService<Req>, Req> Call<S, Req> {
    /// Polls one flight and times it out. Brings `next` forward to its deadline.
    fn watch(
        &mut self,
        mut flight: Pin<&mut Flight<S, Req>>,
        now: Time,
        next: &mut Time,
        cx: &mut Context<'_>,
    ) -> Poll<Landing<S, Req>> {
        let polled = flight.as_mut().poll(cx);
        if let Some(provider) = flight.provider().filter(|id| !self.plan.tried.contains(id)) {
            self.plan.tried.push(provider);
        }
        if polled.is_ready() {
            return polled;
        }
        let sent = flight.sent_at();
        let limit = sent
            .zip(self.shared.timeouts.attempt)
            .map(|(sent, limit)| sent + limit);
        let deadline = self.plan.deadline.min(limit.unwrap_or(Time::NEVER));
        if now < deadline {
            *next = deadline.min(*next);
            return Poll::Pending;
        }
        // A provider that was left only the dregs of the call's time is not at fault.
        let had_its_chance = |sent: Time| deadline.since(sent) >= sent.since(self.plan.began);
        if limit == Some(deadline) || sent.is_some_and(had_its_chance) {
            flight.in_flight().answered(Outcome::ProviderFault);
        }
        Poll::Ready((Err(Error::TimedOut), sent.map(|_| Outcome::ProviderFault)))
    }

    fn poll_later(
        &mut self,
        now: Time,
        next: &mut Time,
        cx: &mut Context<'_>,
    ) -> Option<(Landing<S, Req>, InFlight)> {
        let mut index = 0;
        while index < self.later.len() {
            let (mut flight, reason) = self.later.remove(index);
            if let Poll::Ready(landing) = self.watch(flight.as_mut(), now, next, cx) {
                if let Some(last) = self.settle(landing, flight.as_mut(), Some(reason)) {
                    return Some((last, flight.as_mut().in_flight().take()));
                }
            } else {
                self.later.insert(index, (flight, reason));
                index += 1;
            }
        }
        None
    }

    /// Takes in a flight that has landed. Returns the landing if it ends the call.
    fn settle(
        &mut self,
        landing: Landing<S, Req>,
        mut flight: Pin<&mut Flight<S, Req>>,
        reason: Option<Reason>,
    ) -> Option<Landing<S, Req>> {
        let (result, outcome) = (&landing.0, landing.1);
        if outcome.is_some_and(|outcome| !outcome.is_failure()) {
            if let (Some(repeater), true) = (&self.shared.repeater, self.repeatable) {
                repeater.observe(|| self.shared.clock.now().since(self.plan.began));
            }
            return Some(landing);
        }
        let mut guard = flight.as_mut().in_flight().take();
        flight.cancel();
        let never_sent = outcome == Some(Outcome::NeverSent);
        if outcome.is_none() {
            // It was never placed, so it costs no budget, and an earlier failure says more.
            reason
                .and_then(|reason| self.purse(reason))
                .inspect(|purse| purse.refund());
            if self.failure.is_some() && !matches!(result, Err(Error::TimedOut)) {
                return None;
            }
        } else if self.retries_left > 0 && (self.repeatable || never_sent) {
            // The provider hears of its failure before the next pick, not when the call ends.
            guard.end();
            self.retries_left -= 1;
            self.plan.may_revisit = never_sent;
            self.launch(Reason::Retry);
        }
        self.failure = Some((landing, guard));
        None
    }

    /// Sends the hedges or forks of the first flight when they are due.
    fn accompany(&mut self, first: &Flight<S, Req>, now: Time, next: &mut Time) {
        if self.companions_left == 0 {
            return;
        }
        let delay = self
            .shared
            .repeater
            .as_ref()
            .and_then(Repeater::companion_delay);
        let Some((sent, delay)) = first.sent_at().zip(delay) else {
            return;
        };
        if !delay.is_zero() && now < sent + delay {
            *next = (sent + delay).min(*next);
            return;
        }
        for _ in 0..std::mem::take(&mut self.companions_left) {
            self.launch(Reason::Companion);
        }
    }

    fn launch(&mut self, reason: Reason) -> Option<()> {
        let now = self.shared.clock.now();
        let spare = self.spare.as_mut().filter(|_| now < self.plan.deadline)?;
        let request = self.shared.repeater.as_ref()?.copy(spare)?;
        if self.purse(reason).is_some_and(|purse| !purse.spend(now)) {
            event!(DEBUG, "no budget for another attempt", reason = reason);
            return None;
        }
        self.plan.number += 1;
        event!(
            DEBUG,
            "another attempt",
            reason = reason,
            attempt = self.plan.number
        );
        // A companion that has to wait would only add to the load that delays the first.
        let wait_until = if reason == Reason::Retry {
            self.plan.deadline
        } else {
            Time::ZERO
        };
        let mut flight = Flight::new(&self.shared);
        let snapshot = self.shared.board.snapshot.load();
        flight.launch(
            &self.shared,
            &snapshot,
            request,
            &self.plan,
            now,
            wait_until,
        );
        self.plan
            .tried
            .extend(flight.provider().filter(|id| !self.plan.tried.contains(id)));
        self.later.push((Box::pin(flight), reason));
        Some(())
    }

    fn purse(&self, reason: Reason) -> Option<&Purse> {
        let repeater = self.shared.repeater.as_ref()?;
        match reason {
            Reason::Retry => repeater.retry_purse(),
            Reason::Companion => repeater.hedge_purse(),
        }
    }
}
