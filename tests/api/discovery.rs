//! Following discovery and the handle, and driving providers to readiness.

use std::convert::Infallible;
use std::task::{Context, Poll};

use tokio::sync::mpsc;
use tokio::time::sleep;
use tokio_stream::wrappers::ReceiverStream;
use tower::discover::Change;
use tower::{BoxError, Service, ServiceBuilder, ServiceExt, service_fn};
use tower_cluster::balance::{LeastActive, RoundRobin};
use tower_cluster::limit::{Quota, TokenBucket};
use tower_cluster::{
    ConfigError, ConfigErrorKind, Description, DownSwitch, ProviderState, Time, Update, UpdateError,
};

use crate::rig::*;

type Feed = mpsc::Sender<Result<Change<String, Link>, &'static str>>;

fn discovered(builder: Builder) -> (Feed, Cluster) {
    let (feed, changes) = mpsc::channel(16);
    (
        feed,
        builder.discover(ReceiverStream::new(changes)).unwrap(),
    )
}

async fn announce(feed: &Feed, node: &Node) {
    feed.send(Ok(Change::Insert(node.name.clone(), node.link())))
        .await
        .unwrap();
}

async fn withdraw(feed: &Feed, node: &Node) {
    feed.send(Ok(Change::Remove(node.name.clone())))
        .await
        .unwrap();
}

#[tokio::test(start_paused = true)]
async fn idle_client_follows_discovery() {
    let [a, b, flapper] = nodes();
    let (feed, cluster) = discovered(builder());
    announce(&feed, &a).await;
    let ((), blocked) = timed(async {
        for _ in 0..499 {
            announce(&feed, &flapper).await;
            withdraw(&feed, &flapper).await;
        }
        announce(&feed, &b).await;
        withdraw(&feed, &a).await;
    })
    .await;
    sleep(secs(600)).await;
    assert_eq!(
        (blocked, a.state().links, flapper.state().links),
        (ms(0), 0, 0)
    );
    assert_eq!(call(&cluster, job()).await.unwrap(), "b");
}

#[tokio::test(start_paused = true)]
async fn removed_between_ready_and_call() {
    let [a, b, c] = nodes();
    let mut cluster = builder()
        .balance(LeastActive::new())
        .list([c.entry()])
        .unwrap();
    let handle = cluster.handle();
    let mut held: Vec<_> = (0..10).map(|_| call(&cluster, job())).collect();
    handle.insert("b", b.link()).await.unwrap();
    held.push(call(&cluster, job()));
    handle.insert("a", a.link()).await.unwrap();
    assert_eq!(
        ["a", "b", "c"].map(|name| status(&cluster, name).in_flight),
        [0, 1, 10]
    );

    let ready = cluster.ready().await.unwrap();
    handle.remove("a").await.unwrap();
    assert_eq!(ready.call(job()).await.unwrap(), "b");
}

/// Needs a poll after each of three timers before it is ready.
struct SlowStarter {
    name: &'static str,
    steps: u32,
    timer: std::pin::Pin<Box<tokio::time::Sleep>>,
}

impl Service<()> for SlowStarter {
    type Response = &'static str;
    type Error = Infallible;
    type Future = std::future::Ready<Result<&'static str, Infallible>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        while self.steps > 0 {
            std::task::ready!(self.timer.as_mut().poll(cx));
            self.steps -= 1;
            self.timer.set(sleep(ms(100)));
        }
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, (): ()) -> Self::Future {
        std::future::ready(Ok(self.name))
    }
}

#[tokio::test(start_paused = true)]
async fn slow_starter_is_driven() {
    let starter = |name, steps| {
        (
            name,
            SlowStarter {
                name,
                steps,
                timer: Box::pin(sleep(ms(100))),
            },
        )
    };
    let builder = tower_cluster::Cluster::builder().balance(RoundRobin::new());
    let mut cluster = builder.list([starter("a", 0), starter("b", 3)]).unwrap();
    assert_eq!(cluster.call(()).await, Ok("a"));
    sleep(secs(1)).await;
    let replies = futures_util::future::join_all((0..10).map(|_| cluster.call(()))).await;
    assert_eq!(replies.iter().filter(|reply| **reply == Ok("b")).count(), 5);
}

