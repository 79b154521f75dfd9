//! Equality for values that have none of their own, such as closures and strategies.

use std::any::Any;
use std::ops::Deref;
use std::sync::Arc;

/// A shared value, tagged with the settings that it was made from if a file gave it.
///
/// Two are equal if they are clones of one, or were made from equal settings. A reload can therefore
/// tell which values it really changes, and leave the state of the others alone.
pub(crate) struct Tagged<T: ?Sized> {
    value: Arc<T>,
    origin: Option<Arc<dyn Origin>>,
}

trait Origin: Any + Send + Sync {
    fn equals(&self, other: &dyn Origin) -> bool;
}

impl<T: Any + Send + Sync + PartialEq> Origin for T {
    fn equals(&self, other: &dyn Origin) -> bool {
        (other as &dyn Any).downcast_ref() == Some(self)
    }
}

impl<T: ?Sized> Tagged<T> {
    pub(crate) fn new(value: Arc<T>) -> Self {
        let origin = None;
        Self { value, origin }
    }

    pub(crate) fn made_from(mut self, origin: impl Any + Send + Sync + PartialEq) -> Self {
        self.origin = Some(Arc::new(origin));
        self
    }

    pub(crate) fn shared(&self) -> Arc<T> {
        Arc::clone(&self.value)
    }
}

impl<T: ?Sized> PartialEq for Tagged<T> {
    fn eq(&self, other: &Self) -> bool {
        let origins = self.origin.as_deref().zip(other.origin.as_deref());
        Arc::ptr_eq(&self.value, &other.value) || origins.is_some_and(|(a, b)| a.equals(b))
    }
}

impl<T: ?Sized> Clone for Tagged<T> {
    fn clone(&self) -> Self {
        Self {
            value: self.shared(),
            origin: self.origin.clone(),
        }
    }
}

impl<T: ?Sized> Deref for Tagged<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.value
    }
}
