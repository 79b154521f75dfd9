//! Where byte streams come from: TCP, Unix sockets, memory, or the user's own code.

mod memory;
mod tcp;

use std::io;

use futures_util::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite};

pub use self::memory::{MemoryConnector, MemoryListener};
pub use self::tcp::TcpConnector;
use super::destination::Destination;

/// Opens a byte stream to a provider. The client adds TLS, HTTP, pooling and the time limit.
///
/// Any async function of a [`Destination`] is one:
///
/// ```
/// use tokio::net::TcpStream;
/// use tower_cluster::transport::{Destination, Transport};
///
/// let through_sidecar = Transport::addresses(["shop.internal:80"])
///     .connector(|_: Destination| TcpStream::connect("127.0.0.1:15001"));
/// ```
pub trait Connector: Send + Sync + 'static {
    /// The stream.
    type Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static;

    /// Opens one connection. An error shows in the status.
    fn connect(&self, to: Destination) -> impl Future<Output = io::Result<Self::Stream>> + Send;
}

impl<F, Connecting, Stream> Connector for F
where
    F: Fn(Destination) -> Connecting + Send + Sync + 'static,
    Connecting: Future<Output = io::Result<Stream>> + Send,
    Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static,
{
    type Stream = Stream;

    fn connect(&self, to: Destination) -> impl Future<Output = io::Result<Stream>> + Send {
        self(to)
    }
}

/// Connects to the Unix socket at a provider's address, such as `unix:/run/shop.sock`. It is the
/// default for addresses of that form.
#[cfg(unix)]
#[derive(Clone, Copy, Debug, Default)]
pub struct UnixConnector;

#[cfg(unix)]
impl Connector for UnixConnector {
    type Stream = tokio::net::UnixStream;

    async fn connect(&self, to: Destination) -> io::Result<Self::Stream> {
        let path = to.socket_path().unwrap_or(to.provider().get_address());
        loop {
            match Self::Stream::connect(path).await {
                // Its backlog is full. Unlike TCP, a Unix socket does not try again by itself.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    tokio::time::sleep(std::time::Duration::from_millis(10)).await;
                }
                result => return result,
            }
        }
    }
}

pub(super) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

pub(super) type BoxIo = Box<dyn Io>;

/// A [`Connector`] of any type.
pub(super) trait AnyConnector: Send + Sync {
    fn open(&self, to: Destination) -> BoxFuture<'_, io::Result<BoxIo>>;
}

impl<C: Connector> AnyConnector for C {
    fn open(&self, to: Destination) -> BoxFuture<'_, io::Result<BoxIo>> {
        Box::pin(async { Ok(Box::new(self.connect(to).await?) as BoxIo) })
    }
}
