//! Cuts a scaled sum into rounds, each of which is a plain sum of products in scratch memory.
//!
//! A round has three steps: multiply a piece of each input block by the scale, sum the products
//! over the ranks, and round the sums if the products have a wider type. So every algorithm and
//! every library serves a scaled sum, and the scratch memory does not grow with the message.

use std::ops::Range;
use std::ptr::null_mut;

use crate::{Blocks, Extent, Op, OpKind, Operand, Result};

/// Where the sums start in the scratch memory, and the length of a full piece, are multiples of this.
const ALIGN: usize = 256;

/// The rounds of one scaled sum. Round `n` carries piece `n` of every block, so an in-place call
/// never writes what a later round reads.
#[derive(Clone, Copy)]
pub struct ScaledRounds {
    /// The number of rounds. An empty call has one, in which the ranks compare their calls.
    pub count: usize,
    /// The bytes of scratch memory that a round uses.
    pub scratch_len: usize,
    blocks: usize,
    /// The number of elements in a full piece.
    piece: usize,
    /// The offset of the sums in the scratch memory, unless they go straight to the output.
    sums: Option<usize>,
}

/// The three steps of a round.
pub struct ScaledRound {
    /// What to multiply by the scale, from the input into the scratch memory.
    pub products: Vec<Conversion>,
    /// The plain sum of those products.
    pub sum: Op,
    /// What to round afterwards, from the scratch memory into the output.
    pub rounding: Option<Conversion>,
}

/// Consecutive elements that change between a call's type and its
/// [product type](crate::DataType::product_type).
#[derive(Clone, Copy)]
pub struct Conversion {
    /// The first element to read.
    pub from: *const u8,
    /// The first element to write.
    pub to: *mut u8,
    /// The number of elements, which is not zero.
    pub count: usize,
}

impl ScaledRounds {
    /// Cuts `op`, a reduction among `size` ranks, to fit `capacity` bytes. That must be at least
    /// 1 MiB, and the same on all ranks.
    pub fn new(op: &Op, size: usize, capacity: usize) -> Self {
        let blocks = if op.kind == OpKind::ReduceScatter { size } else { 1 };
        let longest = (0..blocks).map(|index| op.block(&op.input, index).len()).max().unwrap_or(0);
        let width = op.dtype.product_type().size();
        let is_widened = width > op.dtype.size();
        let room = capacity / (blocks + usize::from(is_widened));
        // With thousands of ranks, a piece is shorter than the alignment.
        let room = if room >= ALIGN { room / ALIGN * ALIGN } else { (capacity / 2) / blocks };
        let piece = (room / width).min(longest).max(1);
        let [products_len, sums_len] =
            [blocks, 1].map(|pieces| (pieces * piece * width).next_multiple_of(ALIGN));
        Self {
            count: longest.div_ceil(piece).max(1),
            scratch_len: products_len + if is_widened { sums_len } else { 0 },
            blocks,
            piece,
            sums: is_widened.then_some(products_len),
        }
    }

    /// Round `number` of `op` on `rank`, whose scratch memory is at `scratch`.
    pub fn round(
        &self,
        op: &Op,
        rank: usize,
        number: usize,
        scratch: *mut u8,
    ) -> Result<ScaledRound> {
        let (dtype, width) = (op.dtype.product_type(), op.dtype.size());
        let pieces = (0..self.blocks).map(|index| self.piece(op.block(&op.input, index), number));
        let (mut products, mut total) = (Vec::<Conversion>::new(), 0);
        for piece in pieces.clone().filter(|piece| !piece.is_empty()) {
            let from = op.input.address.wrapping_add(piece.start * width).cast_const();
            let to = scratch.wrapping_add(total * dtype.size());
            match products.last_mut() {
                Some(last) if last.from.wrapping_add(last.count * width) == from => {
                    last.count += piece.len();
                }
                _ => products.push(Conversion { from, to, count: piece.len() }),
            }
            total += piece.len();
        }
        let blocks = op.vector.then(|| Blocks::packed(&Vec::from_iter(pieces.map(|it| it.len()))));
        let address = if total > 0 { scratch } else { null_mut() };
        let input = Operand { address, blocks: blocks.transpose()? };

        let own = self.piece(0..op.count, number);
        let (count, to) = (own.len(), op.output.address.wrapping_add(own.start * width));
        let has_output = count > 0 && op.extents(rank).1 != Extent::Unused;
        let sums = self.sums.map(|offset| scratch.wrapping_add(offset));
        let address = if has_output { sums.unwrap_or(to) } else { null_mut() };
        let output = Operand { address, blocks: None };
        Ok(ScaledRound {
            products,
            sum: Op { dtype, scale: None, count, input, output, ..op.clone() },
            rounding: sums.filter(|_| has_output).map(|from| Conversion { from, to, count }),
        })
    }

    fn piece(&self, block: Range<usize>, round: usize) -> Range<usize> {
        let start = block.start + block.len().min(round * self.piece);
        start..block.end.min(start + self.piece)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DataType, MAX_RANKS};

    #[test]
    fn the_scratch_memory_fits_the_capacity_and_a_small_call_needs_little() {
        for &dtype in DataType::ALL {
            for size in [1, 3, 4095, 4096, 4097, MAX_RANKS] {
                let rounds = |kind, count| {
                    ScaledRounds::new(&Op { kind, dtype, count, ..Op::barrier() }, size, 1 << 20)
                };
                assert!(rounds(OpKind::ReduceScatter, 1 << 30).scratch_len <= 1 << 20);
                assert!(rounds(OpKind::AllReduce, 1 << 30).scratch_len <= 1 << 20);
                let small = rounds(OpKind::AllReduce, 5);
                assert!(small.count == 1 && small.scratch_len <= 2 * ALIGN);
            }
        }
    }
}
