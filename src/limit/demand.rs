//! What a call asks of the limits, and how that is read from a request.

use std::sync::Arc;

use smallvec::SmallVec;

use super::limiter::Ask;
use crate::error::{ConfigError, ensure};
use crate::key::{Key, KeyFn};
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
    keys: Keys<'a>,
}

#[derive(Clone, Debug)]
enum Keys<'a> {
    None,
    One(Key<'a>),
    Two([Key<'a>; 2]),
    Many(Vec<Key<'a>>),
}

impl<'a> Demand<'a> {
    /// The default, which a call can borrow and so need not build or drop.
    pub(crate) const PLAIN: &'static Demand<'static> = &Demand::new();

    /// One permit, at the lowest priority, with no key.
    #[inline]
    pub const fn new() -> Self {
        Self {
            cost: 1,
            priority: 0,
            keys: Keys::None,
        }
    }

    /// How many permits the call takes.
    #[inline]
    #[must_use]
    pub fn cost(mut self, cost: u32) -> Self {
        self.cost = cost;
        self
    }

    /// The call's place in the line: higher goes first.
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
        let key = key.into();
        self.keys = match self.keys {
            Keys::None => Keys::One(key),
            Keys::One(first) => Keys::Two([first, key]),
            Keys::Two(keys) => Keys::Many(keys.into_iter().chain([key]).collect()),
            Keys::Many(keys) => Keys::Many(keys.into_iter().chain([key]).collect()),
        };
        self
    }

    #[inline]
    fn keys(&self) -> &[Key<'a>] {
        match &self.keys {
            Keys::None => &[],
            Keys::One(key) => std::slice::from_ref(key),
            Keys::Two(keys) => keys,
            Keys::Many(keys) => keys,
        }
    }

    #[inline]
    pub(crate) fn ask(&self, now: Time) -> Ask<'_> {
        let mut ask = Ask::new(now, self.cost);
        ask.priority = self.priority;
        ask.keys = self.keys();
        ask
    }

    pub(super) fn to_static(&self) -> Demand<'static> {
        let bare = Demand::from(self.cost).priority(self.priority);
        (self.keys().iter()).fold(bare, |demand, key| demand.key(key.to_static()))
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

type Reading<Req, T> = Option<Arc<dyn Fn(&Req) -> T + Send + Sync>>;

/// The user's functions that find a request's cost, priority and keys.
pub(crate) struct DemandReader<Req> {
    pub(crate) cost: Reading<Req, u32>,
    pub(crate) priority: Reading<Req, u8>,
    pub(crate) keys: SmallVec<[KeyFn<Req>; 1]>,
}

impl<Req> DemandReader<Req> {
    /// Whether every request makes the default demand.
    #[inline]
    pub(crate) fn is_plain(&self) -> bool {
        self.cost.is_none() && self.priority.is_none() && self.keys.is_empty()
    }

    pub(crate) fn read<'a>(&self, request: &'a Req) -> Demand<'a> {
        let bare = Demand::new()
            .cost(self.cost.as_ref().map_or(1, |cost| cost(request)))
            .priority(self.priority.as_ref().map_or(0, |rank| rank(request)));
        (self.keys.iter()).fold(bare, |demand, key| demand.key(key(request)))
    }
}

impl<Req> Default for DemandReader<Req> {
    fn default() -> Self {
        Self {
            cost: None,
            priority: None,
            keys: SmallVec::new(),
        }
    }
}

/// A keyed quota that is given no key would silently be one limit for everybody.
pub(crate) fn ensure_keys(needed: usize, given: usize, setter: &str) -> Result<(), ConfigError> {
    ensure!(
        needed <= given,
        "a `per_key` quota needs {needed} `{setter}` on the builder, which has {given}"
    );
    Ok(())
}
