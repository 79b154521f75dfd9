//! A limit in front of any service, on a client or a server.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tower::{Layer, Service};

use super::demand::{Demand, LimitKeys, RequestFn, ensure_keys};
use super::grant::Grant;
use super::quota::Quota;
use super::throttle::{Acquire, Throttle};
use crate::error::{ConfigError, DeferredError, Error, Refusal};
use crate::key::Key;
use crate::report::{CallReport, Outcome};
use crate::tagged::Tagged;
use crate::time::{Clock, Time};

/// Puts a [`Throttle`] in front of a service. Every service that it wraps, and every clone of
/// those, shares the one limit.
///
/// A call waits in the throttle's queue or fails with a typed [`Error`]. `poll_ready` is the inner
/// service's own and reserves no permit. An axum or tonic server takes no such error, so for one
/// finish with `http`, from the feature of that name.
///
/// ```
/// use tower::{ServiceBuilder, ServiceExt};
/// use tower_cluster::limit::{LimitLayer, Quota, Throttle, TokenBucket};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), tower::BoxError> {
/// let per_user = Throttle::new(TokenBucket::per_minute(1).per_key())?;
/// let greeter = ServiceBuilder::new()
///     .layer(LimitLayer::builder(per_user).key(|user: &String| user.into()).build()?)
///     .service_fn(async |user: String| Ok::<_, tower::BoxError>(format!("hello, {user}")));
///
/// assert_eq!(greeter.clone().oneshot("ann".into()).await?, "hello, ann");
/// assert!(greeter.oneshot("ann".into()).await.unwrap_err().retry_after().is_some());
/// # Ok(()) }
/// ```
pub struct LimitLayer<Q: Quota, Req> {
    throttle: Throttle<Q>,
    reader: Option<Arc<DemandReader<Req>>>,
}

impl<Q: Quota, Req> LimitLayer<Q, Req> {
    /// Limits calls by `throttle`, at one permit each. A quota that is [`per_key`](Quota::per_key)
    /// is an error here, since it needs the [`builder`](Self::builder)'s `key`.
    pub fn new(throttle: Throttle<Q>) -> Result<Self, ConfigError> {
        Self::builder(throttle).build()
    }

    /// Starts a layer that reads a key, a cost or a priority from each request.
    pub fn builder(throttle: Throttle<Q>) -> LimitLayerBuilder<Q, Req> {
        LimitLayerBuilder {
            throttle,
            reader: DemandReader {
                cost: None,
                priority: None,
                keys: LimitKeys {
                    readers: Vec::new(),
                    names: Vec::new(),
                },
            },
        }
    }
}

/// The settings of a [`LimitLayer`].
#[must_use]
pub struct LimitLayerBuilder<Q: Quota, Req> {
    throttle: Throttle<Q>,
    reader: DemandReader<Req>,
}

struct DemandReader<Req> {
    cost: Option<RequestFn<Req, u32>>,
    priority: Option<RequestFn<Req, u8>>,
    keys: LimitKeys<Req>,
}

impl<Q: Quota, Req> LimitLayerBuilder<Q, Req> {
    /// Adds a key for [`Keyed`](super::Keyed) limits to count by.
    pub fn key(mut self, key: impl Fn(&Req) -> Key<'_> + Send + Sync + 'static) -> Self {
        self.reader.keys.readers.push(Tagged::new(Arc::new(key)));
        self
    }

    /// How many permits a request takes. The default is 1.
    pub fn cost(mut self, cost: impl Fn(&Req) -> u32 + Send + Sync + 'static) -> Self {
        self.reader.cost = Some(Tagged::new(Arc::new(cost)));
        self
    }

    /// Ranks requests: higher ones go first, and push the lowest out of a full queue.
    pub fn priority(mut self, priority: impl Fn(&Req) -> u8 + Send + Sync + 'static) -> Self {
        self.reader.priority = Some(Tagged::new(Arc::new(priority)));
        self
    }

    /// Checks that the quota is given every key that it counts by.
    pub fn build(self) -> Result<LimitLayer<Q, Req>, ConfigError> {
        DeferredError::take().map_or(Ok(()), Err)?;
        let Self { throttle, reader } = self;
        let keys = reader.keys.unnamed();
        ensure_keys(throttle.keys(), keys, "key")?;
        let reads_requests = keys > 0 || reader.cost.is_some() || reader.priority.is_some();
        let reader = reads_requests.then(|| Arc::new(reader));
        Ok(LimitLayer { throttle, reader })
    }
}

impl<Q: Quota, Req> fmt::Debug for LimitLayerBuilder<Q, Req> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LimitLayerBuilder")
            .field(&self.throttle)
            .finish()
    }
}

impl<Q: Quota, Req, S> Layer<S> for LimitLayer<Q, Req> {
    type Service = LimitService<S, Q, Req>;

    fn layer(&self, inner: S) -> Self::Service {
        LimitService {
            inner,
            layer: self.clone(),
        }
    }
}

impl<Q: Quota, Req> Clone for LimitLayer<Q, Req> {
    fn clone(&self) -> Self {
        Self {
            throttle: self.throttle.clone(),
            reader: self.reader.clone(),
        }
    }
}

