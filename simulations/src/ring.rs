//! Ring studies: how evenly keys spread, and how many move when the fleet changes.

use std::collections::HashMap;
use std::net::SocketAddr;

use indicatif::ProgressBar;
use pingora_ketama::{Bucket, Continuum};
use rand::rngs::SmallRng;
use rand::{Rng, RngExt, SeedableRng};
use tower::BoxError;
use tower_cluster::balance::{Ring, RingLayout};

use crate::policy::{Peer, Policy};
use crate::report::{Chart, Findings, Metric, Row, Scale, Series};
use crate::scenario::{RingMeasure, RingStudy, Scenario};

const USUAL_VNODES: u32 = 160;

/// Addresses with weights. An address's port is its index, so that every placer can report it.
pub type Fleet = Vec<(SocketAddr, u32)>;

/// Maps keys to providers.
pub enum Placer {
    Ours(Ring),
    Ketama(Continuum),
    Modulo(Vec<SocketAddr>),
}

/// A provider's index is in its address, which is all that ketama gives back.
pub fn address(salt: u32, index: usize) -> SocketAddr {
    (
        ((salt << 8) | (index >> 16) as u32).to_be_bytes(),
        index as u16,
    )
        .into()
}

fn index_of(address: SocketAddr) -> usize {
    let high = match address {
        SocketAddr::V4(address) => address.ip().octets()[3],
        SocketAddr::V6(_) => 0,
    };
    usize::from(high) << 16 | usize::from(address.port())
}

impl Placer {
    pub fn new(policy: &Policy, vnodes: u32, fleet: &Fleet) -> Result<Self, BoxError> {
        // Ketama gives 160 points to each unit of weight, so weights go to it in lowest terms.
        let unit = fleet
            .iter()
            .fold(0, |unit, (_, weight)| greatest_divisor(unit, *weight))
            .max(1);
        let units = fleet
            .iter()
            .map(|&(address, weight)| (address, weight / unit))
            .filter(|(_, units)| *units > 0);
        if policy.peer.is_some()
            && units
                .clone()
                .map(|(_, units)| u64::from(units))
                .sum::<u64>()
                > 200_000
        {
            return Err("the weights add up to more than ketama and modulo can hold".into());
        }
        Ok(match policy.peer {
            Some(Peer::Ketama) => Self::Ketama(Continuum::new(
                &units
                    .map(|(address, units)| Bucket::new(address, units))
                    .collect::<Vec<_>>(),
            )),
            Some(_) => Self::Modulo(
                units
                    .flat_map(|(address, units)| std::iter::repeat_n(address, units as usize))
                    .collect(),
            ),
            None => {
                let layout = policy
                    .probes
                    .into_iter()
                    .fold(RingLayout::new().virtual_nodes(vnodes), RingLayout::probes);
                Self::Ours(
                    layout.build(
                        fleet
                            .iter()
                            .map(|(address, weight)| (address.to_string(), *weight)),
                    )?,
                )
            }
        })
    }

    /// A function from a key to its provider's index.
    pub fn owners(&self) -> impl Fn(&[u8]) -> Option<usize> {
        // Parsing a name for each key would take longer than the lookup.
        let mut indexes = HashMap::<_, _, xxhash_rust::xxh3::Xxh3DefaultBuilder>::default();
        if let Self::Ours(ring) = self {
            indexes.extend(
                ring.members()
                    .map(|(name, _)| (name.as_ptr(), name.parse().ok().map(index_of))),
            );
        }
        move |key| match self {
            Self::Ours(ring) => indexes[&ring.owner(key)?.as_ptr()],
            Self::Ketama(continuum) => continuum.node(key).map(index_of),
            Self::Modulo(slots) => Some(index_of(
                slots[xxhash_rust::xxh3::xxh3_64(key).checked_rem(slots.len() as u64)? as usize],
            )),
        }
    }
}

fn greatest_divisor(first: u32, second: u32) -> u32 {
    if second == 0 {
        first
    } else {
        greatest_divisor(second, first % second)
    }
}

/// One size of ring, and the fleets and keys that every policy gets for it.
struct Trial<'a> {
    study: &'a RingStudy,
    nodes: usize,
    vnodes: u32,
    seed: u64,
}

