//! Active checks: asking each provider how it is, whether or not calls are flowing.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt, stream};
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};

use crate::discovery::SnapshotCell;
use crate::error::Error;
use crate::provider::{DownReason, Endpoint, NotReady, Provider, ProviderService};

/// One lost packet should not take a provider out.
const TRIES: usize = 2;
const MAX_CHECKS_AT_ONCE: usize = 256;
const READY_POLL: Duration = Duration::from_millis(10);

type Ask<S, Req> = Box<dyn Fn(Direct<S, Req>) -> BoxFuture<'static, bool> + Send + Sync>;

pub(super) struct Check<S, Req> {
    pub(super) every: Duration,
    pub(super) ask: Ask<S, Req>,
}

impl<S: ProviderService<Req> + 'static, Req: Send + 'static> Check<S, Req> {
    pub(super) async fn run(self, number: usize, cell: Weak<SnapshotCell<S, Req>>) {
        let mut rounds = interval(self.every);
        rounds.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            rounds.tick().await;
            let Some(snapshot) = cell.upgrade().map(|cell| Arc::clone(&cell.load())) else {
                return;
            };
            let providers =
                snapshot
                    .fleet
                    .iter()
                    .zip(&snapshot.members)
                    .map(|(provider, member)| Direct {
                        provider: provider.clone(),
                        endpoint: Arc::clone(&member.endpoint),
                    });
            let providers: Vec<_> = providers.collect();
            drop(snapshot);
            let checks = stream::iter(providers)
                .map(|provider| self.examine(provider, DownReason::Check(number)));
            checks
                .buffer_unordered(MAX_CHECKS_AT_ONCE)
                .collect::<()>()
                .await;
        }
    }

    async fn examine(&self, direct: Direct<S, Req>, reason: DownReason) {
        let state = &direct.provider.state;
        for _ in 0..TRIES {
            let asked = AssertUnwindSafe(async { (self.ask)(direct.clone()).await }).catch_unwind();
            if let Ok(Ok(true)) = timeout(self.every, asked).await {
                return state.set_up(reason);
            }
        }
        state.set_down(reason, Some("it failed its health check"));
    }
}

/// One provider, as an [active check](crate::Builder::check_every) sees it.
pub struct Direct<S, Req> {
    provider: Provider,
    endpoint: Arc<Endpoint<S, Req>>,
}

impl<S: ProviderService<Req> + 'static, Req: Send + 'static> Direct<S, Req> {
    /// Which provider this is.
    pub fn provider(&self) -> &Provider {
        &self.provider
    }

    /// Calls its service once that is ready, even if it is down, past all limits and counters.
    pub async fn call(&self, request: Req) -> Result<S::Response, Error<S::Error>> {
        let response = loop {
            {
                let mut service = self.endpoint.lock();
                match service.poll_ready() {
                    Ok(()) => break service.call(request),
                    Err(NotReady::Gone) => return Err(Error::NoProvider { cause: None }),
                    Err(_) => {}
                }
            }
            sleep(READY_POLL).await;
        };
        response
            .ok_or(Error::Panicked)?
            .await
            .map_err(Error::Provider)
    }
}

impl<S, Req> Clone for Direct<S, Req> {
    fn clone(&self) -> Self {
        Self {
            provider: self.provider.clone(),
            endpoint: Arc::clone(&self.endpoint),
        }
    }
}

impl<S, Req> fmt::Debug for Direct<S, Req> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Direct")
            .field(&self.provider.name())
            .finish()
    }
}
