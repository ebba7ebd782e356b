//! Collectives. They are queued, and finish in the order in which they were started.
//!
//! `plans` caches the plan for each kind, algorithm and root, `executor` runs a plan, and
//! `fast_path` bypasses the queue for small blocking calls. `overlap` runs the first few queued calls
//! at once, as far as their `footprint`s allow. Each reaches the transports through a
//! `call_transport`, and the `inbox` holds the messages that are in another call's way. `scaled`
//! turns a scaled sum into plain ones.

mod call_transport;
mod executor;
mod fast_path;
mod footprint;
mod inbox;
mod overlap;
mod plans;
mod post_ahead;
mod scaled;

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use iccl_algo::{ChunkSchedule, Chunking, SingleChunk};
use iccl_core::transport::{Transport, credits};
use iccl_core::{
    CallTimeout, CollOffload, ErrorDetail, Op, OpKind, OpProgress, Result, Settings, Signature,
};
use iccl_reduce::Kernels;

use self::call_transport::{CallTransport, Wait};
use self::executor::{Cursor, Executor};
use self::fast_path::FastPathCall;
use self::footprint::Footprint;
use self::inbox::Inbox;
use self::overlap::RunningCalls;
pub(crate) use self::plans::PlanCache;
use self::plans::PlanId;
use self::scaled::Scaler;
use crate::batches::{BatchId, Batches};
use crate::buffers::{Buffers, PendingOp, Reducer};
use crate::monitor::PeerMonitor;
use crate::status::Call;
use crate::timers::StallTimer;
use crate::transport::Transports;
use crate::workers::Workers;

/// With shared memory as the only transport, the largest block that is sent before the calls ahead
/// of it have finished.
pub(crate) const MAX_SEND_AHEAD_BYTES: usize = 2 << 10;

pub(crate) struct Collectives {
    queue: VecDeque<QueuedCall>,
    /// More state for the first few calls of the queue, which have begun.
    running: RunningCalls,
    inbox: Inbox,
    /// The output ranges of a burst on the fast path. A later call that reads one is not sent ahead.
    written: Vec<Range<usize>>,
    /// The calls that began on the fast path, and have neither finished nor joined the queue.
    fast_path: VecDeque<FastPathCall>,
    stall: StallTimer,
    next_seq: u64,
    /// A digest of every call so far. It travels with the data, so that a mismatch in which both
    /// ranks only sent is caught by their next exchange.
    history: u32,
    plans: PlanCache,
    reducer: Reducer,
    non_temporal_bytes: usize,
    workers: Workers,
    offload: Option<Box<dyn CollOffload>>,
    /// A barrier that runs ahead of each offloaded call, with that call's signature. MPI does not
    /// compare calls, and may abort the process if they differ, so it must never be given such
    /// calls.
    barrier: PendingOp,
    scaler: Scaler,
}

/// What runs the collectives of a batch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Runner {
    Plans,
    /// The library that has been installed with [`Collectives::set_offload`].
    Offload,
}

impl Runner {
    /// Barriers and scans stay with our plans, so that a library need not have them.
    #[inline]
    pub(crate) fn offloads(self, op: &Op) -> bool {
        let kind = op.kind;
        self == Self::Offload && kind.is_collective() && kind != OpKind::Barrier && !kind.is_scan()
    }
}

/// The collective at the head of the queue, as the watchdog sees it. Only this one has a deadline.
pub(crate) struct OldestCollective<'a> {
    pub call: Call,
    /// The rank that it last had to wait for.
    pub awaited: Option<usize>,
    pub timeout: Option<&'a CallTimeout>,
    pub stall: &'a mut StallTimer,
}

struct QueuedCall {
    pending: PendingOp,
    batch: BatchId,
    state: CallState,
    stage: Stage,
    footprint: Footprint,
}

/// A call's sequence number and how far it has come.
#[derive(Clone, Copy)]
struct CallState {
    call: Call,
    history: u32,
    cursor: Cursor,
}

#[derive(Clone, Copy)]
enum Stage {
    SingleChunk(PlanId, SingleChunk),
    Chunking(PlanId, Chunking),
    /// Running the barrier that compares an offloaded call across ranks.
    Checking(PlanId, Chunking),
    Offloaded,
    /// A scaled sum, which waits behind each of its rounds in turn.
    Scaled {
        runner: Runner,
        next_round: usize,
    },
}

impl Collectives {
    pub(crate) fn new(
        plans: PlanCache,
        kernels: Kernels,
        settings: &Settings,
        non_temporal_bytes: usize,
        workers: Workers,
    ) -> Self {
        Self {
            queue: VecDeque::new(),
            running: RunningCalls::default(),
            inbox: Inbox::new(plans.rank_and_size().1),
            fast_path: VecDeque::new(),
            written: Vec::new(),
            stall: StallTimer::default(),
            next_seq: settings.first_call,
            history: 0,
            reducer: Reducer::new(kernels, plans.rank_and_size().1),
            plans,
            non_temporal_bytes,
            workers,
            offload: None,
            // SAFETY: a barrier has no buffers.
            barrier: unsafe { PendingOp::new(&Op::barrier(), 0, 1) },
            scaler: Scaler::new(kernels),
        }
    }

