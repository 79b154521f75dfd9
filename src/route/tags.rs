//! Tag routing: a tagged call goes to the providers of its tag, and no other call does.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use super::{Invocation, ProviderSet, ProviderTest, Route, Router};
use crate::error::{ConfigError, ensure};
use crate::key::{Key, KeyFn};
use crate::provider::Provider;
use crate::tagged::Tagged;

const UNTAGGED: u64 = u64::MAX;
const NOBODY: u64 = u64::MAX - 1;

/// Sends a call with a tag to the providers of that tag, and every other call to the untagged.
///
/// A tag's providers are its [group](Self::group) if there is one, and otherwise those that
/// [carry it](crate::Description::tag). If it has none the call falls back to the untagged, unless
/// it is forced. An unforced tag `a|b` falls back to the group `a` first.
///
/// ```
/// use tower_cluster::route::Tags;
///
/// struct Query { tenant: Option<String> }
/// let tags = Tags::new(|query: &Query| query.tenant.as_ref().into())
///     .group("acme", |provider| provider.zone() == Some("east"));
/// ```
pub struct Tags<Req> {
    rules: Rules<Req>,
    /// Sorted by name.
    groups: Vec<(Box<str>, ProviderSet)>,
    static_tags: Vec<Box<str>>,
    untagged: ProviderSet,
}

type RequestTest<Req> = Arc<dyn Fn(&Req) -> bool + Send + Sync>;

struct Rules<Req> {
    tag: KeyFn<Req>,
    default_tag: Option<Box<str>>,
    is_forced: Option<RequestTest<Req>>,
    groups: Vec<Group>,
    force_groups: bool,
}

#[derive(Clone)]
struct Group {
    name: Box<str>,
    test: ProviderTest,
    exists_when_empty: bool,
}

impl<Req> Tags<Req> {
    /// Reads each call's tag with `tag`. An empty tag is none.
    pub fn new(tag: impl Fn(&Req) -> Key<'_> + Send + Sync + 'static) -> Self {
        Self::unprepared(Rules {
            tag: Tagged::new(Arc::new(tag)),
            default_tag: None,
            is_forced: None,
            groups: Vec::new(),
            force_groups: false,
        })
    }

    /// Reads the attachments `dubbo.tag` and `dubbo.force.tag`, as Dubbo does.
    /// `forced` stands in for the second where a call does not have it.
    pub fn dubbo(forced: bool) -> Self
    where
        Req: Invocation,
    {
        Self::new(|call: &Req| call.attachment("dubbo.tag").into()).force_if(move |call| {
            let flag = call
                .attachment("dubbo.force.tag")
                .filter(|flag| !flag.is_empty());
            flag.map_or(forced, |flag| flag.eq_ignore_ascii_case("true"))
        })
    }

    /// The tag of calls that bring none.
    #[must_use]
    pub fn default_tag(mut self, tag: &str) -> Self {
        self.rules.default_tag = Some(tag.into());
        self
    }

    /// Whether a call whose tag has no providers fails with [`Error::NoRoute`](crate::Error::NoRoute).
    /// By default it does not.
    #[must_use]
    pub fn force(self, force: bool) -> Self {
        self.force_if(move |_| force)
    }

    /// The same, for the calls that pass `test`.
    #[must_use]
    pub fn force_if(mut self, test: impl Fn(&Req) -> bool + Send + Sync + 'static) -> Self {
        self.rules.is_forced = Some(Arc::new(test));
        self
    }

    /// Gives the tag `name` to the providers that pass `test`, whatever tags they carry.
    #[must_use]
    pub fn group(
        self,
        name: &str,
        test: impl Fn(&Provider) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.add_group(name, Arc::new(test), true)
    }

    /// Never falls back from a group, even one that is empty.
    #[must_use]
    pub fn force_groups(mut self) -> Self {
        self.rules.force_groups = true;
        self
    }

    pub(crate) fn add_group(
        mut self,
        name: &str,
        test: ProviderTest,
        exists_when_empty: bool,
    ) -> Self {
        self.rules.groups.push(Group {
            name: name.into(),
            test,
            exists_when_empty,
        });
        self
    }

    fn unprepared(rules: Rules<Req>) -> Self {
        Self {
            rules,
            groups: Vec::new(),
            static_tags: Vec::new(),
            untagged: ProviderSet::default(),
        }
    }

