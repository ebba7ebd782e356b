//! The counters through which a stream and a proxy pass a ring of pinned slots back and forth.
//!
//! The stream copies a round's input to a slot, and marks the round as *filled*. The proxy does the
//! host's part, and marks it as *served*. The stream waits for that, copies the output, and marks
//! the round as *drained*.
//!
//! Every call counts its rounds from zero, and the counters are cleared at its end. So a stream's
//! work contains no sequence number, and a graph can replay it.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use iccl_core::Result;
use iccl_device::{DeviceGuard, PinnedMemory};
use iccl_native::SharedAllocation;

use super::captured::{CapturedCalls, CapturedId};
use super::pipeline::SecondStream;
use crate::intra::StreamContext;
use crate::rank::Rank;
use crate::wait::wait_until;

/// Enough for two rounds to be filled while two others are drained.
pub(crate) const SLOTS: usize = 4;

/// The proxy serves a round only once the round this many before it has been drained.
pub(super) const DRAIN_LAG: usize = 2;

/// A stream clears only a counter's low half, so this bit ends all waits on it permanently.
const RELEASED: u64 = 1 << 32;

/// The counters. Each has a cache line.
#[derive(Clone, Copy)]
enum Counter {
    /// Its high half has the [`CapturedId`] of a call that is being replayed.
    Filled,
    Drained,
    Served,
    /// How many [`Gate`]s have been opened.
    Opened,
}

const COUNTER_STRIDE: usize = 128;

/// After the counters, each slot has a word for the scale of a scaled sum.
const SCALES_OFFSET: usize = (Counter::Opened as usize + 1) * COUNTER_STRIDE;

/// A slot's two buffers, of one chunk each.
#[derive(Clone, Copy)]
pub(crate) struct Slot {
    pub input: *mut u8,
    pub output: *mut u8,
}

pub(crate) struct Ring {
    memory: Arc<PinnedMemory>,
    counters: PinnedMemory,
    pub chunk: usize,
    /// `None` if streams cannot wait for the proxy, so that the calling thread must.
    pub(super) second_stream: Option<Arc<SecondStream>>,
    pub(super) captured: CapturedCalls,
    gates: AtomicU64,
}

/// The steps in which one call uses the ring. Streams and the proxy run calls in the same order.
#[derive(Clone, Copy, Default)]
pub(crate) struct Steps {
    pub rounds: usize,
    /// Whether a *closing step* follows the rounds. The stream marks it as filled once it has
    /// drained them all, and then waits until the proxy has finished the call.
    pub closes: bool,
    pub captured: Option<CapturedId>,
}

/// A point at which a stream waits for the proxy, while the proxy does not wait for the stream.
#[derive(Clone, Copy)]
pub(crate) struct Gate(u64);

impl Steps {
    pub(crate) fn of(rounds: usize) -> Self {
        Self { rounds, ..Self::default() }
    }

    /// Only a closing step, in which the stream and the proxy wait for each other.
    pub(crate) fn without_rounds(self) -> Self {
        Self { rounds: 0, closes: true, ..self }
    }

    pub(crate) fn len(self) -> usize {
        self.rounds + usize::from(self.closes)
    }

    /// The value of [`Counter::Filled`] once it includes `step`.
    fn filled(self, step: usize) -> u64 {
        u64::from(self.captured.map_or(0, CapturedId::get)) << 32 | (step as u64 + 1)
    }
}

impl Ring {
    /// `chunk` is a whole number of pages.
    pub(crate) fn new(current: &DeviceGuard, chunk: usize, has_stream_waits: bool) -> Result<Self> {
        let len = 2 * SLOTS * chunk;
        // The node's other ranks can read a shared allocation without a copy.
        let adopted = SharedAllocation::new(len).and_then(|pages| {
            // SAFETY: an allocation is whole pages, which stay mapped until it is dropped.
            unsafe { PinnedMemory::adopt(current, pages.as_ptr(), len, Box::new(pages)) }
        });
        let memory = Arc::new(adopted.or_else(|_| PinnedMemory::new(current, len))?);
        let second_stream = has_stream_waits.then(|| SecondStream::new(current)).transpose()?;
        Self::on(current, memory, chunk, second_stream.map(Arc::new))
    }