    pub(crate) fn set_offload(&mut self, offload: Box<dyn CollOffload>) {
        self.offload = Some(offload);
    }

    #[inline(always)]
    fn assign_seq(&mut self, op: &Op) -> CallState {
        let call = Call { seq: self.next_seq, signature: Signature::of(op) };
        let history = self.history;
        self.next_seq = call.seq + 1;
        self.history = call.signature.extend(history);
        CallState { call, history, cursor: Cursor::default() }
    }

    /// Queues a collective. Calls that began on the fast path must be pushed first.
    #[inline]
    pub(crate) fn push(
        &mut self,
        pending: PendingOp,
        batch: BatchId,
        runner: Runner,
        transports: &Transports,
    ) -> Result<()> {
        if pending.op().scale.is_some() {
            self.push_scaled(pending, batch, runner);
            return Ok(());
        }
        let state = self.fast_path.pop_front().map(|call| call.state);
        let has_begun = state.is_some();
        let state = state.unwrap_or_else(|| self.assign_seq(pending.op()));
        let call = self.plan_call(pending, batch, state, runner, transports)?;
        self.queue.push_back(call);
        if has_begun {
            self.adopt_next();
        }
        Ok(())
    }

    #[inline(always)]
    fn plan_call(
        &mut self,
        pending: PendingOp,
        batch: BatchId,
        state: CallState,
        runner: Runner,
        transports: &Transports,
    ) -> Result<QueuedCall> {
        let is_offloaded = runner.offloads(pending.op());
        let op = if is_offloaded { self.barrier.op() } else { pending.op() };
        let id = self.plans.find(op)?;
        let plan = &self.plans.get(id).plan;
        let chunk_bytes = self.plans.get(id).chunk_bytes(op);
        let stage = match SingleChunk::new(op, plan, chunk_bytes) {
            _ if is_offloaded => Stage::Checking(id, Chunking::new(op, plan, chunk_bytes)),
            Some(single_chunk) => Stage::SingleChunk(id, single_chunk),
            None => Stage::Chunking(id, Chunking::new(op, plan, chunk_bytes)),
        };
        let footprint = Footprint::of(op, stage, &self.plans, transports);
        Ok(QueuedCall { pending, batch, state, stage, footprint })
    }

    /// Does a bounded amount of work, and returns whether it made progress.
    #[inline]
    pub(crate) fn advance(
        &mut self,
        transports: &mut Transports,
        batches: &mut Batches,
        monitor: &PeerMonitor,
    ) -> Result<bool> {
        if self.queue.is_empty() {
            return Ok(false);
        }
        self.inbox.begin_poll();
        let mut has_progressed = false;
        for _ in 0..credits::MESSAGES {
            if self.running.is_empty() {
                if let Stage::Scaled { runner, next_round } = self.queue[0].stage
                    && self.advance_scaled(runner, next_round, transports, batches)?
                {
                    return Ok(true);
                }
                self.begin_next(transports, monitor);
            }
            let mut progress = self.resume(0, transports, monitor)?;
            if progress == OpProgress::Blocked
                && self.clear_way(0, transports, monitor, &mut has_progressed)?
            {
                progress = self.resume(0, transports, monitor)?;
            }
            if progress != OpProgress::Blocked {
                has_progressed = true;
                self.stall = StallTimer::default();
            }
            if progress != OpProgress::Finished {
                break;
            }
            self.finish_first(batches, monitor)?;
            if self.queue.is_empty() {
                return Ok(true);
            }
        }
        if self.queue.len() > 1 {
            has_progressed |= self.advance_later(transports, monitor)?;
        }
        Ok(has_progressed)
    }

