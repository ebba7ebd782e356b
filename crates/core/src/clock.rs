//! Deadlines that do not count the time for which the process was suspended.
//!
//! A job scheduler may suspend a whole job for hours, while the system clock keeps running. A
//! waiter therefore reads the clock often, and treats a long gap between two readings as a
//! suspension.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

/// The maximum time that is counted between two readings of the clock.
pub const MAX_GAP: Duration = Duration::from_secs(1);

/// The maximum sleep between two readings. It is well below [`MAX_GAP`], since a busy node wakes
/// late.
const MAX_SLEEP: Duration = Duration::from_millis(250);

/// Measures how long a wait has taken. It must be read at least once every [`MAX_GAP`].
#[derive(Clone, Debug)]
pub struct Stopwatch {
    last_read: Cell<Instant>,
    counted: Cell<Duration>,
}

impl Stopwatch {
    /// Starts at zero.
    pub fn start() -> Self {
        Self { last_read: Instant::now().into(), counted: Cell::default() }
    }

    /// The time since the start, excluding suspensions.
    pub fn elapsed(&self) -> Duration {
        let now = Instant::now();
        let gap = now - self.last_read.replace(now);
        self.counted.set(self.counted.get() + gap.min(MAX_GAP));
        self.counted.get()
    }
}

/// Lets one thread make all the [`Deadline`]s of another pass at once.
#[derive(Clone, Debug, Default)]
pub struct Cancellation(Arc<AtomicBool>);

thread_local! {
    static CANCELLATION: RefCell<Option<Cancellation>> = const { RefCell::new(None) };
}

impl Cancellation {
    /// Runs `work`, whose deadlines pass as soon as this is cancelled.
    pub fn run<T>(&self, work: impl FnOnce() -> T) -> T {
        struct Restore(Option<Cancellation>);
        impl Drop for Restore {
            fn drop(&mut self) {
                _ = CANCELLATION.try_with(|own| own.replace(self.0.take()));
            }
        }
        let outer = CANCELLATION.try_with(|own| own.replace(Some(self.clone())));
        let _restore = Restore(outer.ok().flatten());
        work()
    }

    /// Cancels the work, which notices when it next wakes.
    pub fn cancel(&self) {
        self.0.store(true, Ordering::SeqCst);
    }

    /// Whether [`Self::cancel`] has been called.
    pub fn is_cancelled(&self) -> bool {
        self.0.load(Ordering::SeqCst)
    }

    /// Whether this thread is in work that has been cancelled.
    pub fn is_this_thread_cancelled() -> bool {
        let is_cancelled =
            |own: &RefCell<Option<Self>>| own.borrow().iter().any(Self::is_cancelled);
        CANCELLATION.try_with(is_cancelled).unwrap_or(false)
    }
}

/// The time at which a wait gives up. Deadlines that are derived from one another share a
/// stopwatch.
#[derive(Clone, Debug)]
pub struct Deadline {
    stopwatch: Rc<Stopwatch>,
    limit: Duration,
}

impl Deadline {
    /// A deadline that is `limit` from now.
    pub fn after(limit: Duration) -> Self {
        Self { stopwatch: Stopwatch::start().into(), limit }
    }

    /// A deadline that is `more` later than this one.
    #[must_use]
    pub fn extended(&self, more: Duration) -> Self {
        Self { limit: self.limit + more, ..self.clone() }
    }

    /// The earlier of this deadline and `most` from now.
    #[must_use]
    pub fn within(&self, most: Duration) -> Self {
        Self { limit: self.limit.min(self.waited() + most), ..self.clone() }
    }

    /// How long the wait has taken so far.
    pub fn waited(&self) -> Duration {
        self.stopwatch.elapsed()
    }

    /// The time until the deadline.
    pub fn remaining(&self) -> Duration {
        if Cancellation::is_this_thread_cancelled() {
            return Duration::ZERO;
        }
        self.limit.saturating_sub(self.waited())
    }

    /// Whether the deadline has passed.
    pub fn has_passed(&self) -> bool {
        self.remaining().is_zero()
    }

    /// How long a waiter may sleep before it must check the deadline again.
    pub fn next_sleep(&self) -> Duration {
        self.remaining().min(MAX_SLEEP)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cancellation_ends_only_the_deadlines_of_its_work() {
        let (cancellation, deadline) = (Cancellation::default(), Deadline::after(1000 * MAX_GAP));
        assert!(!cancellation.run(|| deadline.has_passed()));
        cancellation.cancel();
        assert!(cancellation.run(|| deadline.has_passed()) && !deadline.has_passed());
    }

    #[test]
    fn a_suspension_counts_for_one_gap_on_every_deadline_of_a_wait() {
        let deadline = Deadline::after(2 * MAX_GAP);
        let (sooner, later) = (deadline.within(MAX_GAP / 2), deadline.extended(MAX_GAP));
        let suspend = || deadline.stopwatch.last_read.set(Instant::now() - 5 * MAX_GAP);
        suspend();
        assert!(sooner.has_passed() && !deadline.has_passed());
        suspend();
        assert!(deadline.has_passed() && !later.has_passed());
    }
}
