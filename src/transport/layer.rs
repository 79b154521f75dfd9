//! Users' tower layers around one provider's pool.

use std::sync::Arc;

use bytes::Bytes;
use http::Response;
use http_body::Body;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, Layer, Service, ServiceExt};

use super::Request;
use super::body::ResponseBody;

/// What a [`layer`](super::Transport::layer) wraps: one provider's connections, inside any later
/// layers. Pass its errors on as they are, since they say whether a request can be sent again.
pub type Sender = BoxCloneSyncService<Request, Response<ResponseBody>, BoxError>;

type Wrap = dyn Fn(Sender, Arc<str>) -> Sender + Send + Sync;

/// A layer of any type.
pub(super) struct AnyLayer(Box<Wrap>);

impl AnyLayer {
    pub(super) fn new<L, B>(layer: L) -> Self
    where
        L: Layer<Sender> + Send + Sync + 'static,
        L::Service: Service<Request, Response = Response<B>, Error: Into<BoxError>, Future: Send>,
        L::Service: Clone + Send + Sync + 'static,
        B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        Self(Box::new(move |inner, provider| {
            let erase = move |response: Response<B>| {
                response.map(|body| ResponseBody::of_layer(body, &provider))
            };
            Sender::new(layer.layer(inner).map_response(erase).map_err(Into::into))
        }))
    }

    pub(super) fn wrap(&self, inner: Sender, provider: &Arc<str>) -> Sender {
        self.0(inner, Arc::clone(provider))
    }
}
