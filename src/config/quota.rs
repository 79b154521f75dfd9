//! A quota, wherever a file gives one.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Deserializer};

use super::set;
use super::value::{KeySource, Rate, ShortOrLong, Span, ensure_used};
use crate::error::{ConfigError, ensure};
use crate::limit::{
    Algorithm, AnyQuota, Concurrency, FixedWindow, Keyed, LeakyBucket, Quota, SlidingWindow,
    TokenBucket, WarmUp,
};

const MAX_STACK: usize = 16;

/// What a quota needs from the rest of its file.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Context {
    #[cfg(feature = "redis")]
    pub(super) store: Option<crate::limit::shared::Store>,
}

/// A quota as a file gives it: a rate such as `"100/s"`, a table, or a list of limits to stack.
#[derive(Clone, PartialEq)]
pub(super) struct QuotaConfig(Arc<[Limit]>);

impl QuotaConfig {
    /// Its limits, with those of their exceptions.
    pub(super) fn limits(&self) -> Vec<&Limit> {
        let exceptions = self
            .0
            .iter()
            .flat_map(|limit| limit.except.values())
            .flat_map(Self::limits);
        self.0.iter().chain(exceptions).collect()
    }

    pub(super) fn within(&self, context: &Context) -> AnyQuota {
        AnyQuota::all(self.0.iter().map(|limit| limit.quota(context)))
            .unwrap_or_else(super::sentinel::unlimited)
            .made_from((self.clone(), context.clone()))
    }
}

impl FromStr for QuotaConfig {
    type Err = ConfigError;

    fn from_str(rate: &str) -> Result<Self, ConfigError> {
        Limit {
            rate: Some(rate.parse()?),
            ..Limit::default()
        }
        .try_into()
    }
}

impl TryFrom<Limit> for QuotaConfig {
    type Error = ConfigError;

    fn try_from(limit: Limit) -> Result<Self, ConfigError> {
        limit.check().map(|()| Self([limit].into()))
    }
}

impl<'de> Deserialize<'de> for QuotaConfig {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Stack;
        impl<'de> serde::de::Visitor<'de> for Stack {
            type Value = QuotaConfig;

            fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(r#"a rate such as "100/s", a table, or a list of those"#)
            }

            fn visit_str<E: serde::de::Error>(self, rate: &str) -> Result<QuotaConfig, E> {
                rate.parse().map_err(E::custom)
            }

            fn visit_map<A: serde::de::MapAccess<'de>>(
                self,
                table: A,
            ) -> Result<QuotaConfig, A::Error> {
                ShortOrLong::<QuotaConfig, Limit>::expecting("").visit_map(table)
            }

