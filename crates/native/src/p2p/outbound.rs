//! The sends to one peer.

use std::collections::{BTreeMap, VecDeque};

use iccl_core::transport::{Header, Transport};
use iccl_core::{Note, Result};

use super::flow_control::SendQuota;
use super::offers::OpenOffers;
use super::{DATA, LANE, OFFER, QueueActivity, RTS, SENDERS_NOTE, Transfer};
use crate::batches::Batches;
use crate::transport::{EngineTransport, Transports};
use crate::workers::Workers;

#[derive(Default)]
pub(super) struct Outbound {
    pub next_seq: u64,
    /// Sends whose RTS or last eager fragment has not been sent, in order.
    queued: VecDeque<Transfer>,
    /// Sends that wait for their CTS, by number.
    awaiting_cts: BTreeMap<u64, Transfer>,
    /// Sends whose offer has been sent, and has no CTS.
    offered: OpenOffers,
    /// Sends that have their CTS.
    cleared: VecDeque<Transfer>,
    /// A send whose last fragment is still pending in the transport. No other follows meanwhile.
    draining: Option<Transfer>,
    pub quota: SendQuota,
    pub activity: QueueActivity,
}

impl Outbound {
    pub(super) fn new(next_seq: u64) -> Self {
        Self { next_seq, ..Self::default() }
    }

    /// Queues a send. One that `has_begun` has sent fragments on the fast path, and is the only
    /// one.
    pub(super) fn push(&mut self, transfer: Transfer, has_begun: bool) {
        let transfer = Transfer { seq: self.next_seq, ..transfer };
        self.next_seq += 1;
        if self.queued.is_empty() {
            self.quota.recheck_pause();
        }
        if has_begun && transfer.done == transfer.len() {
            self.draining = Some(transfer);
        } else {
            self.queued.push_back(transfer);
        }
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.queued.is_empty() && self.cleared.is_empty() && !self.awaits_peer()
    }

    #[inline]
    fn awaits_peer(&self) -> bool {
        !self.awaiting_cts.is_empty() || !self.offered.is_empty() || self.draining.is_some()
    }

    /// Whether a send needs the peer to read or to answer, which may first need us to read.
    /// `has_sent` is what [`Self::send_fragment`] has just returned.
    #[inline]
    pub(super) fn needs_to_read(&self, has_sent: bool) -> bool {
        self.awaits_peer() || (!has_sent && !self.queued.is_empty())
    }

    pub(super) fn on_cts(&mut self, seq: u64) {
        self.cleared.extend(self.awaiting_cts.remove(&seq).or_else(|| self.offered.remove(seq)));
    }

    pub(super) fn on_note(&mut self, header: &Header, peer: usize, batches: &mut Batches) {
        let Some(transfer) = self.offered.get(header.seq) else { return };
        let note = bytemuck::cast(header.signature);
        transfer.hear(peer, note);
        self.activity.note_progress();
        if note == Note::TAKEN {
            batches.finish_message(transfer.id);
            self.offered.remove(header.seq);
        }
    }

    #[inline]
    pub(super) fn send_notes(&mut self, peer: usize, transport: &mut Transports) -> Result<bool> {
        Ok(!self.offered.is_empty() && self.offered.send_notes(SENDERS_NOTE, peer, transport)?)
    }

    /// Sends one fragment or RTS, if there is one and the transport has space.
    pub(super) fn send_fragment(
        &mut self,
        peer: usize,
        transport: &mut Transports,
        batches: &mut Batches,
        workers: &Workers,
    ) -> Result<bool> {
        if self.draining.is_some() {
            return Ok(self.drain(peer, transport, batches));
        }
        // A send that has its CTS goes first, since its receiver is sure to take it.
        let has_cts = !self.cleared.is_empty();
        let queue = if has_cts { &mut self.cleared } else { &mut self.queued };
        let Some(transfer) = queue.front_mut() else { return Ok(false) };
        let limits = transport.limits(peer);
        let Transfer { seq, signature, done, .. } = *transfer;
        let len = transfer.len();

        let is_new = !has_cts && done == 0;
        let is_offer = !transfer.has_data();
        let is_small = len <= limits.eager && !is_offer;
        if is_new && is_small && self.quota.must_read() {
            return Ok(false);
        }
        let is_rts = is_new && (!is_small || self.quota.is_paused);
        let end = if is_rts { 0 } else { len.min(done + transport.fragment(peer, len)) };
        let request = if is_offer { OFFER } else { RTS };
        let imm = if is_rts { request } else { DATA };
        let buffers = transfer.pending.buffers(&mut []);
        let payload = buffers.read_fragment(done..end);
        let end = done + payload.len();
        let header = Header { seq, signature, imm, len: payload.len() as u32 };
        // A zero-copy send waits for its receive, so it is only used for a message that has been
        // matched.
        let has_receive = has_cts || (done > 0 && transport.may_send_zcopy(peer, seq, payload));
        let workers = workers.for_call(len);
        // SAFETY: the send does not finish while it is pending in the transport, and a failing
        // engine cancels all zero-copy sends.
        if !unsafe { transport.send_with(LANE, &[peer], &header, payload, has_receive, workers) }? {
            return Ok(false);
        }
        transfer.done = end;
        self.activity.note_progress();
        if is_new && !is_rts {
            self.quota.note_sent(len);
        }
        if is_rts {
            match queue.pop_front() {
                Some(transfer) if is_offer => self.offered.insert(transfer),
                transfer => self.awaiting_cts.extend(transfer.map(|transfer| (seq, transfer))),
            }
        } else if end == len {
            self.draining = queue.pop_front();
            self.drain(peer, transport, batches);
        }
        Ok(true)
    }

    fn drain(&mut self, peer: usize, transport: &Transports, batches: &mut Batches) -> bool {
        let drained = self.draining.take_if(|_| transport.pending_peer(LANE, Some(peer)).is_none());
        let Some(transfer) = drained else { return false };
        batches.finish_message(transfer.id);
        true
    }

    pub(super) fn transfers(&self) -> impl Iterator<Item = &Transfer> {
        let unsent = self.queued.iter().chain(self.awaiting_cts.values());
        unsent.chain(self.offered.transfers()).chain(&self.cleared).chain(&self.draining)
    }
}
