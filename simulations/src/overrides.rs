//! Flags that change a scenario, for questions too quick for a file.

use tower::BoxError;
use tower_cluster::config::{Config, Format};

use crate::policy::Policy;
use crate::scenario::{Arrivals, Case, Group, Load, Scenario, Within};

#[derive(clap::Args)]
#[command(next_help_heading = "Overrides")]
pub struct Overrides {
    /// Fleet sizes, one case each
    #[arg(long, value_delimiter = ',')]
    nodes: Vec<u64>,
    /// Virtual nodes for each provider; outside a ring study, one hashing policy each
    #[arg(long, value_delimiter = ',')]
    vnodes: Vec<u64>,
    /// The providers' weights, repeated along the fleet
    #[arg(long, value_delimiter = ',')]
    weights: Vec<u32>,
    /// The policies to compare
    #[arg(long, value_delimiter = ',')]
    policies: Vec<String>,
    /// Loads such as 70% or 1000/s, one case each
    #[arg(long, value_delimiter = ',', conflicts_with_all = ["nodes", "weights"])]
    load: Vec<String>,
    /// The number of clients
    #[arg(long)]
    clients: Option<u64>,
    /// Calls in each case, or keys for each provider in a ring study
    #[arg(long)]
    calls: Option<u64>,
}

fn ranged<const LOW: u64, const HIGH: u64>(
    flag: &str,
    number: impl Into<u64>,
) -> Result<Within<LOW, HIGH>, String> {
    number
        .into()
        .try_into()
        .map_err(|error| format!("--{flag}: {error}"))
}

/// Replaces `list` if the flag was given.
fn replace<T, V: Copy>(
    list: &mut Vec<T>,
    given: &[V],
    convert: impl FnMut(V) -> Result<T, String>,
) -> Result<(), String> {
    if !given.is_empty() {
        *list = given
            .iter()
            .copied()
            .map(convert)
            .collect::<Result<_, _>>()?;
    }
    Ok(())
}

impl Overrides {
    pub fn apply(&self, scenario: &mut Scenario) -> Result<(), BoxError> {
        let (own, names) = (
            scenario.policies.clone(),
            self.policies.iter().collect::<Vec<_>>(),
        );
        let find = |name: &String| {
            own.iter()
                .find(|policy| policy.name == *name)
                .cloned()
                .map_or_else(|| name.parse(), Ok)
        };
        replace(&mut scenario.policies, &names, find)?;
        let Some(ring) = &mut scenario.ring else {
            return self.apply_to_traffic(scenario);
        };
        replace(&mut ring.nodes, &self.nodes, |nodes| ranged("nodes", nodes))?;
        replace(&mut ring.vnodes, &self.vnodes, |vnodes| {
            ranged("vnodes", vnodes)
        })?;
        replace(&mut ring.weights, &self.weights, |weight| {
            ranged("weights", weight)
        })?;
        ring.keys_per_provider = self
            .calls
            .map_or(Ok(ring.keys_per_provider), |keys| ranged("calls", keys))?;
        Ok(())
    }

    fn apply_to_traffic(&self, scenario: &mut Scenario) -> Result<(), BoxError> {
        scenario.clients = self
            .clients
            .map_or(Ok(scenario.clients), |clients| ranged("clients", clients))?;
        if let Some(calls) = self.calls {
            (scenario.calls, scenario.duration) = (Some(ranged("calls", calls)?), None);
        }
        replace(&mut scenario.policies, &self.vnodes, |vnodes| {
            let text = format!(
                "balance = {{ strategy = 'consistent-hash', key = 'arguments:0', virtual_nodes = {vnodes} }}"
            );
            let config =
                Config::parse(&text, Format::Toml).map_err(|error| format!("--vnodes: {error}"))?;
            Ok(Policy::configured(format!("{vnodes} vnodes"), config))
        })?;
        let first = scenario.cases.first().cloned().unwrap_or_default();
        replace(
            &mut scenario.cases,
            &self.load.iter().collect::<Vec<_>>(),
            |load| {
                let arrivals = Some(Arrivals::Poisson(Load::try_from(load.clone())?));
                Ok(Case {
                    name: load.clone(),
                    arrivals,
                    ..first.clone()
                })
            },
        )?;
        let like = first
            .providers
            .as_ref()
            .unwrap_or(&scenario.providers)
            .first()
            .cloned()
            .unwrap_or_default();
        let sizes = if self.nodes.is_empty() && !self.weights.is_empty() {
            vec![self.weights.len() as u64]
        } else {
            self.nodes.clone()
        };
        Ok(replace(&mut scenario.cases, &sizes, |size| {
            let providers = Some(vec![Group {
                count: ranged("nodes", size)?,
                ..like.clone()
            }]);
            let weights = self
                .weights
                .iter()
                .copied()
                .cycle()
                .take(size as usize)
                .collect::<Vec<_>>();
            Ok(Case {
                name: format!("{size} nodes"),
                providers,
                weights: Some(weights).filter(|list| !list.is_empty()),
                ..first.clone()
            })
        })?)
    }
}
