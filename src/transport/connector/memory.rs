//! Connections that stay inside the process, for tests.

use std::collections::HashMap;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::Stream;
use tokio::io::{DuplexStream, duplex};
use tokio::sync::mpsc;

use super::Connector;
use crate::sync::{Lock, Mutex};
use crate::transport::destination::Destination;

const BUFFER_BYTES: usize = 64 * 1024;
const BACKLOG: usize = 1024;

/// A [`Connector`] that opens no socket, so that tests can run on paused time. Clones share their
/// listeners.
///
/// ```
/// use tower_cluster::transport::{MemoryConnector, Transport};
///
/// let network = MemoryConnector::new();
/// let listener = network.listen("cart"); // for tonic's `serve_with_incoming`, or to `accept` from
/// let transport = Transport::addresses(["cart"]).connector(network);
/// ```
#[derive(Clone, Debug, Default)]
pub struct MemoryConnector(Arc<Mutex<HashMap<String, mpsc::Sender<DuplexStream>>>>);

impl MemoryConnector {
    /// Nobody listens yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes the connections to providers whose address is `address`, in place of any earlier
    /// listener. Once it is dropped they are refused.
    pub fn listen(&self, address: impl Into<String>) -> MemoryListener {
        let (sender, receiver) = mpsc::channel(BACKLOG);
        self.0.locked().insert(address.into(), sender);
        MemoryListener(receiver)
    }
}

impl Connector for MemoryConnector {
    type Stream = DuplexStream;

    async fn connect(&self, to: Destination) -> io::Result<DuplexStream> {
        let listener = self.0.locked().get(to.provider().get_address()).cloned();
        let ((client, server), refused) = (duplex(BUFFER_BYTES), io::ErrorKind::ConnectionRefused);
        let sent = listener.ok_or(refused)?.send(server).await;
        sent.map(|()| client).map_err(|_| refused.into())
    }
}

/// The servers' ends of a [`MemoryConnector`]'s connections to one address. It is also a stream.
#[derive(Debug)]
pub struct MemoryListener(mpsc::Receiver<DuplexStream>);

impl MemoryListener {
    /// The next connection, or `None` if there can be no more.
    pub async fn accept(&mut self) -> Option<DuplexStream> {
        self.0.recv().await
    }
}

impl Stream for MemoryListener {
    type Item = io::Result<DuplexStream>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_recv(cx).map(|stream| stream.map(Ok))
    }
}
