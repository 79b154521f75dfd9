//! The future of a call.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;

use super::attempts::Attempts;
use super::completion::{Completion, OnResponse};
use super::dispatch::Plan;
use super::flight::Flight;
use super::shared::Shared;
use crate::directory::ProviderService;
use crate::error::Error;
use crate::health::Outcome;
use crate::limit::line::Blocked;
use crate::sync::contain;
use crate::time::Time;

pin_project! {
    /// The future of a [`Cluster`](crate::Cluster). Dropping it cancels the call.
    pub struct ResponseFuture<S, Req, C = OnResponse> where S: ProviderService<Req> {
        #[pin]
        flight: Flight<S, Req>,
        // Boxed, so that calls with no timeout and no failover carry none of its bulk.
        attempts: Option<Pin<Box<Attempts<S, Req>>>>,
        completion: C,
    }
}

pub(super) type Reply<S, Req, C> = Result<
    <C as Completion<<S as tower::Service<Req>>::Response>>::Output,
    Error<<S as tower::Service<Req>>::Error>,
>;

impl<S: ProviderService<Req>, Req, C: Completion<S::Response>> ResponseFuture<S, Req, C> {
    #[inline]
    pub(super) fn start(
        shared: &Arc<Shared<S, Req>>,
        request: Req,
        mut plan: Plan,
        completion: C,
    ) -> Self {
        let mut flight = Flight::new(shared);
        let mut attempts = None;
        plan.began = shared.clock.now();
        let snapshot = shared.board.snapshot.load();
        if shared.supervised {
            attempts = contain(|| Attempts::start(shared, &snapshot, request, plan, &mut flight));
            if attempts.is_none() {
                flight.refuse(shared, Blocked::PANICKED, Time::ZERO);
            }
        } else {
            flight.launch(shared, &snapshot, request, &plan, plan.began, Time::NEVER);
        }
        // This atomic swap lets the flight's writes land, which the move below would otherwise stall on.
        drop(snapshot);
        Self {
            flight,
            attempts,
            completion,
        }
    }

    /// The reply, with the outcome of the attempt that gave it.
    #[inline]
    pub(super) fn poll_judged(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<(Reply<S, Req, C>, Option<Outcome>)> {
        let mut this = self.project();
        let (result, outcome) = match this.attempts {
            None => ready!(this.flight.as_mut().poll(cx)),
            Some(attempts) => {
                let landing = ready!(attempts.as_mut().poll(this.flight.as_mut(), cx));
                // This cancels any attempts that lost.
                *this.attempts = None;
                landing
            }
        };
        let call = this.flight.in_flight();
        let reply = match result {
            Ok(response) => Ok(this.completion.track_in_place(call, response)),
            Err(error) => {
                call.end();
                Err(error)
            }
        };
        Poll::Ready((reply, outcome))
    }
}

impl<S: ProviderService<Req>, Req, C: Completion<S::Response>> Future
    for ResponseFuture<S, Req, C>
{
    type Output = Reply<S, Req, C>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.poll_judged(cx).map(|(reply, _)| reply)
    }
}

impl<S: ProviderService<Req>, Req, C> fmt::Debug for ResponseFuture<S, Req, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
