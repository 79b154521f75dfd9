//! The table, JSON and CSV.

use std::collections::BTreeSet;

use super::Findings;

pub fn table(findings: &Findings) -> String {
    let cells = findings.cells();
    let width = |column: usize| {
        cells
            .iter()
            .map(|line| line[column].chars().count())
            .max()
            .unwrap_or(0)
    };
    let widths: Vec<_> = (0..cells[0].len()).map(width).collect();
    let mut text = format!("{}: {}\n", findings.scenario, findings.description);
    for line in &cells {
        for (column, (cell, &width)) in line.iter().zip(&widths).enumerate() {
            text += &if column < 2 {
                format!("  {cell:<width$}")
            } else {
                format!("  {cell:>width$}")
            };
        }
        text.push('\n');
    }
    text
}

/// A percentile that falls among the calls with no good reply is `null`.
pub fn json(findings: &Findings) -> String {
    serde_json::to_string(findings).expect("findings hold only text and numbers")
}

pub fn csv(all: &[Findings], out: impl std::io::Write) -> csv::Result<()> {
    let metrics: BTreeSet<_> = all
        .iter()
        .flat_map(|findings| &findings.rows)
        .flat_map(|row| row.metrics.keys())
        .collect();
    let mut writer = csv::Writer::from_writer(out);
    let labels = ["scenario", "seed", "case", "policy"].map(str::to_owned);
    writer.write_record(
        labels
            .into_iter()
            .chain(metrics.iter().map(|metric| metric.name())),
    )?;
    for (findings, row) in all
        .iter()
        .flat_map(|findings| findings.rows.iter().map(move |row| (findings, row)))
    {
        let labels = [
            as_text(&findings.scenario),
            findings.seed.to_string(),
            as_text(&row.case),
            as_text(&row.policy),
        ];
        let values = metrics.iter().map(|metric| {
            row.metrics
                .get(metric)
                .map(f64::to_string)
                .unwrap_or_default()
        });
        writer.write_record(labels.into_iter().chain(values))?;
    }
    Ok(writer.flush()?)
}

/// Keeps a spreadsheet from running a name as a formula.
fn as_text(name: &str) -> String {
    let quote = if name.trim_start().starts_with(['=', '+', '-', '@']) {
        "'"
    } else {
        ""
    };
    format!("{quote}{name}")
}
