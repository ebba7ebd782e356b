//! What each collective reads and what it must write.

use std::fmt;

use comm::{Blocks, DataType, ReduceOp};
use fastrand::Rng;
use iccl_core::OpKind::{self, *};

use super::call::{Call, Form};
use super::memory::{Memory, PERIOD, Pattern};
use super::number::to_bytes;
use super::reference::Nodes;
use super::scaled::Scales;
use super::{Suite, inputs, pick, reference, rng_for};

/// A collective, as all ranks see it.
#[derive(Clone, Debug)]
pub(super) struct Collective {
    pub form: Form,
    pub dtype: DataType,
    pub op: ReduceOp,
    pub scales: Option<Scales>,
    pub root: usize,
    /// The length of a block. The blocks of a vector collective have lengths near or below it.
    pub count: usize,
    pub seed: u64,
    /// Each rank's value for every element of a reduction, and the result. Otherwise they are drawn.
    pub given: Option<(Vec<u64>, u64)>,
}

/// Identifies a block by its source and destination ranks. `None` means that all ranks get the same
/// block.
type Block = (usize, Option<usize>);

/// A rank's input or output.
enum Side {
    Unused,
    One(Block),
    PerRank(Vec<Block>),
}

/// Every form of every collective that has buffers.
pub(super) fn forms() -> Vec<Form> {
    let kinds = OpKind::ALL.iter().copied().filter(|&kind| kind.is_collective() && kind != Barrier);
    let variants = |kind| {
        let has_vector_form =
            !matches!(kind, AllReduce | Reduce | Broadcast | Scan | ExclusiveScan);
        let flags = [(false, false), (false, true), (true, false), (true, true)].into_iter();
        let forms = flags.map(move |(is_vector, in_place)| Form { kind, is_vector, in_place });
        forms.filter(move |form| has_vector_form || !form.is_vector)
    };
    kinds.flat_map(variants).collect()
}

impl Collective {
    /// Builds this rank's call.
    pub(super) fn call(&self, suite: &Suite<'_>) -> Call {
        let (rank, size) = (suite.comm.rank(), suite.comm.size());
        let rng = &mut rng_for(self.seed, [rank]);
        let sides = self.sides(rank, size);
        let mut layouts = sides.each_ref().map(|side| self.layout(side, rng));
        let is_shared = self.form.in_place;
        // In place there is one buffer: the side with a block per rank, or else one that is used.
        let whole = match sides {
            [Side::PerRank(_), _] | [_, Side::Unused] => 0,
            _ => 1,
        };
        if is_shared && self.form.kind == AllToAll {
            layouts[1] = layouts[0].clone();
        }
        let lens = layouts.each_ref().map(Blocks::span);
        let lens = if is_shared { [0, lens[whole]] } else { lens };
        let (mut memory, mut views) = Memory::new(self.dtype, lens, suite.location(self.seed), rng);
        let buffer = views[1];
        if is_shared {
            views = sides.each_ref().map(|side| match (side, &sides[whole]) {
                (Side::One(_), Side::PerRank(_)) => {
                    memory.part(buffer, layouts[whole].ranges()[rank].clone())
                }
                _ => buffer,
            });
        }

        for (&block, range) in sides[0].blocks().iter().zip(layouts[0].ranges()) {
            memory.fill(memory.part(views[0], range.clone()), &self.input(block, suite));
        }
        for (&block, range) in sides[1].blocks().iter().zip(layouts[1].ranges()) {
            memory.expect(memory.part(views[1], range.clone()), self.output(block, suite));
        }

        // C asks for a call in place by passing two pointers into one buffer.
        let form = Form { in_place: is_shared && rng.u8(..4) > 0, ..self.form };
        let name = format!("{self}{}", if is_shared && !form.in_place { ", aliased" } else { "" });
        let views = if form.in_place { [buffer; 2] } else { views };
        let scale = self.scales.as_ref().map(|it| it.own(rank, suite.location(self.seed), rng));
        Call {
            name,
            form,
            op: self.op,
            scale,
            peer: self.root,
            tag: 0,
            memory,
            views,
            blocks: layouts,
        }
    }

    /// Returns the input and output blocks. A reduction's output is identified by one of its
    /// inputs.
    fn sides(&self, rank: usize, size: usize) -> [Side; 2] {
        let at_root = |side| if rank == self.root { side } else { Side::Unused };
        let own = Side::One((rank, None));
        let for_each = Side::PerRank((0..size).map(|to| (rank, Some(to))).collect());
        let from_each = |to| Side::PerRank((0..size).map(|from| (from, to)).collect());
        let from_root = |to| Side::One((self.root, to));
        match self.form.kind {
            AllReduce | Scan | ExclusiveScan => [own, from_root(None)],
            Reduce => [own, at_root(from_root(None))],
            Broadcast => [at_root(own), from_root(None)],
            AllGather => [own, from_each(None)],
            Gather => [own, at_root(from_each(None))],
            Scatter => [at_root(for_each), from_root(Some(rank))],
            ReduceScatter => [for_each, from_root(Some(rank))],
            AllToAll => [for_each, from_each(Some(rank))],
            Barrier | OpKind::Send | Recv => [Side::Unused, Side::Unused],
        }
    }

    fn len(&self, (from, to): Block) -> usize {
        let Self { form: Form { kind, is_vector, in_place }, count, .. } = *self;
        let pair = match (kind, to) {
            _ if !is_vector => return count,
            (AllToAll, Some(to)) if in_place => [from.min(to), from.max(to)],
            (AllToAll, Some(to)) => [from, to],
            _ => [to.unwrap_or(from); 2],
        };
        let rng = &mut rng_for(self.seed, pair);
        pick(&[0, 1, rng.usize(..=count), count.saturating_sub(1), count, count, count + 1], rng)
    }

