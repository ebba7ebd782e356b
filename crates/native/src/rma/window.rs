//! Each rank's part of a window, and how this rank reaches it.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytemuck::{Pod, Zeroable};
use iccl_core::rma::RemoteAddr;
use iccl_core::{Error, ErrorDetail, Result};

use super::Region;
use crate::memory::{HeapLocation, Mapped, PeerPages, SharedAllocation};
use crate::peers::Peers;
use crate::status::RankStatus;
use crate::workers::Workers;

/// The memory of this rank's part.
pub enum Backing {
    /// The window allocates this many bytes, and zeroes them.
    Allocate(usize),
    /// Memory that the caller owns.
    Borrowed(*mut [u8]),
}

/// One rank's view of a window.
pub struct Window {
    /// The window's sequence number in its communicator, from 0.
    pub number: u64,
    pub(super) parts: Vec<Part>,
    /// Whether even the atomics on mapped parts go through the RMA transport, because NIC atomics
    /// may not be atomic with respect to CPU atomics.
    pub(super) uses_nic_atomics: bool,
    pub(super) local: LocalPart,
    /// They share large copies to and from the mapped parts.
    pub(super) workers: Workers,
}

pub(super) struct Part {
    pub len: usize,
    /// The part's address in its owner's process, which decides what is aligned.
    start: u64,
    pub remote_addr: RemoteAddr,
    pub mapped: Option<MappedPart>,
}

/// A part that is mapped in this process.
pub(super) struct MappedPart {
    pub region: Region,
    /// A flag that holds 1 until the part is released. A freed page reads as zero too.
    valid: Region,
    pub status: Mapped<RankStatus>,
    _pages: Option<[PeerPages; 2]>,
}

/// This rank's memory.
pub(super) struct LocalPart {
    pub region: Region,
    pub allocation: Option<Arc<PartAllocation>>,
    valid: SharedAllocation,
}

/// The memory that a window has allocated. It keeps its contents until it is dropped.
pub(super) struct PartAllocation(pub Arc<SharedAllocation>);

impl Drop for PartAllocation {
    fn drop(&mut self) {
        // The engine has retired the allocation, and needs only its addresses.
        if Arc::strong_count(&self.0) > 1 {
            self.0.discard();
        }
    }
}

/// What a rank tells the others about its part.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct WindowInfo {
    len: u64,
    start: u64,
    /// The locations of the memory and of its valid flag, or zeros if they are not in the rank's
    /// heap.
    locations: [HeapLocation; 2],
}

impl LocalPart {
    /// # Safety
    ///
    /// Borrowed memory is as [`Service::create_window`](crate::Service::create_window) demands.
    pub(super) unsafe fn new(backing: Backing) -> Result<Self> {
        let (memory, allocation) = match backing {
            Backing::Borrowed(memory) => (memory, None),
            Backing::Allocate(len) => {
                let allocation = SharedAllocation::new(len)?;
                let memory = ptr::slice_from_raw_parts_mut(allocation.as_ptr(), len);
                (memory, Some(PartAllocation(allocation.into()).into()))
            }
        };
        // SAFETY: the caller keeps borrowed memory valid, and the result owns an allocation.
        let region = unsafe { Region::new(memory) };
        let local = Self { region, allocation, valid: SharedAllocation::new(8)? };
        local.valid().store(1, Ordering::Release);
        Ok(local)
    }

    pub(super) fn valid(&self) -> &AtomicU64 {
        // SAFETY: the allocation starts a page, and is only ever accessed as this word.
        unsafe { AtomicU64::from_ptr(self.valid.as_ptr().cast()) }
    }

    fn valid_bytes(&self) -> *mut [u8] {
        ptr::slice_from_raw_parts_mut(self.valid.as_ptr(), size_of::<u64>())
    }

    pub(super) fn info(&self) -> WindowInfo {
        let memory = self.region.as_ptr();
        // An empty part has no memory to map, so its valid flag stands in.
        let mapped = if memory.is_empty() { self.valid_bytes() } else { memory };
        let locations = [mapped, self.valid_bytes()].map(HeapLocation::share);
        WindowInfo {
            len: memory.len() as u64,
            start: memory.addr() as u64,
            locations: locations.map(Option::unwrap_or_default),
        }
    }
}

