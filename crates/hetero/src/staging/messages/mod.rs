//! The staged sends and receives of one batch.
//!
//! A stream copies the messages in fragments and in a fixed `order`, while they may be matched in
//! any. A large message is therefore only *offered*: if both ends reach it, `offers` pipelines it
//! from the sender's slots to the receiver's. Any other message is sent whole, and its fragments go
//! to or from an unpinned copy.

mod cancel;
mod offers;
mod order;

use std::ops::Range;
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use iccl_core::{Envelopes, Memory, Op, OpKind, Result};
use iccl_device::CopyDirection;

use self::cancel::Cancellation;
use self::offers::Offers;
use self::order::{Fragment, Order};
use super::captured::CapturedId;
use super::host_message::{HostCopy, span_of};
use super::pipeline::{Stage, Stages};
use super::ring::{Ring, Slot, Steps};
use crate::dispatch::route::uses_device;
use crate::dispatch::selector::Selector;
use crate::intra::StreamContext;
use crate::rank::Rank;
use crate::round::Span;

/// The sends' ring has one more step, the *gate*, which is served once all messages are complete on
/// the host.
#[derive(Clone)]
pub(crate) struct Messages {
    /// The batch's messages in host memory are included, so that all keep their order.
    ops: Vec<Op>,
    sends: Order,
    receives: Order,
    gate: Steps,
    pub envelopes: OnceLock<Envelopes>,
    may_be_cancelled: bool,
    cancellation: Arc<Cancellation>,
}

/// Where a batch's messages are enqueued.
#[derive(Clone, Copy)]
pub(crate) struct Placement {
    /// Whether they are the whole batch. Its other calls must not wait for their peers.
    pub is_alone: bool,
    pub is_captured: bool,
}

/// The sends or the receives of a batch, with the ring that they pass through.
#[derive(Clone, Copy)]
struct Half<'a> {
    rank: &'a Rank,
    ring: &'a Ring,
    ops: &'a [Op],
    order: &'a Order,
}

impl Messages {
    pub(crate) fn new(ops: Vec<Op>, placement: Placement, rank: &Rank) -> Result<Self> {
        let ring = ring(rank)?;
        let sends = Order::of_sends(&ops, placement.is_alone, ring.chunk, rank);
        // Receives behind an offered send could not start while their peer waits for them to. They
        // need a second stream, and a graph may run its branches in any order.
        let may_overlap =
            || ring.has_stream_waits() && !placement.is_captured && !shares_buffer(&ops, &sends);
        let are_free = sends.offered.is_empty() || may_overlap();
        let receives = Order::of_receives(&ops, placement.is_alone && are_free, ring.chunk, rank);
        let may_be_cancelled = placement.is_alone
            && !placement.is_captured
            && ops.iter().all(|op| op.kind == OpKind::Recv);
        let (gate, envelopes, cancellation) = (Steps::of(1), OnceLock::new(), Arc::default());
        Ok(Self { ops, sends, receives, gate, envelopes, may_be_cancelled, cancellation })
    }

    /// Cancels the messages if they are unmatched receives. The stream still runs their copies, so
    /// their buffers on the device are poisoned.
    pub(crate) fn cancel(&self, rank: &Rank) -> bool {
        self.may_be_cancelled && self.cancellation.cancel(rank)
    }

    /// Leaves the proxy's half to the replays of the graph that is being captured. All the messages
    /// must be in device memory.
    pub(crate) fn capture(mut self, rank: &Rank) -> Result<Self> {
        // A replay has the communicator's current timeout.
        self.ops.iter_mut().for_each(|op| op.timeout = None);
        let messages = self.clone();
        let serve = move |rank: &Rank, id| {
            // SAFETY: the buffers are on the device, so the proxy does not touch them.
            unsafe { messages.clone().replayed_as(id).serve_steps(rank, || ()) }
        };
        Ok(self.replayed_as(ring(rank)?.capture(None, serve)?))
    }

    fn replayed_as(mut self, id: CapturedId) -> Self {
        (self.sends.steps.captured, self.gate.captured) = (Some(id), Some(id));
        self
    }

    pub(crate) fn ops(&self) -> &[Op] {
        &self.ops
    }

