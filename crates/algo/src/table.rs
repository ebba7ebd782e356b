//! Which algorithm serves which call.

use iccl_core::{Op, OpKind, Topology};

use crate::all_to_all::PACE;
use crate::cut::{LOCAL_CHUNK_BYTES, NETWORK_CHUNK_BYTES};
use crate::{Algorithm, Cut};

/// A reduction on one host is sliced once a rank would otherwise read this many bytes too many:
/// about what a second step costs.
const SLICING_SAVES: usize = 16 << 10;

/// The bytes that a network moves in the time that it takes to deliver a message at all. This is an
/// estimate, from 10 µs and 25 Gbit/s; the choices between hosts follow from it.
const NETWORK_STEP_BYTES: usize = 32 << 10;

/// What a broadcast's chain holds up on each host while it fills.
const CHAIN_LINK_BYTES: usize = 512 << 10;

/// The algorithms of one communicator. It depends only on what all ranks agree on.
#[derive(Clone, Debug)]
pub struct Table(Vec<Vec<(usize, Algorithm)>>);

impl Table {
    /// The library's choices for `topology`.
    pub fn new(topology: &Topology) -> Self {
        Self(OpKind::ALL.iter().map(|&kind| rows(kind, topology)).collect())
    }

    /// The algorithms for `kind`, each with the least bytes in a block for which it is chosen. The
    /// first row that fits counts; the very first also serves uneven calls.
    pub fn rows(&self, kind: OpKind) -> &[(usize, Algorithm)] {
        &self.0[kind as usize]
    }

    /// The algorithm for `op`.
    #[inline]
    pub fn choose(&self, op: &Op) -> Algorithm {
        // The ranks of an uneven call know different counts, so those cannot decide.
        let bytes = if op.uneven { usize::MAX } else { op.count * op.dtype.size() };
        let row = self.rows(op.kind).iter().find(|(least, _)| bytes >= *least);
        row.map_or(Algorithm::Direct, |(_, algorithm)| *algorithm)
    }
}

fn rows(kind: OpKind, topology: &Topology) -> Vec<(usize, Algorithm)> {
    use {Algorithm::*, OpKind::*};
    let (size, hosts) = (topology.size(), topology.hosts().len());
    // Forwarding a block adds its bytes to each of a logarithmic number of steps.
    let worth_forwarding = NETWORK_STEP_BYTES / 8 / (size.ilog2() as usize).max(1);
    match kind {
        Send | Recv => vec![],
        AllReduce | Reduce if hosts == 1 && size > 2 => {
            vec![(SLICING_SAVES / (size - 2), Sliced), (0, Direct)]
        }
        _ if hosts == 1 => vec![(0, Direct)],
        Barrier => vec![(0, Tree)],
        AllReduce | Reduce => vec![(NETWORK_STEP_BYTES, Halving), (0, Tree)],
        Broadcast if hosts == 2 => vec![(NETWORK_STEP_BYTES, Chain), (0, Tree)],
        Broadcast => {
            vec![((hosts - 2) * CHAIN_LINK_BYTES, Chain), (NETWORK_STEP_BYTES, Halving), (0, Tree)]
        }
        AllGather | ReduceScatter => vec![(0, Halving)],
        Gather | Scatter => vec![(worth_forwarding, Direct), (0, Tree)],
        AllToAll if size > PACE => vec![(worth_forwarding, Paced), (0, Bruck)],
        AllToAll => vec![(0, Paced)],
    }
}

/// The block lengths in bytes around which a collective changes its algorithm or needs another
/// round. Tests aim at them.
pub fn thresholds(kind: OpKind, topology: &Topology) -> Vec<usize> {
    let mut thresholds = Vec::new();
    for (least, algorithm) in rows(kind, topology) {
        thresholds.extend(Some(least).filter(|&least| least > 0));
        let Some(plan) = algorithm.plan(kind, 0, 0, topology) else { continue };
        for longest in [LOCAL_CHUNK_BYTES, NETWORK_CHUNK_BYTES] {
            let chunk_bytes = Cut::chunk_bytes(&plan, longest);
            thresholds.extend(chunk_bytes.map(|bytes| bytes * plan.slices.unwrap_or(1)));
        }
    }
    thresholds.sort_unstable();
    thresholds.dedup();
    thresholds
}
