//! The executor, which runs one collective's plan as far as the transports allow without blocking.

use iccl_algo::{BufferKind, ChunkRef, ChunkSchedule, Chunking, Plan, Source, Step};
use iccl_core::transport::{Header, Lane::Collective as LANE};
use iccl_core::{OpProgress, Result};

use crate::buffers::{Buffers, Operand, Reducer};
use crate::monitor::PeerMonitor;
use crate::status::Call;
use crate::transport::EngineTransport;

/// The position that the executor has reached in a plan.
#[derive(Clone, Copy, Default)]
pub(super) struct Cursor {
    pub tick: usize,
    pub step: usize,
    /// How many sources of the current reduction have arrived.
    arrived: usize,
    /// How many rounds of the plan's deferred copy are done.
    deferred_rounds: usize,
    /// For how many steps of all ticks the receives have been posted to an RDMA transport.
    pub posted: usize,
    /// The rank that the call last had to wait for.
    pub awaited: Option<usize>,
}

/// Everything that the steps of one collective need. It is generic over the chunk schedule and the
/// transport, so that the fast path gets a copy for a single chunk over shared memory.
pub(super) struct Executor<'a, R, L> {
    pub call: Call,
    pub history: u32,
    pub plan: &'a Plan,
    pub rounds: R,
    /// Whether each step writes with non-temporal stores. It is empty if none does.
    pub non_temporal_steps: &'a [bool],
    pub cursor: Cursor,
    pub buffers: Buffers<'a>,
    pub reducer: &'a mut Reducer,
    pub transports: &'a mut L,
    pub monitor: &'a PeerMonitor,
}

