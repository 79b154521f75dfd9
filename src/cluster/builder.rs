//! A cluster's settings.

use std::fmt::{self, Display};
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::mpsc;
use tower::discover::Discover;

use super::check::{Check, Direct};
use super::completion::{Completion, OnResponse};
use super::failover::{Attempt, Failover};
use super::service::Cluster;
use super::shared::{Hooks, Shared, Timeouts};
use crate::balance::{LatencyAware, LoadBalance};
use crate::directory::{Directory, ProviderService, Roster, Source, Update};
use crate::error::{ConfigError, ensure, ensure_span};
use crate::health::{Breaker, Classifier, Outcome};
use crate::key::Key;
use crate::limit::line::{Bounds, Line};
use crate::limit::{DemandReader, Quota};
use crate::provider::{Care, Description, Ward};
use crate::random::Random;
use crate::route::Router;
use crate::time::Clock;

/// Updates that can be on their way to the background task before a handle has to wait.
const COMMAND_QUEUE: usize = 256;

/// The settings of a [`Cluster`]. Finish with [`list`](Self::list) or [`discover`](Self::discover),
/// inside a tokio runtime; a bad setting is an error there.
#[must_use]
pub struct Builder<S: ProviderService<Req>, Req, C = OnResponse> {
    settings: Settings<S, Req>,
    completion: C,
}

struct Settings<S: ProviderService<Req>, Req> {
    initial: Update<S, Req>,
    bounds: Bounds,
    hooks: Hooks<S, Req>,
    timeouts: Timeouts<Req>,
    failover: Option<Failover<Req>>,
    care: Care,
    check: Option<Check<S, Req>>,
    warm_up: Option<Duration>,
    grace: Duration,
    clock: Clock,
    seed: Option<u64>,
}

impl<S: ProviderService<Req> + 'static, Req: Send + 'static> Builder<S, Req> {
    pub(super) fn new() -> Self {
        let settings = Settings {
            initial: Update::new(),
            bounds: Bounds::default(),
            hooks: Hooks {
                demand: DemandReader::default(),
                classifier: Classifier::default(),
                edits: Vec::new(),
            },
            timeouts: Timeouts {
                call: None,
                attempt: None,
                of_request: None,
            },
            failover: None,
            care: Care::default(),
            check: None,
            warm_up: None,
            grace: Duration::ZERO,
            clock: Clock::default(),
            seed: None,
        };
        Self {
            settings,
            completion: OnResponse,
        }
    }
}

/// # Routing and balancing
impl<S: ProviderService<Req> + 'static, Req: Send + 'static, C> Builder<S, Req, C> {
    /// Adds a router. Each sees the providers that those before it kept.
    pub fn route(self, router: impl Router<Req> + 'static) -> Self {
        self.update(|update| update.route(router))
    }

    /// The strategy. The default is [`LatencyAware`].
    pub fn balance(self, strategy: impl LoadBalance<Req> + 'static) -> Self {
        self.update(|update| update.balance(strategy))
    }

    /// Has a provider that joins or recovers earn its share over this period. Off by default.
    pub fn warm_up(mut self, period: Duration) -> Self {
        self.settings.warm_up = Some(period);
        self
    }

    /// When a change removes every provider, goes on using them for this long, in case the
    /// registry was wrong. Off by default.
    pub fn keep_last_list(mut self, grace: Duration) -> Self {
        self.settings.grace = grace;
        self
    }

    pub(crate) fn update(mut self, change: impl FnOnce(Update<S, Req>) -> Update<S, Req>) -> Self {
        self.settings.initial = change(self.settings.initial);
        self
    }
}

#[cfg(feature = "config")]
impl<S: ProviderService<Req>, Req, C> Builder<S, Req, C> {
    pub(crate) fn take_failover(&mut self) -> Option<Failover<Req>> {
        self.settings.failover.take()
    }

