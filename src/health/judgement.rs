//! What one call's end does to its provider's evidence and penalties. It runs under the detector's lock.

use std::sync::atomic::Ordering::Relaxed;

use super::allowance::{RedirectAllowance, TrialAllowance};
use super::avoidance::KeyHash;
use super::breaker::{CallKind, Transition, Trigger};
use super::config::HealthConfig;
use super::evidence::{Evidence, FleetHistory, Sample, Symptom};
use super::provider::{ProviderHealth, Record};
use crate::report::{CallReport, Outcome};
use crate::time::{Clock, Time};

/// After this many good calls in a row, the fleet's or a provider's are no longer recorded, so that
/// a healthy fleet takes no lock.
const GOOD_CALLS_TO_FORGET: u32 = 256;
/// A good call empties a filter of failed keys that is over half full.
const MAX_KEY_BITS: u32 = 32;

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

#[derive(Debug, Default)]
pub(super) struct Fleet {
    /// By symptom.
    pub(super) history: [FleetHistory; 3],
    /// Those that were sent since a provider was last avoided, which was at `last_avoided`.
    pub(super) good_calls: u64,
    last_avoided: Time,
    pub(super) trials: TrialAllowance,
    pub(super) redirects: RedirectAllowance,
    /// How many more good calls are recorded, if no bad one comes.
    pub(super) calls_to_record: u32,
    /// Counts of the providers that are serving.
    pub(super) serving: usize,
    pub(super) ejected: usize,
    pub(super) avoided: usize,
    pub(super) max_ejected: usize,
    pub(super) paused_until: Time,
}

/// One provider, and the fleet that it is judged against.
pub(super) struct Judgement<'a> {
    pub(super) fleet: &'a mut Fleet,
    pub(super) health: &'a ProviderHealth,
    pub(super) record: &'a mut Record,
    pub(super) config: &'a HealthConfig,
}

