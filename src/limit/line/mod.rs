//! The waiting line, shared by throttles, layers and clusters.
//!
//! Nothing is booked for a waiter. The line itself tries the gate when a lane's time comes and
//! hands over the result, so a caller that leaves costs nothing and one that dawdles blocks nobody.

mod alarm;
mod driver;
mod gate;
mod list;
#[cfg(test)]
mod model;
mod queues;
mod serve;
mod ticket;

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use tokio::sync::oneshot;

use self::alarm::Alarm;
use self::gate::Lane;
pub(crate) use self::gate::{Blocked, Cause, Gate, Turn};
use self::queues::{Queues, Waiter};
use self::serve::{Departures, Round};
pub(crate) use self::ticket::Ticket;
use crate::error::{ConfigError, ensure};
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::sync::atomic::{AtomicU64, AtomicUsize};
use crate::sync::{Lock, Mutex};
use crate::time::{CENTURY, Time};

/// The whole line holds this many full lanes, so no single lane can fill it.
const FULL_LANES: usize = 4;

/// How long calls may wait, and how many.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Bounds {
    pub(crate) max_wait: Duration,
    pub(crate) max_waiting: usize,
}

impl Default for Bounds {
    fn default() -> Self {
        Self {
            max_wait: Duration::from_millis(500),
            max_waiting: 10_000,
        }
    }
}

impl Bounds {
    pub(crate) fn validate(self) -> Result<Self, ConfigError> {
        ensure!(
            self.max_wait <= CENTURY,
            "max_wait must be at most 100 years"
        );
        ensure!(
            self.max_waiting > 0,
            "max_waiting must be at least 1; to refuse at once, set max_wait to zero"
        );
        Ok(self)
    }
}

/// A newcomer's terms.
#[derive(Clone, Copy)]
pub(crate) struct Terms {
    pub(crate) cost: u32,
    pub(crate) priority: u8,
    /// When the caller gives up, if that is sooner than the line would.
    pub(crate) deadline: Time,
}

pub(crate) enum Entry<G: Gate> {
    Decided(Result<G::Pass, Blocked>),
    Waiting(Ticket<G>),
}

pub(crate) struct Line<G: Gate> {
    /// Before this time no waiter could use what a newcomer finds free.
    clear_until: AtomicU64,
    waiting: AtomicUsize,
    alarm: Alarm,
    bounds: Bounds,
    state: Mutex<State<G>>,
    /// A pointer, so that only building a line needs the bounds that spawning does.
    spawn_driver: fn(&Arc<G>),
}

struct State<G: Gate> {
    queues: Queues<G>,
    arrivals: u64,
    /// Added to every wait once a limiter has needed time to decide. It only grows.
    grace: Duration,
    /// When the driver will next run, if there is one.
    driver: Option<Time>,
}

impl<G: Gate> Line<G> {
    pub(crate) fn new(bounds: Bounds) -> Self
    where
        G: Gate<Call: Send, Pass: Send> + Send + Sync + 'static,
    {
        Self {
            spawn_driver: driver::spawn,
            clear_until: AtomicU64::new(u64::MAX),
            waiting: AtomicUsize::new(0),
            alarm: Alarm::default(),
            bounds,
            state: Mutex::new(State {
                queues: Queues::new(),
                arrivals: 0,
                grace: Duration::ZERO,
                driver: None,
            }),
        }
    }

    /// Whether a newcomer may go straight to the gate.
    #[inline]
    pub(crate) fn is_clear(&self, now: Time) -> bool {
        // In this order: a round closes the way before it silences the alarm.
        !self.alarm.has_rung() && now.as_nanos() < self.clear_until.load(Acquire)
    }

    #[inline]
    pub(crate) fn waiting(&self) -> usize {
        self.waiting.load(Relaxed)
    }

    /// Whether a call that the gate has just blocked should [`enter`](Self::enter).
    #[inline]
    pub(crate) fn may_help(&self, blocked: &Blocked, now: Time) -> bool {
        // With others waiting, only the line knows when a refused call should come back.
        self.waiting() > 0 || blocked.is_worth_waiting(now, now + self.bounds.max_wait)
    }

    /// A waker that has every lane tried again.
    pub(crate) fn waker(&self) -> Waker {
        self.alarm.waker(u64::MAX)
    }

    /// Serves those who were here first, then admits the call, refuses it, or queues it.
    pub(crate) fn enter(gate: &Arc<G>, call: G::Call, terms: Terms) -> Entry<G> {
        let line = gate.line();
        // Outside the lock, so that a refused call is dropped there.
        let mut call = Some(call);
        let (entry, needs_driver) = line.update(gate, |state, now, departures| {
            let entry = line.consider(gate, state, &mut call, terms, now, departures);
            let needs_driver = matches!(entry, Entry::Waiting(_)) && state.driver.is_none();
            if needs_driver {
                state.driver = Some(now);
            }
            (entry, needs_driver)
        });
        if needs_driver {
            (line.spawn_driver)(gate);
        }
        entry
    }

