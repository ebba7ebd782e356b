//! Validates a call's arguments, and turns them into an [`Op`] that backends can trust.

use std::ops::Range;
use std::ptr;

use iccl_core::{
    Blocks, DataType, Error, ErrorDetail, Extent, Memory, Op, OpKind, Operand, ReduceOp, Result,
};

use crate::buffer::Region;
use crate::call::Arguments;
use crate::element::type_name;

/// This rank's number, and the size of its communicator.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RankInfo {
    pub rank: usize,
    pub size: usize,
}

/// The input or the output of a call, with the argument names to use in errors.
struct Side {
    name: &'static str,
    blocks_name: &'static str,
    extent: Extent,
    region: Region,
    blocks: Option<Blocks>,
}

/// Validates `call` on the input and output `regions`, and returns it as an operation on host memory.
/// Unless its elements are numbers, it has yet to be [lowered](crate::element::lower).
// This is inlined into each operation, where the constant kind removes most of the branches.
#[inline(always)]
pub(crate) fn build_op(
    call: Arguments,
    regions: (Region, Region),
    rank_info: RankInfo,
) -> Result<Op> {
    let Arguments {
        kind, in_place, reduce, peer, tag, input_blocks, output_blocks, stream, ..
    } = call;
    if let Some(peer) = peer.filter(|&peer| peer >= rank_info.size) {
        return Err(no_such_rank(
            if kind.is_rooted() { "root" } else { "peer" },
            peer,
            rank_info.size,
        ));
    }
    let vector = input_blocks.is_some() || output_blocks.is_some();
    let two_layouts = kind == OpKind::AllToAll && !in_place;
    let side = |name, blocks_name, extent, region, blocks: Option<Blocks>| Side {
        name: if in_place { "buffer" } else { name },
        blocks_name: if two_layouts { blocks_name } else { "blocks" },
        extent,
        region,
        blocks: blocks.filter(|_| extent == Extent::PerRank),
    };
    let extents = kind.extents(peer == Some(rank_info.rank));
    let mut input = side("input", "input_blocks", extents.0, regions.0, input_blocks);
    let mut output = side("output", "output_blocks", extents.1, regions.1, output_blocks);

    input.check_layout(rank_info.size, in_place && kind == OpKind::ReduceScatter)?;
    output.check_layout(rank_info.size, true)?;
    match extents {
        (Extent::One, Extent::PerRank) if in_place => input.region = output.own_block(rank_info)?,
        (Extent::PerRank, Extent::One) if in_place => output.region = input.own_block(rank_info)?,
        _ => {}
    }
    // One side determines the count and the type, and the other has to match it.
    let (reference, other) = match extents {
        (Extent::Unused, _) | (Extent::PerRank, Extent::One) => (&output, &input),
        _ => (&input, &output),
    };
    let (count, dtype) = (reference.own_count(rank_info)?, reference.region.dtype);
    other.check_fit(reference, count, rank_info)?;
    if let Some(reduce) = reduce
        && (!reduce.suits(dtype) || kind.is_scan() && reduce == ReduceOp::Avg)
    {
        return Err(unsuitable_operator(reduce, dtype));
    }

    let is_disjoint = !intersect(&input.bytes(), &output.bytes());
    let (mut input, mut output) = (input.into_operand(), output.into_operand());
    if call.accepts.allocates() {
        (input.address, output.address) = (regions.0.address, regions.1.address);
    }

    let op = Op {
        kind,
        vector,
        dtype,
        layout: call.layout,
        reduce,
        scale: None,
        peer,
        tag,
        accepts: call.accepts,
        count,
        input,
        output,
        memory: Memory::Host,
        timeout: None,
        stream: stream.unwrap_or_default(),
        announces: None,
        is_internal: call.is_internal,
        is_unordered: false,
        offer: None,
    };
    if !is_disjoint && !in_place {
        check_overlap(&op, rank_info)?;
    }
    Ok(op)
}

impl Side {
    #[inline(always)]
    fn check_layout(&self, size: usize, must_be_disjoint: bool) -> Result<()> {
        let Region { address, len, dtype, .. } = self.region;
        if self.extent == Extent::Unused {
            return Ok(());
        }
        let bytes = len
            .checked_mul(self.region.element_size())
            .filter(|&bytes| isize::try_from(bytes).is_ok());
        if bytes.and_then(|bytes| address.addr().checked_add(bytes)).is_none() {
            return Err(self.reject(format_args!("has {len} x {dtype}, whose bytes overflow")));
        }
        if address.is_null() && len > 0 {
            return Err(self.reject(format_args!("is null, but must hold {len} x {dtype}")));
        }
        let Some(blocks) = &self.blocks else { return Ok(()) };
        let (ranks, span) = (blocks.ranges().len(), blocks.span());
        if ranks != size {
            let problem = format!("has {ranks} blocks, but there are {size} ranks");
            return Err(ErrorDetail::argument(self.blocks_name, problem));
        }
        if span > len {
            return Err(self.reject(format_args!("has {len} elements, but its blocks need {span}")));
        }
        match blocks.overlap().filter(|_| must_be_disjoint) {
            Some((first, second)) => Err(ErrorDetail::argument(
                self.blocks_name,
                format!("overlaps the blocks of ranks {first} and {second} in a buffer to write"),
            )),
            None => Ok(()),
        }
    }

