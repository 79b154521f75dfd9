//! The task that makes a pool's first connection, every one of HTTP/2, and each try after a failure.

use std::sync::Arc;

use tokio::time::timeout_at;
use tower::BoxError;

use super::Pool;
use super::state::{Dial, State};
use super::{http1, http2_driver};
use crate::error::in_full;
use crate::provider::connection::Protocol;
use crate::sync::Lock;

impl Pool {
    pub(super) async fn dial_when_wanted(self: Arc<Self>) {
        loop {
            let dial = self.state.locked().dial;
            match dial {
                Dial::Nothing => self.redial.notified().await,
                Dial::NotBefore(time) => {
                    if timeout_at(time, self.redial.notified()).await.is_err() {
                        self.update(|state| {
                            (state.dial == dial).then(|| State::on_backoff_over(state))
                        });
                    }
                }
                Dial::Now => {
                    // Boxed, so that a provider at rest does not keep the handshake's kilobytes.
                    if let Err(error) = self.dialer.in_time(Box::pin(self.connect())).await {
                        self.update(|state| state.on_dial_failed(&in_full(&*error)));
                    }
                }
            }
        }
    }

    async fn connect(self: &Arc<Self>) -> Result<(), BoxError> {
        match self.dialer.open(self.dialer.protocol).await? {
            (stream, Protocol::Http1) => http1::add(self, stream).await,
            (stream, Protocol::Http2) => http2_driver::add(self, stream).await,
        }
    }
}
