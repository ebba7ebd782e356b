//! Windows: memory that every rank can access.

use std::cell::Cell;
use std::ffi::c_void;
use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use iccl_core::{DataType, ErrorDetail, Result};
use iccl_native::rma::{self, Backing, RmaEngine};

use super::{Compare, Word};
use crate::bools::BoolOutput;
use crate::buffer::sealed::Read;
use crate::{Communicator, Data, DataMut, RawBuffer};

/// A region of memory on each rank, called that rank's part, which all ranks can read, write and
/// update through a [`Context`](super::Context).
///
/// Other ranks may write this rank's part at any time, so it cannot be borrowed. Copy from and to
/// it with [`read`](Self::read) and [`write`](Self::write).
///
/// Dropping the window releases this rank's part, and does not involve any other rank. Drop it only
/// when no rank accesses that part any more, for example after a barrier, because a later access is
/// an error. The window holds a handle on the communicator, so the rank does not leave while it
/// exists.
#[doc(alias("MPI_Win", "ncclWindow_t", "symmetric_heap"))]
// The fields must be dropped in this order.
pub struct Window {
    pub(super) parts: ManuallyDrop<Arc<rma::Window>>,
    pub(super) rma_engine: Arc<RmaEngine>,
    comm: Communicator,
}

/// The target or source of a one-sided operation: a rank, and a byte offset into its part of a
/// window. [`Window::at`] creates it, and the operation that uses it checks its bounds.
#[doc(alias("target", "target_disp", "remote_address"))]
#[derive(Clone, Copy, Debug)]
pub struct Place<'a> {
    pub(super) window: &'a Window,
    pub(super) rank: usize,
    pub(super) offset: usize,
}

impl Window {
    /// Creates a window in which this rank's part is `bytes` bytes of zeroed, page-aligned memory.
    ///
    /// This is a collective. The ranks' sizes may differ, and may be 0.
    ///
    /// # Errors
    ///
    /// Fails on every rank if any rank cannot allocate its part or open its network endpoint.
    #[doc(alias("MPI_Win_allocate", "shmem_malloc"))]
    pub fn new(comm: &Communicator, bytes: usize) -> Result<Self> {
        let overflow = || ErrorDetail::argument("bytes", format!("is {bytes}, which overflows"));
        let backing =
            isize::try_from(bytes).map(|_| Backing::Allocate(bytes)).map_err(|_| overflow());
        // SAFETY: the window allocates its own memory, so it borrows none.
        unsafe { Self::create(comm, backing) }
    }

    /// Creates a window as [`Self::new`] does, with the existing `bytes` bytes at `address` as this
    /// rank's part.
    ///
    /// The other ranks on this host access the memory directly only if it lies in a
    /// [`HostBuffer`](crate::HostBuffer). Otherwise a progress thread in this process performs
    /// their accesses.
    ///
    /// # Safety
    ///
    /// The memory must stay readable and writable until the window has been dropped and every
    /// access to it has ended. No reference to any of it may be used while an operation may be
    /// writing there.
    #[doc(alias("MPI_Win_create", "ncclCommWindowRegister"))]
    pub unsafe fn from_raw(
        comm: &Communicator,
        address: *mut c_void,
        bytes: usize,
    ) -> Result<Self> {
        // SAFETY: the buffer is never passed to a call. It serves only to query the memory type.
        let region = unsafe { RawBuffer::new(address, bytes, DataType::U8) }.region();
        // SAFETY: the caller keeps the `bytes` bytes at `address` valid and unreferenced for as
        // long as the window can be accessed.
        unsafe { Self::create(comm, comm.host_bytes("address", region).map(Backing::Borrowed)) }
    }

    /// # Safety
    ///
    /// Borrowed backing memory must meet the requirements of [`Self::from_raw`].
    unsafe fn create(comm: &Communicator, backing: Result<Backing>) -> Result<Self> {
        let service = comm.backend.service();
        let rma_engine = Arc::clone(service.rma_engine()?);
        let all_gather = |mine: &[u8], all: &mut [u8]| {
            comm.run(crate::op::all_gather(mine, all).internal()).map(drop)
        };
        // SAFETY: the caller keeps borrowed memory valid until the window is released, which `drop`
        // does.
        let parts = ManuallyDrop::new(unsafe { service.create_window(all_gather, backing) }?);
        Ok(Self { parts, rma_engine, comm: comm.clone() })
    }

    /// Returns the size of `rank`'s part in bytes, or `None` if there is no such rank.
    #[inline]
    pub fn bytes(&self, rank: usize) -> Option<usize> {
        self.parts.len(rank)
    }

