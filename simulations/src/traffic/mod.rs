//! Traffic studies: open-loop calls from clients to providers that queue, stall and fail.

mod arrivals;
mod client;
mod engine;
mod ledger;
mod world;

use indicatif::ProgressBar;
use tower::BoxError;

use self::ledger::Ledger;
use crate::report::{Chart, Findings, Metric, Row, Scale, Series};
use crate::scenario::{Scenario, Setup};

pub fn run(
    scenario: &Scenario,
    seed: u64,
    progress: &ProgressBar,
    findings: &mut Findings,
) -> Result<(), BoxError> {
    let setups = scenario.setups()?;
    progress.set_length(
        setups
            .iter()
            .map(|setup| setup.calls * scenario.policies.len() as u64)
            .sum(),
    );
    for setup in &setups {
        let mut ledgers = Vec::new();
        for policy in &scenario.policies {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_time()
                .start_paused(true)
                .build()?;
            let ledger = runtime.block_on(engine::run(setup, policy, seed, progress));
            let ledger = ledger.map_err(|error| {
                scenario.error(&policy.name, format!("policy {:?}: {error}", policy.name))
            })?;
            let mut row = Row::new(&setup.name, &policy.name, ledger.metrics(setup));
            row.share_over_time = ledger
                .watched_share()
                .iter()
                .map(|&(_, share)| share)
                .collect();
            findings.rows.push(row);
            ledgers.push((policy.name.as_str(), ledger));
        }
        findings.charts.extend(charts(setup, &ledgers, findings));
    }
    Ok(())
}

/// The charts that go with the metrics on show.
fn charts(setup: &Setup<'_>, ledgers: &[(&str, Ledger)], findings: &Findings) -> Vec<Chart> {
    let title = |what: &str| {
        if setup.scenario.cases.is_empty() {
            what.to_owned()
        } else {
            format!("{what}: {}", setup.name)
        }
    };
    let each = |points: &dyn Fn(&Ledger) -> Vec<(f64, f64)>| -> Vec<Series> {
        ledgers
            .iter()
            .map(|(name, ledger)| Series {
                points: points(ledger),
                ..Series::named(name)
            })
            .collect()
    };
    let shows = |metrics: &[Metric]| {
        metrics
            .iter()
            .any(|metric| findings.columns().contains(metric))
    };
    let mut charts = Vec::new();
    if shows(&[Metric::P99Ms]) {
        let axes = [("percentile", Scale::Nines), ("milliseconds", Scale::Log)];
        charts.push(Chart::lines(
            title("Latency"),
            axes,
            each(&Ledger::percentiles),
        ));
    }
    if shows(&[
        Metric::ShareError,
        Metric::Hottest,
        Metric::WatchedShare,
        Metric::AvoidableRefusals,
    ]) {
        let shares = |(name, ledger): &(&str, Ledger)| Series::counted(name, ledger.shares());
        let weights = ledgers
            .first()
            .map(|(_, ledger)| Series::counted("weight", ledger.fair_shares()));
        let series = weights
            .into_iter()
            .chain(ledgers.iter().map(shares))
            .collect();
        charts.push(Chart::by_provider(title("Share against weight"), series));
    }
    let seconds = ("seconds", Scale::Linear);
    if setup.scenario.watch.is_some() {
        let axes = [seconds, ("share of the calls", Scale::Linear)];
        charts.push(Chart::lines(
            title("The watched group's share"),
            axes,
            each(&Ledger::watched_share),
        ));
    } else if shows(&[Metric::Peak]) {
        charts.push(Chart::lines(
            title("Calls let through"),
            [seconds, ("calls so far", Scale::Linear)],
            each(&Ledger::running_total),
        ));
    } else if shows(&[Metric::Goodput, Metric::ErrorRate]) {
        charts.push(Chart::lines(
            title("Load over time"),
            [seconds, ("good replies a second", Scale::Linear)],
            each(&Ledger::goodput),
        ));
    }
    charts
}
