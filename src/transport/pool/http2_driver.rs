//! The task that runs one HTTP/2 connection, and tells the pool of its `SETTINGS`, its `GOAWAY` and
//! its silence as each arrives.

use std::future::poll_fn;
use std::mem::take;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use h2::client::{Builder, Connection, SendRequest};
use h2::{Ping, PingPong};
use tokio::time::{Instant, Sleep, sleep, timeout};
use tower::BoxError;

use super::Pool;
use super::http2::{CONNECTION_WINDOW, Freshness, Link};
use super::http2_shared::Shared;
use super::liveness::{Action, GREETING_TIMEOUT, Greeting, Liveness, Usage};
use super::wire::Wire;
use crate::provider::connection::Protocol;
use crate::sync::Lock;
use crate::transport::connector::BoxIo;
use crate::transport::dial::Dialer;

/// Large frames cost fewer reads and wake-ups, up to about this size. h2 holds one whole before it
/// gives out any of it.
const MAX_FRAME: u32 = 256 << 10;
/// Unread frames are joined each time that this many bytes have come.
const COMPACT_EVERY: usize = 1 << 20;

struct Greeted {
    sender: SendRequest<Bytes>,
    connection: Connection<Wire, Bytes>,
    wire: Wire,
}

/// Waits for the peer's `SETTINGS`, because the kernel of a frozen one still accepts.
async fn greet(dialer: &Dialer, stream: BoxIo) -> Result<Greeted, BoxError> {
    let wire = Wire::new(stream);
    let (sender, mut connection) = Builder::new()
        .enable_push(false)
        .initial_window_size(dialer.stream_window)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(MAX_FRAME)
        .max_header_list_size(dialer.max_header_bytes)
        // The first SETTINGS raises this, which is how its arrival shows.
        .initial_max_send_streams(0)
        .handshake(wire.clone())
        .await?;
    poll_fn(|cx| {
        let (is_closed, mut stream) = (
            Pin::new(&mut connection).poll(cx)?.is_ready(),
            wire.stream(),
        );
        stream.send(cx, false);
        Poll::Ready(match (is_closed, stream.was_heard) {
            (true, true) => Err("the peer closed the connection at once".into()),
            (true, false) => Err("the peer closed the connection without speaking HTTP/2".into()),
            _ if connection.max_concurrent_send_streams() == 0 => return Poll::Pending,
            _ => Ok::<_, BoxError>(()),
        })
    })
    .await?;
    Ok(Greeted {
        sender,
        connection,
        wire,
    })
}

/// Shakes hands on `stream`, and gives the connection to the pool.
pub(super) async fn add(pool: &Arc<Pool>, stream: BoxIo) -> Result<(), BoxError> {
    let began = Instant::now();
    let mut greeted = greet(&pool.dialer, stream).await?;
    let (now, shared) = (Instant::now(), Arc::default());
    let (id, keep_alive) = pool.update(|state| {
        state.on_connected(Protocol::Http2);
        let id = state.http2.add(greeted.sender, Arc::clone(&shared));
        if state.is_closed {
            state.http2.close();
        }
        (id, state.http2.keep_alive)
    });
    let mut driver = Driver {
        pool: Arc::clone(pool),
        id,
        pings: keep_alive.and_then(|_| greeted.connection.ping_pong()),
        connection: greeted.connection,
        wire: greeted.wire,
        uncompacted: 0,
        has_many_calls: false,
        shared,
        liveness: Liveness::new(keep_alive, now - began, now),
        timer: Box::pin(sleep(Duration::ZERO)),
        is_resting: false,
        greeting: None,
        last_call: (Some(0), now),
    };
    pool.runtime.spawn(poll_fn(move |cx| driver.poll(cx)));
    Ok(())
}

struct Driver {
    pool: Arc<Pool>,
    id: u64,
    connection: Connection<Wire, Bytes>,
    pings: Option<PingPong>,
    wire: Wire,
    /// Bytes read since unread frames were last joined.
    uncompacted: usize,
    /// Whether it had several calls when the peer was last heard.
    has_many_calls: bool,
    shared: Arc<Shared>,
    liveness: Liveness,
    timer: Pin<Box<Sleep>>,
    /// Whether the timer is off.
    is_resting: bool,
    greeting: Option<BoxFuture<'static, Greeting>>,
    /// How many calls it had had when it was last seen busy, and when that was.
    last_call: (Option<u64>, Instant),
}

