//! The scenario file.

mod numbers;
mod setup;

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;
use tower::BoxError;
use tower_cluster::config::{Format, Rate, Span};

pub use self::numbers::{Factor, Share, Within};
pub use self::setup::{Setup, total_quota};
use crate::policy::Policy;
use crate::report::Metric;

const MAX_PROVIDERS: u64 = 100_000;
const MAX_ROWS: usize = 2_000;
const MAX_LOOKUPS: f64 = 1e10;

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
        let mentions = |line: &str| {
            line.replace('\'', "\"").contains(place)
                && !line.starts_with('#')
                && !line.starts_with("description")
        };
        match text.lines().position(mentions) {
            Some(index) => format!("{}: line {}: {message}", path.display(), index + 1).into(),
            None => format!("{}: {message}", path.display()).into(),
        }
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
}
