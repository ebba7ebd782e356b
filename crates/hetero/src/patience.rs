//! Waits for what can wake nobody: a device, or a library that blocks.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use iccl_bootstrap::process;
use iccl_core::{Fault, Result, idle};

/// A nap takes 60 µs at least, which would show in waits shorter than this.
const YIELD_FOR: Duration = Duration::from_millis(1);
const LONGEST_NAP: Duration = Duration::from_millis(2);

/// Asks until there is an answer. Naps add at most a sixteenth to the wait.
pub(crate) fn poll<T>(mut answer: impl FnMut(Duration) -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        let waited = start.elapsed();
        match answer(waited) {
            Some(answer) => return answer,
            None if waited < YIELD_FOR => thread::yield_now(),
            None => {
                thread::sleep(LONGEST_NAP.min(waited / 16));
                idle::look_up();
            }
        }
    }
}

/// Waits until `is_over` says so or fails.
pub(crate) fn until(mut is_over: impl FnMut() -> Result<bool>) -> Result<()> {
    poll(|_| is_over().map(|is_over| is_over.then_some(())).transpose())
}

/// Runs `work` on a thread of its own, and leaves it behind if `may_go_on` fails first.
pub(crate) fn unless_stuck<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
    mut may_go_on: impl FnMut(Duration) -> Result<()>,
) -> Result<T> {
    let (sender, outcome) = mpsc::channel();
    // The thread's handle would keep its stack until the exit.
    let running = Arc::new(());
    let is_running = Arc::downgrade(&running);
    let thread = process::spawn("iccl-vendor", move || {
        _ = sender.send(work());
        drop(running);
    })?;
    let ended = poll(|waited| match thread.is_finished() {
        true => Some(Ok(())),
        false => may_go_on(waited).err().map(Err),
    });
    if let Err(error) = ended {
        process::delay_exit_while(move || is_running.strong_count() > 0);
        return Err(error);
    }
    _ = thread.join();
    outcome.recv().map_err(|_| Fault::Internal("a call into a vendor's library panicked".into()))?
}
