//! Lets a transport declare its own provider down.

use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::time::Instant;

use super::availability::DownReason;
use super::state::State;
use crate::sync::{Lock, Mutex};
use crate::time::CENTURY;

/// Declares one provider down or up. Attach a clone with [`Description::switch`](super::Description::switch).
///
/// A service that is not ready is only busy, and hashed calls wait for it. Down moves them on.
#[derive(Clone, Debug, Default)]
pub struct DownSwitch(Arc<Mutex<Position>>);

#[derive(Debug, Default)]
struct Position {
    cause: Option<Arc<str>>,
    paused_until: Option<Instant>,
    connected_by: Option<Instant>,
    provider: Weak<State>,
}

/// Two switches are equal if they are clones of one.
impl PartialEq for DownSwitch {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl DownSwitch {
    /// A switch that starts up.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sends the provider no more calls. The cause shows in the status.
    pub fn down(&self, cause: impl fmt::Display) {
        self.change(|state| state.cause = Some(cause.to_string().into()));
    }

    /// Takes back [`down`](Self::down). If the provider was down and is ejected, it is probed at once.
    pub fn up(&self) {
        self.change(|state| state.cause = None);
    }

    /// Says that the service is not ready because it is connecting, which takes at most `within`.
    /// Calls that have nowhere else to go then wait for it past their `max_wait`. Zero ends that.
    pub fn connecting(&self, within: Duration) {
        self.change(|state| state.connected_by = Some(Instant::now() + within.min(CENTURY)));
    }

    /// Sends the provider no calls for a while. For a pause that one response asks for, a classifier's
    /// [`Verdict::retry_after`](crate::Verdict::retry_after) is better, since it costs no call.
    pub fn pause(&self, span: Duration) {
        let until = Instant::now() + span.min(CENTURY);
        self.change(|state| state.paused_until = state.paused_until.max(Some(until)));
    }

    pub(crate) fn attach(&self, provider: &Arc<State>) {
        self.change(|state| state.provider = Arc::downgrade(provider));
    }

    /// Lets go of `provider`, unless the switch has moved on to another.
    pub(crate) fn detach(&self, provider: &Arc<State>) {
        let mut state = self.0.locked();
        if state.provider.as_ptr() == Arc::as_ptr(provider) {
            state.provider = Weak::new();
        }
    }

    fn change<T>(&self, change: impl FnOnce(&mut Position) -> T) -> T {
        let mut state = self.0.locked();
        let result = change(&mut state);
        if let Some(provider) = state.provider.upgrade() {
            let left = state.connected_by.map(|by| by - Instant::now());
            provider.set_connecting(left.unwrap_or_default());
            match &state.cause {
                Some(cause) => provider.set_down(DownReason::Switch, Some(cause)),
                None => provider.set_up(DownReason::Switch),
            }
            let pause = state
                .paused_until
                .take()
                .map(|until| until - Instant::now());
            pause.into_iter().for_each(|span| provider.pause(span));
        }
        result
    }
}
