//! Request tracking. A batch is the operations that were started together and are waited for
//! together.

use std::sync::Arc;
use std::time::Duration;

use iccl_core::{CallTimeout, Envelope, Envelopes, Op, RequestId, Watcher};

use crate::timers::WaitTimer;
use crate::watchers::{WakeQueue, Watched, Watchers};

/// A request id is its batch's slot plus a multiple of this, which grows with each use of the slot.
const GENERATION: usize = 1 << u32::BITS;

#[inline(always)]
fn slot_of(request_id: &RequestId) -> usize {
    request_id.0 % GENERATION
}

/// The sends to one rank, the receives from one, or the receives from any.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Queue {
    pub peer: Option<usize>,
    pub is_send: bool,
}

#[derive(Default)]
struct Batch {
    /// The part of its request id that is not the slot.
    generation: usize,
    /// The number of operations with which it was opened.
    size: usize,
    unfinished: usize,
    envelopes: Envelopes,
    /// The buffers of a batch that nobody waits for.
    detached: Option<Box<dyn Send>>,
    /// The queues that its messages are in, and how many of them in each have not finished.
    queues: Vec<(Queue, usize)>,
    wait: WaitTimer,
    watchers: Watchers,
    /// The timeout of its messages, which the watchdog treats as one wait.
    timeout: Option<CallTimeout>,
    /// Whether the slot is in [`Batches::awaited`], where it may outlast the batch.
    is_listed: bool,
    /// If it has collectives that are counted, how many were started before it.
    collectives_before: Option<u64>,
}

/// Identifies an operation's batch. It is valid until the operation finishes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct BatchId(usize);

impl BatchId {
    pub(crate) fn slot(self) -> usize {
        self.0
    }
}

/// Identifies a message's batch, and the index of its queue in [`Batch::queues`].
#[derive(Clone, Copy)]
pub(crate) struct MessageId(BatchId, usize);

impl MessageId {
    pub(crate) fn batch(self) -> BatchId {
        self.0
    }
}

pub(crate) struct Batches {
    /// This is not a `Slab`, which drops what it removes. A free slot keeps the capacity of its
    /// `queues`, so that a call allocates nothing, and may still be listed in `awaited`.
    slots: Vec<Batch>,
    free: Vec<usize>,
    /// The slots with messages that have been waited for or polled since the last watchdog check.
    awaited: Vec<usize>,
    unfinished: usize,
    /// How many of the program's collectives have been started.
    collectives: u64,
    pub wake_queue: Arc<WakeQueue>,
}

impl Batches {
    pub(crate) fn new(wake_queue: WakeQueue) -> Self {
        let (slots, free, awaited) = Default::default();
        Self { slots, free, awaited, unfinished: 0, collectives: 0, wake_queue: wake_queue.into() }
    }

    #[inline]
    pub(crate) fn open(&mut self, ops: usize) -> (RequestId, BatchId) {
        let slot = self.free.pop().unwrap_or_else(|| {
            self.slots.push(Batch::default());
            self.slots.len() - 1
        });
        let batch = &mut self.slots[slot];
        batch.generation = batch.generation.wrapping_add(GENERATION);
        (batch.size, batch.unfinished, batch.collectives_before) = (ops, ops, None);
        self.unfinished += ops;
        (RequestId(batch.generation + slot), BatchId(slot))
    }

    /// The batch of `request_id`, unless it has finished. It may even have been closed.
    pub(crate) fn find(&self, request_id: &RequestId) -> Option<BatchId> {
        let slot = slot_of(request_id);
        let Batch { generation, unfinished, .. } = self.slots[slot];
        (generation + slot == request_id.0 && unfinished > 0).then_some(BatchId(slot))
    }

    /// The number of operations with which a batch was opened.
    pub(crate) fn size(&self, BatchId(slot): BatchId) -> usize {
        self.slots[slot].size
    }

    /// Adds an operation to a batch that has not finished.
    pub(crate) fn add_one(&mut self, BatchId(slot): BatchId) {
        self.slots[slot].unfinished += 1;
        self.unfinished += 1;
    }

    /// Counts the collectives of `ops`, which have all finished unless there is a `request_id`.
    #[inline(always)]
    pub(crate) fn count_collectives(&mut self, ops: &[Op], request_id: Option<&RequestId>) {
        let count = ops.iter().filter(|op| op.is_counted()).count() as u64;
        if let Some(slot) = request_id.map(slot_of) {
            self.slots[slot].collectives_before = (count > 0).then_some(self.collectives);
        }
        self.collectives += count;
    }

    /// The number of collectives before the first batch that has one and is unfinished. The caller
    /// of such a batch may yet get an error, even if only a message is missing.
    pub(crate) fn completed_collectives(&self) -> u64 {
        let unfinished = self.slots.iter().filter(|batch| batch.unfinished > 0);
        unfinished.filter_map(|batch| batch.collectives_before).min().unwrap_or(self.collectives)
    }

    /// Counts a message in `queue`. `latest` is the previous message that joined that queue.
    #[inline]
    pub(crate) fn add_message(
        &mut self,
        batch: BatchId,
        queue: Queue,
        latest: Option<MessageId>,
    ) -> MessageId {
        let queues = &mut self.slots[batch.0].queues;
        let known =
            latest.map(|it| it.1).filter(|&at| queues.get(at).is_some_and(|it| it.0 == queue));
        let index = known.unwrap_or_else(|| {
            queues.push((queue, 0));
            queues.len() - 1
        });
        queues[index].1 += 1;
        MessageId(batch, index)
    }

