//! Changing a cluster while calls run.

use std::fmt;
use std::sync::Arc;

use tokio::sync::oneshot;

use super::state::ClusterState;
use super::status::Status;
use crate::discovery::{Command, Update};
use crate::error::UpdateError;
use crate::provider::{Description, ProviderService};

/// Changes a [`Cluster`](crate::Cluster) while calls run. Each method completes once calls see the
/// change. A change that is rejected alters nothing.
pub struct Handle<S: ProviderService<Req>, Req>(pub(super) Arc<ClusterState<S, Req>>);

impl<S: ProviderService<Req>, Req> Handle<S, Req> {
    /// Adds a provider. If its name is in use, replaces that one's service and keeps its state.
    pub async fn insert(
        &self,
        description: impl Into<Description>,
        service: S,
    ) -> Result<(), UpdateError> {
        self.apply(Update::new().insert(description, service)).await
    }

    /// Removes a provider, if it is there. Its calls in flight finish.
    pub async fn remove(&self, name: &str) -> Result<(), UpdateError> {
        self.apply(Update::new().remove(name)).await
    }

    /// Changes a provider's weight. Zero drains it.
    pub async fn set_weight(&self, name: &str, weight: u32) -> Result<(), UpdateError> {
        self.apply(Update::new().set_weight(name, weight)).await
    }

    /// Replaces the whole set of providers. Those that stay keep their state.
    pub async fn replace<D: Into<Description>>(
        &self,
        providers: impl IntoIterator<Item = (D, S)>,
    ) -> Result<(), UpdateError> {
        self.apply(Update::new().replace(providers)).await
    }

    /// Applies several changes at once: to providers, and to any setting.
    pub async fn apply(&self, update: Update<S, Req>) -> Result<(), UpdateError> {
        let (mut change, (done, result)) = (update.0, oneshot::channel());
        change.on_result = Some(Box::new(|result| drop(done.send(result))));
        self.0.commands.send(Command::Apply(change)).await.ok();
        result.await.unwrap_or(Err(UpdateError::Closed))
    }

    /// Stops admitting calls, fails those in the queue with [`Error::Closed`](crate::Error::Closed), and
    /// completes when the calls in flight have ended. Wrap it in a timeout if they may not.
    pub async fn shutdown(&self) {
        let (done, drained) = oneshot::channel();
        // If the runtime has gone, so have the calls.
        self.0.commands.send(Command::Shutdown(done)).await.ok();
        drained.await.ok();
    }

    /// What each provider is doing now.
    pub fn status(&self) -> Status {
        Status::of(&self.0)
    }

    #[cfg(feature = "config")]
    pub(crate) fn runtime(&self) -> &tokio::runtime::Handle {
        &self.0.runtime
    }
}

impl<S: ProviderService<Req>, Req> Clone for Handle<S, Req> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<S: ProviderService<Req>, Req> fmt::Debug for Handle<S, Req> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle").finish_non_exhaustive()
    }
}
