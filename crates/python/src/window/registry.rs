//! Keeps a communicator's windows until no rank can use them, and the arrays of their transfers.
//!
//! Releasing a part is local, and Python collects garbage at different times on different ranks. So
//! a part is not released with its Python object, but once all ranks agree that theirs are gone.

use std::collections::VecDeque;
use std::iter::zip;
use std::sync::{Arc, Mutex};

use comm::rma::{Context, Transfer, Window};
use comm::{Communicator, RawBuffer, ReduceOp, op};
use iccl_core::{Layout, lock};
use pyo3::prelude::*;

use crate::array::Array;
use crate::error::OrRaise;
use crate::waiting::wait_interruptibly;

/// The locks are held only together with the GIL, so a forked child never finds them taken.
#[derive(Default)]
pub(crate) struct Windows {
    /// The windows that are not released, in the order of their creation. Only collectives change
    /// the list, so it is the same on every rank.
    windows: Mutex<Vec<Arc<Window>>>,
    /// The non-blocking transfers that may still access their arrays.
    transfers: Mutex<VecDeque<(Transfer<RawBuffer>, Py<Array>)>>,
}

impl Windows {
    pub(super) fn add(&self, window: Arc<Window>) {
        lock(&self.windows).push(window);
    }

    /// Completes this rank's operations, and releases the windows on which no rank has a handle any
    /// more. This is a collective.
    pub(super) fn release_unused(&self, py: Python<'_>, comm: &Communicator) -> PyResult<()> {
        let windows = Vec::from_iter(lock(&self.windows).iter().map(Arc::downgrade));
        if windows.is_empty() {
            return Ok(());
        }
        let mut is_used = Vec::from_iter(windows.iter().map(|it| u8::from(it.strong_count() > 1)));
        let agreed = wait_interruptibly(py, comm, None, || {
            Context::default_of(comm)?.quiet()?;
            let call = op::all_reduce_in_place(&mut is_used[..], ReduceOp::Max);
            comm.run(call.layout(Layout::WINDOWS_IN_USE).internal())
        });
        self.reap_transfers(py);
        agreed?.or_raise()?;
        let unused = zip(windows, is_used).filter(|&(_, is_used)| is_used == 0);
        let unused = Vec::from_iter(unused.filter_map(|(window, _)| window.upgrade()));
        lock(&self.windows).retain(|window| !unused.iter().any(|it| Arc::ptr_eq(it, window)));
        py.detach(|| drop(unused));
        Ok(())
    }

    pub(super) fn add_transfer(&self, transfer: Transfer<RawBuffer>, array: Py<Array>) {
        lock(&self.transfers).push_back((transfer, array));
    }

    /// Releases the arrays of the oldest transfers, as far as those have ended.
    pub(super) fn reap_transfers(&self, py: Python<'_>) {
        loop {
            let Some((transfer, array)) = lock(&self.transfers).pop_front() else { return };
            let in_flight = py.detach(|| {
                if !transfer.is_done() {
                    return Some(transfer);
                }
                // An error can be ignored here, since the communicator's next call returns it.
                _ = transfer.wait();
                None
            });
            if let Some(transfer) = in_flight {
                return lock(&self.transfers).push_front((transfer, array));
            }
        }
    }
}

impl Drop for Windows {
    fn drop(&mut self) {
        for (transfer, _array) in lock(&self.transfers).drain(..) {
            _ = transfer.wait();
        }
    }
}
