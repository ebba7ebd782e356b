//! The transport's endpoint, and the packets that it exchanges with every peer.

use std::mem;

use iccl_core::transport::{BufferPool, Credits, Header, Lane};
use iccl_core::{Error, Result};
use iccl_os::process;
use iccl_reduce::copy_slice;

use super::EndpointAddr;
use super::counters::Counters;
use super::detached_recv::Read;
use super::packet::{
    ALL_LANES, CREDITS, LARGE_BYTES, PACKET_HEADER_BYTES, PAYLOAD_OFFSET, PacketHeader, cost, kind,
};
use super::peer_state::{LaneState, Message, OpContext, PeerState};
use super::reassembly::{Arrival, Reassembly, garbled};
use super::regions::{RegionRef, Regions};
use crate::raw::{Buffer, Completion, Peer, Queue, WorkRequest};

/// The number of pre-posted receives. A provider buffers or retries a packet that finds none. They
/// are filled in turn, so with more of them a packet would arrive in memory that has left the
/// cache.
const PREPOSTED_RECEIVES: usize = 3;

/// While no payload is being read, only one poll in this many looks at the adapters after the first.
const POLLS_PER_FULL_POLL: u32 = 64;

/// The copies of what is being sent may take this many times the credits. Idle bounce buffers may
/// take twice as much, since they serve both directions.
const BUFFERED_CREDITS: usize = 4;

const ADVICE: &str = "check the fabric, or set INFINICCL_TRANSPORT=shm,tcp";

#[derive(Clone, Copy)]
pub(super) struct PeerAddr {
    /// The address of its first adapter, on ours.
    pub address: Peer,
    pub password: u64,
    pub adapters: u32,
}

// Every buffer is dropped before the queues, and the regions after them.
pub(super) struct Endpoint {
    /// Each rank's state, created on first use.
    pub peers: Vec<Option<Box<PeerState>>>,
    completed: Vec<Completion<OpContext>>,
    /// The buffers of the pre-posted receives that are not posted at the moment.
    idle_receives: Vec<Buffer>,
    /// By adapter. The first carries all packets.
    pub queues: Vec<Queue<OpContext>>,
    pub regions: Regions,
    /// A copy of our password, which peers read to test a route.
    pub password_region: Option<RegionRef>,
    /// For the payloads of the messages that have arrived in packets.
    pool: BufferPool,
    pub peer_addresses: Vec<PeerAddr>,
    pub rank: usize,
    /// The size of the largest packet.
    pub max_packet_bytes: usize,
    credits: Credits,
    /// The ranks with packets that the provider has not accepted yet, and those with such reads.
    stalled: Vec<usize>,
    pub stalled_readers: Vec<usize>,
    /// The ranks that may have a pending send, a read or a deferred error.
    busy: Vec<usize>,
    /// The ranks whose payloads have been read during this poll.
    pub unanswered: Vec<usize>,
    /// The ranks to which more routes may be found.
    pub probing: Vec<usize>,
    /// The bytes of all packets and bounce buffers whose sends have not completed.
    pub unfinished_bytes: usize,
    /// How many detached payloads are in flight, in either direction.
    pub transfers: usize,
    /// Whether collectives run on this transport. One for active messages has none.
    pub has_collectives: bool,
    polls: u32,
    pub counters: Counters,
    /// Set whenever an operation is posted or completes, and cleared by the transport.
    pub has_progressed: bool,
    failure: Option<Error>,
}

