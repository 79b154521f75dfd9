//! A quota as the script takes it, and the key that it is kept under. Both are a stored format.

use std::fmt::Write;
use std::time::Duration;

use sha2::{Digest, Sha256};

use crate::limit::algorithm::pace::Rate;
use crate::limit::algorithm::window_counter::Window;
use crate::limit::{LeakyBucket, SlidingWindow, TokenBucket};

const FORMAT_VERSION: u32 = 1;
/// A longer part of a key is replaced by its hash.
const MAX_PART_BYTES: usize = 128;

/// A client holds about this much of its own demand in permits.
pub(super) const HORIZON: Duration = Duration::from_millis(50);

/// What the three algorithms have in common.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Terms {
    pub(super) rate: Rate,
    pub(super) capacity: u32,
    window: Option<Window>,
    /// Spaces this client's own calls, within the permits that it has leased.
    pub(super) pacer: Option<LeakyBucket>,
}

impl From<TokenBucket> for Terms {
    fn from(bucket: TokenBucket) -> Self {
        Self {
            rate: bucket.rate,
            capacity: bucket.capacity(),
            window: None,
            pacer: None,
        }
    }
}

impl From<LeakyBucket> for Terms {
    /// In the store it is a bucket just deep enough to lease from.
    fn from(pacer: LeakyBucket) -> Self {
        let capacity = (2.0 * HORIZON.as_nanos() as f64 / pacer.rate.interval()) as u32;
        Self {
            rate: pacer.rate,
            capacity: if capacity < 4 { 1 } else { capacity },
            window: None,
            pacer: Some(pacer),
        }
    }
}

impl From<SlidingWindow> for Terms {
    fn from(window: SlidingWindow) -> Self {
        let rate = Rate {
            permits: window.limit.into(),
            period: window.length,
        };
        Self {
            rate,
            capacity: window.limit,
            window: Some(window.window()),
            pacer: None,
        }
    }
}

impl Terms {
    /// The most permits worth leasing at once. At 1 or less, each call is decided by itself.
    pub(super) fn largest_lease(&self) -> u64 {
        ((HORIZON.as_nanos() as f64 / self.rate.interval()) as u64)
            .min(u64::from(self.capacity) / 2)
    }

    /// The script's arguments after the least and the most.
    pub(super) fn arguments(&self) -> [f64; 4] {
        match self.window {
            None => [
                self.capacity.into(),
                0.0,
                1000.0 / self.rate.interval(),
                0.0,
            ],
            Some(Window {
                nanos,
                buckets,
                strict,
            }) => [
                self.capacity.into(),
                nanos as f64 / 1000.0,
                buckets.into(),
                strict.into(),
            ],
        }
    }

    /// The start of a key. Windows of different shapes cannot read each other's counts.
    pub(super) fn key_start(&self, prefix: &str, name: &str) -> String {
        let kind = match (self.window, self.pacer) {
            (None, None) => "bucket".to_owned(),
            (None, Some(_)) => "pace".to_owned(),
            (
                Some(Window {
                    nanos,
                    strict: true,
                    ..
                }),
                _,
            ) => format!("strict-{nanos}"),
            (Some(Window { nanos, buckets, .. }), _) => format!("window-{nanos}-{buckets}"),
        };
        format!(
            "{}:{FORMAT_VERSION}:{kind}:{}",
            escaped(prefix.as_bytes()),
            escaped(name.as_bytes())
        )
    }
}

/// The rest of a key.
pub(super) fn key_end(provider: &str, key: Option<&[u8]>) -> String {
    std::iter::once(provider.as_bytes())
        .chain(key)
        .map(|part| format!(":{}", escaped(part)))
        .collect()
}

/// Leaves no colon to split on and no brace to choose a slot by.
fn escaped(part: &[u8]) -> String {
    let mut text = String::new();
    if part.len() > MAX_PART_BYTES {
        text.push('#');
        Sha256::digest(part)
            .iter()
            .for_each(|byte| _ = write!(text, "{byte:02x}"));
        return text;
    }
    for &byte in part {
        match byte {
            b'-' | b'.' | b'_' | b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' => text.push(byte.into()),
            _ => _ = write!(text, "%{byte:02X}"),
        }
    }
    text
}
