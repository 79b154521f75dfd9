//! Whether one provider's calls go worse than its peers' by more than chance would give.
//!
//! There are two likelihood-ratio tests. A run of bad calls gets the G-test, against the peers' calls
//! that ended during it. A raised rate gets Page's CUSUM, against the peers' rate at each call. Either
//! way, an outage or a burst of bad requests weighs on both sides. This is plain data: it reads no clock.

use crate::report::Outcome;
use crate::time::Time;

/// How many of the peers' calls are set beside each of a provider's own, at most.
const PEER_CALLS: u32 = u32::BITS;
/// How many of a provider's calls in a row count with no peer's call between them.
const MAX_UNMATCHED: u32 = 2;
/// About how many good calls the fleet's mean run spans, and the most that one run adds to it.
const RUN_MEMORY: f32 = 64.0;
const LONGEST_MEAN_RUN: u32 = 16;

/// Runs: the shortest that is suspect; one that is no passing fault; one of different requests that is
/// not about any of them; and one that is suspect whatever the fleet's rate.
const SHORTEST_SUSPECT_RUN: u32 = 3;
const LASTING_RUN: u32 = 8;
const GENERAL_RUN: u32 = 16;
const ALWAYS_SUSPECT_RUN: u32 = 32;

/// The chance of a run at the fleet's usual rate, below which a provider is avoided or ejected.
const RUN_CHANCE_TO_AVOID: f32 = 1e-3;
const RUN_CHANCE_TO_EJECT: f32 = 1e-8;
/// Log-likelihood ratios. A run of five beside 24 good calls of the peers comes to 13.
const RUN_SCORE_TO_EJECT: f32 = 13.0;
const RATE_SCORE_TO_AVOID: f32 = 7.0;
const RATE_SCORE_TO_EJECT: f32 = 20.0;
const MAX_RATE_SCORE: f32 = 22.0;
/// The rise in the rate that the CUSUM looks for, in standard deviations of one call.
const RISE: f32 = 0.75;

/// A way in which calls go badly, from the mildest to the worst. Each is judged by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Symptom {
    /// The caller's faults, and calls given up with no answer.
    ClientErrors,
    Refusals,
    Failures,
}

impl Symptom {
    pub(super) const ALL: [Self; 3] = [Self::ClientErrors, Self::Refusals, Self::Failures];

    /// Whether a call that ended so shows this symptom. `None` if it says nothing either way.
    pub(super) fn is_shown_by(self, outcome: Option<Outcome>) -> Option<bool> {
        match (self, outcome) {
            (_, Some(Outcome::Unprocessed)) => None,
            (_, Some(Outcome::Success)) => Some(false),
            (Self::ClientErrors, None | Some(Outcome::CallerFault)) => Some(true),
            (Self::ClientErrors, _) | (_, None) => None,
            (Self::Refusals, Some(own)) => (!own.is_failure()).then_some(own.is_refusal()),
            (Self::Failures, Some(own)) => (!own.is_refusal()).then_some(own.is_failure()),
        }
    }

    fn verb(self) -> &'static str {
        match self {
            Self::ClientErrors => "were rejected or given up on",
            Self::Refusals => "were refused",
            Self::Failures => "failed",
        }
    }
}

/// The whole fleet's latest calls, for one symptom.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct FleetHistory {
    /// A bit for each bad call, the newest lowest.
    bits: u64,
    count: u32,
    /// How many bad calls come before a good one on the same provider. A provider that has no good
    /// calls adds nothing, so this is what the requests themselves account for.
    mean_run: f32,
    /// The latest time at which a good call was sent. A slow one can end long after an outage began.
    last_good_sent: Time,
}

impl FleetHistory {
    /// The share of bad calls on the providers that also have good ones.
    pub(super) fn usual_rate(&self) -> f32 {
        self.mean_run / (1.0 + self.mean_run)
    }

    fn chance_of(&self, run: f32) -> f32 {
        self.usual_rate().powf(run)
    }
}

