//! Matching for receives that accept any tag or several lengths, and for probes.
//!
//! They wait in the same queues as strict receives, under keys that no message has as its tag. So
//! they are ordered, timed and watched in the same way. Once such a receive is matched it becomes a
//! strict one, and the payload moves as usual.
//!
//! A probe sees only unexpected messages, so never one that a posted receive takes.

use iccl_core::transport::Transport;
use iccl_core::{Envelope, Error, ErrorDetail, Fit, Result, Signature};

use super::inbound::{Inbound, SharedRecvState, Unexpected};
use super::{LANE, PointToPoint, Transfer, activate};
use crate::batches::Batches;
use crate::transport::Transports;

/// The program's tags are below this. The library's own are not, so no wildcard matches them.
pub(super) const PROGRAM_TAGS: u64 = 1 << u32::BITS;

/// The key of the receives that accept any tag.
pub(super) const ANY_TAG: u64 = 1 << 62;

/// This bit is set in the key of a probe.
const PROBE: u64 = 1 << 63;

/// How many fragments of one peer a non-blocking probe reads at most, since more may keep coming.
const MAX_READS: usize = 1024;

impl Transfer {
    /// The tag that a receive wants, which may be [`ANY_TAG`].
    #[inline]
    pub(super) fn tag(&self) -> u64 {
        if self.pending.op().accepts.any_tag { ANY_TAG } else { self.signature.tag() }
    }

    #[inline]
    pub(super) fn is_probe(&self) -> bool {
        self.pending.op().accepts.fit == Fit::Probe
    }

    /// The key under which a receive waits for its message.
    #[inline]
    pub(super) fn key(&self) -> u64 {
        self.tag() | if self.is_probe() { PROBE } else { 0 }
    }

    /// Makes this receive of `rank` a strict one for the message from `peer` with `signature`.
    pub(super) fn narrow(&mut self, signature: Signature, peer: usize, rank: usize) -> Result<()> {
        let envelope = signature.envelope(peer);
        if !self.pending.op().fits(&envelope)
            || self.signature.with_envelope(&envelope) != signature.without_hint()
        {
            return Err(self.mismatch(signature, peer, rank));
        }
        self.signature = signature;
        self.pending.narrow_to(&envelope)
    }

    /// The error for a message with `signature`, which this receive has matched and cannot take.
    #[cold]
    pub(super) fn mismatch(&self, signature: Signature, peer: usize, rank: usize) -> Error {
        let (op, envelope) = (self.pending.op(), signature.envelope(peer));
        let (mine, theirs) = (op.describe(), signature.to_string());
        let has_own_type =
            (envelope.dtype, envelope.layout.without_hint()) == (op.dtype, op.layout);
        if op.accepts.fit == Fit::UpTo && has_own_type && !op.fits(&envelope) {
            let claims = format!(
                "rank {peer} called {theirs}, which is longer than the buffer of {mine} on rank \
                 {rank}; pass a longer buffer, or probe for the length first"
            );
            let subject = "the length of a message".into();
            return ErrorDetail::Disagreement { subject, rank: peer, claims }.into();
        }
        ErrorDetail::Mismatch { place: "a message".into(), rank, mine, peer, theirs }.into()
    }

    /// Gives this receive's batch the envelope of its message, if the batch returns that.
    #[inline]
    pub(super) fn report(
        &self,
        signature: Signature,
        peer: usize,
        shared: &mut SharedRecvState,
        batches: &mut Batches,
    ) {
        let Some(index) = self.envelope_index else { return };
        batches.set_envelope(self.id.batch(), index, signature.envelope(peer));
        if self.is_from_any() {
            shared.last_sender = peer;
            shared.activity.note_progress();
        }
    }
}

impl Inbound {
    /// The tag of the unexpected message that a receive for `tag` would take, if there may be one.
    #[inline]
    pub(super) fn resolve(&mut self, tag: u64) -> Option<u64> {
        if tag == ANY_TAG { self.unexpected.oldest_tag_below(PROGRAM_TAGS) } else { Some(tag) }
    }

    /// The oldest unexpected message that a receive for `tag` matches.
    #[inline]
    pub(super) fn first_unexpected(&mut self, tag: u64) -> Option<&Unexpected> {
        let tag = self.resolve(tag)?;
        self.unexpected.oldest(tag)
    }