            fn visit_seq<A: serde::de::SeqAccess<'de>>(
                self,
                mut list: A,
            ) -> Result<QuotaConfig, A::Error> {
                let mut limits = Vec::new();
                while let Some(QuotaConfig(more)) = list.next_element()? {
                    limits.extend_from_slice(&more);
                    if limits.len() > MAX_STACK {
                        return Err(serde::de::Error::custom(format_args!(
                            "at most {MAX_STACK} limits can be stacked"
                        )));
                    }
                }
                Ok(QuotaConfig(limits.into()))
            }
        }
        deserializer.deserialize_any(Stack)
    }
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Limit {
    algorithm: Option<Kind>,
    rate: Option<Rate>,
    burst: Option<u32>,
    buckets: Option<u32>,
    period: Option<Span>,
    paced: bool,
    in_flight: Option<u32>,
    pub(super) per_key: Option<KeySource>,
    except: BTreeMap<String, QuotaConfig>,
    max_keys: Option<usize>,
    exempt_keyless: bool,
    reserve: Option<f64>,
    reserve_for: Option<u8>,
    refuse_after: Option<Span>,
    pub(super) shared: Option<String>,
    exact: bool,
    outage: Option<OutageKind>,
    first_share: Option<f64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum OutageKind {
    #[default]
    Share,
    Refuse,
    Allow,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Kind {
    TokenBucket,
    LeakyBucket,
    FixedWindow,
    SlidingWindow,
    WarmUp,
    Concurrency,
}

impl Limit {
    fn kind(&self) -> Kind {
        self.algorithm.unwrap_or(match self.in_flight {
            Some(_) => Kind::Concurrency,
            None => Kind::TokenBucket,
        })
    }

    fn check(&self) -> Result<(), ConfigError> {
        let (kind, is_keyed, is_shared) =
            (self.kind(), self.per_key.is_some(), self.shared.is_some());
        ensure_used(
            "a limit without `shared`",
            &[
                ("exact", self.exact, is_shared),
                ("outage", self.outage.is_some(), is_shared),
                ("first_share", self.first_share.is_some(), is_shared),
            ],
        )?;
        ensure_used(
            "this algorithm",
            &[
                ("rate", self.rate.is_some(), kind != Kind::Concurrency),
                (
                    "in_flight",
                    self.in_flight.is_some(),
                    kind == Kind::Concurrency,
                ),
                ("burst", self.burst.is_some(), kind == Kind::TokenBucket),
                (
                    "buckets",
                    self.buckets.is_some(),
                    matches!(kind, Kind::SlidingWindow | Kind::WarmUp),
                ),
                ("period", self.period.is_some(), kind == Kind::WarmUp),
                ("paced", self.paced, kind == Kind::WarmUp),
                (
                    "shared",
                    is_shared,
                    !matches!(kind, Kind::WarmUp | Kind::Concurrency),
                ),
            ],
        )?;
        ensure_used(
            "a limit without `per_key`",
            &[
                ("except", !self.except.is_empty(), is_keyed),
                ("max_keys", self.max_keys.is_some(), is_keyed),
                ("exempt_keyless", self.exempt_keyless, is_keyed),
            ],
        )?;
        ensure_used(
            "a limit without `reserve`",
            &[(
                "reserve_for",
                self.reserve_for.is_some(),
                self.reserve.is_some(),
            )],
        )?;
        ensure!(
            self.rate.is_some() || self.in_flight.is_some(),
            "a limit needs a `rate`, or `in_flight` for concurrency"
        );
        let counted = match (kind, self.rate) {
            (Kind::FixedWindow | Kind::SlidingWindow, Some(rate)) => rate.count,
            (Kind::WarmUp, Some(rate)) => rate.per_second(),
            _ => 1.0,
        };
        ensure!(
            counted.fract() == 0.0 && counted <= u32::MAX.into(),
            "a window counts whole permits, and a warm-up whole permits a second, not {counted}"
        );
        self.quota(&Context::default()).validate()
    }

    fn quota(&self, context: &Context) -> AnyQuota {
        let rate @ Rate { count, period } = self.rate.unwrap_or(Rate {
            count: 0.0,
            period: Default::default(),
        });
        let quota = match self.kind() {
            Kind::TokenBucket => self.shareable(
                set(
                    TokenBucket::new(count, period),
                    self.burst,
                    TokenBucket::burst,
                ),
                context,
            ),
            Kind::LeakyBucket => self.shareable(LeakyBucket::new(count, period), context),
            Kind::FixedWindow => self.shareable(FixedWindow::new(count as u32, period), context),
            Kind::SlidingWindow => self.shareable(
                set(
                    SlidingWindow::new(count as u32, period),
                    self.buckets,
                    SlidingWindow::buckets,
                ),
                context,
            ),
            Kind::WarmUp => {
                let ramp = set(
                    WarmUp::per_second(rate.per_second() as u32),
                    self.buckets,
                    WarmUp::buckets,
                );
                let ramp = set(ramp, self.period, |ramp, period| ramp.period(period.0));
                self.keyed(if self.paced { ramp.paced() } else { ramp }, context)
            }
            Kind::Concurrency => self.keyed(
                Concurrency::new(self.in_flight.unwrap_or_default()),
                context,
            ),
        };
        let quota = set(quota, self.reserve, |quota, share| {
            AnyQuota::new(quota.reserve(share, self.reserve_for.unwrap_or(1)))
        });
        set(quota, self.refuse_after, |quota, wait| {
            AnyQuota::new(quota.refuse_after(wait.0))
        })
    }

    #[cfg(feature = "redis")]
    fn shareable(
        &self,
        algorithm: impl Algorithm + crate::limit::shared::Shareable,
        context: &Context,
    ) -> AnyQuota {
        use crate::limit::shared::{Outage, Shared};
        let Some((name, store)) = self.shared.as_ref().zip(context.store.as_ref()) else {
            return self.keyed(algorithm, context);
        };
        let shared = set(
            algorithm.shared(store, name),
            self.first_share,
            Shared::first_share,
        );
        let shared = shared.on_outage(match self.outage.unwrap_or_default() {
            OutageKind::Share => Outage::Share,
            OutageKind::Refuse => Outage::Refuse,
            OutageKind::Allow => Outage::Allow,
        });
        self.keyed(if self.exact { shared.exact() } else { shared }, context)
    }

    #[cfg(not(feature = "redis"))]
    fn shareable(&self, algorithm: impl Algorithm, context: &Context) -> AnyQuota {
        self.keyed(algorithm, context)
    }

    fn keyed(&self, algorithm: impl Algorithm, context: &Context) -> AnyQuota {
        let Some(source) = &self.per_key else {
            return AnyQuota::new(algorithm);
        };
        let keyed = algorithm.per_key().key_name(source.name());
        let keyed = set(keyed, self.max_keys, Keyed::max_keys);
        let keyed = self.except.iter().fold(keyed, |keyed, (key, quota)| {
            keyed.except(key, quota.within(context))
        });
        AnyQuota::new(if self.exempt_keyless {
            keyed.exempt_keyless()
        } else {
            keyed
        })
    }
}
