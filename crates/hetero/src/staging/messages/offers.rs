//! Pipelines the offered messages of a batch, or withdraws them.
//!
//! The stream works on the first unfinished send and the first unfinished receive, the *heads*. A
//! receiver invites the sender of its head, which begins once that message is its own head. Each
//! chunk then goes from slot to slot while the streams copy its neighbours, and the message
//! completes whatever else happens.
//!
//! A message is withdrawn, and goes whole, if its other end is of another kind, or if the fixed
//! order could deadlock: a peer is waiting behind a head that has no match.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use iccl_core::{Note, Offer, OfferState, Op, RequestId, Result, Signature};

use super::{Cancellation, Half};
use crate::staging::host_message::{ChunkTag, HostCopy, chunk_call};
use crate::wait::wait_until;

/// The detail of all notes. An unordered message never has it.
const IN_RING: u64 = u64::MAX - 1;
const POSTED: Note = Note { step: 1, detail: IN_RING };
/// The receiver may no longer withdraw.
const INVITED: Note = Note { step: 2, detail: IN_RING };
/// Nor may the sender.
const SENDING: Note = Note { step: 3, detail: IN_RING };

/// How long a peer waits behind a head. A head's own peer is often only a little late, and a message
/// that goes whole takes several times as long.
const GRACE: Duration = Duration::from_millis(5);

pub(super) struct Offers<'a> {
    sends: Queue<'a>,
    receives: Queue<'a>,
    copies: &'a [Option<HostCopy>],
}

/// The offered messages of one direction that are neither complete nor withdrawn.
struct Queue<'a> {
    half: Half<'a>,
    messages: VecDeque<Offered>,
    /// The first round that has not been served.
    next_round: usize,
    /// The chunks in flight, from that round on.
    chunks: VecDeque<RequestId>,
    /// Since when a peer has been waiting behind the head.
    blocking_since: Option<Instant>,
}

struct Offered {
    /// Its position in the batch.
    op: usize,
    rounds: Range<usize>,
    offer: Arc<Offer>,
}

impl<'a> Offers<'a> {
    /// The stream has passed the sends that are not offered.
    pub(super) fn new(sends: Half<'a>, receives: Half<'a>, copies: &'a [Option<HostCopy>]) -> Self {
        Self { sends: Queue::new(sends), receives: Queue::new(receives), copies }
    }

    /// Gives the offers to `ops`, which are the batch's calls of the host backend.
    pub(super) fn attach_to(&self, ops: &mut [Op]) {
        for Offered { op, offer, .. } in self.sends.messages.iter().chain(&self.receives.messages) {
            ops[*op].offer = Some(Arc::clone(offer));
        }
    }

    /// Returns once `batch`, the request of those calls, needs nothing more from the proxy.
    pub(super) fn settle(&mut self, batch: &RequestId, cancellation: &Cancellation) -> Result<()> {
        let rank = self.sends.half.rank;
        while !(self.sends.messages.is_empty() && self.receives.messages.is_empty()) {
            wait_until(|| {
                // This passes the notes, and lets the batch time out.
                rank.host.test(batch);
                rank.check()?;
                if cancellation.is_cancelled() {
                    self.receives.messages.clear();
                    return Ok(true);
                }
                Ok(self.advance_sends()? | self.advance_receives()?)
            })?;
        }
        Ok(())
    }

    /// How many rounds of receives have been served. The later ones are for whole messages.
    pub(super) fn pipelined_receives(&self) -> usize {
        self.receives.next_round
    }

    /// Returns whether it made progress.
    fn advance_sends(&mut self) -> Result<bool> {
        // The drains of a receive may not be enqueued until a `cudaFree` has seen the sends end.
        let holds_up_receive = self.receives.waits_for_stream();
        let sends = &mut self.sends;
        let Some(head) = sends.messages.front() else { return Ok(false) };
        let (offer, OfferState { mine, theirs }) = (Arc::clone(&head.offer), head.offer.state());
        let is_awaited = |it: &Offered| it.offer.state().theirs.is_some();
        let is_blocking =
            theirs.is_none() && (holds_up_receive || sends.messages.iter().any(is_awaited));
        let is_overdue = sends.is_overdue(is_blocking);
        match theirs {
            Some((peer, _)) if mine == SENDING => return sends.move_chunks(peer),
            Some((_, INVITED)) => offer.tell(SENDING),
            Some((_, POSTED)) => return Ok(false),
            None if !is_overdue => return Ok(false),
            _ => sends.withdraw_send(self.copies)?,
        }
        Ok(true)
    }

