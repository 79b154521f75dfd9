//! Values as people write them.

use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::marker::PhantomData;
use std::str::FromStr;
use std::time::Duration;

use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{self, Deserialize, DeserializeSeed, Deserializer, IntoDeserializer, Visitor};

use crate::error::{ConfigError, ensure};
use crate::key::Key;
use crate::policy::MethodPattern;
use crate::route::Invocation;

/// A length of time with its unit, such as `"500ms"`, `"1.5s"` or `"2m 30s"`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span(pub Duration);

impl FromStr for Span {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let message = |error| {
            format!(r#"expected a duration such as "500ms" or "2m", not {text:?} ({error})"#)
        };
        let span = humantime::parse_duration(text.trim())
            .map_err(|error| ConfigError::new(message(error)))?;
        ensure!(
            span <= crate::time::CENTURY,
            "a duration must be at most 100 years, not {text:?}"
        );
        Ok(Self(span))
    }
}

/// A duration, or `"none"` for no limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Timeout(pub(super) Option<Duration>);

impl FromStr for Timeout {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        match text.trim() {
            "none" => Ok(Self(None)),
            span => span.parse().map(|Span(span)| Self(Some(span))),
        }
    }
}

/// A method pattern as it was written, which is how the request's type judges it, and as it reads.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Method(pub(super) String, pub(super) MethodPattern);

impl FromStr for Method {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        text.parse().map(|pattern| Self(text.to_owned(), pattern))
    }
}

/// So many for each period, such as `"100/s"`, `"5/min"` or `"10/30s"`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rate {
    /// How many. It is positive.
    pub count: f64,
    /// In how long. It is not zero.
    pub period: Duration,
}

impl Rate {
    /// How many in one second.
    pub fn per_second(self) -> f64 {
        self.count / self.period.as_secs_f64()
    }
}

impl FromStr for Rate {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let rate = text.split_once('/').and_then(|(count, period)| {
            let (count, period) = (
                count.trim().replace('_', "").parse::<f64>().ok()?,
                period.trim(),
            );
            let one = if period.starts_with(|c: char| c.is_ascii_digit()) {
                ""
            } else {
                "1"
            };
            let Span(period) = format!("{one}{period}").parse().ok()?;
            (count > 0.0 && count.is_finite() && !period.is_zero())
                .then_some(Self { count, period })
        });
        let message =
            || format!(r#"expected a positive rate such as "100/s" or "5/min", not {text:?}"#);
        rate.ok_or_else(|| ConfigError::new(message()))
    }
}

/// Where in a request a key is.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum KeySource {
    Method,
    Attachment(String),
    /// Joined with no separator, as Dubbo's `hash.arguments` are.
    Arguments(Vec<usize>),
}

impl KeySource {
    /// Tells this key from others across reloads, and from every position.
    pub(super) fn name(&self) -> u64 {
        BuildHasherDefault::<DefaultHasher>::new().hash_one(self) | 1 << 63
    }

    pub(super) fn reader<Req: Invocation>(
        &self,
    ) -> impl Fn(&Req) -> Key<'_> + Send + Sync + use<Req> {
        let source = self.clone();
        move |call| match &source {
            Self::Method => call.method().into(),
            Self::Attachment(key) => call.attachment(key).into(),
            Self::Arguments(indexes) => {
                let arguments = indexes.iter().filter_map(|&index| call.argument(index));
                arguments
                    .reduce(|joined, next| joined + next)
                    .unwrap_or_default()
                    .into()
            }
        }
    }

    /// Reads the key as a decimal number.
    pub(super) fn number<Req: Invocation, N: FromStr>(
        &self,
    ) -> impl Fn(&Req) -> Option<N> + Send + Sync + use<Req, N> {
        let read = self.reader();
        move |call| std::str::from_utf8(read(call).bytes()?).ok()?.parse().ok()
    }
}

impl FromStr for KeySource {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let source = match text
            .split_once(':')
            .map(|(kind, name)| (kind.trim(), name.trim()))
        {
            None if text.trim() == "method" => Some(Self::Method),
            Some(("header", name)) if !name.chars().all(is_in_header_name) => None,
            Some(("header" | "attachment", name)) if !name.is_empty() => {
                Some(Self::Attachment(name.to_owned()))
            }
            Some(("argument" | "arguments", list)) => list
                .split(',')
                .map(|index| index.trim().parse().ok())
                .collect::<Option<_>>()
                .map(Self::Arguments),
            _ => None,
        };
        let message = || {
            format!(
                r#"expected "method", "header:NAME", "attachment:NAME" or "arguments:0,1", not {text:?}"#
            )
        };
        source.ok_or_else(|| ConfigError::new(message()))
    }
}

/// HTTP's token characters, and the colon of `:path`.
fn is_in_header_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || "!#$%&'*+-.^_`|~:".contains(character)
}

/// Reads a value from a string, and any table or list through `Long`.
pub(super) struct ShortOrLong<T, Long>(&'static str, PhantomData<(T, Long)>);

impl<T, Long> ShortOrLong<T, Long> {
    pub(super) fn expecting(what: &'static str) -> Self {
        Self(what, PhantomData)
    }
}

impl<'de, T, Long> Visitor<'de> for ShortOrLong<T, Long>
where
    T: FromStr<Err = ConfigError> + TryFrom<Long, Error: fmt::Display>,
    Long: Deserialize<'de>,
{
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<T, A::Error> {
        Long::deserialize(MapAccessDeserializer::new(map))?
            .try_into()
            .map_err(de::Error::custom)
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, list: A) -> Result<T, A::Error> {
        Long::deserialize(SeqAccessDeserializer::new(list))?
            .try_into()
            .map_err(de::Error::custom)
    }
}

struct FromText<T>(&'static str, PhantomData<T>);

impl<T: FromStr<Err = ConfigError>> Visitor<'_> for FromText<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }
}

macro_rules! deserialize_from_text {
    ($($value:ty => $expected:literal,)*) => {$(
        impl<'de> Deserialize<'de> for $value {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_str(FromText($expected, PhantomData))
            }
        }
    )*};
}

