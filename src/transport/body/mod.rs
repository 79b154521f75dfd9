//! The bodies of requests and responses.

mod replay;
mod request;
mod response;
mod source;
mod timers;

pub use self::request::RequestBody;
pub(super) use self::request::Terms;
pub use self::response::ResponseBody;
pub(super) use self::source::{UploadError, blame};
pub(super) use self::timers::Timers;
