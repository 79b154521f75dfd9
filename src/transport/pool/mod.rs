//! One provider's connections: a pool for each protocol, under one lock, and a task that dials.

mod http1;
mod http2;
mod http2_driver;
mod http2_shared;
mod http2_stream;
mod http2_upload;
mod large_head;
mod liveness;
mod reconnect;
mod state;
mod wire;

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::Response;
use http::header::CONTENT_LENGTH;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::task::AbortHandle;
use tokio::time::timeout;
use tower::BoxError;

use self::http2_stream::Exchange;
use self::large_head::LargeHeads;
use self::state::{Room, State};
use super::Request;
use super::body::ResponseBody;
use super::dial::Dialer;
use super::origin::is_upgrade;
use crate::error::TransportError;
use crate::provider::DownSwitch;
use crate::provider::connection::Protocol;
use crate::report::Outcome;
use crate::sync::{Lock, Mutex};

/// Waits for a dial outlast its timeout by this, so that they hear how it ended.
const DIAL_SLACK: Duration = Duration::from_millis(250);

type Reply = Result<Response<ResponseBody>, TransportError>;

pub(super) struct Pool {
    pub(super) dialer: Arc<Dialer>,
    pub(super) switch: DownSwitch,
    state: Mutex<State>,
    /// Tells the dialing task that the state has changed.
    redial: Notify,
    large_heads: LargeHeads,
    runtime: Handle,
}

/// Dropping it closes the pool. Calls in flight finish.
pub(super) struct PoolGuard {
    pub(super) pool: Arc<Pool>,
    _dialing: AbortOnDrop,
}

impl Drop for PoolGuard {
    fn drop(&mut self) {
        self.pool.update(State::close);
    }
}

