//! An all-gather over H nodes that sends from and receives into the caller's buffers.
//!
//! It is Bruck's concatenation with a radix of 8. In pass `d`, each node receives the blocks of the
//! node that is `d` before it. They make one hop for each non-zero digit of `d`, lowest digit first,
//! so there are log8 H steps, and up to 8 nodes simply exchange their blocks. For any H, every node
//! sends and receives the blocks of H - 1 nodes, one chunk on each rail in a round.

use iccl_core::Topology;

use super::rails;
use crate::BufferKind::{Input, Output};
use crate::Plan;
use crate::builder::{PlanBuilder, others};

/// A larger radix would take fewer steps, but more connections.
const RADIX: usize = 8;

pub(crate) fn plan(rank: usize, topology: &Topology) -> Plan {
    let mut plan = PlanBuilder::new(rank);
    let (nodes, rails) = (topology.nodes(), rails::max_rails(topology));
    let (node, local_peers) = (topology.node_of(rank), topology.local_peers(rank));
    let before = |distance: usize| &nodes[(node + nodes.len() - distance) % nodes.len()];
    let readers = || others(local_peers, rank).map(|(_, peer)| peer);
    let steps = (nodes.len() - 1).ilog(RADIX) as usize + 1;
    // The ranks that a node has beyond one for each rail take further passes.
    let pass =
        |local_rank: usize, distance: usize| local_rank / rails * (nodes.len() - 1) + distance - 1;

    for (local_rank, &owner) in local_peers.iter().enumerate() {
        plan.pass = pass(local_rank, 1);
        if owner == rank {
            plan.send(0, Input.block(0), readers());
        } else {
            plan.recv(1, Output.block(owner), owner);
        }
    }

    let own_rail = topology.local_rank(rank);
    let on_own_rail = |distance| {
        let ranks = if own_rail < rails { &before(distance)[..] } else { &[] };
        ranks.iter().copied().enumerate().skip(own_rail).step_by(rails)
    };
    for distance in 1..nodes.len() {
        let digit = distance.ilog(RADIX);
        let (stage, travelled) = (1 + digit as usize, distance % RADIX.pow(digit));
        let hop = distance - travelled;
        for (local_rank, owner) in on_own_rail(travelled) {
            plan.pass = pass(local_rank, distance);
            let chunk = if owner == rank { Input.block(0) } else { Output.block(owner) };
            plan.send(stage, chunk, [before(nodes.len() - hop)[own_rail]]);
        }
        for (local_rank, owner) in on_own_rail(distance) {
            plan.pass = pass(local_rank, distance);
            plan.recv(stage + 1, Output.block(owner), before(hop)[own_rail]);
            plan.send(1 + steps, Output.block(owner), readers());
        }
        for (local_rank, &owner) in before(distance).iter().enumerate() {
            plan.pass = pass(local_rank, distance);
            if local_rank % rails != own_rail {
                plan.recv(2 + steps, Output.block(owner), local_peers[local_rank % rails]);
            }
        }
    }
    plan.pass = 0;
    plan.copy(1, Output.block(rank), Input.block(0));

    let passes = rails::max_local_ranks(topology).div_ceil(rails) * (nodes.len() - 1);
    // Within a node, a rank sends its own chunk and one that it has received.
    let load = steps.max(if topology.size() > nodes.len() { 2 } else { 1 });
    Plan { passes, network_stages: 1..1 + steps, keeps_what_it_sends: true, ..plan.finish(load) }
}
