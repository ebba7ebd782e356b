//! Runs the first few queued collectives at once, so that they share their round trips.
//!
//! Each running call has its own cursor and scratch memory, and takes a step as soon as it can. So a
//! message may *overtake*: it may be sent while an earlier call still has something to send. Its
//! header says so, and a receiver that needs the earlier call's message first sets it aside. Peers
//! therefore need not have grouped their calls, or even have made the later ones.
//!
//! With shared memory as the only transport, a round trip costs less than that copy. There nothing
//! overtakes, and a later call only posts its leading sends, if it is small.
//!
//! # Why it cannot deadlock
//!
//! Take the oldest call that some rank has not finished. It is the first in the queue of every such
//! rank, and all messages of earlier calls have been received. By itself it would finish, since its
//! chunks fit the credits. Later calls take nothing that it needs:
//!
//! - **Buffers.** A call waits only for earlier calls to stop using them.
//! - **The network's credits.** A call begins only if all running calls have sent everything, or if
//!   all that they and it ever send fits the credits of one collective.
//! - **Shared memory.** Overtaking messages stay out of the arenas in which a call waits for room,
//!   and leave half of each ring free. A call that could need more than half is not overtaken.
//! - **Messages.** The first call always sets aside the messages that overtake it.
//! - **Pending sends.** It waits only for its own, and later calls make no zero-copy sends.
//!
//! # Memory
//!
//! The footprints of all running calls but one fit the network's credits, unless there are just two.
//! That bounds their scratch memory, and what a peer may have to set aside.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut, Range};

use iccl_algo::ChunkSchedule;
use iccl_core::transport::{Header, credits};
use iccl_core::{OpProgress, Result};

use super::call_transport::{Wait, is_for};
use super::executor::Executor;
use super::footprint::{Footprint, Outline, sends};
use super::{Collectives, QueuedCall, Stage, is_small};
use crate::batches::Batches;
use crate::memory::pool::Scratch;
use crate::monitor::PeerMonitor;
use crate::status::RECORDS;
use crate::transport::{EngineTransport, Transports};

/// The most calls that run at once over a network. A header counts overtaken calls in one byte.
const MAX_RUNNING: usize = 1 << u8::BITS;

/// How many running calls are in the status table. Its other records keep finished calls, since a
/// mismatch may show only in a later one.
const MAX_PUBLISHED: usize = RECORDS as usize / 2;

#[derive(Default)]
pub(super) struct RunningCalls {
    calls: VecDeque<RunningCall>,
    /// How many of the first calls have nothing left to send.
    sent_all: usize,
    /// How many of the first calls are in the status table.
    published: usize,
    footprint: Footprint,
    /// A finished call's scratch memory, if that was small.
    spare_scratch: Scratch,
}

pub(super) struct RunningCall {
    wait: Wait,
    /// An upper bound, since an empty chunk is not sent.
    sends_left: usize,
    input: Range<usize>,
    output: Range<usize>,
    /// It may read its input, and write its output, once the calls before these sequence numbers
    /// have finished.
    reads_after: u64,
    writes_after: u64,
    pub scratch: Scratch,
}

/// A call may take only its first `steps`, until the calls before `until` have finished.
#[derive(Clone, Copy)]
pub(super) struct Hold {
    steps: usize,
    pub until: u64,
}

impl RunningCall {
    /// What holds the call back while `first_seq` is the oldest that has not finished.
    #[inline]
    pub(super) fn hold(&self, first_seq: u64, outline: &Outline) -> Option<Hold> {
        if first_seq < self.reads_after {
            return Some(Hold { steps: 0, until: self.reads_after });
        }
        (first_seq < self.writes_after)
            .then_some(Hold { steps: outline.steps_before_output, until: self.writes_after })
    }
}

impl<R: ChunkSchedule, L: EngineTransport> Executor<'_, R, L> {
    /// [`Self::advance`], as far as `hold` allows.
    #[inline(always)]
    pub(super) fn advance_to(&mut self, hold: Option<Hold>) -> Result<OpProgress> {
        let Some(Hold { steps, .. }) = hold else { return self.advance() };
        let before = self.cursor.step;
        self.run_up_to(steps)?;
        Ok(if self.cursor.step == before { OpProgress::Blocked } else { OpProgress::Advanced })
    }
}

