//! The sends to one rank.

use std::collections::{BTreeMap, VecDeque};

use iccl_algo::Area;
use iccl_core::Result;
use iccl_core::link::{Header, Link};

use super::{FRAGMENT, LANE, Transfer};
use crate::batches::Batches;

#[derive(Default)]
pub(super) struct Outbound {
    next_seq: u64,
    /// Sends with eager bytes to go, in order.
    opening: VecDeque<Transfer>,
    /// Whether the first of `opening` already has its go-ahead.
    early_go_ahead: bool,
    /// Sends that wait for their go-ahead, by number.
    offered: BTreeMap<u64, Transfer>,
    /// Sends that have it.
    streaming: VecDeque<Transfer>,
}

impl Outbound {
    pub(super) fn push(&mut self, transfer: Transfer) {
        self.opening.push_back(Transfer { seq: self.next_seq, ..transfer });
        self.next_seq += 1;
    }

    pub(super) fn is_idle(&self) -> bool {
        self.opening.is_empty() && self.offered.is_empty() && self.streaming.is_empty()
    }

    pub(super) fn awaits_go_ahead(&self) -> bool {
        !self.offered.is_empty()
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
        link: &mut dyn Link,
        batches: &mut Batches,
    ) -> Result<bool> {
        // What a receiver has asked for goes first, since it is sure to be taken.
        let is_opening = self.streaming.is_empty();
        let queue = if is_opening { &mut self.opening } else { &mut self.streaming };
        let Some(transfer) = queue.front_mut() else { return Ok(false) };
        let (limits, size) = (link.limits(), transfer.element_size());
        let end = transfer.count().min(transfer.done + (limits.fragment >> size.ilog2()));
        let payload = transfer.buffers.read(Area::Input, transfer.done..end);
        let (seq, signature, len) = (transfer.seq, transfer.signature, payload.len() as u32);
        if !link.send(LANE, &[peer], &Header { seq, signature, note: FRAGMENT, len }, payload)? {
            return Ok(false);
        }
        transfer.record_progress(end - transfer.done);

        if end == transfer.count() {
            batches.finish_one(transfer.batch);
            queue.pop_front();
        } else if is_opening
            && end * size >= limits.eager
            && let Some(transfer) = queue.pop_front()
        {
            self.offered.insert(seq, transfer);
            if std::mem::take(&mut self.early_go_ahead) {
                self.go_ahead(seq);
            }
        }
        Ok(true)
    }

    pub(super) fn transfers(&mut self) -> impl Iterator<Item = &mut Transfer> {
        self.opening.iter_mut().chain(self.offered.values_mut()).chain(&mut self.streaming)
    }
}
