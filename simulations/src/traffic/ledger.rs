//! What happened, as the providers and the callers saw it. Nothing here asks the library.

use std::collections::VecDeque;

use hdrhistogram::Histogram;

use super::world::Server;
use crate::report::Metric;
use crate::scenario::{Setup, total_quota};

const SECOND: u64 = 1_000_000_000;
const BINS: usize = 240;
/// Where a refused or failed call is put, so that it ranks as the slowest.
const NEVER_MICROS: u64 = 1 << 50;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Answered,
    Refused,
    Failed,
}

#[derive(Clone)]
pub struct Ledger {
    latencies: Histogram<u64>,
    accounts: Vec<Account>,
    bins: Vec<Bin>,
    bin_nanos: u64,
    last_second: VecDeque<u64>,
    peak: usize,
    queued: (u64, f64),
    errors: u64,
    refused: u64,
    avoidable: u64,
    /// High-priority calls, and those of them that were refused.
    urgent: (u64, u64),
}

#[derive(Clone)]
struct Account {
    sent: u64,
    weight: f64,
    is_watched: bool,
    allowance: Option<Allowance>,
}

/// What a provider's quota has left, going by the calls that reached it.
#[derive(Clone, Copy)]
struct Allowance {
    per_nano: f64,
    burst: f64,
    left: f64,
    at: u64,
}

impl Allowance {
    fn left(self, now: u64) -> f64 {
        self.burst
            .min(self.left + (now - self.at) as f64 * self.per_nano)
    }
}

#[derive(Clone, Copy, Default)]
struct Bin {
    sent: u64,
    watched: u64,
    answered: u64,
}

impl Ledger {
    pub fn new(setup: &Setup<'_>, servers: &[Server]) -> Self {
        let account = |Server { group, .. }: &Server| Account {
            sent: 0,
            weight: group.weight.into(),
            is_watched: setup.scenario.watch.as_ref() == Some(&group.name),
            allowance: group.quota.map(|quota| {
                let burst = group
                    .burst
                    .map_or(quota.count.floor().max(1.0), |burst| burst.0 as f64);
                Allowance {
                    per_nano: quota.per_second() / 1e9,
                    burst,
                    left: burst,
                    at: 0,
                }
            }),
        };
        Self {
            latencies: Histogram::new_with_max(NEVER_MICROS, 3).expect("the bounds are constants"),
            accounts: servers.iter().map(account).collect(),
            bins: vec![Bin::default(); BINS + 1],
            bin_nanos: ((setup.seconds() * 1e9) as u64 / BINS as u64).max(1),
            last_second: VecDeque::new(),
            peak: 0,
            queued: (0, 0.0),
            errors: 0,
            refused: 0,
            avoidable: 0,
            urgent: (0, 0),
        }
    }

    /// The last bin takes whatever comes after the last arrival, and is not charted.
    fn bin(&mut self, now: u64) -> &mut Bin {
        &mut self.bins[((now / self.bin_nanos) as usize).min(BINS)]
    }

    pub fn sent(&mut self, server: usize, now: u64) {
        let account = &mut self.accounts[server];
        account.sent += 1;
        if let Some(allowance) = &mut account.allowance {
            (allowance.left, allowance.at) = (allowance.left(now) - 1.0, now);
        }
        let is_watched = account.is_watched;
        let bin = self.bin(now);
        (bin.sent, bin.watched) = (bin.sent + 1, bin.watched + u64::from(is_watched));
        while self
            .last_second
            .pop_front_if(|sent| *sent + SECOND <= now)
            .is_some()
        {}
        self.last_second.push_back(now);
        self.peak = self.peak.max(self.last_second.len());
    }

    pub fn queued_for(&mut self, nanos: u64) {
        self.queued = (self.queued.0 + 1, self.queued.1 + nanos as f64);
    }

    pub fn ended(&mut self, verdict: Verdict, is_urgent: bool, arrived: u64, now: u64) {
        let (answered, refused) = (verdict == Verdict::Answered, verdict == Verdict::Refused);
        self.latencies.saturating_record(if answered {
            (now - arrived) / 1000
        } else {
            NEVER_MICROS
        });
        self.bin(now).answered += u64::from(answered);
        self.errors += u64::from(!answered);
        self.refused += u64::from(refused);
        self.urgent = (
            self.urgent.0 + u64::from(is_urgent),
            self.urgent.1 + u64::from(is_urgent && refused),
        );
        // The margin covers rounding in this ledger's own sums.
        let has_token = |account: &Account| {
            account
                .allowance
                .is_some_and(|allowance| allowance.left(now) >= 1.0 + 1e-6)
        };
        self.avoidable += u64::from(refused && self.accounts.iter().any(has_token));
    }

