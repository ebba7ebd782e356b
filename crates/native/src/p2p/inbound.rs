//! Matching: the posted receives for one peer, and its unexpected messages.

use std::collections::VecDeque;

use bytemuck::Zeroable;
use iccl_algo::{BufferKind, Span};
use iccl_core::transport::{Header, Transport};
use iccl_core::{ErrorDetail, Note, Result};

use super::flow_control::{self, RecvQuota, UnexpectedTotal};
use super::offers::OpenOffers;
use super::wildcards::PROGRAM_TAGS;
use super::{
    CTS, LANE, OFFER, PAUSE_EAGER, QueueActivity, RECEIVERS_NOTE, RESUME_EAGER, TagQueue, Transfer,
    is_request,
};
use crate::batches::Batches;
use crate::transport::Transports;
use crate::workers::Workers;

/// The receive state that is common to all peers.
pub(super) struct SharedRecvState {
    rank: usize,
    /// Unmatched receives from any rank.
    pub from_any: TagQueue<Transfer>,
    pub activity: QueueActivity,
    pub last_sender: usize,
    /// Whether there has been a probe, or a receive that is not strict. Until then, matching does
    /// not look for them.
    pub has_wildcards: bool,
    /// Numbers posts and arrivals, so that the oldest of each is matched first.
    order: u64,
    pub total: UnexpectedTotal,
    /// Receives of at least this many bytes are written with non-temporal stores.
    non_temporal_bytes: usize,
    /// They copy the fragments of large messages, in both directions.
    pub workers: Workers,
    /// Whether a receive makes progress while its caller is away. If not, no eager send may depend
    /// on it.
    has_progress_thread: bool,
}

impl SharedRecvState {
    pub(super) fn new(
        rank: usize,
        non_temporal_bytes: usize,
        workers: Workers,
        has_progress_thread: bool,
    ) -> Self {
        Self {
            rank,
            from_any: TagQueue::default(),
            activity: QueueActivity::default(),
            last_sender: rank,
            has_wildcards: false,
            order: 0,
            total: UnexpectedTotal::default(),
            non_temporal_bytes,
            workers,
            has_progress_thread,
        }
    }

    pub(super) fn next_order(&mut self) -> u64 {
        self.order += 1;
        self.order
    }
}

/// The part that has arrived of a message that has no receive yet.
pub(super) struct Unexpected {
    /// The header of its first fragment.
    pub header: Header,
    pub arrival: u64,
    bytes: Vec<u8>,
}

#[derive(Default)]
pub(super) struct Inbound {
    /// The number of the first message of which nothing has been seen.
    pub next_seq: u64,
    /// Unmatched receives.
    pub posted: TagQueue<Transfer>,
    /// Receives that have matched an RTS, in the order of their CTSs, which is the order of the
    /// data.
    rendezvous: VecDeque<Transfer>,
    /// Receives that have matched an offer, which its sender has not withdrawn.
    offered: OpenOffers,
    /// The receive of the current eager message. A sender finishes one before it begins the next.
    eager: Option<Transfer>,
    pub unexpected: TagQueue<Unexpected>,
    pub quota: RecvQuota,
    /// The numbers of the messages whose CTS has not been sent yet.
    pending_cts: VecDeque<u64>,
    pub activity: QueueActivity,
}

impl Inbound {
    pub(super) fn new(next_seq: u64) -> Self {
        Self { next_seq, ..Self::default() }
    }

    /// The next message's number, unless an unexpected message comes before those in the transport.
    #[inline]
    pub(super) fn next_in_transport(&mut self) -> Option<&mut u64> {
        self.unexpected.is_empty().then_some(&mut self.next_seq)
    }

    pub(super) fn has_unexpected(&self) -> bool {
        !self.unexpected.is_empty()
    }

    #[inline]
    pub(super) fn has_match(&self) -> bool {
        !self.rendezvous.is_empty() || self.eager.is_some() || !self.offered.is_empty()
    }

    #[inline]
    pub(super) fn has_receives(&self) -> bool {
        !self.posted.is_empty() || self.has_match()
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        !self.has_receives() && self.quota.pending_notice().is_none()
    }

    #[inline]
    pub(super) fn needs_to_read(&self, shared: &SharedRecvState) -> bool {
        self.has_receives() || !shared.from_any.is_empty()
    }

