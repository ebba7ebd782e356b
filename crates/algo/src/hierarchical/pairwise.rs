//! Reduce-scatter and all-reduce in which the nodes of a small *group* exchange chunks directly.
//!
//! Each item has one representative in the group. The other nodes send their parts straight to it,
//! and it reduces them in the order of the tree. That takes one step, and loads every node of the
//! group alike, whatever their number. If every node has one rank, the parts are sent from the
//! caller's input, and are not widened.

use std::ops::Range;

use iccl_core::Topology;
use iccl_reduce::Form;

use super::{rails, tree};
use crate::BufferKind::{Input, Output, Partials, Results};
use crate::builder::{PlanBuilder, others};
use crate::{ChunkRef, Plan, Source};

/// The nodes in a group of [`reduce_scatter`]. As a power of two, it makes each group a subtree.
const GROUP_NODES: usize = 8;

/// The most nodes of [`all_reduce`]. With more, recursive halving is within 3% of an even load.
const MAX_NODES: usize = 15;

/// From [`GROUP_NODES`] on, [`all_reduce`] sends over twice as many messages as recursive halving.
/// With more slices than this, they would be too small.
const MAX_SLICES: usize = 64;

/// A rank's plan for one pass, with the blocks of scratch memory that it has taken.
struct Pass<'a> {
    plan: &'a mut PlanBuilder,
    topology: &'a Topology,
    /// See [`Plan::order`].
    order: Vec<usize>,
}

impl Pass<'_> {
    /// Takes a scratch block for each of the caller's `blocks`.
    fn allocate(&mut self, blocks: impl IntoIterator<Item = usize>) -> Range<usize> {
        let start = self.order.len();
        self.order.extend(blocks);
        start..self.order.len()
    }

    /// Reduces the input's `blocks` over this node into `member`, by stage 1. On `member`, it
    /// returns where they are.
    fn reduce_locally(&mut self, member: usize, blocks: Range<usize>) -> Option<ChunkRef> {
        let input = Input.blocks(blocks.clone());
        if member != self.plan.rank {
            self.plan.send(0, input, [member]);
            return None;
        }
        if !shares_nodes(self.topology) {
            return Some(input);
        }
        let partials = Partials.blocks(self.allocate(blocks));
        self.plan.reduce(1, partials.clone(), self.topology.local_peers(member), &input);
        Some(partials)
    }

    /// In stage 2, reduces `own` and the parts of the caller's `block` that the other ranks of
    /// `group` have sent. The result goes to `into`, or else stays a partial result. Returns where
    /// it is.
    fn reduce_group(
        &mut self,
        group: &[usize],
        block: usize,
        own: &ChunkRef,
        into: Option<ChunkRef>,
    ) -> ChunkRef {
        let levels = tree::levels(group.len());
        let needs_scratch = into.is_none() || levels > 1;
        let blocks = if needs_scratch { levels.max(1) } else { 0 };
        let spare = self.allocate(std::iter::repeat_n(block, blocks)).start;
        let into = into.unwrap_or(Partials.block(spare));
        self.reduce_subtree(group, own, into.clone(), spare);
        into
    }

    /// The halves of the subtree of `ranks` use the scratch blocks from `spare` on.
    fn reduce_subtree(&mut self, ranks: &[usize], own: &ChunkRef, into: ChunkRef, spare: usize) {
        if ranks.len() <= 2 {
            return self.plan.reduce(2, into, ranks, own);
        }
        let (left, right) = ranks.split_at(ranks.len().next_power_of_two() / 2);
        let halves = [(left, spare), (right, spare + 1)].map(|(ranks, spare)| {
            self.reduce_subtree(ranks, own, Partials.block(spare), spare);
            Source::Local(Partials.block(spare))
        });
        self.plan.reduce_sources(2, into, halves.into(), Form::Partial);
    }
}

fn shares_nodes(topology: &Topology) -> bool {
    topology.size() > topology.nodes().len()
}

