//! One provider's connections, which a background task keeps open.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Mutex};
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
use super::error::{TransportError, in_full};
use super::outcome::retry_after;
use crate::directory::Connect;
use crate::health::Outcome;
use crate::provider::{Description, DownSwitch};
use crate::random::{Random, below};
use crate::sync::Lock;

const FIRST_BACKOFF: Duration = Duration::from_millis(50);
/// A connection that closes sooner than this, unused, counts as a failure to connect.
const SHORT_LIFE: Duration = Duration::from_secs(1);
/// Spare HTTP/1.1 connections are closed after one or two such spans without use.
const IDLE: Duration = Duration::from_secs(45);

/// A provider of the HTTP and gRPC clients: one HTTP/2 connection, or a pool of HTTP/1.1 ones.
///
/// It is ready only while it has a connection. It is down from a failed attempt to connect until
/// a good one.
pub struct Connection(Option<(Arc<Site>, AbortHandle)>);

struct Site {
    name: Arc<str>,
    dialer: Dialer,
    switch: DownSwitch,
    pool: Mutex<Pool>,
}

#[derive(Default)]
struct Pool {
    /// The most lately used last, each with whether it has been used since the last sweep.
    senders: VecDeque<(Sender, bool)>,
    dialing: usize,
    was_used: bool,
    waker: Option<Waker>,
}

impl Connection {
    pub(super) fn connector(options: &Arc<Options>) -> Connect<Self> {
        let options = Arc::clone(options);
        Arc::new(move |provider| Self::open(provider, &options))
    }

    /// Starts connecting to `provider`, and adds the switch by which it is declared down.
    pub(super) fn open(provider: &mut Description, options: &Arc<Options>) -> Self {
        let switch = provider.switch.get_or_insert_default().clone();
        let address = options
            .address(provider.name())
            .map_err(|error| switch.down(error));
        Self(address.ok().map(|address| {
            let dialer = Dialer::new(address, Arc::clone(options));
            let site = Arc::new(Site {
                name: Arc::clone(&provider.name),
                dialer,
                switch,
                pool: Mutex::default(),
            });
            let keeper = tokio::spawn(Arc::clone(&site).keep_open()).abort_handle();
            (site, keeper)
        }))
    }
}

impl Service<Request> for Connection {
    type Response = Response<Incoming>;
    type Error = TransportError;
    type Future = BoxFuture<'static, Result<Response<Incoming>, TransportError>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), TransportError>> {
        let Some((site, _)) = &self.0 else {
            return Poll::Pending;
        };
        let mut pool = site.pool.locked();
        while pool
            .senders
            .pop_back_if(|(sender, _)| sender.is_closed())
            .is_some()
        {}
        let may_dial = pool.senders.len() + pool.dialing < site.dialer.options.max_connections;
        let mut is_free = |(sender, _): &mut (Sender, bool)| match sender {
            Sender::Http1(sender) => matches!(sender.poll_ready(cx), Poll::Ready(Ok(()))),
            Sender::Http2(sender) => sender.is_ready(),
        };
        if !pool.senders.is_empty() && (may_dial || pool.senders.iter_mut().any(&mut is_free)) {
            return Poll::Ready(Ok(()));
        }
        pool.waker = Some(cx.waker().clone());
        Poll::Pending
    }

    fn call(&mut self, request: Request) -> Self::Future {
        let site = Arc::clone(&self.0.as_ref().expect("called before it was ready").0);
        let mut pool = site.pool.locked();
        pool.was_used = true;
        // The connection used last is the warmest. Failing that, the oldest is likeliest to be free.
        let last = pool.senders.len().checked_sub(1);
        let free = last
            .into_iter()
            .chain(0..pool.senders.len())
            .find(|&index| pool.senders[index].0.is_ready());
        if let Some((mut sender, _)) = free.and_then(|index| pool.senders.remove(index)) {
            let response = site.dialer.send(&mut sender, request);
            pool.senders.push_back((sender, true));
            drop(pool);
            return Box::pin(async move { site.heed(response.await) });
        }
        pool.dialing += 1;
        drop(pool);
        let dialing = Dialing(site);
        Box::pin(async move {
            let site = Arc::clone(&dialing.0);
            let unreachable = |error| TransportError::new(&site.name, error, Outcome::NeverSent);
            let mut sender = site.dialer.dial().await.map_err(unreachable)?;
            let response = site.dialer.send(&mut sender, request);
            site.pool.locked().senders.push_back((sender, true));
            drop(dialing);
            site.heed(response.await)
        })
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.0.iter().for_each(|(_, keeper)| keeper.abort());
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Connection")
            .field(&self.0.as_ref().map(|(site, _)| &site.name))
            .finish()
    }
}

/// A place in the pool for a connection that a call is opening.
struct Dialing(Arc<Site>);

impl Drop for Dialing {
    fn drop(&mut self) {
        self.0.change(|pool| pool.dialing -= 1);
    }
}

impl Site {
    fn change<T>(&self, change: impl FnOnce(&mut Pool) -> T) -> T {
        let mut pool = self.pool.locked();
        let (result, waker) = (change(&mut pool), pool.waker.take());
        drop(pool);
        waker.into_iter().for_each(Waker::wake);
        result
    }

    fn heed(
        &self,
        result: Result<Response<Incoming>, TrySendError<Request>>,
    ) -> Result<Response<Incoming>, TransportError> {
        let response = result.map_err(|error| TransportError::of_send(&self.name, error))?;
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
                    self.change(|pool| pool.senders.push_back((sender, true)));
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
            let closed = self.change(|pool| {
                pool.senders.retain(|(sender, _)| !sender.is_closed());
                while sweeps
                    && pool.senders.len() > 1
                    && pool
                        .senders
                        .pop_front_if(|(sender, used)| !*used && sender.is_ready())
                        .is_some()
                {}
                pool.senders
                    .iter_mut()
                    .for_each(|(_, used)| *used &= !sweeps);
                pool.senders
                    .is_empty()
                    .then(|| std::mem::take(&mut pool.was_used))
            });
            if let Some(was_used) = closed {
                return was_used;
            }
        }
    }
}
