//! The operations that can be measured, and how their bandwidth is counted.

use std::fmt;

use comm::{DataType, ReduceOp};

/// The communication pattern of an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    AllReduce,
    Reduce,
    Scan,
    Broadcast,
    AllGather,
    Gather,
    Scatter,
    ReduceScatter,
    AllToAll,
    Barrier,
    /// Each rank sends to the next and receives from the one before, in one group.
    SendRecv,
    /// The first rank and the last take turns to send. The others wait.
    PingPong,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Operation {
    pub name: &'static str,
    pub kind: Kind,
    /// Whether this is the vector (`_v`) form, in which the ranks' blocks differ in length.
    pub is_vector: bool,
}

impl Operation {
    pub(crate) const ALL: &[Self] = &[
        Self::regular("all_reduce", Kind::AllReduce),
        Self::regular("reduce", Kind::Reduce),
        Self::regular("broadcast", Kind::Broadcast),
        Self::regular("all_gather", Kind::AllGather),
        Self::vector("all_gather_v", Kind::AllGather),
        Self::regular("gather", Kind::Gather),
        Self::vector("gather_v", Kind::Gather),
        Self::regular("scatter", Kind::Scatter),
        Self::vector("scatter_v", Kind::Scatter),
        Self::regular("reduce_scatter", Kind::ReduceScatter),
        Self::vector("reduce_scatter_v", Kind::ReduceScatter),
        Self::regular("all_to_all", Kind::AllToAll),
        Self::vector("all_to_all_v", Kind::AllToAll),
        Self::regular("scan", Kind::Scan),
        Self::regular("barrier", Kind::Barrier),
        Self::regular("sendrecv", Kind::SendRecv),
        Self::regular("pingpong", Kind::PingPong),
    ];

    const fn regular(name: &'static str, kind: Kind) -> Self {
        Self { name, kind, is_vector: false }
    }

    const fn vector(name: &'static str, kind: Kind) -> Self {
        Self { name, kind, is_vector: true }
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name)
    }
}

impl Kind {
    pub(crate) fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter | Self::Scan)
    }

    /// Whether a reduction of this kind can combine `dtype` by `op`.
    pub(crate) fn takes(self, dtype: DataType, op: ReduceOp) -> bool {
        op.suits(dtype) && (self, op) != (Self::Scan, ReduceOp::Avg)
    }

    pub(crate) fn is_rooted(self) -> bool {
        matches!(self, Self::Reduce | Self::Broadcast | Self::Gather | Self::Scatter)
    }

    /// Whether the larger buffer has a block for each rank.
    pub(crate) fn has_blocks(self) -> bool {
        use Kind::*;
        matches!(self, AllGather | Gather | Scatter | ReduceScatter | AllToAll)
    }

    pub(crate) fn has_in_place_form(self) -> bool {
        !matches!(self, Self::Barrier | Self::SendRecv | Self::PingPong)
    }

    /// Bus bandwidth over algorithm bandwidth: the share of the buffer that has to cross the
    /// busiest link, which makes figures comparable between numbers of ranks.
    pub(crate) fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            Self::AllReduce => 2.0 * others,
            _ if self.has_blocks() => others,
            _ => 1.0,
        }
    }
}
