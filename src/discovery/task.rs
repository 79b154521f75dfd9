//! The discovery task: the only writer of snapshots. It works while the client is idle, and ends
//! with the last handle.
//!
//! Every change that is ready is folded into one batch. A batch is prepared, where anything may
//! fail and nothing is touched, and then committed, where nothing can fail. A batch that fails is
//! split in halves until the wrong change stands alone, so it takes no other with it.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use arc_swap::ArcSwap;
use futures_util::future::select;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::{mpsc, oneshot};
use tokio::task::{spawn_blocking, unconstrained};
use tokio::time::{Instant, Sleep, sleep};

use super::change::{Change, Source};
use super::draft::{Draft, Effects, Wanted};
use super::limiters::Migration;
use super::membership::Membership;
use super::snapshot::{Snapshot, SnapshotCell};
use crate::balance::MAX_MEMBERS;
use crate::error::{ConfigError, UpdateError, redact};
use crate::limit::LimiterSet;
use crate::policy::{Layers, Policy};
use crate::provider::{DownReason, FleetContext, ProviderService, ServiceWaker};
use crate::sync::{Lock, contain};
use crate::time::Time;
use crate::trace::event;

/// Tables for more providers than this take long enough to stall other tasks.
const LARGE_FLEET: usize = 256;
/// A source that is always ready still lets a snapshot out after this many changes or providers.
const MAX_BATCH: usize = 2 * MAX_MEMBERS;
/// A source that fails this often in a row is not polled for a while, or it would spin.
const MAX_ERRORS_IN_A_ROW: u32 = 16;
const BACK_OFF: Duration = Duration::from_millis(100);
const DRAIN_POLL: Duration = Duration::from_millis(10);
/// Updates that can be on their way to the task before a handle has to wait.
const COMMAND_QUEUE: usize = 256;

pub(crate) enum Command<S, Req> {
    Apply(Change<S, Req>),
    Shutdown(oneshot::Sender<()>),
}

pub(crate) struct Reconciler<S, Req> {
    cell: Arc<SnapshotCell<S, Req>>,
    membership: Membership<S, Req>,
    wanted: Wanted<S, Req>,
    source: Option<Source<S, Req>>,
    errors_in_a_row: u32,
    back_off: Option<Pin<Box<Sleep>>>,
    /// While the last list is kept in place of an empty one: when that ends.
    grace: Option<Pin<Box<Sleep>>>,
}

/// A batch that can no longer fail.
struct Prepared<S, Req> {
    snapshot: Snapshot<S, Req>,
    effects: Effects<S>,
    is_in_grace: bool,
}

type Started<S, Req> = (Arc<SnapshotCell<S, Req>>, mpsc::Sender<Command<S, Req>>);

impl<S: ProviderService<Req> + 'static, Req: Send + 'static> Reconciler<S, Req> {
    /// Publishes `first` and whatever `source` has ready, and spawns the task.
    pub(crate) fn start(
        context: &Arc<FleetContext>,
        layers: Layers<Req>,
        first: Change<S, Req>,
        source: Option<Source<S, Req>>,
    ) -> Result<Started<S, Req>, ConfigError> {
        let (wake, woken) = mpsc::unbounded_channel();
        let cell = Arc::new(SnapshotCell {
            current: ArcSwap::from_pointee(empty_snapshot()?),
            discovery: Default::default(),
        });
        let mut this = Self {
            cell: Arc::clone(&cell),
            membership: Membership::new(Arc::clone(context), wake),
            wanted: Wanted {
                layers: Arc::new(layers),
                announced: BTreeMap::new(),
            },
            source,
            errors_in_a_row: 0,
            back_off: None,
            grace: None,
        };
        // It changes nothing in the handle's empty layer, and has the builder's rules compiled.
        let first = Change {
            resets_rules: true,
            ..first
        };
        (this.try_apply(&mut [first], false).now_or_never()).unwrap_or(Ok(()))?;
        let mut ready = Vec::new();
        this.poll_source(&mut Context::from_waker(Waker::noop()), &mut ready);
        this.apply(&mut ready, false).now_or_never();
        let (commands, inbox) = mpsc::channel(COMMAND_QUEUE);
        tokio::spawn(this.run(inbox, woken));
        Ok((cell, commands))
    }

    async fn run(
        self,
        commands: mpsc::Receiver<Command<S, Req>>,
        mut woken: mpsc::UnboundedReceiver<Arc<ServiceWaker>>,
    ) {
        let readiness = async {
            while let Some(service) = woken.recv().await {
                service.poll_service();
            }
        };
        select(pin!(self.follow(commands)), pin!(readiness)).await;
    }

