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

use super::avoidance::KeyHash;
use super::breaker::{Breaker, CallKind, Transition, Trigger};
use super::evidence::{Evidence, FleetHistory, Symptom};
use super::provider::{ProviderHealth, Record};
use crate::error::{ConfigError, ensure_ratio};
use crate::report::{CallReport, Outcome};
use crate::sync::{Lock, Mutex};
use crate::time::{Clock, Time, nanos};
use crate::verdict::Verdict;

/// After this many good calls in a row, the fleet's or a provider's are no longer recorded, so that
/// a healthy fleet takes no lock.
const GOOD_CALLS_TO_FORGET: u32 = 256;
/// The shortest run of bad calls for which a provider is avoided.
const RUN_TO_AVOID: u32 = 3;
/// A good call empties a filter of failed keys that is over half full.
const MAX_KEY_BITS: u32 = 32;
/// Above this usual rate of refusals, the fleet as a whole is full.
const FULL_FLEET: f32 = 0.1;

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
    fn binds(&self, symptom: Symptom) -> Option<bool> {
        let binds = match symptom {
            Symptom::ClientErrors => false,
            Symptom::Refusals => self.breaker.is_some(),
            Symptom::Failures => self.breaker.is_some() && !self.is_absolute(),
        };
        (binds || self.has_strict_strategy).then_some(binds)
    }
}

/// What the detector knows of an attempt besides its report.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Placement {
    pub(crate) kind: CallKind,
    /// The hash of its key, if that chose the provider.
    pub(crate) key: Option<KeyHash>,
    /// Whether an earlier attempt of its call reached a provider.
    pub(crate) is_repeat: bool,
}

/// What a report changed, from the least news to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum HealthEvent {
    /// An avoidance that binds only the default strategy has ended, or begun.
    Unsuspected,
    Suspected,
    /// A trial or a probe has ended, so waiting calls should look again.
    TrialEnded,
    Avoided,
    Paused,
    Cleared,
    Readmitted,
    Ejected,
}

impl HealthEvent {
    /// Whether a waiting call may now have somewhere to go, or a sooner time to wait for.
    pub(crate) fn concerns_waiters(self) -> bool {
        !matches!(self, Self::Suspected | Self::Unsuspected)
    }
}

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
    fleet: Mutex<Fleet>,
}

#[derive(Debug, Default)]
struct Fleet {
    /// By symptom.
    history: [FleetHistory; 3],
    good_in_a_row: u32,
    /// Counts of the providers that are serving.
    serving: usize,
    ejected: usize,
    avoided: usize,
    max_ejected: usize,
    paused_until: Time,
}

impl OutlierDetector {
    /// Whether any provider is ejected, paused or avoided.
    #[inline]
    pub(crate) fn has_penalties(&self, now: Time) -> bool {
        now.as_nanos() < self.penalties_until.load(Relaxed)
    }

    #[inline]
    pub(crate) fn good_calls(&self) -> u64 {
        self.good_calls.load(Relaxed)
    }