    /// Returns the place that is `offset` bytes into `rank`'s part. `rank` may be this rank.
    #[inline]
    pub fn at(&self, rank: usize, offset: usize) -> Place<'_> {
        Place { window: self, rank, offset }
    }

    /// Returns the address of this rank's part, for code that synchronizes its own accesses with
    /// those of the other ranks.
    #[inline]
    pub fn as_mut_ptr(&self) -> *mut c_void {
        self.parts.memory().cast()
    }

    /// Returns a guard that keeps this rank's part of a window from [`Self::new`] mapped and intact,
    /// even after the window has been dropped. It is for bindings that hand out views of the part.
    #[doc(hidden)]
    pub fn keep_memory(&self) -> Box<dyn Send + Sync> {
        Box::new(self.parts.keep_memory())
    }

    #[inline]
    fn check_own(&self, offset: usize, len: usize, is_word: bool) -> Result<()> {
        if self.rma_engine.is_forked_child() {
            return self.rma_engine.check();
        }
        self.parts.check("offset", self.comm.rank(), offset, len, is_word)
    }

    /// Fills `output` with the data at `offset` in this rank's part.
    #[inline]
    pub fn read<T>(&self, offset: usize, output: &mut (impl DataMut<T> + ?Sized)) -> Result<()> {
        let output = output.region_mut();
        let into = self.comm.host_bytes("output", output)?;
        self.check_own(offset, into.len(), false)?;
        // SAFETY: `output` is borrowed mutably for longer than the guard lives.
        let _bools = unsafe { BoolOutput::of(output) };
        // SAFETY: `check_own` checked the range, and `output` is borrowed mutably for this call.
        unsafe { self.parts.read(offset, into) };
        Ok(())
    }

    /// Copies `input` to `offset` of this rank's part.
    #[inline]
    pub fn write<T>(&self, offset: usize, input: &(impl Data<T> + ?Sized)) -> Result<()> {
        let from = self.comm.host_bytes("input", input.region())?;
        self.check_own(offset, from.len(), false)?;
        // SAFETY: `check_own` checked the range, and `input` is borrowed for this call.
        unsafe { self.parts.write(offset, from) };
        Ok(())
    }

    /// Returns the word at `offset` in this rank's part, without waiting. As with [`Self::wait`],
    /// any data that was ordered before that value can be read afterwards.
    #[doc(alias("shmem_signal_fetch", "shmem_test"))]
    #[inline]
    pub fn load<W: Word>(&self, offset: usize) -> Result<W> {
        self.check_own(offset, size_of::<W>(), true).map(|()| self.word(offset))
    }

    #[inline]
    fn word<W: Word>(&self, offset: usize) -> W {
        W::from_bits(self.parts.load(offset, size_of::<W>()).unwrap_or_default())
    }

    /// Blocks until the word at `offset` in this rank's part satisfies `compare` with `value`, and
    /// returns the word.
    ///
    /// Any data that a signal or a fence ordered before that value can be read afterwards.
    ///
    /// # Errors
    ///
    /// The wait fails, and the communicator with it, if a rank dies, if all other ranks leave, or
    /// if the timeout expires.
    #[doc(alias("shmem_wait_until", "shmem_signal_wait_until"))]
    #[inline]
    pub fn wait<W: Word>(&self, offset: usize, compare: Compare, value: W) -> Result<W> {
        let wait =
            Wait { window: self, offset, compare, value, seen: Cell::new(self.load(offset)?) };
        let is_satisfied = || {
            wait.seen.set(self.word(offset));
            compare.is_satisfied(wait.seen.get(), value)
        };
        if !compare.is_satisfied(wait.seen.get(), value) {
            self.rma_engine
                .wait_until(&wait, is_satisfied)
                .map_err(|error| self.comm.flush_failure(error))?;
        }
        Ok(wait.seen.get())
    }
}

/// Describes a wait in its error message.
struct Wait<'a, W> {
    window: &'a Window,
    offset: usize,
    compare: Compare,
    value: W,
    seen: Cell<W>,
}

impl<W: Word> fmt::Display for Wait<'_, W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { window, offset, compare, value, seen } = self;
        let (number, symbol, seen) = (window.parts.number, compare.symbol(), seen.get());
        write!(
            f,
            "wait(window #{number}, offset {offset}, {symbol} {value}), where the current value is {seen}"
        )
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // In a forked child, the addresses of the peers' parts may hold unrelated mappings.
        if !self.rma_engine.is_forked_child() {
            self.rma_engine.release(&self.parts);
            // SAFETY: this is the only place that drops `parts`, and `self` is not used afterwards.
            unsafe { ManuallyDrop::drop(&mut self.parts) };
        }
    }
}

impl fmt::Debug for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (number, bytes) = (self.parts.number, self.parts.memory().len());
        f.debug_struct("Window")
            .field("number", &number)
            .field("bytes", &bytes)
            .finish_non_exhaustive()
    }
}
