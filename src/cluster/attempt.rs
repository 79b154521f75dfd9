//! One attempt, from the wait queue to its response.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tower::Service;

use super::dispatch::reserve;
use super::state::{Blocked, CallState, CallTicket, ClusterState, Dequeued, QueuedCall, Sent};
use crate::discovery::Snapshot;
use crate::error::Error;
use crate::health::Classifier;
use crate::limit::Demand;
use crate::policy::{Matches, Resolved};
use crate::provider::{InFlight, ProviderService};
use crate::queue::{Admit, AdmitContext, Bounds, Terms, Ticket};
use crate::report::Outcome;
use crate::sync::contain;
use crate::time::Time;
use crate::trace::event;
use crate::verdict::{Ending, Verdict};

pin_project! {
    #[project = Stage]
    pub(super) enum AttemptFuture<S, Req> where S: ProviderService<Req> {
        Sent {
            #[pin]
            response: Option<S::Future>,
            in_flight: Option<InFlight>,
            classifier: Classifier<S::Response, S::Error>,
        },
        Queued { ticket: CallTicket<S, Req>, cluster: Arc<ClusterState<S, Req>> },
        Refused { error: Option<Error<Infallible>> },
    }
}

/// How an attempt ended.
pub(super) struct AttemptResult<S: Service<Req>, Req> {
    pub(super) result: Result<S::Response, Error<S::Error>>,
    /// `None` if no provider was given the attempt.
    pub(super) outcome: Option<Outcome>,
    /// The details of any outcome but a success.
    pub(super) verdict: Option<Box<Verdict>>,
}

impl<S: Service<Req>, Req> AttemptResult<S, Req> {
    pub(super) fn unsent(error: Error<Infallible>) -> Self {
        Self {
            result: Err(error.map_provider(|never| match never {})),
            outcome: None,
            verdict: None,
        }
    }
}

impl<S: ProviderService<Req>, Req> AttemptFuture<S, Req> {
    /// Sends the request, queues it, or refuses it. The caller contains panics.
    #[inline]
    pub(super) fn start(
        cluster: &Arc<ClusterState<S, Req>>,
        snapshot: &Snapshot<S, Req>,
        policy: &Resolved<'_, Req>,
        request: Req,
        call: &CallState,
        now: Time,
    ) -> Self {
        let cx = AdmitContext::newcomer(&cluster.context.queue, now);
        match reserve(cluster, snapshot, policy, &request, call, &cx) {
            Ok(reservation) => {
                Self::sent(reservation.send(request, cluster, snapshot, call), cluster)
            }
            Err(blocked) => Self::wait(cluster, snapshot, policy, request, call, (blocked, now)),
        }
    }

    #[cold]
    fn wait(
        cluster: &Arc<ClusterState<S, Req>>,
        snapshot: &Snapshot<S, Req>,
        policy: &Resolved<'_, Req>,
        request: Req,
        call: &CallState,
        (mut blocked, now): (Blocked, Time),
    ) -> Self {
        let (cost, priority) = {
            let mut demand = Demand::new();
            policy.read_demand(&request, &mut demand);
            (demand.cost, demand.priority)
        };
        let bounds = Bounds {
            max_wait: policy.max_wait() * call.may_wait.into(),
            max_waiting: snapshot.policy.max_waiting,
        };
        let terms = Terms {
            cost,
            priority,
            bounds,
            deadline: call.expiry,
        };
        let mut queued = QueuedCall {
            cluster: Arc::clone(cluster),
            request: Some(request),
            call: call.clone(),
        };
        if cluster.snapshot.has_replaced(snapshot) {
            match queued.admit(&AdmitContext::newcomer(&cluster.context.queue, now)) {
                Ok(sent) => return Self::sent(sent, cluster),
                Err(again) => blocked = again,
            }
        }
        if !blocked.is_worth_waiting(now, terms.deadline.min(now + terms.bounds.max_wait)) {
            return match queued.has_last_resort(&blocked, now) {
                true => Self::last_resort(queued, blocked),
                false => Self::refused(blocked, cluster, now),
            };
        }
        Self::Queued {
            ticket: (cluster.enqueue)(queued, terms, blocked),
            cluster: Arc::clone(cluster),
        }
    }

