//! Runs the routers in order, and remembers the subset that each combination of classes leads to.

use std::fmt;
use std::ops::Deref;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use smallvec::SmallVec;

use super::{Explanation, ProviderSet, Router};
use crate::health::Reach;
use crate::provider::{Provider, Subset};
use crate::random::mix;
use crate::time::Time;

/// The cache holds this many subsets, with this many members between them, at 16 bytes each.
/// A combination that finds no room is worked out for each call.
const SLOTS: usize = 4096;
const MAX_CACHED_MEMBERS: usize = 2_000_000;
const SLOTS_TRIED: usize = 16;

/// The routers, prepared for one fleet.
pub(crate) struct Chain<Req> {
    /// The providers that have weight. Routers see no others.
    everyone: Subset,
    routers: Vec<Arc<dyn Router<Req>>>,
    cache: Box<[OnceLock<Box<Subset>>]>,
    cached_members: AtomicUsize,
}

/// A subset from the cache, or one made for this call.
pub(crate) enum Routed<'a> {
    Cached(&'a Subset),
    Fresh(Box<Subset>),
}

impl Deref for Routed<'_> {
    type Target = Subset;

    #[inline]
    fn deref(&self) -> &Subset {
        match self {
            Self::Cached(subset) => subset,
            Self::Fresh(subset) => subset,
        }
    }
}

impl<Req> Chain<Req> {
    pub(crate) fn new(routers: Vec<Arc<dyn Router<Req>>>, fleet: &[Provider]) -> Self {
        let slots = if routers.is_empty() { 0 } else { SLOTS };
        Self {
            everyone: Subset::of_weighted(fleet),
            routers,
            cache: (0..slots).map(|_| OnceLock::new()).collect(),
            cached_members: AtomicUsize::new(0),
        }
    }

    pub(crate) fn routers(&self) -> &[Arc<dyn Router<Req>>] {
        &self.routers
    }

    #[inline]
    pub(crate) fn everyone(&self) -> &Subset {
        &self.everyone
    }

