//! Model checks: loom runs every interleaving of a few threads through the real queue and driver.
//! Only the timer is left out, so a lost wake-up shows as a deadlock. `.ci/loom` runs them.

use std::pin::Pin;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, Wake, Waker};

use loom::sync::Notify;
use loom::thread::{self, JoinHandle};
use tokio::runtime::{Builder, Runtime};

use super::driver::Driver;
use super::{Admit, AdmitContext, Blocked, Bounds, Resource, Terms, Ticket, WaitQueue};
use crate::error::Refusal;
use crate::limit::{Ask, Concurrency, Demand, Grant, Limiter, Locked, Quota, TokenBucket};
use crate::time::{CENTURY, Clock, Time};

/// Never run: they only stand for the runtimes that waiters come from.
static RUNTIMES: LazyLock<[Runtime; 2]> =
    LazyLock::new(|| [(); 2].map(|()| Builder::new_current_thread().build().unwrap()));

/// A call for the one slot behind a queue.
#[derive(Clone)]
struct Call {
    slot: Arc<Locked<Concurrency>>,
    queue: Arc<WaitQueue>,
    priority: u8,
}

impl Admit for Call {
    type Permit = Grant;
    type Error = Refusal;

    fn admit(&mut self, cx: &AdmitContext<'_>) -> Result<Grant, Blocked<Refusal>> {
        let demand = Demand::new().priority(self.priority);
        let ask = demand.ask(Resource::of(0), cx);
        self.slot
            .acquire(&ask)
            .map_err(|denial| ask.blocked(denial))
    }
}

impl Call {
    /// A call, and the grant that keeps it from the slot.
    fn blocked() -> (Self, Grant) {
        let call = Self {
            slot: Arc::new(Concurrency::new(1).limiter("", Time::ZERO)),
            queue: WaitQueue::new(Clock::default()),
            priority: 0,
        };
        let grant = call.try_now().unwrap();
        (call, grant)
    }

    fn try_now(&self) -> Result<Grant, Blocked<Refusal>> {
        (self.clone()).admit(&AdmitContext::newcomer(&self.queue, Time::ZERO))
    }

    fn join(&self, blocked: Blocked<Refusal>, runtime: usize) -> (Waiting, Option<Driver>) {
        let terms = Terms {
            cost: 1,
            priority: self.priority,
            bounds: Bounds {
                max_wait: CENTURY,
                max_waiting: 8,
            },
            deadline: Time::NEVER,
        };
        let runtime = RUNTIMES[runtime].handle();
        Ticket::join_unspawned(&self.queue, self.clone(), terms, blocked, runtime)
    }

    fn wait(&self, runtime: usize) -> (Waiting, Option<Driver>) {
        self.join(self.try_now().unwrap_err(), runtime)
    }
}

type Waiting = Ticket<Grant, Refusal>;

struct Sleeper(Notify);

impl Wake for Sleeper {
    fn wake(self: Arc<Self>) {
        self.0.notify();
    }
}

fn block_on<T>(mut poll: impl FnMut(&Waker) -> Poll<T>) -> T {
    let sleeper = Arc::new(Sleeper(Notify::new()));
    let waker = Waker::from(Arc::clone(&sleeper));
    loop {
        match poll(&waker) {
            Poll::Ready(value) => return value,
            Poll::Pending => sleeper.0.wait(),
        }
    }
}

/// Runs a driver until nobody waits.
fn drive(driver: Option<Driver>) {
    let Some(mut driver) = driver else { return };
    block_on(|waker| match driver.serve(waker) {
        None => Poll::Ready(()),
        Some(next) => {
            if next < Time::ZERO + CENTURY {
                waker.wake_by_ref();
            }
            Poll::Pending
        }
    });
}

fn spawn_driver(driver: Option<Driver>) -> JoinHandle<()> {
    thread::spawn(move || drive(driver))
}

fn collect(mut ticket: Waiting) -> Grant {
    let verdict = block_on(|waker| Pin::new(&mut ticket).poll(&mut Context::from_waker(waker)));
    verdict.unwrap().unwrap()
}

fn model(check: impl Fn() + Send + Sync + 'static) {
    LazyLock::force(&RUNTIMES);
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(check);
}