    /// Continues the running call at `index` in the queue. Only the first call waits for its
    /// pending sends before it reports that it has finished.
    fn resume(
        &mut self,
        index: usize,
        transports: &mut Transports,
        monitor: &PeerMonitor,
    ) -> Result<OpProgress> {
        let is_alone = self.queue.len() == 1;
        let Self { queue, running, inbox, plans, reducer, .. } = self;
        let QueuedCall { pending, state, stage, .. } = &mut queue[index];
        let (CallState { call, history, .. }, overtaken) = (*state, running.overtaken_by(index));
        let first_seq = call.seq - index as u64;
        let running_call = &mut running[index];
        let hold = |id| running_call.hold(first_seq, &plans.get(id).outline);
        let hold = match *stage {
            Stage::SingleChunk(id, _) | Stage::Chunking(id, _) if index > 0 => hold(id),
            _ => None,
        };
        let scratch = &mut running_call.scratch.0;
        let mut transport = CallTransport {
            transports,
            inbox,
            seq: call.seq,
            history,
            is_first: index == 0,
            is_alone,
            overtaken,
            sent: 0,
            wait: Wait::Nothing,
        };
        let progress = match (*stage, &mut self.offload) {
            (Stage::SingleChunk(id, single_chunk), ..) => {
                let args = PlanArgs {
                    plan: &plans.get(id).plan,
                    rounds: single_chunk,
                    buffers: pending.buffers(&mut []),
                };
                state.resume(args, reducer, &mut transport, monitor, |it| it.advance_to(hold))?
            }
            (Stage::Chunking(id, chunking), ..) => {
                let is_large = pending.output_len() >= self.non_temporal_bytes;
                let cached = plans.get(id);
                let buffers = pending.buffers(scratch).shared_among(&self.workers);
                // An in-place call has just read each line into the cache anyway.
                let non_temporal = is_large && !buffers.is_in_place();
                state.resume(
                    PlanArgs { plan: &cached.plan, rounds: chunking, buffers },
                    reducer,
                    &mut transport,
                    monitor,
                    |executor| {
                        executor.non_temporal_steps =
                            if non_temporal { &cached.final_steps } else { &[] };
                        executor.advance_to(hold)
                    },
                )?
            }
            (Stage::Checking(id, chunking), _) => {
                let args = PlanArgs {
                    plan: &plans.get(id).plan,
                    rounds: chunking,
                    buffers: self.barrier.buffers(scratch),
                };
                match state.resume(args, reducer, &mut transport, monitor, Executor::advance)? {
                    OpProgress::Finished => {
                        *stage = Stage::Offloaded;
                        OpProgress::Advanced
                    }
                    progress => progress,
                }
            }
            // SAFETY: a `PendingOp`'s buffers are valid while it exists, and it stays at the head
            // of the queue until the offload has finished it.
            (Stage::Offloaded, Some(offload)) => unsafe { offload.advance(pending.op()) }?,
            (Stage::Offloaded, None) | (Stage::Scaled { .. }, _) => {
                return Err(ErrorDetail::Internal("nothing can run the call".into()).into());
            }
        };
        let wait = match (transport.wait, hold) {
            _ if progress == OpProgress::Finished => Wait::Turn,
            (Wait::Nothing, Some(hold)) => Wait::Buffers(hold.until),
            (wait, _) => wait,
        };
        running.record(index, transport.sent, wait);
        Ok(progress)
    }

    pub(crate) fn oldest(&mut self) -> Option<OldestCollective<'_>> {
        let first = self.queue.front().filter(|_| !self.running.is_empty());
        let QueuedCall { state, pending, .. } = first?;
        Some(OldestCollective {
            call: state.call,
            awaited: state.cursor.awaited,
            timeout: pending.op().timeout.as_ref(),
            stall: &mut self.stall,
        })
    }

    /// How long the rank may sleep, if an offloaded call is running.
    pub(crate) fn before_sleep(&mut self) -> Option<Duration> {
        self.queue.front().filter(|call| matches!(call.stage, Stage::Offloaded))?;
        Some(self.offload.as_mut()?.before_sleep())
    }

    /// Forgets every call, so that no buffer is touched again.
    pub(crate) fn clear(&mut self) {
        self.queue.clear();
        self.fast_path.clear();
        self.running = RunningCalls::default();
        self.inbox.clear();
        self.scaler.clear();
    }
}

#[inline(always)]
fn is_small(op: &Op) -> bool {
    op.count * op.dtype.size() <= MAX_SEND_AHEAD_BYTES
}

/// A plan, with the chunk schedule and the buffers that it runs on.
struct PlanArgs<'a, R> {
    plan: &'a iccl_algo::Plan,
    rounds: R,
    buffers: Buffers<'a>,
}

impl CallState {
    /// Runs `work` on an executor that continues this call from where it stopped.
    #[inline(always)]
    fn resume<'a, R: ChunkSchedule, L: Transport, T>(
        &mut self,
        PlanArgs { plan, rounds, buffers }: PlanArgs<'a, R>,
        reducer: &'a mut Reducer,
        transports: &'a mut L,
        monitor: &'a PeerMonitor,
        work: impl FnOnce(&mut Executor<'a, R, L>) -> T,
    ) -> T {
        let Self { call, history, cursor } = *self;
        let mut executor = Executor {
            call,
            history,
            plan,
            rounds,
            non_temporal_steps: &[],
            cursor,
            buffers,
            reducer,
            transports,
            monitor,
        };
        let outcome = work(&mut executor);
        self.cursor = executor.cursor;
        outcome
    }
}
