//! One test of one value.

use std::fmt;

/// A test of a call, the consumer or a provider; see [`Condition`](super::Condition).
///
/// It holds if the value is present, matches none of the `is_not` values, and matches one of the
/// others if there are any. A missing value fails `is_not` too.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Term {
    pub(super) field: Field,
    pub(super) wanted: Vec<Pattern>,
    pub(super) unwanted: Vec<Pattern>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Field {
    Method,
    Argument(usize),
    Attachment(String),
    Param(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Pattern {
    Exact(String),
    Wildcard {
        prefix: String,
        suffix: String,
    },
    Range(Option<u64>, Option<u64>),
    /// The value of one of the consumer's parameters.
    Reference(String),
}

impl Term {
    /// The call's method.
    pub fn method() -> Self {
        Self::on(Field::Method)
    }

    /// One of the call's arguments, from 0.
    pub fn argument(index: usize) -> Self {
        Self::on(Field::Argument(index))
    }

    /// One of the call's attachments.
    pub fn attachment(key: &str) -> Self {
        Self::on(Field::Attachment(key.to_owned()))
    }

    /// A parameter: the consumer's in `when`, and the provider's in `then`. A provider's `address`
    /// is its name, and its `host` and `port` are the two parts of that.
    pub fn param(key: &str) -> Self {
        Self::on(Field::Param(key.to_owned()))
    }

    /// Accepts exactly this text.
    #[must_use]
    pub fn is(self, value: &str) -> Self {
        self.accept(Pattern::Exact(value.to_owned()))
    }

    /// Accepts text that starts with `prefix` and ends with `suffix`.
    #[must_use]
    pub fn like(self, prefix: &str, suffix: &str) -> Self {
        self.accept(Pattern::Wildcard {
            prefix: prefix.to_owned(),
            suffix: suffix.to_owned(),
        })
    }

    /// Accepts a decimal number in this range.
    #[must_use]
    pub fn between(self, range: std::ops::RangeInclusive<u64>) -> Self {
        self.accept(Pattern::Range(Some(*range.start()), Some(*range.end())))
    }

    /// Rejects exactly this text.
    #[must_use]
    pub fn is_not(mut self, value: &str) -> Self {
        self.unwanted.push(Pattern::Exact(value.to_owned()));
        self
    }

    pub(super) fn on(field: Field) -> Self {
        Self {
            field,
            wanted: Vec::new(),
            unwanted: Vec::new(),
        }
    }

    fn accept(mut self, pattern: Pattern) -> Self {
        self.wanted.push(pattern);
        self
    }

    #[inline]
    pub(super) fn holds(&self, value: Option<&str>) -> bool {
        let Some(value) = value else {
            return false;
        };
        let any = |patterns: &[Pattern]| patterns.iter().any(|pattern| pattern.matches(value));
        (self.wanted.is_empty() || any(&self.wanted)) && !any(&self.unwanted)
    }

    /// This term with its references filled in. One that is unset matches only empty text.
    pub(super) fn resolved<'a>(&self, consumer: impl Fn(&str) -> Option<&'a str>) -> Self {
        let mut term = self.clone();
        for pattern in term.wanted.iter_mut().chain(&mut term.unwanted) {
            if let Pattern::Reference(name) = pattern {
                *pattern = Pattern::wildcard_or_exact(consumer(name).unwrap_or_default());
            }
        }
        term
    }
}

impl Pattern {
    pub(super) fn wildcard_or_exact(text: &str) -> Self {
        match text.rsplit_once('*') {
            Some((prefix, suffix)) => Self::Wildcard {
                prefix: prefix.to_owned(),
                suffix: suffix.to_owned(),
            },
            None => Self::Exact(text.to_owned()),
        }
    }

    #[inline]
    fn matches(&self, value: &str) -> bool {
        match self {
            Self::Exact(text) => value == text,
            Self::Wildcard { prefix, suffix } => {
                // `memcmp` takes some 30 ns over an empty string, whose pointer is to no mapped page.
                value.len() >= prefix.len() + suffix.len()
                    && (prefix.is_empty() || value.starts_with(prefix))
                    && (suffix.is_empty() || value.ends_with(suffix))
            }
            &Self::Range(low, high) => decimal(value).is_some_and(|number| {
                (low.unwrap_or(0)..=high.unwrap_or(u64::MAX)).contains(&number)
            }),
            Self::Reference(_) => false,
        }
    }
}

/// Digits only: `parse` alone would take a leading `+`.
pub(super) fn decimal(text: &str) -> Option<u64> {
    text.parse().ok().filter(|_| !text.starts_with('+'))
}

impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |patterns: &[Pattern]| {
            patterns
                .iter()
                .map(Pattern::to_string)
                .collect::<Vec<_>>()
                .join(",")
        };
        let (field, wanted, unwanted) = (&self.field, list(&self.wanted), list(&self.unwanted));
        match (self.wanted.is_empty(), self.unwanted.is_empty()) {
            (true, true) => write!(f, "{field} = *"),
            (false, true) => write!(f, "{field} = {wanted}"),
            (true, false) => write!(f, "{field} != {unwanted}"),
            (false, false) => write!(f, "{field} = {wanted} & {field} != {unwanted}"),
        }
    }
}

impl fmt::Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Method => f.write_str("method"),
            Self::Argument(index) => write!(f, "arguments[{index}]"),
            Self::Attachment(key) => write!(f, "attachments[{key}]"),
            Self::Param(key) => f.write_str(key),
        }
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bound =
            |bound: &Option<u64>| bound.map(|number| number.to_string()).unwrap_or_default();
        match self {
            Self::Exact(text) => f.write_str(text),
            Self::Wildcard { prefix, suffix } => write!(f, "{prefix}*{suffix}"),
            Self::Range(low, high) => write!(f, "{}~{}", bound(low), bound(high)),
            Self::Reference(name) => write!(f, "${name}"),
        }
    }
}
