//! The algorithms, and the collectives for which each has a plan.

use std::fmt;

use iccl_core::{OpKind, Topology};

use crate::{Plan, all_to_all, direct, hierarchical, scan, sliced};

/// The most chunks that a plan packs into the messages of a tick. That many chunks of 128 bytes fit
/// the credits.
const MAX_PACKED_CHUNKS: usize = 4096;

/// A family of plans. Its name in lower case is the one that settings use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    /// Every block goes straight to the ranks that need it.
    Direct,
    /// Within one node, a direct reduce-scatter and then a direct all-gather or gather.
    Sliced,
    /// Between nodes, a binomial tree or recursive doubling with one rank per node, which takes the
    /// fewest steps.
    Tree,
    /// Between nodes, recursive halving and doubling with several ranks per node.
    Halving,
    /// A pipelined broadcast from each node to the next, or scan from each rank to the next.
    Chain,
    /// A throttled pairwise all-to-all, with a few peers at a time.
    Paced,
    /// Bruck's all-to-all, which forwards blocks and takes a logarithmic number of messages.
    Bruck,
    /// Between nodes, direct exchanges among a few nodes at a time, in which each message is one
    /// chunk of the caller's buffer.
    Pairwise,
    /// A pipelined broadcast along two binary trees of nodes, each of which carries half the data.
    Binary,
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl Algorithm {
    /// Every family.
    pub const ALL: &[Self] = {
        use Algorithm::*;
        &[Direct, Sliced, Tree, Halving, Chain, Paced, Bruck, Pairwise, Binary]
    };

    /// The plan of `rank` for a collective, if this algorithm has one. `root` is 0 for a collective
    /// without a root.
    pub fn plan(self, kind: OpKind, root: usize, rank: usize, topology: &Topology) -> Option<Plan> {
        self.plan_packing(MAX_PACKED_CHUNKS, kind, root, rank, topology)
    }

    /// [`Self::plan`] with another limit on the chunks that are packed together, which is a power
    /// of two. A low one lets tests see, on a few ranks, the plans that many ranks get.
    pub fn plan_packing(
        self,
        max_chunks: usize,
        kind: OpKind,
        root: usize,
        rank: usize,
        topology: &Topology,
    ) -> Option<Plan> {
        use OpKind::*;
        let (size, one_node) = (topology.size(), topology.nodes().len() == 1);
        let ranks = &Vec::from_iter(0..size);
        Some(match (self, kind, one_node) {
            (_, Send | Recv, _) => return None,
            (Self::Direct, Scan | ExclusiveScan, true) => scan::direct(kind, rank, ranks),
            (Self::Sliced, Scan | ExclusiveScan, true) => scan::sliced(kind, rank, ranks),
            (Self::Tree, Scan | ExclusiveScan, false) => {
                scan::grouped(kind, rank, size, size.next_power_of_two().min(max_chunks))
            }
            (Self::Chain, Scan | ExclusiveScan, false) => scan::grouped(kind, rank, size, 1),
            (Self::Direct, _, true) | (Self::Direct, Gather | Scatter, false) => {
                direct::plan(kind, root, rank, ranks)
            }
            (Self::Sliced, AllReduce, true) => sliced::plan(rank, ranks, ranks),
            (Self::Sliced, Reduce, true) => sliced::plan(rank, ranks, &[root]),
            (Self::Tree, AllReduce | Barrier, false) => {
                hierarchical::doubling::plan(rank, topology)
            }
            (Self::Tree, Reduce | Broadcast, false) => {
                hierarchical::single_block::binomial(kind, root, rank, topology)
            }
            (Self::Halving, AllReduce | Reduce | Broadcast, false) => {
                hierarchical::single_block::halving(kind, root, rank, topology, max_chunks)
            }
            (Self::Tree, Gather | Scatter, false)
            | (Self::Halving, AllGather | ReduceScatter, false) => {
                hierarchical::blocks::plan(kind, root, rank, topology, max_chunks)
            }
            (Self::Pairwise, AllGather, false) => hierarchical::all_gather::plan(rank, topology),
            (Self::Pairwise, ReduceScatter, false) => {
                hierarchical::pairwise::reduce_scatter(rank, topology)
            }
            (Self::Pairwise, AllReduce, false) => {
                return hierarchical::pairwise::all_reduce(rank, topology);
            }
            (Self::Chain, Broadcast, false) => hierarchical::pipeline::chain(root, rank, topology),
            (Self::Binary, Broadcast, false) => {
                hierarchical::pipeline::double_binary_tree(root, rank, topology)
            }
            (Self::Paced, AllToAll, _) => all_to_all::paced(rank, size),
            (Self::Bruck, AllToAll, _) => all_to_all::bruck(rank, size, max_chunks),
            _ => return None,
        })
    }
}
