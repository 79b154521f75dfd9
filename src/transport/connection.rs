//! One provider's connections, which a background task keeps open.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::Response;
use hyper::body::Incoming;
use hyper::client::conn::TrySendError;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep, timeout};
use tower::Service;

use super::Request;
use super::dial::{Dialer, Options, Sender};
use super::error::of_send;
use super::outcome::retry_after;
use crate::discovery::Connect;
use crate::error::{TransportError, in_full};
use crate::provider::DownSwitch;
use crate::random::{Random, below};
use crate::report::Outcome;
use crate::sync::{Lock, Mutex};

const FIRST_BACKOFF: Duration = Duration::from_millis(50);
/// A connection that closes sooner than this, unused, counts as a failure to connect.
const SHORT_LIFE: Duration = Duration::from_secs(1);
/// Spare HTTP/1.1 connections are closed after one or two such spans without use.
const IDLE: Duration = Duration::from_secs(45);

/// A provider of the HTTP and gRPC clients: one HTTP/2 connection, or a pool of HTTP/1.1 ones.
///
/// It is ready only while it has a connection. It is down from a failed attempt to connect until
/// a good one.
pub struct Connection {
    pool: Arc<Pool>,
    task: AbortHandle,
}

struct Pool {
    name: Arc<str>,
    dialer: Dialer,
    switch: DownSwitch,
    state: Mutex<Senders>,
}

#[derive(Default)]
struct Senders {
    /// The most lately used last, each with whether it has been used since the last sweep.
    senders: VecDeque<(Sender, bool)>,
    dialing: usize,
    was_used: bool,
    waker: Option<Waker>,
}

impl Connection {
    /// Starts connecting to each provider, and adds the switch by which it is declared down.
    pub(super) fn connector(options: Arc<Options>) -> Connect<Self> {
        Arc::new(move |provider| {
            let pool = Arc::new(Pool {
                dialer: Dialer::new(provider, &options)?,
                name: Arc::clone(&provider.name),
                switch: provider.switch.get_or_insert_default().clone(),
                state: Mutex::default(),
            });
            let task = tokio::spawn(Arc::clone(&pool).keep_open()).abort_handle();
            Ok(Self { pool, task })
        })
    }
}

impl Service<Request> for Connection {
    type Response = Response<Incoming>;
    type Error = TransportError;
    type Future = BoxFuture<'static, Result<Response<Incoming>, TransportError>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), TransportError>> {
        let pool = &self.pool;
        let mut state = pool.state.locked();
        while state
            .senders
            .pop_back_if(|(sender, _)| sender.is_closed())
            .is_some()
        {}
        let may_dial = state.senders.len() + state.dialing < pool.dialer.options.max_connections;
        let mut is_free = |(sender, _): &mut (Sender, bool)| match sender {
            Sender::Http1(sender) => matches!(sender.poll_ready(cx), Poll::Ready(Ok(()))),
            Sender::Http2(sender) => sender.is_ready(),
        };
        if !state.senders.is_empty() && (may_dial || state.senders.iter_mut().any(&mut is_free)) {
            return Poll::Ready(Ok(()));
        }
        state.waker = Some(cx.waker().clone());
        Poll::Pending
    }

    fn call(&mut self, request: Request) -> Self::Future {
        let pool = Arc::clone(&self.pool);
        let mut state = pool.state.locked();
        state.was_used = true;
        // The connection used last is the warmest. Failing that, the oldest is likeliest to be free.
        let last = state.senders.len().checked_sub(1);
        let free = last
            .into_iter()
            .chain(0..state.senders.len())
            .find(|&index| state.senders[index].0.is_ready());
        if let Some((mut sender, _)) = free.and_then(|index| state.senders.remove(index)) {
            let response = pool.dialer.send(&mut sender, request);
            state.senders.push_back((sender, true));
            drop(state);
            return Box::pin(async move { pool.on_response(response.await) });
        }
        state.dialing += 1;
        drop(state);
        let dialing = Dialing(pool);
        Box::pin(async move {
            let pool = Arc::clone(&dialing.0);
            let unreachable = |error| TransportError::new(&pool.name, error, Outcome::NeverSent);
            let mut sender = pool.dialer.dial().await.map_err(unreachable)?;
            let response = pool.dialer.send(&mut sender, request);
            pool.state.locked().senders.push_back((sender, true));
            drop(dialing);
            pool.on_response(response.await)
        })
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Connection").field(&self.pool.name).finish()
    }
}

/// A place in the pool for a connection that a call is opening.
struct Dialing(Arc<Pool>);

impl Drop for Dialing {
    fn drop(&mut self) {
        self.0.change(|state| state.dialing -= 1);
    }
}

impl Pool {
    fn change<T>(&self, change: impl FnOnce(&mut Senders) -> T) -> T {
        let mut state = self.state.locked();
        let (result, waker) = (change(&mut state), state.waker.take());
        drop(state);
        waker.into_iter().for_each(Waker::wake);
        result
    }

    fn on_response(
        &self,
        result: Result<Response<Incoming>, TrySendError<Request>>,
    ) -> Result<Response<Incoming>, TransportError> {
        let response = result.map_err(|error| of_send(&self.name, error))?;
        let pause = retry_after(&response).map(|asked| asked.min(self.dialer.options.max_pause));
        if let Some(pause) = pause.filter(|pause| !pause.is_zero()) {
            self.switch.pause(pause);
        }
        Ok(response)
    }

    async fn keep_open(self: Arc<Self>) {
        let mut backoff = FIRST_BACKOFF;
        loop {
            match self.dialer.dial().await {
                Ok(sender) => {
                    let opened = Instant::now();
                    self.change(|state| state.senders.push_back((sender, true)));
                    self.switch.up();
                    if self.until_all_close().await || opened.elapsed() > SHORT_LIFE {
                        backoff = FIRST_BACKOFF;
                        continue;
                    }
                    self.switch.down("the peer closed the connection at once");
                }
                Err(error) => self.switch.down(in_full(&*error)),
            }
            // From half of the backoff to all of it, so that clients do not return together.
            let half = backoff.min(self.dialer.options.max_backoff) / 2;
            sleep(
                half + Duration::from_micros(below(
                    Random::default().next(),
                    half.as_micros() as u64,
                )),
            )
            .await;
            backoff = half * 4;
        }
    }

    /// Returns whether any call was made meanwhile.
    async fn until_all_close(&self) -> bool {
        let mut swept = Instant::now();
        loop {
            timeout(IDLE, self.dialer.closed.notified()).await.ok();
            let sweeps = swept.elapsed() >= IDLE;
            if sweeps {
                swept = Instant::now();
            }
            let closed = self.change(|state| {
                state.senders.retain(|(sender, _)| !sender.is_closed());
                while sweeps
                    && state.senders.len() > 1
                    && state
                        .senders
                        .pop_front_if(|(sender, used)| !*used && sender.is_ready())
                        .is_some()
                {}
                state
                    .senders
                    .iter_mut()
                    .for_each(|(_, used)| *used &= !sweeps);
                state
                    .senders
                    .is_empty()
                    .then(|| std::mem::take(&mut state.was_used))
            });
            if let Some(was_used) = closed {
                return was_used;
            }
        }
    }
}
