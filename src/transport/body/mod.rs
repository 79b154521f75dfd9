//! The bodies of requests and responses.

mod replay;
mod request;
mod response;
mod source;
mod timers;
mod upload;

pub use self::request::RequestBody;
pub(super) use self::request::Terms;
pub use self::response::ResponseBody;
#[cfg(feature = "grpc")]
pub(super) use self::source::UploadError;
pub(super) use self::source::blame;
pub(super) use self::timers::Timers;
