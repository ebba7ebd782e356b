//! Messages of unknown length or tag: probes, and the receive that takes a shorter message.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use comm::{Envelope, op};
use iccl_ffi::arguments::{Out, unsigned};
use iccl_ffi::error::{Outcome, entry};
use iccl_ffi::operation::{EnvelopeOut, Operation, Shape};

use crate::communicator::{COMMUNICATORS, infinicclComm_t};
use crate::operation::submit;
use crate::{infinicclDataType_t, infinicclResult_t};

/// What is known of a message besides its elements, as in an `MPI_Status`.
#[repr(C)]
pub struct infinicclEnvelope_t {
    /// The number of its elements.
    pub count: usize,
    /// Their type.
    pub datatype: infinicclDataType_t,
    /// The rank that sent it.
    pub sender: c_int,
    /// The tag that it was sent with.
    pub tag: c_int,
}

fn convert(envelope: &Envelope) -> infinicclEnvelope_t {
    let (count, datatype) = (envelope.bytes() / envelope.dtype.size(), envelope.dtype.into());
    infinicclEnvelope_t {
        count,
        datatype,
        sender: envelope.sender as c_int,
        tag: envelope.tag as c_int,
    }
}

/// Checks a peer and a tag, each of which is -1 for any.
fn selection(peer: c_int, tag: c_int) -> Outcome<(Option<usize>, Option<u32>)> {
    let peer = (peer != -1).then(|| unsigned("peer", peer)).transpose()?;
    Ok((peer, (tag != -1).then(|| unsigned("tag", tag)).transpose()?))
}

/// Receives a message of at most `count` elements, and leaves the rest of `recvbuff` as it is. `peer`
/// may be `INFINICCL_ANY_SOURCE`, and `tag` may be `INFINICCL_ANY_TAG`. A message that is longer, or
/// has another type, is never truncated: it fails the communicator with `infinicclInvalidUsage`.
///
/// Unless `envelope` is null, the message's length, sender and tag are stored there when the receive
/// finishes. In a group, that happens in `infinicclGroupEnd` or `infinicclWait`. In device memory
/// too, the elements are there only from then on, and `stream` does not wait for them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclRecvUpTo(
    recvbuff: *mut c_void,
    count: usize,
    datatype: infinicclDataType_t,
    peer: c_int,
    tag: c_int,
    envelope: *mut infinicclEnvelope_t,
    comm: infinicclComm_t,
    stream: *mut c_void,
) -> infinicclResult_t {
    // SAFETY: the header requires `recvbuff`, `stream` and any `envelope` to stay valid until the
    // receive has finished.
    unsafe {
        submit("infinicclRecvUpTo", comm, stream, |_| {
            let output = Shape::new("count", count, datatype)?.at(recvbuff);
            let (peer, tag) = selection(peer, tag)?;
            let envelope = Some(EnvelopeOut::new("envelope", envelope, convert)?);
            Ok(Operation { call: op::recv_up_to(output, peer, tag), envelope })
        })
    }
}

/// Waits for a message that no posted receive takes, and describes it without receiving it. `peer`,
/// `tag` and `envelope` are as in `infinicclRecvUpTo`, and this too may be part of a group. The next
/// receive with the message's sender and tag gets it, on whichever thread that is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclProbe(
    peer: c_int,
    tag: c_int,
    envelope: *mut infinicclEnvelope_t,
    comm: infinicclComm_t,
) -> infinicclResult_t {
    // SAFETY: the header requires any `envelope` to stay valid until the probe has finished, and the
    // stream is null.
    unsafe {
        submit("infinicclProbe", comm, null_mut(), |_| {
            let (peer, tag) = selection(peer, tag)?;
            let envelope = Some(EnvelopeOut::new("envelope", envelope, convert)?);
            Ok(Operation { call: op::probe(peer, tag), envelope })
        })
    }
}

/// Like `infinicclProbe`, but returns at once, even in a group. It sets `*found` to 1 and fills any
/// `*envelope` if such a message has arrived, and otherwise sets `*found` to 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclTryProbe(
    peer: c_int,
    tag: c_int,
    found: *mut c_int,
    envelope: *mut infinicclEnvelope_t,
    comm: infinicclComm_t,
) -> infinicclResult_t {
    entry("infinicclTryProbe", || {
        let (comm, (peer, tag)) = (COMMUNICATORS.get(comm)?, selection(peer, tag)?);
        // SAFETY: the header requires both pointers to be null or writable during this call.
        let (found, out) = unsafe {
            let out = (!envelope.is_null()).then(|| Out::new("envelope", envelope));
            (Out::new("found", found)?, out.transpose()?)
        };
        let envelope = comm.try_probe(peer, tag)?;
        found.set(envelope.is_some().into());
        if let Some((out, envelope)) = out.zip(envelope) {
            out.set(convert(&envelope));
        }
        Ok(())
    })
}