impl Endpoint {
    /// There is at least one of `queues`.
    pub(super) fn new(
        mut queues: Vec<Queue<OpContext>>,
        addresses: &[EndpointAddr],
        rank: usize,
        max_packet_bytes: usize,
    ) -> Result<Self> {
        let first = &mut queues[0];
        let insert_address = |&EndpointAddr { name, password, adapters, .. }| {
            Ok(PeerAddr { address: first.domain.insert_address(&name)?, password, adapters })
        };
        let peer_addresses = addresses.iter().map(insert_address).collect::<Result<_>>()?;
        first.reserve(max_packet_bytes)?;
        let receives = (0..PREPOSTED_RECEIVES).map(|_| first.registered_buffer(max_packet_bytes));
        let mut endpoint = Self {
            peers: addresses.iter().map(|_| None).collect(),
            completed: Vec::new(),
            idle_receives: receives.collect::<Result<_>>()?,
            regions: Regions::new(&queues),
            counters: Counters { read_by_adapter: vec![0; queues.len()], ..Counters::default() },
            queues,
            password_region: None,
            pool: BufferPool::default(),
            peer_addresses,
            rank,
            max_packet_bytes,
            credits: Credits::MIN,
            stalled: Vec::new(),
            stalled_readers: Vec::new(),
            busy: Vec::new(),
            unanswered: Vec::new(),
            probing: Vec::new(),
            unfinished_bytes: 0,
            transfers: 0,
            has_collectives: false,
            polls: 0,
            has_progressed: false,
            failure: None,
        };
        endpoint.set_credits(Credits::MIN);
        endpoint.prepost_receives()?;
        // This provider connects within the first send, and blocks. If that happened during a call,
        // a lost peer would make this rank unresponsive, so connect now.
        if endpoint.queues[0].domain.provider.name == "sockets" {
            for peer in (0..addresses.len()).filter(|&peer| peer != rank) {
                endpoint.send_credit(peer);
            }
        }
        Ok(endpoint)
    }

    /// A receiver reports its releases equally often with any credits, so it need not know of this.
    pub(super) fn set_credits(&mut self, credits: Credits) {
        self.credits = credits;
        self.regions.max_pooled_bytes = 2 * BUFFERED_CREDITS * credits.bytes();
    }

    #[inline]
    pub(super) fn peer_state(&mut self, rank: usize) -> &mut PeerState {
        let address = self.peer_addresses[rank].address;
        self.peers[rank].get_or_insert_with(|| Box::new(PeerState::new(address)))
    }

    #[inline]
    pub(super) fn mark_busy(&mut self, rank: usize) {
        if !mem::replace(&mut self.peer_state(rank).is_busy, true) {
            self.busy.push(rank);
        }
    }

    /// Sends one message to all of `peers`, or returns `false` if there is no room for it yet.
    ///
    /// # Safety
    ///
    /// If it `may_stay` where it is, `payload` stays unchanged while a send is pending, or until
    /// this endpoint is dropped.
    #[inline]
    pub(super) unsafe fn send(
        &mut self,
        lane: Lane,
        peers: &[usize],
        header: &Header,
        payload: &[u8],
        may_stay: bool,
    ) -> bool {
        let (cost, credits) = (cost(payload.len()), CREDITS * self.credits.multiple() as u64);
        // These sends complete whether or not their receivers are in a call.
        let is_full = self.unfinished_bytes > BUFFERED_CREDITS * self.credits.bytes()
            && self.pending_peer(lane, None).is_some();
        let has_room =
            |&peer: &usize| self.peer_state(peer).lanes[lane as usize].has_room(cost, credits);
        if is_full || !peers.iter().all(has_room) {
            return false;
        }
        for &peer in peers {
            self.peer_state(peer).lanes[lane as usize].sent += cost;
            self.counters.sent += payload.len() as u64;
        }
        // SAFETY: the requirements are the same.
        let mut detach = || unsafe { self.send_detached(lane, peers, header, payload, may_stay) };
        if payload.len() >= LARGE_BYTES && detach() {
            return true;
        }
        let (first, rest) =
            payload.split_at(payload.len().min(self.max_packet_bytes - PAYLOAD_OFFSET));
        for &peer in peers {
            self.counters.copied += payload.len() as u64;
            if lane == Lane::PointToPoint && header.imm & Header::ADVISORY != 0 {
                self.send_advisory(peer, header);
                continue;
            }
            self.send_packet(peer, lane, lane as u32, bytemuck::bytes_of(header), first);
            for part in rest.chunks(self.max_packet_bytes - PACKET_HEADER_BYTES) {
                self.send_packet(peer, lane, lane as u32, &[], part);
            }
        }
        true
    }

