//! Turns a result into the [`Outcome`] that latency, health and retries all go by.

use std::sync::Arc;

use crate::report::Outcome;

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
        match &self.0 {
            Some(classify) => classify(result),
            None => Outcome::of(result),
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