    /// Returns whether it made progress.
    fn advance_receives(&mut self) -> Result<bool> {
        let receives = &mut self.receives;
        let Some(head) = receives.messages.front() else { return Ok(false) };
        let (offer, OfferState { mine, theirs }) = (Arc::clone(&head.offer), head.offer.state());
        if let Some((peer, SENDING)) = theirs {
            return receives.move_chunks(peer);
        }
        let Half { rank, ring, order, .. } = receives.half;
        let is_reached = ring.may_serve(rank, order.steps, receives.next_round)?;
        let is_matched = matches!(theirs, Some((_, POSTED)));
        // The second stream may share a hardware queue with the sends, or with any other stream.
        let is_held_up = !is_reached && !self.sends.half.order.offered.is_empty();
        // The engine reports a match before the sender has said what it is.
        let note = |it: &Offered| it.offer.state().theirs.map(|it| it.1).filter(|it| it.step > 0);
        let first = |is_wanted: fn(Note) -> bool| {
            receives.messages.iter().position(|it| note(it).is_some_and(is_wanted))
        };
        let foreign = first(|note| note.detail != IN_RING);
        let waiting = first(|_| true).filter(|&position| position > 0 || is_held_up);
        let is_overdue = receives.is_overdue(waiting.is_some());
        if let Some(position) = foreign.or(waiting.filter(|_| is_overdue)) {
            // A whole message is copied once the batch is complete, and so are those behind it.
            receives.messages.drain(position..).for_each(|it| it.offer.tell(Note::WITHDRAWN));
            return Ok(true);
        }
        let invites = mine == POSTED && is_matched && is_reached;
        if invites {
            offer.tell(INVITED);
        }
        Ok(invites)
    }
}

impl<'a> Queue<'a> {
    fn new(half: Half<'a>) -> Self {
        let offered = |rounds: &Range<usize>| {
            let offer = Arc::new(Offer::new(thread::current()));
            offer.tell(POSTED);
            Offered { op: half.order.fragments[rounds.start].op, rounds: rounds.clone(), offer }
        };
        let messages = VecDeque::from_iter(half.order.offered.iter().map(offered));
        let next_round = messages.front().map_or(0, |head| head.rounds.start);
        Self { half, messages, next_round, chunks: VecDeque::new(), blocking_since: None }
    }

    /// Whether the head has kept a peer waiting for the [`GRACE`].
    fn is_overdue(&mut self, is_blocking: bool) -> bool {
        self.blocking_since = is_blocking.then(|| self.blocking_since.unwrap_or_else(Instant::now));
        self.blocking_since.is_some_and(|since| since.elapsed() >= GRACE)
    }

    /// Whether the head has begun, and has no slot for its next chunk.
    fn waits_for_stream(&self) -> bool {
        let has_begun = |head: &Offered| matches!(head.offer.state().theirs, Some((_, SENDING)));
        self.chunks.is_empty() && self.messages.front().is_some_and(has_begun)
    }

    /// Advances the head, whose ends have both begun, and returns whether it made progress.
    fn move_chunks(&mut self, peer: usize) -> Result<bool> {
        let Some(head) = self.messages.front() else { return Ok(false) };
        let Half { rank, ring, ops, order } = self.half;
        let before = (self.next_round, self.chunks.len());
        for round in self.next_round + self.chunks.len()..head.rounds.end {
            if !ring.may_serve(rank, order.steps, round)? {
                break;
            }
            let call = chunk_call(&ops[head.op], ChunkTag::Proxy, peer, self.half.in_slot(round));
            // SAFETY: the slot is the proxy's until the round is served, which is after this
            // request has completed. If the communicator fails first, the engine leaves the slot.
            self.chunks.push_back(unsafe { rank.host.start(&[call]) }?);
        }
        while self.chunks.front().is_some_and(|chunk| rank.host.test(chunk)) {
            self.chunks.pop_front().map(|chunk| rank.host.wait(chunk)).transpose()?;
            ring.mark_served(order.steps, self.next_round);
            self.next_round += 1;
        }
        if self.next_round == head.rounds.end {
            if !self.half.is_of_sends() {
                head.offer.tell(Note::TAKEN);
            }
            self.messages.pop_front();
            self.blocking_since = None;
        }
        Ok(before != (self.next_round, self.chunks.len()))
    }

    /// Takes the head out of the stream's way, and leaves it to the engine.
    fn withdraw_send(&mut self, copies: &[Option<HostCopy>]) -> Result<()> {
        let Some(Offered { op, rounds, offer }) = self.messages.pop_front() else { return Ok(()) };
        let call = Signature::of(&self.half.ops[op]);
        tracing::debug!(rank = self.half.rank.number(), "{call} is sent from an unpinned copy");
        self.next_round = rounds.end;
        // SAFETY: the engine reads a send's copy only after the note below.
        unsafe { self.half.copy_whole(rounds, copies) }?;
        offer.tell(Note::WITHDRAWN);
        Ok(())
    }
}
