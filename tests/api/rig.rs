//! Scripted providers, and shorthand for calling them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures_util::future::{BoxFuture, join_all};
use proptest::test_runner::{Config, RngSeed};
use tokio::time::{Instant, sleep};
use tower::{Service, ServiceExt};
use tower_cluster::balance::{
    ConsistentHash, LatencyAware, LeastActive, RingLayout, RoundRobin, WeightedRandom,
};
use tower_cluster::route::Invocation;
use tower_cluster::{Description, Outcome, ProviderStatus, Verdict};

pub type Cluster = tower_cluster::Cluster<Link, Job>;
pub type Builder = tower_cluster::Builder<Link, Job>;
pub type Error = tower_cluster::Error<Fault>;
pub type Reply = Result<String, Error>;

pub const NO_PROVIDER: Error = Error::NoProvider { cause: None };

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

#[derive(Clone, Debug, Default)]
pub struct Job {
    pub id: u64,
    pub key: Option<String>,
    pub safe: bool,
    pub priority: u8,
    pub extra_cost: u32,
    /// What it meets at once on any provider.
    pub poison: Option<Fault>,
    pub method: &'static str,
    pub attachments: Vec<(&'static str, String)>,
}

/// A job's key serves as its first argument.
impl Invocation for Job {
    fn method(&self) -> &str {
        self.method.rsplit('/').next().unwrap()
    }

    fn full_name(&self) -> &str {
        self.method
    }

    fn argument(&self, index: usize) -> Option<std::borrow::Cow<'_, str>> {
        self.key.as_deref().filter(|_| index == 0).map(Into::into)
    }

    fn attachment(&self, key: &str) -> Option<&str> {
        self.attachments
            .iter()
            .find(|(name, _)| *name == key)
            .map(|(_, value)| value.as_str())
    }
}

pub fn calling(method: &'static str) -> Job {
    Job { method, ..job() }
}

pub fn with(key: &'static str, value: impl ToString) -> Job {
    Job {
        attachments: vec![(key, value.to_string())],
        ..job()
    }
}

pub fn job() -> Job {
    Job::default()
}

pub fn keyed(key: impl ToString) -> Job {
    Job {
        key: Some(key.to_string()),
        ..job()
    }
}

