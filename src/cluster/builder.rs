//! A cluster's first settings, and the ways to give it providers.

use std::fmt::{self, Display};
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tower::discover::Discover;

use super::check::{Check, Direct};
use super::completion::{Completion, OnResponse};
use super::hooks::{Attempt, Hooks};
use super::service::Cluster;
use super::state::{ClusterState, QueuedCall, RefusalCache};
use crate::discovery::{
    Change, Edit, Reconciler, Resolver, Source, follow_discover, follow_resolver,
};
use crate::error::{ConfigError, ensure, ensure_span};
use crate::health::ClassifierSettings;
use crate::policy::{CallPolicy, Layers, Rules, call_setters, rule_setters};
use crate::provider::connection::{ConnectionSettings, NEEDS_TRANSPORT};
use crate::provider::{Description, DownReason, FleetContext, Metering, ProviderService};
use crate::random::Random;
use crate::report::{CallReport, Outcome};
use crate::time::Clock;
use crate::verdict::Verdict;

/// The settings of a [`Cluster`]. Finish with [`list`](Self::list), [`resolve`](Self::resolve) or
/// [`discover`](Self::discover), inside a tokio runtime; a bad setting is an error there.
#[must_use]
pub struct Builder<S: ProviderService<Req>, Req, C = OnResponse> {
    settings: Settings<S, Req>,
    completion: C,
}

struct Settings<S: ProviderService<Req>, Req> {
    layers: Layers<Req>,
    hooks: Hooks<S, Req>,
    classifier: ClassifierSettings<S::Response, S::Error>,
    checks: Vec<Check<S, Req>>,
    metering: Metering,
    clock: Clock,
    seed: Option<u64>,
    first_list_wait: Duration,
    /// From a file, until a transport takes it.
    connection: Option<Arc<ConnectionSettings>>,
}

impl<S: ProviderService<Req> + 'static, Req: Send + 'static> Builder<S, Req> {
    pub(super) fn new() -> Self {
        let settings = Settings {
            layers: Layers::default(),
            hooks: Hooks {
                edits: Vec::new(),
                timeouts: Vec::new(),
                deadlines: Vec::new(),
                upload: None,
            },
            classifier: ClassifierSettings::new(),
            checks: Vec::new(),
            metering: Metering::default(),
            clock: Clock::default(),
            seed: None,
            first_list_wait: Duration::ZERO,
            connection: None,
        };
        Self {
            settings,
            completion: OnResponse,
        }
    }
}

/// # The policy
/// A file or a [`Handle`](crate::Handle) can change any of these while the cluster runs.
impl<S: ProviderService<Req> + 'static, Req: Send + 'static, C> Builder<S, Req, C> {
    call_setters!();
    rule_setters!();

    pub(crate) fn layers(&mut self) -> &mut Layers<Req> {
        &mut self.settings.layers
    }

    #[cfg(any(feature = "config", feature = "http"))]
    pub(crate) fn connection(&mut self) -> &mut Option<Arc<ConnectionSettings>> {
        &mut self.settings.connection
    }

    pub(crate) fn rules(&mut self) -> &mut Rules<Req> {
        self.layers().builder.rules()
    }

    pub(crate) fn call_policy(&mut self) -> &mut CallPolicy<Req> {
        self.rules().call_policy()
    }
}

/// # Hooks
impl<S: ProviderService<Req> + 'static, Req: Send + 'static, C> Builder<S, Req, C> {
    /// Lets a request bring its own timeout. Of several, and [`timeout`](Self::timeout), the
    /// shortest holds. To give one call more time, use [`CallOptions`](crate::CallOptions).
    pub fn timeout_of(
        mut self,
        timeout: impl Fn(&Req) -> Option<Duration> + Send + Sync + 'static,
    ) -> Self {
        self.settings.hooks.timeouts.push(Box::new(timeout));
        self
    }

    /// The same for the [`deadline`](Self::deadline). The gRPC client reads `grpc-timeout` so.
    pub fn deadline_of(
        mut self,
        deadline: impl Fn(&Req) -> Option<Duration> + Send + Sync + 'static,
    ) -> Self {
        self.settings.hooks.deadlines.push(Box::new(deadline));
        self
    }

    /// Keeps the time that attempts wait for their callers' uploads from counting against providers.
    #[cfg(feature = "http")]
    pub(crate) fn upload_of(mut self, upload: super::hooks::UploadFn<S::Future>) -> Self {
        self.settings.hooks.upload = Some(upload);
        self
    }

    /// Has calls wait this long after the build for the first providers, whatever their `max_wait`.
    #[cfg(feature = "http")]
    pub(crate) fn first_list_wait(mut self, wait: Duration) -> Self {
        self.settings.first_list_wait = wait;
        self
    }

