//! The providers that a search found busy, summed up as one thing to wait for.

use super::state::Blocked;
use crate::error::Error;
use crate::queue::{Patience, Resource};

#[derive(Default)]
pub(super) struct Exhausted {
    soonest: Option<Blocked>,
    members: Vec<Resource>,
    /// The greatest of their scopes.
    scope: u64,
    is_too_costly_for_some: bool,
}

impl Exhausted {
    pub(super) fn note(&mut self, blocked: Blocked) {
        self.is_too_costly_for_some |= blocked.error == Error::TooCostly;
        if blocked.error != Error::Busy {
            return;
        }
        self.members.push(blocked.key);
        // If its own key is spent anywhere, the call must not hold up the other keys.
        self.scope = self.scope.max(blocked.key.scope);
        let Some(soonest) = &mut self.soonest else {
            self.soonest = Some(blocked);
            return;
        };
        soonest.may_wake |= blocked.may_wake;
        soonest.connected_by = soonest.connected_by.max(blocked.connected_by);
        if soonest.patience != blocked.patience {
            soonest.patience = Patience::MaxWait;
        }
        if blocked.until < soonest.until {
            (soonest.until, soonest.key) = (blocked.until, blocked.key);
        }
    }

    pub(super) fn into_blocked(self, set: Resource) -> Option<Blocked> {
        let Some(mut soonest) = self.soonest else {
            return (self.is_too_costly_for_some).then(|| Blocked::for_good(Error::TooCostly));
        };
        // A call that is too large for some providers joins the queue of the soonest of the others,
        // and so holds up no call that the small ones could take.
        if !self.is_too_costly_for_some {
            soonest.key = Resource {
                scope: self.scope,
                ..set
            };
        }
        soonest.members = self.members;
        Some(soonest)
    }
}
