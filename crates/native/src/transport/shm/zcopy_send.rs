//! Posts zero-copy sends, and tracks each until it has been read or has fallen back to a copy.

use std::ptr;

use bytemuck::{Zeroable, bytes_of};
use iccl_core::Result;
use iccl_core::transport::{Header, Lane, ZcopyTransport};

use super::ring::ZcopyMethod;
use super::zcopy::ZcopySource;
use super::{LocalPeer, MIN_ZCOPY_BYTES, PayloadDesc, ShmTransport};
use crate::workers::Workers;

/// A zero-copy send whose payload one reader may still need.
pub(super) struct ZcopySend {
    pub lane: Lane,
    pub reader: usize,
    entry: u64,
    method: ZcopyMethod,
    payload: *const [u8],
    /// The offset of its reserved space, until a fallback copy has filled that.
    space: Option<usize>,
}

// SAFETY: the caller of `send_zcopy` keeps the payload readable and unchanged, whichever thread
// polls the transport.
unsafe impl Send for ZcopySend {}

impl ZcopyTransport for ShmTransport {
    unsafe fn send_zcopy(
        &mut self,
        lane: Lane,
        to: &[usize],
        header: &Header,
        payload: &[u8],
    ) -> Result<bool> {
        // SAFETY: the requirements are the same.
        unsafe { self.send_zcopy_or_copy(lane, to, header, payload, Workers::NONE) }
    }

    fn cancel(&mut self) {
        while let Some(ZcopySend { lane, reader, .. }) = self.zcopy_sends.pop() {
            self.channel(lane, reader).outgoing.cancel();
        }
    }
}

impl ShmTransport {
    /// [`ZcopyTransport::send_zcopy`]. If the readers cannot reach `payload`, `workers` copy it.
    ///
    /// # Safety
    ///
    /// As for [`ZcopyTransport::send_zcopy`].
    pub(super) unsafe fn send_zcopy_or_copy(
        &mut self,
        lane: Lane,
        to: &[usize],
        header: &Header,
        payload: &[u8],
        workers: &Workers,
    ) -> Result<bool> {
        let describe = || self.zcopy_sender.describe(payload, !header.signature.is_reduction());
        let source = (payload.len() >= MIN_ZCOPY_BYTES).then(describe).flatten();
        let is_accepted = |it: &ZcopySource| {
            to.iter().all(|&rank| !self.channel(lane, rank).outgoing.is_rejected(it.method()))
        };
        let Some(source) = source.filter(is_accepted) else {
            return self.send_copy(lane, to, header, payload, workers);
        };
        let space = self
            .has_space(lane, to)
            .then(|| self.reserve::<false>(lane, to, payload.len()))
            .flatten();
        let Some(at) = space else { return Ok(false) };
        for &reader in to {
            let entry = self.channel(lane, reader).writer.next();
            self.zcopy_sends.push(ZcopySend {
                lane,
                reader,
                entry,
                method: source.method(),
                payload,
                space,
            });
        }
        let mut body = [0; size_of::<PayloadDesc>() + size_of::<ZcopySource>()];
        let (desc, rest) = body.split_at_mut(size_of::<PayloadDesc>());
        desc.copy_from_slice(bytes_of(&PayloadDesc {
            at: at as u64,
            is_zcopy: 1,
            ..PayloadDesc::zeroed()
        }));
        rest.copy_from_slice(bytes_of(&source));
        self.post(lane, to, header, &body);
        Ok(true)
    }

    /// Completes the zero-copy sends that have been read, and copies those that were rejected.
    pub(super) fn progress_zcopy_sends(&mut self) -> bool {
        let mut index = 0;
        let before = self.zcopy_sends.len();
        let refresh = self.awaits_zcopy.take();
        while let Some(&ZcopySend { lane, reader, entry, method, .. }) = self.zcopy_sends.get(index)
        {
            let channel = self.channel(lane, reader);
            if channel.is_released(entry, refresh) {
                self.zcopy_sends.swap_remove(index);
            } else if channel.outgoing.is_rejected(method) {
                self.fallback_copy(lane, reader, method);
                index = 0;
            } else {
                index += 1;
            }
        }
        self.zcopy_sends.len() < before
    }

    #[cold]
    fn fallback_copy(&mut self, lane: Lane, reader: usize, method: ZcopyMethod) {
        let is_due =
            |send: &ZcopySend| (send.lane, send.reader, send.method) == (lane, reader, method);
        while let Some(index) = self.zcopy_sends.iter().position(is_due) {
            let ZcopySend { payload, space, entry, .. } = self.zcopy_sends.swap_remove(index);
            // Once an entry has been released, its space may have been reused.
            if let Some(at) = space.filter(|_| !self.channel(lane, reader).is_released(entry, true))
            {
                // SAFETY: the caller of `send_zcopy` keeps the payload readable while the send is
                // pending. The space is filled only once, since the other sends that share it
                // forget it below.
                unsafe { self.fill(lane, reader, at, payload, Workers::NONE) };
                for send in &mut self.zcopy_sends {
                    if send.space == space && ptr::eq(send.payload, payload) {
                        send.space = None;
                    }
                }
            }
        }
        let LocalPeer { channels, status, .. } = self.local_peer(reader);
        channels[lane as usize].writer.fallback_copy(&channels[lane as usize].outgoing, method);
        status.doorbell.ring();
    }
}
