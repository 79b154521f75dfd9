//! Errors as gRPC statuses, which name the provider in their metadata.

use std::sync::Arc;

use http::{HeaderMap, HeaderValue};
use tonic::metadata::MetadataMap;
use tonic::{Code, Status};

use crate::error::{Error, TransportError, causes};
use crate::policy::RetryOn;
use crate::report::AnsweredBy;
use crate::transport::body::UploadError;
use crate::transport::outcome::{GRPC_PUSHBACK, GRPC_STATUS, of_error};
use crate::transport::response::{pushback_millis, statuses};

const PROVIDER: &str = "tower-cluster-provider";
const ATTEMPTS: &str = "tower-cluster-attempts";

/// # gRPC
impl AnsweredBy {
    /// Who gave `status`, or caused it, if it came from a [`GrpcClient`](super::GrpcClient) and
    /// concerns a provider.
    pub fn of_status(status: &Status) -> Option<Self> {
        let text = |key| str::from_utf8(status.metadata().get(key)?.as_encoded_bytes()).ok();
        Some(Self {
            provider: text(PROVIDER)?.into(),
            attempts: text(ATTEMPTS)?.parse().ok()?,
        })
    }

    /// tonic makes a server's error from its headers or trailers alone, so the names go there.
    pub(super) fn mark_if_failed(&self, headers: &mut HeaderMap) {
        if headers.get(GRPC_STATUS).is_some_and(|code| code != "0") {
            self.mark(headers);
        }
    }

    fn mark(&self, headers: &mut HeaderMap) {
        if let Ok(name) = HeaderValue::from_bytes(self.provider.as_bytes()) {
            headers.try_insert(PROVIDER, name).ok();
            headers.try_insert(ATTEMPTS, self.attempts.into()).ok();
        }
    }
}

pub(super) fn status(error: Error<TransportError>, by: Option<&AnsweredBy>) -> Status {
    let (code, message, by) = match (&error, by) {
        (Error::Provider(own), _) => (code(own), own.to_string(), by.or(Some(&own.by))),
        (_, Some(by)) => (cluster_code(&error), format!("{by}: {error}"), Some(by)),
        (_, None) => (cluster_code(&error), error.to_string(), None),
    };
    let mut metadata = HeaderMap::new();
    by.inspect(|by| by.mark(&mut metadata));
    if let Some(millis) = pushback_millis(&error) {
        metadata.insert(GRPC_PUSHBACK, millis.into());
    }
    let mut status = Status::with_metadata(code, message, MetadataMap::from_headers(metadata));
    status.set_source(Arc::new(error));
    status
}

fn cluster_code(error: &Error<TransportError>) -> Code {
    Code::from_i32(statuses(error).1.into())
}

/// A request's own body may have failed with a status, which then stands.
fn code(error: &TransportError) -> Code {
    let upload = causes(error).skip_while(|cause| !cause.is::<UploadError>());
    let own = upload
        .filter_map(|cause| cause.downcast_ref::<Status>())
        .next();
    let mapped = || Code::from_i32(of_error(error).grpc_code.unwrap_or_default().into());
    own.map_or_else(mapped, Status::code)
}

impl From<Code> for RetryOn {
    fn from(code: Code) -> Self {
        Self::Grpc(code as u8)
    }
}