    /// Refuses the call, unless a provider that has a penalty can take it now.
    #[cold]
    fn last_resort(mut queued: QueuedCall<S, Req>, blocked: Blocked) -> Self {
        let cluster = Arc::clone(&queued.cluster);
        let now = cluster.context.clock.now();
        queued.call.is_last_resort = true;
        let cx = AdmitContext::newcomer(&cluster.context.queue, now);
        match contain(|| queued.admit(&cx).ok()).flatten() {
            Some(sent) => Self::sent(sent, &cluster),
            None => Self::refused(blocked, &cluster, now),
        }
    }

    #[inline]
    fn sent(sent: Sent<S::Future>, cluster: &ClusterState<S, Req>) -> Self {
        Self::Sent {
            response: sent.response,
            in_flight: Some(sent.in_flight),
            classifier: cluster.classifier.clone(),
        }
    }

    #[cold]
    pub(super) fn refused(blocked: Blocked, cluster: &ClusterState<S, Req>, now: Time) -> Self {
        let error = match (blocked.retry_after(now), blocked.error) {
            (Some(retry_after), Error::Busy) => Error::Limited { retry_after },
            (_, Error::NoProvider { cause }) => Error::NoProvider {
                cause: cluster.snapshot.why_no_provider().or(cause),
            },
            // A waiter that was never tried may not have learned that its providers are down.
            (None, Error::Busy) if cluster.snapshot.is_all_down() => Error::NoProvider {
                cause: cluster.snapshot.why_no_provider(),
            },
            (_, error) => error,
        };
        cluster.context.metering.refused(error.label());
        event!(
            DEBUG,
            "refused",
            reason = error.label(),
            retry_after = error.retry_after()
        );
        Self::Refused { error: Some(error) }
    }

    /// The id of the provider that was given the attempt, and when.
    #[inline]
    pub(super) fn sent_to(&self) -> Option<(u64, Time)> {
        match self {
            Self::Sent { in_flight, .. } => {
                (in_flight.as_ref()).map(|own| (own.provider_id, own.sent_at()))
            }
            _ => None,
        }
    }

    /// The guard of an attempt that was sent. It stays here when the attempt ends, until it is taken.
    #[inline]
    pub(super) fn in_flight(self: Pin<&mut Self>) -> Option<&mut Option<InFlight>> {
        match self.project() {
            Stage::Sent { in_flight, .. } => Some(in_flight),
            _ => None,
        }
    }

    /// Ends an attempt that has run out of time. It counts against the provider if `is_at_fault`.
    pub(super) fn time_out(self: Pin<&mut Self>, is_at_fault: bool) -> AttemptResult<S, Req> {
        let mut timed_out = AttemptResult::unsent(Error::TimedOut);
        if let Stage::Sent { in_flight, .. } = self.project() {
            timed_out.outcome = Some(Outcome::ProviderFault);
            timed_out.verdict = Some(Box::new(Verdict::timed_out()));
            (in_flight.iter_mut()).for_each(|in_flight| in_flight.time_out(is_at_fault));
        }
        timed_out
    }

    /// Waits for the queue's verdict, and becomes sent or refused.
    #[inline]
    pub(super) fn poll_queue(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if let Stage::Queued { ticket, cluster } = self.as_mut().project() {
            let verdict = ready!(Pin::new(ticket).poll(cx));
            let next = match verdict.unwrap_or(Err(Blocked::for_good(Error::Panicked))) {
                Ok(Dequeued::Sent(sent)) => Self::sent(sent, cluster),
                Ok(Dequeued::ForLastResort(call)) => Self::last_resort(call.0, call.1),
                Err(blocked) => Self::refused(blocked, cluster, cluster.context.clock.now()),
            };
            self.set(next);
        }
        Poll::Ready(())
    }
}

