//! The trait by which a cluster follows a registry. It knows nothing of services or transports.

use std::fmt;
use std::sync::Arc;

use futures_util::{Stream, StreamExt, stream};
use tower::BoxError;

use super::change::{Change, Connect, Edit, OnResult, Source};
use crate::error::UpdateError;
use crate::policy::Rules;
use crate::provider::Description;

/// A source of providers, and perhaps of rules: DNS, a file, or a registry. Any [`Stream`] of
/// [`Resolution`]s is one.
///
/// The cluster keeps the service, tokens and health of each provider that stays, and does nothing
/// for a list that has not changed.
///
/// ```
/// use tokio::sync::watch;
/// use tower::{BoxError, service_fn};
/// use tower_cluster::discovery::{Resolution, Resolver};
/// use tower_cluster::{Cluster, Description};
///
/// struct Registry(watch::Receiver<Vec<String>>);
///
/// impl<Req> Resolver<Req> for Registry {
///     async fn resolve(&mut self) -> Option<Result<Resolution<Req>, BoxError>> {
///         self.0.changed().await.ok()?;
///         Some(Ok(Resolution::list(&*self.0.borrow())))
///     }
/// }
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), BoxError> {
/// let (registry, addresses) = watch::channel(Vec::new());
/// let cluster = Cluster::builder().resolve(Registry(addresses), |provider: &Description| {
///     let name = provider.name().to_owned();
///     service_fn(move |()| std::future::ready(Ok::<_, BoxError>(name.clone())))
/// })?;
///
/// registry.send(vec!["10.0.0.1:80".to_owned()])?;
/// assert_eq!(cluster.send(()).await?, "10.0.0.1:80");
/// # Ok(()) }
/// ```
pub trait Resolver<Req>: Send + 'static {
    /// Waits for the next news, and is called again as soon as it has returned.
    ///
    /// An error shows in the status, and `None` ends the following. After either, the last good set
    /// of providers stays in use.
    fn resolve(&mut self)
    -> impl Future<Output = Option<Result<Resolution<Req>, BoxError>>> + Send;
}

impl<T, Req, E> Resolver<Req> for T
where
    T: Stream<Item = Result<Resolution<Req>, E>> + Send + Unpin + 'static,
    E: Into<BoxError>,
{
    async fn resolve(&mut self) -> Option<Result<Resolution<Req>, BoxError>> {
        Some(self.next().await?.map_err(Into::into))
    }
}

/// One piece of news from a [`Resolver`]. It applies whole or not at all.
#[must_use]
pub struct Resolution<Req> {
    providers: Vec<Description>,
    /// `None` if `providers` is the whole list.
    removed: Option<Vec<Arc<str>>>,
    rules: Option<Box<Rules<Req>>>,
    on_result: Option<OnResult>,
}

impl<Req> Resolution<Req> {
    /// The whole list of providers. Any that the resolver gave before and leaves out are removed.
    pub fn list(providers: impl IntoIterator<Item = impl Into<Description>>) -> Self {
        Self {
            providers: providers.into_iter().map(Into::into).collect(),
            removed: None,
            rules: None,
            on_result: None,
        }
    }

    /// No change yet. Follow it with [`insert`](Self::insert), [`remove`](Self::remove) or
    /// [`rules`](Self::rules).
    pub fn delta() -> Self {
        Self {
            removed: Some(Vec::new()),
            ..Self::list([""; 0])
        }
    }

    /// Adds a provider, or changes the description of the one with its name.
    pub fn insert(mut self, provider: impl Into<Description>) -> Self {
        self.providers.push(provider.into());
        self
    }

    /// Removes a provider, if it is there.
    pub fn remove(mut self, name: &str) -> Self {
        self.providers.retain(|provider| provider.name() != name);
        if let Some(removed) = &mut self.removed {
            removed.push(name.into());
        }
        self
    }

    /// Replaces all the rules that this resolver has given. Without this they stay as they are.
    pub fn rules(mut self, rules: Rules<Req>) -> Self {
        self.rules = Some(Box::new(rules));
        self
    }

    /// Has `report` told whether the cluster took this, once calls see it.
    pub fn on_result(
        mut self,
        report: impl FnOnce(Result<(), UpdateError>) + Send + 'static,
    ) -> Self {
        self.on_result = Some(Box::new(report));
        self
    }

    fn into_change<S>(self, connect: &Connect<S>) -> Change<S, Req> {
        let ensure = |provider| Edit::Ensure(provider, Arc::clone(connect));
        let edits = match self.removed {
            None => Edit::reconcile(self.providers, connect),
            Some(removed) => (removed.into_iter().map(Edit::Remove))
                .chain(self.providers.into_iter().map(ensure))
                .collect(),
        };
        Change {
            rules: self.rules,
            on_result: self.on_result,
            ..Change::from_source(edits)
        }
    }
}

impl<Req> fmt::Debug for Resolution<Req> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Resolution")
            .field("providers", &self.providers)
            .finish_non_exhaustive()
    }
}

pub(crate) fn follow_resolver<S: Send + 'static, Req: 'static>(
    resolver: impl Resolver<Req>,
    connect: Connect<S>,
) -> Source<S, Req> {
    let news = stream::unfold(resolver, |mut resolver| async move {
        Some((resolver.resolve().await?, resolver))
    });
    Box::pin(news.map(move |news| match news {
        Ok(resolution) => Ok(resolution.into_change(&connect)),
        Err(error) => Err(error.to_string()),
    }))
}
