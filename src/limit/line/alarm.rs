//! How limiters and providers wake a line without taking its lock.
//!
//! Lanes fall into 64 groups with a waker each. A wake-up thus retries few lanes, and a limiter
//! never collects more than 64 wakers from a line, however many lanes come and go.

use std::ops::RangeInclusive;
use std::sync::{Arc, OnceLock};
use std::task::{Wake, Waker};

use super::gate::Lane;
use crate::sync::atomic::AtomicU64;
use crate::sync::atomic::Ordering::{AcqRel, Acquire};
use crate::sync::{Lock, Mutex};

const GROUP_SHIFT: u32 = 58;

#[derive(Default)]
pub(super) struct Alarm {
    bell: Arc<Bell>,
    groups: OnceLock<Vec<Waker>>,
}

#[derive(Default)]
struct Bell {
    /// A bit for each group that has been woken and not yet tried.
    rung: AtomicU64,
    driver: Mutex<Option<Waker>>,
}

impl Bell {
    fn wake_driver(&self) {
        let driver = self.driver.locked().take();
        driver.into_iter().for_each(Waker::wake);
    }
}

struct Cord {
    bell: Arc<Bell>,
    groups: u64,
}

impl Wake for Cord {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.bell.rung.fetch_or(self.groups, AcqRel) == 0 {
            self.bell.wake_driver();
        }
    }
}

impl Alarm {
    #[inline]
    pub(super) fn has_rung(&self) -> bool {
        self.bell.rung.load(Acquire) != 0
    }

    /// The groups woken since the last time.
    pub(super) fn take_groups(&self) -> impl Iterator<Item = u32> + use<> {
        let rung = self.bell.rung.swap(0, AcqRel);
        (rung.trailing_zeros()..u64::BITS).filter(move |group| rung >> group & 1 == 1)
    }

    pub(super) fn set_driver(&self, waker: &Waker) {
        *self.bell.driver.locked() = Some(waker.clone());
    }

    pub(super) fn wake_driver(&self) {
        self.bell.wake_driver();
    }

    pub(super) fn waker_of(&self, lane: Lane) -> &Waker {
        let make = || (0..u64::BITS).map(|group| self.waker(1 << group)).collect();
        &self.groups.get_or_init(make)[(lane.0 >> GROUP_SHIFT) as usize]
    }

    pub(super) fn waker(&self, groups: u64) -> Waker {
        let bell = Arc::clone(&self.bell);
        Arc::new(Cord { bell, groups }).into()
    }
}

pub(super) fn lanes_of_group(group: u32) -> RangeInclusive<Lane> {
    let first = u64::from(group) << GROUP_SHIFT;
    Lane(first)..=Lane(first | ((1 << GROUP_SHIFT) - 1))
}
