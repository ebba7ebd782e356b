//! The books on what was started together and is waited for together.

use iccl_core::{Senders, Ticket};

#[derive(Default)]
struct Batch {
    unfinished: usize,
    senders: Senders,
    /// The buffers of a batch that nobody waits for.
    abandoned: Option<Box<dyn Send>>,
}

/// An operation's batch. It is good until the operation finishes.
#[derive(Clone, Copy)]
pub(crate) struct BatchId(usize);

#[derive(Default)]
pub(crate) struct Batches {
    slots: Vec<Batch>,
    free: Vec<usize>,
    unfinished: usize,
}

impl Batches {
    #[inline]
    pub(crate) fn open(&mut self, ops: usize) -> (Ticket, BatchId) {
        let slot = self.free.pop().unwrap_or_else(|| {
            self.slots.push(Batch::default());
            self.slots.len() - 1
        });
        self.slots[slot].unfinished = ops;
        self.unfinished += ops;
        (Ticket(slot), BatchId(slot))
    }

    /// Makes room for the sender of a receive-from-any, and returns its place.
    pub(crate) fn expect_sender(&mut self, BatchId(slot): BatchId) -> usize {
        let senders = &mut self.slots[slot].senders;
        senders.push(0);
        senders.len() - 1
    }

    pub(crate) fn set_sender(&mut self, BatchId(slot): BatchId, place: usize, sender: usize) {
        self.slots[slot].senders[place] = sender;
    }

    #[inline]
    pub(crate) fn finish_one(&mut self, BatchId(slot): BatchId) {
        let batch = &mut self.slots[slot];
        batch.unfinished -= 1;
        self.unfinished -= 1;
        if batch.unfinished == 0 && batch.abandoned.is_some() {
            self.close(Ticket(slot));
        }
    }

    #[inline]
    pub(crate) fn is_finished(&self, Ticket(slot): &Ticket) -> bool {
        self.slots[*slot].unfinished == 0
    }

    #[inline]
    pub(crate) fn unfinished(&self) -> usize {
        self.unfinished
    }

    /// Forgets a batch that has finished.
    #[inline]
    pub(crate) fn close(&mut self, Ticket(slot): Ticket) -> Senders {
        self.free.push(slot);
        std::mem::take(&mut self.slots[slot]).senders
    }

    pub(crate) fn abandon(&mut self, ticket: Ticket, buffers: Box<dyn Send>) {
        if self.is_finished(&ticket) {
            self.close(ticket);
        } else {
            self.slots[ticket.0].abandoned = Some(buffers);
        }
    }

    /// Drops the buffers of abandoned batches, once their operations have been ended.
    pub(crate) fn drop_abandoned(&mut self) {
        self.slots.iter_mut().for_each(|batch| batch.abandoned = None);
    }
}
