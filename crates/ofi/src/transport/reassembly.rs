//! Reorders the packets of one lane from one peer, and reassembles them into messages.

use std::collections::BTreeMap;

use iccl_core::transport::{BufferPool, Header, MessageBuffer};
use iccl_core::{Error, ErrorDetail, Result};
use iccl_reduce::copy_slice;

use super::packet::{FRAGMENT_BYTES, LARGE_BYTES, PACKET_HEADER_BYTES, PacketHeader, Source};

#[derive(Default)]
pub(super) struct Reassembly {
    next: u64,
    /// Packets that have arrived out of order, by sequence number.
    out_of_order: BTreeMap<u64, Vec<u8>>,
    /// A message of several packets, and how many bytes of its payload have arrived.
    partial: Option<(MessageBuffer, usize)>,
}

/// A whole message.
pub(super) enum Arrival {
    Inline(MessageBuffer),
    Detached(Header, Source),
}

#[cold]
pub(super) fn garbled() -> Error {
    ErrorDetail::Internal("libfabric delivered a garbled packet".into()).into()
}

impl Reassembly {
    /// Returns whether `packet` is the next to append. If it is not, a copy is kept.
    #[inline]
    pub(super) fn admit(&mut self, seq: u64, packet: &[u8]) -> bool {
        if seq != self.next {
            self.out_of_order.insert(seq, packet.into());
        }
        seq == self.next
    }

    /// The next packet to append, if it has been kept.
    #[inline]
    pub(super) fn take_next(&mut self) -> Option<Vec<u8>> {
        self.out_of_order.remove(&self.next)
    }

    /// Appends the next packet, and returns the message that it completes.
    #[inline]
    pub(super) fn append(
        &mut self,
        packet: &[u8],
        pool: &mut BufferPool,
    ) -> Result<Option<Arrival>> {
        self.next += 1;
        let is_detached = PacketHeader::of(packet).ok_or_else(garbled)?.is_detached();
        let body = &packet[PACKET_HEADER_BYTES..];
        let (header, mut message, filled, part) = match self.partial.take() {
            Some((message, filled)) => (message.header(), message, filled, body),
            None => {
                let (header, part) =
                    body.split_at_checked(size_of::<Header>()).ok_or_else(garbled)?;
                let header: Header = bytemuck::pod_read_unaligned(header);
                if header.len as usize > FRAGMENT_BYTES {
                    return Err(garbled());
                }
                if is_detached && header.len as usize >= LARGE_BYTES {
                    let source = bytemuck::try_pod_read_unaligned(part).map_err(|_| garbled())?;
                    return Ok(Some(Arrival::Detached(header, source)));
                }
                (header, pool.take(header.len as usize), 0, part)
            }
        };
        let end = filled + part.len();
        copy_slice(part, message.prepare(&header).get_mut(filled..end).ok_or_else(garbled)?);
        if end == header.len as usize {
            return Ok(Some(Arrival::Inline(message)));
        }
        self.partial = Some((message, end));
        Ok(None)
    }
}
