//! Collective algorithms as data.
//!
//! A [`Plan`] lists what one rank sends, receives, reduces and copies. It refers to *blocks*, which
//! are the per-rank parts of a buffer, and not to bytes. So one plan serves every type and count,
//! vector collectives too, in place or not. A [`Chunking`] then divides a call's blocks into
//! *chunks*, and the plan is run once for each *round*, which carries one chunk of every block. An
//! [`AlgorithmTable`] says which [`Algorithm`] builds the plan for which call.
//!
//! Rounds are pipelined. Each step of a plan has a *stage*, and *tick* `t` runs stage `s` of round
//! `t - s`. What is sent in one tick is received by the next, so ranks rarely wait for each other,
//! and a transport that can buffer the messages of two ticks cannot deadlock. On a long path,
//! [`Plan::stretched`] puts more ticks between the stages.
//!
//! With many ranks, a chunk of every block would be too much for one round. Such a plan has several
//! *passes*, each with steps for some of the blocks, and the rounds run them in turn.
//!
//! Every reduction combines a node's ranks in rank order, and then the nodes as the tree
//! `((0 + 1) + (2 + 3)) + 4`. A scan combines all ranks in rank order. So results are deterministic,
//! and do not depend on the algorithm.
//!
//! This crate is internal.

mod algorithm;
mod all_to_all;
mod builder;
mod chunking;
mod direct;
mod hierarchical;
mod lag;
mod plan;
mod scan;
mod sliced;
mod table;

pub use algorithm::Algorithm;
pub use chunking::{
    ChunkSchedule, Chunking, NETWORK_CHUNK_BYTES, ONE_WAY_CHUNK_BYTES, SingleChunk, Span,
    local_chunk_bytes, one_way_chunk_bytes,
};
pub use plan::{BufferKind, ChunkRef, Plan, ScratchUsage, Source, Step};
pub use table::{AlgorithmTable, thresholds};
