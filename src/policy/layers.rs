//! The three sources of settings, from the lowest to the highest.

use super::rules::Rules;
use crate::error::ConfigError;

pub(crate) struct Layers<Req> {
    pub(crate) builder: Rules<Req>,
    /// A file's, or any other resolver's.
    source: Rules<Req>,
    handle: Rules<Req>,
}

impl<Req> Layers<Req> {
    /// Replaces the source's rules. A value that the source changes takes effect even where the
    /// handle has set another, so the later of the two edits wins.
    pub(crate) fn set_source(&mut self, rules: &Rules<Req>) -> Result<(), ConfigError> {
        rules.validate()?;
        self.handle.give_way(&self.source, rules);
        self.source = rules.clone();
        Ok(())
    }

    /// Adds an update's rules to those that the handle has given.
    pub(crate) fn update(&mut self, rules: &Rules<Req>) -> Result<(), ConfigError> {
        rules.validate()?;
        let mut rules = rules.clone();
        rules.replace_limits();
        self.handle.overlay(&rules);
        Ok(())
    }

    pub(crate) fn reset_handle(&mut self) {
        self.handle = Rules::new();
    }

    /// The rules in force, and a sentence for each setting that a higher layer hides.
    pub(super) fn merged(&self) -> Result<(Rules<Req>, Vec<String>), ConfigError> {
        self.builder.validate()?;
        let (mut merged, mut hidden) = (self.builder.clone(), Vec::new());
        for (layer, rules) in [("file or resolver", &self.source), ("handle", &self.handle)] {
            let names = merged.overlay(rules).into_iter();
            hidden.extend(names.map(|name| format!("{name} is overridden by the {layer}")));
        }
        Ok((merged, hidden))
    }
}

impl<Req> Default for Layers<Req> {
    fn default() -> Self {
        Self {
            builder: Rules::new(),
            source: Rules::new(),
            handle: Rules::new(),
        }
    }
}

impl<Req> Clone for Layers<Req> {
    fn clone(&self) -> Self {
        Self {
            builder: self.builder.clone(),
            source: self.source.clone(),
            handle: self.handle.clone(),
        }
    }
}