#[tokio::test(start_paused = true)]
async fn removal_lets_calls_finish() {
    let [a, b] = nodes();
    let cluster = builder().list([a.takes(secs(30)).entry()]).unwrap();
    let long = tokio::spawn(call(&cluster, job()));
    sleep(secs(5)).await;
    cluster.handle().replace([b.entry()]).await.unwrap();
    assert_eq!(in_turn(&cluster, 20).await.of("b"), 20);
    assert_eq!(long.await.unwrap().unwrap(), "a");
    assert_eq!((a.calls(), a.state().links), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn empty_list_has_a_stated_outcome() {
    let fleet = nodes::<3>();
    let cluster = builder().max_wait(secs(2)).list(entries(&fleet)).unwrap();
    cluster.handle().replace(entries(&[])).await.unwrap();
    assert_eq!(
        timed(call(&cluster, job())).await,
        (Err(NO_PROVIDER), secs(2))
    );

    let waiting = tokio::spawn(timed(call(&cluster, job())));
    sleep(secs(1)).await;
    cluster.handle().insert("a", fleet[0].link()).await.unwrap();
    assert_eq!(waiting.await.unwrap(), (Ok("a".to_owned()), secs(1)));

    let fleet = nodes::<3>();
    let (feed, cluster) = discovered(
        builder()
            .balance(RoundRobin::new())
            .keep_last_list(secs(10)),
    );
    for node in &fleet {
        announce(&feed, node).await;
    }
    sleep(secs(1)).await;
    for node in &fleet {
        withdraw(&feed, node).await;
    }
    sleep(secs(9)).await;
    let served = in_turn(&cluster, 30).await;
    assert_eq!(["a", "b", "c"].map(|name| served.of(name)), [10; 3]);
    sleep(secs(2)).await;
    assert!(fleet.iter().all(|node| node.state().links == 0));
    assert_eq!(call(&cluster, job()).await, Err(NO_PROVIDER));
}

#[tokio::test(start_paused = true)]
async fn a_discovery_error_or_end_keeps_the_last_good_set_and_shows() {
    let [a, b] = nodes();
    let (feed, cluster) = discovered(builder());
    announce(&feed, &a).await;
    feed.send(Err("registry unreachable")).await.unwrap();
    sleep(ms(1)).await;
    assert_eq!(
        cluster.status().discovery_error.as_deref(),
        Some("registry unreachable")
    );
    assert_eq!(call(&cluster, job()).await.unwrap(), "a");

    announce(&feed, &b).await;
    drop(feed);
    sleep(ms(1)).await;
    let status = cluster.status();
    assert_eq!(
        (
            status.discovery_error,
            status.discovery_ended,
            status.providers.len()
        ),
        (None, true, 2)
    );
    assert!(call(&cluster, job()).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_source_that_only_fails_does_not_spin() {
    let errors = futures_util::stream::repeat_with(|| Err::<Change<String, Link>, _>("down"));
    let cluster = builder().discover(errors).unwrap();
    assert_eq!(
        timed(call(&cluster, job())).await,
        (
            Err(Error::NoProvider {
                cause: Some("down".into())
            }),
            ms(500)
        )
    );
}

#[tokio::test(start_paused = true)]
async fn building_takes_in_what_discovery_has_ready() {
    let fleet: Vec<_> = (0..500).map(Node::new).collect();
    let list = tower::discover::ServiceList::new(fleet.iter().map(Node::link).collect::<Vec<_>>());
    let describe = |_: &usize, link: &Link| Description::new(format!("{link:p}")).weight(3);
    assert_eq!(
        builder().discover(list).unwrap().status().providers.len(),
        500
    );
    let one = tower::discover::ServiceList::new([fleet[0].link()]);
    assert_eq!(
        builder()
            .discover_with(one, describe)
            .unwrap()
            .status()
            .providers[0]
            .weight,
        3
    );
}

#[tokio::test(start_paused = true)]
async fn a_provider_stays_while_any_key_carries_its_name() {
    let [a] = nodes();
    let changes = [
        Change::Insert(1, a.link()),
        Change::Insert(2, a.link()),
        Change::Remove(1),
    ];
    let changes = futures_util::stream::iter(changes.map(Ok::<_, Infallible>));
    let cluster = builder()
        .discover_with(changes, |&weight, _| Description::new("a").weight(weight))
        .unwrap();
    assert_eq!(status(&cluster, "a").weight, 2);
}

#[tokio::test(start_paused = true)]
async fn flapping_and_reannouncing_mint_no_token() {
    let [a] = nodes();
    let cluster = builder()
        .limit_each(TokenBucket::per_minute(2))
        .list([a.entry()])
        .unwrap();
    assert_eq!(in_turn(&cluster, 3).await.of("a"), 2);
    cluster.handle().insert("a", a.link()).await.unwrap();
    cluster.handle().remove("a").await.unwrap();
    cluster.handle().insert("a", a.link()).await.unwrap();
    assert_eq!(in_turn(&cluster, 3).await.of("Limited"), 3);
    assert_eq!((status(&cluster, "a").sent, a.state().links), (2, 1));
}

#[tokio::test(start_paused = true)]
async fn a_provider_that_fails_readiness_or_panics_harms_no_other() {
    let fleet @ [a, b, c, _] = &nodes();
    let cluster = builder()
        .balance(RoundRobin::new())
        .list(entries(fleet))
        .unwrap();
    a.set(Mode::ReadinessFails);
    b.set(Mode::PanicsInCall);
    c.set(Mode::PanicsInFuture);
    let served = in_turn(&cluster, 100).await;
    assert_eq!(
        (served.of("Panicked"), served.of("d"), in_flight(&cluster)),
        (10, 90, 0)
    );
    let failed = status(&cluster, "a");
    assert_eq!(
        (failed.state, failed.cause.as_deref()),
        (ProviderState::Failed, Some("poll_ready failed: Broken"))
    );
    assert_eq!(a.state().links, 0);

    cluster
        .handle()
        .insert("a", a.set(Mode::Healthy).link())
        .await
        .unwrap();
    assert!(in_turn(&cluster, 100).await.of("a") >= 48);
}

#[tokio::test(start_paused = true)]
async fn a_provider_can_be_declared_down_and_paused() {
    let ([a, b], switch) = (nodes(), DownSwitch::new());
    let providers = [
        a.described(|description| description.switch(switch.clone())),
        b.entry(),
    ];
    let cluster = builder()
        .balance(RoundRobin::new())
        .list(providers)
        .unwrap();
    switch.down("connection refused");
    assert_eq!(
        status(&cluster, "a").cause.as_deref(),
        Some("connection refused")
    );
    assert_eq!(in_turn(&cluster, 10).await.of("b"), 10);
    switch.up();
    switch.pause(secs(1));
    switch.pause(secs(3));
    sleep(secs(2)).await;
    assert_eq!(in_turn(&cluster, 10).await.of("b"), 10);
    sleep(secs(2)).await;
    set_down(&cluster, "b").await;
    assert_eq!(in_turn(&cluster, 10).await.of("a"), 10);
    assert_eq!(status(&cluster, "b").state, ProviderState::Down);
}

#[tokio::test(start_paused = true)]
async fn an_update_applies_whole_or_not_at_all() {
    let [a, b] = nodes();
    let cluster = builder().list([a.entry()]).unwrap();
    let update = Update::new().insert("b", b.link()).set_weight("nobody", 1);
    let error = cluster.handle().apply(update).await.unwrap_err();
    assert_eq!(error.to_string(), r#"there is no provider named "nobody""#);
    assert_eq!(in_turn(&cluster, 10).await.of("a"), 10);

    let spare = b.clone();
    let update = Update::new()
        .reconcile([Description::new("a").weight(1), "b".into()], move |_| {
            spare.link()
        });
    cluster
        .handle()
        .apply(update.balance(RoundRobin::new()))
        .await
        .unwrap();
    assert_eq!(in_turn(&cluster, 101).await.of("a"), 1);
    assert_eq!(
        (a.state().links, b.state().links, status(&cluster, "a").sent),
        (1, 1, 11)
    );
}

#[tokio::test(start_paused = true)]
async fn dropping_the_last_handle_ends_the_tasks_and_drops_the_services() {
    let [a] = nodes();
    let cluster = builder()
        .check_every(secs(1), async |_| true)
        .list([a.entry()])
        .unwrap();
    drop(cluster);
    sleep(secs(2)).await;
    assert_eq!(
        (
            a.state().links,
            tokio::runtime::Handle::current()
                .metrics()
                .num_alive_tasks()
        ),
        (0, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn shutdown_stops_admitting_and_waits_for_calls_in_flight() {
    let [a] = nodes();
    let cluster = builder()
        .limit_all(TokenBucket::per_second(4).burst(1))
        .list([a.takes(secs(3)).entry()])
        .unwrap();
    let (running, waiting) = (tokio::spawn(call(&cluster, job())), call(&cluster, job()));
    let ((), took) = timed(cluster.handle().shutdown()).await;
    assert!((secs(3)..=ms(3010)).contains(&took), "{took:?}");
    assert_eq!(running.await.unwrap().unwrap(), "a");
    assert_eq!(
        (waiting.await, call(&cluster, job()).await),
        (Err(Error::Closed), Err(Error::Closed))
    );
    assert!(cluster.handle().insert("a", a.link()).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn a_spent_cooperative_budget_does_not_make_providers_look_busy() {
    let provider = ServiceBuilder::new()
        .concurrency_limit(1)
        .service_fn(async |()| Ok::<_, BoxError>(()));
    let mut cluster = tower_cluster::Cluster::builder()
        .max_wait(ms(0))
        .list([("a", provider)])
        .unwrap();
    for _ in 0..1000 {
        cluster.call(()).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn the_error_boxes_under_a_timeout_inside_a_spawned_task() {
    struct NotClone;
    struct Failing;
    impl Service<NotClone> for Failing {
        type Response = ();
        type Error = BoxError;
        type Future = std::future::Ready<Result<(), BoxError>>;

        fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
            Poll::Ready(Ok(()))
        }

        fn call(&mut self, _: NotClone) -> Self::Future {
            std::future::ready(Err(std::io::Error::other("boom").into()))
        }
    }
    let cluster = tower_cluster::Cluster::builder()
        .list([("a", Failing)])
        .unwrap();
    fn assert_shareable<T: Clone + Send + Sync>(_: &T) {}
    assert_shareable(&cluster);
    let stack = ServiceBuilder::new().timeout(secs(1)).service(cluster);
    let error = tokio::spawn(async move { stack.oneshot(NotClone).await })
        .await
        .unwrap()
        .unwrap_err();
    assert!(matches!(
        error.downcast_ref(),
        Some(tower_cluster::Error::<BoxError>::Provider(_))
    ));
    assert!(error.source().unwrap().is::<std::io::Error>());
}

/// A `'static` bound on the way of a call would stop this compiling.
#[tokio::test(start_paused = true)]
async fn boxed_services_work_inside_a_spawned_task() {
    let boxed = service_fn(async |()| Ok::<_, BoxError>(7)).boxed();
    let mut cluster = tower_cluster::Cluster::builder()
        .list([("a", boxed)])
        .unwrap();
    let task = tokio::spawn(async move {
        cluster.handle().set_weight("a", 1).await.unwrap();
        cluster.call(()).await.unwrap()
    });
    assert_eq!(task.await.unwrap(), 7);
}

#[tokio::test(start_paused = true)]
async fn a_switch_can_move_to_another_provider() {
    let ([a, b], switch) = (nodes(), DownSwitch::new());
    let switched = |node: &Node| [node.described(|description| description.switch(switch.clone()))];
    let cluster = builder().list(switched(&a)).unwrap();
    cluster.handle().replace(switched(&b)).await.unwrap();
    switch.down("gone");
    assert_eq!(status(&cluster, "b").state, ProviderState::Down);
}

#[tokio::test(start_paused = true)]
async fn an_update_whose_quota_panics_is_rejected() {
    #[derive(Debug)]
    struct Faulty;
    impl Quota for Faulty {
        type Limiter = <TokenBucket as Quota>::Limiter;

        fn validate(&self) -> Result<(), ConfigError> {
            Ok(())
        }

        fn limiter(&self, _: &str, _: Time) -> Self::Limiter {
            quiet_panic()
        }

        fn retune(&self, _: &Self::Limiter, _: Time) -> bool {
            false
        }
    }
    let [a, b] = nodes();
    let cluster = builder().list([a.entry()]).unwrap();
    for update in [
        Update::new().insert(Description::new("b").quota(Faulty), b.link()),
        Update::new().limit_all(Faulty),
        Update::new().limit_each(Faulty),
    ] {
        let rejection = cluster.handle().apply(update.remove("a")).await;
        assert!(
            matches!(rejection, Err(UpdateError::Rejected(error)) if error.kind() == ConfigErrorKind::Panicked)
        );
    }
    assert_eq!(in_turn(&cluster, 20).await.of("a"), 20);
}
