//! Keyed limits under floods of keys.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use tokio::time::advance;
use tower::discover::Change;
use tower_cluster::limit::custom::{Algorithm, Ask, Locked, Wait};
use tower_cluster::limit::{
    Concurrency, Demand, Grant, LimitLayer, LimitStatus, Quota, SlidingWindow, Throttle,
    TokenBucket,
};
use tower_cluster::{ConfigError, Description, Time};

use crate::rig::*;

fn passes<'a, Q: Quota>(throttle: &Throttle<Q>, key: impl Into<tower_cluster::Key<'a>>) -> bool {
    throttle.try_acquire(Demand::new().key(key)).is_ok()
}

#[tokio::test(start_paused = true)]
async fn keyed_state_is_bounded() {
    let throttle = Throttle::new(
        TokenBucket::new(1, secs(3600))
            .per_key()
            .max_keys(10_000)
            .seed(7),
    )
    .unwrap();
    assert!(passes(&throttle, "exhausted"));
    let mut admitted = 0;
    for key in 0..1_000_000_u64 {
        admitted += u64::from(passes(&throttle, key));
        if key % 1000 == 0 {
            advance(ms(100)).await;
            assert!(!passes(&throttle, "exhausted") && throttle.status().keys <= 10_000);
        }
    }
    assert_eq!(
        (admitted, throttle.status().overflowed),
        (9_999 + 256, 1_000_000 - 9_999)
    );
}

#[tokio::test(start_paused = true)]
async fn idle_keys_make_room_with_no_clean_up() {
    let throttle = Throttle::new(
        SlidingWindow::per_second(1)
            .per_key()
            .max_keys(3000)
            .seed(7),
    )
    .unwrap();
    for key in 0..100_000_u64 {
        assert!(passes(&throttle, key) && !passes(&throttle, key));
        advance(ms(1)).await;
    }
    assert_eq!(throttle.status().overflowed, 0);
}

#[tokio::test(start_paused = true)]
async fn a_key_that_leaves_the_overflow_brings_its_debt_along() {
    let throttle = Throttle::new(TokenBucket::per_minute(1).per_key().max_keys(1)).unwrap();
    assert!(passes(&throttle, "first"));
    advance(secs(30)).await;
    assert!(passes(&throttle, "second"));
    advance(secs(30)).await;
    assert!(!passes(&throttle, "second"));
    assert_eq!(
        (throttle.status().keys, throttle.status().overflowed),
        (1, 1)
    );

    let throttle = Throttle::new(Concurrency::new(1).per_key().max_keys(1)).unwrap();
    let [first, _second] =
        ["first", "second"].map(|key| throttle.try_acquire(Demand::new().key(key)).unwrap());
    drop(first);
    assert!(!passes(&throttle, "second"));
}

#[test]
fn calls_without_a_key_share_one_limit_unless_exempt() {
    let quota = TokenBucket::per_minute(2).per_key();
    let passing =
        |throttle: Throttle<_>| (0..10).filter(|_| throttle.try_acquire(1).is_ok()).count();
    assert_eq!(passing(Throttle::new(quota.clone()).unwrap()), 2);
    assert_eq!(passing(Throttle::new(quota.exempt_keyless()).unwrap()), 10);
}

#[test]
fn stacked_limits_count_by_different_keys() {
    let (per_user, per_method) = (
        TokenBucket::per_minute(1).per_key(),
        TokenBucket::per_minute(2).per_key(),
    );
    let throttle = Throttle::new(per_user.and(per_method.key_position(1))).unwrap();
    let calls = [
        ("ann", "get"),
        ("ann", "put"),
        ("bob", "get"),
        ("cy", "get"),
        ("cy", "put"),
    ];
    let passed = calls.map(|(user, method)| {
        throttle
            .try_acquire(Demand::new().key(user).key(method))
            .is_ok()
    });
    assert_eq!(passed, [true, false, true, false, true]);
}

