//! Bringing a running cluster into line with a changed configuration.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::task::{AbortHandle, spawn_blocking};

use super::{Config, Files};
use crate::cluster::{Builder, Cluster, Handle};
use crate::directory::{Connect, ProviderService, Update};
use crate::error::{ConfigError, ensure};
use crate::provider::Description;
use crate::route::Invocation;
use crate::sync::Lock;
use crate::trace::event;

/// How often watched files are read. A change counts once two readings agree.
const POLL: Duration = Duration::from_millis(500);

/// Says why a provider's address will not do.
pub(crate) type Vet = Arc<dyn Fn(&Description) -> Result<(), ConfigError> + Send + Sync>;

/// Applies new configurations to the cluster that it was built with.
///
/// Providers, weights, quotas, routes and the strategy change together, with no call dropped and
/// no token, health record or counter lost. Any other change is rejected by name.
pub struct Reloader<S: ProviderService<Req>, Req> {
    handle: Handle<S, Req>,
    running: Config,
    connect: Connect<S>,
    vet: Vet,
}

type Configured<S, Req, C> = Result<(Cluster<S, Req, C>, Reloader<S, Req>), ConfigError>;

impl<S: ProviderService<Req> + 'static, Req: Invocation + Send + 'static, C> Builder<S, Req, C> {
    /// Builds the whole cluster from `config`, with `connect` making each provider's service.
    pub fn config(
        self,
        config: Config,
        connect: impl Fn(&Description) -> S + Send + Sync + 'static,
    ) -> Configured<S, Req, C> {
        ensure!(
            config.dns.is_none(),
            "`dns` works with the HTTP and gRPC clients; here, list `providers`"
        );
        self.config_with(
            config,
            Arc::new(move |provider| connect(provider)),
            Arc::new(|_| Ok(())),
            None,
        )
    }

    pub(crate) fn config_with(
        self,
        config: Config,
        connect: Connect<S>,
        vet: Vet,
        source: Option<crate::directory::Source<S>>,
    ) -> Configured<S, Req, C> {
        let providers = providers(&config, &connect, &vet)?;
        let cluster = self.configure(&config)?.update(providers).build(source)?;
        let handle = cluster.handle();
        Ok((
            cluster,
            Reloader {
                handle,
                running: config,
                connect,
                vet,
            },
        ))
    }
}

/// Adds the file's providers to an update.
fn providers<S: 'static, Req>(
    config: &Config,
    connect: &Connect<S>,
    vet: &Vet,
) -> Result<impl FnOnce(Update<S, Req>) -> Update<S, Req> + use<S, Req>, ConfigError> {
    let (listed, connect) = (config.descriptions(), Arc::clone(connect));
    ensure!(
        config.dns.is_some() || !listed.is_empty(),
        "the configuration has no `providers` and no `dns`"
    );
    listed.iter().try_for_each(&**vet)?;
    Ok(move |update: Update<S, Req>| match listed.is_empty() {
        true => update,
        false => update.reconcile_by(listed, connect),
    })
}

impl<S: ProviderService<Req> + 'static, Req: Invocation + Send + 'static> Reloader<S, Req> {
    /// Applies `config`, or rejects it whole.
    pub async fn reload(&mut self, mut config: Config) -> Result<(), ConfigError> {
        config
            .redis
            .iter_mut()
            .zip(&self.running.redis)
            .for_each(|(new, running)| new.inherit(running));
        ensure!(
            config.redis == self.running.redis,
            "the redis section cannot change while the cluster runs; build a new cluster"
        );
        for ((setting, was), (_, is)) in fixed(&self.running).into_iter().zip(fixed(&config)) {
            ensure!(
                was == is,
                "{setting} cannot change while the cluster runs; build a new cluster"
            );
        }
        let update = providers(&config, &self.connect, &self.vet)?(Update::new());
        self.handle
            .apply(config.update(Some(&self.running), update))
            .await?;
        self.running = config;
        Ok(())
    }

    #[cfg(feature = "http")]
    pub(crate) fn has_file(&self) -> bool {
        self.running.files.first().is_some()
    }

    /// Follows the file that the configuration was [loaded](Config::load) from, and its rule files,
    /// whether they are rewritten, renamed over or reached through a new symbolic link.
    /// A change takes effect within a second or so.
    pub fn watch(self) -> Result<Watch, ConfigError> {
        let path = self.running.files.first().ok_or_else(|| {
            ConfigError::new("only a configuration from `Config::load` can be watched")
        })?;
        let (path, error) = (path.to_owned(), Arc::default());
        let task = self
            .handle
            .runtime()
            .clone()
            .spawn(self.follow(path, Arc::clone(&error)));
        Ok(Watch {
            task: task.abort_handle(),
            error,
        })
    }

    async fn follow(
        mut self,
        path: std::path::PathBuf,
        error: Arc<Mutex<Option<ConfigError>>>,
    ) -> Option<()> {
        let mut tried = self.running.files.clone();
        let mut seen = tried.clone();
        loop {
            tokio::time::sleep(POLL).await;
            let earlier = seen.clone();
            seen = spawn_blocking(move || seen.reread()).await.ok()?;
            // A file that is being written differs from one reading to the next.
            if seen == tried || seen != earlier {
                continue;
            }
            let (path, mut files) = (path.clone(), Files::default());
            let loaded;
            (loaded, tried) = spawn_blocking(move || (Config::load_with(&path, &mut files), files))
                .await
                .ok()?;
            seen = tried.clone();
            let result = match loaded {
                Ok(config) => self.reload(config).await,
                Err(error) => Err(error),
            };
            match &result {
                Ok(()) => event!(INFO, "configuration reloaded"),
                Err(error) => event!(
                    WARN,
                    "configuration rejected; keeping the running one",
                    error = error
                ),
            }
            *error.locked() = result.err();
        }
    }
}

fn fixed(config: &Config) -> Vec<(&'static str, String)> {
    let mut fixed = config.limits.fixed(&config.providers).to_vec();
    fixed.push(("dns", format!("{:?}", config.dns)));
    fixed.push(("balance.warm_up", format!("{:?}", config.balance.warm_up)));
    fixed.push(("the faults section", format!("{:?}", config.faults)));
    fixed
}

impl<S: ProviderService<Req>, Req> fmt::Debug for Reloader<S, Req> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reloader").finish_non_exhaustive()
    }
}

/// Watches a configuration file until it is dropped; see [`Reloader::watch`].
#[derive(Debug)]
#[must_use = "dropping a `Watch` stops the watching"]
pub struct Watch {
    task: AbortHandle,
    error: Arc<Mutex<Option<ConfigError>>>,
}

impl Watch {
    /// Why the file as it now stands was rejected, if it was.
    pub fn error(&self) -> Option<ConfigError> {
        self.error.locked().clone()
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.task.abort();
    }
}
