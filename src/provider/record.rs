//! A provider in a snapshot: its description of the moment, and its lasting state.

use std::sync::Arc;
use std::time::Duration;

use super::description::Description;
use super::slow_start::WARM;
use super::state::State;
use crate::health::Reach;
use crate::time::Time;

/// A provider as strategies and routers see it.
#[derive(Clone, Debug)]
pub struct Provider {
    pub(crate) state: Arc<State>,
    pub(crate) id: u64,
    /// A copy of the description's, which spares each draw a cache miss.
    weight: u32,
    pub(crate) description: Arc<Description>,
}

impl Provider {
    pub(crate) fn new(id: u64, description: Arc<Description>, state: Arc<State>) -> Self {
        Self {
            state,
            id,
            weight: description.weight,
            description,
        }
    }

    /// All that it says about itself.
    pub fn description(&self) -> &Description {
        &self.description
    }

    /// Tells this provider from every other, from when it joins until it leaves.
    #[inline]
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Its stable identity.
    pub fn name(&self) -> &str {
        &self.description.name
    }

    /// From its address, which may be a URL.
    pub(crate) fn host_and_port(&self) -> (&str, Option<&str>) {
        split_address(authority_of(self.description.get_address()))
    }

    /// Its weight, before any warm-up.
    #[inline]
    pub fn weight(&self) -> u32 {
        self.weight
    }

    /// Its static tag.
    pub fn tag(&self) -> Option<&str> {
        self.description.get_tag()
    }

    /// Its zone.
    pub fn zone(&self) -> Option<&str> {
        self.description.get_zone()
    }

    /// Its priority tier; 0 is the first.
    pub fn tier(&self) -> u16 {
        self.description.tier
    }

    /// One of its parameters.
    pub fn param(&self, key: &str) -> Option<&str> {
        self.description.get_param(key)
    }

    /// Calls that this cluster has sent to it and that have not ended.
    #[inline]
    pub fn in_flight(&self) -> usize {
        self.state.in_flight()
    }

    /// Attempts on it that have failed.
    #[inline]
    pub fn failed(&self) -> u64 {
        self.state.failed()
    }

    /// Whether it may be sent calls: it has weight, and is not down, ejected, paused or avoided.
    #[inline]
    pub fn is_up(&self, now: Time) -> bool {
        self.is_within(Reach::Well, now)
    }

    #[inline]
    pub(crate) fn is_within(&self, reach: Reach, now: Time) -> bool {
        self.weight > 0 && !self.state.availability.is_down() && self.state.admits(reach, None, now)
    }

    /// Whether its circuit breaker is open. It [is up](Self::is_up) again when its probe is due.
    #[inline]
    pub fn is_ejected(&self) -> bool {
        self.state.health.circuit.is_open()
    }

    /// Whether it is ejected, paused or avoided. If it is a candidate all the same, it is due a trial
    /// call or there is no better one.
    #[inline]
    pub fn has_penalty(&self, now: Time) -> bool {
        self.state.health.has_penalty(now)
    }

    /// How far it is through its warm-up, above 0 and up to 1.
    #[inline]
    pub fn warmth(&self, now: Time) -> f32 {
        self.state.slow_start.at(now) as f32 / WARM as f32
    }

    /// Its recent latency, which fades towards the fleet's while it is not called. It is kept only
    /// for a strategy that [uses latency](crate::balance::LoadBalance::uses_latency).
    pub fn latency(&self, now: Time) -> Duration {
        Duration::from_nanos(self.state.recent(now).nanos as u64)
    }

    /// The latency of the fleet's quicker providers, to compare [`latency`](Self::latency) with.
    pub fn fleet_latency(&self, now: Time) -> Duration {
        Duration::from_nanos(self.state.recent(now).typical as u64)
    }

    /// The sum of its calls' latencies, and their number. They are kept only for a router that
    /// [uses latency](crate::route::Router::uses_latency).
    pub fn total_latency(&self) -> (Duration, u64) {
        self.state.total_latency()
    }

    /// The share of its recent calls that failed. It fades, and is kept, as the latency is.
    pub fn failure_rate(&self, now: Time) -> f32 {
        self.state.recent(now).failure_rate
    }
}

/// The `host:port` of a URL. Anything else is left as it is.
pub(crate) fn authority_of(address: &str) -> &str {
    let rest = address.split_once("://").map(|(_, rest)| rest);
    (rest.and_then(|rest| rest.split(['/', '?']).next())).unwrap_or(address)
}

/// Splits `host:port` at its last colon. An IPv6 host keeps its brackets.
pub(crate) fn split_address(address: &str) -> (&str, Option<&str>) {
    match address.rsplit_once(':') {
        Some((host, port)) if !port.ends_with(']') => (host, Some(port)),
        _ => (address, None),
    }
}
