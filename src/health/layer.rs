//! A circuit breaker in front of any service.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use pin_project_lite::pin_project;
use tower::{Layer, Service};

use super::breaker::{Breaker, CallKind, CircuitBreaker, Transition};
use super::classifier::Classifier;
use crate::error::{ConfigError, Error};
use crate::report::{CallReport, Outcome};
use crate::time::{Clock, Time};

/// Fails calls at once with [`Error::BreakerOpen`] while the service keeps failing.
/// Each service that it wraps gets a breaker of its own, which that service's clones share.
///
/// `T` and `E` are the service's response and error.
pub struct BreakerLayer<T, E> {
    breaker: Breaker,
    classifier: Classifier<T, E>,
}

impl<T, E> BreakerLayer<T, E> {
    /// Checks the settings. Every `Err` counts as a failure.
    pub fn new(breaker: Breaker) -> Result<Self, ConfigError> {
        breaker.validate()?;
        let classifier = Classifier::OfErrors(|_| Outcome::ProviderFault.into());
        Ok(Self {
            breaker,
            classifier,
        })
    }

    /// Decides which results count as failures.
    #[must_use]
    pub fn classify(
        mut self,
        classify: impl Fn(&Result<T, E>) -> Outcome + Send + Sync + 'static,
    ) -> Self {
        self.classifier = Classifier::of_results(move |result| classify(result).into());
        self
    }
}

impl<S, T, E> Layer<S> for BreakerLayer<T, E> {
    type Service = BreakerService<S, T, E>;

    fn layer(&self, inner: S) -> Self::Service {
        let shared = Arc::new(Inner {
            layer: self.clone(),
            circuit: CircuitBreaker::default(),
            clock: Clock::default(),
        });
        BreakerService { inner, shared }
    }
}

impl<T, E> Clone for BreakerLayer<T, E> {
    fn clone(&self) -> Self {
        let classifier = self.classifier.clone();
        Self {
            breaker: self.breaker,
            classifier,
        }
    }
}

impl<T, E> fmt::Debug for BreakerLayer<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("BreakerLayer").field(&self.breaker).finish()
    }
}

/// The service of a [`BreakerLayer`].
pub struct BreakerService<S, T, E> {
    inner: S,
    shared: Arc<Inner<T, E>>,
}

struct Inner<T, E> {
    layer: BreakerLayer<T, E>,
    circuit: CircuitBreaker,
    clock: Clock,
}

impl<S: Service<Req>, Req> Service<Req> for BreakerService<S, S::Response, S::Error> {
    type Response = S::Response;
    type Error = Error<S::Error>;
    type Future = BreakerFuture<S::Future, S::Response, S::Error>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.inner.poll_ready(cx).map_err(Error::Provider)
    }

    fn call(&mut self, request: Req) -> Self::Future {
        let Inner {
            layer,
            circuit,
            clock,
        } = &*self.shared;
        let needs_clock = circuit.is_open() || layer.breaker.slow_after().is_some();
        let started = if needs_clock { clock.now() } else { Time::ZERO };
        let kind = circuit.enter(started);
        let call = Unreported {
            shared: Arc::clone(&self.shared),
            kind,
            started,
        };
        let response = kind.map(|_| self.inner.call(request));
        BreakerFuture { response, call }
    }
}

impl<S: Clone, T, E> Clone for BreakerService<S, T, E> {
    fn clone(&self) -> Self {
        let shared = Arc::clone(&self.shared);
        Self {
            inner: self.inner.clone(),
            shared,
        }
    }
}

impl<S: fmt::Debug, T, E> fmt::Debug for BreakerService<S, T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("BreakerService").field(&self.inner).finish()
    }
}

pin_project! {
    /// The future of a [`BreakerService`].
    pub struct BreakerFuture<F, T, E> {
        #[pin]
        response: Option<F>,
        call: Unreported<T, E>,
    }
}

impl<F: Future<Output = Result<T, E>>, T, E> Future for BreakerFuture<F, T, E> {
    type Output = Result<T, Error<E>>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let Some(response) = this.response.as_pin_mut() else {
            let Inner { circuit, clock, .. } = &*this.call.shared;
            let retry_after = circuit
                .admits_at()
                .since(clock.now())
                .max(Duration::from_nanos(1));
            return Poll::Ready(Err(Error::BreakerOpen { retry_after }));
        };
        let result = ready!(response.poll(cx));
        let verdict = this.call.shared.layer.classifier.classify(&result);
        let outcome = verdict.map_or(Outcome::Success, |own| own.outcome);
        this.call.report(Some(outcome));
        Poll::Ready(result.map_err(Error::Provider))
    }
}

impl<F, T, E> fmt::Debug for BreakerFuture<F, T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BreakerFuture").finish_non_exhaustive()
    }
}

/// A call that the breaker has yet to hear about.
struct Unreported<T, E> {
    shared: Arc<Inner<T, E>>,
    kind: Option<CallKind>,
    started: Time,
}

impl<T, E> Unreported<T, E> {
    fn report(&mut self, outcome: Option<Outcome>) {
        let Some(kind) = self.kind.take() else {
            return;
        };
        let (breaker, Inner { circuit, clock, .. }) = (&self.shared.layer.breaker, &*self.shared);
        let ended = breaker.slow_after().map_or(self.started, |_| clock.now());
        let report = CallReport::new(outcome, ended.since(self.started));
        match circuit.on_report(breaker, kind, &report, clock) {
            Some(Transition::Open(_)) => drop(circuit.open(breaker, clock.now())),
            Some(Transition::Close) => drop(circuit.close(clock.now())),
            Some(Transition::FreeProbe) | None => {}
        }
    }
}

impl<T, E> Drop for Unreported<T, E> {
    fn drop(&mut self) {
        self.report(None);
    }
}
