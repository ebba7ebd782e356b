//! Runs a communicator's replays and ordinary calls in the order in which they were launched.
//!
//! This follows NCCL's strong streams. Before its first batch, a graph waits for two events: one that
//! replays record after their last batch, and one that ordinary batches record. An ordinary batch
//! waits for the first. They are kept apart so that the host can wait for the replays alone, and not
//! for an ordinary receive whose sender is waiting for this rank.
//!
//! Only NVIDIA's runtime is known to have graph nodes for this. With others, a batch that begins
//! during another fails the communicator, and the host waits for a replay by waiting for the device.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use iccl_core::{Op, Result};
use iccl_device::{CapturedCalls, DeviceGuard, Event, OwnedStream};

use crate::dispatch::batch::Batch;
use crate::dispatch::route::uses_device;
use crate::intra::StreamContext;
use crate::rank::Rank;
use crate::wait::{run_abandonable, wait_until};

pub(crate) struct ReplayOrder {
    /// `None` if a graph cannot wait for them or record them.
    events: Option<Events>,
    has_captured: AtomicBool,
    /// Whether a collective in host memory must wait for the replays.
    holds_up_host: AtomicBool,
    /// The number of threads in [`Self::wait`].
    waiters: AtomicUsize,
    /// Whether the process is exiting, and whether the replays have been seen to end since.
    is_exiting: AtomicBool,
    has_drained: AtomicBool,
    captured: CapturedCalls,
}

struct Events {
    replays: Event,
    ordinary: Event,
}

impl ReplayOrder {
    pub(super) fn new(current: &DeviceGuard) -> Result<Self> {
        let events = || -> Result<_> {
            Ok(Events { replays: Event::new(current)?, ordinary: Event::new(current)? })
        };
        Ok(Self {
            events: current.has_event_nodes().then(events).transpose()?,
            has_captured: AtomicBool::new(false),
            holds_up_host: AtomicBool::new(false),
            waiters: AtomicUsize::new(0),
            is_exiting: AtomicBool::new(false),
            has_drained: AtomicBool::new(false),
            captured: CapturedCalls::default(),
        })
    }

    #[inline]
    pub(crate) fn has_captured(&self) -> bool {
        self.has_captured.load(Acquire)
    }

    /// See [`DeviceGuard::has_event_nodes`].
    pub(crate) fn has_event_nodes(&self) -> bool {
        self.events.is_some()
    }

    /// Whether a thread is waiting for the replays, which the watchdog then times even between calls.
    pub(crate) fn is_awaited(&self) -> bool {
        self.waiters.load(Relaxed) > 0
    }

    /// Makes the stream wait for what precedes `batch`, other than an ordinary batch's ordinary
    /// predecessor.
    pub(super) fn begin(
        &self,
        rank: &Rank,
        batch: &Batch<'_>,
        capture: Option<u64>,
        context: StreamContext<'_>,
    ) -> Result<()> {
        let StreamContext { current, stream, .. } = context;
        let Some(id) = capture else {
            return self
                .events
                .iter()
                .try_for_each(|it| it.replays.make_stream_wait(current, stream));
        };
        if !self.has_captured() {
            self.follow_earlier_calls(rank, current)?;
            self.has_captured.store(true, Release);
        }
        // Without event nodes no replay uses the host backend, and a wait is for the whole device.
        if self.has_event_nodes() && batch.collectives.iter().any(|step| uses_device(step.op)) {
            self.holds_up_host.store(true, Release);
        }
        let events = self.events.iter().flat_map(|it| [&it.replays, &it.ordinary]);
        self.captured.begin(current, stream, id, events)
    }

    /// Marks the end of the batch that has just been enqueued.
    #[inline]
    pub(crate) fn end(&self, capture: Option<u64>, context: StreamContext<'_>) -> Result<()> {
        match (capture, &self.events) {
            (Some(id), events) => {
                let replays = events.as_ref().map(|it| &it.replays);
                // SAFETY: `id` is the stream's capture, and the batch started with `begin`.
                unsafe { self.captured.end(context.current, context.stream, id, replays) }
            }
            (None, Some(events)) if self.has_captured() => {
                events.ordinary.record(context.current, context.stream)
            }
            (None, _) => Ok(()),
        }
    }

    /// Makes the first replay follow the batches from before the first capture, which have recorded
    /// nothing for it.
    #[cold]
    fn follow_earlier_calls(&self, rank: &Rank, current: &DeviceGuard) -> Result<()> {
        let latest = rank.device_state()?.events.latest_event();
        current.ignoring_captures(|| {
            let Some(Events { replays, ordinary }) = &self.events else {
                let has_passed = || latest.as_ref().map_or(Ok(true), |it| it.is_complete(current));
                return wait_until(|| rank.check().and_then(|()| has_passed()));
            };
            let owned = OwnedStream::new(current)?;
            // SAFETY: `owned` outlives these calls, and its work outlives its destruction.
            let stream = unsafe { owned.get() };
            replays.record(current, stream)?;
            latest.iter().try_for_each(|event| event.make_stream_wait(current, stream))?;
            ordinary.record(current, stream)
        })
    }

    /// Keeps the collectives among `ops` that are in host memory from overtaking a replay, whose
    /// staged calls use the host backend too.
    #[inline]
    pub(crate) fn wait_before(&self, ops: &[Op], rank: &Rank) -> Result<()> {
        let is_on_host = |op: &Op| op.kind.is_collective() && !uses_device(op);
        if self.holds_up_host.load(Acquire) && ops.iter().any(is_on_host) {
            self.wait(rank)
        } else {
            Ok(())
        }
    }

    /// Whether the event after the latest replay is complete, if there is one.
    pub(super) fn has_passed_replays(&self, current: &DeviceGuard) -> Result<bool> {
        let events = self.events.as_ref().filter(|_| self.has_captured());
        events.map_or(Ok(true), |events| events.replays.is_complete(current))
    }

    /// Whether an exit must wait for replays. The exiting thread must not call the driver, so it
    /// leaves the question to [`Self::answer_exit`].
    pub(super) fn holds_up_exit(&self) -> bool {
        self.is_exiting.store(true, Release);
        self.has_captured() && !self.has_drained.load(Acquire)
    }

    /// Finds out whether the replays have ended, if the process is exiting. This calls the driver.
    pub(crate) fn answer_exit(&self, current: &DeviceGuard) {
        if self.is_exiting.load(Acquire) && self.holds_up_exit() {
            let has_ended = match &self.events {
                Some(events) => events.replays.is_complete(current),
                None => current.synchronize().map(|()| true),
            };
            self.has_drained.store(has_ended.unwrap_or(true), Release);
        }
    }

    /// Waits until the batches of every replay that has been launched are complete, or the
    /// communicator has failed.
    pub(crate) fn wait(&self, rank: &Rank) -> Result<()> {
        if !self.has_captured() {
            return Ok(());
        }
        let device_state = rank.device_state()?;
        let device = device_state.device;
        self.waiters.fetch_add(1, Relaxed);
        let outcome = match &self.events {
            Some(Events { replays, .. }) => wait_until(|| {
                let current = rank.check().and_then(|()| device.enter())?;
                current.ignoring_captures(|| replays.is_complete(&current))
            }),
            None => run_abandonable(move || device.enter()?.synchronize(), |_| rank.check()),
        };
        self.waiters.fetch_sub(1, Relaxed);
        // This rank may leave next, and must not seem to have left before its last replay.
        device_state.replays.publish(rank.service());
        outcome.and_then(|()| rank.check()).map_err(|error| rank.fail(error))
    }
}
