//! Counts the collectives that are known to have completed with valid outputs.
//!
//! The host backend's own count will not do, since a call may bypass it or take several of its
//! calls. A batch has a part on the host, a part on a stream, or both. It is counted once both have
//! succeeded, and so have all earlier batches. A stream's part has succeeded if the stream was seen
//! past its poison check before the communicator had failed.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Mutex;

use iccl_compose::longest_block;
use iccl_core::{Op, lock};

use crate::dispatch::route::uses_device;
use crate::dispatch::submit::Dispatcher;
use crate::dispatch::work::Work;

/// Identifies a batch that has collectives, by how many were submitted before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct BatchStart(u64);

#[derive(Default)]
pub(crate) struct CompletedCount(Mutex<State>);

#[derive(Default)]
struct State {
    submitted: u64,
    /// The batches whose part on the host is not known to have succeeded.
    on_host: BTreeSet<BatchStart>,
    /// The same for the streams, with each batch's number in the event queue.
    on_device: VecDeque<(u64, BatchStart)>,
    /// The first batch for which a caller was given an error.
    failed: Option<BatchStart>,
}

impl State {
    fn completed(&self) -> u64 {
        let on_device = self.on_device.front().map(|(_, start)| start);
        let first_open = [self.on_host.first(), on_device, self.failed.as_ref()];
        first_open.into_iter().flatten().min().map_or(self.submitted, |start| start.0)
    }
}

impl CompletedCount {
    /// Adds a batch that has been submitted, unless it has no `collectives`. `on_device` is its
    /// number in the event queue. The caller holds the order lock.
    #[inline]
    pub(crate) fn add(
        &self,
        collectives: usize,
        is_on_host: bool,
        on_device: Option<u64>,
    ) -> Option<BatchStart> {
        if collectives == 0 {
            return None;
        }
        let mut state = lock(&self.0);
        let start = BatchStart(state.submitted);
        state.submitted += collectives as u64;
        if is_on_host {
            state.on_host.insert(start);
        }
        state.on_device.extend(on_device.map(|number| (number, start)));
        Some(start)
    }

    #[inline]
    pub(crate) fn confirm_on_host(&self, start: BatchStart) {
        lock(&self.0).on_host.remove(&start);
    }

    /// Notes that the batches of the event queue up to `number` have not been poisoned.
    pub(crate) fn confirm_on_device(&self, number: u64) {
        let on_device = &mut lock(&self.0).on_device;
        let passed = on_device.partition_point(|&(it, _)| it <= number);
        on_device.drain(..passed);
    }

    /// Keeps a batch from being counted, so that its caller may be given an error. Returns `false`
    /// if it has been counted already, in which case the caller must be told of its success.
    #[cold]
    pub(crate) fn try_exclude(&self, start: BatchStart) -> bool {
        let mut state = lock(&self.0);
        let is_open = state.completed() <= start.0;
        if is_open {
            state.failed = Some(state.failed.map_or(start, |failed| failed.min(start)));
        }
        is_open
    }

    fn get(&self) -> u64 {
        lock(&self.0).completed()
    }

    fn awaits_host(&self, start: BatchStart) -> bool {
        lock(&self.0).on_host.contains(&start)
    }

    fn awaits_device(&self) -> bool {
        !lock(&self.0).on_device.is_empty()
    }
}

impl Dispatcher {
    /// How many of `ops` are counted. Those that go into a graph are not, since they do not run
    /// now, and the library does not see a replay.
    #[inline]
    pub(crate) fn countable(&self, ops: &[Op], is_captured: bool) -> usize {
        let is_in_graph = |op: &Op| {
            if uses_device(op) {
                return is_captured;
            }
            // This rank has nothing to move, but must count like those that have.
            self.is_captured_without_data(op)
        };
        ops.iter().filter(|op| op.is_counted() && !is_in_graph(op)).count()
    }

    /// Whether `op` is being captured, and moves data only between other ranks.
    #[inline]
    pub(crate) fn is_captured_without_data(&self, op: &Op) -> bool {
        let capture = || self.rank.device_state()?.device.enter()?.capture(op.stream);
        op.has_pairwise_counts() && longest_block(op) == 0 && matches!(capture(), Ok(Some(_)))
    }

    /// Counts the batches that the event queue has retired, unless they may have been poisoned.
    pub(crate) fn count_retired(&self) {
        let Some(device_state) = &self.rank.device_state else { return };
        // This is read first, because a failure is flagged before any output is poisoned.
        let retired = device_state.events.latest_retired();
        if self.completed.awaits_device() && self.has_valid_results() {
            self.completed.confirm_on_device(retired);
        }
    }

    /// Counts the batches that the streams have passed. This calls the driver.
    pub(crate) fn count_on_device(&self) {
        if self.completed.awaits_device() && self.has_valid_results() {
            // The watchdog reports a driver that fails.
            _ = self.retire_passed();
            self.count_retired();
        }
    }

    /// Counts the host's part of `work`, for which nobody has waited yet, if it has succeeded.
    pub(crate) fn count_on_host(&self, work: &Work) {
        if let Some(start) = work.counted.filter(|&start| self.completed.awaits_host(start))
            && self.is_host_done(work)
            && !self.has_failed()
        {
            self.completed.confirm_on_host(start);
        }
    }

    /// The number of collectives that have been counted so far.
    pub(crate) fn completed(&self) -> u64 {
        self.completed.get()
    }

    /// Unlike [`Rank::check`](crate::rank::Rank::check), this does not wait to learn the cause.
    pub(super) fn has_failed(&self) -> bool {
        self.rank.flags.has_failed() || self.rank.service().progress().is_none()
    }

    fn has_valid_results(&self) -> bool {
        !self.has_failed() && self.rank.check_results().is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_is_counted_after_both_its_parts_and_all_earlier_batches() {
        let count = CompletedCount::default();
        let mixed = count.add(2, true, Some(1)).unwrap();
        count.add(1, false, Some(3)).unwrap();
        count.confirm_on_host(count.add(1, true, None).unwrap());
        count.confirm_on_device(2);
        assert_eq!(count.get(), 0);
        count.confirm_on_host(mixed);
        assert_eq!(count.get(), 2);
        count.confirm_on_device(3);
        assert_eq!(count.get(), 4);
    }

    #[test]
    fn a_batch_is_either_counted_or_reported_as_failed() {
        let count = CompletedCount::default();
        let [first, second] = [1, 2].map(|number| count.add(1, false, Some(number)).unwrap());
        count.confirm_on_device(1);
        assert!(!count.try_exclude(first) && count.try_exclude(second));
        count.confirm_on_device(2);
        assert_eq!(count.get(), 1);
    }
}
