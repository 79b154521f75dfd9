//! What a call asks of the limits, and how that is read from a request.

use smallvec::SmallVec;

use super::ask::Ask;
use crate::error::{ConfigError, ensure};
use crate::key::{Key, KeyFn};
use crate::queue::{AdmitContext, Resource};
use crate::tagged::Tagged;
use crate::time::Time;

/// What a call asks of a [`Throttle`](super::Throttle). A plain number is a cost.
///
/// ```
/// use tower_cluster::limit::Demand;
///
/// let upload = Demand::new().key("alice").cost(5).priority(1);
/// ```
#[derive(Clone, Debug)]
pub struct Demand<'a> {
    pub(crate) cost: u32,
    pub(crate) priority: u8,
    keys: SmallVec<[Key<'a>; 2]>,
    key_names: &'a [u64],
}

impl<'a> Demand<'a> {
    /// One permit, at the lowest priority, with no key.
    #[inline]
    pub const fn new() -> Self {
        Self {
            cost: 1,
            priority: 0,
            keys: SmallVec::new_const(),
            key_names: &[],
        }
    }

    /// How many permits the call takes.
    #[inline]
    #[must_use]
    pub fn cost(mut self, cost: u32) -> Self {
        self.cost = cost;
        self
    }

    /// The call's place in the queue: higher goes first.
    #[inline]
    #[must_use]
    pub fn priority(mut self, priority: u8) -> Self {
        self.priority = priority;
        self
    }

    /// Adds a key for [`Keyed`](super::Keyed) limits, which count by the first unless told otherwise.
    #[inline]
    #[must_use]
    pub fn key(mut self, key: impl Into<Key<'a>>) -> Self {
        self.keys.push(key.into());
        self
    }

    /// Fills in a new demand from a request, with the user's functions.
    #[inline]
    pub(crate) fn read<Req>(
        &mut self,
        request: &'a Req,
        cost: Option<&RequestFn<Req, u32>>,
        priority: Option<&RequestFn<Req, u8>>,
        keys: &'a LimitKeys<Req>,
    ) {
        self.cost = cost.map_or(1, |cost| cost(request));
        self.priority = priority.map_or(0, |rank| rank(request));
        for key in &keys.readers {
            self.keys.push(key(request));
        }
        self.key_names = &keys.names;
    }

    /// The question for the limiter of `resource`.
    #[inline]
    pub(crate) fn ask<'b>(&'b self, resource: Resource, cx: &'b AdmitContext<'b>) -> Ask<'b> {
        self.ask_at(cx.date).of(resource, cx)
    }

    /// The question as if nobody waited.
    #[inline]
    pub(crate) fn ask_at(&self, now: Time) -> Ask<'_> {
        let mut ask = Ask::new(now, self.cost);
        (ask.priority, ask.keys, ask.key_names) = (self.priority, &self.keys, self.key_names);
        ask
    }

    pub(super) fn to_static(&self) -> Demand<'static> {
        let bare = Demand::from(self.cost).priority(self.priority);
        (self.keys.iter()).fold(bare, |demand, key| demand.key(key.to_static()))
    }
}

impl Default for Demand<'_> {
    fn default() -> Self {
        Self::new()
    }
}

impl From<u32> for Demand<'_> {
    #[inline]
    fn from(cost: u32) -> Self {
        Self::new().cost(cost)
    }
}

/// A user's function of a request.
pub(crate) type RequestFn<Req, T> = Tagged<dyn Fn(&Req) -> T + Send + Sync>;

/// The functions that find a request's keys. The last ones, which are a file's, have names.
pub(crate) struct LimitKeys<Req> {
    pub(crate) readers: Vec<KeyFn<Req>>,
    pub(crate) names: Vec<u64>,
}

impl<Req> LimitKeys<Req> {
    /// How many can be found by position.
    pub(crate) fn unnamed(&self) -> usize {
        self.readers.len() - self.names.len()
    }
}

/// A keyed quota that is given no key would silently be one limit for everybody.
pub(crate) fn ensure_keys(needed: usize, given: usize, setter: &str) -> Result<(), ConfigError> {
    ensure!(
        needed <= given,
        "a `per_key` quota needs {needed} `{setter}`, and has been given {given}"
    );
    Ok(())
}
