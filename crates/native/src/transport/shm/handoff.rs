//! Handoff buffers, whose ownership passes to the rank that receives a payload in them.
//!
//! A cache line of an arena crosses between two cores twice for each payload: its writer takes it
//! back from the last reader, and the next reader fetches it. A rank that sends from the buffer that
//! it has just read finds the lines in its own cache, so they cross once.
//!
//! Nothing waits for a handoff buffer, and none is ever returned. A rank that sends more than it
//! receives runs out of them, and uses its arenas. So does a payload with several readers.

use super::Account;
use super::layout::{HANDOFF_CLASSES, Layout, PAGE, SKEW};
use crate::memory::mapping::Mapping;

/// A buffer anywhere in the node's mapping, which only its owner may access.
#[derive(Clone, Copy)]
pub(super) struct HandoffBuffer {
    /// The offset of its payload in the mapping.
    pub at: usize,
    /// The bytes of its pages that have been written. It is above 0 for a buffer that is in flight.
    pub used: u32,
}

/// How many of the most recently received buffers are compared. Older ones have left the cache.
const CANDIDATES: usize = 16;

#[derive(Clone, Copy)]
struct Owned {
    buffer: HandoffBuffer,
    /// The length of the payload that this rank read from it, and so has in its cache.
    cached: u32,
}

/// The handoff buffers that this rank owns.
pub(super) struct HandoffPool {
    /// For each size class, with the most recently received last.
    buffers: [Vec<Owned>; HANDOFF_CLASSES.len()],
    /// The sum of their `used`.
    used: usize,
    /// What the account has been charged. It is the peak of `used`, so that it seldom changes.
    charged: usize,
}

impl HandoffPool {
    /// The buffers with which the local rank `me` begins.
    pub(super) fn new(layout: &Layout, me: usize) -> Self {
        let unused = |at| Owned { buffer: HandoffBuffer { at, used: 0 }, cached: 0 };
        let of_class = |class| layout.handoff_buffers(me, class).map(unused).collect();
        Self { buffers: std::array::from_fn(of_class), used: 0, charged: 0 }
    }

    #[inline(always)]
    fn class(&mut self, len: usize) -> Option<&mut Vec<Owned>> {
        HANDOFF_CLASSES.iter().position(|class| len <= class.size).map(|it| &mut self.buffers[it])
    }

    /// Gives up a buffer for a payload of `len` bytes, if there is one.
    #[inline(always)]
    pub(super) fn take(&mut self, len: usize, account: &Account) -> Option<HandoffBuffer> {
        let class = self.class(len)?;
        let owned = class.pop_if(|it| it.cached as usize == len).or_else(|| best_fit(class, len));
        let HandoffBuffer { at, used: before } = owned?.buffer;
        let used = before.max((SKEW + len).next_multiple_of(PAGE) as u32);
        self.add((used - before) as usize, account);
        self.used -= used as usize;
        Some(HandoffBuffer { at, used })
    }

    /// Keeps `buffer`, whose payload of `len` bytes has been read.
    #[inline(always)]
    pub(super) fn keep(&mut self, buffer: HandoffBuffer, len: usize, account: &Account) {
        if let Some(class) = self.class(len) {
            class.push(Owned { buffer, cached: len as u32 });
            self.add(buffer.used as usize, account);
        }
    }

    #[inline(always)]
    fn add(&mut self, bytes: usize, account: &Account) {
        self.used += bytes;
        let new_bytes = self.used.saturating_sub(self.charged);
        self.charged += new_bytes;
        account.charge(new_bytes);
    }

    /// Frees the pages of all buffers, and returns what the account is due.
    pub(super) fn trim(&mut self, mapping: &Mapping) -> usize {
        for Owned { buffer: HandoffBuffer { at, used }, cached } in
            self.buffers.iter_mut().flatten()
        {
            *cached = 0;
            mapping.discard_range(*at - SKEW, std::mem::take(used) as usize);
        }
        self.used = 0;
        std::mem::take(&mut self.charged)
    }
}

/// Removes the buffer whose cached part suits `len` bytes best: the shortest that covers them, or
/// else the longest.
#[inline]
fn best_fit(class: &mut Vec<Owned>, len: usize) -> Option<Owned> {
    let recent = class.iter().map(|it| it.cached as usize).enumerate().rev().take(CANDIDATES);
    let (index, _) = recent.min_by_key(|&(_, cached)| (cached < len, cached.abs_diff(len)))?;
    Some(class.remove(index))
}
