//! Sentinel's flow control.

use std::time::Duration;

use serde::Deserialize;
use tokio::time::{Instant, sleep_until};
use tower_cluster::limit::{AnyQuota, LeakyBucket, SlidingWindow, Throttle, WarmUp};

use crate::cases;

/// Arrival in ms, permits, priority, the wait in ms unless refused, and how many such calls.
type Event = (u64, u32, u8, Option<f64>, usize);

#[derive(Deserialize)]
struct Timeline {
    name: String,
    kind: String,
    rate: f64,
    #[serde(default)]
    buckets: u32,
    #[serde(default)]
    max_queue_ms: u64,
    #[serde(default)]
    period_s: u64,
    events: Vec<Event>,
}

#[tokio::test(start_paused = true)]
async fn sentinel_flow() {
    for case in cases::<Timeline>("sentinel-flow.json") {
        let (limit, period) = (case.rate as u32, Duration::from_secs(case.period_s));
        let quota = match case.kind.as_str() {
            "reject" => AnyQuota::new(SlidingWindow::per_second(limit).buckets(case.buckets)),
            "throttle" => AnyQuota::new(LeakyBucket::per_second(case.rate)),
            "warmup" => AnyQuota::new(
                WarmUp::per_second(limit)
                    .period(period)
                    .buckets(case.buckets),
            ),
            // These book future permits, where we rank and pace a line.
            "priority" | "warmup_throttle" => continue,
            unknown => panic!("unknown kind {unknown}"),
        };
        let line = Throttle::builder(quota).max_wait(Duration::from_millis(case.max_queue_ms));
        let (start, throttle, mut calls) = (
            Instant::now(),
            line.max_waiting(1 << 20).build().unwrap(),
            Vec::new(),
        );
        for (at, permits, _, expected, repeat) in case.events {
            sleep_until(start + Duration::from_millis(at)).await;
            for _ in 0..repeat {
                let (arrived, admission) = (Instant::now(), throttle.acquire(permits));
                let waited = async move {
                    admission
                        .await
                        .ok()
                        .map(|_| arrived.elapsed().as_secs_f64() * 1000.0)
                };
                calls.push((at, expected, tokio::spawn(waited)));
            }
        }
        for (at, expected, call) in calls {
            let waited = call.await.unwrap();
            // A wait ends on tokio's next 1 ms tick.
            let close =
                |(waited, expected): (f64, f64)| (-0.001..=1.001).contains(&(waited - expected));
            let agrees = waited.zip(expected).map_or(waited == expected, close);
            assert!(
                agrees,
                "{} at {at} ms: waited {waited:?}, expected {expected:?}",
                case.name
            );
        }
    }
}
