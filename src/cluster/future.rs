//! One call: its policy, its first attempt and its reply.

use std::fmt;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;

use super::attempt::AttemptFuture;
use super::completion::{Completion, OnResponse};
use super::retry::RetryState;
use super::state::{Blocked, CallState, ClusterState};
use super::supervisor::Supervisor;
use crate::error::Error;
use crate::policy::{CallOptions, Matches};
use crate::provider::{InFlight, ProviderService};
use crate::report::{AnsweredBy, Outcome};
use crate::sync::contain;
use crate::time::Time;

pin_project! {
    /// The future of a [`Cluster`](crate::Cluster). Dropping it cancels the call.
    pub struct ResponseFuture<S, Req, C = OnResponse> where S: ProviderService<Req> {
        #[pin]
        attempts: Attempts<S, Req>,
        completion: C,
    }
}

pin_project! {
    #[project = Kind]
    enum Attempts<S, Req> where S: ProviderService<Req> {
        One { #[pin] attempt: AttemptFuture<S, Req> },
        // Boxed, so that a call with no timeout and no failover carries none of its bulk.
        Supervised { call: Option<Pin<Box<Supervisor<S, Req>>>> },
    }
}

pub(super) type Reply<S, Req, C> = Result<
    <C as Completion<<S as tower::Service<Req>>::Response>>::Output,
    Error<<S as tower::Service<Req>>::Error>,
>;

impl<S: ProviderService<Req>, Req, C: Completion<S::Response>> ResponseFuture<S, Req, C> {
    /// Makes the call's first attempt, on the provider `only` if that is given.
    #[inline]
    pub(super) fn start(
        cluster: &Arc<ClusterState<S, Req>>,
        mut request: Req,
        options: &CallOptions,
        only: Option<u64>,
        completion: C,
    ) -> Self {
        let (now, snapshot) = (cluster.context.clock.now(), cluster.snapshot.load());
        // Filled in place: returning it through `contain` would stall on the copy.
        let mut attempts = Attempts::Supervised { call: None };
        let start = || {
            let mut matches = Matches::new();
            let policy = snapshot.policy.resolve(&request, &mut matches);
            let mut call = CallState::new(now);
            call.only = only;
            call.set_times(&request, options, &policy, &cluster.hooks);
            if call.expiry <= now {
                let error = Some(Error::TimedOut);
                let attempt = AttemptFuture::Refused { error };
                attempts = Attempts::One { attempt };
                return;
            }
            let mut retry = None;
            if policy.has_failover() {
                call.seed(&cluster.random);
                // A call for one provider has nowhere else to go, so it can only be resent.
                let once = only.map(|_| options.repeatable(false));
                let options = once.as_ref().unwrap_or(options);
                retry = RetryState::new(cluster, &policy, options, &mut request);
            }
            let attempt = AttemptFuture::start(cluster, &snapshot, &policy, request, &call, now);
            if retry.is_none() && call.attempt_expiry(now) == Time::NEVER {
                attempts = Attempts::One { attempt };
                return;
            }
            let clock = cluster.context.clock.clone();
            let call = Some(Box::pin(Supervisor::new(attempt, call, retry, clock)));
            attempts = Attempts::Supervised { call };
        };
        if contain(start).is_none() {
            let attempt = AttemptFuture::refused(Blocked::for_good(Error::Panicked), cluster, now);
            attempts = Attempts::One { attempt };
        }
        drop(snapshot);
        Self {
            attempts,
            completion,
        }
    }

    /// Gives the reply together with who answered, which for a call that timed out is the provider
    /// that had its last attempt. That is `None` if no provider had one.
    pub async fn attributed(self) -> (Reply<S, Req, C>, Option<AnsweredBy>) {
        let mut call = pin!(self);
        let answered_by = |_, call: Option<&InFlight>| call.map(InFlight::answered_by);
        poll_fn(|cx| call.as_mut().poll_with(cx, answered_by)).await
    }

    /// The reply, and what `inspect` makes of the outcome and the guard of the attempt that gave it.
    #[inline]
    pub(crate) fn poll_with<T>(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        inspect: impl FnOnce(Option<Outcome>, Option<&InFlight>) -> T,
    ) -> Poll<(Reply<S, Req, C>, T)> {
        let this = self.project();
        let mut winner;
        let (last, in_flight) = match this.attempts.project() {
            Kind::One { mut attempt } => (ready!(attempt.as_mut().poll(cx)), attempt.in_flight()),
            Kind::Supervised { call } => {
                let (supervisor, last);
                supervisor = call.as_mut().expect("polled after completion");
                (last, winner) = ready!(supervisor.as_mut().poll(cx));
                if let Some(winner) = &mut winner {
                    winner.attempts = supervisor.attempts();
                }
                // This cancels any attempts that lost.
                *call = None;
                (last, Some(&mut winner))
            }
        };
        let in_flight = in_flight.and_then(|guard| {
            if last.result.is_err() || !C::STREAMS {
                guard.as_mut()?.end_at_response();
            }
            guard.take()
        });
        let inspected = inspect(last.outcome, in_flight.as_ref());
        let reply = last.result.map(|response| {
            let in_flight = in_flight.expect("a response comes with its guard");
            this.completion.track(in_flight, response)
        });
        Poll::Ready((reply, inspected))
    }
}

impl<S: ProviderService<Req>, Req, C: Completion<S::Response>> Future
    for ResponseFuture<S, Req, C>
{
    type Output = Reply<S, Req, C>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.poll_with(cx, |_, _| ()).map(|(reply, ())| reply)
    }
}

impl<S: ProviderService<Req>, Req, C> fmt::Debug for ResponseFuture<S, Req, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