    pub(crate) fn tags(&self) -> Arc<[Selector]> {
        self.ops.iter().map(Selector::of).collect()
    }

    /// The sends and the receives.
    fn halves<'a>(&'a self, rank: &'a Rank) -> Result<[Half<'a>; 2]> {
        let device_state = rank.device_state()?;
        let halves = [(&device_state.sends, &self.sends), (&device_state.receives, &self.receives)];
        Ok(halves.map(|(ring, order)| Half { rank, ring, ops: &self.ops, order }))
    }

    /// Whether the receives run on the second stream, beside the sends.
    fn overlaps(&self) -> bool {
        !self.sends.offered.is_empty() && !self.receives.offered.is_empty()
    }

    /// The proxy's half. It drops `tags` once the messages have been posted to the host backend.
    ///
    /// # Safety
    ///
    /// The buffers in host memory are as [`iccl_backend::Backend::run`] needs them.
    pub(crate) unsafe fn serve(&self, rank: &Rank, tags: Arc<[Selector]>) -> Result<()> {
        ring(rank)?.serve_earlier_replays(rank)?;
        // SAFETY: the caller keeps the buffers in host memory valid.
        unsafe { self.serve_steps(rank, || drop(tags)) }
    }

    /// # Safety
    ///
    /// As for [`Self::serve`].
    unsafe fn serve_steps(&self, rank: &Rank, on_posted: impl FnOnce()) -> Result<()> {
        let [sends, receives] = self.halves(rank)?;
        let copy_of = |op| uses_device(op).then(|| HostCopy::new(op)).transpose();
        let copies = self.ops.iter().map(copy_of).collect::<Result<Vec<_>>>()?;
        let first_offered = self.sends.offered.first().map(|rounds| rounds.start);
        // SAFETY: the engine has not been given the copies yet.
        unsafe { sends.copy_whole(0..first_offered.unwrap_or(self.sends.steps.rounds), &copies) }?;
        // The messages' timeout starts once the stream has reached them.
        match first_offered {
            Some(round) => sends.ring.wait_until_filled(rank, self.sends.steps, round),
            None => sends.ring.wait_until_filled(rank, self.gate, 0),
        }?;

        let mut offers = Offers::new(sends, receives, &copies);
        let on_host = |(op, copy): (&Op, &Option<HostCopy>)| match copy {
            Some(copy) => copy.call(op, None),
            None => Op { memory: Memory::Host, ..op.clone() },
        };
        let mut ops = Vec::from_iter(self.ops.iter().zip(&copies).map(on_host));
        offers.attach_to(&mut ops);
        let envelopes = rank.on_host(|| {
            // SAFETY: the caller keeps the host buffers valid until this returns, and the copies
            // outlive the wait.
            let posted = self.cancellation.post(|| unsafe { rank.host.start(&ops) })?;
            on_posted();
            let Some(request_id) = posted else { return Ok(Envelopes::new()) };
            let settled = offers.settle(&request_id, &self.cancellation);
            settled.map_err(|error| rank.fail(error)).and(rank.host.wait(request_id))
        })?;
        if self.cancellation.is_cancelled() {
            // SAFETY: the engine has left the copies, or was never given them.
            copies.iter().flatten().for_each(|copy| unsafe { copy.poison() });
        }
        _ = self.envelopes.set(envelopes);
        sends.ring.serve(rank, self.gate, 0, || Ok(()))?;
        // SAFETY: the request is complete, so the engine has left the copies.
        unsafe {
            receives.copy_whole(offers.pipelined_receives()..self.receives.steps.rounds, &copies)
        }
    }

    /// The first part of the stream's half, which copies the sends out. Unless the messages are
    /// [alone](Placement::is_alone), it waits for no peer.
    ///
    /// # Safety
    ///
    /// The device's buffers stay valid until the stream has passed [`Self::enqueue_end`].
    pub(crate) unsafe fn enqueue_start(
        &self,
        rank: &Rank,
        context: StreamContext<'_>,
    ) -> Result<()> {
        let [sends, receives] = self.halves(rank)?;
        let enqueue_sends = || {
            // SAFETY: the caller keeps the buffers valid.
            unsafe { sends.enqueue(context) }?;
            sends.ring.mark_filled(context, self.gate, 0)
        };
        match sends.ring.second_stream.as_ref().filter(|_| self.overlaps()) {
            // The two streams may share a hardware queue, in which the sends must come first.
            Some(second_stream) => second_stream.branch(context, |second| {
                // SAFETY: the caller keeps the buffers valid, and its stream waits for the branch.
                enqueue_sends().and_then(|()| unsafe { receives.enqueue(second) })
            }),
            None => enqueue_sends(),
        }
    }

    /// The rest of the stream's half.
    ///
    /// # Safety
    ///
    /// As for [`Self::enqueue_start`].
    pub(crate) unsafe fn enqueue_end(&self, rank: &Rank, context: StreamContext<'_>) -> Result<()> {
        let [sends, receives] = self.halves(rank)?;
        if !self.overlaps() {
            // SAFETY: the caller keeps the buffers valid.
            unsafe { receives.enqueue(context) }?;
        }
        sends.ring.wait_served(context, rank, 0)?;
        sends.ring.end_call(context)
    }
}

