//! The operations that can be measured, and how their bandwidth is counted.

use std::fmt;

/// Who sends what to whom.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    AllReduce,
    Reduce,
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
    /// Whether the ranks' blocks differ in length.
    pub uneven: bool,
}

impl Operation {
    pub(crate) const ALL: &[Self] = &[
        Self::even("all_reduce", Kind::AllReduce),
        Self::even("reduce", Kind::Reduce),
        Self::even("broadcast", Kind::Broadcast),
        Self::even("all_gather", Kind::AllGather),
        Self::uneven("all_gather_v", Kind::AllGather),
        Self::even("gather", Kind::Gather),
        Self::uneven("gather_v", Kind::Gather),
        Self::even("scatter", Kind::Scatter),
        Self::uneven("scatter_v", Kind::Scatter),
        Self::even("reduce_scatter", Kind::ReduceScatter),
        Self::uneven("reduce_scatter_v", Kind::ReduceScatter),
        Self::even("all_to_all", Kind::AllToAll),
        Self::uneven("all_to_all_v", Kind::AllToAll),
        Self::even("barrier", Kind::Barrier),
        Self::even("sendrecv", Kind::SendRecv),
        Self::even("pingpong", Kind::PingPong),
    ];

    const fn even(name: &'static str, kind: Kind) -> Self {
        Self { name, kind, uneven: false }
    }

    const fn uneven(name: &'static str, kind: Kind) -> Self {
        Self { name, kind, uneven: true }
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name)
    }
}

impl Kind {
    pub(crate) fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter)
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
