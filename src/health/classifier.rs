//! Turns a result into the [`Verdict`] that latency, health and retries all go by.

use std::any::Any;
use std::convert::Infallible;
use std::sync::Arc;

use tower::BoxError;

use crate::error::{Error, Refusal};
use crate::report::Outcome;
use crate::verdict::{Ending, Verdict};

type Step<T, E> = dyn Fn(&Result<T, E>, Verdict) -> Verdict + Send + Sync;

/// A built-in classifier, and then the user's. With none of those it costs nothing to carry.
pub(crate) struct Classifier<T, E> {
    pub(crate) built_in: fn(&Result<T, E>) -> Verdict,
    users: Option<Arc<Step<T, E>>>,
}

impl<T, E> Classifier<T, E> {
    pub(crate) fn new(built_in: fn(&Result<T, E>) -> Verdict) -> Self {
        let users = None;
        Self { built_in, users }
    }

    /// Replaces the user's classifiers.
    pub(crate) fn set<V: Into<Verdict>>(
        &mut self,
        classify: impl Fn(&Result<T, E>) -> V + Send + Sync + 'static,
    ) {
        self.users = Some(Arc::new(move |result, so_far| {
            classify(result).into().or(so_far)
        }));
    }

    /// Adds one after them.
    pub(crate) fn push<V: Into<Verdict>>(
        &mut self,
        revise: impl Fn(&Result<T, E>, Outcome) -> V + Send + Sync + 'static,
    ) where
        T: 'static,
        E: 'static,
    {
        let earlier = self.users.take();
        self.users = Some(Arc::new(move |result, built_in| {
            let so_far = (earlier.as_ref()).map_or(built_in, |step| step(result, built_in));
            revise(result, so_far.outcome).into().or(so_far)
        }));
    }

    #[inline]
    pub(crate) fn classify(&self, result: &Result<T, E>) -> Verdict {
        let mut verdict = (self.built_in)(result);
        if result.is_err() {
            verdict.ending = Ending::Error;
        }
        (self.users.as_ref()).map_or(verdict, |step| step(result, verdict))
    }
}

impl<T, E> Clone for Classifier<T, E> {
    #[inline]
    fn clone(&self) -> Self {
        Self {
            built_in: self.built_in,
            users: self.users.clone(),
        }
    }
}

/// `Ok` is a success and `Err` the provider's fault, unless it is a refusal by this crate's limits.
pub(crate) fn classify_any<T, E: 'static>(result: &Result<T, E>) -> Verdict {
    match result {
        Ok(_) => Outcome::Success.into(),
        Err(error) => of_own_error(error).unwrap_or(Outcome::ProviderFault.into()),
    }
}

fn of_own_error(error: &dyn Any) -> Option<Verdict> {
    None.or_else(|| of_error_around::<BoxError>(error))
        .or_else(|| of_error_around::<Infallible>(error))
        .or_else(|| of_error_around::<std::io::Error>(error))
        .or_else(|| of_error_around::<String>(error))
        .or_else(|| {
            of_boxed(
                error
                    .downcast_ref::<BoxError>()?
                    .downcast_ref::<Refusal>()?,
            )
        })
}

fn of_error_around<E: std::fmt::Debug + std::fmt::Display + 'static>(
    error: &dyn Any,
) -> Option<Verdict> {
    match error.downcast_ref::<BoxError>() {
        Some(boxed) => of_boxed(&boxed.downcast_ref::<Error<E>>()?.as_limit()?),
        None => error.downcast_ref::<Error<E>>().map(Verdict::from),
    }
}

/// A refusal in a box may have come from deep inside the provider, after it had acted.
fn of_boxed(refusal: &Refusal) -> Option<Verdict> {
    Some(Verdict::from(Outcome::Refused).or((&Error::<()>::from(*refusal)).into()))
}
