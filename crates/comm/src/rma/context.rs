//! Puts, gets and atomics on windows, and their ordering.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::{fmt, ptr};

use iccl_core::{ErrorDetail, Result};
use iccl_native::rma::{self, Access, RmaEngine, RmaOp, RmaOpId};

use super::{Atomic, Place, Signal, Transfer, Word};
use crate::bools::BoolOutput;
use crate::buffer::Region;
use crate::{Communicator, Data, DataMut, Failed};

/// A sequence of one-sided operations. [`fence`](Self::fence) orders the operations of one context,
/// and [`quiet`](Self::quiet) completes them. A context can access every window of its
/// communicator.
///
/// A clone is another handle on the same context, and threads may share one. Threads that each have
/// their own context do not wait for each other's operations. Dropping the last handle waits for
/// the operations in flight, and does not report their errors.
///
/// An invalid argument is rejected before anything is sent. Any other error is the communicator's
/// failure, which an earlier operation may have caused.
#[doc(alias = "shmem_ctx_t")]
#[derive(Clone)]
pub struct Context(pub(super) Arc<Shared>);

// The fields must be dropped in this order.
pub(super) struct Shared {
    pub inner: ManuallyDrop<Arc<rma::Context>>,
    pub rma_engine: Arc<RmaEngine>,
    pub comm: Communicator,
}

impl Context {
    /// Creates a context. This is a local call, in which no other rank takes part.
    ///
    /// # Errors
    ///
    /// Fails if the communicator has failed, or if the network cannot provide another endpoint.
    #[doc(alias = "shmem_ctx_create")]
    pub fn new(comm: &Communicator) -> Result<Self> {
        let rma_engine = comm.backend.service().rma_engine()?;
        Ok(Self::wrap(rma_engine.context()?, rma_engine, comm))
    }

    /// Returns the default context of `comm`. Every barrier on `comm`, even a non-blocking one,
    /// begins with a [`quiet`](Self::quiet) of this context.
    #[doc(alias = "SHMEM_CTX_DEFAULT")]
    pub fn default_of(comm: &Communicator) -> Result<Self> {
        let rma_engine = comm.backend.service().rma_engine()?;
        Ok(Self::wrap(Arc::clone(&rma_engine.default_context), rma_engine, comm))
    }

    fn wrap(inner: Arc<rma::Context>, rma_engine: &Arc<RmaEngine>, comm: &Communicator) -> Self {
        let (inner, rma_engine) = (ManuallyDrop::new(inner), Arc::clone(rma_engine));
        Self(Arc::new(Shared { inner, rma_engine, comm: comm.clone() }))
    }

    /// Copies `input` to `target`. When this returns, `input` may be reused, but the data need not
    /// have arrived.
    #[doc(alias("MPI_Put", "shmem_put", "shmem_putmem"))]
    #[inline]
    pub fn put<T>(&self, input: &(impl Data<T> + ?Sized), target: Place<'_>) -> Result<()> {
        // SAFETY: `input` is borrowed until the put has finished.
        self.0.finish("put", unsafe { self.0.put(input.region(), target) }?)
    }

    /// Does a [`put`](Self::put), and then applies `signal` to the `u64` at `word`, which must be
    /// on the same rank as `target`.
    ///
    /// A rank that sees the signal also sees this put, and this context's earlier puts to the same
    /// rank.
    #[doc(alias = "shmem_put_signal")]
    #[inline]
    pub fn put_signal<T>(
        &self,
        input: &(impl Data<T> + ?Sized),
        target: Place<'_>,
        word: Place<'_>,
        signal: Signal,
    ) -> Result<()> {
        // SAFETY: `input` is borrowed until the put has finished.
        self.0.finish("put_signal", unsafe {
            self.0.put_signal(input.region(), target, word, signal)
        }?)
    }

