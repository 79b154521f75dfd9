//! The `Service`.

use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};

use tower::Service;

use super::builder::Builder;
use super::completion::{Completion, OnResponse};
use super::future::ResponseFuture;
use super::handle::Handle;
use super::state::ClusterState;
use super::status::Status;
use crate::error::Error;
use crate::policy::CallOptions;
use crate::provider::ProviderService;

/// Many providers behind one [`Service`], which routes, balances, limits and fails over.
///
/// `S` is the providers' service and `Req` its request. Clones are cheap, and share tokens, health
/// and counters. `poll_ready` is always ready: the key, route and priority are known only with the
/// request, so overload shows in the response, as a bounded wait and then a typed [`Error`].
pub struct Cluster<S: ProviderService<Req>, Req, C = OnResponse> {
    pub(super) state: Arc<ClusterState<S, Req>>,
    pub(super) completion: C,
}

impl<S: ProviderService<Req> + 'static, Req: Send + 'static> Cluster<S, Req> {
    /// Starts with the defaults: latency-aware balancing, ejection on, no limits and no timeouts.
    pub fn builder() -> Builder<S, Req> {
        Builder::new()
    }
}

impl<S: ProviderService<Req>, Req, C> Cluster<S, Req, C> {
    /// A handle that changes the cluster while calls run.
    pub fn handle(&self) -> Handle<S, Req> {
        Handle(Arc::clone(&self.state))
    }

    /// What each provider is doing now.
    pub fn status(&self) -> Status {
        Status::of(&self.state)
    }
}

impl<S: ProviderService<Req>, Req, C: Completion<S::Response>> Cluster<S, Req, C> {
    /// Makes a call, as [`Service::call`] does, through a shared reference.
    #[inline]
    pub fn send(&self, request: Req) -> ResponseFuture<S, Req, C> {
        self.send_with(request, &CallOptions::new())
    }

    /// Makes a call that has its own timeout, or says for itself whether it is safe to repeat.
    #[inline]
    pub fn send_with(&self, request: Req, options: &CallOptions) -> ResponseFuture<S, Req, C> {
        self.send_to(None, request, options)
    }

    /// Fail-safe: a service that answers with `fallback` instead of any error.
    pub fn fail_safe<F>(
        self,
        fallback: F,
    ) -> impl Service<Req, Response = C::Output, Error = std::convert::Infallible, Future: Send> + Clone
    where
        F: Fn(Error<S::Error>) -> C::Output + Clone + Send,
        C: Send,
        Req: Send,
    {
        tower::service_fn(move |request| {
            let fallback = fallback.clone();
            futures_util::FutureExt::map(self.send(request), |result| {
                Ok(result.unwrap_or_else(fallback))
            })
        })
    }
}

impl<S: ProviderService<Req>, Req, C: Completion<S::Response>> Service<Req> for Cluster<S, Req, C> {
    type Response = C::Output;
    type Error = Error<S::Error>;
    type Future = ResponseFuture<S, Req, C>;

    #[inline]
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    #[inline]
    fn call(&mut self, request: Req) -> Self::Future {
        self.send(request)
    }
}

impl<S: ProviderService<Req>, Req, C: Clone> Clone for Cluster<S, Req, C> {
    #[inline]
    fn clone(&self) -> Self {
        Self {
            state: Arc::clone(&self.state),
            completion: self.completion.clone(),
        }
    }
}

impl<S: ProviderService<Req>, Req, C> fmt::Debug for Cluster<S, Req, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let providers = self.state.snapshot.load().fleet.len();
        f.debug_struct("Cluster")
            .field("providers", &providers)
            .finish_non_exhaustive()
    }
}
