//! When the first pick does not work out: find any provider that can take the call, or learn what
//! the call must wait for.
//!
//! The strategy picks a few more times among the providers that seem to have room, which takes O(1)
//! draws while many do. Failing that, one pass asks every provider. A waiter that was woken by freed
//! slots asks only the providers that freed them.
//!
//! A provider that is avoided, paused or ejected is looked at only when no better one is up, or when
//! the call would otherwise be refused.

use std::time::Duration;

use smallvec::SmallVec;

use super::dispatch::{Dispatch, READINESS, Reservation, WHOLE_CLUSTER};
use super::exhausted::Exhausted;
use super::state::Blocked;
use crate::balance::{Candidates, Pick};
use crate::error::Error;
use crate::health::Reach;
use crate::limit::{Limiter, Wait};
use crate::provider::{ProviderService, Subset};
use crate::queue::{Patience, Resource};
use crate::random::mix;
use crate::time::Time;
use crate::trace::event;

/// After this many picks that turn out busy, a pass over all providers is the cheaper way.
const BUSY_PICKS: usize = 4;
/// A cost large enough that the wait behind it shows a limiter's rate.
const MEASURING_COST: u64 = 1 << 16;
/// Above this many providers, a turn is not forecast: the work would outweigh the wait it saves.
const MAX_FORECAST: usize = 128;
/// A call that its strategy would not place is tried again after half its age, and at least this.
const MIN_RETRY: Duration = Duration::from_millis(1);
/// The longest that a call with no time limit waits for a provider to be ready.
const MAX_WAIT_FOR_READY: Duration = Duration::from_secs(3600);

/// `first` is the pick that has already failed, if there was one.
#[cold]
pub(super) fn search<'a: 'r, 'r, S: ProviderService<Req>, Req>(
    dispatch: &Dispatch<'a, 'r, S, Req>,
    subset: &Subset,
    mut first: Option<(Pick, Blocked)>,
) -> Result<Reservation<'a, S, Req>, Blocked> {
    let Dispatch { snapshot, call, .. } = *dispatch;
    if snapshot.is_closed {
        return Err(Blocked::for_good(Error::Closed));
    }
    if subset.is_empty() && !snapshot.chain.everyone().is_empty() {
        return Err(Blocked::for_good(Error::NoRoute));
    }
    // Calls queue together if they could go to the same providers, under the same default limits.
    let kind =
        u64::from(dispatch.policy.has_default_limits()) | u64::from(call.is_last_resort) << 1;
    let set =
        (call.tried.iter().chain(&call.only)).fold(mix(subset.id(), kind), |set, &id| mix(set, id));
    let mut search = Search {
        dispatch,
        set: Resource::of(set | 1 << 63),
        changes: dispatch.cluster.context.changes(),
        was_declined: false,
        is_partial: false,
    };
    let is_untried = |index: usize| !call.tried.contains(&snapshot.fleet[index].id);
    // A refusal is better than a call that hangs, so a frozen provider takes one at a time.
    let is_last_resort = |index: usize| {
        let provider = &snapshot.fleet[index];
        provider.has_penalty(dispatch.cx.now)
            && !(provider.state.health.seems_frozen() && provider.in_flight() > 0)
    };
    let mut everyone = dispatch.candidates(subset);
    let only = search.only(&everyone);
    everyone.shortlist = only.as_ref().map(Option::as_slice);
    let open = match call.is_last_resort {
        true => everyone.filter(&is_last_resort),
        false => everyone,
    };
    let untried = match call.tried.is_empty() {
        true => open,
        false => open.filter(&is_untried),
    };
    let found = search.reaches().find_map(|(reach, revisits)| {
        let mut candidates = if revisits { open } else { untried };
        candidates.reach = reach;
        let found = search.among(&candidates, first.take());
        found.filter(|found| found.is_ok() || !call.is_last_resort)
    });
    let mut blocked = match found {
        Some(Ok(reservation)) => return Ok(reservation),
        Some(Err(blocked)) => blocked,
        None => search.without_provider(&everyone),
    };
    search.finish(subset, &mut blocked);
    Err(blocked)
}

