//! What a backend offers beyond [`Backend`](crate::Backend) if it takes device memory.

use std::sync::Arc;

use iccl_core::{DataType, Op, Result, Stream};

use crate::Health;

/// The part of a backend that deals with streams. A stream poisons the outputs of a failed call
/// before it runs later work.
pub trait DeviceBackend: Health {
    /// Describes the path that calls on device memory take, and why.
    fn device_path(&self) -> &str;

    /// Blocks until the streams have completed all operations so far, and returns
    /// [`Health::status`].
    fn synchronize(&self) -> Result<()>;

    /// Whether no operation or replay is in flight, so that leaving would wait for no stream and no
    /// proxy. This does not wait either.
    fn is_idle(&self) -> bool;

    /// Whether a vendor's library carries `message`, if that is a batch of its own.
    fn library_carries(&self, message: &Op) -> bool;

    /// Whether collectives on device memory can be captured in a graph and replayed.
    fn supports_graph_replay(&self) -> bool;

    /// Queues a check on `stream` that poisons `outputs` if, by the time it runs, the communicator
    /// has failed or `*error` is not 0. Callers queue it behind kernels of their own that use an
    /// operation's results.
    ///
    /// # Safety
    ///
    /// `outputs` must be on this rank's device. `error` must be null, or the pinned word of an
    /// [`AsyncErrorSource`] that has been added. All must stay valid until the stream has run the
    /// check.
    unsafe fn poison_on_failure(
        &self,
        outputs: &[DeviceOutput],
        error: *const u64,
        stream: Stream,
    ) -> Result<()>;

    /// Has the watchdog poll `source`, and fail the communicator with its error. This only has an
    /// effect on a rank that has a device.
    fn add_error_source(&self, source: Arc<dyn AsyncErrorSource>);

    /// Releases `source`, so that none of the backend's threads is the one to drop it.
    fn remove_error_source(&self, source: &dyn AsyncErrorSource);
}

/// Device memory that a call writes. If the call fails, the memory is poisoned: it is filled with
/// 0xFF, which reads as NaN in every floating-point type.
#[derive(Clone, Copy, Debug)]
pub struct DeviceOutput {
    /// The device address of the first byte.
    pub address: usize,
    /// The length in bytes.
    pub len: usize,
    /// The type of the elements.
    pub dtype: DataType,
}

/// A place where work that is queued on a device can report an error asynchronously.
pub trait AsyncErrorSource: Send + Sync {
    /// Returns the error, if one has been reported. This does not call the device's runtime.
    fn check(&self) -> Result<()>;

    /// Whether the queued work has finished, including that of the replays that have been launched.
    fn is_complete(&self) -> Result<bool>;
}