impl<R: ChunkSchedule, L: EngineTransport> Executor<'_, R, L> {
    /// Runs at most one stride, so that messages and other threads get their turn.
    #[inline(always)]
    pub(super) fn advance(&mut self) -> Result<OpProgress> {
        let ticks = self.rounds.ticks(self.plan);
        let before = (self.cursor.tick, self.cursor.step);
        let last = ticks.min(self.cursor.tick + self.rounds.stride());
        while self.cursor.tick < last && self.run_up_to(self.plan.steps.len())? {
            self.cursor.tick += 1;
            self.cursor.step = 0;
        }
        if self.cursor.tick == ticks {
            self.cursor.awaited = self.transports.pending_peer(LANE, None);
            if self.cursor.awaited.is_none() && self.deferred_round().is_none() {
                if let Some(rdma) = self.transports.rdma() {
                    rdma.end_collective(self.call.seq);
                }
                return Ok(OpProgress::Finished);
            }
        }
        if (self.cursor.tick, self.cursor.step) != before {
            return Ok(OpProgress::Advanced);
        }
        let Some((index, round)) = self.deferred_round() else { return Ok(OpProgress::Blocked) };
        self.cursor.deferred_rounds += 1;
        self.step(index, round).map(|_| OpProgress::Advanced)
    }

    /// The index of the copy that is deferred until the collective would otherwise wait. With a
    /// single round, nothing is deferred.
    #[inline(always)]
    fn deferred_copy(&self) -> Option<usize> {
        self.plan.deferred_copy.filter(|_| self.rounds.ticks(self.plan) > 1)
    }

    /// The deferred copy's index and its next round, if any is left.
    #[inline(always)]
    fn deferred_round(&self) -> Option<(usize, usize)> {
        Some((self.deferred_copy()?, self.rounds.round(self.cursor.deferred_rounds, 0)?))
    }

    /// Returns whether the first `steps` of the current tick are done.
    #[inline(always)]
    pub(super) fn run_up_to(&mut self, steps: usize) -> Result<bool> {
        self.cursor.step = self.rounds.next_step(self.plan, self.cursor.tick, self.cursor.step);
        while let Some((stage, _)) = self.plan.steps[..steps].get(self.cursor.step) {
            if self.transports.rdma().is_some() {
                self.post_ahead(steps);
            }
            if let Some(round) = self.rounds.round(self.cursor.tick, *stage)
                && self.deferred_copy() != Some(self.cursor.step)
                && !self.step(self.cursor.step, round)?
            {
                return Ok(false);
            }
            self.cursor.step =
                self.rounds.next_step(self.plan, self.cursor.tick, self.cursor.step + 1);
        }
        Ok(true)
    }

    /// Returns `false` if the step has to be tried again.
    #[inline(always)]
    fn step(&mut self, index: usize, round: usize) -> Result<bool> {
        let op = self.buffers.op();
        let Self { rounds, plan, .. } = &*self;
        let (rounds, plan, (_, step)) = (*rounds, *plan, &plan.steps[index]);
        let locate = |chunk| rounds.locate(op, plan, chunk, round);
        let span = locate(step.chunk());
        if span.count == 0 && round > 0 {
            return Ok(true);
        }
        if let Some(non_temporal) = self.non_temporal_steps.get(index) {
            self.buffers.non_temporal = *non_temporal;
        }
        match step {
            Step::Send { chunk, to } => {
                let header = self.header(chunk, span.bytes.len());
                let is_fresh = span.buffer != BufferKind::Input;
                let is_zcopy = self.keeps(span.buffer)
                    && self.transports.prefers_zcopy(op, to[0], span.bytes.len(), is_fresh);
                let payload = self.buffers.read(span.buffer, span.bytes);
                let workers = self.buffers.workers;
                // SAFETY: for a zero-copy send, `keeps` says that the plan does not overwrite the
                // payload, the collective does not finish while a send is pending, and a failing
                // engine cancels all zero-copy sends.
                let is_sent = unsafe {
                    self.transports.send_with(LANE, to, &header, payload, is_zcopy, workers)
                }?;
                self.cursor.awaited =
                    Some(if is_sent { to[0] } else { self.transports.blocking_peer(to[0]) });
                Ok(is_sent)
            }
            &Step::Recv { ref chunk, from } => Ok(self
                .has_arrived(from, &self.header(chunk, span.bytes.len()))?
                && self.buffers.receive(&span, self.transports, LANE, from)?),
            Step::Copy { from, .. } => {
                self.buffers.copy(&span, &locate(from));
                Ok(true)
            }
            Step::Reduce { chunk, sources, form } => {
                if !self
                    .gather(sources, &self.header(chunk, span.count * Chunking::width(op, *form)))?
                {
                    return Ok(false);
                }
                let transports = &*self.transports;
                let operand = |source: &Source| match source {
                    Source::Local(chunk) => Operand::Local(rounds.locate(op, plan, chunk, round)),
                    &Source::Peer(peer) => match transports.zcopy_payload(LANE, peer) {
                        Some(payload) => Operand::Zcopy(payload),
                        None => Operand::Message(transports.payload(LANE, peer)),
                    },
                };
                self.buffers.reduce(&span, sources, *form, operand, self.reducer);
                for source in sources {
                    if let Source::Peer(peer) = *source {
                        self.transports.release(LANE, peer)?;
                    }
                }
                Ok(true)
            }
        }
    }

    /// Whether data sent from `buffer` stays unchanged until its receivers have read it.
    #[inline]
    fn keeps(&self, buffer: BufferKind) -> bool {
        match buffer {
            BufferKind::Input => self.plan.keeps_what_it_sends || !self.buffers.is_in_place(),
            BufferKind::Output => self.plan.keeps_what_it_sends,
            _ => false,
        }
    }

    /// Returns whether the messages from all peers among `sources` have arrived.
    #[inline(always)]
    fn gather(&mut self, sources: &[Source], header: &Header) -> Result<bool> {
        while let Some(source) = sources.get(self.cursor.arrived) {
            if let Source::Peer(peer) = *source
                && !(self.has_arrived(peer, header)? && self.transports.fetch(LANE, peer)?)
            {
                return Ok(false);
            }
            self.cursor.arrived += 1;
        }
        self.cursor.arrived = 0;
        Ok(true)
    }

    /// The header of a message with `len` bytes of `chunk`. Sender and receiver compute the same.
    #[inline(always)]
    pub(super) fn header(&self, chunk: &ChunkRef, len: usize) -> Header {
        let op = self.buffers.op();
        let Call { seq, mut signature } = self.call;
        if op.vector && signature.has_pairwise_counts() {
            signature = signature.with_count(Chunking::whole_block(op, chunk).len());
        }
        Header { seq, signature, imm: self.history, len: len as u32 }
    }

    /// Returns whether `peer`'s next message has arrived. It is an error if its header is not
    /// `expected`.
    #[inline(always)]
    fn has_arrived(&mut self, peer: usize, expected: &Header) -> Result<bool> {
        self.cursor.awaited = Some(peer);
        match self.transports.peek(LANE, peer)? {
            Some(found) if found != *expected => Err(self.monitor.mismatch(peer, *expected, found)),
            found => Ok(found.is_some()),
        }
    }
}
