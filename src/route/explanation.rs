//! The answer of [`Cluster::explain`](crate::Cluster::explain).

use std::fmt;

/// How a request would be handled. It prints as a short report.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Explanation {
    /// The overrides of the policy that apply to it, the most specific first.
    pub overrides: Vec<String>,
    /// Each of its settings, by the name of the setter, with the value in force.
    pub settings: Vec<(&'static str, String)>,
    /// The routing rules that applied, in order. A provider that stays was kept by all of them.
    pub rules: Vec<String>,
    /// The rules that did not apply, each with the reason.
    pub skipped: Vec<String>,
    /// Each provider's name, with the rule that dropped it, if one did.
    pub providers: Vec<(String, Option<String>)>,
}

impl Explanation {
    /// The value in force of one of the [`settings`](Self::settings), such as `timeout`.
    pub fn setting(&self, name: &str) -> Option<&str> {
        let found = self.settings.iter().find(|(own, _)| *own == name);
        found.map(|(_, value)| value.as_str())
    }

    /// The names of the providers that may take the call.
    pub fn kept(&self) -> impl Iterator<Item = &str> {
        let kept = self
            .providers
            .iter()
            .filter(|(_, dropped_by)| dropped_by.is_none());
        kept.map(|(name, _)| name.as_str())
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for name in &self.overrides {
            writeln!(f, "applied the policy for {name}")?;
        }
        for (name, value) in &self.settings {
            writeln!(f, "{name} = {value}")?;
        }
        for rule in &self.rules {
            writeln!(f, "applied {rule}")?;
        }
        for rule in &self.skipped {
            writeln!(f, "skipped {rule}")?;
        }
        for (name, dropped_by) in &self.providers {
            match dropped_by {
                Some(rule) => writeln!(f, "{name}: dropped by {rule}")?,
                None => writeln!(f, "{name}: kept")?,
            }
        }
        Ok(())
    }
}
