//! The scenario file.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;
use tower::BoxError;
use tower_cluster::config::{Format, Rate, Span};

use crate::policy::Policy;
use crate::report::Metric;

const MAX_CALLS: f64 = 1e9;
const MAX_PROVIDERS: u64 = 100_000;
/// Each client keeps state for each provider.
const MAX_LINKS: u64 = 1_000_000;
const MAX_ROWS: usize = 2_000;
const MAX_LOOKUPS: f64 = 1e10;
const YEAR: Duration = Duration::from_secs(365 * 86_400);

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scenario {
    #[serde(skip)]
    pub name: String,
    #[serde(skip)]
    source: (PathBuf, String),
    #[serde(default)]
    pub description: String,
    pub policies: Vec<Policy>,
    /// The table's columns. JSON and CSV carry every metric.
    #[serde(default)]
    pub show: Vec<Metric>,
    pub ring: Option<RingStudy>,
    #[serde(default)]
    pub providers: Vec<Group>,
    #[serde(default)]
    pub clients: Within<1, 1000>,
    pub calls: Option<Within<1, 1_000_000_000>>,
    pub duration: Option<Span>,
    pub arrivals: Option<Arrivals>,
    #[serde(default)]
    pub keys: Keys,
    pub give_up_after: Option<Span>,
    /// Whether a call may wait for a token.
    #[serde(default = "yes")]
    pub waiting: bool,
    #[serde(default)]
    pub high_priority: Share,
    /// The group whose share of the calls is followed.
    pub watch: Option<String>,
    #[serde(default)]
    pub events: Vec<Event>,
    #[serde(default)]
    pub cases: Vec<Case>,
}

fn yes() -> bool {
    true
}

/// A variation on the scenario.
#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Case {
    pub name: String,
    pub providers: Option<Vec<Group>>,
    /// One provider like the first for each of these.
    pub weights: Option<Vec<u32>>,
    pub arrivals: Option<Arrivals>,
    pub keys: Option<Keys>,
}

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Group {
    pub name: String,
    pub count: Within<1, MAX_PROVIDERS>,
    pub weight: u32,
    pub tag: Option<String>,
    pub zone: Option<String>,
    pub quota: Option<Rate>,
    pub burst: Option<Within<1, { u32::MAX as u64 }>>,
    /// Calls served at once; the rest queue. With none there is no queue.
    pub workers: Option<Within<1, 1_000_000>>,
    pub service_time: Span,
    pub distribution: Distribution,
    pub failure_rate: Share,
}

