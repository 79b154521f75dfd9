//! A sliding window counter. Permits are counted in a fixed number of groups, and each group expires
//! whole, so memory does not grow with the limit.

use std::collections::VecDeque;

use crate::limit::ask::{Ask, Wait};
use crate::time::Time;

/// How a window groups its permits and when it forgets them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::limit) struct Window {
    pub(in crate::limit) nanos: u64,
    pub(in crate::limit) buckets: u32,
    /// Whether a group counts for a whole window after its last permit, not after its start.
    pub(in crate::limit) strict: bool,
}

impl Window {
    /// The bucket that holds `offset`: where it starts, and where the next one does.
    fn bucket(self, offset: u64) -> (u64, u64) {
        let (length, buckets) = (u128::from(self.nanos), u128::from(self.buckets));
        let index = u128::from(offset) * buckets / length;
        let start = |index: u128| u64::try_from((index * length).div_ceil(buckets));
        (
            start(index).unwrap_or(u64::MAX),
            start(index + 1).unwrap_or(u64::MAX),
        )
    }
}

/// What a window limiter remembers.
#[derive(Clone, Debug)]
pub struct WindowCounter {
    /// Oldest first.
    groups: VecDeque<Group>,
    used: u64,
    origin: Time,
    /// The latest date seen. An older permit is counted as of this one, which errs on the safe side.
    latest: Time,
    /// The span of the newest group.
    open: (Time, Time),
}

#[derive(Clone, Copy, Debug)]
struct Group {
    expires: Time,
    permits: u64,
}

impl WindowCounter {
    pub(super) fn new(window: Window, limit: u32, now: Time) -> Self {
        Self {
            groups: VecDeque::with_capacity(limit.min(window.buckets + 1) as usize),
            used: 0,
            origin: now,
            latest: now,
            open: (now, now),
        }
    }

    /// The permits that count at `now`.
    #[inline]
    pub(super) fn used(&mut self, now: Time) -> u64 {
        self.latest = self.latest.max(now);
        while let Some(expired) = self
            .groups
            .pop_front_if(|group| group.expires <= self.latest)
        {
            self.used -= expired.permits;
        }
        self.used
    }

    #[inline]
    pub(super) fn fits(&mut self, window: Window, limit: u64, ask: &Ask<'_>) -> Result<(), Wait> {
        let need = ask.need();
        if self.used(ask.now).saturating_add(need) <= limit {
            Ok(())
        } else if u64::from(ask.cost) > limit {
            Err(Wait::Never)
        } else {
            Err(Wait::Until(self.room_at(window, limit, need)))
        }
    }

    /// When `need` more permits will have fitted, if they are taken as soon as they can be.
    pub(super) fn room_at(&self, window: Window, limit: u64, need: u64) -> Time {
        let full_windows = need.saturating_sub(1) / limit;
        let mut excess = (self.used + (need - full_windows * limit)).saturating_sub(limit);
        let mut first_round = self.start_of(window, self.latest);
        for group in &self.groups {
            if excess == 0 {
                break;
            }
            excess = excess.saturating_sub(group.permits);
            first_round = group.expires;
        }
        first_round.plus_nanos(full_windows.saturating_mul(window.nanos))
    }

    /// The moment from which a permit taken at `time` counts for one window.
    fn start_of(&self, window: Window, time: Time) -> Time {
        match window.strict {
            true => time,
            false => self
                .origin
                .plus_nanos(window.bucket(time.nanos_since(self.origin)).0),
        }
    }

    #[inline]
    pub(super) fn add(&mut self, window: Window, permits: u64) {
        let now = self.latest;
        self.used += permits;
        match self.groups.back_mut() {
            Some(newest) if now < self.open.1 => {
                newest.permits += permits;
                if window.strict {
                    newest.expires = newest.expires.max(now.plus_nanos(window.nanos));
                }
            }
            _ if permits == 0 => {}
            _ => self.open_group(window, permits),
        }
    }

    fn open_group(&mut self, window: Window, permits: u64) {
        let (_, end) = window.bucket(self.latest.nanos_since(self.origin));
        self.open = (self.latest, self.origin.plus_nanos(end));
        let expires = self.start_of(window, self.latest).plus_nanos(window.nanos);
        self.groups.push_back(Group { expires, permits });
    }

    /// Takes back permits that are still in the newest group.
    pub(super) fn refund(&mut self, ask: &Ask<'_>) {
        if let Some(newest) = self.groups.back_mut()
            && ask.now >= self.open.0
        {
            let permits = newest.permits.min(ask.cost.into());
            newest.permits -= permits;
            self.used -= permits;
        }
    }

    /// Makes what is counted now count under a window of another length.
    pub(super) fn reshape(&mut self, old: Window, new: Window, now: Time) {
        self.used(now);
        if old != new {
            for group in &mut self.groups {
                let counted_from = group.expires.as_nanos().saturating_sub(old.nanos);
                group.expires = Time::from_nanos(counted_from).plus_nanos(new.nanos);
            }
            self.open.1 = self.latest;
        }
    }
}
