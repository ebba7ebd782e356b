//! The sends to one rank.

use std::collections::{BTreeMap, VecDeque};

use iccl_algo::Area;
use iccl_core::Result;
use iccl_core::link::{Header, Link};

use super::{FRAGMENT, LANE, Transfer};
use crate::batches::Batches;
use crate::links::Links;

#[derive(Default)]
pub(super) struct Outbound {
    pub next_seq: u64,
    /// Sends with eager bytes to go, in order.
    opening: VecDeque<Transfer>,
    /// Whether the first of `opening` already has its go-ahead.
    early_go_ahead: bool,
    /// Sends that wait for their go-ahead, by number.
    offered: BTreeMap<u64, Transfer>,
    /// Sends that have it.
    streaming: VecDeque<Transfer>,
    /// A send whose last fragment is still in the link's backlog. No other follows meanwhile.
    draining: Option<Transfer>,
}

impl Outbound {
    pub(super) fn new(next_seq: u64) -> Self {
        Self { next_seq, ..Self::default() }
    }

    pub(super) fn push(&mut self, transfer: Transfer) {
        self.opening.push_back(Transfer { seq: self.next_seq, ..transfer });
        self.next_seq += 1;
    }

    pub(super) fn is_idle(&self) -> bool {
        self.opening.is_empty() && self.streaming.is_empty() && !self.is_listening()
    }

    /// Whether a send needs the peer to read or to answer, which may first need us to read.
    pub(super) fn is_listening(&self) -> bool {
        !self.offered.is_empty() || self.draining.is_some()
    }

    pub(super) fn go_ahead(&mut self, seq: u64) {
        match self.offered.remove(&seq) {
            Some(transfer) => self.streaming.push_back(transfer),
            None => {
                self.early_go_ahead |= self.opening.front().is_some_and(|first| first.seq == seq)
            }
        }
    }

    /// Sends one fragment, if there is one and the link has room.
    pub(super) fn send_fragment(
        &mut self,
        peer: usize,
        link: &mut Links,
        batches: &mut Batches,
    ) -> Result<bool> {
        if self.draining.is_some() {
            return Ok(self.drain(peer, link, batches));
        }
        // What a receiver has asked for goes first, since it is sure to be taken.
        let is_opening = self.streaming.is_empty();
        let queue = if is_opening { &mut self.opening } else { &mut self.streaming };
        let Some(transfer) = queue.front_mut() else { return Ok(false) };
        let limits = link.limits(peer);
        let end = transfer.len().min(transfer.done + limits.fragment);
        let (seq, signature, len) =
            (transfer.seq, transfer.signature, (end - transfer.done) as u32);
        let (header, lends) =
            (Header { seq, signature, note: FRAGMENT, len }, transfer.len() > limits.eager);
        let buffers = transfer.held.buffers(&mut []);
        let payload = buffers.read(Area::Input, transfer.done..end);
        // A loan waits for its receive, as only a long message has to anyway.
        let is_sent = match lends {
            // SAFETY: the send does not finish while there is a backlog, and the engine revokes all
            // loans if it fails.
            true => unsafe { link.lend(LANE, &[peer], &header, payload) }?,
            false => link.send(LANE, &[peer], &header, payload)?,
        };
        if !is_sent {
            return Ok(false);
        }
        transfer.record_progress(end - transfer.done);

        if end == transfer.len() {
            self.draining = queue.pop_front();
            self.drain(peer, link, batches);
        } else if is_opening
            && end >= limits.eager
            && let Some(transfer) = queue.pop_front()
        {
            self.offered.insert(seq, transfer);
            if std::mem::take(&mut self.early_go_ahead) {
                self.go_ahead(seq);
            }
        }
        Ok(true)
    }

    fn drain(&mut self, peer: usize, link: &Links, batches: &mut Batches) -> bool {
        let drained = self.draining.take_if(|_| link.backlog(LANE, Some(peer)).is_none());
        drained.map(|transfer| batches.finish_one(transfer.batch)).is_some()
    }

    pub(super) fn transfers(&mut self) -> impl Iterator<Item = &mut Transfer> {
        let unsent = self.opening.iter_mut().chain(self.offered.values_mut());
        unsent.chain(&mut self.streaming).chain(&mut self.draining)
    }
}
