//! Handles on non-blocking calls.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;
use std::{fmt, slice};

use iccl_backend::Backend;
use iccl_core::{Error, Memory, Op, OpKind, RequestId, Watcher};
use iccl_os::process::wait_for_drain;

use crate::call::Receipt;
use crate::stable_box::StableBox;
use crate::{Waitable, wait_all};

/// A non-blocking call that is in flight. It owns its buffers `B` until [`wait`](Self::wait) gives
/// them back.
///
/// The call makes progress while the program does something else, and keeps its communicator open.
/// Dropping a request that has not been awaited neither blocks nor cancels the call: it runs to
/// completion, unless the communicator is dropped first, and its buffers are dropped afterwards. A
/// communicator with devices first finishes any call that it is staging through host memory.
///
/// # Awaiting
///
/// A request is a [`Future`] with the output of [`wait`](Self::wait). It works with any runtime,
/// since the communicator's progress thread wakes the task.
///
/// ```
/// use comm::{Communicator, ReduceOp, op};
///
/// async fn total(world: &Communicator, part: Vec<f32>) -> comm::Result<Vec<f32>> {
///     Ok(world.start(op::all_reduce_in_place(part, ReduceOp::Sum))?.await?)
/// }
/// ```
///
/// Awaiting counts as waiting, so give a receive that may stay idle for long a
/// [timeout](crate::Call::timeout) of [`Duration::MAX`].
///
/// A receive that is dropped while it is awaited is [cancelled](Self::cancel) if possible. If a
/// message has just matched it, that message is dropped with the buffer. To lose none in a `select!`
/// or under a runtime's timeout, await [`done`](Self::done) there, which leaves the request to you.
///
/// # Panics
///
/// Like other futures, a request must not be awaited again once it has given its output. Nor must
/// it then be waited for or cancelled.
#[doc(alias("MPI_Request", "Work"))]
#[must_use = "only `wait` tells whether the call succeeded, and returns its buffers"]
pub struct Request<B: Send + 'static>(
    /// This is `None` once the buffers have been given back.
    Option<InFlight<B>>,
);

struct InFlight<B> {
    backend: Arc<dyn Backend>,
    request_id: RequestId,
    buffers: StableBox<B>,
    /// Set once the request has been polled as a future.
    watcher: Option<Arc<Watcher>>,
    contents: Contents,
}

/// What a request's calls are, for bindings that cancel them.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contents {
    /// A receive that no vendor's library carries. If it cannot be cancelled, it is about to end.
    OneReceive,
    Receives,
    /// This includes unordered messages, which no binding cancels.
    Other,
}

