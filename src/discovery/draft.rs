//! The first half of a change: working out what the cluster would be, where anything may fail.
//! A draft is a copy, so dropping it leaves the running cluster untouched.
//!
//! A source's news is applied as a difference from what it last announced. What the handle has done
//! to a provider therefore stays until the source changes that very value.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::change::{Change, Connect, Edit, NewService};
use super::membership::Membership;
use super::snapshot::{Member, Snapshot};
use crate::balance::MAX_MEMBERS;
use crate::error::{ConfigError, ConfigErrorKind, ensure};
use crate::policy::{Layers, LimitGroups, Policy};
use crate::provider::{Description, DownReason, Provider, ProviderService};

/// What each source of settings has asked for.
pub(super) struct Wanted<S, Req> {
    pub(super) layers: Arc<Layers<Req>>,
    pub(super) announced: BTreeMap<Arc<str>, Announced<S>>,
}

/// A provider as the source last gave it, with the way to connect to it if there is one.
type Announced<S> = (Arc<Description>, Option<Connect<S>>);

pub(super) struct Draft<'a, S, Req> {
    membership: &'a Membership<S, Req>,
    running: &'a Snapshot<S, Req>,
    pub(super) wanted: Wanted<S, Req>,
    pub(super) providers: BTreeMap<Arc<str>, (Provider, Member<S, Req>)>,
    pub(super) effects: Effects<S>,
    has_new_rules: bool,
    /// Whether calls would see any difference.
    pub(super) is_changed: bool,
}

/// What the commit must do to providers, by name.
pub(super) struct Effects<S> {
    pub(super) services: BTreeMap<Arc<str>, NewService<S>>,
    pub(super) declared_down: BTreeMap<Arc<str>, bool>,
}

impl<'a, S: ProviderService<Req> + 'static, Req: 'static> Draft<'a, S, Req> {
    /// A draft of no change. If `is_emptied`, the providers of `running` have all been removed.
    pub(super) fn new(
        membership: &'a Membership<S, Req>,
        running: &'a Snapshot<S, Req>,
        wanted: &Wanted<S, Req>,
        is_emptied: bool,
    ) -> Self {
        let providers = running.providers().filter(|_| !is_emptied);
        let named = providers.map(|entry| (Arc::clone(&entry.0.description.name), entry));
        Self {
            membership,
            running,
            wanted: Wanted {
                layers: Arc::clone(&wanted.layers),
                announced: wanted.announced.clone(),
            },
            providers: named.collect(),
            effects: Effects {
                services: BTreeMap::new(),
                declared_down: BTreeMap::new(),
            },
            has_new_rules: false,
            is_changed: false,
        }
    }

    pub(super) fn apply(&mut self, change: &Change<S, Req>) -> Result<(), ConfigError> {
        change.validate()?;
        if change.resets_rules {
            self.layers().reset_handle();
        }
        match &change.rules {
            Some(rules) if change.is_from_handle => self.layers().update(rules)?,
            Some(rules) => self.layers().set_source(rules)?,
            None => {}
        }
        for edit in &change.edits {
            match change.is_from_handle {
                true => self.edit(edit)?,
                false => self.announce(edit)?,
            }
        }
        ensure!(
            self.providers.len().max(self.wanted.announced.len()) <= MAX_MEMBERS,
            "a cluster holds at most {MAX_MEMBERS} providers"
        );
        Ok(())
    }

    /// The policy of the draft, against which each provider's own quota has been checked.
    pub(super) fn policy(&self) -> Result<Arc<Policy<Req>>, ConfigError> {
        let running = &self.running.policy;
        let policy = match self.has_new_rules {
            true => Arc::new(Policy::new(&self.wanted.layers, Some(running))?),
            false => Arc::clone(running),
        };
        for (provider, _) in self.providers.values() {
            let was = self.running.index_of(provider.id);
            let was = was.map(|index| &self.running.fleet[index as usize].description.quota);
            let quota = &provider.description.quota;
            let is_checked = was == Some(quota) && policy.keys.unnamed() >= running.keys.unnamed();
            if let Some(quota) = quota.as_ref().filter(|_| !is_checked) {
                LimitGroups::validate_quota(quota, policy.keys.unnamed()).map_err(|error| {
                    error.within(format_args!("provider {:?}", provider.name()))
                })?;
            }
        }
        Ok(policy)
    }

    fn layers(&mut self) -> &mut Layers<Req> {
        (self.has_new_rules, self.is_changed) = (true, true);
        Arc::make_mut(&mut self.wanted.layers)
    }

