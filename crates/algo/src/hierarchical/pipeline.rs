//! Pipelined broadcasts of S bytes over H nodes, in which no node sends more than S bytes.

use iccl_core::Topology;

use super::rails;
use super::single_block::share_on_root_node;
use crate::BufferKind::{Input, Output};
use crate::Plan;
use crate::builder::PlanBuilder;

/// The place of a node in a tree. Nodes are numbered from the root's.
struct Place {
    /// The number of hops from the root's node.
    depth: usize,
    parent: Option<usize>,
    children: Vec<usize>,
}

/// A broadcast from each node to the next, which takes H - 1 steps.
pub(crate) fn chain(root: usize, rank: usize, topology: &Topology) -> Plan {
    let (nodes, node) = (topology.nodes().len(), number(root, rank, topology));
    let children = Vec::from_iter((node + 1 < nodes).then_some(node + 1));
    plan(
        root,
        rank,
        topology,
        nodes - 1,
        &[Place { depth: node, parent: node.checked_sub(1), children }],
    )
}

/// A broadcast along two binary trees, each of which carries half of the data (Sanders, Speck and
/// Träff, 2009). It takes [`tree_depth`] steps.
///
/// The root's node feeds two heaps of the other nodes, one in ascending and one in descending order.
/// Only the first half of a heap has children, so no node has them in both.
pub(crate) fn double_binary_tree(root: usize, rank: usize, topology: &Topology) -> Plan {
    let (nodes, node) = (topology.nodes().len(), number(root, rank, topology));
    let place = |is_descending: bool| {
        // It maps nodes to positions in the heap, and back.
        let map = |node: usize| if is_descending { (nodes - node) % nodes } else { node };
        let position = map(node);
        let children = (2 * position).max(1)..nodes.min(2 * position + 2);
        Place {
            depth: tree_depth(position + 1),
            parent: (position > 0).then(|| map(position / 2)),
            children: children.map(map).collect(),
        }
    };
    plan(root, rank, topology, tree_depth(nodes), &[place(false), place(true)])
}

/// The number of steps of [`double_binary_tree`].
pub(crate) fn tree_depth(nodes: usize) -> usize {
    super::tree::levels(nodes)
}

/// The number of `rank`'s node, counted from the root's.
fn number(root: usize, rank: usize, topology: &Topology) -> usize {
    let nodes = topology.nodes().len();
    (topology.node_of(rank) + nodes - topology.node_of(root)) % nodes
}

/// Each rail sends a slice down each of the trees, which have `depth`, and in which this rank's
/// node has `places`.
fn plan(root: usize, rank: usize, topology: &Topology, depth: usize, places: &[Place]) -> Plan {
    let mut plan = PlanBuilder::new(rank);
    let (rails, own_node) = (rails::max_rails(topology), number(root, rank, topology));
    let slices = rails * places.len();
    let readers = share_on_root_node(&mut plan, root, topology.local_peers(rank), slices);
    for rail in 0..rails {
        let member = |node: usize| {
            let node = (topology.node_of(root) + node) % topology.nodes().len();
            rails::member(topology, root, rail, node)
        };
        let own_slices = rail * places.len()..(rail + 1) * places.len();
        for (slice, place) in own_slices.clone().zip(places).filter(|_| member(own_node) == rank) {
            if let Some(parent) = place.parent {
                plan.recv(1 + place.depth, Output.block(slice), member(parent));
            }
            for &child in &place.children {
                let buffer = if rank == root { Input } else { Output };
                plan.send(1 + place.depth, buffer.block(slice), [member(child)]);
            }
        }
        let chunks = Output.blocks(own_slices);
        plan.multicast(1 + depth, chunks.clone().on(member(own_node)), readers, chunks);
    }
    Plan {
        slices: Some(slices),
        network_stages: 1..1 + depth,
        keeps_what_it_sends: true,
        ..plan.finish(slices)
    }
}
