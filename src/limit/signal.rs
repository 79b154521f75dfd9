//! Wakes the lines that wait for something with no timetable.

use std::task::Waker;

use crate::sync::atomic::AtomicBool;
use crate::sync::atomic::Ordering::{Relaxed, SeqCst};
use crate::sync::atomic::fence;
use crate::sync::{Lock, Mutex};

/// The wakers to call when a limiter that answered [`Wait::Woken`](super::Wait::Woken) has room.
///
/// To lose no wake-up, register first and look again afterwards; make room first and then notify.
#[derive(Debug, Default)]
pub struct Signal {
    wanted: AtomicBool,
    wakers: Mutex<Vec<Waker>>,
}

/// A line has 64 wakers, so only lines that are gone can fill the list.
const MAX_WAKERS: usize = 4096;

impl Signal {
    /// Wakes `waker` at the next [`notify`](Self::notify).
    pub fn register(&self, waker: &Waker) {
        let mut wakers = self.wakers.locked();
        let mut displaced = Vec::new();
        if !wakers.iter().any(|known| known.will_wake(waker)) {
            if wakers.len() == MAX_WAKERS {
                displaced = std::mem::take(&mut *wakers);
            }
            wakers.push(waker.clone());
        }
        self.wanted.store(true, Relaxed);
        drop(wakers);
        fence(SeqCst);
        displaced.into_iter().for_each(Waker::wake);
    }

    /// Wakes everything that has registered since the last time.
    #[inline]
    pub fn notify(&self) {
        fence(SeqCst);
        if self.wanted.load(Relaxed) {
            self.wake_all();
        }
    }

    #[cold]
    fn wake_all(&self) {
        let mut wakers = self.wakers.locked();
        self.wanted.store(false, Relaxed);
        let woken = std::mem::take(&mut *wakers);
        drop(wakers);
        woken.into_iter().for_each(Waker::wake);
    }
}
