//! What a provider says about itself.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::connection::ConnectionSettings;
use super::switch::DownSwitch;
use crate::error::{ConfigError, ensure, redact};
use crate::limit::{AnyQuota, Quota};
use crate::time::CENTURY;

const TAG: &str = "dubbo.tag";
const ZONE: &str = "zone";

const MAX_NAME_BYTES: usize = 4096;

/// A provider's name, weight and other facts. A plain name converts into one.
///
/// ```
/// use tower_cluster::{Description, limit::TokenBucket};
///
/// let canary = Description::new("10.0.0.7:443").weight(5).quota(TokenBucket::per_second(50));
/// ```
#[derive(Clone, PartialEq)]
pub struct Description {
    pub(crate) name: Arc<str>,
    pub(crate) weight: u32,
    pub(crate) tier: u16,
    pub(crate) params: BTreeMap<String, String>,
    pub(crate) started: Option<SystemTime>,
    pub(crate) warm_up: Option<Duration>,
    pub(crate) quota: Option<AnyQuota>,
    pub(crate) server_name: Option<Arc<str>>,
    pub(crate) address: Option<Arc<str>>,
    pub(crate) fallback: Option<SocketAddr>,
    pub(crate) connection: Option<Arc<ConnectionSettings>>,
    pub(crate) switch: Option<DownSwitch>,
}

impl Description {
    /// A provider of weight 100. The name is its identity: state and hashed keys follow it.
    pub fn new(name: impl AsRef<str>) -> Self {
        Self {
            name: name.as_ref().into(),
            weight: 100,
            tier: 0,
            params: BTreeMap::new(),
            started: None,
            warm_up: None,
            quota: None,
            server_name: None,
            address: None,
            fallback: None,
            connection: None,
            switch: None,
        }
    }

    /// Its share of the calls, relative to the others. Zero drains it under every strategy.
    #[must_use]
    pub fn weight(mut self, weight: u32) -> Self {
        self.weight = weight;
        self
    }

    /// Its own limit, in place of the cluster's [`limit_each`](crate::Builder::limit_each).
    #[must_use]
    pub fn quota(mut self, quota: impl Quota) -> Self {
        self.quota = Some(AnyQuota::new(quota));
        self
    }

    /// Its static tag, for tag routing. This is the parameter `dubbo.tag`.
    #[must_use]
    pub fn tag(self, tag: impl Into<String>) -> Self {
        self.param(TAG, tag)
    }

    /// Its zone, for zone-aware routing. This is the parameter `zone`.
    #[must_use]
    pub fn zone(self, zone: impl Into<String>) -> Self {
        self.param(ZONE, zone)
    }

    /// Its priority tier. The default is 0; higher tiers are standbys.
    #[must_use]
    pub fn tier(mut self, tier: u16) -> Self {
        self.tier = tier;
        self
    }

    /// Any other fact, for routing rules to match.
    #[must_use]
    pub fn param(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.params.insert(key.into(), value.into());
        self
    }

    /// When its process started. It warms up from then, for 10 minutes unless a period is set.
    #[must_use]
    pub fn started(mut self, time: SystemTime) -> Self {
        self.started = Some(time);
        self
    }

    /// Its own warm-up period, in place of the cluster's. Zero means none.
    #[must_use]
    pub fn warm_up(mut self, period: Duration) -> Self {
        self.warm_up = Some(period);
        self
    }

    /// The name of the service that it is an instance of, with a port if that should carry one. The
    /// HTTP and gRPC clients check its certificate against this, and send it as the authority.
    /// A resolver that changes it has the provider connected anew.
    #[must_use]
    pub fn server_name(mut self, name: impl AsRef<str>) -> Self {
        self.server_name = Some(name.as_ref().into());
        self
    }

    /// Where it is, if its name does not say. Several providers can then share a host, and one can
    /// move and keep its tokens and keys. A resolver that changes it has the provider connected anew.
    #[must_use]
    pub fn address(mut self, address: impl AsRef<str>) -> Self {
        self.address = Some(address.as_ref().into());
        self
    }

    /// A second address, to try when the first cannot be reached. DNS gives a dual-stack host's so.
    #[must_use]
    pub fn fallback(mut self, address: SocketAddr) -> Self {
        self.fallback = Some(address);
        self
    }

    /// Lets whoever holds a clone of `switch`, such as its transport, declare it down and up.
    #[must_use]
    pub fn switch(mut self, switch: DownSwitch) -> Self {
        self.switch = Some(switch);
        self
    }

    /// This description with the changes that lead from `old` to `new`. What the handle has set
    /// therefore stays until the provider's source changes that very value.
    pub(crate) fn rebase(&self, old: &Self, new: &Self) -> Self {
        fn pick<T: Clone + PartialEq>(own: &T, old: &T, new: &T) -> T {
            if old == new { own } else { new }.clone()
        }
        let mut params = self.params.clone();
        params.retain(|key, _| new.params.contains_key(key) || !old.params.contains_key(key));
        let changed = (new.params.iter()).filter(|&(key, is)| old.params.get(key) != Some(is));
        params.extend(changed.map(|(key, value)| (key.clone(), value.clone())));
        Self {
            name: Arc::clone(&new.name),
            weight: pick(&self.weight, &old.weight, &new.weight),
            tier: pick(&self.tier, &old.tier, &new.tier),
            params,
            started: pick(&self.started, &old.started, &new.started),
            warm_up: pick(&self.warm_up, &old.warm_up, &new.warm_up),
            quota: pick(&self.quota, &old.quota, &new.quota),
            server_name: pick(&self.server_name, &old.server_name, &new.server_name),
            address: pick(&self.address, &old.address, &new.address),
            fallback: pick(&self.fallback, &old.fallback, &new.fallback),
            connection: pick(&self.connection, &old.connection, &new.connection),
            switch: self.switch.clone(),
        }
    }