struct Search<'s, 'a, 'r, S: ProviderService<Req>, Req> {
    dispatch: &'s Dispatch<'a, 'r, S, Req>,
    /// The queue of the calls that any provider of this set would do for.
    set: Resource,
    /// The fleet's count of changes before any provider was asked.
    changes: u64,
    /// Whether the strategy was offered providers, and would have none of them.
    was_declined: bool,
    /// Whether the verdict rests on an earlier pass over the set, which has counted its probes.
    is_partial: bool,
}

type Found<'a, S, Req> = Result<Reservation<'a, S, Req>, Blocked>;

impl<'a: 'r, 'r, S: ProviderService<Req>, Req> Search<'_, 'a, 'r, S, Req> {
    /// The one provider that the call may go to, if there is such a thing: a broadcast's, or for a
    /// last resort the one that the strategy insists on.
    fn only(&self, everyone: &Candidates<'_>) -> Option<Option<u32>> {
        let Dispatch {
            call,
            snapshot,
            request,
            ..
        } = *self.dispatch;
        let index = match call.only {
            Some(id) => snapshot.index_of(id),
            None if call.is_last_resort => {
                let mut everyone = *everyone;
                everyone.reach = Reach::Ejected;
                match self.dispatch.strategy().pick(request, &everyone)? {
                    Pick::Only(index) => u32::try_from(index).ok(),
                    Pick::Prefer(_) => return None,
                }
            }
            None => return None,
        };
        Some(index.filter(|&index| everyone.subset().contains(index as usize)))
    }

    /// Where the call looks, in order: how far, and whether at providers that it has tried.
    fn reaches(&self) -> impl Iterator<Item = (Reach, bool)> + use<S, Req> {
        let Dispatch {
            call,
            snapshot,
            cluster,
            cx,
            ..
        } = *self.dispatch;
        let falls_back = call.may_fall_back && cluster.context.detector.has_penalties(cx.now);
        let uses_ejected = falls_back && !snapshot.policy.health.is_absolute();
        [
            (true, Reach::Well, false),
            (call.may_revisit, Reach::Well, true),
            (falls_back, Reach::Avoided, call.may_revisit),
            (falls_back, Reach::Paused, false),
            (uses_ejected, Reach::Ejected, call.may_revisit),
        ]
        .into_iter()
        .filter_map(|(applies, reach, revisits)| applies.then_some((reach, revisits)))
    }

    /// What a call waits for when no provider is a candidate, or the strategy chooses none.
    fn without_provider(&self, everyone: &Candidates<'_>) -> Blocked {
        let Dispatch {
            call,
            cluster,
            cx,
            policy,
            ..
        } = *self.dispatch;
        let members = everyone.shortlist.unwrap_or(everyone.subset().members());
        let providers = members
            .iter()
            .map(|&index| &everyone.fleet()[index as usize]);
        let states = providers
            .filter(|own| call.may_revisit || !call.tried.contains(&own.id))
            .map(|own| &own.state);
        let mut paused = states
            .filter(|own| own.health.is_paused(cx.now) && !own.availability.is_down())
            .map(|own| &own.health);
        let is_first_or_resent = call.number == 1 || call.may_revisit;
        let nobody = Error::NoProvider { cause: None };
        match paused.clone().map(|own| own.admits_at()).min() {
            Some(until) if call.may_fall_back && !self.was_declined => {
                let mut blocked = self.blocked_until(until);
                // The call that is trying it may be slow, and this one hears how that ends.
                if paused.any(|own| own.is_pause_in_doubt(cx.now)) {
                    (blocked.may_wake, blocked.connected_by) = (true, until);
                }
                blocked
            }
            // A further attempt is not worth waiting for a provider to appear.
            _ if call.only.is_some() || !is_first_or_resent => Blocked::for_good(nobody),
            _ => {
                let ready_by = call.began + MAX_WAIT_FOR_READY * policy.waits_for_ready().into();
                self.declined(Blocked {
                    connected_by: cluster.context.first_list_by().max(ready_by),
                    ..Blocked::on(self.set, nobody)
                })
            }
        }
    }

