//! Optional measurements: latency percentiles for the status, and series for the `metrics` facade.
//! A cluster that asks for neither has no meter, and pays one test of a pointer.

#![cfg_attr(
    not(all(feature = "metrics", feature = "histogram")),
    allow(unused_variables, dead_code, unused_imports)
)]

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::sync::Lock;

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

/// What a cluster measures.
#[derive(Debug, Default)]
pub(crate) struct Metering {
    /// The cluster's label, if it reports to the `metrics` facade.
    pub(crate) cluster: Option<String>,
    pub(crate) percentiles: bool,
    labelled: Mutex<HashSet<Arc<str>>>,
}

impl Metering {
    pub(crate) fn is_on(&self) -> bool {
        self.cluster.is_some() || self.percentiles
    }

    pub(super) fn meter(&self, provider: &Arc<str>) -> Option<Box<Meter>> {
        self.is_on().then(|| {
            Box::new(Meter {
                #[cfg(feature = "metrics")]
                series: self
                    .cluster
                    .as_ref()
                    .map(|cluster| Series::new(cluster, self.label(provider))),
                #[cfg(feature = "histogram")]
                recent: self.percentiles.then(Mutex::default),
            })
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
pub(super) enum Reading {
    Sent,
    Answered { nanos: u64, at: u64 },
    Ended,
    Failed,
    PassedOver,
    Ejected,
}

/// The number of a span, and the latencies in it, in microseconds.
#[cfg(feature = "histogram")]
type Span = (u64, hdrhistogram::Histogram<u32>);

#[derive(Debug)]
pub(super) struct Meter {
    #[cfg(feature = "metrics")]
    series: Option<Series>,
    #[cfg(feature = "histogram")]
    recent: Option<Mutex<Vec<Span>>>,
}

impl Meter {
    #[inline(never)]
    pub(super) fn note(&self, reading: Reading) {
        #[cfg(feature = "metrics")]
        self.series.iter().for_each(|series| series.note(reading));
        #[cfg(feature = "histogram")]
        if let (Some(recent), Reading::Answered { nanos, at }) = (&self.recent, reading) {
            let (mut recent, span) = (recent.locked(), at / SPAN_NANOS);
            if recent.last().is_none_or(|(newest, _)| *newest < span) {
                recent.retain(|(older, _)| older + 1 >= span);
                recent.extend(hdrhistogram::Histogram::new(2).map(|histogram| (span, histogram)));
            }
            if let Some((_, histogram)) = recent.last_mut() {
                histogram.record(nanos / 1000).ok();
            }
        }
    }

    #[cfg(feature = "histogram")]
    pub(super) fn percentiles(&self, now: u64) -> Option<Percentiles> {
        let recent = self.recent.as_ref()?.locked();
        let current = recent
            .iter()
            .filter(|(span, _)| span + 1 >= now / SPAN_NANOS);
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
    pub(super) fn percentiles(&self, now: u64) -> Option<Percentiles> {
        None
    }
}

#[cfg(feature = "metrics")]
#[derive(Debug)]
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

    fn note(&self, reading: Reading) {
        match reading {
            Reading::Sent => {
                self.sent.increment(1);
                self.in_flight.increment(1);
            }
            Reading::Answered { nanos, .. } => self.latency.record(Duration::from_nanos(nanos)),
            Reading::Ended => self.in_flight.decrement(1),
            Reading::Failed => self.failed.increment(1),
            Reading::PassedOver => self.passed_over.increment(1),
            Reading::Ejected => self.ejections.increment(1),
        }
    }
}
