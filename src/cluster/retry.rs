//! Whether a call gets another attempt, which is a copy of the request, and when: a retry, a hedge, a
//! fork, or a resend of an attempt that no provider acted on. The rules are those of gRFC A6.
//!
//! A retry first looks for a provider that is well and that the call has not tried. Failing that,
//! it waits out the back-off or pushback of one that it has tried, and returns there.

use std::sync::Arc;
use std::time::Duration;

use super::attempt::AttemptFuture;
use super::state::{CallState, ClusterState};
use crate::health::RetryBudget;
use crate::policy::{Backoff, CallOptions, LatencyQuantile, Matches, Parallel, Resolved};
use crate::provider::ProviderService;
use crate::report::Outcome;
use crate::sync::contain;
use crate::time::Time;
use crate::trace::event;
use crate::verdict::Verdict;

/// Resends cost no budget, so only these cap them. A failure takes the allowance of many resends,
/// because a dead provider is soon found, while a busy one may recycle connections often.
const RESEND_ALLOWANCE: u32 = 100;
const PRICE_OF_FAILURE: u32 = 20;
/// The longest `Retry-After` that a call with no time limit waits out.
const MAX_PUSHBACK: Duration = Duration::from_secs(5);

/// Why a call gets another attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reason {
    Resend,
    /// A provider shed it, and the fleet as a whole is not shedding.
    Redirect,
    Retry,
    /// A retry that found no provider that is well and untried.
    Return,
    HedgeOrFork,
    /// One of a [series](crate::Hedge::attempts), which may share a provider.
    SeriesHedge,
}

/// A further attempt, and the budget that has paid for it.
pub(super) struct Further {
    reason: Reason,
    budget: Option<RetryBudget>,
}

/// What is left of one call's failover.
pub(super) struct RetryState<S: ProviderService<Req>, Req> {
    cluster: Arc<ClusterState<S, Req>>,
    /// The request as the caller made it, from which each further attempt is copied.
    spare: Req,
    plan: RetryPlan,
    /// The quantile at which it hedges, and the estimate of that.
    hedge: Option<(f64, Arc<LatencyQuantile>)>,
    /// The budget, if it is one that successes pay into. As in grpcio, only repeatable calls' do.
    throttle: Option<Box<RetryBudget>>,
}

struct RetryPlan {
    is_repeatable: bool,
    retries_left: u32,
    resends_left: u32,
    /// How many back-offs there have been since the last pushback.
    backoffs: u32,
    parallel: Option<ParallelPlan>,
    scheduled: Vec<(Time, Further)>,
    /// The ids of providers that it has tried, and when it may return to each.
    returns: Vec<(u64, Time)>,
}

/// The hedges or forks that are still to go.
struct ParallelPlan {
    left: u32,
    gap: Duration,
    /// [`Time::NEVER`] until the first attempt has been sent.
    due: Time,
    reason: Reason,
}

impl<S: ProviderService<Req>, Req> RetryState<S, Req> {
    /// Pays into the budgets and keeps a copy of `request`. `None` if it cannot be copied.
    #[inline]
    pub(super) fn new(
        cluster: &Arc<ClusterState<S, Req>>,
        policy: &Resolved<'_, Req>,
        options: &CallOptions,
        request: &mut Req,
    ) -> Option<Self> {
        let budget = policy.retry_budget().inspect(|budget| budget.deposit());
        let is_repeatable = (options.repeatable).unwrap_or_else(|| policy.is_repeatable(request));
        let plan = |left, gap, reason| ParallelPlan {
            left,
            gap,
            due: Time::NEVER,
            reason,
        };
        let (parallel, hedge) = match policy.parallel() {
            Some(Parallel::Hedge(hedge, budget, latency)) => {
                budget.deposit();
                let parallel = latency.delay(hedge).map(|gap| match hedge.series {
                    Some(attempts) => plan(attempts - 1, gap, Reason::SeriesHedge),
                    None => plan(1, gap, Reason::HedgeOrFork),
                });
                (
                    parallel,
                    (hedge.quantile().filter(|_| is_repeatable))
                        .map(|own| (own, Arc::clone(latency))),
                )
            }
            Some(Parallel::Fork(providers)) => {
                let forks = plan(providers - 1, Duration::ZERO, Reason::HedgeOrFork);
                (Some(forks), None)
            }
            None => (None, None),
        };
        Some(Self {
            spare: policy.copy(request)?,
            cluster: Arc::clone(cluster),
            plan: RetryPlan {
                is_repeatable,
                retries_left: policy.retries(),
                resends_left: RESEND_ALLOWANCE,
                backoffs: 0,
                parallel: parallel.filter(|_| is_repeatable),
                scheduled: Vec::new(),
                returns: Vec::new(),
            },
            hedge,
            throttle: budget
                .filter(|budget| budget.is_throttle() && is_repeatable)
                .map(|own| Box::new(own.clone())),
        })
    }

