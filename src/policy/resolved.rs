//! The settings of one call. Each comes from the most specific rule that gives it.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::call::CallPolicy;
use super::hedge::{Hedge, LatencyQuantile};
use super::limits::LimitKind;
use super::retry::{Backoff, RetryOn};
use crate::health::RetryBudget;
use crate::limit::{Demand, LimitKeys};
use crate::queue::Bounds;

const DEFAULT_RETRIES: u32 = 2;

/// The defaults or one override, with its running state.
pub(crate) struct Rule<Req> {
    pub(super) label: Arc<str>,
    pub(super) settings: CallPolicy<Req>,
    /// An index into the policy's strategies.
    pub(super) strategy: Option<usize>,
    /// An override's indexes into the policy's groups of limits, by [`LimitKind`].
    pub(super) groups: [Vec<usize>; 2],
    pub(super) retry_budget: Option<RetryBudget>,
    pub(super) hedge_budget: Option<RetryBudget>,
    /// Of the calls for which this is the most specific rule, since methods differ in latency.
    pub(super) latency: Arc<LatencyQuantile>,
}

impl<Req> Rule<Req> {
    #[inline]
    fn lifts_limits(&self) -> bool {
        self.settings.lifts_limits == Some(true)
    }
}

/// Room for the overrides that one call matches.
pub(crate) type Matches<'a, Req> = SmallVec<[&'a Rule<Req>; 4]>;

/// The rules that apply to one call.
pub(crate) struct Resolved<'a, Req> {
    pub(super) defaults: &'a Rule<Req>,
    pub(super) keys: &'a LimitKeys<Req>,
    /// The most specific last.
    pub(super) overrides: &'a [&'a Rule<Req>],
}

/// Attempts that go alongside the first.
pub(crate) enum Parallel<'a> {
    Hedge(Hedge, &'a RetryBudget, &'a Arc<LatencyQuantile>),
    /// To this many providers in all.
    Fork(u32),
}

impl<'a, Req> Resolved<'a, Req> {
    #[inline]
    fn find<T>(&self, read: impl Fn(&'a Rule<Req>) -> Option<T>) -> Option<T> {
        let overridden = self.overrides.iter().rev().find_map(|rule| read(rule));
        overridden.or_else(|| read(self.defaults))
    }

    #[inline]
    pub(crate) fn timeout(&self) -> Option<Duration> {
        self.find(|rule| rule.settings.timeout).flatten()
    }

    #[inline]
    pub(crate) fn attempt_timeout(&self) -> Option<Duration> {
        self.find(|rule| rule.settings.attempt_timeout).flatten()
    }

    #[inline]
    pub(crate) fn deadline(&self) -> Option<Duration> {
        self.find(|rule| rule.settings.deadline).flatten()
    }

    #[inline]
    pub(crate) fn idle_timeout(&self) -> Option<Duration> {
        self.find(|rule| rule.settings.idle_timeout).flatten()
    }

    pub(crate) fn max_wait(&self) -> Duration {
        (self.find(|rule| rule.settings.max_wait)).unwrap_or(Bounds::default().max_wait)
    }

    #[inline]
    pub(crate) fn strategy(&self) -> usize {
        self.find(|rule| rule.strategy).unwrap_or(0)
    }

    #[inline]
    pub(crate) fn read_demand<'r>(&self, request: &'r Req, demand: &mut Demand<'r>)
    where
        'a: 'r,
    {
        let cost = self.find(|rule| rule.settings.cost.as_ref());
        let priority = self.find(|rule| rule.settings.priority.as_ref());
        demand.read(request, cost, priority, self.keys);
    }

    /// Whether the default limits apply to the call.
    #[inline]
    pub(crate) fn has_default_limits(&self) -> bool {
        !self.overrides.iter().any(|rule| rule.lifts_limits())
    }

    /// Visits each group of limits of one kind that the call must pass, until one fails.
    #[inline(always)]
    pub(crate) fn try_groups<E>(
        &self,
        kind: LimitKind,
        mut visit: impl FnMut(usize) -> Result<(), E>,
    ) -> Result<(), E> {
        match self.overrides {
            [] => visit(0),
            _ => self.try_overridden_groups(kind, &mut visit),
        }
    }

    fn try_overridden_groups<E>(
        &self,
        kind: LimitKind,
        visit: &mut dyn FnMut(usize) -> Result<(), E>,
    ) -> Result<(), E> {
        let lifted = self.overrides.iter().rposition(|rule| rule.lifts_limits());
        if lifted.is_none() {
            visit(0)?;
        }
        let rules = &self.overrides[lifted.unwrap_or(0)..];
        for (place, rule) in rules.iter().enumerate() {
            for group in &rule.groups[kind as usize] {
                // A call can match two patterns of one override.
                if !(rules[..place].iter()).any(|seen| seen.groups[kind as usize].contains(group)) {
                    visit(*group)?;
                }
            }
        }
        Ok(())
    }

    /// Whether the call can have further attempts at all.
    #[inline]
    pub(crate) fn has_failover(&self) -> bool {
        self.find(|rule| rule.settings.failover.as_ref()).is_some()
    }

    pub(crate) fn copy(&self, request: &mut Req) -> Option<Req> {
        self.find(|rule| rule.settings.failover.as_ref())?(request)
    }

    pub(crate) fn retries(&self) -> u32 {
        (self.find(|rule| rule.settings.retries)).unwrap_or(DEFAULT_RETRIES)
    }

    pub(crate) fn retry_on(&self) -> &'a [RetryOn] {
        self.find(|rule| rule.settings.retry_on.as_deref())
            .unwrap_or(&RetryOn::DEFAULT)
    }

    pub(crate) fn backoff(&self) -> Option<Backoff> {
        self.find(|rule| rule.settings.backoff).flatten()
    }

    pub(crate) fn resends_refused(&self) -> bool {
        self.find(|rule| rule.settings.resend_refused) == Some(true)
    }

    pub(crate) fn waits_for_ready(&self) -> bool {
        self.find(|rule| rule.settings.wait_for_ready) == Some(true)
    }

    pub(crate) fn retry_budget(&self) -> Option<&'a RetryBudget> {
        self.find(|rule| rule.settings.budget.map(|_| rule.retry_budget.as_ref()))?
    }

    pub(crate) fn is_repeatable(&self, request: &Req) -> bool {
        let verdict = |rule: &Rule<Req>| {
            let marks = &rule.settings.repeatable;
            let is_marked = marks.items.iter().any(|test| test(request));
            (is_marked || marks.replaces).then_some(is_marked)
        };
        self.find(verdict).unwrap_or(false)
    }

    pub(crate) fn parallel(&self) -> Option<Parallel<'a>> {
        let is_given =
            |rule: &Rule<Req>| rule.settings.hedge.is_some() || rule.settings.fork.is_some();
        let rule = self.find(|rule| is_given(rule).then_some(rule))?;
        let latency = &self.overrides.last().unwrap_or(&self.defaults).latency;
        match rule
            .settings
            .hedge
            .flatten()
            .zip(rule.hedge_budget.as_ref())
        {
            Some((hedge, budget)) => Some(Parallel::Hedge(hedge, budget, latency)),
            None => (rule.settings.fork.filter(|&fork| fork > 1)).map(Parallel::Fork),
        }
    }

    /// The overrides that apply, the most specific first.
    pub(crate) fn labels(&self) -> impl Iterator<Item = &'a str> {
        self.overrides.iter().rev().map(|rule| &*rule.label)
    }
}
