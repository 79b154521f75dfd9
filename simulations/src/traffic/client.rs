//! One client under one policy. Every balancer and limiter here is the real crate.

use std::convert::Infallible;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tower::balance::p2c::Balance;
use tower::discover::Change;
use tower::limit::{RateLimit, rate};
use tower::load::{CompleteOnResponse, PeakEwmaDiscover, PendingRequestsDiscover};
use tower::util::{BoxCloneService, BoxService};
use tower::{BoxError, Layer, Service, ServiceExt, buffer::Buffer, hedge, load_shed};
use tower_cluster::balance::WeightedRandom;
use tower_cluster::config::Rate;
use tower_cluster::limit::{LimitLayer, Throttle, TokenBucket};
use tower_cluster::{Cluster, Description, Failover, Update};

use super::arrivals::Request;
use super::ledger::Verdict;
use super::world::{Failure, Link, Server, SharedWorld};
use crate::policy::{Peer, Policy};
use crate::ring::{Placer, address};
use crate::scenario::{Group, Scenario};

type Provider = BoxService<Request, (), BoxError>;

pub enum Client {
    Ours(Cluster<Link, Request>),
    BalanceThenLimit(Cluster<Provider, Request>),
    Tower {
        stack: BoxCloneService<Request, (), BoxError>,
        changes: UnboundedSender<Result<Change<usize, Provider>, Infallible>>,
        known: Vec<bool>,
    },
    Hashing(Placer),
    Oracle,
}

impl Client {
    pub fn new(policy: &Policy, scenario: &Scenario, seed: u64) -> Result<Self, BoxError> {
        Ok(match policy.peer {
            None => {
                let (config, plain) = (
                    policy.config(scenario)?,
                    Cluster::builder()
                        .seed(seed)
                        .priority(|call: &Request| call.is_urgent.into()),
                );
                // Failover is added only if the configuration asks for it, as in a real client.
                let builder = plain.configure(&config).or_else(|_| {
                    Cluster::builder()
                        .seed(seed)
                        .priority(|call: &Request| call.is_urgent.into())
                        .failover(Failover::new())
                        .configure(&config)
                })?;
                Self::Ours(
                    if scenario.waiting {
                        builder
                    } else {
                        builder.max_wait(Duration::ZERO)
                    }
                    .list::<&str>([])?,
                )
            }
            Some(Peer::BalanceThenLimit) => Self::BalanceThenLimit(
                Cluster::builder()
                    .seed(seed)
                    .balance(WeightedRandom::new())
                    .breaker(None)
                    .list::<&str>([])?,
            ),
            Some(Peer::Ketama | Peer::Modulo) => Self::Hashing(Placer::Modulo(Vec::new())),
            Some(Peer::Oracle) => Self::Oracle,
            Some(peer) => tower_stack(peer, scenario.waiting, seed),
        })
    }

    /// Tells the client which providers there are.
    pub async fn discover(&mut self, policy: &Policy, world: &SharedWorld) -> Result<(), BoxError> {
        let servers: Vec<_> = world
            .lock()
            .servers
            .iter()
            .map(|server| {
                (
                    describe(server),
                    server.group.clone(),
                    server.weight * u32::from(server.is_present),
                )
            })
            .collect();
        let present = (0..).zip(&servers).filter(|(_, (.., weight))| *weight > 0);
        match self {
            Self::Ours(cluster) => {
                let limited = |provider: &Description, group| {
                    bucket(group)
                        .into_iter()
                        .fold(provider.clone(), Description::quota)
                };
                let providers = present.map(|(index, (provider, group, _))| {
                    (limited(provider, group), world.link(index))
                });
                cluster.handle().replace(providers).await?;
            }
            Self::BalanceThenLimit(cluster) => {
                let mut providers = Vec::new();
                for (index, (provider, group, _)) in present {
                    let quota =
                        bucket(group).ok_or("balance-then-limit needs a quota in every group")?;
                    let layer = LimitLayer::new(
                        Throttle::builder(quota).max_wait(Duration::ZERO).build()?,
                    )?;
                    providers.push((
                        provider.clone(),
                        layer.layer(world.link(index)).map_err(Into::into).boxed(),
                    ));
                }
                cluster
                    .handle()
                    .apply(Update::new().replace(providers))
                    .await?;
            }
            Self::Tower { changes, known, .. } => {
                known.resize(servers.len(), false);
                for (index, (_, group, weight)) in servers.iter().enumerate() {
                    let change = match (
                        std::mem::replace(&mut known[index], *weight > 0),
                        *weight > 0,
                    ) {
                        (false, true) => Change::Insert(
                            index,
                            rate_limited(world.link(index), policy.rate_limit.or(group.quota)),
                        ),
                        (true, false) => Change::Remove(index),
                        _ => continue,
                    };
                    changes
                        .send(Ok(change))
                        .map_err(|_| "tower's balancer has stopped")?;
                }
            }
            Self::Hashing(placer) => {
                *placer = Placer::new(
                    policy,
                    0,
                    &present
                        .map(|(index, (.., weight))| (address(10, index), *weight))
                        .collect(),
                )?;
            }
            Self::Oracle => {}
        }
        Ok(())
    }

