//! gRPC's health checking protocol.

use tonic::{Code, Status};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tower::ServiceExt;

use crate::transport::body::RequestBody;
use crate::transport::connection::Connection;

pub(crate) async fn ask_health(provider: &mut Connection, service: &str) -> Result<(), String> {
    let wrap = |request: http::Request<tonic::body::Body>| request.map(RequestBody::new);
    let channel = provider.map_err(|error| Status::unavailable(error.cause.to_string()));
    let request = HealthCheckRequest {
        service: service.to_owned(),
    };
    match HealthClient::new(channel.map_request(wrap))
        .check(request)
        .await
    {
        Ok(reply) if reply.get_ref().status() == ServingStatus::Serving => Ok(()),
        Ok(reply) => Err(format!(
            "it answered {}",
            reply.get_ref().status().as_str_name()
        )),
        // gRFC A17: a server that has no health service is taken to be well.
        Err(status) if status.code() == Code::Unimplemented => Ok(()),
        Err(status) => Err(format!("{:?}: {}", status.code(), status.message())),
    }
}
