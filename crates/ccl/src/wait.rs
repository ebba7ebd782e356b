//! Waits for what wakes nobody.

use std::thread;
use std::time::{Duration, Instant};

/// A sleep takes 60 µs at least, which would show in waits shorter than this.
const YIELD_FOR: Duration = Duration::from_millis(1);
const LONGEST_SLEEP: Duration = Duration::from_millis(2);

/// Asks until there is an answer.
pub(crate) fn poll<T>(mut answer: impl FnMut() -> Option<T>) -> T {
    let mut start = None;
    loop {
        if let Some(answer) = answer() {
            return answer;
        }
        match start.get_or_insert_with(Instant::now).elapsed() {
            waited if waited < YIELD_FOR => thread::yield_now(),
            waited => thread::sleep(LONGEST_SLEEP.min(waited / 16)),
        }
    }
}
