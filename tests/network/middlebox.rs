//! A relay between the client and its connector, which can lose or hold bytes.

use std::io;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, duplex, split};
use tokio::sync::watch;
use tower_cluster::transport::{Connector, Destination, MemoryConnector};

const PREFACE_BYTES: usize = 24;

#[derive(Clone, Default)]
pub struct Middlebox {
    pub network: MemoryConnector,
    /// How long connecting takes.
    pub delay: Duration,
    /// Connections with a lower number pass no bytes.
    stopped_below: watch::Sender<usize>,
    made: Arc<AtomicUsize>,
    /// All that the client has sent on its first connection.
    first: Arc<Mutex<Vec<u8>>>,
}

impl Middlebox {
    /// The connections that exist now lose their bytes, and new ones work.
    pub fn black_hole(&self) {
        self.stopped_below.send_replace(self.made.load(SeqCst));
    }

    /// As a stopped process: connections are accepted, and none is answered.
    pub fn freeze(&self) {
        self.stopped_below.send_replace(usize::MAX);
    }

    pub fn thaw(&self) {
        self.stopped_below.send_replace(0);
    }

    /// How many HTTP/2 frames of this type the first connection has carried to the server.
    pub fn frames_sent(&self, kind: u8) -> usize {
        let (bytes, mut count) = (self.first.lock().unwrap(), 0);
        let mut rest = &bytes[PREFACE_BYTES..];
        while let &[high, middle, low, own, flags, ..] = rest {
            count += usize::from(own == kind && flags == 0);
            rest = &rest[9 + u32::from_be_bytes([0, high, middle, low]) as usize..];
        }
        count
    }

    async fn pass(
        self,
        number: usize,
        mut from: impl AsyncRead + Unpin,
        mut to: impl AsyncWrite + Unpin,
        is_logged: bool,
    ) -> io::Result<()> {
        let (mut buffer, mut stopped_below) = (vec![0; 1 << 14], self.stopped_below.subscribe());
        loop {
            let length = from.read(&mut buffer).await?;
            stopped_below.wait_for(|&below| number >= below).await.ok();
            if length == 0 {
                return to.shutdown().await;
            }
            if is_logged {
                self.first.lock().unwrap().extend(&buffer[..length]);
            }
            to.write_all(&buffer[..length]).await?;
        }
    }
}

impl Connector for Middlebox {
    type Stream = DuplexStream;

    async fn connect(&self, to: Destination) -> io::Result<DuplexStream> {
        tokio::time::sleep(self.delay).await;
        let (server, (client, relay)) = (split(self.network.connect(to).await?), duplex(1 << 16));
        let (number, relay) = (self.made.fetch_add(1, SeqCst), split(relay));
        tokio::spawn(self.clone().pass(number, relay.0, server.1, number == 0));
        tokio::spawn(self.clone().pass(number, server.0, relay.1, false));
        Ok(client)
    }
}

/// Reads one HTTP/2 frame, and gives its length, type, flags and stream id as they were sent.
pub async fn read_frame_head(io: &mut DuplexStream) -> io::Result<[u8; 9]> {
    let mut head = [0; 9];
    io.read_exact(&mut head).await?;
    let length = u32::from_be_bytes([0, head[0], head[1], head[2]]);
    io.read_exact(&mut vec![0; length as usize]).await?;
    Ok(head)
}