/// One call, for one symptom.
#[derive(Clone, Copy)]
pub(super) enum Sample {
    Good {
        sent: Time,
    },
    /// One that `is_repeat` is of a request that has failed before, and so is no new evidence.
    Bad {
        ended: Time,
        is_repeat: bool,
    },
}

/// One provider's calls beside its peers', for one symptom.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Evidence {
    run: Run,
    /// The CUSUM's statistic.
    rate_score: f32,
    /// A bit for each of its own latest calls that was bad, and of its peers'.
    own_bits: u32,
    peer_bits: u32,
    /// The fleet's count after its last call.
    fleet_count: u32,
    /// How many calls it has had since a peer's last.
    unmatched: u32,
    follows_good_peer: bool,
    last_was_repeat: bool,
}

/// A provider's bad calls in a row.
#[derive(Clone, Copy, Debug, Default)]
struct Run {
    length: u32,
    /// How many were of different requests.
    distinct: u32,
    began: Time,
    /// Those that count as evidence, and the peers' calls beside them.
    own: Counts,
    peers: Counts,
}

impl Evidence {
    pub(super) fn new(fleet: &FleetHistory) -> Self {
        Self {
            fleet_count: fleet.count,
            ..Self::default()
        }
    }

    /// Adds a call, here and to the fleet's history.
    pub(super) fn add(&mut self, fleet: &mut FleetHistory, sample: Sample) {
        // Calls made in an outage would count against whoever is last to be tried after it. The peers'
        // earlier calls decide that, since choosing by the ones that are added would flatter them.
        let is_outage = (self.peer_bits as u8).count_ones() > u8::BITS / 2;
        let peers = self.take_peers(fleet);
        self.last_was_repeat = matches!(
            sample,
            Sample::Bad {
                is_repeat: true,
                ..
            }
        );
        let counts = !self.last_was_repeat && self.unmatched <= MAX_UNMATCHED;
        let is_bad = matches!(sample, Sample::Bad { .. });
        if counts {
            self.add_to_rate_score(is_bad);
        }
        match sample {
            Sample::Bad { ended, is_repeat } => {
                self.run.add(
                    ended,
                    is_repeat,
                    Some(peers).filter(|_| counts && !is_outage),
                );
            }
            Sample::Good { sent } => {
                let run = self.run.length.min(LONGEST_MEAN_RUN) as f32;
                // Rounding down to zero keeps the slow arithmetic of subnormal numbers away.
                fleet.mean_run =
                    (fleet.mean_run + (run - fleet.mean_run) / RUN_MEMORY - 1e-6).max(0.0);
                fleet.last_good_sent = fleet.last_good_sent.max(sent);
                self.end_run();
            }
        }
        self.follows_good_peer =
            peers.calls > 0.0 && self.peer_bits & 1 == 0 && fleet.last_good_sent >= self.run.began;
        self.own_bits = self.own_bits << 1 | u32::from(is_bad);
        fleet.bits = fleet.bits << 1 | u64::from(is_bad);
        fleet.count = fleet.count.wrapping_add(1);
        self.fleet_count = fleet.count;
    }

    /// The peers' latest calls since its own last one.
    fn take_peers(&mut self, fleet: &FleetHistory) -> Counts {
        let calls = fleet.count.wrapping_sub(self.fleet_count).min(PEER_CALLS);
        let bits = fleet.bits & ((1 << calls) - 1);
        self.peer_bits = (u64::from(self.peer_bits) << calls | bits) as u32;
        self.unmatched = if calls > 0 {
            0
        } else {
            self.unmatched.saturating_add(1)
        };
        Counts {
            bad: bits.count_ones() as f32,
            calls: calls as f32,
        }
    }

