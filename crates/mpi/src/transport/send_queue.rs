//! The send side of the transport: flow control, and the sends that MPI has not completed.

use std::ffi::c_int;
use std::{mem, ptr};

use iccl_core::Result;
use iccl_core::transport::{BufferPool, Header, LANES, Lane, MessageBuffer, credits};
use slab::Slab;

use crate::raw::{Communicator, Peer, Request};

/// MPI accepts small messages without limit, however far behind their receiver is. So a synchronous
/// marker is sent after this many messages, and only once the previous marker has been received.
const MESSAGES_PER_MARKER: usize = 2 * credits::MESSAGES;

/// The most incomplete fragments to one peer. The limit is per peer, so that a slow peer delays no
/// other.
const FRAGMENTS_IN_FLIGHT: usize = 4;

/// The flow control of one lane to one peer.
struct Flow {
    since_marker: usize,
    marker: Request,
    unfinished: usize,
}

/// One message, for any number of peers.
struct PendingSend {
    buffer: MessageBuffer,
    lane: Lane,
    /// What the message adds to `collective_bytes`.
    len: usize,
    unfinished: usize,
}

pub(super) struct SendQueue {
    communicator: Communicator,
    /// Each peer's rank in the MPI communicator, and its first tag.
    peers: Vec<Peer>,
    flows: Vec<[Flow; LANES]>,
    pending: Slab<PendingSend>,
    /// The incomplete sends, and in `sends` the peer of each and its key in `pending`.
    requests: Vec<Request>,
    sends: Vec<(usize, usize)>,
    /// The number of incomplete sends on each lane.
    unfinished: [usize; LANES],
    collective_bytes: usize,
    indices: Vec<c_int>,
}

impl SendQueue {
    pub(super) fn new(communicator: Communicator, peers: Vec<Peer>) -> Self {
        let flow = |_| Flow { since_marker: 0, marker: Request::null(), unfinished: 0 };
        Self {
            communicator,
            flows: peers.iter().map(|_| std::array::from_fn(flow)).collect(),
            peers,
            pending: Slab::new(),
            requests: Vec::new(),
            sends: Vec::new(),
            unfinished: [0; LANES],
            collective_bytes: 0,
            indices: Vec::new(),
        }
    }

    /// Sends one message to all of `peers`, or returns `false` if there is no room for it yet.
    #[inline]
    pub(super) fn send(
        &mut self,
        lane: Lane,
        peers: &[usize],
        header: &Header,
        payload: &[u8],
        pool: &mut BufferPool,
    ) -> Result<bool> {
        let len = if lane == Lane::Collective { payload.len() } else { 0 };
        if self.collective_bytes + len > 2 * credits::BYTES {
            return Ok(false);
        }
        for &peer in peers {
            if !self.make_room(lane, peer)? {
                return Ok(false);
            }
        }
        if peers.is_empty() {
            return Ok(true);
        }
        let buffer = pool.take(payload.len());
        let key = self.pending.insert(PendingSend { buffer, lane, len, unfinished: peers.len() });
        let bytes = ptr::from_ref(self.pending[key].buffer.write(header, payload));
        self.collective_bytes += len;
        for &peer in peers {
            // SAFETY: the bytes are on the heap, so they do not move when the slab grows. They are
            // left alone until all their requests have completed, or are leaked.
            self.requests.push(unsafe { self.communicator.send(bytes, self.address(lane, peer)) }?);
            self.sends.push((peer, key));
            let flow = &mut self.flows[peer][lane as usize];
            flow.since_marker += 1;
            flow.unfinished += 1;
            self.unfinished[lane as usize] += 1;
        }
        Ok(true)
    }

    /// Returns whether `peer` may be sent another message, and sends a marker if one is due.
    #[inline]
    fn make_room(&mut self, lane: Lane, peer: usize) -> Result<bool> {
        let address = self.address(lane, peer);
        let flow = &mut self.flows[peer][lane as usize];
        if lane == Lane::PointToPoint && flow.unfinished >= FRAGMENTS_IN_FLIGHT {
            return Ok(false);
        }
        if flow.since_marker == MESSAGES_PER_MARKER {
            if !self.communicator.mpi.test(&mut flow.marker)? {
                return Ok(false);
            }
            flow.marker = self.communicator.send_marker(address)?;
            flow.since_marker = 0;
        }
        Ok(true)
    }

    #[inline]
    fn address(&self, lane: Lane, peer: usize) -> Peer {
        Peer { tag: self.peers[peer].tag + lane as c_int, ..self.peers[peer] }
    }

    /// Recycles the buffers of completed sends, and returns whether any send has completed.
    #[inline]
    pub(super) fn poll_completions(&mut self, pool: &mut BufferPool) -> Result<bool> {
        if self.requests.is_empty()
            || !self.communicator.mpi.test_some(&mut self.requests, &mut self.indices)?
        {
            return Ok(false);
        }
        for index in (0..self.requests.len()).rev() {
            if self.requests[index].is_complete() {
                self.requests.swap_remove(index);
                let (peer, key) = self.sends.swap_remove(index);
                self.finish(peer, key, pool);
            }
        }
        Ok(true)
    }

    #[inline]
    fn finish(&mut self, peer: usize, key: usize, pool: &mut BufferPool) {
        let Some(send) = self.pending.get_mut(key) else { return };
        send.unfinished -= 1;
        self.flows[peer][send.lane as usize].unfinished -= 1;
        self.unfinished[send.lane as usize] -= 1;
        if send.unfinished == 0 {
            let send = self.pending.remove(key);
            self.collective_bytes -= send.len;
            pool.put(send.buffer);
        }
    }

    /// A rank with an incomplete send on `lane`. If `peer` is given, only that rank is considered.
    #[inline]
    pub(super) fn pending_peer(&self, lane: Lane, peer: Option<usize>) -> Option<usize> {
        let is_behind = |&peer: &usize| self.flows[peer][lane as usize].unfinished > 0;
        match peer {
            None if self.unfinished[lane as usize] == 0 => None,
            None => self.sends.iter().map(|&(peer, _)| peer).find(is_behind),
            Some(_) => peer.filter(is_behind),
        }
    }

    /// A rank with an incomplete send of collective `seq` or an earlier one.
    #[inline]
    pub(super) fn pending_peer_up_to(&self, seq: u64) -> Option<usize> {
        let is_due = |send: &PendingSend| {
            send.lane == Lane::Collective && send.buffer.header().collective() <= seq
        };
        let send = self.sends.iter().find(|(_, key)| self.pending.get(*key).is_some_and(is_due));
        send.map(|&(peer, _)| peer)
    }
}

impl Drop for SendQueue {
    fn drop(&mut self) {
        _ = self.poll_completions(&mut BufferPool::default());
        let markers = self.flows.iter_mut().flatten().map(|flow| &mut flow.marker);
        for request in self.requests.iter_mut().chain(markers) {
            _ = self.communicator.mpi.abandon(request);
        }
        // MPI may still read these buffers.
        for send in self.pending.drain() {
            mem::forget(send);
        }
    }
}
