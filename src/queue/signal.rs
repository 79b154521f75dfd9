//! Wake-ups for resources that come free at no known time, such as concurrency slots.

use std::fmt;
use std::sync::{Arc, Weak};

use super::blocked::Resource;
use super::wait_queue::WaitQueue;
use crate::sync::atomic::Ordering::{Relaxed, SeqCst};
use crate::sync::atomic::{AtomicBool, fence};
use crate::sync::{Lock, Mutex};

/// A signal that many keys share would otherwise keep an entry for each key that ever waited.
const MAX_WAKEUPS: usize = 4096;

/// Names the calls that wait for one limit, or for one key of it. Leave it with a [`Signal`].
#[derive(Clone, Copy)]
pub struct Wakeup<'a> {
    pub(super) queue: &'a Arc<WaitQueue>,
    pub(crate) resource: Resource,
}

impl Wakeup<'_> {
    pub(crate) fn wake(self) {
        self.queue.wake(self.resource);
    }
}

impl fmt::Debug for Wakeup<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Wakeup").finish_non_exhaustive()
    }
}

/// Tells waiting calls that a limiter has room again.
///
/// To lose no wake-up, the asking side registers and then looks again, and the releasing side
/// makes room and then notifies.
#[derive(Debug, Default)]
pub struct Signal {
    is_wanted: AtomicBool,
    wakeups: Mutex<Vec<(Weak<WaitQueue>, Resource)>>,
}

impl Signal {
    /// Has the calls that `wakeup` names tried again at the next [`notify`](Self::notify).
    pub fn register<'a>(&self, wakeup: impl std::borrow::Borrow<Wakeup<'a>>) {
        let Wakeup { queue, resource } = *wakeup.borrow();
        if self.wakeups.locked().len() >= MAX_WAKEUPS {
            self.wake_all();
        }
        let mut wakeups = self.wakeups.locked();
        let is_same = |(known, of): &(Weak<WaitQueue>, Resource)| {
            *of == resource && known.as_ptr() == Arc::as_ptr(queue)
        };
        if !wakeups.iter().any(is_same) {
            wakeups.push((Arc::downgrade(queue), resource));
        }
        self.is_wanted.store(true, Relaxed);
        drop(wakeups);
        // Pairs with the fence in `notify`: either that sees `is_wanted`, or our caller sees the room.
        fence(SeqCst);
    }

    /// Wakes everything that has registered since the last time.
    #[inline]
    pub fn notify(&self) {
        fence(SeqCst);
        if self.is_wanted.load(Relaxed) {
            self.wake_all();
        }
    }

    #[cold]
    fn wake_all(&self) {
        let mut wakeups = self.wakeups.locked();
        self.is_wanted.store(false, Relaxed);
        let woken = std::mem::take(&mut *wakeups);
        drop(wakeups);
        for (queue, resource) in woken {
            if let Some(queue) = queue.upgrade() {
                queue.wake(resource);
            }
        }
    }
}