    /// Fills `output` with the data at `source`, and blocks until it has arrived.
    #[doc(alias("MPI_Get", "shmem_get", "shmem_getmem"))]
    #[inline]
    pub fn get<T>(&self, source: Place<'_>, output: &mut (impl DataMut<T> + ?Sized)) -> Result<()> {
        let output = output.region_mut();
        // SAFETY: `output` is borrowed for longer than the guard lives, and the get finishes first.
        let _bools = unsafe { BoolOutput::of(output) };
        // SAFETY: `output` is borrowed until the get has finished.
        self.0.finish("get", unsafe { self.0.get(source, output) }?)
    }

    /// Starts a [`put`](Self::put), and returns without waiting for any rank.
    #[doc(alias("MPI_Rput", "shmem_put_nbi"))]
    pub fn start_put<T, B: Data<T> + Send + 'static>(
        &self,
        input: B,
        target: Place<'_>,
    ) -> Result<Transfer<B>, Failed<B>> {
        // SAFETY: the transfer keeps `input` in a stable box until the put has finished.
        let start = |(input, _)| unsafe { self.0.put(input, target) };
        Transfer::start(self, "put", input, |input| (input.region(), Region::NONE), start)
    }

    /// Starts a [`put_signal`](Self::put_signal), and returns without waiting for any rank.
    #[doc(alias = "shmem_put_signal_nbi")]
    pub fn start_put_signal<T, B: Data<T> + Send + 'static>(
        &self,
        input: B,
        target: Place<'_>,
        word: Place<'_>,
        signal: Signal,
    ) -> Result<Transfer<B>, Failed<B>> {
        // SAFETY: the transfer keeps `input` in a stable box until the put has finished.
        let start = |(input, _)| unsafe { self.0.put_signal(input, target, word, signal) };
        Transfer::start(self, "put_signal", input, |input| (input.region(), Region::NONE), start)
    }

    /// Starts a [`get`](Self::get), and returns without waiting for any rank.
    #[doc(alias("MPI_Rget", "shmem_get_nbi"))]
    pub fn start_get<T, B: DataMut<T> + Send + 'static>(
        &self,
        source: Place<'_>,
        output: B,
    ) -> Result<Transfer<B>, Failed<B>> {
        // SAFETY: the transfer keeps `output` in a stable box until the get has finished.
        let start = |(_, output)| unsafe { self.0.get(source, output) };
        Transfer::start(self, "get", output, |output| (Region::NONE, output.region_mut()), start)
    }

    /// Applies `atomic` to the word at `target`. As with a put, it need not have taken effect when
    /// this returns.
    #[doc(alias("MPI_Accumulate", "shmem_atomic_add", "shmem_atomic_set"))]
    #[inline]
    pub fn update<W: Word>(&self, target: Place<'_>, atomic: Atomic<W>) -> Result<()> {
        let access =
            self.0.access("target", target, RmaOp::Atomic(atomic.to_untyped(), ptr::null_mut()))?;
        // SAFETY: the result pointer is null, so the atomic accesses no local buffer.
        self.0.finish("update", unsafe { self.0.start([access]) }?)
    }

    /// Applies `atomic` to the word at `target`, and returns the word's previous value.
    #[doc(alias(
        "MPI_Fetch_and_op",
        "MPI_Compare_and_swap",
        "shmem_atomic_fetch_add",
        "shmem_atomic_compare_swap"
    ))]
    #[inline]
    pub fn fetch<W: Word>(&self, target: Place<'_>, atomic: Atomic<W>) -> Result<W> {
        let mut old = W::zeroed();
        let access = self.0.access(
            "target",
            target,
            RmaOp::Atomic(atomic.to_untyped(), (&raw mut old).cast()),
        )?;
        // SAFETY: `old` has the atomic's width, and is left alone until it has finished.
        self.0.finish("fetch", unsafe { self.0.start([access]) }?)?;
        Ok(old)
    }

    /// Orders this context's operations: each target sees the earlier puts and atomics before any
    /// later operation.
    ///
    /// A fence does not wait, and does not order operations on different targets.
    #[doc(alias = "shmem_fence")]
    #[inline]
    pub fn fence(&self) -> Result<()> {
        self.0.inner.fence(&self.0.rma_engine).map_err(|error| self.0.comm.flush_failure(error))
    }

    /// Blocks until all earlier operations of this context have taken effect, on every target.
    #[doc(alias("shmem_quiet", "MPI_Win_flush_all"))]
    pub fn quiet(&self) -> Result<()> {
        self.0
            .inner
            .quiet(&self.0.rma_engine, None)
            .map_err(|error| self.0.comm.flush_failure(error))
    }
}

