//! The status table, which tells the ranks of a node who is alive, which call each is in, and the
//! first failure. No rank owns it, so it outlives any of them.

use std::fmt;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, fence};

use iccl_core::{Error, ErrorDetail, Result, Signature};
use rustix::time::{ClockId, clock_gettime};

use super::Doorbell;
use super::run_state::RunState;
use crate::cpu::CpuMask;
use crate::memory::mapping::{ALIGN, Mapped, Mapping, Shared};

/// The maximum number of ranks of one communicator on one node.
const MAX_SLOTS: usize = 2048;

/// How many of its latest collectives a rank publishes.
pub(crate) const RECORDS: u64 = 64;

/// Set in [`Header::slots_taken`] once all ranks have joined.
const CLOSED: u32 = 1 << 31;

#[repr(C, align(128))]
struct Header {
    slots_taken: AtomicU32,
    /// One more than the slot of the rank whose failure came first, or 0.
    first_failure: AtomicU32,
}

/// One rank's entry. Apart from the doorbells, only that rank writes it.
#[repr(C)]
pub(crate) struct RankStatus {
    pub doorbell: Doorbell,
    /// For waits on windows, so that a series of puts does not keep waking a rank in a collective.
    pub rma_doorbell: Doorbell,
    pub run_state: RunState,
    /// The number of collectives that the rank has begun, and finished.
    entered: AtomicU64,
    finished: AtomicU64,
    /// When the rank was last active in a call, by [`node_clock_ms`].
    last_active: AtomicU64,
    /// One more than the rank that it was waiting for when it was last active, or 0.
    pub(super) awaited: AtomicU64,
    /// The number of collectives that the rank has enqueued on its device, outside the engine.
    pub(super) device_calls: AtomicU64,
    /// The number of collectives that its device has begun in the replays of graphs.
    pub(super) replayed_calls: AtomicU64,
    /// When its device watchdog last ran, which it does regularly unless the process is stopped.
    last_heartbeat: AtomicU64,
    records: [Record; RECORDS as usize],
    /// When it last made progress on a collective. The next field is one more than that call's
    /// number.
    progress_time: AtomicU64,
    progress_seq: AtomicU64,
    /// A robust futex, which the kernel marks when the rank's [`Liveness`](super::Liveness) ends.
    pub(super) liveness_futex: AtomicU32,
    has_left: AtomicU32,
    /// Set once the process is exiting with success. Its exit handlers may still make calls.
    is_exiting: AtomicU32,
    cpus: [AtomicU64; CpuMask::WORDS],
    failure_len: AtomicU32,
    failure: [AtomicU8; 2048],
}

/// A sequence lock around one signature.
#[repr(C)]
struct Record {
    /// One more than the call's number, or 0 while the signature changes.
    seq_plus_one: AtomicU64,
    signature: [AtomicU64; 2],
}

// SAFETY: the type consists of atomic integers, for which any bits are valid.
unsafe impl Shared for Header {}
// SAFETY: the type consists of atomic integers, for which any bits are valid.
unsafe impl Shared for RankStatus {}

/// A collective call: its sequence number and its signature.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Call {
    pub seq: u64,
    pub signature: Signature,
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} #{}", self.signature, self.seq)
    }
}

/// Whether a rank is still there, and if not, how it exited.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PeerState {
    Alive,
    /// It dropped its communicator, or its process exited with success.
    Left,
    /// Its process ended in any other way.
    Died,
    /// It refuses connections, and none of its local peers has said why.
    Unreachable,
}

/// A rank that has left, died or become unreachable.
#[derive(Clone, Copy)]
pub(crate) struct PeerExit {
    pub rank: usize,
    pub state: PeerState,
    /// How many collectives it had finished. For an unreachable rank, this is a lower bound.
    pub finished: u64,
}

pub(crate) struct StatusTable(Arc<Mapping>);

impl StatusTable {
    pub(crate) const BYTES: usize =
        (size_of::<Header>() + MAX_SLOTS * size_of::<RankStatus>()).next_multiple_of(ALIGN);

    /// Maps the table in `file` and takes a slot. Returns `None` if the table has been closed.
    pub(crate) fn join(file: BorrowedFd<'_>) -> Result<Option<(Self, usize)>> {
        let status_table = Self(Arc::new(Mapping::new(file, 0, Self::BYTES)?));
        let slot = status_table.header().slots_taken.fetch_add(1, Relaxed);
        if slot & CLOSED != 0 {
            return Ok(None);
        }
        if slot as usize >= MAX_SLOTS {
            return Err(
                ErrorDetail::Usage(format!("a host can hold at most {MAX_SLOTS} ranks")).into()
            );
        }
        Ok(Some((status_table, slot as usize)))
    }

    /// Prevents any more ranks from joining.
    pub(crate) fn close(&self) {
        self.header().slots_taken.fetch_or(CLOSED, Relaxed);
    }

    #[inline]
    fn header(&self) -> &Header {
        self.0.get(0)
    }

    #[inline]
    pub(crate) fn status(&self, slot: usize) -> &RankStatus {
        self.0.get(Self::offset(slot))
    }

    pub(crate) fn share_status(&self, slot: usize) -> Mapped<RankStatus> {
        self.0.share(Self::offset(slot))
    }

    #[inline]
    fn offset(slot: usize) -> usize {
        size_of::<Header>() + slot * size_of::<RankStatus>()
    }

    /// Publishes an encoded error in `slot`, and returns whether it is the first. Call it only
    /// once.
    pub(crate) fn post_failure(&self, slot: usize, encoded: &[u8]) -> bool {
        let RankStatus { failure, failure_len, .. } = self.status(slot);
        failure.iter().zip(encoded).for_each(|(cell, &byte)| cell.store(byte, Relaxed));
        failure_len.store(encoded.len().min(failure.len()) as u32, Relaxed);
        self.header().first_failure.compare_exchange(0, slot as u32 + 1, Release, Relaxed).is_ok()
    }

