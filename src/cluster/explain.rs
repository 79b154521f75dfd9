//! Saying what would happen to a request, without sending it.

use std::fmt::Debug;

use super::dispatch::Dispatch;
use super::service::Cluster;
use super::state::CallState;
use crate::discovery::Snapshot;
use crate::limit::Demand;
use crate::policy::{LimitGroups, LimitKind, Matches, Parallel};
use crate::provider::ProviderService;
use crate::queue::AdmitContext;
use crate::route::{self, Chain, Explanation};

impl<S: ProviderService<Req>, Req, C> Cluster<S, Req, C> {
    /// Which overrides apply to `request`, the settings that it would get, and which rule would keep
    /// or drop each provider. Nothing is sent.
    pub fn explain(&self, request: &Req) -> Explanation {
        let snapshot = self.state.snapshot.load();
        let mut matches = Matches::new();
        let policy = snapshot.policy.resolve(request, &mut matches);
        let mut demand = Demand::new();
        policy.read_demand(request, &mut demand);
        let limits = |kind, of: &LimitGroups| {
            let mut quotas = Vec::new();
            let list = |group: usize| {
                quotas.extend(of.groups[group].quotas.clone());
                Ok::<_, ()>(())
            };
            policy.try_groups(kind, list).ok();
            or_none(Some(quotas).filter(|quotas| !quotas.is_empty()))
        };
        let (hedge, fork) = match policy.parallel() {
            Some(Parallel::Hedge(hedge, ..)) => (Some(hedge), None),
            Some(Parallel::Fork(providers)) => (None, Some(providers)),
            None => (None, None),
        };
        let retries = policy.retries() * u32::from(policy.has_failover());
        let settings = vec![
            ("timeout", or_none(policy.timeout())),
            ("attempt_timeout", or_none(policy.attempt_timeout())),
            ("deadline", or_none(policy.deadline())),
            ("idle_timeout", or_none(policy.idle_timeout())),
            ("retries", retries.to_string()),
            ("retry_on", format!("{:?}", policy.retry_on())),
            ("backoff", or_none(policy.backoff())),
            ("resend_refused", policy.resends_refused().to_string()),
            ("repeatable", policy.is_repeatable(request).to_string()),
            ("hedge", or_none(hedge)),
            ("fork", or_none(fork)),
            (
                "balance",
                snapshot.strategies[policy.strategy()].name().to_owned(),
            ),
            (
                "limit_each",
                limits(LimitKind::Each, &snapshot.policy.limit_each),
            ),
            (
                "limit_all",
                limits(LimitKind::All, &snapshot.policy.limit_all),
            ),
            ("cost", demand.cost.to_string()),
            ("priority", demand.priority.to_string()),
            ("max_wait", format!("{:?}", policy.max_wait())),
            ("wait_for_ready", policy.waits_for_ready().to_string()),
        ];
        let explain =
            |chain: &Chain<Req>, context: route::Context<'_>| chain.explain(request, context);
        Explanation {
            overrides: policy.labels().map(str::to_owned).collect(),
            settings,
            ..self.dry_route(&snapshot, request, explain)
        }
    }

    /// Runs the routers for a request that is not being sent.
    pub(super) fn dry_route<T>(
        &self,
        snapshot: &Snapshot<S, Req>,
        request: &Req,
        run: impl FnOnce(&Chain<Req>, route::Context<'_>) -> T,
    ) -> T {
        let (context, mut matches) = (&self.state.context, Matches::new());
        let policy = snapshot.policy.resolve(request, &mut matches);
        let call = CallState::new(context.clock.now());
        let cx = AdmitContext::newcomer(&context.queue, call.began);
        let mut demand = Demand::new();
        policy.read_demand(request, &mut demand);
        let dispatch = Dispatch {
            cluster: &self.state,
            snapshot,
            request,
            call: &call,
            cx: &cx,
            policy: &policy,
            ask: &demand.ask_at(cx.now),
        };
        dispatch.route(run)
    }
}

fn or_none(value: Option<impl Debug>) -> String {
    value.map_or("none".to_owned(), |value| format!("{value:?}"))
}
