//! How a call's buffers are divided into rounds of chunks, and where each chunk lies.

use std::ops::{Range, RangeInclusive};

use iccl_core::transport::credits;
use iccl_core::{Op, ReduceOp};
use iccl_reduce::{Form, MAX_PARTIAL_SIZE, partial_size};

use crate::{BufferKind, ChunkRef, Plan, ScratchUsage, Step};

/// The largest chunk between nodes, where each message costs a system call or the like.
pub const NETWORK_CHUNK_BYTES: usize = 256 << 10;

/// The largest chunk in shared memory, where each core has `cache` bytes to itself. Such a chunk is
/// still in that cache when it is read, yet large enough to hide the cost of signalling.
pub fn local_chunk_bytes(cache: usize) -> usize {
    (cache.next_power_of_two() / 4).clamp(32 << 10, NETWORK_CHUNK_BYTES)
}

/// The bounds of [`one_way_chunk_bytes`].
pub const ONE_WAY_CHUNK_BYTES: RangeInclusive<usize> = 16 << 10..=128 << 10;

/// The best chunk size for `bytes` that flow one way through shared memory.
///
/// The reader waits while the first chunk is written, and each chunk costs about as much as copying
/// 8 KiB. The sum of the two is smallest at the geometric mean of `bytes` and 8 KiB.
#[inline]
pub fn one_way_chunk_bytes(bytes: usize) -> usize {
    let mean: usize = 1 << (bytes | 1).ilog2().midpoint((8_u32 << 10).ilog2());
    mean.clamp(*ONE_WAY_CHUNK_BYTES.start(), *ONE_WAY_CHUNK_BYTES.end())
}

/// The number of elements in the largest of `op`'s blocks.
#[inline]
pub(crate) fn largest_block(op: &Op) -> usize {
    if !op.vector {
        return op.count;
    }
    let blocks = op.input.blocks.iter().chain(&op.output.blocks);
    blocks.flat_map(|blocks| blocks.ranges()).map(Range::len).fold(op.count, usize::max)
}

/// Slices start at multiples of this many elements, so that most start on a cache line.
const SLICE_ALIGN: usize = 16;

/// The division of one call into rounds. All ranks have the same chunk size, but in a vector
/// collective their numbers of rounds may differ.
///
/// `iccl_compose::Rounds` cuts calls for other libraries and for staging, where a round is a whole
/// collective with packed buffers. This one serves plans, so it also locates slices and scratch
/// memory, and follows the transport's credits.
#[derive(Clone, Copy, Debug)]
pub struct Chunking {
    /// The most elements that one round takes from one block.
    chunk: usize,
    /// The number of elements in the largest block.
    largest_block: usize,
    /// At least 1: an empty call still exchanges its signature.
    rounds: usize,
    /// See [`Plan::passes`].
    passes: usize,
    /// See [`ChunkSchedule::stride`].
    stride: usize,
}

/// Where a [`ChunkRef`] lies in one round.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span {
    /// The buffer.
    pub buffer: BufferKind,
    /// Its bytes in the caller's buffer, or in the scratch memory that all other buffers share.
    pub bytes: Range<usize>,
    /// The number of elements or partial results in those bytes.
    pub count: usize,
}

/// How a call is divided into rounds, as far as running its plan needs to know.
pub trait ChunkSchedule: Copy {
    /// The number of ticks in the call.
    fn ticks(&self, plan: &Plan) -> usize;

    /// How many ticks may run without a pause. With small chunks, several ticks take as long as one
    /// with the largest.
    fn stride(&self) -> usize;

    /// The round for which `stage` runs in `tick`, if it runs.
    fn round(&self, tick: usize, stage: usize) -> Option<usize>;

    /// The index of the first step from `index` on that is not ruled out in `tick` by its pass.
    #[inline]
    fn next_step(&self, _plan: &Plan, _tick: usize, index: usize) -> usize {
        index
    }

    /// Where `chunk` lies in `round`.
    fn locate(&self, op: &Op, plan: &Plan, chunk: &ChunkRef, round: usize) -> Span;
}

/// The schedule of a non-vector call that has one round and needs no scratch memory. It is the fast
/// path for small calls, since it takes almost no arithmetic.
#[derive(Clone, Copy, Debug)]
pub struct SingleChunk {
    bytes: usize,
    count: usize,
}

