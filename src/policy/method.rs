//! Method patterns, and the radix trees that find all that match a call in one walk of its name.

use std::fmt;
use std::str::FromStr;

use crate::error::{ConfigError, ensure};
use crate::route::Invocation;

const MAX_PATTERN_BYTES: usize = 1024;

/// A method's name or the start of one, spelt the same in code and in files.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct MethodPattern {
    /// With no leading slash and no `*`.
    text: Box<str>,
    is_prefix: bool,
    /// Whether it is matched against [`Invocation::full_name`].
    is_qualified: bool,
}

impl MethodPattern {
    /// Reads patterns, and checks that requests of this type can match them.
    pub(super) fn parse_all<Req: Invocation>(
        patterns: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Vec<Self>, ConfigError> {
        let parse = |text: &str| {
            let pattern = text.parse()?;
            Req::validate_pattern(text).map(|()| pattern)
        };
        (patterns.into_iter().map(|text| parse(text.as_ref()))).collect()
    }
}

impl FromStr for MethodPattern {
    type Err = ConfigError;

    fn from_str(pattern: &str) -> Result<Self, ConfigError> {
        ensure!(
            pattern.len() <= MAX_PATTERN_BYTES,
            "a method pattern must be at most {MAX_PATTERN_BYTES} bytes long, not {}",
            pattern.len()
        );
        let name = pattern.strip_suffix('*').unwrap_or(pattern);
        let flaw = match () {
            () if pattern.is_empty() => Some("it is empty"),
            () if name.contains('*') => Some("a `*` can only be at the end"),
            () if name != name.trim() => Some("it starts or ends with a space"),
            () if name.contains(char::is_control) => Some("it has a control character"),
            () if name.contains("://") => Some("it is a URL, and only the path is matched"),
            () => None,
        };
        if let Some(flaw) = flaw {
            return Err(ConfigError::new(format_args!(
                "the method pattern {pattern:?} cannot match: {flaw}"
            )));
        }
        Ok(Self {
            text: name.strip_prefix('/').unwrap_or(name).into(),
            is_prefix: name != pattern,
            is_qualified: name.contains(['/', '.']),
        })
    }
}

impl fmt::Display for MethodPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let needs_slash = self.is_qualified && !self.text.contains(['/', '.']);
        let slash = if needs_slash { "/" } else { "" };
        let star = if self.is_prefix { "*" } else { "" };
        write!(f, "{slash}{}{star}", self.text)
    }
}

/// How to read a request's two names, kept so that only the setter needs `Req: Invocation`.
pub(super) type NameReaders<Req> = [NameReader<Req>; 2];
type NameReader<Req> = fn(&Req) -> &str;

pub(super) fn name_readers<Req: Invocation>() -> NameReaders<Req> {
    [Req::full_name, Req::method]
}

/// Patterns, numbered in the order given.
pub(super) struct MethodTable<Req> {
    /// For full names, then for bare ones. An empty tree is left out, and its name is never read.
    trees: Vec<(NameReader<Req>, Node)>,
}

impl<Req> MethodTable<Req> {
    pub(super) fn new<'a>(
        patterns: impl Iterator<Item = &'a MethodPattern>,
        readers: Option<NameReaders<Req>>,
    ) -> Self {
        let mut roots = [Node::default(), Node::default()];
        for (number, pattern) in (0..).zip(patterns) {
            let node = roots[usize::from(!pattern.is_qualified)].insert(pattern.text.as_bytes());
            match pattern.is_prefix {
                true => node.prefix = Some(number),
                false => node.exact = Some(number),
            }
        }
        let trees = readers.into_iter().flatten().zip(roots);
        Self {
            trees: trees.filter(|(_, root)| !root.is_empty()).collect(),
        }
    }

    /// A test of whether a request matches any of `patterns`.
    pub(super) fn any_of(patterns: &[MethodPattern]) -> impl Fn(&Req) -> bool + use<Req>
    where
        Req: Invocation,
    {
        let table = Self::new(patterns.iter(), Some(name_readers()));
        move |request| {
            let mut is_match = false;
            table.matches(request, |_| is_match = true);
            is_match
        }
    }

    /// Visits the number of each pattern that matches, the least specific first: prefixes before
    /// whole names, bare names before full ones, and short prefixes before long ones.
    #[inline]
    pub(super) fn matches(&self, request: &Req, mut visit: impl FnMut(usize)) {
        let mut exact = [None; 2];
        for ((name, root), exact) in self.trees.iter().rev().zip(&mut exact) {
            let name = name(request);
            *exact = root.walk(name.strip_prefix('/').unwrap_or(name), &mut visit);
        }
        exact.into_iter().flatten().for_each(visit);
    }
}

#[derive(Default)]
struct Node {
    /// The bytes that lead here from the parent.
    label: Vec<u8>,
    /// The first byte of each child's label.
    branches: Vec<u8>,
    children: Vec<Self>,
    exact: Option<u32>,
    prefix: Option<u32>,
}

impl Node {
    fn is_empty(&self) -> bool {
        self.children.is_empty() && self.exact.or(self.prefix).is_none()
    }

    /// The node for `name`, which is made if need be.
    fn insert(&mut self, mut name: &[u8]) -> &mut Self {
        let mut node = self;
        while let Some(&first) = name.first() {
            let branch = node.branch(first).unwrap_or_else(|| {
                node.branches.push(first);
                node.children.push(Self::labelled(name));
                node.children.len() - 1
            });
            node = &mut node.children[branch];
            let shared = (node.label.iter().zip(name).take_while(|(a, b)| a == b)).count();
            if shared < node.label.len() {
                let mut lower = std::mem::replace(node, Self::labelled(&name[..shared]));
                lower.label.drain(..shared);
                (node.branches, node.children) = (vec![lower.label[0]], vec![lower]);
            }
            name = &name[shared..];
        }
        node
    }

    fn labelled(label: &[u8]) -> Self {
        Self {
            label: label.to_vec(),
            ..Self::default()
        }
    }

    #[inline]
    fn branch(&self, first: u8) -> Option<usize> {
        self.branches.iter().position(|&byte| byte == first)
    }

    /// Visits each prefix of `name`, the shortest first, and returns the pattern that is all of it.
    #[inline]
    fn walk(&self, name: &str, visit: &mut impl FnMut(usize)) -> Option<usize> {
        let (mut node, mut rest) = (self, name.as_bytes());
        loop {
            if let Some(number) = node.prefix {
                visit(number as usize);
            }
            let Some(&first) = rest.first() else {
                return node.exact.map(|number| number as usize);
            };
            node = &node.children[node.branch(first)?];
            // Most labels are only the byte that was just matched.
            rest = match node.label.len() {
                1 => &rest[1..],
                _ => rest.strip_prefix(&node.label[..])?,
            };
        }
    }
}
