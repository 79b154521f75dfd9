//! What a run found, and the forms that it is printed in.

mod chart;
mod page;
mod text;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use self::chart::{Chart, Scale, Series};
pub use self::page::write_page;
pub use self::text::{csv, json, table};
use crate::scenario::Scenario;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    Calls,
    P50Ms,
    P99Ms,
    P999Ms,
    MeanWaitMs,
    ExtraLoad,
    ErrorRate,
    Refused,
    HighPriorityRefused,
    AvoidableRefusals,
    Goodput,
    Peak,
    ShareError,
    WatchedShare,
    Spread,
    Hottest,
    Moved,
    IdealMoved,
    Stray,
}

impl Metric {
    pub fn name(self) -> String {
        serde_json::json!(self)
            .as_str()
            .unwrap_or_default()
            .to_owned()
    }

    pub fn format(self, value: f64) -> String {
        match self {
            _ if value.is_infinite() => "never".to_owned(),
            Self::Calls | Self::Peak => format!("{value:.0}"),
            Self::P50Ms | Self::P99Ms | Self::P999Ms | Self::MeanWaitMs => format!("{value:.1}"),
            Self::Hottest => format!("{value:.2}"),
            _ => format!("{value:.5}"),
        }
    }
}

/// One policy on one case.
#[derive(Serialize)]
pub struct Row {
    case: String,
    policy: String,
    #[serde(flatten)]
    metrics: BTreeMap<Metric, f64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub share_over_time: Vec<f64>,
}

impl Row {
    pub fn new(case: &str, policy: &str, metrics: Vec<(Metric, f64)>) -> Self {
        Self {
            case: case.to_owned(),
            policy: policy.to_owned(),
            metrics: metrics.into_iter().collect(),
            share_over_time: Vec::new(),
        }
    }
}

#[derive(Serialize)]
pub struct Findings {
    scenario: String,
    seed: u64,
    pub rows: Vec<Row>,
    #[serde(skip)]
    description: String,
    #[serde(skip)]
    show: Vec<Metric>,
    #[serde(skip)]
    pub charts: Vec<Chart>,
}

impl Findings {
    pub fn new(scenario: &Scenario, seed: u64) -> Self {
        Self {
            scenario: scenario.name.clone(),
            seed,
            rows: Vec::new(),
            description: scenario.description.clone(),
            show: scenario.show.clone(),
            charts: Vec::new(),
        }
    }

    pub fn columns(&self) -> Vec<Metric> {
        match self.rows.first() {
            Some(row) if self.show.is_empty() => row.metrics.keys().copied().collect(),
            _ => self.show.clone(),
        }
    }

    /// The header and the rows, as text.
    fn cells(&self) -> Vec<Vec<String>> {
        let columns = self.columns();
        let header = ["case", "policy"]
            .map(str::to_owned)
            .into_iter()
            .chain(columns.iter().map(|metric| metric.name()));
        let line = |row: &Row| {
            let values = columns.iter().map(|metric| {
                row.metrics
                    .get(metric)
                    .map_or("-".to_owned(), |&value| metric.format(value))
            });
            [row.case.clone(), row.policy.clone()]
                .into_iter()
                .chain(values)
                .collect()
        };
        std::iter::once(header.collect())
            .chain(self.rows.iter().map(line))
            .collect()
    }

    /// A bar for each policy in each case, after one for `ideal` if that is given.
    pub fn bars(&self, title: &str, metric: Metric, ideal: Option<Metric>) -> Chart {
        let cases: Vec<_> = self
            .rows
            .chunk_by(|first, second| first.case == second.case)
            .collect();
        let ideal = ideal.map(|ideal| {
            Series::counted("ideal", cases.iter().map(|rows| rows[0].metrics[&ideal]))
        });
        let of_policy = |row: &Row| {
            let own = self.rows.iter().filter(|other| other.policy == row.policy);
            Series::counted(&row.policy, own.map(|row| row.metrics[&metric]))
        };
        let series = ideal
            .into_iter()
            .chain(
                cases
                    .first()
                    .into_iter()
                    .flat_map(|rows| rows.iter().map(of_policy)),
            )
            .collect();
        Chart::bars(
            title.to_owned(),
            &metric.name(),
            cases.iter().map(|rows| rows[0].case.clone()).collect(),
            series,
        )
    }
}
