//! The providers by name, and the state of those that have lately left.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc::UnboundedSender;

use super::ProviderService;
use super::snapshot::Member;
use super::update::Edit;
use crate::balance::MAX_MEMBERS;
use crate::error::{ConfigError, ensure};
use crate::limit::{AnyQuota, Limiter, Quota, ensure_keys};
use crate::provider::{Absence, Description, Endpoint, Presence, Provider, Repoll, Ward};
use crate::sync::contain;
use crate::time::{Clock, Time};

/// A provider that returns within this time finds its tokens and health as it left them.
const REMEMBERED_FOR: Duration = Duration::from_secs(600);
/// As many are remembered as the largest fleet held, or this many, so that churn adds no memory.
const MIN_REMEMBERED: usize = 256;
/// Dubbo's default, for a provider that announces only its start time.
const DEFAULT_WARM_UP: Duration = Duration::from_secs(600);

pub(crate) struct Roster<S, Req> {
    live: BTreeMap<Arc<str>, Entry<S, Req>>,
    /// Removed, but still in the published snapshot.
    leaving: BTreeMap<Arc<str>, Entry<S, Req>>,
    departed: BTreeMap<Arc<str>, (Time, Entry<S, Req>)>,
    max_departed: usize,
    pub(super) common_quota: Option<AnyQuota>,
    pub(super) ward: Arc<Ward>,
    warm_up: Option<Duration>,
    /// How many keys a call gives its limits.
    limit_keys: usize,
    /// Whether some provider is serving. If none is, newcomers have nobody to warm up beside.
    serving: bool,
    joins: u64,
    woken: UnboundedSender<Arc<Repoll>>,
}

struct Entry<S, Req> {
    id: u64,
    description: Arc<Description>,
    endpoint: Arc<Endpoint<S, Req>>,
    limit: Option<(AnyQuota, Arc<dyn Limiter>)>,
}

impl<S: ProviderService<Req> + 'static, Req: 'static> Roster<S, Req> {
    pub(crate) fn new(
        ward: Arc<Ward>,
        warm_up: Option<Duration>,
        limit_keys: usize,
        woken: UnboundedSender<Arc<Repoll>>,
    ) -> Self {
        Self {
            live: BTreeMap::new(),
            leaving: BTreeMap::new(),
            departed: BTreeMap::new(),
            max_departed: MIN_REMEMBERED,
            common_quota: None,
            ward,
            warm_up,
            limit_keys,
            serving: false,
            joins: 0,
            woken,
        }
    }

    /// Applies `edits`, which have passed [`check`](Self::check).
    pub(super) fn apply(&mut self, edits: Vec<Edit<S>>) {
        for edit in edits {
            self.apply_one(edit);
        }
    }

    pub(super) fn check(&self, edits: &[Edit<S>]) -> Result<(), ConfigError> {
        let (mut added, mut size) = (HashSet::new(), self.live.len());
        for edit in edits {
            for description in edit.descriptions() {
                let checked = description
                    .quota
                    .iter()
                    .try_for_each(|quota| self.check_keys(quota));
                checked.map_err(|error| {
                    error.within(format_args!("provider {:?}", description.name))
                })?;
            }
            let names = edit
                .insertions()
                .iter()
                .map(|description| &description.name);
            size += names
                .filter(|&name| added.insert(name) && !self.live.contains_key(name))
                .count();
            match edit {
                Edit::RemoveAllBut(kept) => {
                    size = self.live.keys().filter(|name| kept.contains(*name)).count()
                }
                Edit::Describe(Description { name, .. })
                | Edit::Reweight(name, _)
                | Edit::SetDown(name, _) => {
                    let known = self.live.contains_key(name) || added.contains(name);
                    ensure!(known, "there is no provider named {name:?}");
                }
                _ => {}
            }
        }
        ensure!(
            size <= MAX_MEMBERS,
            "a cluster holds at most {MAX_MEMBERS} providers"
        );
        Ok(())
    }

    pub(super) fn check_keys(&self, quota: &AnyQuota) -> Result<(), ConfigError> {
        ensure_keys(quota.keys(), self.limit_keys, "limit_key")
    }

