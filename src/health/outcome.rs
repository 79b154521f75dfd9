//! The one verdict on a call that latency, health and retries all go by.

use std::sync::Arc;

/// How an attempt ended. By default `Ok` is a success and `Err` is the provider's fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Outcome {
    /// The provider did its job.
    Success,
    /// The request was wrong. It is not repeated, and says nothing about the provider.
    CallerFault,
    /// The provider failed, perhaps after acting. It is repeated only if it is marked safe.
    ProviderFault,
    /// The provider failed before it could have acted, so repeating the call is always safe.
    NeverSent,
}

impl Outcome {
    /// Whether it counts against the provider.
    #[inline]
    pub fn is_failure(self) -> bool {
        matches!(self, Self::ProviderFault | Self::NeverSent)
    }
}

type Classify<T, E> = dyn Fn(&Result<T, E>) -> Outcome + Send + Sync;

/// The user's classifier, or the default, which costs nothing to carry.
pub(crate) struct Classifier<T, E>(Option<Arc<Classify<T, E>>>);

impl<T, E> Classifier<T, E> {
    pub(crate) fn new(classify: impl Fn(&Result<T, E>) -> Outcome + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(classify)))
    }

    #[cfg(feature = "http")]
    pub(crate) fn is_default(&self) -> bool {
        self.0.is_none()
    }

    #[inline]
    pub(crate) fn classify(&self, result: &Result<T, E>) -> Outcome {
        match (&self.0, result) {
            (Some(classify), _) => classify(result),
            (None, Ok(_)) => Outcome::Success,
            (None, Err(_)) => Outcome::ProviderFault,
        }
    }
}

impl<T, E> Default for Classifier<T, E> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T, E> Clone for Classifier<T, E> {
    #[inline]
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