    pub fn call(
        &mut self,
        request: Request,
        world: &SharedWorld,
    ) -> LocalBoxFuture<'static, Verdict> {
        let server = match self {
            Self::Ours(cluster) => {
                return cluster
                    .call(request)
                    .map(|reply| verdict(reply, tower_cluster::Error::is_refusal))
                    .boxed_local();
            }
            Self::BalanceThenLimit(cluster) => {
                let is_refusal = |error: &_| !matches!(error, tower_cluster::Error::<BoxError>::Provider(error) if matches!(error.downcast_ref(), Some(tower_cluster::Error::Provider(Failure))));
                return cluster
                    .call(request)
                    .map(move |reply| verdict(reply, is_refusal))
                    .boxed_local();
            }
            Self::Tower { stack, .. } => {
                return stack
                    .clone()
                    .oneshot(request)
                    .map(|reply| verdict(reply, |error| error.is::<load_shed::error::Overloaded>()))
                    .boxed_local();
            }
            Self::Hashing(placer) => placer.owners()(request.key.as_bytes()),
            Self::Oracle => {
                let world = world.lock();
                let (now, serving) = (
                    world.now(),
                    world
                        .servers
                        .iter()
                        .enumerate()
                        .filter(|(_, server)| server.is_present && server.weight > 0),
                );
                serving
                    .min_by_key(|(_, server)| server.prospect(now))
                    .map(|(index, _)| index)
            }
        };
        match server {
            Some(index) => world
                .link(index)
                .call(request)
                .map(|reply| verdict(reply, |_| false))
                .boxed_local(),
            None => std::future::ready(Verdict::Refused).boxed_local(),
        }
    }
}

fn verdict<E>(reply: Result<(), E>, is_refusal: impl Fn(&E) -> bool) -> Verdict {
    match reply {
        Ok(()) => Verdict::Answered,
        Err(error) if is_refusal(&error) => Verdict::Refused,
        Err(_) => Verdict::Failed,
    }
}

fn describe(server: &Server) -> Description {
    let provider = server.group.tag.iter().fold(
        Description::new(&server.name).weight(server.weight),
        Description::tag,
    );
    server
        .group
        .zone
        .iter()
        .fold(provider, Description::zone)
        .param("group", &server.group.name)
}

fn bucket(group: &Group) -> Option<TokenBucket> {
    let bucket = TokenBucket::new(group.quota?.count, group.quota?.period);
    Some(
        group
            .burst
            .map_or(bucket, |burst| bucket.burst(burst.0 as u32)),
    )
}

fn rate_limited(link: Link, limit: Option<Rate>) -> Provider {
    let link = link.map_err(BoxError::from);
    match limit {
        Some(Rate { count, period }) => {
            let whole = count.ceil();
            RateLimit::new(
                link,
                rate::Rate::new(whole as u64, period.mul_f64(whole / count)),
            )
            .boxed()
        }
        None => link.boxed(),
    }
}

/// Tower's balancer behind the `Buffer` that sharing it takes, which is also its queue.
fn tower_stack(peer: Peer, waiting: bool, seed: u64) -> Client {
    let (changes, discovered) = unbounded_channel();
    let (discovered, rng, done) = (
        UnboundedReceiverStream::new(discovered),
        Seeded(SmallRng::seed_from_u64(seed)),
        CompleteOnResponse::default(),
    );
    let (rtt, decay) = (Duration::from_millis(30), Duration::from_secs(10));
    let balance = match peer {
        Peer::TowerPending => {
            Balance::from_rng(PendingRequestsDiscover::new(discovered, done), rng).boxed()
        }
        _ => Balance::from_rng(
            PeakEwmaDiscover::new::<Request>(discovered, rtt, decay, done),
            rng,
        )
        .boxed(),
    };
    let buffer = Buffer::new(
        if waiting {
            balance
        } else {
            load_shed::LoadShed::new(balance).boxed()
        },
        1 << 20,
    );
    let stack = match peer {
        // At the same percentile as ours, after as many calls.
        Peer::TowerHedge => BoxCloneService::new(Buffer::new(
            hedge::Hedge::new(buffer, Always, 100, 0.96, decay),
            1 << 20,
        )),
        _ => BoxCloneService::new(buffer),
    };
    Client::Tower {
        stack,
        changes,
        known: Vec::new(),
    }
}

struct Seeded(SmallRng);

impl tower::util::rng::Rng for Seeded {
    fn next_u64(&mut self) -> u64 {
        self.0.next_u64()
    }
}

#[derive(Clone)]
struct Always;

impl hedge::Policy<Request> for Always {
    fn clone_request(&self, request: &Request) -> Option<Request> {
        Some(request.clone())
    }

    fn can_retry(&self, _: &Request) -> bool {
        true
    }
}