    fn apply_one(&mut self, edit: Edit<S>) {
        match edit {
            Edit::Insert(description, service) => self.insert(description, service),
            Edit::Ensure(descriptions, connect) => {
                for mut description in descriptions {
                    let has_service = |entry: &&Entry<S, Req>| {
                        !entry.endpoint.presence.is_absent_by(Absence::NoService)
                    };
                    if let Some(entry) = self.live.get(&description.name).filter(has_service) {
                        description.switch.clone_from(&entry.description.switch);
                        self.describe(description);
                    } else if let Some(service) = contain(|| connect(&mut description)) {
                        self.insert(description, service);
                    }
                }
            }
            Edit::Remove(name) => self.leaving.extend(self.live.remove_entry(&name)),
            Edit::RemoveAllBut(kept) => {
                self.leaving
                    .extend(self.live.extract_if(.., |name, _| !kept.contains(name)));
            }
            Edit::Describe(mut description) => {
                // The switch belongs to the service, which stays.
                let current = self
                    .live
                    .get(&description.name)
                    .map(|entry| &entry.description);
                description.switch = description
                    .switch
                    .or(current.and_then(|d| d.switch.clone()));
                self.describe(description);
            }
            Edit::Reweight(name, weight) => {
                if let Some(entry) = self.live.get_mut(&name) {
                    Arc::make_mut(&mut entry.description).weight = weight;
                }
            }
            Edit::SetDown(name, down) => {
                match self.live.get(&name).map(|entry| &entry.endpoint.presence) {
                    Some(presence) if down => {
                        presence.set_down(Absence::Handle, Some("declared down".into()))
                    }
                    Some(presence) => presence.set_up(Absence::Handle),
                    None => {}
                }
            }
        }
    }

    fn insert(&mut self, description: Description, service: S) {
        let name = Arc::clone(&description.name);
        if !self.live.contains_key(&name) {
            let entry = self.join(&description);
            self.live.insert(Arc::clone(&name), entry);
        }
        self.describe(description);
        self.live[&name].endpoint.install(service);
    }

    /// The entry of a provider that joins: its old one, if that is remembered.
    fn join(&mut self, description: &Description) -> Entry<S, Req> {
        let name = &description.name;
        self.joins += 1;
        if let Some(entry) = self.leaving.remove(name) {
            return Entry {
                id: self.joins,
                ..entry
            };
        }
        let entry = match self.departed.remove(name) {
            Some((_, entry)) => Entry {
                id: self.joins,
                ..entry
            },
            None => Entry {
                id: self.joins,
                description: Arc::new(description.clone()),
                endpoint: Endpoint::new(
                    Presence::new(Arc::clone(name), Arc::clone(&self.ward)),
                    &self.woken,
                ),
                limit: None,
            },
        };
        entry.endpoint.presence.set_up(Absence::Handle);
        self.start_warm_up(&entry, description, self.serving);
        entry
    }

    fn describe(&mut self, new: Description) {
        let Some(entry) = self.live.get(&new.name) else {
            return;
        };
        let (old, presence) = (&entry.description, &entry.endpoint.presence);
        if (old.started, old.warm_up) != (new.started, new.warm_up) {
            self.start_warm_up(entry, &new, false);
        }
        if let Some(switch) = &old.switch {
            switch.detach(presence);
        }
        match &new.switch {
            Some(switch) => switch.attach(presence),
            None => [Absence::Switch, Absence::Pause]
                .into_iter()
                .for_each(|absence| presence.set_up(absence)),
        }
        if let Some(entry) = self.live.get_mut(&new.name) {
            entry.description = Arc::new(new);
        }
    }

    fn start_warm_up(&self, entry: &Entry<S, Req>, description: &Description, is_cold: bool) {
        let announced = description
            .started
            .map(|started| started.elapsed().unwrap_or_default());
        let period = description
            .warm_up
            .or(self.warm_up)
            .or(announced.map(|_| DEFAULT_WARM_UP));
        let uptime = announced.unwrap_or(if is_cold {
            Duration::ZERO
        } else {
            Duration::MAX
        });
        let vitals = &entry.endpoint.presence.vitals;
        vitals.start_warm_up(period.unwrap_or_default(), uptime, self.ward.clock.now());
    }

