//! Whether a call gets another attempt, which is a copy of the request: a retry, a hedge, a fork, or
//! a resend of an attempt that no provider acted on (gRFC A6's transparent retry).

use std::sync::Arc;
use std::time::Duration;

use super::attempt::AttemptFuture;
use super::state::{CallState, ClusterState};
use crate::health::RetryBudget;
use crate::policy::{CallOptions, Hedge, LatencyQuantile, Matches, Parallel, Resolved};
use crate::provider::ProviderService;
use crate::report::Outcome;
use crate::sync::contain;
use crate::time::Time;
use crate::trace::event;

/// Resends cost no budget, so only these cap them. A failure takes the allowance of many resends,
/// because a dead provider is soon found, while a busy one may recycle connections often.
const RESEND_ALLOWANCE: u32 = 100;
const PRICE_OF_FAILURE: u32 = 20;

/// Why a call gets another attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reason {
    Retry,
    Resend,
    HedgeOrFork,
}

/// What is left of one call's failover.
pub(super) struct RetryState<S: ProviderService<Req>, Req> {
    cluster: Arc<ClusterState<S, Req>>,
    /// The request as the caller made it, from which each further attempt is copied.
    spare: Req,
    is_repeatable: bool,
    retries_left: u32,
    resends_left: u32,
    /// How many hedges or forks may still go, and how long after the first attempt.
    parallel: Option<(u32, Duration)>,
    hedge: Option<(Hedge, Arc<LatencyQuantile>)>,
}

/// A further attempt, and the budget that paid for it.
pub(super) type FurtherAttempt<S, Req> = (AttemptFuture<S, Req>, Option<RetryBudget>);

impl<S: ProviderService<Req>, Req> RetryState<S, Req> {
    /// Pays into the budgets and keeps a copy of `request`. `None` if it cannot be copied.
    #[inline]
    pub(super) fn new(
        cluster: &Arc<ClusterState<S, Req>>,
        policy: &Resolved<'_, Req>,
        options: &CallOptions,
        request: &mut Req,
    ) -> Option<Self> {
        policy.retry_budget().inspect(|budget| budget.deposit());
        let is_repeatable = (options.repeatable).unwrap_or_else(|| policy.is_repeatable(request));
        let (parallel, hedge) = match policy.parallel() {
            Some(Parallel::Hedge(hedge, budget, latency)) => {
                budget.deposit();
                let parallel = latency.delay(hedge).map(|delay| (1, delay));
                (
                    parallel,
                    is_repeatable.then(|| (hedge, Arc::clone(latency))),
                )
            }
            Some(Parallel::Fork(providers)) => (Some((providers - 1, Duration::ZERO)), None),
            None => (None, None),
        };
        Some(Self {
            spare: policy.copy(request)?,
            cluster: Arc::clone(cluster),
            is_repeatable,
            retries_left: policy.retries(),
            resends_left: RESEND_ALLOWANCE,
            parallel: parallel.filter(|_| is_repeatable),
            hedge,
        })
    }

    /// Teaches the hedge how long a call that was answered took.
    #[inline]
    pub(super) fn on_answer(&self, call: &CallState) {
        if let Some((hedge, latency)) = &self.hedge {
            latency.observe(*hedge, self.cluster.context.clock.now().since(call.began));
        }
    }

    /// Whether an attempt that ended so is to be followed by another. It counts that one.
    pub(super) fn follow_up(&mut self, outcome: Outcome, call: &mut CallState) -> Option<Reason> {
        let (reason, left, price) = match outcome {
            Outcome::Unprocessed => (Reason::Resend, &mut self.resends_left, 1),
            Outcome::NeverSent => (Reason::Resend, &mut self.resends_left, PRICE_OF_FAILURE),
            _ if self.is_repeatable => (Reason::Retry, &mut self.retries_left, 1),
            _ => return None,
        };
        *left = left.checked_sub(price)?;
        call.may_revisit = reason == Reason::Resend;
        Some(reason)
    }

    /// When the hedges or forks of a first attempt that was sent at `sent` are due.
    #[inline]
    pub(super) fn parallel_at(&self, sent: Time) -> Option<Time> {
        let (_, delay) = self.parallel?;
        // A fork goes at once, even if the attempt was sent after the call's last look at the clock.
        Some(if delay.is_zero() {
            Time::ZERO
        } else {
            sent + delay
        })
    }

    /// How many hedges or forks to send now. There will be no more.
    pub(super) fn take_parallel(&mut self) -> u32 {
        self.parallel.take().map_or(0, |(count, _)| count)
    }

    /// Starts another attempt, if there is time, a copy and budget for it.
    pub(super) fn start(
        &mut self,
        call: &mut CallState,
        reason: Reason,
    ) -> Option<FurtherAttempt<S, Req>> {
        let cluster = &self.cluster;
        let (now, snapshot) = (cluster.context.clock.now(), cluster.snapshot.load());
        let in_time = now < call.expiry;
        let start = || {
            let mut matches = Matches::new();
            let policy = snapshot.policy.resolve(&self.spare, &mut matches);
            let request = policy.copy(&mut self.spare)?;
            let budget = match (reason, policy.parallel()) {
                (Reason::Retry, _) => policy.retry_budget(),
                (Reason::Resend, _) => None,
                (_, Some(Parallel::Hedge(_, budget, _))) => Some(budget),
                (_, parallel) => parallel.map(|_| None)?,
            };
            if budget.is_some_and(|budget| !budget.withdraw(now)) {
                event!(DEBUG, "no budget for another attempt", reason = reason);
                return None;
            }
            (call.number, call.may_wait) = (call.number + 1, reason != Reason::HedgeOrFork);
            event!(
                DEBUG,
                "another attempt",
                reason = reason,
                attempt = call.number
            );
            let attempt = AttemptFuture::start(cluster, &snapshot, &policy, request, call, now);
            Some((attempt, budget.cloned()))
        };
        in_time.then(|| contain(start))??
    }
}
