//! Joining a queue, and getting the verdict back from the driver.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::runtime::Handle;
use tokio::sync::oneshot;

use super::blocked::{Blocked, Patience, Terms};
use super::books::{Rank, Try};
use super::context::AdmitContext;
use super::driver::Driver;
use super::wait_queue::{WaitQueue, Waiter};
use crate::time::Time;

/// A call that can wait.
pub(crate) trait Admit: Send {
    /// What its caller gets when it passes. It is dropped if the caller has left by then.
    type Permit: Send;
    type Error: Send;

    /// Passes now, or says what it must wait for.
    fn admit(&mut self, cx: &AdmitContext<'_>) -> Result<Self::Permit, Blocked<Self::Error>>;

    /// Has the last word when its wait has ended in a refusal. This may run on any caller's task.
    fn give_up(self, blocked: Blocked<Self::Error>) -> Result<Self::Permit, Blocked<Self::Error>>
    where
        Self: Sized,
    {
        Err(blocked)
    }
}

/// A caller's place in a queue. It gives `None` if trying the call panicked. Dropping it leaves.
pub(crate) struct Ticket<P, E> {
    queue: Arc<WaitQueue>,
    rank: Option<Rank>,
    verdict: oneshot::Receiver<Result<P, Blocked<E>>>,
}

impl<P: Send + 'static, E: Send + 'static> Ticket<P, E> {
    /// Queues a call that has just been `blocked`. A driver on `runtime` will try it again.
    pub(crate) fn join(
        queue: &Arc<WaitQueue>,
        call: impl Admit<Permit = P, Error = E> + 'static,
        terms: Terms,
        blocked: Blocked<E>,
        runtime: &Handle,
    ) -> Self {
        let (ticket, driver) = Self::join_unspawned(queue, call, terms, blocked, runtime);
        if let Some(driver) = driver {
            runtime.spawn(driver.run());
        }
        ticket
    }

    pub(super) fn join_unspawned(
        queue: &Arc<WaitQueue>,
        call: impl Admit<Permit = P, Error = E> + 'static,
        terms: Terms,
        blocked: Blocked<E>,
        runtime: &Handle,
    ) -> (Self, Option<Driver>) {
        let (reply, verdict) = oneshot::channel();
        let (blocked, error) = blocked.with_error(());
        let waiter = Box::new(Queued {
            call,
            verdict: Err((blocked.patience, error)),
            reply,
            runtime: runtime.clone(),
            #[cfg(feature = "tracing")]
            span: tracing::Span::current(),
        });
        let (rank, refused, driver) = queue.update(|state| {
            let now = queue.clock.now();
            let (rank, refused) = state.books.join(waiter, terms, blocked, now);
            let driver = rank.and_then(|_| Driver::needed(queue, state, runtime.id()));
            (rank, refused, driver)
        });
        if let Some((waiter, until)) = refused {
            waiter.finish(until);
        }
        let queue = Arc::clone(queue);
        let ticket = Self {
            queue,
            rank,
            verdict,
        };
        (ticket, driver)
    }
}

impl<P, E> Ticket<P, E> {
    pub(crate) fn now(&self) -> Time {
        self.queue.clock.now()
    }
}

impl<P, E> Future for Ticket<P, E> {
    type Output = Option<Result<P, Blocked<E>>>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let verdict = ready!(Pin::new(&mut self.verdict).poll(cx));
        self.rank = None;
        Poll::Ready(verdict.ok())
    }
}

impl<P, E> Drop for Ticket<P, E> {
    fn drop(&mut self) {
        if let Some(rank) = self.rank {
            let queue = &self.queue;
            // The waiter is dropped here, outside the lock.
            drop(queue.update(|state| state.books.remove(rank, queue.clock.now())));
        }
    }
}

/// A call in the books, with the surroundings of the caller that made it.
struct Queued<A: Admit> {
    call: A,
    /// From its last try.
    verdict: Result<A::Permit, (Patience, A::Error)>,
    reply: oneshot::Sender<Result<A::Permit, Blocked<A::Error>>>,
    runtime: Handle,
    #[cfg(feature = "tracing")]
    span: tracing::Span,
}

impl<A: Admit> Waiter for Queued<A> {
    fn admit(&mut self, queue: &Arc<WaitQueue>, this_try: &Try) -> Result<(), Blocked<()>> {
        let _runtime = self.runtime.enter();
        #[cfg(feature = "tracing")]
        let _span = self.span.enter();
        match self.call.admit(&AdmitContext::head(queue, this_try)) {
            Ok(permit) => {
                self.verdict = Ok(permit);
                Ok(())
            }
            Err(blocked) => {
                let (blocked, error) = blocked.with_error(());
                self.verdict = Err((blocked.patience, error));
                Err(blocked)
            }
        }
    }

    fn finish(self: Box<Self>, until: Time) {
        let Self {
            call,
            verdict,
            reply,
            ..
        } = *self;
        let verdict = verdict.map_err(|(patience, error)| Blocked {
            until,
            patience,
            ..Blocked::for_good(error)
        });
        drop(reply.send(verdict.or_else(|blocked| call.give_up(blocked))));
    }
}
