//! When the first pick does not work out: find any provider that can take the call, or learn what
//! the call must wait for.

use std::cell::{Cell, RefCell};

use smallvec::SmallVec;

use super::dispatch::{Dispatch, Obstacle, Reservation, WHOLE_CLUSTER};
use crate::balance::{Candidates, Pick};
use crate::directory::ProviderService;
use crate::limit::Wait;
use crate::limit::line::{Blocked, Cause, Turn};
use crate::provider::{InFlight, Subset};
use crate::random::mix;
use crate::sync::Lock;
use crate::time::Time;
use crate::trace::event;

/// A cost large enough that the wait behind it shows a limiter's rate.
const MEASURING_COST: u64 = 1 << 16;
/// Above this many providers, a turn is not forecast: the work would outweigh the wait it saves.
const MAX_FORECAST: usize = 128;
/// A look at this many providers takes about as long as a turn at the line's lock.
const QUICK_SCAN: usize = 16;

/// Which providers a search considers. Each reach is tried only if the one before finds none up.
#[derive(Clone, Copy)]
struct Reach {
    tried: bool,
    ejected: bool,
}

impl<'a, S: ProviderService<Req>, Req> Dispatch<'a, '_, S, Req> {
    #[cold]
    pub(super) fn search(
        &self,
        subset: &Subset,
        mut first: Option<(Pick, Obstacle)>,
        call: &mut InFlight,
    ) -> Result<Reservation<'a, S>, Blocked> {
        let (snapshot, plan) = (self.snapshot, self.plan);
        if snapshot.closed {
            return Err(Blocked::on(0, Cause::Closed));
        }
        if subset.is_empty() && !snapshot.chain.everyone().is_empty() {
            return Err(Blocked::on(0, Cause::NoRoute));
        }
        // An ejected provider is better than none, unless the user allows all of them to be ejected.
        let may_fall_back = self.shared.ward.care.max_ejected < 1.0 && plan.only.is_none();
        let reaches = [
            Some(Reach {
                tried: false,
                ejected: false,
            }),
            plan.may_revisit.then_some(Reach {
                tried: true,
                ejected: false,
            }),
            (may_fall_back && (plan.number == 1 || plan.may_revisit)).then_some(Reach {
                tried: true,
                ejected: true,
            }),
        ];
        let resource = self.resource(subset);
        let changes = self.shared.ward.changes();
        // A scan that found no token holds until one is due, so a flood of refusals need not repeat it.
        let is_routine = self.shared.hooks.demand.is_plain()
            && self.turn.is_first_look()
            && matches!(first, Some((Pick::Prefer(_), Obstacle::Busy(_))));
        if is_routine
            && let (until, seen) = *subset.dry.locked()
            && self.turn.now < until
            && seen == changes
        {
            return Err(Blocked {
                until,
                may_wake: false,
                ..Blocked::on(resource, Cause::Limit)
            });
        }
        // Waiters for one key queue under the whole set, but it is each provider's limit that is asked.
        let is_behind_key = Cell::new(false);
        let queued = |asked, scope| {
            let for_key = if scope == 0 || asked == WHOLE_CLUSTER {
                0
            } else {
                self.turn.ahead(resource, scope)
            };
            is_behind_key.set(is_behind_key.get() || for_key > 0);
            self.turn.ahead(asked, scope) + for_key
        };
        let turn = &Turn {
            queued: self.turn.queued.map(|_| &queued as _),
            ..*self.turn
        };
        let search =
            |reach| Dispatch { turn, ..*self }.search_within(subset, reach, first.take(), call);
        let mut blocked = match reaches.into_iter().flatten().find_map(search) {
            Some(Ok(reservation)) => return Ok(reservation),
            Some(Err(blocked)) => blocked,
            // A further attempt is not worth waiting for a provider to appear.
            None if plan.is_restricted() && !plan.may_revisit => {
                return Err(Blocked {
                    may_wake: false,
                    ..Blocked::on(resource, Cause::NoProvider)
                });
            }
            None => Blocked::on(resource, Cause::NoProvider),
        };
        // Each provider was told of the key's whole queue, so with several the forecast is too late.
        blocked.may_wake |= is_behind_key.get() && subset.len() > 1;
        if blocked.resource != WHOLE_CLUSTER && self.shared.ward.has_ejected() {
            let probes = subset.iter().filter_map(|index| self.next_probe(index));
            blocked.until = probes.fold(blocked.until, Time::min);
        }
        if is_routine
            && (blocked.resource, blocked.cause, blocked.may_wake)
                == (resource, Cause::Limit, false)
        {
            *subset.dry.locked() = (blocked.until, changes);
        }
        Err(blocked)
    }

    /// When an ejected provider could take the call as its probe.
    fn next_probe(&self, index: usize) -> Option<Time> {
        let provider = &self.snapshot.fleet[index];
        let probe = provider.vitals().circuit.admits_at();
        (probe > self.turn.now && provider.presence.is_present()).then(|| match self.peek(index) {
            Err(Blocked {
                until,
                may_wake: false,
                ..
            }) => until.max(probe),
            _ => probe,
        })
    }

    /// `None` if no provider within reach is up.
    fn search_within(
        &self,
        subset: &Subset,
        reach: Reach,
        first: Option<(Pick, Obstacle)>,
        call: &mut InFlight,
    ) -> Option<Result<Reservation<'a, S>, Blocked>> {
        let fleet = &self.snapshot.fleet;
        let passed = RefCell::new(SmallVec::<[usize; 8]>::new());
        let soonest = Soonest::default();
        let in_reach = |index: usize| {
            let id = fleet[index].id();
            self.plan.only.is_none_or(|only| only == id)
                && (reach.tried || !self.plan.tried.contains(&id))
        };
        let is_left = |index| in_reach(index) && !passed.borrow().contains(&index);
        let has_room = |index| {
            is_left(index)
                && self
                    .peek(index)
                    .map_err(|blocked| soonest.note(blocked))
                    .is_ok()
        };
        let mut candidates = Candidates {
            filter: Some(&is_left),
            ..self.candidates(subset)
        };
        if reach.ejected {
            candidates.ejected_until = Time::NEVER;
        }
        let resource = self.resource(subset);
        let (mut attempt, mut is_narrowed) = (first, false);
        loop {
            let (pick, obstacle) = match attempt.take() {
                Some(attempt) => attempt,
                None => {
                    let Some(pick) = self.pick(&candidates, is_narrowed) else {
                        break;
                    };
                    let (Pick::Prefer(index) | Pick::Only(index)) = pick;
                    let ahead = self.turn.ahead(resource, 0);
                    if ahead > 0 && pick == Pick::Prefer(index) {
                        let everyone = Candidates {
                            filter: Some(&in_reach),
                            ..candidates
                        };
                        return Some(Err(self.behind(ahead, resource, &everyone)));
                    }
                    match self.claim(subset, index, reach.ejected, call) {
                        Ok(reservation) => return Some(Ok(reservation)),
                        Err(obstacle) => (pick, obstacle),
                    }
                }
            };
            let (Pick::Prefer(index) | Pick::Only(index)) = pick;
            match (pick, obstacle) {
                (_, Obstacle::Cluster(blocked)) | (Pick::Only(_), Obstacle::Busy(blocked)) => {
                    return Some(Err(blocked));
                }
                // Moving on would have every provider fetch a permit for this one call.
                (_, Obstacle::Busy(blocked)) if blocked.cause == Cause::Deciding => {
                    self.plan.awaited.set(Some((index, fleet[index].id())));
                    return Some(Err(blocked));
                }
                (_, Obstacle::Busy(blocked)) => {
                    // Counted once for each call, not again for each look that the line takes.
                    if self.turn.is_first_look() {
                        fleet[index].presence.pass_over();
                        let why = if blocked.until == Time::NEVER {
                            "not ready or no slot"
                        } else {
                            "no token"
                        };
                        event!(
                            DEBUG,
                            "passed over",
                            provider = fleet[index].name(),
                            why = why
                        );
                    }
                    // With others waiting, the line may know that a scan would find nothing.
                    if self.turn.is_first_look()
                        && subset.len() > QUICK_SCAN
                        && self.shared.line.waiting() > 0
                    {
                        return Some(Err(Blocked::on(resource, Cause::Deciding)));
                    }
                    soonest.note(blocked);
                    candidates.filter = Some(&has_room);
                    is_narrowed = true;
                }
                (_, Obstacle::Down) => {}
            }
            passed.borrow_mut().push(index);
        }
        soonest.verdict(resource).map(Err)
    }

    /// The strategy's pick if that is a candidate, or else any candidate.
    fn pick(&self, candidates: &Candidates<'_>, is_narrowed: bool) -> Option<Pick> {
        // Any candidate will do for a broadcast, whose filter admits one.
        if self.plan.only.is_some() {
            return candidates.iter().next().map(Pick::Only);
        }
        let is_still_there = |&(index, id): &(usize, u64)| {
            candidates.contains(index) && candidates.fleet()[index].id() == id
        };
        if let Some((index, _)) = self.plan.awaited.take().filter(is_still_there) {
            return Some(Pick::Prefer(index));
        }
        // This look also visits every provider when none has room, and so finds the soonest.
        let any = candidates.draw()?;
        Some(match self.snapshot.balance.pick(self.request, candidates) {
            Some(Pick::Only(index)) if !is_narrowed && candidates.contains(index) => {
                Pick::Only(index)
            }
            Some(Pick::Prefer(index) | Pick::Only(index)) if candidates.contains(index) => {
                Pick::Prefer(index)
            }
            _ => Pick::Prefer(any),
        })
    }

    /// Calls queue together if they could go to the same providers.
    fn resource(&self, subset: &Subset) -> u64 {
        self.plan
            .tried
            .iter()
            .fold(mix(subset.id(), u64::MAX), |resource, &id| {
                mix(resource, id)
            })
    }

    /// The earliest turn of a newcomer that has a cost of `ahead` queued before it.
    ///
    /// However that cost is divided among the providers, one of them must serve its whole part, so
    /// the least of their times is never too late. Dividing by rate makes it close as well.
    fn behind(&self, ahead: u64, resource: u64, candidates: &Candidates<'_>) -> Blocked {
        let unknown = Blocked::on(resource, Cause::Limit);
        let now = self.turn.now;
        let turn_behind = |index: usize, cost: u64| {
            let limiter = self.snapshot.members[index].limiter.as_ref()?;
            match limiter
                .check(&self.demand.ask(now).behind(cost))
                .map_err(|denial| denial.wait)
            {
                Err(Wait::Until(time)) => Some(time),
                Err(Wait::Never) => Some(Time::NEVER),
                _ => None,
            }
        };
        if candidates.subset().len() > MAX_FORECAST {
            return unknown;
        }
        let rate = |index| {
            Some((
                index,
                1.0 / turn_behind(index, MEASURING_COST)?.nanos_since(now).max(1) as f64,
            ))
        };
        let Some(rates) = candidates
            .iter()
            .map(rate)
            .collect::<Option<SmallVec<[_; 16]>>>()
        else {
            return unknown;
        };
        let total: f64 = rates.iter().map(|(_, rate)| rate).sum();
        let turns = rates
            .iter()
            .map(|&(index, rate)| turn_behind(index, (ahead as f64 * (rate / total)) as u64));
        match turns.min().flatten() {
            Some(Time::NEVER) => Blocked::on(resource, Cause::TooCostly),
            Some(until) => Blocked {
                until,
                may_wake: false,
                ..unknown
            },
            None => unknown,
        }
    }
}

/// The best prospect among the providers that were found busy.
#[derive(Default)]
struct Soonest {
    best: Cell<Option<Blocked>>,
    too_costly: Cell<Option<Blocked>>,
}

impl Soonest {
    fn note(&self, blocked: Blocked) {
        if blocked.cause == Cause::TooCostly {
            return self.too_costly.set(Some(blocked));
        }
        let best = self.best.get().unwrap_or(blocked);
        self.best.set(Some(Blocked {
            may_wake: best.may_wake || blocked.may_wake,
            // If its own key is spent anywhere, it must not hold up the other keys.
            scope: best.scope.max(blocked.scope),
            cause: if best.cause == blocked.cause {
                best.cause
            } else {
                Cause::Limit
            },
            ..if blocked.until < best.until {
                blocked
            } else {
                best
            }
        }));
    }

    /// A call that is too large for some providers waits for the soonest of the others alone,
    /// and so holds up no call that the small ones could take.
    fn verdict(&self, resource: u64) -> Option<Blocked> {
        match (self.best.get(), self.too_costly.get()) {
            (Some(best), None) => Some(Blocked { resource, ..best }),
            (best, too_costly) => best.or(too_costly),
        }
    }
}
