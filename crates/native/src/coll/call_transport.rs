//! The transports as one running collective sees them, with no other call's messages.

use iccl_core::transport::{Header, Lane, Limits, RdmaTransport, Transport, ZcopyTransport};
use iccl_core::{Op, Result};

use super::inbox::Inbox;
use crate::memory::racy::Racy;
use crate::transport::{EngineTransport, Transports};
use crate::workers::Workers;

/// Up to this size, copying a message to share a system call with others is quicker than sending it
/// by itself.
const MAX_CORKED_BYTES: usize = 8 << 10;

/// What keeps a running call from its next step.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Wait {
    Nothing,
    /// A message from this rank, or the rest of one.
    Message(usize),
    /// Room for a message to this rank.
    Room(usize),
    /// The end of the calls before this sequence number, some of which use its buffers.
    Buffers(u64),
    /// It has no step left, and finishes once the earlier calls have.
    Turn,
}

pub(super) struct CallTransport<'a> {
    pub transports: &'a mut Transports,
    pub inbox: &'a mut Inbox,
    pub seq: u64,
    pub history: u32,
    /// Whether the call is the first in the queue, and whether it is the only one.
    pub is_first: bool,
    pub is_alone: bool,
    /// How many calls back the oldest one is that has yet to send.
    pub overtaken: u8,
    /// How many messages have been sent through this.
    pub sent: usize,
    pub wait: Wait,
}

/// Whether the call with `seq` and `history` is given the message with `header`.
///
/// The first call is given all that do not overtake it, and fails if it expected another. A later
/// call is given only its own, and only if the earlier calls agree. So a mismatch is reported for the
/// oldest call that has one, or while that call's records are still in the status table.
#[inline(always)]
pub(super) fn is_for(header: &Header, seq: u64, history: u32, is_first: bool) -> bool {
    if is_first {
        !header.overtakes(seq)
    } else {
        header.collective() == seq && header.imm == history
    }
}

impl CallTransport<'_> {
    #[inline(always)]
    fn is_set_aside(&self, peer: usize) -> bool {
        self.inbox.get(self.seq, peer).is_some()
    }

    /// Returns `has_arrived`, and otherwise records the wait.
    #[inline(always)]
    fn note_arrival(&mut self, peer: usize, has_arrived: bool) -> bool {
        if !has_arrived {
            self.wait = Wait::Message(peer);
        }
        has_arrived
    }
}

impl Transport for CallTransport<'_> {
    fn limits(&self, peer: usize) -> Limits {
        self.transports.limits(peer)
    }

    fn send(&mut self, lane: Lane, to: &[usize], header: &Header, payload: &[u8]) -> Result<bool> {
        // SAFETY: the payload is copied.
        unsafe { self.send_with(lane, to, header, payload, false, Workers::NONE) }
    }

    #[inline(always)]
    fn peek(&mut self, _: Lane, peer: usize) -> Result<Option<Header>> {
        let header = match self.inbox.get(self.seq, peer) {
            Some(message) => Some(message.header()),
            None => self.inbox.peek_lane(self.transports, peer)?,
        };
        let header = header.filter(|it| is_for(it, self.seq, self.history, self.is_first));
        self.note_arrival(peer, header.is_some());
        Ok(header.map(|it| it.overtaking(0)))
    }

    #[inline(always)]
    fn fetch(&mut self, lane: Lane, peer: usize) -> Result<bool> {
        let has_arrived = self.is_set_aside(peer) || self.transports.fetch(lane, peer)?;
        Ok(self.note_arrival(peer, has_arrived))
    }

    // A reduction fetches its sources one by one, and another call may set one aside meanwhile.
    #[inline(always)]
    fn payload(&self, lane: Lane, peer: usize) -> &[u8] {
        match self.inbox.get(self.seq, peer) {
            Some(message) => message.payload(),
            None => self.transports.payload(lane, peer),
        }
    }

    #[inline(always)]
    fn release(&mut self, lane: Lane, peer: usize) -> Result<()> {
        if self.is_set_aside(peer) {
            self.inbox.release(self.seq, peer);
            return Ok(());
        }
        self.transports.release(lane, peer)
    }

    fn flush(&mut self) -> Result<bool> {
        self.transports.flush()
    }

    #[inline(always)]
    fn pending_peer(&self, _: Lane, _: Option<usize>) -> Option<usize> {
        if self.is_first { self.transports.pending_peer_up_to(self.seq) } else { None }
    }
}

// The executor makes its zero-copy sends and receives through `EngineTransport`.
impl ZcopyTransport for CallTransport<'_> {
    #[inline(always)]
    fn rdma(&mut self) -> Option<&mut dyn RdmaTransport> {
        self.transports.rdma()
    }
}

impl EngineTransport for CallTransport<'_> {
    #[inline(always)]
    unsafe fn send_with(
        &mut self,
        lane: Lane,
        to: &[usize],
        header: &Header,
        payload: &[u8],
        is_zcopy: bool,
        workers: &Workers,
    ) -> Result<bool> {
        if !self.is_alone && payload.len() <= MAX_CORKED_BYTES {
            self.transports.cork();
        }
        let is_sent = if self.overtaken > 0 {
            let header = header.overtaking(self.overtaken);
            self.transports.send_overtaking(to, &header, payload, workers)?
        } else {
            // SAFETY: the requirements are the same.
            unsafe { self.transports.send_with(lane, to, header, payload, is_zcopy, workers) }?
        };
        self.sent += usize::from(is_sent);
        if !is_sent {
            self.wait = Wait::Room(to[0]);
        }
        Ok(is_sent)
    }

    #[inline(always)]
    unsafe fn receive_with(
        &mut self,
        lane: Lane,
        peer: usize,
        into: &mut [u8],
        workers: &Workers,
    ) -> Result<bool> {
        if self.is_set_aside(peer) {
            return self.receive(lane, peer, into);
        }
        // SAFETY: the requirements are the same.
        let has_arrived = unsafe { self.transports.receive_with(lane, peer, into, workers) }?;
        Ok(self.note_arrival(peer, has_arrived))
    }

    fn is_remote(&self, peer: usize) -> bool {
        self.transports.is_remote(peer)
    }

    fn blocking_peer(&self, peer: usize) -> usize {
        self.transports.blocking_peer(peer)
    }

    /// A zero-copy send is pending until its receiver makes the call. So only the first call may
    /// have any, or it could not finish before a peer had made a later one.
    #[inline(always)]
    fn prefers_zcopy(&mut self, op: &Op, peer: usize, len: usize, is_fresh: bool) -> bool {
        self.is_first && self.transports.prefers_zcopy(op, peer, len, is_fresh)
    }

    fn prefers_zcopy_of_fresh_data(&mut self, peer: usize, len: usize) -> bool {
        self.is_first && self.transports.prefers_zcopy_of_fresh_data(peer, len)
    }

    #[inline]
    fn is_in_memory(&mut self, lane: Lane, peer: usize) -> bool {
        self.is_set_aside(peer) || self.transports.is_in_memory(lane, peer)
    }

    #[inline(always)]
    fn zcopy_payload(&self, lane: Lane, peer: usize) -> Option<Racy<'_>> {
        if self.is_set_aside(peer) { None } else { self.transports.zcopy_payload(lane, peer) }
    }
}
