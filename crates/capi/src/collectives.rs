//! The collectives whose blocks all have the same length.

use std::ffi::{c_int, c_void};

use comm::op;
use iccl_ffi::arguments::unsigned;
use iccl_ffi::operation::Shape;

use crate::communicator::infinicclComm_t;
use crate::operation::submit;
use crate::{infinicclDataType_t, infinicclRedOp_t, infinicclResult_t};

/// Reduces the `count` elements of every rank's `sendbuff` with `op`, and stores the result in
/// every rank's `recvbuff`. The call is in place if `sendbuff == recvbuff`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclAllReduce(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    count: usize,
    datatype: infinicclDataType_t,
    op: infinicclRedOp_t,
    comm: infinicclComm_t,
    stream: *mut c_void,
) -> infinicclResult_t {
    // SAFETY: the header requires the buffers, at the lengths that the counts imply, and `stream`,
    // to stay valid until the call has completed.
    unsafe {
        submit("infinicclAllReduce", comm, stream, |_| {
            let shape = Shape::new("count", count, datatype)?;
            let (input, output) = (shape.at(sendbuff), shape.at(recvbuff));
            Ok(op.apply(comm, |op| op::all_reduce(input, output, op))?.into())
        })
    }
}

/// Reduces like `infinicclAllReduce`, but only `root` receives the result. On the other ranks,
/// `recvbuff` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclReduce(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    count: usize,
    datatype: infinicclDataType_t,
    op: infinicclRedOp_t,
    root: c_int,
    comm: infinicclComm_t,
    stream: *mut c_void,
) -> infinicclResult_t {
    // SAFETY: the header requires the buffers, at the lengths that the counts imply, and `stream`,
    // to stay valid until the call has completed.
    unsafe {
        submit("infinicclReduce", comm, stream, |_| {
            let shape = Shape::new("count", count, datatype)?;
            let (input, output) = (shape.at(sendbuff), shape.at(recvbuff));
            let root = unsigned("root", root)?;
            Ok(op.apply(comm, |op| op::reduce(input, output, op, root))?.into())
        })
    }
}

/// Reduces the `count` elements of the `sendbuff` of ranks 0 to this one with `op`, from left to
/// right, and stores the result in `recvbuff`. `op` may not be infinicclAvg. The call is in place if
/// `sendbuff == recvbuff`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclScan(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    count: usize,
    datatype: infinicclDataType_t,
    op: infinicclRedOp_t,
    comm: infinicclComm_t,
    stream: *mut c_void,
) -> infinicclResult_t {
    // SAFETY: the header requires the buffers, at the lengths that the counts imply, and `stream`,
    // to stay valid until the call has completed.
    unsafe {
        submit("infinicclScan", comm, stream, |_| {
            let shape = Shape::new("count", count, datatype)?;
            let (input, output) = (shape.at(sendbuff), shape.at(recvbuff));
            Ok(op.apply(comm, |op| op::scan(input, output, op))?.into())
        })
    }
}

/// Reduces like `infinicclScan`, but only the ranks before this one. Rank 0 gets the identity of
/// `op`: 0, 1 for a product, all ones for infinicclAnd, and the type's least value for a maximum and
/// its greatest for a minimum. Those are infinities if it has them, and have the greatest index.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclExclusiveScan(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    count: usize,
    datatype: infinicclDataType_t,
    op: infinicclRedOp_t,
    comm: infinicclComm_t,
    stream: *mut c_void,
) -> infinicclResult_t {
    // SAFETY: the header requires the buffers, at the lengths that the counts imply, and `stream`,
    // to stay valid until the call has completed.
    unsafe {
        submit("infinicclExclusiveScan", comm, stream, |_| {
            let shape = Shape::new("count", count, datatype)?;
            let (input, output) = (shape.at(sendbuff), shape.at(recvbuff));
            Ok(op.apply(comm, |op| op::exclusive_scan(input, output, op))?.into())
        })
    }
}

/// Copies `count` elements from the root's `sendbuff` to every rank's `recvbuff`. On the other
/// ranks, `sendbuff` may be null. The call is in place if `sendbuff == recvbuff`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclBroadcast(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    count: usize,
    datatype: infinicclDataType_t,
    root: c_int,
    comm: infinicclComm_t,
    stream: *mut c_void,
) -> infinicclResult_t {
    // SAFETY: the header requires the buffers, at the lengths that the counts imply, and `stream`,
    // to stay valid until the call has completed.
    unsafe {
        submit("infinicclBroadcast", comm, stream, |_| {
            let shape = Shape::new("count", count, datatype)?;
            let (input, output) = (shape.at(sendbuff), shape.at(recvbuff));
            Ok(op::broadcast(input, output, unsigned("root", root)?).into())
        })
    }
}