    /// A ring with the same slots and counters of its own. The two can run calls at the same time
    /// if one uses only the slots' inputs, and the other only their outputs.
    pub(crate) fn with_same_slots(&self, current: &DeviceGuard) -> Result<Self> {
        Self::on(current, Arc::clone(&self.memory), self.chunk, self.second_stream.clone())
    }

    fn on(
        current: &DeviceGuard,
        memory: Arc<PinnedMemory>,
        chunk: usize,
        second_stream: Option<Arc<SecondStream>>,
    ) -> Result<Self> {
        Ok(Self {
            memory,
            counters: PinnedMemory::new(current, SCALES_OFFSET + SLOTS * size_of::<u64>())?,
            chunk,
            second_stream,
            captured: CapturedCalls::default(),
            gates: AtomicU64::new(0),
        })
    }

    /// Whether streams wait for the proxy. Otherwise the calling thread does.
    pub(crate) fn has_stream_waits(&self) -> bool {
        self.second_stream.is_some()
    }

    pub(crate) fn slot(&self, round: usize) -> Slot {
        let input = self.memory.as_ptr().wrapping_add(2 * (round % SLOTS) * self.chunk);
        Slot { input, output: input.wrapping_add(self.chunk) }
    }

    /// A word of pinned memory that belongs to the input of the slot of `round`.
    pub(super) fn scale_word(&self, round: usize) -> *mut u8 {
        self.counters.as_ptr().wrapping_add(SCALES_OFFSET + round % SLOTS * size_of::<u64>())
    }

    /// Ends all current and future waits for the proxy.
    pub(crate) fn release(&self) {
        self.counter(Counter::Served).fetch_or(RELEASED, Release);
        self.counter(Counter::Opened).fetch_max(i64::MAX as u64, Release);
    }

    fn counter(&self, counter: Counter) -> &AtomicU64 {
        let address = self.counters.as_ptr().wrapping_add(counter as usize * COUNTER_STRIDE);
        // SAFETY: `counters` has an aligned word for each counter, which devices write atomically.
        unsafe { AtomicU64::from_ptr(address.cast()) }
    }
}

/// The stream's half.
impl Ring {
    /// Hands the steps up to `step` to the proxy once the stream has passed its work so far.
    pub(crate) fn mark_filled(
        &self,
        context: StreamContext<'_>,
        steps: Steps,
        step: usize,
    ) -> Result<()> {
        self.write(context, Counter::Filled, steps.filled(step))
    }

    pub(super) fn mark_drained(&self, context: StreamContext<'_>, round: usize) -> Result<()> {
        self.write(context, Counter::Drained, round as u64 + 1)
    }

    /// Makes the stream wait until the proxy has served `step`.
    pub(crate) fn wait_served(
        &self,
        context: StreamContext<'_>,
        rank: &Rank,
        step: usize,
    ) -> Result<()> {
        self.wait(context, rank, Counter::Served, step as u64 + 1)
    }

    /// Ends a call. The stream must have waited for its last step.
    pub(crate) fn end_call(&self, context: StreamContext<'_>) -> Result<()> {
        let served = self.counter(Counter::Served);
        if !self.has_stream_waits() {
            served.fetch_and(RELEASED, Relaxed);
            return Ok(());
        }
        // SAFETY: the word is pinned until the device is idle, and the host's uses are atomic.
        unsafe { context.current.write_low_half(served.as_ptr(), 0, context.stream) }
    }

    /// Gates must be opened in the order in which they were made.
    pub(crate) fn new_gate(&self) -> Gate {
        Gate(self.gates.fetch_add(1, Relaxed) + 1)
    }

    /// Makes the stream wait until `gate` is open. During a capture the calling thread waits
    /// instead, and replays pass freely.
    pub(crate) fn wait_at(
        &self,
        context: StreamContext<'_>,
        rank: &Rank,
        gate: Gate,
    ) -> Result<()> {
        if context.is_captured {
            self.block(rank, Counter::Opened, gate.0)
        } else {
            self.wait(context, rank, Counter::Opened, gate.0)
        }
    }

