//! A provider's service behind its own short lock.

use std::fmt;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::pin::pin;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker};

use tokio::sync::mpsc::UnboundedSender;
use tower::Service;

use super::presence::{Absence, Presence};
use crate::sync::{SpinGuard, SpinLock, contain};

/// The alignment keeps one provider's lock off its neighbours' cache lines.
#[repr(align(128))]
pub(crate) struct Endpoint<S, Req> {
    slot: SpinLock<Option<S>>,
    sent: AtomicU64,
    /// The provider's own waker: a caller's would be lost when that caller went elsewhere.
    waker: Waker,
    pub(crate) presence: Arc<Presence>,
    request: PhantomData<fn(Req)>,
}

/// Why a provider cannot be called.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Miss {
    Busy,
    Down,
}

/// A locked service that has just reported ready.
pub(crate) struct Ready<'a, S>(SpinGuard<'a, Option<S>>, &'a AtomicU64);

impl<S> Ready<'_, S> {
    /// Calls the service and counts the call. Returns `false` if it panicked.
    #[inline]
    pub(crate) fn send<Req>(self, request: Req, response: &mut Option<S::Future>) -> bool
    where
        S: Service<Req>,
    {
        // The lock is held, so this needs no atomic addition.
        self.1.store(self.1.load(Relaxed) + 1, Relaxed);
        self.send_uncounted(request, response)
    }

    #[inline]
    pub(crate) fn send_uncounted<Req>(
        mut self,
        request: Req,
        response: &mut Option<S::Future>,
    ) -> bool
    where
        S: Service<Req>,
    {
        contain(|| *response = self.0.as_mut().map(|service| service.call(request))).is_some()
    }
}

impl<S, Req> Endpoint<S, Req> {
    pub(crate) fn sent(&self) -> u64 {
        self.sent.load(Relaxed)
    }

    /// Runs `work` while no call is being placed on this provider.
    pub(crate) fn alone<T>(&self, work: impl FnOnce() -> T) -> T {
        let _held = self.slot.lock();
        work()
    }

    /// Drops the service. Calls in flight go on.
    pub(crate) fn vacate(&self) {
        let service = self.slot.lock().take();
        self.presence.set_down(Absence::NoService, None);
        contain(|| drop(service));
    }
}

impl<S: Service<Req, Error: fmt::Display>, Req> Endpoint<S, Req> {
    pub(crate) fn new(presence: Presence, woken: &UnboundedSender<Arc<Repoll>>) -> Arc<Self>
    where
        S: Send + 'static,
        Req: 'static,
    {
        let presence = Arc::new(presence);
        Arc::new_cyclic(|endpoint: &Weak<Self>| Self {
            slot: SpinLock::new(None),
            sent: AtomicU64::new(0),
            waker: Waker::from(Arc::new(Repoll {
                presence: Arc::clone(&presence),
                endpoint: endpoint.clone(),
                queued: AtomicBool::new(false),
                queue: woken.clone(),
            })),
            presence,
            request: PhantomData,
        })
    }

    /// Puts `service` in place of any earlier one, and starts it on its way to ready.
    pub(crate) fn install(&self, service: S) {
        let mut slot = self.slot.lock();
        let earlier = slot.replace(service);
        self.presence.set_up(Absence::NoService);
        drop(self.poll_locked(slot));
        contain(|| drop(earlier));
    }

    /// Locks the service if it is ready. Sets `waited` if the lock was not free at once.
    #[inline(always)]
    pub(crate) fn ready(&self, waited: &mut bool) -> Result<Ready<'_, S>, Miss> {
        let free = self.slot.try_lock();
        *waited = free.is_none();
        self.poll_locked(free.unwrap_or_else(|| self.slot.lock()))
    }

    #[inline(always)]
    fn poll_locked<'a>(&'a self, mut slot: SpinGuard<'a, Option<S>>) -> Result<Ready<'a, S>, Miss> {
        let service = slot.as_mut().ok_or(Miss::Down)?;
        let cx = &mut Context::from_waker(&self.waker);
        self.presence.before_poll();
        let readiness = contain(|| match service.poll_ready(cx) {
            Poll::Pending => poll_unbudgeted(service, cx),
            ready => ready,
        });
        match readiness {
            Some(Poll::Ready(Ok(()))) => {
                self.presence.after_poll(false);
                Ok(Ready(slot, &self.sent))
            }
            Some(Poll::Pending) => {
                self.presence.after_poll(true);
                Err(Miss::Busy)
            }
            Some(Poll::Ready(Err(error))) => Err(self.fail(slot, &error)),
            None => Err(self.fail(slot, &"it panicked")),
        }
    }

    /// By tower's contract a service whose `poll_ready` has failed must not be used again.
    #[cold]
    fn fail(&self, mut slot: SpinGuard<'_, Option<S>>, cause: &dyn fmt::Display) -> Miss {
        let service = slot.take();
        let cause = format!("poll_ready failed: {cause}");
        self.presence
            .set_down(Absence::NoService, Some(cause.into()));
        drop(slot);
        contain(|| drop(service));
        Miss::Down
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
    pin!(tokio::task::unconstrained(poll_fn(
        |cx| service.poll_ready(cx)
    )))
    .poll(cx)
}

trait Pollable: Send + Sync {
    fn poll(&self);
}

impl<S, Req> Pollable for Endpoint<S, Req>
where
    S: Service<Req, Error: fmt::Display> + Send + 'static,
    Req: 'static,
{
    fn poll(&self) {
        drop(self.ready(&mut false));
    }
}

/// A provider's waker. A service may fire it from inside `poll_ready`, so it takes neither the
/// provider's lock nor the line's; it asks the background task for another poll.
pub(crate) struct Repoll {
    presence: Arc<Presence>,
    endpoint: Weak<dyn Pollable>,
    /// Keeps each provider in the queue at most once.
    queued: AtomicBool,
    queue: UnboundedSender<Arc<Self>>,
}

impl Repoll {
    pub(crate) fn run(&self) {
        self.queued.store(false, SeqCst);
        if let Some(endpoint) = self.endpoint.upgrade() {
            endpoint.poll();
        }
    }
}

impl Wake for Repoll {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.presence.wake();
        if !self.queued.swap(true, SeqCst) {
            // The queue closes only when the cluster is gone.
            drop(self.queue.send(Arc::clone(self)));
        }
    }
}
