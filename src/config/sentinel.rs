//! Sentinel's JSON flow rules, as they are.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::Duration;

use serde::Deserialize;

use super::text::Format;
use super::value::{KeySource, deserialize_checked};
use crate::error::{ConfigError, ensure};
use crate::limit::{
    Algorithm, AnyQuota, Ask, Concurrency, Grant, Keyed, LeakyBucket, LimitStatus, Quota,
    Signature, SlidingWindow, Wait, WarmUp, locked_quota,
};
use crate::time::Time;

const MAX_RULES: usize = 10_000;
const MAX_RULES_PER_RESOURCE: usize = 16;
/// Sentinel's window is two buckets of 500 ms.
const BUCKETS: u32 = 2;

/// A list of Sentinel flow rules. Parse one with [`str::parse`].
///
/// ```
/// use tower_cluster::config::SentinelRules;
/// use tower_cluster::limit::{Demand, Throttle};
///
/// let rules: SentinelRules = r#"[{"resource": "checkout", "count": 1}]"#.parse()?;
/// let throttle = Throttle::new(rules.quota())?;
/// let passes = |resource| throttle.try_acquire(Demand::new().key(resource)).is_ok();
/// assert!(passes("checkout") && !passes("checkout") && passes("browse"));
/// # Ok::<(), tower_cluster::ConfigError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Vec<FlowRule>")]
pub struct SentinelRules(BTreeMap<String, Vec<FlowRule>>);

impl SentinelRules {
    /// One quota for all of the rules, which takes a call's first key as the resource.
    /// A resource without a rule is not limited.
    pub fn quota(&self) -> AnyQuota {
        AnyQuota::new(self.keyed())
    }

    /// The same, with a call's method as the resource.
    pub(super) fn by_method(&self) -> AnyQuota {
        AnyQuota::new(self.keyed().key_name(KeySource::Method.name())).made_from(self.clone())
    }

    fn keyed(&self) -> Keyed<Constant> {
        let each = self.0.iter().filter_map(|(resource, rules)| {
            Some((resource, AnyQuota::all(rules.iter().map(FlowRule::quota))?))
        });
        let others = Constant { open: true }.per_key().max_keys(1024);
        each.fold(others, |keyed, (resource, quota)| {
            keyed.except(resource, quota)
        })
    }

    /// The longest that any rule lets a call wait. The throttle's `max_wait` must be at least this.
    pub fn longest_wait(&self) -> Duration {
        self.0
            .values()
            .flatten()
            .map(FlowRule::max_wait)
            .max()
            .unwrap_or_default()
    }
}

impl TryFrom<Vec<FlowRule>> for SentinelRules {
    type Error = ConfigError;

    fn try_from(rules: Vec<FlowRule>) -> Result<Self, ConfigError> {
        ensure!(
            rules.len() <= MAX_RULES,
            "there can be at most {MAX_RULES} flow rules"
        );
        let mut by_resource = BTreeMap::<_, Vec<_>>::new();
        for rule in rules {
            let stacked = by_resource.entry(rule.resource.clone()).or_default();
            ensure!(
                stacked.len() < MAX_RULES_PER_RESOURCE,
                "{:?} has over {MAX_RULES_PER_RESOURCE} rules",
                rule.resource
            );
            stacked.push(rule);
        }
        Ok(Self(by_resource))
    }
}

impl FromStr for SentinelRules {
    type Err = ConfigError;

    fn from_str(json: &str) -> Result<Self, ConfigError> {
        Format::Json.parse(json)
    }
}

/// Other fields, such as the dashboard's `id` and `app`, have no effect in Sentinel either.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(remote = "Self", rename_all = "camelCase")]
struct FlowRule {
    resource: String,
    count: f64,
    grade: Option<u8>,
    control_behavior: Option<u8>,
    warm_up_period_sec: Option<u32>,
    max_queueing_time_ms: Option<u32>,
    limit_app: Option<String>,
    strategy: Option<u8>,
    cluster_mode: Option<bool>,
    regex: Option<bool>,
}

deserialize_checked!(FlowRule);

impl FlowRule {
    fn check(&self) -> Result<(), ConfigError> {
        let check = || {
            let unsupported = [
                (
                    "limitApp",
                    self.limit_app
                        .as_deref()
                        .is_some_and(|app| !matches!(app, "" | "default")),
                ),
                ("strategy", self.strategy.unwrap_or(0) != 0),
                ("clusterMode", self.cluster_mode == Some(true)),
                ("regex", self.regex == Some(true)),
                ("grade", self.grade.unwrap_or(1) > 1),
                ("controlBehavior", self.behavior() > 3),
            ];
            for (setting, is_used) in unsupported {
                ensure!(!is_used, "this value of `{setting}` is not supported");
            }
            ensure!(
                (0.0..=u32::MAX.into()).contains(&self.count),
                "`count` must be from 0 to {}",
                u32::MAX
            );
            self.quota().validate()
        };
        check().map_err(|error| error.within(format_args!("the rule for {:?}", self.resource)))
    }

    /// A rule on threads ignores `controlBehavior`.
    fn behavior(&self) -> u8 {
        self.control_behavior
            .filter(|_| self.grade != Some(0))
            .unwrap_or(0)
    }

    fn max_wait(&self) -> Duration {
        Duration::from_millis(if self.behavior() >= 2 {
            self.max_queueing_time_ms.unwrap_or(500).into()
        } else {
            0
        })
    }

    fn quota(&self) -> AnyQuota {
        let whole = self.count as u32;
        let warm_up = WarmUp::per_second(whole).period(Duration::from_secs(
            self.warm_up_period_sec.unwrap_or(10).into(),
        ));
        let quota = match (self.grade, self.behavior()) {
            _ if self.count == 0.0 => AnyQuota::new(Constant { open: false }),
            (Some(0), _) => AnyQuota::new(Concurrency::new(whole)),
            (_, 0) => AnyQuota::new(SlidingWindow::per_second(whole).buckets(BUCKETS)),
            (_, 1) => AnyQuota::new(warm_up.buckets(BUCKETS)),
            (_, 2) => AnyQuota::new(LeakyBucket::per_second(self.count)),
            _ => AnyQuota::new(warm_up.paced()),
        };
        AnyQuota::new(quota.refuse_after(self.max_wait()))
    }
}

pub(super) fn unlimited() -> AnyQuota {
    AnyQuota::new(Constant { open: true })
}

/// Admits every call, or none.
#[derive(Clone, Copy, Debug)]
struct Constant {
    open: bool,
}

impl Constant {
    fn check_settings(self) -> Result<(), ConfigError> {
        Ok(())
    }
}

locked_quota!(Constant, |_| Signature::default());

impl Algorithm for Constant {
    type State = ();

    fn start(&self, _: &str, _: Option<&[u8]>, _: Time) {}

    fn fits(&self, (): &mut (), _: &Ask<'_>) -> Result<(), Wait> {
        self.open.then_some(()).ok_or(Wait::Never)
    }

    fn spend(&self, (): &mut (), _: &Ask<'_>) -> Grant {
        Grant::default()
    }

    fn refund(&self, (): &mut (), _: &Ask<'_>, _: Time) {}

    fn status(&self, (): &mut (), _: Time) -> LimitStatus {
        let permits = if self.open { u64::MAX } else { 0 };
        LimitStatus::new(permits, permits)
    }

    fn adopt(&self, _: &Self, (): &mut (), _: Time) {}
}
