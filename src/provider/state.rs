//! The one record of all that a cluster has learned about a provider. It belongs to the provider's
//! name, and outlives snapshots and services.

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::availability::{Availability, DownReason};
use super::context::FleetContext;
use super::meter::{Meter, Percentiles, Reading};
use super::slow_start::SlowStart;
use super::stats::{Recent, Stats};
use crate::health::{CallKind, HealthEvent, KeyHash, Placement, ProviderHealth, Reach};
use crate::report::CallReport;
use crate::time::Time;
use crate::trace::event;
use crate::verdict::Verdict;

/// What a pick reads of each provider that it draws comes first, to share a cache line.
#[repr(C, align(64))]
pub(crate) struct State {
    sent: AtomicU64,
    ended: AtomicU64,
    pub(super) stats: Stats,
    pub(crate) fleet: Arc<FleetContext>,
    pub(crate) availability: Availability,
    pub(crate) health: ProviderHealth,
    pub(crate) slow_start: SlowStart,
    meter: OnceLock<Box<Meter>>,
    failed: AtomicU64,
    passed_over: AtomicU64,
    /// Microseconds, and how many calls they are of.
    total_latency: [AtomicU64; 2],
    pub(crate) name: Arc<str>,
}

impl State {
    pub(crate) fn new(name: &Arc<str>, fleet: &Arc<FleetContext>) -> Arc<Self> {
        Arc::new(Self {
            sent: AtomicU64::new(0),
            ended: AtomicU64::new(0),
            stats: Stats::default(),
            fleet: Arc::clone(fleet),
            availability: Availability::default(),
            health: ProviderHealth::default(),
            slow_start: SlowStart::default(),
            meter: OnceLock::new(),
            failed: AtomicU64::new(0),
            passed_over: AtomicU64::new(0),
            total_latency: Default::default(),
            name: Arc::clone(name),
        })
    }

    /// Registers its metrics. A provider of an update that is rejected never gets this far.
    pub(crate) fn start_metering(&self) {
        if self.fleet.metering.is_on() {
            (self.meter).get_or_init(|| self.fleet.metering.meter(&self.name));
        }
    }

    #[inline]
    pub(crate) fn in_flight(&self) -> usize {
        // `ended` first: a call that ends between the loads then cannot make the difference negative.
        let ended = self.ended.load(Acquire);
        (self.sent.load(Relaxed) - ended) as usize
    }

    pub(crate) fn sent(&self) -> u64 {
        self.sent.load(Relaxed)
    }

    #[inline]
    pub(crate) fn failed(&self) -> u64 {
        self.failed.load(Relaxed)
    }

    pub(crate) fn passed_over(&self) -> u64 {
        self.passed_over.load(Relaxed)
    }

    #[inline]
    pub(crate) fn recent(&self, now: Time) -> Recent {
        self.stats.recent(&self.fleet.latency, now)
    }

    /// The average latency, with no allowance for its age.
    #[inline]
    pub(crate) fn average_nanos(&self) -> f32 {
        self.stats.average_nanos()
    }

    /// A quick test that [`recent`](Self::recent) would show a latency within
    /// `tolerance` times the fleet's. It may say no wrongly.
    #[inline]
    pub(crate) fn is_as_good_as_fleet(&self, tolerance: f32) -> bool {
        self.stats.is_within(&self.fleet.latency, tolerance)
    }

    pub(super) fn total_latency(&self) -> (Duration, u64) {
        let [micros, calls] = self.total_latency.each_ref().map(|own| own.load(Relaxed));
        (Duration::from_micros(micros), calls)
    }

    /// Whether its health lets a call of this reach, perhaps with a hashed key, go to it.
    #[inline]
    pub(crate) fn admits(&self, reach: Reach, key: Option<KeyHash>, now: Time) -> bool {
        !self.health.has_penalty(now)
            || (self.health).admits(reach, key, self.fleet.detector.progress(now), now)
    }

    pub(crate) fn percentiles(&self, now: Time) -> Option<Percentiles> {
        self.meter.get()?.percentiles(now)
    }

    pub(crate) fn set_down(&self, reason: DownReason, cause: Option<&str>) {
        if self.availability.add(reason, cause) {
            if let Some(cause) = cause {
                event!(WARN, "provider down", provider = self.name, cause = cause);
            }
            self.fleet.wake_all();
        }
    }

    pub(crate) fn set_up(&self, reason: DownReason) {
        let Some(had_failed) = self.availability.remove(reason) else {
            return;
        };
        if had_failed {
            let now = self.fleet.clock.now();
            self.start_afresh(now);
            self.fleet.detector.on_back_up(&self.health, now);
            event!(INFO, "provider up", provider = self.name);
        }
        self.fleet.wake_all();
    }

