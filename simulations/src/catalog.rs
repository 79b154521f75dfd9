//! The built-in scenarios, which are ordinary scenario files.

use std::path::Path;

use tower::BoxError;

use crate::scenario::Scenario;

macro_rules! built_in {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../scenarios/", $name, ".toml")))),*] };
}

const BUILT_IN: &[(&str, &str)] = &built_in![
    "weights",
    "ring-spread",
    "ring-churn",
    "vnodes",
    "hot-keys",
    "quota-skew",
    "overload",
    "window-edge",
    "priority",
    "slow-fifth",
    "slow-half",
    "uniform",
    "black-hole",
    "cold-start",
    "canary",
    "remote-zone-2ms"
];

fn parse(&(name, text): &(&str, &str)) -> Result<Scenario, BoxError> {
    Scenario::parse(text, Path::new(&format!("{name}.toml")))
}

pub fn listing() -> Result<String, BoxError> {
    let line =
        |entry: &(&str, &str)| Ok(format!("{:<16} {}\n", entry.0, parse(entry)?.description));
    BUILT_IN.iter().map(line).collect()
}

pub fn find(name: &str) -> Result<Vec<Scenario>, BoxError> {
    let chosen: Vec<_> = BUILT_IN
        .iter()
        .filter(|(known, _)| name == "all" || *known == name)
        .collect();
    if !chosen.is_empty() {
        return chosen.into_iter().map(parse).collect();
    }
    let path = Path::new(name);
    if path.extension().is_none() && !path.is_file() {
        let names: Vec<_> = BUILT_IN.iter().map(|(name, _)| *name).collect();
        return Err(format!(
            "unknown scenario {name:?}; expected a file, `all`, or one of {}",
            names.join(", ")
        )
        .into());
    }
    Ok(vec![Scenario::parse(&read(path, 8 << 20)?, path)?])
}

/// Reads a text file of at most `max_bytes`.
pub fn read(path: &Path, max_bytes: u64) -> Result<String, BoxError> {
    let read = || {
        let text = std::io::read_to_string(std::io::Read::take(
            std::fs::File::open(path)?,
            max_bytes + 1,
        ))?;
        match text.len() as u64 > max_bytes {
            true => Err(BoxError::from(format!(
                "the file must be at most {} MiB",
                max_bytes >> 20
            ))),
            false => Ok(text),
        }
    };
    read().map_err(|error| format!("{}: {error}", path.display()).into())
}
