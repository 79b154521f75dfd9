//! When a call counts as over.

use crate::provider::InFlight;

/// Decides when a call is over. A streaming protocol moves the [`InFlight`] guard into the
/// response's body, and reports the outcome from there.
///
/// A function from the guard and the response to a new response is one.
pub trait Completion<Response>: Clone {
    /// What the caller receives.
    type Output;

    /// Whether a call goes on after its response. If not, it has ended by the time of `track`.
    const STREAMS: bool = true;

    /// Takes over a call whose response has arrived.
    fn track(&self, call: InFlight, response: Response) -> Self::Output;
}

/// The default [`Completion`]: a call is over when its response arrives.
#[derive(Clone, Copy, Debug, Default)]
pub struct OnResponse;

impl<Response> Completion<Response> for OnResponse {
    type Output = Response;
    const STREAMS: bool = false;

    #[inline]
    fn track(&self, _: InFlight, response: Response) -> Response {
        response
    }
}

impl<F: Fn(InFlight, Response) -> Output + Clone, Response, Output> Completion<Response> for F {
    type Output = Output;

    fn track(&self, call: InFlight, response: Response) -> Output {
        self(call, response)
    }
}
