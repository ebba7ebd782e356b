//! Point-to-point sends and receives, with tag matching.
//!
//! A message travels in fragments, each of which repeats its sequence number and its signature.
//!
//! - A message of up to [`eager`](iccl_core::transport::Limits::eager) bytes is sent at once. This
//!   is the *eager protocol*.
//! - For a larger one, the sender sends a request to send ([`RTS`]), and the data follows when the
//!   receiver has matched it and replied with a clear to send ([`CTS`]). This is the *rendezvous
//!   protocol*.
//!
//! A message without a receive stays in the transport, unless it is in the way of one that is
//! wanted. It is then stored as an *unexpected* message, and [`flow_control`] bounds the memory for
//! those. `inbound` does the matching, and `outbound` the sending. `wildcards` adds probes, and
//! the receives that accept any tag or several lengths.
//!
//! A send with an [`Offer`](iccl_core::Offer) has an [`OFFER`] in place of its RTS. It and its
//! receive then wait in `offers`. The CTS is sent only once the sender has withdrawn, and so has its
//! data: payloads follow in the order of the CTSs, and one that is missing would hold up the rest.

mod cancel;
mod fast_path;
mod flow_control;
mod inbound;
mod offers;
mod outbound;
mod queues;
mod tag_queue;
mod unreceived;
mod wildcards;

use std::collections::VecDeque;
use std::mem;

use iccl_core::transport::{Header, Lane::PointToPoint as LANE, Transport};
use iccl_core::{OpKind, Result, Settings, Signature};

use self::inbound::{Inbound, SharedRecvState};
use self::outbound::Outbound;
use self::queues::QueueActivity;
pub(crate) use self::queues::Waiting;
use self::tag_queue::TagQueue;
use crate::batches::{BatchId, Batches, MessageId, Queue};
use crate::buffers::PendingOp;
use crate::transport::Transports;
use crate::workers::Workers;

/// The [`Header::imm`] of a fragment of data.
const DATA: u32 = 0;
/// The [`Header::imm`] of a request to send, which announces a message without its payload.
const RTS: u32 = 1;
/// The [`Header::imm`] of a clear to send, by which a receiver asks for the payload.
const CTS: u32 = 2;
/// The [`Header::imm`] by which a receiver asks for the rendezvous protocol for every message.
const PAUSE_EAGER: u32 = Header::ADVISORY | 3;
/// The [`Header::imm`] by which a receiver allows the eager protocol again.
const RESUME_EAGER: u32 = Header::ADVISORY | 4;

/// The [`Header::imm`] of a request to send whose data may bypass the engine.
const OFFER: u32 = 5;
/// The [`Header::imm`]s of the notes about an offer, which travel in place of the signature.
const SENDERS_NOTE: u32 = 6;
const RECEIVERS_NOTE: u32 = 7;

/// Whether a header of this type announces a message without its payload.
#[inline]
fn is_request(imm: u32) -> bool {
    imm == RTS || imm == OFFER
}

/// A send or a receive in flight.
struct Transfer {
    pending: PendingOp,
    signature: Signature,
    id: MessageId,
    /// A send's number among those to its peer. For a receive, its place in the order of posting
    /// until it is matched, and then its message's number.
    seq: u64,
    /// Bytes sent or received so far.
    done: usize,
    /// Where in its batch a receive reports its message's envelope.
    envelope_index: Option<usize>,
}

impl Transfer {
    /// The message's size in bytes.
    fn len(&self) -> usize {
        self.pending.op().count * self.pending.op().dtype.size()
    }

    #[inline]
    fn is_from_any(&self) -> bool {
        self.pending.op().peer.is_none()
    }
}

/// The traffic with one rank.
struct Peer {
    outbound: Outbound,
    inbound: Inbound,
    /// Whether the rank is in `PointToPoint::active`.
    is_active: bool,
}

pub(crate) struct PointToPoint {
    /// By rank, created on first use.
    peers: Vec<Option<Box<Peer>>>,
    /// The ranks with which something is in flight.
    active: VecDeque<usize>,
    shared: SharedRecvState,
    /// The number of the first message between two ranks.
    first_seq: u64,
    /// The bytes transferred of a message that began on the fast path. It is the next to be pushed.
    fast_path_bytes: Option<usize>,
    /// Whether a push has freed quota, of which some sender should be told.
    has_freed_quota: bool,
}