pub(super) struct AbortOnDrop(pub(super) AbortHandle);

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Pool {
    /// Starts connecting. It must be called inside a runtime.
    pub(super) fn start(dialer: Arc<Dialer>, switch: DownSwitch) -> PoolGuard {
        let pool = Arc::new(Self {
            state: Mutex::new(State::new(&dialer)),
            dialer,
            switch,
            redial: Notify::new(),
            large_heads: LargeHeads::new(),
            runtime: Handle::current(),
        });
        pool.update(|_| ());
        let task = pool.runtime.spawn(Arc::clone(&pool).dial_when_wanted());
        let _dialing = AbortOnDrop(task.abort_handle());
        PoolGuard { pool, _dialing }
    }

    pub(super) fn poll_ready(&self, cx: &Context<'_>) -> Poll<()> {
        let mut state = self.state.locked();
        if state.has_room() {
            return Poll::Ready(());
        }
        self.wait(&mut state, cx);
        Poll::Pending
    }

    /// Whether it has connections, all of them full, and may open no more.
    pub(super) fn is_full(&self) -> bool {
        self.state.locked().is_full()
    }

    /// Has the provider count as connecting until the check of this number has its first verdict.
    pub(super) fn expect_check(&self, number: usize) {
        self.update(|state| state.checks.insert(number, None));
    }

    pub(super) fn on_check(&self, number: usize, verdict: Result<(), String>) {
        self.update(|state| state.checks.insert(number, Some(verdict)));
    }

    /// Ready once every check has had a verdict (gRFC A17).
    pub(super) fn poll_checked(&self, cx: &Context<'_>) -> Poll<()> {
        let mut state = self.state.locked();
        if !state.awaits_check() {
            return Poll::Ready(());
        }
        state.register(cx.waker());
        Poll::Pending
    }

    pub(super) fn send(self: &Arc<Self>, mut request: Request) -> Sending {
        let (declared, body) = (
            request.headers().get(CONTENT_LENGTH).cloned(),
            request.body_mut(),
        );
        if let Some(Err(cause)) = declared.map(|length| body.declare_length(&length)) {
            return Sending::failed(self.error(cause, Outcome::CallerFault));
        }
        let is_upgrade = is_upgrade(&request);
        if is_upgrade && self.dialer.protocol == Some(Protocol::Http2) {
            let cause = "an upgrade needs HTTP/1.1, and the client speaks only HTTP/2";
            return Sending::failed(self.error(cause, Outcome::CallerFault));
        }
        if !is_upgrade
            && self.large_heads.untried(&request).is_some()
            && self.state.locked().protocol == Some(Protocol::Http2)
        {
            return Sending::other(Arc::clone(self).try_large_head(request));
        }
        self.send_pooled(request, is_upgrade)
    }

    /// Sends at once if a connection has room, and otherwise when one does.
    fn send_pooled(self: &Arc<Self>, request: Request, is_upgrade: bool) -> Sending {
        let room = self.state.locked().take_room(self, is_upgrade);
        match room {
            Some(room) => self.send_in(room, request),
            None => {
                let pool = Arc::clone(self);
                Sending::other(async move {
                    let room = pool.until_room(is_upgrade).await?;
                    pool.send_in(room, request).await
                })
            }
        }
    }

    fn send_in(&self, room: Room, request: Request) -> Sending {
        match room {
            Room::Stream(lease, sender) => match Exchange::start(lease, sender, request) {
                Ok(exchange) => Sending::Http2(exchange),
                Err(error) => Sending::failed(error),
            },
            Room::Idle(lease) => Sending::other(lease.send(request)),
            Room::Unopened(slot) => Sending::other(slot.dial_and_send(request)),
        }
    }

    /// Waits while a connection is opened or tested. If that does not go well, the cluster is given
    /// the call back, and may know a better provider.
    async fn until_room(self: &Arc<Self>, is_upgrade: bool) -> Result<Room, TransportError> {
        let failed_probes = self.state.locked().http2.failed_probes;
        let give_back = |cause| self.error(cause, Outcome::Unprocessed);
        let room = poll_fn(|cx| {
            let mut state = self.state.locked();
            Poll::Ready(
                match (state.take_room(self, is_upgrade), &state.unreachable) {
                    (Some(room), _) => Ok(room),
                    (_, Some(cause)) => Err(self.error(&**cause, Outcome::NeverSent)),
                    _ if state.is_closed => Err(give_back("its connections were replaced")),
                    _ if state.is_full() => Err(give_back("its connections are full")),
                    _ if state.http2.failed_probes != failed_probes => {
                        Err(give_back("its connection has gone silent"))
                    }
                    _ => {
                        self.wait(&mut state, cx);
                        return Poll::Pending;
                    }
                },
            )
        });
        let room = timeout(self.dialer.connect_timeout + DIAL_SLACK, room).await;
        room.map_err(|_| self.error("no connection had room", Outcome::NeverSent))?
    }

    fn wait(&self, state: &mut State, cx: &Context<'_>) {
        state.register(cx.waker());
        if state.want_connection() {
            self.publish(state);
        }
    }

    /// Makes a change that waiters, the cluster or the dialing task may need to hear of.
    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.locked();
        let result = change(&mut state);
        // Waiters first: a queued call must find the room before it finds the dial over.
        state.wake();
        self.publish(&mut state);
        result
    }

    /// Brings the switch into line. It runs under the lock, so that changes arrive in order.
    fn publish(&self, state: &mut State) {
        if state.is_closed {
            return;
        }
        let cause = state.down_cause();
        let is_connecting = cause.is_none() && (state.is_connecting() || state.awaits_check());
        let is_known = cause.is_some() || state.protocol.is_some();
        if is_known && state.published.0.replace(cause.clone()).as_ref() != Some(&cause) {
            match &cause {
                Some(cause) => self.switch.down(cause),
                None => self.switch.up(),
            }
        }
        if std::mem::replace(&mut state.published.1, is_connecting) != is_connecting {
            let within = self.dialer.connect_timeout + DIAL_SLACK;
            self.switch.connecting(within * is_connecting.into());
        }
        if state.needs_dialing() {
            self.redial.notify_one();
        }
    }

    pub(super) fn error(&self, cause: impl Into<BoxError>, outcome: Outcome) -> TransportError {
        TransportError::new(&self.dialer.provider, cause, outcome)
    }
}

/// A request on its way, until the response's head.
pub(super) enum Sending {
    Http2(Exchange),
    Other(BoxFuture<'static, Reply>),
}

impl Sending {
    pub(super) fn other(reply: impl Future<Output = Reply> + Send + 'static) -> Self {
        Self::Other(Box::pin(reply))
    }

    pub(super) fn failed(error: TransportError) -> Self {
        Self::other(std::future::ready(Err(error)))
    }
}

impl Future for Sending {
    type Output = Reply;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Reply> {
        match self.get_mut() {
            Self::Http2(exchange) => exchange.poll(cx),
            Self::Other(reply) => reply.as_mut().poll(cx),
        }
    }
}
