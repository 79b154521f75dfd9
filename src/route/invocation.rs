//! What rules can read of a request.

use std::borrow::Cow;

/// A request as Dubbo's rules see it. With the `http` feature, `http::Request` is one.
#[diagnostic::on_unimplemented(
    message = "rules cannot read requests of type `{Self}`",
    note = "implement `tower_cluster::route::Invocation` for it"
)]
pub trait Invocation {
    /// The name of the method that is called.
    fn method(&self) -> &str;

    /// An argument as text, counting from 0.
    fn argument(&self, _index: usize) -> Option<Cow<'_, str>> {
        None
    }

    /// A piece of metadata, such as a header.
    fn attachment(&self, _key: &str) -> Option<&str> {
        None
    }
}
