//! One provider: what it says about itself, what the cluster has learned, and its service.

mod availability;
#[cfg_attr(not(all(feature = "config", feature = "tls")), allow(dead_code))]
pub(crate) mod connection;
mod context;
mod description;
#[cfg(feature = "dubbo")]
mod dubbo_url;
mod endpoint;
mod in_flight;
mod meter;
mod record;
mod service;
mod slow_start;
mod state;
mod stats;
mod subset;
mod switch;
#[cfg_attr(not(feature = "http"), allow(dead_code))]
mod upload;

pub(crate) use self::availability::DownReason;
pub(crate) use self::context::FleetContext;
pub use self::description::Description;
pub(crate) use self::endpoint::{
    Endpoint, NotReady, ServiceGuard, ServiceWaker, is_inside_provider,
};
pub use self::in_flight::InFlight;
pub(crate) use self::meter::Metering;
pub use self::meter::Percentiles;
pub use self::record::Provider;
#[cfg(feature = "config")]
pub(crate) use self::record::authority_of;
#[cfg(any(feature = "config", feature = "dns"))]
pub(crate) use self::record::split_address;
pub use self::service::ProviderService;
pub(crate) use self::slow_start::WARM;
pub use self::slow_start::ramped_weight;
pub(crate) use self::state::State;
pub(crate) use self::stats::NEGLIGIBLE_NANOS;
pub use self::subset::Subset;
pub use self::switch::DownSwitch;
pub(crate) use self::upload::UploadClock;
