//! The fast path for collectives: small blocking calls within a node run without being queued.
//!
//! The queue must be empty. A call that does not finish within its spin budget keeps its state, and
//! joins the queue together with the calls after it.

use iccl_algo::SingleChunk;
use iccl_core::transport::{Transport, credits};
use iccl_core::{Op, OpProgress, Result};

use super::executor::Executor;
use super::plans::PlanId;
use super::{CallState, Collectives, PlanArgs, is_small};
use crate::buffers::Buffers;
use crate::monitor::PeerMonitor;
use crate::transport::shm::ShmTransport;
use crate::wait_policy::{Pause, SpinBudget};

/// How many calls of a group send together. Two such bursts fit a ring.
const BURST: usize = credits::MESSAGES / 2;

/// A call that has begun on the fast path.
pub(super) struct FastPathCall {
    pub state: CallState,
    id: PlanId,
    single_chunk: SingleChunk,
}

impl Collectives {
    /// Returns whether `op` has finished.
    ///
    /// # Safety
    ///
    /// `op` is valid on this rank, and the contract of `Service::start` covers its buffers.
    #[inline(always)]
    pub(crate) unsafe fn try_fast_path(
        &mut self,
        op: &Op,
        transport: &mut ShmTransport,
        monitor: &PeerMonitor,
        spin_budget: &mut SpinBudget<'_>,
    ) -> Result<bool> {
        let Some((id, single_chunk)) = self.find_single_chunk(op)? else { return Ok(false) };
        let mut call = FastPathCall { state: self.assign_seq(op), id, single_chunk };
        monitor.own_status().enter(call.state.call);
        transport.begin_collective();
        // SAFETY: the caller has validated `op` and keeps its buffers valid.
        let is_finished = unsafe { self.finish(op, &mut call, transport, monitor, spin_budget) }?;
        if !is_finished {
            self.fast_path.push_back(call);
        }
        Ok(is_finished)
    }

    /// Returns how many of `ops` have finished. They send in bursts, as queued calls do.
    ///
    /// # Safety
    ///
    /// Each of `ops` is valid on this rank, and the contract of `Service::start` covers its
    /// buffers.
    pub(crate) unsafe fn try_fast_path_group(
        &mut self,
        ops: &[Op],
        transport: &mut ShmTransport,
        monitor: &PeerMonitor,
        spin_budget: &mut SpinBudget<'_>,
    ) -> Result<usize> {
        let mut finished = 0;
        loop {
            // SAFETY: the caller has validated all of `ops` and keeps their buffers valid.
            unsafe { self.begin_burst(&ops[finished..], transport, monitor) }?;
            if self.fast_path.is_empty() {
                return Ok(finished);
            }
            while let Some(mut call) = self.fast_path.pop_front() {
                // SAFETY: the caller has validated all of `ops` and keeps their buffers valid.
                if !unsafe {
                    self.finish(&ops[finished], &mut call, transport, monitor, spin_budget)
                }? {
                    self.fast_path.push_front(call);
                    return Ok(finished);
                }
                finished += 1;
            }
        }
    }

    /// Posts the leading sends of the first few `ops`.
    ///
    /// # Safety
    ///
    /// As for [`Self::try_fast_path_group`].
    #[inline(always)]
    unsafe fn begin_burst(
        &mut self,
        ops: &[Op],
        transport: &mut ShmTransport,
        monitor: &PeerMonitor,
    ) -> Result<()> {
        let (rank, size) = self.plans.rank_and_size();
        self.written.clear();
        transport.cork();
        for op in ops.iter().take(BURST).take_while(|op| op.kind.is_collective() && is_small(op)) {
            // SAFETY: the caller has validated all of `ops` and keeps their buffers valid.
            let buffers = unsafe { Buffers::new(op, rank, size) };
            let Some((id, single_chunk)) =
                self.find_single_chunk(op)?.filter(|_| !buffers.reads_any(&self.written))
            else {
                break;
            };
            self.written.push(buffers.written());
            let mut state = self.assign_seq(op);
            let cached = self.plans.get(id);
            monitor.own_status().enter(state.call);
            let send = |it: &mut Executor<'_, _, _>| it.run_up_to(cached.leading_sends);
            state.resume(
                PlanArgs { plan: &cached.plan, rounds: single_chunk, buffers },
                &mut self.reducer,
                transport,
                monitor,
                send,
            )?;
            self.fast_path.push_back(FastPathCall { state, id, single_chunk });
            if state.cursor.step < cached.end_of_sends {
                break;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn find_single_chunk(&mut self, op: &Op) -> Result<Option<(PlanId, SingleChunk)>> {
        if op.scale.is_some() {
            return Ok(None);
        }
        let id = self.plans.find(op)?;
        let cached = self.plans.get(id);
        Ok(SingleChunk::new(op, &cached.plan, cached.chunk_bytes(op))
            .map(|single_chunk| (id, single_chunk)))
    }

    /// Polls `call` until it finishes or the spin budget runs out, and returns whether it finished.
    ///
    /// # Safety
    ///
    /// As for [`Self::try_fast_path`].
    #[inline(always)]
    unsafe fn finish(
        &mut self,
        op: &Op,
        FastPathCall { state, id, single_chunk }: &mut FastPathCall,
        transport: &mut ShmTransport,
        monitor: &PeerMonitor,
        spin_budget: &mut SpinBudget<'_>,
    ) -> Result<bool> {
        let (rank, size) = self.plans.rank_and_size();
        let seq = state.call.seq;
        // SAFETY: the caller has validated `op` for this rank and keeps its buffers valid.
        let buffers = unsafe { Buffers::new(op, rank, size) };
        let args = PlanArgs { plan: &self.plans.get(*id).plan, rounds: *single_chunk, buffers };
        state.resume(
            args,
            &mut self.reducer,
            transport,
            monitor,
            #[inline(always)]
            |executor| {
                for _ in 0..SpinBudget::max_polls(false) {
                    if executor.advance()? == OpProgress::Finished {
                        monitor.own_status().finish(seq);
                        return Ok(true);
                    }
                    if executor.transports.flush()? {
                        continue;
                    }
                    match spin_budget.pause(executor.cursor.awaited) {
                        Some(Pause::Yield) => executor.transports.prefetch_all(),
                        Some(_) => {}
                        None => break,
                    }
                }
                Ok(false)
            },
        )
    }
}
