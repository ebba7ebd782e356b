//! Which rank carries which items between nodes, and the phases from which plans are built.
//!
//! An *item* is a slice or a rank's block. Its *home* is the node where its reduction ends and its
//! distribution begins. Each phase starts in the stage that it is given, and returns the stage in
//! which its data has arrived.

use std::ops::Range;

use iccl_core::Topology;

use super::tree::{self, Edge};
use crate::BufferKind::{self, Partials};
use crate::builder::PlanBuilder;

/// One rank's view of the rails, and its plan so far.
pub(super) struct Rails<'a> {
    pub plan: PlanBuilder,
    topology: &'a Topology,
    root: usize,
    /// Each rail's items.
    spans: Vec<Range<usize>>,
    /// The rail that this rank is a member of.
    own: Option<usize>,
    /// The edges of that rail which end on this node.
    edges: Vec<Edge>,
}

/// More rails than this would only make chunks smaller, since a node's rails share the credits of
/// shared memory.
const MAX_RAILS: usize = 64;

/// The largest possible number of rails: the node with the fewest ranks has one member for each.
pub(super) fn max_rails(topology: &Topology) -> usize {
    topology.nodes().iter().map(Vec::len).fold(MAX_RAILS, usize::min)
}

/// The most ranks that any node has.
pub(super) fn max_local_ranks(topology: &Topology) -> usize {
    topology.nodes().iter().map(Vec::len).fold(1, usize::max)
}

/// The most items that a rank sends within its node, if there are `rails` with `items` each. It
/// sends each item at most once, and then the items of its own rail.
pub(super) fn local_load(topology: &Topology, rails: usize, items: usize) -> usize {
    if topology.size() > topology.nodes().len() { (rails + 1) * items } else { 0 }
}

/// The member of `rail` on `node`. `root` is a member of the first rail.
pub(super) fn member(topology: &Topology, root: usize, rail: usize, node: usize) -> usize {
    let ranks = &topology.nodes()[node];
    let first = if node == topology.node_of(root) { topology.local_rank(root) } else { 0 };
    ranks[(first + rail) % ranks.len()]
}

impl<'a> Rails<'a> {
    /// Creates a rail for each entry of `homes`, which lists the homes of that rail's items in the
    /// order of [`tree::sort_key`]. The phases add their steps to `plan`.
    pub(super) fn new(
        plan: PlanBuilder,
        root: usize,
        topology: &'a Topology,
        homes: &[Vec<usize>],
    ) -> Self {
        let (rank, node) = (plan.rank, topology.node_of(plan.rank));
        let mut rails =
            Self { plan, topology, root, spans: Vec::new(), own: None, edges: Vec::new() };
        let mut items = 0;
        for (rail, homes) in homes.iter().enumerate() {
            if rails.member(rail, node) == rank {
                rails.own = Some(rail);
                rails.edges = tree::edges(topology.nodes().len(), items, homes, Some(node));
            }
            rails.spans.push(items..items + homes.len());
            items += homes.len();
        }
        rails
    }

    pub(super) fn member(&self, rail: usize, node: usize) -> usize {
        member(self.topology, self.root, rail, node)
    }

    /// Each rail's member on this node, with its items.
    pub(super) fn local_members(&self) -> Vec<(usize, Range<usize>)> {
        let node = self.topology.node_of(self.plan.rank);
        let member = |(rail, span): (usize, &Range<usize>)| (self.member(rail, node), span.clone());
        self.spans.iter().enumerate().map(member).collect()
    }

    /// Reduces every rank's `input`, leaving each item in `result` on its home.
    pub(super) fn reduce(&mut self, stage: usize, input: BufferKind, result: BufferKind) -> usize {
        let rank = self.plan.rank;
        for (member, items) in self.local_members() {
            if member == rank {
                let (ranks, own) = (self.topology.local_peers(rank), input.blocks(items.clone()));
                self.plan.reduce(stage + 1, Partials.blocks(items), ranks, &own);
            } else {
                self.plan.send(stage, input.blocks(items), [member]);
            }
        }
        for edge in &self.edges {
            let (near, far) = self.ends(edge);
            let (stage, partials) = (stage + 1 + edge.level, Partials.blocks(edge.items.clone()));
            if far == rank {
                self.plan.send(stage, partials, [near]);
            } else {
                let buffer = if edge.level + 1 == self.levels() { result } else { Partials };
                let pair = if edge.near < edge.far { [near, far] } else { [far, near] };
                self.plan.reduce(stage + 1, buffer.blocks(edge.items.clone()), &pair, &partials);
            }
        }
        stage + 1 + self.levels()
    }

    /// Brings each item in `buffer` from the root's node to its home.
    pub(super) fn scatter(&mut self, stage: usize, buffer: BufferKind) -> usize {
        let source = self.topology.node_of(self.root);
        for edge in self.edges.iter().filter(|edge| edge.leads_to(source)) {
            let ((near, far), items) = (self.ends(edge), buffer.blocks(edge.items.clone()));
            self.plan.transfer(stage + edge.level, items.clone().on(far), items.on(near));
        }
        stage + self.levels()
    }

    /// Brings each item in `buffer` from its home to the nodes of `destinations`.
    pub(super) fn distribute(
        &mut self,
        stage: usize,
        buffer: BufferKind,
        destinations: Destinations,
    ) -> usize {
        let (end, root) = (stage + self.levels(), self.topology.node_of(self.root));
        let is_needed = |edge: &&Edge| match destinations {
            Destinations::All => true,
            Destinations::Root => edge.leads_to(root),
            Destinations::NotYetServed => !edge.leads_to(root),
        };
        for edge in self.edges.iter().rev().filter(is_needed) {
            let ((near, far), items) = (self.ends(edge), buffer.blocks(edge.items.clone()));
            self.plan.transfer(end - 1 - edge.level, items.clone().on(near), items.on(far));
        }
        end
    }

    fn levels(&self) -> usize {
        tree::levels(self.topology.nodes().len())
    }

    /// The ranks at the near and the far end of one of this rank's edges.
    fn ends(&self, edge: &Edge) -> (usize, usize) {
        let rail = self.own.unwrap_or(0);
        (self.member(rail, edge.near), self.member(rail, edge.far))
    }
}

/// The nodes to which [`Rails::distribute`] brings the items.
#[derive(Clone, Copy)]
pub(super) enum Destinations {
    All,
    Root,
    /// The nodes that an item has not passed through in [`Rails::scatter`].
    NotYetServed,
}
