//! Proves at start-up that a transport carries packets between nodes.
//!
//! Each rank sends a request to one rank of the next node, which replies. So every rank's adapter is
//! tried, at the cost of one connection for each.

use std::time::Duration;

use bytemuck::Zeroable;
use iccl_core::clock::Deadline;
use iccl_core::transport::{Header, Lane, Transport};
use iccl_core::{ErrorDetail, Result, Topology};
use iccl_os::idle;

const LANE: Lane = Lane::PointToPoint;
const REQUEST: u64 = 0;
const REPLY: u64 = 1;

/// The rank of the next node that `rank` turns to.
pub(super) fn partner(topology: &Topology, rank: usize) -> usize {
    let nodes = topology.nodes();
    let next = &nodes[(topology.node_of(rank) + 1) % nodes.len()];
    next[topology.local_rank(rank) % next.len()]
}

/// Returns once `rank` has its reply and has sent those that it owes. Where packets are lost, that
/// takes a small part of the communicator's `timeout`, which is 10 seconds by default.
pub(super) fn make(
    transport: &mut dyn Transport,
    topology: &Topology,
    rank: usize,
    timeout: Duration,
) -> Result<()> {
    let limit = (timeout / 60).clamp(Duration::from_secs(5), Duration::from_secs(60));
    let limit = limit.min(timeout / 2);
    let (deadline, own_partner) = (Deadline::after(limit), partner(topology, rank));
    let callers = (0..topology.size()).filter(|&caller| partner(topology, caller) == rank);
    let mut awaited = Vec::from_iter([own_partner].into_iter().chain(callers));
    let mut unsent = vec![(own_partner, REQUEST)];
    idle::wait_until(|| {
        for index in (0..awaited.len()).rev() {
            let peer = awaited[index];
            let Some(header) = transport.peek(LANE, peer)? else { continue };
            if transport.receive(LANE, peer, &mut [])? {
                awaited.swap_remove(index);
                unsent.extend((header.seq == REQUEST).then_some((peer, REPLY)));
            }
        }
        while let Some(&(peer, seq)) = unsent.last()
            && transport.send(LANE, &[peer], &Header { seq, ..Header::zeroed() }, &[])?
        {
            unsent.pop();
        }
        transport.flush()?;
        match awaited.first().or(unsent.first().map(|(peer, _)| peer)) {
            Some(peer) if deadline.has_passed() => {
                let problem = format!("no packet came from rank {peer} within {limit:.0?}");
                Err(ErrorDetail::Unsupported(problem).into())
            }
            late => Ok(late.is_none()),
        }
    })
}
