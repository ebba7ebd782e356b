//! Point-to-point sends and receives.

use std::ffi::{c_int, c_void};

use comm::op;
use iccl_ffi::arguments::unsigned;
use iccl_ffi::operation::{EnvelopeOut, Operation, Shape};

use crate::communicator::infinicclComm_t;
use crate::operation::submit;
use crate::{infinicclDataType_t, infinicclResult_t};

/// Sends `count` elements to `peer`, with tag 0. This may block until `peer` receives them. Two
/// ranks that both send before they receive must therefore use a group, and so must a rank that
/// sends to itself.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclSend(
    sendbuff: *const c_void,
    count: usize,
    datatype: infinicclDataType_t,
    peer: c_int,
    comm: infinicclComm_t,
    stream: *mut c_void,
) -> infinicclResult_t {
    // SAFETY: the header requires the buffers, at the lengths that the counts imply, and `stream`,
    // to stay valid until the call has completed.
    unsafe {
        submit("infinicclSend", comm, stream, |_| {
            let input = Shape::new("count", count, datatype)?.at(sendbuff);
            Ok(op::send(input, unsigned("peer", peer)?, 0).into())
        })
    }
}

/// Receives the next message with tag 0 from `peer`. The message must have this `count` and
/// `datatype`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclRecv(
    recvbuff: *mut c_void,
    count: usize,
    datatype: infinicclDataType_t,
    peer: c_int,
    comm: infinicclComm_t,
    stream: *mut c_void,
) -> infinicclResult_t {
    // SAFETY: the header requires the buffers, at the lengths that the counts imply, and `stream`,
    // to stay valid until the call has completed.
    unsafe {
        submit("infinicclRecv", comm, stream, |_| {
            let output = Shape::new("count", count, datatype)?.at(recvbuff);
            Ok(op::recv(output, unsigned("peer", peer)?, 0).into())
        })
    }
}

/// Sends like `infinicclSend`, with a `tag` that must not be negative. Messages from one rank with
/// the same tag arrive in order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclSendTagged(
    sendbuff: *const c_void,
    count: usize,
    datatype: infinicclDataType_t,
    peer: c_int,
    tag: c_int,
    comm: infinicclComm_t,
    stream: *mut c_void,
) -> infinicclResult_t {
    // SAFETY: the header requires the buffers, at the lengths that the counts imply, and `stream`,
    // to stay valid until the call has completed.
    unsafe {
        submit("infinicclSendTagged", comm, stream, |_| {
            let input = Shape::new("count", count, datatype)?.at(sendbuff);
            Ok(op::send(input, unsigned("peer", peer)?, unsigned("tag", tag)?).into())
        })
    }
}

/// Receives like `infinicclRecv`, but takes the next message that has `tag`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclRecvTagged(
    recvbuff: *mut c_void,
    count: usize,
    datatype: infinicclDataType_t,
    peer: c_int,
    tag: c_int,
    comm: infinicclComm_t,
    stream: *mut c_void,
) -> infinicclResult_t {
    // SAFETY: the header requires the buffers, at the lengths that the counts imply, and `stream`,
    // to stay valid until the call has completed.
    unsafe {
        submit("infinicclRecvTagged", comm, stream, |_| {
            let output = Shape::new("count", count, datatype)?.at(recvbuff);
            Ok(op::recv(output, unsigned("peer", peer)?, unsigned("tag", tag)?).into())
        })
    }
}

/// Receives like `infinicclRecvTagged`, from whichever rank sends first. Unless `sender` is null,
/// that rank is stored in `*sender` when the receive finishes. In a group, that happens in
/// `infinicclGroupEnd` or `infinicclWait`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclRecvAny(
    recvbuff: *mut c_void,
    count: usize,
    datatype: infinicclDataType_t,
    sender: *mut c_int,
    tag: c_int,
    comm: infinicclComm_t,
    stream: *mut c_void,
) -> infinicclResult_t {
    // SAFETY: the header requires `recvbuff`, `stream` and any `sender` to stay valid until the
    // receive has finished.
    unsafe {
        submit("infinicclRecvAny", comm, stream, |_| {
            let output = Shape::new("count", count, datatype)?.at(recvbuff);
            let sender = EnvelopeOut::new("sender", sender, |it| it.sender as c_int)?;
            let call = op::recv_any(output, unsigned("tag", tag)?);
            Ok(Operation { call, envelope: Some(sender) })
        })
    }
}
