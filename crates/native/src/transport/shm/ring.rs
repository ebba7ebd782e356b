//! A single-producer, single-consumer ring of message headers from one rank to one other.

use iccl_core::transport::Header;

use super::sync::{AtomicU64, CELLS, Ordering, UnsafeCell, fence, prefetch};

/// The largest payload that travels in its cell. Up to 24 bytes share the sequence number's cache
/// line.
pub(super) const INLINE_BYTES: usize = 88;

/// In a burst of entries, each side prefetches the cell this far ahead, so that cache misses
/// overlap.
const LOOKAHEAD: u64 = 4;

/// A message: its header, then its payload or a descriptor of it.
#[repr(C)]
pub(super) struct Entry {
    pub header: Header,
    pub body: [u8; INLINE_BYTES],
}

// Cells and counters are 128 bytes apart, because CPUs fetch cache lines in pairs.
#[repr(C, align(128))]
struct Cell {
    /// One more than the number of the entry, once that is complete.
    seq: AtomicU64,
    entry: UnsafeCell<Entry>,
}

/// The shared part of a ring. All zeros is an empty one.
#[repr(C, align(128))]
pub(super) struct Ring {
    cells: [Cell; CELLS as usize],
    /// How many entries the reader is done with.
    released: AtomicU64,
    /// One more than the number of the last message that the reader has matched with a receive.
    matched: AtomicU64,
    zcopy: ZcopyState,
}

/// How a reader accesses a zero-copy payload: by mapping the writer's heap, or by cross-memory
/// attach (CMA), in which the kernel copies it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ZcopyMethod {
    Mmap,
    Cma,
}

const ZCOPY_METHODS: usize = 2;

/// The state of zero-copy sends and of the copy tuner. It seldom changes, so it stays in both
/// sides' caches.
#[repr(C, align(128))]
struct ZcopyState {
    /// By [`ZcopyMethod`], whether the reader has found that it cannot use it.
    rejected: [AtomicU64; ZCOPY_METHODS],
    /// By [`ZcopyMethod`], the entry number below which all zero-copy sends have a fallback copy in
    /// the arena.
    copied: [AtomicU64; ZCOPY_METHODS],
    is_cancelled: AtomicU64,
    /// What the reader has measured of the last sample.
    reading_times: AtomicU64,
}

// SAFETY: a cell's `seq` and the ring's `released` pass each entry between its one writer and its
// one reader, with release and acquire ordering.
unsafe impl Sync for Ring {}

impl Ring {
    /// An empty ring for the model checker, whose atomics cannot start out as zeroed memory.
    #[cfg(test)]
    #[allow(dead_code, reason = "only the model checker's test calls it")]
    pub(super) fn new() -> Self {
        let entry = || Entry { header: bytemuck::Zeroable::zeroed(), body: [0; INLINE_BYTES] };
        let cell = |_| Cell { seq: 0.into(), entry: UnsafeCell::from(entry()) };
        let [rejected, copied] = [(); 2].map(|()| [0.into(), 0.into()]);
        let zcopy =
            ZcopyState { rejected, copied, is_cancelled: 0.into(), reading_times: 0.into() };
        Self { cells: std::array::from_fn(cell), released: 0.into(), matched: 0.into(), zcopy }
    }

    #[inline]
    fn cell(&self, number: u64) -> &Cell {
        &self.cells[(number % CELLS) as usize]
    }

    #[inline]
    pub(super) fn publish_match(&self, seq: u64) {
        self.matched.store(seq + 1, Ordering::Relaxed);
    }

    #[inline]
    pub(super) fn is_matched(&self, seq: u64) -> bool {
        self.matched.load(Ordering::Relaxed) == seq + 1
    }

    pub(super) fn publish_reading_times(&self, times: [u32; 2]) {
        self.zcopy.reading_times.store(bytemuck::cast(times), Ordering::Relaxed);
    }

    pub(super) fn reading_times(&self) -> [u32; 2] {
        bytemuck::cast(self.zcopy.reading_times.load(Ordering::Relaxed))
    }

    /// Called by the reader to request a fallback copy of every send with this `method`, which it
    /// will not use again.
    pub(super) fn reject(&self, method: ZcopyMethod) {
        self.zcopy.rejected[method as usize].store(1, Ordering::Release);
    }

    #[inline]
    pub(super) fn is_rejected(&self, method: ZcopyMethod) -> bool {
        self.zcopy.rejected[method as usize].load(Ordering::Acquire) != 0
    }

    /// Called by the writer before it reuses the buffer of a pending zero-copy send.
    pub(super) fn cancel(&self) {
        self.zcopy.is_cancelled.store(1, Ordering::Relaxed);
        fence(Ordering::Release);
    }

    /// Called by the reader after it has read a zero-copy payload. Returns whether that may have
    /// been overwritten.
    #[inline]
    pub(super) fn is_cancelled(&self) -> bool {
        fence(Ordering::Acquire);
        self.zcopy.is_cancelled.load(Ordering::Relaxed) != 0
    }
}

