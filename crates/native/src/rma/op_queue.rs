//! The queue of one context's incomplete operations, as a state machine that never blocks.
//!
//! The operations to each rank are issued in order. A fence delays later operations to a rank until
//! all earlier ones have been acknowledged, whichever path they took. An operation that has to wait
//! moves to its target's *backlog*, so that it holds back no other target.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};
use std::{mem, ptr, slice};

use iccl_core::rma::{Atomic, RemoteAddr, RmaRequest, TxContext};
use iccl_core::{ErrorDetail, Result};
use slab::Slab;

use super::Window;
use super::window::MappedPart;

/// With fewer entries than this waiting, a caller does not wait for one that has no local buffer.
const MAX_UNAWAITED: usize = 1024;

/// What an [`Access`] does.
#[derive(Clone, Copy)]
pub enum RmaOp {
    /// Writes these bytes.
    Put(*const [u8]),
    /// Reads into this buffer.
    Get(*mut [u8]),
    /// Changes a word, and stores its old value at this address unless that is null.
    Atomic(Atomic, *mut u8),
}

/// An operation on one rank's part of a window.
#[derive(Clone, Copy)]
pub struct Access<'a> {
    /// The window.
    pub window: &'a Arc<Window>,
    /// The target.
    pub rank: usize,
    /// The offset into the target's part, in bytes.
    pub offset: usize,
    /// The operation.
    pub op: RmaOp,
}

/// Identifies an entry in a context's queue. The default value counts as finished.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct RmaOpId(u64);

impl RmaOpId {
    /// An id that comes after all others.
    pub(super) const LAST: Self = Self(u64::MAX);
}

/// Changes whenever an entry makes progress. It can only be compared for equality.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct ProgressMark(RmaOpId, u64);

impl RmaOp {
    /// The bytes of the window that it touches.
    #[inline]
    pub fn bytes(&self) -> usize {
        match *self {
            Self::Put(from) => from.len(),
            Self::Get(into) => into.len(),
            Self::Atomic(atomic, _) => atomic.bytes,
        }
    }
}

impl<'a> Access<'a> {
    /// The target's mapped part, if this process performs the access with its own loads and stores.
    #[inline]
    pub(super) fn mapped(&self) -> Option<&'a MappedPart> {
        let uses_transport = self.window.uses_nic_atomics && matches!(self.op, RmaOp::Atomic(..));
        self.window.parts[self.rank].mapped.as_ref().filter(|_| !uses_transport)
    }

    /// Performs the access on a mapped part.
    ///
    /// # Safety
    ///
    /// The operation's local buffer is valid.
    #[inline]
    pub(super) unsafe fn perform(&self, mapped: &MappedPart) {
        let Some(region) = mapped.region.part(self.offset, self.op.bytes()) else { return };
        // SAFETY: the caller keeps the local buffer valid, and `region` has exactly its length.
        unsafe {
            match self.op {
                RmaOp::Put(from) => region.write(from.cast(), &self.window.workers),
                RmaOp::Get(into) => return region.read(into.cast(), &self.window.workers),
                RmaOp::Atomic(atomic, into) => {
                    let old = region.update(atomic, !into.is_null());
                    if let Some(old) = old.filter(|_| !into.is_null()) {
                        atomic.store(old, slice::from_raw_parts_mut(into, atomic.bytes));
                    }
                }
            }
        }
        mapped.status.rma_doorbell.ring();
    }
}

enum Entry {
    Access(QueuedAccess),
    /// A fence for one rank, or for all.
    Fence(Option<usize>),
    Quiet,
}

/// An [`Access`], and how many of its bytes have been posted.
struct QueuedAccess {
    id: RmaOpId,
    window: Arc<Window>,
    rank: usize,
    offset: usize,
    op: RmaOp,
    done: usize,
}

impl Entry {
    fn rank(&self) -> Option<usize> {
        if let Self::Access(access) = self { Some(access.rank) } else { None }
    }
}

/// The accesses to one rank that have to wait, each with whether a fence follows it. It is not
/// empty.
type Backlog = VecDeque<(QueuedAccess, bool)>;

/// A request that has been posted to the transmit context and has not completed.
struct Outstanding {
    rank: usize,
    /// The buffer for the fetched data, and the entry that it belongs to.
    destination: Option<(*mut [u8], RmaOpId)>,
}

/// The outstanding requests to one rank.
#[derive(Default)]
struct TargetState {
    outstanding: usize,
    is_fenced: bool,
}

