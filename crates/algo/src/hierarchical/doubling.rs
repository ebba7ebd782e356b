//! All-reduce by recursive doubling between the first ranks of H nodes. With no data, it is a
//! barrier.
//!
//! It takes ceil(log H) steps of the whole buffer. After each, every node of a subtree has that
//! subtree's result. If H is not a power of two, some right halves are smaller than their left
//! halves. Such a half is finished early, so its result spreads through the left half, by doubling,
//! while that is still being reduced.

use iccl_core::Topology;
use iccl_reduce::Form;

use super::tree;
use crate::BufferKind::{Input, Output, Partials};
use crate::builder::PlanBuilder;
use crate::{Plan, Source};

pub(crate) fn plan(rank: usize, topology: &Topology) -> Plan {
    let mut plan = PlanBuilder::new(rank);
    let (local_peers, nodes) = (topology.local_peers(rank), topology.nodes().len());
    let (levels, output) = (tree::levels(nodes), Output.block(0));
    if rank == local_peers[0] {
        plan.reduce(1, Partials.block(0), local_peers, &Input.block(0));
        for level in 0..levels {
            join(&mut plan, topology, level);
        }
    } else {
        plan.send(0, Input.block(0), [local_peers[0]]);
    }
    plan.multicast(1 + levels, output.clone().on(local_peers[0]), local_peers, output);
    let load = if nodes.is_power_of_two() { levels } else { 2 * levels };
    Plan { network_stages: 1..1 + levels, widens: true, ..plan.finish(load) }
}

/// Joins the two halves of this node's subtree at `level`, which is sent in stage 1 + `level`.
fn join(plan: &mut PlanBuilder, topology: &Topology, level: usize) {
    let (nodes, node, half) = (topology.nodes().len(), topology.node_of(plan.rank), 1 << level);
    let (left, right, index) = (node & !(2 * half - 1), node & !(half - 1) | half, node % half);
    if right >= nodes {
        return;
    }
    let first_rank = |node: usize| topology.nodes()[node][0];
    let (own, early) = (Partials.block(0), Partials.block(1));
    let result = if level + 1 == tree::levels(nodes) { Output.block(0) } else { own.clone() };
    // The right half has its result after `ready` levels, and then sends it to 2^`ready` nodes.
    let right_nodes = half.min(nodes - right);
    let ready = tree::levels(right_nodes);

    if node >= right {
        for to in (index..1 << ready).step_by(right_nodes) {
            plan.send(1 + ready, own.clone(), [first_rank(left + to)]);
        }
        return plan.reduce(2 + level, result, &[first_rank(left + index), plan.rank], &own);
    }
    if index < right_nodes {
        plan.send(1 + level, own.clone(), [first_rank(right + index)]);
    }
    // The level in which the right half's result is sent to this node, and who sends it.
    let (sent, from) = match tree::levels(index + 1) {
        bits if bits <= ready => (ready, right + index % right_nodes),
        bits => (bits, node - (1 << (bits - 1))),
    };
    let mut other = Source::Peer(first_rank(from));
    if sent < level {
        plan.recv(2 + sent, early.clone(), first_rank(from));
        for bit in sent..level {
            plan.send(2 + bit, early.clone(), [first_rank(node + (1 << bit))]);
        }
        other = Source::Local(early);
    }
    plan.reduce_sources(2 + level, result, vec![Source::Local(own), other], Form::Partial);
}