    #[inline]
    pub(super) fn send_packet(
        &mut self,
        peer: usize,
        lane: Lane,
        kind: u32,
        header: &[u8],
        payload: &[u8],
    ) {
        let lane_state = &mut self.peer_state(peer).lanes[lane as usize];
        let seq = lane_state.packets;
        lane_state.packets += 1;
        lane_state.unfinished += 1;
        let packet = self.pack(peer, kind, seq, header, payload);
        self.unfinished_bytes += packet.bytes().len();
        self.mark_busy(peer);
        self.post(
            peer,
            WorkRequest::Send(self.peer_addresses[peer].address),
            packet,
            OpContext::Packet(peer, lane),
        );
        self.peer_state(peer).close.record_sent();
    }

    /// Sends a packet that is ordered within its lane, but never counts as a pending send.
    #[cold]
    fn send_advisory(&mut self, peer: usize, header: &Header) {
        let lane = Lane::PointToPoint;
        let lane_state = &mut self.peer_state(peer).lanes[lane as usize];
        let seq = lane_state.packets;
        lane_state.packets += 1;
        let packet = self.pack(peer, lane as u32, seq, bytemuck::bytes_of(header), &[]);
        self.post(
            peer,
            WorkRequest::Send(self.peer_addresses[peer].address),
            packet,
            OpContext::Control,
        );
        self.peer_state(peer).close.record_sent();
    }

    #[inline]
    pub(super) fn pack(
        &mut self,
        peer: usize,
        kind: u32,
        seq: u64,
        header: &[u8],
        payload: &[u8],
    ) -> Buffer {
        let (source, password) = (self.rank as u32, self.peer_addresses[peer].password);
        let lanes = &mut self.peer_state(peer).lanes;
        for lane_state in &mut *lanes {
            lane_state.reported = lane_state.released;
        }
        let released = lanes.each_ref().map(|lane_state| lane_state.released);
        let read = lanes.each_ref().map(|lane_state| lane_state.inbox.read);
        let packet_header = PacketHeader { password, source, kind, seq, released, read };
        let len = PACKET_HEADER_BYTES + header.len() + payload.len();
        self.counters.in_packets += len as u64;
        let mut packet = self.queues[0].buffer(len);
        let (front, rest) = packet.bytes_mut().split_at_mut(PACKET_HEADER_BYTES + header.len());
        front[..PACKET_HEADER_BYTES].copy_from_slice(bytemuck::bytes_of(&packet_header));
        front[PACKET_HEADER_BYTES..].copy_from_slice(header);
        copy_slice(payload, rest);
        packet
    }

    #[inline]
    pub(super) fn post(
        &mut self,
        peer: usize,
        work: WorkRequest,
        buffer: Buffer,
        op_context: OpContext,
    ) {
        let unposted = &mut self.peer_state(peer).unposted;
        unposted.push_back((work, buffer, op_context));
        if unposted.len() == 1 && !self.post_unposted(peer) {
            self.stalled.push(peer);
        }
    }

    /// Posts the queued packets for `peer`, and returns whether the provider has accepted them
    /// all.
    #[inline]
    fn post_unposted(&mut self, peer: usize) -> bool {
        while let Some((work, buffer, op_context)) = self.peer_state(peer).unposted.pop_front() {
            match self.queues[0].post(0, work, buffer, op_context) {
                Ok(None) => self.has_progressed = true,
                Ok(Some(buffer)) => {
                    self.peer_state(peer).unposted.push_front((work, buffer, op_context));
                    return false;
                }
                Err(error) => self.record_failure(op_context, &error),
            }
        }
        true
    }

