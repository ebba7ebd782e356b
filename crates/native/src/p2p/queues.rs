//! The watchdog's view of the messages in flight: by queue, so that a check need not visit each
//! one.

use iccl_core::Op;

use super::{PointToPoint, Transfer};
use crate::batches::{BatchId, Batches, MessageId, Queue};
use crate::timers::StallTimer;

impl Queue {
    pub(super) const FROM_ANY: Self = Self { peer: None, is_send: false };

    fn both_with(peer: usize) -> [Self; 2] {
        [true, false].map(|is_send| Self { peer: Some(peer), is_send })
    }
}

/// The progress of one queue. A message is not stalled while those ahead of it make progress.
#[derive(Default)]
pub(super) struct QueueActivity {
    progress_count: u64,
    stall: StallTimer,
    /// The message that joined the queue last.
    latest: Option<MessageId>,
}

impl QueueActivity {
    #[inline]
    pub(super) fn note_progress(&mut self) {
        self.progress_count += 1;
        self.end_stall();
    }

    /// Keeps the watchdog from giving up on a peer that has exited, without delaying any timeout.
    #[inline]
    pub(super) fn end_stall(&mut self) {
        self.stall = StallTimer::default();
    }

    /// Counts a message of `batch` that joins this `queue`.
    #[inline]
    pub(super) fn join(
        &mut self,
        queue: Queue,
        is_empty: bool,
        batch: BatchId,
        batches: &mut Batches,
    ) -> MessageId {
        if is_empty {
            self.end_stall();
        }
        *self.latest.insert(batches.add_message(batch, queue, self.latest))
    }
}

/// A queue that is not empty.
pub(crate) struct Waiting {
    pub queue: Queue,
    /// Whether it has only receives, and none of them is matched.
    pub is_unmatched: bool,
}

impl PointToPoint {
    pub(crate) fn waiting(&self) -> Vec<Waiting> {
        let mut waiting = Vec::new();
        for &rank in &self.active {
            let Some(peer) = &self.peers[rank] else { continue };
            let [sends, receives] = Queue::both_with(rank);
            if !peer.outbound.is_idle() {
                waiting.push(Waiting { queue: sends, is_unmatched: false });
            }
            if peer.inbound.has_receives() {
                waiting.push(Waiting { queue: receives, is_unmatched: !peer.inbound.has_match() });
            }
        }
        if !self.shared.from_any.is_empty() {
            waiting.push(Waiting { queue: Queue::FROM_ANY, is_unmatched: true });
        }
        waiting
    }

    fn activity(&mut self, Queue { peer, is_send }: Queue) -> &mut QueueActivity {
        match peer.and_then(|rank| self.peers[rank].as_mut()) {
            Some(peer) if is_send => &mut peer.outbound.activity,
            Some(peer) => &mut peer.inbound.activity,
            None => &mut self.shared.activity,
        }
    }

    pub(crate) fn stall(&mut self, queue: Queue) -> &mut StallTimer {
        &mut self.activity(queue).stall
    }

    /// A counter that grows whenever `queue` makes progress.
    pub(crate) fn progress_count(&mut self, queue: Queue) -> u64 {
        self.activity(queue).progress_count
    }

    /// Finds a message for an error to name: the first whose queue and batch satisfy `predicate`.
    #[cold]
    pub(crate) fn find(&self, predicate: impl Fn(Queue, BatchId) -> bool) -> Option<(Queue, &Op)> {
        let directed = self.peers.iter().enumerate().filter_map(|(rank, peer)| {
            let peer = peer.as_ref()?;
            let [sends, receives] = Queue::both_with(rank);
            let sends = peer.outbound.transfers().map(move |it| (sends, it));
            Some(sends.chain(peer.inbound.transfers().map(move |it| (receives, it))))
        });
        let from_any = self.shared.from_any.iter().map(|it| (Queue::FROM_ANY, it));
        let is_match = |(queue, it): &(Queue, &Transfer)| predicate(*queue, it.id.batch());
        directed
            .flatten()
            .chain(from_any)
            .find(is_match)
            .map(|(queue, it)| (queue, it.pending.op()))
    }
}
