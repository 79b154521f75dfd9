//! One request to every provider.

use std::future::{Ready, ready};

use futures_util::future::{Join, JoinAll, join, join_all};

use super::completion::Completion;
use super::future::{Reply, ResponseFuture};
use super::service::Cluster;
use crate::policy::CallOptions;
use crate::provider::{Provider, ProviderService};

impl<S: ProviderService<Req>, Req, C: Completion<S::Response>> Cluster<S, Req, C> {
    /// Sends `request` at once to every provider that routing allows and that has weight, and gives
    /// each one's name and result. Each call pays its token and obeys the timeouts, and none is
    /// retried. A provider that is down gives [`Error::NoProvider`](crate::Error::NoProvider).
    pub fn broadcast(
        &self,
        request: Req,
    ) -> impl Future<Output = Vec<(String, Reply<S, Req, C>)>> + use<S, Req, C>
    where
        Req: Clone,
    {
        let send = |provider| self.send_to(Some(provider), request.clone(), &CallOptions::new());
        to_each(self.routed(&request), send)
    }

    /// The providers that routing allows for `request`, and that have weight.
    pub(crate) fn routed(&self, request: &Req) -> Vec<Provider> {
        let snapshot = self.state.snapshot.load();
        self.dry_route(&snapshot, request, |chain, context| {
            let subset = chain.route(request, context);
            (subset.iter().map(|index| snapshot.fleet[index].clone())).collect()
        })
    }

    /// Whether routing allows the provider with this id for `request`.
    #[cfg(feature = "grpc")]
    pub(crate) fn routes_to(&self, provider: u64, request: &Req) -> bool {
        let snapshot = self.state.snapshot.load();
        let index = snapshot.index_of(provider);
        self.dry_route(&snapshot, request, |chain, context| {
            index.is_some_and(|index| chain.route(request, context).contains(index as usize))
        })
    }

    /// The providers that have weight.
    #[cfg(feature = "grpc")]
    pub(crate) fn serving(&self) -> Vec<Provider> {
        let mut fleet = self.state.snapshot.load().fleet.clone();
        fleet.retain(|provider| provider.weight() > 0);
        fleet
    }

    /// Makes a call, which only the provider with the id `only` may take if that is given.
    #[inline]
    pub(crate) fn send_to(
        &self,
        only: Option<u64>,
        request: Req,
        options: &CallOptions,
    ) -> ResponseFuture<S, Req, C> {
        ResponseFuture::start(&self.state, request, options, only, self.completion.clone())
    }
}

/// Starts `call` with each provider's id, and gives each one's name and result.
pub(crate) fn to_each<F: Future, Call: FnMut(u64) -> F>(
    providers: Vec<Provider>,
    mut call: Call,
) -> JoinAll<Named<F>> {
    let name = |provider: &Provider| ready(provider.name().to_owned());
    join_all((providers.iter()).map(|provider| join(name(provider), call(provider.id()))))
}

type Named<F> = Join<Ready<String>, F>;