    /// Returns the number of elements in this rank's block.
    #[inline(always)]
    fn own_count(&self, RankInfo { rank, size }: RankInfo) -> Result<usize> {
        let len = self.region.len;
        match (&self.blocks, self.extent) {
            (Some(blocks), _) => Ok(blocks.ranges()[rank].len()),
            (None, Extent::PerRank) if len.is_multiple_of(size) => Ok(len / size),
            (None, Extent::PerRank) => Err(self.reject(format_args!(
                "has {len} elements, which {size} ranks cannot share evenly"
            ))),
            (None, _) => Ok(len),
        }
    }

    #[inline(always)]
    fn own_block(&self, rank_info: RankInfo) -> Result<Region> {
        let len = self.own_count(rank_info)?;
        let start = match &self.blocks {
            Some(blocks) => blocks.ranges()[rank_info.rank].start,
            None => rank_info.rank * len,
        };
        let address = self.region.address.wrapping_add(start * self.region.element_size());
        Ok(Region { address, len, ..self.region })
    }

    #[inline(always)]
    fn check_fit(&self, reference: &Self, count: usize, rank_info: RankInfo) -> Result<()> {
        let Region { len, dtype, class, .. } = self.region;
        if self.extent == Extent::Unused {
            return Ok(());
        }
        let (name, expected) = (reference.name, (reference.region.dtype, reference.region.class));
        if (dtype, class) != expected {
            let (held, expected) = (type_name((dtype, class)), type_name(expected));
            return Err(self.reject(format_args!("holds {held}, but the {name} holds {expected}")));
        }
        if self.blocks.is_some() {
            let own = self.own_count(rank_info)?;
            if own != count {
                let problem = format!("gives this rank {own} elements, but the {name} has {count}");
                return Err(ErrorDetail::argument(self.blocks_name, problem));
            }
            return Ok(());
        }
        let blocks = if self.extent == Extent::PerRank { rank_info.size } else { 1 };
        let needed = count as u128 * blocks as u128;
        if len as u128 != needed {
            return Err(self.reject(format_args!(
                "has {len} elements, but must have {needed} for this {name}"
            )));
        }
        Ok(())
    }

    #[inline(always)]
    fn bytes(&self) -> Range<usize> {
        let Region { address, len, .. } = self.region;
        match self.extent {
            Extent::Unused => 0..0,
            _ => address.addr()..address.addr() + len * self.region.element_size(),
        }
    }

    #[inline(always)]
    fn into_operand(self) -> Operand {
        let address = if self.bytes().is_empty() { ptr::null_mut() } else { self.region.address };
        Operand { address, blocks: self.blocks }
    }

    #[cold]
    fn reject(&self, problem: std::fmt::Arguments<'_>) -> Error {
        ErrorDetail::argument(self.name, problem.to_string())
    }
}

#[cold]
fn unsuitable_operator(reduce: ReduceOp, dtype: DataType) -> Error {
    let reason = if reduce.suits(dtype) {
        "but a scan has no average".to_owned()
    } else if dtype.indexed_value().is_some() {
        format!("but the elements are {dtype}, which has only min and max")
    } else {
        format!("but the elements are {dtype}, and a bitwise operator needs integers")
    };
    ErrorDetail::argument("op", format!("is '{reduce}', {reason}"))
}

#[cold]
pub(crate) fn no_such_rank(name: &'static str, rank: usize, size: usize) -> Error {
    ErrorDetail::argument(name, format!("is {rank}, but the ranks are 0 to {}", size - 1))
}

#[inline]
fn intersect(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

/// Checks an input and an output whose address ranges intersect, as only raw buffers can. They may
/// share memory in the operation's in-place layout, or interleave in the gaps between the blocks of
/// a vector (`_v`) call, but in no other way.
fn check_overlap(op: &Op, RankInfo { rank, size }: RankInfo) -> Result<()> {
    let extents = op.extents(rank);
    let bytes = |operand: &Operand, extent, rank| {
        let block = op.block(operand, if extent == Extent::PerRank { rank } else { 0 });
        let at = |element| operand.address.addr() + element * op.dtype.size();
        if block.is_empty() { 0..0 } else { at(block.start)..at(block.end) }
    };
    let read = |rank| bytes(&op.input, extents.0, rank);
    let written = |rank| bytes(&op.output, extents.1, rank);
    let pairwise = op.kind == OpKind::AllToAll;
    let in_place = |block| (pairwise || block == rank) && read(block) == written(block);
    if !op.vector && in_place(rank) {
        return Ok(());
    }

    let blocks = |extent| if extent == Extent::PerRank { 0..size } else { rank..rank + 1 };
    let mut writes: Vec<_> = blocks(extents.1).map(|block| (written(block), block)).collect();
    writes.sort_by_key(|(range, _)| range.start);
    writes.retain(|(range, _)| !range.is_empty());
    for block in blocks(extents.0) {
        let range = read(block);
        let next = writes.get(writes.partition_point(|(write, _)| write.end <= range.start));
        if next
            .is_some_and(|next| intersect(&next.0, &range) && !(next.1 == block && in_place(block)))
        {
            let (input, output) = (op.input.address, op.output.address);
            let problem = format!(
                "at {output:p} overlaps the input at {input:p}, but not as {} does in place",
                op.kind
            );
            return Err(ErrorDetail::argument("output", problem));
        }
    }
    Ok(())
}