#[derive(Default)]
pub(super) struct OpQueue {
    pub tx_context: Option<Box<dyn TxContext>>,
    entries: VecDeque<Entry>,
    /// How many entries have left those, to be issued in full or to join a backlog.
    issued: u64,
    backlogs: BTreeMap<usize, Backlog>,
    /// The target of each entry in a backlog.
    backlogged: BTreeMap<RmaOpId, usize>,
    /// Counts the calls of `advance` that issued or completed something.
    progress_count: u64,
    /// The key of a request is the token with which it was posted.
    outstanding: Slab<Outstanding>,
    /// Has only the ranks with outstanding requests.
    targets: BTreeMap<usize, TargetState>,
    /// For each entry that fetches data, how many of its requests are outstanding.
    awaited: BTreeMap<RmaOpId, usize>,
    /// Buffers that nobody waits for, with the entry that uses each.
    detached: VecDeque<(RmaOpId, Box<dyn Send>)>,
}

// SAFETY: the raw pointers are local buffers, which the caller of `push` leaves to the queue
// whichever thread advances it.
unsafe impl Send for OpQueue {}

impl OpQueue {
    /// # Safety
    ///
    /// `access` has been checked. Its local buffer is left to the queue until the returned id has
    /// finished or the queue is cleared.
    pub(super) unsafe fn push(
        &mut self,
        Access { window, rank, offset, op }: Access<'_>,
    ) -> RmaOpId {
        let (id, window) = (self.next_id(), Arc::clone(window));
        self.add(Entry::Access(QueuedAccess { id, window, rank, offset, op, done: 0 }))
    }

    pub(super) fn push_fence(&mut self, rank: Option<usize>) -> RmaOpId {
        self.add(Entry::Fence(rank))
    }

    pub(super) fn push_quiet(&mut self) -> RmaOpId {
        self.add(Entry::Quiet)
    }

    fn next_id(&self) -> RmaOpId {
        RmaOpId(self.issued + self.entries.len() as u64 + 1)
    }

    fn add(&mut self, entry: Entry) -> RmaOpId {
        let id = self.next_id();
        self.entries.push_back(entry);
        id
    }

    /// Whether a caller should wait until `op` has been issued. If a fence takes a round trip, one
    /// that waited for each signal would reach its targets one after the other.
    pub(super) fn is_worth_awaiting(&self, op: RmaOp) -> bool {
        !matches!(op, RmaOp::Atomic(_, into) if into.is_null())
            || self.tx_context.as_ref().is_none_or(|it| it.is_ordered())
            || self.waiting() >= MAX_UNAWAITED
    }

    pub(super) fn detach(&mut self, op_id: RmaOpId, buffer: Box<dyn Send>) {
        if !self.has_finished(op_id) {
            self.detached.push_back((op_id, buffer));
        }
    }

    pub(super) fn waiting(&self) -> usize {
        self.entries.len() + self.backlogged.len()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.waiting() == 0 && self.targets.is_empty()
    }

    fn is_issued(&self, op_id: RmaOpId) -> bool {
        op_id.0 <= self.issued && !self.backlogged.contains_key(&op_id)
    }

    /// Whether the entry has been issued, and no longer needs its local buffer.
    pub(super) fn has_finished(&self, op_id: RmaOpId) -> bool {
        self.is_issued(op_id) && !self.awaited.contains_key(&op_id)
    }

    /// The first entry that has not finished, or else the next.
    pub(super) fn oldest(&self) -> RmaOpId {
        let firsts = [&self.awaited, &self.backlogged].map(|it| it.keys().next().copied());
        firsts.into_iter().flatten().min().unwrap_or(RmaOpId(self.issued + 1))
    }

    /// Changes whenever `op_id` makes progress, whichever thread drives it. Operations that other
    /// threads have added since do not count.
    pub(super) fn progress(&self, op_id: RmaOpId) -> ProgressMark {
        let backlog = self.backlogged.get(&op_id).and_then(|rank| self.backlogs.get(rank));
        if let Some((first, _)) = backlog.and_then(Backlog::front) {
            // It depends on its own target, however busy later operations keep the others. With
            // nothing outstanding there, it is waiting for the room that the oldest one takes.
            let (first, outstanding) = match self.targets.get(&first.rank) {
                Some(target) => (first, target.outstanding),
                None => {
                    let oldest =
                        self.backlogged.values().next().and_then(|it| self.backlogs.get(it));
                    (oldest.and_then(Backlog::front).map_or(first, |(oldest, _)| oldest), 0)
                }
            };
            return ProgressMark(first.id, (first.done as u64) << 16 ^ outstanding as u64);
        }
        match self.awaited.get(&op_id).filter(|_| self.is_issued(op_id)) {
            Some(&outstanding) => ProgressMark(op_id, u64::MAX - outstanding as u64),
            None => ProgressMark(op_id, self.progress_count),
        }
    }

