//! A resolver that polls DNS for A, AAAA or SRV records (RFC 2782).

mod host;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use hickory_resolver::proto::rr::{Name, RData};
use tower::BoxError;

use self::host::{Host, HostResolver, time_left};
use super::resolver::{Resolution, Resolver};
use crate::error::{ConfigError, ensure, ensure_span};
use crate::policy::Rules;
use crate::provider::{Description, split_address};
use crate::route::Tiers;

const LOOKUPS_AT_ONCE: usize = 16;
/// An SRV weight of 0 means "hardly ever", where ours means "never", so the others are scaled up.
const SRV_WEIGHT_SCALE: u32 = 1000;

/// A DNS name to follow. It is looked up again when its records expire. A failed or empty answer
/// keeps the last good set, and providers that stay keep their connections.
///
/// A host with both an IPv4 and an IPv6 address is one provider, with the second as its
/// [`fallback`](Description::fallback). SRV weights become weights, and priorities become [tiers](crate::route::Tiers).
#[derive(Clone, Debug)]
pub struct Dns {
    name: String,
    server: Option<SocketAddr>,
    search: Option<Vec<String>>,
    refresh: (Duration, Duration),
}

impl Dns {
    /// `host:port` for A and AAAA records, or a name such as `_grpc._tcp.shop.internal` for SRV.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            server: None,
            search: None,
            refresh: (Duration::from_secs(5), Duration::from_secs(60)),
        }
    }

    /// Asks this server, and not the system's.
    #[must_use]
    pub fn server(mut self, server: SocketAddr) -> Self {
        self.server = Some(server);
        self
    }

    /// The domains to try a short name in. The default is the system's search list, or none with
    /// [`server`](Self::server).
    #[must_use]
    pub fn search(mut self, domains: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.search = Some(domains.into_iter().map(Into::into).collect());
        self
    }

    /// The bounds on the time between lookups, whatever the records say. The default is 5 s and
    /// 60 s. After a failure it is the first.
    #[must_use]
    pub fn refresh(mut self, at_least: Duration, at_most: Duration) -> Self {
        self.refresh = (at_least, at_most);
        self
    }

    fn is_srv(&self) -> bool {
        self.name.starts_with('_')
    }

    /// An SRV name without its service and protocol labels, or else the name as it was given.
    fn service_name(&self) -> String {
        let (host, port) = split_address(&self.name);
        let labels = host
            .trim_end_matches('.')
            .split('.')
            .skip_while(|label| label.starts_with('_'));
        labels.collect::<Vec<_>>().join(".")
            + &port.map(|port| format!(":{port}")).unwrap_or_default()
    }

    /// Checks the settings, and gives a resolver for [`Builder::resolve`](crate::Builder::resolve).
    /// Each provider is named by its `ip:port`, and has the DNS name as its
    /// [`server_name`](Description::server_name).
    pub fn resolver(&self) -> Result<DnsResolver, ConfigError> {
        let (name, port) = self.validate()?;
        Ok(DnsResolver {
            server_name: self.service_name(),
            owes_tiers: self.is_srv(),
            name,
            port,
            hosts: HostResolver::new(self.server, self.search.as_deref())?,
            refresh: self.refresh,
            known: BTreeMap::new(),
            wait: Duration::ZERO,
        })
    }

    /// The name to look up, and the port unless it is an SRV name.
    fn validate(&self) -> Result<(Name, Option<u16>), ConfigError> {
        ensure_span("the least time between DNS lookups", self.refresh.0)?;
        ensure_span("the most time between DNS lookups", self.refresh.1)?;
        ensure!(
            self.refresh.0 <= self.refresh.1,
            "the least time between DNS lookups must not be more than the most"
        );
        let (host, port) = split_address(&self.name);
        let port = port
            .map(str::parse::<u16>)
            .transpose()
            .ok()
            .filter(|port| port.is_none() == self.is_srv());
        let Some((port, name)) = port.zip(
            Name::from_str_relaxed(host)
                .ok()
                .filter(|name| name.num_labels() > 0),
        ) else {
            let expected =
                r#"expected a name such as "shop.internal:443" or "_grpc._tcp.shop.internal""#;
            return Err(ConfigError::new(format_args!(
                "{expected}, not {:?}",
                self.name
            )));
        };
        Ok((name, port))
    }
}

impl<T: AsRef<str>> From<T> for Dns {
    fn from(name: T) -> Self {
        Self::new(name.as_ref())
    }
}

