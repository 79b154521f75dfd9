//! Turns a result into the [`Verdict`] that latency, health and retries all go by.

use std::any::Any;
use std::convert::Infallible;
use std::sync::Arc;

use tower::BoxError;

use crate::error::{Error, Refusal};
use crate::report::Outcome;
use crate::verdict::{Ending, Verdict};

type BuiltIn<T, E> = fn(&Result<T, E>) -> Verdict;
type Step<T, E> = dyn Fn(&Result<T, E>, Verdict) -> Verdict + Send + Sync;
type Classify<T, E> = dyn Fn(&Result<T, E>) -> Verdict + Send + Sync;

/// What the user has given for classifying.
pub(crate) struct ClassifierSettings<T, E> {
    /// A transport's, which comes first.
    pub(crate) built_in: Option<BuiltIn<T, E>>,
    users: Option<Box<Step<T, E>>>,
}

impl<T: 'static, E: 'static> ClassifierSettings<T, E> {
    pub(crate) fn new() -> Self {
        let (built_in, users) = (None, None);
        Self { built_in, users }
    }

    /// Replaces the user's classifiers.
    pub(crate) fn set<V: Into<Verdict>>(
        &mut self,
        classify: impl Fn(&Result<T, E>) -> V + Send + Sync + 'static,
    ) {
        self.users = None;
        self.push(move |result, _| classify(result));
    }

    /// Adds one after them.
    pub(crate) fn push<V: Into<Verdict>>(
        &mut self,
        revise: impl Fn(&Result<T, E>, Outcome) -> V + Send + Sync + 'static,
    ) {
        let earlier = self.users.take();
        self.users = Some(Box::new(move |result, built_in| {
            let so_far = (earlier.as_ref()).map_or(built_in, |step| step(result, built_in));
            revise(result, so_far.outcome).into().or(so_far)
        }));
    }

    pub(crate) fn build(self) -> Classifier<T, E> {
        if self.built_in.is_none() && self.users.is_none() {
            return Classifier::OfErrors(of_any_error);
        }
        let built_in = self.built_in.unwrap_or(|result| {
            (result.as_ref()).map_or_else(of_any_error, |_| Outcome::Success.into())
        });
        Classifier::of_results(move |result| {
            (self.users.as_ref())
                .map_or_else(|| built_in(result), |step| step(result, built_in(result)))
        })
    }
}

/// Every call carries one, so it is two words, and the default costs nothing to clone.
pub(crate) enum Classifier<T, E> {
    /// `Ok` is a success.
    OfErrors(fn(&E) -> Verdict),
    OfResults(Arc<Box<Classify<T, E>>>),
}

impl<T, E> Classifier<T, E> {
    pub(crate) fn of_results(
        classify: impl Fn(&Result<T, E>) -> Verdict + Send + Sync + 'static,
    ) -> Self {
        Self::OfResults(Arc::new(Box::new(classify)))
    }

    /// `None` is a success. Any other verdict is boxed, since moving one by value slows every call.
    #[inline]
    pub(crate) fn classify(&self, result: &Result<T, E>) -> Option<Box<Verdict>> {
        let mut verdict = match self {
            Self::OfErrors(classify) => classify(result.as_ref().err()?),
            Self::OfResults(classify) => classify(result),
        };
        (verdict.outcome != Outcome::Success).then(|| {
            if result.is_err() {
                verdict.ending = Ending::Error;
            }
            Box::new(verdict)
        })
    }
}

impl<T, E> Clone for Classifier<T, E> {
    #[inline]
    fn clone(&self) -> Self {
        match self {
            Self::OfErrors(classify) => Self::OfErrors(*classify),
            Self::OfResults(classify) => Self::OfResults(Arc::clone(classify)),
        }
    }
}

/// An error is the provider's fault, unless it is a refusal by this crate's limits.
fn of_any_error<E: 'static>(error: &E) -> Verdict {
    of_own_error(error).unwrap_or(Outcome::ProviderFault.into())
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
