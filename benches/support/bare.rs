//! The least that a unary client can do on `h2`: servers in turn, with no timeout, count or retry.

use std::cell::Cell;
use std::net::SocketAddr;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::future::{LocalBoxFuture, join_all};
use h2::client::SendRequest;
use http::uri::{Authority, Scheme};
use http_body::Frame;
use http_body_util::BodyExt;
use tokio::net::TcpStream;
use tonic::body::Body;

#[derive(Clone)]
pub struct Bare(Rc<(Vec<SendRequest<Bytes>>, Cell<usize>)>);

impl Bare {
    pub async fn connect(addresses: [SocketAddr; 3]) -> Self {
        let connect = async |address| {
            let tcp = TcpStream::connect(address).await.unwrap();
            tcp.set_nodelay(true).unwrap();
            let (sender, connection) = h2::client::handshake(tcp).await.unwrap();
            tokio::spawn(connection);
            sender
        };
        Self(Rc::new((
            join_all(addresses.map(connect)).await,
            Cell::new(0),
        )))
    }
}

impl tower::Service<http::Request<Body>> for Bare {
    type Response = http::Response<Download>;
    type Error = h2::Error;
    type Future = LocalBoxFuture<'static, Result<Self::Response, h2::Error>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), h2::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let (senders, turn) = &*self.0;
        let mut sender = senders[turn.replace(turn.get() + 1) % senders.len()].clone();
        Box::pin(async move {
            let (mut head, mut body) = request.into_parts();
            let mut uri = head.uri.into_parts();
            (uri.scheme, uri.authority) = (Some(Scheme::HTTP), Some(Authority::from_static("a")));
            head.uri = uri.try_into().unwrap();
            let message = body.frame().await.unwrap().unwrap().into_data().unwrap();
            let (response, mut stream) =
                sender.send_request(http::Request::from_parts(head, ()), false)?;
            stream.send_data(message, true)?;
            Ok(response.await?.map(Download))
        })
    }
}

pub struct Download(h2::RecvStream);

impl http_body::Body for Download {
    type Data = Bytes;
    type Error = h2::Error;

    fn poll_frame(
        mut self: std::pin::Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, h2::Error>>> {
        match ready!(self.0.poll_data(cx)?) {
            Some(data) => {
                self.0.flow_control().release_capacity(data.len())?;
                Poll::Ready(Some(Ok(Frame::data(data))))
            }
            None => {
                Poll::Ready(ready!(self.0.poll_trailers(cx)?).map(|end| Ok(Frame::trailers(end))))
            }
        }
    }
}
