//! Result codes, and the process's last error.

use std::ffi::c_char;
use std::sync::Mutex;

use iccl_core::lock;
use iccl_ffi::Status;
use iccl_ffi::error::{CError, Outcome, last_error, last_message, set_last_error};
use iccl_ffi::handles::Handle;
use iccl_ffi::recording::group_entry;

use crate::export::export;

/// As in NCCL, this is shared by all threads, since a watchdog may be the one that asks.
static LAST_ERROR: Mutex<String> = Mutex::new(String::new());

/// What a function has done with its work, if it has not failed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Progress {
    Done,
    /// A thread of ours goes on with it.
    InProgress,
}

impl From<()> for Progress {
    fn from((): ()) -> Self {
        Self::Done
    }
}

/// Runs `body` as the exported `function`. If it fails, so does the open group, if there is one.
#[inline(always)]
pub(crate) fn entry<T: Into<Progress>>(
    function: &str,
    body: impl FnOnce() -> Outcome<T>,
) -> Status {
    let mut progress = Progress::Done;
    match group_entry(function, || body().map(|it| progress = it.into())) {
        Status::SUCCESS if progress == Progress::Done => Status::SUCCESS,
        Status::SUCCESS => Status::IN_PROGRESS,
        failure => publish(failure),
    }
}

/// Makes `error` the last error, and returns its code.
#[cold]
pub(crate) fn report(error: CError) -> Status {
    publish(error.report())
}

/// Makes this thread's last error the process's, and translates its code.
#[cold]
fn publish(failure: Status) -> Status {
    *lock(&LAST_ERROR) = last_message();
    // NCCL has no code for this. Its own 8 is newer than many clients, some of which would take it
    // for a value of an enum that has none.
    if failure == Status::NOT_SUPPORTED { Status::INVALID_USAGE } else { failure }
}

export! {
    fn ncclGetErrorString(result: Status) -> *const c_char {
        match result {
            Status::SUCCESS => c"no error",
            Status::UNHANDLED_ERROR => c"unhandled device error",
            // Here, 8 can only be the timeout of NCCL's header.
            Status::NOT_SUPPORTED => c"timeout",
            _ => result.description(),
        }
        .as_ptr()
    }

    /// The text is a copy for this thread, so another thread's error cannot change it.
    fn ncclGetLastError(_comm: Handle) -> *const c_char {
        set_last_error(&lock(&LAST_ERROR));
        last_error()
    }
}
