//! Limits in front of an HTTP or gRPC server.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use http::uri::PathAndQuery;
use http::{Request, Response};
use pin_project_lite::pin_project;
use tower::{Layer, Service};

use super::outcome::is_grpc;
use super::response::shed_response;
use crate::error::Error;
use crate::limit::{LimitFuture, LimitLayer, LimitService, Quota};

impl<Q: Quota, B> LimitLayer<Q, Request<B>> {
    /// Answers the calls that are refused, so that the layer fits an axum or tonic server: with 429
    /// and `Retry-After`, or for a gRPC call with `RESOURCE_EXHAUSTED`. The answer says that the
    /// call did not run, so this crate's clients send it to another server.
    pub fn http(self) -> HttpLimitLayer<Q, B> {
        HttpLimitLayer(self)
    }
}

/// The layer of [`LimitLayer::http`].
pub struct HttpLimitLayer<Q: Quota, B>(LimitLayer<Q, Request<B>>);

impl<Q: Quota, B, S> Layer<S> for HttpLimitLayer<Q, B> {
    type Service = HttpLimitService<S, Q, B>;

    fn layer(&self, inner: S) -> Self::Service {
        HttpLimitService(self.0.layer(inner))
    }
}

/// The service of an [`HttpLimitLayer`].
pub struct HttpLimitService<S, Q: Quota, B>(LimitService<S, Q, Request<B>>);

impl<S, Q: Quota, B, Body: Default> Service<Request<B>> for HttpLimitService<S, Q, B>
where
    S: Service<Request<B>, Response = Response<Body>> + Clone,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = HttpLimitFuture<LimitFuture<S, Q, Request<B>>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.0.inner_mut().poll_ready(cx)
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let is_grpc = is_grpc(request.headers());
        HttpLimitFuture {
            grpc_method: is_grpc
                .then(|| request.uri().path_and_query().cloned())
                .flatten(),
            is_for_one_request: self.0.tells_requests_apart(),
            response: self.0.call(request),
        }
    }
}

pin_project! {
    /// The future of an [`HttpLimitService`].
    pub struct HttpLimitFuture<F> {
        #[pin]
        response: F,
        grpc_method: Option<PathAndQuery>,
        is_for_one_request: bool,
    }
}

impl<F: Future<Output = Result<Response<B>, Error<E>>>, B: Default, E> Future
    for HttpLimitFuture<F>
{
    type Output = Result<Response<B>, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        Poll::Ready(ready!(this.response.poll(cx)).or_else(|error| match error {
            Error::Provider(own) => Err(own),
            refusal => Ok(shed_response(
                &refusal,
                this.grpc_method.as_ref(),
                *this.is_for_one_request,
            )),
        }))
    }
}

impl<F> fmt::Debug for HttpLimitFuture<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HttpLimitFuture").finish_non_exhaustive()
    }
}

impl<Q: Quota, B> Clone for HttpLimitLayer<Q, B> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<S: Clone, Q: Quota, B> Clone for HttpLimitService<S, Q, B> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<Q: Quota, B> fmt::Debug for HttpLimitLayer<Q, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<S: fmt::Debug, Q: Quota, B> fmt::Debug for HttpLimitService<S, Q, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
