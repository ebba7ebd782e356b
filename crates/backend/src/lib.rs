//! [`Backend`], the trait through which `comm` dispatches every call.
//!
//! | Backend | Crate | Runs collectives with |
//! | --- | --- | --- |
//! | [`NativeBackend`] | This one | Our own algorithms, over shared memory and the network |
//! | `LibraryBackend` | `iccl-compose` | Another library's collectives on host memory, such as MPI's |
//! | `HeteroBackend` | `iccl-hetero` | Vendor libraries such as NCCL, CUDA IPC, and staging through one of the two above |
//!
//! Every backend is given a [`Service`], which knows the communicator's members, whether they are
//! alive, and which rank to blame for a failure. So a backend has only the data to move.
//!
//! This crate is internal.

mod device;
mod health;
mod native;

use std::fmt::Debug;
use std::sync::Arc;

use iccl_core::{Envelope, Envelopes, Op, RequestId, Result, Watcher};
pub use iccl_native::{Service, Tentative};

pub use crate::device::{AsyncErrorSource, DeviceBackend, DeviceOutput};
pub use crate::health::Health;
pub use crate::native::NativeBackend;

/// Runs the operations of one rank of a communicator.
///
/// Every method may be called from any thread, even while another thread is waiting.
///
/// The first failure is sticky: it ends all outstanding operations, and every later call returns
/// it. After that, only work that is already queued on a stream may touch their buffers.
///
/// Dropping a backend leaves the communicator, and does not wait for a dead peer.
pub trait Backend: Send + Sync {
    /// The value of `INFINICCL_BACKEND` that selects this backend.
    fn name(&self) -> &'static str;

    /// The service that this backend was given.
    fn service(&self) -> &Service;

    /// Starts all of `ops`, or none of them. Collectives run in the order in which they were
    /// started. Point-to-point operations progress independently of collectives, even if nobody
    /// waits for them. A backend that does not pass them on to its service must apply [`Op::scale`].
    ///
    /// # Safety
    ///
    /// Each operation must be valid for this communicator, as [`Op`] describes. Its input must stay
    /// readable and unchanged, and its output writable and otherwise unused, until [`Self::wait`]
    /// returns for the request or [`Self::detach`] drops the buffers.
    unsafe fn start(&self, ops: &[Op]) -> Result<RequestId>;

    /// Returns whether [`Self::wait`] would return without blocking.
    fn test(&self, request_id: &RequestId) -> bool;

    /// Like [`Self::test`], but if it returns `false`, `watcher` is woken once the batch has ended.
    /// It may also be woken earlier, and must then call this again. No lock is held while it is.
    fn watch(&self, request_id: &RequestId, watcher: &Arc<Watcher>) -> bool;

    /// Cancels a batch and returns `true`, if it has only receives and no message has matched any
    /// of them. Otherwise this changes nothing. In both cases, the batch must still be waited for.
    ///
    /// A backend for host memory also takes a copy of an id for which another thread is waiting, or
    /// has waited.
    fn cancel(&self, request_id: &RequestId) -> bool;

    /// Blocks until a batch has completed or failed. The backend no longer uses the batch's buffers
    /// once this returns, or unwinds.
    fn wait(&self, request_id: RequestId) -> Result<Envelopes>;

    /// Lets a batch complete without a waiter, as `MPI_Request_free` does. The backend drops
    /// `buffers` some time after the batch has completed.
    fn detach(&self, request_id: RequestId, buffers: Box<dyn Send>);

    /// Starts `ops`, and waits for those on host memory. Those on device memory complete in stream
    /// order.
    ///
    /// # Safety
    ///
    /// The requirements of [`Self::start`] must hold until this call has returned and the streams
    /// have completed the operations.
    unsafe fn run(&self, ops: &[Op]) -> Result<Envelopes> {
        // SAFETY: the caller keeps `ops` and their buffers valid until this wait has returned.
        self.wait(unsafe { self.start(ops) }?)
    }

    /// Returns the envelope of the message that a receive from `peer` with `tag` would take now, and
    /// does not block. `None` stands for any rank or any tag.
    fn try_probe(&self, peer: Option<usize>, tag: Option<u32>) -> Result<Option<Envelope>> {
        self.service().try_probe(peer, tag)
    }

    /// Creates a backend of the same kind for `members`, as [`Service::split`] describes.
    fn split(&self, members: &[usize]) -> Result<Option<Box<dyn Backend>>>;

    /// Creates a backend of the same kind on `service`, for a recovery or a shrink. This backend may
    /// have failed.
    fn child(&self, service: Service) -> Result<Box<dyn Backend>>;

    /// The support for device memory. A backend without it is only ever given host memory.
    fn devices(&self) -> Option<&dyn DeviceBackend> {
        None
    }
}

impl dyn Backend {
    /// The communicator's failure state. With devices, a failure also involves their streams.
    #[inline]
    pub fn health(&self) -> &dyn Health {
        match self.devices() {
            Some(devices) => devices,
            None => self.service(),
        }
    }
}

/// Creates the host-memory backend of a new communicator.
pub trait BackendProvider: Debug + Send + Sync {
    /// Creates this rank's backend. All ranks of `service` call this together.
    fn connect(self: Arc<Self>, service: Service) -> Result<Box<dyn Backend>>;
}
