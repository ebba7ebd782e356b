//! Gives the replays of a graph what ordinary calls have: an order, a deadline and a comparison.
//!
//! No thread of ours is told that a graph has been launched, so the graph itself must do the work.
//!
//! - `order` puts replays and ordinary calls in the order of their launches, and waits for replays.
//! - `begin` starts a batch with a kernel that compares it with the other ranks' calls, and tells
//!   the watchdog about it. The batch's last poison check tells the watchdog of its end.
//! - `words` is the shared memory for both, and `on_host` does the kernel's work on devices that do
//!   not run it.
//! - `captures` makes the tokens between nodes say which calls were captured.
//!
//! Apart from those tokens, none of this touches an ordinary call until the communicator's first
//! capture.

mod begin;
mod captures;
pub(crate) mod on_host;
mod order;
mod words;

use std::ptr::null_mut;
use std::sync::Mutex;

use iccl_core::{Op, Result, lock};
use iccl_device::DeviceGuard;
use iccl_native::Service;

pub(crate) use self::captures::{CaptureCounts, Sequence};
pub(crate) use self::order::ReplayOrder;
use self::words::{Addresses, Channel};
pub(crate) use self::words::{ReplayProgress, ReplayWords};
use crate::dispatch::batch::Batch;
use crate::intra::StreamContext;
use crate::poison::PoisonChecker;
use crate::rank::Rank;

pub(crate) struct Replays {
    pub order: ReplayOrder,
    pub words: ReplayWords,
    pub captures: CaptureCounts,
    addresses: Addresses,
    /// The channels on which a call has been captured, sorted. Both ends agree on this, since the
    /// host compares the calls as they are captured.
    captured_channels: Mutex<Vec<Channel>>,
}

impl Replays {
    pub(crate) fn new(
        current: &DeviceGuard,
        words: ReplayWords,
        checker: &PoisonChecker,
    ) -> Result<Self> {
        let addresses = Addresses::new(current, &words, checker.has_kernels())?;
        let order = ReplayOrder::new(current)?;
        let (captures, captured_channels) = Default::default();
        Ok(Self { order, words, captures, addresses, captured_channels })
    }

    /// Enqueues what precedes `batch`, whose first call on the device is `first`. `capture` is the
    /// stream's. Returns null, or the word that the batch's last poison check must clear. The caller
    /// holds the order lock, and goes on to [`ReplayOrder::end`].
    #[inline]
    pub(crate) fn begin(
        &self,
        rank: &Rank,
        batch: &Batch<'_>,
        first: &Op,
        capture: Option<u64>,
        context: StreamContext<'_>,
    ) -> Result<*mut u64> {
        if capture.is_none() && !self.order.has_captured() {
            return Ok(null_mut());
        }
        self.order.begin(rank, batch, capture, context)?;
        self.enqueue_begin(rank, batch, first, &mut lock(&self.captured_channels), context)
    }

    /// Whether no replay is in flight. Without event nodes, only one that has begun a call shows.
    pub(crate) fn is_idle(&self, current: &DeviceGuard) -> Result<bool> {
        Ok(self.words.progress().running.is_none() && self.order.has_passed_replays(current)?)
    }

    /// A count that changes as the replays advance, if an exit must still wait for them.
    pub(crate) fn progress_at_exit(&self, service: &Service) -> Option<u64> {
        // This is read first, so that the last count that is published is final.
        let is_in_flight = self.order.holds_up_exit();
        self.publish(service);
        is_in_flight.then(|| self.words.progress().started)
    }

    /// Lets the other ranks see how far this rank's replays have come.
    pub(crate) fn publish(&self, service: &Service) {
        service.publish_replayed_calls(self.words.progress().collectives);
    }
}
