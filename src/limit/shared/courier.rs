//! The task that carries orders to the store, and reconnects when it must.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::{Either, select};
use futures_util::stream::FuturesUnordered;
use redis::{RedisError, RedisResult};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{sleep, timeout, timeout_at};

use super::backend::{Backend, Link};
use super::lease::Order;
use crate::sync::Lock;
use crate::trace::event;

const MAX_BATCH: usize = 256;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const RECONNECT: Duration = Duration::from_millis(250);

pub(super) struct Courier {
    pub(super) inbox: UnboundedReceiver<Order>,
    pub(super) health: Arc<Health>,
    pub(super) timeout: Duration,
}

impl Courier {
    /// Runs until the last handle and the last limit are gone.
    pub(super) async fn run(mut self, mut backend: Backend, mut link: Option<Link>) -> Option<()> {
        let mut held = Vec::new();
        loop {
            link = match link {
                Some(link) => {
                    held = self.carry(link, held).await?;
                    self.reconnect_at_once(&mut backend, &mut held).await
                }
                None => self.reconnect_later(&mut backend).await?,
            };
        }
    }

    /// Carries orders until the link breaks, and returns those that found it closed.
    /// Gives `None` once there can be no more.
    async fn carry(&mut self, link: Link, first: Vec<Order>) -> Option<Vec<Order>> {
        let (health, timeout) = (&*self.health, self.timeout);
        let deliver = async |link: Link, orders: Vec<Order>| {
            health.commands.fetch_add(orders.len() as u64, Relaxed);
            let (answers, mut held) = (link.clone().take(&orders, timeout).await, Vec::new());
            for (order, answer) in orders.into_iter().zip(answers) {
                match answer.inspect_err(|error| health.failed(error)) {
                    Err(error) if link.is_broken_by(&error) && error.is_connection_dropped() => {
                        held.push(order)
                    }
                    Err(error) if link.is_broken_by(&error) => {
                        health.set_up(false);
                        order.settle(None);
                    }
                    answer => order.settle(answer.ok()),
                }
            }
            held
        };
        let (mut out, mut held) = (
            FuturesUnordered::from_iter([deliver(link.clone(), first)]),
            Vec::new(),
        );
        while health.is_up.load(Relaxed) && held.is_empty() {
            let mut orders = Vec::new();
            let next = poll_fn(|cx| match out.poll_next_unpin(cx) {
                Poll::Ready(Some(held)) => Poll::Ready(Either::Left(held)),
                _ => self
                    .inbox
                    .poll_recv_many(cx, &mut orders, MAX_BATCH)
                    .map(Either::Right),
            });
            match next.await {
                Either::Left(returned) => held = returned,
                Either::Right(0) => return None,
                Either::Right(_) => out.push(deliver(link.clone(), orders)),
            }
        }
        held.extend(out.concat().await);
        Some(held)
    }

    /// A connection that was closed while idle, as by a restart, need not mean an outage.
    /// An order that is sent again may be counted twice, which errs on the safe side.
    async fn reconnect_at_once(
        &self,
        backend: &mut Backend,
        held: &mut Vec<Order>,
    ) -> Option<Link> {
        let deadline = held
            .iter()
            .map(|order| order.deadline(self.timeout))
            .min()?;
        let attempt = timeout_at(deadline, backend.connect())
            .await
            .unwrap_or_else(|late| Err(std::io::Error::from(late).into()));
        let link = self.health.connected(attempt);
        if link.is_none() {
            held.drain(..).for_each(|order| order.settle(None));
        }
        link
    }

    /// Tries once more after a pause. Gives `None` once there can be no more orders.
    async fn reconnect_later(&mut self, backend: &mut Backend) -> Option<Option<Link>> {
        let turn_away = async {
            while let Some(order) = self.inbox.recv().await {
                order.settle(None);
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

/// What the courier knows of the store, for limits and the status to read.
#[derive(Default)]
pub(super) struct Health {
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

impl Health {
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
