//! Events for the `tracing` feature. Without it they compile to nothing.

/// `event!(LEVEL, "message", field = value, ...)`, with values shown by `Debug`.
macro_rules! event {
    ($level:ident, $message:literal $(, $field:ident = $value:expr)* $(,)?) => {{
        #[cfg(feature = "tracing")]
        tracing::event!(tracing::Level::$level, $($field = ?$value,)* $message);
        #[cfg(not(feature = "tracing"))]
        let _ = || { $(let _ = &$value;)* };
    }};
}
pub(crate) use event;
