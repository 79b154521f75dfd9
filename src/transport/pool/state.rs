//! What a pool knows: which connections have room, whether another is wanted, and whether the
//! provider can be reached.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use bytes::Bytes;
use h2::client::SendRequest;
use tokio::time::Instant;

use super::Pool;
use super::http1::{self, Http1Pool};
use super::http2::{self, Http2Pool, Retired};
use crate::provider::connection::Protocol;
use crate::random::{Random, below};
use crate::transport::dial::Dialer;

const FIRST_BACKOFF: Duration = Duration::from_millis(50);
/// After this many connections in a row that the peer closed unused, the next waits for a call.
const MAX_UNUSED: u32 = 2;

pub(super) struct State {
    pub(super) http1: Http1Pool,
    pub(super) http2: Http2Pool,
    /// What the provider spoke when it was last reached.
    pub(super) protocol: Option<Protocol>,
    pub(super) dial: Dial,
    /// Why it is down, if it has no connection and the last try at one failed.
    pub(super) unreachable: Option<Arc<str>>,
    /// Each check's latest verdict, by its number.
    pub(super) checks: BTreeMap<usize, Option<Result<(), String>>>,
    pub(super) is_closed: bool,
    /// What the switch was last told: why it is down, and whether it is connecting.
    pub(super) published: (Option<Option<Arc<str>>>, bool),
    /// Failures to connect since the provider last worked.
    pub(super) failures: u32,
    unused_in_a_row: u32,
    max_backoff: Duration,
    waiters: Vec<Waker>,
}

/// What the dialing task is to do.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Dial {
    Nothing,
    Now,
    NotBefore(Instant),
}

/// A place for one call.
pub(super) enum Room {
    Stream(http2::Lease, SendRequest<Bytes>),
    Idle(http1::Lease),
    Unopened(http1::Slot),
}

impl State {
    pub(super) fn new(dialer: &Dialer) -> Self {
        Self {
            http1: Http1Pool::new(dialer),
            http2: Http2Pool::new(dialer),
            protocol: None,
            dial: Dial::Now,
            unreachable: None,
            checks: BTreeMap::new(),
            is_closed: false,
            published: (None, false),
            failures: 0,
            unused_in_a_row: 0,
            max_backoff: dialer.max_backoff,
            waiters: Vec::new(),
        }
    }

    pub(super) fn has_room(&self) -> bool {
        match self.protocol {
            None => false,
            Some(Protocol::Http1) => self.http1.has_room(),
            // With no connection and none on its way, the call itself asks for one.
            Some(Protocol::Http2) => {
                self.http2.has_room() || (self.http2.is_empty() && self.dial == Dial::Nothing)
            }
        }
    }

    pub(super) fn is_full(&self) -> bool {
        !self.has_room() && self.protocol.is_some() && !self.is_connecting() && !self.can_grow()
    }

    pub(super) fn take_room(&mut self, pool: &Arc<Pool>, is_upgrade: bool) -> Option<Room> {
        match self.protocol.filter(|_| !self.is_closed)? {
            Protocol::Http2 if !is_upgrade => {
                let (lease, sender) = self.http2.take_stream(pool)?;
                Some(Room::Stream(lease, sender))
            }
            _ => (self.http1.take_idle(pool).map(Room::Idle))
                .or_else(|| self.http1.take_slot(pool).map(Room::Unopened)),
        }
    }

    /// Asks for another HTTP/2 connection if all are full (gRFC A105). Returns whether that is news.
    pub(super) fn want_connection(&mut self) -> bool {
        let is_wanted = self.can_grow() && !self.http2.has_room();
        if is_wanted {
            self.dial = Dial::Now;
        }
        is_wanted
    }

    fn can_grow(&self) -> bool {
        self.protocol == Some(Protocol::Http2)
            && self.dial == Dial::Nothing
            && self.http2.can_grow()
    }

    pub(super) fn on_connected(&mut self, protocol: Protocol) {
        (self.protocol, self.unreachable, self.dial) = (Some(protocol), None, Dial::Nothing);
        if protocol == Protocol::Http1 {
            self.failures = 0;
        }
    }

    /// Backs off exponentially. The provider is down unless other connections still work.
    pub(super) fn on_dial_failed(&mut self, cause: &str) {
        if self.http2.is_empty() && !self.http1.has_connections() {
            self.unreachable = Some(cause.into());
        }
        let backoff = FIRST_BACKOFF.saturating_mul(2_u32.saturating_pow(self.failures));
        // From half of it to all of it, so that clients do not return together.
        let half = backoff.min(self.max_backoff) / 2;
        let jitter =
            Duration::from_micros(below(Random::default().next(), half.as_micros() as u64));
        self.dial = Dial::NotBefore(Instant::now() + half + jitter);
        self.failures = self.failures.saturating_add(1);
    }

    pub(super) fn on_backoff_over(&mut self) {
        self.dial = match self.unreachable {
            Some(_) => Dial::Now,
            None => Dial::Nothing,
        };
    }

    /// Gives an HTTP/2 connection no more calls, and replaces it if it was the last.
    pub(super) fn retire(&mut self, id: u64) {
        match self.http2.retire(id) {
            None => return,
            Some(Retired::ClosedAtOnce) => {
                return self.on_dial_failed("the peer closed the connection at once");
            }
            Some(Retired::Unused) => self.unused_in_a_row += 1,
            Some(Retired::Served) => self.unused_in_a_row = 0,
        }
        self.failures = 0;
        if self.http2.is_empty() && self.dial != Dial::Now {
            self.dial = match self.unused_in_a_row < MAX_UNUSED {
                true => Dial::Now,
                false => Dial::Nothing,
            };
        }
    }

    pub(super) fn down_cause(&self) -> Option<Arc<str>> {
        let check = || (self.checks.values().flatten()).find_map(|verdict| verdict.as_ref().err());
        (self.unreachable.clone())
            .or_else(|| Some(format!("it failed its health check: {}", check()?).into()))
    }

    pub(super) fn awaits_check(&self) -> bool {
        self.checks.values().any(Option::is_none)
    }

    pub(super) fn is_connecting(&self) -> bool {
        self.dial == Dial::Now && self.unreachable.is_none()
    }

    pub(super) fn needs_dialing(&self) -> bool {
        self.dial != Dial::Nothing
    }

    pub(super) fn close(&mut self) {
        self.is_closed = true;
        self.http1.close();
        self.http2.close();
    }

    pub(super) fn register(&mut self, waker: &Waker) {
        // Looking further back would make a burst of waiters quadratic.
        if !(self.waiters.iter().rev().take(32)).any(|known| known.will_wake(waker)) {
            self.waiters.push(waker.clone());
        }
    }

    pub(super) fn wake(&mut self) {
        self.waiters.drain(..).for_each(Waker::wake);
    }
}