    #[inline]
    pub(crate) fn route(&self, request: &Req, context: Context<'_>) -> Routed<'_> {
        if self.routers.is_empty() {
            return Routed::Cached(&self.everyone);
        }
        let mut route = self.begin(context);
        self.follow(request, &mut route);
        self.subset(&route)
    }

    pub(crate) fn explain(&self, request: &Req, context: Context<'_>) -> Explanation {
        let fleet = context.fleet;
        let mut route = self.begin(context);
        self.follow(request, &mut route);
        let drained = |provider: &Provider| (provider.weight() == 0).then(|| "weight 0".to_owned());
        let mut providers: Vec<_> = fleet
            .iter()
            .map(|p| (p.name().to_owned(), drained(p)))
            .collect();
        let (mut kept, mut rules) = (self.start(fleet), Vec::new());
        for &(router, class) in &route.steps {
            let rule = self.routers[router].describe(class);
            self.routers[router].narrow(class, fleet, &mut kept);
            for (index, (_, dropped_by)) in providers.iter_mut().enumerate() {
                if !kept.contains(index) {
                    dropped_by.get_or_insert_with(|| rule.clone());
                }
            }
            rules.push(rule);
        }
        let skipped = self
            .routers
            .iter()
            .flat_map(|router| router.describe_skipped(request))
            .collect();
        Explanation {
            overrides: Vec::new(),
            settings: Vec::new(),
            rules,
            skipped,
            providers,
        }
    }

    #[inline]
    fn begin<'a>(&'a self, context: Context<'a>) -> Route<'a, Req> {
        Route {
            chain: self,
            context,
            router: 0,
            id: 0,
            steps: SmallVec::new(),
        }
    }

    #[inline]
    fn follow(&self, request: &Req, route: &mut Route<'_, Req>) {
        for router in &self.routers {
            router.route(request, route);
            route.router += 1;
        }
    }

    #[inline]
    fn subset(&self, route: &Route<'_, Req>) -> Routed<'_> {
        if route.steps.is_empty() {
            return Routed::Cached(&self.everyone);
        }
        match self.cache[route.id as usize % SLOTS].get() {
            Some(subset) if subset.id() == route.id => Routed::Cached(subset),
            _ => self.find_or_make(route),
        }
    }

    #[cold]
    fn find_or_make(&self, route: &Route<'_, Req>) -> Routed<'_> {
        for offset in 0..SLOTS_TRIED {
            let slot = &self.cache[(route.id as usize).wrapping_add(offset) % SLOTS];
            if slot.get().is_none() && self.cached_members.load(Relaxed) > MAX_CACHED_MEMBERS {
                break;
            }
            let subset = slot.get_or_init(|| {
                let subset = self.make(route);
                self.cached_members.fetch_add(subset.len(), Relaxed);
                subset
            });
            if subset.id() == route.id {
                return Routed::Cached(subset);
            }
        }
        Routed::Fresh(self.make(route))
    }

    fn make(&self, route: &Route<'_, Req>) -> Box<Subset> {
        let fleet = route.context.fleet;
        let mut kept = self.start(fleet);
        for &(router, class) in &route.steps {
            self.routers[router].narrow(class, fleet, &mut kept);
        }
        let members = self.everyone.iter().filter(|&index| kept.contains(index));
        Box::new(Subset::new(route.id, fleet, members))
    }

    fn start(&self, fleet: &[Provider]) -> ProviderSet {
        ProviderSet::from_flags((0..fleet.len()).map(|index| self.everyone.contains(index)))
    }
}

/// What routers know of a call besides its request.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub(crate) fleet: &'a [Provider],
    pub(crate) now: Time,
    /// The call's seed, which is the same for all of its tries.
    pub(crate) seed: &'a dyn Fn() -> u64,
    /// The ids of the providers that it has been to.
    pub(crate) tried: &'a [u64],
    pub(crate) has_room: &'a dyn Fn(usize) -> bool,
}

/// One call on its way through the routers.
pub struct Route<'a, Req> {
    chain: &'a Chain<Req>,
    context: Context<'a>,
    router: usize,
    id: u64,
    steps: SmallVec<[(usize, u64); 8]>,
}

impl<'a, Req> Route<'a, Req> {
    /// Puts the call in `class`, which this router's [`narrow`](Router::narrow) will be given.
    #[inline]
    pub fn apply(&mut self, class: u64) {
        // A sum, so that no step's hash has to wait for the one before it.
        let place = (self.steps.len() as u64) << 32 | self.router as u64;
        self.id = self.id.wrapping_add(mix(place, class));
        self.steps.push((self.router, class));
    }

    /// Every provider of the cluster. Indexes refer to this.
    pub fn fleet(&self) -> &'a [Provider] {
        self.context.fleet
    }

    /// The time of the call's try.
    pub fn now(&self) -> Time {
        self.context.now
    }

    /// The providers that are still in the running.
    pub fn remaining(&self) -> impl Deref<Target = Subset> + use<'a, Req> {
        self.chain.subset(self)
    }

    /// The providers that would be in the running after [`apply`](Self::apply)`(class)`.
    pub fn remaining_after(&self, class: u64) -> impl Deref<Target = Subset> + use<'a, Req> {
        let mut after = Self {
            steps: self.steps.clone(),
            ..*self
        };
        after.apply(class);
        self.chain.subset(&after)
    }

    /// 64 random bits for this router that stay the same while the call waits and is retried,
    /// so that a random split cannot drift towards the side that has room.
    pub fn seed(&self) -> u64 {
        mix((self.context.seed)(), self.router as u64)
    }

    /// Whether the provider at `index` is up.
    pub fn is_up(&self, index: usize) -> bool {
        self.context
            .fleet
            .get(index)
            .is_some_and(|provider| provider.is_up(self.context.now))
    }

    /// Whether an earlier attempt of this call went to the provider at `index`.
    pub fn has_tried(&self, index: usize) -> bool {
        self.context
            .fleet
            .get(index)
            .is_some_and(|provider| self.context.tried.contains(&provider.id()))
    }

    /// Whether the provider at `index` is up and could take this call now, or as soon as it has
    /// connected or heard from a shared limit. One that keeps giving client errors has none.
    pub fn has_room(&self, index: usize) -> bool {
        let admits = |own: &Provider| own.is_within(Reach::Unproven, self.context.now);
        self.context.fleet.get(index).is_some_and(admits) && (self.context.has_room)(index)
    }
}

impl<Req> fmt::Debug for Route<'_, Req> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Route").field(&self.steps).finish()
    }
}
