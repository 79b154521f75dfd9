//! Model checks: loom runs every interleaving of a few threads through the line and the limiters.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use loom::sync::Notify;
use loom::thread;

use super::{Blocked, Bounds, Entry, Gate, Line, Terms, Ticket, Turn};
use crate::limit::{Ask, Concurrency, Demand, Grant, Limiter, Locked, Quota, TokenBucket};
use crate::time::{CENTURY, Clock, Time};

/// One slot, behind a line.
struct Door {
    slots: Locked<Concurrency>,
    line: Line<Self>,
    clock: Clock,
}

impl Gate for Door {
    type Call = ();
    type Pass = Grant;

    fn line(&self) -> &Line<Self> {
        &self.line
    }

    fn clock(&self) -> &Clock {
        &self.clock
    }

    fn admit(&self, (): &mut (), turn: &Turn<'_>) -> Result<Grant, Blocked> {
        turn.ask(Demand::PLAIN, 0, |ask| self.slots.acquire(ask))
    }
}

fn occupied_door() -> (Arc<Door>, Grant) {
    let door = Arc::new(Door {
        slots: Concurrency::new(1).limiter("", Time::ZERO),
        line: Line::new(Bounds {
            max_wait: CENTURY,
            max_waiting: 8,
        }),
        clock: Clock::default(),
    });
    let grant = door.admit(&mut (), &Turn::at(Time::ZERO)).unwrap();
    (door, grant)
}

fn enter(door: &Arc<Door>) -> Entry<Door> {
    Line::enter(
        door,
        (),
        Terms {
            cost: 1,
            priority: 0,
            deadline: Time::NEVER,
        },
    )
}

fn join(door: &Arc<Door>) -> Ticket<Door> {
    match enter(door) {
        Entry::Waiting(ticket) => ticket,
        Entry::Decided(_) => panic!("the door is occupied"),
    }
}

struct Sleeper(Notify);

impl Wake for Sleeper {
    fn wake(self: Arc<Self>) {
        self.0.notify();
    }
}

/// Plays the driver, with no timer, until the ticket passes. A lost wake-up is a deadlock.
fn drive(door: &Door, mut ticket: Ticket<Door>) -> Grant {
    let sleeper = Arc::new(Sleeper(Notify::new()));
    let waker = Waker::from(Arc::clone(&sleeper));
    loop {
        door.line.tend(door, &waker);
        if let Poll::Ready(verdict) = Pin::new(&mut ticket).poll(&mut Context::from_waker(&waker)) {
            return verdict.unwrap();
        }
        sleeper.0.wait();
    }
}

fn model(check: impl Fn() + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(check);
}

#[test]
fn a_slot_freed_while_a_call_joins_reaches_it() {
    model(|| {
        let (door, grant) = occupied_door();
        let releaser = thread::spawn(move || drop(grant));
        let _grant = match enter(&door) {
            Entry::Decided(verdict) => verdict.unwrap(),
            Entry::Waiting(ticket) => drive(&door, ticket),
        };
        releaser.join().unwrap();
        assert_eq!(door.line.waiting(), 0);
    });
}

#[test]
fn a_slot_meant_for_a_waiter_that_leaves_goes_to_the_next() {
    model(|| {
        let (door, grant) = occupied_door();
        let (first, second) = (join(&door), join(&door));
        drop(grant);
        let leaver = thread::spawn(move || drop(first));
        let _grant = drive(&door, second);
        leaver.join().unwrap();
        assert_eq!(door.line.waiting(), 0);
    });
}

#[test]
fn a_newcomer_does_not_overtake_a_waiter_that_is_being_served() {
    model(|| {
        let (door, grant) = occupied_door();
        let ticket = join(&door);
        drop(grant);
        let served = Arc::clone(&door);
        let waiter = thread::spawn(move || drive(&served, ticket));
        let now = door.clock.now();
        let overtook = door.line.is_clear(now) && door.admit(&mut (), &Turn::at(now)).is_ok();
        let _grant = waiter.join().unwrap();
        assert!(!overtook);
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
