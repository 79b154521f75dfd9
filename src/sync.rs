//! Locks and atomics. The crate's unit tests are model checks, so there these are loom's.

use std::sync::PoisonError;

#[cfg(test)]
pub(crate) use loom::sync::{Mutex, atomic};
#[cfg(not(test))]
pub(crate) use std::sync::{Mutex, atomic};

#[cfg(test)]
pub(crate) use loom::thread::yield_now;
#[cfg(not(test))]
pub(crate) use std::thread::yield_now;

/// For short work that does not block. Unlike a lock that can put threads to sleep, it is released
/// by a plain store, which saves an atomic swap.
pub(crate) type SpinLock<T> = spin::mutex::SpinMutex<T, spin::Yield>;
pub(crate) type SpinGuard<'a, T> = spin::mutex::SpinMutexGuard<'a, T, spin::Yield>;

/// Locking that survives a panic in users' code, which must not take other calls with it.
pub(crate) trait Lock {
    type Guard<'a>
    where
        Self: 'a;

    fn locked(&self) -> Self::Guard<'_>;
}

impl<T> Lock for std::sync::Mutex<T> {
    type Guard<'a>
        = std::sync::MutexGuard<'a, T>
    where
        T: 'a;

    #[inline]
    fn locked(&self) -> Self::Guard<'_> {
        self.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
impl<T> Lock for Mutex<T> {
    type Guard<'a>
        = loom::sync::MutexGuard<'a, T>
    where
        T: 'a;

    fn locked(&self) -> Self::Guard<'_> {
        self.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Runs users' code; `None` if it panicked.
#[inline]
pub(crate) fn contain<T>(run: impl FnOnce() -> T) -> Option<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(run)).ok()
}
