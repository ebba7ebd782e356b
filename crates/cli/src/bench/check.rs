//! Fills inputs, and computes the expected outputs without the help of the library or a peer.
//!
//! Every input element is a function of its rank and its index. Those that are only moved are
//! random bits. Those that are reduced are small integers, chosen so that the result is exact in
//! every type and in any order of evaluation, which makes the comparison one of bits. An 8-bit
//! float is too short for that, but the library promises to round its exact result only once.

use std::ops::Range;

use comm::{Communicator, DataType, ReduceOp, Result, bf16, f8e4m3, f8e5m2, f16};

use crate::bench::buffers::Buffers;
use crate::bench::calls::Workload;
use crate::bench::case::Case;
use crate::bench::operation::Kind;

/// Inputs repeat after this many elements, so that large ones are written and compared at the speed
/// of memory. It is prime, so that a misplaced chunk does not match the data that belongs there.
pub(crate) const PERIOD: usize = 4093;

/// Runs one iteration per root on the data that `seed` chooses, and counts this rank's wrong
/// elements.
pub(crate) fn count_wrong(workload: &mut Workload<'_>, seed: u64) -> Result<u64> {
    let mut wrong = 0;
    for root in workload.case.distinct_roots() {
        prepare(workload, root, seed)?;
        workload.iterate(root)?;
        workload.finish()?;
        for (data, buffers) in calls(workload, root, seed) {
            buffers.download()?;
            wrong += data.count_wrong(buffers);
        }
    }
    Ok(wrong)
}

/// The sum of every rank's `own` count. It is added locally, since a broken reduction must not be
/// the one to count its own mistakes.
pub(crate) fn total_wrong(comm: &Communicator, own: u64) -> Result<u64> {
    let mut by_rank = vec![0; comm.size()];
    comm.all_gather(&[own], &mut by_rank)?;
    Ok(by_rank.into_iter().fold(0, u64::saturating_add).max(own))
}

/// Writes the inputs, and makes every element of the outputs wrong.
pub(crate) fn prepare(workload: &mut Workload<'_>, root: usize, seed: u64) -> Result<()> {
    for (data, buffers) in calls(workload, root, seed) {
        data.prepare(buffers);
        buffers.upload()?;
    }
    Ok(())
}

fn calls<'a>(
    workload: &'a mut Workload<'_>,
    root: usize,
    seed: u64,
) -> impl Iterator<Item = (Data<'a>, &'a mut Buffers)> {
    let case = workload.case;
    let in_place = workload.in_place;
    let data = move |call| Data { case, in_place, root, seed: hash(seed, root, call) };
    (0..).map(data).zip(workload.buffers.iter_mut())
}

/// The contents of one call's buffers.
struct Data<'a> {
    case: &'a Case,
    in_place: bool,
    root: usize,
    seed: u64,
}

#[derive(Clone, Copy)]
enum Source {
    Rank(usize),
    Reduction,
}

/// The `bytes` of a buffer that hold the elements of `source` from `first` on.
struct Segment {
    bytes: Range<usize>,
    source: Source,
    first: usize,
}

