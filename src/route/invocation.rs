//! What rules can read of a request.

use std::borrow::Cow;

use crate::error::ConfigError;

/// A request as Dubbo's rules see it. With the `http` feature, `http::Request` is one.
#[diagnostic::on_unimplemented(
    message = "rules cannot read requests of type `{Self}`",
    note = "implement `tower_cluster::route::Invocation` for it"
)]
pub trait Invocation {
    /// The name of the method that is called.
    fn method(&self) -> &str;

    /// The method's full name, such as `shop.Cart/Get`, with or without a leading slash.
    /// Method patterns that have a `/` or a `.` are matched against this, and others against
    /// [`method`](Self::method).
    fn full_name(&self) -> &str {
        self.method()
    }

    /// Rejects a method pattern that no request of this type can match.
    fn validate_pattern(_pattern: &str) -> Result<(), ConfigError>
    where
        Self: Sized,
    {
        Ok(())
    }

    /// An argument as text, counting from 0.
    fn argument(&self, _index: usize) -> Option<Cow<'_, str>> {
        None
    }

    /// A piece of metadata, such as a header.
    fn attachment(&self, _key: &str) -> Option<&str> {
        None
    }
}
