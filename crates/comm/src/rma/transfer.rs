//! Handles on non-blocking puts and gets.

use std::fmt;

use iccl_core::Result;
use iccl_native::rma::RmaOpId;

use super::Context;
use crate::Failed;
use crate::buffer::Region;
use crate::stable_box::StableBox;

/// A non-blocking put or get that is in flight. It owns its buffer `B` until [`wait`](Self::wait)
/// gives it back.
///
/// The transfer makes progress while the program does something else, and has finished once its
/// context's [`quiet`](Context::quiet) returns. Dropping it does not cancel it: the buffer is
/// dropped when it has finished.
#[doc(alias("MPI_Request", "request"))]
pub struct Transfer<B: Send + 'static> {
    /// This is `None` only between `wait` and the drop that follows it.
    buffer: Option<StableBox<B>>,
    op_id: RmaOpId,
    call: &'static str,
    context: Context,
}

impl<B: Send + 'static> Transfer<B> {
    /// Calls `start` on the input and the output that `locate` finds in the buffer, which then keeps
    /// its address until the operation has finished. If the transfer is forgotten the buffer leaks,
    /// which is sound because it borrows nothing.
    pub(super) fn start(
        context: &Context,
        call: &'static str,
        buffer: B,
        locate: fn(&mut B) -> (Region, Region),
        start: impl FnOnce((Region, Region)) -> Result<RmaOpId>,
    ) -> Result<Self, Failed<B>> {
        let (buffer, regions) = StableBox::new(buffer, locate);
        match start(regions) {
            Ok(op_id) => Ok(Self { buffer: Some(buffer), op_id, call, context: context.clone() }),
            Err(error) => Err(Failed { error, buffers: buffer.into_inner() }),
        }
    }

    /// Returns whether the transfer has finished or failed, so that [`wait`](Self::wait) would not
    /// block.
    pub fn is_done(&self) -> bool {
        self.context.0.inner.is_done(&self.context.0.rma_engine, self.call, self.op_id)
    }

    /// Blocks until a put's buffer may be reused or a get's buffer is filled, and returns the
    /// buffer.
    ///
    /// # Errors
    ///
    /// Returns the communicator's failure, together with the buffer.
    pub fn wait(mut self) -> Result<B, Failed<B>> {
        let outcome = self.context.0.finish(self.call, self.op_id);
        let Some(buffers) = self.buffer.take().map(StableBox::into_inner) else {
            unreachable!("waiting consumes the transfer")
        };
        match outcome {
            Ok(()) => Ok(buffers),
            Err(error) => Err(Failed { error, buffers }),
        }
    }
}

impl<B: Send + 'static> Drop for Transfer<B> {
    fn drop(&mut self) {
        if let Some(buffer) = self.buffer.take() {
            self.context.0.inner.detach(&self.context.0.rma_engine, self.op_id, Box::new(buffer));
        }
    }
}

impl<B: Send + 'static> fmt::Debug for Transfer<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").field("call", &self.call).finish_non_exhaustive()
    }
}
