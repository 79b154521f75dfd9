//! A resolver that polls DNS for A, AAAA or SRV records (RFC 2782).

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use futures_util::future::join;
use futures_util::{StreamExt, stream};
use hickory_resolver::TokioResolver;
use hickory_resolver::config::{LookupIpStrategy, NameServerConfig, ResolverConfig};
use hickory_resolver::net::NetError;
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::proto::rr::{Name, RData};
use tower::BoxError;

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
/// SRV weights become weights, and priorities become [tiers](crate::route::Tiers).
#[derive(Clone, Debug)]
pub struct Dns {
    name: String,
    server: Option<SocketAddr>,
    refresh: (Duration, Duration),
}

impl Dns {
    /// `host:port` for A and AAAA records, or a name such as `_grpc._tcp.shop.internal` for SRV.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            server: None,
            refresh: (Duration::from_secs(5), Duration::from_secs(60)),
        }
    }

    /// Asks this server, and not the system's.
    #[must_use]
    pub fn server(mut self, server: SocketAddr) -> Self {
        self.server = Some(server);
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
            resolvers: [
                self.lookups(LookupIpStrategy::Ipv4Only)?,
                self.lookups(LookupIpStrategy::Ipv6Only)?,
            ],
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

    fn lookups(&self, family: LookupIpStrategy) -> Result<TokioResolver, ConfigError> {
        let failed = |error| ConfigError::new(error).within("the DNS resolver");
        let mut builder = match self.server {
            None => TokioResolver::builder_tokio().map_err(failed)?,
            Some(address) => {
                let mut server = NameServerConfig::udp_and_tcp(address.ip());
                server
                    .connections
                    .iter_mut()
                    .for_each(|connection| connection.port = address.port());
                TokioResolver::builder_with_config(
                    ResolverConfig::from_name_servers(vec![server]),
                    TokioRuntimeProvider::default(),
                )
            }
        };
        // This keeps its own time, and a cached failure would hide a recovery.
        (
            builder.options_mut().ip_strategy,
            builder.options_mut().cache_size,
        ) = (family, 0);
        builder.build().map_err(failed)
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
    /// One for each address family, so that a failure of one drops nothing of the other.
    resolvers: [TokioResolver; 2],
    refresh: (Duration, Duration),
    known: BTreeMap<Name, [Vec<IpAddr>; 2]>,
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
        let targets = self.targets(ttl).await.map_err(|error| error.to_string())?;
        let [v4, v6] = &self.resolvers;
        let lookups: Vec<_> = targets
            .iter()
            .map(|target| {
                join(
                    v4.lookup_ip(target.host.clone()),
                    v6.lookup_ip(target.host.clone()),
                )
            })
            .collect();
        let answers: Vec<_> = stream::iter(lookups)
            .buffered(LOOKUPS_AT_ONCE)
            .collect()
            .await;
        let (mut known, mut list, mut failure, mut is_fresh) =
            (BTreeMap::new(), BTreeMap::new(), None, false);
        for (target, (v4, v6)) in targets.into_iter().zip(answers) {
            let mut families = self.known.get(&target.host).cloned().unwrap_or_default();
            for (family, answer) in families.iter_mut().zip([v4, v6]) {
                match answer {
                    Ok(found) => {
                        *ttl = (*ttl).min(
                            found
                                .valid_until()
                                .saturating_duration_since(std::time::Instant::now()),
                        );
                        (*family, is_fresh) = (found.iter().collect(), true);
                    }
                    Err(error) if error.is_no_records_found() => family.clear(),
                    Err(error) => failure = Some(error.to_string()),
                }
            }
            let count = families.iter().map(Vec::len).sum::<usize>() as u32;
            for address in families
                .iter()
                .flatten()
                .map(|&ip| SocketAddr::new(ip, target.port))
            {
                let weight = target
                    .weight
                    .map_or(100, |weight| (weight * SRV_WEIGHT_SCALE / count).max(1));
                let provider = Description::from(address).server_name(&self.server_name);
                list.insert(address, provider.weight(weight).tier(target.tier));
            }
            known.insert(target.host, families);
        }
        if list.is_empty() || !is_fresh {
            return Err(failure.unwrap_or_else(|| "it has no addresses".to_owned()));
        }
        self.known = known;
        Ok(list.into_values().collect())
    }

    async fn targets(&self, ttl: &mut Duration) -> Result<Vec<Target>, NetError> {
        if let Some(port) = self.port {
            return Ok(vec![Target {
                host: self.name.clone(),
                port,
                weight: None,
                tier: 0,
            }]);
        }
        let found = self.resolvers[0].srv_lookup(self.name.clone()).await?;
        *ttl = (*ttl).min(
            found
                .valid_until()
                .saturating_duration_since(std::time::Instant::now()),
        );
        let target = |record: &RData| match record {
            // A target of "." says that there is no service.
            RData::SRV(srv) if !srv.target.is_root() => Some(Target {
                host: srv.target.clone(),
                port: srv.port,
                weight: Some(srv.weight.into()),
                tier: srv.priority,
            }),
            _ => None,
        };
        Ok(found
            .answers()
            .iter()
            .filter_map(|record| target(&record.data))
            .collect())
    }
}
