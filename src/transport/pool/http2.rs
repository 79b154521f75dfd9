//! The HTTP/2 connections that take new calls, and the count of each one's streams.
//!
//! Calls fill the oldest connection first, so those that a burst added fall idle and are closed.

use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use h2::Reason;
use h2::client::SendRequest;
use tokio::time::Instant;

use super::Pool;
use super::http2_shared::Shared;
use crate::sync::Lock;
use crate::trace::event;
use crate::transport::dial::Dialer;

/// The largest window that HTTP/2 allows, which every connection has.
pub(super) const CONNECTION_WINDOW: u32 = (1 << 31) - 1;
/// A connection that the peer closes sooner than this, unused, counts as a failure to connect.
const SHORT_LIFE: Duration = Duration::from_millis(50);

pub(super) struct Http2Pool {
    links: Vec<Link>,
    last_id: u64,
    max_links: usize,
    /// So many unread streams still leave room in the connection's window for each of them.
    max_streams: usize,
    /// The interval and the timeout of pings.
    pub(super) keep_alive: Option<(Duration, Duration)>,
    pub(super) failed_probes: u64,
}

/// One connection.
pub(super) struct Link {
    id: u64,
    sender: SendRequest<Bytes>,
    pub(super) driver: Waker,
    shared: Arc<Shared>,
    since: Instant,
    /// The peer's `SETTINGS_MAX_CONCURRENT_STREAMS`.
    pub(super) advertised: usize,
    /// Lowered when the peer refuses a stream below that, and raised by one for each answer.
    accepted: usize,
    pub(super) open: usize,
    /// How many streams it has ever had.
    pub(super) opened: u64,
    pub(super) freshness: Freshness,
}

/// Whether the peer has been heard lately enough for a call to be entrusted to the connection.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Freshness {
    Fresh,
    Stale,
    /// Stale, and a call waits for a probe's answer.
    Wanted,
}

/// What a connection that takes no more calls says about the provider.
pub(super) enum Retired {
    Served,
    Unused,
    ClosedAtOnce,
}

impl Http2Pool {
    pub(super) fn new(dialer: &Dialer) -> Self {
        Self {
            links: Vec::new(),
            last_id: 0,
            max_links: dialer.max_http2_connections,
            max_streams: (CONNECTION_WINDOW / dialer.stream_window) as usize,
            keep_alive: dialer.keep_alive,
            failed_probes: 0,
        }
    }

    /// Returns the connection's id.
    pub(super) fn add(&mut self, sender: SendRequest<Bytes>, shared: Arc<Shared>) -> u64 {
        self.last_id += 1;
        self.links.push(Link {
            id: self.last_id,
            advertised: sender.current_max_send_streams(),
            sender,
            driver: Waker::noop().clone(),
            shared,
            since: Instant::now(),
            accepted: self.max_streams,
            open: 0,
            opened: 0,
            freshness: Freshness::Fresh,
        });
        self.last_id
    }

    pub(super) fn get(&mut self, id: u64) -> Option<&mut Link> {
        self.links.iter_mut().find(|link| link.id == id)
    }

    pub(super) fn len(&self) -> usize {
        self.links.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.links.is_empty()
    }

    pub(super) fn can_grow(&self) -> bool {
        self.links.len() < self.max_links
    }

    pub(super) fn has_room(&self) -> bool {
        self.links.iter().any(Link::has_room)
    }

    /// A stream on a fresh connection. If only a stale one has room, that is probed.
    pub(super) fn take_stream(&mut self, pool: &Arc<Pool>) -> Option<(Lease, SendRequest<Bytes>)> {
        let is_usable = |link: &&mut Link| link.has_room() && link.freshness == Freshness::Fresh;
        let Some(link) = self.links.iter_mut().find(is_usable) else {
            let stale = self.links.iter_mut().find(|link| link.has_room())?;
            if std::mem::replace(&mut stale.freshness, Freshness::Wanted) == Freshness::Stale {
                stale.driver.wake_by_ref();
            }
            return None;
        };
        (link.open, link.opened) = (link.open + 1, link.opened + 1);
        let lease = Lease {
            pool: Arc::clone(pool),
            id: link.id,
            shared: Arc::clone(&link.shared),
            is_first: link.opened == 1,
            had_company: link.open > 1,
            was_answered: false,
        };
        Some((lease, link.sender.clone()))
    }

    /// h2 closes the connection once its streams have ended.
    pub(super) fn retire(&mut self, id: u64) -> Option<Retired> {
        let mut link = (self.links).remove(self.links.iter().position(|link| link.id == id)?);
        let go_away = link
            .error()
            .filter(is_failed_go_away)
            .map(|error| error.to_string());
        let cause = go_away.map(|cause| link.shared.close_cause.get_or_init(|| cause));
        // h2 shows a GOAWAY's debug data only in its message.
        if cause.is_some_and(|cause| cause.contains("too_many_pings"))
            && let Some((interval, _)) = &mut self.keep_alive
        {
            // gRFC A8.
            *interval = (*interval * 2).min(crate::time::CENTURY);
            event!(WARN, "too many pings; sending fewer", interval = interval);
        }
        Some(match link.opened {
            0 if link.since.elapsed() < SHORT_LIFE => Retired::ClosedAtOnce,
            0 if link.freshness == Freshness::Fresh => Retired::Unused,
            _ => Retired::Served,
        })
    }

    pub(super) fn close(&mut self) {
        self.links.clear();
    }
}

impl Link {
    fn has_room(&self) -> bool {
        self.open < self.advertised.min(self.accepted)
    }

    /// Why it can open no more streams, as after a `GOAWAY`.
    pub(super) fn error(&mut self) -> Option<h2::Error> {
        error_of(&mut self.sender)
    }
}

pub(super) fn error_of(sender: &mut SendRequest<Bytes>) -> Option<h2::Error> {
    match sender.poll_ready(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(Err(error)) => Some(error),
        _ => None,
    }
}

/// Whether it is a `GOAWAY` for an error, and not for recycling.
pub(super) fn is_failed_go_away(error: &h2::Error) -> bool {
    error.is_go_away() && error.reason() != Some(Reason::NO_ERROR)
}

/// One counted stream.
pub(super) struct Lease {
    pub(super) pool: Arc<Pool>,
    id: u64,
    pub(super) shared: Arc<Shared>,
    /// Whether it was its connection's first.
    pub(super) is_first: bool,
    /// Whether other streams were open when it began.
    had_company: bool,
    pub(super) was_answered: bool,
}

impl Lease {
    /// Retires its connection. The driver would too, but perhaps after the call had come back to it.
    pub(super) fn retire(&self) {
        self.pool.update(|state| state.retire(self.id));
    }

    /// Notes that the peer refused the stream. Returns whether other streams can be the reason.
    pub(super) fn on_refused(&self) -> bool {
        let mut state = self.pool.state.locked();
        state.http2.get(self.id).is_none_or(|link| {
            link.accepted = link.accepted.min(link.open - 1).max(1);
            self.had_company
        })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut state = self.pool.state.locked();
        let max_streams = state.http2.max_streams;
        if let Some(link) = state.http2.get(self.id) {
            link.open -= 1;
            link.accepted = (link.accepted + usize::from(self.was_answered)).min(max_streams);
            state.wake();
        }
    }
}