    /// Records a failed operation. A failed send stays pending, so that its call does not finish.
    #[cold]
    pub(super) fn record_failure(&mut self, op_context: OpContext, error: &Error) {
        match op_context {
            OpContext::Packet(peer, _) | OpContext::Read(Read { peer, .. }) => {
                self.peer_state(peer).deferred_error.record(peer, error, ADVICE);
                self.mark_busy(peer);
            }
            OpContext::Fin(peer) => self.peer_state(peer).close.give_up(),
            // The other end has left, was not one of our ranks, or is not reached by this adapter.
            OpContext::Control | OpContext::Preposted | OpContext::Probe(..) => {
                tracing::debug!("{error}");
            }
        }
    }

    #[inline]
    fn prepost_receives(&mut self) -> Result<()> {
        while let Some(buffer) = self.idle_receives.pop() {
            let (work, op_context) = (WorkRequest::Receive, OpContext::Preposted);
            if let Some(buffer) = self.queues[0].post(0, work, buffer, op_context)? {
                self.idle_receives.push(buffer);
                break;
            }
        }
        Ok(())
    }

    /// Drives the provider's progress, and handles the completions.
    #[inline]
    pub(super) fn poll(&mut self) {
        if self.failure.is_none() {
            self.failure = self.try_poll().err();
        }
    }

    /// Like [`Self::poll`], with the work that is not worth a call's time.
    pub(super) fn poll_while_idle(&mut self) {
        self.regions.sweep();
        self.polls = 0;
        self.poll();
    }

    #[inline]
    fn try_poll(&mut self) -> Result<()> {
        self.prepost_receives()?;
        let is_full = self.transfers > 0 || self.polls.is_multiple_of(POLLS_PER_FULL_POLL);
        self.polls = self.polls.wrapping_add(1);
        let mut completed = mem::take(&mut self.completed);
        for adapter in 0..if is_full { self.queues.len() } else { 1 } {
            if let Err(error) = self.queues[adapter].poll(&mut completed) {
                tracing::debug!("{error}");
            }
            for completion in completed.drain(..) {
                self.finish(adapter, completion)?;
            }
        }
        self.completed = completed;
        while let Some(peer) = self.unanswered.pop() {
            self.answer(peer);
        }
        self.retry(|it| &mut it.stalled, |it, peer| !it.post_unposted(peer));
        self.retry(|it| &mut it.stalled_readers, |it, peer| !it.post_reads(peer));
        self.retry(|it| &mut it.probing, Self::probe);
        Ok(())
    }

    /// Runs `work` for each rank in `list`, and keeps those for which it returns `true`.
    #[inline]
    fn retry(
        &mut self,
        list: impl Fn(&mut Self) -> &mut Vec<usize>,
        work: impl Fn(&mut Self, usize) -> bool,
    ) {
        if !list(self).is_empty() {
            let mut peers = mem::take(list(self));
            peers.retain(|&peer| work(self, peer));
            *list(self) = peers;
        }
    }

    #[inline]
    fn finish(&mut self, adapter: usize, completion: Completion<OpContext>) -> Result<()> {
        let Completion { buffer, op_context, outcome } = completion;
        self.has_progressed = true;
        if let OpContext::Packet(..) = op_context {
            self.unfinished_bytes -= buffer.bytes().len();
        }
        match (op_context, outcome) {
            (_, Err(error)) => self.record_failure(op_context, &error),
            (OpContext::Preposted, Ok(len)) => {
                self.accept(buffer.bytes().get(..len).ok_or_else(garbled)?)?;
            }
            (OpContext::Packet(peer, lane), _) => {
                self.peer_state(peer).lanes[lane as usize].unfinished -= 1
            }
            (OpContext::Read(read), _) => self.finish_read(read, &buffer),
            (OpContext::Probe(peer, index), _) => self.finish_probe(peer, index, buffer.bytes()),
            (OpContext::Fin(peer), _) => self.peer_state(peer).close.is_sending = false,
            (OpContext::Control, _) => {}
        }
        match op_context {
            OpContext::Preposted => self.idle_receives.push(buffer),
            _ => self.queues[adapter].recycle(buffer),
        }
        Ok(())
    }

