//! What every clone of a cluster shares.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tower::Service;

use super::dispatch::{Plan, Sent};
use super::failover::{Attempt, Repeater};
use crate::directory::{Board, Command, ProviderService};
use crate::health::Classifier;
use crate::limit::DemandReader;
use crate::limit::line::{Blocked, Gate, Line, Turn};
use crate::provider::Ward;
use crate::random::Random;
use crate::time::Clock;

/// The alignment keeps the count of clones, which changes on every call, off the lines that calls read.
#[repr(align(128))]
pub(super) struct Shared<S: ProviderService<Req>, Req> {
    pub(super) board: Arc<Board<S, Req>>,
    pub(super) clock: Clock,
    pub(super) random: Random,
    pub(super) line: Line<Self>,
    pub(super) hooks: Hooks<S, Req>,
    pub(super) timeouts: Timeouts<Req>,
    pub(super) repeater: Option<Repeater<Req>>,
    /// Whether calls have timeouts or further attempts to look after.
    pub(super) supervised: bool,
    pub(super) ward: Arc<Ward>,
    pub(super) commands: mpsc::Sender<Command<S, Req>>,
    pub(super) runtime: tokio::runtime::Handle,
}

type Editor<Req> = Arc<dyn Fn(&mut Req, &Attempt<'_>) + Send + Sync>;

/// The user's functions of requests and results.
pub(super) struct Hooks<S: Service<Req>, Req> {
    pub(super) demand: DemandReader<Req>,
    pub(super) classifier: Classifier<S::Response, S::Error>,
    pub(super) edits: Vec<Editor<Req>>,
}

type OwnTimeout<Req> = Arc<dyn Fn(&Req) -> Option<Duration> + Send + Sync>;

pub(super) struct Timeouts<Req> {
    pub(super) call: Option<Duration>,
    pub(super) attempt: Option<Duration>,
    pub(super) of_request: Option<OwnTimeout<Req>>,
}

/// A call in the line.
pub(super) struct Waiting<Req> {
    pub(super) request: Option<Req>,
    pub(super) plan: Plan,
}

impl<S: ProviderService<Req>, Req> Gate for Shared<S, Req> {
    type Call = Waiting<Req>;
    type Pass = Sent<S::Future>;

    fn line(&self) -> &Line<Self> {
        &self.line
    }

    fn clock(&self) -> &Clock {
        &self.clock
    }

    fn admit(&self, call: &mut Waiting<Req>, turn: &Turn<'_>) -> Result<Self::Pass, Blocked> {
        let mut sent = Sent::vacant();
        loop {
            let snapshot = self.board.snapshot.load();
            match self.dispatch(&snapshot, &mut call.request, &call.plan, turn, &mut sent) {
                Err(_) if call.request.is_some() && self.board.has_replaced(&snapshot) => {}
                verdict => return verdict.map(|()| sent),
            }
        }
    }

    fn runtime(&self) -> Option<tokio::runtime::Handle> {
        Some(self.runtime.clone())
    }
}
