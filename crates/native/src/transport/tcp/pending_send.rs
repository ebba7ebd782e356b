//! A message that waits for space in the kernel.

use iccl_core::transport::{Header, MessageBuffer};

use super::padding;
use crate::memory::pool::Pool;

pub(super) struct PendingSend(Message);

enum Message {
    Copied(MessageBuffer),
    Zcopy(Header, *const [u8]),
}

// SAFETY: a zero-copy payload is only read, and `zcopy`'s caller keeps it valid for any thread.
unsafe impl Send for PendingSend {}
// SAFETY: no method that takes `&self` writes, and `zcopy`'s caller leaves the payload unchanged.
unsafe impl Sync for PendingSend {}

impl PendingSend {
    pub(super) fn copied(header: &Header, payload: &[u8], pool: &mut Pool) -> Self {
        let mut buffer = pool.take(payload.len());
        buffer.write(header, payload);
        Self(Message::Copied(buffer))
    }

    /// # Safety
    ///
    /// `payload` stays readable and unchanged for as long as the result is used.
    pub(super) unsafe fn zcopy(header: &Header, payload: &[u8]) -> Self {
        Self(Message::Zcopy(*header, payload))
    }

    pub(super) fn header(&self) -> Header {
        match &self.0 {
            Message::Copied(buffer) => buffer.header(),
            Message::Zcopy(header, _) => *header,
        }
    }

    pub(super) fn parts(&self) -> [&[u8]; 3] {
        match &self.0 {
            Message::Copied(buffer) => {
                [padding::before(buffer.payload().len()), buffer.message(), &[]]
            }
            // SAFETY: `zcopy`'s caller keeps the payload readable and unchanged while `self` is
            // used.
            Message::Zcopy(header, payload) => parts(header, unsafe { &**payload }),
        }
    }

    pub(super) fn payload(&self) -> &[u8] {
        match &self.0 {
            Message::Copied(buffer) => buffer.payload(),
            Message::Zcopy(..) => self.parts()[2],
        }
    }

    pub(super) fn len(&self) -> usize {
        len_of(self.parts())
    }

    pub(super) fn recycle(self, pool: &mut Pool) {
        if let Message::Copied(buffer) = self.0 {
            pool.put(buffer);
        }
    }
}

/// The padding, header and payload that are written for one message.
#[inline]
pub(super) fn parts<'a>(header: &'a Header, payload: &'a [u8]) -> [&'a [u8]; 3] {
    [padding::before(payload.len()), bytemuck::bytes_of(header), payload]
}

#[inline]
pub(super) fn len_of(parts: [&[u8]; 3]) -> usize {
    parts.iter().map(|part| part.len()).sum()
}
