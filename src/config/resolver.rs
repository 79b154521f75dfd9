//! A configuration as a [`Resolver`]: each reload is one resolution, and so is each answer for the
//! DNS name that the running one gives.

use std::pin::pin;

use futures_util::future::{Either, pending, select};
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tokio::sync::{mpsc, oneshot};
use tower::BoxError;

use super::Config;
use super::connection::ConnectionConfig;
use crate::discovery::{Resolution, Resolver};
use crate::error::{ConfigError, UpdateError, ensure};
use crate::provider::Description;
use crate::provider::connection::NEEDS_TRANSPORT;
use crate::route::Invocation;

/// A DNS name and its connection settings, if there is one, and its answers.
type Lookups = (
    Option<(String, Option<ConnectionConfig>)>,
    BoxStream<'static, Result<Vec<Description>, String>>,
);

/// A configuration on its way to the cluster.
pub(super) struct Reload<Req> {
    resolution: Resolution<Req>,
    lookups: Lookups,
    done: oneshot::Sender<Result<(), UpdateError>>,
}

impl<Req: Invocation + 'static> Reload<Req> {
    /// The reload of `config`, and where its result will arrive.
    pub(super) fn new(
        config: &Config,
        has_transport: bool,
    ) -> Result<(Self, oneshot::Receiver<Result<(), UpdateError>>), ConfigError> {
        ensure!(
            has_transport || config.connections().next().is_none(),
            "{NEEDS_TRANSPORT}"
        );
        let providers = config.providers();
        let (resolution, lookups) = match config.dns() {
            // The providers stay until the name has answered.
            Some(name) => (
                Resolution::delta(),
                look_up(name)?.map_ok(config.connected()).boxed(),
            ),
            None => {
                ensure!(
                    !providers.is_empty(),
                    "the configuration has no `providers` and no `dns`"
                );
                (Resolution::list(providers), stream::pending().boxed())
            }
        };
        let (done, result) = oneshot::channel();
        let reload = Self {
            resolution: resolution.rules(config.rules()?),
            lookups: (
                config
                    .dns()
                    .map(|name| (name.to_owned(), config.connection.clone())),
                lookups,
            ),
            done,
        };
        Ok((reload, result))
    }
}

pub(super) struct ConfigResolver<Req> {
    inbox: mpsc::Receiver<Reload<Req>>,
    lookups: Lookups,
    /// Those of the last reload, and word of whether the cluster took it.
    proposed: Option<(Lookups, oneshot::Receiver<bool>)>,
}

impl<Req> ConfigResolver<Req> {
    pub(super) fn new(inbox: mpsc::Receiver<Reload<Req>>) -> Self {
        Self {
            inbox,
            lookups: (None, stream::pending().boxed()),
            proposed: None,
        }
    }
}

impl<Req: 'static> Resolver<Req> for ConfigResolver<Req> {
    async fn resolve(&mut self) -> Option<Result<Resolution<Req>, BoxError>> {
        if let Some((lookups, was_taken)) = self.proposed.take()
            && was_taken.await == Ok(true)
            && lookups.0 != self.lookups.0
        {
            self.lookups = lookups;
        }
        let next_reload = async {
            match self.inbox.recv().await {
                Some(reload) => reload,
                // The DNS name is still followed after the `Reloader` is dropped.
                None => pending().await,
            }
        };
        let reload = match select(pin!(next_reload), self.lookups.1.next()).await {
            Either::Left((reload, _)) => reload,
            Either::Right((list, _)) => {
                return Some(list?.map(Resolution::list).map_err(Into::into));
            }
        };
        let (taken, was_taken) = oneshot::channel();
        self.proposed = Some((reload.lookups, was_taken));
        Some(Ok(reload.resolution.on_result(move |result| {
            taken.send(result.is_ok()).ok();
            reload.done.send(result).ok();
        })))
    }
}

#[cfg(feature = "dns")]
fn look_up(
    name: &str,
) -> Result<BoxStream<'static, Result<Vec<Description>, String>>, ConfigError> {
    let resolver = crate::discovery::Dns::new(name).resolver()?;
    let lists = stream::unfold(resolver, async |mut dns| Some((dns.next_list().await, dns)));
    Ok(lists.boxed())
}

#[cfg(not(feature = "dns"))]
fn look_up(_: &str) -> Result<BoxStream<'static, Result<Vec<Description>, String>>, ConfigError> {
    Err(ConfigError::new(
        "`dns` in a configuration needs the `dns` feature",
    ))
}
