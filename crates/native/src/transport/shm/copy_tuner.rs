//! Adaptive copy into an arena: chooses between cached and non-temporal stores.
//!
//! If writer and reader share a cache, passing lines between them is cheap. If not, as on most
//! pairs of an EPYC's cores, it takes three times as long as going through memory. Threads and
//! virtual CPUs migrate, so now and then a payload is a *sample*: a part of it is written by each
//! method, and both ends time both parts.

use std::hint::black_box;
use std::ops::Range;
use std::sync::atomic::{Ordering, fence};
use std::time::Instant;

use iccl_reduce::{CACHE_LINE, copy, copy_between_cores, copy_non_temporal};

use crate::workers::Workers;

/// For a smaller payload, non-temporal stores do not make up for their fence.
const MIN_TUNED_BYTES: usize = 4 << 10;

/// Each method is timed on up to this much of a payload, and on at least [`MIN_TUNED_BYTES`].
const SAMPLE_BYTES: usize = 8 << 10;

/// The bytes between two samples once the choice has settled.
const SETTLED_INTERVAL: usize = 32 << 20;
/// The bytes between two samples until then.
const UNSETTLED_INTERVAL: usize = 256 << 10;

/// A sample is only fair on lines that the reader has read before, so this many bytes are copied
/// ahead of it.
const WARM_UP: usize = 640 << 10;

/// The choice has settled when one method has won this many more samples than the other.
const SETTLED: i8 = 2;

/// A part that takes more nanoseconds has met a page fault or an interrupt. With 0, it was not timed.
const PLAUSIBLE: Range<u32> = 1..3000;

/// The nanoseconds for a sample's cached part and for its non-temporal part.
pub(super) type Times = [u32; 2];

#[derive(Default)]
pub(super) struct CopyTuner {
    /// The lead of non-temporal stores, in samples won. They are used if it is above 0.
    lead: i8,
    until_sample: usize,
    /// See [`Self::wants_payload`].
    wants_payload: bool,
}

impl CopyTuner {
    /// Whether the reader may as well fetch `len` bytes directly from the writer's cache.
    #[inline]
    pub(super) fn prefers_zcopy(&mut self, len: usize) -> bool {
        self.wants_payload = self.until_sample <= WARM_UP + len;
        self.until_sample -= if self.wants_payload { 0 } else { len };
        self.lead <= 0 && !self.wants_payload
    }

    /// Whether the payload about which [`Self::prefers_zcopy`] has just been asked should go through
    /// an arena, so that the answers stay up to date while other payloads use handoff buffers.
    #[inline]
    pub(super) fn wants_payload(&mut self) -> bool {
        std::mem::take(&mut self.wants_payload)
    }

    /// Copies a payload, and returns whether it is a sample. `reading` returns the reader's times
    /// for the previous one.
    ///
    /// # Safety
    ///
    /// `len` bytes are readable at `from` and writable at `to`, and the ranges do not overlap.
    #[inline]
    pub(super) unsafe fn fill(
        &mut self,
        from: *const u8,
        to: *mut u8,
        len: usize,
        workers: &Workers,
        reading: impl FnOnce() -> Times,
    ) -> bool {
        if len < MIN_TUNED_BYTES {
            // SAFETY: the caller says that both ranges are valid for `len` bytes and do not
            // overlap.
            unsafe { copy(from, to, len) };
            return false;
        }
        self.until_sample = self.until_sample.saturating_sub(len);
        let part = if self.until_sample == 0 { sample_part(len) } else { 0 };
        if part > 0 {
            let methods = [copy_between_cores, copy_non_temporal];
            // SAFETY: `sample_part` is at most half of `len`, so both parts lie within the caller's
            // ranges.
            let write =
                |method: usize, at| unsafe { methods[method](from.add(at), to.add(at), part) };
            self.record_sample(time_parts(part, write), reading());
        }
        let method = if self.lead > 0 { copy_non_temporal } else { copy_between_cores };
        // SAFETY: this is the rest of the caller's ranges.
        unsafe { workers.copy_with(method, to.add(2 * part), from.add(2 * part), len - 2 * part) };
        part > 0
    }

    fn record_sample(&mut self, writing: Times, reading: Times) {
        self.until_sample = UNSETTLED_INTERVAL;
        if writing.iter().chain(&reading).all(|time| PLAUSIBLE.contains(time)) {
            let [cached, non_temporal] = [0, 1].map(|method| writing[method] + reading[method]);
            self.lead =
                (self.lead + if cached > non_temporal { 1 } else { -1 }).clamp(-SETTLED, SETTLED);
            if self.lead.abs() == SETTLED {
                self.until_sample = SETTLED_INTERVAL;
            }
        }
    }
}

/// The reader's half of a sample.
#[cold]
pub(super) fn time_reading(payload: &[u8]) -> Times {
    let part = sample_part(payload.len());
    let read = |at| payload[at..at + part].iter().step_by(CACHE_LINE).fold(0, |all, it| all | it);
    time_parts(part, |_, at| _ = black_box(read(at)))
}

fn sample_part(len: usize) -> usize {
    SAMPLE_BYTES.min(len / 2 / MIN_TUNED_BYTES * MIN_TUNED_BYTES)
}

/// Times `work` for each method. It gets the method's index and the offset of its part.
fn time_parts(part: usize, work: impl Fn(usize, usize)) -> Times {
    [0, 1].map(|method| {
        let start = Instant::now();
        work(method, method * part);
        fence(Ordering::SeqCst);
        start.elapsed().as_nanos().try_into().unwrap_or(u32::MAX)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_reader_counts_and_a_disturbed_sample_does_not() {
        let mut copy_tuner = CopyTuner::default();
        (0..2).for_each(|_| copy_tuner.record_sample([400, 800], [1500, 700]));
        assert!(copy_tuner.lead == SETTLED && !copy_tuner.prefers_zcopy(1));
        (0..9).for_each(|_| copy_tuner.record_sample([400, 90_000], [300, 700]));
        assert_eq!((copy_tuner.lead, copy_tuner.until_sample), (SETTLED, UNSETTLED_INTERVAL));
        (0..4).for_each(|_| copy_tuner.record_sample([400, 800], [300, 700]));
        let skipped = (0..).take_while(|_| copy_tuner.prefers_zcopy(1 << 10)).count() << 10;
        assert!(copy_tuner.wants_payload() && !copy_tuner.wants_payload());
        assert!((WARM_UP..=WARM_UP + (1 << 10)).contains(&(SETTLED_INTERVAL - skipped)));
    }
}
