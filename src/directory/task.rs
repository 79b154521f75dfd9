//! The background task. It works while the client is idle, and ends with the last handle.

use std::collections::HashSet;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use arc_swap::ArcSwap;
use futures_util::future::select;
use tokio::sync::{mpsc, oneshot};
use tokio::task::unconstrained;
use tokio::time::{Sleep, sleep};

use super::ProviderService;
use super::roster::Roster;
use super::snapshot::{Board, Policy, Snapshot};
use super::source::Source;
use super::update::{Edit, Update};
use crate::balance::{LoadBalance, MAX_MEMBERS, WeightedRandom};
use crate::error::{ConfigError, ensure};
use crate::limit::{AnyQuota, Limiter};
use crate::provider::Repoll;
use crate::route::Router;
use crate::sync::{Lock, contain};
use crate::trace::event;

/// Tables for more providers than this take long enough to stall other tasks.
const LARGE_FLEET: usize = 256;
/// A source that is always ready still lets a snapshot out after this many changes.
const MAX_BURST: usize = 2 * MAX_MEMBERS;
/// A source that fails this often in a row is given a rest, or it would spin.
const MAX_ERRORS_IN_A_ROW: u32 = 16;
const REST: Duration = Duration::from_millis(100);
const DRAIN_POLL: Duration = Duration::from_millis(10);

type Done = oneshot::Sender<Result<(), ConfigError>>;

pub(crate) enum Command<S, Req> {
    Apply(Update<S, Req>, Done),
    Shutdown(Done),
}

pub(crate) struct Directory<S, Req> {
    pub(crate) board: Arc<Board<S, Req>>,
    roster: Roster<S, Req>,
    source: Option<Source<S>>,
    errors_in_a_row: u32,
    rest: Option<Pin<Box<Sleep>>>,
    /// How long the last list outlives an empty one, and the timer while it does.
    grace: Duration,
    grace_ends: Option<Pin<Box<Sleep>>>,
    new_balance: Option<Arc<dyn LoadBalance<Req>>>,
    new_routers: Option<Vec<Arc<dyn Router<Req>>>>,
    limiter: Option<Arc<dyn Limiter>>,
    closed: bool,
    /// Whether there is anything to publish.
    changed: bool,
}

impl<S: ProviderService<Req> + 'static, Req: Send + 'static> Directory<S, Req> {
    /// Publishes a first snapshot, of `initial` and of whatever `source` has ready.
    pub(crate) fn open(
        roster: Roster<S, Req>,
        initial: Update<S, Req>,
        source: Option<Source<S>>,
        grace: Duration,
    ) -> Result<Self, ConfigError> {
        let board = Board {
            snapshot: ArcSwap::from_pointee(Snapshot::empty()),
            discovery: Mutex::default(),
        };
        let mut directory = Self {
            board: Arc::new(board),
            roster,
            source,
            errors_in_a_row: 0,
            rest: None,
            grace,
            grace_ends: None,
            new_balance: None,
            new_routers: None,
            limiter: None,
            closed: false,
            changed: false,
        };
        initial.validate()?;
        directory.apply(initial)?;
        directory.drain_source(&mut Context::from_waker(Waker::noop()));
        let snapshot = directory.draft().1();
        directory.publish(snapshot)?;
        Ok(directory)
    }

    pub(crate) async fn run(
        self,
        commands: mpsc::Receiver<Command<S, Req>>,
        mut woken: mpsc::UnboundedReceiver<Arc<Repoll>>,
    ) {
        let readiness = async {
            while let Some(provider) = woken.recv().await {
                provider.run();
            }
        };
        select(pin!(self.follow(commands)), pin!(readiness)).await;
    }

    async fn follow(mut self, mut commands: mpsc::Receiver<Command<S, Req>>) {
        let (mut updates, mut shutdowns) = (Vec::new(), Vec::<Done>::new());
        while poll_fn(|cx| self.poll_changes(cx, &mut commands, &mut updates, &mut shutdowns)).await
        {
            let snapshot = match self.draft() {
                (true, prepare) => tokio::task::spawn_blocking(prepare).await.ok().flatten(),
                (false, prepare) => prepare(),
            };
            let result = self.publish(snapshot);
            for done in updates.drain(..) {
                drop(done.send(result.clone()));
            }
            while self.roster_is_draining() && shutdowns.iter().any(|done| !done.is_closed()) {
                sleep(DRAIN_POLL).await;
            }
            for done in shutdowns.drain(..) {
                drop(done.send(Ok(())));
            }
            tokio::task::yield_now().await;
        }
    }

    fn roster_is_draining(&self) -> bool {
        self.closed && self.roster.lingering_calls() > 0
    }

    /// Takes in everything that is ready. Gives `false` once the cluster is gone.
    fn poll_changes(
        &mut self,
        cx: &mut Context<'_>,
        commands: &mut mpsc::Receiver<Command<S, Req>>,
        updates: &mut Vec<Done>,
        shutdowns: &mut Vec<Done>,
    ) -> Poll<bool> {
        while let Poll::Ready(command) = commands.poll_recv(cx) {
            match command {
                None => return Poll::Ready(false),
                Some(Command::Apply(update, done)) => match self.apply(update) {
                    Ok(()) => updates.push(done),
                    Err(error) => drop(done.send(Err(error))),
                },
                Some(Command::Shutdown(done)) => {
                    self.edit(vec![Edit::RemoveAllBut(HashSet::new())]);
                    (self.closed, self.source) = (true, None);
                    // No code of the user's may stand between here and a closed snapshot.
                    self.new_balance = Some(Arc::new(WeightedRandom::new()));
                    (self.new_routers, self.limiter) = (Some(Vec::new()), None);
                    shutdowns.push(done);
                }
            }
        }
        self.drain_source(cx);
        self.changed |= self
            .grace_ends
            .as_mut()
            .is_some_and(|end| end.as_mut().poll(cx).is_ready());
        if self.changed {
            Poll::Ready(true)
        } else {
            Poll::Pending
        }
    }