    /// A vector collective's blocks are either packed or shuffled with gaps. Each rank chooses
    /// independently.
    fn layout(&self, side: &Side, rng: &mut Rng) -> Blocks {
        let counts: Vec<_> = side.blocks().iter().map(|&block| self.len(block)).collect();
        if !self.form.is_vector || counts.len() < 2 || rng.u8(..3) == 0 {
            return Blocks::packed(&counts).expect("the counts are small");
        }
        let (mut order, mut offsets) = (Vec::from_iter(0..counts.len()), vec![0; counts.len()]);
        rng.shuffle(&mut order);
        let mut end = 0;
        for rank in order {
            offsets[rank] = end + rng.usize(..4);
            end = offsets[rank] + counts[rank];
        }
        Blocks::with_offsets(&counts, &offsets).expect("the counts are small")
    }

    /// Whether another library may do the arithmetic. None is given a scan.
    fn is_foreign(&self, suite: &Suite<'_>) -> bool {
        suite.options.foreign_arithmetic && !self.form.kind.is_scan()
    }

    /// Like [`Self::columns`], for values of `dtype` and their indices.
    fn indexed_columns(
        &self,
        dtype: DataType,
        block: Block,
        suite: &Suite<'_>,
    ) -> impl Iterator<Item = [Vec<u64>; 2]> {
        let (ranks, mut rng) =
            (suite.comm.size(), rng_for(self.seed, [0, 0, block.1.unwrap_or(0)]));
        (0..self.len(block).min(PERIOD)).map(move |_| inputs::indexed(dtype, ranks, &mut rng))
    }

    /// One period of the columns that are reduced for `block`'s reader.
    fn columns(&self, block: Block, suite: &Suite<'_>) -> impl Iterator<Item = Vec<u64>> {
        let (ranks, is_foreign) = (suite.comm.size(), self.is_foreign(suite));
        let mut rng = rng_for(self.seed, [0, 0, block.1.unwrap_or(0)]);
        (0..self.len(block).min(PERIOD)).map(move |_| match &self.given {
            Some((column, _)) => column.clone(),
            None if is_foreign && self.scales.is_some() => {
                inputs::small(self.dtype, ranks, &mut rng)
            }
            None if is_foreign => inputs::exact(self.dtype, self.op, ranks, &mut rng),
            None => inputs::revealing(self.dtype, ranks, &mut rng),
        })
    }

    fn input(&self, block @ (from, to): Block, suite: &Suite<'_>) -> Pattern {
        if !self.form.kind.is_reduction() {
            let rng = rng_for(self.seed, [1, from, to.unwrap_or(0)]);
            return Pattern::noise(self.dtype, self.len(block), rng);
        }
        if let Some(dtype) = self.dtype.indexed_value() {
            let pairs = self.indexed_columns(dtype, block, suite).map(|it| it.map(|it| it[from]));
            return Pattern { bytes: to_bytes(dtype, pairs.flatten()), bounds: Vec::new() };
        }
        let values = self.columns(block, suite).map(|column| column[from]);
        Pattern { bytes: to_bytes(self.dtype, values), bounds: Vec::new() }
    }

    fn output(&self, block: Block, suite: &Suite<'_>) -> Pattern {
        let Self { dtype, op, .. } = *self;
        if !self.form.kind.is_reduction() {
            return self.input(block, suite);
        }
        let (rank, size) = (suite.comm.rank(), suite.comm.size());
        let ranks = match self.form.kind {
            Scan => rank + 1,
            ExclusiveScan => rank,
            _ => size,
        };
        if let Some(dtype) = dtype.indexed_value() {
            let results =
                self.indexed_columns(dtype, block, suite).flat_map(|[values, indices]| {
                    reference::reduce_indexed(dtype, op, &values[..ranks], &indices)
                });
            return Pattern { bytes: to_bytes(dtype, results), bounds: Vec::new() };
        }
        // A scan has the order of one node, wherever its ranks are.
        let one_node = self.form.kind.is_scan().then(|| Nodes::new(vec![0; ranks]));
        let nodes = one_node.as_ref().unwrap_or(&suite.nodes);
        let mut bounds = Vec::new();
        let results = self.columns(block, suite).map(|column| {
            let column = &column[..ranks];
            if self.is_foreign(suite) {
                bounds.extend(reference::foreign_bound(dtype, op, column));
            }
            let given = self.given.as_ref().map(|(_, result)| *result);
            given.unwrap_or_else(|| match &self.scales {
                Some(scales) => reference::scaled_sum(dtype, column, scales, nodes),
                None => reference::reduce(dtype, op, column, nodes),
            })
        });
        Pattern { bytes: to_bytes(dtype, results), bounds }
    }
}

impl Side {
    fn blocks(&self) -> &[Block] {
        match self {
            Self::Unused => &[],
            Self::One(block) => std::slice::from_ref(block),
            Self::PerRank(blocks) => blocks,
        }
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { form: Form { kind, is_vector, in_place }, dtype, op, root, count, .. } = *self;
        let suffix = |applies, suffix| if applies { suffix } else { "" };
        write!(f, "{kind}{}{}", suffix(is_vector, "_v"), suffix(in_place, "_in_place"))?;
        write!(f, " of {count} x {dtype}")?;
        if kind.is_reduction() {
            write!(f, " by {op}")?;
        }
        if let Some(scales) = &self.scales {
            write!(f, " with scales of {}", scales.dtype)?;
        }
        if kind.is_rooted() {
            write!(f, " at root {root}")?;
        }
        Ok(())
    }
}
