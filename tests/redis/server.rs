//! Redis servers, and shorthand for limits on them.

use std::net::SocketAddr;
use std::process::Command;
use std::time::Duration;

use tempfile::TempDir;
use tower_cluster::limit::shared::Store;
use tower_cluster::limit::{Demand, Quota, Throttle};

use crate::process::{Process, free_address};

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Long enough that a busy test machine does not look like an outage.
pub const PATIENT: Duration = ms(5000);

pub struct Redis {
    pub process: Process,
    pub address: SocketAddr,
    _folder: TempDir,
}

impl Redis {
    pub fn start() -> Self {
        Self::at(free_address(), "", &[])
    }

    /// `config` comes after the usual settings, and so overrides them.
    pub fn at(address: SocketAddr, config: &str, arguments: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("redis.conf");
        std::fs::write(
            &file,
            format!(
                "bind 127.0.0.1\nport {}\ndir {:?}\n{config}\n",
                address.port(),
                folder.path()
            ),
        )
        .unwrap();
        let mut command =
            Command::new(std::env::var("REDIS_SERVER").unwrap_or("redis-server".into()));
        Self {
            process: Process::listening(command.arg(file).args(arguments), address),
            address,
            _folder: folder,
        }
    }

    pub fn url(&self) -> String {
        format!("redis://{}", self.address)
    }

    pub async fn store(&self) -> Store {
        Store::single(self.url())
            .timeout(PATIENT)
            .connect()
            .await
            .unwrap()
    }

    pub fn ask<T: redis::FromRedisValue>(&self, command: &str) -> T {
        let mut words = command.split(' ');
        let mut connection = redis::Client::open(self.url())
            .unwrap()
            .get_connection()
            .unwrap();
        redis::cmd(words.next().unwrap())
            .arg(words.collect::<Vec<_>>())
            .query(&mut connection)
            .unwrap()
    }
}

/// A throttle that does not wait for permits, only for the store.
pub fn refusing<Q: Quota>(quota: Q) -> Throttle<Q> {
    Throttle::builder(quota).max_wait(ms(0)).build().unwrap()
}

/// How many of `calls` pass, one after another.
pub async fn passing<Q: Quota>(throttle: &Throttle<Q>, key: &[u8], calls: usize) -> usize {
    let mut passed = 0;
    for _ in 0..calls {
        passed += usize::from(throttle.acquire(Demand::new().key(key)).await.is_ok());
    }
    passed
}

/// Offers `rate` calls a second for `span`, and reports each one that passes.
pub async fn offer<Q: Quota>(
    throttle: &Throttle<Q>,
    rate: f64,
    span: Duration,
    mut passed: impl FnMut(),
) {
    let (start, mut offered) = (tokio::time::Instant::now(), 0);
    while start.elapsed() < span {
        let due = (start.elapsed().as_secs_f64() * rate) as u64;
        for _ in std::mem::replace(&mut offered, due)..due {
            if throttle.acquire(1).await.is_ok() {
                passed();
            }
        }
        tokio::time::sleep(ms(2)).await;
    }
}

/// Tests that measure a rate on the real clock take turns.
pub static ALONE: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