/// Copies `count` elements from the root's `buff` to every other rank's `buff`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclBcast(
    buff: *mut c_void,
    count: usize,
    datatype: infinicclDataType_t,
    root: c_int,
    comm: infinicclComm_t,
    stream: *mut c_void,
) -> infinicclResult_t {
    // SAFETY: the header requires the buffers, at the lengths that the counts imply, and `stream`,
    // to stay valid until the call has completed.
    unsafe {
        submit("infinicclBcast", comm, stream, |_| {
            let shape = Shape::new("count", count, datatype)?;
            Ok(op::broadcast_in_place(shape.at(buff), unsigned("root", root)?).into())
        })
    }
}

/// Copies the `count` elements of rank i's `sendbuff` to `recvbuff + i * count` on every rank. The
/// call is in place if `sendbuff == recvbuff + rank * count`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclAllGather(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    count: usize,
    datatype: infinicclDataType_t,
    comm: infinicclComm_t,
    stream: *mut c_void,
) -> infinicclResult_t {
    // SAFETY: the header requires the buffers, at the lengths that the counts imply, and `stream`,
    // to stay valid until the call has completed.
    unsafe {
        submit("infinicclAllGather", comm, stream, |comm| {
            let block = Shape::new("count", count, datatype)?;
            Ok(op::all_gather(block.at(sendbuff), block.per_rank(comm)?.at(recvbuff)).into())
        })
    }
}

/// Gathers like `infinicclAllGather`, but only `root` receives the result. On the other ranks,
/// `recvbuff` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclGather(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    count: usize,
    datatype: infinicclDataType_t,
    root: c_int,
    comm: infinicclComm_t,
    stream: *mut c_void,
) -> infinicclResult_t {
    // SAFETY: the header requires the buffers, at the lengths that the counts imply, and `stream`,
    // to stay valid until the call has completed.
    unsafe {
        submit("infinicclGather", comm, stream, |comm| {
            let block = Shape::new("count", count, datatype)?;
            let (input, output) = (block.at(sendbuff), block.per_rank(comm)?.at(recvbuff));
            Ok(op::gather(input, output, unsigned("root", root)?).into())
        })
    }
}

/// Copies the `count` elements at the root's `sendbuff + i * count` to rank i's `recvbuff`. On the
/// other ranks, `sendbuff` may be null. The call is in place if `recvbuff == sendbuff + root *
/// count`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclScatter(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    count: usize,
    datatype: infinicclDataType_t,
    root: c_int,
    comm: infinicclComm_t,
    stream: *mut c_void,
) -> infinicclResult_t {
    // SAFETY: the header requires the buffers, at the lengths that the counts imply, and `stream`,
    // to stay valid until the call has completed.
    unsafe {
        submit("infinicclScatter", comm, stream, |comm| {
            let block = Shape::new("count", count, datatype)?;
            let (input, output) = (block.per_rank(comm)?.at(sendbuff), block.at(recvbuff));
            Ok(op::scatter(input, output, unsigned("root", root)?).into())
        })
    }
}

/// Reduces every rank's `sendbuff` with `op`. Rank i receives the `recvcount` elements of the
/// result that start at `i * recvcount`. The call is in place if `recvbuff == sendbuff + rank *
/// recvcount`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclReduceScatter(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    recvcount: usize,
    datatype: infinicclDataType_t,
    op: infinicclRedOp_t,
    comm: infinicclComm_t,
    stream: *mut c_void,
) -> infinicclResult_t {
    // SAFETY: the header requires the buffers, at the lengths that the counts imply, and `stream`,
    // to stay valid until the call has completed.
    unsafe {
        submit("infinicclReduceScatter", comm, stream, |ranks| {
            let block = Shape::new("recvcount", recvcount, datatype)?;
            let (input, output) = (block.per_rank(ranks)?.at(sendbuff), block.at(recvbuff));
            Ok(op.apply(comm, |op| op::reduce_scatter(input, output, op))?.into())
        })
    }
}

/// Sends the `count` elements at `sendbuff + i * count` to rank i, and receives those from rank i
/// at `recvbuff + i * count`. The call is in place if `sendbuff == recvbuff`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclAllToAll(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    count: usize,
    datatype: infinicclDataType_t,
    comm: infinicclComm_t,
    stream: *mut c_void,
) -> infinicclResult_t {
    // SAFETY: the header requires the buffers, at the lengths that the counts imply, and `stream`,
    // to stay valid until the call has completed.
    unsafe {
        submit("infinicclAllToAll", comm, stream, |comm| {
            let shape = Shape::new("count", count, datatype)?.per_rank(comm)?;
            Ok(op::all_to_all(shape.at(sendbuff), shape.at(recvbuff)).into())
        })
    }
}

/// Completes once every rank has entered the barrier.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclBarrier(
    comm: infinicclComm_t,
    stream: *mut c_void,
) -> infinicclResult_t {
    // SAFETY: the header requires `stream` to be null or a live stream of the rank's device.
    unsafe { submit("infinicclBarrier", comm, stream, |_| Ok(op::barrier().into())) }
}
