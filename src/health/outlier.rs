//! Outlier detection: each provider is judged against the fleet, in two steps.
//!
//! A run of bad calls, or a rate well above the others', has it avoided. That is cheap to get wrong,
//! since a trial call soon follows. It is ejected only when its breaker would open and the evidence
//! shows that it fails while its peers do not, and only while no more than a share of the fleet is.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use arc_swap::ArcSwap;

use super::allowance::TrialAllowance;
use super::avoidance::Progress;
use super::breaker::CallKind;
use super::config::HealthConfig;
use super::evidence::Symptom;
use super::judgement::{Fleet, HealthEvent, Judgement, Placement};
use super::provider::ProviderHealth;
use crate::report::{CallReport, Outcome};
use crate::sync::{Lock, Mutex};
use crate::time::{Clock, Time, nanos};
use crate::verdict::Verdict;

/// Above this usual rate of refusals, the fleet as a whole is full.
const FULL_FLEET: f32 = 0.1;

/// Judges the providers of one cluster.
#[derive(Debug, Default)]
pub(crate) struct OutlierDetector {
    config: ArcSwap<HealthConfig>,
    /// A copy of the breaker's threshold in nanoseconds, so that a good call reads nothing else.
    slow_after: AtomicU64,
    /// Whether the fleet has lately had a bad call.
    is_recording: AtomicBool,
    /// Until when some provider has a penalty.
    penalties_until: AtomicU64,
    /// The good calls that were recorded.
    good_calls: AtomicU64,
    trials_are_spent: AtomicBool,
    fleet: Mutex<Fleet>,
}

impl OutlierDetector {
    /// Whether any provider is ejected, paused or avoided.
    #[inline]
    pub(crate) fn has_penalties(&self, now: Time) -> bool {
        now.as_nanos() < self.penalties_until.load(Relaxed)
    }

    #[inline]
    pub(crate) fn progress(&self, now: Time) -> Progress {
        Progress {
            good_calls: self.good_calls.load(Relaxed),
            trial_time: if self.trials_are_spent.load(Relaxed) {
                Time::ZERO
            } else {
                now
            },
        }
    }

    /// Has a call try a provider at once, on news that it has come back.
    pub(crate) fn on_back_up(&self, health: &ProviderHealth, now: Time) {
        health.on_back_up(now);
        if health.circuit.is_open() {
            self.under_lock(health, |own| own.fleet.trials = TrialAllowance::default());
        }
    }

    /// Whether refusals are common even on the providers that serve, or moving calls on does not help.
    pub(crate) fn is_fleet_refusing(&self) -> bool {
        let fleet = self.fleet.locked();
        fleet.history[Symptom::Refusals as usize].usual_rate() > FULL_FLEET
            || fleet.redirects.is_spent()
    }