    pub(super) fn post(
        &mut self,
        mut receive: Transfer,
        peer: usize,
        shared: &mut SharedRecvState,
        batches: &mut Batches,
    ) -> Result<()> {
        if receive.is_probe() {
            self.post_probe(receive, peer, shared, batches);
            return Ok(());
        }
        let tag = receive.tag();
        let Some(message) = self.resolve(tag).and_then(|it| self.unexpected.take_oldest(it)) else {
            self.posted.push(tag, receive);
            return Ok(());
        };
        if !is_request(message.header.imm) {
            self.quota.free(flow_control::cost(message.bytes.len()), &mut shared.total);
        }
        Self::match_receive(&mut receive, &message.header, peer, shared, batches)?;
        receive
            .pending
            .buffers(&mut [])
            .write(BufferKind::Output, 0..message.bytes.len())
            .copy_from_slice(&message.bytes);
        receive.done = message.bytes.len();
        self.activity.note_progress();
        if !is_request(message.header.imm) && receive.done == receive.len() {
            batches.finish_message(receive.id);
        } else {
            self.await_payload(receive, &message.header);
        }
        Ok(())
    }

    /// Takes over a receive that got the first fragments of the next message on the fast path.
    pub(super) fn resume(&mut self, receive: Transfer) {
        self.eager = Some(Transfer { seq: self.next_seq, ..receive });
        self.next_seq += 1;
    }

    /// Matches `receive` with a message. It is an error if the message does not fit.
    #[inline]
    fn match_receive(
        receive: &mut Transfer,
        &Header { seq, signature, imm, .. }: &Header,
        peer: usize,
        shared: &mut SharedRecvState,
        batches: &mut Batches,
    ) -> Result<()> {
        if !receive.pending.op().accepts.is_strict() {
            receive.narrow(signature, peer, shared.rank)?;
        } else if signature != receive.signature && signature.without_hint() != receive.signature {
            return Err(receive.mismatch(signature, peer, shared.rank));
        }
        receive.seq = seq;
        receive.hear(peer, if imm == OFFER { Note::default() } else { Note::WITHDRAWN });
        receive.report(signature, peer, shared, batches);
        Ok(())
    }

    /// Keeps `receive` for the rest of the message that began with `header`.
    #[inline]
    fn await_payload(&mut self, receive: Transfer, header: &Header) {
        if header.imm == OFFER {
            self.offered.insert(receive);
        } else if is_request(header.imm) {
            self.ask_for_payload(receive);
        } else {
            self.eager = Some(receive);
        }
    }

    #[inline]
    fn ask_for_payload(&mut self, receive: Transfer) {
        self.pending_cts.push_back(receive.seq);
        self.rendezvous.push_back(receive);
    }

    pub(super) fn on_note(&mut self, header: &Header, peer: usize) {
        let Some(receive) = self.offered.get(header.seq) else { return };
        let note = bytemuck::cast(header.signature);
        receive.hear(peer, note);
        self.activity.note_progress();
        if note == Note::WITHDRAWN
            && let Some(receive) = self.offered.remove(header.seq)
        {
            self.ask_for_payload(receive);
        }
    }

    /// Acts on the notes of the open offers, and returns whether it made progress.
    #[inline]
    pub(super) fn advance_offers(
        &mut self,
        peer: usize,
        transport: &mut Transports,
        batches: &mut Batches,
    ) -> Result<bool> {
        if self.offered.is_empty() {
            return Ok(false);
        }
        let has_sent = self.offered.send_notes(RECEIVERS_NOTE, peer, transport)?;
        // The send completes with the last note, which an idle engine might never flush.
        let is_flushed = transport.pending_peer(LANE, Some(peer)).is_none();
        let taken = is_flushed.then(|| self.offered.remove_taken()).flatten();
        let Some(receive) = taken else { return Ok(has_sent) };
        batches.finish_message(receive.id);
        Ok(true)
    }

    /// Removes the oldest receive that matches a message with `tag` from this peer.
    #[inline]
    fn oldest_receive(&mut self, tag: u64, shared: &mut SharedRecvState) -> Option<Transfer> {
        if shared.has_wildcards && tag < PROGRAM_TAGS {
            return self.oldest_with_wildcards(tag, shared);
        }
        let is_older = |any: &Transfer| self.posted.oldest(tag).is_none_or(|it| any.seq < it.seq);
        if !shared.from_any.is_empty() && shared.from_any.oldest(tag).is_some_and(is_older) {
            shared.from_any.take_oldest(tag)
        } else {
            self.posted.take_oldest(tag)
        }
    }

