//! Whether a rank is running, which decides if a peer that waits for it should give up its core.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use rustix::thread::sched_getcpu;

/// One more than the CPU on which a rank came back from its last wait, or else 0.
///
/// It is only a hint: the rank may have been moved or stopped since.
#[repr(C, align(128))]
pub(crate) struct Whereabouts(AtomicU32);

impl Whereabouts {
    /// Shows the rank as not running while `wait` lasts.
    #[inline]
    pub(crate) fn away(&self, wait: impl FnOnce()) {
        self.0.store(0, Relaxed);
        wait();
        self.0.store(here(), Relaxed);
    }

    /// Whether the rank seems to be running, on another CPU than the caller.
    #[inline]
    pub(crate) fn is_running(&self) -> bool {
        let cpu = self.0.load(Relaxed);
        cpu != 0 && cpu != here()
    }
}

#[inline]
fn here() -> u32 {
    sched_getcpu() as u32 + 1
}
