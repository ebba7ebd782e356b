//! The backends that move device memory within an island, without staging it.

mod ipc;
mod ipc_memory;
mod scanner;
mod stream;
mod transfer;
mod vendor_ccl;

use iccl_core::{Op, Result};

pub(crate) use self::ipc::Ipc;
pub(crate) use self::ipc_memory::IpcMemory;
pub(crate) use self::stream::StreamContext;
pub(crate) use self::transfer::Transfer;
pub(crate) use self::vendor_ccl::{Comms, VendorCcl};

/// Runs collectives among the ranks of an island: a vendor's collective library, or CUDA IPC among
/// processes that share one GPU.
///
/// This is the counterpart of [`iccl_backend::Backend`] for work that a stream orders. It has no
/// requests, because one event after a whole batch tells when all of its parts have completed.
pub(crate) trait StreamBackend: Send + Sync {
    /// Whether it can run `op`. All ranks of the island give the same answer.
    fn supports(&self, op: &Op) -> bool;

    /// Whether it can run every collective. All ranks of the island give the same answer.
    fn supports_all(&self) -> bool;

    /// Whether `op` may be enqueued together with others for which this holds.
    fn can_group(&self, _op: &Op) -> bool {
        false
    }

    /// Enqueues `ops`, which are one supported collective or several that can be grouped.
    ///
    /// # Safety
    ///
    /// The buffers are on the device, and stay valid until the stream has passed the work. The
    /// stream comes after this rank's earlier calls, and no other thread enqueues meanwhile.
    unsafe fn enqueue(&self, ops: &[&Op], context: StreamContext<'_>) -> Result<()>;

    /// Takes the place of [`Self::enqueue`] for a collective with pairwise counts in which this
    /// rank has no data on its device.
    fn skip(&self, _is_captured: bool) {}

    /// The device memory that all ranks have mapped, if there is any.
    fn shared_memory(&self) -> Option<&IpcMemory> {
        None
    }

    /// Returns the asynchronous error, if there is one.
    fn status(&self) -> Result<()> {
        Ok(())
    }

    /// Releases the streams that wait on flags in host memory. Those that wait in a vendor library
    /// need [`Comms::abort`].
    fn release(&self) {}
}
