//! Host memory that local peers can read without a copy.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::{fmt, slice};

use iccl_core::{ErrorDetail, Result};
use iccl_native::SharedAllocation;

use crate::Plain;

/// A slice in shared memory. The other ranks on this host read it directly, which saves one copy of
/// a large input.
///
/// It can be used wherever a slice can, with any communicator, and the ranks need not all use one.
/// A forked child shares the memory with its parent instead of getting a copy, and reads zeros
/// there once the parent has dropped the buffer.
///
/// ```
/// use comm::{Communicator, HostBuffer, ReduceOp};
///
/// let mut input = HostBuffer::<f32>::zeroed(1 << 20)?;
/// input.fill(1.0);
/// let mut sums = vec![0.0; input.len()];
/// Communicator::world()?.all_reduce(&input, &mut sums, ReduceOp::Sum)?;
/// # Ok::<(), comm::Error>(())
/// ```
#[doc(alias = "MPI_Alloc_mem")]
pub struct HostBuffer<T> {
    memory: SharedAllocation,
    len: usize,
    elements: PhantomData<T>,
}

impl<T: Plain> HostBuffer<T> {
    /// Allocates `len` zeros. The allocation is page-aligned and occupies whole pages.
    ///
    /// # Errors
    ///
    /// Fails if the size in bytes overflows, or if the system is out of memory.
    pub fn zeroed(len: usize) -> Result<Self> {
        const { assert!(align_of::<T>() <= 4096, "an element may need at most a page's alignment") };
        let bytes = len.checked_mul(size_of::<T>()).filter(|&bytes| isize::try_from(bytes).is_ok());
        let bytes = bytes
            .ok_or_else(|| ErrorDetail::argument("len", format!("is {len}, which overflows")))?;
        Ok(Self { memory: SharedAllocation::new(bytes)?, len, elements: PhantomData })
    }
}

impl<T: Plain> Deref for HostBuffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: `zeroed` allocated `len` page-aligned, zeroed elements, which are valid. So is
        // whatever a call leaves there, once it has given the buffer back. Peers only read the memory.
        unsafe { slice::from_raw_parts(self.memory.as_ptr().cast(), self.len) }
    }
}

impl<T: Plain> DerefMut for HostBuffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the allocation holds `len` aligned, initialised elements, and `&mut self`
        // excludes other references in this process. A peer that is still reading after its
        // zero-copy send was cancelled discards what it has read.
        unsafe { slice::from_raw_parts_mut(self.memory.as_ptr().cast(), self.len) }
    }
}

impl<T: Plain + fmt::Debug> fmt::Debug for HostBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
