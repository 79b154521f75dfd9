//! Fail-back: a call that fails is queued, and tried again later without its caller.

use std::fmt;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tower::Service;

use super::service::Cluster;
use crate::error::{ConfigError, Error, ensure, ensure_span};
use crate::provider::ProviderService;
use crate::report::Outcome;

type Predicate<Req> = Box<dyn Fn(&Req) -> bool + Send + Sync>;
type Report<Req, E> = Box<dyn Fn(Req, Option<Error<E>>) + Send + Sync>;

/// The settings of [`Cluster::fail_back`], for notifications and other calls whose reply nobody needs.
///
/// The queue is in memory, so it is lost if the process ends.
pub struct FailBack<Req, E> {
    on_give_up: Report<Req, E>,
    repeatable: Vec<Predicate<Req>>,
    capacity: usize,
    retries: u32,
    interval: Duration,
}

impl<Req, E> FailBack<Req, E> {
    /// Queues up to 100 calls and tries each 3 more times, 5 s apart. A call that still fails goes
    /// to `on_give_up`, with its last error, or `None` if that was a response classed as a failure.
    pub fn new(on_give_up: impl Fn(Req, Option<Error<E>>) + Send + Sync + 'static) -> Self {
        Self {
            on_give_up: Box::new(on_give_up),
            repeatable: Vec::new(),
            capacity: 100,
            retries: 3,
            interval: Duration::from_secs(5),
        }
    }

    /// Marks the calls that may run twice without harm. Others are queued only if never sent.
    /// If it is called again, the calls that pass either test are marked.
    #[must_use]
    pub fn repeatable(mut self, test: impl Fn(&Req) -> bool + Send + Sync + 'static) -> Self {
        self.repeatable.push(Box::new(test));
        self
    }

    /// How many calls the queue holds. When it is full, callers get their errors.
    #[must_use]
    pub fn capacity(mut self, calls: usize) -> Self {
        self.capacity = calls;
        self
    }

    /// How often a queued call is tried again, and how long after each failure.
    #[must_use]
    pub fn retries(mut self, retries: u32, interval: Duration) -> Self {
        (self.retries, self.interval) = (retries, interval);
        self
    }

    fn may_repeat<T>(
        &self,
        request: &Req,
        result: &Result<T, Error<E>>,
        outcome: Option<Outcome>,
    ) -> bool {
        let is_repeatable = || self.repeatable.iter().any(|test| test(request));
        match outcome {
            // A call that timed out in the queue may have been sent in that very moment.
            None if matches!(result, Err(Error::TimedOut)) => is_repeatable(),
            None => !matches!(result, Err(Error::Closed | Error::TooCostly)),
            Some(Outcome::NeverSent) => true,
            Some(Outcome::ProviderFault) => is_repeatable(),
            Some(Outcome::Success | Outcome::CallerFault) => false,
        }
    }
}

impl<Req, E> fmt::Debug for FailBack<Req, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FailBack")
            .field("capacity", &self.capacity)
            .finish_non_exhaustive()
    }
}

/// What became of a call to a [`FailBackService`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Delivery<T> {
    /// It was answered.
    Answered(T),
    /// It failed, and will be tried again.
    Queued,
}

/// The service of [`Cluster::fail_back`]. Clones share the queue.
pub struct FailBackService<S: ProviderService<Req>, Req> {
    cluster: Cluster<S, Req>,
    settings: Arc<FailBack<Req, S::Error>>,
    room: Arc<Semaphore>,
}

impl<S: ProviderService<Req> + 'static, Req: Clone + Send + 'static> Cluster<S, Req> {
    /// Fail-back: a service that queues the calls that fail, and tries them again in the background.
    pub fn fail_back(
        self,
        settings: FailBack<Req, S::Error>,
    ) -> Result<FailBackService<S, Req>, ConfigError> {
        ensure!(
            (1..=Semaphore::MAX_PERMITS).contains(&settings.capacity) && settings.retries > 0,
            "fail-back needs a capacity and a number of retries of at least 1"
        );
        ensure_span("fail-back's interval", settings.interval)?;
        Ok(FailBackService {
            cluster: self,
            room: Arc::new(Semaphore::new(settings.capacity)),
            settings: Arc::new(settings),
        })
    }
}

impl<S: ProviderService<Req> + 'static, Req: Clone + Send + 'static> FailBackService<S, Req> {
    /// How many calls are queued.
    pub fn queued(&self) -> usize {
        self.settings.capacity - self.room.available_permits()
    }

    async fn send(
        &mut self,
        request: Req,
    ) -> (Result<S::Response, Error<S::Error>>, Option<Outcome>) {
        let mut call = pin!(self.cluster.call(request));
        poll_fn(|cx| call.as_mut().poll_judged(cx)).await
    }

    async fn redeliver(mut self, request: Req, _place: OwnedSemaphorePermit) {
        for left in (0..self.settings.retries).rev() {
            tokio::time::sleep(self.settings.interval).await;
            let (result, outcome) = self.send(request.clone()).await;
            if outcome == Some(Outcome::Success) {
                return;
            }
            if left == 0 || !self.settings.may_repeat(&request, &result, outcome) {
                return (self.settings.on_give_up)(request, result.err());
            }
        }
    }
}

impl<S: ProviderService<Req> + 'static, Req: Clone + Send + 'static> Service<Req>
    for FailBackService<S, Req>
{
    type Response = Delivery<S::Response>;
    type Error = Error<S::Error>;
    type Future = BoxFuture<'static, Result<Self::Response, Self::Error>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Req) -> Self::Future {
        let mut this = self.clone();
        Box::pin(async move {
            let (result, outcome) = this.send(request.clone()).await;
            if this.settings.may_repeat(&request, &result, outcome)
                && let Ok(place) = Arc::clone(&this.room).try_acquire_owned()
            {
                this.cluster
                    .state
                    .runtime
                    .spawn(this.clone().redeliver(request, place));
                return Ok(Delivery::Queued);
            }
            result.map(Delivery::Answered)
        })
    }
}

impl<S: ProviderService<Req> + 'static, Req: Send + 'static> Clone for FailBackService<S, Req> {
    fn clone(&self) -> Self {
        Self {
            cluster: self.cluster.clone(),
            settings: Arc::clone(&self.settings),
            room: Arc::clone(&self.room),
        }
    }
}

impl<S: ProviderService<Req> + 'static, Req: Send + 'static> fmt::Debug
    for FailBackService<S, Req>
{
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("FailBackService")
            .field(&self.cluster)
            .finish()
    }
}