#[tokio::test(start_paused = true)]
async fn a_keyed_quota_with_no_key_to_read_is_refused() {
    let per_key = || TokenBucket::per_second(10).per_key();
    let fleet = || [("a", nodes::<1>()[0].link())];
    let wrapped = per_key().reserve(0.2, 1).refuse_after(ms(1));
    let stacked = Cluster::builder().limit_each(Concurrency::new(1).and(wrapped));
    let error = stacked.list(fleet()).unwrap_err().to_string();
    assert!(error.contains("needs 1 `limit_key`"), "{error}");

    let one_key = Cluster::builder().limit_key(|job: &Job| job.key.as_ref().into());
    let cluster = one_key.limit_all(per_key()).list(fleet()).unwrap();
    let second = tower_cluster::Update::new().limit_all(per_key().and(per_key().key_position(1)));
    let error = cluster.handle().apply(second).await.unwrap_err();
    assert!(error.to_string().contains("needs 2"), "{error}");
    let nested = per_key().except("admin", per_key().key_position(1));
    let error = cluster
        .handle()
        .apply(tower_cluster::Update::new().limit_each(nested))
        .await
        .unwrap_err();
    assert!(error.to_string().contains("needs 2"), "{error}");

    let announced =
        futures_util::stream::iter([Ok::<_, Fault>(Change::Insert("a", nodes::<1>()[0].link()))]);
    let discovered = Cluster::builder().discover_with(announced, move |name, _| {
        Description::new(name).quota(per_key())
    });
    let status = discovered.unwrap().status();
    assert!(
        status.providers.is_empty()
            && status
                .discovery_error
                .unwrap()
                .contains("needs 1 `limit_key`")
    );

    let throttle = Throttle::new(per_key()).unwrap();
    let error = LimitLayer::<_, Job>::new(throttle.clone()).unwrap_err();
    assert!(error.to_string().contains("needs 1 `key`"), "{error}");
    assert!(throttle.set_quota(per_key().key_position(1)).is_err());
}

/// A limit that never runs out. Its keys are idle when the test says so, and it counts the asking.
#[derive(Clone, Debug, Default)]
struct Watched(Arc<(AtomicBool, AtomicUsize)>);

impl Quota for Watched {
    type Limiter = Locked<Self>;

    fn validate(&self) -> Result<(), ConfigError> {
        Ok(())
    }

    fn limiter(&self, provider: &str, now: Time) -> Locked<Self> {
        Locked::new(self, provider, now)
    }

    fn retune(&self, limiter: &Locked<Self>, now: Time) -> bool {
        limiter.retune(self, now)
    }
}

impl Algorithm for Watched {
    type State = ();

    fn start(&self, _: &str, _: Option<&[u8]>, _: Time) {}

    fn fits(&self, (): &mut (), _: &Ask<'_>) -> Result<(), Wait> {
        Ok(())
    }

    fn spend(&self, (): &mut (), _: &Ask<'_>) -> Grant {
        Grant::default()
    }

    fn refund(&self, (): &mut (), _: &Ask<'_>, _: Time) {}

    fn status(&self, (): &mut (), _: Time) -> LimitStatus {
        LimitStatus::new(1, 1)
    }

    fn is_idle(&self, (): &mut (), _: Time) -> bool {
        self.0.1.fetch_add(1, Relaxed);
        self.0.0.load(Relaxed)
    }

    fn adopt(&self, _: &Self, (): &mut (), _: Time) {}
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_keys_costs_a_few_looks_each_and_soon_finds_room_that_comes_free() {
    for (pause, arrivals) in [(0, 64), (5, 1)] {
        let watched = Watched::default();
        let (are_idle, looks) = &*watched.0;
        let throttle = Throttle::new(watched.clone().per_key().max_keys(1000)).unwrap();
        for key in 0..11_000_u64 {
            assert!(passes(&throttle, key));
            advance(std::time::Duration::from_micros(10)).await;
        }
        assert!(looks.load(Relaxed) < 11_000 * 20 && throttle.status().keys == 1000);
        are_idle.store(true, Relaxed);
        advance(ms(pause)).await;
        assert!((0..arrivals).all(|key: u64| passes(&throttle, key + 20_000)));
        assert!(throttle.status().keys <= 64, "after {pause} ms");
    }
}

#[test]
fn keys_that_have_gone_idle_give_their_memory_back() {
    let watched = Watched::default();
    let throttle = Throttle::new(watched.clone().per_key().max_keys(1 << 20)).unwrap();
    let memory = allocation_counter::measure(|| {
        assert!((0..30_000_u64).all(|key| passes(&throttle, key)));
        watched.0.0.store(true, Relaxed);
        assert!((30_000..100_000_u64).all(|key| passes(&throttle, key)));
    });
    assert!(
        memory.bytes_current < memory.bytes_max as i64 / 20,
        "{memory:?}"
    );
}
