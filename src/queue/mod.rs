//! The wait queue of throttles, layers and clusters: strict priority, then first come, first served.
//!
//! A call that cannot pass says what [blocks](Blocked) it, and joins the queue of the calls that
//! wait for the same thing. A [driver](driver) task tries each queue's head when its time comes or
//! a [`Signal`] fires. Nothing is booked for a waiter, so one that leaves costs nothing, and one
//! whose future is never polled holds up nobody.
//!
//! A newcomer never serves a waiter. It only asks how much cost is queued ahead of it, and leaves
//! that much untouched. The lock guards only the [books](books): every try runs outside it.

mod blocked;
mod books;
mod context;
mod driver;
#[cfg(all(test, loom))]
mod model;
mod signal;
mod ticket;
mod wait_queue;

pub(crate) use self::blocked::{Blocked, Bounds, Patience, Resource, Terms};
pub(crate) use self::context::AdmitContext;
pub use self::signal::{Signal, Wakeup};
pub(crate) use self::ticket::{Admit, Ticket};
pub(crate) use self::wait_queue::WaitQueue;
