//! Recognizes zero-copy sends among the received messages, and makes their payloads accessible.

use std::cell::OnceCell;

use bytemuck::pod_read_unaligned;
use iccl_core::transport::{Lane, Transport};
use iccl_core::{Error, ErrorDetail};

use super::ring::{Entry, ZcopyMethod};
use super::zcopy::ZcopySource;
use super::{
    Channel, LocalPeer, MIN_ZCOPY_BYTES, PayloadDesc, PayloadLocation, ShmTransport, copy_tuner,
};
use crate::workers::Workers;

impl ShmTransport {
    /// Makes a zero-copy payload accessible, and returns whether it is. With CMA, it is copied
    /// straight to `into` if that is given.
    pub(super) fn fetch_zcopy(
        &mut self,
        lane: Lane,
        peer: usize,
        source: ZcopySource,
        len: usize,
        into: Option<&mut [u8]>,
        workers: &Workers,
    ) -> bool {
        let LocalPeer { channels, status, peer_heap, copies, .. } = self.local_peer(peer);
        let Channel { incoming, reader, location, .. } = &mut channels[lane as usize];
        let method = source.method();
        if incoming.is_rejected(method) {
            return reader.has_fallback_copy(incoming, method);
        }
        let copy = &mut copies[lane as usize];
        let found = match method {
            ZcopyMethod::Mmap => peer_heap
                .ensure_mapped(&source, len)
                .then(|| PayloadLocation::Mapped(source, OnceCell::new())),
            ZcopyMethod::Cma => {
                let into = into.unwrap_or_else(|| {
                    copy.resize(len, 0);
                    copy
                });
                workers
                    .fill(into, |offset, part| source.copy(offset, part))
                    .then_some(PayloadLocation::Copied)
            }
        };
        let Some(found) = found else {
            tracing::debug!(
                peer,
                ?method,
                "cannot read a peer's memory; falling back from zero-copy"
            );
            incoming.reject(method);
            status.doorbell.ring();
            return false;
        };
        *location = found;
        true
    }

    /// The peeked message's source and length, if it is a zero-copy send that has not been fetched
    /// yet. If the message is a sample, this times it.
    #[inline(always)]
    pub(super) fn unread_zcopy(&mut self, lane: Lane, peer: usize) -> Option<(ZcopySource, usize)> {
        let Channel { reader, incoming, location, .. } = self.channel(lane, peer);
        let Entry { header, body } = reader.peek(incoming)?;
        let len = header.len as usize;
        if len < MIN_ZCOPY_BYTES || !matches!(location, PayloadLocation::Shared) {
            return None;
        }
        let PayloadDesc { is_zcopy, is_sample, .. } = PayloadDesc::read(body);
        if is_zcopy != 0 {
            let rest = &body[size_of::<PayloadDesc>()..];
            return Some((pod_read_unaligned(&rest[..size_of::<ZcopySource>()]), len));
        }
        if is_sample != 0 {
            *location = PayloadLocation::Timed;
            let times = copy_tuner::time_reading(self.payload(lane, peer));
            self.channel(lane, peer).incoming.publish_reading_times(times);
        }
        None
    }

    #[cold]
    pub(super) fn cancelled_by(&self, rank: usize) -> Error {
        let reason = "abandoned a call while its data was being read".into();
        let lost = || {
            ErrorDetail::PeerLost { rank, process: self.peers.process(rank), fate: reason }.into()
        };
        self.peers.failure().unwrap_or_else(lost)
    }
}
