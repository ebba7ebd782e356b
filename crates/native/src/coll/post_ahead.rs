//! Looks ahead in a plan, and posts its receives to a transport that uses RDMA.
//!
//! The executor waits at each receive. So a second position runs ahead of it, and tells the
//! transport where the coming chunks belong, which can then read them all at once. It stops at a
//! receive whose memory an earlier step has yet to use. A *position* counts the steps of all ticks.

use std::ops::Range;

use iccl_algo::{BufferKind, ChunkRef, ChunkSchedule, Chunking, Source, Step};
use iccl_core::transport::Header;

use super::executor::Executor;
use crate::transport::EngineTransport;

/// How many steps of each pass the posts may be ahead. These have more chunks than the credits allow
/// in flight.
const MAX_LEAD: usize = 1024;

/// How many steps are posted before each one that is tried, so that the first sends are not delayed.
const STEPS_AT_ONCE: usize = 8;

impl<R: ChunkSchedule, L: EngineTransport> Executor<'_, R, L> {
    /// Posts the receives of the cursor's step, unless that has been done, and of some after it. The
    /// call may take only its first `allowed` steps for now.
    #[inline(never)]
    pub(super) fn post_ahead(&mut self, allowed: usize) {
        if let (0, Some(rdma)) = (self.cursor.posted, self.transports.rdma()) {
            let (input, output) = self.buffers.whole();
            rdma.begin_collective(self.call.seq, input, output);
        }
        let (plan, steps) = (self.plan, self.plan.steps.len());
        let here = self.cursor.tick * steps + self.cursor.step;
        let lead = if allowed < steps { 1 } else { MAX_LEAD * plan.passes };
        let end = (self.rounds.ticks(plan) * steps).min(here + lead);
        // What the cursor has skipped belongs to other passes.
        self.cursor.posted = self.cursor.posted.max(here);
        for _ in 0..STEPS_AT_ONCE {
            let (tick, index) = (self.cursor.posted / steps, self.cursor.posted % steps);
            let index = self.rounds.next_step(plan, tick, index);
            let position = tick * steps + index;
            if position >= end || (index < steps && !self.post(tick, index)) {
                return;
            }
            self.cursor.posted = position + usize::from(index < steps);
        }
    }

    /// Posts the receives of one step, and counts what it copies. Returns `false` if it is too early.
    fn post(&mut self, tick: usize, index: usize) -> bool {
        let (op, (stage, step)) = (self.buffers.op(), &self.plan.steps[index]);
        let Some(round) = self.rounds.round(tick, *stage) else { return true };
        let span = self.rounds.locate(op, self.plan, step.chunk(), round);
        let len = span.bytes.len();
        match step {
            &Step::Recv { ref chunk, from } if self.transports.is_remote(from) => {
                // Scratch memory is not registered, and earlier rounds may still be using it.
                let is_output = span.buffer == BufferKind::Output;
                if is_output && self.is_still_needed(tick, index, round) {
                    return false;
                }
                let into = is_output.then(|| self.buffers.address_mut(&span));
                self.post_recv(from, &self.header(chunk, len), into);
            }
            Step::Reduce { chunk, sources, form } if !self.is_copy(sources) => {
                let header = self.header(chunk, span.count * Chunking::width(op, *form));
                for source in sources {
                    match *source {
                        Source::Peer(peer) if self.transports.is_remote(peer) => {
                            self.post_recv(peer, &header, None);
                        }
                        _ => {}
                    }
                }
            }
            Step::Send { to, .. } if self.transports.is_remote(to[0]) => {}
            Step::Copy { chunk, from }
                if self.addresses(chunk, round) == self.addresses(from, round) => {}
            // The rest are copies: local ones, those through shared memory, and the reduction of a
            // rank's own chunk alone.
            _ => self.transports.rdma().into_iter().for_each(|rdma| rdma.count_copy(len)),
        }
        true
    }

    /// Whether a reduction of `sources` only copies a chunk within this node. A remote peer's must be
    /// posted even if it is the only one, since posts and messages match by their order.
    fn is_copy(&self, sources: &[Source]) -> bool {
        match *sources {
            [Source::Peer(peer)] => !self.transports.is_remote(peer),
            _ => sources.len() == 1,
        }
    }

    fn post_recv(&mut self, peer: usize, header: &Header, into: Option<*mut [u8]>) {
        if let Some(rdma) = self.transports.rdma() {
            // SAFETY: `into` is the step's chunk of the output, which no step uses before this one
            // has received it. The call does not finish before that, and a failing engine cancels
            // its transports.
            unsafe { rdma.post_recv(peer, header, into) };
        }
    }

    /// Whether a step between the cursor and step `index` of `tick` uses the chunk that the latter
    /// writes in `round`. Other rounds use other parts of the caller's buffers.
    fn is_still_needed(&self, tick: usize, index: usize, round: usize) -> bool {
        let (stage, written) = (self.plan.steps[index].0, self.plan.steps[index].1.chunk());
        let is_ahead = |&(index, (earlier, _)): &(usize, &(usize, Step))| {
            (tick.saturating_sub(stage - earlier), index) >= (self.cursor.tick, self.cursor.step)
        };
        let earlier = self.plan.steps[..index].iter().enumerate().rev().take_while(is_ahead);
        earlier
            .map(|(_, (_, step))| step)
            .filter(|step| step.chunk().pass == written.pass)
            .flat_map(|step| step.local_source().into_iter().chain([step.chunk()]))
            .any(|chunk| self.overlap(chunk, written, round))
    }

    /// Whether two chunks, of which one is the caller's, share memory in `round`.
    fn overlap(&self, one: &ChunkRef, other: &ChunkRef, round: usize) -> bool {
        let intersect =
            |a: &Range<usize>, b: &Range<usize>| a.start.max(b.start) < a.end.min(b.end);
        match (one.buffer, other.buffer) {
            (BufferKind::Input, BufferKind::Output) | (BufferKind::Output, BufferKind::Input) => {
                self.buffers.is_in_place()
                    && intersect(&self.addresses(one, round), &self.addresses(other, round))
            }
            _ => one.buffer == other.buffer && intersect(&one.blocks, &other.blocks),
        }
    }

    fn addresses(&self, chunk: &ChunkRef, round: usize) -> Range<usize> {
        self.buffers.addresses(&self.rounds.locate(self.buffers.op(), self.plan, chunk, round))
    }
}