impl SingleChunk {
    /// The schedule of `op`, if it is that simple.
    #[inline]
    pub fn new(op: &Op, plan: &Plan, chunk_bytes: usize) -> Option<Self> {
        let single = Self { bytes: op.count * op.dtype.size(), count: op.count };
        let is_plain = plan.slices.is_none() && plan.scratch_usage.is_none() && !plan.widens;
        (is_plain && plan.passes == 1 && !op.vector && single.bytes <= chunk_bytes)
            .then_some(single)
    }
}

impl ChunkSchedule for SingleChunk {
    #[inline]
    fn ticks(&self, _: &Plan) -> usize {
        1
    }

    #[inline]
    fn stride(&self) -> usize {
        1
    }

    #[inline]
    fn round(&self, _: usize, _: usize) -> Option<usize> {
        Some(0)
    }

    #[inline]
    fn locate(&self, _: &Op, _: &Plan, chunk: &ChunkRef, _: usize) -> Span {
        let start = chunk.blocks.start * self.bytes;
        Span { buffer: chunk.buffer, bytes: start..start + self.bytes, count: self.count }
    }
}

impl Chunking {
    /// The largest chunk in bytes, up to `max_bytes`, with which two ticks of `plan` fit a
    /// transport's credits. There is none if the plan is for too many ranks.
    pub fn chunk_bytes(plan: &Plan, max_bytes: usize) -> Option<usize> {
        match (credits::BYTES / 2 / plan.load).min(max_bytes) {
            fitting @ credits::GRAIN.. => Some(fitting - fitting % credits::GRAIN),
            // Messages are no longer multiples of `credits::GRAIN`, so half is left for rounding
            // them up.
            fitting => Some(fitting / 2).filter(|&bytes| bytes >= MAX_PARTIAL_SIZE),
        }
    }

    /// Cuts `op` for `plan` into chunks of at most `chunk_bytes`.
    #[inline]
    pub fn new(op: &Op, plan: &Plan, chunk_bytes: usize) -> Self {
        let widest = if plan.widens { Form::Partial } else { Form::Element };
        let chunk = chunk_bytes >> Self::width(op, widest).ilog2();
        let largest_block = largest_block(op);
        let per_round = chunk * plan.slices.unwrap_or(1);
        // Most calls are small, and a division would show in their time.
        let rounds = if largest_block <= per_round { 1 } else { largest_block.div_ceil(per_round) };
        let stride = (NETWORK_CHUNK_BYTES >> (chunk_bytes * plan.load).ilog2()).max(1);
        Self { chunk, largest_block, rounds: rounds * plan.passes, passes: plan.passes, stride }
    }

    /// The number of rounds.
    #[inline]
    pub fn rounds(&self) -> usize {
        self.rounds
    }

    /// How many times each step runs, which is the number of rounds of each pass.
    #[inline]
    pub fn runs_per_step(&self) -> usize {
        if self.passes == 1 { self.rounds } else { self.rounds / self.passes }
    }

    /// The size in bytes of one of `op`'s values in `form`.
    #[inline]
    pub fn width(op: &Op, form: Form) -> usize {
        match form {
            Form::Element => op.dtype.size(),
            Form::Partial => partial_size(op.dtype, op.reduce.unwrap_or(ReduceOp::Sum)),
        }
    }

    /// The bytes of scratch memory that the call needs.
    #[inline]
    pub fn scratch_bytes(&self, op: &Op, plan: &Plan) -> usize {
        plan.scratch_usage.as_ref().map_or(0, |scratch_usage| self.bytes_of(op, scratch_usage))
    }

    /// All elements of the caller's block that `chunk` is part of, in a plan without slices.
    #[inline]
    pub fn whole_block(op: &Op, chunk: &ChunkRef) -> Range<usize> {
        op.block(
            if chunk.buffer == BufferKind::Input { &op.input } else { &op.output },
            chunk.blocks.start,
        )
    }

    #[inline]
    fn chunk_of(&self, block: Range<usize>, round: usize) -> Range<usize> {
        let index = if self.passes == 1 { round } else { round / self.passes };
        let edge = |index: usize| block.start + (index * self.chunk).min(block.len());
        edge(index)..edge(index + 1)
    }

    /// [`ChunkSchedule::next_step`] for several passes. It bisects, since a tick runs only a few of
    /// the plan's many steps.
    fn next_step_in_pass(&self, plan: &Plan, tick: usize, mut index: usize) -> usize {
        let position = |(stage, step): &(usize, Step)| (*stage, step.chunk().pass as usize);
        while let Some((stage, pass)) = plan.steps.get(index).map(position) {
            let next = match self.round(tick, stage).map(|round| round % self.passes) {
                Some(due) if due == pass => break,
                Some(due) if due > pass => (stage, due),
                _ => (stage + 1, 0),
            };
            index += plan.steps[index..].partition_point(|step| position(step) < next);
        }
        index
    }

