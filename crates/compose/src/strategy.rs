//! Which of a library's collectives make up a call.

use iccl_core::{DataType, Op, OpKind, ReduceOp};

/// Up to this many bytes from all ranks together, one gather is faster than two collectives that
/// move less data.
const MAX_GATHER_BYTES: usize = 16 << 10;

/// How to get a call's result from a library that may lack its type or its operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Strategy {
    /// The library's collective of the same kind moves the bytes.
    Move,
    /// The library's collective of the same kind reduces the elements, taken as this type, by this
    /// operator. That leaves partial results: an average has yet to be divided.
    Reduce(DataType, ReduceOp),
    /// This collective brings a rank all inputs of its result, which it then reduces itself.
    ReduceLocally(OpKind),
    /// An all-to-all brings each rank one slice of every input, which it reduces. This collective
    /// then gathers the slices.
    ReduceSlices(OpKind),
}

impl Strategy {
    /// The strategy for `op` on `size` ranks, given which reductions the library does correctly. It
    /// is the same on every rank.
    #[inline]
    pub fn choose(op: &Op, size: usize, is_supported: impl Fn(DataType, ReduceOp) -> bool) -> Self {
        let Some(reduce) = op.reduce else { return Self::Move };
        let (dtype, reduce) = equivalent(op.dtype, reduce);
        if is_supported(dtype, reduce) {
            return Self::Reduce(dtype, reduce);
        }
        let gather = match op.kind {
            OpKind::AllReduce => OpKind::AllGather,
            OpKind::Reduce => OpKind::Gather,
            _ => return Self::ReduceLocally(OpKind::AllToAll),
        };
        // Between two ranks, slices save no traffic.
        if size <= 2 || op.count * op.dtype.size() <= MAX_GATHER_BYTES / size {
            Self::ReduceLocally(gather)
        } else {
            Self::ReduceSlices(gather)
        }
    }
}

/// A more common reduction with the same partial results.
fn equivalent(dtype: DataType, reduce: ReduceOp) -> (DataType, ReduceOp) {
    use {DataType::*, ReduceOp::*};
    match (dtype, reduce) {
        (F32 | F64, Avg) => (dtype, Sum),
        (U32, Sum | Prod | And | Or | Xor) => (I32, reduce),
        (U64, Sum | Prod | And | Or | Xor) => (I64, reduce),
        _ => (dtype, reduce),
    }
}
