//! Where members and keys land on the ring. Users' caches depend on this: it is a stored format.

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::Ring;
use crate::error::{ConfigError, ensure};

const MAX_VIRTUAL_NODES: u32 = 10_000;
const MAX_PROBES: u32 = 32;

/// Turns one probe into the next. It is odd, and its successive products are well spread.
const PROBE_STEP: u64 = 0xd134_2543_de82_ef95;

/// The settings of a [`Ring`]. Clients that must agree on placement need the same ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RingLayout {
    pub(super) virtual_nodes: u32,
    pub(super) probes: u32,
    hash: Hash,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Hash {
    Xxh3,
    #[cfg(feature = "dubbo")]
    DubboMd5,
}

impl RingLayout {
    /// 160 virtual nodes and 3 probes.
    pub fn new() -> Self {
        Self {
            virtual_nodes: 160,
            probes: 3,
            hash: Hash::Xxh3,
        }
    }

    /// Dubbo's placement: MD5, one probe, and every weight above zero alike. Members are named
    /// `host:port`, and [`virtual_nodes`](Self::virtual_nodes) is `hash.nodes`.
    #[cfg(feature = "dubbo")]
    pub fn dubbo() -> Self {
        Self {
            hash: Hash::DubboMd5,
            ..Self::new().probes(1)
        }
    }

    /// The points of each member, from 1 to 10,000. Each takes 14 bytes; four times as many halve
    /// the unevenness.
    #[must_use]
    pub fn virtual_nodes(mut self, virtual_nodes: u32) -> Self {
        self.virtual_nodes = virtual_nodes;
        self
    }

    /// How many places a key tries, from 1 to 32. One gives the textbook ring; three halve its
    /// unevenness.
    #[must_use]
    pub fn probes(mut self, probes: u32) -> Self {
        self.probes = probes;
        self
    }

    /// A ring of named, weighted members.
    pub fn build<N: AsRef<str>>(
        self,
        members: impl IntoIterator<Item = (N, u32)>,
    ) -> Result<Ring, ConfigError> {
        self.validate()?;
        Ring::empty(self).with_members(members)
    }

    pub(crate) fn validate(self) -> Result<(), ConfigError> {
        let Self {
            virtual_nodes,
            probes,
            hash,
        } = self;
        ensure!(
            (1..=MAX_VIRTUAL_NODES).contains(&virtual_nodes),
            "virtual nodes must be from 1 to {MAX_VIRTUAL_NODES}, not {virtual_nodes}"
        );
        ensure!(
            (1..=MAX_PROBES).contains(&probes),
            "probes must be from 1 to {MAX_PROBES}, not {probes}"
        );
        ensure!(
            hash == Hash::Xxh3 || (virtual_nodes >= 4 && probes == 1),
            "Dubbo's ring takes one probe and at least 4 virtual nodes"
        );
        Ok(())
    }

    /// The weight that placement goes by.
    pub(super) fn weight(self, weight: u32) -> u32 {
        if self.hash == Hash::Xxh3 {
            weight
        } else {
            weight.min(1)
        }
    }

    pub(super) fn for_each_position(self, name: &str, mut visit: impl FnMut(u32)) {
        match self.hash {
            Hash::Xxh3 => {
                let identity = xxh3_64(name.as_bytes());
                for node in 0..self.virtual_nodes {
                    visit((xxh3_64_with_seed(&node.to_le_bytes(), identity) >> 32) as u32);
                }
            }
            #[cfg(feature = "dubbo")]
            Hash::DubboMd5 => (0..self.virtual_nodes / 4)
                .flat_map(|round| md5_words(format!("{name}{round}").as_bytes()))
                .for_each(visit),
        }
    }

    /// The positions that `key` tries.
    #[inline(always)]
    pub(in crate::balance) fn probes_of(self, key: &[u8]) -> Probes {
        let hash = match self.hash {
            Hash::Xxh3 => xxh3_64(key),
            #[cfg(feature = "dubbo")]
            Hash::DubboMd5 => u64::from(md5_words(key)[0]) << 32,
        };
        Probes {
            hash,
            left: self.probes,
        }
    }
}

impl Default for RingLayout {
    fn default() -> Self {
        Self::new()
    }
}

/// The positions that one key tries.
#[derive(Clone, Copy)]
pub(in crate::balance) struct Probes {
    pub(in crate::balance) hash: u64,
    left: u32,
}

impl Iterator for Probes {
    type Item = u32;

    #[inline]
    fn next(&mut self) -> Option<u32> {
        self.left = self.left.checked_sub(1)?;
        let position = (self.hash >> 32) as u32;
        self.hash = self.hash.wrapping_mul(PROBE_STEP);
        Some(position)
    }
}

#[cfg(feature = "dubbo")]
#[inline(never)]
fn md5_words(text: &[u8]) -> [u32; 4] {
    let digest = u128::from_le_bytes(<md5::Md5 as md5::Digest>::digest(text).into());
    [0, 32, 64, 96].map(|shift| (digest >> shift) as u32)
}
