//! A transport over MPI's point-to-point operations.
//!
//! A header and its payload travel as one MPI message, in a pooled buffer, with a tag for each
//! lane. A send is pending until MPI has completed it. Within MPI's eager limit, that does not need
//! a matching receive.

mod recv_queue;
mod send_queue;

use std::ffi::c_int;
use std::time::Duration;

use iccl_core::Result;
use iccl_core::transport::{
    BufferPool, Header, Lane, Limits, MessageBuffer, Transport, ZcopyTransport,
};
use iccl_os::Backoff;

use self::recv_queue::RecvQueue;
use self::send_queue::SendQueue;
use crate::raw::{Communicator, Peer};

/// The memory that one fragment to every rank may take in total, within the bounds below.
const TOTAL_FRAGMENT_BYTES: usize = 4 << 20;
const MIN_FRAGMENT_BYTES: usize = 16 << 10;
const MAX_FRAGMENT_BYTES: usize = 128 << 10;

pub(crate) struct MpiTransport {
    send_queue: SendQueue,
    recv_queue: RecvQueue,
    pool: BufferPool,
    fragment: usize,
    backoff: Backoff,
}

impl MpiTransport {
    /// Creates the transport of the endpoint whose tags start at `first_tag`.
    pub(crate) fn new(communicator: Communicator, first_tag: c_int, peers: Vec<Peer>) -> Self {
        let share = TOTAL_FRAGMENT_BYTES / peers.len().next_power_of_two();
        Self {
            fragment: share.clamp(MIN_FRAGMENT_BYTES, MAX_FRAGMENT_BYTES),
            recv_queue: RecvQueue::new(communicator, first_tag, &peers),
            send_queue: SendQueue::new(communicator, peers),
            pool: BufferPool::default(),
            backoff: Backoff::default(),
        }
    }
}

impl Transport for MpiTransport {
    fn limits(&self, _: usize) -> Limits {
        Limits { fragment: self.fragment, eager: self.fragment }
    }

    fn send(
        &mut self,
        lane: Lane,
        peers: &[usize],
        header: &Header,
        payload: &[u8],
    ) -> Result<bool> {
        let sent = self.send_queue.send(lane, peers, header, payload, &mut self.pool)?;
        if sent {
            self.backoff.reset();
        }
        Ok(sent)
    }

    fn peek(&mut self, lane: Lane, peer: usize) -> Result<Option<Header>> {
        Ok(self.recv_queue.peek(lane, peer, &mut self.pool)?.map(MessageBuffer::header))
    }

    fn fetch(&mut self, _: Lane, _: usize) -> Result<bool> {
        Ok(true)
    }

    fn payload(&self, lane: Lane, peer: usize) -> &[u8] {
        self.recv_queue.arrived(lane, peer).map_or(&[], MessageBuffer::payload)
    }

    fn release(&mut self, lane: Lane, peer: usize) -> Result<()> {
        self.recv_queue.release(lane, peer, &mut self.pool);
        self.backoff.reset();
        Ok(())
    }

    fn flush(&mut self) -> Result<bool> {
        self.recv_queue.end_poll();
        let has_completed = self.send_queue.poll_completions(&mut self.pool)?;
        if has_completed {
            self.backoff.reset();
        }
        Ok(has_completed)
    }

    fn pending_peer(&self, lane: Lane, peer: Option<usize>) -> Option<usize> {
        self.send_queue.pending_peer(lane, peer)
    }

    fn pending_peer_up_to(&self, seq: u64) -> Option<usize> {
        self.send_queue.pending_peer_up_to(seq)
    }

    fn before_sleep(&mut self) -> Option<Duration> {
        Some(self.backoff.next())
    }
}

// Every message is copied, since its header and its payload travel in one buffer.
impl ZcopyTransport for MpiTransport {}
