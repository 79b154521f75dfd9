//! The future of a call.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;

use super::attempts::Attempts;
use super::completion::{Completion, OnResponse};
use super::dispatch::Plan;
use super::flight::{Flight, Landing};
use super::shared::Shared;
use crate::directory::ProviderService;
use crate::error::Error;
use crate::health::Outcome;
use crate::limit::line::{Blocked, Cause};
use crate::provider::InFlight;
use crate::sync::contain;
use crate::time::Time;

pin_project! {
    /// The future of a [`Cluster`](crate::Cluster). Dropping it cancels the call.
    pub struct ResponseFuture<S, Req, C = OnResponse> where S: ProviderService<Req>, Req: Send, Req: 'static {
        #[pin]
        course: Course<S, Req>,
        completion: C,
    }
}

pin_project! {
    #[project = CourseProjection]
    enum Course<S, Req> where S: ProviderService<Req>, Req: Send, Req: 'static {
        Single { #[pin] flight: Flight<S, Req> },
        // Boxed, so that calls with no timeout and no failover carry none of its bulk.
        Supervised { attempts: Option<Pin<Box<Attempts<S, Req>>>> },
    }
}

type Reply<S, Req, C> = Result<
    <C as Completion<<S as tower::Service<Req>>::Response>>::Output,
    Error<<S as tower::Service<Req>>::Error>,
>;

impl<S: ProviderService<Req>, Req: Send + 'static, C: Completion<S::Response>>
    ResponseFuture<S, Req, C>
{
    #[inline]
    pub(super) fn start(
        shared: &Arc<Shared<S, Req>>,
        request: Req,
        plan: Plan,
        completion: C,
    ) -> Self {
        let course = if shared.supervised {
            Course::supervised(shared, request, plan)
        } else {
            let flight = Flight::launch(shared, request, &plan, shared.clock.now(), Time::NEVER);
            Course::Single { flight }
        };
        Self { course, completion }
    }

    /// The reply, with the outcome of the attempt that gave it.
    #[inline]
    pub(super) fn poll_judged(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<(Reply<S, Req, C>, Option<Outcome>)> {
        let this = self.project();
        let Landing {
            result,
            outcome,
            in_flight,
        } = match this.course.project() {
            CourseProjection::Single { flight } => ready!(flight.poll(cx)),
            CourseProjection::Supervised { attempts } => {
                let landing = ready!(
                    attempts
                        .as_mut()
                        .expect("polled after completion")
                        .as_mut()
                        .poll(cx)
                );
                // This cancels any attempts that lost.
                *attempts = None;
                landing
            }
        };
        let track = |response| {
            this.completion
                .track(in_flight.unwrap_or_else(InFlight::ended), response)
        };
        Poll::Ready((result.map(track), outcome))
    }
}

impl<S: ProviderService<Req>, Req: Send + 'static> Course<S, Req> {
    #[inline(never)]
    fn supervised(shared: &Arc<Shared<S, Req>>, request: Req, plan: Plan) -> Self {
        match contain(|| Box::pin(Attempts::start(shared, request, plan))) {
            Some(attempts) => Self::Supervised {
                attempts: Some(attempts),
            },
            None => Self::Single {
                flight: Flight::Blocked {
                    blocked: Blocked::on(0, Cause::Panicked),
                    at: Time::ZERO,
                },
            },
        }
    }
}

impl<S: ProviderService<Req>, Req: Send + 'static, C: Completion<S::Response>> Future
    for ResponseFuture<S, Req, C>
{
    type Output = Reply<S, Req, C>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.poll_judged(cx).map(|(reply, _)| reply)
    }
}

impl<S: ProviderService<Req>, Req: Send + 'static, C> fmt::Debug for ResponseFuture<S, Req, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
