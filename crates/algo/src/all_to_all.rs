//! All-to-all for more peers than can be sent to at once.
//!
//! Both plans have one stage, so their steps simply run in order.

use crate::BufferKind::{Input, Output, Packed, Results};
use crate::Plan;
use crate::builder::PlanBuilder;

/// How many exchanges a rank has in flight in [`paced`].
pub(crate) const MAX_EXCHANGES: usize = 8;

/// Pairwise exchange with a few peers at a time, so that chunks stay large however many peers there
/// are.
///
/// It takes n - 1 messages, and no byte moves twice. In turn `t`, the ranks that add up to `t`
/// modulo n exchange blocks, which also works in place.
pub(crate) fn paced(rank: usize, size: usize) -> Plan {
    let mut plan = PlanBuilder::new(rank);
    let partner = |turn: usize| Some((turn + size - rank) % size).filter(|&peer| peer != rank);
    for turn in 0..size + MAX_EXCHANGES {
        if let Some(peer) = turn.checked_sub(MAX_EXCHANGES).and_then(partner) {
            plan.recv(0, Output.block(peer), peer);
        }
        if let Some(peer) = partner(turn).filter(|_| turn < size) {
            plan.send(0, Input.block(peer), [peer]);
        }
    }
    plan.copy(0, Output.block(rank), Input.block(rank));
    plan.finish(MAX_EXCHANGES.min(size).div_ceil(2))
}

/// The algorithm of Bruck, Ho, Kipnis, Upfal and Weathersby, for blocks of equal size.
///
/// It takes log n hops of n / 2 blocks, in messages of at most `max_blocks`. A block
/// that has to travel `d` ranks onward is kept at index `d`, and makes a hop for each set bit of
/// `d`.
pub(crate) fn bruck(rank: usize, size: usize, max_blocks: usize) -> Plan {
    let mut plan = PlanBuilder::new(rank);
    for distance in 0..size {
        plan.copy(0, Results.block(distance), Input.block((rank + distance) % size));
    }
    for hop in (0..).map(|bit| 1 << bit).take_while(|&hop| hop < size) {
        let max_run = hop.min(max_blocks);
        let starts = Vec::from_iter((0..size).step_by(max_run).filter(|start| start & hop != 0));
        for starts in starts.chunks(max_blocks / max_run) {
            let runs = starts.iter().enumerate().map(|(run, &start)| {
                let (at, len) = (run * max_run, max_run.min(size - start));
                (Results.blocks(start..start + len), Packed.blocks(at..at + len))
            });
            let message = Packed.blocks(0..runs.clone().map(|(run, _)| run.blocks.len()).sum());
            for (run, packed) in runs.clone() {
                plan.copy(0, packed, run);
            }
            plan.send(0, message.clone(), [(rank + hop) % size]);
            plan.recv(0, message, (rank + size - hop) % size);
            for (run, packed) in runs {
                plan.copy(0, run, packed);
            }
        }
    }
    for distance in 0..size {
        plan.copy(0, Output.block((rank + size - distance) % size), Results.block(distance));
    }
    plan.finish(max_blocks.min(size / 2))
}
