//! Scans, in which each rank gets the reduction of the ranks up to it.
//!
//! Every plan combines the ranks from left to right, `((0 + 1) + 2) + 3`, whichever nodes they are
//! on. So the results are those of a loop over the ranks. The costs below are for S bytes on each of
//! n ranks.

use iccl_core::OpKind;
use iccl_reduce::Form;

use crate::BufferKind::{Input, Output, Partials, Results};
use crate::builder::{PlanBuilder, others};
use crate::{ChunkRef, Plan, Source};

/// Within one node, each rank reads the inputs of its result. That takes one step, but the last
/// rank reads n S bytes.
pub(crate) fn direct(kind: OpKind, rank: usize, ranks: &[usize]) -> Plan {
    let mut plan = PlanBuilder::new(rank);
    plan.send(0, Input.block(0), rank + 1..ranks.len());
    plan.reduce(1, Output.block(0), &ranks[..kind.prefix_len(rank)], &Input.block(0));
    plan.finish(1)
}

/// Within one node, each rank computes one slice of every result. That takes two steps, in each of
/// which a rank reads S bytes.
pub(crate) fn sliced(kind: OpKind, rank: usize, ranks: &[usize]) -> Plan {
    let (mut plan, size) = (PlanBuilder::new(rank), ranks.len());
    let (prefix, next) = (Partials.block(0), Partials.block(1));
    for (slice, owner) in others(ranks, rank) {
        plan.send(0, Input.block(slice), [owner]);
    }
    let deliver = |plan: &mut PlanBuilder, reader: usize| {
        let result = if reader == rank { Output.block(rank) } else { Results.block(0) };
        round(plan, 1, result.clone(), (kind.prefix_len(reader) > 0).then(|| prefix.clone()));
        plan.send(1, result, (reader != rank).then_some(reader));
    };
    for &peer in ranks {
        let widened = if peer == 0 { &prefix } else { &next };
        plan.reduce(1, widened.clone(), &[peer], &Input.block(rank));
        if kind == OpKind::ExclusiveScan {
            deliver(&mut plan, peer);
        }
        if peer > 0 {
            combine(&mut plan, 1, prefix.clone(), [prefix.clone(), next.clone()]);
        }
        if kind == OpKind::Scan {
            deliver(&mut plan, peer);
        }
    }
    for (slice, owner) in others(ranks, rank) {
        plan.recv(2, Output.block(slice), owner);
    }
    Plan {
        slices: Some(size),
        order: vec![vec![rank; 2]],
        // No send may be postponed, since the next result takes its place.
        network_stages: 0..0,
        // A slice is overwritten only by its result, which its owner sent after reading it.
        keeps_what_it_sends: true,
        ..plan.finish(2 * (size - 1))
    }
}

/// The ranks form groups of `group`, which is a power of two. The first rank of each gathers its
/// group's inputs along a binomial tree, continues the scan of the group before, and scatters the
/// results along the same tree. That takes 2 log `group` + n / `group` - 1 steps, and a first rank
/// sends `group` S bytes.
///
/// So one group takes the fewest steps, and groups of one rank are a pipelined chain, in which each
/// rank sends S bytes.
pub(crate) fn grouped(kind: OpKind, rank: usize, size: usize, group: usize) -> Plan {
    let mut plan = PlanBuilder::new(rank);
    let (number, levels) = (rank / group, group.ilog2() as usize);
    let (first, end) = (number * group, size.min((number + 1) * group));
    // A rank's subtree has up to 2^level ranks, from that rank on.
    let level = |rank: usize| (rank | group).trailing_zeros() as usize;
    let subtree = |rank: usize| rank..end.min(rank + (1 << level(rank)));
    let children = (0..level(rank)).map(|bit| rank + (1 << bit)).filter(|&child| child < end);
    // Block r + 1 first holds the input of rank r, and later the reduction of the ranks up to r.
    let inputs = |rank: usize| Partials.blocks(rank + 1..subtree(rank).end + 1);
    let results = |rank| Partials.blocks(kind.prefix_len(rank)..kind.prefix_len(subtree(rank).end));
    // The stages in which a rank has the inputs of its subtree, and their results.
    let gathered = |rank| number + level(rank);
    let scattered = |rank| number + 2 * levels - level(rank);

    for child in children.clone() {
        plan.recv(gathered(child) + 1, inputs(child), child);
    }
    let stage = gathered(rank);
    plan.reduce(stage, Partials.block(rank + 1), &[rank], &Input.block(0));
    if rank == first {
        if number > 0 {
            plan.recv(stage, Partials.block(first), first - group);
        }
        for block in first.max(1)..end {
            let operands = [block, block + 1].map(|block| Partials.block(block));
            combine(&mut plan, stage, Partials.block(block + 1), operands);
        }
        plan.send(stage, Partials.block(end), (end < size).then_some(end));
    } else {
        let parent = rank - (1 << level(rank));
        plan.send(stage, inputs(rank), [parent]);
        plan.recv(scattered(rank), results(rank), parent);
    }
    for child in children {
        plan.send(scattered(child) - 1, results(child), [child]);
    }
    let own = Some(kind.prefix_len(rank)).filter(|&len| len > 0).map(|len| Partials.block(len));
    round(&mut plan, scattered(rank), Output.block(0), own);
    let network_stages = 0..size.div_ceil(group) - 1 + 2 * levels;
    Plan { network_stages, widens: true, ..plan.finish(group) }
}

fn combine(plan: &mut PlanBuilder, stage: usize, into: ChunkRef, partials: [ChunkRef; 2]) {
    plan.reduce_sources(stage, into, partials.map(Source::Local).into(), Form::Partial);
}

/// Turns `partial` into elements. Without one, they are the identity.
fn round(plan: &mut PlanBuilder, stage: usize, into: ChunkRef, partial: Option<ChunkRef>) {
    plan.reduce_sources(stage, into, Vec::from_iter(partial.map(Source::Local)), Form::Partial);
}