    async fn follow(mut self, mut commands: mpsc::Receiver<Command<S, Req>>) {
        loop {
            let (mut batch, mut shutdowns) = (Vec::new(), Vec::new());
            let gather = |cx: &mut Context<'_>| {
                while let Poll::Ready(command) = commands.poll_recv(cx) {
                    match command {
                        None => return Poll::Ready(None),
                        Some(Command::Apply(change)) => batch.push(change),
                        Some(Command::Shutdown(done)) => shutdowns.push(done),
                    }
                }
                self.poll_source(cx, &mut batch);
                if (self.grace.as_mut()).is_some_and(|grace| grace.as_mut().poll(cx).is_ready()) {
                    batch.push(Change::from_source(Vec::new()));
                }
                match batch.is_empty() && shutdowns.is_empty() {
                    true => Poll::Pending,
                    false => Poll::Ready(Some(())),
                }
            };
            if poll_fn(gather).await.is_none() {
                return;
            }
            self.apply(&mut batch, true).await;
            if !shutdowns.is_empty() {
                self.shut_down(shutdowns).await;
            }
            tokio::task::yield_now().await;
        }
    }

    fn poll_source(&mut self, cx: &mut Context<'_>, batch: &mut Vec<Change<S, Req>>) {
        let mut size = 0;
        while let Some(source) = self.source.as_mut().filter(|_| size < MAX_BATCH) {
            if (self.back_off.as_mut()).is_some_and(|wait| wait.as_mut().poll(cx).is_pending()) {
                return;
            }
            self.back_off = None;
            // Outside the cooperative budget, so that a burst makes one snapshot.
            match contain(|| pin!(unconstrained(source.next())).poll(cx)) {
                Some(Poll::Pending) => return,
                Some(Poll::Ready(Some(Ok(change)))) => {
                    size += change.edits.len().max(1);
                    batch.push(change);
                    self.note_source(None);
                }
                Some(Poll::Ready(Some(Err(error)))) => self.note_source(Some(error)),
                ended => {
                    self.source = None;
                    self.cell.discovery.locked().ended = true;
                    if ended.is_none() {
                        self.note_source(Some("discovery panicked".to_owned()));
                    }
                }
            }
        }
    }

    fn note_source(&mut self, error: Option<String>) {
        let error = error.as_deref().map(redact);
        self.errors_in_a_row = error
            .as_ref()
            .map_or(0, |_| self.errors_in_a_row.saturating_add(1));
        if let Some(error) = &error {
            event!(
                WARN,
                "discovery failed; keeping the last good set",
                error = error
            );
        }
        if self.errors_in_a_row >= MAX_ERRORS_IN_A_ROW {
            self.back_off = Some(Box::pin(sleep(BACK_OFF)));
        }
        self.cell.discovery.locked().error = error;
        if self.errors_in_a_row > 0 {
            self.membership.context.set_first_list_by(Time::ZERO);
        }
    }

    /// Commits each change that can be, in order, and tells each its result.
    async fn apply(&mut self, batch: &mut [Change<S, Req>], may_offload: bool) {
        let mut stack = vec![batch];
        while let Some(changes) = stack.pop().filter(|changes| !changes.is_empty()) {
            let is_closed = self.cell.load().is_closed;
            let result = match is_closed {
                true => Err(UpdateError::Closed),
                false => self
                    .try_apply(changes, may_offload)
                    .await
                    .map_err(Into::into),
            };
            if result.is_err() && changes.len() > 1 {
                let (earlier, later) = changes.split_at_mut(changes.len() / 2);
                stack.extend([later, earlier]);
                continue;
            }
            for change in changes {
                if let (Err(error), false) = (&result, change.is_from_handle) {
                    self.note_source(Some(error.to_string()));
                }
                // A rejected change's services are dropped before its sender hears of it.
                contain(|| change.edits.clear());
                contain(|| change.on_result.take().map(|report| report(result.clone())));
            }
        }
    }

    async fn try_apply(
        &mut self,
        changes: &mut [Change<S, Req>],
        may_offload: bool,
    ) -> Result<(), ConfigError> {
        let running = self.cell.current.load_full();
        let panicked = || ConfigError::panicked("a strategy, router, quota or connector");
        let mut draft = Draft::new(
            &self.membership,
            &running,
            &self.wanted,
            self.grace.is_some(),
        );
        let policy = contain(|| {
            changes.iter().try_for_each(|change| draft.apply(change))?;
            draft.policy()
        });
        let policy = policy.ok_or_else(panicked)??;
        let is_in_grace = draft.providers.is_empty()
            && !running.fleet.is_empty()
            && !policy.keep_last_list.is_zero()
            && (self.grace.as_ref()).is_none_or(|grace| grace.deadline() > Instant::now());
        let (wanted, effects) = (draft.wanted, draft.effects);
        if draft.is_changed || is_in_grace != self.grace.is_some() {
            let providers: Vec<_> = match is_in_grace {
                true => running.providers().collect(),
                false => draft.providers.into_values().collect(),
            };
            let is_large = providers.len() > LARGE_FLEET;
            let prepare = move || contain(|| Snapshot::prepare(providers, policy, Some(&running)));
            let snapshot = match is_large && may_offload {
                true => spawn_blocking(prepare).await.ok().flatten(),
                false => prepare(),
            };
            self.commit(Prepared {
                snapshot: snapshot.ok_or_else(panicked)?,
                effects,
                is_in_grace,
            });
        }
        self.wanted = wanted;
        Ok(())
    }

    fn commit(&mut self, prepared: Prepared<S, Req>) {
        let (mut new, old) = (prepared.snapshot, self.cell.current.load_full());
        let context = Arc::clone(&self.membership.context);
        let now = context.clock.now();
        self.membership.admit(&new, &old, now);
        for (provider, member) in new.fleet.iter().zip(&new.members) {
            let Effects {
                services,
                declared_down,
            } = &prepared.effects;
            if let Some(service) = services.get(provider.name()).and_then(|new| new.take()) {
                member.endpoint.install(service);
            }
            if let Some(&down) = declared_down.get(provider.name()) {
                provider.state.declare_down(down);
            }
        }
        let serving = new.fleet.iter().filter(|provider| provider.weight() > 0);
        let serving: Vec<_> = serving.map(|provider| &provider.state.health).collect();
        let retired = old.fleet.iter().map(|provider| &provider.state.health);
        let mut health = new.policy.health;
        health.has_strict_strategy = new.strategies.iter().any(|own| own.uses_latency());
        context.detector.configure(health, retired, &serving, now);
        let sums_latency = new.chain.routers().iter().any(|own| own.uses_latency());
        context.set_sums_latency(sums_latency);
        for note in (new.policy.overridden.iter())
            .filter(|_| new.policy.overridden != old.policy.overridden)
        {
            event!(WARN, "a setting is overridden", setting = note);
        }
        new.is_timed |= sums_latency || context.metering.is_on();
        // Last, because calls that need a permit wait from here until the store.
        old.hand_over(&mut new);
        migrate_limiters(&mut new, &old, &context);
        let grace = || Box::pin(sleep(new.policy.keep_last_list));
        self.grace = (prepared.is_in_grace).then(|| self.grace.take().unwrap_or_else(grace));
        let new = Arc::new(new);
        self.cell.current.store(Arc::clone(&new));
        self.membership.release(&new, &old, now);
        if !new.fleet.is_empty() {
            context.set_first_list_by(Time::ZERO);
        }
        context.wake_all();
        if !Arc::ptr_eq(&new.policy, &old.policy) {
            context.queue.retry_each();
        }
    }

    /// Publishes a closed snapshot, which takes none of the user's code, and waits for the calls.
    async fn shut_down(&mut self, waiting: Vec<oneshot::Sender<()>>) {
        self.source = None;
        if let Ok(mut snapshot) = empty_snapshot() {
            snapshot.is_closed = true;
            self.commit(Prepared {
                snapshot,
                effects: Effects {
                    services: BTreeMap::new(),
                    declared_down: BTreeMap::new(),
                },
                is_in_grace: false,
            });
        }
        while self.membership.has_lingering_calls() && waiting.iter().any(|done| !done.is_closed())
        {
            sleep(DRAIN_POLL).await;
        }
        for done in waiting {
            done.send(()).ok();
        }
    }
}