    /// `None` if none of the candidates is up, or the strategy chooses nobody.
    fn among(
        &mut self,
        offered: &Candidates<'_>,
        mut first: Option<(Pick, Blocked)>,
    ) -> Option<Found<'a, S, Req>> {
        let dispatch = self.dispatch;
        offered.draw()?;
        if let Some((queue, owners)) = dispatch.cx.freed()
            && queue.owner == self.set.owner
        {
            return Some(self.among_freed(offered, queue, owners));
        }
        let (mut passed, mut is_narrowed) = (SmallVec::<[usize; BUSY_PICKS]>::new(), false);
        while passed.len() < BUSY_PICKS {
            let is_left = |index| {
                !passed.contains(&index) && (!is_narrowed || dispatch.check_provider(index).is_ok())
            };
            let left = if passed.is_empty() {
                *offered
            } else {
                offered.filter(&is_left)
            };
            let (pick, blocked) = match first.take() {
                Some(failed) => failed,
                None => {
                    let pick = match self.pick(&left) {
                        None if is_narrowed => break,
                        pick => pick?,
                    };
                    let ahead = dispatch.cx.cost_ahead(self.set, dispatch.ask.priority);
                    if ahead > 0 && dispatch.ask.cost > 0 && matches!(pick, Pick::Prefer(_)) {
                        let state = &dispatch.snapshot.fleet[pick.index()].state;
                        let mut blocked = self.forecast(ahead, offered);
                        if blocked.may_wake {
                            blocked.connected_by = state.availability.connected_by();
                        }
                        return Some(Err(blocked));
                    }
                    match dispatch.claim(pick.index(), offered.reach) {
                        Ok(reservation) => return Some(Ok(reservation)),
                        Err(blocked) => (pick, blocked),
                    }
                }
            };
            if is_down(&blocked) {
                // One that has just gone down is no longer a candidate, and need not be listed.
                passed.extend(offered.contains(pick.index()).then_some(pick.index()));
                continue;
            }
            if self.must_wait_for(pick, &blocked) {
                return Some(Err(blocked));
            }
            if dispatch.cx.is_newcomer() && !is_narrowed {
                self.note_passed_over(pick.index(), &blocked);
                if let Some(refusal) = self.cached_refusal() {
                    return Some(Err(refusal));
                }
            }
            is_narrowed = true;
            passed.push(pick.index());
        }
        let mut busy = Exhausted::default();
        match self.survey(offered, &mut busy) {
            Some(found) => Some(found),
            None => busy
                .into_blocked(self.set)
                .map(|busy| Err(self.declined(busy))),
        }
    }

    /// Tries a waiter on the only providers that can have gained room since it last looked.
    fn among_freed(
        &mut self,
        offered: &Candidates<'_>,
        queue: Resource,
        owners: &[u64],
    ) -> Found<'a, S, Req> {
        let index_of = |owner: &u64| self.dispatch.snapshot.index_of(owner & !READINESS);
        let mut indexes: Vec<_> = owners.iter().filter_map(index_of).collect();
        indexes.retain(|&index| offered.contains(index as usize));
        indexes.sort_unstable();
        indexes.dedup();
        let (mut freed, mut busy) = (*offered, Exhausted::default());
        (freed.shortlist, self.is_partial) = (Some(&indexes[..]), true);
        // The rest of the set is as it was, so the call goes on waiting for the whole of it.
        busy.note(Blocked::on(queue, Error::Busy));
        self.survey(&freed, &mut busy).unwrap_or_else(|| {
            let mut blocked = busy
                .into_blocked(self.set)
                .unwrap_or(Blocked::on(queue, Error::Busy));
            blocked.members.retain(|member| *member != queue);
            Err(self.declined(blocked))
        })
    }

    /// Asks every candidate, and has the strategy choose among those with room. `None` if that
    /// places the call nowhere; `busy` then has the others.
    fn survey(
        &mut self,
        offered: &Candidates<'_>,
        busy: &mut Exhausted,
    ) -> Option<Found<'a, S, Req>> {
        let dispatch = self.dispatch;
        self.was_declined = false;
        let ask = |index| {
            dispatch
                .check_provider(index)
                .and_then(|()| dispatch.check_service(index))
        };
        let has_room = |&index: &usize| ask(index).map_err(|blocked| busy.note(blocked)).is_ok();
        let mut open: Vec<_> =
            (offered.iter().filter(has_room).map(|index| index as u32)).collect();
        loop {
            let mut candidates = *offered;
            candidates.shortlist = Some(&open);
            let pick = self.pick(&candidates)?;
            match dispatch.claim(pick.index(), offered.reach) {
                Err(blocked) if is_down(&blocked) || !self.must_wait_for(pick, &blocked) => {
                    busy.note(blocked)
                }
                found => return Some(found),
            }
            open.retain(|&index| index as usize != pick.index());
        }
    }

    /// The strategy's pick among `candidates`. It is never a provider that it ruled out.
    fn pick(&mut self, candidates: &Candidates<'_>) -> Option<Pick> {
        let Dispatch { call, snapshot, .. } = *self.dispatch;
        let any = candidates.draw()?;
        if call.only.is_some() {
            return Some(Pick::Only(any));
        }
        let awaited = call.awaited.take().and_then(|id| snapshot.index_of(id));
        if let Some(index) = awaited.filter(|&index| candidates.contains(index as usize)) {
            return Some(Pick::Prefer(index as usize));
        }
        let pick = match self
            .dispatch
            .strategy()
            .pick(self.dispatch.request, candidates)
        {
            Some(Pick::Prefer(index)) if !candidates.contains(index) => Some(Pick::Prefer(any)),
            pick => pick.filter(|pick| candidates.contains(pick.index())),
        };
        self.was_declined |= pick.is_none();
        pick
    }

    /// Whether a call that `pick` could not take must wait for just that, and try no other.
    fn must_wait_for(&self, pick: Pick, blocked: &Blocked) -> bool {
        let is_the_clusters = blocked.key.owner == WHOLE_CLUSTER;
        if matches!(pick, Pick::Prefer(_))
            && !is_the_clusters
            && blocked.patience == Patience::Answer
        {
            // Moving on would have every provider fetch a permit for this one call.
            let provider = &self.dispatch.snapshot.fleet[pick.index()];
            self.dispatch.call.awaited.set(Some(provider.id));
            return true;
        }
        is_the_clusters || matches!(pick, Pick::Only(_))
    }

    /// If the strategy turned down providers that had room, the call waits in a queue of its own,
    /// so that it holds up no call that could use them. Nothing signals when a strategy changes its
    /// mind, so the call also backs off and tries again.
    fn declined(&self, mut blocked: Blocked) -> Blocked {
        if self.was_declined {
            let Dispatch { call, cx, .. } = *self.dispatch;
            blocked.key.scope = call.seed(&self.dispatch.cluster.random) | 1;
            let retry = cx.now + (cx.now.since(call.began) / 2).max(MIN_RETRY);
            (blocked.until, blocked.may_wake) = (blocked.until.min(retry), true);
            let cause = Some("the strategy chose none of those that could take the call".into());
            blocked.error = Error::NoProvider { cause };
        }
        blocked
    }

    /// Adds what the set as a whole says about when to try again, and remembers a refusal.
    fn finish(&self, subset: &Subset, blocked: &mut Blocked) {
        let Dispatch { cluster, cx, .. } = *self.dispatch;
        if blocked.key.owner != WHOLE_CLUSTER
            && !self.is_partial
            && cluster.context.detector.has_penalties(cx.now)
        {
            let probes = subset
                .iter()
                .filter_map(|index| self.next_trial(index, blocked));
            blocked.until = probes.fold(blocked.until, Time::min);
        }
        blocked.may_wake |= cx.is_overestimate();
        if !self.dispatch.call.may_wait {
            blocked.connected_by = Time::ZERO;
        }
        let is_only_time = !blocked.may_wake && blocked.patience == Patience::MaxWait;
        if blocked.key == self.set && is_only_time && self.is_cacheable() {
            (cluster.refusals).insert(self.set.owner, self.changes, blocked.until);
        }
    }

    /// Whether the call is like any other that finds nobody waiting.
    fn is_cacheable(&self) -> bool {
        let Dispatch { cx, ask, .. } = self.dispatch;
        let is_default = (ask.cost, ask.priority, ask.keys.len()) == (1, 0, 0);
        is_default && cx.is_newcomer() && !cx.is_behind_others()
    }

    fn cached_refusal(&mut self) -> Option<Blocked> {
        let Dispatch { cluster, cx, .. } = *self.dispatch;
        let until = cluster.refusals.get(self.set.owner, self.changes);
        let until = until.filter(|&until| cx.now < until && self.is_cacheable())?;
        self.is_partial = true;
        Some(self.blocked_until(until))
    }

    fn blocked_until(&self, until: Time) -> Blocked {
        Blocked {
            until,
            may_wake: false,
            ..Blocked::on(self.set, Error::Busy)
        }
    }

    fn note_passed_over(&self, index: usize, blocked: &Blocked) {
        let provider = &self.dispatch.snapshot.fleet[index];
        provider.state.on_passed_over();
        let why = match blocked.until {
            Time::NEVER => "not ready or no slot",
            _ => "no token",
        };
        event!(DEBUG, "passed over", provider = provider.name(), why = why);
    }

    /// When a provider that has a penalty could take a call that is `blocked`.
    fn next_trial(&self, index: usize, blocked: &Blocked) -> Option<Time> {
        let Dispatch { snapshot, cx, .. } = *self.dispatch;
        let state = &snapshot.fleet[index].state;
        if state.availability.is_down() || state.admits(Reach::Well, None, cx.now) {
            return None;
        }
        if blocked.error == Error::Busy && !snapshot.policy.health.is_absolute() {
            state.health.on_needed();
        }
        let due = state.health.admits_at();
        // That may have made it due. If so, it can still be waiting for the fleet's allowance of trials.
        let is_pending = due > cx.now || state.admits(Reach::Well, None, cx.now);
        let probe = due.max(cx.now.plus_nanos(1));
        is_pending.then(|| match self.dispatch.check_provider(index) {
            Err(blocked) if !blocked.may_wake => blocked.until.max(probe),
            _ => probe,
        })
    }

    /// The earliest turn of a newcomer that has a cost of `ahead` queued before it.
    ///
    /// However that cost is divided among the providers, one of them must serve its whole part, so
    /// the least of their times is never too late. Dividing by rate makes it close as well.
    fn forecast(&self, ahead: u64, candidates: &Candidates<'_>) -> Blocked {
        let (dispatch, now) = (self.dispatch, self.dispatch.cx.now);
        let turn_behind = |index: usize, cost: u64| {
            let ask = dispatch.ask.behind(cost);
            match (dispatch.snapshot.members[index].limiters.default)
                .check(&ask)
                .err()?
                .wait
            {
                Wait::Until(time) => Some(time),
                Wait::Never => Some(Time::NEVER),
                _ => None,
            }
        };
        let turn = || {
            let is_forecast =
                candidates.subset().len() <= MAX_FORECAST && dispatch.policy.has_default_limits();
            let rate = |index| {
                let wait = turn_behind(index, MEASURING_COST)?.nanos_since(now).max(1);
                Some((index, 1.0 / wait as f64))
            };
            let rates = is_forecast.then(|| candidates.iter().map(rate).collect());
            let rates: SmallVec<[_; 16]> = rates.flatten()?;
            let total: f64 = rates.iter().map(|(_, rate)| rate).sum();
            let share = |rate: f64| (ahead as f64 * (rate / total)) as u64;
            (rates
                .iter()
                .map(|&(index, rate)| turn_behind(index, share(rate))))
            .min()?
        };
        match turn() {
            Some(Time::NEVER) => Blocked::for_good(Error::TooCostly),
            Some(until) => self.blocked_until(until),
            None => Blocked::on(self.set, Error::Busy),
        }
    }
}

fn is_down(blocked: &Blocked) -> bool {
    matches!(blocked.error, Error::NoProvider { .. })
}
