//! How a call's buffers are divided into rounds of chunks.

use std::ops::Range;

use iccl_core::link::window;
use iccl_core::{Op, Operand};

use crate::{Area, Piece, Plan};

/// The longest chunk in bytes. It is still in its writer's cache when its reader comes for it, yet
/// long enough to hide the signalling. Measured with `iccl-bench`.
const CHUNK_BYTES: usize = 32 << 10;

/// Slices start at multiples of this many elements, so that most start on a cache line.
const SLICE_ALIGN: usize = 16;

/// The rounds of one call. Ranks agree on the chunk; an uneven call's rounds may differ.
#[derive(Clone, Copy, Debug)]
pub struct Cut {
    /// The most elements that one round takes of one block.
    chunk: usize,
    /// At least 1: an empty call still exchanges its signature.
    pub rounds: usize,
}

impl Cut {
    /// The longest chunk in bytes with which two ticks of `plan` fit a link's window.
    pub fn chunk_bytes(plan: &Plan) -> usize {
        let fitting = (window::BYTES / 2 / plan.load).min(CHUNK_BYTES);
        (fitting - fitting % window::GRAIN).max(window::GRAIN)
    }

    /// Cuts `op` for `plan` into chunks of at most `chunk_bytes`.
    #[inline]
    pub fn new(op: &Op, plan: &Plan, chunk_bytes: usize) -> Self {
        let chunk = chunk_bytes >> op.dtype.size().ilog2();
        let mut longest = op.count;
        if op.uneven {
            let blocks = op.input.blocks.iter().chain(&op.output.blocks);
            longest =
                blocks.flat_map(|blocks| blocks.ranges()).map(Range::len).fold(longest, usize::max);
        }
        let per_round = chunk * plan.slices.unwrap_or(1);
        // Most calls are short, and a division would show in their time.
        Self { chunk, rounds: if longest <= per_round { 1 } else { longest.div_ceil(per_round) } }
    }

    /// The elements of its area that `piece` stands for in `round`.
    #[inline]
    pub fn locate(&self, op: &Op, plan: &Plan, piece: &Piece, round: usize) -> Range<usize> {
        if let Some(slices) = plan.slices {
            let start = round * slices * self.chunk;
            let stretch = (op.count - start).min(slices * self.chunk);
            let slice = stretch.div_ceil(slices).next_multiple_of(SLICE_ALIGN).min(self.chunk);
            let edge = |block: usize| start + (block * slice).min(stretch);
            return edge(piece.blocks.start)..edge(piece.blocks.end);
        }
        let block = Self::whole_block(op, piece);
        let edge = |round: usize| block.start + (round * self.chunk).min(block.len());
        edge(round)..edge(round + 1)
    }

    /// All elements of the block that `piece` is part of, in a plan without slices.
    #[inline]
    pub fn whole_block(op: &Op, piece: &Piece) -> Range<usize> {
        let operand: &Operand = match piece.area {
            Area::Input => &op.input,
            Area::Output => &op.output,
        };
        op.block(operand, piece.blocks.start)
    }
}