impl Judgement<'_> {
    pub(super) fn on_report(
        &mut self,
        placement: &Placement,
        report: &CallReport,
        sent: Time,
        clock: &Clock,
    ) -> Option<HealthEvent> {
        let (circuit, kind) = (&self.health.circuit, placement.kind);
        let is_good = report.outcome == Some(Outcome::Success);
        let is_routine = is_good && kind == CallKind::Ordinary;
        // A routine call is spared the clock.
        let now = if is_routine { sent } else { clock.now() };
        self.add_evidence(placement, report.outcome, sent, now);
        self.charge_allowances(placement, report.outcome);
        match is_good {
            true => self.on_good_call(sent),
            false => {
                (self.fleet.calls_to_record, self.record.good_in_a_row) = (GOOD_CALLS_TO_FORGET, 0)
            }
        }
        let was_tried = kind != CallKind::Ordinary && self.health.pause.set_being_tried(false);
        let event = match (self.config.breaker)
            .and_then(|own| circuit.on_report(&own, kind, report, clock))
        {
            Some(Transition::Open(trigger)) => self.eject(trigger, clock.now()),
            Some(Transition::Close) => self.readmit(now),
            Some(Transition::FreeProbe) => Some(HealthEvent::TrialEnded),
            None => None,
        };
        let needs_review = !is_routine && !circuit.is_open();
        let reviewed = needs_review.then(|| self.review(kind, report.outcome, now));
        (event.max(reviewed.flatten())).max(was_tried.then_some(HealthEvent::TrialEnded))
    }

    fn charge_allowances(&mut self, placement: &Placement, outcome: Option<Outcome>) {
        let Fleet {
            trials, redirects, ..
        } = self.fleet;
        redirects.on_call(
            placement.is_repeat,
            outcome.is_some_and(Outcome::is_refusal),
        );
        trials.on_call();
        let is_trial = matches!(placement.kind, CallKind::Trial | CallKind::Probe);
        // The first few trials of a provider are earned by the good calls of others, and cost no more.
        let was_earned =
            placement.kind == CallKind::Trial && self.health.avoidance.was_trial_earned();
        if is_trial
            && !was_earned
            && outcome != Some(Outcome::Success)
            && !self.config.is_absolute()
        {
            trials.on_failed_trial();
        }
    }

    fn add_evidence(
        &mut self,
        placement: &Placement,
        outcome: Option<Outcome>,
        sent: Time,
        ended: Time,
    ) {
        let (history, avoidance) = (&mut self.fleet.history, &self.health.avoidance);
        let failed_key = (placement.key).filter(|_| outcome.is_some_and(Outcome::is_failure));
        let is_repeat =
            failed_key.is_some_and(|key| avoidance.add_failed_key(key)) || placement.is_repeat;
        // A provider with only good calls keeps no evidence, but its calls are its peers' evidence.
        let mut fresh = history.each_ref().map(Evidence::new);
        let evidence = match outcome {
            Some(Outcome::Success) => self.record.evidence.as_deref_mut().unwrap_or(&mut fresh),
            _ => self.record.evidence.get_or_insert_with(|| Box::new(fresh)),
        };
        for (index, symptom) in Symptom::ALL.into_iter().enumerate() {
            if let Some(is_bad) = symptom.is_shown_by(outcome) {
                let sample = match is_bad {
                    true => Sample::Bad { ended, is_repeat },
                    false => Sample::Good { sent },
                };
                evidence[index].add(&mut history[index], sample);
            }
        }
        if evidence[Symptom::Failures as usize].is_general() {
            avoidance.fail_all_keys();
        }
        if avoidance
            .symptom()
            .is_some_and(|own| evidence[own as usize].is_lasting())
        {
            avoidance.mark_lasting();
        }
    }

    fn on_good_call(&mut self, sent: Time) {
        let ProviderHealth {
            avoidance,
            circuit,
            pause,
            ..
        } = self.health;
        self.fleet.good_calls += u64::from(sent >= self.fleet.last_avoided);
        self.fleet.calls_to_record = self.fleet.calls_to_record.saturating_sub(1);
        pause.forget_refusals();
        // A slow call that was sent before its provider went bad says nothing of it now.
        if avoidance.symptom().is_some() || circuit.is_open() {
            return;
        }
        avoidance.forget_keys_over(MAX_KEY_BITS);
        if self.record.holds > 0 && self.suspicion(|_| true).is_none() {
            self.record.holds = 0;
        }
        self.record.good_in_a_row = self.record.good_in_a_row.saturating_add(1);
        if self.record.good_in_a_row == GOOD_CALLS_TO_FORGET {
            (self.record.evidence, self.record.holds) = (None, 0);
            avoidance.forget_keys_over(0);
        }
    }

    /// Begins, prolongs or ends the avoidance of a provider, after a trial or a call that was not good.
    fn review(
        &mut self,
        kind: CallKind,
        outcome: Option<Outcome>,
        now: Time,
    ) -> Option<HealthEvent> {
        let (avoidance, is_shown) = (&self.health.avoidance, |own: Symptom| {
            own.is_shown_by(outcome)
        });
        let has_passed =
            kind != CallKind::Ordinary && avoidance.symptom().and_then(is_shown) == Some(false);
        let cleared = has_passed.then(|| self.stop_avoiding()).flatten();
        let found = self.suspicion(|own| is_shown(own) == Some(true));
        let event = match found.filter(|&(symptom, _)| Some(symptom) > avoidance.symptom()) {
            Some((symptom, binds)) => {
                self.fleet.last_avoided = now;
                self.fleet.avoided +=
                    usize::from(avoidance.begin(symptom, binds) && self.is_serving());
                Some(if binds {
                    HealthEvent::Avoided
                } else {
                    HealthEvent::Suspected
                })
            }
            None if kind == CallKind::Trial && cleared.is_none() => {
                avoidance.is_binding().then_some(HealthEvent::TrialEnded)
            }
            None => return cleared,
        };
        self.hold(kind, outcome, now);
        event.max(cleared)
    }

    /// Schedules the next trial of a provider that is avoided, after a call that ended so.
    fn hold(&mut self, kind: CallKind, outcome: Option<Outcome>, now: Time) {
        let (avoidance, record) = (&self.health.avoidance, &mut *self.record);
        let shown = (avoidance.symptom()).filter(|own| own.is_shown_by(outcome) == Some(true));
        let mut is_alone = false;
        if let Some((symptom, evidence)) = shown.zip(record.evidence.as_ref()) {
            record.reason = evidence[symptom as usize].describe(symptom);
            is_alone = evidence[symptom as usize].follows_good_peer()
                || kind == CallKind::Trial && avoidance.was_trial_earned();
        }
        // In an outage the waits stay short, so that the whole fleet comes back together.
        record.holds = record.holds.saturating_add(is_alone.into()).max(1);
        avoidance.hold(record.holds - 1, self.fleet.good_calls, now);
    }

    /// The worst of the symptoms that pass `test` for which there is cause to avoid the provider, and
    /// whether that binds every strategy.
    fn suspicion(&self, test: impl Fn(Symptom) -> bool) -> Option<(Symptom, bool)> {
        // A lone provider has nobody to be judged against.
        let evidence = self
            .record
            .evidence
            .as_ref()
            .filter(|_| self.fleet.serving > 1)?;
        let is_suspect = |&own: &Symptom| {
            test(own) && evidence[own as usize].is_suspect(&self.fleet.history[own as usize])
        };
        let mut suspect = Symptom::ALL.into_iter().rev().filter(is_suspect);
        suspect.find_map(|symptom| Some((symptom, self.config.binds(symptom)?)))
    }

    fn eject(&mut self, trigger: Trigger, now: Time) -> Option<HealthEvent> {
        let index = Symptom::Failures as usize;
        let evidence = self.record.evidence.as_ref().map(|own| &own[index]);
        let reason = match trigger {
            Trigger::SlowCalls => "too many of its calls were slow".to_owned(),
            Trigger::Failures => evidence
                .filter(|own| {
                    self.config.is_absolute() || own.is_outlier(&self.fleet.history[index])
                })?
                .describe(Symptom::Failures),
        };
        if !self.is_serving() || self.fleet.ejected >= self.fleet.max_ejected {
            self.health.avoidance.fail_all_keys();
            return None;
        }
        self.health.circuit.open(&self.config.breaker?, now)?;
        self.record.reason = reason;
        self.fleet.ejected += 1;
        self.end_avoidance();
        Some(HealthEvent::Ejected)
    }

    pub(super) fn readmit(&mut self, now: Time) -> Option<HealthEvent> {
        let circuit = &self.health.circuit;
        (circuit.is_open() && circuit.close(now)).then_some(())?;
        self.fleet.trials = TrialAllowance::default();
        self.fleet.ejected = self.fleet.ejected.saturating_sub(self.is_serving().into());
        self.health.avoidance.forget_keys_over(0);
        (self.record.evidence.iter_mut().flat_map(|own| &mut **own)).for_each(Evidence::end_run);
        Some(HealthEvent::Readmitted)
    }

    /// One that has come back suggests that others have, so their trials need wait no longer.
    pub(super) fn stop_avoiding(&mut self) -> Option<HealthEvent> {
        self.end_avoidance()
            .inspect(|_| self.fleet.trials = TrialAllowance::default())
    }

    fn end_avoidance(&mut self) -> Option<HealthEvent> {
        let event = match self.health.avoidance.is_binding() {
            true => HealthEvent::Cleared,
            false => HealthEvent::Unsuspected,
        };
        self.health.avoidance.end().then_some(())?;
        self.fleet.avoided = self.fleet.avoided.saturating_sub(self.is_serving().into());
        Some(event)
    }

    fn is_serving(&self) -> bool {
        self.health.circuit.is_serving.load(Relaxed)
    }
}
