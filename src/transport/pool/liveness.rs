//! Finding a dead HTTP/2 peer with no settings. This is plain data: it reads no clock and does no I/O.
//!
//! A silent peer is probed with a `SETTINGS` frame, which it must acknowledge and which, unlike a
//! `PING`, gRPC servers do not ration. Tomcat rations every control frame, and is known by the ping
//! that it adds to each answer. There a fresh connection's greeting takes the place of later probes.
//! A greeting also decides when a probe may be stuck behind an upload. An idle connection is not
//! probed until a call wants it.

use std::time::Duration;

use tokio::time::Instant;

/// How often a connection that is in use is looked at.
const TICK: Duration = Duration::from_secs(1);
/// After this much silence, a new call waits for a probe's answer before it is sent.
const STALE_AFTER: Duration = Duration::from_secs(10);
/// How often a connection with only old, silent calls is tested.
const TEST_EVERY: Duration = Duration::from_secs(30);
/// Tomcat hangs up after about eight control frames with no data between them.
const MAX_ECHOED_PROBES: u32 = 5;
/// The length of a bare answer to a probe.
const ACK_BYTES: usize = 9;
/// A probe that is unanswered for this and two handshakes' time costs the connection its new calls.
const SUSPECT_AFTER: Duration = Duration::from_millis(500);
/// One that is unanswered for this long costs it the calls that it has. It is gRPC's default.
const DEAD_AFTER: Duration = Duration::from_secs(20);

/// The same for one that may be behind an upload, while the server still greets. TCP waits as long.
const BLOCKED_DEAD_AFTER: Duration = Duration::from_secs(900);
pub(super) const GREETING_TIMEOUT: Duration = Duration::from_secs(5);
/// What comes this soon after a probe belongs to its answer. Tomcat adds a ping of its own.
const ECHO: Duration = Duration::from_secs(5);

/// How a second connection to the peer went.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Greeting {
    Answered,
    Refused,
    Silent,
}

/// How a connection is being used.
#[derive(Clone, Copy)]
pub(super) struct Usage {
    pub(super) has_calls: bool,
    /// How many calls it has ever had, or `None` once it takes no more.
    pub(super) opened: Option<u64>,
    pub(super) is_wanted: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Action {
    MarkStale,
    Probe,
    Ping,
    /// Open a second connection, and report to [`Liveness::on_greeting`].
    Greet,
    Suspect,
    HangUp,
    /// Nothing, until this time or for good.
    Wait(Option<Instant>),
}

pub(super) struct Liveness {
    keep_alive: Option<(Duration, Duration)>,
    suspect_after: Duration,
    heard: Instant,
    /// When it was last heard or tested.
    tested: Instant,
    opened_when_heard: Option<u64>,
    /// When a call that has had no word since was first noticed.
    called: Option<Instant>,
    /// When the probe that is unanswered was sent.
    probed: Option<Instant>,
    last_probe: Instant,
    /// How many bytes have come in answer to that.
    answer_bytes: usize,
    /// How many probes of this silence were answered with more than an acknowledgement.
    echoed_probes: u32,
    /// While a probe is unanswered, when a greeting is next due.
    greet_at: Option<Instant>,
    is_frozen: bool,
    must_probe: bool,
    is_stale: bool,
    is_suspect: bool,
}

impl Liveness {
    pub(super) fn new(
        keep_alive: Option<(Duration, Duration)>,
        handshake: Duration,
        now: Instant,
    ) -> Self {
        Self {
            keep_alive,
            suspect_after: SUSPECT_AFTER + handshake * 2,
            heard: now,
            tested: now,
            opened_when_heard: Some(0),
            called: None,
            probed: None,
            last_probe: now,
            answer_bytes: 0,
            echoed_probes: 0,
            greet_at: None,
            is_frozen: false,
            must_probe: false,
            is_stale: false,
            is_suspect: false,
        }
    }

    pub(super) fn on_heard(&mut self, usage: Usage, bytes: usize, now: Instant) {
        let is_own_word = self.probed.is_none() && now > self.last_probe + ECHO;
        if is_own_word || usage.opened != self.opened_when_heard {
            (self.answer_bytes, self.echoed_probes) = (0, 0);
        } else if self.answer_bytes <= ACK_BYTES {
            self.answer_bytes += bytes;
            self.echoed_probes += u32::from(self.answer_bytes > ACK_BYTES);
        }
        (self.heard, self.tested, self.opened_when_heard) = (now, now, usage.opened);
        (self.called, self.probed) = (None, None);
        (self.must_probe, self.is_stale, self.is_suspect) = (false, false, false);
    }

    /// Whether a call or an answer can make something due before the time that was last given.
    pub(super) fn is_waiting(&self) -> bool {
        self.is_stale || self.probed.is_some()
    }

    /// A server may stop listening and still finish its calls, so the connection itself decides.
    pub(super) fn on_greeting(&mut self, greeting: Greeting, now: Instant) {
        match self.probed {
            None => self.must_probe = greeting != Greeting::Answered && self.is_stale,
            Some(_) => {
                self.is_frozen = greeting == Greeting::Silent;
                self.greet_at = Some(now + TEST_EVERY);
            }
        }
    }

    /// The next thing to do. Ask again until it is to wait.
    pub(super) fn next(
        &mut self,
        usage: Usage,
        may_be_blocked: impl Fn() -> bool,
        now: Instant,
    ) -> Action {
        if !self.is_stale && now >= self.heard + STALE_AFTER {
            self.is_stale = true;
            return Action::MarkStale;
        }
        if let Some(probed) = self.probed {
            return self.await_answer(probed, may_be_blocked(), now);
        }
        if usage.opened != self.opened_when_heard {
            self.called.get_or_insert(now);
        }
        let ping_at = self.keep_alive.map(|(interval, _)| self.heard + interval);
        let is_unanswered = self.called.is_some_and(|called| now >= called + TICK);
        let is_due = usage.has_calls && now >= self.tested + TEST_EVERY;
        let action = match () {
            () if ping_at.is_some_and(|at| now >= at) => Action::Ping,
            () if usage.is_wanted || is_unanswered || self.must_probe => Action::Probe,
            () if is_due && self.echoed_probes < MAX_ECHOED_PROBES => Action::Probe,
            () if is_due => {
                self.tested = now;
                return Action::Greet;
            }
            () => {
                let tick = (usage.has_calls || !self.is_stale).then(|| now + TICK);
                return Action::Wait(tick.into_iter().chain(ping_at).min());
            }
        };
        (self.probed, self.last_probe) = (Some(now), now);
        (self.answer_bytes, self.is_frozen) = (0, false);
        self.greet_at = Some(now + DEAD_AFTER - GREETING_TIMEOUT);
        action
    }

    fn await_answer(&mut self, probed: Instant, may_be_blocked: bool, now: Instant) -> Action {
        let is_excused = may_be_blocked && !self.is_frozen && self.keep_alive.is_none();
        if is_excused && self.greet_at.take_if(|at| now >= *at).is_some() {
            return Action::Greet;
        }
        let patience = if is_excused {
            BLOCKED_DEAD_AFTER
        } else {
            DEAD_AFTER
        };
        let dead_at = probed + self.keep_alive.map_or(patience, |(_, timeout)| timeout);
        let suspect_at = probed + self.suspect_after;
        if now >= dead_at {
            return Action::HangUp;
        }
        if !self.is_suspect && now >= suspect_at {
            self.is_suspect = true;
            return Action::Suspect;
        }
        let next = if self.is_suspect {
            now + TICK
        } else {
            suspect_at
        };
        Action::Wait(Some(next.min(dead_at)))
    }
}