deserialize_from_text! {
    Span => r#"a duration with its unit, such as "500ms""#,
    Timeout => r#"a duration with its unit, such as "500ms", or "none""#,
    Method => r#"a method such as "shop.Cart/Get""#,
    Rate => r#"a rate with its unit, such as "100/s""#,
    KeySource => r#"a key such as "header:x-user""#,
    crate::route::Condition => r#"a condition such as "method = get => zone = east""#,
    super::address_pattern::AddressPattern => r#"an address such as "10.0.0.7:80""#,
}

/// A plain value such as `false` or `10`, or else the longer form of a setting.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum PlainOr<P, T> {
    Plain(P),
    Full(T),
}

impl<'de, P: Deserialize<'de>, T: Deserialize<'de>> Deserialize<'de> for PlainOr<P, T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // Unlike `#[serde(untagged)]`, this keeps the error of the form that was meant.
        struct ByShape<P, T>(PhantomData<(P, T)>);
        impl<'de, P: Deserialize<'de>, T: Deserialize<'de>> Visitor<'de> for ByShape<P, T> {
            type Value = PlainOr<P, T>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a flag, a whole number, text, a list or a table")
            }

            fn visit_bool<E: de::Error>(self, flag: bool) -> Result<Self::Value, E> {
                P::deserialize(flag.into_deserializer()).map(PlainOr::Plain)
            }

            fn visit_i64<E: de::Error>(self, number: i64) -> Result<Self::Value, E> {
                P::deserialize(number.into_deserializer()).map(PlainOr::Plain)
            }

            fn visit_u64<E: de::Error>(self, number: u64) -> Result<Self::Value, E> {
                P::deserialize(number.into_deserializer()).map(PlainOr::Plain)
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
                T::deserialize(text.into_deserializer()).map(PlainOr::Full)
            }

            fn visit_seq<A: de::SeqAccess<'de>>(self, list: A) -> Result<Self::Value, A::Error> {
                T::deserialize(SeqAccessDeserializer::new(list)).map(PlainOr::Full)
            }

            fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
                T::deserialize(MapAccessDeserializer::new(map)).map(PlainOr::Full)
            }
        }
        deserializer.deserialize_any(ByShape(PhantomData))
    }
}

/// Reads a list, and runs `check` on each item while the parser still knows that item's line.
pub(super) fn deserialize_list<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
    expecting: &'static str,
    mut check: impl FnMut(&T) -> Result<(), ConfigError>,
) -> Result<Vec<T>, D::Error> {
    type Check<'a, T> = &'a mut dyn FnMut(&T) -> Result<(), ConfigError>;
    struct List<'a, T>(&'static str, Check<'a, T>);
    struct Item<'a, T>(Check<'a, T>);

    impl<'de, T: Deserialize<'de>> Visitor<'de> for List<'_, T> {
        type Value = Vec<T>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str(self.0)
        }

        fn visit_seq<A: de::SeqAccess<'de>>(self, mut list: A) -> Result<Vec<T>, A::Error> {
            std::iter::from_fn(|| list.next_element_seed(Item(self.1)).transpose()).collect()
        }
    }

    impl<'de, T: Deserialize<'de>> DeserializeSeed<'de> for Item<'_, T> {
        type Value = T;

        fn deserialize<D: Deserializer<'de>>(self, item: D) -> Result<T, D::Error> {
            item.deserialize_newtype_struct("item", self)
        }
    }

    impl<'de, T: Deserialize<'de>> Visitor<'de> for Item<'_, T> {
        type Value = T;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an item")
        }

        fn visit_newtype_struct<D: Deserializer<'de>>(self, item: D) -> Result<T, D::Error> {
            let item = T::deserialize(item)?;
            (self.0)(&item).map(|()| item).map_err(de::Error::custom)
        }
    }

    deserializer.deserialize_seq(List(expecting, &mut check))
}

/// Implements `Deserialize` for a type whose derived form is `#[serde(remote = "Self")]`, and runs
/// its `check`, so that a bad value is reported with its line.
macro_rules! deserialize_checked {
    ($section:ty) => {
        impl<'de> serde::Deserialize<'de> for $section {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                struct Checked;
                impl<'de> serde::de::Visitor<'de> for Checked {
                    type Value = $section;

                    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                        f.write_str("a table of settings")
                    }

                    fn visit_map<A: serde::de::MapAccess<'de>>(
                        self,
                        map: A,
                    ) -> Result<$section, A::Error> {
                        let section = <$section>::deserialize(
                            serde::de::value::MapAccessDeserializer::new(map),
                        )?;
                        section
                            .check()
                            .map(|()| section)
                            .map_err(serde::de::Error::custom)
                    }
                }
                deserializer.deserialize_map(Checked)
            }
        }
    };
}
pub(super) use deserialize_checked;

/// Stands in for the request's type while settings are checked.
pub(super) struct AnyCall;

impl Invocation for AnyCall {
    fn method(&self) -> &str {
        ""
    }
}

/// Fails if a setting was given that `owner` has no use for.
pub(super) fn ensure_used(owner: &str, settings: &[(&str, bool, bool)]) -> Result<(), ConfigError> {
    for &(name, is_given, applies) in settings {
        ensure!(applies || !is_given, "`{name}` does not apply to {owner}");
    }
    Ok(())
}