    /// A setter that has been called, of those whose work a configuration replaces.
    pub(crate) fn live_setting(&self) -> Option<&'static str> {
        let initial = &self.settings.initial;
        let settings = [
            ("balance", initial.balance.is_some()),
            ("route", !initial.routers.is_empty()),
            ("limit_each", initial.limit_each.is_some()),
            ("limit_all", initial.limit_all.is_some()),
        ];
        settings
            .into_iter()
            .find_map(|(setter, is_set)| is_set.then_some(setter))
    }

    pub(crate) fn has_limit_keys(&self) -> bool {
        !self.settings.hooks.demand.keys.is_empty()
    }
}

#[cfg(feature = "http")]
impl<S: ProviderService<Req>, Req, C> Builder<S, Req, C> {
    pub(crate) fn or_failover(mut self, default: impl FnOnce() -> Failover<Req>) -> Self {
        self.settings.failover.get_or_insert_with(default);
        self
    }

    pub(crate) fn or_classify(
        mut self,
        default: impl Fn(&Result<S::Response, S::Error>) -> Outcome + Send + Sync + 'static,
    ) -> Self {
        if self.settings.hooks.classifier.is_default() {
            self.settings.hooks.classifier = Classifier::new(default);
        }
        self
    }
}

/// # Limits
impl<S: ProviderService<Req> + 'static, Req: Send + 'static, C> Builder<S, Req, C> {
    /// A limit for each provider that has no [quota of its own](Description::quota). A provider
    /// without a token is passed over, so a call waits only when no eligible provider has one.
    /// If it is called again, both limits apply.
    pub fn limit_each(self, quota: impl Quota) -> Self {
        self.update(|update| update.limit_each(quota))
    }

    /// A limit for the whole cluster. It and a provider's limit are taken all or nothing.
    /// If it is called again, both limits apply.
    pub fn limit_all(self, quota: impl Quota) -> Self {
        self.update(|update| update.limit_all(quota))
    }

    /// Adds a key for [`Keyed`](crate::limit::Keyed) limits to count by.
    pub fn limit_key(mut self, key: impl Fn(&Req) -> Key<'_> + Send + Sync + 'static) -> Self {
        self.settings.hooks.demand.keys.push(Arc::new(key));
        self
    }

    /// How many permits a request takes. The default is 1.
    pub fn cost(mut self, cost: impl Fn(&Req) -> u32 + Send + Sync + 'static) -> Self {
        self.settings.hooks.demand.cost = Some(Arc::new(cost));
        self
    }

    /// Ranks requests: higher ones go first, and push the lowest out of a full line.
    pub fn priority(mut self, priority: impl Fn(&Req) -> u8 + Send + Sync + 'static) -> Self {
        self.settings.hooks.demand.priority = Some(Arc::new(priority));
        self
    }

    /// The longest wait for a token or a ready provider. The default is 500 ms; zero refuses at once.
    pub fn max_wait(mut self, max_wait: Duration) -> Self {
        self.settings.bounds.max_wait = max_wait;
        self
    }

    /// How many calls may wait for the same provider, route or key. The default is 10,000.
    /// Four times as many may wait in all.
    pub fn max_waiting(mut self, max_waiting: usize) -> Self {
        self.settings.bounds.max_waiting = max_waiting;
        self
    }
}

