//! Lets a caller cancel a batch of staged receives, before or after the proxy has posted it.

use std::sync::Mutex;

use iccl_core::{RequestId, Result, lock};

use crate::rank::Rank;

#[derive(Default)]
pub(crate) struct Cancellation(Mutex<State>);

#[derive(Default)]
enum State {
    #[default]
    Unposted,
    /// A copy of the id of the host backend's request, for which the proxy waits.
    Posted(RequestId),
    Cancelled,
}

impl Cancellation {
    /// Returns the request that `start` makes, unless the batch has been cancelled.
    pub(super) fn post(
        &self,
        start: impl FnOnce() -> Result<RequestId>,
    ) -> Result<Option<RequestId>> {
        let mut state = lock(&self.0);
        if matches!(*state, State::Cancelled) {
            return Ok(None);
        }
        let request_id = start()?;
        *state = State::Posted(RequestId(request_id.0));
        Ok(Some(request_id))
    }

    /// Returns whether this has cancelled the batch, which must have only receives.
    pub(super) fn cancel(&self, rank: &Rank) -> bool {
        let mut state = lock(&self.0);
        let is_cancelled = match &*state {
            State::Unposted => true,
            State::Posted(request_id) => rank.host.cancel(request_id),
            State::Cancelled => false,
        };
        if is_cancelled {
            *state = State::Cancelled;
        }
        is_cancelled
    }

    pub(super) fn is_cancelled(&self) -> bool {
        matches!(*lock(&self.0), State::Cancelled)
    }
}