impl<Q: Quota, Req> fmt::Debug for LimitLayer<Q, Req> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LimitLayer").field(&self.throttle).finish()
    }
}

/// The service of a [`LimitLayer`].
pub struct LimitService<S, Q: Quota, Req> {
    inner: S,
    layer: LimitLayer<Q, Req>,
}

impl<S: Service<Req> + Clone, Q: Quota, Req> Service<Req> for LimitService<S, Q, Req> {
    type Response = S::Response;
    type Error = Error<S::Error>;
    type Future = LimitFuture<S, Q, Req>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.inner.poll_ready(cx).map_err(Error::Provider)
    }

    #[inline]
    fn call(&mut self, request: Req) -> Self::Future {
        let LimitLayer { throttle, reader } = &self.layer;
        let (admitted, cost) = {
            let mut demand = Demand::new();
            if let Some(of) = reader {
                demand.read(&request, of.cost.as_ref(), of.priority.as_ref(), &of.keys);
            }
            (throttle.admit(&demand), demand.cost)
        };
        match admitted {
            Ok(grant) => LimitFuture {
                held: Held::new(grant, cost, throttle.clock()),
                response: Some(self.inner.call(request)),
                delayed: None,
            },
            Err(admission) => LimitFuture {
                held: None,
                response: None,
                delayed: Some(self.delay(admission, cost, request)),
            },
        }
    }
}

impl<S: Clone, Q: Quota, Req> LimitService<S, Q, Req> {
    #[cfg(feature = "http")]
    pub(crate) fn tells_requests_apart(&self) -> bool {
        self.layer.reader.is_some()
    }

    #[cfg(feature = "http")]
    pub(crate) fn inner_mut(&mut self) -> &mut S {
        &mut self.inner
    }

    #[cold]
    fn delay(&mut self, admission: Acquire<Q>, cost: u32, request: Req) -> Box<Delayed<S, Q, Req>> {
        // It is this instance that reported ready, so the clone stays behind.
        let clone = self.inner.clone();
        let service = std::mem::replace(&mut self.inner, clone);
        Box::new(Delayed {
            admission,
            cost,
            clock: self.layer.throttle.clock().clone(),
            service,
            request,
        })
    }
}

impl<S: Clone, Q: Quota, Req> Clone for LimitService<S, Q, Req> {
    fn clone(&self) -> Self {
        self.layer.layer(self.inner.clone())
    }
}

impl<S: fmt::Debug, Q: Quota, Req> fmt::Debug for LimitService<S, Q, Req> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LimitService").field(&self.inner).finish()
    }
}

pin_project! {
    /// The future of a [`LimitService`].
    pub struct LimitFuture<S: Service<Req>, Q: Quota, Req> {
        #[pin]
        response: Option<S::Future>,
        held: Option<Held>,
        delayed: Option<Box<Delayed<S, Q, Req>>>,
    }
}

struct Delayed<S, Q: Quota, Req> {
    admission: Acquire<Q>,
    cost: u32,
    clock: Clock,
    service: S,
    request: Req,
}

impl<S: Service<Req>, Q: Quota, Req> LimitFuture<S, Q, Req> {
    #[cold]
    fn poll_admission(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), Refusal>> {
        let mut this = self.project();
        if let Some(delayed) = this.delayed {
            let grant = ready!(Pin::new(&mut delayed.admission).poll(cx))?;
            *this.held = Held::new(grant, delayed.cost, &delayed.clock);
        }
        if let Some(mut delayed) = this.delayed.take() {
            this.response
                .set(Some(delayed.service.call(delayed.request)));
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: Service<Req>, Q: Quota, Req> Future for LimitFuture<S, Q, Req> {
    type Output = Result<S::Response, Error<S::Error>>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if self.delayed.is_some() {
            ready!(self.as_mut().poll_admission(cx))?;
        }
        let this = self.project();
        let result = ready!(
            this.response
                .as_pin_mut()
                .expect("admitted, so called")
                .poll(cx)
        );
        if let Some(mut held) = this.held.take() {
            held.outcome = Some(Outcome::of(&result));
        }
        Poll::Ready(result.map_err(Error::Provider))
    }
}

impl<S: Service<Req>, Q: Quota, Req> fmt::Debug for LimitFuture<S, Q, Req> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LimitFuture").finish_non_exhaustive()
    }
}

/// A grant that holds something. Dropping it reports the end of its call to the limiter.
struct Held {
    grant: Grant,
    cost: u32,
    clock: Clock,
    sent: Time,
    outcome: Option<Outcome>,
}

impl Held {
    #[inline]
    fn new(grant: Grant, cost: u32, clock: &Clock) -> Option<Self> {
        grant.holds().then(|| Self {
            grant,
            cost,
            clock: clock.clone(),
            sent: clock.now(),
            outcome: None,
        })
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let mut report = CallReport::new(self.outcome, self.clock.now().since(self.sent));
        report.cost = self.cost;
        std::mem::take(&mut self.grant).finish(&report);
    }
}
