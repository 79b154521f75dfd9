//! What a provider says about itself.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::switch::DownSwitch;
use crate::error::{ConfigError, ensure};
use crate::limit::{AnyQuota, Quota};
use crate::time::CENTURY;

pub(super) const TAG: &str = "dubbo.tag";
pub(super) const ZONE: &str = "zone";

const MAX_NAME_BYTES: usize = 4096;

/// A provider's name, weight and other facts. A plain name converts into one.
///
/// ```
/// use tower_cluster::{Description, limit::TokenBucket};
///
/// let canary = Description::new("10.0.0.7:443").weight(5).quota(TokenBucket::per_second(50));
/// ```
#[derive(Clone, Debug)]
pub struct Description {
    pub(crate) name: Arc<str>,
    pub(crate) weight: u32,
    pub(crate) tier: u16,
    pub(crate) params: BTreeMap<String, String>,
    pub(crate) started: Option<SystemTime>,
    pub(crate) warm_up: Option<Duration>,
    pub(crate) quota: Option<AnyQuota>,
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
            switch: None,
        }
    }

    /// The name given to [`new`](Self::new).
    pub fn name(&self) -> &str {
        &self.name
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

    /// Lets whoever holds a clone of `switch`, such as its transport, declare it down and up.
    #[must_use]
    pub fn switch(mut self, switch: DownSwitch) -> Self {
        self.switch = Some(switch);
        self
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

impl From<std::net::SocketAddr> for Description {
    fn from(address: std::net::SocketAddr) -> Self {
        Self::new(address.to_string())
    }
}
