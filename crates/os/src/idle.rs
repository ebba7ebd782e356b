//! Polling with back-off for long waits, and a hook through which a language runtime can interrupt
//! them. Python uses the hook to notice Ctrl-C.

use std::sync::OnceLock;
use std::thread;
use std::time::Duration;

use iccl_core::Result;
use iccl_core::clock::Stopwatch;

use crate::Backoff;

/// A wait yields for this long before it starts to sleep. A sleep takes at least 60 µs, which would
/// be noticeable in shorter waits.
pub const YIELD_FOR: Duration = Duration::from_millis(1);
const BACKOFF: Backoff = Backoff::new(16, Duration::ZERO, Duration::from_millis(2));

static HOOK: OnceLock<fn()> = OnceLock::new();

/// Makes every thread that is blocked in a call run `hook` between its sleeps. The hook may abort
/// the communicator. Only the first hook that a process sets is used.
pub fn set_interrupt_hook(hook: fn()) {
    _ = HOOK.set(hook);
}

/// Runs the interrupt hook, if there is one. The caller must not hold a lock that an abort needs.
pub fn check_interrupt() {
    HOOK.get().inspect(|hook| hook());
}

/// Calls `answer` with the time waited so far, until it returns a value. Sleeping between the calls
/// lengthens the wait by at most a sixteenth.
pub fn poll<T>(answer: impl FnMut(Duration) -> Option<T>) -> T {
    poll_with(answer, check_interrupt)
}

/// Polls until `is_done` returns true or an error.
pub fn wait_until(mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    poll(|_| is_done().map(|is_done| is_done.then_some(())).transpose())
}

/// Like [`poll`], but never runs the interrupt hook. Use this inside a vendor's library or an exit
/// handler.
pub fn poll_uninterruptible<T>(answer: impl FnMut(Duration) -> Option<T>) -> T {
    poll_with(answer, || ())
}

fn poll_with<T>(mut answer: impl FnMut(Duration) -> Option<T>, after_sleep: fn()) -> T {
    let stopwatch = Stopwatch::start();
    loop {
        let waited = stopwatch.elapsed();
        match answer(waited) {
            Some(answer) => return answer,
            None if waited < YIELD_FOR => thread::yield_now(),
            None => {
                thread::sleep(BACKOFF.after(waited));
                after_sleep();
            }
        }
    }
}
