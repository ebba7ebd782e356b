//! The operations that can be posted to an endpoint, and how each is posted.

use std::ffi::{c_int, c_void};

use iccl_core::Result;
use iccl_core::rma::{Atomic, AtomicOp, RemoteAddr};
use libc::iovec;

use super::library::{error, require_fn};
use super::sys::*;
use super::{Buffer, Peer};

/// An address in a peer's registered memory.
#[derive(Clone, Copy)]
pub(crate) struct Remote {
    pub peer: Peer,
    pub address: RemoteAddr,
}

#[derive(Clone, Copy)]
pub(crate) enum WorkRequest {
    /// Completes once the message is sure to arrive, provided that its sender closes with a FIN.
    Send(Peer),
    /// Completes once the message, and so those before it on a connection, has reached the peer.
    SendAcked(Peer),
    Receive,
    /// This and the next two complete once they have taken effect.
    Write(Remote),
    Read(Remote),
    /// Its buffer has [`Self::ATOMIC_BYTES`], and comes back with the word's old value in front.
    Atomic {
        at: Remote,
        atomic: Atomic,
        fetches: bool,
    },
}

const DATATYPES: [(usize, c_int); 2] = [(4, FI_UINT32), (8, FI_UINT64)];

impl WorkRequest {
    /// The result, the operand and what a compare-and-swap expects.
    pub(crate) const ATOMIC_BYTES: usize = 3 * size_of::<u64>();

    pub(super) fn call(&self) -> &'static str {
        match self {
            Self::Send(_) | Self::SendAcked(_) => "fi_sendmsg",
            Self::Receive => "fi_recvmsg",
            Self::Write(_) => "fi_writemsg",
            Self::Read(_) => "fi_readmsg",
            Self::Atomic { .. } => "fi_atomicmsg",
        }
    }

    #[inline]
    pub(super) fn source(&self) -> Option<Peer> {
        match *self {
            Self::Read(Remote { peer, .. }) => Some(peer),
            _ => None,
        }
    }

    /// Posts the operation on `buffer`, under `key`. Returns `false` for `FI_EAGAIN`.
    ///
    /// # Safety
    ///
    /// `endpoint` is enabled, and has the capability for this operation. `descriptor` is that of
    /// the buffer, if the provider requires one. Once posted, the buffer is left alone until the
    /// operation has completed or the endpoint is closed.
    #[inline]
    pub(super) unsafe fn post(
        self,
        endpoint: *mut fid_ep,
        buffer: &mut Buffer,
        key: usize,
        mut descriptor: *mut c_void,
        is_software: bool,
    ) -> Result<bool> {
        if let Self::Atomic { atomic, .. } = self {
            let (operand, expected) = buffer.bytes_mut()[8..Self::ATOMIC_BYTES].split_at_mut(8);
            atomic.store(atomic.operand, operand);
            atomic.store(atomic.expected, expected);
        }
        let call = self.call();
        let desc = &raw mut descriptor;
        let (context, bytes) = buffer.prepare(key);
        let msg_iov = &iovec { iov_base: bytes.cast(), iov_len: bytes.len() };
        let plain = |addr| fi_msg { msg_iov, desc, iov_count: 1, addr, context, data: 0 };
        // SAFETY: this function requires an enabled endpoint with the table that is used, and a
        // buffer that outlives the operation. We do not offer `FI_ASYNC_IOV`, so the provider has
        // finished with the message structs when it returns.
        let code = unsafe {
            let fid_ep { msg, rma, .. } = *endpoint;
            let access = |post, Remote { peer, address }, flags| -> Result<isize> {
                let rma_iov =
                    &fi_rma_iov { addr: address.address, len: bytes.len(), key: address.key };
                let (addr, iov_count, rma_iov_count) = (peer.0, 1, 1);
                let message = fi_msg_rma {
                    msg_iov,
                    desc,
                    iov_count,
                    addr,
                    rma_iov,
                    rma_iov_count,
                    context,
                    data: 0,
                };
                let post: unsafe extern "C" fn(_, *const fi_msg_rma, _) -> _ =
                    require_fn(call, post)?;
                Ok(post(endpoint, &message, flags))
            };
            let arrived = FI_COMPLETION | FI_TRANSMIT_COMPLETE;
            // A socket keeps the order, and there an acknowledgement would be another message.
            let sent = if is_software { FI_COMPLETION | FI_INJECT_COMPLETE } else { arrived };
            match self {
                Self::Send(to) => require_fn(call, (*msg).sendmsg)?(endpoint, &plain(to.0), sent),
                Self::SendAcked(to) => {
                    require_fn(call, (*msg).sendmsg)?(endpoint, &plain(to.0), arrived)
                }
                Self::Receive => require_fn(call, (*msg).recvmsg)?(
                    endpoint,
                    &plain(FI_ADDR_UNSPEC),
                    FI_COMPLETION,
                ),
                Self::Write(at) => access((*rma).writemsg, at, APPLIED)?,
                Self::Read(at) => access((*rma).readmsg, at, FI_COMPLETION)?,
                Self::Atomic { at, atomic, fetches } => {
                    post_atomic(endpoint, at, atomic, fetches, context, bytes.cast(), desc)?
                }
            }
        };
        match -code as c_int {
            0 => Ok(true),
            FI_EAGAIN => Ok(false),
            code => Err(error(call, code)),
        }
    }
}