impl Half<'_> {
    fn is_of_sends(&self) -> bool {
        self.order.kind == OpKind::Send
    }

    /// The fragment of `round`, where it lies on the device.
    fn on_device(&self, round: usize) -> Span {
        let Fragment { op, offset } = self.order.fragments[round];
        span_of(&self.ops[op]).part(offset..offset + self.ring.chunk)
    }

    /// The part of a slot that carries it.
    fn in_slot(&self, round: usize) -> Span {
        let Slot { input, output } = self.ring.slot(round);
        Span { address: if self.is_of_sends() { input } else { output }, ..self.on_device(round) }
    }

    /// Serves `rounds` by copying between their slots and their messages' `copies`.
    ///
    /// # Safety
    ///
    /// Nothing else uses the copies of those messages meanwhile.
    unsafe fn copy_whole(
        &self,
        mut rounds: Range<usize>,
        copies: &[Option<HostCopy>],
    ) -> Result<()> {
        rounds.try_for_each(|round| {
            let (Fragment { op, offset }, slot) =
                (self.order.fragments[round], self.in_slot(round));
            let copy =
                copies[op].as_ref().map_or(null_mut(), |it| it.as_ptr().wrapping_add(offset));
            let (to, from) =
                if self.is_of_sends() { (copy, slot.address) } else { (slot.address, copy) };
            self.ring.serve(self.rank, self.order.steps, round, || {
                // SAFETY: the fragment's message is on the device, so it has a copy, which the
                // fragment lies in. The caller lends that, and the ring the slot.
                unsafe { to.copy_from_nonoverlapping(from, slot.len) };
                Ok(())
            })
        })
    }

    /// # Safety
    ///
    /// The device's buffers stay valid until the stream has passed the copies.
    unsafe fn enqueue(&self, context: StreamContext<'_>) -> Result<()> {
        let copy: Stage<'_> = &|round, context| {
            let (Span { address, len }, slot) =
                (self.on_device(round), self.in_slot(round).address);
            // SAFETY: the caller keeps the message's buffer valid, and a fragment fits a slot.
            unsafe {
                if self.is_of_sends() {
                    context.copy(slot, address, len, CopyDirection::ToHost)
                } else {
                    context.copy(address, slot, len, CopyDirection::ToDevice)
                }
            }
        };
        let (fill, drain) =
            if self.is_of_sends() { (Some(copy), None) } else { (None, Some(copy)) };
        let stages = Stages { fill, drain, ..Stages::default() };
        self.ring.enqueue_call(context, self.rank, self.order.steps, stages)
    }
}

/// Whether a receive among `ops` writes what an offered send reads, which must then come first.
fn shares_buffer(ops: &[Op], sends: &Order) -> bool {
    let bytes = |op: &Op| {
        let Span { address, len } = span_of(op);
        address.addr()..address.addr() + len
    };
    sends.offered.iter().map(|rounds| bytes(&ops[sends.fragments[rounds.start].op])).any(|read| {
        let mut written = ops.iter().filter(|op| op.kind == OpKind::Recv).map(bytes);
        written.any(|written| written.start < read.end && read.start < written.end)
    })
}

/// The ring on which every batch of messages begins.
pub(crate) fn ring(rank: &Rank) -> Result<&Ring> {
    Ok(&rank.device_state()?.sends)
}
