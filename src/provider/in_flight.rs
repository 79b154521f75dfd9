//! The guard that counts an attempt as in flight, and makes its one [`CallReport`].

use std::fmt;
use std::sync::Arc;

use super::record::Provider;
use super::state::State;
use super::upload::UploadClock;
use crate::error::{redact, shorten};
use crate::health::{CallKind, Placement};
use crate::limit::Grant;
use crate::report::{AnsweredBy, CallReport, Outcome};
use crate::sync::contain;
use crate::time::Time;
use crate::verdict::Verdict;

/// How much of its last error a provider keeps.
const MAX_ERROR_BYTES: usize = 300;

/// A call that has not ended. Dropping it ends the call, with the outcome that the classifier gave
/// the response. A [`Completion`](crate::Completion) can keep it alive in a streaming body.
pub struct InFlight {
    state: Arc<State>,
    pub(crate) provider_id: u64,
    /// How many its call has made.
    pub(crate) attempts: u32,
    /// `None` if the whole request was at hand when it was sent.
    pub(crate) upload: Option<Arc<UploadClock>>,
    grant: Grant,
    sent: Time,
    /// [`Time::NEVER`] until there is a response.
    answered: Time,
    /// The same, less the wait for the caller's upload until then.
    first_byte: Time,
    cost: u32,
    /// Whether its caller left it less time than calls usually take.
    is_hurried: bool,
    placement: Placement,
    outcome: Option<Outcome>,
    /// Whether anything reads the report's times. If not, the clock is not read again.
    is_timed: bool,
    has_ended: bool,
}

impl InFlight {
    /// The guard of an attempt that has been [counted](State::on_sent).
    #[inline]
    pub(crate) fn new(
        provider: &Provider,
        placement: Placement,
        (grant, cost): (Grant, u32),
        (now, is_timed): (Time, bool),
        upload: Option<Arc<UploadClock>>,
    ) -> Self {
        Self {
            state: Arc::clone(&provider.state),
            provider_id: provider.id,
            attempts: 1,
            upload,
            is_timed: is_timed || grant.holds(),
            grant,
            sent: now,
            answered: Time::NEVER,
            first_byte: Time::NEVER,
            cost,
            is_hurried: false,
            placement,
            outcome: None,
            has_ended: false,
        }
    }

    /// Ends the call with an outcome that was learned after the response, as from trailers.
    pub fn finish(self, verdict: impl Into<Verdict>) {
        self.finish_with(&verdict.into(), None);
    }

    #[inline]
    pub(crate) fn finish_with(mut self, verdict: &Verdict, error: Option<&dyn fmt::Display>) {
        self.judge(
            Some(verdict).filter(|own| own.outcome != Outcome::Success),
            error,
        );
    }

    /// Ends a call whose caller gave up before any of the body had come.
    #[cfg(feature = "http")]
    pub(crate) fn abandon(mut self) {
        self.outcome.take_if(|outcome| *outcome == Outcome::Success);
    }

    /// Notes a time limit of the caller's own. If calls usually take longer, missing it is no failure.
    #[inline]
    pub(crate) fn set_callers_limit(&mut self, expiry: Time) {
        let allowed = expiry.nanos_since(self.sent);
        self.is_hurried = (allowed as f32) < self.state.fleet.latency.nanos();
    }

    /// The provider, and the attempts that the call has made.
    pub fn answered_by(&self) -> AnsweredBy {
        AnsweredBy {
            provider: Arc::clone(&self.state.name),
            attempts: self.attempts,
        }
    }

    /// Ends an attempt that has run out of time. It is the provider's fault if `is_at_fault`, unless
    /// most of that time went in waiting for the caller.
    pub(crate) fn time_out(&mut self, is_at_fault: bool) {
        let now = self.state.fleet.clock.now();
        let was_callers = self.less_upload(now).since(self.sent) * 2 < now.since(self.sent);
        self.outcome =
            (is_at_fault && !was_callers && !self.is_hurried).then_some(Outcome::ProviderFault);
        self.state
            .health
            .set_last_error(Verdict::timed_out().describe(), true);
        self.end(now);
    }

    #[inline]
    pub(crate) fn sent_at(&self) -> Time {
        self.sent
    }

    /// Notes the response. Latency stops here, however long a body then streams. No verdict is a success.
    #[inline]
    pub(crate) fn on_response(
        &mut self,
        verdict: Option<&Verdict>,
        error: Option<&dyn fmt::Display>,
    ) {
        self.answered = self.now();
        self.first_byte = self.less_upload(self.answered);
        self.judge(verdict, error);
    }

    #[inline]
    fn judge(&mut self, verdict: Option<&Verdict>, error: Option<&dyn fmt::Display>) {
        self.outcome = Some(Outcome::Success);
        if verdict.is_some() || self.placement.kind != CallKind::Ordinary {
            self.judge_unusual(verdict.unwrap_or(&Outcome::Success.into()), error);
        }
    }

    #[cold]
    fn judge_unusual(&mut self, verdict: &Verdict, error: Option<&dyn fmt::Display>) {
        self.outcome =
            Some(verdict.outcome).filter(|_| !(self.is_hurried && verdict.is_out_of_time()));
        if self.has_ended {
            return;
        }
        if !matches!(verdict.outcome, Outcome::Success | Outcome::Unprocessed) {
            let text = error.and_then(|error| contain(|| one_line(error)));
            (self.state.health).set_last_error(
                text.or_else(|| verdict.describe()),
                verdict.is_out_of_time(),
            );
        }
        let first_byte = self.first_byte.since(self.sent);
        (self.state).on_response(&mut self.placement.kind, verdict, first_byte);
    }

    /// Ends the call as of its response, whatever then becomes of this guard.
    #[inline]
    pub(crate) fn end_at_response(&mut self) {
        self.end(self.answered);
    }

    #[inline]
    fn end(&mut self, ended: Time) {
        if std::mem::replace(&mut self.has_ended, true) {
            return;
        }

        let report = self.report(ended);
        (self.state).on_report(
            &self.placement,
            &report,
            self.sent,
            self.is_timed.then_some(ended),
        );
        // Last, so that the call has stopped counting by the time its slot wakes a waiter.
        if self.grant.holds() {
            std::mem::take(&mut self.grant).finish(&report);
        }
    }

    #[inline]
    fn now(&self) -> Time {
        match self.is_timed {
            true => self.state.fleet.clock.now(),
            false => self.sent,
        }
    }

    #[inline]
    fn less_upload(&self, time: Time) -> Time {
        (self.upload.as_ref()).map_or(time, |upload| time - upload.waited())
    }

    #[inline]
    fn report(&self, ended: Time) -> CallReport {
        let first_byte = match self.first_byte {
            Time::NEVER => self.less_upload(ended),
            known => known,
        };
        CallReport {
            outcome: self.outcome,
            first_byte_nanos: first_byte.nanos_since(self.sent),
            total_nanos: ended.nanos_since(self.sent),
            cost: self.cost,
        }
    }
}

impl Drop for InFlight {
    #[inline]
    fn drop(&mut self) {
        if !self.has_ended {
            self.end(self.now());
        }
    }
}

impl fmt::Debug for InFlight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("InFlight").field(&self.state.name).finish()
    }
}

/// An error as the status and the events may show it.
fn one_line(error: &dyn fmt::Display) -> String {
    shorten(
        &redact(&error.to_string().replace(char::is_control, " ")),
        MAX_ERROR_BYTES,
    )
}
