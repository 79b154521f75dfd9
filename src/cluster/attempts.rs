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
use crate::directory::ProviderService;
use crate::error::Error;
use crate::health::{Outcome, Purse};
use crate::time::Time;
use crate::trace::event;

pin_project! {
    pub(super) struct Attempts<S, Req> where S: ProviderService<Req>, Req: Send, Req: 'static {
        #[pin]
        first: Option<Flight<S, Req>>,
        #[pin]
        timer: Option<Sleep>,
        call: Call<S, Req>,
    }
}

struct Call<S: ProviderService<Req>, Req: Send + 'static> {
    shared: Arc<Shared<S, Req>>,
    plan: Plan,
    began: Time,
    later: Vec<(Pin<Box<Flight<S, Req>>>, Reason)>,
    /// The request as the caller made it, from which each further attempt is copied.
    spare: Option<Req>,
    repeatable: bool,
    retries_left: u32,
    /// Hedges or forks that may still go alongside the first attempt.
    companions_left: u32,
    /// What the caller gets if no attempt does better.
    failure: Option<Landing<S, Req>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Reason {
    Retry,
    Companion,
}

impl<S: ProviderService<Req>, Req: Send + 'static> Attempts<S, Req> {
    pub(super) fn start(shared: &Arc<Shared<S, Req>>, mut request: Req, mut plan: Plan) -> Self {
        let began = shared.clock.now();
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
        let is_late = plan.deadline <= began;
        let first =
            (!is_late).then(|| Flight::launch(shared, request, &plan, began, plan.deadline));
        let call = Call {
            shared: Arc::clone(shared),
            plan,
            began,
            later: Vec::new(),
            spare,
            repeatable,
            retries_left: repeater.map_or(0, Repeater::retries),
            companions_left: repeater
                .filter(|_| repeatable)
                .map_or(0, Repeater::companions),
            failure: None,
        };
        Self {
            first,
            timer: None,
            call,
        }
    }

    pub(super) fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Landing<S, Req>> {
        let mut this = self.project();
        let call = this.call;
        // The clock is read only once the timer has fired.
        let mut now = call.began;
        loop {
            let mut next = call.plan.deadline;
            if let Some(mut flight) = this.first.as_mut().as_pin_mut() {
                match call.watch(flight.as_mut(), now, &mut next, cx) {
                    Poll::Ready(landing) => {
                        this.first.set(None);
                        if let Some(last) = call.settle(landing, None) {
                            return Poll::Ready(last);
                        }
                    }
                    Poll::Pending => call.accompany(&flight, now, &mut next),
                }
            }
            if let Poll::Ready(last) = call.poll_later(now, &mut next, cx) {
                return Poll::Ready(last);
            }
            if this.first.is_none() && call.later.is_empty() {
                return Poll::Ready(
                    call.failure
                        .take()
                        .unwrap_or_else(|| Landing::failed(Error::TimedOut, None)),
                );
            }
            if next == Time::NEVER {
                return Poll::Pending;
            }
            let due = call.shared.clock.instant(next);
            match this.timer.as_mut().as_pin_mut() {
                Some(timer) if timer.deadline() == due => {}
                Some(timer) => timer.reset(due),
                None => this.timer.set(Some(tokio::time::sleep_until(due))),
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
        }
    }
}

impl<S: ProviderService<Req>, Req: Send + 'static> Call<S, Req> {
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
        let sent = flight.placement().map(|(_, sent)| sent);
        let limit = sent
            .zip(self.shared.timeouts.attempt)
            .map(|(sent, limit)| sent + limit);
        let deadline = self.plan.deadline.min(limit.unwrap_or(Time::NEVER));
        if now < deadline {
            *next = deadline.min(*next);
            return Poll::Pending;
        }
        // A provider that was left only the dregs of the call's time is not at fault.
        let had_its_chance = |sent: Time| deadline.since(sent) >= sent.since(self.began);
        if limit == Some(deadline) || sent.is_some_and(had_its_chance) {
            flight.blame();
        }
        Poll::Ready(Landing::failed(
            Error::TimedOut,
            sent.map(|_| Outcome::ProviderFault),
        ))
    }

    fn poll_later(
        &mut self,
        now: Time,
        next: &mut Time,
        cx: &mut Context<'_>,
    ) -> Poll<Landing<S, Req>> {
        let mut index = 0;
        while index < self.later.len() {
            let (mut flight, reason) = self.later.remove(index);
            if let Poll::Ready(landing) = self.watch(flight.as_mut(), now, next, cx) {
                drop(flight);
                if let Some(last) = self.settle(landing, Some(reason)) {
                    return Poll::Ready(last);
                }
            } else {
                self.later.insert(index, (flight, reason));
                index += 1;
            }
        }
        Poll::Pending
    }

    /// Takes in a flight that has ended. Returns it if it ends the call.
    fn settle(
        &mut self,
        mut landing: Landing<S, Req>,
        reason: Option<Reason>,
    ) -> Option<Landing<S, Req>> {
        let Some(outcome) = landing.outcome else {
            // It was never placed, so it costs no budget, and an earlier failure says more.
            reason
                .and_then(|reason| self.purse(reason))
                .inspect(|purse| purse.refund());
            if self.failure.is_none() || matches!(landing.result, Err(Error::TimedOut)) {
                self.failure = Some(landing);
            }
            return None;
        };
        if !outcome.is_failure() {
            if let (Some(repeater), true) = (&self.shared.repeater, self.repeatable) {
                repeater.observe(|| self.shared.clock.now().since(self.began));
            }
            return Some(landing);
        }
        let never_sent = outcome == Outcome::NeverSent;
        let retries = self.retries_left > 0 && (self.repeatable || never_sent);
        if retries {
            // The provider hears of its failure before the next pick, not when the call ends.
            landing.in_flight = None;
            self.retries_left -= 1;
            self.plan.may_revisit = never_sent;
            self.launch(Reason::Retry);
        }
        self.failure = Some(landing);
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
        let Some(((_, sent), delay)) = first.placement().zip(delay) else {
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
        let flight = Flight::launch(&self.shared, request, &self.plan, now, wait_until);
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