impl Part {
    /// Describes the part of `rank`, and maps it if that is possible and `may_map` is set.
    pub(super) fn attach(
        rank: usize,
        info: &WindowInfo,
        local: &LocalPart,
        peers: &Peers,
        may_map: bool,
    ) -> Self {
        let len = info.len as usize;
        let mapped = |region, valid, _pages| MappedPart {
            region,
            valid,
            status: peers.share_status(rank),
            _pages,
        };
        let map = || {
            let pages = [info.locations[0].map(len)?, info.locations[1].map(size_of::<u64>())?];
            // SAFETY: the pages stay mapped for as long as the result.
            let [region, valid] = pages.each_ref().map(|it| unsafe { Region::new(it.as_ptr()) });
            Some(mapped(region, valid, Some(pages)))
        };
        let mapped = if rank == peers.rank {
            // SAFETY: the window keeps `local` for as long as its parts.
            Some(mapped(local.region, unsafe { Region::new(local.valid_bytes()) }, None))
        } else {
            peers.status(rank).filter(|_| may_map).and_then(|_| map())
        };
        Self { len, start: info.start, remote_addr: RemoteAddr::zeroed(), mapped }
    }
}

impl MappedPart {
    #[inline]
    pub(super) fn is_released(&self) -> bool {
        self.valid.load() != Some(1)
    }
}

impl Window {
    /// The bytes of `rank`'s part, if there is such a rank.
    #[inline]
    pub fn len(&self, rank: usize) -> Option<usize> {
        self.parts.get(rank).map(|part| part.len)
    }

    /// This rank's part.
    #[inline]
    pub fn memory(&self) -> *mut [u8] {
        self.local.region.as_ptr()
    }

    /// Keeps this rank's part mapped and intact beyond the window, if the window has allocated it.
    pub fn keep_memory(&self) -> impl Send + Sync + use<> {
        self.local.allocation.clone()
    }

    /// Rejects the argument `name` unless `rank` has `len` bytes at `offset`, which must be aligned
    /// if `is_word` is set.
    #[inline]
    pub fn check(
        &self,
        name: &'static str,
        rank: usize,
        offset: usize,
        len: usize,
        is_word: bool,
    ) -> Result<()> {
        let is_valid = self.parts.get(rank).is_some_and(|part| {
            offset.checked_add(len).is_some_and(|end| end <= part.len)
                && (!is_word || (part.start as usize).wrapping_add(offset) & (len - 1) == 0)
                && !part.mapped.as_ref().is_some_and(MappedPart::is_released)
        });
        if is_valid { Ok(()) } else { Err(self.argument_error(name, rank, offset, len)) }
    }

    #[cold]
    fn argument_error(&self, name: &'static str, rank: usize, offset: usize, len: usize) -> Error {
        let number = self.number;
        let size = self.parts.len();
        let problem = match self.parts.get(rank) {
            None => format!("is on rank {rank}, but the ranks are 0 to {}", size - 1),
            Some(part) if offset.checked_add(len).is_none_or(|end| end > part.len) => format!(
                "is {len} bytes at offset {offset}, but rank {rank} has {} bytes in window #{number}",
                part.len
            ),
            Some(part) if part.mapped.as_ref().is_some_and(MappedPart::is_released) => {
                format!("is in window #{number}, which rank {rank} has released")
            }
            Some(_) => format!(
                "is at offset {offset} of rank {rank}, which is not aligned for a word of {len} bytes"
            ),
        };
        ErrorDetail::argument(name, problem)
    }

    /// `len` bytes at `offset` of this rank's part.
    #[inline]
    fn local_range(&self, offset: usize, len: usize) -> Option<Region> {
        self.local.region.part(offset, len)
    }

    /// Copies from this rank's part, if the range is there.
    ///
    /// # Safety
    ///
    /// `into` is writable.
    #[inline]
    pub unsafe fn read(&self, offset: usize, into: *mut [u8]) {
        if let Some(part) = self.local_range(offset, into.len()) {
            // SAFETY: the caller says that `into` is writable, and the part has its length.
            unsafe { part.read(into.cast(), &self.workers) };
        }
    }

    /// Copies to this rank's part, if the range is there.
    ///
    /// # Safety
    ///
    /// `from` is readable.
    #[inline]
    pub unsafe fn write(&self, offset: usize, from: *const [u8]) {
        if let Some(part) = self.local_range(offset, from.len()) {
            // SAFETY: the caller says that `from` is readable, and the part has its length.
            unsafe { part.write(from.cast(), &self.workers) };
        }
    }

    /// Loads the word of `bytes` bytes at `offset` of this rank's part, with acquire ordering.
    /// Returns `None` if there is no such aligned word.
    #[inline]
    pub fn load(&self, offset: usize, bytes: usize) -> Option<u64> {
        self.local_range(offset, bytes)?.load()
    }
}
