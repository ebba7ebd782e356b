//! Memory for callers' buffers that the other ranks of the host can map.
//!
//! A process has one nameless file, of which each allocation maps a part.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::{OnceLock, PoisonError, RwLock};

use bytemuck::{Pod, Zeroable};
use iccl_bootstrap::process::{Owner, forks_begun};
use iccl_core::{Context, Fault, Result};
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::mm::ProtFlags;

use super::mapping::{Mapping, grow};

/// One process's heap. A forked child adds its own, since it shares its parent's file and may have
/// been left with the lock taken.
struct Generation {
    owner: Owner,
    heap: RwLock<Option<Heap>>,
    next: OnceLock<Box<Generation>>,
}

fn own_heap() -> &'static RwLock<Option<Heap>> {
    static FIRST: OnceLock<Box<Generation>> = OnceLock::new();
    let new = || {
        Box::new(Generation {
            owner: Owner::current(),
            heap: RwLock::default(),
            next: OnceLock::new(),
        })
    };
    let mut generation = FIRST.get_or_init(new);
    while !generation.owner.is_current() {
        generation = generation.next.get_or_init(new);
    }
    &generation.heap
}

struct Heap {
    file: OwnedFd,
    name: HeapName,
    /// Each allocation's offset and length, by its address.
    by_address: BTreeMap<usize, (usize, usize)>,
    /// The gaps in the file, by offset. The last has no end.
    gaps: BTreeMap<usize, usize>,
}

/// How another process finds a heap, and knows that it has.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct HeapName {
    pub device: u64,
    pub inode: u64,
    pub descriptor: u64,
}

/// Zeroed pages of the heap.
pub struct Allocation {
    mapping: Mapping,
    owner: Owner,
    forks_before: u32,
}

impl Heap {
    fn new() -> Result<Self, rustix::io::Errno> {
        let file = fs::memfd_create("iccl-heap", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        // A peer's mapping of a file that cannot shrink never raises SIGBUS.
        fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
        let (status, descriptor) = (fs::fstat(&file)?, file.as_raw_fd() as u64);
        Ok(Self {
            file,
            name: HeapName { device: status.st_dev, inode: status.st_ino, descriptor },
            by_address: BTreeMap::new(),
            gaps: BTreeMap::from([(0, usize::MAX)]),
        })
    }

    fn allocate(&mut self, len: usize) -> Result<Mapping, rustix::io::Errno> {
        let gap = self.gaps.iter().find(|&(_, &room)| room >= len);
        let (&offset, &room) = gap.ok_or(rustix::io::Errno::NOMEM)?;
        grow(self.file.as_fd(), offset + len)?;
        let mapping = Mapping::map(self.file.as_fd(), offset, len, ProtFlags::WRITE)?;
        self.gaps.remove(&offset);
        self.gaps.extend((room > len).then_some((offset + len, room - len)));
        self.by_address.insert(mapping.bytes(0, 0).addr(), (offset, len));
        Ok(mapping)
    }

    /// A forked child may still write to a part that `was_inherited`, so that is not used again.
    fn free(&mut self, address: usize, was_inherited: bool) {
        let Some((mut offset, mut len)) = self.by_address.remove(&address) else { return };
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        if fs::fallocate(&self.file, punch, offset as u64, len as u64).is_ok() && !was_inherited {
            len += self.gaps.remove(&(offset + len)).unwrap_or(0);
            let before = self.gaps.range(..offset).next_back();
            if let Some((&start, &room)) = before.filter(|&(start, room)| start + room == offset) {
                (offset, len) = (start, room + len);
            }
            self.gaps.insert(offset, len);
        }
    }
}

impl Allocation {
    /// At least `len` bytes, and at least a page.
    pub fn new(len: usize) -> Result<Self> {
        let (action, system) = (format!("allocate {len} bytes"), rustix::system::sysinfo());
        // Pages are taken as they are touched, which is too late for an error.
        if len as u64 / u64::from(system.mem_unit.max(1)) > system.totalram + system.totalswap {
            return Err(Fault::System { action, cause: "out of memory".into() }.into());
        }
        let mut heap = own_heap().write().unwrap_or_else(PoisonError::into_inner);
        let (owner, forks_before) = (Owner::current(), forks_begun());
        let heap = match heap.take() {
            Some(own) => heap.insert(own),
            None => heap.insert(Heap::new().context(&action)?),
        };
        let pages = len.max(1).next_multiple_of(rustix::param::page_size());
        Ok(Self { mapping: heap.allocate(pages).context(action)?, owner, forks_before })
    }

    /// The first byte, which starts a page.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.mapping.bytes(0, 0)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.owner.is_current()
            && let Some(heap) = &mut *own_heap().write().unwrap_or_else(PoisonError::into_inner)
        {
            heap.free(self.as_ptr().addr(), forks_begun() != self.forks_before);
        }
    }
}

/// The heap and the offset in it of `bytes`, if they lie within one allocation.
#[inline]
pub(super) fn locate(bytes: &[u8]) -> Option<(HeapName, usize)> {
    // Waiting for another thread's allocation would take longer than a copy.
    let heap = own_heap().try_read().ok()?;
    let (heap, address) = (heap.as_ref()?, bytes.as_ptr().addr());
    let (start, (offset, len)) = heap.by_address.range(..=address).next_back()?;
    (address + bytes.len() <= start + len).then_some((heap.name, offset + address - start))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn freed_parts_join_up_and_come_back_as_zeros() {
        let (mut heap, page) = (Heap::new().unwrap(), rustix::param::page_size());
        let parts = [1, 2, 1, 1].map(|pages| heap.allocate(pages * page).unwrap());
        // SAFETY: the byte is mapped, and only this thread knows of it.
        unsafe { parts[1].bytes(0, 1).write(7) };
        [0, 2, 1].into_iter().for_each(|index| heap.free(parts[index].bytes(0, 0).addr(), false));
        assert_eq!(Vec::from_iter(heap.gaps.keys().copied()), [0, 5 * page]);
        let whole = heap.allocate(4 * page).unwrap();
        assert_eq!(heap.by_address[&whole.bytes(0, 0).addr()], (0, 4 * page));
        // SAFETY: as above.
        assert_eq!(unsafe { whole.bytes(page, 1).read() }, 0);
    }
}
