//! Reductions in which each rank owns a slice: a direct reduce-scatter, then a direct gather.
//!
//! Two steps. With S bytes on each of n ranks, every rank reads 2 S (n - 1) / n of its peers', as
//! in a ring, but each element is folded in one pass and in the order of the ranks.

use crate::plan::Area::{Input, Output};
use crate::plan::{Plan, Writer, others};

pub(crate) fn all_reduce(rank: usize, ranks: &[usize]) -> Plan {
    let mut plan = Writer::new(rank);
    for (slice, owner) in others(ranks, rank) {
        plan.send(0, Input.block(slice), [owner]);
    }
    plan.fold(1, Output.block(rank), ranks, &Input.block(rank));
    plan.send(1, Output.block(rank), others(ranks, rank).map(|(_, peer)| peer));
    for (slice, owner) in others(ranks, rank).rev() {
        plan.recv(2, Output.block(slice), owner);
    }
    plan.finish(Some(ranks.len()), ranks.len())
}
