//! The sender's half of a detached payload: it says where the payload lies, and keeps it there until
//! the receiver has read it.

use bytemuck::Zeroable;
use iccl_core::transport::{Header, Lane};
use iccl_reduce::copy_slice;

use super::endpoint::Endpoint;
use super::packet::{Source, kind};
use super::regions::{Memory, RegionRef};
use crate::raw::Access;

impl Endpoint {
    /// Sends a large message without its payload, and returns `false` if there is no registered
    /// memory for that. The payload is copied to a bounce buffer, unless it `may_stay` where it is.
    ///
    /// # Safety
    ///
    /// If it `may_stay`, `payload` stays unchanged while a send is pending, or until this endpoint
    /// is dropped.
    pub(super) unsafe fn send_detached(
        &mut self,
        lane: Lane,
        peers: &[usize],
        header: &Header,
        payload: &[u8],
        may_stay: bool,
    ) -> bool {
        let memory = Memory(std::ptr::from_ref(payload).cast_mut());
        let acquire = || self.regions.acquire(lane, memory, Access::Source, &self.queues);
        let in_place = may_stay.then(acquire).flatten();
        let mut source = Source { is_buffered: in_place.is_none().into(), ..Source::zeroed() };
        let Some(region) = in_place.or_else(|| self.bounce(payload)) else { return false };
        for adapter in 0..self.queues.len() {
            if let Some(address) = self.regions.remote_addr(&region, adapter, &self.queues) {
                source.addresses[adapter] = address;
                source.adapters |= 1 << adapter;
            }
        }
        for &peer in peers {
            self.announce_adapters(peer);
            let unread = (header.collective(), self.regions.duplicate(&region));
            self.peer_state(peer).lanes[lane as usize].unread.push_back(unread);
            self.transfers += 1;
            if source.is_buffered == 0 {
                self.counters.zero_copy += payload.len() as u64;
            } else {
                self.unfinished_bytes += payload.len();
            }
            let (header, source) = (bytemuck::bytes_of(header), bytemuck::bytes_of(&source));
            self.send_packet(peer, lane, kind::DETACHED + lane as u32, header, source);
        }
        self.regions.release(region);
        true
    }

    /// Copies `payload` to a bounce buffer, if one can be registered.
    fn bounce(&mut self, payload: &[u8]) -> Option<RegionRef> {
        let region = self.regions.bounce_buffer(payload.len());
        if self.regions.register(&region, 0, &self.queues).is_none() {
            self.regions.release(region);
            return None;
        }
        // SAFETY: the bounce buffer is ours alone, and no peer has been told of it.
        copy_slice(payload, unsafe { &mut *region.memory.0 });
        self.counters.copied += payload.len() as u64;
        Some(region)
    }

    /// Completes the sends on `lane` up to the number that `peer` has `read`.
    #[inline]
    pub(super) fn finish_sends(&mut self, lane: Lane, peer: usize, read: u64) {
        loop {
            let lane_state = &mut self.peer_state(peer).lanes[lane as usize];
            if lane_state.read_by_peer >= read {
                return;
            }
            let Some((_, region)) = lane_state.unread.pop_front() else { return };
            lane_state.read_by_peer += 1;
            self.transfers -= 1;
            if self.regions.is_bounce_buffer(&region) {
                self.unfinished_bytes -= region.memory.0.len();
            }
            self.regions.release(region);
        }
    }
}