    /// Removes the oldest receive that matches a message with `tag`, which is the program's.
    pub(super) fn oldest_with_wildcards(
        &mut self,
        tag: u64,
        shared: &mut SharedRecvState,
    ) -> Option<Transfer> {
        let queues = [&mut self.posted, &mut shared.from_any];
        let candidates = [(0, tag), (0, ANY_TAG), (1, tag), (1, ANY_TAG)].into_iter();
        let with_order =
            |(queue, key): (usize, u64)| Some((queues[queue].oldest(key)?.seq, queue, key));
        let (_, queue, key) = candidates.filter_map(with_order).min()?;
        queues[queue].take_oldest(key)
    }

    /// Finishes `probe` if a message is waiting for it, and otherwise queues it.
    pub(super) fn post_probe(
        &mut self,
        probe: Transfer,
        peer: usize,
        shared: &mut SharedRecvState,
        batches: &mut Batches,
    ) {
        match self.first_unexpected(probe.tag()).map(|message| message.header.signature) {
            Some(signature) => self.answer(&probe, signature, peer, shared, batches),
            None => self.posted.push(probe.key(), probe),
        }
    }

    /// Finishes the probes that match the message with `signature`, which has just become unexpected.
    pub(super) fn answer_probes(
        &mut self,
        signature: Signature,
        peer: usize,
        shared: &mut SharedRecvState,
        batches: &mut Batches,
    ) {
        for key in [signature.tag() | PROBE, ANY_TAG | PROBE] {
            while let Some(probe) =
                self.posted.take_oldest(key).or_else(|| shared.from_any.take_oldest(key))
            {
                self.answer(&probe, signature, peer, shared, batches);
            }
        }
    }

    fn answer(
        &mut self,
        probe: &Transfer,
        signature: Signature,
        peer: usize,
        shared: &mut SharedRecvState,
        batches: &mut Batches,
    ) {
        probe.report(signature, peer, shared, batches);
        self.activity.note_progress();
        batches.finish_message(probe.id);
    }
}

impl PointToPoint {
    /// The oldest unexpected message from `peer`, or from any rank, that matches `tag`.
    pub(super) fn earliest_unexpected(
        &mut self,
        peer: Option<usize>,
        tag: u64,
    ) -> Option<Envelope> {
        let ranks = peer.map_or(0..self.peers.len(), |peer| peer..peer + 1);
        let messages = ranks.filter_map(|rank| {
            let message = self.peers[rank].as_mut()?.inbound.first_unexpected(tag)?;
            Some((message.arrival, message.header.signature.envelope(rank)))
        });
        messages.min_by_key(|&(arrival, _)| arrival).map(|(_, envelope)| envelope)
    }

    /// Looks for a message that a receive from `peer` with `tag` would take now. The second result
    /// is whether this has read from the transports, which may have advanced other calls.
    pub(crate) fn try_probe(
        &mut self,
        peer: Option<usize>,
        tag: Option<u32>,
        transports: &mut Transports,
        batches: &mut Batches,
    ) -> Result<(Option<Envelope>, bool)> {
        let (tag, size) = (tag.map_or(ANY_TAG, u64::from), self.peers.len());
        if let Some(envelope) = self.earliest_unexpected(peer, tag) {
            return Ok((Some(envelope), false));
        }
        // Starting after the last sender keeps a busy one from starving the others.
        let next = self.shared.last_sender + 1;
        let ranks = peer.map_or(next..next + size, |peer| peer..peer + 1);
        let mut has_read = false;
        for rank in ranks.map(|rank| rank % size) {
            for _ in 0..MAX_READS {
                if transports.peek(LANE, rank)?.is_none() {
                    break;
                }
                let sender = activate(&mut self.peers, &mut self.active, rank, self.first_seq);
                if !sender.read(rank, transports, &mut self.shared, batches)? {
                    break;
                }
                has_read = true;
                if let Some(message) = sender.inbound.first_unexpected(tag) {
                    self.shared.last_sender = peer.map_or(rank, |_| self.shared.last_sender);
                    return Ok((Some(message.header.signature.envelope(rank)), true));
                }
            }
        }
        Ok((None, has_read))
    }

    /// Takes the ranks with nothing in flight out of the rotation. A probe's sender would otherwise
    /// stay first in it through the receive that follows, and could answer every later probe too.
    pub(super) fn deactivate_idle_peers(&mut self) {
        self.active.retain(|&rank| {
            self.peers[rank].as_mut().is_some_and(|peer| {
                peer.is_active = !peer.is_idle();
                peer.is_active
            })
        });
    }
}