pub fn safe() -> Job {
    Job {
        safe: true,
        ..job()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Broken,
    Refused,
    BadRequest,
    Full,
    Shed,
    /// It is full, and asks for a pause of this many milliseconds.
    ComeBackIn(u64),
}

impl std::fmt::Display for Fault {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{self:?}")
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    #[default]
    Healthy,
    Failing(Fault),
    NotReady,
    ReadinessFails,
    PanicsInCall,
    PanicsInFuture,
}

/// The far end of a provider: a test scripts it, and reads what reached it.
#[derive(Clone)]
pub struct Node {
    pub name: String,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
pub struct State {
    pub mode: Mode,
    pub latency: Duration,
    pub calls: Vec<(Instant, Job)>,
    pub links: usize,
    waker: Option<Waker>,
    /// Each call's future holds a clone.
    open: Arc<()>,
}

impl Node {
    pub fn new(name: impl ToString) -> Self {
        Self {
            name: name.to_string(),
            state: Arc::default(),
        }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn set(&self, mode: Mode) -> &Self {
        self.state().mode = mode;
        let waker = self.state().waker.take();
        waker.into_iter().for_each(Waker::wake);
        self
    }

    pub fn takes(&self, latency: Duration) -> &Self {
        self.state().latency = latency;
        self
    }

    pub fn calls(&self) -> usize {
        self.state().calls.len()
    }

    pub fn open_calls(&self) -> usize {
        Arc::strong_count(&self.state().open) - 1
    }

    pub fn link(&self) -> Link {
        self.state().links += 1;
        Link {
            node: self.clone(),
            ready: false,
        }
    }

    pub fn entry(&self) -> (Description, Link) {
        self.weighing(100)
    }

    pub fn weighing(&self, weight: u32) -> (Description, Link) {
        self.described(|description| description.weight(weight))
    }

    pub fn described(
        &self,
        describe: impl FnOnce(Description) -> Description,
    ) -> (Description, Link) {
        (describe(Description::new(&self.name)), self.link())
    }
}

/// Nodes named `a`, `b`, `c` and so on.
pub fn nodes<const N: usize>() -> [Node; N] {
    std::array::from_fn(|index| Node::new(char::from(b'a' + index as u8)))
}

pub fn entries(nodes: &[Node]) -> Vec<(Description, Link)> {
    nodes.iter().map(Node::entry).collect()
}

/// A node's service. It is not `Clone`, and it holds the cluster to tower's contract.
pub struct Link {
    node: Node,
    ready: bool,
}

impl Service<Job> for Link {
    type Response = String;
    type Error = Fault;
    type Future = BoxFuture<'static, Result<String, Fault>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        let mut state = self.node.state();
        match state.mode {
            Mode::ReadinessFails => Poll::Ready(Err(Fault::Broken)),
            Mode::NotReady => {
                state.waker = Some(cx.waker().clone());
                Poll::Pending
            }
            _ => {
                self.ready = true;
                Poll::Ready(Ok(()))
            }
        }
    }

    fn call(&mut self, job: Job) -> Self::Future {
        if !std::mem::take(&mut self.ready) {
            // A panic would be contained, and could pass for a scripted one.
            eprintln!(
                "{} was called without having reported ready",
                self.node.name
            );
            std::process::abort();
        }
        let mut state = self.node.state();
        let (mode, latency) = (job.poison).map_or((state.mode, state.latency), |fault| {
            (Mode::Failing(fault), ms(0))
        });
        let name = self.node.name.clone();
        state.calls.push((Instant::now(), job));
        let open = Arc::clone(&state.open);
        drop(state);
        if mode == Mode::PanicsInCall {
            quiet_panic();
        }
        let done = Instant::now() + latency;
        Box::pin(async move {
            let _open = open;
            if !latency.is_zero() {
                tokio::time::sleep_until(done).await;
            }
            match mode {
                Mode::Failing(fault) => Err(fault),
                Mode::PanicsInFuture => quiet_panic(),
                _ => Ok(name),
            }
        })
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.node.state().links -= 1;
    }
}

pub fn quiet_panic() -> ! {
    std::panic::resume_unwind(Box::new("scripted"))
}

/// A seeded builder that knows what the jobs' fields and the faults mean.
pub fn builder() -> Builder {
    Cluster::builder()
        .seed(7)
        .limit_key(|job| job.key.as_ref().into())
        .priority(|job| job.priority)
        .cost(|job| 1 + job.extra_cost)
        .classify(|result| match result {
            Ok(_) => Outcome::Success.into(),
            Err(Fault::Broken) => Outcome::ProviderFault.into(),
            Err(Fault::Refused) => Outcome::NeverSent.into(),
            Err(Fault::BadRequest) => Verdict::from(Outcome::CallerFault).status(400),
            Err(Fault::Full) => Outcome::Refused.into(),
            Err(Fault::Shed) => Outcome::Shed.into(),
            Err(Fault::ComeBackIn(millis)) => {
                Verdict::from(Outcome::Refused).retry_after(ms(*millis))
            }
        })
}

pub fn by_key() -> ConsistentHash<Job> {
    ConsistentHash::new(|job: &Job| job.key.as_ref().into())
}

/// A builder for each strategy. The first five give way to a provider with room.
pub fn strategies() -> Vec<(&'static str, Builder)> {
    vec![
        ("random", builder().balance(WeightedRandom::new())),
        ("least-active", builder().balance(LeastActive::new())),
        (
            "two-choices",
            builder().balance(LeastActive::power_of_two()),
        ),
        ("round-robin", builder().balance(RoundRobin::new())),
        ("default", builder()),
        (
            "shortest-response",
            builder().balance(LatencyAware::shortest_response()),
        ),
        ("spilling-hash", builder().balance(by_key().spill())),
        ("hash", builder().balance(by_key())),
        (
            "textbook-hash",
            builder().balance(by_key().layout(RingLayout::new().probes(1))),
        ),
    ]
}

/// How many of [`strategies`] pass over a busy provider.
pub const SPILLING: usize = 7;

/// Makes the call now, whenever the future is polled.
pub fn call(cluster: &Cluster, job: Job) -> tower_cluster::ResponseFuture<Link, Job> {
    cluster.send(job)
}

/// How many replies each provider gave; errors count under their `Debug` text.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Tally(BTreeMap<String, usize>);

impl Tally {
    pub fn of(&self, name: &str) -> usize {
        self.0.get(name).copied().unwrap_or(0)
    }
}

impl FromIterator<Reply> for Tally {
    fn from_iter<I: IntoIterator<Item = Reply>>(replies: I) -> Self {
        let mut tally = Self::default();
        for reply in replies {
            let error = |error| format!("{error:?}").split(' ').next().unwrap().to_owned();
            *tally.0.entry(reply.unwrap_or_else(error)).or_default() += 1;
        }
        tally
    }
}

pub async fn replies(cluster: &Cluster, jobs: impl IntoIterator<Item = Job>) -> Vec<Reply> {
    let mut replies = Vec::new();
    for job in jobs {
        replies.push(cluster.clone().oneshot(job).await);
    }
    replies
}

/// Makes `count` calls one after another, each with a key of its own.
pub async fn in_turn(cluster: &Cluster, count: usize) -> Tally {
    replies(cluster, (0..count).map(keyed))
        .await
        .into_iter()
        .collect()
}

/// Has `callers` make `count` calls between them, each starting one when its last has ended.
pub async fn closed_loop(cluster: &Cluster, callers: usize, count: usize) -> Tally {
    let left = &std::cell::Cell::new(count);
    let jobs = || {
        std::iter::from_fn(|| {
            left.get()
                .checked_sub(1)
                .map(|rest| keyed(left.replace(rest)))
        })
    };
    join_all((0..callers).map(|_| replies(cluster, jobs())))
        .await
        .into_iter()
        .flatten()
        .collect()
}

/// Starts a call every `gap`, whatever became of the others.
pub async fn open_loop(
    cluster: &Cluster,
    gap: Duration,
    jobs: impl IntoIterator<Item = Job>,
) -> Vec<Reply> {
    let mut calls = Vec::new();
    for job in jobs {
        calls.push(tokio::spawn(call(cluster, job)));
        sleep(gap).await;
    }
    let mut replies = Vec::new();
    for call in calls {
        replies.push(call.await.unwrap());
    }
    replies
}

pub async fn repeated(cluster: &Cluster, job: Job, count: usize) -> Tally {
    replies(cluster, vec![job; count])
        .await
        .into_iter()
        .collect()
}

pub async fn paced(cluster: &Cluster, gap: Duration, count: usize) -> Tally {
    open_loop(cluster, gap, (0..count).map(keyed))
        .await
        .into_iter()
        .collect()
}

pub async fn timed<T>(work: impl Future<Output = T>) -> (T, Duration) {
    let start = Instant::now();
    (work.await, start.elapsed())
}

pub fn status(cluster: &Cluster, name: &str) -> ProviderStatus {
    cluster.status().provider(name).unwrap().clone()
}

/// Breaks `node`, and makes calls until the cluster has ejected it.
pub async fn eject(cluster: &Cluster, node: &Node) {
    node.set(Mode::Failing(Fault::Broken));
    for key in 0..100 {
        call(cluster, keyed(key)).await.ok();
        if status(cluster, &node.name).state == tower_cluster::ProviderState::Ejected {
            return;
        }
    }
    panic!("{} was not ejected", node.name);
}

pub async fn set_down(cluster: &Cluster, name: &str) {
    let update = tower_cluster::Update::new().set_down(name, true);
    cluster.handle().apply(update).await.unwrap();
}

pub fn in_flight(cluster: &Cluster) -> usize {
    cluster
        .status()
        .providers
        .iter()
        .map(|provider| provider.in_flight)
        .sum()
}

pub fn on_paused_time<T>(test: impl Future<Output = T>) -> T {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap()
        .block_on(test)
}

/// Seeded property tests. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` search further.
pub fn cases(count: u32) -> Config {
    let config = Config {
        cases: count,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..Config::default()
    };
    proptest::test_runner::contextualize_config(config)
}

/// The most events in any half-open span of `length`; `times` are in order.
pub fn peak(times: &[Duration], length: Duration) -> usize {
    let in_span = |(index, start): (usize, &Duration)| {
        times[index..].partition_point(|time| *time < *start + length)
    };
    times.iter().enumerate().map(in_span).max().unwrap_or(0)
}

/// Checks that no span holds more than `burst + rate × t` of the costs; `log` is in order.
pub fn assert_within_bucket(log: &[(Duration, u32)], rate: f64, burst: f64) {
    let (mut debt, mut last) = (0.0_f64, Duration::ZERO);
    for &(time, cost) in log {
        debt = (debt - rate * (time - last).as_secs_f64()).max(0.0) + f64::from(cost);
        assert!(
            debt <= burst + 1e-4,
            "{debt} permits outstanding at {time:?}; the burst is {burst}"
        );
        last = time;
    }
}