    /// A class is a place among the groups and then the static tags, doubled, plus 1 if it is final.
    #[inline]
    fn class_of(&self, tag: &[u8], request: &Req) -> u64 {
        let forced = self
            .rules
            .is_forced
            .as_ref()
            .is_some_and(|test| test(request));
        let mut level = Some(tag).filter(|_| !self.groups.is_empty());
        while let Some(name) = level {
            if let Some(place) = place_of(name, &self.groups, |(group, _)| group) {
                return place as u64 * 2 + u64::from(forced || self.rules.force_groups);
            }
            level = name
                .iter()
                .rposition(|&byte| byte == b'|')
                .filter(|_| !forced)
                .map(|end| &name[..end]);
        }
        match place_of(tag, &self.static_tags, |known| known) {
            Some(place) => (self.groups.len() + place) as u64 * 2 + u64::from(forced),
            None if forced => NOBODY,
            None => UNTAGGED,
        }
    }

    fn name_of(&self, class: u64) -> Option<&str> {
        let place = usize::try_from(class / 2).ok()?;
        let group = self.groups.get(place).map(|(name, _)| name);
        Some(group.or_else(|| self.static_tags.get(place - self.groups.len()))?)
    }
}

/// Where `tag` is among entries that are sorted by name.
#[inline]
fn place_of<T>(tag: &[u8], sorted: &[T], name: impl Fn(&T) -> &str) -> Option<usize> {
    sorted
        .binary_search_by(|entry| name(entry).as_bytes().cmp(tag))
        .ok()
}

impl<Req: 'static> Router<Req> for Tags<Req> {
    fn route(&self, request: &Req, route: &mut Route<'_, Req>) {
        let own = (self.rules.tag)(request);
        let default = || self.rules.default_tag.as_deref().map(str::as_bytes);
        let tag = own
            .bytes()
            .filter(|tag| !tag.is_empty())
            .or_else(default)
            .filter(|tag| !tag.is_empty());
        route.apply(tag.map_or(UNTAGGED, |tag| self.class_of(tag, request)));
    }

    fn narrow(&self, class: u64, fleet: &[Provider], kept: &mut ProviderSet) {
        let Some(name) = self.name_of(class) else {
            return if class == NOBODY {
                kept.retain(|_| false)
            } else {
                kept.intersect(&self.untagged)
            };
        };
        let group = self
            .groups
            .get(class as usize / 2)
            .map(|(_, members)| members.clone());
        let tagged = group
            .unwrap_or_else(|| ProviderSet::of(fleet, |provider| provider.tag() == Some(name)));
        if class % 2 == 1 {
            kept.intersect(&tagged);
        } else if !kept.prefer(&tagged) {
            kept.intersect(&self.untagged);
        }
    }

    fn prepare(&self, fleet: &[Provider]) -> Option<Arc<dyn Router<Req>>> {
        let mut tags = Self::unprepared(self.rules.clone());
        tags.untagged = ProviderSet::of(fleet, |provider| provider.tag().is_none());
        for Group {
            name,
            test,
            exists_when_empty,
        } in &self.rules.groups
        {
            let members = ProviderSet::of(fleet, &**test);
            tags.untagged.subtract(&members);
            if *exists_when_empty || !members.is_empty() {
                tags.groups.push((name.clone(), members));
            }
        }
        tags.groups
            .sort_by(|(first, _), (second, _)| first.cmp(second));
        let carried: BTreeSet<_> = fleet.iter().filter_map(Provider::tag).collect();
        tags.static_tags = carried.into_iter().map(Box::from).collect();
        Some(Arc::new(tags))
    }

    fn validate(&self) -> Result<(), ConfigError> {
        let mut names = BTreeSet::new();
        for Group { name, .. } in &self.rules.groups {
            ensure!(!name.is_empty(), "a tag's name must not be empty");
            ensure!(names.insert(name), "the tag {name:?} is defined twice");
        }
        Ok(())
    }

    fn describe(&self, class: u64) -> String {
        match self.name_of(class) {
            Some(name) if class % 2 == 1 => format!("tag {name:?}, forced"),
            Some(name) => format!("tag {name:?}, or else untagged"),
            None if class == NOBODY => "a forced tag that no provider has".to_owned(),
            None => "untagged only: the call has no tag that a provider has".to_owned(),
        }
    }
}

impl<Req> Clone for Rules<Req> {
    fn clone(&self) -> Self {
        Self {
            tag: self.tag.clone(),
            default_tag: self.default_tag.clone(),
            is_forced: self.is_forced.clone(),
            groups: self.groups.clone(),
            force_groups: self.force_groups,
        }
    }
}

impl<Req> fmt::Debug for Tags<Req> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tags").finish_non_exhaustive()
    }
}