/// The number of slices of [`all_reduce`], if it has a plan for `topology`.
pub(crate) fn slices(topology: &Topology) -> Option<usize> {
    let nodes = topology.nodes().len();
    let slices = nodes * rails::max_rails(topology);
    (nodes < GROUP_NODES || nodes <= MAX_NODES && slices <= MAX_SLICES).then_some(slices)
}

/// An all-reduce in which all H nodes are one group, and each is the home of a slice of each rail.
/// It takes two steps, in which every node sends 2 (H - 1) / H times the buffer.
pub(crate) fn all_reduce(rank: usize, topology: &Topology) -> Option<Plan> {
    let (slices, nodes) = (slices(topology)?, topology.nodes().len());
    let (node, local_peers) = (topology.node_of(rank), topology.local_peers(rank));
    let mut plan = PlanBuilder::new(rank);
    let mut pass = Pass { plan: &mut plan, topology, order: Vec::new() };
    for (rail, &member) in local_peers[..slices / nodes].iter().enumerate() {
        let first = rail * nodes;
        if let Some(parts) = pass.reduce_locally(member, first..first + nodes) {
            let group = Vec::from_iter(topology.nodes().iter().map(|ranks| ranks[rail]));
            let part = |home: usize| parts.buffer.block(parts.blocks.start + home);
            let result = Some(Output.block(first + node));
            let result = pass.reduce_group(&group, first + node, &part(node), result);
            for (home, peer) in others(&group, rank) {
                pass.plan.send(1, part(home), [peer]);
                pass.plan.send(2, result.clone(), [peer]);
            }
            for (home, peer) in others(&group, rank).rev() {
                pass.plan.recv(3, Output.block(first + home), peer);
            }
        }
        let results = Output.blocks(first..first + nodes);
        pass.plan.multicast(3, results.clone().on(member), local_peers, results);
    }
    let load = rails::local_load(topology, slices / nodes, nodes).max(2 * (nodes - 1));
    Some(Plan {
        slices: Some(slices),
        order: vec![pass.order],
        network_stages: 1..3,
        widens: shares_nodes(topology),
        // A slice is overwritten only by its result, which was computed by reading it.
        keeps_what_it_sends: true,
        ..plan.finish(load)
    })
}

/// A reduce-scatter in which each pass takes a block of each rail for each node of one group. Every
/// group reduces them, and the groups' results follow a binomial tree to their homes.
///
/// It takes 1 + log(H / 8) steps, and every node sends the blocks of the H - 1 others.
pub(crate) fn reduce_scatter(rank: usize, topology: &Topology) -> Plan {
    let (nodes, rails) = (topology.nodes(), rails::max_rails(topology));
    let mut plan = PlanBuilder::new(rank);
    let mut order = Vec::new();
    for (home_group, homes) in nodes.chunks(GROUP_NODES).enumerate() {
        // The ranks that a node has beyond one for each rail take further passes.
        for first in (0..homes.iter().map(Vec::len).max().unwrap_or(0)).step_by(rails) {
            plan.pass = order.len();
            let mut pass = Pass { plan: &mut plan, topology, order: Vec::new() };
            for rail in 0..rails {
                let owners = homes.iter().map(|ranks| ranks.get(first + rail).copied());
                pass.reduce_to_owners(rail, home_group, &Vec::from_iter(owners));
            }
            order.push(pass.order);
        }
    }
    let (group, levels) = (GROUP_NODES.min(nodes.len()), group_levels(topology));
    let between_nodes = if levels == 0 { group - 1 } else { group + levels };
    Plan {
        passes: order.len(),
        order,
        network_stages: 1..2 + levels,
        widens: shares_nodes(topology) || levels > 0,
        // In place, only a rank's own block is overwritten, by a result that has read it.
        keeps_what_it_sends: true,
        ..plan.finish(between_nodes.max(rails::local_load(topology, rails, group)))
    }
}

