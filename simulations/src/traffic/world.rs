//! The providers: queues with workers, on a timetable kept in nanoseconds.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Waker};

use futures_util::FutureExt;
use futures_util::future::Map;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rand_distr::{Exp1, StandardNormal};
use tokio::sync::oneshot::{self, Receiver, Sender, error::RecvError};
use tokio::time::Instant;
use tower::Service;

use super::arrivals::Request;
use super::ledger::Ledger;
use crate::scenario::{Action, Distribution, Group, Setup};

#[derive(Debug)]
pub struct Failure;

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the provider failed")
    }
}

impl std::error::Error for Failure {}

pub struct Server {
    pub name: String,
    pub group: Arc<Group>,
    pub weight: u32,
    pub is_present: bool,
    slowdown: f64,
    frozen_until: u64,
    busy: u64,
    queue: VecDeque<(u64, Sender<()>)>,
}

impl Server {
    fn mean_nanos(&self) -> f64 {
        self.group.service_time.0.as_nanos() as f64 * self.slowdown
    }

    fn workers(&self) -> u64 {
        self.group.workers.map_or(u64::MAX, |workers| workers.0)
    }

    /// When a call sent now could expect its reply, and how full the provider is.
    pub fn prospect(&self, now: u64) -> (u64, u64) {
        let held = self.busy + self.queue.len() as u64;
        let turns = 1.0 + (held + 1).saturating_sub(self.workers()) as f64 / self.workers() as f64;
        let nanos =
            self.mean_nanos().max(1.0) * turns + self.frozen_until.saturating_sub(now) as f64;
        ((nanos / (1.0 - self.group.failure_rate.0)) as u64, held)
    }
}

pub struct World {
    pub servers: Vec<Server>,
    pub ledger: Ledger,
    /// Calls in service, by when they end.
    timetable: BTreeMap<(u64, u64), (usize, Sender<()>)>,
    started: u64,
    origin: Instant,
    rng: SmallRng,
    /// Woken when a call is timetabled, in case the engine is asleep past it.
    pub engine: Option<Waker>,
}

#[derive(Clone)]
pub struct SharedWorld(Arc<Mutex<World>>);

impl SharedWorld {
    pub fn new(setup: &Setup<'_>, seed: u64) -> Self {
        let joins_later = |group: &Group| {
            let own = setup
                .scenario
                .events
                .iter()
                .filter(|event| event.group == group.name);
            let comings = own.filter(|event| matches!(event.action, Action::Join | Action::Leave));
            matches!(
                comings
                    .min_by_key(|event| event.at)
                    .map(|event| event.action),
                Some(Action::Join)
            )
        };
        let servers = setup
            .groups
            .iter()
            .cloned()
            .map(Arc::new)
            .flat_map(|group| {
                let is_present = !joins_later(&group);
                (1..=group.count.0).map(move |number| Server {
                    name: format!("{}-{number}", group.name),
                    weight: group.weight,
                    group: Arc::clone(&group),
                    is_present,
                    slowdown: 1.0,
                    frozen_until: 0,
                    busy: 0,
                    queue: VecDeque::new(),
                })
            });
        let servers: Vec<_> = servers.collect();
        Self(Arc::new(Mutex::new(World {
            ledger: Ledger::new(setup, &servers),
            servers,
            timetable: BTreeMap::new(),
            started: 0,
            origin: Instant::now(),
            rng: SmallRng::seed_from_u64(!seed),
            engine: None,
        })))
    }

    pub fn lock(&self) -> MutexGuard<'_, World> {
        self.0
            .lock()
            .expect("the simulation stops at its first panic")
    }

    pub fn link(&self, server: usize) -> Link {
        Link {
            world: self.clone(),
            server,
        }
    }
}

impl World {
    pub fn now(&self) -> u64 {
        self.origin.elapsed().as_nanos() as u64
    }

    pub fn next_completion(&self) -> Option<u64> {
        self.timetable
            .first_key_value()
            .map(|((nanos, _), _)| *nanos)
    }

    pub fn complete_due(&mut self, now: u64) {
        while let Some(due) = self
            .timetable
            .first_entry()
            .filter(|due| due.key().0 <= now)
        {
            let (index, reply) = due.remove();
            let server = &mut self.servers[index];
            if server.frozen_until > now {
                let thaw = server.frozen_until;
                self.book(thaw, index, reply);
                continue;
            }
            server.busy -= 1;
            // A caller that has left wasted this work, and is not told.
            reply.send(()).ok();
            // One that left while it was queued is skipped.
            if let Some((queued, next)) = std::iter::from_fn(|| server.queue.pop_front())
                .find(|(_, reply)| !reply.is_closed())
            {
                self.start(index, queued, next, now);
            }
        }
    }

    /// Returns whether clients have to hear of it.
    pub fn apply(&mut self, group: &str, action: Action, now: u64) -> bool {
        for server in self
            .servers
            .iter_mut()
            .filter(|server| server.group.name == group)
        {
            match action {
                Action::Join => server.is_present = true,
                Action::Leave => server.is_present = false,
                Action::Reweight(weight) => server.weight = weight,
                Action::SlowDown(factor) => server.slowdown = factor.0,
                Action::Freeze(span) => server.frozen_until = now + span.0.as_nanos() as u64,
            }
        }
        !matches!(action, Action::SlowDown(_) | Action::Freeze(_))
    }

    fn submit(&mut self, index: usize, reply: Sender<()>) {
        let (now, server) = (self.now(), &mut self.servers[index]);
        self.ledger.sent(index, now);
        if server.group.failure_rate.0 > 0.0 && self.rng.random_bool(server.group.failure_rate.0) {
            drop(reply);
        } else if server.busy < server.workers() {
            self.start(index, now, reply, now);
        } else {
            server.queue.push_back((now, reply));
        }
    }

    fn start(&mut self, index: usize, queued: u64, reply: Sender<()>, now: u64) {
        let server = &mut self.servers[index];
        server.busy += 1;
        let size = match server.group.distribution {
            Distribution::Constant => 1.0,
            Distribution::Exponential => self.rng.sample(Exp1),
            // σ = 1, with a mean of 1.
            Distribution::LogNormal => (self.rng.sample::<f64, _>(StandardNormal) - 0.5).exp(),
        };
        let ends = now.saturating_add((size * server.mean_nanos()) as u64);
        self.ledger.queued_for(now - queued);
        self.book(ends, index, reply);
        self.engine.take().into_iter().for_each(Waker::wake);
    }

    fn book(&mut self, ends: u64, index: usize, reply: Sender<()>) {
        self.started += 1;
        self.timetable.insert((ends, self.started), (index, reply));
    }
}

/// A client's connection to one provider.
#[derive(Clone)]
pub struct Link {
    world: SharedWorld,
    server: usize,
}

impl Service<Request> for Link {
    type Response = ();
    type Error = Failure;
    type Future = Map<Receiver<()>, fn(Result<(), RecvError>) -> Result<(), Failure>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Request) -> Self::Future {
        let (reply, answer) = oneshot::channel();
        self.world.lock().submit(self.server, reply);
        answer.map(|answer| answer.map_err(|_| Failure))
    }
}
