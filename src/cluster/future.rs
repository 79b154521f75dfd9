//! One call: its policy, its deadline, and the race between its attempts.

use std::fmt;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tokio::time::Sleep;

use super::attempt::{AttemptFuture, AttemptResult};
use super::completion::{Completion, OnResponse};
use super::retry::{Reason, RetryState};
use super::state::{Blocked, CallState, ClusterState};
use crate::error::Error;
use crate::health::RetryBudget;
use crate::policy::{CallOptions, Matches};
use crate::provider::{InFlight, ProviderService};
use crate::report::{AnsweredBy, Outcome};
use crate::sync::contain;
use crate::time::{Clock, Time};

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
            let call = Some(Box::pin(Supervisor {
                first: Some(attempt),
                later: Vec::new(),
                timer: None,
                timer_set_for: Time::NEVER,
                clock: cluster.context.clock.clone(),
                now,
                call,
                retry,
                failure: None,
            }));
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
                    winner.attempts = supervisor.call.number;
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

/// An attempt that has ended, with its guard.
type Ended<S, Req> = (AttemptResult<S, Req>, Option<InFlight>);

pin_project! {
    /// A call that has a deadline or may have further attempts. One timer serves all of them.
    #[project = Supervising]
    struct Supervisor<S, Req> where S: ProviderService<Req> {
        // An attempt that has ended is `None`. The first is kept here to spare it an allocation.
        #[pin]
        first: Option<AttemptFuture<S, Req>>,
        later: Vec<(Pin<Box<Option<AttemptFuture<S, Req>>>>, Option<RetryBudget>)>,
        #[pin]
        timer: Option<Sleep>,
        timer_set_for: Time,
        clock: Clock,
        // The clock is read again only when the timer fires.
        now: Time,
        call: CallState,
        retry: Option<RetryState<S, Req>>,
        // What the caller gets if no attempt does better.
        failure: Option<Box<Ended<S, Req>>>,
    }
}

impl<S: ProviderService<Req>, Req> Future for Supervisor<S, Req> {
    type Output = Ended<S, Req>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        loop {
            // When to look again; `None` while no attempt is open.
            let (mut next, mut index) = (None::<Time>, 0);
            while index <= this.later.len() {
                match this.poll_attempt(index, cx) {
                    Some(Ok(ended)) => {
                        if let Some(answer) = this.on_attempt_end(index, ended) {
                            return Poll::Ready(answer);
                        }
                    }
                    Some(Err(due)) => next = Some(next.map_or(due, |next| next.min(due))),
                    None => {}
                }
                index += 1;
            }
            let Some(next) = next else {
                let failure = this.failure.take();
                return Poll::Ready(
                    failure.map_or((AttemptResult::unsent(Error::TimedOut), None), |ended| {
                        *ended
                    }),
                );
            };
            if next == Time::NEVER {
                return Poll::Pending;
            }
            if std::mem::replace(this.timer_set_for, next) != next {
                this.timer.set(Some(this.clock.sleep_until(next)));
            }
            if let Some(timer) = this.timer.as_mut().as_pin_mut() {
                ready!(timer.poll(cx));
            }
            *this.now = this.clock.now().max(next);
        }
    }
}

impl<S: ProviderService<Req>, Req> Supervising<'_, S, Req> {
    /// Gives the attempt's result, or else when it next needs the timer. `None` if it ended earlier.
    #[inline]
    fn poll_attempt(
        &mut self,
        index: usize,
        cx: &mut Context<'_>,
    ) -> Option<Result<Ended<S, Req>, Time>> {
        let mut place = match index.checked_sub(1) {
            Some(index) => self.later[index].0.as_mut(),
            None => self.first.as_mut(),
        };
        let (mut attempt, call) = (place.as_mut().as_pin_mut()?, &mut *self.call);
        let _ = attempt.as_mut().poll_queue(cx);
        let sent = attempt.sent_to().map(|(provider, sent)| {
            call.note_tried(provider);
            sent
        });
        let deadline = sent.map_or(call.expiry, |sent| call.attempt_expiry(sent));
        let ended = match attempt.as_mut().poll(cx) {
            Poll::Ready(ended) => ended,
            Poll::Pending if *self.now < deadline => {
                let first_sent = sent.filter(|_| index == 0);
                return Some(Err(self.send_parallel(first_sent).min(deadline)));
            }
            Poll::Pending => {
                // A provider that was left less than half of the call's time is not at fault.
                let had_time = |sent: Time| deadline.since(sent) >= sent.since(call.began);
                attempt
                    .as_mut()
                    .time_out(deadline < call.expiry || sent.is_some_and(had_time))
            }
        };
        let in_flight = attempt.in_flight().and_then(Option::take);
        place.set(None);
        Some(Ok((ended, in_flight)))
    }

    /// Returns the result if it answers the call. Otherwise keeps it, and retries if that is allowed.
    #[inline]
    fn on_attempt_end(&mut self, index: usize, mut ended: Ended<S, Req>) -> Option<Ended<S, Req>> {
        let provider = ended.1.as_ref().map(|in_flight| in_flight.provider_id);
        match (ended.0.outcome, &mut *self.retry) {
            (_, None) => return Some(ended),
            (Some(Outcome::Success | Outcome::CallerFault), Some(retry)) => {
                retry.on_answer(self.call);
                return Some(ended);
            }
            (Some(outcome), Some(retry)) => {
                if outcome == Outcome::Unprocessed {
                    // Its provider is as good a choice as before, and hashed keys must stay there.
                    self.call.tried.retain(|tried| Some(*tried) != provider);
                }
                if let Some(reason) = retry.follow_up(outcome, self.call) {
                    // The provider hears of its failure before the next pick, not when the call ends.
                    ended.1.iter_mut().for_each(InFlight::end_at_response);
                    self.start_attempt(reason);
                }
            }
            (None, Some(_)) => {
                // It was never placed, so it costs no budget, and an earlier failure says more.
                let budget = index.checked_sub(1).and_then(|at| self.later[at].1.take());
                budget.inspect(RetryBudget::refund);
                let earlier = (self.failure.as_ref()).map(|earlier| earlier.0.outcome);
                if earlier.is_some_and(|outcome| outcome != Some(Outcome::Unprocessed))
                    && !matches!(ended.0.result, Err(Error::TimedOut))
                {
                    return None;
                }
                // The call still concerns the provider that it last went to.
                ended.1 = self.failure.take().and_then(|earlier| earlier.1);
            }
        }
        *self.failure = Some(Box::new(ended));
        None
    }

    /// Sends the hedges or forks of a first attempt if they are due. Returns when they will be.
    #[inline]
    fn send_parallel(&mut self, first_sent: Option<Time>) -> Time {
        let Some((sent, retry)) = first_sent.zip(self.retry.as_mut()) else {
            return Time::NEVER;
        };
        match retry.parallel_at(sent) {
            Some(due) if due > *self.now => return due,
            _ => (0..retry.take_parallel()).for_each(|_| self.start_attempt(Reason::HedgeOrFork)),
        }
        Time::NEVER
    }

    #[cold]
    fn start_attempt(&mut self, reason: Reason) {
        let started = (self.retry.as_mut()).and_then(|retry| retry.start(self.call, reason));
        if let Some((attempt, budget)) = started {
            (attempt.sent_to()).inspect(|&(provider, _)| self.call.note_tried(provider));
            self.later.push((Box::pin(Some(attempt)), budget));
        }
    }
}
