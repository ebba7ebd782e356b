//! The incoming messages of all running collectives.
//!
//! A message stays in its transport until its call takes it. It is *set aside*, which costs a copy,
//! only if another call waits for one that may be behind it.

use std::collections::{BTreeMap, VecDeque};

use iccl_core::Result;
use iccl_core::transport::{
    Header, Lane::Collective as LANE, MessageBuffer, Transport, ZcopyTransport,
};

use crate::memory::pool::Pool;
use crate::transport::Transports;

pub(super) struct Inbox {
    /// The messages that have been set aside, by call and sender. No entry is empty.
    set_aside: BTreeMap<(u64, usize), VecDeque<MessageBuffer>>,
    /// The size of their payloads.
    bytes: usize,
    pool: Pool,
    /// Counts the engine's polls.
    poll: u64,
    /// By peer, the last poll in which its lane had nothing more to offer. Many calls may wait for
    /// one peer, and each look may be a system call.
    exhausted_in: Vec<u64>,
}

impl Inbox {
    pub(super) fn new(size: usize) -> Self {
        let (set_aside, exhausted_in) = (BTreeMap::new(), vec![0; size]);
        Self { set_aside, bytes: 0, pool: Pool::default(), poll: 0, exhausted_in }
    }

    #[inline]
    pub(super) fn begin_poll(&mut self) {
        self.poll += 1;
    }

    /// The header of the next message on the lane from `peer`, whichever call it belongs to.
    #[inline(always)]
    pub(super) fn peek_lane(
        &mut self,
        transports: &mut Transports,
        peer: usize,
    ) -> Result<Option<Header>> {
        if self.is_exhausted(peer) {
            return Ok(None);
        }
        let header = transports.peek(LANE, peer)?;
        if header.is_none() {
            self.exhaust(peer);
        }
        Ok(header)
    }

    #[inline(always)]
    pub(super) fn is_exhausted(&self, peer: usize) -> bool {
        self.exhausted_in[peer] == self.poll
    }

    /// Leaves the lane from `peer` alone until the next poll.
    #[inline(always)]
    pub(super) fn exhaust(&mut self, peer: usize) {
        self.exhausted_in[peer] = self.poll;
    }

    /// Sets the next message on the lane from `peer` aside, once all of it has arrived. Returns
    /// whether it has.
    pub(super) fn set_aside(
        &mut self,
        transports: &mut Transports,
        peer: usize,
        header: &Header,
    ) -> Result<bool> {
        if !transports.fetch(LANE, peer)? {
            return Ok(false);
        }
        let mut message = self.pool.take(header.len as usize);
        message.write(header, transports.payload(LANE, peer));
        transports.release(LANE, peer)?;
        // It is copied again when its call takes it.
        transports.rdma().into_iter().for_each(|rdma| rdma.count_copy(2 * header.len as usize));
        self.bytes += header.len as usize;
        self.set_aside.entry((header.collective(), peer)).or_default().push_back(message);
        Ok(true)
    }

    /// The payload bytes that are set aside.
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// The oldest message from `peer` that is set aside for collective `seq`.
    #[inline(always)]
    pub(super) fn get(&self, seq: u64, peer: usize) -> Option<&MessageBuffer> {
        if self.set_aside.is_empty() { None } else { self.find(seq, peer) }
    }

    #[inline(never)]
    fn find(&self, seq: u64, peer: usize) -> Option<&MessageBuffer> {
        self.set_aside.get(&(seq, peer))?.front()
    }

    /// Drops the message that [`Self::get`] returns.
    pub(super) fn release(&mut self, seq: u64, peer: usize) {
        let Some(messages) = self.set_aside.get_mut(&(seq, peer)) else { return };
        if let Some(message) = messages.pop_front() {
            self.bytes -= message.payload().len();
            self.pool.put(message);
        }
        if messages.is_empty() {
            self.set_aside.remove(&(seq, peer));
        }
    }

    /// The sender and the header of a message that is set aside for collective `seq` or an earlier
    /// one.
    #[inline]
    pub(super) fn any_up_to(&self, seq: u64) -> Option<(usize, Header)> {
        let (&(_, peer), messages) = self.set_aside.first_key_value().filter(|it| it.0.0 <= seq)?;
        Some((peer, messages.front()?.header()))
    }

    pub(super) fn clear(&mut self) {
        self.set_aside.clear();
        self.bytes = 0;
    }
}