    /// Whether the latest edits have removed every provider.
    pub(super) fn was_emptied(&self) -> bool {
        self.live.is_empty() && !self.leaving.is_empty()
    }

    /// The providers for a snapshot: the live ones, or those that are leaving.
    pub(super) fn muster(&mut self, leaving: bool) -> (Vec<Provider>, Vec<Member<S, Req>>) {
        let entries = if leaving {
            &mut self.leaving
        } else {
            &mut self.live
        };
        self.serving = !entries.is_empty();
        let muster = |entry: &mut Entry<S, Req>| {
            entry.follow_quota(self.common_quota.as_ref(), &self.ward.clock);
            let Entry {
                id,
                description,
                endpoint,
                limit,
            } = entry;
            let provider =
                Provider::new(*id, Arc::clone(description), Arc::clone(&endpoint.presence));
            let limiter = limit.as_ref().map(|(_, limiter)| Arc::clone(limiter));
            (provider, Member::new(Arc::clone(endpoint), limiter))
        };
        entries.values_mut().map(muster).unzip()
    }

    /// Counts the ejections in the fleet that is about to be published, and no others.
    pub(super) fn recount(&self, fleet: &[Provider]) {
        self.ward.recount(
            fleet,
            self.leaving
                .values()
                .map(|entry| &*entry.endpoint.presence.vitals),
        );
    }

    /// Drops the services of those that have left, once no new call can find them.
    pub(super) fn release(&mut self) {
        let now = self.ward.clock.now();
        if self.leaving.is_empty() {
            return;
        }
        self.max_departed = self.max_departed.max(self.live.len() + self.leaving.len());
        for (name, entry) in std::mem::take(&mut self.leaving) {
            entry.endpoint.vacate();
            entry
                .description
                .switch
                .iter()
                .for_each(|switch| switch.detach(&entry.endpoint.presence));
            self.departed.insert(name, (now, entry));
        }
        let mut forget_until = now - REMEMBERED_FOR;
        if let Some(excess) = self.departed.len().checked_sub(self.max_departed + 1) {
            let mut times: Vec<_> = self.departed.values().map(|(left, _)| *left).collect();
            forget_until = forget_until.max(times.select_nth_unstable(excess).1.plus_nanos(1));
        }
        (self.departed).retain(|_, (left, entry)| *left >= forget_until || entry.in_flight() > 0);
    }

    /// Calls in flight on providers that have left.
    pub(super) fn lingering_calls(&self) -> usize {
        self.departed
            .values()
            .map(|(_, entry)| entry.in_flight())
            .sum()
    }
}

impl<S, Req> Drop for Roster<S, Req> {
    /// A response future can keep a snapshot alive, but need not keep its services.
    fn drop(&mut self) {
        self.live
            .values()
            .chain(self.leaving.values())
            .for_each(|entry| entry.endpoint.vacate());
    }
}

impl<S, Req> Entry<S, Req> {
    fn in_flight(&self) -> usize {
        self.endpoint.presence.in_flight()
    }

    fn follow_quota(&mut self, common: Option<&AnyQuota>, clock: &Clock) {
        let wanted = self.description.quota.as_ref().or(common);
        if wanted
            .zip(self.limit.as_ref())
            .is_some_and(|(wanted, (running, _))| wanted.is_same(running))
        {
            return;
        }
        let old = self.limit.as_ref().map(|(_, limiter)| limiter);
        let succeed = |quota: &AnyQuota| {
            (
                quota.clone(),
                quota.succeed(old, &self.description.name, clock.now()),
            )
        };
        // Without its limit a provider is better left alone than flooded.
        match self.endpoint.alone(|| contain(|| wanted.map(succeed))) {
            Some(limit) => self.limit = limit,
            None => self
                .endpoint
                .presence
                .set_down(Absence::NoService, Some("its quota panicked".into())),
        }
    }
}