impl PointToPoint {
    pub(crate) fn new(
        rank: usize,
        size: usize,
        settings: &Settings,
        non_temporal_bytes: usize,
        workers: Workers,
        has_progress_thread: bool,
    ) -> Self {
        let peers = (0..size).map(|_| None).collect();
        Self {
            peers,
            active: VecDeque::new(),
            shared: SharedRecvState::new(rank, non_temporal_bytes, workers, has_progress_thread),
            first_seq: settings.first_call,
            fast_path_bytes: None,
            has_freed_quota: false,
        }
    }

    pub(crate) fn push(
        &mut self,
        pending: PendingOp,
        batch: BatchId,
        batches: &mut Batches,
    ) -> Result<()> {
        let kind = pending.op().kind;
        let peer = pending.op().peer;
        let fast_path_bytes = self.fast_path_bytes.take();
        let id = self.join(kind, peer, batch, batches);
        self.shared.has_wildcards |= !pending.op().accepts.is_strict();
        let transfer = Transfer {
            signature: Signature::of(pending.op()),
            envelope_index: pending.op().returns_envelope().then(|| batches.expect_envelope(batch)),
            pending,
            id,
            seq: self.shared.next_order(),
            done: fast_path_bytes.unwrap_or(0),
        };
        let earliest_sender = || Some(self.earliest_unexpected(None, transfer.tag())?.sender);
        let Some(rank) = peer.or_else(earliest_sender) else {
            self.shared.from_any.push(transfer.key(), transfer);
            return Ok(());
        };
        let peer = activate(&mut self.peers, &mut self.active, rank, self.first_seq);
        if kind == OpKind::Send {
            peer.outbound.push(transfer, fast_path_bytes.is_some());
            return Ok(());
        }
        if fast_path_bytes.is_some() {
            peer.inbound.resume(transfer);
            return Ok(());
        }
        peer.inbound.post(transfer, rank, &mut self.shared, batches)?;
        self.has_freed_quota |= peer.inbound.quota.pending_notice().is_some();
        while let Some(rank) = self.shared.total.next_to_resume() {
            activate(&mut self.peers, &mut self.active, rank, self.first_seq)
                .inbound
                .quota
                .resume();
            self.has_freed_quota = true;
        }
        Ok(())
    }

    /// Whether the last pushes have freed quota. Only [`Self::advance`] tells the senders.
    #[inline]
    pub(crate) fn has_freed_quota(&mut self) -> bool {
        mem::take(&mut self.has_freed_quota)
    }

    /// Counts a message in its batch and its queue.
    #[inline]
    fn join(
        &mut self,
        kind: OpKind,
        peer: Option<usize>,
        batch: BatchId,
        batches: &mut Batches,
    ) -> MessageId {
        let queue = Queue { peer, is_send: kind == OpKind::Send };
        let peer = peer.map(|it| activate(&mut self.peers, &mut self.active, it, self.first_seq));
        let (is_empty, activity) = match peer {
            Some(it) if queue.is_send => (it.outbound.is_idle(), &mut it.outbound.activity),
            Some(it) => (!it.inbound.has_receives(), &mut it.inbound.activity),
            None => (self.shared.from_any.is_empty(), &mut self.shared.activity),
        };
        activity.join(queue, is_empty, batch, batches)
    }

    /// Whether a message from `rank` has arrived, and has no receive yet.
    pub(crate) fn has_unreceived(&self, rank: usize, transports: &mut Transports) -> Result<bool> {
        let is_unexpected = self.peers[rank].as_ref().is_some_and(|it| it.inbound.has_unexpected());
        Ok(is_unexpected || transports.peek(LANE, rank)?.is_some())
    }

    /// Does what the transports allow without blocking, and returns whether it made progress.
    #[inline]
    pub(crate) fn advance(
        &mut self,
        transports: &mut Transports,
        batches: &mut Batches,
    ) -> Result<bool> {
        if self.active.is_empty() && self.shared.from_any.is_empty() {
            return Ok(false);
        }
        self.advance_peers(transports, batches)
    }

