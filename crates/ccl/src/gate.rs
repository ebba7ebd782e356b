//! Counts the threads that use a handle, so that another can take it away without a lock.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::thread;
use std::time::{Duration, Instant};

const CLOSED: usize = 1 << (usize::BITS - 1);

/// The number of threads inside, and [`CLOSED`].
#[derive(Default)]
pub(crate) struct Gate(AtomicUsize);

/// A thread's stay inside a [`Gate`].
pub(crate) struct Inside<'a>(&'a Gate);

impl Gate {
    /// Lets this thread in, unless the gate is closed.
    #[inline]
    pub(crate) fn enter(&self) -> Option<Inside<'_>> {
        let admit = |state| (state & CLOSED == 0).then_some(state + 1);
        self.0.fetch_update(Acquire, Acquire, admit).ok().map(|_| Inside(self))
    }

    #[inline]
    pub(crate) fn is_closed(&self) -> bool {
        self.0.load(Acquire) & CLOSED != 0
    }

    /// Lets no more threads in, and waits up to `patience` for those inside to leave.
    pub(crate) fn close(&self, patience: Duration) {
        self.0.fetch_or(CLOSED, AcqRel);
        let deadline = Instant::now() + patience;
        // Polling spares those who leave a check for someone to wake.
        while self.0.load(Acquire) != CLOSED && Instant::now() < deadline {
            thread::sleep(Duration::from_micros(100));
        }
    }
}

impl Drop for Inside<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Release);
    }
}