    /// Adds an edit that is made to each attempt just before it is sent.
    pub fn edit_attempt(
        mut self,
        edit: impl Fn(&mut Req, &Attempt<'_>) + Send + Sync + 'static,
    ) -> Self {
        self.settings.hooks.edits.push(Box::new(edit));
        self
    }

    /// Judges each result, with an [`Outcome`] or a [`Verdict`]. By default `Ok` is a success and `Err`
    /// is the provider's fault, and the HTTP and gRPC clients go by the status.
    pub fn classify<V: Into<Verdict>>(
        mut self,
        classify: impl Fn(&Result<S::Response, S::Error>) -> V + Send + Sync + 'static,
    ) -> Self {
        self.settings.classifier.set(classify);
        self
    }

    /// Extends the classifier: `revise` is given each result and the outcome so far, and has the last word.
    pub fn reclassify<V: Into<Verdict>>(
        mut self,
        revise: impl Fn(&Result<S::Response, S::Error>, Outcome) -> V + Send + Sync + 'static,
    ) -> Self {
        self.settings.classifier.push(revise);
        self
    }

    /// The classifier that comes before the user's.
    #[cfg(feature = "http")]
    pub(crate) fn classify_first(
        mut self,
        classify: fn(&Result<S::Response, S::Error>) -> Verdict,
    ) -> Self {
        self.settings.classifier.built_in = Some(classify);
        self
    }

    /// Gives `observe` the provider's name and the report of every attempt, as it ends.
    pub fn on_report(
        mut self,
        observe: impl Fn(&str, &CallReport) + Send + Sync + 'static,
    ) -> Self {
        self.settings.metering.observers.push(Arc::new(observe));
        self
    }

    /// Runs `check` on each provider at this interval. One that twice gives `false`, or no answer
    /// within the interval, is down until it gives `true`. If it is called again, both must pass.
    pub fn check_every<F>(
        mut self,
        every: Duration,
        check: impl Fn(Direct<S, Req>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = bool> + Send + 'static,
    {
        let ask = Box::new(move |provider| check(provider).boxed());
        self.settings.checks.push(Check { every, ask });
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
        self.settings.metering.cluster = Some(name.into());
        self
    }

    /// Keeps latency percentiles for the [status](crate::ProviderStatus::latency), at a lock for
    /// each call and some 15 KiB for each provider.
    #[cfg(feature = "histogram")]
    pub fn percentiles(mut self) -> Self {
        self.settings.metering.percentiles = true;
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
        let providers = providers
            .into_iter()
            .map(|(d, service)| (d.into(), service));
        self.build(Edit::replace_all(providers), None)
    }

    /// Builds a cluster that follows `resolver`, with `connect` making each provider's service.
    pub fn resolve(
        self,
        resolver: impl Resolver<Req>,
        connect: impl Fn(&Description) -> S + Send + Sync + 'static,
    ) -> Result<Cluster<S, Req, C>, ConfigError> {
        let source = follow_resolver(resolver, Arc::new(move |provider| Ok(connect(provider))));
        self.build(Vec::new(), Some(source))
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
        let source = follow_discover(discover, move |key, service| {
            let provider = describe(key, &service);
            (Arc::clone(&provider.name), Edit::insert(provider, service))
        });
        self.build(Vec::new(), Some(source))
    }

    /// Builds a cluster of the providers that `first` adds, which then follows `source`.
    pub(crate) fn build(
        self,
        first: Vec<Edit<S>>,
        source: Option<Source<S, Req>>,
    ) -> Result<Cluster<S, Req, C>, ConfigError> {
        let (settings, completion) = (self.settings, self.completion);
        let runtime = tokio::runtime::Handle::try_current()
            .map_err(|_| ConfigError::new("a cluster must be built inside a tokio runtime"))?;
        ensure!(
            settings.checks.len() <= DownReason::MAX_CHECKS,
            "a cluster can have at most {} checks",
            DownReason::MAX_CHECKS
        );
        ensure!(settings.connection.is_none(), "{NEEDS_TRANSPORT}");
        for check in &settings.checks {
            ensure_span("the interval of checks", check.every)?;
        }
        let context = FleetContext::new(settings.clock, settings.metering);
        if !settings.first_list_wait.is_zero() {
            context.set_first_list_by(context.clock.now() + settings.first_list_wait);
        }
        let (snapshot, commands) = Reconciler::start(
            &context,
            settings.layers,
            Change::from_source(first),
            source,
        )?;
        for (number, check) in settings.checks.into_iter().enumerate() {
            runtime.spawn(check.run(number, Arc::downgrade(&snapshot)));
        }
        let state = Arc::new(ClusterState {
            snapshot,
            context,
            random: Random::new(settings.seed),
            hooks: settings.hooks,
            classifier: settings.classifier.build(),
            refusals: RefusalCache::new(),
            commands,
            runtime,
            enqueue: QueuedCall::enqueue,
        });
        Ok(Cluster { state, completion })
    }
}

impl<S: ProviderService<Req> + 'static, Req: Send + 'static, C> fmt::Debug for Builder<S, Req, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").finish_non_exhaustive()
    }
}