    /// Receives the fragment with `header` into its matching receive, or stores it as unexpected.
    /// Returns `false` if it has to be tried again.
    pub(super) fn take_fragment(
        &mut self,
        header: &Header,
        peer: usize,
        transport: &mut Transports,
        shared: &mut SharedRecvState,
        batches: &mut Batches,
    ) -> Result<bool> {
        let Header { seq, signature, imm, .. } = *header;
        if seq == self.next_seq
            && let Some(mut receive) = self.oldest_receive(signature.tag(), shared)
        {
            Self::match_receive(&mut receive, header, peer, shared, batches)?;
            if shared.has_progress_thread && receive.len() > header.len as usize {
                transport.publish_match(peer, seq);
            }
            self.await_payload(receive, header);
            self.next_seq += 1;
        }
        if imm == OFFER && self.offered.get(seq).is_some() {
            self.activity.note_progress();
            return transport.receive(LANE, peer, &mut []);
        }
        let is_match = |receive: &&mut Transfer| receive.seq == seq;
        let rendezvous =
            if is_request(imm) { self.rendezvous.back_mut() } else { self.rendezvous.front_mut() };
        let Some(receive) = self.eager.as_mut().filter(is_match).or(rendezvous.filter(is_match))
        else {
            return self.store_unexpected(header, peer, transport, shared, batches);
        };
        let len = header.len as usize;
        let span = Span {
            buffer: BufferKind::Output,
            bytes: receive.done..receive.done + len,
            count: len,
        };
        let is_large = receive.len() >= shared.non_temporal_bytes;
        let mut buffers = receive.pending.buffers(&mut []).shared_among(&shared.workers);
        buffers.non_temporal = is_large;
        if !buffers.receive(&span, transport, LANE, peer)? {
            return Ok(false);
        }
        receive.done += len;
        self.activity.note_progress();
        if receive.is_from_any() {
            shared.activity.note_progress();
        }
        if !is_request(imm) && receive.done == receive.len() {
            batches.finish_message(receive.id);
            if self.eager.take_if(|receive| receive.seq == seq).is_none() {
                self.rendezvous.pop_front();
            }
        }
        Ok(true)
    }

    fn store_unexpected(
        &mut self,
        &header: &Header,
        peer: usize,
        transport: &mut Transports,
        shared: &mut SharedRecvState,
        batches: &mut Batches,
    ) -> Result<bool> {
        let Header { seq, imm, .. } = header;
        let tag = header.signature.tag();
        if !transport.fetch(LANE, peer)? {
            return Ok(false);
        }
        let is_first = seq == self.next_seq;
        if is_first {
            self.next_seq += 1;
            let arrival = shared.next_order();
            self.unexpected.push(tag, Unexpected { header, arrival, bytes: Vec::new() });
        }
        // A sender finishes one eager message before it begins the next.
        let message = self.unexpected.newest_mut(tag).filter(|message| message.header.seq == seq);
        let message = message
            .ok_or_else(|| ErrorDetail::Internal(format!("rank {peer} sent a stray fragment")))?;
        let payload = transport.payload(LANE, peer);
        message.bytes.extend_from_slice(payload);
        // An RTS is not charged to the quota. Each is a call in flight, of which its sender has a
        // limited number.
        if !is_request(imm) {
            let bytes = if is_first { flow_control::cost(payload.len()) } else { payload.len() };
            self.quota.take(bytes, peer, &mut shared.total);
        }
        transport.release(LANE, peer)?;
        if is_first && shared.has_wildcards && tag < PROGRAM_TAGS {
            self.answer_probes(header.signature, peer, shared, batches);
        }
        // A receive's message may be behind this one. But a wrong tag must still time out.
        self.activity.end_stall();
        Ok(true)
    }

    #[inline]
    pub(super) fn send_flow_control(
        &mut self,
        peer: usize,
        transport: &mut Transports,
    ) -> Result<bool> {
        let Some(is_full) = self.quota.pending_notice() else { return Ok(false) };
        let header =
            Header { imm: if is_full { PAUSE_EAGER } else { RESUME_EAGER }, ..Header::zeroed() };
        let sent = transport.send(LANE, &[peer], &header, &[])?;
        if sent {
            self.quota.note_notified();
        }
        Ok(sent)
    }

    pub(super) fn send_cts(&mut self, peer: usize, transport: &mut Transports) -> Result<bool> {
        let Some(&seq) = self.pending_cts.front() else { return Ok(false) };
        let sent =
            transport.send(LANE, &[peer], &Header { seq, imm: CTS, ..Header::zeroed() }, &[])?;
        if sent {
            self.pending_cts.pop_front();
        }
        Ok(sent)
    }

    pub(super) fn transfers(&self) -> impl Iterator<Item = &Transfer> {
        let matched = self.eager.iter().chain(&self.rendezvous).chain(self.offered.transfers());
        matched.chain(self.posted.iter())
    }
}
