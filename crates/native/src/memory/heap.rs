//! The heap for user buffers that local peers can map.
//!
//! A process has one memfd, of which each allocation maps a part.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::ptr;
use std::sync::{Arc, PoisonError, RwLock};

use bytemuck::{Pod, Zeroable};
use iccl_core::transport::Allocation;
use iccl_core::{Context, ErrorDetail, Result};
use iccl_os::process::{ForkGuard, PerProcess, forks_begun};
use rustix::fs::{self, FallocateFlags, MemfdFlags, Mode, OFlags, SealFlags, Stat};
use rustix::mm::ProtFlags;

use super::mapping::{Mapping, grow};

/// A forked child has a heap of its own, since it would share its parent's file.
fn own_heap() -> &'static RwLock<Option<Heap>> {
    static HEAP: PerProcess<RwLock<Option<Heap>>> = PerProcess::new();
    HEAP.get()
}

struct Heap {
    file: OwnedFd,
    name: HeapId,
    /// Each allocation's offset and length, by its address.
    by_address: BTreeMap<usize, (usize, usize)>,
    /// The addresses of the allocations that other processes may write.
    shared: BTreeSet<usize>,
    /// By address, the [`Allocation::lifetime`] of those that a transport may keep registered.
    lifetimes: BTreeMap<usize, Arc<()>>,
    /// The gaps in the file, by offset. The last has no end.
    gaps: BTreeMap<usize, usize>,
}

/// Lets another process open a heap, and verify that it has the right file.
#[derive(Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct HeapId {
    pub device: u64,
    pub inode: u64,
    pub descriptor: u64,
}

impl HeapId {
    /// Opens this heap in the process `pid`, and returns it with its length. Returns `None` if the
    /// file there is another, or access is denied.
    pub(crate) fn open(&self, pid: u64, access: OFlags) -> Option<(OwnedFd, usize)> {
        let path = format!("/proc/{pid}/fd/{}", self.descriptor);
        let is_heap = |status: &Stat| (status.st_dev, status.st_ino) == (self.device, self.inode);
        // Check before opening, because opening an unknown file could block or have side effects.
        fs::stat(&path).ok().filter(is_heap)?;
        let file =
            fs::open(&path, access | OFlags::CLOEXEC | OFlags::NONBLOCK, Mode::empty()).ok()?;
        let len = fs::fstat(&file).ok().filter(is_heap)?.st_size as usize;
        Some((file, len))
    }
}

/// Zeroed pages of the heap.
pub struct SharedAllocation {
    mapping: Mapping,
    fork_guard: ForkGuard,
    forks_before: u32,
}

impl Heap {
    fn new() -> Result<Self, rustix::io::Errno> {
        let file = fs::memfd_create("iccl-heap", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        // A peer's mapping of a file that cannot shrink never raises SIGBUS.
        fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
        let status = fs::fstat(&file)?;
        let descriptor = file.as_raw_fd() as u64;
        Ok(Self {
            file,
            name: HeapId { device: status.st_dev, inode: status.st_ino, descriptor },
            by_address: BTreeMap::new(),
            shared: BTreeSet::new(),
            lifetimes: BTreeMap::new(),
            gaps: BTreeMap::from([(0, usize::MAX)]),
        })
    }

    fn allocate(&mut self, len: usize) -> Result<Mapping, rustix::io::Errno> {
        let gap = self.gaps.iter().find(|&(_, &gap_len)| gap_len >= len);
        let (&offset, &gap_len) = gap.ok_or(rustix::io::Errno::NOMEM)?;
        grow(self.file.as_fd(), offset + len)?;
        let mapping = Mapping::map(self.file.as_fd(), offset, len, ProtFlags::WRITE)?;
        self.gaps.remove(&offset);
        if gap_len > len {
            self.gaps.insert(offset + len, gap_len - len);
        }
        self.by_address.insert(mapping.bytes(0, 0).addr(), (offset, len));
        Ok(mapping)
    }

    /// The address of the allocation that has all of `bytes`, and their offset in the file.
    #[inline]
    fn find(&self, bytes: *const [u8]) -> Option<(usize, usize)> {
        let (&start, (offset, len)) = self.by_address.range(..=bytes.addr()).next_back()?;
        (bytes.addr() + bytes.len() <= start + len)
            .then_some((start, offset + bytes.addr() - start))
    }

    /// Frees the pages, which then read as zeros.
    fn discard(&self, offset: usize, len: usize) -> bool {
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        fs::fallocate(&self.file, punch, offset as u64, len as u64).is_ok()
    }

    /// A forked child may still write to a part that `was_inherited`, and a peer to one that was in
    /// a window, so those are not used again.
    fn free(&mut self, address: usize, was_inherited: bool) {
        let Some((mut offset, mut len)) = self.by_address.remove(&address) else { return };
        self.lifetimes.remove(&address);
        let was_shared = self.shared.remove(&address);
        if self.discard(offset, len) && !was_inherited && !was_shared {
            len += self.gaps.remove(&(offset + len)).unwrap_or(0);
            let before = self.gaps.range(..offset).next_back();
            if let Some((&start, &gap_len)) =
                before.filter(|&(start, gap_len)| start + gap_len == offset)
            {
                offset = start;
                len += gap_len;
            }
            self.gaps.insert(offset, len);
        }
    }
}

impl SharedAllocation {
    /// At least `len` bytes, and at least a page.
    pub fn new(len: usize) -> Result<Self> {
        let action = format!("allocate {len} bytes");
        let system = rustix::system::sysinfo();
        // Pages are taken as they are touched, which is too late for an error.
        if len as u64 / u64::from(system.mem_unit.max(1)) > system.totalram + system.totalswap {
            return Err(ErrorDetail::System { action, cause: "out of memory".into() }.into());
        }
        let mut heap = own_heap().write().unwrap_or_else(PoisonError::into_inner);
        let fork_guard = ForkGuard::current();
        let forks_before = forks_begun();
        let heap = match heap.take() {
            Some(own) => heap.insert(own),
            None => heap.insert(Heap::new().context(&action)?),
        };
        let pages = len.max(1).next_multiple_of(rustix::param::page_size());
        let mapping = match heap.allocate(pages) {
            // Beyond `ulimit -f`, peers get copies as they do of any other memory.
            Err(rustix::io::Errno::FBIG) => Mapping::anonymous(pages),
            mapping => mapping,
        };
        Ok(Self { mapping: mapping.context(action)?, fork_guard, forks_before })
    }

