//! Condition routing: when a call matches, only the providers that match may take it.

mod parse;
mod router;
mod term;

use std::fmt;

pub use self::router::Conditions;
#[cfg(feature = "config")]
pub(crate) use self::router::holds_for_provider;
pub use self::term::Term;

/// One rule for [`Conditions`]: parsed from Dubbo's grammar, or built from [`Term`]s.
///
/// ```
/// use tower_cluster::route::{Condition, Term};
///
/// let parsed: Condition = "method = find* => region = east".parse()?;
/// let typed = Condition::when([Term::method().like("find", "")]).then([Term::param("region").is("east")]);
/// assert_eq!(parsed, typed);
/// # Ok::<(), tower_cluster::ConfigError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Condition {
    when: Vec<Term>,
    /// `None` allows no provider.
    then: Option<Vec<Term>>,
    otherwise: Option<Vec<Term>>,
    force: bool,
    enabled: bool,
}

impl Condition {
    /// A rule for the calls that pass all of `terms`. Until [`then`](Self::then), it blocks them.
    pub fn when(terms: impl IntoIterator<Item = Term>) -> Self {
        Self {
            when: terms.into_iter().collect(),
            then: None,
            otherwise: None,
            force: false,
            enabled: true,
        }
    }

    /// Sends those calls to the providers that pass all of `terms`.
    #[must_use]
    pub fn then(mut self, terms: impl IntoIterator<Item = Term>) -> Self {
        self.then = Some(terms.into_iter().collect());
        self
    }

    /// Sends every other call, including one that lacks a value, to the providers that pass `terms`.
    #[must_use]
    pub fn otherwise(mut self, terms: impl IntoIterator<Item = Term>) -> Self {
        self.otherwise = Some(terms.into_iter().collect());
        self
    }

    /// Whether a call fails with [`Error::NoRoute`](crate::Error::NoRoute) when no provider
    /// passes. By default the rule is then skipped.
    #[must_use]
    pub fn force(mut self, force: bool) -> Self {
        self.force = force;
        self
    }

    /// Whether the rule does anything. By default it does.
    #[must_use]
    pub fn enabled(mut self, enabled: bool) -> Self {
        self.enabled = enabled;
        self
    }

    /// Whether its `when` side tests none of the consumer's parameters.
    #[cfg(feature = "config")]
    pub(crate) fn reads_only_the_call(&self) -> bool {
        !(self.when.iter()).any(|term| matches!(term.field, term::Field::Param(_)))
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let side = |terms: &[Term]| match terms {
            [] => "true".to_owned(),
            _ => terms
                .iter()
                .map(Term::to_string)
                .collect::<Vec<_>>()
                .join(" & "),
        };
        write!(
            f,
            "{} => {}",
            side(&self.when),
            self.then.as_deref().map_or("false".to_owned(), side)
        )?;
        self.otherwise
            .iter()
            .try_for_each(|terms| write!(f, ", otherwise {}", side(terms)))
    }
}
