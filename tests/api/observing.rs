//! Events, metrics and percentiles.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use metrics_util::debugging::{DebugValue, DebuggingRecorder};
use tower_cluster::balance::RoundRobin;
use tower_cluster::limit::TokenBucket;

use crate::rig::*;

/// `a` runs out of tokens, `b` is ejected, and `c` serves until it too runs out.
async fn eventful(builder: Builder) {
    let [a, b, c] = nodes();
    let providers = [
        a.described(|d| d.quota(TokenBucket::per_minute(1))),
        b.set(Mode::Failing(Fault::Broken))
            .described(|d| d.quota(TokenBucket::per_minute(5))),
        c.entry(),
    ];
    let cluster = builder
        .balance(RoundRobin::new())
        .limit_each(TokenBucket::per_minute(40))
        .list(providers)
        .unwrap();
    assert_eq!(
        repeated(&cluster, keyed("s3cret"), 48).await.of("Limited"),
        2
    );
}

#[test]
fn events_say_why_and_show_no_key() {
    #[derive(Clone, Default)]
    struct Log(Arc<Mutex<Vec<u8>>>);
    impl std::io::Write for Log {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            self.0.lock().unwrap().write(bytes)
        }

        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }
    let (log, subscriber) = (
        Log::default(),
        tracing_subscriber::fmt()
            .with_ansi(false)
            .with_max_level(tracing::Level::TRACE),
    );
    let writer = log.clone();
    // With a single subscriber, tracing lets other tests' threads decide that nobody listens.
    let _second = tracing::Dispatch::new(tracing::subscriber::NoSubscriber::new());
    tracing::subscriber::with_default(
        subscriber.with_writer(move || writer.clone()).finish(),
        || on_paused_time(eventful(builder())),
    );
    let text = String::from_utf8(log.0.lock().unwrap().clone()).unwrap();
    let expected = [
        r#"picked provider="c""#,
        r#"passed over provider="a" why="no token""#,
        r#"provider avoided provider="b" why="avoided for 1.0s: its last 3 calls failed; last error: Broken""#,
        r#"provider ejected provider="b" why="ejected for 10.0s: its last 5 calls failed; last error: Broken""#,
        r#"refused reason="limited""#,
    ];
    assert!(
        expected.iter().all(|event| text.contains(event)) && !text.contains("s3cret"),
        "{text}"
    );
}

#[test]
fn metrics_count_by_provider_with_bounded_labels() {
    let recorder = DebuggingRecorder::new();
    metrics::with_local_recorder(&recorder, || {
        on_paused_time(async {
            eventful(builder()).await;
            eventful(builder().metrics("shop")).await;
            builder()
                .metrics("large")
                .list((0..1000).map(|name| Node::new(name).entry()))
                .unwrap();
        });
    });
    let series = recorder
        .snapshotter()
        .snapshot()
        .into_vec()
        .into_iter()
        .map(|(key, _, _, value)| {
            let labels: Vec<_> = key.key().labels().map(|label| label.value()).collect();
            let value = match value {
                DebugValue::Counter(count) => count as f64,
                DebugValue::Gauge(level) => level.0,
                DebugValue::Histogram(samples) => samples.len() as f64,
            };
            (
                format!(
                    "{} {}",
                    key.key().name().trim_start_matches("tower_cluster_"),
                    labels.join(" ")
                ),
                value,
            )
        });
    let series: BTreeMap<_, _> = series.collect();
    let names = [
        "sent_total shop c",
        "failed_total shop b",
        "ejections_total shop b",
        "in_flight shop c",
        "latency_seconds shop c",
        "refused_total shop limited",
    ];
    assert_eq!(
        names.map(|name| series[name]),
        [40.0, 5.0, 1.0, 0.0, 40.0, 2.0]
    );
    assert_eq!(
        series
            .keys()
            .filter(|name| name.starts_with("sent_total large"))
            .count(),
        257
    );
}

#[tokio::test(start_paused = true)]
async fn the_status_has_recent_percentiles_when_asked() {
    let [a] = nodes();
    let cluster = builder().percentiles().list([a.entry()]).unwrap();
    for millis in 1..=200 {
        a.takes(ms(millis));
        call(&cluster, job()).await.unwrap();
    }
    let latency = status(&cluster, "a").latency.unwrap();
    assert_eq!(
        (latency.p50.as_millis(), latency.p99.as_millis() / 3),
        (100, 66)
    );
    tokio::time::sleep(secs(60)).await;
    assert_eq!(status(&cluster, "a").latency, None);
}
