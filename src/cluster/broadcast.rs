//! One request to every provider.

use futures_util::future::join_all;

use super::completion::Completion;
use super::future::{Reply, ResponseFuture};
use super::service::Cluster;
use crate::policy::CallOptions;
use crate::provider::ProviderService;

impl<S: ProviderService<Req>, Req: Clone, C: Completion<S::Response>> Cluster<S, Req, C> {
    /// Sends `request` at once to every provider that routing allows and that has weight, and gives
    /// each one's name and result. Each call pays its token and obeys the timeouts, and none is
    /// retried. A provider that is down gives [`Error::NoProvider`](crate::Error::NoProvider).
    pub fn broadcast(
        &self,
        request: Req,
    ) -> impl Future<Output = Vec<(String, Reply<S, Req, C>)>> + use<S, Req, C> {
        let (snapshot, options) = (self.state.snapshot.load(), &CallOptions::new());
        let routed: Vec<usize> = self.dry_route(&snapshot, &request, |chain, context| {
            chain.route(&request, context).iter().collect()
        });
        join_all(routed.into_iter().map(|index| {
            let (provider, completion) = (&snapshot.fleet[index], self.completion.clone());
            let only = Some(provider.id());
            let call =
                ResponseFuture::start(&self.state, request.clone(), options, only, completion);
            let name = provider.name().to_owned();
            async move { (name, call.await) }
        }))
    }
}