    fn apply(&mut self, update: Update<S, Req>) -> Result<(), ConfigError> {
        ensure!(!self.closed, "the cluster has shut down");
        let now = self.roster.ward.clock.now();
        let succeed = |quota: Option<AnyQuota>| {
            quota.map(|quota| quota.succeed(self.limiter.as_ref(), "", now))
        };
        let mut common = update.limit_each.iter().chain(&update.limit_all).flatten();
        common.try_for_each(|quota| self.roster.check_keys(quota))?;
        self.roster.check(&update.edits)?;
        let limiter = contain(|| update.limit_all.map(succeed))
            .ok_or_else(|| ConfigError::new("the quota of limit_all panicked"))?;
        self.edit(update.edits);
        self.limiter = limiter.unwrap_or(self.limiter.take());
        self.new_balance = update.balance.or(self.new_balance.take());
        if update.clears_routers {
            self.new_routers = Some(update.routers);
        } else if !update.routers.is_empty() {
            let running = || self.board.snapshot.load().chain.routers().to_vec();
            self.new_routers
                .get_or_insert_with(running)
                .extend(update.routers);
        }
        if let Some(quota) = update.limit_each {
            self.roster.common_quota = quota;
        }
        Ok(())
    }

    fn edit(&mut self, edits: Vec<Edit<S>>) {
        self.roster.apply(edits);
        self.changed = true;
    }

    fn drain_source(&mut self, cx: &mut Context<'_>) {
        for _ in 0..MAX_BURST {
            if self
                .rest
                .as_mut()
                .is_some_and(|rest| rest.as_mut().poll(cx).is_pending())
            {
                return;
            }
            self.rest = None;
            let Some(source) = &mut self.source else {
                return;
            };
            // Outside the cooperative budget, so that a burst makes one snapshot.
            let next = contain(|| pin!(unconstrained(poll_fn(|cx| source.poll_next(cx)))).poll(cx));
            let outcome = match next {
                Some(Poll::Pending) => return,
                Some(Poll::Ready(Some(edits))) => edits.and_then(|edits| {
                    self.roster
                        .check(&edits)
                        .map_err(|error| error.to_string())?;
                    self.edit(edits);
                    Ok(())
                }),
                Some(Poll::Ready(None)) => return self.end_source(),
                None => {
                    self.end_source();
                    Err("discovery panicked".to_owned())
                }
            };
            self.report(outcome.err());
        }
    }

    fn end_source(&mut self) {
        self.source = None;
        self.board.discovery.locked().ended = true;
    }

    fn report(&mut self, error: Option<String>) {
        if let Some(error) = &error {
            event!(
                WARN,
                "discovery failed; keeping the last good set",
                error = error
            );
            self.errors_in_a_row = self.errors_in_a_row.saturating_add(1);
            if self.errors_in_a_row >= MAX_ERRORS_IN_A_ROW {
                self.rest = Some(Box::pin(sleep(REST)));
            }
        } else {
            self.errors_in_a_row = 0;
        }
        self.board.discovery.locked().error = error;
    }

    /// Whether the next snapshot is large, and the work of preparing it.
    fn draft(
        &mut self,
    ) -> (
        bool,
        impl FnOnce() -> Option<Snapshot<S, Req>> + use<S, Req>,
    ) {
        let in_grace = self.roster.was_emptied() && !self.closed && !self.grace.is_zero() && {
            let end = self
                .grace_ends
                .get_or_insert_with(|| Box::pin(sleep(self.grace)));
            end.deadline() > tokio::time::Instant::now()
        };
        if !in_grace {
            self.grace_ends = None;
        }
        self.changed = false;
        let (fleet, members) = self.roster.muster(in_grace);
        let current = self.board.snapshot.load();
        let policy = Policy {
            balance: self
                .new_balance
                .take()
                .unwrap_or_else(|| Arc::clone(&current.balance)),
            routers: self
                .new_routers
                .take()
                .unwrap_or_else(|| current.chain.routers().to_vec()),
            limiter: self.limiter.clone(),
            timed: self.roster.ward.care.needs_latency(),
            closed: self.closed,
        };
        let is_large = fleet.len() > LARGE_FLEET;
        (is_large, move || {
            contain(|| Snapshot::prepare(fleet, members, policy))
        })
    }

    fn publish(&mut self, snapshot: Option<Snapshot<S, Req>>) -> Result<(), ConfigError> {
        let Some(snapshot) = snapshot else {
            let error = "a strategy or router panicked while preparing its tables; the change waits for the next update";
            self.report(Some(error.to_owned()));
            return Err(ConfigError::new(error));
        };
        self.roster.recount(&snapshot.fleet);
        snapshot.take_over(&self.board.snapshot.load(), &self.roster.ward.clock);
        self.board.snapshot.store(Arc::new(snapshot));
        if self.grace_ends.is_none() {
            self.roster.release();
        }
        self.roster.ward.wake_line();
        Ok(())
    }
}