    /// Puts a question to the gate as a newcomer of `priority`, after serving those who are due.
    pub(crate) fn consult<T>(&self, gate: &G, priority: u8, ask: impl FnOnce(&Turn<'_>) -> T) -> T {
        self.update(gate, |state, now, _| {
            newcomer_turn(&state.queues, priority, now, ask)
        })
    }

    fn consider(
        &self,
        gate: &Arc<G>,
        state: &mut State<G>,
        call: &mut Option<G::Call>,
        terms: Terms,
        now: Time,
        departures: &mut Departures<G>,
    ) -> Entry<G> {
        let queues = &mut state.queues;
        let verdict = newcomer_turn(queues, terms.priority, now, |turn| {
            let admit = |call| crate::sync::contain(|| gate.admit(call, turn));
            (call.as_mut().and_then(admit)).unwrap_or(Err(Blocked::PANICKED))
        });
        let deadline = terms.deadline.min(now + self.bounds.max_wait);
        let stale = now.plus_nanos(terms.deadline.nanos_since(now) / 2);
        let last_chance = |lane| {
            if queues.lane(lane).is_some() {
                deadline.min(stale)
            } else {
                deadline
            }
        };
        let blocked = match verdict {
            Err(blocked) if blocked.is_worth_waiting(now, last_chance(blocked.lane())) => blocked,
            verdict => return Entry::Decided(verdict),
        };
        if let Some(last) = self.last_if_full(queues, blocked.lane()) {
            if queues.waiters[last].priority >= terms.priority {
                return Entry::Decided(Err(blocked));
            }
            let displaced = queues.withdraw(last, now);
            let verdict = Err(displaced.blocked);
            departures.push((displaced, verdict));
        }
        let Some(call) = call.take() else {
            return Entry::Decided(Err(blocked));
        };
        let (reply, verdict) = oneshot::channel();
        state.arrivals += 1;
        if blocked.cause == Cause::Deciding {
            // One answer may be on its way already, and not cover this call.
            state.grace = state.grace.max(blocked.until.since(now).saturating_mul(2));
        }
        let expires = now + self.bounds.max_wait + state.grace;
        let waiter = Waiter {
            call,
            reply,
            number: state.arrivals,
            cost: terms.cost,
            priority: terms.priority,
            joined: now,
            deadline,
            stale,
            expires,
            blocked,
        };
        let slot = queues.insert(waiter, now);
        Entry::Waiting(Ticket::new(gate, slot, state.arrivals, verdict))
    }

    /// The waiter that would have to leave for another to join `lane`.
    fn last_if_full(&self, queues: &Queues<G>, lane: Lane) -> Option<usize> {
        let room = self.bounds.max_waiting;
        let everyone = queues.everyone();
        match queues.lane(lane) {
            Some(lane) if lane.len() >= room => lane.last(),
            _ if everyone.len() >= room.saturating_mul(FULL_LANES) => everyone.last(),
            _ => None,
        }
    }

    /// Makes a change under the lock, between two rounds, then tells those who have left.
    fn update<T>(
        &self,
        gate: &G,
        change: impl FnOnce(&mut State<G>, Time, &mut Departures<G>) -> T,
    ) -> T {
        let mut departures = Departures::new();
        let mut state = self.state.locked();
        let now = gate.clock().now();
        self.run_round(gate, &mut state, now, &mut departures);
        let result = change(&mut state, now, &mut departures);
        self.run_round(gate, &mut state, now, &mut departures);
        let wake_driver = self.publish(&mut state);
        drop(state);
        if wake_driver {
            self.alarm.wake_driver();
        }
        for (waiter, verdict) in departures {
            if let Err(Ok(pass)) = waiter.reply.send(verdict) {
                gate.revoke(pass);
            }
        }
        result
    }

    fn run_round(&self, gate: &G, state: &mut State<G>, now: Time, departures: &mut Departures<G>) {
        if self.alarm.has_rung() || state.next_event() <= now {
            self.clear_until.store(0, Release);
            let (alarm, queues) = (&self.alarm, &mut state.queues);
            Round {
                gate,
                alarm,
                queues,
                departures,
                now,
            }
            .run();
        }
    }

    /// Shows the state to those who take no lock. Returns whether the driver must be woken.
    fn publish(&self, state: &mut State<G>) -> bool {
        let waiting = state.queues.waiters.len();
        let clear_until = match state.queues.has_savers() {
            true => Time::ZERO,
            false => state.queues.next_due(),
        };
        self.waiting.store(waiting, Relaxed);
        self.clear_until.store(clear_until.as_nanos(), Release);
        // With nobody left, the driver is woken to finish.
        let next = if waiting == 0 {
            Time::ZERO
        } else {
            state.next_event()
        };
        let too_late = state.driver.is_some_and(|planned| next < planned);
        if too_late {
            state.driver = Some(next);
        }
        too_late
    }
}

impl<G: Gate> State<G> {
    fn next_event(&self) -> Time {
        let expiry = self
            .queues
            .next_expiry()
            .map_or(Time::NEVER, |(time, _)| time);
        expiry.min(self.queues.next_due())
    }
}

fn newcomer_turn<G: Gate, T>(
    queues: &Queues<G>,
    priority: u8,
    now: Time,
    ask: impl FnOnce(&Turn<'_>) -> T,
) -> T {
    let queued = |resource, scope| {
        queues
            .lane(Lane::new(resource, scope))
            .map_or(0, |lane| lane.cost_ahead(priority))
    };
    ask(&Turn {
        queued: Some(&queued),
        ..Turn::at(now)
    })
}
