//! A library's communicator, and how it is aborted while other threads use it.

use crate::Collectives;
use crate::gate::Gate;

/// What a [`Comm`](crate::Comm) shares with the thread that aborts it.
pub(crate) struct Handle {
    pub library: &'static Collectives,
    /// Live while `gate` is open, and for the threads that are inside it.
    pub raw: nccl_sys::Comm,
    pub gate: Gate,
}

// SAFETY: the libraries tie a communicator to no thread.
unsafe impl Send for Handle {}
// SAFETY: they let any thread query one that is in use. `Comm` makes other calls take turns, and
// the gate keeps the communicator from being freed under them.
unsafe impl Sync for Handle {}

impl Handle {
    /// Returns once the library has freed the communicator, which in NCCL is only after every graph
    /// that captured it has been destroyed.
    ///
    /// # Safety
    ///
    /// The gate is closed, and this is called once.
    pub(crate) unsafe fn abort(&self) {
        let Collectives { control, transfers, .. } = self.library;
        // A thread inside may be waiting for a dead peer, and then only the abort flag frees it.
        let is_deferred = !self.gate.is_empty() && self.library.defers_freeing();
        // SAFETY: it only changes this thread's state in the library.
        if is_deferred && unsafe { (transfers.group_start)() } == nccl_sys::SUCCESS {
            // SAFETY: in a group this sets the flag and frees nothing, and no later call can enter.
            unsafe { control.abort(self.raw) };
            self.gate.wait_until_empty();
            // SAFETY: it ends the group begun above, and no thread is inside.
            unsafe { (transfers.group_end)() };
        } else {
            self.gate.wait_until_empty();
            // SAFETY: no thread is inside, and the closed gate lets none in.
            unsafe { control.abort(self.raw) };
        }
    }
}