    /// Whether refusals are common even on the providers that serve.
    pub(crate) fn is_fleet_refusing(&self) -> bool {
        self.fleet.locked().history[Symptom::Refusals as usize].usual_rate() > FULL_FLEET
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
                    avoidance.begin(symptom, binds);
                    fleet.avoided += 1;
                }
                _ => _ = avoidance.end(),
            }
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
        let fleet = &mut *self.fleet.locked();
        let readmitted = self.readmit(fleet, health, &mut health.record.locked(), now);
        let event = readmitted.max(self.stop_avoiding(fleet, health));
        event.or(was_tried.then_some(HealthEvent::Cleared))
    }

    #[inline]
    pub(crate) fn on_report(
        &self,
        health: &ProviderHealth,
        placement: &Placement,
        report: &CallReport,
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
            false => self.judge(health, placement, report, clock),
        }
    }

    fn judge(
        &self,
        health: &ProviderHealth,
        placement: &Placement,
        report: &CallReport,
        clock: &Clock,
    ) -> Option<HealthEvent> {
        let (config, kind) = (self.config.load(), placement.kind);
        let transition =
            (config.breaker).and_then(|own| health.circuit.on_report(&own, kind, report, clock));
        let (fleet, record) = (&mut *self.fleet.locked(), &mut *health.record.locked());
        self.record(fleet, health, record, placement, report.outcome, &config);
        let was_trial = kind != CallKind::Ordinary && health.pause.set_being_tried(false);
        let event = match transition {
            Some(Transition::Open(trigger)) => {
                self.eject(fleet, health, record, trigger, &config, clock.now())
            }
            Some(Transition::Close) => self.readmit(fleet, health, record, clock.now()),
            Some(Transition::FreeProbe) => Some(HealthEvent::TrialEnded),
            None => was_trial.then_some(HealthEvent::TrialEnded),
        };
        let is_settled = kind == CallKind::Ordinary && report.outcome == Some(Outcome::Success);
        if is_settled || health.circuit.is_open() {
            return event;
        }
        event.max(self.review(
            fleet,
            health,
            record,
            (kind, report.outcome),
            &config,
            clock.now(),
        ))
    }

    /// Adds a call to the fleet's history and to the provider's evidence.
    fn record(
        &self,
        fleet: &mut Fleet,
        health: &ProviderHealth,
        record: &mut Record,
        placement: &Placement,
        outcome: Option<Outcome>,
        config: &HealthConfig,
    ) {
        let is_good = outcome == Some(Outcome::Success);
        let failed_key = (placement.key).filter(|_| outcome.is_some_and(Outcome::is_failure));
        let is_repeat = failed_key.is_some_and(|key| health.avoidance.add_failed_key(key))
            || placement.is_repeat;
        let mut passing = fleet.history.each_ref().map(Evidence::new);
        let evidence = match is_good {
            true => record.evidence.as_deref_mut().unwrap_or(&mut passing),
            false => record.evidence.get_or_insert_with(|| Box::new(passing)),
        };
        for (index, symptom) in Symptom::ALL.into_iter().enumerate() {
            if let Some(is_bad) = symptom.is_shown_by(outcome) {
                evidence[index].add(&mut fleet.history[index], is_bad, is_repeat);
            }
        }
        if !is_good {
            if evidence[Symptom::Failures as usize].is_general() {
                health.avoidance.fail_all_keys();
            }
            (fleet.good_in_a_row, record.good_in_a_row) = (0, 0);
        } else {
            self.good_calls.store(self.good_calls() + 1, Relaxed);
            fleet.good_in_a_row = fleet.good_in_a_row.saturating_add(1);
            record.good_in_a_row = record.good_in_a_row.saturating_add(1);
            health.avoidance.forget_keys_over(MAX_KEY_BITS);
            health.pause.forget_refusals();
            // A slow call that was sent before its provider went bad says nothing of it now.
            let is_in_use = health.avoidance.symptom().is_none() && !health.circuit.is_open();
            if record.holds > 0 && is_in_use && suspicion(fleet, record, config, |_| true).is_none()
            {
                record.holds = 0;
            }
        }
        if record.good_in_a_row == GOOD_CALLS_TO_FORGET {
            record.evidence = None;
            health.avoidance.forget_keys_over(0);
        }
        // Every thread reads these on every call, so they are written only when they change.
        for (flag, is_set) in [
            (
                &self.is_recording,
                fleet.good_in_a_row < GOOD_CALLS_TO_FORGET,
            ),
            (&health.has_evidence, record.evidence.is_some()),
        ] {
            if flag.load(Relaxed) != is_set {
                flag.store(is_set, Relaxed);
            }
        }
    }

    /// Begins, prolongs or ends the avoidance of a provider, after a trial or a call that was not good.
    fn review(
        &self,
        fleet: &mut Fleet,
        health: &ProviderHealth,
        record: &mut Record,
        (kind, outcome): (CallKind, Option<Outcome>),
        config: &HealthConfig,
        now: Time,
    ) -> Option<HealthEvent> {
        let (avoidance, mut event) = (&health.avoidance, None);
        let is_shown = |symptom: Symptom| symptom.is_shown_by(outcome);
        if kind != CallKind::Ordinary && avoidance.symptom().and_then(is_shown) == Some(false) {
            event = self.stop_avoiding(fleet, health);
        }
        let earlier = avoidance.symptom();
        let found = suspicion(fleet, record, config, |own| is_shown(own) == Some(true));
        let worse = found.filter(|&(symptom, _)| Some(symptom) > earlier);
        let Some(symptom) = (worse.map(|(symptom, _)| symptom)).or(earlier) else {
            return event;
        };
        let evidence = record.evidence.as_ref()?[symptom as usize];
        if let Some((symptom, binds)) = worse {
            let is_counted =
                avoidance.begin(symptom, binds) && health.circuit.is_serving.load(Relaxed);
            fleet.avoided += usize::from(is_counted);
            self.publish(fleet);
        } else if kind != CallKind::Trial {
            return event;
        }
        let is_bad = is_shown(symptom) == Some(true);
        if is_bad {
            record.reason = evidence.describe(symptom);
        }
        // In an outage the waits stay short, so that the whole fleet comes back together.
        let is_alone = is_bad && evidence.follows_good_peer();
        record.holds = record
            .holds
            .saturating_add((is_alone || record.holds == 0).into());
        avoidance.hold(record.holds - 1, self.good_calls(), now);
        event.max(match (worse.is_some(), avoidance.is_binding()) {
            (true, true) => Some(HealthEvent::Avoided),
            (true, false) => Some(HealthEvent::Suspected),
            (false, is_binding) => is_binding.then_some(HealthEvent::TrialEnded),
        })
    }

    fn eject(
        &self,
        fleet: &mut Fleet,
        health: &ProviderHealth,
        record: &mut Record,
        trigger: Trigger,
        config: &HealthConfig,
        now: Time,
    ) -> Option<HealthEvent> {
        let index = Symptom::Failures as usize;
        let evidence = record.evidence.as_ref().map(|own| own[index]);
        let reason = match trigger {
            Trigger::SlowCalls => "too many of its calls were slow".to_owned(),
            Trigger::Failures => evidence
                .filter(|own| config.is_absolute() || own.is_outlier(&fleet.history[index]))?
                .describe(Symptom::Failures),
        };
        if !health.circuit.is_serving.load(Relaxed) || fleet.ejected >= fleet.max_ejected {
            health.avoidance.fail_all_keys();
            return None;
        }
        health.circuit.open(&config.breaker?, now)?;
        (record.reason, fleet.ejected) = (reason, fleet.ejected + 1);
        self.stop_avoiding(fleet, health);
        Some(HealthEvent::Ejected)
    }

    fn readmit(
        &self,
        fleet: &mut Fleet,
        health: &ProviderHealth,
        record: &mut Record,
        now: Time,
    ) -> Option<HealthEvent> {
        (health.circuit.is_open() && health.circuit.close(now)).then_some(())?;
        let is_serving = health.circuit.is_serving.load(Relaxed);
        fleet.ejected = fleet.ejected.saturating_sub(is_serving.into());
        self.publish(fleet);
        health.avoidance.forget_keys_over(0);
        (record.evidence.iter_mut().flat_map(|own| &mut **own)).for_each(Evidence::end_run);
        Some(HealthEvent::Readmitted)
    }

    fn stop_avoiding(&self, fleet: &mut Fleet, health: &ProviderHealth) -> Option<HealthEvent> {
        let event = match health.avoidance.is_binding() {
            true => HealthEvent::Cleared,
            false => HealthEvent::Unsuspected,
        };
        let was_avoided = health.avoidance.end();
        let was_counted = was_avoided && health.circuit.is_serving.load(Relaxed);
        fleet.avoided = fleet.avoided.saturating_sub(was_counted.into());
        self.publish(fleet);
        was_avoided.then_some(event)
    }

    fn publish(&self, fleet: &Fleet) {
        let until = match fleet.ejected + fleet.avoided {
            0 => fleet.paused_until,
            _ => Time::NEVER,
        };
        self.penalties_until.store(until.as_nanos(), Relaxed);
    }
}

/// The worst of the symptoms that pass `test` for which there is cause to avoid a provider, and
/// whether that binds every strategy.
fn suspicion(
    fleet: &Fleet,
    record: &Record,
    config: &HealthConfig,
    test: impl Fn(Symptom) -> bool,
) -> Option<(Symptom, bool)> {
    // A lone provider has nobody to be judged against.
    let evidence = record.evidence.as_ref().filter(|_| fleet.serving > 1)?;
    let is_suspect = |&symptom: &Symptom| {
        let index = symptom as usize;
        test(symptom) && evidence[index].is_suspect(&fleet.history[index], RUN_TO_AVOID)
    };
    let mut suspect = Symptom::ALL.into_iter().rev().filter(is_suspect);
    suspect.find_map(|symptom| Some((symptom, config.binds(symptom)?)))
}