    /// The first failure that any rank has posted.
    #[inline]
    pub(crate) fn failure(&self) -> Option<Error> {
        let slot = self.header().first_failure.load(Acquire).checked_sub(1)?;
        Some(self.status(slot as usize).failure())
    }
}

impl RankStatus {
    #[cold]
    fn failure(&self) -> Error {
        let text = self.failure.iter().take(self.failure_len.load(Relaxed) as usize);
        ErrorDetail::decode(&text.map(|byte| byte.load(Relaxed)).collect::<Vec<_>>())
    }

    /// Publishes that the first collective will have the number `seq`.
    pub(crate) fn start_at(&self, seq: u64) {
        self.entered.store(seq, Release);
        self.finished.store(seq, Release);
    }

    #[inline]
    pub(crate) fn enter(&self, Call { seq, signature }: Call) {
        let record = &self.records[(seq % RECORDS) as usize];
        let words: [u64; 2] = bytemuck::cast(signature);
        record.seq_plus_one.store(0, Relaxed);
        fence(Release);
        record.signature.iter().zip(words).for_each(|(cell, word)| cell.store(word, Relaxed));
        record.seq_plus_one.store(seq + 1, Release);
        self.entered.store(seq + 1, Release);
    }

    /// Publishes that the rank has sent and received all of its part in collective `seq`.
    #[inline]
    pub(crate) fn finish(&self, seq: u64) {
        self.finished.store(seq + 1, Release);
    }

    #[inline]
    pub(crate) fn publish_device_calls(&self, count: u64) {
        self.device_calls.store(count, Relaxed);
    }

    /// Several threads publish this count, and one may have read it earlier than another.
    pub(crate) fn publish_replayed_calls(&self, count: u64) {
        self.replayed_calls.fetch_max(count, Relaxed);
    }

    pub(crate) fn entered(&self) -> u64 {
        self.entered.load(Acquire)
    }

    pub(crate) fn finished(&self) -> u64 {
        self.finished.load(Acquire)
    }

    pub(crate) fn publish_activity(&self, awaited: Option<usize>) {
        self.awaited.store(awaited.map_or(0, |rank| rank as u64 + 1), Relaxed);
        self.last_active.store(node_clock_ms(), Relaxed);
    }

    /// The milliseconds since [`Self::publish_activity`].
    pub(super) fn inactive_ms(&self) -> u64 {
        node_clock_ms().saturating_sub(self.last_active.load(Relaxed))
    }

    /// Publishes that the rank has just made progress on collective `seq`.
    pub(crate) fn publish_progress(&self, seq: u64) {
        self.progress_seq.store(seq + 1, Relaxed);
        self.progress_time.store(node_clock_ms(), Relaxed);
    }

    /// One more than the number that [`Self::publish_progress`] last had, and the milliseconds since.
    pub(super) fn progress(&self) -> (u64, u64) {
        let time = self.progress_time.load(Relaxed);
        (self.progress_seq.load(Relaxed), node_clock_ms().saturating_sub(time))
    }

    pub(crate) fn heartbeat(&self) {
        self.last_heartbeat.store(node_clock_ms(), Relaxed);
    }

    /// The milliseconds since [`Self::heartbeat`], or 0 if there has been none.
    pub(super) fn stopped_ms(&self) -> u64 {
        Some(self.last_heartbeat.load(Relaxed))
            .filter(|&last_heartbeat| last_heartbeat > 0)
            .map_or(0, |last_heartbeat| node_clock_ms().saturating_sub(last_heartbeat))
    }

    /// Collective `seq` as the rank called it, if it has and the record is still there.
    pub(super) fn call(&self, seq: u64) -> Option<Call> {
        let record = &self.records[(seq % RECORDS) as usize];
        let before = record.seq_plus_one.load(Acquire);
        let words = record.signature.each_ref().map(|word| word.load(Relaxed));
        fence(Acquire);
        (before == seq + 1 && record.seq_plus_one.load(Relaxed) == before)
            .then(|| Call { seq, signature: bytemuck::cast(words) })
    }

    pub(crate) fn leave(&self) {
        self.has_left.store(1, Release);
    }

    pub(super) fn announce_exit(&self) {
        self.is_exiting.store(1, Release);
    }

    pub(crate) fn state(&self) -> PeerState {
        // The futex is read first, because a rank that leaves says so before the kernel marks it.
        let stopped = self.liveness_futex.load(Acquire) & libc::FUTEX_OWNER_DIED != 0;
        let has_exited = stopped && self.is_exiting.load(Acquire) != 0;
        if has_exited || self.has_left.load(Acquire) != 0 {
            PeerState::Left
        } else if stopped {
            PeerState::Died
        } else {
            PeerState::Alive
        }
    }

    /// Whether the rank is alive, and its process has not begun to exit.
    pub(crate) fn is_staying(&self) -> bool {
        self.state() == PeerState::Alive && self.is_exiting.load(Acquire) == 0
    }

    pub(crate) fn publish_cpus(&self, mask: &CpuMask) {
        self.cpus.iter().zip(mask.0).for_each(|(cell, word)| cell.store(word, Release));
    }

    pub(crate) fn cpus(&self) -> CpuMask {
        CpuMask(self.cpus.each_ref().map(|word| word.load(Acquire)))
    }
}

/// The node's monotonic clock, in milliseconds.
pub(crate) fn node_clock_ms() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1000 + now.tv_nsec as u64 / 1_000_000
}