impl Data<'_> {
    fn prepare(&self, buffers: &mut Buffers) {
        for segment in self.expected() {
            let inverted: Vec<_> = self.period(&segment).iter().map(|byte| !byte).collect();
            repeat(&inverted, &mut buffers.output[segment.bytes]);
        }
        let input = if self.in_place {
            &mut buffers.output[self.case.input.clone()]
        } else {
            &mut buffers.input[..self.case.input.len()]
        };
        // In place, only the root of a broadcast or a scatter has an input.
        let is_from_root = matches!(self.case.operation.kind, Kind::Broadcast | Kind::Scatter);
        if !(self.in_place && is_from_root && self.case.rank != self.root) {
            let own =
                Segment { bytes: 0..input.len(), source: Source::Rank(self.case.rank), first: 0 };
            repeat(&self.period(&own), input);
        }
    }

    fn count_wrong(&self, buffers: &Buffers) -> u64 {
        let size = self.case.dtype.size();
        let mut wrong = 0;
        for segment in self.expected() {
            let period = self.period(&segment);
            for found in buffers.output[segment.bytes].chunks(PERIOD * size) {
                if !period.starts_with(found) {
                    let pairs = found.chunks(size).zip(period.chunks(size));
                    wrong += pairs.filter(|(found, expected)| found != expected).count() as u64;
                }
            }
        }
        wrong
    }

    /// What the operation is defined to leave in this rank's output.
    fn expected(&self) -> Vec<Segment> {
        let Self { case, root, .. } = *self;
        let start = if self.in_place { case.output.start } else { 0 };
        let whole = |source, first| {
            vec![Segment { bytes: start..start + case.output.len(), source, first }]
        };
        let our_block_on = |rank| case.counts_on(rank).take(case.rank).sum();
        let from_each = |first: &dyn Fn(usize) -> usize| {
            let blocks = case.blocks.ranges().iter().map(|block| case.to_bytes(block));
            let segment =
                |(rank, bytes)| Segment { bytes, source: Source::Rank(rank), first: first(rank) };
            blocks.enumerate().map(segment).collect()
        };
        match case.operation.kind {
            Kind::Reduce | Kind::Gather if case.rank != root => Vec::new(),
            Kind::AllReduce | Kind::Reduce | Kind::Scan => whole(Source::Reduction, 0),
            Kind::ReduceScatter => whole(Source::Reduction, our_block_on(case.rank)),
            Kind::Broadcast => whole(Source::Rank(root), 0),
            Kind::Scatter => whole(Source::Rank(root), our_block_on(root)),
            Kind::AllGather | Kind::Gather => from_each(&|_| 0),
            Kind::AllToAll => from_each(&our_block_on),
            Kind::SendRecv => whole(Source::Rank(case.ring_peers().0), 0),
            Kind::PingPong if case.takes_part(case.rank) => whole(Source::Rank(case.partner()), 0),
            Kind::PingPong | Kind::Barrier => Vec::new(),
        }
    }

    /// The bytes with which `segment` starts, up to where they repeat.
    fn period(&self, segment: &Segment) -> Vec<u8> {
        let dtype = self.case.dtype;
        let reduces = self.case.operation.kind.reduces();
        let mut bytes = Vec::new();
        for index in (segment.first..).take(PERIOD.min(segment.bytes.len() / dtype.size())) {
            let index = index % PERIOD;
            let bits = match segment.source {
                Source::Rank(rank) if reduces => encode(self.operand(rank, index), dtype),
                Source::Rank(rank) => hash(self.seed, rank, index),
                Source::Reduction => encode(self.reduction(index), dtype),
            };
            match dtype.size() {
                1 => bytes.push(bits as u8),
                2 => bytes.extend((bits as u16).to_ne_bytes()),
                4 => bytes.extend((bits as u32).to_ne_bytes()),
                _ => bytes.extend(bits.to_ne_bytes()),
            }
        }
        bytes
    }

    /// `rank`'s operand in a reduction. Whatever the number of ranks, the result is below 128.
    fn operand(&self, rank: usize, index: usize) -> u64 {
        let ranks = self.case.ranks;
        let random = |rank, below| hash(self.seed, rank, index) % below;
        // In a large world, a different few ranks contribute to each element.
        let is_among = |few| (rank + index) % ranks < few;
        match self.case.op {
            ReduceOp::Sum if is_among(16) => 1 + random(rank, 7),
            ReduceOp::Sum => 0,
            ReduceOp::Prod if is_among(6) => 1 + random(rank, 2),
            ReduceOp::Prod => 1,
            ReduceOp::And if is_among(4) => 127 ^ 1 << random(rank, 7),
            ReduceOp::And => 127,
            ReduceOp::Or if is_among(4) => 1 << random(rank, 7),
            ReduceOp::Or => 0,
            // The differences between consecutive ranks cancel, so the mean is a whole number.
            ReduceOp::Avg => {
                let spread = if self.case.dtype.is_fp8() { 3 } else { 8 };
                let next = random((rank + 1) % ranks, spread);
                spread + random(ranks, spread) + random(rank, spread) - next
            }
            _ => random(rank, 128),
        }
    }

    fn reduction(&self, index: usize) -> u64 {
        let Case { operation, rank, ranks, .. } = *self.case;
        let ranks = if operation.kind == Kind::Scan { rank + 1 } else { ranks };
        let operands = (0..ranks).map(|rank| self.operand(rank, index));
        match self.case.op {
            ReduceOp::Sum => operands.sum(),
            ReduceOp::Prod => operands.product(),
            ReduceOp::Max => operands.fold(0, u64::max),
            ReduceOp::Min => operands.fold(u64::MAX, u64::min),
            ReduceOp::Avg => operands.sum::<u64>() / ranks as u64,
            ReduceOp::And => operands.fold(u64::MAX, |a, b| a & b),
            ReduceOp::Or => operands.fold(0, |a, b| a | b),
            ReduceOp::Xor => operands.fold(0, |a, b| a ^ b),
            op => unimplemented!("no expectation for {op}"),
        }
    }
}

/// The bits of the small integer `value` as a `dtype`.
fn encode(value: u64, dtype: DataType) -> u64 {
    match dtype {
        DataType::F8E4M3 => f8e4m3::from_f32(value as f32).to_bits().into(),
        DataType::F8E5M2 => f8e5m2::from_f32(value as f32).to_bits().into(),
        DataType::F16 => f16::from_f32(value as f32).to_bits().into(),
        DataType::Bf16 => bf16::from_f32(value as f32).to_bits().into(),
        DataType::F32 => (value as f32).to_bits().into(),
        DataType::F64 => (value as f64).to_bits(),
        _ => value,
    }
}

pub(crate) fn repeat(period: &[u8], buffer: &mut [u8]) {
    for chunk in buffer.chunks_mut(period.len().max(1)) {
        chunk.copy_from_slice(&period[..chunk.len()]);
    }
}

pub(crate) fn hash(seed: u64, first: usize, second: usize) -> u64 {
    // An odd multiplier carries each bit upwards, and the shift brings it back down.
    let mix = |bits: u64| {
        let bits = bits.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        bits ^ (bits >> 29)
    };
    mix(mix(mix(mix(seed) ^ first as u64) ^ second as u64))
}