impl Default for Group {
    fn default() -> Self {
        Self {
            name: "node".to_owned(),
            count: Within(1),
            weight: 100,
            tag: None,
            zone: None,
            quota: None,
            burst: None,
            workers: None,
            service_time: Span(Duration::from_millis(10)),
            distribution: Distribution::Exponential,
            failure_rate: Share(0.0),
        }
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Distribution {
    Constant,
    Exponential,
    LogNormal,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum Arrivals {
    Steady(Load),
    Poisson(Load),
    Bursts {
        size: Within<1, 1_000_000>,
        at: Vec<Span>,
        every: Span,
    },
}

/// How fast calls arrive.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub enum Load {
    Rate(Rate),
    OfCapacity(f64),
    OfQuota(f64),
}

impl TryFrom<String> for Load {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let share = |(percent, base): (&str, &str)| {
            let share = percent
                .trim()
                .parse::<f64>()
                .ok()
                .filter(|percent| (1e-3..=1e5).contains(percent))?
                / 100.0;
            match base.trim() {
                "" | "of capacity" => Some(Self::OfCapacity(share)),
                "of quota" => Some(Self::OfQuota(share)),
                _ => None,
            }
        };
        let load = text
            .split_once('%')
            .map_or_else(|| text.parse().ok().map(Self::Rate), share);
        load.ok_or_else(|| format!(r#"expected a load such as "1000/s", "70% of capacity" or "90% of quota", not {text:?}"#))
    }
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum Keys {
    Uniform(Within<1, { u64::MAX }>),
    Zipf {
        count: Within<1, 1_000_000_000>,
        exponent: Factor,
    },
    /// One key on each line, replayed in order.
    File(PathBuf),
}

impl Default for Keys {
    fn default() -> Self {
        Self::Uniform(Within(1_000_000))
    }
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Event {
    pub at: Span,
    pub group: String,
    pub action: Action,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    /// A group whose first event is this is absent until then.
    Join,
    Leave,
    Reweight(u32),
    /// Service takes this many times its usual length from now on.
    SlowDown(Factor),
    Freeze(Span),
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RingStudy {
    pub measure: RingMeasure,
    pub nodes: Vec<Within<2, MAX_PROVIDERS>>,
    #[serde(default)]
    pub vnodes: Vec<Within<1, 10_000>>,
    /// Repeated along the fleet.
    #[serde(default)]
    pub weights: Vec<Within<1, 1000>>,
    /// Each case is the mean of as many fleets as it takes to reach this many providers.
    pub providers_per_case: Within<1, 1_000_000>,
    pub keys_per_provider: Within<1, 10_000_000>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RingMeasure {
    Spread,
    Churn,
}

/// A whole number in a range.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "u64")]
pub struct Within<const LOW: u64, const HIGH: u64>(pub u64);

impl<const LOW: u64, const HIGH: u64> TryFrom<u64> for Within<LOW, HIGH> {
    type Error = String;

    fn try_from(number: u64) -> Result<Self, String> {
        let message = || format!("expected a number from {LOW} to {HIGH}, not {number}");
        (LOW..=HIGH)
            .contains(&number)
            .then_some(Self(number))
            .ok_or_else(message)
    }
}

impl<const LOW: u64, const HIGH: u64> Default for Within<LOW, HIGH> {
    fn default() -> Self {
        Self(LOW)
    }
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(try_from = "f64")]
pub struct Share(pub f64);

impl TryFrom<f64> for Share {
    type Error = String;

    fn try_from(share: f64) -> Result<Self, String> {
        (0.0..=1.0)
            .contains(&share)
            .then_some(Self(share))
            .ok_or_else(|| format!("expected a share from 0 to 1, not {share}"))
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "f64")]
pub struct Factor(pub f64);

impl TryFrom<f64> for Factor {
    type Error = String;

    fn try_from(factor: f64) -> Result<Self, String> {
        let message = || format!("expected a factor from 0.001 to 1000, not {factor}");
        (1e-3..=1e3)
            .contains(&factor)
            .then_some(Self(factor))
            .ok_or_else(message)
    }
}

/// One case, with everything filled in.
pub struct Setup<'a> {
    pub scenario: &'a Scenario,
    pub name: String,
    pub groups: Vec<Group>,
    pub arrivals: &'a Arrivals,
    pub keys: &'a Keys,
    /// Calls a second, on average.
    pub rate: f64,
    pub calls: u64,
}

impl Setup<'_> {
    pub fn seconds(&self) -> f64 {
        self.calls as f64 / self.rate
    }
}

/// The sum of the groups' quotas, in calls a second, if every group has one.
pub fn total_quota(groups: &[Group]) -> Option<f64> {
    groups
        .iter()
        .map(|group| Some(group.quota?.per_second() * group.count.0 as f64))
        .sum()
}

fn total_capacity(groups: &[Group]) -> Option<f64> {
    groups
        .iter()
        .map(|group| {
            Some((group.workers?.0 * group.count.0) as f64 / group.service_time.0.as_secs_f64())
        })
        .sum()
}

impl Scenario {
    pub fn parse(text: &str, path: &Path) -> Result<Self, BoxError> {
        let mut scenario: Self = Format::Toml
            .parse(text)
            .map_err(|error| format!("{}: {error}", path.display()))?;
        scenario.name = path
            .file_stem()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned();
        scenario.source = (path.to_owned(), text.to_owned());
        Ok(scenario)
    }

    pub fn folder(&self) -> &Path {
        self.source.0.parent().unwrap_or(Path::new(""))
    }

    /// An error at the first line that mentions `place`.
    pub fn error(&self, place: &str, message: impl std::fmt::Display) -> BoxError {
        let (path, text) = &self.source;
        let line = text.lines().position(|line| {
            line.contains(place) && !line.starts_with(['#']) && !line.starts_with("description")
        });
        format!(
            "{}: line {}: {message}",
            path.display(),
            line.unwrap_or(0) + 1
        )
        .into()
    }

    /// The checks that span several settings. Nothing runs until every scenario has passed them.
    pub fn check(&self) -> Result<(), BoxError> {
        let cases = self.ring.as_ref().map_or(self.cases.len(), |ring| {
            ring.nodes.len() * ring.vnodes.len().max(1)
        });
        if self.policies.is_empty() || self.policies.len() * cases.max(1) > MAX_ROWS {
            return Err(self.error(
                "policies",
                format!("expected at least one policy, and at most {MAX_ROWS} rows"),
            ));
        }
        for policy in &self.policies {
            policy.check(self).map_err(|error| {
                self.error(&policy.name, format!("policy {:?}: {error}", policy.name))
            })?;
        }
        let Some(ring) = &self.ring else {
            return self.setups().map(drop);
        };
        let largest = ring
            .nodes
            .iter()
            .map(|nodes| nodes.0)
            .max()
            .ok_or_else(|| self.error("nodes", "expected at least one size"))?;
        let points = largest
            * ring
                .vnodes
                .iter()
                .map(|vnodes| vnodes.0)
                .max()
                .unwrap_or(160);
        let lookups =
            largest.max(ring.providers_per_case.0) as f64 * ring.keys_per_provider.0 as f64;
        match lookups > MAX_LOOKUPS || points > 20_000_000 {
            true => Err(self.error(
                "[ring]",
                format!("a case must be at most {MAX_LOOKUPS:e} lookups and 2e7 points"),
            )),
            false => Ok(()),
        }
    }

    pub fn setups(&self) -> Result<Vec<Setup<'_>>, BoxError> {
        static PLAIN: [Case; 1] = [Case {
            name: String::new(),
            providers: None,
            weights: None,
            arrivals: None,
            keys: None,
        }];
        let cases = if self.cases.is_empty() {
            &PLAIN[..]
        } else {
            &self.cases
        };
        cases.iter().map(|case| self.setup(case)).collect()
    }

    fn setup<'a>(&'a self, case: &'a Case) -> Result<Setup<'a>, BoxError> {
        let mut groups = case.providers.as_ref().unwrap_or(&self.providers).clone();
        if let Some(weights) = &case.weights {
            let like = groups.first().cloned().unwrap_or_default();
            let weighing = |(number, &weight)| Group {
                name: format!("{}{number}", like.name),
                count: Within(1),
                weight,
                ..like.clone()
            };
            groups = (1..).zip(weights).map(weighing).collect();
        }
        self.check_groups(&groups)?;
        let arrivals = case
            .arrivals
            .as_ref()
            .or(self.arrivals.as_ref())
            .ok_or_else(|| self.error("", "expected `arrivals`"))?;
        let rate = match arrivals {
            Arrivals::Bursts { size, at, every }
                if at.is_sorted() && at.iter().all(|offset| offset < every) =>
            {
                Some((size.0 as usize * at.len()) as f64 / every.0.as_secs_f64())
            }
            Arrivals::Bursts { .. } => {
                return Err(self.error(
                    "bursts",
                    "expected `at` in ascending order, each less than `every`",
                ));
            }
            Arrivals::Steady(load) | Arrivals::Poisson(load) => match *load {
                Load::Rate(rate) => Some(rate.per_second()),
                Load::OfCapacity(share) => total_capacity(&groups).map(|capacity| capacity * share),
                Load::OfQuota(share) => total_quota(&groups).map(|quota| quota * share),
            },
        };
        let rate = rate.filter(|rate| *rate > 0.0 && *rate <= 1e9).ok_or_else(|| {
            self.error("arrivals", "expected up to 1e9 calls a second; a load in % needs `workers` or `quota` in every group")
        })?;
        let calls = match (self.calls, self.duration) {
            (Some(calls), None) => calls.0 as f64,
            (None, Some(duration)) => (duration.0.as_secs_f64() * rate).round(),
            _ => return Err(self.error("duration", "expected `calls` or `duration`, and not both")),
        };
        if !(1.0..=MAX_CALLS).contains(&calls) || calls / rate > YEAR.as_secs_f64() {
            return Err(self.error(
                "arrivals",
                format!("a case must be 1 to {MAX_CALLS:e} calls, within a year; this is {calls}"),
            ));
        }
        let name = if case.name.is_empty() {
            "all".to_owned()
        } else {
            case.name.clone()
        };
        Ok(Setup {
            scenario: self,
            name,
            groups,
            arrivals,
            keys: case.keys.as_ref().unwrap_or(&self.keys),
            rate,
            calls: calls as u64,
        })
    }

    fn check_groups(&self, groups: &[Group]) -> Result<(), BoxError> {
        let count: u64 = groups.iter().map(|group| group.count.0).sum();
        if !(1..=MAX_PROVIDERS).contains(&count) || count * self.clients.0 > MAX_LINKS {
            let message = format!(
                "expected 1 to {MAX_PROVIDERS} providers, and at most {MAX_LINKS} providers × clients"
            );
            return Err(self.error("providers", message));
        }
        let mut names = BTreeSet::new();
        for group in groups {
            if !names.insert(&group.name) || group.service_time.0 > YEAR / 365 {
                return Err(self.error(
                    &group.name,
                    "each group needs a `name` of its own, and a `service_time` of at most a day",
                ));
            }
        }
        match self
            .events
            .iter()
            .map(|event| &event.group)
            .chain(&self.watch)
            .find(|name| !names.contains(name))
        {
            Some(unknown) => Err(self.error(
                &format!("{unknown:?}"),
                format!("unknown group {unknown:?}; expected one of {names:?}"),
            )),
            None => Ok(()),
        }
    }
}