impl RunningCalls {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.calls.is_empty()
    }

    #[inline]
    fn len(&self) -> usize {
        self.calls.len()
    }

    /// How many calls before the one at `index` the oldest is that has something left to send.
    #[inline]
    pub(super) fn overtaken_by(&self, index: usize) -> u8 {
        index.saturating_sub(self.sent_all) as u8
    }

    /// Records that the call at `index` has `sent` more messages, and what it now waits for.
    #[inline]
    pub(super) fn record(&mut self, index: usize, sent: usize, wait: Wait) {
        let call = &mut self.calls[index];
        call.sends_left = if wait == Wait::Turn { 0 } else { call.sends_left - sent };
        call.wait = wait;
        self.count_sent_all();
    }

    #[inline]
    fn count_sent_all(&mut self) {
        while self.calls.get(self.sent_all).is_some_and(|call| call.sends_left == 0) {
            self.sent_all += 1;
        }
    }

    /// Whether `next` may join the running calls, of which there are some.
    #[inline]
    fn admits(&self, next: &QueuedCall, network_credits: Option<(usize, usize)>) -> bool {
        let have_sent_all = self.sent_all == self.len();
        match (next.stage, network_credits) {
            (Stage::Checking(..) | Stage::Offloaded | Stage::Scaled { .. }, _) => false,
            (Stage::SingleChunk(..), None) => have_sent_all && is_small(next.pending.op()),
            (Stage::Chunking(..), None) => false,
            (_, Some((bytes, _))) if have_sent_all => {
                self.len() == 1 || self.footprint.bytes <= bytes as u64
            }
            (_, Some((bytes, messages))) => {
                let all = self.footprint + next.footprint;
                all.bytes <= bytes as u64 && all.messages <= messages as u64
            }
        }
    }
}

impl Index<usize> for RunningCalls {
    type Output = RunningCall;

    #[inline]
    fn index(&self, index: usize) -> &RunningCall {
        &self.calls[index]
    }
}

impl IndexMut<usize> for RunningCalls {
    #[inline]
    fn index_mut(&mut self, index: usize) -> &mut RunningCall {
        &mut self.calls[index]
    }
}

impl Collectives {
    /// Begins the first queued call that is not running yet.
    #[inline]
    pub(super) fn begin_next(&mut self, transports: &mut Transports, monitor: &PeerMonitor) {
        // Shared memory may let a call wait for all that was sent before this mark, which therefore
        // must not come between the messages of one call.
        if self.running.sent_all == self.running.len() {
            transports.begin_collective();
        }
        self.add_running(transports.network_credits().is_some());
        self.publish(monitor);
    }

    /// Like [`Self::begin_next`], for a call that has begun on the fast path.
    #[inline]
    pub(super) fn adopt_next(&mut self) {
        self.add_running(false);
        self.running.published += 1;
    }

    #[inline]
    fn add_running(&mut self, has_network: bool) {
        let Self { queue, running, plans, .. } = self;
        let QueuedCall { pending, state, stage, footprint, .. } = &mut queue[running.len()];
        let (sends_left, scratch_bytes) = match *stage {
            Stage::SingleChunk(..) if state.cursor.tick > 0 => (0, 0),
            Stage::SingleChunk(id, _) => {
                let cached = plans.get(id);
                let sent = sends(&cached.plan.steps[..state.cursor.step]).count();
                (cached.outline.sends - sent, 0)
            }
            Stage::Chunking(id, chunking) => {
                let cached = plans.get(id);
                let scratch_bytes = chunking.scratch_bytes(pending.op(), &cached.plan);
                (cached.outline.sends * chunking.runs_per_step(), scratch_bytes)
            }
            // No call begins while the library has one. The barrier has no data, and so no scratch.
            Stage::Checking(..) | Stage::Offloaded | Stage::Scaled { .. } => (usize::MAX, 0),
        };
        let mut scratch = Scratch::default();
        if scratch_bytes > 0 {
            std::mem::swap(&mut scratch, &mut running.spare_scratch);
            scratch.grow(scratch_bytes);
        }

        let buffers = pending.buffers(&mut []);
        let (input, output, seq) = (buffers.read_range(), buffers.written(), state.call.seq);
        let after =
            |last: Option<usize>| last.map_or(0, |at| seq - (running.len() - 1 - at) as u64);
        let uses_output =
            |it: &RunningCall| overlap(&it.input, &output) || overlap(&it.output, &output);
        let earlier = || running.calls.iter();
        let reads_after = after(earlier().rposition(|it| overlap(&it.output, &input)));
        let writes_after = if has_network { after(earlier().rposition(uses_output)) } else { seq };
        running.footprint = running.footprint + *footprint;
        running.calls.push_back(RunningCall {
            wait: Wait::Nothing,
            sends_left,
            input,
            output,
            reads_after,
            writes_after,
            scratch,
        });
        running.count_sent_all();
    }

    #[inline]
    fn publish(&mut self, monitor: &PeerMonitor) {
        while self.running.published < self.running.len().min(MAX_PUBLISHED) {
            monitor.own_status().enter(self.queue[self.running.published].state.call);
            self.running.published += 1;
        }
    }

    /// Removes the first call, which has finished.
    #[inline]
    pub(super) fn finish_first(
        &mut self,
        batches: &mut Batches,
        monitor: &PeerMonitor,
    ) -> Result<()> {
        let Self { queue, running, inbox, .. } = self;
        let Some(&QueuedCall { batch, state, footprint, .. }) = queue.front() else {
            return Ok(());
        };
        let (seq, signature) = (state.call.seq, state.call.signature);
        if let Some((peer, found)) = inbox.any_up_to(seq) {
            let expected = Header { seq, signature, imm: state.history, len: 0 };
            return Err(monitor.mismatch(peer, expected, found.overtaking(0)));
        }
        queue.pop_front();
        if let Some(RunningCall { mut scratch, .. }) = running.calls.pop_front() {
            scratch.release();
            if !scratch.0.is_empty() {
                running.spare_scratch = scratch;
            }
        }
        running.sent_all -= 1;
        running.published -= 1;
        running.footprint = running.footprint - footprint;
        monitor.own_status().finish(seq);
        batches.finish_one(batch);
        self.publish(monitor);
        Ok(())
    }

