//! All-reduce, reduce and broadcast over H nodes, for a buffer of S bytes.

use iccl_core::{OpKind, Topology};

use super::rails::{self, Destinations, Rails};
use super::tree;
use crate::BufferKind::{Input, Output, Results};
use crate::Plan;
use crate::builder::PlanBuilder;

/// A reduce or a broadcast along a binomial tree. It takes log H steps, in each of which the root's
/// node moves S bytes.
pub(crate) fn binomial(kind: OpKind, root: usize, rank: usize, topology: &Topology) -> Plan {
    plan(kind, root, rank, topology, 1, vec![topology.node_of(root)])
}

/// Slices go to their homes by recursive halving, and come back by recursive doubling. It takes 2
/// log H steps, in which a node sends 2 S (H - 1) / H bytes if H is a power of two, and otherwise
/// at most 2 S. If only G of the nodes are homes, they send up to log(H / G) S / G more.
pub(crate) fn halving(
    kind: OpKind,
    root: usize,
    rank: usize,
    topology: &Topology,
    max_chunks: usize,
) -> Plan {
    let rails = rails::max_rails(topology);
    // A slice is sent about twice, and a node whose subtree is incomplete may send it more often.
    let homes = (max_chunks / 4 / rails).clamp(1, topology.nodes().len());
    // Nodes beyond a power of two would only add to their partners' work by being homes.
    let mut homes: Vec<_> = (0..1 << homes.ilog2()).collect();
    homes.sort_by_key(|&home| tree::sort_key(home));
    plan(kind, root, rank, topology, rails, homes)
}

/// The plan for `count` rails, each with a slice for each of `homes`.
fn plan(
    kind: OpKind,
    root: usize,
    rank: usize,
    topology: &Topology,
    count: usize,
    homes: Vec<usize>,
) -> Plan {
    let (slices, local_peers) = (count * homes.len(), topology.local_peers(rank));
    let load = tree::max_traffic(topology.nodes().len(), &homes);
    let load = load.max(rails::local_load(topology, count, homes.len()));
    let mut rails = Rails::new(PlanBuilder::new(rank), root, topology, &vec![homes; count]);
    let result = if kind == OpKind::Reduce && rank != root { Results } else { Output };
    let (stage, destinations, readers) = match kind {
        OpKind::Broadcast => {
            let readers = share_on_root_node(&mut rails.plan, root, local_peers, slices);
            (rails.scatter(1, Output), Destinations::NotYetServed, readers)
        }
        OpKind::Reduce if local_peers.contains(&root) => {
            (rails.reduce(0, Input, result), Destinations::Root, &[root][..])
        }
        OpKind::Reduce => (rails.reduce(0, Input, result), Destinations::Root, &[][..]),
        _ => (rails.reduce(0, Input, result), Destinations::All, local_peers),
    };
    let stage = rails.distribute(stage, result, destinations);
    for (member, items) in rails.local_members() {
        let from = result.blocks(items.clone()).on(member);
        rails.plan.multicast(stage, from, readers, Output.blocks(items));
    }
    Plan {
        slices: Some(slices),
        network_stages: 1..stage,
        widens: kind.is_reduction(),
        // A slice is overwritten only by its result, which was computed by reading it.
        keeps_what_it_sends: true,
        ..rails.plan.finish(load)
    }
}

/// Gives the ranks on the root's node a broadcast's data by stage 1. Returns the ranks of this node
/// that still need it.
pub(super) fn share_on_root_node<'a>(
    plan: &mut PlanBuilder,
    root: usize,
    local_peers: &'a [usize],
    slices: usize,
) -> &'a [usize] {
    if !local_peers.contains(&root) {
        return local_peers;
    }
    let (input, output) = (Input.blocks(0..slices), Output.blocks(0..slices));
    plan.multicast(0, input.clone().on(root), local_peers, output.clone());
    plan.transfer(0, input.on(root), output.on(root));
    &[]
}
