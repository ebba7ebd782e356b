//! A shared mapping of part of a file.

use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};

use iccl_core::{Context, Result};
use rustix::io::Errno;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};

/// Parts of the file start at multiples of this, which no page size exceeds.
pub(super) const ALIGN: usize = 64 << 10;

/// A type that can live in memory that other processes write.
///
/// # Safety
///
/// Every bit pattern is a valid value, and all of the type is inside atomics or `UnsafeCell`s.
pub(super) unsafe trait Shared: Sync {}

/// Pages that start out as zeros, and take memory only once they are touched.
pub(super) struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: the mapping hands out only raw pointers, and references to `Shared` types.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps `len` bytes from `offset`, growing `file` if it is shorter. It must be sealed against
    /// shrinking.
    pub(super) fn new(file: BorrowedFd<'_>, offset: usize, len: usize) -> Result<Self> {
        let action = || format!("map {} MiB of shared address space", len >> 20);
        match rustix::fs::ftruncate(file, (offset + len) as u64) {
            // The seal's answer when another rank has grown the file further.
            Err(Errno::PERM) => {}
            grown => grown.context(action())?,
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a fresh mapping aliases nothing of this process's.
        let start =
            unsafe { mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, offset as u64) }
                .context(action())?;
        // A core dump would touch, and so allocate, every page. A forked child would keep them all.
        for advice in [Advice::LinuxDontDump, Advice::LinuxDontFork] {
            // SAFETY: neither advice changes what this process sees, and a child never uses the
            // mapping: see `Native`.
            _ = unsafe { madvise(start, len, advice) };
        }
        let start = NonNull::new(start.cast()).ok_or(Errno::NOMEM).context(action())?;
        Ok(Self { start, len })
    }

    /// The address of `len` bytes at `offset`.
    #[inline]
    pub(super) fn bytes(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset);
        self.start.as_ptr().wrapping_add(offset)
    }

    /// The `T` at `offset`.
    #[inline]
    pub(super) fn get<T: Shared>(&self, offset: usize) -> &T {
        assert!(offset.is_multiple_of(align_of::<T>()));
        // SAFETY: the range is mapped for as long as `self` is borrowed, and it is aligned because
        // the mapping starts on a page. `Shared` allows for its contents and for other writers.
        unsafe { &*self.bytes(offset, size_of::<T>()).cast() }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `new` mapped, and nothing borrows it any more.
        _ = unsafe { munmap(self.start.as_ptr().cast(), self.len) };
    }
}