impl Driver {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        // Its error reaches the calls that it concerns.
        if Pin::new(&mut self.connection).poll(cx).is_ready() {
            return Poll::Ready(());
        }
        let mut must_look = self.liveness.is_waiting();
        let (was_heard, bytes) = {
            let mut stream = self.wire.stream();
            stream.send(cx, self.has_many_calls);
            (take(&mut stream.was_heard), take(&mut stream.bytes_read))
        };
        self.uncompacted += bytes;
        if self.uncompacted >= COMPACT_EVERY {
            self.uncompacted = 0;
            self.shared.compact();
        }
        if was_heard {
            self.on_heard(bytes);
        }
        if let Some(Poll::Ready(greeting)) =
            (self.greeting.as_mut()).map(|greeting| greeting.as_mut().poll(cx))
        {
            self.greeting = None;
            self.liveness.on_greeting(greeting, Instant::now());
            must_look = true;
        }
        while take(&mut must_look) || (!self.is_resting && self.timer.as_mut().poll(cx).is_ready())
        {
            if self.look(cx).is_ready() {
                return Poll::Ready(());
            }
        }
        Poll::Pending
    }

    /// `SETTINGS` and `GOAWAY` can only have come with a read.
    fn on_heard(&mut self, bytes: usize) {
        let advertised = self.connection.max_concurrent_send_streams();
        let mut state = self.pool.state.locked();
        let link = state.http2.get(self.id);
        self.liveness
            .on_heard(usage(link.as_deref()), bytes, Instant::now());
        let Some(link) = link else { return };
        self.has_many_calls = link.open > 1;
        let was = std::mem::replace(&mut link.advertised, advertised);
        let freshness = std::mem::replace(&mut link.freshness, Freshness::Fresh);
        if link.error().is_some() {
            drop(state);
            self.pool.update(|state| state.retire(self.id));
        } else if was != advertised || freshness != Freshness::Fresh {
            state.wake();
        }
    }

    /// Does what is due, and sets the timer. `Ready` if the peer is dead.
    fn look(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let now = Instant::now();
        let wake_at = loop {
            let usage = self.with_link(|link| usage(link.as_deref()));
            if usage.has_calls || usage.opened != self.last_call.0 {
                self.last_call = (usage.opened, now);
            }
            match self
                .liveness
                .next(usage, || self.shared.may_be_blocked(), now)
            {
                Action::Wait(until) => break until,
                Action::MarkStale => self.with_link(|link| {
                    link.into_iter().for_each(|link| {
                        (link.freshness, link.driver) = (Freshness::Stale, cx.waker().clone());
                    });
                }),
                Action::Probe => {
                    // It fails only while an earlier one is unanswered, which will do as well.
                    (self
                        .connection
                        .set_initial_window_size(self.pool.dialer.stream_window))
                    .ok();
                    cx.waker().wake_by_ref();
                }
                Action::Ping => self.ping(cx),
                Action::Greet => {
                    self.greeting = Some(Box::pin(greet_again(Arc::clone(&self.pool.dialer))));
                    cx.waker().wake_by_ref();
                }
                Action::Suspect => self.pool.update(|state| {
                    state.http2.failed_probes += 1;
                    state.retire(self.id);
                }),
                Action::HangUp => {
                    self.shared
                        .close_cause
                        .get_or_init(|| "the peer has stopped answering".into());
                    return Poll::Ready(());
                }
            }
        };
        let wake_at = wake_at.into_iter().chain(self.close_if_spare(now)).min();
        self.wire.stream().shrink();
        self.is_resting = wake_at.is_none();
        wake_at.inspect(|&time| self.timer.as_mut().reset(time));
        Poll::Pending
    }

    /// Closes a connection that is idle and not the last. Returns when it will have been idle long enough.
    fn close_if_spare(&self, now: Instant) -> Option<Instant> {
        let due = self.last_call.1 + self.pool.dialer.max_idle;
        if now < due {
            return Some(due);
        }
        self.pool.update(|state| {
            if state.http2.len() > 1 && state.http2.get(self.id).is_some_and(|link| link.open == 0)
            {
                state.retire(self.id);
            }
        });
        None
    }

    fn ping(&mut self, cx: &mut Context<'_>) {
        if let Some(pings) = &mut self.pings {
            // h2 sends no ping until the last one's answer has been taken.
            drop(pings.poll_pong(cx));
            pings.send_ping(Ping::opaque()).ok();
        }
    }

    fn with_link<T>(&self, read: impl FnOnce(Option<&mut Link>) -> T) -> T {
        read(self.pool.state.locked().http2.get(self.id))
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.pool.update(|state| state.retire(self.id));
    }
}

/// A retired connection is open only for as long as it has calls.
fn usage(link: Option<&Link>) -> Usage {
    Usage {
        has_calls: link.is_none_or(|link| link.open > 0),
        opened: link.map(|link| link.opened),
        is_wanted: link.is_some_and(|link| link.freshness == Freshness::Wanted),
    }
}

async fn greet_again(dialer: Arc<Dialer>) -> Greeting {
    let greeting = async { greet(&dialer, dialer.open(Some(Protocol::Http2)).await?.0).await };
    match timeout(GREETING_TIMEOUT, greeting).await {
        Ok(Ok(_)) => Greeting::Answered,
        Ok(Err(_)) => Greeting::Refused,
        Err(_) => Greeting::Silent,
    }
}
