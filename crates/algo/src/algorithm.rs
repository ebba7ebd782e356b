//! Which algorithm serves which call.

use iccl_core::{Op, OpKind, Topology};

use crate::{Cut, Plan, direct, sliced};

/// A family of plans.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    /// Every block goes straight to the ranks that need it.
    Direct,
    /// Each rank reduces one slice, and the slices are gathered.
    Sliced,
}

/// An all-reduce is sliced once each rank would otherwise read this many bytes too many: about
/// what a second step costs. Measured with `iccl-bench all_reduce`.
const SLICING_SAVES: usize = 16 << 10;

impl Algorithm {
    /// Every family.
    pub const ALL: &[Self] = &[Self::Direct, Self::Sliced];

    /// The algorithm for `op`. It depends only on what all ranks agree on.
    #[inline]
    pub fn choose(op: &Op, topology: &Topology) -> Self {
        let spare_reads =
            (op.count * op.dtype.size()).saturating_mul(topology.size().saturating_sub(2));
        match op.kind {
            OpKind::AllReduce if spare_reads >= SLICING_SAVES => Self::Sliced,
            _ => Self::Direct,
        }
    }

    /// The plan of `rank` for a collective, if this family has one. `root` is 0 if there is none.
    pub fn plan(self, kind: OpKind, root: usize, rank: usize, topology: &Topology) -> Option<Plan> {
        let ranks = topology.neighbours(rank);
        match (self, kind) {
            (_, OpKind::Send | OpKind::Recv) => None,
            (Self::Direct, _) => Some(direct::plan(kind, root, rank, ranks)),
            (Self::Sliced, OpKind::AllReduce) => Some(sliced::all_reduce(rank, ranks)),
            (Self::Sliced, _) => None,
        }
    }
}

/// The block lengths in bytes around which a collective changes its algorithm or needs another
/// round. Tests aim at them.
pub fn thresholds(kind: OpKind, topology: &Topology) -> Vec<usize> {
    let plans = Algorithm::ALL.iter().filter_map(|algorithm| algorithm.plan(kind, 0, 0, topology));
    let rounds = plans.map(|plan| Cut::chunk_bytes(&plan) * plan.slices.unwrap_or(1));
    let slicing = SLICING_SAVES.checked_div(topology.size().saturating_sub(2));
    rounds.chain(slicing.filter(|_| kind == OpKind::AllReduce)).collect()
}
