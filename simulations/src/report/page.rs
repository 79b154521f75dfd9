//! The HTML report: one file that needs no other.

use std::fmt::Write;
use std::path::Path;

use html_escape::encode_text;
use tower::BoxError;

use super::Findings;

const STYLE: &str = "
body { font: 15px/1.5 system-ui, sans-serif; color: #1d2530; max-width: 1320px; margin: 2rem auto; padding: 0 1rem }
h2 { margin: 2.5rem 0 0; padding-top: 1.2rem; border-top: 1px solid #d9dee5 }
p { color: #566170; margin: .2rem 0 1rem }
nav a { margin-right: .9rem; color: #0b63b6; white-space: nowrap; display: inline-block }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 560px), 1fr)); gap: 1rem }
svg { width: 100%; height: auto }
table { border-collapse: collapse; margin-top: 1rem; font-variant-numeric: tabular-nums }
th, td { padding: .15rem .9rem; text-align: right }
th { border-bottom: 1px solid #1d2530 }
th:nth-child(-n+2), td:nth-child(-n+2) { text-align: left }
tr:nth-child(even) { background: #f3f5f8 }
";

pub fn write_page(all: &[Findings], folder: &Path) -> Result<(), BoxError> {
    std::fs::create_dir_all(folder)?;
    let mut page = String::from(
        "<!doctype html>\n<html lang=en><meta charset=utf-8><meta name=viewport content='width=device-width'>",
    );
    write!(
        page,
        "<title>tower-cluster simulations</title><style>{STYLE}</style><h1>tower-cluster simulations</h1><nav>"
    )?;
    for (number, findings) in all.iter().enumerate() {
        write!(
            page,
            "<a href='#s{number}'>{}</a>",
            encode_text(&findings.scenario)
        )?;
    }
    page += "</nav>";
    for (number, findings) in all.iter().enumerate() {
        let (name, description) = (
            encode_text(&findings.scenario),
            encode_text(&findings.description),
        );
        write!(
            page,
            "\n<h2 id=s{number}>{name}</h2><p>{description} Seed {}.</p><div class=charts>",
            findings.seed
        )?;
        for (number, chart) in (1..).zip(&findings.charts) {
            let svg = chart.svg()?;
            page += &svg;
            std::fs::write(
                folder.join(format!("{}-{number}.svg", findings.scenario)),
                svg,
            )?;
        }
        page += "</div><table>";
        for (number, line) in findings.cells().iter().enumerate() {
            let tag = if number == 0 { "th" } else { "td" };
            page += "\n<tr>";
            line.iter()
                .try_for_each(|cell| write!(page, "<{tag}>{}</{tag}>", encode_text(cell)))?;
        }
        page += "</table>";
    }
    Ok(std::fs::write(folder.join("index.html"), page)?)
}