impl<S, Req> Drop for Reconciler<S, Req> {
    /// A waiting call can keep a snapshot alive, but need not keep its services.
    fn drop(&mut self) {
        (self.cell.load().members.iter()).for_each(|member| member.endpoint.vacate());
    }
}

fn empty_snapshot<S, Req: 'static>() -> Result<Snapshot<S, Req>, ConfigError> {
    let policy = Arc::new(Policy::new(&Layers::default(), None)?);
    let mut snapshot = Snapshot::prepare(Vec::new(), policy, None);
    snapshot.limiters = vec![LimiterSet::default()];
    Ok(snapshot)
}

/// Each quota has made a limiter once without a panic. A provider whose quota panics even so is
/// taken out, which is safer than leaving it unlimited.
fn migrate_limiters<S, Req>(
    new: &mut Snapshot<S, Req>,
    old: &Snapshot<S, Req>,
    context: &FleetContext,
) {
    let (policy, now) = (Arc::clone(&new.policy), context.clock.now());
    let mut each = Migration::new(&policy.limit_each, now);
    for (provider, member) in new.fleet.iter().zip(&mut new.members) {
        let limiters = contain(|| each.of_provider(&member.limiters, &provider.description));
        member.limiters = limiters.unwrap_or_else(|| {
            (provider.state).set_down(DownReason::NoService, Some("its quota panicked"));
            Default::default()
        });
    }
    new.limiters =
        Migration::new(&policy.limit_all, now).of_cluster(&old.policy.limit_all, &old.limiters);
}
