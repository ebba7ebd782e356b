//! Writes payloads to an arena: through the cache, or past it.
//!
//! An arena's lines were last read by its reader. If that shares a cache with the writer, taking
//! them back is cheap. If not, as on most pairs of an EPYC's cores, it takes three times as long as
//! going through memory. Threads and virtual CPUs move, so now and then both ways are timed.

use std::sync::atomic::{Ordering, fence};
use std::time::Instant;

use iccl_reduce::{copy, copy_between_cores, copy_past_cache};

/// A shorter payload is over before stores to memory have made up for their fence.
const LEAST_BYTES: usize = 4 << 10;

/// Each way is timed on up to this much of a payload, and on at least [`LEAST_BYTES`].
const TRIAL_BYTES: usize = 8 << 10;

/// The bytes between two trials, while the ways' order is settled and while it is not.
const TRIAL_EVERY: (usize, usize) = (12 << 20, 256 << 10);

/// A trial is only fair on lines that the reader has had. This many bytes see to that.
const WARM_UP: usize = 640 << 10;

/// How many more trials one way may have won than the other.
const SETTLED: i8 = 2;

#[derive(Default)]
pub(super) struct Filler {
    /// Above 0, payloads go past the cache.
    lead: i8,
    until_trial: usize,
}

impl Filler {
    /// Whether the reader may as well fetch `len` bytes from the writer's cache, where they lie.
    #[inline]
    pub(super) fn may_be_skipped(&mut self, len: usize) -> bool {
        let is_skipped = self.lead <= 0 && self.until_trial > WARM_UP + len;
        self.until_trial -= if is_skipped { len } else { 0 };
        is_skipped
    }

    /// # Safety
    ///
    /// As for [`copy`].
    #[inline]
    pub(super) unsafe fn fill(&mut self, from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            if len < LEAST_BYTES { copy(from, to, len) } else { self.fill_long(from, to, len) }
        }
    }

    unsafe fn fill_long(&mut self, from: *const u8, to: *mut u8, len: usize) {
        let (part, mut done) = (TRIAL_BYTES.min(len / 2 / LEAST_BYTES * LEAST_BYTES), 0);
        self.until_trial = self.until_trial.saturating_sub(len);
        if self.until_trial == 0 && part > 0 {
            let [through, past] = [copy_between_cores, copy_past_cache].map(|way| {
                let start = Instant::now();
                // SAFETY: the two parts lie within the caller's ranges.
                unsafe { way(from.add(done), to.add(done), part) };
                fence(Ordering::SeqCst);
                done += part;
                start.elapsed()
            });
            // The reader pays for memory too, so a near tie goes to the cache.
            self.lead =
                (self.lead + if 2 * through > 3 * past { 1 } else { -1 }).clamp(-SETTLED, SETTLED);
            self.until_trial =
                if self.lead.abs() == SETTLED { TRIAL_EVERY.0 } else { TRIAL_EVERY.1 };
        }
        let way = if self.lead > 0 { copy_past_cache } else { copy_between_cores };
        // SAFETY: this is the rest of the caller's ranges.
        unsafe { way(from.add(done), to.add(done), len - done) };
    }
}