impl<S: ProviderService<Req>, Req> Future for AttemptFuture<S, Req> {
    type Output = AttemptResult<S, Req>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        ready!(self.as_mut().poll_queue(cx));
        let (response, in_flight, classifier) = match self.project() {
            Stage::Sent {
                response,
                in_flight,
                classifier,
                ..
            } => (response.as_pin_mut(), in_flight, classifier),
            Stage::Refused { error } => {
                let error = error.take().expect("polled after completion");
                return Poll::Ready(AttemptResult::unsent(error));
            }
            Stage::Queued { .. } => return Poll::Pending,
        };
        let (result, verdict) = match contain(|| Some(response?.poll(cx))).flatten() {
            Some(Poll::Pending) => return Poll::Pending,
            Some(Poll::Ready(result)) => {
                let verdict = contain(|| classifier.classify(&result));
                let verdict =
                    verdict.unwrap_or_else(|| Some(Box::new(Outcome::CallerFault.into())));
                (result.map_err(Error::Provider), verdict)
            }
            None => {
                let mut verdict = Verdict::from(Outcome::ProviderFault);
                verdict.ending = Ending::Error;
                (Err(Error::Panicked), Some(Box::new(verdict)))
            }
        };
        if let Some(in_flight) = in_flight {
            in_flight.on_response(
                verdict.as_deref(),
                result.as_ref().err().map(|error| error as _),
            );
        }
        Poll::Ready(AttemptResult {
            result,
            outcome: Some(verdict.as_ref().map_or(Outcome::Success, |own| own.outcome)),
            verdict,
        })
    }
}

impl<S: ProviderService<Req> + 'static, Req: Send + 'static> QueuedCall<S, Req> {
    pub(super) fn enqueue(self, terms: Terms, blocked: Blocked) -> CallTicket<S, Req> {
        let queue = Arc::clone(&self.cluster.context.queue);
        let runtime = tokio::runtime::Handle::try_current();
        let runtime = runtime.unwrap_or_else(|_| self.cluster.runtime.clone());
        Ticket::join(&queue, self, terms, blocked, &runtime)
    }
}

impl<S: ProviderService<Req>, Req> QueuedCall<S, Req> {
    fn has_last_resort(&self, blocked: &Blocked, now: Time) -> bool {
        matches!(blocked.error, Error::Busy | Error::TooCostly)
            && self.call.may_fall_back
            && now < self.call.expiry
            && self.cluster.context.detector.has_penalties(now)
    }

    /// Tries the call on the newest snapshot, and so under the newest limits and strategy.
    fn admit(&mut self, cx: &AdmitContext<'_>) -> Result<Sent<S::Future>, Blocked> {
        let (cluster, call) = (&*self.cluster, &self.call);
        loop {
            let snapshot = cluster.snapshot.load();
            let request = self
                .request
                .take()
                .ok_or(Blocked::for_good(Error::Panicked))?;
            let mut matches = Matches::new();
            let policy = snapshot.policy.resolve(&request, &mut matches);
            match reserve(cluster, &snapshot, &policy, &request, call, cx) {
                Ok(reservation) => return Ok(reservation.send(request, cluster, &snapshot, call)),
                Err(blocked) => {
                    self.request = Some(request);
                    if !cluster.snapshot.has_replaced(&snapshot) {
                        return Err(blocked);
                    }
                }
            }
        }
    }
}

impl<S: ProviderService<Req>, Req: Send> Admit for QueuedCall<S, Req> {
    type Permit = Dequeued<S, Req>;
    type Error = Error<Infallible>;

    fn admit(&mut self, cx: &AdmitContext<'_>) -> Result<Self::Permit, Blocked> {
        QueuedCall::admit(self, cx).map(Dequeued::Sent)
    }

    fn give_up(self, blocked: Blocked) -> Result<Self::Permit, Blocked> {
        match self.has_last_resort(&blocked, self.cluster.context.clock.now()) {
            true => Ok(Dequeued::ForLastResort(Box::new((self, blocked)))),
            false => Err(blocked),
        }
    }
}
