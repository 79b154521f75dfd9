//! TCP, with a host's addresses raced as in Happy Eyeballs (RFC 8305).

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;

use super::Connector;
use crate::transport::destination::Destination;

/// How long one address has to itself before the next is tried too.
const HEAD_START: Duration = Duration::from_millis(250);
/// The kernel gives up on a silent peer after this and four unanswered probes: 35 s in all.
const KEEP_ALIVE_AFTER: Duration = Duration::from_secs(15);

/// The default [`Connector`]: TCP with `TCP_NODELAY` and keep-alive. A host name is resolved anew
/// for each connection, and its addresses are tried side by side.
#[derive(Clone, Copy, Debug, Default)]
pub struct TcpConnector;

impl Connector for TcpConnector {
    type Stream = TcpStream;

    async fn connect(&self, to: Destination) -> io::Result<TcpStream> {
        let port = (to.port()).ok_or_else(|| io::Error::other("the address has no port"))?;
        let found = lookup_host((to.host(), port)).await?;
        let stream = race(found.chain(to.provider().get_fallback()).collect()).await?;
        stream.set_nodelay(true)?;
        let keep_alive = TcpKeepalive::new().with_time(KEEP_ALIVE_AFTER);
        #[cfg(any(
            target_os = "linux",
            target_os = "macos",
            target_os = "freebsd",
            windows
        ))]
        let keep_alive = keep_alive
            .with_interval(Duration::from_secs(5))
            .with_retries(4);
        SockRef::from(&stream).set_tcp_keepalive(&keep_alive)?;
        Ok(stream)
    }
}

/// The first connection to open, or else the first error.
async fn race(mut addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
    // The other family goes second, so that one with many dead addresses cannot use up the time.
    let is_other = |address: &SocketAddr| address.is_ipv4() != addresses[0].is_ipv4();
    if let Some(other) = addresses.iter().position(is_other) {
        addresses[1..=other].rotate_right(1);
    }
    let (mut left, mut racing, mut error) = (addresses.into_iter(), FuturesUnordered::new(), None);
    loop {
        racing.extend(left.next().map(TcpStream::connect));
        match timeout(HEAD_START, racing.next()).await {
            Ok(Some(Ok(stream))) => return Ok(stream),
            Ok(Some(Err(failed))) => error = error.or(Some(failed)),
            Ok(None) => return Err(error.unwrap_or_else(|| io::Error::other("it has no address"))),
            Err(_) => {}
        }
    }
}
