//! Reading files and text, within limits, with errors that say where and what.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::de::DeserializeOwned;

use crate::error::{ConfigError, ConfigErrorKind, ensure};

const MAX_BYTES: usize = 8 << 20;
const MAX_YAML_DEPTH: usize = 32;
const MAX_YAML_ALIASES: usize = 10_000;

/// The syntax of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// `.toml`
    Toml,
    /// `.yaml` or `.yml`
    Yaml,
    /// `.json`, in which `//` and `/* */` comments are allowed
    Json,
}

impl Format {
    /// Reads any serde type, with the limits and the messages that a [`Config`](super::Config) gets.
    pub fn parse<T: DeserializeOwned>(self, text: &str) -> Result<T, ConfigError> {
        ensure!(
            text.len() <= MAX_BYTES,
            "a file must be at most {} MiB",
            MAX_BYTES >> 20
        );
        let text = text.trim_start_matches('\u{feff}');
        ensure!(!text.trim().is_empty(), "the file is empty");
        let parsed = match self {
            Self::Toml => toml::from_str(text).map_err(|error| {
                let before = error
                    .span()
                    .and_then(|span| text.get(..span.start))
                    .unwrap_or_default();
                format!(
                    "line {}: {}",
                    before.matches('\n').count() + 1,
                    error.message()
                )
            }),
            Self::Json => {
                let uncommented = json_comments::StripComments::new(text.as_bytes());
                serde_json::from_reader(std::io::BufReader::new(uncommented))
                    .map_err(|error| error.to_string())
            }
            Self::Yaml => {
                let options = serde_saphyr::options! {
                    with_snippet: false,
                    budget: serde_saphyr::budget! {
                        max_depth: MAX_YAML_DEPTH,
                        max_aliases: MAX_YAML_ALIASES,
                        enforce_alias_anchor_ratio: false,
                    },
                };
                serde_saphyr::from_str_with_options(text, options)
                    .map_err(|error| error.to_string())
            }
        };
        parsed.map_err(|message| {
            let error = ConfigError::new(without_value(&message));
            ConfigError::new(with_suggestion(error.to_string()))
        })
    }

    fn of(path: &Path) -> Result<Self, ConfigError> {
        match path
            .extension()
            .unwrap_or_default()
            .to_ascii_lowercase()
            .to_str()
        {
            Some("toml") => Ok(Self::Toml),
            Some("yaml" | "yml") => Ok(Self::Yaml),
            Some("json") => Ok(Self::Json),
            _ => Err(ConfigError::new(
                "the name must end in .toml, .yaml, .yml or .json",
            )),
        }
    }
}

/// Drops the value from serde's `invalid type: string "…", expected …`, and from the same for a
/// number where text was expected, since it may be a secret.
fn without_value(message: &str) -> String {
    let cut = |(kind, open, close): (&str, char, &str)| {
        let (start, rest) = message.split_once(&format!("invalid type: {kind} {open}"))?;
        let (_, end) = rest.rsplit_once(close)?;
        Some(format!("{start}invalid type: {kind}{}{end}", &close[1..]))
    };
    let forms = [
        ("string", '"', "\", expected"),
        ("integer", '`', "`, expected a string"),
    ];
    forms
        .into_iter()
        .find_map(cut)
        .unwrap_or_else(|| message.to_owned())
}

/// Adds the nearest known name to serde's "unknown field `x`, expected one of `y`, `z`".
fn with_suggestion(message: String) -> String {
    let nearest = message.split_once("unknown ").and_then(|(_, rest)| {
        let (unknown, rest) = rest.split_once('`')?.1.split_once('`')?;
        let known = rest
            .split_once("expected")?
            .1
            .split(|c: char| !c.is_alphanumeric() && !"_-".contains(c));
        let scored = known.map(|name| {
            (
                strsim::jaro_winkler(&unknown.to_lowercase(), &name.to_lowercase()),
                name,
            )
        });
        scored
            .filter(|(score, _)| *score > 0.8)
            .max_by(|first, second| first.0.total_cmp(&second.0))
    });
    match nearest {
        Some((_, name)) => format!("{message}; did you mean `{name}`?"),
        None => message,
    }
}

/// The files that something was read from, and what was in them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Files(Vec<(PathBuf, Result<u128, ConfigError>)>);

impl Files {
    /// Reads a file in `format`, or in the one that its extension names. Errors name the file.
    pub(super) fn load<T: DeserializeOwned>(
        &mut self,
        path: &Path,
        format: Option<Format>,
    ) -> Result<T, ConfigError> {
        parse_file(path, &self.read(path)?, format)
    }

    pub(super) fn read(&mut self, path: &Path) -> Result<String, ConfigError> {
        let text = read(path);
        if !self.0.iter().any(|(known, _)| known == path) {
            self.0.push((path.to_owned(), fingerprint(&text)));
        }
        text.map_err(|error| error.within(path.display()))
    }

    /// The same files as they are now.
    pub(super) fn reread(&self) -> Self {
        Self(
            self.0
                .iter()
                .map(|(path, _)| (path.clone(), fingerprint(&read(path))))
                .collect(),
        )
    }

    pub(super) fn first(&self) -> Option<&Path> {
        self.0.first().map(|(path, _)| path.as_path())
    }
}

pub(super) fn parse_file<T: DeserializeOwned>(
    path: &Path,
    text: &str,
    format: Option<Format>,
) -> Result<T, ConfigError> {
    let parse = || format.map_or_else(|| Format::of(path), Ok)?.parse(text);
    parse().map_err(|error| error.within(path.display()))
}

/// A configuration's own text, for the line of an error that is found after parsing.
#[derive(Clone, Default)]
pub(super) struct Source {
    path: Option<PathBuf>,
    text: Arc<str>,
}

impl Source {
    pub(super) fn new(path: Option<&Path>, text: &str) -> Self {
        let (path, text) = (path.map(PathBuf::from), text.into());
        Self { path, text }
    }

    /// Adds the file, and the first line that has `value` as a whole item of a list.
    pub(super) fn locate(&self, mut error: ConfigError, value: &str) -> ConfigError {
        let is_item = |item: &str| item.trim_matches([' ', '\t', '-', '"', '\'']) == value;
        let has_value = |line: &str| {
            !line.trim_start().starts_with('#') && line.split(['[', ',', ']']).any(is_item)
        };
        if let Some(index) = self.text.lines().position(has_value) {
            error = error.within(format_args!("line {}", index + 1));
        }
        (self.path.iter()).fold(error, |error, path| error.within(path.display()))
    }
}

/// Where settings were written is no part of what they are.
impl PartialEq for Source {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

fn fingerprint(text: &Result<String, ConfigError>) -> Result<u128, ConfigError> {
    text.as_ref()
        .map(|text| xxhash_rust::xxh3::xxh3_128(text.as_bytes()))
        .map_err(Clone::clone)
}

fn read(path: &Path) -> Result<String, ConfigError> {
    std::fs::File::open(path)
        .and_then(|file| std::io::read_to_string(file.take(MAX_BYTES as u64 + 1)))
        .map_err(|error| ConfigError::of_kind(ConfigErrorKind::Io, error))
}