    #[inline]
    pub(crate) fn finish_message(&mut self, MessageId(batch, index): MessageId) {
        self.slots[batch.0].queues[index].1 -= 1;
        self.finish_one(batch);
    }

    /// Returns the timer of a batch that may have messages in flight, and lists the batch for the
    /// next watchdog check.
    #[inline]
    pub(crate) fn await_messages(&mut self, request_id: &RequestId) -> Option<&mut WaitTimer> {
        let slot = slot_of(request_id);
        let batch = &mut self.slots[slot];
        if batch.unfinished == 0 || batch.queues.is_empty() {
            return None;
        }
        if !std::mem::replace(&mut batch.is_listed, true) {
            self.awaited.push(slot);
        }
        Some(&mut batch.wait)
    }

    /// Records that `watcher` waits for a batch, which has not finished.
    pub(crate) fn watch(&mut self, request_id: &RequestId, watcher: &Arc<Watcher>) {
        self.slots[slot_of(request_id)].watchers.poll(watcher);
        self.await_messages(request_id);
    }

    /// See [`Watchers::check`].
    pub(crate) fn check_watchers(&mut self, BatchId(slot): BatchId, timeout: Duration) -> Watched {
        self.slots[slot].watchers.check(timeout, &self.wake_queue)
    }

    /// The batches that are watched, on which a thread is blocked, or which one has polled since the
    /// last call.
    pub(crate) fn take_awaited(&mut self) -> Vec<BatchId> {
        let mut taken = Vec::new();
        self.awaited.retain(|&slot| {
            let batch = &mut self.slots[slot];
            batch.watchers.forget_ended();
            let is_watched = batch.watchers.is_waiting();
            let is_awaited = batch.unfinished > 0 && (is_watched || batch.wait.has_begun());
            if is_awaited {
                taken.push(BatchId(slot));
            }
            batch.is_listed = is_awaited && (is_watched || batch.wait.is_blocked());
            batch.is_listed
        });
        taken
    }

    /// The queues in which a batch has messages in flight, and its timer.
    pub(crate) fn in_flight(&mut self, BatchId(slot): BatchId) -> (Vec<Queue>, &mut WaitTimer) {
        let Batch { queues, wait, .. } = &mut self.slots[slot];
        (queues.iter().filter(|it| it.1 > 0).map(|it| it.0).collect(), wait)
    }

    /// Call this once the batch's messages have been added.
    pub(crate) fn set_message_timeout(
        &mut self,
        BatchId(slot): BatchId,
        timeout: Option<CallTimeout>,
    ) {
        let batch = &mut self.slots[slot];
        batch.timeout = timeout.filter(|_| !batch.queues.is_empty());
    }

    pub(crate) fn message_timeout(&self, BatchId(slot): BatchId) -> Option<&CallTimeout> {
        self.slots[slot].timeout.as_ref()
    }

    /// Reserves an entry for the envelope of a receive, and returns its index.
    pub(crate) fn expect_envelope(&mut self, BatchId(slot): BatchId) -> usize {
        let envelopes = &mut self.slots[slot].envelopes;
        envelopes.push(Envelope::UNMATCHED);
        envelopes.len() - 1
    }

    pub(crate) fn set_envelope(&mut self, BatchId(slot): BatchId, index: usize, found: Envelope) {
        self.slots[slot].envelopes[index] = found;
    }

    #[inline]
    pub(crate) fn finish_one(&mut self, BatchId(slot): BatchId) {
        let batch = &mut self.slots[slot];
        batch.unfinished -= 1;
        self.unfinished -= 1;
        if batch.unfinished > 0 {
            return;
        }
        if !batch.watchers.is_empty() {
            batch.watchers.finish(&self.wake_queue);
        }
        if batch.detached.is_some() {
            self.close(RequestId(slot));
        }
    }

    #[inline]
    pub(crate) fn is_finished(&self, request_id: &RequestId) -> bool {
        self.slots[slot_of(request_id)].unfinished == 0
    }

    #[inline]
    pub(crate) fn unfinished(&self) -> usize {
        self.unfinished
    }

    /// Forgets a batch that has finished.
    #[inline]
    pub(crate) fn close(&mut self, request_id: RequestId) -> Envelopes {
        let slot = slot_of(&request_id);
        self.free.push(slot);
        let batch = &mut self.slots[slot];
        batch.detached = None;
        if !batch.queues.is_empty() {
            batch.queues.clear();
            batch.wait = WaitTimer::default();
            batch.timeout = None;
        }
        std::mem::take(&mut batch.envelopes)
    }

    pub(crate) fn detach(&mut self, request_id: RequestId, buffers: Box<dyn Send>) {
        if self.is_finished(&request_id) {
            self.close(request_id);
        } else {
            self.slots[slot_of(&request_id)].detached = Some(buffers);
        }
    }

    /// Has all watchers woken and drops the buffers of detached batches, once a failure has ended
    /// their operations.
    pub(crate) fn fail(&mut self) {
        for batch in &mut self.slots {
            batch.watchers.finish(&self.wake_queue);
            batch.detached = None;
        }
    }
}