/// The `unsafe` methods start an operation on a local buffer. Their caller must keep that buffer
/// valid, and must not use it, until the operation whose id they return has finished.
impl Shared {
    #[inline(always)]
    fn access<'a>(&self, name: &'static str, place: Place<'a>, op: RmaOp) -> Result<Access<'a>> {
        let Place { window, rank, offset } = place;
        if !Arc::ptr_eq(&window.rma_engine, &self.rma_engine) {
            return Err(ErrorDetail::argument(name, "is in a window of another communicator"));
        }
        if self.rma_engine.is_forked_child() {
            self.rma_engine.check()?;
        }
        let is_word = matches!(op, RmaOp::Atomic(..));
        window.parts.check(name, rank, offset, op.bytes(), is_word).map_err(|error| {
            // A rank that has failed or left also releases its windows. Report that cause instead
            // of the invalid access.
            self.rma_engine
                .check_target(rank)
                .map_or_else(|failure| self.comm.flush_failure(failure), |()| error)
        })?;
        Ok(Access { window: &window.parts, rank, offset, op })
    }

    #[inline(always)]
    unsafe fn start<const N: usize>(&self, accesses: [Access<'_>; N]) -> Result<RmaOpId> {
        // SAFETY: `access` checked each access against its window, and the caller keeps the local
        // buffers valid until the operation has finished.
        unsafe { self.inner.start(&self.rma_engine, accesses) }
            .map_err(|error| self.comm.flush_failure(error))
    }

    #[inline(always)]
    pub(super) fn finish(&self, call: &str, op_id: RmaOpId) -> Result<()> {
        self.inner
            .finish(&self.rma_engine, call, op_id)
            .map_err(|error| self.comm.flush_failure(error))
    }

    #[inline]
    unsafe fn put(&self, input: Region, target: Place<'_>) -> Result<RmaOpId> {
        let put =
            self.access("target", target, RmaOp::Put(self.comm.host_bytes("input", input)?))?;
        // SAFETY: `access` checked the target, and the caller keeps `input` readable until the put
        // has finished.
        unsafe { self.start([put]) }
    }

    #[inline]
    unsafe fn put_signal(
        &self,
        input: Region,
        target: Place<'_>,
        word: Place<'_>,
        signal: Signal,
    ) -> Result<RmaOpId> {
        let put =
            self.access("target", target, RmaOp::Put(self.comm.host_bytes("input", input)?))?;
        let signal =
            self.access("word", word, RmaOp::Atomic(signal.to_untyped(), ptr::null_mut()))?;
        if word.rank != target.rank {
            let problem =
                format!("is on rank {}, but the target is on rank {}", word.rank, target.rank);
            return Err(ErrorDetail::argument("word", problem));
        }
        // SAFETY: `access` checked both targets, which are on one rank. The caller keeps `input`
        // readable until the put has finished, and the signal has no local buffer.
        unsafe { self.start([put, signal]) }
    }

    #[inline]
    unsafe fn get(&self, source: Place<'_>, output: Region) -> Result<RmaOpId> {
        let get =
            self.access("source", source, RmaOp::Get(self.comm.host_bytes("output", output)?))?;
        // SAFETY: `access` checked the source, and the caller keeps `output` writable and unaliased
        // until the get has finished.
        unsafe { self.start([get]) }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // A forked child has neither the endpoints nor the threads.
        if !self.rma_engine.is_forked_child() {
            if !Arc::ptr_eq(&self.inner, &self.rma_engine.default_context) {
                self.inner.close(&self.rma_engine);
            }
            // SAFETY: this is the only place that drops `inner`, and `self` is not used afterwards.
            unsafe { ManuallyDrop::drop(&mut self.inner) };
        }
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").finish_non_exhaustive()
    }
}
