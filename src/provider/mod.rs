//! One provider: what it says about itself, and what the cluster has learned.

mod description;
#[cfg(feature = "dubbo")]
mod dubbo_url;
mod endpoint;
mod in_flight;
mod latency;
mod meter;
mod presence;
mod subset;
mod switch;
mod vitals;
mod ward;
mod warmth;

use std::sync::Arc;
use std::time::Duration;

pub use self::description::Description;
pub(crate) use self::endpoint::{Endpoint, Miss, Ready, Repoll};
pub use self::in_flight::InFlight;
pub(crate) use self::latency::NEGLIGIBLE_NANOS;
pub use self::meter::Percentiles;
pub(crate) use self::presence::{Absence, Presence};
pub use self::subset::Subset;
pub use self::switch::DownSwitch;
pub(crate) use self::vitals::Vitals;
pub(crate) use self::ward::{Care, Ward};
pub(crate) use self::warmth::WARM;
pub use self::warmth::ramped_weight;
use crate::time::Time;

/// A provider as strategies and routers see it.
#[derive(Clone, Debug)]
pub struct Provider {
    pub(crate) presence: Arc<Presence>,
    id: u64,
    weight: u32,
    description: Arc<Description>,
}

impl Provider {
    pub(crate) fn new(id: u64, description: Arc<Description>, presence: Arc<Presence>) -> Self {
        let weight = description.weight;
        Self {
            presence,
            id,
            weight,
            description,
        }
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

    /// Its name as an address.
    pub(crate) fn host_and_port(&self) -> (&str, Option<&str>) {
        split_address(self.name())
    }

    /// Its weight, before any warm-up.
    #[inline]
    pub fn weight(&self) -> u32 {
        self.weight
    }

    /// Its static tag.
    pub fn tag(&self) -> Option<&str> {
        self.param(description::TAG).filter(|tag| !tag.is_empty())
    }

    /// Its zone.
    pub fn zone(&self) -> Option<&str> {
        self.param(description::ZONE)
    }

    /// Its priority tier; 0 is the first.
    pub fn tier(&self) -> u16 {
        self.description.tier
    }

    /// One of its parameters.
    pub fn param(&self, key: &str) -> Option<&str> {
        self.description.params.get(key).map(String::as_str)
    }

    /// Calls that this cluster has sent to it and that have not ended.
    #[inline]
    pub fn in_flight(&self) -> usize {
        self.presence.in_flight()
    }

    /// Attempts on it that have failed.
    #[inline]
    pub fn failed(&self) -> u64 {
        self.vitals().failed()
    }

    /// Whether it may be sent calls: it has weight, and is not ejected, failed or declared down.
    #[inline]
    pub fn is_up(&self, now: Time) -> bool {
        self.weight > 0 && self.presence.is_present() && self.vitals().circuit.admits_at() <= now
    }

    /// How far it is through its warm-up, above 0 and up to 1.
    #[inline]
    pub fn warmth(&self, now: Time) -> f32 {
        self.vitals().warmth.at(now) as f32 / WARM as f32
    }

    /// Its recent latency, which fades towards the fleet's while it is not called. It is kept only
    /// for a strategy that [uses latency](crate::balance::LoadBalance::uses_latency).
    pub fn latency(&self, now: Time) -> Duration {
        Duration::from_nanos(self.vitals().recent(now).nanos as u64)
    }

    /// The share of its recent calls that failed. It fades, and is kept, as the latency is.
    pub fn failure_rate(&self, now: Time) -> f32 {
        self.vitals().recent(now).failure_rate
    }

    #[inline]
    pub(crate) fn vitals(&self) -> &Vitals {
        &self.presence.vitals
    }
}

/// Splits `host:port` at its last colon. An IPv6 host keeps its brackets.
pub(crate) fn split_address(address: &str) -> (&str, Option<&str>) {
    match address.rsplit_once(':') {
        Some((host, port)) if !port.ends_with(']') => (host, Some(port)),
        _ => (address, None),
    }
}
