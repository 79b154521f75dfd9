//! One attempt, from the line to its response.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tower::Service;

use super::dispatch::{Plan, Sent};
use super::shared::{Shared, Waiting};
use crate::directory::{ProviderService, Snapshot};
use crate::error::Error;
use crate::health::{Classifier, Outcome};
use crate::limit::line::{Blocked, Cause, Entry, Line, Terms, Ticket, Turn};
use crate::provider::InFlight;
use crate::sync::contain;
use crate::time::Time;
use crate::trace::event;

pin_project! {
    pub(super) struct Flight<S, Req> where S: ProviderService<Req> {
        #[pin]
        sent: Sent<S::Future>,
        classifier: Classifier<S::Response, S::Error>,
        delay: Option<Box<Delay<S, Req>>>,
    }
}

/// What keeps an attempt from a provider.
enum Delay<S: ProviderService<Req>, Req> {
    Waiting(Ticket<Shared<S, Req>>),
    /// With the provider that panicked at the sight of it, if that is why.
    Refused(Option<Error<S::Error>>, Option<u64>),
}

impl<S: ProviderService<Req>, Req> Delay<S, Req> {
    fn refused(shared: &Shared<S, Req>, blocked: Blocked, now: Time) -> Self {
        let mut error = blocked.error(now);
        if let Error::NoProvider { cause } = &mut error {
            *cause = shared.board.why_none();
        }
        shared.ward.care.metering.refused(error.label());
        event!(
            DEBUG,
            "refused",
            reason = error.label(),
            retry_after = error.retry_after()
        );
        Self::Refused(
            Some(error),
            (blocked.cause == Cause::Panicked).then_some(blocked.resource),
        )
    }
}

/// How an attempt ended: its result, and its outcome if a provider was given it.
pub(super) type Landing<S, Req> = (
    Result<<S as Service<Req>>::Response, Error<<S as Service<Req>>::Error>>,
    Option<Outcome>,
);

impl<S: ProviderService<Req>, Req> Flight<S, Req> {
    #[inline]
    pub(super) fn new(shared: &Shared<S, Req>) -> Self {
        Self {
            sent: Sent::vacant(),
            classifier: shared.hooks.classifier.clone(),
            delay: None,
        }
    }

    /// Sends the request, or puts it in line until `wait_until` at the latest.
    #[inline]
    pub(super) fn launch(
        &mut self,
        shared: &Arc<Shared<S, Req>>,
        snapshot: &Snapshot<S, Req>,
        request: Req,
        plan: &Plan,
        now: Time,
        wait_until: Time,
    ) {
        let (mut request, mut blocked) = (Some(request), None);
        if shared.line.is_clear(now) {
            let dispatch = || {
                let result =
                    shared.dispatch(snapshot, &mut request, plan, &Turn::at(now), &mut self.sent);
                result.map_err(|why| blocked = Some(why)).is_ok()
            };
            match contain(dispatch) {
                Some(true) => return,
                Some(false) => {}
                None => return self.refuse(shared, Blocked::PANICKED, now),
            }
        }
        let is_final =
            |blocked| !shared.line.may_help(blocked, now) && !shared.board.has_replaced(snapshot);
        match &blocked {
            Some(blocked) if request.is_none() || is_final(blocked) => {
                self.refuse(shared, *blocked, now)
            }
            _ => self.enter(
                shared,
                Waiting {
                    request,
                    plan: plan.clone(),
                },
                wait_until,
            ),
        }
    }

    #[cold]
    pub(super) fn refuse(&mut self, shared: &Shared<S, Req>, blocked: Blocked, now: Time) {
        self.sent.in_flight.end();
        self.delay = Some(Box::new(Delay::refused(shared, blocked, now)));
    }

    #[cold]
    fn enter(&mut self, shared: &Arc<Shared<S, Req>>, call: Waiting<Req>, deadline: Time) {
        let read = || {
            shared
                .read_demand(call.request.as_ref()?)
                .map(|demand| (demand.cost, demand.priority))
        };
        let (cost, priority) = contain(read).flatten().unwrap_or((1, 0));
        match Line::enter(
            shared,
            call,
            Terms {
                cost,
                priority,
                deadline,
            },
        ) {
            Entry::Decided(Ok(sent)) => self.sent = sent,
            Entry::Decided(Err(blocked)) => self.refuse(shared, blocked, shared.clock.now()),
            Entry::Waiting(ticket) => self.delay = Some(Box::new(Delay::Waiting(ticket))),
        }
    }

    /// When a provider was given the attempt, if one was.
    pub(super) fn sent_at(&self) -> Option<Time> {
        self.sent
            .response
            .as_ref()
            .map(|_| self.sent.in_flight.started())
    }

    /// The provider that was given the attempt, even if it panicked at the sight of it.
    pub(super) fn provider(&self) -> Option<u64> {
        match self.delay.as_deref() {
            None => Some(self.sent.provider),
            Some(Delay::Refused(_, culprit)) => *culprit,
            Some(_) => None,
        }
    }

    /// Drops the provider's future, and ends the attempt.
    pub(super) fn cancel(self: Pin<&mut Self>) {
        let mut this = self.project();
        this.sent.set(Sent::vacant());
        *this.delay = None;
    }

    #[inline]
    pub(super) fn in_flight(self: Pin<&mut Self>) -> &mut InFlight {
        self.project().sent.parts().1
    }

    #[inline]
    pub(super) fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Landing<S, Req>> {
        if self.delay.is_some()
            && let Some(refusal) = ready!(self.as_mut().poll_delay(cx))
        {
            return Poll::Ready(refusal);
        }
        let this = self.project();
        let (response, in_flight) = this.sent.parts();
        let polled = contain(|| response.map(|response| response.poll(cx))).flatten();
        let (result, outcome) = match polled {
            Some(Poll::Pending) => return Poll::Pending,
            Some(Poll::Ready(result)) => {
                let outcome = contain(|| this.classifier.classify(&result));
                (
                    result.map_err(Error::Provider),
                    outcome.unwrap_or(Outcome::CallerFault),
                )
            }
            None => (Err(Error::Panicked), Outcome::ProviderFault),
        };
        in_flight.answered(outcome);
        Poll::Ready((result, Some(outcome)))
    }

    /// Gives `None` once the attempt has been sent.
    #[cold]
    fn poll_delay(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Landing<S, Req>>> {
        let mut this = self.project();
        while let Some(delay) = this.delay {
            match &mut **delay {
                Delay::Refused(error, culprit) => {
                    let error = error.take().expect("polled after completion");
                    return Poll::Ready(Some((
                        Err(error),
                        culprit.map(|_| Outcome::ProviderFault),
                    )));
                }
                Delay::Waiting(ticket) => match ready!(Pin::new(&mut *ticket).poll(cx)) {
                    Ok(sent) => {
                        this.sent.set(sent);
                        *this.delay = None;
                    }
                    Err(blocked) => {
                        **delay = Delay::refused(ticket.gate(), blocked, ticket.gate().clock.now())
                    }
                },
            }
        }
        Poll::Ready(None)
    }
}