impl Contents {
    #[inline]
    fn of(ops: &[Op], backend: &dyn Backend) -> Self {
        let is_in_library = |op: &Op| backend.devices().is_some_and(|it| it.library_carries(op));
        match ops {
            _ if ops.iter().any(|op| op.kind != OpKind::Recv || op.is_unordered) => Self::Other,
            [op] if op.memory == Memory::Host || !op.accepts.is_strict() || !is_in_library(op) => {
                Self::OneReceive
            }
            _ => Self::Receives,
        }
    }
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
                let (backend, contents) = (Arc::clone(backend), Contents::of(ops, &**backend));
                Ok(Self(Some(InFlight { backend, request_id, buffers, watcher: None, contents })))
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
        self.has_ended(None)
    }

    /// Blocks until the call [is done](Self::is_done), or for at most `timeout`, and returns whether
    /// it is. If not, the call stays in flight.
    ///
    /// This wait does not count towards the timeout of a send or a receive in host memory, so it may
    /// be longer than the communicator's. The timeout of any other call always runs.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// let world = comm::Communicator::world()?;
    /// let request = world.start(comm::op::recv([0_u8], world.rank(), 0))?;
    /// assert!(!request.wait_timeout(Duration::from_millis(10)));
    ///
    /// world.send(&[7_u8], world.rank(), 0)?;
    /// assert!(request.wait_timeout(Duration::from_secs(60)));
    /// assert_eq!(request.wait()?, [7]);
    /// # Ok::<(), comm::Error>(())
    /// ```
    #[must_use = "the call may still be in flight"]
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        wait_all(slice::from_ref(self), Some(timeout))
    }

    /// Waits asynchronously until the call [is done](Self::is_done). Dropping this future leaves
    /// the call in flight.
    ///
    /// ```
    /// async fn next_sender(world: &comm::Communicator) -> comm::Result<usize> {
    ///     let request = world.start(comm::op::recv_any([0_u8], 0))?;
    ///     request.done().await;
    ///     Ok(request.wait_with_receipt()?.1.senders()[0])
    /// }
    /// ```
    pub async fn done(&self) {
        let watcher = Watcher::new(false);
        poll_fn(|context| self.poll_with(&watcher, context)).await;
    }

    fn poll_with(&self, watcher: &Arc<Watcher>, context: &Context<'_>) -> Poll<()> {
        watcher.arm(context.waker());
        if self.has_ended(Some(watcher)) { Poll::Ready(()) } else { Poll::Pending }
    }

    /// Cancels a receive that no message has matched, and returns its buffers. Its message, if one
    /// comes, goes to a later receive. A group is cancelled only if all its calls can be.
    ///
    /// A buffer in host memory is unchanged. One on a device may be filled with 0xFF, and this
    /// then blocks until its stream has done that.
    ///
    /// ```
    /// let world = comm::Communicator::world()?;
    /// let request = world.start(comm::op::recv([0_u8], world.rank(), 0))?;
    /// match request.cancel() {
    ///     Ok(buffer) => assert_eq!(buffer, [0]),
    ///     Err(request) => println!("too late: {:?}", request.wait()?),
    /// }
    /// # Ok::<(), comm::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Returns the request, which goes on as before, if a message has matched it or it has failed.
    /// The same happens for a send, a collective, and a receive that a vendor's library carries.
    #[doc(alias = "MPI_Cancel")]
    pub fn cancel(mut self) -> Result<B, Self> {
        if !self.try_cancel() {
            return Err(self);
        }
        Ok(self.finish().map_or_else(|failed| failed.buffers, |(buffers, _)| buffers))
    }

    /// Returns what its calls are.
    #[doc(hidden)]
    pub fn contents(&self) -> Contents {
        self.0.as_ref().map_or(Contents::Other, |in_flight| in_flight.contents)
    }

    /// Like [`Self::cancel`], but does not block, and the request must still be waited for. The
    /// [`Receipt`] of a cancelled call means nothing.
    #[doc(hidden)]
    pub fn try_cancel(&self) -> bool {
        self.0.as_ref().is_some_and(|in_flight| in_flight.backend.cancel(&in_flight.request_id))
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
        self.finish()
    }

    #[inline]
    fn finish(&mut self) -> Result<(B, Receipt), Failed<B>> {
        let Some(InFlight { backend, request_id, buffers, .. }) = self.0.take() else { spent() };
        let outcome = backend.wait(request_id);
        let buffers = buffers.into_inner();
        match outcome {
            Ok(envelopes) => Ok((buffers, Receipt::new(envelopes))),
            Err(error) => Err(Failed { error, buffers }),
        }
    }
}

#[cold]
#[allow(clippy::panic, reason = "there are no buffers to return with an error")]
fn spent() -> ! {
    panic!("a request was used after awaiting it had given its output")
}

impl<B: Send + 'static> Waitable for Request<B> {
    #[inline]
    fn has_ended(&self, watcher: Option<&Arc<Watcher>>) -> bool {
        self.0.as_ref().is_none_or(|InFlight { backend, request_id, .. }| match watcher {
            Some(watcher) => backend.watch(request_id, watcher),
            None => backend.test(request_id),
        })
    }
}

impl<B: Send + 'static> Future for Request<B> {
    type Output = Result<B, Failed<B>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Some(in_flight) = &mut self.0 else { spent() };
        let watcher = Arc::clone(in_flight.watcher.get_or_insert_with(|| Watcher::new(false)));
        self.poll_with(&watcher, context).map(|()| self.finish().map(|(buffers, _)| buffers))
    }
}

impl<B: Send + 'static> Drop for Request<B> {
    fn drop(&mut self) {
        if let Some(InFlight { backend, request_id, buffers, watcher, .. }) = self.0.take() {
            // A task that has given up on a receive does not expect it to take the next message.
            if watcher.is_some() {
                backend.cancel(&request_id);
            }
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
