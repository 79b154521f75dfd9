//! One caller does not depend on another's task, thread or runtime, and users' code may block.

use std::convert::Infallible;
use std::future::ready;
use std::sync::{Arc, OnceLock, mpsc};

use futures_util::FutureExt;
use tokio::runtime::Runtime;
use tokio::time::{advance, timeout};
use tower::util::BoxCloneSyncService;
use tower::{BoxError, service_fn};
use tower_cluster::Cluster;
use tower_cluster::limit::{Throttle, TokenBucket};

use crate::rig::{ms, secs};

fn runtime() -> Runtime {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_time().build().unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_queued_call_sees_no_task_local_of_another_caller() {
    tokio::task_local!(static TENANT: &'static str);
    let stamp = service_fn(|()| ready(Ok::<_, Infallible>(TENANT.try_with(|own| *own).ok())));
    let cluster = Cluster::builder()
        .limit_all(TokenBucket::per_second(10).burst(1))
        .list([("a", stamp)])
        .unwrap();
    assert_eq!(
        TENANT.sync_scope("a", || cluster.send(())).await,
        Ok(Some("a"))
    );
    let first = TENANT.sync_scope("a", || cluster.send(()));
    // The token falls due, and the queue's task has not yet run.
    advance(ms(100)).now_or_never();
    let second = TENANT.sync_scope("b", || cluster.send(()));
    assert_eq!((first.await, second.await), (Ok(None), Ok(None)));
}

#[cfg(feature = "tracing")]
#[test]
fn a_queued_call_runs_in_its_callers_span() {
    // With a single subscriber, tracing lets other tests' threads decide that nobody listens.
    let _second = tracing::Dispatch::new(tracing::subscriber::NoSubscriber::new());
    let _default = tracing::subscriber::set_default(tracing_subscriber::fmt().finish());
    crate::rig::on_paused_time(async {
        let stamp = service_fn(|()| ready(Ok::<_, Infallible>(tracing::Span::current().id())));
        let cluster = Cluster::builder()
            .limit_all(TokenBucket::per_second(10).burst(1))
            .list([("a", stamp)])
            .unwrap();
        let spans = [(); 3].map(|()| tracing::info_span!("caller"));
        let calls = spans
            .each_ref()
            .map(|span| span.in_scope(|| cluster.send(())));
        for (span, call) in spans.iter().zip(calls) {
            assert_eq!(call.await, Ok(Some(span.id().unwrap())));
        }
    });
}

#[test]
fn a_waiter_outlives_the_runtime_of_the_one_before_it() {
    for is_dropped in [false, true] {
        let throttle = Throttle::new(TokenBucket::per_second(10).burst(1)).unwrap();
        drop(throttle.try_acquire(1));
        let first = runtime();
        first.block_on(async { timeout(ms(5), throttle.acquire(1)).await.ok() });
        let _idle = (!is_dropped).then_some(first);
        let second = runtime().block_on(async { timeout(secs(20), throttle.acquire(1)).await });
        assert!(matches!(second, Ok(Ok(_))));
    }
}

#[tokio::test(start_paused = true)]
async fn a_provider_may_call_its_own_cluster() {
    type Link = BoxCloneSyncService<u32, u32, BoxError>;
    let own = Arc::new(OnceLock::<Cluster<Link, u32>>::new());
    let inner = Arc::downgrade(&own);
    let count_down = service_fn(move |depth: u32| {
        let own = inner.upgrade().unwrap();
        let below = depth
            .checked_sub(1)
            .map(|less| own.get().unwrap().send(less));
        async move {
            match below {
                Some(below) => Ok(below.await? + 1),
                None => Ok::<_, BoxError>(0),
            }
        }
    });
    let cluster = Cluster::builder().list([("a", Link::new(count_down))]);
    let cluster = own.get_or_init(|| cluster.unwrap());
    assert_eq!(cluster.send(3).await.unwrap(), 3);
}

#[cfg(target_os = "linux")]
#[test]
fn a_thread_behind_a_provider_that_blocks_sleeps() {
    let ((entered, has_entered), (release, released)) = (mpsc::channel(), mpsc::channel());
    let blocks = service_fn(move |()| {
        entered.send(()).unwrap();
        ready(released.recv())
    });
    let runtime = runtime();
    let cluster = runtime.block_on(async { Cluster::builder().list([("a", blocks)]).unwrap() });
    std::thread::scope(|scope| {
        scope.spawn(|| drop(cluster.send(())));
        has_entered.recv().unwrap();
        let ((named, name), cluster) = (mpsc::channel(), &cluster);
        scope.spawn(move || {
            named
                .send(std::fs::canonicalize("/proc/thread-self/status").unwrap())
                .unwrap();
            drop(cluster.send(()));
        });
        let status = name.recv().unwrap();
        let read = || {
            (
                std::thread::sleep(ms(20)),
                std::fs::read_to_string(&status).unwrap(),
            )
                .1
        };
        let switches = |text: String| {
            text.split_once("voluntary")
                .map(|(_, rest)| rest.to_owned())
        };
        let is_asleep = |_| read().contains("(sleeping)") && switches(read()) == switches(read());
        let has_slept = (0..100).any(is_asleep);
        (0..2).for_each(|_| release.send(()).unwrap());
        assert!(has_slept);
    });
}