    /// The first byte, which starts a page.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.mapping.bytes(0, 0)
    }

    /// Frees the pages, and keeps the addresses valid.
    pub(crate) fn discard(&self) {
        // A forked child shares the pages with its parent.
        if self.fork_guard.is_forked_child() {
            return;
        }
        self.mapping.discard();
        if let Some(heap) = &mut *own_heap().write().unwrap_or_else(PoisonError::into_inner) {
            heap.lifetimes.remove(&self.as_ptr().addr());
        }
    }
}

impl Drop for SharedAllocation {
    fn drop(&mut self) {
        if !self.fork_guard.is_forked_child()
            && let Some(heap) = &mut *own_heap().write().unwrap_or_else(PoisonError::into_inner)
        {
            heap.free(self.as_ptr().addr(), forks_begun() != self.forks_before);
        }
    }
}

/// The heap and the offset in it of `bytes`, if they lie within one allocation.
#[inline]
pub(crate) fn locate(bytes: &[u8]) -> Option<(HeapId, usize)> {
    // Waiting for another thread's allocation would take longer than a copy.
    let heap = own_heap().try_read().ok()?;
    let heap = heap.as_ref()?;
    Some((heap.name, heap.find(bytes)?.1))
}

/// Like [`locate`], for bytes that other processes are going to write.
pub(crate) fn share(bytes: *const [u8]) -> Option<(HeapId, usize)> {
    let mut heap = own_heap().write().unwrap_or_else(PoisonError::into_inner);
    let heap = heap.as_mut()?;
    let (start, offset) = heap.find(bytes)?;
    heap.shared.insert(start);
    Some((heap.name, offset))
}

/// The allocation that has all of `bytes`, if one does.
pub(crate) fn allocation_of(bytes: *const [u8]) -> Option<Allocation> {
    let mut heap = own_heap().write().unwrap_or_else(PoisonError::into_inner);
    let heap = heap.as_mut()?;
    let (start, _) = heap.find(bytes)?;
    let (first, len) = (bytes.cast::<u8>().with_addr(start), heap.by_address.get(&start)?.1);
    let lifetime = Arc::downgrade(heap.lifetimes.entry(start).or_default());
    Some(Allocation { memory: ptr::slice_from_raw_parts_mut(first.cast_mut(), len), lifetime })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn freed_parts_join_up_and_come_back_as_zeros() {
        let mut heap = Heap::new().unwrap();
        let page = rustix::param::page_size();
        let parts = [1, 2, 1, 1].map(|pages| heap.allocate(pages * page).unwrap());
        // SAFETY: the byte is mapped, and only this thread knows of it.
        unsafe { parts[1].bytes(0, 1).write(7) };
        [0, 2, 1].into_iter().for_each(|index| heap.free(parts[index].bytes(0, 0).addr(), false));
        assert_eq!(Vec::from_iter(heap.gaps.keys().copied()), [0, 5 * page]);
        let whole = heap.allocate(4 * page).unwrap();
        assert_eq!(heap.by_address[&whole.bytes(0, 0).addr()], (0, 4 * page));
        // SAFETY: the byte is within the live mapping `whole`, and nobody writes it.
        assert_eq!(unsafe { whole.bytes(page, 1).read() }, 0);
    }
}
