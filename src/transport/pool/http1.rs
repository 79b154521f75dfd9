//! HTTP/1.1 connections, through hyper: opened on demand, reused last in first out, and closed when idle.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;
use hyper::client::conn::TrySendError;
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper_util::rt::TokioIo;
use tokio::time::{Instant, sleep};
use tower::BoxError;

use super::{Pool, Reply};
use crate::error::{TransportError, in_full};
use crate::provider::connection::Protocol;
use crate::report::Outcome;
use crate::sync::{Lock, Mutex};
use crate::transport::Request;
use crate::transport::body::{RequestBody, ResponseBody, blame};
use crate::transport::connector::BoxIo;
use crate::transport::dial::Dialer;

/// How long a connection that only tested the provider waits for a call. It may hold a whole worker.
const UNUSED_LIFE: Duration = Duration::from_millis(100);
/// How long a server's idle timeout is remembered. What looked like one may have been a reload.
const LEARNED_FOR: Duration = Duration::from_secs(60);

type Sender = SendRequest<RequestBody>;

pub(super) struct Http1Pool {
    /// The longest idle first.
    idle: Vec<Idle>,
    /// Connections that are open, and those being opened.
    slots: usize,
    connected: usize,
    max_slots: usize,
    max_idle: Duration,
    /// Less than the server was seen to allow, and when. A request that meets its close is lost.
    learned_idle: Option<(Duration, Instant)>,
}

struct Idle {
    sender: Sender,
    link: Arc<Link>,
    since: Instant,
    is_unused: bool,
}

/// What a connection's task shares with its calls.
#[derive(Default)]
struct Link {
    /// Its sender, from the end of a call until hyper is ready for the next.
    finishing: Mutex<Option<Sender>>,
    /// Whether the task lets the other ready tasks run before it writes. tokio would run it straight
    /// after its caller, and writes that go one by one each pay to wake the server.
    must_yield: AtomicBool,
}

impl Http1Pool {
    pub(super) fn new(dialer: &Dialer) -> Self {
        Self {
            idle: Vec::new(),
            slots: 0,
            connected: 0,
            max_slots: dialer.max_http1_connections,
            max_idle: dialer.max_idle,
            learned_idle: None,
        }
    }

    pub(super) fn has_room(&self) -> bool {
        !self.idle.is_empty() || self.slots < self.max_slots
    }

    pub(super) fn has_connections(&self) -> bool {
        self.connected > 0
    }

    pub(super) fn take_idle(&mut self, pool: &Arc<Pool>) -> Option<Lease> {
        let now = (!self.idle.is_empty()).then(Instant::now)?;
        loop {
            let idle = self.idle.pop()?;
            if idle.sender.is_ready() && now < self.expiry(&idle) {
                let has_other_calls = self.connected > self.idle.len() + 1;
                idle.link.must_yield.store(has_other_calls, Relaxed);
                return Some(Lease {
                    pool: Arc::clone(pool),
                    sender: Some(idle.sender),
                    link: idle.link,
                    is_new: false,
                });
            }
        }
    }

    pub(super) fn take_slot(&mut self, pool: &Arc<Pool>) -> Option<Slot> {
        (self.slots < self.max_slots).then(|| self.add_slot(pool))
    }

    pub(super) fn close(&mut self) {
        self.idle.clear();
    }

    fn add_slot(&mut self, pool: &Arc<Pool>) -> Slot {
        self.slots += 1;
        let (pool, link) = (Arc::clone(pool), None);
        Slot { pool, link }
    }

    fn expiry(&self, idle: &Idle) -> Instant {
        let learned = (self.learned_idle).filter(|&(_, at)| idle.since < at + LEARNED_FOR);
        let life = learned.map_or(self.max_idle, |(span, _)| span.min(self.max_idle));
        idle.since + if idle.is_unused { UNUSED_LIFE } else { life }
    }

    fn position(&self, link: &Arc<Link>) -> Option<usize> {
        (self.idle.iter()).position(|idle| Arc::ptr_eq(&idle.link, link))
    }

    /// Closes a connection that has been idle for too long. Returns when to look at it again.
    fn expire(&mut self, link: &Arc<Link>) -> Instant {
        let now = Instant::now();
        match self
            .position(link)
            .map(|at| (at, self.expiry(&self.idle[at])))
        {
            Some((_, expiry)) if expiry > now => return expiry,
            Some((at, _)) => drop(self.idle.remove(at)),
            None => {}
        }
        now + self.max_idle
    }

    fn on_closed(&mut self, link: &Arc<Link>) {
        self.connected -= 1;
        let closed_by_peer = self.position(link).map(|at| self.idle.remove(at));
        let lasted = closed_by_peer.map(|idle| idle.since.elapsed());
        if let Some(lasted) = lasted.filter(|&lasted| lasted >= UNUSED_LIFE) {
            self.learned_idle = Some((lasted * 3 / 4, Instant::now()));
        }
    }
}

/// Keeps the connection by which the dialing task has reached the provider, in case a call is waiting.
pub(super) async fn add(pool: &Arc<Pool>, stream: BoxIo) -> Result<(), BoxError> {
    let slot = pool.state.locked().http1.add_slot(pool);
    let (sender, link) = slot.handshake(stream).await?;
    make_idle(pool, sender, link, true);
    pool.update(|state| state.on_connected(Protocol::Http1));
    Ok(())
}

