//! The background task of a store. It sends lease requests in batches, and reconnects after a failure.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::task::Poll;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::{Either, select};
use futures_util::stream::FuturesUnordered;
use redis::{RedisError, RedisResult};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{sleep, timeout, timeout_at};

use super::backend::{Backend, Link};
use super::lease::LeaseRequest;
use crate::sync::{Lock, Mutex};
use crate::trace::event;

const MAX_BATCH: usize = 256;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const RECONNECT: Duration = Duration::from_millis(250);

pub(super) struct Worker {
    pub(super) inbox: UnboundedReceiver<LeaseRequest>,
    pub(super) health: Arc<StoreHealth>,
    pub(super) timeout: Duration,
}

impl Worker {
    /// Runs until the last handle and the last limit are gone.
    pub(super) async fn run(mut self, mut backend: Backend, mut link: Option<Link>) -> Option<()> {
        let mut held = Vec::new();
        loop {
            link = match link {
                Some(link) => {
                    held = self.serve(link, held).await?;
                    self.reconnect_at_once(&mut backend, &mut held).await
                }
                None => self.reconnect_later(&mut backend).await?,
            };
        }
    }

    /// Sends requests until the link breaks, and returns those that found it closed.
    /// Gives `None` once there can be no more.
    async fn serve(&mut self, link: Link, first: Vec<LeaseRequest>) -> Option<Vec<LeaseRequest>> {
        let (health, timeout) = (&*self.health, self.timeout);
        let deliver = async |link: Link, requests: Vec<LeaseRequest>| {
            health.commands.fetch_add(requests.len() as u64, Relaxed);
            let (answers, mut held) = (link.clone().take(&requests, timeout).await, Vec::new());
            for (request, answer) in requests.into_iter().zip(answers) {
                match answer.inspect_err(|error| health.failed(error)) {
                    Err(error) if link.is_broken_by(&error) && error.is_connection_dropped() => {
                        held.push(request)
                    }
                    Err(error) if link.is_broken_by(&error) => {
                        health.set_up(false);
                        request.settle(None);
                    }
                    answer => request.settle(answer.ok()),
                }
            }
            held
        };
        let (mut out, mut held) = (
            FuturesUnordered::from_iter([deliver(link.clone(), first)]),
            Vec::new(),
        );
        while health.is_up.load(Relaxed) && held.is_empty() {
            let mut requests = Vec::new();
            let next = poll_fn(|cx| match out.poll_next_unpin(cx) {
                Poll::Ready(Some(held)) => Poll::Ready(Either::Left(held)),
                _ => self
                    .inbox
                    .poll_recv_many(cx, &mut requests, MAX_BATCH)
                    .map(Either::Right),
            });
            match next.await {
                Either::Left(returned) => held = returned,
                Either::Right(0) => return None,
                Either::Right(_) => out.push(deliver(link.clone(), requests)),
            }
        }
        held.extend(out.concat().await);
        Some(held)
    }

    /// A connection that was closed while idle, as by a restart, need not mean an outage.
    /// A request that is sent again may be counted twice, which errs on the safe side.
    async fn reconnect_at_once(
        &self,
        backend: &mut Backend,
        held: &mut Vec<LeaseRequest>,
    ) -> Option<Link> {
        let deadline = held
            .iter()
            .map(|request| request.deadline(self.timeout))
            .min()?;
        let attempt = timeout_at(deadline, backend.connect())
            .await
            .unwrap_or_else(|late| Err(std::io::Error::from(late).into()));
        let link = self.health.connected(attempt);
        if link.is_none() {
            held.drain(..).for_each(|request| request.settle(None));
        }
        link
    }

    /// Tries once more after a pause. Gives `None` once there can be no more requests.
    async fn reconnect_later(&mut self, backend: &mut Backend) -> Option<Option<Link>> {
        let turn_away = async {
            while let Some(request) = self.inbox.recv().await {
                request.settle(None);
            }
        };
        let reconnect = async {
            sleep(RECONNECT).await;
            connect(backend).await
        };
        match select(pin!(turn_away), pin!(reconnect)).await {
            Either::Left(_) => None,
            Either::Right((attempt, _)) => Some(self.health.connected(attempt)),
        }
    }
}

/// What the worker knows of the store, for limits and the status to read.
#[derive(Default)]
pub(super) struct StoreHealth {
    pub(super) prefix: String,
    pub(super) is_up: AtomicBool,
    pub(super) commands: AtomicU64,
    pub(super) error: Mutex<Option<String>>,
}

pub(super) async fn connect(backend: &mut Backend) -> RedisResult<Link> {
    timeout(CONNECT_TIMEOUT, backend.connect())
        .await
        .map_err(std::io::Error::from)?
}

impl StoreHealth {
    pub(super) fn connected(&self, attempt: RedisResult<Link>) -> Option<Link> {
        self.set_up(attempt.is_ok());
        attempt.inspect_err(|error| self.failed(error)).ok()
    }

    fn set_up(&self, is_up: bool) {
        #[cfg(feature = "metrics")]
        metrics::gauge!("tower_cluster_store_up", "store" => self.prefix.clone())
            .set(u8::from(is_up));
        match (self.is_up.swap(is_up, Relaxed), is_up) {
            (true, false) => event!(
                WARN,
                "store down; shared limits follow their outage policy",
                store = self.prefix
            ),
            (false, true) => event!(INFO, "store up", store = self.prefix),
            _ => {}
        }
    }

    fn failed(&self, error: &RedisError) {
        #[cfg(feature = "metrics")]
        metrics::counter!("tower_cluster_store_errors_total", "store" => self.prefix.clone())
            .increment(1);
        let error = Some(error.to_string());
        if std::mem::replace(&mut *self.error.locked(), error.clone()) != error {
            event!(
                WARN,
                "store request failed",
                store = self.prefix,
                error = error
            );
        }
    }
}