    fn write(&self, context: StreamContext<'_>, counter: Counter, value: u64) -> Result<()> {
        let word = self.counter(counter);
        if self.has_stream_waits() {
            // SAFETY: the word is pinned until the device is idle, and the host's uses are atomic.
            return unsafe { context.current.write_word(word.as_ptr(), value, context.stream) };
        }
        context.current.synchronize_stream(context.stream)?;
        word.store(value, Release);
        Ok(())
    }

    fn wait(
        &self,
        context: StreamContext<'_>,
        rank: &Rank,
        counter: Counter,
        value: u64,
    ) -> Result<()> {
        if !self.has_stream_waits() {
            return self.block(rank, counter, value);
        }
        let word = self.counter(counter).as_ptr();
        // SAFETY: the word is pinned until the device is idle, and the host's uses are atomic.
        unsafe { context.current.wait_for_word(word, value, context.stream) }
    }

    fn block(&self, rank: &Rank, counter: Counter, value: u64) -> Result<()> {
        wait_until(|| Ok(self.counter(counter).load(Acquire) >= value)).and_then(|()| rank.check())
    }
}

/// The proxy's half.
impl Ring {
    /// Runs `work` for `round`, whose slot the stream does not touch meanwhile. The stream has then
    /// also drained all but the last [`DRAIN_LAG`] rounds up to this one.
    ///
    /// Neither holds after a [release](Self::release), when a stream refills and drains its slots
    /// while `work`, here or on a peer, may still be using them. So `work` must take any bytes as
    /// data. The node's failure flag is set before a release, and has the result discarded.
    ///
    /// A call with a closing step may have more rounds here than on the stream.
    pub(crate) fn serve(
        &self,
        rank: &Rank,
        steps: Steps,
        round: usize,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        if round >= steps.rounds {
            return self.wait_until_filled(rank, steps, steps.rounds).and_then(|()| work());
        }
        wait_until(|| self.may_serve(rank, steps, round))?;
        work().map(|()| self.mark_served(steps, round))
    }

    /// Whether [`Self::serve`] would begin at once. If so, the proxy may instead use the round's slot
    /// until it [marks the round as served](Self::mark_served).
    pub(super) fn may_serve(&self, rank: &Rank, steps: Steps, round: usize) -> Result<bool> {
        self.has_passed(rank, steps.filled(round), (round + 1).saturating_sub(DRAIN_LAG))
    }

    /// Waits until the stream has filled `round`, without serving it.
    pub(super) fn wait_until_filled(&self, rank: &Rank, steps: Steps, round: usize) -> Result<()> {
        wait_until(|| self.has_passed(rank, steps.filled(round), 0))
    }

    /// Runs `work` as the closing step.
    pub(crate) fn close(
        &self,
        rank: &Rank,
        steps: Steps,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.serve(rank, steps, steps.rounds, work).map(|()| self.mark_served(steps, steps.rounds))
    }

    pub(crate) fn open(&self, gate: Gate) {
        self.counter(Counter::Opened).fetch_max(gate.0, Release);
    }

    /// The call at which the stream is waiting for the proxy, if any. It has no id unless it is a
    /// replay. Call this between calls.
    pub(super) fn reached(&self) -> Option<Option<CapturedId>> {
        let filled = self.counter(Counter::Filled).load(Acquire);
        (filled != 0).then(|| CapturedId::new((filled >> 32) as u32))
    }

    fn has_passed(&self, rank: &Rank, filled: u64, drained: usize) -> Result<bool> {
        let seen = self.counter(Counter::Filled).load(Acquire);
        let has_passed = seen >> 32 == filled >> 32
            && seen >= filled
            && self.counter(Counter::Drained).load(Acquire) >= drained as u64;
        // Check for a failure second, since the slot may hold data that an earlier call has
        // poisoned.
        rank.check().map(|()| has_passed)
    }

    /// Steps are marked in their order.
    pub(super) fn mark_served(&self, steps: Steps, step: usize) {
        // The stream has made its last marks, and cannot begin the next call before it is served.
        if step + 1 == steps.len() {
            self.counter(Counter::Filled).store(0, Relaxed);
            self.counter(Counter::Drained).store(0, Relaxed);
        }
        self.counter(Counter::Served).fetch_max(step as u64 + 1, Release);
    }
}