    #[inline]
    fn slices(&self, op: &Op, slices: usize, which: Range<usize>, round: usize) -> Range<usize> {
        let start = round * slices * self.chunk;
        let len = (op.count - start).min(slices * self.chunk);
        let slice = len.div_ceil(slices).next_multiple_of(SLICE_ALIGN).min(self.chunk);
        let edge = |index: usize| start + (index * slice).min(len);
        edge(which.start)..edge(which.end)
    }

    /// Locates a chunk in scratch memory. Each scratch buffer holds its rounds one after the other,
    /// and each round its chunks without gaps.
    fn locate_scratch(&self, op: &Op, plan: &Plan, chunk: &ChunkRef, round: usize) -> Span {
        let ChunkRef { buffer, ref blocks, .. } = *chunk;
        let Some(scratch_usage) = &plan.scratch_usage else {
            return Span { buffer, bytes: 0..0, count: 0 };
        };
        let vector = op.input.blocks.as_ref().or(op.output.blocks.as_ref());
        let in_order = |blocks: Range<usize>| plan.order[round % self.passes][blocks].iter();
        let count = |blocks: Range<usize>| match (plan.slices, vector) {
            (Some(slices), _) if plan.order.is_empty() => {
                self.slices(op, slices, blocks, round).len()
            }
            (Some(slices), _) => {
                in_order(blocks).map(|&at| self.slices(op, slices, at..at + 1, round).len()).sum()
            }
            (None, None) => blocks.len() * self.chunk_of(0..op.count, round).len(),
            (None, Some(vector)) => {
                let blocks = in_order(blocks).map(|&rank| &vector.ranges()[rank]);
                blocks.map(|block| self.chunk_of(block.clone(), round).len()).sum()
            }
        };
        let (usage, width) = (&scratch_usage[buffer as usize], Self::width(op, buffer.form()));
        let start = self.bytes_of(op, &scratch_usage[..buffer as usize])
            + round % usage.depth * self.round_bytes(op, buffer, usage)
            + count(usage.blocks.start..blocks.start) * width;
        let count = count(blocks.clone());
        Span { buffer, bytes: start..start + count * width, count }
    }

    /// The total size of the scratch buffers in `scratch_usage`, which are the first few of the
    /// plan's.
    fn bytes_of(&self, op: &Op, scratch_usage: &[ScratchUsage]) -> usize {
        let bytes = |(usage, buffer): (&ScratchUsage, BufferKind)| {
            usage.depth.min(self.rounds) * self.round_bytes(op, buffer, usage)
        };
        scratch_usage.iter().zip(BufferKind::SCRATCH).map(bytes).sum()
    }

    fn round_bytes(&self, op: &Op, buffer: BufferKind, usage: &ScratchUsage) -> usize {
        usage.blocks.len() * self.chunk.min(self.largest_block) * Self::width(op, buffer.form())
    }
}

impl ChunkSchedule for Chunking {
    #[inline]
    fn ticks(&self, plan: &Plan) -> usize {
        // A single round has nothing to overlap with, so one tick runs all of its stages.
        if self.rounds == 1 { 1 } else { self.rounds + plan.last_stage() }
    }

    #[inline]
    fn stride(&self) -> usize {
        self.stride
    }

    #[inline]
    fn round(&self, tick: usize, stage: usize) -> Option<usize> {
        if self.rounds == 1 {
            return Some(0);
        }
        tick.checked_sub(stage).filter(|&round| round < self.rounds)
    }

    #[inline]
    fn next_step(&self, plan: &Plan, tick: usize, index: usize) -> usize {
        if self.passes == 1 { index } else { self.next_step_in_pass(plan, tick, index) }
    }

    #[inline]
    fn locate(&self, op: &Op, plan: &Plan, chunk: &ChunkRef, round: usize) -> Span {
        let ChunkRef { buffer, ref blocks, .. } = *chunk;
        if !matches!(buffer, BufferKind::Input | BufferKind::Output) {
            return self.locate_scratch(op, plan, chunk, round);
        }
        let elements = match plan.slices {
            Some(slices) => self.slices(op, slices, blocks.clone(), round),
            None => self.chunk_of(Self::whole_block(op, chunk), round),
        };
        let size = op.dtype.size();
        Span { buffer, bytes: elements.start * size..elements.end * size, count: elements.len() }
    }
}