    /// Starts the wait for hedges or forks, once the first attempt is out.
    #[inline]
    pub(super) fn on_first_pending(&mut self, sent: Time) {
        if let Some(parallel) = (self.plan.parallel.as_mut()).filter(|own| own.due == Time::NEVER) {
            // A fork goes at once, even if the attempt was sent after the call's last look at the clock.
            parallel.due = match parallel.gap {
                Duration::ZERO => Time::ZERO,
                gap => sent + gap,
            };
        }
    }

    /// Notes the result that the caller gets.
    #[inline]
    pub(super) fn on_answer(&self, outcome: Outcome, call: &CallState) {
        if let Some((quantile, latency)) = self.hedge.as_ref().filter(|_| !outcome.is_failure()) {
            latency.observe(
                *quantile,
                self.cluster.context.clock.now().since(call.began),
            );
        }
        if let Some(throttle) = (self.throttle.as_ref()).filter(|_| outcome == Outcome::Success) {
            throttle.on_success();
        }
    }

    /// Schedules what follows an attempt that did not succeed. Returns whether its result is final;
    /// if not, an attempt that is in flight or still to go may do better.
    #[cold]
    pub(super) fn follow_up(
        &mut self,
        verdict: &Verdict,
        provider: u64,
        call: &mut CallState,
        now: Time,
    ) -> bool {
        let Self { cluster, plan, .. } = self;
        if let Some(price) = resend_price(verdict.outcome) {
            if verdict.outcome == Outcome::Unprocessed {
                // Its provider is as good a choice as before, and hashed keys must stay there.
                call.tried.retain(|tried| *tried != provider);
            }
            plan.resend(Reason::Resend, price, now);
            return false;
        }
        let (snapshot, spare) = (cluster.snapshot.load(), &self.spare);
        let decide = || {
            let mut matches = Matches::new();
            let policy = snapshot.policy.resolve(spare, &mut matches);
            let failure = Failure {
                verdict,
                provider,
                now,
                expiry: call.expiry,
                jitter: cluster.random.next(),
                // Asking takes the detector's lock, and only a refusal needs the answer.
                is_fleet_shedding: verdict.outcome.is_refusal()
                    && cluster.context.detector.is_fleet_refusing(),
            };
            plan.follow_up(&failure, &policy)
        };
        contain(decide).unwrap_or(true)
    }

    /// Notes that no provider was given a further attempt. If that was for want of one that is well
    /// and untried, the attempt is tried again more widely.
    #[cold]
    pub(super) fn on_unplaced(
        &mut self,
        further: Further,
        found_nobody: bool,
        call: &mut CallState,
        now: Time,
    ) {
        call.number -= 1;
        call.repeats -= u32::from(further.reason != Reason::Resend);
        let Further { reason, mut budget } = further;
        let is_paid = match reason {
            _ if !found_nobody => false,
            Reason::Retry => true,
            Reason::Redirect => {
                let (snapshot, mut matches) = (self.cluster.snapshot.load(), Matches::new());
                let pay = || {
                    let policy = snapshot.policy.resolve(&self.spare, &mut matches);
                    self.plan.pay_for_retry(&policy, now)
                };
                contain(pay).flatten().map(|paid| budget = paid).is_some()
            }
            _ => false,
        };
        if is_paid {
            let soonest = self.plan.returns.iter().map(|&(_, at)| at).min();
            let reason = Reason::Return;
            (self.plan.scheduled).push((soonest.unwrap_or(now), Further { reason, budget }));
        } else if let Some(budget) = budget {
            budget.refund();
        }
    }

