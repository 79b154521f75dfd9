//! Fail-back: a call that fails is queued, and tried again later without its caller.

use std::fmt;
use std::future::{poll_fn, ready};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tower::Service;

use super::completion::{Completion, OnResponse};
use super::future::Reply;
use super::service::Cluster;
use crate::error::{ConfigError, Error, ensure, ensure_span};
use crate::policy::CallOptions;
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

    fn may_repeat(
        &self,
        request: &Req,
        error: Option<&Error<E>>,
        outcome: Option<Outcome>,
    ) -> bool {
        let is_repeatable = || self.repeatable.iter().any(|test| test(request));
        match outcome {
            // A call that timed out in the queue may have been sent in that very moment.
            None if matches!(error, Some(Error::TimedOut)) => is_repeatable(),
            None => !matches!(error, Some(Error::Closed | Error::TooCostly)),
            Some(Outcome::NeverSent | Outcome::Unprocessed | Outcome::Shed) => true,
            Some(Outcome::ProviderFault | Outcome::Refused) => is_repeatable(),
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

/// What fail-back must know of requests and responses.
pub(crate) struct Protocol<Req, Response> {
    pub(crate) copy: fn(&mut Req) -> Option<Req>,
    pub(crate) options: fn(&Req) -> CallOptions,
    /// Reads a response that nobody waits for, and gives its outcome if its end changes that.
    pub(crate) drain: fn(Response) -> BoxFuture<'static, Option<Outcome>>,
}

/// The service of [`Cluster::fail_back`]. Clones share the queue.
pub struct FailBackService<S: ProviderService<Req>, Req, C: Completion<S::Response> = OnResponse> {
    cluster: Cluster<S, Req, C>,
    settings: Arc<FailBack<Req, S::Error>>,
    protocol: Arc<Protocol<Req, C::Output>>,
    room: Arc<Semaphore>,
}

impl<S: ProviderService<Req> + 'static, Req: Clone + Send + 'static> Cluster<S, Req> {
    /// Fail-back: a service that queues the calls that fail, and tries them again in the background.
    pub fn fail_back(
        self,
        settings: FailBack<Req, S::Error>,
    ) -> Result<FailBackService<S, Req>, ConfigError> {
        let protocol = Protocol {
            copy: |request: &mut Req| Some(request.clone()),
            options: |_| CallOptions::new(),
            drain: |_| Box::pin(ready(None)),
        };
        FailBackService::new(self, settings, protocol)
    }
}

impl<S, Req, C> FailBackService<S, Req, C>
where
    S: ProviderService<Req> + 'static,
    Req: Send + 'static,
    C: Completion<S::Response>,
{
    pub(crate) fn new(
        cluster: Cluster<S, Req, C>,
        settings: FailBack<Req, S::Error>,
        protocol: Protocol<Req, C::Output>,
    ) -> Result<Self, ConfigError> {
        ensure!(
            (1..=Semaphore::MAX_PERMITS).contains(&settings.capacity) && settings.retries > 0,
            "fail-back needs a capacity and a number of retries of at least 1"
        );
        ensure_span("fail-back's interval", settings.interval)?;
        Ok(Self {
            cluster,
            room: Arc::new(Semaphore::new(settings.capacity)),
            settings: Arc::new(settings),
            protocol: Arc::new(protocol),
        })
    }

    /// How many calls are queued.
    pub fn queued(&self) -> usize {
        self.settings.capacity - self.room.available_permits()
    }

    async fn send(&mut self, request: Req) -> (Reply<S, Req, C>, Option<Outcome>) {
        let options = (self.protocol.options)(&request);
        let mut call = pin!(self.cluster.send_with(request, &options));
        poll_fn(|cx| call.as_mut().poll_with(cx, |outcome, _| outcome)).await
    }

    async fn redeliver(mut self, mut request: Req, _place: OwnedSemaphorePermit) {
        let mut error = None;
        for _ in 0..self.settings.retries {
            tokio::time::sleep(self.settings.interval).await;
            let Some(copy) = (self.protocol.copy)(&mut request) else {
                break;
            };
            let (result, mut outcome) = self.send(copy).await;
            error = match result.map(self.protocol.drain) {
                Ok(end) => {
                    outcome = end.await.or(outcome);
                    None
                }
                Err(error) => Some(error),
            };
            if outcome == Some(Outcome::Success) {
                return;
            }
            if !self.settings.may_repeat(&request, error.as_ref(), outcome) {
                break;
            }
        }
        (self.settings.on_give_up)(request, error);
    }
}

impl<S, Req, C> Service<Req> for FailBackService<S, Req, C>
where
    S: ProviderService<Req> + 'static,
    Req: Send + 'static,
    C: Completion<S::Response, Output: Send> + Send + 'static,
{
    type Response = Delivery<C::Output>;
    type Error = Error<S::Error>;
    type Future = BoxFuture<'static, Result<Self::Response, Self::Error>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Req) -> Self::Future {
        let (mut this, copy) = (self.clone(), self.protocol.copy);
        Box::pin(async move {
            let spare = copy(&mut request);
            let (result, outcome) = this.send(request).await;
            if let Some(mut spare) = spare
                && (this.settings).may_repeat(&spare, result.as_ref().err(), outcome)
                && let Some(spare) = copy(&mut spare)
                && let Ok(place) = Arc::clone(&this.room).try_acquire_owned()
            {
                let runtime = this.cluster.state.runtime.clone();
                runtime.spawn(this.redeliver(spare, place));
                return Ok(Delivery::Queued);
            }
            result.map(Delivery::Answered)
        })
    }
}

impl<S: ProviderService<Req>, Req, C: Completion<S::Response>> Clone
    for FailBackService<S, Req, C>
{
    fn clone(&self) -> Self {
        Self {
            cluster: self.cluster.clone(),
            settings: Arc::clone(&self.settings),
            protocol: Arc::clone(&self.protocol),
            room: Arc::clone(&self.room),
        }
    }
}

impl<S: ProviderService<Req>, Req, C: Completion<S::Response>> fmt::Debug
    for FailBackService<S, Req, C>
{
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("FailBackService")
            .field(&self.cluster)
            .finish()
    }
}