    /// The ranks that `op_id` is waiting for.
    pub(super) fn awaited_ranks(&self, op_id: RmaOpId) -> Vec<usize> {
        if let Some(&rank) = self.backlogged.get(&op_id) {
            return vec![rank];
        }
        if op_id.0 <= self.issued {
            let is_its =
                |it: &&Outstanding| it.destination.is_some_and(|(_, entry)| entry == op_id);
            return self
                .outstanding
                .iter()
                .map(|(_, request)| request)
                .find(is_its)
                .map(|it| it.rank)
                .into_iter()
                .collect();
        }
        self.targets.keys().chain(self.backlogs.keys()).copied().collect()
    }

    /// Discards the operations to `rank`, and returns whether there were any. No caller may be
    /// waiting for an entry.
    pub(super) fn drop_target(&mut self, rank: usize) -> bool {
        let mut had_unissued = self.backlogs.remove(&rank).is_some();
        self.backlogged.retain(|_, target| *target != rank);
        for entry in self.entries.iter_mut().filter(|entry| entry.rank() == Some(rank)) {
            *entry = Entry::Fence(Some(rank));
            had_unissued = true;
        }
        for (_, request) in self.outstanding.iter_mut().filter(|(_, it)| it.rank == rank) {
            request.destination = None;
        }
        self.targets.remove(&rank).is_some() || had_unissued
    }

    /// Discards the unfinished entries, so that no local buffer is touched again. They never count
    /// as finished.
    pub(super) fn clear(&mut self) {
        *self = Self { issued: self.oldest().0 - 1, ..Self::default() };
    }

    /// Reaps completions, issues what it can, and returns whether it made progress.
    pub(super) fn advance(&mut self) -> Result<bool> {
        let mut has_progressed = self.issue()?;
        if !self.is_idle() {
            has_progressed |= self.complete()? | self.issue()?;
        }
        self.progress_count += u64::from(has_progressed);
        while self.detached.front().is_some_and(|&(op_id, _)| self.has_finished(op_id)) {
            self.detached.pop_front();
        }
        Ok(has_progressed)
    }

    fn complete(&mut self) -> Result<bool> {
        let Self { tx_context: Some(tx_context), outstanding, targets, awaited, .. } = self else {
            return Ok(false);
        };
        let before = outstanding.len();
        tx_context.poll(&mut |token, fetched| {
            let Some(Outstanding { rank, destination }) = outstanding.try_remove(token) else {
                return;
            };
            if let Some((into, op_id)) = destination {
                let len = fetched.len().min(into.len());
                // SAFETY: the entry is still in `awaited`, so by the contract of `push` its buffer
                // is valid. `len` is within both buffers.
                unsafe { iccl_reduce::copy(fetched.as_ptr(), into.cast(), len) };
                count_down(awaited, op_id, |count| count);
            }
            count_down(targets, rank, |target| &mut target.outstanding);
        })?;
        Ok(outstanding.len() < before)
    }

    fn issue(&mut self) -> Result<bool> {
        let mut has_progressed = false;
        // The targets share the room in the transport, so the oldest operation gets it first.
        let fronts = self.backlogs.values().filter_map(Backlog::front);
        let mut fronts = Vec::from_iter(fronts.map(|(first, _)| (first.id, first.rank)));
        fronts.sort_unstable();
        for (_, rank) in fronts {
            has_progressed |= self.issue_backlog(rank)?;
        }
        while let Some(entry) = self.entries.pop_front() {
            match entry {
                Entry::Fence(rank) => self.issue_fence(rank),
                Entry::Quiet if self.targets.is_empty() && self.backlogs.is_empty() => {}
                Entry::Quiet => {
                    self.entries.push_front(entry);
                    break;
                }
                Entry::Access(mut access) => {
                    let rank = access.rank;
                    if self.backlogs.contains_key(&rank) || !self.issue_access(&mut access)? {
                        self.backlogged.insert(access.id, rank);
                        self.backlogs.entry(rank).or_default().push_back((access, false));
                    }
                }
            }
            self.issued += 1;
            has_progressed = true;
        }
        Ok(has_progressed)
    }