    /// When an attempt that has been scheduled is due.
    #[inline]
    pub(super) fn next_scheduled(&self) -> Option<Time> {
        let series = self.plan.parallel.as_ref().filter(|own| own.is_series());
        let retries = self.plan.scheduled.iter().map(|&(at, _)| at);
        (retries.chain(series.map(|own| own.due)))
            .filter(|&at| at != Time::NEVER)
            .min()
    }

    /// When a hedge or a fork is due. Unless it is one of a series, it goes only beside another attempt.
    #[inline]
    pub(super) fn next_parallel(&self) -> Time {
        (self.plan.parallel.as_ref()).map_or(Time::NEVER, |own| own.due)
    }

    /// Takes an attempt that is due.
    #[inline]
    pub(super) fn take_due(&mut self, now: Time) -> Option<Further> {
        let plan = &mut self.plan;
        if let Some(place) = plan.scheduled.iter().position(|&(at, _)| at <= now) {
            return Some(plan.scheduled.remove(place).1);
        }
        let parallel = plan.parallel.as_mut().filter(|own| own.due <= now)?;
        (parallel.left, parallel.due) = (parallel.left - 1, now + parallel.gap);
        let reason = parallel.reason;
        plan.parallel.take_if(|own| own.left == 0);
        let budget = None;
        Some(Further { reason, budget })
    }

    /// Starts another attempt, if there is time, a copy and budget for it.
    #[cold]
    pub(super) fn start(
        &mut self,
        call: &mut CallState,
        further: &mut Further,
    ) -> Option<AttemptFuture<S, Req>> {
        let (cluster, reason) = (&self.cluster, further.reason);
        let (now, snapshot) = (cluster.context.clock.now(), cluster.snapshot.load());
        let in_time = now < call.expiry;
        let start = || {
            let mut matches = Matches::new();
            let policy = snapshot.policy.resolve(&self.spare, &mut matches);
            let budget = match (reason, policy.parallel()) {
                (Reason::SeriesHedge, _) => policy.retry_budget(),
                (Reason::HedgeOrFork, Some(Parallel::Hedge(_, budget, _))) => Some(budget),
                (Reason::HedgeOrFork, parallel) => parallel.map(|_| None)?,
                _ => None,
            };
            if let Some(budget) = budget {
                further.budget = Some(withdraw(budget, now)?);
            }
            let request = policy.copy(&mut self.spare)?;
            if reason == Reason::Return {
                let due = self.plan.returns.extract_if(.., |&mut (_, at)| at <= now);
                due.for_each(|(provider, _)| call.tried.retain(|tried| *tried != provider));
            }
            call.number += 1;
            call.repeats += u32::from(reason != Reason::Resend);
            call.may_wait = reason != Reason::HedgeOrFork;
            call.may_revisit = matches!(reason, Reason::Resend | Reason::SeriesHedge);
            call.may_fall_back = call.may_revisit || reason == Reason::Return;
            event!(
                DEBUG,
                "another attempt",
                reason = reason,
                attempt = call.number
            );
            Some(AttemptFuture::start(
                cluster, &snapshot, &policy, request, call, now,
            ))
        };
        let attempt = in_time.then(|| contain(start)).flatten().flatten();
        if attempt.is_none() {
            further.budget.iter().for_each(RetryBudget::refund);
            self.plan.parallel = None;
        }
        attempt
    }
}

/// An attempt that a provider may have seen, and that did not succeed.
struct Failure<'a> {
    verdict: &'a Verdict,
    provider: u64,
    now: Time,
    expiry: Time,
    /// Random bits.
    jitter: u64,
    is_fleet_shedding: bool,
}

