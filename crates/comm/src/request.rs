//! Handles on non-blocking calls.

use std::fmt;
use std::sync::Arc;

use iccl_backend::Backend;
use iccl_core::{Error, Op, RequestId};
use iccl_os::process::wait_for_drain;

use crate::call::Receipt;
use crate::stable_box::StableBox;

/// A non-blocking call that is in flight. It owns its buffers `B` until [`wait`](Self::wait) gives
/// them back.
///
/// The call makes progress while the program does something else, and keeps its communicator open.
/// Dropping the request neither blocks nor cancels the call: it runs to completion, unless the
/// communicator is dropped first, and its buffers are dropped afterwards. A communicator with
/// devices first finishes any call that it is staging through host memory.
#[doc(alias("MPI_Request", "Work"))]
#[must_use = "only `wait` tells whether the call succeeded, and returns its buffers"]
pub struct Request<B: Send + 'static>(
    /// This is `None` only between `wait` and the drop that follows it.
    Option<InFlight<B>>,
);

struct InFlight<B> {
    backend: Arc<dyn Backend>,
    request_id: RequestId,
    buffers: StableBox<B>,
}

impl<B: Send + 'static> Request<B> {
    /// Starts `ops` on `backend`.
    ///
    /// # Safety
    ///
    /// `ops` must have been validated for `backend`, and must point only into memory that `buffers`
    /// keeps alive.
    pub(crate) unsafe fn start(
        backend: &Arc<dyn Backend>,
        ops: &[Op],
        buffers: StableBox<B>,
    ) -> Result<Self, Failed<B>> {
        wait_for_drain();
        if let Err(error) = iccl_native::check_queue_memory(0, ops.len()) {
            return Err(Failed { error, buffers: buffers.into_inner() });
        }
        // SAFETY: the caller validated `ops`. The buffers stay in their stable box until `wait` has
        // returned or the backend has taken them over. If the request is forgotten they leak, which
        // is sound because they borrow nothing.
        match unsafe { backend.start(ops) } {
            Ok(request_id) => {
                Ok(Self(Some(InFlight { backend: Arc::clone(backend), request_id, buffers })))
            }
            Err(error) => Err(Failed { error, buffers: buffers.into_inner() }),
        }
    }

    pub(crate) fn buffers(&mut self) -> Option<&mut StableBox<B>> {
        self.0.as_mut().map(|in_flight| &mut in_flight.buffers)
    }

    /// Returns whether the call has finished or failed, so that [`wait`](Self::wait) would not
    /// block.
    #[doc(alias = "MPI_Test")]
    pub fn is_done(&self) -> bool {
        self.0.as_ref().is_none_or(|in_flight| in_flight.backend.test(&in_flight.request_id))
    }

    /// Blocks until the call has finished, and returns its buffers. For device memory, this waits
    /// until the call has completed on its stream.
    ///
    /// # Errors
    ///
    /// Returns the communicator's failure, together with the buffers.
    #[doc(alias = "MPI_Wait")]
    pub fn wait(self) -> Result<B, Failed<B>> {
        self.wait_with_receipt().map(|(buffers, _)| buffers)
    }

    /// Does what [`wait`](Self::wait) does, and also returns the call's [`Receipt`].
    pub fn wait_with_receipt(mut self) -> Result<(B, Receipt), Failed<B>> {
        let Some(InFlight { backend, request_id, buffers }) = self.0.take() else {
            unreachable!("waiting consumes the request")
        };
        let outcome = backend.wait(request_id);
        let buffers = buffers.into_inner();
        match outcome {
            Ok(envelopes) => Ok((buffers, Receipt::new(envelopes))),
            Err(error) => Err(Failed { error, buffers }),
        }
    }
}

impl<B: Send + 'static> Drop for Request<B> {
    fn drop(&mut self) {
        if let Some(InFlight { backend, request_id, buffers }) = self.0.take() {
            backend.detach(request_id, Box::new(buffers));
        }
    }
}

impl<B: Send + 'static> fmt::Debug for Request<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").finish_non_exhaustive()
    }
}

/// The error of a call that owned its buffers, together with those buffers. The `?` operator
/// converts it to an [`Error`].
#[doc(alias = "error")]
#[non_exhaustive]
pub struct Failed<B> {
    /// The reason why the call failed.
    pub error: Error,
    /// The call's buffers, which the library no longer accesses.
    pub buffers: B,
}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error
    }
}

impl<B> fmt::Debug for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<B> fmt::Display for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<B> std::error::Error for Failed<B> {}
