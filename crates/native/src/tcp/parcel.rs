//! A message that waits for room in the kernel.

use iccl_core::link::{Chunk, Header, Pool};

use super::spacer;

pub(super) struct Parcel {
    header: Header,
    payload: Payload,
}

enum Payload {
    Copied(Chunk),
    Lent(*const [u8]),
}

// SAFETY: a lent payload is only read, and the contract of `Parcel::lent` holds on any thread.
unsafe impl Send for Parcel {}
// SAFETY: likewise.
unsafe impl Sync for Parcel {}

impl Parcel {
    pub(super) fn copied(header: &Header, payload: &[u8], pool: &mut Pool) -> Self {
        let mut chunk = pool.take(payload.len());
        chunk.write(header, payload);
        Self { header: *header, payload: Payload::Copied(chunk) }
    }

    /// # Safety
    ///
    /// `payload` stays readable and unchanged for as long as [`Self::parts`] is used.
    pub(super) unsafe fn lent(header: &Header, payload: &[u8]) -> Self {
        Self { header: *header, payload: Payload::Lent(payload) }
    }

    pub(super) fn parts(&self) -> [&[u8]; 3] {
        match &self.payload {
            Payload::Copied(chunk) => [spacer::before(chunk.payload().len()), chunk.message(), &[]],
            // SAFETY: the promise of `lent`'s caller.
            Payload::Lent(payload) => parts(&self.header, unsafe { &**payload }),
        }
    }

    pub(super) fn len(&self) -> usize {
        wire_len(self.header.len as usize)
    }

    pub(super) fn recycle(self, pool: &mut Pool) {
        if let Payload::Copied(chunk) = self.payload {
            pool.put(chunk);
        }
    }
}

/// What goes into the socket for one message.
#[inline]
pub(super) fn parts<'a>(header: &'a Header, payload: &'a [u8]) -> [&'a [u8]; 3] {
    [spacer::before(payload.len()), bytemuck::bytes_of(header), payload]
}

/// The bytes in the [`parts`] of a message whose payload has `len`.
#[inline]
pub(super) fn wire_len(len: usize) -> usize {
    spacer::before(len).len() + size_of::<Header>() + len
}
