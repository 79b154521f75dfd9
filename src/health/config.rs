//! The settings of outlier detection.

use std::time::Duration;

use super::breaker::Breaker;
use super::evidence::Symptom;
use crate::error::{ConfigError, ensure_ratio};

/// When providers are ejected.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HealthConfig {
    pub(crate) breaker: Option<Breaker>,
    pub(crate) max_ejected: f64,
    /// Whether some strategy reads the avoidances that bind no other.
    pub(crate) has_strict_strategy: bool,
}

impl Default for HealthConfig {
    fn default() -> Self {
        Self {
            breaker: Some(Breaker::new()),
            max_ejected: 0.5,
            has_strict_strategy: true,
        }
    }
}

impl HealthConfig {
    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        ensure_ratio("max_ejected", self.max_ejected)?;
        self.breaker.as_ref().map_or(Ok(()), Breaker::validate)
    }

    pub(crate) fn slow_after(&self) -> Option<Duration> {
        self.breaker?.slow_after()
    }

    /// Whether the user has asked for plain circuit breakers, which can eject the whole fleet.
    pub(crate) fn is_absolute(&self) -> bool {
        self.max_ejected >= 1.0
    }

    /// Whether every strategy avoids a provider for `symptom`. `None` if none does.
    pub(super) fn binds(&self, symptom: Symptom) -> Option<bool> {
        let binds = match symptom {
            Symptom::ClientErrors => false,
            Symptom::Refusals => self.breaker.is_some(),
            Symptom::Failures => self.breaker.is_some() && !self.is_absolute(),
        };
        (binds || self.has_strict_strategy).then_some(binds)
    }
}