    /// Notes how much longer its transport may take to connect; zero if it is not connecting.
    pub(crate) fn set_connecting(&self, left: Duration) {
        let by = match left.is_zero() {
            true => Time::ZERO,
            false => self.fleet.clock.now() + left,
        };
        if self.availability.set_connected_by(by) {
            self.fleet.wake_all();
        }
    }

    /// Declares it down on the user's word, or takes that back.
    pub(crate) fn declare_down(&self, down: bool) {
        match down {
            true => self.set_down(DownReason::Handle, Some("declared down")),
            false => self.set_up(DownReason::Handle),
        }
    }

    /// Sends it no calls for this long.
    pub(super) fn pause(&self, span: Duration) {
        let now = self.fleet.clock.now();
        if (self.fleet.detector).pause(&self.health, now + span, true, now) {
            self.on_health_event(HealthEvent::Paused);
        }
    }

    pub(crate) fn begin_slow_start(&self, period: Duration, uptime: Duration, now: Time) {
        self.slow_start.begin(period, uptime, now);
        self.fleet.note_slow_start(self.slow_start.warm_at());
    }

    /// After an outage, forgets the provider's latency and starts its slow start again.
    fn start_afresh(&self, now: Time) {
        self.begin_slow_start(self.slow_start.period(), Duration::ZERO, now);
        self.stats.reset();
    }

    pub(crate) fn on_passed_over(&self) {
        self.passed_over.fetch_add(1, Relaxed);
        self.measure(Reading::PassedOver);
    }

    /// Counts an attempt. The caller holds the service's lock, so a plain store will do.
    #[inline]
    pub(crate) fn on_sent(&self) {
        self.sent.store(self.sent.load(Relaxed) + 1, Relaxed);
        self.measure(Reading::Sent);
    }

    /// Takes a response that is not a plain success, or that answers a trial.
    #[cold]
    pub(super) fn on_response(&self, kind: &mut CallKind, verdict: &Verdict, first_byte: Duration) {
        let FleetContext {
            detector, clock, ..
        } = &*self.fleet;
        let event = detector.on_response(&self.health, kind, verdict, first_byte, clock.now());
        event
            .into_iter()
            .for_each(|event| self.on_health_event(event));
    }

    /// Gives an attempt's report to the statistics, the outlier detector and the metrics.
    /// `ended` is `None` if nothing needs times, and the clock was not read.
    #[inline]
    pub(super) fn on_report(
        &self,
        placement: &Placement,
        report: &CallReport,
        sent: Time,
        ended: Option<Time>,
    ) {
        self.ended.fetch_add(1, Release);
        if report.is_failure() {
            self.failed.fetch_add(1, Relaxed);
        }
        let FleetContext {
            detector,
            clock,
            latency,
            ..
        } = &*self.fleet;
        if let Some(now) = ended {
            if self.stats.on_report(latency, report, now) && self.fleet.sums_latency() {
                self.total_latency[0].fetch_add(report.first_byte_nanos / 1000, Relaxed);
                self.total_latency[1].fetch_add(1, Relaxed);
            }
            self.measure(Reading::Ended(report, now));
        }
        if let Some(event) = detector.on_report(&self.health, placement, report, sent, clock) {
            self.on_health_event(event);
        }
    }

    #[cold]
    fn on_health_event(&self, event: HealthEvent) {
        let (provider, now) = (&self.name, self.fleet.clock.now());
        let why = || {
            self.health
                .penalty(now)
                .map(|own| own.to_string())
                .unwrap_or_default()
        };
        match event {
            HealthEvent::Ejected => {
                self.measure(Reading::Ejected);
                event!(WARN, "provider ejected", provider = provider, why = why());
            }
            HealthEvent::Paused => {
                event!(INFO, "provider paused", provider = provider, why = why())
            }
            HealthEvent::Avoided | HealthEvent::Suspected => {
                event!(INFO, "provider avoided", provider = provider, why = why())
            }
            HealthEvent::Readmitted => {
                self.start_afresh(now);
                event!(INFO, "readmitted: its probe succeeded", provider = provider);
            }
            HealthEvent::Cleared | HealthEvent::Unsuspected => {
                event!(INFO, "provider back in use", provider = provider)
            }
            HealthEvent::TrialEnded => {}
        }
        if event.concerns_waiters() {
            self.fleet.wake_all();
        }
    }

    #[inline]
    fn measure(&self, reading: Reading<'_>) {
        if let Some(meter) = self.meter.get() {
            meter.note(reading);
        }
    }
}

impl fmt::Debug for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("State")
            .field("in_flight", &self.in_flight())
            .finish_non_exhaustive()
    }
}
