//! The bounds on a provider's service.

use std::fmt::Display;

use tower::Service;

/// A service that a cluster can hold. Any [`Service`] is one if it can move between threads and
/// its error prints; it need not be `Clone` or `Sync`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a provider for requests of type `{Req}`",
    note = "a provider is a `Send + 'static` `tower::Service`, with a `Send` future and an error that is `Display`"
)]
pub trait ProviderService<Req>:
    Service<Req, Response: Send, Error: Display + Send, Future: Send> + Send
{
}

// No `'static` here, or anywhere on the way of a call: rustc cannot prove such a bound for a type
// that holds a `BoxError` inside an `async` block, so `tokio::spawn` would reject users' code.
impl<S, Req> ProviderService<Req> for S where
    S: Service<Req, Response: Send, Error: Display + Send, Future: Send> + Send
{
}
