//! One host's addresses, found as `getaddrinfo` finds them: the hosts file first, and then A and AAAA
//! together for each name of the search list, until one has either.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::pin::pin;
use std::time::Duration;

use futures_util::future::{Either, select};
use hickory_resolver::config::{NameServerConfig, ResolverConfig, ResolverOpts};
use hickory_resolver::lookup::Lookup;
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::proto::op::Query;
use hickory_resolver::proto::rr::{Name, RecordType};
use hickory_resolver::system_conf::read_system_conf;
use hickory_resolver::{Hosts, TokioResolver};
use tokio::time::timeout;

use crate::error::ConfigError;

/// How long one family's answer waits for the other's: while calls wait for it, and after that.
const FIRST_GRACE: Duration = Duration::from_millis(200);
const LATER_GRACE: Duration = Duration::from_secs(2);

/// A family's addresses and how long they hold. None of them is an answer too.
type Family = Result<(BTreeSet<IpAddr>, Duration), String>;

/// Each address that names a provider, with its partner of the other family.
#[derive(Clone, Default)]
pub(super) struct Host {
    pub(super) addresses: Vec<(IpAddr, Option<IpAddr>)>,
}

pub(super) struct HostResolver {
    pub(super) resolver: TokioResolver,
    hosts_file: Hosts,
    search: Vec<Name>,
}

impl HostResolver {
    pub(super) fn new(
        server: Option<SocketAddr>,
        search: Option<&[String]>,
    ) -> Result<Self, ConfigError> {
        let failed =
            |error: &dyn std::fmt::Display| ConfigError::new(error).within("the DNS resolver");
        let (mut config, mut options) = match server {
            None => read_system_conf().map_err(|error| failed(&error))?,
            Some(address) => {
                let mut server = NameServerConfig::udp_and_tcp(address.ip());
                (server.connections.iter_mut()).for_each(|own| own.port = address.port());
                (
                    ResolverConfig::from_name_servers(vec![server]),
                    ResolverOpts::default(),
                )
            }
        };
        if let Some(search) = search {
            let domains: Result<_, _> = search.iter().map(Name::from_str_relaxed).collect();
            (config.domain, config.search) = (None, domains.map_err(|error| failed(&error))?);
        }
        // The system takes the local domain only when it has no search list.
        let search = match config.search.is_empty() {
            true => config.domain.iter().cloned().collect(),
            false => config.search.clone(),
        };
        // Lookups keep their own time, and a cached failure would hide a recovery.
        options.cache_size = 0;
        let builder = TokioResolver::builder_with_config(config, TokioRuntimeProvider::default());
        Ok(Self {
            resolver: builder
                .with_options(options)
                .build()
                .map_err(|error| failed(&error))?,
            hosts_file: Hosts::from_system().unwrap_or_default(),
            search,
        })
    }

    /// The host, and how long that holds. A family that does not answer stays as it was `known`.
    pub(super) async fn look_up(
        &self,
        name: Name,
        known: Option<Host>,
    ) -> Result<(Host, Duration), String> {
        if let Ok(ip) = name.to_ascii().parse() {
            let addresses = vec![(ip, None)];
            return Ok((Host { addresses }, Duration::MAX));
        }
        let listed = [RecordType::A, RecordType::AAAA].map(|kind| {
            let found = (self.hosts_file).lookup_static_host(&Query::query(name.clone(), kind));
            found.as_ref().map(addresses).unwrap_or_default()
        });
        let grace = known.as_ref().map_or(FIRST_GRACE, |_| LATER_GRACE);
        let known = known.unwrap_or_default();
        if listed.iter().any(|family| !family.is_empty()) {
            return Ok((known.with(listed), Duration::MAX));
        }
        for candidate in self.candidates(name) {
            let [v4, v6] = self.families(&candidate, grace).await;
            if has_addresses(&v4) || has_addresses(&v6) {
                // One that failed is asked again as soon as may be.
                let or_known = |family: Family, is_v4| {
                    family.unwrap_or_else(|_| (known.family(is_v4), Duration::ZERO))
                };
                let (v4, v6) = (or_known(v4, true), or_known(v6, false));
                return Ok((known.with([v4.0, v6.0]), v4.1.min(v6.1)));
            }
            // After a failure, a later name could be some other host's.
            v4?;
            if v6.is_err() && known.family(true).is_empty() && !known.addresses.is_empty() {
                v6?;
            }
        }
        Ok((Host::default(), Duration::MAX))
    }