fn make_idle(pool: &Pool, sender: Sender, link: Arc<Link>, is_unused: bool) {
    let (since, mut state) = (Instant::now(), pool.state.locked());
    if !state.is_closed {
        state.http1.idle.push(Idle {
            sender,
            link,
            since,
            is_unused,
        });
        state.wake();
    }
}

/// One of the pool's places for a connection, held from before it is opened until it has closed.
pub(super) struct Slot {
    pool: Arc<Pool>,
    link: Option<Arc<Link>>,
}

impl Slot {
    pub(super) async fn dial_and_send(self, request: Request) -> Reply {
        let pool = Arc::clone(&self.pool);
        let connecting = async {
            let (stream, _) = pool.dialer.open(Some(Protocol::Http1)).await?;
            self.handshake(stream).await
        };
        let (sender, link) = (pool.dialer.in_time(connecting).await).map_err(|error| {
            pool.update(|state| {
                // Many calls can fail at once, and that is still one failure.
                if !state.needs_dialing() {
                    state.on_dial_failed(&in_full(&*error));
                }
            });
            pool.error(error, Outcome::NeverSent)
        })?;
        let lease = Lease {
            pool,
            sender: Some(sender),
            link,
            is_new: true,
        };
        lease.send(request).await
    }

    async fn handshake(mut self, stream: BoxIo) -> Result<(Sender, Arc<Link>), BoxError> {
        let (dialer, mut builder) = (&self.pool.dialer, Builder::new());
        let max_bytes = dialer.max_header_bytes as usize;
        builder.max_headers(dialer.max_headers as usize);
        builder
            .max_header_size(max_bytes)
            .max_buf_size(max_bytes.max(400 << 10));
        let (mut sender, connection) = builder.handshake(TokioIo::new(stream)).await?;
        let link = Arc::new(Link::default());
        self.pool.state.locked().http1.connected += 1;
        self.link = Some(Arc::clone(&link));
        let runtime = self.pool.runtime.clone();
        runtime.spawn(self.drive(Arc::clone(&link), connection.with_upgrades()));
        sender.ready().await?;
        Ok((sender, link))
    }

    /// Runs the connection. Its error reaches the call that it concerns.
    async fn drive(self, link: Arc<Link>, connection: impl Future) {
        let (mut connection, mut timer) = (pin!(connection), pin!(sleep(UNUSED_LIFE)));
        poll_fn(|cx| {
            if link.must_yield.swap(false, Relaxed) {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            if connection.as_mut().poll(cx).is_ready() {
                return Poll::Ready(());
            }
            let finished = link.finishing.locked().take_if(|sender| sender.is_ready());
            if let Some(sender) = finished {
                make_idle(&self.pool, sender, Arc::clone(&link), false);
            }
            while timer.as_mut().poll(cx).is_ready() {
                (timer.as_mut()).reset(self.pool.state.locked().http1.expire(&link));
            }
            Poll::Pending
        })
        .await;
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut state = self.pool.state.locked();
        state.http1.slots -= 1;
        (self.link.iter()).for_each(|link| state.http1.on_closed(link));
        state.wake();
    }
}

/// A connection that one call has to itself. Dropping it closes the connection.
pub(super) struct Lease {
    pool: Arc<Pool>,
    sender: Option<Sender>,
    link: Arc<Link>,
    is_new: bool,
}

impl Lease {
    pub(super) fn send(mut self, mut request: Request) -> impl Future<Output = Reply> + use<> {
        self.pool.dialer.origin.as_http1(&mut request);
        let response = (self.sender.as_mut()).map(|sender| sender.try_send_request(request));
        async move {
            let response = response.expect("a lease sends once").await;
            let response = response.map_err(|error| self.error(error))?;
            Ok(response.map(|body| ResponseBody::new(Download { body, lease: self })))
        }
    }

    fn error(&self, mut error: TrySendError<Request>) -> TransportError {
        let was_handed_back = error.take_message().is_some();
        let error = error.into_error();
        let outcome = match (was_handed_back, self.is_new) {
            (true, true) => Outcome::NeverSent,
            (true, false) => Outcome::Unprocessed,
            _ if error.is_user() && std::error::Error::source(&error).is_none() => {
                Outcome::CallerFault
            }
            _ => blame(&error),
        };
        self.pool.error(error, outcome)
    }

    /// Gives the connection back. hyper closes it if the call left it unfit for another.
    fn release(&mut self) {
        // Under this lock, so that the connection's task cannot look between the test and the store.
        let mut finishing = self.link.finishing.locked();
        match self.sender.take() {
            Some(sender) if sender.is_ready() => {
                drop(finishing);
                make_idle(&self.pool, sender, Arc::clone(&self.link), false);
            }
            sender => *finishing = sender,
        }
    }
}

struct Download {
    body: Incoming,
    lease: Lease,
}

impl Body for Download {
    type Data = Bytes;
    type Error = TransportError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, TransportError>>> {
        Pin::new(&mut self.body).poll_frame(cx).map_err(|error| {
            let outcome = blame(&error);
            self.lease.pool.error(error, outcome)
        })
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        self.lease.release();
    }
}