impl Trial<'_> {
    fn fleets(&self) -> impl Iterator<Item = (Fleet, SmallRng)> {
        let mut rng = SmallRng::seed_from_u64(self.seed);
        (0..(self.study.providers_per_case.0 as usize / self.nodes).max(1)).map(move |_| {
            let salt = rng.random();
            let weights = self
                .study
                .weights
                .iter()
                .map(|weight| weight.0 as u32)
                .cycle()
                .chain(std::iter::repeat(1));
            // One more than the fleet, to be the newcomer.
            let fleet = (0..=self.nodes)
                .map(|index| address(salt, index))
                .zip(weights)
                .collect();
            (fleet, SmallRng::seed_from_u64(rng.next_u64()))
        })
    }

    fn keys(&self, mut rng: SmallRng) -> impl Iterator<Item = [u8; 8]> {
        (0..self.study.keys_per_provider.0 * self.nodes as u64)
            .map(move |_| rng.next_u64().to_le_bytes())
    }

    /// The mean, over the fleets, of the standard deviation and the greatest of share ÷ fair share.
    fn spread(&self, policy: &Policy) -> Result<Vec<(Metric, f64)>, BoxError> {
        let (mut spread, mut hottest, mut fleets) = (0.0, 0.0, 0.0);
        for (mut fleet, rng) in self.fleets() {
            fleet.pop();
            let (placer, mut counts) = (
                Placer::new(policy, self.vnodes, &fleet)?,
                vec![0.0; self.nodes],
            );
            let owner = placer.owners();
            self.keys(rng)
                .filter_map(|key| owner(&key))
                .for_each(|index| counts[index] += 1.0);
            let per_weight = counts.iter().sum::<f64>() / total_weight(&fleet);
            let loads = counts
                .iter()
                .zip(&fleet)
                .map(|(count, (_, weight))| count / (per_weight * f64::from(*weight)));
            spread += (loads.clone().map(|load| (load - 1.0).powi(2)).sum::<f64>()
                / self.nodes as f64)
                .sqrt();
            hottest += loads.fold(0.0, f64::max);
            fleets += 1.0;
        }
        Ok(vec![
            (Metric::Spread, spread / fleets),
            (Metric::Hottest, hottest / fleets),
        ])
    }

    fn churn(&self, policy: &Policy, change: &str) -> Result<Vec<(Metric, f64)>, BoxError> {
        let (mut moved, mut stray, mut ideal, mut keys) = (0.0, 0.0, 0.0, 0.0);
        for (mut after, rng) in self.fleets() {
            let before = after[..self.nodes].to_vec();
            let changed = if change == "join" {
                self.nodes
            } else {
                self.nodes / 2
            };
            match change {
                "join" => {}
                "leave" => after[changed].1 = 0,
                _ => after[changed].1 *= 2,
            }
            after.truncate(self.nodes.max(changed + 1));
            let share = |fleet: &Fleet| {
                fleet
                    .get(changed)
                    .map_or(0.0, |(_, weight)| f64::from(*weight) / total_weight(fleet))
            };
            let placers = [
                Placer::new(policy, self.vnodes, &before)?,
                Placer::new(policy, self.vnodes, &after)?,
            ];
            let ([was, is], step) = (
                placers.each_ref().map(Placer::owners),
                (share(&after) - share(&before)).abs(),
            );
            for (from, to) in self.keys(rng).map(|key| (was(&key), is(&key))) {
                (keys, ideal) = (keys + 1.0, ideal + step);
                moved += f64::from(from != to);
                stray += f64::from(from != to && from != Some(changed) && to != Some(changed));
            }
        }
        Ok(vec![
            (Metric::Moved, moved / keys),
            (Metric::IdealMoved, ideal / keys),
            (Metric::Stray, stray / keys),
        ])
    }
}

fn total_weight(fleet: &Fleet) -> f64 {
    fleet.iter().map(|(_, weight)| f64::from(*weight)).sum()
}

