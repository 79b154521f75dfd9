//! A scenario's cases, filled in and checked.

use std::collections::BTreeSet;
use std::time::Duration;

use tower::BoxError;

use super::{Arrivals, Case, Group, Keys, Load, MAX_PROVIDERS, Scenario, Within};

const MAX_CALLS: f64 = 1e9;
/// Each client keeps state for each provider.
const MAX_LINKS: u64 = 1_000_000;
const YEAR: Duration = Duration::from_secs(365 * 86_400);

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
            .ok_or_else(|| self.error("arrivals", "expected `arrivals`"))?;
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
