//! A provider's service, behind the lock that keeps `poll_ready` and `call` together.

use std::cell::Cell;
use std::fmt;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::pin::pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, TryLockError, Weak};
use std::task::{Context, Poll, Wake, Waker};

use tokio::sync::mpsc::UnboundedSender;
use tower::Service;

use super::availability::DownReason;
use super::state::State;
use crate::sync::{Lock, Mutex, MutexGuard, contain};

thread_local! {
    /// How many services this thread has locked. A service may itself call a cluster.
    static LOCKS_HELD: Cell<u32> = const { Cell::new(0) };
}

/// Whether this thread is inside a provider's `poll_ready` or `call`. A call made from there must
/// not sleep on a service's lock, which this thread may hold.
#[inline]
pub(crate) fn is_inside_provider() -> bool {
    LOCKS_HELD.get() > 0
}

/// The alignment keeps one provider's lock off its neighbours' cache lines.
#[repr(align(64))]
pub(crate) struct Endpoint<S, Req> {
    service: Mutex<Option<S>>,
    /// The provider's own waker: a caller's would be lost when that caller went elsewhere.
    waker: Waker,
    state: Arc<State>,
    request: PhantomData<fn(Req)>,
}

/// Why a service cannot be called.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NotReady {
    Pending,
    /// Its lock is held, perhaps by this very thread.
    Locked,
    Gone,
}

/// A locked service.
pub(crate) struct ServiceGuard<'a, S, Req> {
    service: MutexGuard<'a, Option<S>>,
    endpoint: &'a Endpoint<S, Req>,
}

impl<S, Req> Endpoint<S, Req> {
    #[inline]
    pub(crate) fn try_lock(&self) -> Option<ServiceGuard<'_, S, Req>> {
        match self.service.try_lock() {
            Ok(service) => Some(self.guard(service)),
            Err(TryLockError::Poisoned(poisoned)) => Some(self.guard(poisoned.into_inner())),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    pub(crate) fn lock(&self) -> ServiceGuard<'_, S, Req> {
        self.guard(self.service.locked())
    }

    #[inline]
    fn guard<'a>(&'a self, service: MutexGuard<'a, Option<S>>) -> ServiceGuard<'a, S, Req> {
        LOCKS_HELD.set(LOCKS_HELD.get() + 1);
        let endpoint = self;
        ServiceGuard { service, endpoint }
    }

    /// Drops the service. Calls in flight go on.
    pub(crate) fn vacate(&self) {
        let service = self.lock().service.take();
        self.state.set_down(DownReason::NoService, None);
        contain(|| drop(service));
    }
}

impl<S: Service<Req, Error: fmt::Display>, Req> Endpoint<S, Req> {
    /// `woken` gets the provider whenever its service asks to be polled again.
    pub(crate) fn new(state: &Arc<State>, woken: &UnboundedSender<Arc<ServiceWaker>>) -> Arc<Self>
    where
        S: Send + 'static,
        Req: 'static,
    {
        Arc::new_cyclic(|endpoint: &Weak<Self>| Self {
            service: Mutex::new(None),
            waker: Waker::from(Arc::new(ServiceWaker {
                state: Arc::clone(state),
                endpoint: endpoint.clone(),
                is_queued: AtomicBool::new(false),
                woken: woken.clone(),
            })),
            state: Arc::clone(state),
            request: PhantomData,
        })
    }

    /// Puts `service` in place of any earlier one, and starts it on its way to ready.
    pub(crate) fn install(&self, service: S) {
        let mut guard = self.lock();
        let earlier = guard.service.replace(service);
        self.state.set_up(DownReason::NoService);
        guard.poll_ready().ok();
        drop(guard);
        contain(|| drop(earlier));
    }
}

impl<S: Service<Req, Error: fmt::Display>, Req> ServiceGuard<'_, S, Req> {
    #[inline]
    pub(crate) fn poll_ready(&mut self) -> Result<(), NotReady> {
        let service = self.service.as_mut().ok_or(NotReady::Gone)?;
        let Endpoint { waker, state, .. } = self.endpoint;
        let cx = &mut Context::from_waker(waker);
        state.availability.before_poll();
        let readiness = contain(|| match service.poll_ready(cx) {
            Poll::Pending => poll_unbudgeted(service, cx),
            ready => ready,
        });
        let readiness = match readiness {
            Some(Poll::Ready(Ok(()))) => Ok(()),
            Some(Poll::Pending) => Err(NotReady::Pending),
            Some(Poll::Ready(Err(error))) => return Err(self.discard(&error)),
            None => return Err(self.discard(&"it panicked")),
        };
        state.availability.after_poll(readiness.is_err());
        readiness
    }

    /// Calls a service that has just reported ready. `None` if it panicked.
    #[inline]
    pub(crate) fn call(mut self, request: Req) -> Option<S::Future> {
        let service = self.service.as_mut()?;
        contain(|| service.call(request))
    }

    /// By tower's contract a service whose `poll_ready` has failed must not be used again.
    #[cold]
    fn discard(&mut self, cause: &dyn fmt::Display) -> NotReady {
        let cause = format!("poll_ready failed: {cause}");
        (self.endpoint.state).set_down(DownReason::NoService, Some(&cause));
        contain(|| drop(self.service.take()));
        NotReady::Gone
    }
}

impl<S, Req> Drop for ServiceGuard<'_, S, Req> {
    #[inline]
    fn drop(&mut self) {
        LOCKS_HELD.set(LOCKS_HELD.get() - 1);
    }
}

/// A caller that has used up tokio's cooperative budget makes a ready service look busy.
#[cold]
fn poll_unbudgeted<S: Service<Req>, Req>(
    service: &mut S,
    cx: &mut Context<'_>,
) -> Poll<Result<(), S::Error>> {
    if tokio::task::coop::has_budget_remaining() {
        return Poll::Pending;
    }
    let readiness = poll_fn(|cx| service.poll_ready(cx));
    pin!(tokio::task::unconstrained(readiness)).poll(cx)
}

/// An [`Endpoint`] of any type.
trait PollReady: Send + Sync {
    fn poll_ready(&self);
}

impl<S: Service<Req, Error: fmt::Display> + Send, Req> PollReady for Endpoint<S, Req> {
    fn poll_ready(&self) {
        self.lock().poll_ready().ok();
    }
}

/// The waker that a service's `poll_ready` is given. The service may fire it from inside that very
/// call, so it does not lock the service: it asks the discovery task for another poll.
pub(crate) struct ServiceWaker {
    state: Arc<State>,
    endpoint: Weak<dyn PollReady>,
    /// Keeps each provider in the channel at most once, which bounds it.
    is_queued: AtomicBool,
    woken: UnboundedSender<Arc<Self>>,
}

impl ServiceWaker {
    pub(crate) fn poll_service(&self) {
        self.is_queued.store(false, SeqCst);
        if let Some(endpoint) = self.endpoint.upgrade() {
            endpoint.poll_ready();
        }
    }
}

impl Wake for ServiceWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.state.availability.wake();
        if !self.is_queued.swap(true, SeqCst) {
            // The channel closes only when the cluster is gone.
            drop(self.woken.send(Arc::clone(self)));
        }
    }
}
