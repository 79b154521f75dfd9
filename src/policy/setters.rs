//! The setters that `CallPolicy`, `Rules`, `Builder` and `Update` share, written once.

/// The setters of what can differ from call to call. The type must have
/// `fn call_policy(&mut self) -> &mut CallPolicy<Req>`.
macro_rules! call_setters {
    () => {
        /// The time until the response arrives, with all waits and attempts, or `None` for no limit.
        /// A stream may then go on for ever, but an HTTP body of known length fails if it stalls for
        /// this long. There is none by default, because long calls are legitimate.
        pub fn timeout(mut self, timeout: impl Into<Option<std::time::Duration>>) -> Self {
            self.call_policy().timeout = Some(timeout.into());
            self
        }

        /// The time for each attempt, from when it is sent, or `None` for no limit, which is the
        /// default. Set it below the timeout to leave time for a retry.
        pub fn attempt_timeout(mut self, timeout: impl Into<Option<std::time::Duration>>) -> Self {
            self.call_policy().attempt_timeout = Some(timeout.into());
            self
        }

        /// The time for a whole call, to the end of its response's body, or `None` for no limit,
        /// which is the default. Set it for unary calls; a gRPC server is told of it.
        ///
        /// The cluster keeps it until the response, and the HTTP and gRPC clients after that. Any
        /// other transport finds it in [`Attempt`](crate::Attempt).
        pub fn deadline(mut self, deadline: impl Into<Option<std::time::Duration>>) -> Self {
            self.call_policy().deadline = Some(deadline.into());
            self
        }

        /// Fails a call on which nothing is sent or received for this long while its caller waits,
        /// or with `None` does not, which is the default. Set it for streams.
        ///
        /// The HTTP and gRPC clients keep it. Any other transport finds it in
        /// [`Attempt`](crate::Attempt).
        pub fn idle_timeout(mut self, timeout: impl Into<Option<std::time::Duration>>) -> Self {
            self.call_policy().idle_timeout = Some(timeout.into());
            self
        }

        /// Allows retries, hedges or forks. Without this, a call has one attempt: it fails fast.
        pub fn failover(mut self, failover: $crate::Failover<Req>) -> Self {
            failover.apply_to(self.call_policy());
            self
        }

        /// How many attempts may follow failed ones, up to 100. The default is 2.
        /// It needs a [`failover`](Self::failover), which says how a request is copied.
        pub fn retries(mut self, retries: u32) -> Self {
            self.call_policy().retries = Some(retries);
            self
        }

        /// Which results of a [repeatable](Self::repeatable) call are retried. The default is failures and
        /// refusals. It has no bearing on what counts against a provider's health.
        pub fn retry_on(
            mut self,
            results: impl IntoIterator<Item = impl Into<$crate::RetryOn>>,
        ) -> Self {
            let results = results.into_iter().map(Into::into).collect();
            self.call_policy().retry_on = Some(results);
            self
        }

        /// Has every retry wait, for this back-off or for the time that the provider asked.
        /// With `None`, the default, a retry goes to another provider at once, and waits only
        /// before it returns to one: for that time, or from 25 to 250 ms.
        pub fn backoff(mut self, backoff: impl Into<Option<$crate::Backoff>>) -> Self {
            self.call_policy().backoff = Some(backoff.into());
            self
        }

        /// Says that a provider that [refuses](crate::Outcome::Refused) a call, as with 429, has not run
        /// it. Such a call is then sent again even if it is not repeatable. The default is `false`.
        /// It needs a [`failover`](Self::failover).
        pub fn resend_refused(mut self, is_safe: bool) -> Self {
            self.call_policy().resend_refused = Some(is_safe);
            self
        }

        /// Sends a second attempt of a repeatable call that is slow, or with `None` does not, which
        /// is the default. It needs a [`failover`](Self::failover).
        pub fn hedge(mut self, hedge: impl Into<Option<$crate::Hedge>>) -> Self {
            self.call_policy().hedge = Some(hedge.into());
            self
        }

        /// Says that these calls may all run twice without harm, or that none of them may, whatever
        /// the defaults or a lower layer have marked. A more specific override still has the last word.
        pub fn repeatable(mut self, is_safe: bool) -> Self {
            self.call_policy().mark_all(is_safe);
            self
        }

        /// The strategy. The default is [`LatencyAware`](crate::balance::LatencyAware).
        pub fn balance(
            mut self,
            strategy: impl $crate::balance::LoadBalance<Req> + 'static,
        ) -> Self {
            let strategy = $crate::tagged::Tagged::new(std::sync::Arc::new(strategy) as _);
            self.call_policy().balance = Some(strategy);
            self
        }

        /// A limit for each provider. A provider without a token is passed over, so a call waits only
        /// when no eligible provider has one. If it is called again, both limits apply.
        /// A provider's [own quota](crate::Description::quota) takes the place of the default one.
        pub fn limit_each(mut self, quota: impl $crate::limit::Quota) -> Self {
            let quota = $crate::limit::AnyQuota::new(quota);
            self.call_policy().limit_each.items.push(quota.into());
            self
        }

        /// A limit for the whole cluster. It and a provider's limit are taken all or nothing.
        /// If it is called again, both limits apply.
        pub fn limit_all(mut self, quota: impl $crate::limit::Quota) -> Self {
            let quota = $crate::limit::AnyQuota::new(quota);
            self.call_policy().limit_all.items.push(quota.into());
            self
        }

        /// Removes the limits given so far. In an override, it also frees the calls from the default
        /// limits and from providers' own quotas; follow it with [`limit_all`](Self::limit_all) to give
        /// them a higher one.
        pub fn no_limits(mut self) -> Self {
            let policy = self.call_policy();
            policy.limit_each.clear();
            policy.limit_all.clear();
            policy.lifts_limits = Some(true);
            self
        }

        /// How many permits a request takes. The default is 1.
        pub fn cost(mut self, cost: impl Fn(&Req) -> u32 + Send + Sync + 'static) -> Self {
            let cost = $crate::tagged::Tagged::new(std::sync::Arc::new(cost) as _);
            self.call_policy().cost = Some(cost);
            self
        }

        /// Ranks requests: higher ones go first, and push the lowest out of a full queue.
        /// The default is 0.
        pub fn priority(mut self, priority: impl Fn(&Req) -> u8 + Send + Sync + 'static) -> Self {
            let priority = $crate::tagged::Tagged::new(std::sync::Arc::new(priority) as _);
            self.call_policy().priority = Some(priority);
            self
        }

        /// The longest wait for a token or a ready provider. The default is 500 ms; zero refuses at once.
        pub fn max_wait(mut self, max_wait: std::time::Duration) -> Self {
            self.call_policy().max_wait = Some(max_wait);
            self
        }

        /// While no provider is up, has a call wait for one until its timeout, or for an hour if it has
        /// none, as gRPC's wait-for-ready does. By default it waits for [`max_wait`](Self::max_wait).
        pub fn wait_for_ready(mut self, waits: bool) -> Self {
            self.call_policy().wait_for_ready = Some(waits);
            self
        }
    };
}
pub(crate) use call_setters;

