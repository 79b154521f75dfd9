//! Limits in front of an HTTP or gRPC server.

use std::fmt;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::Map;
use http::{Request, Response};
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

type Answer<T, E> = fn(Result<T, Error<E>>) -> Result<T, E>;

impl<S, Q: Quota, B, Body: Default> Service<Request<B>> for HttpLimitService<S, Q, B>
where
    S: Service<Request<B>, Response = Response<Body>> + Clone,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = Map<LimitFuture<S, Q, Request<B>>, Answer<S::Response, S::Error>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.0.inner_mut().poll_ready(cx)
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let kind = (is_grpc(request.headers()), self.0.tells_requests_apart());
        let answer: Answer<_, _> = match kind {
            (true, true) => answered::<true, true, _, _>,
            (true, false) => answered::<true, false, _, _>,
            (false, true) => answered::<false, true, _, _>,
            (false, false) => answered::<false, false, _, _>,
        };
        self.0.call(request).map(answer)
    }
}

fn answered<const IS_GRPC: bool, const IS_FOR_ONE: bool, B: Default, E>(
    result: Result<Response<B>, Error<E>>,
) -> Result<Response<B>, E> {
    result.or_else(|error| match error {
        Error::Provider(own) => Err(own),
        refusal => Ok(shed_response::<IS_GRPC, IS_FOR_ONE, _, _>(&refusal)),
    })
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
