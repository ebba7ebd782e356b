//! Measures how long a caller has waited for a batch of messages. Only that time counts towards the
//! batch's timeout.
//!
//! A thread waits by blocking, or by polling repeatedly with no other call in between. A thread
//! that polls once in each step of its work is not waiting. `crate::watchers` times the tasks and
//! threads that wait to be woken.

use std::cell::Cell;
use std::ops::Range;
use std::time::Duration;
use std::{mem, ptr};

use iccl_core::clock::Stopwatch;

thread_local! {
    /// The calls that this thread has made, on any communicator.
    static CALLS: Cell<u64> = const { Cell::new(0) };
}

/// Records that this thread does other work, so that its polls so far do not count as waiting.
#[inline(always)]
pub fn end_polling() {
    _ = CALLS.try_with(|calls| calls.set(calls.get().wrapping_add(1)));
}

/// A thread that has polled the batch.
struct Poller {
    /// The address of the thread's [`CALLS`], which identifies it. `calls` is the value that it
    /// had.
    thread: usize,
    calls: u64,
    polling: Stopwatch,
    /// How long it had been polling at its last poll.
    polled: Duration,
}

/// Numbers that change whenever a batch's messages, or those ahead of them, make progress.
pub(crate) type ProgressCounts = (u64, usize);

#[derive(Default)]
pub(crate) struct WaitTimer {
    is_blocked: bool,
    pollers: Vec<Poller>,
    /// The counts at the last watchdog check, and the time since they changed.
    stall: Option<(ProgressCounts, Stopwatch)>,
    /// The result of the last watchdog check.
    waited: Duration,
}

impl WaitTimer {
    /// Begins a wait that lasts until the batch has finished.
    #[inline]
    pub(crate) fn block(&mut self) {
        self.is_blocked = true;
        self.stall = None;
    }

    pub(crate) fn poll(&mut self) {
        let (thread, calls) = CALLS.with(|calls| (ptr::from_ref(calls).addr(), calls.get()));
        let first =
            || Poller { thread, calls, polling: Stopwatch::start(), polled: Duration::ZERO };
        match self.pollers.iter_mut().find(|poller| poller.thread == thread) {
            Some(poller) if poller.calls == calls => poller.polled = poller.polling.elapsed(),
            Some(poller) => *poller = first(),
            None => self.pollers.push(first()),
        }
    }

    pub(crate) fn is_blocked(&self) -> bool {
        self.is_blocked
    }

    pub(crate) fn has_begun(&self) -> bool {
        self.is_blocked || !self.pollers.is_empty()
    }

    /// Returns the range from the stalled waiting time at the last watchdog check to that time now.
    /// The batch has been `watched` for that long.
    pub(crate) fn measure(
        &mut self,
        progress_counts: ProgressCounts,
        watched: Duration,
    ) -> Range<Duration> {
        self.stall.take_if(|(before, _)| *before != progress_counts);
        let stalled =
            self.stall.get_or_insert_with(|| (progress_counts, Stopwatch::start())).1.elapsed();
        let polled = self.pollers.iter().map(|poller| poller.polled).fold(watched, Duration::max);
        let waited = if self.is_blocked { stalled } else { stalled.min(polled) };
        mem::replace(&mut self.waited, waited)..waited
    }
}
