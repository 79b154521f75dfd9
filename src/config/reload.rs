//! Applies a changed configuration to a running cluster, and polls its files for changes.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::task::{AbortHandle, spawn_blocking};

use super::resolver::{ConfigResolver, Reload};
use super::{Config, Files};
use crate::cluster::{Builder, Cluster, Handle};
use crate::discovery::{Connect, follow_resolver};
use crate::error::{ConfigError, UpdateError};
use crate::policy::Policy;
use crate::provider::connection::Section;
use crate::provider::{Description, ProviderService};
use crate::route::Invocation;
use crate::sync::{Lock, Mutex};
use crate::trace::event;

/// How often watched files are read. A change counts once two readings agree.
const POLL: Duration = Duration::from_millis(500);

/// Applies new configurations to the cluster that it was built with.
///
/// Every setting can change. No call is dropped, and no token, health record or counter is lost.
pub struct Reloader<S: ProviderService<Req>, Req> {
    handle: Handle<S, Req>,
    running: Config,
    /// For an HTTP or gRPC client, which gives it to the providers that are inserted.
    section: Option<Section>,
    reloads: mpsc::Sender<Reload<Req>>,
}

type Configured<S, Req, C> = Result<(Cluster<S, Req, C>, Reloader<S, Req>), ConfigError>;

/// # Configuration files
impl<S: ProviderService<Req> + 'static, Req: Invocation + Send + 'static, C> Builder<S, Req, C> {
    /// Takes every setting from `config` but the providers. They lie over the builder's own: its
    /// values replace the builder's, and its routes and limits apply as well as the builder's.
    ///
    /// For retries, call [`failover`](Self::failover) first, to say how a request is copied.
    pub fn configure(mut self, config: &Config) -> Result<Self, ConfigError> {
        *self.connection() = config.section();
        self.take_rules(config)
    }

    fn take_rules(mut self, config: &Config) -> Result<Self, ConfigError> {
        let rules = config.rules()?;
        self.layers().set_source(&rules)?;
        // The builder's own settings may not be whole yet, so only its failover is taken in.
        let mut alone = crate::policy::Layers::default();
        alone.builder.defaults.failover = self.call_policy().failover.clone();
        alone.set_source(&rules)?;
        Policy::new(&alone, None).map(|_| self)
    }

    /// Builds the whole cluster from `config`, with `connect` making each provider's service.
    pub fn config(
        self,
        config: Config,
        connect: impl Fn(&Description) -> S + Send + Sync + 'static,
    ) -> Configured<S, Req, C> {
        self.config_with(
            config,
            Arc::new(move |provider| Ok(connect(provider))),
            None,
        )
    }

    pub(crate) fn config_with(
        self,
        config: Config,
        connect: Connect<S>,
        section: Option<Section>,
    ) -> Configured<S, Req, C> {
        let ((reloads, inbox), (first, mut result)) =
            (mpsc::channel(1), Reload::new(&config, section.is_some())?);
        reloads.try_send(first).ok();
        let source = follow_resolver(ConfigResolver::new(inbox), connect);
        // Building takes in what the resolver has ready, so the result is known by then.
        let cluster = self.take_rules(&config)?.build(Vec::new(), Some(source))?;
        if let Ok(Err(UpdateError::Rejected(error))) = result.try_recv() {
            return Err(error);
        }
        let reloader = Reloader {
            handle: cluster.handle(),
            running: config,
            section,
            reloads,
        };
        reloader.share_section();
        Ok((cluster, reloader))
    }
}

impl<S: ProviderService<Req> + 'static, Req: Invocation + Send + 'static> Reloader<S, Req> {
    /// Applies `config`, or rejects it whole. If its `redis` section has changed, this connects first.
    pub async fn reload(&mut self, mut config: Config) -> Result<(), UpdateError> {
        if config.redis == self.running.redis {
            config.context = self.running.context.clone();
        }
        #[cfg(feature = "redis")]
        let config = config.connect().await?;
        let (reload, result) = Reload::new(&config, self.section.is_some())?;
        self.reloads.send(reload).await.ok();
        result.await.unwrap_or(Err(UpdateError::Closed))?;
        self.running = config;
        self.share_section();
        Ok(())
    }

    fn share_section(&self) {
        (self.section.iter()).for_each(|shared| *shared.locked() = self.running.section());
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
            let (name, path, mut files) =
                (path.display().to_string(), path.clone(), Files::default());
            let loaded;
            (loaded, tried) = spawn_blocking(move || (Config::load_with(&path, &mut files), files))
                .await
                .ok()?;
            seen = tried.clone();
            let is_valid = loaded.is_ok();
            let result = match loaded {
                Ok(config) => self.reload(config).await,
                Err(error) => Err(error.into()),
            };
            let result = match result {
                Ok(()) => Ok(()),
                Err(UpdateError::Rejected(error)) if error.to_string().starts_with(&name) => {
                    Err(error)
                }
                Err(UpdateError::Rejected(error)) => Err(error.within(name)),
                Err(UpdateError::Closed) => return None,
            };
            // What keeps a valid file out, such as its Redis being down, may pass.
            if is_valid && result.is_err() {
                tried = Files::default();
            }
            match &result {
                Err(again) if error.locked().as_ref() == Some(again) => {}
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
