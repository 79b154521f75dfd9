//! A cap on calls in flight: a counting semaphore whose waiters live in the wait queue.

use std::sync::Arc;

use super::plain::{Algorithm, locked_quota};
use crate::error::{ConfigError, ensure};
use crate::limit::ask::{Ask, Wait};
use crate::limit::grant::{Grant, Release};
use crate::limit::limiter::LimitStatus;
use crate::limit::quota::Signature;
use crate::queue::Signal;
use crate::sync::atomic::AtomicU64;
use crate::sync::atomic::Ordering::{AcqRel, Acquire};
use crate::time::Time;

/// Admits calls while the total cost of those in flight stays within a limit.
/// A call's slots are freed when its [`Grant`] is dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Concurrency {
    limit: u32,
}

impl Concurrency {
    /// At most `limit` in flight.
    pub fn new(limit: u32) -> Self {
        Self { limit }
    }

    fn check_settings(&self) -> Result<(), ConfigError> {
        ensure!(self.limit > 0, "a concurrency limit must be at least 1");
        Ok(())
    }
}

locked_quota!(Concurrency, |this| Signature::new(this.limit, None));

/// The slots of a [`Concurrency`] limit that are in use.
#[derive(Debug, Default)]
pub struct Slots {
    used: AtomicU64,
    freed: Signal,
}

impl Release for Slots {
    fn release(&self, cost: u32) {
        self.used.fetch_sub(cost.into(), AcqRel);
        self.freed.notify();
    }
}

impl Algorithm for Concurrency {
    type State = Arc<Slots>;

    fn start(&self, _: &str, _: Option<&[u8]>, _: Time) -> Arc<Slots> {
        Arc::default()
    }

    #[inline]
    fn fits(&self, slots: &mut Arc<Slots>, ask: &Ask<'_>) -> Result<(), Wait> {
        let need = ask.need();
        let has_room = || slots.used.load(Acquire).saturating_add(need) <= self.limit.into();
        if has_room() {
            return Ok(());
        }
        if ask.cost > self.limit {
            return Err(Wait::Never);
        }
        let waker = ask.waker.ok_or(Wait::Woken)?;
        slots.freed.register(waker);
        has_room().then_some(()).ok_or(Wait::Woken)
    }

    #[inline]
    fn spend(&self, slots: &mut Arc<Slots>, ask: &Ask<'_>) -> Grant {
        slots.used.fetch_add(ask.cost.into(), AcqRel);
        Grant::holding(slots.clone(), ask.cost)
    }

    fn refund(&self, _: &mut Arc<Slots>, _: &Ask<'_>, _: Time) {}

    fn status(&self, slots: &mut Arc<Slots>, _: Time) -> LimitStatus {
        let limit = u64::from(self.limit);
        LimitStatus::new(limit.saturating_sub(slots.used.load(Acquire)), limit)
    }

    fn adopt(&self, _: &Self, _: &mut Arc<Slots>, _: Time) {}
}
