//! Enqueues the rounds of a staged call, so that both directions of the bus run at once.
//!
//! The caller's stream fills the slots, and a second stream drains them. The two may share a
//! hardware queue, so the work is enqueued in an order in which it could also run on one stream.

use iccl_core::Result;
use iccl_device::{DeviceGuard, Event, OwnedStream};

use super::ring::{DRAIN_LAG, Ring, SLOTS, Steps};
use crate::intra::StreamContext;
use crate::rank::Rank;

/// Enqueues one round's copies.
pub(crate) type Stage<'a> = &'a dyn Fn(usize, StreamContext<'_>) -> Result<()>;

/// What a call does in each round. A rank that only sends has no `drain`, and one that only
/// receives has no `fill`.
#[derive(Clone, Copy, Default)]
pub(crate) struct Stages<'a> {
    pub fill: Option<Stage<'a>>,
    pub drain: Option<Stage<'a>>,
    /// Whether the two must be on one stream, because they share memory on the device.
    pub is_serial: bool,
}

pub(super) struct SecondStream {
    stream: OwnedStream,
    /// Orders it after the caller's stream, and then the caller's after it.
    event: Event,
}

impl SecondStream {
    pub(super) fn new(current: &DeviceGuard) -> Result<Self> {
        Ok(Self { stream: OwnedStream::new(current)?, event: Event::new(current)? })
    }

    /// Runs `enqueue` with this stream, as a branch of the stream of `main`.
    pub(super) fn branch(
        &self,
        main: StreamContext<'_>,
        enqueue: impl FnOnce(StreamContext<'_>) -> Result<()>,
    ) -> Result<()> {
        // SAFETY: the handle is used only during this borrow of `self`.
        let second = StreamContext { stream: unsafe { self.stream.get() }, ..main };
        let order = |earlier: StreamContext<'_>, later: StreamContext<'_>| {
            self.event.record(main.current, earlier.stream)?;
            self.event.make_stream_wait(main.current, later.stream)
        };
        order(main, second)?;
        // The branch joins even after an error, since the buffers must outlive its copies.
        enqueue(second).and(order(second, main))
    }
}

impl Ring {
    /// Enqueues a whole call. Only one thread at a time may do so.
    pub(crate) fn enqueue_call(
        &self,
        context: StreamContext<'_>,
        rank: &Rank,
        steps: Steps,
        stages: Stages<'_>,
    ) -> Result<()> {
        let Some(last) = steps.len().checked_sub(1) else { return Ok(()) };
        let enqueue = |draining: StreamContext<'_>| {
            self.enqueue_rounds([context, draining], rank, steps, stages)
        };
        // A graph may run its branches in any order, unaware that they wait for each other.
        let overlaps = steps.rounds > 1
            && stages.fill.is_some()
            && stages.drain.is_some()
            && !stages.is_serial
            && !context.is_captured;
        match self.second_stream.as_ref().filter(|_| overlaps) {
            Some(second) => second.branch(context, enqueue),
            None => enqueue(context),
        }?;
        if steps.closes {
            self.mark_filled(context, steps, last)?;
        }
        if steps.closes || stages.drain.is_none() {
            self.wait_served(context, rank, last)?;
        }
        self.end_call(context)
    }

    fn enqueue_rounds(
        &self,
        [filling, draining]: [StreamContext<'_>; 2],
        rank: &Rank,
        steps: Steps,
        Stages { fill, drain, .. }: Stages<'_>,
    ) -> Result<()> {
        // The proxy waits for no drain beyond these.
        let awaited_drains = steps.rounds.saturating_sub(DRAIN_LAG);
        if drain.is_none() && awaited_drains > 0 {
            self.mark_drained(filling, awaited_drains - 1)?;
        }
        if fill.is_none() && steps.rounds > 0 {
            self.mark_filled(filling, steps, steps.rounds - 1)?;
        }
        let mut undrained = 0..steps.rounds;
        let mut drain_before = |end: usize| {
            let Some(drain) = drain else { return Ok(()) };
            let count = end - undrained.start;
            undrained.by_ref().take(count).try_for_each(|round| {
                self.wait_served(draining, rank, round)?;
                drain(round, draining)?;
                if round < awaited_drains { self.mark_drained(draining, round) } else { Ok(()) }
            })
        };
        for (round, fill) in (0..steps.rounds).zip(fill.iter().cycle()) {
            // Once this round is served, every reader has drained the slot's previous round.
            if let Some(frees_slot) = round.checked_sub(SLOTS).map(|it| it + DRAIN_LAG) {
                drain_before(frees_slot + 1)?;
                if drain.is_none() || filling.stream != draining.stream {
                    self.wait_served(filling, rank, frees_slot)?;
                }
            }
            fill(round, filling)?;
            self.mark_filled(filling, steps, round)?;
        }
        drain_before(steps.rounds)
    }
}