/// The number of levels that the tree has above the groups.
fn group_levels(topology: &Topology) -> usize {
    tree::levels(topology.nodes().len().div_ceil(GROUP_NODES))
}

/// A block of [`reduce_scatter`].
#[derive(Clone, Copy)]
struct Item {
    owner: usize,
    rail: usize,
    home_group: usize,
    /// The index of its home within that group.
    index: usize,
}

impl Item {
    /// The rank that represents the item in `group`.
    fn representative(self, topology: &Topology, group: usize) -> usize {
        let nodes = &topology.nodes()[group * GROUP_NODES..];
        nodes[self.index % nodes.len().min(GROUP_NODES)][self.rail]
    }
}

impl Pass<'_> {
    /// Adds the steps for the blocks of `rail`, whose `owners` are on the nodes of `home_group`.
    fn reduce_to_owners(&mut self, rail: usize, home_group: usize, owners: &[Option<usize>]) {
        let (topology, rank) = (self.topology, self.plan.rank);
        let (node, member) = (topology.node_of(rank), topology.local_peers(rank)[rail]);
        let group = topology.nodes()[node - node % GROUP_NODES..].iter().take(GROUP_NODES);
        let group = Vec::from_iter(group.map(|ranks| ranks[rail]));
        let items = owners.iter().enumerate();
        let items = items
            .filter_map(|(index, &owner)| Some(Item { owner: owner?, rail, home_group, index }));
        let mut items = Vec::from_iter(items);
        // Each node begins with the next, so that not all send to the same node first.
        items.sort_by_key(|item| {
            (item.index + (group.len() - 1) * (node % GROUP_NODES + 1)) % group.len()
        });

        let (levels, mut represented) = (group_levels(topology), Vec::new());
        for item in items {
            let part = self.reduce_locally(member, item.owner..item.owner + 1);
            let representative = group[item.index % group.len()];
            match part {
                Some(part) if representative == rank => represented.push((item, part)),
                Some(part) => self.plan.send(1, part, [representative]),
                None if item.owner == rank => self.plan.recv(3 + levels, Output.block(0), member),
                None => {}
            }
        }
        for (item, part) in represented {
            let result = match item.owner {
                owner if owner == rank => Some(Output.block(0)),
                owner if topology.node_of(owner) == node => {
                    Some(Results.blocks(self.allocate([owner])))
                }
                _ => None,
            };
            let into = result.clone().filter(|_| levels == 0);
            let partial = self.reduce_group(&group, item.owner, &part, into);
            self.reduce_between_groups(item, &partial, result.as_ref());
            if let Some(result) = result.filter(|_| item.owner != rank) {
                self.plan.send(2 + levels, result, [item.owner]);
            }
        }
    }

    /// Takes this group's `partial` result up the tree. On the item's home it ends in `result`.
    fn reduce_between_groups(&mut self, item: Item, partial: &ChunkRef, result: Option<&ChunkRef>) {
        let (topology, rank) = (self.topology, self.plan.rank);
        let (nodes, levels) = (topology.nodes().len(), group_levels(topology));
        let own = topology.node_of(rank) / GROUP_NODES;
        // The few nodes of an incomplete group have several items each, so it represents no other.
        let eligible = (nodes / GROUP_NODES).max(item.home_group + 1);
        let represents = |group: usize, level: usize| {
            tree::representative(eligible, group >> level << level, level, item.home_group)
        };
        for level in 0..levels {
            let sibling = (own >> level ^ 1) << level;
            if sibling * GROUP_NODES >= nodes {
                continue;
            }
            let peer = item.representative(topology, represents(sibling, level));
            if represents(own, level + 1) != own {
                return self.plan.send(2 + level, partial.clone(), [peer]);
            }
            let into = result.filter(|_| level + 1 == levels).unwrap_or(partial);
            let pair = if own < sibling { [rank, peer] } else { [peer, rank] };
            self.plan.reduce(3 + level, into.clone(), &pair, partial);
        }
    }
}