    /// This with its own connection settings laid over `lower`.
    #[cfg(any(feature = "config", feature = "http"))]
    pub(crate) fn over(mut self, lower: Option<&Arc<ConnectionSettings>>) -> Self {
        self.connection = match (lower, self.connection) {
            (Some(lower), Some(own)) => Some(Arc::new(lower.under(&own))),
            (lower, own) => own.or(lower.cloned()),
        };
        self
    }

    /// Whether a service that was made for this can serve as `other`.
    pub(crate) fn connects_like(&self, other: &Self) -> bool {
        (&self.server_name, self.fallback) == (&other.server_name, other.fallback)
            && (self.get_address(), &self.connection) == (other.get_address(), &other.connection)
    }

    /// Takes from `running` what belongs to its service, which is to stay.
    pub(crate) fn keep_service_of(&mut self, running: &Self) -> Result<(), ConfigError> {
        fn keep<T: Clone + PartialEq>(new: &mut Option<T>, running: &Option<T>) -> bool {
            *new = new.take().or_else(|| running.clone());
            new == running
        }
        keep(&mut self.switch, &running.switch);
        ensure!(
            keep(&mut self.address, &running.address)
                && keep(&mut self.fallback, &running.fallback)
                && keep(&mut self.connection, &running.connection),
            "a new address or connection needs a new service, so insert {:?} again",
            self.name
        );
        Ok(())
    }

    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        let length = self.name.len();
        ensure!(
            (1..=MAX_NAME_BYTES).contains(&length),
            "a provider's name must be 1 to {MAX_NAME_BYTES} bytes long, not {length}"
        );
        let check = || {
            ensure!(
                self.warm_up <= Some(CENTURY),
                "warm_up must be at most 100 years"
            );
            self.quota.as_ref().map_or(Ok(()), Quota::validate)
        };
        check().map_err(|error| error.within(format_args!("provider {:?}", self.name)))
    }
}

/// # Getters
/// The plain names are the setters', so these start with `get_`, as those of `std::process::Command` do.
impl Description {
    /// The name given to [`new`](Self::new).
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its [`address`](Self::address), or else its name.
    pub fn get_address(&self) -> &str {
        self.address.as_deref().unwrap_or(&self.name)
    }

    /// Its [`fallback`](Self::fallback) address.
    pub fn get_fallback(&self) -> Option<SocketAddr> {
        self.fallback
    }

    /// Its [`weight`](Self::weight).
    pub fn get_weight(&self) -> u32 {
        self.weight
    }

    /// Its own [`quota`](Self::quota).
    pub fn get_quota(&self) -> Option<&AnyQuota> {
        self.quota.as_ref()
    }

    /// Its [`tag`](Self::tag). An empty one is none.
    pub fn get_tag(&self) -> Option<&str> {
        self.get_param(TAG).filter(|tag| !tag.is_empty())
    }

    /// Its [`zone`](Self::zone).
    pub fn get_zone(&self) -> Option<&str> {
        self.get_param(ZONE)
    }

    /// Its [`tier`](Self::tier).
    pub fn get_tier(&self) -> u16 {
        self.tier
    }

    /// One of its [parameters](Self::param).
    pub fn get_param(&self, key: &str) -> Option<&str> {
        self.params.get(key).map(String::as_str)
    }

    /// All of its parameters, sorted by key.
    pub fn get_params(&self) -> impl ExactSizeIterator<Item = (&str, &str)> {
        (self.params.iter()).map(|(key, value)| (key.as_str(), value.as_str()))
    }

    /// Its [`server_name`](Self::server_name).
    pub fn get_server_name(&self) -> Option<&str> {
        self.server_name.as_deref()
    }

    /// When it [`started`](Self::started).
    pub fn get_started(&self) -> Option<SystemTime> {
        self.started
    }

    /// Its own [`warm_up`](Self::warm_up) period.
    pub fn get_warm_up(&self) -> Option<Duration> {
        self.warm_up
    }
}

impl fmt::Debug for Description {
    /// Parameters often hold tokens, so only their keys are shown.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Description")
            .field("name", &redact(&self.name))
            .field("weight", &self.weight)
            .field("tier", &self.tier)
            .field("params", &self.params.keys())
            .field("quota", &self.quota)
            .finish_non_exhaustive()
    }
}

impl From<&str> for Description {
    fn from(name: &str) -> Self {
        Self::new(name)
    }
}

impl From<&String> for Description {
    fn from(name: &String) -> Self {
        Self::new(name)
    }
}

impl From<String> for Description {
    fn from(name: String) -> Self {
        Self::new(name)
    }
}

impl From<SocketAddr> for Description {
    fn from(address: SocketAddr) -> Self {
        Self::new(address.to_string())
    }
}
