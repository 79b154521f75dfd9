//! Steps tokio's paused clock from event to event.
//!
//! Paused `sleep` rounds up to a millisecond, which would turn 90% load into 94.5%. So arrivals and
//! completions keep their own times, and tokio's timers serve only the code under test.

use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use indicatif::ProgressBar;
use tokio::task::{unconstrained, yield_now};
use tokio::time::{advance, sleep, timeout};
use tower::BoxError;

use super::arrivals::{Arrival, schedule};
use super::client::Client;
use super::ledger::{Ledger, Verdict};
use super::world::SharedWorld;
use crate::policy::Policy;
use crate::scenario::Setup;

const TICK: u64 = 1_000_000;
const MAX_OPEN_CALLS: usize = 1_000_000;
/// Calls that nothing has answered this long after the last event count as failed.
const PATIENCE: u64 = 3_600_000 * TICK;

/// A call with its arrival time and priority.
type Open =
    futures_util::future::Join<LocalBoxFuture<'static, Verdict>, std::future::Ready<(u64, bool)>>;

pub async fn run(
    setup: &Setup<'_>,
    policy: &Policy,
    seed: u64,
    progress: &ProgressBar,
) -> Result<Ledger, BoxError> {
    let (scenario, world) = (setup.scenario, SharedWorld::new(setup, seed));
    let mut clients = Vec::new();
    for number in 1..=scenario.clients.0 {
        let mut client = Client::new(policy, scenario, seed ^ number << 32)?;
        client.discover(policy, &world).await?;
        clients.push(client);
    }
    let mut events: Vec<_> = scenario
        .events
        .iter()
        .map(|event| (event.at.0.as_nanos() as u64, event))
        .collect();
    events.sort_by_key(|(at, _)| *at);
    let (mut events, mut arrivals) = (
        events.into_iter().peekable(),
        schedule(setup, seed)?.peekable(),
    );
    let (mut calls, mut last_event) = (
        Calls {
            open: FuturesUnordered::new(),
            world: &world,
            progress,
            ended: 0,
        },
        0,
    );
    while arrivals.peek().is_some() || !calls.open.is_empty() {
        let now = world.lock().now();
        world.lock().complete_due(now);
        while let Some((_, event)) = events.next_if(|(at, _)| *at <= now) {
            if world.lock().apply(&event.group, event.action, now) {
                for client in &mut clients {
                    client.discover(policy, &world).await?;
                }
            }
        }
        calls.collect().await;
        while let Some(Arrival {
            nanos,
            client,
            request,
        }) = arrivals.next_if(|arrival| arrival.nanos <= now)
        {
            let (is_urgent, call) = (request.is_urgent, clients[client].call(request, &world));
            let call = match scenario.give_up_after {
                Some(span) => timeout(span.0, call)
                    .map(|verdict| verdict.unwrap_or(Verdict::Failed))
                    .boxed_local(),
                None => call,
            };
            calls.open.push(futures_util::future::join(
                call,
                std::future::ready((nanos, is_urgent)),
            ));
            calls.collect().await;
        }
        if calls.open.len() > MAX_OPEN_CALLS {
            return Err(format!(
                "over {MAX_OPEN_CALLS} calls are open; lower the load, or set `give_up_after`"
            )
            .into());
        }
        // Background tasks, such as a line's driver or tower's buffer, act before time moves on.
        yield_now().await;
        calls.collect().await;
        let times = [
            arrivals.peek().map(|arrival| arrival.nanos),
            events.peek().map(|(at, _)| *at),
            world.lock().next_completion(),
        ];
        let next = times.into_iter().flatten().min();
        last_event = next.unwrap_or(last_event);
        if next.is_none() && (now >= last_event + PATIENCE || calls.open.is_empty()) {
            break;
        }
        calls.step(now, next.unwrap_or(last_event + PATIENCE)).await;
    }
    let mut world = world.lock();
    let now = world.now();
    (0..calls.open.len()).for_each(|_| world.ledger.ended(Verdict::Failed, false, now, now));
    Ok(world.ledger.clone())
}

struct Calls<'a> {
    open: FuturesUnordered<Open>,
    world: &'a SharedWorld,
    progress: &'a ProgressBar,
    ended: u64,
}

impl Calls<'_> {
    /// Polls the calls that have been woken, and records those that end.
    async fn collect(&mut self) {
        unconstrained(poll_fn(|cx| {
            self.poll(cx);
            Poll::Ready(())
        }))
        .await;
    }

    fn poll(&mut self, cx: &mut Context<'_>) {
        while let Poll::Ready(Some((verdict, (arrived, is_urgent)))) = self.open.poll_next_unpin(cx)
        {
            let mut world = self.world.lock();
            let now = world.now();
            world.ledger.ended(verdict, is_urgent, arrived, now);
            self.ended += 1;
            if self.ended.is_multiple_of(1024) {
                self.progress.inc(1024);
            }
        }
    }

    /// Moves towards `next`, stopping wherever one of tokio's timers could fire.
    async fn step(&mut self, now: u64, next: u64) {
        let gap = next.saturating_sub(now);
        if self.open.is_empty() || gap < 4 * TICK {
            let stop = if self.open.is_empty() {
                gap
            } else {
                gap.min(TICK - now % TICK)
            };
            return advance(Duration::from_nanos(stop)).await;
        }
        // Over a long gap tokio skips from timer to timer by itself, until a provider gets a call.
        let due = self.world.lock().next_completion();
        let interrupted = poll_fn(|cx| {
            self.poll(cx);
            let mut world = self.world.lock();
            world.engine = Some(cx.waker().clone());
            if world.next_completion() == due && !self.open.is_empty() {
                Poll::Pending
            } else {
                Poll::Ready(())
            }
        });
        futures_util::future::select(
            pin!(sleep(Duration::from_nanos(gap - 3 * TICK))),
            pin!(interrupted),
        )
        .await;
    }
}
