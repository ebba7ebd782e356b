//! How a rank sleeps until a peer has something for it.

use std::sync::atomic::{AtomicU32, Ordering, fence};
use std::time::Duration;

use rustix::thread::futex::{self, Flags, Timespec};

/// A futex whose lowest bit says that somebody may be asleep. The other bits count the rings.
///
/// A sleeper arms the bell and then looks for work; a peer publishes work and then looks at the
/// bell. With a full fence between the two steps on both sides, at least one sees the other.
#[repr(C, align(128))]
pub(crate) struct Bell(AtomicU32);

/// The state of a bell when it was armed.
pub(crate) struct Armed(u32);

impl Bell {
    /// Asks to be woken. Look for work once more before [`Self::sleep`].
    pub(crate) fn arm(&self) -> Armed {
        let state = self.0.fetch_or(1, Ordering::Relaxed) | 1;
        fence(Ordering::SeqCst);
        Armed(state)
    }

    /// Blocks until the bell has rung since it was armed, or a signal comes, or `longest` is over.
    pub(crate) fn sleep(&self, armed: Armed, longest: Duration) {
        let longest = Timespec::try_from(longest).ok();
        // However the wait ends, the caller looks for work and at its deadline.
        _ = futex::wait(&self.0, Flags::empty(), armed.0, longest.as_ref());
    }

    /// Wakes whoever sleeps on one of `bells`, so that they see all that this thread has written.
    #[inline]
    pub(crate) fn ring<'a>(bells: impl IntoIterator<Item = &'a Self>) {
        fence(Ordering::SeqCst);
        for Self(futex) in bells {
            let state = futex.load(Ordering::Relaxed);
            let next = state.wrapping_add(1);
            // If the exchange fails, another peer has rung since the load.
            if state & 1 == 1
                && futex.compare_exchange(state, next, Ordering::Relaxed, Ordering::Relaxed).is_ok()
            {
                _ = futex::wake(futex, Flags::empty(), i32::MAX as u32);
            }
        }
    }
}
