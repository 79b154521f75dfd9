//! Replays answers recorded from Dubbo's and Sentinel's own classes. Each file explains its format.
//! They are read from `$VECTORS_DIR`, by default `tests/vectors`.

mod dubbo_balancing;
#[cfg(feature = "config")]
mod dubbo_routing;
mod sentinel_flow;

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::path::PathBuf;
use std::task::{Context, Poll};

use serde::de::DeserializeOwned;
use serde_json::Value;

/// The binding cases of a file: those that do not record a quirk.
fn cases<T: DeserializeOwned>(file: &str) -> Vec<T> {
    let default = || PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/vectors");
    let path = std::env::var_os("VECTORS_DIR")
        .map_or_else(default, PathBuf::from)
        .join(file);
    let text = std::fs::read_to_string(&path)
        .unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    let document: Value = serde_json::from_str(&text).unwrap();
    let binding = document["cases"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|case| case.get("quirk").is_none());
    let cases: Vec<_> = binding.map(|case| T::deserialize(case).unwrap()).collect();
    assert!(!cases.is_empty(), "{file} has no cases");
    cases
}

/// A provider that answers with its name.
struct Named(String);

impl<Req> tower::Service<Req> for Named {
    type Response = String;
    type Error = Infallible;
    type Future = Ready<Result<String, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Req) -> Self::Future {
        ready(Ok(self.0.clone()))
    }
}
