//! Runs a scaled sum as a series of plain sums, with either our plans or another library's
//! collectives.
//!
//! The call itself never runs. While it is first in the queue, it puts one round at a time in front
//! of itself. A round is an ordinary call with a sequence number of its own, but has the signature
//! of the scaled sum. No call begins ahead of an earlier one, so nothing overlaps with the rounds.

use iccl_core::{Conversion, ErrorDetail, Op, ReduceOp, Result, ScaleSource, ScaledRounds};
use iccl_reduce::{Form, Kernels};

use super::footprint::Footprint;
use super::{Collectives, QueuedCall, Runner, Stage};
use crate::batches::{BatchId, Batches};
use crate::buffers::PendingOp;
use crate::memory::pool::Scratch;
use crate::transport::Transports;

/// The most scratch memory that a scaled sum uses.
const SCRATCH_BYTES: usize = 4 << 20;

/// What the scaled sum at the head of the queue works with.
pub(super) struct Scaler {
    kernels: Kernels,
    scratch: Scratch,
    /// The last step of the round in flight.
    rounding: Option<Conversion>,
}

// SAFETY: the addresses are in the scratch memory and in the output of a `PendingOp`, which any
// thread that holds the engine may use.
unsafe impl Send for Scaler {}

impl Scaler {
    pub(super) fn new(kernels: Kernels) -> Self {
        Self { kernels, scratch: Scratch::default(), rounding: None }
    }

    /// Forgets the round in flight.
    pub(super) fn clear(&mut self) {
        *self = Self::new(self.kernels);
    }

    /// Computes the products of round `number` of the call, and returns their sum.
    fn begin_round(
        &mut self,
        call: &PendingOp,
        rounds: ScaledRounds,
        number: usize,
        rank: usize,
    ) -> Result<Op> {
        let op = call.op();
        self.scratch.grow(rounds.scratch_len);
        let round = rounds.round(op, rank, number, self.scratch.0.as_mut_ptr())?;
        for products in round.products {
            let Some((ScaleSource::Value(value), dtype)) =
                op.scale.map(|scale| (scale.source(), scale.dtype()))
            else {
                return Err(ErrorDetail::Internal("a scale is not on the host".into()).into());
            };
            // SAFETY: a `PendingOp`'s input is readable while it exists, and the scratch memory has
            // the length that the rounds need.
            unsafe { self.kernels.scale(products, op.dtype, (value, dtype)) };
        }
        self.rounding = round.rounding;
        Ok(round.sum)
    }

    /// Writes the results of the call's round that has just finished, if there is one.
    fn end_round(&mut self, call: &PendingOp) {
        let Some(Conversion { from, to, count }) = self.rounding.take() else { return };
        let kernel = self.kernels.get(call.op().dtype, ReduceOp::Sum, Form::Partial, Form::Element);
        // SAFETY: the round has left its sums in the scratch memory, and a `PendingOp`'s output is
        // writable while it exists.
        unsafe { kernel.run(to, &[from], count, 1) };
    }
}

impl Collectives {
    /// Queues a scaled sum, and reserves the sequence numbers of its rounds.
    #[cold]
    pub(super) fn push_scaled(&mut self, pending: PendingOp, batch: BatchId, runner: Runner) {
        let state = self.assign_seq(pending.op());
        for _ in 1..self.scaled_rounds(pending.op()).count {
            self.assign_seq(pending.op());
        }
        let (stage, footprint) = (Stage::Scaled { runner, next_round: 0 }, Footprint::default());
        self.queue.push_back(QueuedCall { pending, batch, state, stage, footprint });
    }

    /// Continues the scaled sum at the head of the queue, while no call is running. Returns whether
    /// it has finished. Otherwise its next round is now at the head.
    #[cold]
    pub(super) fn advance_scaled(
        &mut self,
        runner: Runner,
        number: usize,
        transports: &Transports,
        batches: &mut Batches,
    ) -> Result<bool> {
        let rounds = self.scaled_rounds(self.queue[0].pending.op());
        let (rank, size) = self.plans.rank_and_size();
        let call = &mut self.queue[0];
        let (batch, state) = (call.batch, call.state);
        self.scaler.end_round(&call.pending);
        if number == rounds.count {
            self.scaler.scratch.release();
            self.queue.pop_front();
            batches.finish_one(batch);
            return Ok(true);
        }
        let sum = self.scaler.begin_round(&call.pending, rounds, number, rank)?;
        call.stage = Stage::Scaled { runner, next_round: number + 1 };
        call.state.call.seq += 1;
        call.state.history = state.call.signature.extend(state.history);
        // SAFETY: the sum's buffers are the scratch memory and a part of the call's output. Both
        // stay as they are until the round has left the queue, since the call is behind it.
        let pending = unsafe { PendingOp::new(&sum, rank, size) };
        let round = self.plan_call(pending, batch, state, runner, transports)?;
        batches.add_one(batch);
        self.queue.push_front(round);
        Ok(false)
    }

    fn scaled_rounds(&self, op: &Op) -> ScaledRounds {
        ScaledRounds::new(op, self.plans.rank_and_size().1, SCRATCH_BYTES)
    }
}
