//! Shows what a strategy does to a fleet, by running the real library and its peers on paused time.

mod catalog;
mod overrides;
mod policy;
mod report;
mod ring;
mod scenario;
mod traffic;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};
use tower::BoxError;

use crate::overrides::Overrides;
use crate::report::Findings;
use crate::scenario::Scenario;

/// Runs tower-cluster and its peers against a simulated fleet.
#[derive(Parser)]
struct Arguments {
    /// A built-in scenario, a TOML file, or `all`. With none, lists the built-in ones
    scenario: Option<String>,
    /// The same seed gives the same output
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Print one JSON object for each scenario
    #[arg(long, conflicts_with = "csv")]
    json: bool,
    /// Print CSV
    #[arg(long)]
    csv: bool,
    /// Also write index.html, with charts, and each chart as SVG, into this folder
    #[arg(long, value_name = "DIR")]
    report: Option<PathBuf>,
    #[command(flatten)]
    overrides: Overrides,
}

fn main() -> ExitCode {
    match run(&Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::from(2)
        }
    }
}

fn run(arguments: &Arguments) -> Result<(), BoxError> {
    let mut out = std::io::stdout().lock();
    let Some(name) = &arguments.scenario else {
        return Ok(write!(out, "{}", catalog::listing()?)?);
    };
    let mut scenarios = catalog::find(name)?;
    for scenario in &mut scenarios {
        arguments.overrides.apply(scenario)?;
        scenario.check()?;
    }
    let mut all = Vec::new();
    for scenario in &scenarios {
        let findings = simulate(scenario, arguments.seed)?;
        if arguments.json {
            writeln!(out, "{}", report::json(&findings))?;
        } else if !arguments.csv {
            writeln!(out, "{}", report::table(&findings))?;
        }
        all.push(findings);
    }
    if arguments.csv {
        report::csv(&all, &mut out)?;
    }
    if let Some(folder) = &arguments.report {
        report::write_page(&all, folder)
            .map_err(|error| format!("{}: {error}", folder.display()))?;
    }
    Ok(())
}

fn simulate(scenario: &Scenario, seed: u64) -> Result<Findings, BoxError> {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {percent}% {eta}")?;
    let progress = ProgressBar::new(0)
        .with_style(style)
        .with_message(scenario.name.clone());
    let mut findings = Findings::new(scenario, seed);
    match &scenario.ring {
        Some(study) => ring::run(scenario, study, seed, &progress, &mut findings)?,
        None => traffic::run(scenario, seed, &progress, &mut findings)?,
    }
    progress.finish_and_clear();
    Ok(findings)
}
