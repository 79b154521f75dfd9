//! One provider as the cluster sees it: its pool, inside its layers, with its checks.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use http::uri::PathAndQuery;
use http::{HeaderValue, Response, StatusCode};
use http_body::Body;
use tower::{Service, ServiceExt};

use super::Request;
use super::body::{ResponseBody, Terms, Timers};
use super::check::run_check;
use super::dial::Dialer;
use super::layer::{AnyLayer, Sender};
use super::outcome::{GRPC_STATUS, LIMIT_SHED, is_native_grpc, of_layer};
use super::pool::{AbortOnDrop, Pool, PoolGuard, Sending};
use crate::error::TransportError;
use crate::provider::connection::{ConnectionSettings, Opaque};
use crate::provider::{DownSwitch, UploadClock};
use crate::report::Outcome;

/// A provider of the HTTP and gRPC clients: a pool of connections to one server.
///
/// It is ready while a connection has room or, for HTTP/1.1, another may be opened. It is down from
/// a failed attempt to connect until a good one.
pub struct Connection {
    pool: Arc<Pool>,
    /// The pool inside the user's layers, if there are any.
    layered: Option<Sender>,
    layers: Vec<Opaque>,
    guard: Option<PoolGuard>,
    checks: Vec<AbortOnDrop>,
}

impl Connection {
    pub(super) fn new(dialer: Dialer, switch: DownSwitch, settings: ConnectionSettings) -> Self {
        let mut this = Self::owning(Pool::start(Arc::new(dialer), switch), settings.layers);
        for (number, (check, every)) in settings.checks.into_iter().enumerate() {
            this.pool.expect_check(number);
            let checker = Self::over(Arc::clone(&this.pool), this.layers.clone());
            let task = tokio::spawn(run_check(checker, number, check, every));
            this.checks.push(AbortOnDrop(task.abort_handle()));
        }
        this
    }

    fn owning(guard: PoolGuard, layers: Vec<Opaque>) -> Self {
        let mut this = Self::over(Arc::clone(&guard.pool), layers);
        this.guard = Some(guard);
        this
    }

    fn over(pool: Arc<Pool>, layers: Vec<Opaque>) -> Self {
        let own = layers
            .iter()
            .rev()
            .filter_map(|own| own.downcast_ref::<AnyLayer>());
        let layered = own.fold(None, |inner: Option<Sender>, layer| {
            let innermost = || Sender::new(PoolService(Arc::clone(&pool)).map_err(Into::into));
            Some(layer.wrap(inner.unwrap_or_else(innermost), &pool.dialer.provider))
        });
        Self {
            pool,
            layered,
            layers,
            guard: None,
            checks: Vec::new(),
        }
    }

    pub(super) fn pool(&self) -> &Pool {
        &self.pool
    }

    /// The same provider on a pool of its own, which tells the cluster nothing.
    pub(super) fn spare(&self) -> Self {
        let pool = Pool::start(Arc::clone(&self.pool.dialer), DownSwitch::new());
        Self::owning(pool, self.layers.clone())
    }
}

impl Service<Request> for Connection {
    type Response = Response<ResponseBody>;
    type Error = TransportError;
    type Future = ConnectionFuture;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), TransportError>> {
        if !self.checks.is_empty() {
            ready!(self.pool.poll_checked(cx));
        }
        let provider = &self.pool.dialer.provider;
        match &mut self.layered {
            Some(layered) => layered
                .poll_ready(cx)
                .map_err(|error| of_layer(provider, error)),
            None => self.pool.poll_ready(cx).map(Ok),
        }
    }

    fn call(&mut self, mut request: Request) -> ConnectionFuture {
        let (provider, origin) = (&self.pool.dialer.provider, &self.pool.dialer.origin);
        let (terms, upload) = (
            request.body().terms,
            request.body_mut().start_clock(provider),
        );
        let method = is_native_grpc(request.headers()).then(|| request.uri().path_and_query());
        let grpc_method = method.flatten().cloned();
        let sending = match (origin.apply(&mut request), &mut self.layered) {
            (Err(cause), _) => Sending::failed(self.pool.error(cause, Outcome::CallerFault)),
            (Ok(()), None) => self.pool.send(request),
            (Ok(()), Some(layered)) => {
                origin.complete_uri(&mut request);
                let (response, provider) = (layered.call(request), Arc::clone(provider));
                Sending::other(
                    async move { response.await.map_err(|error| of_layer(&provider, error)) },
                )
            }
        };
        ConnectionFuture {
            // The cluster keeps the deadline until the response's head.
            timers: Timers::new(provider, None, terms.idle_timeout, upload.as_ref()),
            pool: Arc::clone(&self.pool),
            sending,
            terms,
            upload,
            grpc_method,
        }
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_tuple("Connection")
            .field(&self.pool.dialer.provider))
        .finish()
    }
}

/// The innermost [`Sender`].
#[derive(Clone)]
struct PoolService(Arc<Pool>);

impl Service<Request> for PoolService {
    type Response = Response<ResponseBody>;
    type Error = TransportError;
    type Future = Sending;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), TransportError>> {
        self.0.poll_ready(cx).map(Ok)
    }

    fn call(&mut self, request: Request) -> Sending {
        self.0.send(request)
    }
}

/// One attempt on a [`Connection`], until the response's head.
pub struct ConnectionFuture {
    sending: Sending,
    pool: Arc<Pool>,
    terms: Terms,
    timers: Option<Box<Timers>>,
    upload: Option<Arc<UploadClock>>,
    grpc_method: Option<PathAndQuery>,
}

impl ConnectionFuture {
    pub(super) fn upload(&self) -> Option<Arc<UploadClock>> {
        self.upload.clone()
    }

    fn on_response(&self, response: &mut Response<ResponseBody>) {
        let (dialer, terms) = (&self.pool.dialer, self.terms);
        let awaits_status =
            response.status() == StatusCode::OK && !response.headers().contains_key(GRPC_STATUS);
        if let Some(method) = self.grpc_method.as_ref().filter(|_| !awaits_status) {
            let is_for_method =
                |mark: &HeaderValue| mark.as_bytes().ends_with(method.as_str().as_bytes());
            if !response
                .headers()
                .get(LIMIT_SHED)
                .is_some_and(is_for_method)
            {
                response.headers_mut().remove(LIMIT_SHED);
            }
        }
        let body = response.body_mut();
        body.max_pause = dialer.max_pause;
        body.awaits_grpc_status = self.grpc_method.is_some() && awaits_status;
        let stall = terms.timeout.filter(|_| body.size_hint().exact().is_some());
        let max_idle = stall.into_iter().chain(terms.idle_timeout).min();
        body.timers = Timers::new(
            &dialer.provider,
            terms.deadline,
            max_idle,
            self.upload.as_ref(),
        );
    }
}

impl Future for ConnectionFuture {
    type Output = Result<Response<ResponseBody>, TransportError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut result = match (Pin::new(&mut self.sending).poll(cx), &mut self.timers) {
            (Poll::Ready(result), _) => result,
            (Poll::Pending, Some(timers)) => Err(ready!(timers.poll_expired(cx))),
            (Poll::Pending, None) => return Poll::Pending,
        };
        match &mut result {
            Ok(response) => self.on_response(response),
            Err(error) => error.by.attempts = self.terms.number.max(1),
        }
        Poll::Ready(result)
    }
}

impl fmt::Debug for ConnectionFuture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConnectionFuture").finish_non_exhaustive()
    }
}