impl Failure<'_> {
    /// When the provider's pushback ends, if the call can wait that long.
    fn after_pushback(&self) -> Option<Time> {
        let wait = self.verdict.wait()?;
        let is_bounded = self.expiry != Time::NEVER || wait <= MAX_PUSHBACK;
        Some(self.now + wait).filter(|&at| is_bounded && at < self.expiry)
    }
}

impl RetryPlan {
    /// Returns whether the failure is final.
    fn follow_up<Req>(&mut self, failure: &Failure<'_>, policy: &Resolved<'_, Req>) -> bool {
        let (verdict, now) = (failure.verdict, failure.now);
        let is_resendable = verdict.outcome.is_refusal() && policy.resends_refused();
        let is_shed = is_resendable || verdict.outcome == Outcome::Shed;
        let is_listed = policy.retry_on().iter().any(|own| own.matches(verdict));
        if !(is_shed || is_listed && self.is_repeatable) {
            return true;
        }
        policy.retry_budget().inspect(|budget| budget.on_failure());
        self.parallel
            .take_if(|own| !own.is_series() || verdict.forbids_retry());
        if verdict.forbids_retry() {
            (self.retries_left, self.resends_left) = (0, 0);
            return false;
        }
        if let Some(series) = &mut self.parallel {
            series.due = failure.after_pushback().unwrap_or(now);
            let asks_too_much = verdict.wait().is_some() && failure.after_pushback().is_none();
            self.parallel.take_if(|_| asks_too_much);
            return false;
        }
        let own_backoff = policy.backoff();
        let wait = (own_backoff.unwrap_or(Backoff::DEFAULT)).wait(self.backoffs, failure.jitter);
        let after_backoff = Some(now + wait).filter(|&at| at < failure.expiry);
        let (may_return_at, backoffs) = match verdict.wait() {
            Some(_) => (failure.after_pushback(), 0),
            None => (after_backoff, self.backoffs + 1),
        };
        self.backoffs = backoffs;
        if self.is_repeatable && is_listed || is_resendable {
            (self.returns).extend(may_return_at.map(|at| (failure.provider, at)));
        }
        let is_redirected = is_shed && own_backoff.is_none() && !failure.is_fleet_shedding;
        if is_redirected && self.resend(Reason::Redirect, PRICE_OF_FAILURE, now) {
            return false;
        }
        let due = own_backoff.map_or(Some(now), |_| may_return_at.or(after_backoff));
        if let Some(due) = due
            && let Some(budget) = self.pay_for_retry(policy, now)
        {
            let reason = Reason::Retry;
            self.scheduled.push((due, Further { reason, budget }));
        }
        false
    }

    /// Schedules an attempt that costs no budget, if the allowance covers it.
    fn resend(&mut self, reason: Reason, price: u32, now: Time) -> bool {
        let Some(left) = self.resends_left.checked_sub(price) else {
            return false;
        };
        self.resends_left = left;
        let budget = None;
        self.scheduled.push((now, Further { reason, budget }));
        true
    }

    /// Counts a retry, and gives the budget that has paid for it if there is one.
    fn pay_for_retry<Req>(
        &mut self,
        policy: &Resolved<'_, Req>,
        now: Time,
    ) -> Option<Option<RetryBudget>> {
        self.retries_left = self.retries_left.checked_sub(1)?;
        (policy.retry_budget()).map_or(Some(None), |budget| withdraw(budget, now).map(Some))
    }
}

impl ParallelPlan {
    fn is_series(&self) -> bool {
        self.reason == Reason::SeriesHedge
    }
}

fn resend_price(outcome: Outcome) -> Option<u32> {
    match outcome {
        Outcome::Unprocessed => Some(1),
        Outcome::NeverSent => Some(PRICE_OF_FAILURE),
        _ => None,
    }
}

fn withdraw(budget: &RetryBudget, now: Time) -> Option<RetryBudget> {
    let is_paid = budget.withdraw(now);
    if !is_paid {
        event!(DEBUG, "no budget for another attempt");
    }
    is_paid.then(|| budget.clone())
}