/// The writer's position in a ring. Each ring has one writer, which is only used with that ring.
pub(super) struct Writer {
    posted: u64,
    /// The reader's count when last read. Reading it costs a cache miss on both sides.
    released: u64,
}

impl Writer {
    /// The writer of an empty ring, whose first entry has the number `first`.
    pub(super) fn new(first: u64) -> Self {
        Self { posted: first, released: first }
    }

    /// The number of the next entry.
    #[inline]
    pub(super) fn next(&self) -> u64 {
        self.posted
    }

    /// Whether the reader was done with entry `number` when last asked.
    #[inline]
    pub(super) fn knows_released(&self, number: u64) -> bool {
        number < self.released
    }

    /// Whether the reader is done with entry `number`, and with the payload that it points to.
    #[inline]
    pub(super) fn is_released(&mut self, ring: &Ring, number: u64) -> bool {
        if !self.knows_released(number) {
            self.released = self.released.max(ring.released.load(Ordering::Acquire));
        }
        self.knows_released(number)
    }

    #[inline]
    pub(super) fn has_space(&mut self, ring: &Ring) -> bool {
        self.has_space_besides(ring, 0)
    }

    /// Whether `reserved` cells would still be free after the next entry.
    #[inline]
    pub(super) fn has_space_besides(&mut self, ring: &Ring, reserved: u64) -> bool {
        let previous = self.posted.checked_sub(CELLS - reserved);
        previous.is_none_or(|previous| self.is_released(ring, previous))
    }

    /// Publishes an entry, and all that this thread wrote before. There must be space.
    #[inline]
    pub(super) fn post(&mut self, ring: &Ring, header: &Header, body: &[u8]) {
        assert!(self.has_space(ring));
        let cell = ring.cell(self.posted);
        // SAFETY: `has_space` acquired the release of this cell's previous entry, and the reader
        // leaves the cell's entry alone until it sees the sequence number stored below.
        let entry = cell.entry.with_mut(|entry| unsafe { &mut *entry });
        entry.header = *header;
        entry.body[..body.len()].copy_from_slice(body);
        self.posted += 1;
        cell.seq.store(self.posted, Ordering::Release);
    }

    #[inline]
    pub(super) fn prefetch_ahead(&self, ring: &Ring) {
        if self.posted + LOOKAHEAD < self.released + CELLS {
            prefetch(ring.cell(self.posted + LOOKAHEAD), true);
        }
    }

    /// Prefetches the next entry's cell, so that it arrives while the payload is copied.
    #[inline]
    pub(super) fn prefetch_for_write(&self, ring: &Ring) {
        prefetch(ring.cell(self.posted), true);
    }

    /// Publishes that every zero-copy send with this `method` so far has been copied to the arena.
    pub(super) fn fallback_copy(&self, ring: &Ring, method: ZcopyMethod) {
        ring.zcopy.copied[method as usize].store(self.posted, Ordering::Release);
    }
}

/// The reader's position in a ring. Each ring has one reader, which is only used with that ring.
pub(super) struct Reader {
    released: u64,
}

impl Reader {
    /// The reader for [`Writer::new`].
    pub(super) fn new(first: u64) -> Self {
        Self { released: first }
    }

    #[inline]
    pub(super) fn prefetch(&self, ring: &Ring) {
        prefetch(ring.cell(self.released), false);
    }

    #[inline]
    pub(super) fn prefetch_ahead(&self, ring: &Ring) {
        (1..=LOOKAHEAD).for_each(|ahead| prefetch(ring.cell(self.released + ahead), false));
    }

    /// Prefetches the entry after the peeked one, so that it arrives while the payload is copied.
    #[inline]
    pub(super) fn prefetch_next(&self, ring: &Ring) {
        prefetch(ring.cell(self.released + 1), false);
    }

    /// Whether the peeked entry's zero-copy payload has been copied to the arena.
    pub(super) fn has_fallback_copy(&self, ring: &Ring, method: ZcopyMethod) -> bool {
        ring.zcopy.copied[method as usize].load(Ordering::Acquire) > self.released
    }

    /// The oldest entry that has not been released.
    #[inline]
    pub(super) fn peek<'a>(&'a self, ring: &'a Ring) -> Option<&'a Entry> {
        let cell = ring.cell(self.released);
        let is_posted = cell.seq.load(Ordering::Acquire) == self.released + 1;
        // SAFETY: the acquire load saw the writer publish this entry. The writer leaves it alone
        // until `release`, which cannot be called while `self` is borrowed.
        is_posted.then(|| cell.entry.with(|entry| unsafe { &*entry }))
    }

    /// Gives the peeked entry and its payload back to the writer.
    #[inline]
    pub(super) fn release(&mut self, ring: &Ring) {
        self.released += 1;
        ring.released.store(self.released, Ordering::Release);
    }
}
