//! When a call may be made more than once.

use std::fmt;
use std::sync::Arc;

use super::call::CallPolicy;
use super::hedge::Hedge;
use crate::health::Budget;
use crate::route::Invocation;
use crate::tagged::Tagged;

/// Further attempts at a call, each paying its own token, and each on a provider not yet tried if
/// there is one.
///
/// An attempt that was [never sent](crate::Outcome::NeverSent) or [not processed](crate::Outcome::Unprocessed)
/// is sent again at once, as in gRFC A6, and one that was [shed](crate::Outcome::Shed) goes to another
/// provider. Any other is retried only if the call is
/// [`repeatable`](Self::repeatable), within the [`retries`](Self::retries) and the [`budget`](Self::budget).
///
/// ```
/// use tower_cluster::Failover;
///
/// #[derive(Clone)]
/// enum Command { Get(String), Append(String) }
///
/// let failover = Failover::new().retries(2).repeatable(|command| matches!(command, Command::Get(_)));
/// ```
pub struct Failover<Req>(CallPolicy<Req>);

impl<Req> Failover<Req> {
    /// Makes further attempts from clones of the request. For HTTP and gRPC, use `Failover::http`.
    pub fn new() -> Self
    where
        Req: Clone,
    {
        Self::copying(|request: &mut Req| Some(request.clone()))
    }

    /// Makes further attempts from whatever `copy` returns; `None` means that there are no more.
    /// It is called once on the request to keep a spare, and then on the spare for each attempt.
    pub fn copying(copy: impl Fn(&mut Req) -> Option<Req> + Send + Sync + 'static) -> Self {
        let mut settings = CallPolicy::new();
        settings.failover = Some(Tagged::new(Arc::new(copy)));
        Self(settings)
    }

    /// Marks the calls that may run twice without harm. By default none is marked.
    /// If it is called again, the calls that pass either test are.
    #[must_use]
    pub fn repeatable(mut self, test: impl Fn(&Req) -> bool + Send + Sync + 'static) -> Self {
        self.0.repeatable.items.push(Tagged::new(Arc::new(test)));
        self
    }

    /// Marks methods as repeatable, by the patterns of [`for_methods`](crate::Builder::for_methods):
    /// `Get`, `shop.Cart/Get` or `shop.Cart/*`.
    #[must_use]
    pub fn repeat_methods(mut self, patterns: impl IntoIterator<Item = impl AsRef<str>>) -> Self
    where
        Req: Invocation + 'static,
    {
        self.0.mark_methods(patterns);
        self
    }

    /// How many attempts may follow failed ones, up to 100. The default is 2.
    #[must_use]
    pub fn retries(mut self, retries: u32) -> Self {
        self.0.retries = Some(retries);
        self
    }

    /// The cap on retries across all calls, or `None` for no cap. The default is 0.2 for each
    /// call, with a reserve of 10.
    #[must_use]
    pub fn budget(mut self, budget: impl Into<Option<Budget>>) -> Self {
        self.0.budget = Some(budget.into());
        self
    }

    /// Sends a second attempt of a repeatable call that is slow. The first good reply wins, and
    /// the loser is cancelled.
    #[must_use]
    pub fn hedge(mut self, hedge: Hedge) -> Self {
        self.0.hedge = Some(Some(hedge));
        self
    }

    /// Sends each repeatable call to this many providers at once, or to as many as have room.
    /// The first good reply wins. No budget applies.
    #[must_use]
    pub fn fork(mut self, providers: u32) -> Self {
        self.0.fork = Some(providers);
        self
    }

    /// Sets what this gives, and leaves the rest of `policy` alone.
    pub(crate) fn apply_to(self, policy: &mut CallPolicy<Req>) {
        policy.overlay(&self.0);
        policy.fail(self.0.error);
    }
}

impl<Req> Clone for Failover<Req> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<Req: Clone> Default for Failover<Req> {
    fn default() -> Self {
        Self::new()
    }
}

impl<Req> fmt::Debug for Failover<Req> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Failover")
            .field("retries", &self.0.retries)
            .field("budget", &self.0.budget)
            .finish_non_exhaustive()
    }
}