/// A host to look up, with what its addresses share.
struct Target {
    host: Name,
    port: u16,
    weight: Option<u32>,
    tier: u16,
}

/// A running [`Dns`].
pub struct DnsResolver {
    server_name: String,
    /// Whether the route by tiers, which SRV priorities need, has yet to be given.
    owes_tiers: bool,
    name: Name,
    /// `None` for an SRV name.
    port: Option<u16>,
    hosts: HostResolver,
    refresh: (Duration, Duration),
    known: BTreeMap<Name, Host>,
    wait: Duration,
}

impl<Req> Resolver<Req> for DnsResolver {
    async fn resolve(&mut self) -> Option<Result<Resolution<Req>, BoxError>> {
        let resolution = match self.next_list().await {
            Ok(list) => Resolution::list(list),
            Err(error) => return Some(Err(error.into())),
        };
        Some(Ok(match std::mem::take(&mut self.owes_tiers) {
            true => resolution.rules(Rules::new().route(Tiers::new())),
            false => resolution,
        }))
    }
}

impl std::fmt::Debug for DnsResolver {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("DnsResolver").field(&self.name).finish()
    }
}

impl DnsResolver {
    pub(crate) async fn next_list(&mut self) -> Result<Vec<Description>, String> {
        tokio::time::sleep(self.wait).await;
        let mut ttl = self.refresh.1;
        let list = self.look_up(&mut ttl).await;
        self.wait = if list.is_ok() {
            ttl.max(self.refresh.0)
        } else {
            self.refresh.0
        };
        list.map_err(|error| format!("{} did not resolve: {error}", self.name))
    }

    async fn look_up(&mut self, ttl: &mut Duration) -> Result<Vec<Description>, String> {
        let targets = self.targets(ttl).await?;
        if targets.is_empty() {
            self.known.clear();
            return Ok(Vec::new());
        }
        let look_up = |target: &Target| {
            let known = self.known.get(&target.host).cloned();
            self.hosts.look_up(target.host.clone(), known)
        };
        let lookups: Vec<_> = targets.iter().map(look_up).collect();
        let answers: Vec<_> = stream::iter(lookups)
            .buffered(LOOKUPS_AT_ONCE)
            .collect()
            .await;
        let (mut known, mut list) = (BTreeMap::new(), BTreeMap::new());
        let (mut failure, mut is_fresh) = (None, false);
        for (target, answer) in targets.into_iter().zip(answers) {
            let host: Host = match answer {
                Ok((host, expires)) => {
                    (*ttl, is_fresh) = (Duration::min(expires, *ttl), true);
                    host
                }
                Err(error) => {
                    failure = Some(error);
                    self.known.get(&target.host).cloned().unwrap_or_default()
                }
            };
            for &(ip, fallback) in &host.addresses {
                let share =
                    |weight: u32| (weight * SRV_WEIGHT_SCALE / host.addresses.len() as u32).max(1);
                let address = SocketAddr::new(ip, target.port);
                let mut provider = Description::from(address).server_name(&self.server_name);
                provider.fallback = fallback.map(|ip| SocketAddr::new(ip, target.port));
                let provider = provider.weight(target.weight.map_or(100, share));
                list.insert(address, provider.tier(target.tier));
            }
            known.insert(target.host, host);
        }
        if list.is_empty() || !is_fresh {
            return Err(failure.unwrap_or_else(|| "it has no addresses".to_owned()));
        }
        self.known = known;
        Ok(list.into_values().collect())
    }

    /// Empty only if the records say that there is no service, by a target of "." (RFC 2782).
    async fn targets(&self, ttl: &mut Duration) -> Result<Vec<Target>, String> {
        if let Some(port) = self.port {
            return Ok(vec![Target {
                host: self.name.clone(),
                port,
                weight: None,
                tier: 0,
            }]);
        }
        let found = self.hosts.resolver.srv_lookup(self.name.clone()).await;
        let found = found.map_err(|error| error.to_string())?;
        *ttl = time_left(&found).min(*ttl);
        let target = |record: &RData| match record {
            RData::SRV(srv) => Some(Target {
                host: srv.target.clone(),
                port: srv.port,
                weight: Some(srv.weight.into()),
                tier: srv.priority,
            }),
            _ => None,
        };
        let records = found.answers().iter();
        let mut targets: Vec<_> = records.filter_map(|record| target(&record.data)).collect();
        if targets.is_empty() {
            return Err("it has no SRV records".to_owned());
        }
        targets.retain(|target| !target.host.is_root());
        Ok(targets)
    }
}