/// # Faults
impl<S: ProviderService<Req> + 'static, Req: Send + 'static, C> Builder<S, Req, C> {
    /// The time for a whole call, with its waits and all of its attempts. There is none by default,
    /// because streams and long calls are legitimate.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeouts.call = Some(timeout);
        self
    }

    /// The time for each attempt, from when it is sent. There is none by default.
    pub fn attempt_timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeouts.attempt = Some(timeout);
        self
    }

    /// Lets a request bring its own timeout. Of several, and [`timeout`](Self::timeout), the shortest holds.
    pub fn timeout_of(
        mut self,
        timeout: impl Fn(&Req) -> Option<Duration> + Send + Sync + 'static,
    ) -> Self {
        let earlier = self.settings.timeouts.of_request.take();
        let shortest = move |request: &Req| {
            timeout(request)
                .into_iter()
                .chain(earlier.as_ref().and_then(|of| of(request)))
                .min()
        };
        self.settings.timeouts.of_request = Some(Arc::new(shortest));
        self
    }

    /// Allows retries, hedges or forks. Without this, a call has one attempt: it fails fast.
    pub fn failover(mut self, failover: Failover<Req>) -> Self {
        self.settings.failover = Some(failover);
        self
    }

    /// Adds an edit that is made to each attempt just before it is sent.
    pub fn edit_attempt(
        mut self,
        edit: impl Fn(&mut Req, &Attempt<'_>) + Send + Sync + 'static,
    ) -> Self {
        self.settings.hooks.edits.push(Arc::new(edit));
        self
    }

    /// Judges each result, for latency, health and retries alike. By default `Ok` is a success and
    /// `Err` is the provider's fault.
    pub fn classify(
        mut self,
        classify: impl Fn(&Result<S::Response, S::Error>) -> Outcome + Send + Sync + 'static,
    ) -> Self {
        self.settings.hooks.classifier = Classifier::new(classify);
        self
    }

    /// When to eject a provider, or `None` for never. The default is [`Breaker::new`].
    pub fn breaker(mut self, breaker: impl Into<Option<Breaker>>) -> Self {
        self.settings.care.breaker = breaker.into();
        self
    }

    /// The share of the fleet that may be ejected at once, rounded down. The default is 0.5.
    /// Below 1, a call that has only ejected providers left goes to one of them.
    pub fn max_ejected(mut self, share: f64) -> Self {
        self.settings.care.max_ejected = share;
        self
    }

    /// Runs `check` on each provider at this interval. One that twice gives `false`, or no answer
    /// within the interval, is down until it gives `true`.
    pub fn check_every<F>(
        mut self,
        every: Duration,
        check: impl Fn(Direct<S, Req>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = bool> + Send + 'static,
    {
        let ask = Box::new(move |provider| check(provider).boxed());
        self.settings.check = Some(Check { every, ask });
        self
    }

    /// Decides when a call is over, for responses that stream.
    pub fn completion<D: Completion<S::Response>>(self, completion: D) -> Builder<S, Req, D> {
        Builder {
            settings: self.settings,
            completion,
        }
    }
}

/// # Building
impl<S: ProviderService<Req> + 'static, Req: Send + 'static, C> Builder<S, Req, C> {
    /// Reports to the `metrics` facade, with `name` as the label `cluster`. Install the recorder first.
    #[cfg(feature = "metrics")]
    pub fn metrics(mut self, name: impl Into<String>) -> Self {
        self.settings.care.metering.cluster = Some(name.into());
        self
    }

    /// Keeps latency percentiles for the [status](crate::ProviderStatus::latency), at a lock for
    /// each call and some 15 KiB for each provider.
    #[cfg(feature = "histogram")]
    pub fn percentiles(mut self) -> Self {
        self.settings.care.metering.percentiles = true;
        self
    }

    /// The clock. The default is tokio's.
    pub fn clock(mut self, clock: Clock) -> Self {
        self.settings.clock = clock;
        self
    }

    /// Makes every random choice repeat from run to run, at the cost of a lock that all calls share.
    pub fn seed(mut self, seed: u64) -> Self {
        self.settings.seed = Some(seed);
        self
    }

    /// Builds a cluster of these providers, each a name or a [`Description`] with its service.
    /// The list may be empty, and [`Cluster::handle`] changes it later.
    pub fn list<D: Into<Description>>(
        self,
        providers: impl IntoIterator<Item = (D, S)>,
    ) -> Result<Cluster<S, Req, C>, ConfigError> {
        self.update(|update| update.replace(providers)).build(None)
    }

    /// Builds a cluster that follows `discover`. Each provider is named by its key's text.
    pub fn discover<D>(self, discover: D) -> Result<Cluster<S, Req, C>, ConfigError>
    where
        D: Discover<Service = S, Key: Display + Hash + Send, Error: Display> + Send + 'static,
    {
        self.discover_with(discover, |key, _| key.to_string().into())
    }

    /// Builds a cluster that follows `discover`, with `describe` giving each provider's name,
    /// weight and other facts.
    pub fn discover_with<D>(
        self,
        discover: D,
        mut describe: impl FnMut(&D::Key, &S) -> Description + Send + 'static,
    ) -> Result<Cluster<S, Req, C>, ConfigError>
    where
        D: Discover<Service = S, Key: Hash + Send, Error: Display> + Send + 'static,
    {
        self.build(Some(Source::new(discover, move |key, service| {
            Ok((describe(key, &service), service))
        })))
    }

    pub(crate) fn build(
        self,
        source: Option<Source<S>>,
    ) -> Result<Cluster<S, Req, C>, ConfigError> {
        let Self {
            mut settings,
            completion,
        } = self;
        settings.validate()?;
        settings
            .initial
            .balance
            .get_or_insert_with(|| Arc::new(LatencyAware::new()));
        let Settings {
            timeouts,
            care,
            clock,
            ..
        } = settings;
        let runtime = tokio::runtime::Handle::try_current()
            .map_err(|_| ConfigError::new("a cluster must be built inside a tokio runtime"))?;
        let repeater = settings.failover.map(Failover::start).transpose()?;
        let line = Line::new(settings.bounds.validate()?);
        let ward = Arc::new(Ward::new(clock.clone(), care, line.waker()));
        let (wake, woken) = mpsc::unbounded_channel();
        let limit_keys = settings.hooks.demand.keys.len();
        let roster = Roster::new(Arc::clone(&ward), settings.warm_up, limit_keys, wake);
        let directory = Directory::open(roster, settings.initial, source, settings.grace)?;
        let board = Arc::clone(&directory.board);
        let (commands, inbox) = mpsc::channel(COMMAND_QUEUE);
        runtime.spawn(directory.run(inbox, woken));
        if let Some(check) = settings.check {
            runtime.spawn(check.run(Arc::downgrade(&board)));
        }
        let has_timeout =
            timeouts.call.or(timeouts.attempt).is_some() || timeouts.of_request.is_some();
        let shared = Arc::new(Shared {
            board,
            clock,
            random: Random::new(settings.seed),
            line,
            hooks: settings.hooks,
            supervised: has_timeout || repeater.is_some(),
            ward,
            timeouts,
            repeater,
            commands,
            runtime,
        });
        Ok(Cluster { shared, completion })
    }
}

impl<S: ProviderService<Req> + 'static, Req: Send + 'static> Settings<S, Req> {
    fn validate(&self) -> Result<(), ConfigError> {
        let Timeouts { call, attempt, .. } = self.timeouts;
        let spans = [
            ("timeout", call),
            ("attempt_timeout", attempt),
            ("warm_up", self.warm_up),
            (
                "keep_last_list",
                Some(self.grace).filter(|grace| !grace.is_zero()),
            ),
            (
                "the interval of checks",
                self.check.as_ref().map(|check| check.every),
            ),
        ];
        for (setting, span) in spans {
            span.map_or(Ok(()), |span| ensure_span(setting, span))?;
        }
        if let Some((call, attempt)) = call.zip(attempt) {
            ensure!(
                attempt <= call,
                "attempt_timeout ({attempt:?}) is longer than the whole call's timeout ({call:?})"
            );
        }

        self.care.validate()
    }
}

impl<S: ProviderService<Req> + 'static, Req: Send + 'static, C> fmt::Debug for Builder<S, Req, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").finish_non_exhaustive()
    }
}
