//! The race between a call's attempts and its deadline. One timer serves all of them.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tokio::time::Sleep;

use super::attempt::{AttemptFuture, AttemptResult};
use super::retry::{Further, RetryState};
use super::state::CallState;
use crate::error::Error;
use crate::provider::{InFlight, ProviderService};
use crate::report::Outcome;
use crate::time::{Clock, Time};

/// An attempt that has ended, with its guard.
type Ended<S, Req> = (AttemptResult<S, Req>, Option<InFlight>);

pin_project! {
    /// A call that has a deadline or may have further attempts.
    #[project = Supervising]
    pub(super) struct Supervisor<S, Req> where S: ProviderService<Req> {
        // An attempt that has ended is `None`. The first is kept here to spare it an allocation.
        #[pin]
        first: Option<AttemptFuture<S, Req>>,
        later: Vec<(Pin<Box<Option<AttemptFuture<S, Req>>>>, Option<Further>)>,
        #[pin]
        timer: Option<Sleep>,
        timer_set_for: Time,
        clock: Clock,
        // The clock is read again only when the timer fires or an attempt fails.
        now: Time,
        call: CallState,
        retry: Option<RetryState<S, Req>>,
        // What the caller gets if no attempt does better.
        failure: Option<Box<Ended<S, Req>>>,
    }
}

impl<S: ProviderService<Req>, Req> Supervisor<S, Req> {
    #[inline(always)]
    pub(super) fn new(
        first: AttemptFuture<S, Req>,
        call: CallState,
        retry: Option<RetryState<S, Req>>,
        clock: Clock,
    ) -> Self {
        Self {
            first: Some(first),
            later: Vec::new(),
            timer: None,
            timer_set_for: Time::NEVER,
            clock,
            now: call.began,
            call,
            retry,
            failure: None,
        }
    }

    pub(super) fn attempts(&self) -> u32 {
        self.call.number
    }
}

impl<S: ProviderService<Req>, Req> Future for Supervisor<S, Req> {
    type Output = Ended<S, Req>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        loop {
            // When to look again; `None` while no attempt is open or scheduled.
            let (mut next, mut index) = (None::<Time>, 0);
            while index <= this.later.len() || this.start_due() {
                match this.poll_attempt(index, cx) {
                    Some(Ok(ended)) if ended.0.outcome == Some(Outcome::Success) => {
                        (this.retry.iter())
                            .for_each(|own| own.on_answer(Outcome::Success, this.call));
                        return Poll::Ready(ended);
                    }
                    Some(Ok(ended)) => {
                        if let Some(answer) = this.on_failure(index, ended) {
                            return Poll::Ready(answer);
                        }
                    }
                    Some(Err(due)) => next = Some(next.map_or(due, |next| next.min(due))),
                    None => {}
                }
                index += 1;
            }
            if let Some(retry) = this.retry.as_ref() {
                let scheduled = (retry.next_scheduled()).filter(|&at| at < this.call.expiry);
                let open = next.map(|next| next.min(retry.next_parallel()));
                next = open.into_iter().chain(scheduled).min();
            }
            let Some(next) = next else {
                let timed_out = || (AttemptResult::unsent(Error::TimedOut), None);
                return Poll::Ready(this.failure.take().map_or_else(timed_out, |ended| *ended));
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
    /// Gives the attempt's result, or else when it runs out of time. `None` if it ended earlier.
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
                if let Some((sent, retry)) = sent.zip(self.retry.as_mut()) {
                    retry.on_first_pending(sent);
                }
                return Some(Err(deadline));
            }
            Poll::Pending => {
                // A provider that was left less than half of the call's time is not at fault.
                let had_time = |sent: Time| deadline.since(sent) >= sent.since(call.began);
                let is_at_fault = deadline < call.expiry || sent.is_some_and(had_time);
                attempt.as_mut().time_out(is_at_fault)
            }
        };
        let in_flight = attempt.in_flight().and_then(Option::take);
        place.set(None);
        Some(Ok((ended, in_flight)))
    }

    /// Returns the result if it answers the call. Otherwise keeps it, and has what follows scheduled.
    #[cold]
    fn on_failure(&mut self, index: usize, mut ended: Ended<S, Req>) -> Option<Ended<S, Req>> {
        let Some(retry) = self.retry.as_mut() else {
            return Some(ended);
        };
        let Some((verdict, in_flight)) = ended.0.verdict.as_ref().zip(ended.1.as_mut()) else {
            self.on_unplaced(index, ended);
            return None;
        };
        *self.now = self.clock.now().max(*self.now);
        if retry.follow_up(verdict, in_flight.provider_id, self.call, *self.now) {
            retry.on_answer(verdict.outcome, self.call);
            return Some(ended);
        }
        if retry.next_scheduled().is_some() {
            // The provider hears of its failure before the next pick, not when the call ends.
            in_flight.end_at_response();
        }
        *self.failure = Some(Box::new(ended));
        None
    }

    /// Keeps the error of an attempt that no provider was given, unless an earlier failure says more.
    #[cold]
    fn on_unplaced(&mut self, index: usize, mut ended: Ended<S, Req>) {
        let further = index.checked_sub(1).and_then(|at| self.later[at].1.take());
        if let Some((retry, further)) = self.retry.as_mut().zip(further) {
            *self.now = self.clock.now().max(*self.now);
            let found_nobody = matches!(ended.0.result, Err(Error::NoProvider { .. }));
            retry.on_unplaced(further, found_nobody, self.call, *self.now);
        }
        let earlier = (self.failure.as_ref()).map(|own| own.0.outcome);
        if earlier.is_none_or(|outcome| outcome == Some(Outcome::Unprocessed))
            || matches!(ended.0.result, Err(Error::TimedOut))
        {
            // The call still concerns the provider that it last went to.
            ended.1 = self.failure.take().and_then(|earlier| earlier.1);
            *self.failure = Some(Box::new(ended));
        }
    }

    /// Starts an attempt that is due, and returns whether there was one.
    #[inline]
    fn start_due(&mut self) -> bool {
        let Some(retry) = self.retry.as_mut() else {
            return false;
        };
        while let Some(mut further) = retry.take_due(*self.now) {
            if let Some(attempt) = retry.start(self.call, &mut further) {
                (attempt.sent_to()).inspect(|&(provider, _)| self.call.note_tried(provider));
                self.later.push((Box::pin(Some(attempt)), Some(further)));
                return true;
            }
        }
        false
    }
}
