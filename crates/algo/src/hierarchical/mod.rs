//! Hierarchical plans for several nodes: shared memory within each node, and only reduced or needed
//! data between nodes.
//!
//! The data is divided over *rails*. A rail has one member rank on each node, which does that
//! node's share of the rail's work, so the ranks of a node use the network in parallel. Along a
//! rail, reductions follow the `tree` that fixes their order.
//!
//! - `single_block` has the collectives on one block: all-reduce, reduce and broadcast.
//! - `blocks` has those with a small block for each rank, which are packed into few messages.
//! - `doubling` has the all-reduce with the fewest steps.
//! - `all_gather`, `pairwise` and `pipeline` have the all-gather, the reductions and the broadcasts
//!   for large calls, which send chunks from where they lie.

pub(crate) mod all_gather;
pub(crate) mod blocks;
pub(crate) mod doubling;
pub(crate) mod pairwise;
pub(crate) mod pipeline;
mod rails;
pub(crate) mod single_block;
mod tree;
