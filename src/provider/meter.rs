//! Optional measurements: latency percentiles for the status, series for the `metrics` facade, and the
//! user's own observers. A cluster that asks for none has no meters.

#![cfg_attr(
    not(all(feature = "metrics", feature = "histogram")),
    allow(unused_variables, dead_code, unused_imports)
)]

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use crate::report::CallReport;
use crate::sync::{Lock, Mutex, contain};
use crate::time::Time;

/// A recorder keeps every series for good, so providers after this many share the label `other`.
const MAX_PROVIDER_LABELS: usize = 256;
/// Percentiles cover the current span of this length and the one before it.
const SPAN_NANOS: u64 = 30_000_000_000;

/// A provider's latency over the last 30 to 60 s, to within 1%.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Percentiles {
    /// The median.
    pub p50: Duration,
    /// The 99th percentile.
    pub p99: Duration,
    /// The 99.9th percentile.
    pub p999: Duration,
}

/// A user's function of a provider's name and an attempt's report.
type Observer = Arc<dyn Fn(&str, &CallReport) + Send + Sync>;

/// What a cluster measures.
#[derive(Default)]
pub(crate) struct Metering {
    /// The cluster's label, if it reports to the `metrics` facade.
    pub(crate) cluster: Option<String>,
    pub(crate) percentiles: bool,
    pub(crate) observers: Vec<Observer>,
    labelled: Mutex<HashSet<Arc<str>>>,
}

impl Metering {
    pub(crate) fn is_on(&self) -> bool {
        self.cluster.is_some() || self.percentiles || !self.observers.is_empty()
    }

    pub(super) fn meter(&self, provider: &Arc<str>) -> Box<Meter> {
        Box::new(Meter {
            provider: Arc::clone(provider),
            observers: self.observers.clone(),
            #[cfg(feature = "metrics")]
            series: self
                .cluster
                .as_ref()
                .map(|cluster| Series::new(cluster, self.label(provider))),
            #[cfg(feature = "histogram")]
            recent: self.percentiles.then(Mutex::default),
        })
    }

    pub(crate) fn refused(&self, reason: &'static str) {
        #[cfg(feature = "metrics")]
        if let Some(cluster) = &self.cluster {
            metrics::counter!("tower_cluster_refused_total", "cluster" => cluster.clone(), "reason" => reason).increment(1);
        }
    }

    fn label(&self, provider: &Arc<str>) -> String {
        let mut labelled = self.labelled.locked();
        if labelled.len() < MAX_PROVIDER_LABELS {
            labelled.insert(Arc::clone(provider));
        }
        if labelled.contains(provider) {
            provider
        } else {
            "other"
        }
        .to_owned()
    }
}

/// Something that happened to a provider.
#[derive(Clone, Copy)]
pub(super) enum Reading<'a> {
    Sent,
    Ended(&'a CallReport, Time),
    PassedOver,
    Ejected,
}

/// The number of a span, and the latencies in it, in microseconds.
#[cfg(feature = "histogram")]
type Span = (u64, hdrhistogram::Histogram<u32>);

pub(super) struct Meter {
    provider: Arc<str>,
    observers: Vec<Observer>,
    #[cfg(feature = "metrics")]
    series: Option<Series>,
    #[cfg(feature = "histogram")]
    recent: Option<Mutex<Vec<Span>>>,
}

impl Meter {
    #[inline(never)]
    pub(super) fn note(&self, reading: Reading<'_>) {
        #[cfg(feature = "metrics")]
        self.series.iter().for_each(|series| series.note(reading));
        let Reading::Ended(report, now) = reading else {
            return;
        };
        for observe in &self.observers {
            contain(|| observe(&self.provider, report));
        }
        #[cfg(feature = "histogram")]
        if let (Some(recent), Some(_)) = (&self.recent, report.outcome) {
            let (mut recent, span) = (recent.locked(), now.as_nanos() / SPAN_NANOS);
            if recent.last().is_none_or(|(newest, _)| *newest < span) {
                recent.retain(|(older, _)| older + 1 >= span);
                recent.extend(hdrhistogram::Histogram::new(2).map(|histogram| (span, histogram)));
            }
            if let Some((_, histogram)) = recent.last_mut() {
                histogram
                    .record(report.first_byte().as_micros() as u64)
                    .ok();
            }
        }
    }

    #[cfg(feature = "histogram")]
    pub(super) fn percentiles(&self, now: Time) -> Option<Percentiles> {
        let recent = self.recent.as_ref()?.locked();
        let current = recent
            .iter()
            .filter(|(span, _)| span + 1 >= now.as_nanos() / SPAN_NANOS);
        let all = current
            .map(|(_, histogram)| histogram.clone())
            .reduce(|sum, next| sum + next)?;
        let at = |quantile| Duration::from_micros(all.value_at_quantile(quantile));
        Some(Percentiles {
            p50: at(0.5),
            p99: at(0.99),
            p999: at(0.999),
        })
    }

    #[cfg(not(feature = "histogram"))]
    pub(super) fn percentiles(&self, now: Time) -> Option<Percentiles> {
        None
    }
}

#[cfg(feature = "metrics")]
struct Series {
    sent: metrics::Counter,
    failed: metrics::Counter,
    passed_over: metrics::Counter,
    ejections: metrics::Counter,
    in_flight: metrics::Gauge,
    latency: metrics::Histogram,
}

#[cfg(feature = "metrics")]
impl Series {
    fn new(cluster: &str, provider: String) -> Self {
        let labels = [("cluster", cluster.to_owned()), ("provider", provider)];
        Self {
            sent: metrics::counter!("tower_cluster_sent_total", &labels),
            failed: metrics::counter!("tower_cluster_failed_total", &labels),
            passed_over: metrics::counter!("tower_cluster_passed_over_total", &labels),
            ejections: metrics::counter!("tower_cluster_ejections_total", &labels),
            in_flight: metrics::gauge!("tower_cluster_in_flight", &labels),
            latency: metrics::histogram!("tower_cluster_latency_seconds", &labels),
        }
    }

    fn note(&self, reading: Reading<'_>) {
        match reading {
            Reading::Sent => {
                self.sent.increment(1);
                self.in_flight.increment(1);
            }
            Reading::Ended(report, _) => {
                self.in_flight.decrement(1);
                self.failed.increment(report.is_failure().into());
                if report.outcome.is_some() {
                    self.latency.record(report.first_byte());
                }
            }
            Reading::PassedOver => self.passed_over.increment(1),
            Reading::Ejected => self.ejections.increment(1),
        }
    }
}