/// The setters of overrides, and of what holds for a whole cluster. The type must have
/// `fn rules(&mut self) -> &mut Rules<Req>`.
macro_rules! rule_setters {
    () => {
        /// Overrides the defaults for some methods. Its limits are shared by all of them.
        ///
        /// | Pattern | Matches |
        /// |---|---|
        /// | `shop.Cart/Get`, `/shop.Cart/Get` | That method, or that HTTP path |
        /// | `Get` | The method of that name in any service, or that HTTP verb |
        /// | `shop.Cart/*`, `Get*` | Any name that starts so |
        ///
        /// Every override that matches a call applies. If several give one setting, the row that is
        /// highest in the table wins, and then the longest pattern.
        pub fn for_methods(
            mut self,
            patterns: impl IntoIterator<Item = impl AsRef<str>>,
            policy: $crate::CallPolicy<Req>,
        ) -> Self
        where
            Req: $crate::route::Invocation,
        {
            self.rules().add_method_override(patterns, policy);
            self
        }

        /// Overrides the defaults, and the overrides by method, for the requests that pass `test`.
        /// `name` shows in [`explain`](crate::Cluster::explain), and tells the override from others.
        /// If several give one setting, the first wins.
        pub fn for_requests(
            mut self,
            name: &str,
            test: impl Fn(&Req) -> bool + Send + Sync + 'static,
            policy: $crate::CallPolicy<Req>,
        ) -> Self {
            let test = $crate::tagged::Tagged::new(std::sync::Arc::new(test) as _);
            self.rules().add_request_override(name, test, policy);
            self
        }

        /// Adds a router after the others. Each sees the providers that those before it kept.
        pub fn route(mut self, router: impl $crate::route::Router<Req> + 'static) -> Self {
            let router = $crate::tagged::Tagged::new(std::sync::Arc::new(router) as _);
            self.rules().cluster.routes.items.push(router);
            self
        }

        /// Removes every router given so far, in lower layers too. Follow it with
        /// [`route`](Self::route) to replace them.
        pub fn no_routes(mut self) -> Self {
            self.rules().cluster.routes.clear();
            self
        }

        /// Adds a key for [`Keyed`](crate::limit::Keyed) limits to count by.
        pub fn limit_key(
            mut self,
            key: impl Fn(&Req) -> $crate::Key<'_> + Send + Sync + 'static,
        ) -> Self {
            let key = $crate::tagged::Tagged::new(std::sync::Arc::new(key) as _);
            self.rules().cluster.limit_key.items.push(key);
            self
        }

        /// How many calls may wait for the same provider, route or key. The default is 10,000.
        /// Four times as many may wait in all.
        pub fn max_waiting(mut self, max_waiting: usize) -> Self {
            self.rules().cluster.max_waiting = Some(max_waiting);
            self
        }

        /// When to eject a provider that fails more than the others, or `None` for never. Only the
        /// default strategy then avoids one.
        /// The default is [`Breaker::new`](crate::health::Breaker::new).
        pub fn breaker(mut self, breaker: impl Into<Option<$crate::health::Breaker>>) -> Self {
            self.rules().cluster.breaker = Some(breaker.into());
            self
        }

        /// The share of the fleet that may be ejected at once, rounded down. The default is 0.5.
        /// Outliers past it are avoided instead. At 1, each breaker acts by itself: providers that all
        /// fail alike are all ejected, and calls then fail at once.
        pub fn max_ejected(mut self, share: f64) -> Self {
            self.rules().cluster.max_ejected = Some(share);
            self
        }

        /// Has a provider that joins or recovers earn its share over this period (slow start).
        /// The default is `None`; set it if your servers are slow while their caches are cold.
        pub fn warm_up(mut self, period: impl Into<Option<std::time::Duration>>) -> Self {
            self.rules().cluster.warm_up = Some(period.into());
            self
        }

        /// When a change removes every provider, goes on using them for this long, in case the
        /// registry was wrong. The default is zero.
        pub fn keep_last_list(mut self, grace: std::time::Duration) -> Self {
            self.rules().cluster.keep_last_list = Some(grace);
            self
        }
    };
}
pub(crate) use rule_setters;