    fn add_to_rate_score(&mut self, is_bad: bool) {
        if !is_bad && self.rate_score == 0.0 {
            return;
        }
        // The last eight show a change sooner. The halves keep the rate off 0 and 1.
        let lately = (self.peer_bits as u8).count_ones() as f32 / (u8::BITS as f32 + 0.5);
        let usual =
            lately.max((self.peer_bits.count_ones() as f32 + 0.5) / (PEER_CALLS as f32 + 1.0));
        let raised = (usual + RISE * (usual * (1.0 - usual)).sqrt()).min((1.0 + usual) / 2.0);
        let ratio = if is_bad {
            raised / usual
        } else {
            (1.0 - raised) / (1.0 - usual)
        };
        self.rate_score = (self.rate_score + ratio.ln()).clamp(0.0, MAX_RATE_SCORE);
    }

    pub(super) fn end_run(&mut self) {
        self.run = Run::default();
    }

    pub(super) fn is_lasting(&self) -> bool {
        self.run.length >= LASTING_RUN
    }

    /// Whether its run is of so many different requests that it is not about any one of them.
    pub(super) fn is_general(&self) -> bool {
        self.run.distinct >= GENERAL_RUN
    }

    /// Whether its last call came straight after a peer's good one, and the fleet has had a good call
    /// that was sent since its run began.
    pub(super) fn follows_good_peer(&self) -> bool {
        self.follows_good_peer
    }

    /// Whether there is cause to avoid it. A run needs no word from its peers, which may be idle.
    pub(super) fn is_suspect(&self, fleet: &FleetHistory) -> bool {
        let run = self.run.length;
        let is_unusual =
            fleet.chance_of(run as f32) <= RUN_CHANCE_TO_AVOID || run >= ALWAYS_SUSPECT_RUN;
        (run >= SHORTEST_SUSPECT_RUN && is_unusual) || self.rate_score >= RATE_SCORE_TO_AVOID
    }

    /// Whether it has been shown to do badly while its peers do well.
    pub(super) fn is_outlier(&self, fleet: &FleetHistory) -> bool {
        let by_run = self.run.score() >= RUN_SCORE_TO_EJECT
            && fleet.chance_of(self.run.own.bad) <= RUN_CHANCE_TO_EJECT;
        !self.last_was_repeat
            && self.follows_good_peer
            && (by_run || self.rate_score >= RATE_SCORE_TO_EJECT)
    }

    pub(super) fn describe(&self, symptom: Symptom) -> String {
        let (verb, [own, peers]) = (
            symptom.verb(),
            [self.own_bits, self.peer_bits].map(u32::count_ones),
        );
        match self.run.length {
            run if run >= SHORTEST_SUSPECT_RUN => format!("its last {run} calls {verb}"),
            _ => format!(
                "{own} of its last {PEER_CALLS} calls {verb}, against {peers} of the others'"
            ),
        }
    }
}

impl Run {
    /// `peers` is `None` if the call is no evidence.
    fn add(&mut self, ended: Time, is_repeat: bool, peers: Option<Counts>) {
        if let Some(peers) = peers {
            self.own = self.own.plus(Counts {
                bad: 1.0,
                calls: 1.0,
            });
            // What came before a run began says nothing of the requests in it.
            if self.length > 0 {
                self.peers = self.peers.plus(peers);
            }
        }
        if self.length == 0 {
            self.began = ended;
        }
        self.length = self.length.saturating_add(1);
        self.distinct = self.distinct.saturating_add((!is_repeat).into());
    }

    /// How much likelier two rates are than one, as a logarithm.
    fn score(&self) -> f32 {
        self.peers.fit() - self.own.plus(self.peers).fit()
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Counts {
    bad: f32,
    calls: f32,
}

impl Counts {
    fn plus(self, more: Self) -> Self {
        Self {
            bad: self.bad + more.bad,
            calls: self.calls + more.calls,
        }
    }

    /// The log-likelihood of these counts at their own rate.
    fn fit(self) -> f32 {
        let term = |count: f32| {
            if count > 0.0 {
                count * (count / self.calls).ln()
            } else {
                0.0
            }
        };
        term(self.bad) + term(self.calls - self.bad)
    }
}
