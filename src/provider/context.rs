//! What the providers of one cluster share.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

use super::meter::Metering;
use super::stats::FleetLatency;
use crate::health::OutlierDetector;
use crate::queue::WaitQueue;
use crate::time::{Clock, Time};

/// The clock, the outlier detector and the wait queue of a cluster. It outlives snapshots.
pub(crate) struct FleetContext {
    pub(crate) clock: Clock,
    pub(crate) detector: OutlierDetector,
    pub(crate) metering: Metering,
    pub(crate) queue: Arc<WaitQueue>,
    pub(super) latency: FleetLatency,
    /// When the last provider will be through its slow start.
    warm_at: AtomicU64,
    sums_latency: AtomicBool,
    changes: AtomicU64,
    first_list_by: AtomicU64,
}

impl FleetContext {
    pub(crate) fn new(clock: Clock, metering: Metering) -> Arc<Self> {
        Arc::new(Self {
            queue: WaitQueue::new(clock.clone()),
            clock,
            detector: OutlierDetector::default(),
            metering,
            latency: FleetLatency::default(),
            warm_at: AtomicU64::new(0),
            sums_latency: AtomicBool::new(false),
            changes: AtomicU64::new(0),
            first_list_by: AtomicU64::new(0),
        })
    }

    /// Has every waiting call tried again, after a change to the fleet.
    pub(crate) fn wake_all(&self) {
        self.note_change();
        self.queue.wake_all();
    }

    /// Notes that a provider may have gained room by other means than the passing of time,
    /// which outdates every cached refusal.
    pub(crate) fn note_change(&self) {
        self.changes.fetch_add(1, SeqCst);
    }

    pub(crate) fn changes(&self) -> u64 {
        self.changes.load(SeqCst)
    }

    /// Until when calls wait for discovery's first providers, as they do for a connection.
    pub(crate) fn first_list_by(&self) -> Time {
        Time::from_nanos(self.first_list_by.load(SeqCst))
    }

    pub(crate) fn set_first_list_by(&self, time: Time) {
        if self.first_list_by.swap(time.as_nanos(), SeqCst) != time.as_nanos() {
            self.wake_all();
        }
    }

    /// Whether any provider has a penalty or is in its slow start. If not, a pick need not ask each one.
    #[inline]
    pub(crate) fn has_penalties_or_cold(&self, now: Time) -> bool {
        self.detector.has_penalties(now) || self.warm_at.load(Relaxed) > now.as_nanos()
    }

    /// Whether a router reads the providers' total latency.
    #[inline]
    pub(super) fn sums_latency(&self) -> bool {
        self.sums_latency.load(Relaxed)
    }

    pub(crate) fn set_sums_latency(&self, is_read: bool) {
        self.sums_latency.store(is_read, Relaxed);
    }

    pub(super) fn note_slow_start(&self, ends: Time) {
        self.warm_at.fetch_max(ends.as_nanos(), Relaxed);
    }
}
