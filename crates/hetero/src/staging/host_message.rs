//! The calls of the host backend that carry a message of device memory: whole, or in chunks.

use std::mem::MaybeUninit;
use std::sync::Arc;

use iccl_core::{DataType, ErrorDetail, Memory, Offer, Op, OpKind, Operand, Result, Signature};

use crate::round::Span;

/// Unpinned memory for a whole message. Its pages are not touched until they are used.
pub(crate) struct HostCopy {
    operand: Operand,
    len: usize,
    _allocation: Vec<MaybeUninit<u8>>,
}

/// Who sends a chunk. Each thread has a tag of its own among the announced messages, whose others
/// have the tag 0.
#[derive(Clone, Copy)]
pub(crate) enum ChunkTag {
    Proxy = 1,
    Unordered = 2,
}

impl HostCopy {
    pub(crate) fn new(message: &Op) -> Result<Self> {
        let (len, mut allocation) = (span_of(message).len, Vec::<MaybeUninit<u8>>::new());
        allocation.try_reserve_exact(len).map_err(|_| ErrorDetail::System {
            action: format!("stage a message of {len} bytes"),
            cause: "out of memory".into(),
        })?;
        let operand = Operand { address: allocation.as_mut_ptr().cast(), blocks: None };
        Ok(Self { operand, len, _allocation: allocation })
    }

    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.operand.address
    }

    /// Fills it with 0xFF.
    ///
    /// # Safety
    ///
    /// Nothing else uses it meanwhile.
    pub(crate) unsafe fn poison(&self) {
        // SAFETY: the allocation has this length, and the caller has it alone.
        unsafe { self.as_ptr().write_bytes(0xFF, self.len) };
    }

    /// `message` with this as its buffer.
    pub(crate) fn call(&self, message: &Op, offer: Option<Arc<Offer>>) -> Op {
        let (input, output) = (self.operand.clone(), self.operand.clone());
        Op { input, output, memory: Memory::Host, offer, ..message.clone() }
    }
}

/// The buffer of a send or a receive.
pub(crate) fn span_of(message: &Op) -> Span {
    let operand = if message.kind == OpKind::Send { &message.input } else { &message.output };
    Span::of(message, operand, 0..message.count)
}

/// The send or the receive of a chunk of `message`, which is in `slot`.
pub(crate) fn chunk_call(message: &Op, tag: ChunkTag, peer: usize, slot: Span) -> Op {
    let whole = Op { tag: tag as u32, ..message.clone() };
    let operand = Operand { address: slot.address, blocks: None };
    Op {
        announces: Some(Signature::of(&whole).announced(true)),
        dtype: DataType::U8,
        count: slot.len,
        peer: Some(peer),
        input: operand.clone(),
        output: operand,
        memory: Memory::Host,
        ..whole
    }
}
