//! Outlier detection, after Envoy's: a provider whose circuit breaker opens is ejected, as long as
//! no more than a share of the fleet is.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use arc_swap::ArcSwap;

use super::breaker::{Breaker, CallKind, CircuitBreaker, Transition};
use crate::error::{ConfigError, ensure_ratio};
use crate::report::{CallReport, Outcome};
use crate::sync::{Lock, Mutex};
use crate::time::{Clock, Time, nanos};

/// When providers are ejected.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HealthConfig {
    pub(crate) breaker: Option<Breaker>,
    pub(crate) max_ejected: f64,
}

impl Default for HealthConfig {
    fn default() -> Self {
        Self {
            breaker: Some(Breaker::new()),
            max_ejected: 0.5,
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
}

/// What a report changed.
pub(crate) enum HealthEvent {
    /// For this long.
    Ejected(Duration),
    Readmitted,
    /// A probe ended with no verdict, so another may go.
    ProbeFreed,
}

/// Opens and closes the breakers of one cluster's providers.
#[derive(Debug, Default)]
pub(crate) struct OutlierDetector {
    config: ArcSwap<HealthConfig>,
    /// A copy of the breaker's threshold in nanoseconds, so that a good call reads nothing else.
    slow_after: AtomicU64,
    ejections: Mutex<Ejections>,
    has_ejected: AtomicBool,
}

#[derive(Debug, Default)]
struct Ejections {
    count: usize,
    allowed: usize,
}

impl OutlierDetector {
    #[inline]
    pub(crate) fn has_ejected(&self) -> bool {
        self.has_ejected.load(Relaxed)
    }

    /// Takes new settings and a new fleet, and lifts the ejections that are over the new cap.
    /// Only the `serving` providers count towards it.
    pub(crate) fn configure<'a>(
        &self,
        config: HealthConfig,
        retired: impl Iterator<Item = &'a CircuitBreaker>,
        serving: &[&CircuitBreaker],
        now: Time,
    ) {
        let mut ejections = self.ejections.locked();
        self.config.store(Arc::new(config));
        (self.slow_after).store(config.slow_after().map_or(u64::MAX, nanos), Relaxed);
        retired.for_each(|circuit| circuit.is_serving.store(false, Relaxed));
        let share = config.breaker.map_or(0.0, |_| config.max_ejected);
        // The nudge keeps 0.29 × 100 from rounding down to 28.
        ejections.allowed = (serving.len() as f64 * share + 1e-9) as usize;
        ejections.count = 0;
        for circuit in serving {
            circuit.is_serving.store(true, Relaxed);
            if circuit.is_open() && ejections.count < ejections.allowed {
                ejections.count += 1;
            } else if circuit.is_open() {
                circuit.close(now);
            }
        }
        self.has_ejected.store(ejections.count > 0, Relaxed);
    }

    #[inline]
    pub(crate) fn on_report(
        &self,
        circuit: &CircuitBreaker,
        kind: CallKind,
        report: &CallReport,
        clock: &Clock,
    ) -> Option<HealthEvent> {
        let changes_nothing = kind == CallKind::Ordinary
            && report.outcome == Some(Outcome::Success)
            && report.first_byte_nanos <= self.slow_after.load(Relaxed)
            && circuit.has_only_successes();
        match changes_nothing {
            true => None,
            false => self.judge(circuit, kind, report, clock),
        }
    }

    fn judge(
        &self,
        circuit: &CircuitBreaker,
        kind: CallKind,
        report: &CallReport,
        clock: &Clock,
    ) -> Option<HealthEvent> {
        let breaker = self.config.load().breaker?;
        let transition = circuit.on_report(&breaker, kind, report, clock)?;
        let mut ejections = self.ejections.locked();
        let is_serving = circuit.is_serving.load(Relaxed);
        let event = match transition {
            Transition::FreeProbe => HealthEvent::ProbeFreed,
            Transition::Open if !is_serving || ejections.count >= ejections.allowed => return None,
            Transition::Open => {
                let cool_down = circuit.open(&breaker, clock.now())?;
                ejections.count += 1;
                HealthEvent::Ejected(cool_down)
            }
            Transition::Close => {
                circuit.close(clock.now()).then_some(())?;
                ejections.count = ejections.count.saturating_sub(is_serving.into());
                HealthEvent::Readmitted
            }
        };
        self.has_ejected.store(ejections.count > 0, Relaxed);
        Some(event)
    }
}
