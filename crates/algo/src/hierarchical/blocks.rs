//! All-gather, reduce-scatter, gather and scatter of small blocks over H nodes.
//!
//! A block's home is the node of its rank. The blocks are packed in the order in which they cross
//! the tree together, so there are log H steps, and no block enters or leaves a node twice on its
//! way to or from one rank. Beyond a few thousand ranks, each pass takes the blocks of some nodes.

use iccl_core::{OpKind, Topology};

use super::rails::{self, Destinations, Rails};
use super::tree;
use crate::BufferKind::{Input, Output, Packed, Results};
use crate::Plan;
use crate::builder::PlanBuilder;

/// The size of a pass.
#[derive(Clone, Copy)]
struct PassShape {
    rails: usize,
    /// The number of consecutive homes, which is a power of two.
    homes: usize,
    /// The most blocks that a rail carries for one home.
    blocks_per_home: usize,
}

impl PassShape {
    /// The largest shape whose load is at most `max_load`, or else the smallest.
    fn new(rails: usize, topology: &Topology, max_load: usize) -> Self {
        let homes = topology.nodes().len().next_power_of_two();
        let blocks_per_home = rails::max_local_ranks(topology).div_ceil(rails);
        let mut shape = Self { rails, homes, blocks_per_home };
        while shape.load(topology) > max_load && shape.homes * shape.blocks_per_home > 1 {
            match shape.homes {
                1 => shape.blocks_per_home /= 2,
                _ => shape.homes /= 2,
            }
        }
        shape
    }

    /// An upper bound, also where the stages of a tick belong to different passes.
    fn load(self, topology: &Topology) -> usize {
        let nodes = topology.nodes().len();
        let blocks = self.homes.min(nodes) * self.blocks_per_home;
        // Each level halves what a node sends, except where its subtree lacks some nodes.
        let halved: usize =
            (0..tree::levels(nodes)).map(|level| self.homes.div_ceil(2 << level)).sum();
        let incomplete_subtrees = nodes.count_ones() as usize - 1;
        let between_nodes = halved * self.blocks_per_home + incomplete_subtrees * blocks;
        between_nodes.max(rails::local_load(topology, self.rails, blocks))
    }
}

pub(crate) fn plan(
    kind: OpKind,
    root: usize,
    rank: usize,
    topology: &Topology,
    max_chunks: usize,
) -> Plan {
    // All of a rooted operation's data passes through the root anyway.
    let count = if kind.is_rooted() { 1 } else { rails::max_rails(topology) };
    let shape = PassShape::new(count, topology, max_chunks);
    let rail_of = |rank| topology.local_rank(rank) % count;
    let pass_of = |rank| {
        let layer = topology.local_rank(rank) / (count * shape.blocks_per_home);
        (topology.node_of(rank) / shape.homes, layer)
    };
    let mut owners: Vec<_> = (0..topology.size()).collect();
    owners.sort_by_cached_key(|&rank| {
        (pass_of(rank), rail_of(rank), tree::sort_key(topology.node_of(rank)))
    });
    let passes: Vec<_> = owners.chunk_by(|&a, &b| pass_of(a) == pass_of(b)).collect();

    let mut plan = PlanBuilder::new(rank);
    for (pass, owners) in passes.iter().enumerate() {
        plan.pass = pass;
        let homes = owners.chunk_by(|&a, &b| rail_of(a) == rail_of(b));
        let homes = homes.map(|rail| rail.iter().map(|&rank| topology.node_of(rank)).collect());
        let mut rails = Rails::new(plan, root, topology, &homes.collect::<Vec<_>>());
        add_pass(&mut rails, kind, root, topology, owners);
        plan = rails.plan;
    }
    // Only vector collectives need the order, and the rooted ones do not use this plan.
    let order = passes.iter().filter(|_| !kind.is_rooted()).map(|owners| owners.to_vec());
    let first_stage = usize::from(kind != OpKind::Scatter);
    Plan {
        network_stages: first_stage..first_stage + tree::levels(topology.nodes().len()),
        passes: passes.len(),
        order: order.collect(),
        widens: kind.is_reduction(),
        ..plan.finish(shape.load(topology))
    }
}

/// Adds the steps for the blocks of `owners`, which are the items of `rails`.
fn add_pass(
    rails: &mut Rails<'_>,
    kind: OpKind,
    root: usize,
    topology: &Topology,
    owners: &[usize],
) {
    let rank = rails.plan.rank;
    let items = rails.local_members().into_iter();
    let items = items.flat_map(|(member, items)| items.map(move |item| (member, item)));
    let locations = items
        .filter(|&(_, item)| topology.node_of(owners[item]) == topology.node_of(rank))
        .map(|(member, item)| (owners[item], Results.block(item).on(member)));
    let has_all = !kind.is_rooted() || rank == root;
    if matches!(kind, OpKind::AllGather | OpKind::Gather) {
        for (peer, location) in locations {
            rails.plan.transfer(0, Input.block(0).on(peer), location);
        }
        let destinations = if kind.is_rooted() { Destinations::Root } else { Destinations::All };
        let stage = rails.distribute(1, Results, destinations);
        if has_all {
            let readers = if kind.is_rooted() { &[] } else { topology.local_peers(rank) };
            unpack(rails, stage, readers, owners);
        }
    } else {
        let buffer = if kind.is_rooted() { Results } else { Packed };
        for (item, &owner) in owners.iter().enumerate().filter(|_| has_all) {
            rails.plan.copy(0, buffer.block(item), Input.block(owner));
        }
        let stage = match kind {
            OpKind::Scatter => rails.scatter(0, Results),
            _ => rails.reduce(0, Packed, Results),
        };
        for (peer, location) in locations {
            rails.plan.transfer(stage, location, Output.block(0).on(peer));
        }
    }
}

/// Copies the blocks of every rail to the output, after the rail's member has sent them to
/// `readers`.
fn unpack(rails: &mut Rails<'_>, stage: usize, readers: &[usize], owners: &[usize]) {
    for (member, items) in rails.local_members() {
        let from = Results.blocks(items.clone()).on(member);
        rails.plan.multicast(stage, from, readers, Packed.blocks(items.clone()));
        let (stage, buffer) =
            if member == rails.plan.rank { (stage, Results) } else { (stage + 1, Packed) };
        for item in items {
            rails.plan.copy(stage, Output.block(owners[item]), buffer.block(item));
        }
    }
}
