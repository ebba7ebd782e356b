//! Chooses how a collective travels. Ranks whose calls match choose matching routes.

use iccl_compose::longest_block;
use iccl_core::{DataType, Memory, Op, ReduceOp};

use crate::rank::Rank;
use crate::round::max_blocks;
use crate::setup::layout::Mode;

/// Up to this size, one call on the host is faster than the three phases of [`Route::Islands`].
pub(crate) const MAX_SMALL_BYTES: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    /// Staged as a single call on the host. A rank whose buffers are in host memory simply makes
    /// its call.
    HostCall,
    /// Staged as a precheck, followed by one call on the host for each chunk.
    Chunked,
    /// Staged as a precheck, followed by rounds on slots that all ranks share.
    SharedSlots,
    /// Hierarchical: after a precheck, the vendor libraries work within islands, and the host
    /// between them.
    Islands,
    /// Run by the backend of an island that has all ranks.
    Direct,
}

impl Route {
    #[inline]
    pub(crate) fn of(op: &Op, rank: &Rank) -> Self {
        // With pairwise counts, no rank knows the others' lengths or kinds of memory.
        let is_known = !op.has_pairwise_counts();
        let max_len = longest_block(op).saturating_mul(op.dtype.size());
        let fits = |capacity: usize| {
            is_known && max_len.saturating_mul(max_blocks(op.kind, rank.size())) <= capacity
        };
        // Only the host backend scales or scans staged data.
        let needs_host_backend = op.scale.is_some() || op.kind.is_scan();
        let reduces = |reduce| rank.layout.reductions.has(op.dtype, reduce);
        if is_known && max_len == 0 {
            return Self::HostCall;
        }
        match rank.layout.mode {
            Mode::Vendor | Mode::Ipc if is_known && op.memory == Memory::Host => Self::HostCall,
            Mode::Vendor | Mode::Ipc if rank.intra().is_some_and(|it| it.supports(op)) => {
                Self::Direct
            }
            _ if needs_host_backend && fits(rank.chunk) => Self::HostCall,
            _ if needs_host_backend => Self::Chunked,
            Mode::Islands
                if !fits(MAX_SMALL_BYTES)
                    && op.reduce.is_none_or(|it| partial_op(op.dtype, it).is_some_and(reduces)) =>
            {
                Self::Islands
            }
            _ if fits(rank.chunk) => Self::HostCall,
            _ if rank.shared_slots.is_some() => Self::SharedSlots,
            _ => Self::Chunked,
        }
    }
}

/// The operator that reduces a subset of the ranks. An average has none if its sum could overflow.
#[inline]
pub(crate) fn partial_op(dtype: DataType, reduce: ReduceOp) -> Option<ReduceOp> {
    match (dtype, reduce) {
        (DataType::Bf16 | DataType::F32 | DataType::F64, ReduceOp::Avg) => Some(ReduceOp::Sum),
        (_, ReduceOp::Avg | ReduceOp::WrappingAvg) => None,
        _ => Some(reduce),
    }
}

/// Whether `op` gives a stream anything to do.
#[inline]
pub(crate) fn uses_device(op: &Op) -> bool {
    op.memory == Memory::Device && longest_block(op) > 0
}
