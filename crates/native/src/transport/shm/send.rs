//! The sending side: space in the rings and for payloads, and the copy of a payload there.

use std::sync::Arc;

use bytemuck::{Zeroable, bytes_of};
use iccl_core::Result;
use iccl_core::transport::{Header, Lane};
use iccl_reduce::copy_between_cores;

use super::arena::Reservation;
use super::handoff::HandoffBuffer;
use super::layout::{SEND_BUFFER_TIERS, Tier};
use super::ring::INLINE_BYTES;
use super::{
    Account, Channel, LocalPeer, MIN_ZCOPY_BYTES, PayloadDesc, RESERVED_MESSAGES, ShmTransport,
};
use crate::workers::Workers;

impl ShmTransport {
    /// `Transport::send`, whose copy `workers` share.
    #[inline(always)]
    pub(super) fn send_copy(
        &mut self,
        lane: Lane,
        to: &[usize],
        header: &Header,
        payload: &[u8],
        workers: &Workers,
    ) -> Result<bool> {
        Ok(self.has_space(lane, to) && self.post_copy::<false>(lane, to, header, payload, workers))
    }

    /// Sends a collective's message while an earlier collective has yet to send. Its readers may
    /// leave it unread until that one has finished. So it leaves [`RESERVED_MESSAGES`] cells of
    /// their rings free, and stays out of the arenas in which a collective may wait for room.
    pub(crate) fn send_overtaking(
        &mut self,
        to: &[usize],
        header: &Header,
        payload: &[u8],
        workers: &Workers,
    ) -> bool {
        let has_space = to.iter().all(|&rank| {
            let Channel { writer, outgoing, .. } = self.channel(Lane::Collective, rank);
            writer.has_space_besides(outgoing, RESERVED_MESSAGES as u64)
        });
        has_space && self.post_copy::<true>(Lane::Collective, to, header, payload, workers)
    }

    /// Posts a copy of `payload`, unless there is no room for it. The rings must have space.
    #[inline(always)]
    fn post_copy<const OVERTAKES: bool>(
        &mut self,
        lane: Lane,
        to: &[usize],
        header: &Header,
        payload: &[u8],
        workers: &Workers,
    ) -> bool {
        if payload.len() <= INLINE_BYTES {
            self.post(lane, to, header, payload);
            return true;
        }
        let len = payload.len();
        let mut may_hand_off = to.len() == 1;
        if len >= MIN_ZCOPY_BYTES {
            let LocalPeer { channels, copy_tuner, .. } = self.local_peer(to[0]);
            let Channel { writer, outgoing, .. } = &channels[lane as usize];
            writer.prefetch_for_write(outgoing);
            may_hand_off &= !copy_tuner.wants_payload();
        }
        let desc = if may_hand_off
            && let Some(HandoffBuffer { at, used }) = self.handoff_pool.take(len, &self.account)
        {
            // SAFETY: `bytes` checks that the range is mapped. It lies in a buffer that this rank
            // owned until now, and whose next owner learns of it from the entry posted below.
            unsafe {
                workers.copy_with(
                    copy_between_cores,
                    self.mapping.bytes(at, len),
                    payload.as_ptr(),
                    len,
                )
            };
            PayloadDesc { at: at as u64, handoff_used: used, ..PayloadDesc::zeroed() }
        } else {
            let Some(at) = self.reserve::<OVERTAKES>(lane, to, len) else { return false };
            // SAFETY: the space was just reserved, and its entries are posted below.
            let is_sample = unsafe { self.fill(lane, to[0], at, payload, workers) }.into();
            PayloadDesc { at: at as u64, is_sample, ..PayloadDesc::zeroed() }
        };
        self.post(lane, to, header, bytes_of(&desc));
        true
    }

    #[inline(always)]
    pub(super) fn has_space(&mut self, lane: Lane, to: &[usize]) -> bool {
        to.iter().all(|&rank| {
            self.blocking_peer = self.local_ranks[rank] as usize;
            let Channel { writer, outgoing, .. } = self.channel(lane, rank);
            writer.has_space(outgoing)
        })
    }