#[test]
fn a_slot_freed_while_a_call_joins_reaches_it() {
    model(|| {
        let (call, grant) = Call::blocked();
        let releaser = thread::spawn(move || drop(grant));
        let _grant = call.try_now().unwrap_or_else(|blocked| {
            let (ticket, driver) = call.join(blocked, 0);
            drive(driver);
            collect(ticket)
        });
        releaser.join().unwrap();
        assert_eq!(call.queue.waiting(), 0);
    });
}

#[test]
fn a_slot_meant_for_a_waiter_that_leaves_goes_to_the_next() {
    model(|| {
        let (call, grant) = Call::blocked();
        let ((first, driver), (second, _)) = (call.wait(0), call.wait(0));
        let others = [spawn_driver(driver), thread::spawn(move || drop(grant))];
        drop(first);
        let _grant = collect(second);
        others.into_iter().for_each(|other| other.join().unwrap());
    });
}

#[test]
fn a_newcomer_takes_no_slot_that_is_freed_for_a_waiter() {
    model(|| {
        let (newcomer, grant) = Call::blocked();
        let urgent = Call {
            priority: 1,
            ..newcomer.clone()
        };
        let (ticket, driver) = urgent.wait(0);
        let others = [spawn_driver(driver), thread::spawn(move || drop(grant))];
        assert!(newcomer.try_now().is_err());
        let _grant = collect(ticket);
        others.into_iter().for_each(|other| other.join().unwrap());
    });
}

#[test]
fn a_call_that_joins_as_the_driver_finishes_gets_a_driver() {
    model(|| {
        let (call, grant) = Call::blocked();
        let (leaver, driver) = call.wait(0);
        let old_driver = spawn_driver(driver);
        drop(leaver);
        let (ticket, driver) = call.wait(0);
        drop(grant);
        drive(driver);
        let _grant = collect(ticket);
        old_driver.join().unwrap();
    });
}

#[test]
fn the_drivers_of_two_runtimes_both_finish() {
    model(|| {
        let (call, grant) = Call::blocked();
        let ((first, one), (second, other)) = (call.wait(0), call.wait(1));
        drop(first);
        let rival = spawn_driver(one);
        drop(grant);
        drive(other);
        let _grant = collect(second);
        rival.join().unwrap();
    });
}

#[test]
fn racing_callers_get_each_token_once() {
    model(|| {
        let bucket = Arc::new(TokenBucket::per_second(1).burst(2).limiter("", Time::ZERO));
        let take = move || u32::from(bucket.acquire(&Ask::new(Time::ZERO, 1)).is_ok());
        let rivals = [thread::spawn(take.clone()), thread::spawn(take.clone())];
        let taken = take()
            + rivals
                .into_iter()
                .map(|rival| rival.join().unwrap())
                .sum::<u32>();
        assert_eq!(taken, 2);
    });
}

#[test]
fn a_change_of_quota_neither_mints_nor_loses_a_token() {
    model(|| {
        let bucket = Arc::new(TokenBucket::per_second(1).burst(1).limiter("", Time::ZERO));
        let retuned = Arc::clone(&bucket);
        let faster = TokenBucket::per_second(1000).burst(50);
        let tuner = thread::spawn(move || faster.retune(&retuned, Time::ZERO));
        let take = || bucket.acquire(&Ask::new(Time::ZERO, 1)).is_ok();
        assert!(take());
        assert!(!take());
        tuner.join().unwrap();
        assert!(!take());
    });
}

#[test]
fn a_token_is_never_priced_by_the_quota_that_has_gone() {
    model(|| {
        let now = Time::from_nanos(7);
        let bucket = Arc::new(TokenBucket::per_second(2).limiter("", now));
        // Full as of now before and after the race, so that only the shape changes in it.
        TokenBucket::per_second(1).retune(&bucket, now);
        let (retuned, faster) = (Arc::clone(&bucket), TokenBucket::per_second(1000).burst(1));
        let tuner = thread::spawn(move || faster.retune(&retuned, now));
        assert!(bucket.acquire(&Ask::new(now, 1)).is_ok());
        tuner.join().unwrap();
        assert!(
            bucket
                .check(&Ask::new(now.plus_nanos(1_000_000), 1))
                .is_ok()
        );
    });
}
