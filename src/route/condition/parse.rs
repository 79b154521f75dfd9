//! Dubbo's condition grammar, read strictly.

use std::str::FromStr;

use super::Condition;
use super::term::{Field, Pattern, Term, decimal};
use crate::error::{ConfigError, ensure};

const MAX_RULE_BYTES: usize = 64 * 1024;

impl FromStr for Condition {
    type Err = ConfigError;

    fn from_str(rule: &str) -> Result<Self, ConfigError> {
        ensure!(
            rule.len() <= MAX_RULE_BYTES,
            "a condition must be at most {MAX_RULE_BYTES} bytes long"
        );
        ensure!(!rule.trim().is_empty(), "a condition must not be blank");
        let (when, then) = rule.split_once("=>").unwrap_or((&rule[..0], rule));
        let parser = Parser { rule };
        let when = match when.trim() {
            "" | "true" => Vec::new(),
            terms => parser.terms(terms, Side::When)?,
        };
        let then = match then.trim() {
            "" | "false" => None,
            terms => Some(parser.terms(terms, Side::Then)?),
        };
        Ok(Self {
            then,
            ..Self::when(when)
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Side {
    When,
    Then,
}

/// Every piece of text that it handles is a slice of `rule`, which gives each error its column.
struct Parser<'a> {
    rule: &'a str,
}

impl Parser<'_> {
    fn terms(&self, side_text: &str, side: Side) -> Result<Vec<Term>, ConfigError> {
        let mut terms: Vec<Term> = Vec::new();
        for text in side_text.split('&') {
            let (key, values) = text
                .split_once('=')
                .ok_or_else(|| self.error(text, "`key = value` or `key != value`"))?;
            let negated = key.strip_suffix('!');
            let field = self.field(negated.unwrap_or(key), side)?;
            // Terms with the same key pool their values.
            let place = terms
                .iter()
                .position(|term| term.field == field)
                .unwrap_or_else(|| {
                    terms.push(Term::on(field));
                    terms.len() - 1
                });
            let term = &mut terms[place];
            let patterns = if negated.is_some() {
                &mut term.unwanted
            } else {
                &mut term.wanted
            };
            for value in values.split(',') {
                patterns.push(self.pattern(value, side)?);
            }
        }
        Ok(terms)
    }

    fn field(&self, text: &str, side: Side) -> Result<Field, ConfigError> {
        let mut key = self.token(text, "a key")?;
        while let Some(bare) = key
            .strip_prefix("consumer.")
            .or_else(|| key.strip_prefix("provider."))
        {
            key = self.token(bare, "a key")?;
        }
        let inside = |name| key.strip_prefix(name)?.strip_prefix('[')?.strip_suffix(']');
        match (inside("arguments"), inside("attachments"), side) {
            (None, None, Side::When) if matches!(key, "method" | "methods") => Ok(Field::Method),
            (None, None, _) => Ok(Field::Param(key.to_owned())),
            (.., Side::Then) => {
                Err(self.error(key, "a provider's parameter, since this is after `=>`"))
            }
            (Some(index), ..) => match decimal(index).map(usize::try_from) {
                Some(Ok(index)) => Ok(Field::Argument(index)),
                _ => Err(self.error(index, "an argument's number")),
            },
            (_, Some(name), _) => Ok(Field::Attachment(name.to_owned())),
        }
    }

    fn pattern(&self, text: &str, side: Side) -> Result<Pattern, ConfigError> {
        let value = self.token(text, "a value")?;
        if let Some((low, high)) = value.split_once('~') {
            let bound = |text: &str| match text {
                "" if value != "~" => Ok(None),
                _ => decimal(text)
                    .map(Some)
                    .ok_or_else(|| self.error(text, "a whole number on each side of `~`")),
            };
            return Ok(Pattern::Range(bound(low)?, bound(high)?));
        }
        match value.strip_prefix('$') {
            Some(name) if side == Side::Then => Ok(Pattern::Reference(name.to_owned())),
            Some(_) => Err(self.error(
                value,
                "a plain value, since `$` references work only after `=>`",
            )),
            None if value.matches('*').count() > 1 => Err(self.error(value, "at most one `*`")),
            None => Ok(Pattern::wildcard_or_exact(value)),
        }
    }

    fn token<'t>(&self, text: &'t str, expected: &str) -> Result<&'t str, ConfigError> {
        let token = text.trim();
        match token.find(|c: char| "!=,".contains(c) || c.is_whitespace() || c.is_control()) {
            Some(at) => Err(self.error(&token[at..], expected)),
            None if token.is_empty() => Err(self.error(text, expected)),
            None => Ok(token),
        }
    }

    fn error(&self, place: &str, expected: &str) -> ConfigError {
        let offset = place.as_ptr().addr() - self.rule.as_ptr().addr();
        let column = self.rule[..offset].chars().count() + 1;
        let shown: String = self.rule.chars().take(200).collect();
        ConfigError::new(format_args!(
            "in the condition {shown:?}, expected {expected} at character {column}"
        ))
    }
}