    /// Takes new settings and a new fleet, and lifts the penalties that those do not allow.
    /// Only the `serving` providers count towards the cap.
    pub(crate) fn configure<'a>(
        &self,
        config: HealthConfig,
        retired: impl Iterator<Item = &'a ProviderHealth>,
        serving: &[&ProviderHealth],
        now: Time,
    ) {
        let mut fleet = self.fleet.locked();
        self.config.store(Arc::new(config));
        (self.slow_after).store(config.slow_after().map_or(u64::MAX, nanos), Relaxed);
        retired.for_each(|health| health.circuit.is_serving.store(false, Relaxed));
        let share = config.breaker.map_or(0.0, |_| config.max_ejected);
        // The nudge keeps 0.29 × 100 from rounding down to 28.
        fleet.max_ejected = (serving.len() as f64 * share + 1e-9) as usize;
        (fleet.serving, fleet.ejected, fleet.avoided) = (serving.len(), 0, 0);
        for ProviderHealth {
            circuit, avoidance, ..
        } in serving
        {
            circuit.is_serving.store(true, Relaxed);
            if circuit.is_open() && fleet.ejected < fleet.max_ejected {
                fleet.ejected += 1;
            } else if circuit.is_open() {
                circuit.close(now);
            }
            match (avoidance.symptom()).and_then(|own| Some((own, config.binds(own)?))) {
                Some((symptom, binds)) if serving.len() > 1 => {
                    if binds != avoidance.is_binding() {
                        avoidance.begin(symptom, binds);
                    }
                    fleet.avoided += 1;
                }
                _ => _ = avoidance.end(),
            }
        }
        if config.is_absolute() {
            fleet.trials = TrialAllowance::default();
        }
        self.publish(&fleet);
    }

    /// Pauses a provider. If `is_firm`, no call tries it meanwhile. Returns whether that is news.
    pub(crate) fn pause(
        &self,
        health: &ProviderHealth,
        until: Time,
        is_firm: bool,
        now: Time,
    ) -> bool {
        if is_firm {
            health.pause.hold(until);
        }
        let mut fleet = self.fleet.locked();
        fleet.paused_until = fleet.paused_until.max(until);
        self.publish(&fleet);
        health.pause.extend(until, now)
    }

    /// Takes what a response's head says, since its body may stream for hours: a pause, or that a
    /// provider with a penalty is well. A trial that is settled so goes on as an ordinary call.
    #[cold]
    pub(crate) fn on_response(
        &self,
        health: &ProviderHealth,
        kind: &mut CallKind,
        verdict: &Verdict,
        first_byte: Duration,
        now: Time,
    ) -> Option<HealthEvent> {
        let (is_trial, pause) = (*kind != CallKind::Ordinary, verdict.pause());
        let is_new_pause = pause.is_some_and(|span| self.pause(health, now + span, false, now));
        if is_new_pause || is_trial && (pause.is_some() || verdict.outcome.is_refusal()) {
            health.pause.count_refusal();
        }
        let was_tried = is_trial && health.pause.set_being_tried(false);
        let is_good = verdict.outcome == Outcome::Success
            && nanos(first_byte) <= self.slow_after.load(Relaxed);
        if !(is_trial && is_good) {
            let ended = was_tried.then_some(HealthEvent::TrialEnded);
            return is_new_pause.then_some(HealthEvent::Paused).or(ended);
        }
        *kind = CallKind::Ordinary;
        if was_tried {
            health.pause.end();
        }
        let event = self.under_lock(health, |own| own.readmit(now).max(own.stop_avoiding()));
        event.or(was_tried.then_some(HealthEvent::Cleared))
    }

    #[inline]
    pub(crate) fn on_report(
        &self,
        health: &ProviderHealth,
        placement: &Placement,
        report: &CallReport,
        sent: Time,
        clock: &Clock,
    ) -> Option<HealthEvent> {
        let changes_nothing = placement.kind == CallKind::Ordinary
            && report.outcome == Some(Outcome::Success)
            && report.first_byte_nanos <= self.slow_after.load(Relaxed)
            && !self.is_recording.load(Relaxed)
            && !health.has_evidence.load(Relaxed)
            && health.circuit.has_only_successes();
        match changes_nothing {
            true => None,
            false => self.judge(health, placement, report, sent, clock),
        }
    }

    fn judge(
        &self,
        health: &ProviderHealth,
        placement: &Placement,
        report: &CallReport,
        sent: Time,
        clock: &Clock,
    ) -> Option<HealthEvent> {
        self.under_lock(health, |judgement| {
            judgement.on_report(placement, report, sent, clock)
        })
    }

    fn under_lock<T>(
        &self,
        health: &ProviderHealth,
        judge: impl FnOnce(&mut Judgement<'_>) -> T,
    ) -> T {
        let (fleet, record) = (&mut *self.fleet.locked(), &mut *health.record.locked());
        let config = &self.config.load();
        let result = judge(&mut Judgement {
            fleet,
            health,
            record,
            config,
        });
        store_if_changed(&health.has_evidence, record.evidence.is_some());
        self.publish(fleet);
        result
    }

    /// Copies out what calls read without the lock.
    fn publish(&self, fleet: &Fleet) {
        let until = match fleet.ejected + fleet.avoided {
            0 => fleet.paused_until,
            _ => Time::NEVER,
        };
        self.penalties_until.store(until.as_nanos(), Relaxed);
        self.good_calls.store(fleet.good_calls, Relaxed);
        store_if_changed(&self.trials_are_spent, fleet.trials.is_spent());
        store_if_changed(
            &self.is_recording,
            fleet.calls_to_record > 0 || fleet.trials.is_spent(),
        );
    }
}

/// Every thread reads these flags on every call.
fn store_if_changed(flag: &AtomicBool, is_set: bool) {
    if flag.load(Relaxed) != is_set {
        flag.store(is_set, Relaxed);
    }
}