/// Asks for a completion when the target's memory has changed, and no sooner.
const APPLIED: u64 = FI_COMPLETION | FI_DELIVERY_COMPLETE;

/// # Safety
///
/// `endpoint` is enabled, with `FI_ATOMIC`. `context`, `desc` and the three `words` belong to one
/// buffer, which is left alone until the operation has completed or the endpoint is closed.
unsafe fn post_atomic(
    endpoint: *mut fid_ep,
    at: Remote,
    atomic: Atomic,
    fetches: bool,
    context: *mut c_void,
    words: *mut u64,
    desc: *mut *mut c_void,
) -> Result<isize> {
    let Remote { peer, address } = at;
    let [mut result, operand, expected] =
        [0, 1, 2].map(|word| fi_ioc { addr: words.wrapping_add(word).cast(), count: 1 });
    let message = fi_msg_atomic {
        msg_iov: &operand,
        desc,
        iov_count: 1,
        addr: peer.0,
        rma_iov: &fi_rma_ioc { addr: address.address, count: 1, key: address.key },
        rma_iov_count: 1,
        datatype: DATATYPES[usize::from(atomic.bytes == 8)].1,
        op: code_of(atomic.operator),
        context,
        data: 0,
    };
    let call = "fi_atomicmsg";
    // SAFETY: an endpoint with `FI_ATOMIC` has this table, and the three words outlive the
    // operation.
    unsafe {
        let table = &*(*endpoint).atomic;
        Ok(match atomic.operator {
            AtomicOp::CompareSwap => {
                let post = require_fn(call, table.compwritemsg)?;
                post(endpoint, &message, &expected, desc, 1, &mut result, desc, 1, APPLIED)
            }
            operator if fetches || operator == AtomicOp::Load => {
                require_fn(call, table.readwritemsg)?(
                    endpoint,
                    &message,
                    &mut result,
                    desc,
                    1,
                    APPLIED,
                )
            }
            _ => require_fn(call, table.writemsg)?(endpoint, &message, APPLIED),
        })
    }
}

fn code_of(operator: AtomicOp) -> c_int {
    match operator {
        AtomicOp::Load => FI_ATOMIC_READ,
        AtomicOp::Set => FI_ATOMIC_WRITE,
        AtomicOp::Add => FI_SUM,
        AtomicOp::And => FI_BAND,
        AtomicOp::Or => FI_BOR,
        AtomicOp::Xor => FI_BXOR,
        AtomicOp::CompareSwap => FI_CSWAP,
    }
}

/// Whether the provider has every atomic that [`post_atomic`] may ask for.
///
/// # Safety
///
/// `endpoint` is open, with `FI_ATOMIC`.
pub(super) unsafe fn has_all_atomics(endpoint: *mut fid_ep) -> bool {
    // SAFETY: an open endpoint with `FI_ATOMIC` has this table.
    let table = unsafe { &*(*endpoint).atomic };
    let has = |operator, datatype| {
        let forms = match operator {
            AtomicOp::CompareSwap => [table.compwritevalid; 2],
            AtomicOp::Load => [table.readwritevalid; 2],
            _ => [table.writevalid, table.readwritevalid],
        };
        forms.iter().all(|form| {
            // SAFETY: the function is from this open endpoint's table, and only stores a count.
            form.is_some_and(
                |ask| unsafe { ask(endpoint, datatype, code_of(operator), &mut 0) } == 0,
            )
        })
    };
    AtomicOp::ALL
        .iter()
        .all(|&operator| DATATYPES.iter().all(|&(_, datatype)| has(operator, datatype)))
}
