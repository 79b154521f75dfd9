//! The calls. They depend only on the case and the seed, so every policy gets the same ones.

use std::borrow::Cow;
use std::sync::Arc;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rand_distr::{Exp1, Zipf};
use tower::BoxError;
use tower_cluster::route::Invocation;

use crate::scenario::{Arrivals, Keys, Setup};

/// To rules and configurations, a request's method is `call`, its key is its first argument and
/// every attachment but `priority`, and its priority is 0 or 1.
#[derive(Clone)]
pub struct Request {
    pub key: Arc<str>,
    pub is_urgent: bool,
}

impl Invocation for Request {
    fn method(&self) -> &str {
        "call"
    }

    fn argument(&self, index: usize) -> Option<Cow<'_, str>> {
        (index == 0).then(|| Cow::Borrowed(&*self.key))
    }

    fn attachment(&self, name: &str) -> Option<&str> {
        Some(if name != "priority" {
            &self.key
        } else if self.is_urgent {
            "1"
        } else {
            "0"
        })
    }
}

pub struct Arrival {
    pub nanos: u64,
    pub client: usize,
    pub request: Request,
}

type NextKey = Box<dyn FnMut(&mut SmallRng) -> Arc<str>>;

pub fn schedule(setup: &Setup<'_>, seed: u64) -> Result<impl Iterator<Item = Arrival>, BoxError> {
    let (mut rng, mut next_key, mut clock) = (SmallRng::seed_from_u64(seed), keys(setup)?, 0.0);
    Ok((0..setup.calls).map(move |number| {
        let nanos = match setup.arrivals {
            Arrivals::Steady(_) => (number as f64 * 1e9 / setup.rate) as u64,
            Arrivals::Poisson(_) => {
                clock += rng.sample::<f64, _>(Exp1) * 1e9 / setup.rate;
                clock as u64
            }
            Arrivals::Bursts { size, at, every } => {
                let burst = (number / size.0) as usize;
                (every.0 * (burst / at.len()) as u32 + at[burst % at.len()].0).as_nanos() as u64
            }
        };
        let request = Request {
            key: next_key(&mut rng),
            is_urgent: rng.random_bool(setup.scenario.high_priority.0),
        };
        Arrival {
            nanos,
            client: rng.random_range(..setup.scenario.clients.0 as usize),
            request,
        }
    }))
}

fn keys(setup: &Setup<'_>) -> Result<NextKey, BoxError> {
    Ok(match *setup.keys {
        Keys::Uniform(count) => Box::new(move |rng| rng.random_range(..count.0).to_string().into()),
        Keys::Zipf { count, exponent } => {
            let ranks = Zipf::new(count.0 as f64, exponent.0)?;
            Box::new(move |rng| (rng.sample::<f64, _>(ranks) as u64).to_string().into())
        }
        Keys::File(ref path) => {
            let text = crate::catalog::read(&setup.scenario.folder().join(path), 256 << 20)?;
            let lines = text
                .trim_start_matches('\u{feff}')
                .split(['\r', '\n'])
                .map(str::trim);
            let keys: Vec<Arc<str>> = lines.filter(|key| !key.is_empty()).map(Arc::from).collect();
            if keys.is_empty() {
                return Err(format!("{} has no keys", path.display()).into());
            }
            let mut turn = keys.len() - 1;
            Box::new(move |_| {
                turn = (turn + 1) % keys.len();
                Arc::clone(&keys[turn])
            })
        }
    })
}
