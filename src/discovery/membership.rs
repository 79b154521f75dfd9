//! Providers joining and leaving. Those that have left are remembered for a while, so that one that
//! flaps gets no fresh tokens and no clean health record.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::mpsc::UnboundedSender;

use super::snapshot::{Member, Snapshot};
use crate::provider::{
    Description, DownReason, Endpoint, FleetContext, Provider, ProviderService, ServiceWaker, State,
};
use crate::time::Time;

/// A provider that returns within this time finds its tokens and health as it left them.
const REMEMBERED_FOR: Duration = Duration::from_secs(600);
/// As many are remembered as the largest fleet held, or this many, so that churn adds no memory.
const MIN_REMEMBERED: usize = 256;
/// Dubbo's default, for a provider that announces only its start time.
const DEFAULT_WARM_UP: Duration = Duration::from_secs(600);

/// When a provider left, and what it gets back if it returns.
type Departed<S, Req> = (Time, Arc<State>, Member<S, Req>);

pub(super) struct Membership<S, Req> {
    pub(super) context: Arc<FleetContext>,
    departed: BTreeMap<Arc<str>, Departed<S, Req>>,
    max_departed: usize,
    last_id: AtomicU64,
    woken: UnboundedSender<Arc<ServiceWaker>>,
}

impl<S: ProviderService<Req> + 'static, Req: 'static> Membership<S, Req> {
    pub(super) fn new(
        context: Arc<FleetContext>,
        woken: UnboundedSender<Arc<ServiceWaker>>,
    ) -> Self {
        Self {
            context,
            departed: BTreeMap::new(),
            max_departed: MIN_REMEMBERED,
            last_id: AtomicU64::new(0),
            woken,
        }
    }

    /// The record for a provider that is to join: its old one, if that is remembered.
    pub(super) fn record_for(&self, description: &Description) -> (Provider, Member<S, Req>) {
        let (state, member) = match self.departed.get(&description.name) {
            Some((_, state, member)) => (Arc::clone(state), member.clone()),
            None => {
                let state = State::new(&description.name, &self.context);
                let endpoint = Endpoint::new(&state, &self.woken);
                let limiters = Default::default();
                (state, Member { endpoint, limiters })
            }
        };
        let id = self.last_id.fetch_add(1, Relaxed) + 1;
        (
            Provider::new(id, Arc::new(description.clone()), state),
            member,
        )
    }

    /// Brings the state of each provider of `new` into line with its description.
    pub(super) fn admit(&mut self, new: &Snapshot<S, Req>, old: &Snapshot<S, Req>, now: Time) {
        for provider in &new.fleet {
            let (state, is) = (&provider.state, &*provider.description);
            let was = old.index_of(provider.id);
            let was = was.map(|index| &*old.fleet[index as usize].description);
            if was.is_none() {
                self.departed.remove(&is.name);
                state.start_metering();
                state.declare_down(false);
            }
            let ramp = |of: &Description, snapshot: &Snapshot<S, Req>| {
                (of.started, of.warm_up.or(snapshot.policy.warm_up))
            };
            let (started, period) = ramp(is, new);
            if was.is_none_or(|was| ramp(was, old) != (started, period)) {
                let uptime = match (started, was) {
                    (Some(started), _) => started.elapsed().unwrap_or_default(),
                    (None, Some(_)) => state.slow_start.uptime(now),
                    // The first providers have nobody to warm up beside.
                    (None, None) if old.fleet.is_empty() => Duration::MAX,
                    (None, None) => Duration::ZERO,
                };
                let period = period.or(started.map(|_| DEFAULT_WARM_UP));
                state.begin_slow_start(period.unwrap_or_default(), uptime, now);
            }
            if was.is_none_or(|was| was.switch != is.switch) {
                was.inspect(|was| was.switch.iter().for_each(|switch| switch.detach(state)));
                match &is.switch {
                    Some(switch) => switch.attach(state),
                    None => state.set_up(DownReason::Switch),
                }
            }
        }
    }

    /// Drops the services of the providers that `new` lacks, once no new call can find them.
    pub(super) fn release(&mut self, new: &Snapshot<S, Req>, old: &Snapshot<S, Req>, now: Time) {
        let remembered = self.departed.len();
        for (provider, member) in old.fleet.iter().zip(&old.members) {
            if new.index_of(provider.id).is_none() {
                let state = Arc::clone(&provider.state);
                member.endpoint.vacate();
                (provider.description.switch.iter()).for_each(|switch| switch.detach(&state));
                (self.departed).insert(Arc::clone(&state.name), (now, state, member.clone()));
            }
        }
        let left = self.departed.len() - remembered;
        if left == 0 {
            return;
        }
        self.max_departed = self.max_departed.max(new.fleet.len() + left);
        let mut forget_until = now - REMEMBERED_FOR;
        if let Some(excess) = self.departed.len().checked_sub(self.max_departed + 1) {
            let mut times: Vec<_> = self.departed.values().map(|(left, ..)| *left).collect();
            forget_until = forget_until.max(times.select_nth_unstable(excess).1.plus_nanos(1));
        }
        (self.departed)
            .retain(|_, (left, state, _)| *left >= forget_until || state.in_flight() > 0);
    }

    /// Whether any provider that has left still has a call in flight.
    pub(super) fn has_lingering_calls(&self) -> bool {
        (self.departed.values()).any(|(_, state, _)| state.in_flight() > 0)
    }
}
