//! Dubbo's round robin and warm-up.

use std::time::Duration;

use serde::Deserialize;
use tower::Service;
use tower_cluster::balance::{RoundRobin, ramped_weight};
use tower_cluster::route::{ProviderSet, Route, Router};
use tower_cluster::{Cluster, Description, Provider};

use crate::{Named, cases};

#[derive(Deserialize)]
struct Rotation {
    id: u32,
    steps: Vec<Step>,
}

#[derive(Deserialize)]
struct Step {
    #[serde(default)]
    wait_ms: u64,
    only: Option<String>,
    providers: Vec<(String, u32)>,
    picks: String,
}

/// Keeps the providers whose letters the request lists.
struct Only;

fn bit(letter: u8) -> u64 {
    1 << (letter % 64)
}

impl Router<Option<String>> for Only {
    fn route(&self, only: &Option<String>, route: &mut Route<'_, Option<String>>) {
        if let Some(letters) = only {
            route.apply(letters.bytes().map(bit).sum());
        }
    }

    fn narrow(&self, letters: u64, fleet: &[Provider], kept: &mut ProviderSet) {
        kept.retain(|index| letters & bit(fleet[index].name().as_bytes()[0]) != 0);
    }
}

#[tokio::test(start_paused = true)]
async fn dubbo_round_robin() {
    for case in cases::<Rotation>("dubbo-round-robin.json") {
        let mut cluster = Cluster::builder()
            .balance(RoundRobin::new())
            .route(Only)
            .list::<&str>([])
            .unwrap();
        for step in case.steps {
            tokio::time::sleep(Duration::from_millis(step.wait_ms)).await;
            let providers = step
                .providers
                .into_iter()
                .map(|(name, weight)| (Description::new(&name).weight(weight), Named(name)));
            cluster.handle().replace(providers).await.unwrap();
            let mut picks = String::new();
            while picks.len() < step.picks.len() {
                picks += &cluster.call(step.only.clone()).await.unwrap();
            }
            assert_eq!(picks, step.picks, "case {}", case.id);
        }
    }
}

#[derive(Deserialize)]
struct Reading {
    id: u32,
    weight: Option<u32>,
    warmup_ms: Option<u64>,
    uptime_ms: Option<i64>,
    expect: u32,
}

#[test]
fn dubbo_warmup() {
    for case in cases::<Reading>("dubbo-warmup.json") {
        // As in a cluster: a start in the future counts as now, and no start as long ago.
        let uptime = case.uptime_ms.map_or(Duration::MAX, |uptime| {
            Duration::from_millis(uptime.max(0) as u64)
        });
        let period = Duration::from_millis(case.warmup_ms.unwrap_or(600_000));
        assert_eq!(
            ramped_weight(case.weight.unwrap_or(100), uptime, period),
            case.expect,
            "case {}",
            case.id
        );
    }
}