    /// Issues a fence for one rank or for all. Where there is a backlog, it follows that.
    fn issue_fence(&mut self, rank: Option<usize>) {
        fence(Ordering::Release);
        let ranks = rank.map_or(0..=usize::MAX, |rank| rank..=rank);
        for (rank, target) in self.targets.range_mut(ranks.clone()) {
            target.is_fenced |= !self.backlogs.contains_key(rank);
        }
        for (_, has_fence) in self.backlogs.range_mut(ranks).filter_map(|(_, it)| it.back_mut()) {
            *has_fence = true;
        }
    }

    /// Issues what it can of the backlog of `rank`, and returns whether it made progress.
    fn issue_backlog(&mut self, rank: usize) -> Result<bool> {
        let mut has_progressed = false;
        let mut backlog = self.backlogs.get_mut(&rank).map(mem::take).unwrap_or_default();
        while let Some((access, has_fence)) = backlog.front_mut() {
            let before = access.done;
            if !self.issue_access(access)? {
                has_progressed |= access.done > before;
                self.backlogs.insert(rank, backlog);
                return Ok(has_progressed);
            }
            self.backlogged.remove(&access.id);
            if *has_fence {
                fence(Ordering::Release);
                self.targets.entry(rank).and_modify(|target| target.is_fenced = true);
            }
            backlog.pop_front();
            has_progressed = true;
        }
        self.backlogs.remove(&rank);
        Ok(has_progressed)
    }

    /// Issues what it can of the bytes that are not done, and returns whether that was all of them.
    fn issue_access(&mut self, queued: &mut QueuedAccess) -> Result<bool> {
        let QueuedAccess { id: op_id, ref window, rank, offset, op, ref mut done } = *queued;
        let access = Access { window, rank, offset, op };
        let is_fenced = self.targets.get(&rank).is_some_and(|target| target.is_fenced);
        if let Some(mapped) = access.mapped() {
            // Borrowed memory may have been freed since it was released.
            if !is_fenced && !mapped.is_released() {
                // SAFETY: the entry has not finished, so by the contract of `push` its buffer is
                // valid.
                unsafe { access.perform(mapped) };
            } else if !is_fenced {
                window.check("target", rank, offset, op.bytes(), false)?;
            }
            return Ok(!is_fenced);
        }
        let no_tx_context = || ErrorDetail::Internal("a context has no transmit context".into());
        let tx_context = self.tx_context.as_mut().ok_or_else(no_tx_context)?;
        if is_fenced && !tx_context.is_ordered() {
            return Ok(false);
        }
        let RemoteAddr { key, address } = window.parts[rank].remote_addr;
        while *done < op.bytes() {
            let len = (op.bytes() - *done).min(tx_context.fragment(rank));
            let part =
                |start: *mut u8| ptr::slice_from_raw_parts_mut(start.wrapping_add(*done), len);
            let (request, into) = match op {
                RmaOp::Put(from) => {
                    // SAFETY: the entry has not finished, so by the contract of `push` its buffer is
                    // valid.
                    (RmaRequest::Put(unsafe { &*part(from.cast_mut().cast()) }), None)
                }
                RmaOp::Get(into) => (RmaRequest::Get(len), Some(part(into.cast()))),
                RmaOp::Atomic(atomic, into) => {
                    let fetches = !into.is_null();
                    (RmaRequest::Atomic { atomic, fetches }, fetches.then(|| part(into)))
                }
            };
            let token = self.outstanding.vacant_key();
            let at = RemoteAddr { key, address: address + (offset + *done) as u64 };
            if !tx_context.post(token, rank, at, request)? {
                return Ok(false);
            }
            self.outstanding
                .insert(Outstanding { rank, destination: into.map(|into| (into, op_id)) });
            self.targets.entry(rank).or_default().outstanding += 1;
            if into.is_some() {
                *self.awaited.entry(op_id).or_default() += 1;
            }
            *done += len;
        }
        Ok(true)
    }
}

/// Decrements the `count` of a map entry, and removes the entry at zero.
fn count_down<K: Ord, V>(
    map: &mut BTreeMap<K, V>,
    key: K,
    count: impl FnOnce(&mut V) -> &mut usize,
) {
    let Some(count) = map.get_mut(&key).map(count) else { return };
    *count -= 1;
    if *count == 0 {
        map.remove(&key);
    }
}
