//! A collective on all ranks, and the symbols that it must leave in their outputs.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use iccl_core::{Blocks, DataType, Extent, Op, OpKind, Operand, ReduceOp, Topology};

/// A digest of the expression that made a value. Combining is neither associative nor commutative.
pub(crate) type Symbol = u64;

fn symbol(parts: impl Hash) -> Symbol {
    let mut hasher = DefaultHasher::new();
    parts.hash(&mut hasher);
    hasher.finish()
}

pub(crate) fn input(rank: usize, index: usize) -> Symbol {
    symbol((rank, index))
}

pub(crate) fn combine(left: Symbol, right: Symbol) -> Symbol {
    symbol(('+', left, right))
}

/// The reduction of nothing.
pub(crate) fn identity() -> Symbol {
    symbol("identity")
}

pub(crate) fn rounded(partial: Symbol) -> Symbol {
    symbol(partial)
}

/// A collective whose elements are bytes, and whose partial results are four times as wide.
#[derive(Debug)]
pub(crate) struct Call {
    pub kind: OpKind,
    pub root: usize,
    pub in_place: bool,
    pub size: usize,
    vector: bool,
    /// Repeated as often as needed.
    counts: Vec<usize>,
}

impl Call {
    pub(crate) fn uniform(
        kind: OpKind,
        root: usize,
        size: usize,
        count: usize,
        in_place: bool,
    ) -> Self {
        let count = if kind == OpKind::Barrier { 0 } else { count };
        Self { vector: false, ..Self::vector(kind, root, size, &[count], in_place) }
    }

    pub(crate) fn vector(
        kind: OpKind,
        root: usize,
        size: usize,
        counts: &[usize],
        in_place: bool,
    ) -> Self {
        let root = if kind.is_rooted() { root } else { 0 };
        Self { kind, root, in_place, size, vector: true, counts: counts.to_vec() }
    }

    /// The elements that `from` has for `to`.
    fn count(&self, from: usize, to: usize) -> usize {
        let index = match self.kind {
            OpKind::AllGather | OpKind::Gather => from,
            OpKind::AllToAll if self.in_place => from + to,
            OpKind::AllToAll => from * self.size + to,
            _ => to,
        };
        self.counts[index % self.counts.len()]
    }

    pub(crate) fn op(&self, rank: usize) -> Op {
        let (input, output) = self.kind.extents(rank == self.root);
        let operand = |extent, count: &dyn Fn(usize) -> usize| {
            let is_vector = self.vector && extent == Extent::PerRank;
            let counts = is_vector.then(|| Vec::from_iter((0..self.size).map(count)));
            let blocks = counts.map(|counts| Blocks::packed(&counts).unwrap());
            Operand { address: std::ptr::null_mut(), blocks }
        };
        Op {
            kind: self.kind,
            vector: self.vector,
            dtype: DataType::U8,
            reduce: self.kind.is_reduction().then_some(ReduceOp::Avg),
            peer: self.kind.is_rooted().then_some(self.root),
            tag: 0,
            count: self.count(rank, rank),
            input: operand(input, &|peer| self.count(rank, peer)),
            output: operand(output, &|peer| self.count(peer, rank)),
            ..Op::barrier()
        }
    }

    /// Where the input and the output of `op` lie in the memory of its `rank`.
    pub(crate) fn layout(&self, op: &Op, rank: usize) -> (Range<usize>, Range<usize>) {
        let len = |operand: &Operand, extent| match extent {
            Extent::Unused => 0,
            Extent::One => op.count,
            Extent::PerRank => operand.blocks.as_ref().map_or(op.count * self.size, Blocks::span),
        };
        let extents = op.extents(rank);
        let (input, output) = (len(&op.input, extents.0), len(&op.output, extents.1));
        match extents {
            _ if !self.in_place => (0..input, input..input + output),
            (Extent::One, Extent::PerRank) => (op.block(&op.output, rank), 0..output),
            (Extent::PerRank, Extent::One) => (0..input, op.block(&op.input, rank)),
            _ => (0..input, 0..output),
        }
    }

    /// The right output of `rank`, given every rank's operation.
    pub(crate) fn expected(&self, ops: &[Op], rank: usize, topology: &Topology) -> Vec<Symbol> {
        let sent = |from: usize| {
            let op = &ops[from];
            let block = if op.extents(from).0 == Extent::PerRank { rank } else { 0 };
            op.block(&op.input, block)
        };
        let copied = |from| sent(from).map(move |index| input(from, index));
        match ops[rank].extents(rank).1 {
            Extent::Unused => Vec::new(),
            Extent::PerRank => (0..self.size).flat_map(copied).collect(),
            _ if self.kind.is_scan() => {
                sent(0).map(|at| scanned(self.kind.prefix_len(rank), at)).collect()
            }
            _ if self.kind.is_reduction() => sent(0).map(|at| reduced(topology, at)).collect(),
            _ => copied(self.root).collect(),
        }
    }
}

/// The first `ranks`, from left to right.
fn scanned(ranks: usize, index: usize) -> Symbol {
    (0..ranks).map(|rank| input(rank, index)).reduce(combine).map_or_else(identity, rounded)
}

fn reduced(topology: &Topology, index: usize) -> Symbol {
    let reduce_node =
        |ranks: &Vec<usize>| ranks.iter().map(|&rank| input(rank, index)).reduce(combine);
    let mut partials: Vec<_> = topology.nodes().iter().filter_map(reduce_node).collect();
    while partials.len() > 1 {
        let pairs = partials.chunks(2).map(|pair| pair.iter().copied().reduce(combine));
        partials = pairs.flatten().collect();
    }
    rounded(partials[0])
}
