//! Keeps a communicator alive together with the arrays that its calls may still access.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use comm::{Communicator, GroupBuffers};
use iccl_core::lock;
use pyo3::prelude::*;

use crate::window::Windows;

/// This exceeds the one entry that each call can add, so the list shrinks at a fixed cost per call.
const MAX_REAPED_PER_CALL: usize = 4;

/// Calls in flight. They must not be dropped before they have finished or their communicator is
/// gone.
pub(crate) struct StartedCalls {
    pub request: comm::Request<GroupBuffers>,
    /// What keeps their memory alive.
    pub owners: Vec<Py<PyAny>>,
    /// Whether they are all receives that allocate their results, which only their request returns.
    pub allocates_outputs: bool,
}

/// A communicator and its detached calls. Whoever holds another handle on `comm`, or a
/// [`StartedCalls`], must also hold this, and drop it last.
// The fields must be dropped in this order.
pub(crate) struct SharedComm {
    pub windows: Windows,
    pub comm: Communicator,
    detached: Detached,
}

/// The calls in flight whose request Python has dropped.
#[derive(Default)]
struct Detached(Mutex<VecDeque<StartedCalls>>);

impl SharedComm {
    pub(crate) fn new(comm: Communicator) -> Arc<Self> {
        Arc::new(Self { windows: Windows::default(), comm, detached: Detached::default() })
    }

    pub(crate) fn add_detached(&self, started: StartedCalls) {
        lock(&self.detached.0).push_back(started);
    }

    /// Releases some of the detached calls that have finished.
    pub(crate) fn reap_detached(&self, py: Python<'_>) {
        let count = lock(&self.detached.0).len();
        for _ in 0..count.min(MAX_REAPED_PER_CALL) {
            let Some(started) = lock(&self.detached.0).pop_front() else { return };
            // An error can be ignored here, since the communicator's next call returns it.
            py.detach(|| {
                if started.request.is_done() {
                    _ = started.request.wait();
                } else {
                    self.add_detached(started);
                }
            });
        }
    }
}

impl Drop for Detached {
    fn drop(&mut self) {
        let detached_calls = lock(&self.0).drain(..).map(|it| (it.request, it.owners)).collect();
        let (requests, owners): (Vec<_>, Vec<_>) = detached_calls;
        // These are the communicator's last handles, so every call ends with them.
        drop(requests);
        drop(owners);
    }
}