    #[inline(always)]
    pub(super) fn post(&mut self, lane: Lane, to: &[usize], header: &Header, body: &[u8]) {
        let is_burst = self.burst > 0;
        for &rank in to {
            let LocalPeer { channels, status, .. } = self.local_peer(rank);
            let Channel { writer, outgoing, .. } = &mut channels[lane as usize];
            writer.post(outgoing, header, body);
            status.doorbell.ring();
            if is_burst {
                writer.prefetch_ahead(outgoing);
            }
        }
    }

    /// Reserves arena space for the payload of the next entry to each of `to`, and returns its
    /// offset.
    #[inline]
    pub(super) fn reserve<const OVERTAKES: bool>(
        &mut self,
        lane: Lane,
        to: &[usize],
        len: usize,
    ) -> Option<usize> {
        let Self { local_peers, local_ranks, send_buffer, blocking_peer, account, .. } = self;
        let first = local_ranks[to[0]] as usize;
        if lane == Lane::PointToPoint {
            let LocalPeer { channels, message_arena, .. } = &mut local_peers[first];
            let channel = &mut channels[lane as usize];
            let extent = message_arena.reserve(len, |reservation, refresh| {
                channel.is_released(reservation.entry, refresh)
            })?;
            message_arena.add_reservation(extent, first, channel.writer.next());
            account.charge(extent.new_bytes);
            return Some(channel.arena + extent.offset);
        }
        let mut start = local_peers[first].channels[lane as usize].arena;
        for (arena, Tier { size, max_len, limits_lead, takes_overtaking }) in
            send_buffer.iter_mut().zip(SEND_BUFFER_TIERS)
        {
            let is_suitable = len <= max_len && (takes_overtaking || !OVERTAKES);
            let is_released = |reservation: Reservation, refresh| {
                *blocking_peer = reservation.reader;
                local_peers[reservation.reader].channels[lane as usize]
                    .is_released(reservation.entry, refresh)
            };
            if let Some(extent) = is_suitable.then(|| arena.reserve(len, is_released)).flatten() {
                for reader in to.iter().map(|&rank| local_ranks[rank] as usize) {
                    arena.add_reservation(
                        extent,
                        reader,
                        local_peers[reader].channels[lane as usize].writer.next(),
                    );
                }
                account.charge(extent.new_bytes);
                return Some(start + extent.offset);
            }
            if limits_lead && is_suitable && arena.is_held_up_before_mark() {
                return None;
            }
            start += size;
        }
        None
    }

    pub(crate) fn account(&self) -> Arc<Account> {
        Arc::clone(&self.account)
    }

    /// Frees the pages of this rank's handoff buffers, and of each arena that has no unread payload.
    pub(crate) fn trim(&mut self) {
        let Self { local_peers, send_buffer, handoff_pool, mapping, account, .. } = self;
        let mut freed = handoff_pool.trim(mapping);
        let mut free = |start, len| {
            mapping.discard_range(start, len);
            freed += len;
        };
        let mut start = local_peers[0].channels[Lane::Collective as usize].arena;
        for (arena, Tier { size, .. }) in send_buffer.iter_mut().zip(SEND_BUFFER_TIERS) {
            let is_released = |Reservation { reader, entry, .. }| {
                local_peers[reader].channels[Lane::Collective as usize].is_released(entry, true)
            };
            free(start, arena.reset(is_released));
            start += size;
        }
        for LocalPeer { channels: [_, channel], message_arena, .. } in local_peers {
            free(
                channel.arena,
                message_arena.reset(|reservation| channel.is_released(reservation.entry, true)),
            );
        }
        account.refund(freed);
    }

    /// Copies `payload` to its reserved space, and returns whether it is a sample.
    ///
    /// # Safety
    ///
    /// `payload` is readable, and [`Self::reserve`] returned `at` for it. No reader has been told
    /// that the space is filled.
    #[inline]
    pub(super) unsafe fn fill(
        &mut self,
        lane: Lane,
        reader: usize,
        at: usize,
        payload: *const [u8],
        workers: &Workers,
    ) -> bool {
        let space = self.mapping.bytes(at, payload.len());
        let LocalPeer { copy_tuner, channels, .. } = self.local_peer(reader);
        let reading = || channels[lane as usize].outgoing.reading_times();
        // SAFETY: the range is mapped, and `reserve` acquired the release of every earlier entry
        // that pointed into it.
        unsafe { copy_tuner.fill(payload.cast(), space, payload.len(), workers, reading) }
    }
}