    #[inline]
    fn accept(&mut self, packet: &[u8]) -> Result<()> {
        let is_ours = |it: &PacketHeader| {
            it.password == self.peer_addresses[self.rank].password
                && (it.source as usize) < self.peer_addresses.len()
        };
        let Some(packet_header) = PacketHeader::of(packet).filter(is_ours) else {
            tracing::debug!("dropped a packet that does not belong to this communicator");
            return Ok(());
        };
        let PacketHeader { source, kind, seq, released, read, .. } = packet_header;
        let peer = source as usize;
        self.counters.in_packets += packet.len() as u64;
        for lane in ALL_LANES {
            let lane_state = &mut self.peer_state(peer).lanes[lane as usize];
            lane_state.credited = lane_state.credited.max(released[lane as usize]);
            self.finish_sends(lane, peer, read[lane as usize]);
        }
        let close = &mut self.peer_state(peer).close;
        match (packet_header.lane(), kind) {
            (Some(lane), _) => {
                if !packet_header.is_detached() {
                    close.record_received(packet.len());
                }
                if self.reassembly(lane, peer).admit(seq, packet) {
                    self.append(lane, peer, packet)?;
                    while let Some(packet) = self.reassembly(lane, peer).take_next() {
                        self.append(lane, peer, &packet)?;
                    }
                }
            }
            (_, kind::READ) => close.record_received(packet.len()),
            (_, kind::FIN) => close.record_fin(seq),
            (_, kind::ACK) => close.acked = close.acked.max(seq),
            (_, kind::ADAPTERS) => self.accept_adapters(peer, &packet[PACKET_HEADER_BYTES..])?,
            _ => {}
        }
        self.acknowledge(peer);
        Ok(())
    }

    #[inline]
    fn reassembly(&mut self, lane: Lane, peer: usize) -> &mut Reassembly {
        &mut self.peer_state(peer).lanes[lane as usize].reassembly
    }

    /// Handles the next data packet of a lane.
    #[inline]
    fn append(&mut self, lane: Lane, peer: usize, packet: &[u8]) -> Result<()> {
        let Some(state) = &mut self.peers[peer] else { return Ok(()) };
        let lane_state = &mut state.lanes[lane as usize];
        let (header, inline, source) = match lane_state.reassembly.append(packet, &mut self.pool)? {
            None => return Ok(()),
            Some(Arrival::Inline(message)) => {
                self.counters.copied += message.payload().len() as u64;
                (message.header(), Some(message), None)
            }
            Some(Arrival::Detached(header, source)) => (header, None, Some(source)),
        };
        lane_state.arrived.push_back(Message { header, inline });
        if header.len as usize >= LARGE_BYTES {
            self.accept_large(lane, peer, header, source);
        }
        Ok(())
    }

    /// Sends an ACK if one is due.
    #[inline]
    fn acknowledge(&mut self, peer: usize) {
        if let Some(received) = self.peer_state(peer).close.take_ack() {
            self.send_control(peer, kind::ACK, received, WorkRequest::Send, OpContext::Control);
        }
    }

    /// Tells `peer` which of its payloads have been read, since its sends wait for that.
    fn answer(&mut self, peer: usize) {
        self.send_control(peer, kind::READ, 0, WorkRequest::Send, OpContext::Control);
        self.peer_state(peer).close.record_sent();
        self.acknowledge(peer);
    }

    /// The next message from `peer`, if it has arrived.
    #[inline]
    pub(super) fn take(&mut self, lane: Lane, peer: usize) -> Option<Message> {
        self.peers[peer].as_mut()?.lanes[lane as usize].arrived.pop_front()
    }

