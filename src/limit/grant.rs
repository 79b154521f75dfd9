//! A limiter's "yes", which may hold something until its call ends.

use std::fmt;
use std::sync::Arc;

use crate::report::CallReport;

/// A limiter's "yes". Keep it until the call ends: a concurrency limit frees its slot on drop.
#[derive(Default)]
#[must_use = "dropping a grant frees any slot that it holds"]
pub struct Grant(Option<(Arc<dyn Release>, u32)>);

/// Something that a [`Grant`] holds until its call ends.
pub trait Release: Send + Sync + 'static {
    /// Frees `cost` units.
    fn release(&self, cost: u32);

    /// Hears how the call ended, just before [`release`](Self::release). A grant that is only
    /// dropped, as when another limit denies the call, makes no report.
    fn on_report(&self, _report: &CallReport) {}
}

impl Grant {
    /// A grant that holds `cost` units of `resource` until it is dropped.
    #[inline]
    pub fn holding(resource: Arc<dyn Release>, cost: u32) -> Self {
        Self(Some((resource, cost)))
    }

    /// Makes this grant also hold what `other` does, for a limiter that asks several others.
    #[inline]
    pub fn merge(&mut self, other: Self) {
        match (self.holds(), other.holds()) {
            (_, false) => {}
            (false, true) => *self = other,
            (true, true) => *self = Self::holding(Arc::new(Pair([std::mem::take(self), other])), 0),
        }
    }

    /// Tells the limiter how the call ended, and frees what the grant holds. A cluster and a
    /// [`LimitLayer`](super::LimitLayer) do this themselves.
    #[inline]
    pub fn finish(self, report: &CallReport) {
        self.report(report);
    }

    #[inline]
    pub(crate) fn holds(&self) -> bool {
        self.0.is_some()
    }

    #[inline]
    fn report(&self, report: &CallReport) {
        if let Some((resource, _)) = &self.0 {
            resource.on_report(report);
        }
    }
}

impl Drop for Grant {
    #[inline]
    fn drop(&mut self) {
        if let Some((resource, cost)) = &self.0 {
            resource.release(*cost);
        }
    }
}

impl fmt::Debug for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Grant").finish_non_exhaustive()
    }
}

/// Two grants, which are released when this is dropped.
struct Pair([Grant; 2]);

impl Release for Pair {
    fn release(&self, _: u32) {}

    fn on_report(&self, report: &CallReport) {
        self.0.iter().for_each(|grant| grant.report(report));
    }
}
