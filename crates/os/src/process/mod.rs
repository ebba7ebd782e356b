//! Threads, signals, forks and exit handlers, for a library that runs in another program's process.

mod drain;
mod exit;
mod fork;
mod per_process;
mod signals;
mod stoppable;
mod variables;

use std::fs::File;
use std::os::fd::AsRawFd;
use std::thread::{Builder, JoinHandle};

use iccl_core::{Context, Result};

pub use self::drain::{
    Drain, DrainTimer, drain, drain_all, drain_at_exit, is_exiting, note_call, wait_for_drain,
};
pub use self::exit::{at_successful_exit, delay_exit_while, has_failed, note_failure, note_world};
pub use self::fork::{ForkGuard, forks_begun};
pub use self::per_process::PerProcess;
pub use self::signals::{keeping_signal_handlers, without_signals, write_without_signals};
pub use self::stoppable::{StopFlag, StoppableThread};
pub use self::variables::with_variables;

/// Starts a thread that blocks the asynchronous signals, so that the program's own threads get them.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    without_signals(|| Builder::new().name(name.into()).spawn(work)).context("start a thread")
}

/// Opens `/dev/null` in place of each standard stream that is closed. Otherwise one of our sockets
/// would get that descriptor, and whatever the program prints would be sent to a peer.
pub fn fill_standard_streams() {
    let open = || File::options().read(true).write(true).open("/dev/null").ok();
    std::iter::from_fn(open).take_while(|file| file.as_raw_fd() <= 2).for_each(std::mem::forget);
}

/// Identifies the calling thread. Unlike `std::thread::current`, this works in an exit handler.
fn this_thread() -> usize {
    // SAFETY: `pthread_self` has no preconditions, and cannot fail.
    unsafe { libc::pthread_self() as usize }
}