    /// The full names to try, in the order of resolv.conf(5).
    fn candidates(&self, name: Name) -> Vec<Name> {
        let mut absolute = name.clone();
        absolute.set_fqdn(true);
        if name.is_fqdn() || absolute.is_localhost() {
            return vec![absolute];
        }
        let within = |domain| name.clone().append_domain(domain).ok();
        let mut names: Vec<_> = self.search.iter().filter_map(within).collect();
        let is_first = usize::from(name.num_labels()) > self.resolver.options().ndots;
        names.insert(if is_first { 0 } else { names.len() }, absolute);
        names
    }

    async fn families(&self, name: &Name, grace: Duration) -> [Family; 2] {
        let ask = async |kind| match self.resolver.lookup(name.clone(), kind).await {
            Ok(found) => Ok((addresses(&found), time_left(&found))),
            Err(error) if error.is_no_records_found() => Ok((BTreeSet::new(), Duration::MAX)),
            Err(error) => Err(error.to_string()),
        };
        let (v4, v6) = (pin!(ask(RecordType::A)), pin!(ask(RecordType::AAAA)));
        let late = |_| Err("no answer in time".to_owned());
        match select(v4, v6).await {
            // Resolvers that drop AAAA queries drop them for names that do not exist, too.
            Either::Left((v4, v6)) if v4.is_ok() => {
                [v4, timeout(grace, v6).await.unwrap_or_else(late)]
            }
            Either::Left((v4, v6)) => [v4, v6.await],
            Either::Right((v6, v4)) if has_addresses(&v6) => {
                [timeout(grace, v4).await.unwrap_or_else(late), v6]
            }
            Either::Right((v6, v4)) => [v4.await, v6],
        }
    }
}

impl Host {
    fn family(&self, is_v4: bool) -> BTreeSet<IpAddr> {
        let all = (self.addresses.iter()).flat_map(|&(first, second)| [Some(first), second]);
        all.flatten().filter(|ip| ip.is_ipv4() == is_v4).collect()
    }

    /// DNS does not say which addresses are one machine's, so they are paired in order. Pairs that
    /// exist are kept, because a new partner costs a provider its connections.
    fn with(&self, [v4, v6]: [BTreeSet<IpAddr>; 2]) -> Self {
        let is_v6_only = !v6.is_empty() && v4.first().is_some_and(|&ip| !has_ipv4_route(ip));
        let (firsts, mut seconds) = if is_v6_only { (v6, v4) } else { (v4, v6) };
        let old: BTreeMap<_, _> = self.addresses.iter().copied().collect();
        let keep = |first| {
            (
                first,
                old.get(&first).and_then(|second| seconds.take(&(*second)?)),
            )
        };
        let mut addresses: Vec<_> = firsts.into_iter().map(keep).collect();
        for (_, second) in &mut addresses {
            *second = second.or_else(|| seconds.pop_first());
        }
        addresses.extend(seconds.into_iter().map(|unpaired| (unpaired, None)));
        Self { addresses }
    }
}

/// Connecting a UDP socket sends nothing, and fails if there is no route (RFC 6724, rule 1).
fn has_ipv4_route(ip: IpAddr) -> bool {
    UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).is_ok_and(|socket| socket.connect((ip, 9)).is_ok())
}

fn has_addresses(family: &Family) -> bool {
    family.as_ref().is_ok_and(|(found, _)| !found.is_empty())
}

fn addresses(found: &Lookup) -> BTreeSet<IpAddr> {
    (found
        .answers()
        .iter()
        .filter_map(|record| record.data.ip_addr()))
    .collect()
}

pub(super) fn time_left(found: &Lookup) -> Duration {
    (found.valid_until()).saturating_duration_since(std::time::Instant::now())
}
