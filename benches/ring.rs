//! The ring by itself, beside other crates' rings of 160 points a member.

use std::hint::black_box;
use std::net::SocketAddr;
use std::time::Duration;

use criterion::{BenchmarkId, Criterion, criterion_group, criterion_main};
use hashring::HashRing;
use pingora_ketama::{Bucket, Continuum};
use tower_cluster::balance::Ring;

const KEYS: usize = 1 << 16;

fn addresses(size: usize) -> Vec<SocketAddr> {
    (0..size)
        .map(|index| ([10, 0, (index >> 8) as u8, index as u8], 80).into())
        .collect()
}

fn ours(addresses: &[SocketAddr]) -> Ring {
    Ring::new(addresses.iter().map(|address| (address.to_string(), 100))).unwrap()
}

fn buckets(addresses: &[SocketAddr]) -> Vec<Bucket> {
    addresses
        .iter()
        .map(|&address| Bucket::new(address, 1))
        .collect()
}

fn lookup(criterion: &mut Criterion) {
    let keys: Vec<_> = (0..KEYS).map(|user| format!("user:{user}")).collect();
    let mut turn = 0;
    let mut next_key = || {
        turn = (turn + 1) % KEYS;
        black_box(keys[turn].as_str())
    };
    let mut group = criterion.benchmark_group("ring_lookup");
    for size in [10, 100, 1000, 10_000] {
        let addresses = addresses(size);
        let (ring, ketama) = (ours(&addresses), Continuum::new(&buckets(&addresses)));
        let mut hashring = HashRing::new();
        hashring.batch_add(
            addresses
                .iter()
                .flat_map(|&address| (0..160).map(move |node| (address, node)))
                .collect(),
        );
        let id = |who| BenchmarkId::new(who, size);
        group.bench_function(id("ours"), |bencher| {
            bencher.iter(|| ring.owner(next_key()))
        });
        group.bench_function(id("pingora-ketama"), |bencher| {
            bencher.iter(|| ketama.node(next_key().as_bytes()))
        });
        group.bench_function(id("hashring"), |bencher| {
            bencher.iter(|| hashring.get(&next_key()))
        });
    }
}

/// Both sides make a new ring with one more member, and leave the old one for its readers.
fn churn(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("ring_churn");
    group.sample_size(20);
    for size in [1000, 10_000] {
        let addresses = addresses(size + 1);
        let (ring, buckets) = (ours(&addresses[..size]), buckets(&addresses));
        let newcomer = addresses[size].to_string();
        group.bench_function(BenchmarkId::new("ours", size), |bencher| {
            bencher.iter(|| {
                let mut grown = ring.clone();
                grown.insert(&newcomer, 100).unwrap();
                grown
            });
        });
        group.bench_function(BenchmarkId::new("pingora-ketama", size), |bencher| {
            bencher.iter(|| Continuum::new(&buckets))
        });
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default().warm_up_time(Duration::from_millis(500)).measurement_time(Duration::from_secs(2));
    targets = lookup, churn
}
criterion_main!(benches);