    fn advance_peers(
        &mut self,
        transports: &mut Transports,
        batches: &mut Batches,
    ) -> Result<bool> {
        if !self.shared.from_any.is_empty() {
            if self.shared.has_wildcards {
                self.deactivate_idle_peers();
            }
            // Starting after the last sender keeps a busy one from starving the others.
            let start = self.shared.last_sender + 1;
            for rank in (start..self.peers.len()).chain(0..start) {
                if transports.peek(LANE, rank)?.is_some() {
                    activate(&mut self.peers, &mut self.active, rank, self.first_seq);
                }
            }
        }
        let mut has_progressed = false;
        for _ in 0..self.active.len() {
            let Some(rank) = self.active.pop_front() else { break };
            let Some(peer) = &mut self.peers[rank] else { continue };
            has_progressed |= peer.advance(rank, transports, &mut self.shared, batches)?;
            peer.is_active = !peer.is_idle();
            if peer.is_active {
                self.active.push_back(rank);
            }
        }
        Ok(has_progressed)
    }

    /// Forgets every call, so that no buffer is touched again.
    pub(crate) fn clear(&mut self) {
        self.peers.fill_with(|| None);
        self.active.clear();
        self.shared.from_any = TagQueue::default();
    }
}

#[inline]
fn activate<'a>(
    peers: &'a mut [Option<Box<Peer>>],
    active: &mut VecDeque<usize>,
    rank: usize,
    first_seq: u64,
) -> &'a mut Peer {
    let peer = peers[rank].get_or_insert_with(|| {
        let outbound = Outbound::new(first_seq);
        let inbound = Inbound::new(first_seq);
        Box::new(Peer { outbound, inbound, is_active: false })
    });
    if !mem::replace(&mut peer.is_active, true) {
        active.push_back(rank);
    }
    peer
}

impl Peer {
    #[inline]
    fn is_idle(&self) -> bool {
        self.outbound.is_idle() && self.inbound.is_idle()
    }

    /// Handles a bounded number of fragments each way, so that other peers get their turn.
    fn advance(
        &mut self,
        rank: usize,
        transport: &mut Transports,
        shared: &mut SharedRecvState,
        batches: &mut Batches,
    ) -> Result<bool> {
        const MAX_STEPS_PER_PEER: usize = 32;
        let mut has_progressed = false;
        for _ in 0..MAX_STEPS_PER_PEER {
            let mut stepped = self.inbound.send_flow_control(rank, transport)?;
            stepped |= self.inbound.advance_offers(rank, transport, batches)?;
            stepped |= self.outbound.send_notes(rank, transport)?;
            stepped |= self.inbound.send_cts(rank, transport)?;
            let has_sent =
                self.outbound.send_fragment(rank, transport, batches, &shared.workers)?;
            stepped |= has_sent;
            if self.inbound.needs_to_read(shared) || self.outbound.needs_to_read(has_sent) {
                stepped |= self.read(rank, transport, shared, batches)?;
            }
            if !stepped {
                break;
            }
            has_progressed = true;
        }
        Ok(has_progressed)
    }

    /// Takes the next fragment or control message from the transport, and returns whether it made
    /// progress.
    #[inline]
    fn read(
        &mut self,
        rank: usize,
        transport: &mut Transports,
        shared: &mut SharedRecvState,
        batches: &mut Batches,
    ) -> Result<bool> {
        let Some(header) = transport.peek(LANE, rank)? else {
            return Ok(self.outbound.quota.note_all_read());
        };
        let is_taken = match header.imm {
            CTS => {
                self.outbound.on_cts(header.seq);
                transport.receive(LANE, rank, &mut [])?
            }
            SENDERS_NOTE => {
                self.inbound.on_note(&header, rank);
                transport.receive(LANE, rank, &mut [])?
            }
            RECEIVERS_NOTE => {
                self.outbound.on_note(&header, rank, batches);
                transport.receive(LANE, rank, &mut [])?
            }
            PAUSE_EAGER | RESUME_EAGER => {
                self.outbound.quota.is_paused = header.imm == PAUSE_EAGER;
                transport.receive(LANE, rank, &mut [])?
            }
            _ => self.inbound.take_fragment(&header, rank, transport, shared, batches)?,
        };
        if is_taken {
            self.outbound.quota.note_read(header.len as usize);
        }
        Ok(is_taken)
    }
}