    /// Applies an edit of the source's.
    fn announce(&mut self, edit: &Edit<S>) -> Result<(), ConfigError> {
        let announced = &mut self.wanted.announced;
        let (new, connect) = match edit {
            Edit::Insert(new, _) => (new, None),
            Edit::Ensure(new, connect) => (new, Some(connect)),
            Edit::RemoveAllBut(kept) => {
                let gone: Vec<_> =
                    (announced.extract_if(.., |name, _| !kept.contains(name))).collect();
                gone.iter().for_each(|(name, _)| self.remove(name));
                return Ok(());
            }
            Edit::Remove(name) => {
                announced.remove(name);
                return self.edit(edit);
            }
            _ => return self.edit(edit),
        };
        let entry = (Arc::new(new.clone()), connect.cloned());
        let old = announced.insert(Arc::clone(&new.name), entry);
        let current = self.providers.get(&new.name);
        let mut merged = match (old, current) {
            (Some((old, _)), Some((current, _))) => current.description.rebase(&old, new),
            // The handle has removed it.
            (Some(_), None) if connect.is_some() => return Ok(()),
            _ => new.clone(),
        };
        merged.switch.clone_from(&new.switch);
        self.insert(merged, edit)
    }

    fn edit(&mut self, edit: &Edit<S>) -> Result<(), ConfigError> {
        match edit {
            Edit::Insert(new, _) | Edit::Ensure(new, _) => self.insert(new.clone(), edit)?,
            Edit::Remove(name) => self.remove(name),
            Edit::RemoveAllBut(kept) => {
                let gone = self.providers.keys().filter(|name| !kept.contains(*name));
                (gone.cloned().collect::<Vec<_>>().iter()).for_each(|name| self.remove(name));
            }
            Edit::Describe(new) => {
                let mut new = new.clone();
                new.keep_service_of(self.get(&new.name)?)?;
                self.put(new);
            }
            Edit::SetWeight(name, weight) => self.put(self.get(name)?.clone().weight(*weight)),
            Edit::SetDown(name, down) => self.declare_down(name, *down)?,
            Edit::Reset(name) => match self.wanted.announced.get(name).cloned() {
                Some((announced, connect)) => {
                    ensure!(
                        connect.is_some() || self.providers.contains_key(name),
                        "the provider {name:?} was removed with its service, so insert it again"
                    );
                    let announced = Arc::unwrap_or_clone(announced);
                    self.edit(&match connect {
                        Some(connect) => Edit::Ensure(announced, connect),
                        None => Edit::Describe(announced),
                    })?;
                    self.declare_down(name, false)?;
                }
                None => self.remove(name),
            },
        }
        Ok(())
    }

    /// Adds or describes a provider, with the service that `edit` gives or connects if need be.
    fn insert(&mut self, mut new: Description, edit: &Edit<S>) -> Result<(), ConfigError> {
        let service = match (edit, self.connected(&new)) {
            (Edit::Insert(_, service), _) => Some(service.clone()),
            (Edit::Ensure(_, connect), None) => Some(NewService::new(connect(&mut new)?)),
            (_, current) => {
                new.switch = current.and_then(|current| current.switch.clone());
                None
            }
        };
        if let Some(service) = service {
            self.effects.services.insert(Arc::clone(&new.name), service);
            self.is_changed = true;
        }
        self.put(new);
        Ok(())
    }

    /// The description of a provider whose service can go on serving as `new`.
    fn connected(&self, new: &Description) -> Option<&Description> {
        let current = self.providers.get(&new.name).map(|(provider, _)| provider);
        let current =
            current.or_else(|| Some(&self.running.fleet[self.running_index(&new.name)?]))?;
        let has_service = !current
            .state
            .availability
            .is_down_for(DownReason::NoService)
            || self.effects.services.contains_key(&new.name);
        (has_service && current.description.connects_like(new)).then_some(&current.description)
    }

    fn put(&mut self, new: Description) {
        if self.get(&new.name).is_ok_and(|current| *current == new) {
            return;
        }
        let (running, name) = (self.running, Arc::clone(&new.name));
        let (provider, member) = self.providers.remove(&name).unwrap_or_else(|| {
            // One that is removed and put back before calls have seen it go has never left.
            let index = self.running_index(&name);
            let stayer = index.map(|at| (running.fleet[at].clone(), running.members[at].clone()));
            stayer.unwrap_or_else(|| self.membership.record_for(&new))
        });
        let provider = Provider::new(provider.id, Arc::new(new), provider.state);
        self.providers.insert(name, (provider, member));
        self.is_changed = true;
    }

    fn remove(&mut self, name: &str) {
        self.is_changed |= self.providers.remove(name).is_some();
        self.effects.services.remove(name);
    }

    fn declare_down(&mut self, name: &Arc<str>, down: bool) -> Result<(), ConfigError> {
        self.get(name)?;
        self.effects.declared_down.insert(Arc::clone(name), down);
        self.is_changed = true;
        Ok(())
    }

    fn get(&self, name: &str) -> Result<&Description, ConfigError> {
        let unknown = || {
            let message = format_args!("there is no provider named {name:?}");
            ConfigError::of_kind(ConfigErrorKind::UnknownProvider, message)
        };
        let (provider, _) = self.providers.get(name).ok_or_else(unknown)?;
        Ok(&provider.description)
    }

    fn running_index(&self, name: &str) -> Option<usize> {
        let fleet = &self.running.fleet;
        fleet.binary_search_by(|own| own.name().cmp(name)).ok()
    }
}