    /// Advances the calls behind the first, and begins more. Returns whether any made progress.
    pub(super) fn advance_later(
        &mut self,
        transports: &mut Transports,
        monitor: &PeerMonitor,
    ) -> Result<bool> {
        if self.running.is_empty() {
            return Ok(false);
        }
        let network_credits = transports.network_credits();
        // Without a network, a later call has nothing to do once it has sent.
        let (start, max_running) = match network_credits {
            Some(_) => (1, MAX_RUNNING),
            None => (self.running.sent_all.max(1), credits::MESSAGES),
        };
        let first_seq = self.queue[0].state.call.seq;
        let mut has_progressed = false;
        let mut full_lane = None;
        for index in start..self.running.len() {
            let is_ready = match self.running[index].wait {
                Wait::Nothing => true,
                Wait::Message(_) => {
                    self.clear_way(index, transports, monitor, &mut has_progressed)?
                }
                Wait::Room(peer) => full_lane != Some(peer),
                Wait::Buffers(until) => first_seq >= until,
                Wait::Turn => false,
            };
            if is_ready {
                has_progressed |= self.resume(index, transports, monitor)? != OpProgress::Blocked;
                if let Wait::Room(peer) = self.running[index].wait {
                    full_lane = Some(peer);
                }
            }
        }
        // Beginning calls only when half the places are free batches their sends.
        if self.running.len() <= max_running / 2 {
            while let Some(next) = self.queue.get(self.running.len())
                && self.running.len() < max_running
                && self.running.admits(next, network_credits)
            {
                self.begin_next(transports, monitor);
                self.resume(self.running.len() - 1, transports, monitor)?;
                has_progressed = true;
            }
        }
        Ok(has_progressed)
    }

    /// If the call at `index` waits for a message, removes those that are in front of it on the
    /// lane. Returns whether its own is now the next.
    #[inline]
    pub(super) fn clear_way(
        &mut self,
        index: usize,
        transports: &mut Transports,
        monitor: &PeerMonitor,
        has_progressed: &mut bool,
    ) -> Result<bool> {
        let Wait::Message(peer) = self.running[index].wait else { return Ok(false) };
        while let Some(header) = self.inbox.peek_lane(transports, peer)? {
            if self.is_for(&header, index) {
                return Ok(true);
            }
            if !self.remove_message(peer, &header, index, transports, monitor)? {
                self.inbox.exhaust(peer);
                break;
            }
            *has_progressed = true;
        }
        Ok(false)
    }

    #[inline]
    fn is_for(&self, header: &Header, index: usize) -> bool {
        let state = &self.queue[index].state;
        is_for(header, state.call.seq, state.history, index == 0)
    }

    /// Lets another call take the next message from `peer`, or else sets it aside, for the sake of
    /// the call at `waiter`. Returns whether that made progress.
    #[inline(never)]
    fn remove_message(
        &mut self,
        peer: usize,
        header: &Header,
        waiter: usize,
        transports: &mut Transports,
        monitor: &PeerMonitor,
    ) -> Result<bool> {
        let first_seq = self.queue[0].state.call.seq;
        let owner = header.collective().checked_sub(first_seq).map(|index| index as usize);
        let owner = owner.filter(|&index| index < self.running.len());
        // An owner that waits for this message may have received a part of it already.
        if let Some(owner) = owner.filter(|&owner| self.is_for(header, owner))
            && let wait = self.running[owner].wait
            && (wait == Wait::Nothing || wait == Wait::Message(peer))
        {
            // An earlier call has had its turn in this poll.
            return Ok(owner > waiter
                && (self.resume(owner, transports, monitor)? != OpProgress::Blocked
                    || self.running[owner].wait != wait));
        }
        // An earlier call will take its message anyway, so a large call's is not worth a copy.
        let is_worthwhile = |owner: usize| {
            let limit = transports.network_credits().map_or(0, |(bytes, _)| bytes);
            owner < waiter && self.queue[owner].stage.has_one_round() && self.inbox.bytes() < limit
        };
        let is_due =
            header.overtakes(first_seq + waiter as u64) || owner.is_some_and(is_worthwhile);
        Ok(is_due && self.inbox.set_aside(transports, peer, header)?)
    }
}

impl Stage {
    fn has_one_round(self) -> bool {
        match self {
            Self::SingleChunk(..) => true,
            Self::Chunking(_, chunking) => chunking.rounds() == 1,
            Self::Checking(..) | Self::Offloaded | Self::Scaled { .. } => false,
        }
    }
}

#[inline]
fn overlap(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.start.max(other.start) < one.end.min(other.end)
}