    /// Infinite if that many calls got no good reply.
    fn millis_at(&self, quantile: f64) -> f64 {
        let micros = self.latencies.value_at_quantile(quantile);
        if micros >= NEVER_MICROS {
            f64::INFINITY
        } else {
            micros as f64 / 1000.0
        }
    }

    pub fn metrics(&self, setup: &Setup<'_>) -> Vec<(Metric, f64)> {
        let (calls, sent) = (
            setup.calls as f64,
            self.accounts
                .iter()
                .map(|account| account.sent)
                .sum::<u64>() as f64,
        );
        let shares = || self.shares().zip(self.fair_shares());
        let mut metrics = vec![
            (Metric::Calls, calls),
            (Metric::P50Ms, self.millis_at(0.5)),
            (Metric::P99Ms, self.millis_at(0.99)),
            (Metric::P999Ms, self.millis_at(0.999)),
            (
                Metric::MeanWaitMs,
                self.queued.1 / self.queued.0.max(1) as f64 / 1e6,
            ),
            (Metric::ExtraLoad, (sent / calls - 1.0).max(0.0)),
            (Metric::ErrorRate, self.errors as f64 / calls),
            (Metric::Refused, self.refused as f64 / calls),
            (
                Metric::ShareError,
                shares()
                    .map(|(share, fair)| (share - fair).abs())
                    .fold(0.0, f64::max),
            ),
            (
                Metric::Hottest,
                shares()
                    .map(|(share, fair)| share / fair)
                    .fold(0.0, f64::max),
            ),
            (Metric::Peak, self.peak as f64),
        ];
        if let Some(quota) = total_quota(&setup.groups) {
            metrics.push((Metric::AvoidableRefusals, self.avoidable as f64 / calls));
            metrics.push((
                Metric::Goodput,
                (calls - self.errors as f64) / (quota * setup.seconds()),
            ));
        }
        if self.urgent.0 > 0 {
            metrics.push((
                Metric::HighPriorityRefused,
                self.urgent.1 as f64 / self.urgent.0 as f64,
            ));
        }
        if setup.scenario.watch.is_some() {
            metrics.push((
                Metric::WatchedShare,
                self.bins.iter().map(|bin| bin.watched).sum::<u64>() as f64 / sent.max(1.0),
            ));
        }
        metrics
    }

    pub fn shares(&self) -> impl Iterator<Item = f64> {
        let total = self
            .accounts
            .iter()
            .map(|account| account.sent)
            .sum::<u64>()
            .max(1);
        self.accounts
            .iter()
            .map(move |account| account.sent as f64 / total as f64)
    }

    pub fn fair_shares(&self) -> impl Iterator<Item = f64> {
        let total = self
            .accounts
            .iter()
            .map(|account| account.weight)
            .sum::<f64>()
            .max(1.0);
        self.accounts
            .iter()
            .map(move |account| account.weight / total)
    }

    pub fn percentiles(&self) -> Vec<(f64, f64)> {
        let quantiles = (3..=36).map(|step| 1.0 - 0.1_f64.powf(f64::from(step) / 10.0));
        quantiles
            .map(|quantile| (quantile, self.millis_at(quantile)))
            .collect()
    }

    /// A value for each run of `width` bins, at the run's end.
    fn over_time(&self, width: usize, mut value: impl FnMut(Bin) -> f64) -> Vec<(f64, f64)> {
        let add = |sum: Bin, bin: &Bin| Bin {
            sent: sum.sent + bin.sent,
            watched: sum.watched + bin.watched,
            answered: sum.answered + bin.answered,
        };
        let runs = self.bins[..BINS]
            .chunks(width)
            .map(|run| run.iter().fold(Bin::default(), add));
        (1..)
            .zip(runs)
            .map(|(run, sum)| (f64::from(run) * self.seconds_in(width), value(sum)))
            .collect()
    }

    fn seconds_in(&self, bins: usize) -> f64 {
        (self.bin_nanos * bins as u64) as f64 / 1e9
    }

    pub fn watched_share(&self) -> Vec<(f64, f64)> {
        match self.accounts.iter().any(|account| account.is_watched) {
            true => self.over_time(8, |bin| bin.watched as f64 / bin.sent.max(1) as f64),
            false => Vec::new(),
        }
    }

    pub fn goodput(&self) -> Vec<(f64, f64)> {
        self.over_time(4, |bin| bin.answered as f64 / self.seconds_in(4))
    }

    pub fn running_total(&self) -> Vec<(f64, f64)> {
        let mut total = 0;
        self.over_time(1, |bin| {
            total += bin.sent;
            total as f64
        })
    }
}