    /// Recycles a consumed message, and returns its credits to the sender.
    #[inline]
    pub(super) fn release(&mut self, lane: Lane, peer: usize, message: Message) -> Result<()> {
        let len = message.header.len as usize;
        if len >= LARGE_BYTES {
            self.release_large(lane, peer)?;
        }
        if let Some(buffer) = message.inline {
            self.pool.put(buffer);
        }
        self.counters.received += len as u64;
        let lane_state = &mut self.peer_state(peer).lanes[lane as usize];
        lane_state.released += cost(len);
        if lane_state.released - lane_state.reported >= CREDITS / 2 {
            self.send_credit(peer);
        }
        Ok(())
    }

    fn send_credit(&mut self, peer: usize) {
        self.send_control(peer, kind::CREDIT, 0, WorkRequest::Send, OpContext::Control);
    }

    /// Sends a packet that has only a packet header.
    fn send_control(
        &mut self,
        peer: usize,
        kind: u32,
        seq: u64,
        work: fn(Peer) -> WorkRequest,
        op_context: OpContext,
    ) {
        let packet = self.pack(peer, kind, seq, &[], &[]);
        self.post(peer, work(self.peer_addresses[peer].address), packet, op_context);
    }

    #[inline]
    pub(super) fn pending_peer(&self, lane: Lane, peer: Option<usize>) -> Option<usize> {
        let has_pending = |&peer: &usize| {
            self.peers[peer].as_ref().is_some_and(|state| state.lanes[lane as usize].has_pending())
        };
        match peer {
            Some(_) => peer.filter(has_pending),
            None => self.busy.iter().copied().find(has_pending),
        }
    }

    pub(super) fn pending_peer_up_to(&self, seq: u64) -> Option<usize> {
        let has_pending =
            |state: &PeerState| state.lanes[Lane::Collective as usize].has_pending_up_to(seq);
        self.busy.iter().copied().find(|&peer| self.peers[peer].as_deref().is_some_and(has_pending))
    }

    /// Fails if an operation that a call waits for has failed, and its grace period is over.
    #[inline]
    pub(super) fn check(&mut self) -> Result<()> {
        let mut status = self.failure.clone().map_or(Ok(()), Err);
        self.busy.retain(|&peer| {
            let Some(state) = &mut self.peers[peer] else { return false };
            let is_awaited = state.reading > 0 || state.lanes.iter().any(LaneState::has_pending);
            if is_awaited && status.is_ok() {
                status = state.deferred_error.check();
            }
            state.is_busy = is_awaited;
            is_awaited
        });
        status
    }

    /// Runs the closing handshake with every peer. Call this until it returns `None`. Until then it
    /// returns the number of unacknowledged packets, which changes with each ACK.
    pub(super) fn poll_close(&mut self) -> Option<u64> {
        // A late exit handler may get here after libfabric's destructor, with nothing left to ask.
        if process::is_exiting() && self.peers.iter().flatten().all(|state| state.close.is_over()) {
            return None;
        }
        self.poll();
        let mut unacked = None;
        for peer in 0..self.peer_addresses.len() {
            let Some(state) = &mut self.peers[peer] else { continue };
            if !state.unposted.is_empty() {
                state.close.record_retry();
            }
            if state.close.is_over() || state.deferred_error.concerns(peer) {
                continue;
            }
            *unacked.get_or_insert(0) += state.close.sent.saturating_sub(state.close.acked);
            if state.close.take_fin() {
                let sent = state.close.sent;
                self.send_control(
                    peer,
                    kind::FIN,
                    sent,
                    WorkRequest::SendAcked,
                    OpContext::Fin(peer),
                );
            }
        }
        unacked.filter(|_| self.failure.is_none())
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.counters.log(self.rank, self.regions.counts);
        self.regions.before_close();
    }
}