pub fn run(
    scenario: &Scenario,
    study: &RingStudy,
    seed: u64,
    progress: &ProgressBar,
    findings: &mut Findings,
) -> Result<(), BoxError> {
    let mut sizes: Vec<u32> = study.vnodes.iter().map(|vnodes| vnodes.0 as u32).collect();
    sizes.extend(sizes.is_empty().then_some(USUAL_VNODES));
    let changes: &[&str] = if study.measure == RingMeasure::Churn {
        &["join", "leave", "reweight"]
    } else {
        &[""]
    };
    progress.set_length(
        (study.nodes.len() * sizes.len() * changes.len() * scenario.policies.len()) as u64,
    );
    for nodes in study.nodes.iter().map(|nodes| nodes.0 as usize) {
        let mut curves: Vec<_> = scenario
            .policies
            .iter()
            .map(|policy| Series::named(&policy.name))
            .collect();
        for (&vnodes, change) in sizes
            .iter()
            .flat_map(|vnodes| changes.iter().map(move |change| (vnodes, *change)))
        {
            let trial = Trial {
                study,
                nodes,
                vnodes,
                seed,
            };
            let parts = [
                Some(change.to_owned()).filter(|change| !change.is_empty()),
                (change.is_empty() || study.nodes.len() > 1).then(|| nodes.to_string()),
                (sizes.len() > 1).then(|| format!("× {vnodes} vnodes")),
            ];
            let case = parts.into_iter().flatten().collect::<Vec<_>>().join(" ");
            for (policy, curve) in scenario.policies.iter().zip(&mut curves) {
                progress.inc(1);
                // Ketama's number of points is fixed.
                if policy.peer == Some(Peer::Ketama) && vnodes != USUAL_VNODES {
                    continue;
                }
                let metrics = if change.is_empty() {
                    trial.spread(policy)?
                } else {
                    trial.churn(policy, change)?
                };
                curve.points.push((vnodes.into(), metrics[0].1));
                findings.rows.push(Row::new(&case, &policy.name, metrics));
            }
        }
        if sizes.len() > 1 && study.measure == RingMeasure::Spread {
            let axes = [
                ("virtual nodes", Scale::Log),
                ("spread of the shares", Scale::Log),
            ];
            findings.charts.push(Chart::lines(
                format!("Unevenness of {nodes} providers"),
                axes,
                curves,
            ));
        }
    }
    match study.measure {
        RingMeasure::Churn => findings.charts.push(findings.bars(
            "Keys moved",
            Metric::Moved,
            Some(Metric::IdealMoved),
        )),
        RingMeasure::Spread if sizes.len() == 1 => {
            findings
                .charts
                .push(findings.bars("Unevenness, by fleet size", Metric::Spread, None))
        }
        RingMeasure::Spread => {}
    }
    findings.charts.extend(arcs(study, &sizes, seed)?);
    Ok(())
}

/// Who owns which arc of a small textbook ring, as its virtual nodes grow.
fn arcs(study: &RingStudy, sizes: &[u32], seed: u64) -> Result<Option<Chart>, BoxError> {
    let Some(nodes) = study
        .nodes
        .iter()
        .map(|nodes| nodes.0 as usize)
        .filter(|&nodes| nodes <= 3)
        .max()
    else {
        return Ok(None);
    };
    let ring = |&vnodes: &u32| {
        let members = (0..nodes).map(|index| (address(seed as u32, index).to_string(), 1));
        let ring = RingLayout::new()
            .virtual_nodes(vnodes)
            .probes(1)
            .build(members)?;
        let ends = ring.points().map(|(position, name)| {
            Ok((
                f64::from(position) / 2_f64.powi(32),
                index_of(name.parse()?),
            ))
        });
        Ok((
            format!("{vnodes} each"),
            ends.collect::<Result<_, BoxError>>()?,
        ))
    };
    let shown = sizes
        .iter()
        .filter(|&&vnodes| vnodes <= 200)
        .step_by(sizes.len().div_ceil(4));
    let rings = shown.map(ring).collect::<Result<Vec<_>, BoxError>>()?;
    Ok((!rings.is_empty()).then(|| {
        Chart::arcs(
            format!("The arcs of {nodes} providers, with one probe"),
            rings,
        )
    }))
}
