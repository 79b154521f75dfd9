//! One attempt, from the line to its response.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tower::Service;

use super::dispatch::{Plan, Sent};
use super::shared::{Shared, Waiting};
use crate::directory::ProviderService;
use crate::error::Error;
use crate::health::{Classifier, Outcome};
use crate::limit::line::{Blocked, Cause, Entry, Line, Terms, Ticket, Turn};
use crate::provider::InFlight;
use crate::sync::contain;
use crate::time::Time;

pin_project! {
    #[project = FlightProjection]
    pub(super) enum Flight<S, Req> where S: ProviderService<Req>, Req: Send, Req: 'static {
        Sent {
            #[pin]
            response: S::Future,
            in_flight: Option<InFlight>,
            classifier: Classifier<S::Response, S::Error>,
            provider: u64,
        },
        Waiting { ticket: Box<Ticket<Shared<S, Req>>> },
        Blocked { blocked: Blocked, at: Time },
    }
}

/// How an attempt ended.
pub(super) struct Landing<S: Service<Req>, Req> {
    pub(super) result: Result<S::Response, Error<S::Error>>,
    /// `None` if no provider was given the attempt.
    pub(super) outcome: Option<Outcome>,
    pub(super) in_flight: Option<InFlight>,
}

impl<S: Service<Req>, Req> Landing<S, Req> {
    pub(super) fn failed(error: Error<S::Error>, outcome: Option<Outcome>) -> Self {
        Self {
            result: Err(error),
            outcome,
            in_flight: None,
        }
    }
}

impl<S: ProviderService<Req>, Req: Send + 'static> Flight<S, Req> {
    /// Sends the request, or puts it in line until `wait_until` at the latest.
    #[inline]
    pub(super) fn launch(
        shared: &Arc<Shared<S, Req>>,
        request: Req,
        plan: &Plan,
        now: Time,
        wait_until: Time,
    ) -> Self {
        let mut request = Some(request);
        if shared.line.is_clear(now) {
            match contain(|| shared.dispatch(&mut request, plan, &Turn::at(now))) {
                Some(Ok(sent)) => return Self::sent(shared, sent),
                Some(Err(blocked)) if request.is_some() && shared.line.may_help(&blocked, now) => {}
                Some(Err(blocked)) => return Self::Blocked { blocked, at: now },
                None => {
                    return Self::Blocked {
                        blocked: Blocked::on(0, Cause::Panicked),
                        at: now,
                    };
                }
            }
        }
        Self::enter(
            shared,
            Waiting {
                request,
                plan: plan.clone(),
            },
            wait_until,
        )
    }

    #[cold]
    fn enter(shared: &Arc<Shared<S, Req>>, call: Waiting<Req>, deadline: Time) -> Self {
        let terms = |request| shared.with_demand(request, |demand| (demand.cost, demand.priority));
        let (cost, priority) = contain(|| call.request.as_ref().map(terms))
            .flatten()
            .unwrap_or((1, 0));
        match Line::enter(
            shared,
            call,
            Terms {
                cost,
                priority,
                deadline,
            },
        ) {
            Entry::Decided(verdict) => Self::decided(shared, verdict),
            Entry::Waiting(ticket) => Self::Waiting {
                ticket: Box::new(ticket),
            },
        }
    }

    fn decided(shared: &Shared<S, Req>, verdict: Result<Sent<S::Future>, Blocked>) -> Self {
        match verdict {
            Ok(sent) => Self::sent(shared, sent),
            Err(blocked) => Self::Blocked {
                blocked,
                at: shared.clock.now(),
            },
        }
    }

    #[inline]
    fn sent(
        shared: &Shared<S, Req>,
        Sent {
            response,
            in_flight,
            provider,
        }: Sent<S::Future>,
    ) -> Self {
        let classifier = shared.hooks.classifier.clone();
        Self::Sent {
            response,
            in_flight: Some(in_flight),
            classifier,
            provider,
        }
    }

    /// The provider that has the attempt, and since when.
    pub(super) fn placement(&self) -> Option<(u64, Time)> {
        match self {
            Self::Sent {
                in_flight,
                provider,
                ..
            } => Some((*provider, in_flight.as_ref()?.started())),
            _ => None,
        }
    }

    /// The provider that was given the attempt, even if it panicked at the sight of it.
    pub(super) fn provider(&self) -> Option<u64> {
        match self {
            Self::Sent { provider, .. } => Some(*provider),
            Self::Blocked { blocked, .. } if blocked.cause == Cause::Panicked => {
                Some(blocked.resource)
            }
            _ => None,
        }
    }

    /// Counts the attempt against its provider, which took too long.
    pub(super) fn blame(self: Pin<&mut Self>) {
        if let FlightProjection::Sent { in_flight, .. } = self.project()
            && let Some(in_flight) = in_flight
        {
            in_flight.answered(Outcome::ProviderFault);
        }
    }

    #[inline]
    pub(super) fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Landing<S, Req>> {
        if !matches!(*self, Self::Sent { .. }) {
            ready!(self.as_mut().poll_line(cx));
        }
        let (response, in_flight, classifier) = match self.project() {
            FlightProjection::Sent {
                response,
                in_flight,
                classifier,
                ..
            } => (response, in_flight, classifier),
            FlightProjection::Blocked { blocked, at } => {
                let outcome = (blocked.cause == Cause::Panicked).then_some(Outcome::ProviderFault);
                return Poll::Ready(Landing::failed(blocked.error(*at), outcome));
            }
            FlightProjection::Waiting { .. } => return Poll::Pending,
        };
        let polled = contain(|| {
            response
                .poll(cx)
                .map(|result| (classifier.classify(&result), result))
        });
        let (outcome, result) = match polled {
            Some(Poll::Pending) => return Poll::Pending,
            Some(Poll::Ready((outcome, result))) => (outcome, result.map_err(Error::Provider)),
            None => (Outcome::ProviderFault, Err(Error::Panicked)),
        };
        if let Some(in_flight) = in_flight {
            in_flight.answered(outcome);
        }
        Poll::Ready(Landing {
            result,
            outcome: Some(outcome),
            in_flight: in_flight.take(),
        })
    }

    #[cold]
    fn poll_line(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if let FlightProjection::Waiting { ticket } = self.as_mut().project() {
            let verdict = ready!(Pin::new(&mut **ticket).poll(cx));
            let next = Self::decided(ticket.gate(), verdict);
            self.set(next);
        }
        Poll::Ready(())
    }
}
