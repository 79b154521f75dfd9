//! Whether one provider's calls go worse than its peers' by more than chance would give.
//!
//! The test is the likelihood-ratio test (G-test) on a two-by-two table: its own calls and its peers',
//! good and bad. Only the peers' calls that ended just before each of its own count, so an outage or a
//! burst of bad requests weighs on both sides. This is plain data: it reads no clock.

use crate::report::Outcome;

/// How many of the peers' calls are set beside each of a provider's own, at most.
const PEER_CALLS: u32 = 32;
/// About how many of a provider's own calls its window spans.
const WINDOW: f32 = 128.0;
/// About how many good calls the fleet's mean run spans, and the most that one run adds to it.
const RUN_MEMORY: f32 = 64.0;
const LONGEST_MEAN_RUN: u32 = 16;
/// A shorter run is never suspect.
const SHORTEST_SUSPECT_RUN: u32 = 3;
/// A run this long is suspect whatever the fleet's rate.
const ALWAYS_SUSPECT: u32 = 32;
const GENERAL_RUN: f32 = 16.0;

/// The chance of a run at the fleet's usual rate, below which a provider is avoided or ejected.
const RUN_CHANCE_TO_AVOID: f32 = 1e-3;
const RUN_CHANCE_TO_EJECT: f32 = 1e-8;
/// Log-likelihood ratios. Five bad calls beside 24 good ones of its peers come to 13.
const WINDOW_SCORE_TO_AVOID: f32 = 7.0;
const WINDOW_SCORE_TO_EJECT: f32 = 24.0;
const RUN_SCORE_TO_EJECT: f32 = 13.0;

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
            (Self::Failures, Some(own)) => Some(own.is_failure()),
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
}

impl FleetHistory {
    /// The share of bad calls on the providers that also have good ones.
    pub(super) fn usual_rate(&self) -> f32 {
        self.mean_run / (1.0 + self.mean_run)
    }
}

/// One provider's calls beside its peers', for one symptom.
#[derive(Clone, Copy, Debug)]
pub(super) struct Evidence {
    /// Its bad calls in a row.
    run: u32,
    over_run: Table,
    over_window: Table,
    /// The fleet's count after its last call.
    fleet_count: u32,
    /// Whether the call that ended just before its last one was a peer's, and good.
    follows_good_peer: bool,
    last_was_new: bool,
}

impl Evidence {
    pub(super) fn new(fleet: &FleetHistory) -> Self {
        Self {
            run: 0,
            over_run: Table::default(),
            over_window: Table::default(),
            fleet_count: fleet.count,
            follows_good_peer: false,
            last_was_new: false,
        }
    }

    /// Adds a call, here and to the fleet's history. A bad one that `is_repeat` is of a request that
    /// has failed before, and so is no new evidence.
    pub(super) fn add(&mut self, fleet: &mut FleetHistory, is_bad: bool, is_repeat: bool) {
        let peer_calls = fleet.count.wrapping_sub(self.fleet_count).min(PEER_CALLS);
        let peer_bad = (fleet.bits & ((1 << peer_calls) - 1)).count_ones();
        let (own, peers) = (
            Counts::of(is_bad.into(), 1),
            Counts::of(peer_bad, peer_calls),
        );
        let is_new = !(is_bad && is_repeat);
        self.last_was_new = is_new;
        self.follows_good_peer = peer_calls > 0 && fleet.bits & 1 == 0;
        if is_new {
            self.over_window.add(1.0 - 1.0 / WINDOW, own, peers);
            // What came before a run began says nothing of the requests in it.
            let peers = if self.run > 0 {
                peers
            } else {
                Counts::default()
            };
            self.over_run.add(1.0, own, peers);
        }
        if is_bad {
            self.run = self.run.saturating_add(1);
        } else {
            let run = self.run.min(LONGEST_MEAN_RUN) as f32;
            // Rounding down to zero keeps the slow arithmetic of subnormal numbers away.
            fleet.mean_run = (fleet.mean_run + (run - fleet.mean_run) / RUN_MEMORY - 1e-6).max(0.0);
            self.end_run();
        }
        fleet.bits = fleet.bits << 1 | u64::from(is_bad);
        fleet.count = fleet.count.wrapping_add(1);
        self.fleet_count = fleet.count;
    }

    pub(super) fn end_run(&mut self) {
        (self.run, self.over_run) = (0, Table::default());
    }

    /// Whether its run is of so many different requests that it is not about any one of them.
    pub(super) fn is_general(&self) -> bool {
        self.over_run.own.bad >= GENERAL_RUN
    }

    pub(super) fn follows_good_peer(&self) -> bool {
        self.follows_good_peer
    }

    /// Whether there is cause to avoid it. A run needs no word from its peers, which may be idle.
    pub(super) fn is_suspect(&self, fleet: &FleetHistory) -> bool {
        let is_unusual =
            self.run_chance(fleet) <= RUN_CHANCE_TO_AVOID || self.run >= ALWAYS_SUSPECT;
        (self.run >= SHORTEST_SUSPECT_RUN && is_unusual)
            || self.over_window.score() >= WINDOW_SCORE_TO_AVOID
    }

    /// Whether it has been shown to do badly while its peers do well.
    pub(super) fn is_outlier(&self, fleet: &FleetHistory) -> bool {
        let by_run = self.over_run.score() >= RUN_SCORE_TO_EJECT
            && self.run_chance(fleet) <= RUN_CHANCE_TO_EJECT;
        self.last_was_new
            && self.follows_good_peer
            && (by_run || self.over_window.score() >= WINDOW_SCORE_TO_EJECT)
    }

    pub(super) fn describe(&self, symptom: Symptom) -> String {
        let (verb, Table { own, peers }) = (symptom.verb(), self.over_window);
        let percent = |counts: Counts| (counts.rate() * 100.0).round();
        match self.run {
            run if run > 2 || peers.calls < 1.0 => format!("its last {run} calls {verb}"),
            _ => format!(
                "{}% of its recent calls {verb}, against {}% of the others'",
                percent(own),
                percent(peers)
            ),
        }
    }

    fn run_chance(&self, fleet: &FleetHistory) -> f32 {
        fleet.usual_rate().powf(self.run as f32)
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Table {
    own: Counts,
    peers: Counts,
}

impl Table {
    /// Keeps the share `kept` of what it has.
    fn add(&mut self, kept: f32, own: Counts, peers: Counts) {
        (self.own, self.peers) = (self.own.plus(kept, own), self.peers.plus(kept, peers));
    }

    /// How much likelier two rates are than one, as a logarithm. Zero unless its own is the higher.
    fn score(&self) -> f32 {
        let Self { own, peers } = *self;
        match own.rate() > peers.rate() {
            true => own.fit() + peers.fit() - own.plus(1.0, peers).fit(),
            false => 0.0,
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Counts {
    bad: f32,
    calls: f32,
}

impl Counts {
    fn of(bad: u32, calls: u32) -> Self {
        let (bad, calls) = (bad as f32, calls as f32);
        Self { bad, calls }
    }

    fn plus(self, kept: f32, more: Self) -> Self {
        let sum = |own: f32, more| if own < 1e-3 { more } else { own * kept + more };
        Self {
            bad: sum(self.bad, more.bad),
            calls: sum(self.calls, more.calls),
        }
    }

    fn rate(self) -> f32 {
        self.bad / self.calls.max(f32::MIN_POSITIVE)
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
